"""The kernels that Numba refuses even when their helpers are compiled too.

The entrant compiles each function here and those that it calls. Without `parallel=True`, `prange`
is `range`.
"""

import heapq
import math

import numpy as np
from kernels import grids
from numba import prange

SERIAL = {
    # Scalar loops that are not the port's own or not independent.
    *("adaptive_quadrature", "ising_model", "newton_fractal", "filter_cascade", "cholesky"),
    *("edit_distance", "maze_distances", "dijkstra"),
    # Arrays too small to pay for waking a thread.
    *("adaptive_runge_kutta", "kalman_filter", "viterbi"),
}
"""`parallel=True` is not tried on these, since it would only be slow to compile."""

ARGUMENTS = {
    "ising_model": lambda n, sweeps, seed: (n, sweeps, np.random.default_rng(seed)),
    "train_perceptron": lambda parameters, *rest: (*parameters.values(), *rest),
}
"""Numba can neither make a generator nor take a dictionary."""

VELOCITIES, WEIGHTS = grids.VELOCITIES, grids.WEIGHTS
SECTIONS = np.array([(*section.b, *section.a) for section in grids.SECTIONS])


def integrand(frequency, x):
    return math.exp(-x) * math.sin(frequency * x * x)


def simpson(frequency, a, b):
    middle = integrand(frequency, (a + b) / 2)
    return (b - a) / 6 * (integrand(frequency, a) + 4 * middle + integrand(frequency, b))


def refine(frequency, a, b, whole, tolerance):
    middle = (a + b) / 2
    left, right = simpson(frequency, a, middle), simpson(frequency, middle, b)
    if abs(left + right - whole) <= 15 * tolerance:
        return left + right + (left + right - whole) / 15
    first = refine(frequency, a, middle, left, tolerance / 2)
    return first + refine(frequency, middle, b, right, tolerance / 2)


def adaptive_quadrature(frequency, tolerance):
    return refine(frequency, 0.0, 1.0, simpson(frequency, 0.0, 1.0), tolerance)


def ising_model(n, sweeps, rng):
    spins = np.where(rng.random((n, n)) < 0.5, -1, 1)
    for _ in range(sweeps * n * n):
        i, j = rng.integers(0, n), rng.integers(0, n)
        around = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        cost = 2 * spins[i, j] * around
        if cost <= 0 or rng.random() < np.exp(-0.45 * cost):
            spins[i, j] *= -1
    return spins.mean()


def roll(grid, down, right):
    rows, columns = grid.shape
    rolled = np.empty_like(grid)
    for i in prange(rows):
        target, shift = (i + down + rows) % rows, right % columns
        for j in range(columns - shift):
            rolled[target, j + shift] = grid[i, j]
        for j in range(shift):
            rolled[target, j] = grid[i, columns - shift + j]
    return rolled


def lattice_boltzmann(f, steps):
    flat, velocities = f.reshape(9, -1), VELOCITIES.astype(np.float64)
    for _ in range(steps):
        density = flat.sum(axis=0)
        velocity = velocities.T @ flat / density
        along = 3 * (velocities @ velocity)
        speed = 1.5 * (velocity**2).sum(axis=0)
        flat += 1.2 * (WEIGHTS[:, None] * density * (1 + along + along**2 / 2 - speed) - flat)
        for i in range(9):
            f[i] = roll(f[i], VELOCITIES[i, 0], VELOCITIES[i, 1])
    return f.sum(axis=0)


def game_of_life(board, steps):
    rows, columns = board.shape
    for _ in range(steps):
        padded = np.empty((rows + 2, columns + 2), np.uint8)
        for i in prange(rows + 2):
            source, row = board[(i + rows - 1) % rows], padded[i]
            row[0], row[-1] = source[-1], source[0]
            for j in range(columns):
                row[j + 1] = source[j]
        count = (
            (padded[:-2, :-2] + padded[:-2, 1:-1] + padded[:-2, 2:])
            + (padded[1:-1, :-2] + padded[1:-1, 1:-1] + padded[1:-1, 2:])
            + (padded[2:, :-2] + padded[2:, 1:-1] + padded[2:, 2:])
        )
        board = (count == 3) | (board & (count == 4))
    return board


def mandelbrot(n, limit):
    c = np.linspace(-2, 0.6, n) + 1j * np.linspace(-1.2, 1.2, n).reshape(n, 1)
    z, counts = np.zeros_like(c), np.zeros(c.shape, dtype=np.int64)
    for step in range(limit):
        for i in prange(n):
            for j in range(n):
                if abs(z[i, j]) < 2.001:
                    counts[i, j] = step
                    z[i, j] = z[i, j] ** 2 + c[i, j]
    return counts


def filter_cascade(signal):
    for section in SECTIONS:
        b0, b1, b2, a0, a1 = section
        first = second = 0.0
        for i, x in enumerate(signal):
            y = b0 * x + first
            first = b1 * x - a0 * y + second
            second = b2 * x - a1 * y
            signal[i] = y
    return np.sqrt(np.mean(signal**2))


