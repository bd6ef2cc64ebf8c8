"""Independent iterations, each with a `while`, a short loop, a scratch array or a bin to add to."""

import numpy as np
from kernels.registry import rand
from roofline import Work

from programs.registry import loops


@loops(
    lambda n: (500 + 400 * rand(n),),
    300_000,
    lambda n: Work(13 * 11 * n, 16 * n, 16 * n, True),
    parallel="i",
)
def newton_steps(targets):
    steps = np.zeros(len(targets), np.int64)
    for i in range(len(targets)):
        x = 1.0
        while abs(x * x * x - targets[i]) > 1e-9:
            x -= (x * x * x - targets[i]) / (3 * x * x)
            steps[i] += 1
    return steps


@loops(
    lambda n: (rand(n, 4), rand(64, 4)),
    100_000,
    lambda n: Work(64 * 13 * n, 40 * n, 40 * n),
    parallel="i",
)
def nearest(points, centres):
    chosen = np.empty(len(points), np.int64)
    for i in range(len(points)):
        best = np.inf
        for c in range(len(centres)):
            far = 0.0
            for d in range(points.shape[1]):
                far += (points[i, d] - centres[c, d]) ** 2
            if far < best:
                best, chosen[i] = far, c
    return chosen


@loops(
    lambda n: (np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, n), 100),
    600,
    lambda n: Work(29 * 10 * n**2, 8 * n**2, 8 * n**2, True),
    parallel="i",
)
def escape_times(reals, imaginaries, limit):
    times = np.zeros((len(imaginaries), len(reals)), np.int64)
    for i in range(len(imaginaries)):
        for j in range(len(reals)):
            x = y = 0.0
            count = 0
            while count < limit and x * x + y * y <= 4:
                x, y = x * x - y * y + reals[j], 2 * x * y + imaginaries[i]
                count += 1
            times[i, j] = count
    return times


@loops(lambda n: (n,), 200_000, lambda n: Work(115 * 5 * n, 8 * n, 8 * n, True), parallel="start")
def collatz_lengths(limit):
    lengths = np.zeros(limit, np.int64)
    for start in range(1, limit):
        n, length = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            length += 1
        lengths[start] = length
    return lengths


@loops(
    lambda n: (np.sort(rand(n)), rand(4 * n, seed=1)),
    100_000,
    lambda n: Work(4 * 17 * 5 * n, 72 * n, 72 * n, True),
    parallel="i",
)
def binary_searches(table, keys):
    places = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        low, high = 0, len(table)
        while low < high:
            middle = (low + high) // 2
            if table[middle] < keys[i]:
                low = middle + 1
            else:
                high = middle
        places[i] = low
    return places


@loops(
    lambda n: (rand(12, seed=1), rand(n)),
    2_000_000,
    lambda n: Work(24 * n, 16 * n, 16 * n),
    parallel="i",
)
def horner(coefficients, x):
    y = np.empty_like(x)
    for i in range(len(x)):
        total = 0.0
        for k in range(len(coefficients)):
            total = total * x[i] + coefficients[k]
        y[i] = total
    return y


@loops(
    lambda n: (rand(n, 3), rand(n, seed=1) + 1.5),
    2500,
    lambda n: Work(19 * n**2, 56 * n, 56 * n),
    parallel="i",
)
def pair_forces(positions, masses):
    forces = np.zeros_like(positions)
    for i in range(len(masses)):
        for j in range(len(masses)):
            if i != j:
                dx = positions[j, 0] - positions[i, 0]
                dy = positions[j, 1] - positions[i, 1]
                dz = positions[j, 2] - positions[i, 2]
                square = dx * dx + dy * dy + dz * dz + 0.01
                pull = masses[j] / (square * np.sqrt(square))
                forces[i, 0] += pull * dx
                forces[i, 1] += pull * dy
                forces[i, 2] += pull * dz
    return forces


def sparse_matrix(n):
    """Rows of 5 to 25 elements near the diagonal, and a vector."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 26, n)
    columns = (np.repeat(np.arange(n), lengths) + rng.integers(-500, 500, lengths.sum())) % n
    return np.append(0, lengths.cumsum()), columns, rand(len(columns)), rand(n, seed=1)


@loops(sparse_matrix, 300_000, lambda n: Work(30 * n, 264 * n, 264 * n), parallel="row")
def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += values[k] * x[columns[k]]
    return y


@loops(lambda n: (rand(n), rand(n, seed=1), 64), 4_000_000, lambda n: Work(11 * n, 16 * n, 16 * n))
def bin_counts(x, y, bins):
    """Iterations may meet in a bin, so `prange` would lose counts."""
    counts = np.zeros((bins, bins), np.int64)
    for i in range(len(x)):
        row, column = int((x[i] + 1) / 2 * bins), int((y[i] + 1) / 2 * bins)
        if 0 <= row < bins and 0 <= column < bins:
            counts[row, column] += 1
    return counts


@loops(
    lambda n: (rand(8 * n, n) + 4, rand(8 * n, n, seed=1)),
    400,
    lambda n: Work(8 * 6 * n**2, 8 * 24 * n**2, 8 * 16 * n**2),
    writes=(1,),
    parallel="row",
)
def tridiagonal_rows(diagonals, right):
    """One system in each row, with -1 beside the diagonal."""
    rows, n = right.shape
    for row in range(rows):
        factors = np.empty(n)
        factors[0] = 1 / diagonals[row, 0]
        right[row, 0] *= factors[0]
        for i in range(1, n):
            factors[i] = 1 / (diagonals[row, i] - factors[i - 1])
            right[row, i] = (right[row, i] + right[row, i - 1]) * factors[i]
        for i in range(n - 2, -1, -1):
            right[row, i] += factors[i] * right[row, i + 1]
    return right
