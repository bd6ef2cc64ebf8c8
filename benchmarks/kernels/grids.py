"""Stencils, fluid solvers, fractals and filters."""

import numpy as np

from kernels.registry import kernel, rand


@kernel(lambda n: (rand(n, n, n), 20), 90)
def wave_3d(u, steps):
    previous = u.copy()
    inner = slice(1, -1)
    for _ in range(steps):
        laplacian = (
            u[2:, inner, inner] + u[:-2, inner, inner] + u[inner, 2:, inner] + u[inner, :-2, inner]
        ) + (u[inner, inner, 2:] + u[inner, inner, :-2] - 6 * u[inner, inner, inner])
        previous[inner, inner, inner] = (
            2 * u[inner, inner, inner] - previous[inner, inner, inner] + 0.1 * laplacian
        )
        u, previous = previous, u
    return u


def gradient(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h), (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def neighbours(f):
    return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]


@kernel(lambda n: (n, 20), 150)
def lid_driven_cavity(n, steps):
    h = 2 / (n - 1)
    dt, viscosity = 0.2 * h * h, 0.1
    u, v, p = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n))
    for _ in range(steps):
        (ux, uy), (vx, vy) = gradient(u, h), gradient(v, h)
        source = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2
        for _ in range(30):
            p[1:-1, 1:-1] = (neighbours(p) - h**2 * source) / 4
            p[:, -1], p[0], p[:, 0], p[-1] = p[:, -2], p[1], p[:, 1], 0
        px, py = gradient(p, h)
        du = viscosity * (neighbours(u) - 4 * u[1:-1, 1:-1]) / h**2 - px
        dv = viscosity * (neighbours(v) - 4 * v[1:-1, 1:-1]) / h**2 - py
        du -= u[1:-1, 1:-1] * ux + v[1:-1, 1:-1] * uy
        dv -= u[1:-1, 1:-1] * vx + v[1:-1, 1:-1] * vy
        u[1:-1, 1:-1] += dt * du
        v[1:-1, 1:-1] += dt * dv
        u[-1] = 1
    return u, v, p


VELOCITIES = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])
WEIGHTS = np.outer([2 / 3, 1 / 6, 1 / 6], [2 / 3, 1 / 6, 1 / 6]).ravel()


@kernel(lambda n: (1 + 0.05 * rand(9, n, n), 20), 200)
def lattice_boltzmann(f, steps):
    for _ in range(steps):
        density = f.sum(axis=0)
        velocity = np.einsum("id,ixy->dxy", VELOCITIES, f) / density
        along = 3 * np.einsum("id,dxy->ixy", VELOCITIES, velocity)
        speed = 1.5 * (velocity**2).sum(axis=0)
        f += 1.2 * (WEIGHTS[:, None, None] * density * (1 + along + along**2 / 2 - speed) - f)
        for i in range(9):
            f[i] = np.roll(f[i], (VELOCITIES[i, 0], VELOCITIES[i, 1]), axis=(0, 1))
    return f.sum(axis=0)


@kernel(lambda n: (rand(n, n) > 0.4, 30), 700)
def game_of_life(board, steps):
    for _ in range(steps):
        padded = np.pad(board, 1, mode="wrap").astype(np.uint8)
        rows, columns = board.shape
        count = sum(padded[i : i + rows, j : j + columns] for i in (0, 1, 2) for j in (0, 1, 2))
        board = (count == 3) | (board & (count == 4))
    return board


@kernel(lambda n: (n, 30), 400)
def mandelbrot(n, limit):
    x, y = np.meshgrid(np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, n))
    c = x + 1j * y
    z, counts = np.zeros_like(c), np.zeros(c.shape, dtype=int)
    for step in range(limit):
        bounded = np.abs(z) < 2.001
        counts[bounded] = step
        z[bounded] = z[bounded] ** 2 + c[bounded]
    return counts


@kernel(lambda n: (n,), 150)
def newton_fractal(n):
    steps = np.zeros((n, n), np.int32)
    for i in range(n):
        for j in range(n):
            z = complex(2 * j / n - 0.987, 2 * i / n - 1.013)
            while abs(z**3 - 1) > 1e-6 and steps[i, j] < 12:
                z -= (z**3 - 1) / (3 * z * z)
                steps[i, j] += 1
    return steps


class Biquad:
    def __init__(self, k):
        self.b, self.a = (0.2, 0.4 - 0.01 * k, 0.2), (-0.4, 0.2 + 0.01 * k)

    def __call__(self, signal):
        first = second = 0.0
        for i, x in enumerate(signal):
            y = self.b[0] * x + first
            first = self.b[1] * x - self.a[0] * y + second
            second = self.b[2] * x - self.a[1] * y
            signal[i] = y


SECTIONS = [Biquad(k) for k in range(12)]


@kernel(lambda n: (rand(100 * n),), 200)
def filter_cascade(signal):
    for k in range(len(SECTIONS)):
        SECTIONS[k](signal)
    return np.sqrt(np.mean(signal**2))


@kernel(lambda n: (rand(500 * n), 9), 500)
def despike_and_smooth(signal, width):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(signal, width // 2, "edge"), width)
    median = np.median(windows, axis=1)
    cleaned = np.where(np.abs(signal - median) > 0.8, median, signal)
    taps = np.hanning(4 * width)
    return np.convolve(cleaned, taps / taps.sum(), mode="same")
