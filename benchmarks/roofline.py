"""What each kernel must do at the least, and the most that this machine can do.

An operation is one addition, multiplication, comparison or the like, on floats or integers. A
division or a transcendental function also counts as one, so kernels full of them look idle.

Bytes are one read, and one write if it changes, of each array that outlives a sweep, for each
sweep. Temporaries count nothing, since a compiler may fuse them away, and nor do tiny arrays.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from timeit import repeat
from typing import NamedTuple

import numpy as np


class Work(NamedTuple):
    """`held` is the bytes of the live arrays. An `estimate` has loops that the data decide.

    The arithmetic of `single` work is in float32, whose peak is twice as high.
    """

    operations: float
    streamed: float
    held: float
    estimate: bool = False
    single: bool = False


WORK = {
    # 20 evaluations of n² pairs.
    "n_body": lambda n: Work(20 * 17 * n**2, 20 * 104 * n, 56 * n),
    # About 40n attempted steps.
    "adaptive_runge_kutta": lambda n: Work(40 * n * 70, 0, 0, True),
    # About 46n refinements, each with six values of the integrand.
    "adaptive_quadrature": lambda n: Work(46 * n * 60, 0, 0, True),
    # 10n² proposals, each with five spins and nearly three random numbers.
    "ising_model": lambda n: Work(10 * n**2 * 40, 10 * n**2 * 40, 8 * n**2, True),
    # 20 sweeps that read two grids and write one.
    "wave_3d": lambda n: Work(20 * 11 * (n - 2) ** 3, 20 * 24 * (n - 2) ** 3, 16 * n**3),
    # 20 steps, each of 30 relaxations of the pressure and two sweeps over the velocities.
    "lid_driven_cavity": lambda n: Work(
        20 * (30 * 5 + 50) * (n - 2) ** 2, 20 * (30 * 24 + 64) * (n - 2) ** 2, 32 * n**2
    ),
    # 20 steps that collide and then shift nine populations.
    "lattice_boltzmann": lambda n: Work(20 * 170 * n**2, 20 * 2 * 9 * 16 * n**2, 72 * n**2),
    # 30 generations of one byte a cell.
    "game_of_life": lambda n: Work(30 * 12 * n**2, 30 * 2 * n**2, 2 * n**2),
    # 30 sweeps test every point, and about 11.6 of them advance it.
    "mandelbrot": lambda n: Work(
        (30 * 5 + 11.6 * 7) * n**2, (30 * 16 + 11.6 * 40) * n**2, 40 * n**2, True
    ),
    # About 6.9 iterations a pixel.
    "newton_fractal": lambda n: Work(6.9 * 40 * n**2, 4 * n**2, 4 * n**2, True),
    # 12 sections over 100n samples.
    "filter_cascade": lambda n: Work(12 * 9 * 100 * n, 12 * 16 * 100 * n, 800 * n),
    # 500n samples, each with 36 taps and about 20 comparisons for its median.
    "despike_and_smooth": lambda n: Work(500 * n * (72 + 20 + 3), 500 * n * 32, 500 * n * 24, True),
    # 20 epochs of 10n rows, through two products of 32 by 64 and three of 64 by 10.
    "train_perceptron": lambda n: Work(
        200 * n * (4 * 32 * 64 + 6 * 64 * 10 + 6 * 64 + 50),
        200 * n * 8 * (2 * 32 + 4 * 64 + 3 * 10),
        80 * n * (32 + 2 * 64 + 10),
    ),
    # Three projections, and four heads with two products and a softmax on n² scores.
    "attention_block": lambda n: Work(
        6 * 64**2 * n + 4 * (4 * 16 + 7) * n**2, 4 * 16 * n**2, 32 * n**2
    ),
    # Nine sweeps over 32n² pixels, from 8 channels into 16.
    "convolution_layer": lambda n: Work(
        32 * n**2 * (9 * 2 * 8 * 16 + 32), 32 * n**2 * 9 * 8 * (8 + 2 * 16), 32 * n**2 * 8 * 24
    ),
    # At most 15 rounds that label 50n points of 8 coordinates, and then average them.
    "k_means": lambda n: Work(15 * 50 * n * (6 * 24 + 8), 15 * 50 * n * 2 * 72, 50 * n * 72, True),
    # n³/3 updates of an element.
    "gaussian_elimination": lambda n: Work(2 * n**3 / 3, 16 * n**3 / 3, 8 * n**2),
    # n³/6 terms of dot products, in which one row stays at hand.
    "cholesky": lambda n: Work(n**3 / 3, 8 * n**3 / 6, 16 * n**2),
    # n²/2 projections of a column of 2n.
    "gram_schmidt": lambda n: Work(4 * n**3, 16 * n**3, 40 * n**2),
    # At most 60 iterations on n² unknowns, in three sweeps that the two sums separate.
    "sparse_conjugate_gradient": lambda n: Work(60 * 13 * n**2, 60 * 88 * n**2, 32 * n**2, True),
    # 20n observations, each with products of matrices up to 4 by 4.
    "kalman_filter": lambda n: Work(20 * n * 800, 20 * n * 48, 20 * n * 48),
    # Each cell is written once and read from the next row.
    "edit_distance": lambda n: Work(6 * n**2, 16 * n**2, 8 * n**2),
    # n items over 8n capacities.
    "knapsack": lambda n: Work(2 * 8 * n**2, 16 * 8 * n**2, 64 * n),
    # 20n symbols with 24² candidates, leaving 24 parents.
    "viterbi": lambda n: Work(20 * n * 2 * 24**2, 20 * n * 8 * 26, 20 * n * 8 * 26),
    # n sweeps over n² distances.
    "floyd_warshall": lambda n: Work(2 * n**3, 16 * n**3, 8 * n**2),
    # Three cells in four are reached, and each looks at four more.
    "maze_distances": lambda n: Work(0.75 * 30 * n**2, 0.75 * 76 * n**2, 9 * n**2, True),
    # 100n nodes with five edges, and about 1.4 passes each through a heap of 13 levels.
    "dijkstra": lambda n: Work(100 * n * (10 + 1.4 * 26), 100 * n * 130, 100 * n * 88, True),
}
"""Each takes the kernel's size."""


