"""The kernels as JAX needs them: no mutation, `lax` loops, and shapes known when compiling.

Missing are `adaptive_quadrature` (recursion), `ising_model` (NumPy's random stream) and
`dijkstra` (a heap). Integer arguments are static.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from kernels import dynamics, grids


class Port(NamedTuple):
    """One that `writes` returns its result and then the new values of its leading arguments.

    `trim` cuts a padded result to its length, outside the timing.
    """

    function: Callable
    writes: bool
    trim: Callable


PORTS = {}


def port(writes=False, trim=lambda result: result):
    def register(function):
        PORTS[function.__name__] = Port(function, writes, trim)
        return function

    return register


def repeat(count, step, state):
    return lax.fori_loop(0, count, lambda _, state: step(*state), state)


def loop_while(condition, step, state):
    return lax.while_loop(lambda state: condition(*state), lambda state: step(*state), state)


@port(writes=True)
def n_body(positions, velocities, masses, steps):
    dt = 0.01

    def step(positions, velocities):
        velocities += dt / 2 * dynamics.accelerations(positions, masses)
        positions += dt * velocities
        return positions, velocities + dt / 2 * dynamics.accelerations(positions, masses)

    positions, velocities = repeat(steps, step, (positions, velocities))
    return 0.5 * jnp.sum(masses * jnp.sum(velocities**2, axis=1)), positions, velocities


def van_der_pol(y):
    return jnp.array([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]])


@port()
def adaptive_runge_kutta(y, end, tolerance):
    def step(t, h, y, peaks):
        h = jnp.minimum(h, end - t)
        k1 = van_der_pol(y)
        k2 = van_der_pol(y + h / 2 * k1)
        k3 = van_der_pol(y + 3 * h / 4 * k2)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = h * jnp.linalg.norm(-5 * k1 + 6 * k2 + 8 * k3 - 9 * van_der_pol(new)) / 72
        good = error <= tolerance
        peaks += good & (y[1] > 0) & (new[1] <= 0)
        factor = jnp.clip(0.9 * (tolerance / (error + 1e-300)) ** (1 / 3), 0.2, 4)
        return jnp.where(good, t + h, t), h * factor, jnp.where(good, new, y), peaks

    return loop_while(lambda t, *_: t < end, step, (0.0, 0.1, y, 0))[2:]


@port(writes=True)
def wave_3d(u, steps):
    inner = slice(1, -1)

    def step(u, previous):
        laplacian = (
            u[2:, inner, inner] + u[:-2, inner, inner] + u[inner, 2:, inner] + u[inner, :-2, inner]
        ) + (u[inner, inner, 2:] + u[inner, inner, :-2] - 6 * u[inner, inner, inner])
        new = 2 * u[inner, inner, inner] - previous[inner, inner, inner] + 0.1 * laplacian
        return previous.at[inner, inner, inner].set(new), u

    pair = repeat(steps, step, (u, u))
    return pair[0], pair[steps % 2]


@port()
def lid_driven_cavity(n, steps):
    gradient, neighbours = grids.gradient, grids.neighbours
    h = 2 / (n - 1)
    dt, viscosity = 0.2 * h * h, 0.1

    def step(u, v, p):
        (ux, uy), (vx, vy) = gradient(u, h), gradient(v, h)
        source = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2

        def relax(_, p):
            p = p.at[1:-1, 1:-1].set((neighbours(p) - h**2 * source) / 4)
            p = p.at[:, -1].set(p[:, -2])
            p = p.at[0].set(p[1])
            return p.at[:, 0].set(p[:, 1]).at[-1].set(0)

        p = lax.fori_loop(0, 30, relax, p)
        px, py = gradient(p, h)
        du = viscosity * (neighbours(u) - 4 * u[1:-1, 1:-1]) / h**2 - px
        dv = viscosity * (neighbours(v) - 4 * v[1:-1, 1:-1]) / h**2 - py
        du -= u[1:-1, 1:-1] * ux + v[1:-1, 1:-1] * uy
        dv -= u[1:-1, 1:-1] * vx + v[1:-1, 1:-1] * vy
        # Adding through `at[].add` would be a scatter, which is slower.
        u = u.at[1:-1, 1:-1].set(u[1:-1, 1:-1] + dt * du)
        v = v.at[1:-1, 1:-1].set(v[1:-1, 1:-1] + dt * dv)
        return u.at[-1].set(1), v, p

    return repeat(steps, step, (jnp.zeros((n, n)),) * 3)


@port(writes=True)
def lattice_boltzmann(f, steps):
    velocities, weights = grids.VELOCITIES, grids.WEIGHTS

    def step(_, f):
        density = f.sum(axis=0)
        velocity = jnp.einsum("id,ixy->dxy", velocities, f) / density
        along = 3 * jnp.einsum("id,dxy->ixy", velocities, velocity)
        speed = 1.5 * (velocity**2).sum(axis=0)
        f += 1.2 * (weights[:, None, None] * density * (1 + along + along**2 / 2 - speed) - f)
        return jnp.stack([jnp.roll(f[i], velocities[i].tolist(), axis=(0, 1)) for i in range(9)])

    f = lax.fori_loop(0, steps, step, f)
    return f.sum(axis=0), f


@port()
def game_of_life(board, steps):
    def step(_, board):
        padded = jnp.pad(board, 1, mode="wrap").astype(jnp.uint8)
        rows, columns = board.shape
        count = sum(padded[i : i + rows, j : j + columns] for i in (0, 1, 2) for j in (0, 1, 2))
        return (count == 3) | (board & (count == 4))

    return lax.fori_loop(0, steps, step, board)


@port()
def mandelbrot(n, limit):
    x, y = jnp.meshgrid(jnp.linspace(-2, 0.6, n), jnp.linspace(-1.2, 1.2, n))
    c = x + 1j * y

    def iterate(step, state):
        z, counts = state
        bounded = jnp.abs(z) < 2.001
        return jnp.where(bounded, z**2 + c, z), jnp.where(bounded, step, counts)

    return lax.fori_loop(0, limit, iterate, (jnp.zeros_like(c), jnp.zeros(c.shape, int)))[1]


@port()
def newton_fractal(n):
    def pixel(i, j):
        return loop_while(
            lambda z, steps: (abs(z**3 - 1) > 1e-6) & (steps < 12),
            lambda z, steps: (z - (z**3 - 1) / (3 * z * z), steps + 1),
            (lax.complex(2 * j / n - 0.987, 2 * i / n - 1.013), jnp.int32(0)),
        )[1]

    return jax.vmap(jax.vmap(pixel, (None, 0)), (0, None))(jnp.arange(n), jnp.arange(n))


@port(writes=True)
def filter_cascade(signal):
    def section(signal, coefficients):
        b, a = coefficients

        def sample(state, x):
            y = b[0] * x + state[0]
            return (b[1] * x - a[0] * y + state[1], b[2] * x - a[1] * y), y

        return lax.scan(sample, (0.0, 0.0), signal)[1], None

    b, a = np.array([s.b for s in grids.SECTIONS]), np.array([s.a for s in grids.SECTIONS])
    signal, _ = lax.scan(section, signal, (b, a))
    return jnp.sqrt(jnp.mean(signal**2)), signal


@port()
def despike_and_smooth(signal, width):
    padded = jnp.pad(signal, width // 2, "edge")
    windows = jnp.stack([padded[k : k + len(signal)] for k in range(width)], axis=1)
    median = jnp.median(windows, axis=1)
    cleaned = jnp.where(jnp.abs(signal - median) > 0.8, median, signal)
    taps = np.hanning(4 * width)
    return jnp.convolve(cleaned, taps / taps.sum(), mode="same")


def softmax(z):
    e = jnp.exp(z - z.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@port(writes=True, trim=list)
def train_perceptron(parameters, x, labels, epochs):
    rows = jnp.arange(len(x))

    def epoch(parameters, _):
        hidden = jnp.tanh(x @ parameters["w1"] + parameters["b1"])
        error = softmax(hidden @ parameters["w2"])
        loss = -jnp.log(error[rows, labels]).mean()
        error = error.at[rows, labels].add(-1)
        back = (error @ parameters["w2"].T) * (1 - hidden**2)
        gradients = {"w1": x.T @ back, "b1": back.sum(axis=0), "w2": hidden.T @ error}
        return {name: parameters[name] - 0.1 * g / len(x) for name, g in gradients.items()}, loss

    parameters, losses = lax.scan(epoch, parameters, length=epochs)
    return losses, parameters


@port()
def attention_block(x, weights):
    normal = (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    q, k, v = ((normal @ w).reshape(len(x), 4, -1).transpose(1, 0, 2) for w in weights)
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
    scores = jnp.where(jnp.tri(len(x), dtype=bool), scores, -jnp.inf)
    y = x + (softmax(scores) @ v).transpose(1, 0, 2).reshape(x.shape)
    return 0.5 * y * (1 + jnp.tanh(0.7978845608 * (y + 0.044715 * y**3)))


@port()
def convolution_layer(images, filters):
    count, height, width, _ = images.shape
    size = len(filters)
    height, width = height - size + 1, width - size + 1
    out = jnp.zeros((count, height, width, filters.shape[-1]))
    for i in range(size):
        for j in range(size):
            out += jnp.tensordot(images[:, i : i + height, j : j + width], filters[i, j], axes=1)
    pooled = jnp.maximum(out, 0).reshape(count, height // 2, 2, width // 2, 2, -1)
    return pooled.max(axis=(2, 4))


@port()
def k_means(points, k):
    def step(count, _, centres, labels):
        labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        moved = jax.ops.segment_sum(points, labels, k) / jnp.bincount(labels, length=k)[:, None]
        done = jnp.allclose(moved, centres)
        return count + 1, done, jnp.where(done, centres, moved), labels

    state = 0, False, points[:k], jnp.zeros(len(points), int)
    *_, centres, labels = loop_while(lambda count, done, *_: (count < 15) & ~done, step, state)
    return centres, jnp.bincount(labels, length=k)


@port(writes=True)
def gaussian_elimination(a, b):
    """A slice cannot shrink from step to step, so masks cover the whole matrix."""
    n, index = len(b), jnp.arange(len(b))

    def eliminate(k, system):
        a, b = system
        pivot = jnp.argmax(jnp.where(index >= k, jnp.abs(a[:, k]), -1))
        pair = jnp.array([k, pivot])
        a, b = a.at[pair].set(a[pair[::-1]]), b.at[pair].set(b[pair[::-1]])
        factors = jnp.where(index > k, a[:, k] / a[k, k], 0)
        return a - factors[:, None] * jnp.where(index >= k, a[k], 0), b - factors * b[k]

    a, b = lax.fori_loop(0, n, eliminate, (a, b))

    def substitute(x, i):
        return x.at[i].set((b[i] - a[i] @ x) / a[i, i]), None

    return lax.scan(substitute, jnp.zeros(n), index, reverse=True)[0], a, b


@port()
def cholesky(a):
    """Products of whole rows need no mask, since the rest of the new row is still zero."""

    def add_row(i, lower):
        def add_element(j, row):
            return row.at[j].set((a[i, j] - row @ lower[j]) / lower[j, j])

        row = lax.fori_loop(0, i, add_element, jnp.zeros(len(a)))
        return lower.at[i].set(row.at[i].set(jnp.sqrt(a[i, i] - row @ row)))

    return lax.fori_loop(0, len(a), add_row, jnp.zeros_like(a))


@port(writes=True)
def gram_schmidt(a):
    columns = a.shape[1]

    def add_column(k, state):
        a, q, r = state
        norm = jnp.linalg.norm(a[:, k])
        unit = a[:, k] / norm

        def project(j, state):
            a, r = state
            overlap = jnp.sum(unit * a[:, j])
            return a.at[:, j].set(a[:, j] - overlap * unit), r.at[k, j].set(overlap)

        a, r = lax.fori_loop(k + 1, columns, project, (a, r.at[k, k].set(norm)))
        return a, q.at[:, k].set(unit), r

    state = a, jnp.zeros_like(a), jnp.zeros((columns, columns))
    a, q, r = lax.fori_loop(0, columns, add_column, state)
    return (q, r), a


@port(trim=lambda result: (result[0], result[1][: result[2]]))
def sparse_conjugate_gradient(b):
    def apply(v):
        return 2.05 * v - jnp.pad(v[:-1], (1, 0)) - jnp.pad(v[1:], (0, 1))

    def step(x, history, count, r, p, previous):
        ap = apply(p)
        alpha = previous / (p @ ap)
        x, r = x + alpha * p, r - alpha * ap
        rho = r @ r
        return x, history.at[count].set(jnp.sqrt(rho)), count + 1, r, r + rho / previous * p, rho

    def unfinished(x, history, count, r, p, rho):
        return (count < 60) & (jnp.sqrt(rho) >= 1e-5)

    return loop_while(unfinished, step, (jnp.zeros_like(b), jnp.zeros(60), 0, b, b, b @ b))[:3]


@port()
def kalman_filter(observations):
    move = np.eye(4) + 0.1 * np.eye(4, k=2)
    observe, noise = np.eye(2, 4), 0.5 * np.eye(2)

    def step(belief, z):
        state = move @ belief[0]
        covariance = move @ belief[1] @ move.T + 0.01 * np.eye(4)
        gain = covariance @ observe.T @ jnp.linalg.inv(observe @ covariance @ observe.T + noise)
        state = state + gain @ (z - observe @ state)
        return (state, (np.eye(4) - gain @ observe) @ covariance), state

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1]


@port()
def edit_distance(a, b):
    def next_row(above, symbol):
        def cell(left, inputs):
            diagonal, up, other = inputs
            best = jnp.minimum(jnp.minimum(up + 1, left + 1), diagonal + (symbol != other))
            return best, best

        _, row = lax.scan(cell, above[0] + 1, (above[:-1], above[1:], b))
        return jnp.concatenate([above[:1] + 1, row]), None

    return lax.scan(next_row, jnp.arange(len(b) + 1), a)[0][-1]


@port()
def knapsack(weights, values, capacity):
    def consider(best, item):
        weight, value = item
        padded = jnp.pad(best, (capacity, 0), constant_values=-jnp.inf)
        shifted = lax.dynamic_slice_in_dim(padded, capacity - weight, capacity + 1)
        return jnp.maximum(best, shifted + value), None

    return lax.scan(consider, jnp.zeros(capacity + 1), (weights, values))[0][-1]


@port()
def viterbi(transitions, emissions, observed):
    def forward(scores, symbol):
        candidates = scores[:, None] + transitions
        return candidates.max(axis=0) + emissions[:, symbol], candidates.argmax(axis=0)

    scores, parents = lax.scan(forward, emissions[:, observed[0]], observed[1:])
    first, rest = lax.scan(lambda at, row: (row[at], at), scores.argmax(), parents, reverse=True)
    return jnp.concatenate([first[None], rest])


@port(writes=True)
def floyd_warshall(distances):
    def relax(k, distances):
        return jnp.minimum(distances, distances[:, k, None] + distances[k])

    distances = lax.fori_loop(0, len(distances), relax, distances)
    return distances.max(), distances


@port()
def maze_distances(walls):
    """The queue is an array with room for every cell."""
    rows, columns = walls.shape
    moves = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])

    def visit(head, tail, queue, distance):
        i, j = queue[head]
        around = queue[head] + moves
        y, x = around.T
        inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
        new = inside & ~walls[y, x] & (distance[y, x] < 0)
        # A write that is out of bounds is dropped.
        distance = distance.at[jnp.where(new, y, rows), x].set(distance[i, j] + 1)
        queue = queue.at[jnp.where(new, tail + new.cumsum() - 1, len(queue))].set(around)
        return head + 1, tail + new.sum(), queue, distance

    state = 0, 1, jnp.ones((walls.size, 2), int), jnp.full(walls.shape, -1).at[1, 1].set(0)
    return loop_while(lambda head, tail, *_: head < tail, visit, state)[-1]
