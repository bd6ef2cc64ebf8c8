"""The suite's kernels that take and give floats, and that JAX can differentiate in reverse."""

from typing import NamedTuple

from kernels import SUITE
from roofline import WORK


class Gradient(NamedTuple):
    """A `size` is less than the kernel's where the residuals would take about a gigabyte."""

    argument: int = 0
    size: int | None = None


GRADIENTS = {
    "n_body": Gradient(),
    "wave_3d": Gradient(),
    "lattice_boltzmann": Gradient(size=120),
    "filter_cascade": Gradient(),
    "despike_and_smooth": Gradient(),
    "train_perceptron": Gradient(argument=1),
    "attention_block": Gradient(),
    "convolution_layer": Gradient(),
    "k_means": Gradient(),
    "gaussian_elimination": Gradient(size=250),
    "cholesky": Gradient(size=250),
    "gram_schmidt": Gradient(),
    "sparse_conjugate_gradient": Gradient(size=300),
    "kalman_filter": Gradient(),
    "knapsack": Gradient(argument=1, size=1000),
    "floyd_warshall": Gradient(size=200),
}


def size_of(name):
    return GRADIENTS[name].size or SUITE[name].size


def work_of(name):
    """Reverse mode is taken to do three times the work of the function."""
    work = WORK[name](size_of(name))
    return work._replace(operations=3 * work.operations, streamed=3 * work.streamed, estimate=True)


def loss_of(kernel, asarray):
    """The sum of the cubes of its first result. That of the squares is constant for some."""

    def loss(*arguments):
        result = kernel(*arguments)
        values = asarray(result[0] if isinstance(result, tuple) else result)
        return (values * values * values).sum()

    return loss