def cache_bytes():
    """The largest cache of the processor, or 0 where the system does not tell."""
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((1024 * int(file.read_text().strip().rstrip("K")) for file in files), default=0)


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def peaks():
    """Bytes and operations a second on all cores, from the best of two sweeps and from dgemm."""
    length = max(1 << 25, cache_bytes() // 2)
    source, target = (np.array_split(np.ones(length), cores()) for _ in range(2))
    sweeps = [(16, np.copyto), (24, lambda a, b: np.add(a, b, out=a))]
    with ThreadPoolExecutor(cores()) as pool:  # NumPy lets go of the interpreter's lock.

        def seconds(sweep):
            return min(repeat(lambda: list(pool.map(sweep, target, source)), number=1, repeat=10))

        bandwidth = max(moved * length / seconds(sweep) for moved, sweep in sweeps)
    a, b, product = np.ones((3, 2000, 2000))
    multiplying = min(repeat(lambda: np.matmul(a, b, out=product), number=1, repeat=6))
    return {"bandwidth": bandwidth, "arithmetic": 2 * 2000**3 / multiplying, "cache": cache_bytes()}


def share(work, seconds, peaks):
    """The larger of the two shares, marked if it is an estimate or the data may be in cache."""
    memory = work.streamed / seconds / peaks["bandwidth"]
    arithmetic = work.operations / seconds / peaks["arithmetic"] / (2 if work.single else 1)
    percent = 100 * max(memory, arithmetic)
    text = f"{'≈' * work.estimate}{percent:.{int(percent < 10)}f}%"
    if arithmetic >= memory:
        return f"{text} of arithmetic"
    return f"{text} of bandwidth{' †' * (work.held <= peaks['cache'])}"
