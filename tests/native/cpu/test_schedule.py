"""The loops that are chosen for a kernel, with vector registers of 32 bytes."""

import numpy as np
import pytest
from oracle import expression, rand

import qiln
from qiln import ops
from qiln.ir import dense_strides
from qiln.native.cpu import KernelForm
from qiln.native.cpu.emit import emit
from qiln.native.cpu.schedule import Schedule
from qiln.optimize.pipeline import optimize


def program_of(source, x, **options):
    return optimize(qiln.capture(expression("x", source), **options)(x))


def schedule_of(source, x, **options):
    """The schedule of the last kernel, and the axes that its loops run over."""
    nodes = program_of(source, x, **options).body.walk()
    *_, node = (node for node in nodes if isinstance(node.op, ops.Kernel))
    schedule = Schedule(node, lambda a: dense_strides(a.shape, a.dtype.itemsize), 32)
    return schedule, [node.body.params.index(position) for position in schedule.loops]


def test_axes_that_every_array_is_flat_across_become_one_loop():
    assert schedule_of("x * 2", rand(3, 4, 5))[1] == [2]
    assert schedule_of("x * x[0]", rand(3, 4, 5))[1] == [0, 2]


@pytest.mark.parametrize(("axis", "split"), [(0, 1), (1, 0)])
def test_a_reduction_runs_along_memory_and_threads_divide_a_kept_axis(axis, split):
    schedule, axes = schedule_of(f"x.sum({axis})", rand(30, 40))
    assert axes == [0, 1] and schedule.split is schedule.loops[split]


def test_a_transposed_read_is_tiled():
    assert schedule_of("x.T * 2", rand(30, 40))[0].is_tiled
    assert not schedule_of("x * 2", rand(30, 40))[0].is_tiled


@pytest.mark.parametrize(
    ("source", "dtype", "lanes"),
    [
        ("x + x", np.float64, 8),
        ("x + x", np.float32, 16),
        ("x + x", np.int8, 32),
        ("np.gcd(x, 6)", np.int64, 1),
        ("x[::3] + 1", np.float64, 1),
        ("np.exp(np.sin(x[::3]))", np.float64, 8),
    ],
)
def test_the_width_of_the_vectors(source, dtype, lanes):
    assert schedule_of(source, np.ones(99, dtype))[0].lanes == lanes


def test_a_kernel_that_is_known_to_be_small_is_called_directly():
    for length, form in [
        (12, KernelForm(8, False)),
        (6, KernelForm(2, False)),
        (10**5, KernelForm(8, True)),
    ]:
        program = program_of("x + x", np.ones(length), dynamic=False)
        assert list(emit(program, 32).kernels.values()) == [form]