def despike_and_smooth(signal, width):
    edge = width // 2
    padded = np.concatenate((np.full(edge, signal[0]), signal, np.full(edge, signal[-1])))
    median = np.empty_like(signal)
    for i in prange(len(signal)):
        median[i] = np.median(padded[i : i + width])
    cleaned = np.where(np.abs(signal - median) > 0.8, median, signal)
    taps = np.hanning(4 * width)
    return np.convolve(cleaned, taps / taps.sum(), mode="same")


def softmax(z):
    top = np.empty((len(z), 1))
    for i in prange(len(z)):
        top[i, 0] = z[i].max()
    e = np.exp(z - top)
    return e / e.sum(axis=1).reshape(-1, 1)


def train_perceptron(w1, b1, w2, x, labels, epochs):
    losses, rows = [], np.arange(len(x))
    for _ in range(epochs):
        hidden = np.tanh(x @ w1 + b1)
        error = softmax(hidden @ w2)
        losses.append(-np.log(error[rows, labels]).mean())
        error[rows, labels] -= 1
        back = (error @ w2.T) * (1 - hidden**2)
        w1 -= 0.1 * (x.T @ back) / len(x)
        b1 -= 0.1 * back.sum(axis=0) / len(x)
        w2 -= 0.1 * (hidden.T @ error) / len(x)
    return losses


def attention_block(x, weights):
    n, width = x.shape
    centred = x - x.sum(axis=1).reshape(n, 1) / width
    normal = centred / np.sqrt((centred**2).sum(axis=1).reshape(n, 1) / width + 1e-5)
    q, k, v = normal @ weights[0], normal @ weights[1], normal @ weights[2]
    y, visible, size = x.copy(), np.tri(n) > 0, width // 4
    for head in range(4):  # The threads are spent inside, by BLAS and the array expressions.
        first, last = head * size, (head + 1) * size
        scores = q[:, first:last].copy() @ k[:, first:last].copy().T / np.sqrt(size)
        y[:, first:last] += softmax(np.where(visible, scores, -np.inf)) @ v[:, first:last].copy()
    return 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3)))


def convolution_layer(images, filters):
    count, height, width, channels = images.shape
    size = len(filters)
    height, width = height - size + 1, width - size + 1
    flat = np.zeros((count * height * width, filters.shape[-1]))
    for i in range(size):
        for j in range(size):
            window = images[:, i : i + height, j : j + width].copy()
            flat += window.reshape(-1, channels) @ filters[i, j]
    out = np.maximum(flat, 0).reshape(count, height, width, filters.shape[-1])
    return np.maximum(
        np.maximum(out[:, ::2, ::2], out[:, ::2, 1::2]),
        np.maximum(out[:, 1::2, ::2], out[:, 1::2, 1::2]),
    )


def k_means(points, k):
    centres = points[:k].copy()
    for _ in range(15):
        labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        moved = np.empty_like(centres)
        for c in prange(k):
            members = points[labels == c]
            moved[c] = members.sum(axis=0) / len(members)
        if np.allclose(moved, centres):
            break
        centres = moved
    return centres, np.bincount(labels, minlength=k)


def gaussian_elimination(a, b):
    n = len(b)
    for k in range(n):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            a[k], a[pivot] = a[pivot].copy(), a[k].copy()
            b[k], b[pivot] = b[pivot], b[k]
        factors = a[k + 1 :, k] / a[k, k]
        a[k + 1 :, k:] -= factors[:, None] * a[k, k:]
        b[k + 1 :] -= factors * b[k]
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for weight, value in zip(weights, values):  # noqa: B905 (Numba refuses `strict`)
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best[-1]


def viterbi(transitions, emissions, observed):
    scores, parents = emissions[:, observed[0]].copy(), []
    for symbol in observed[1:]:
        candidates = scores[:, None] + transitions
        best = candidates.argmax(axis=0)
        parents.append(best)
        for state in range(len(scores)):
            scores[state] = candidates[best[state], state] + emissions[state, symbol]
    path = [scores.argmax()]
    for row in parents[::-1]:
        path.append(row[path[-1]])
    return np.array(path[::-1])


def maze_distances(walls):
    rows, columns = walls.shape
    distance = np.full(walls.shape, -1)
    distance[1, 1] = 0
    queue, head = [(1, 1)], 0
    while head < len(queue):
        i, j = queue[head]
        head += 1
        for y, x in ((i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1)):
            if 0 <= y < rows and 0 <= x < columns and not walls[y, x] and distance[y, x] < 0:
                distance[y, x] = distance[i, j] + 1
                queue.append((y, x))
    return distance


def dijkstra(targets, lengths):
    distance = np.full(len(targets), np.inf)
    distance[0] = 0
    heap = [(0.0, 0)]
    while heap:
        reached, node = heapq.heappop(heap)
        if reached > distance[node]:
            continue
        for target, length in zip(targets[node], lengths[node]):  # noqa: B905
            if reached + length < distance[target]:
                distance[target] = reached + length
                heapq.heappush(heap, (distance[target], target))
    return distance
