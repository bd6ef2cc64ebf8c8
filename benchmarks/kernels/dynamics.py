"""Particles, adaptive integrators and Monte Carlo."""

import math

import numpy as np

from kernels.registry import kernel, rand


def accelerations(positions, masses):
    gaps = positions[None, :, :] - positions[:, None, :]
    inverse_cubes = ((gaps**2).sum(axis=-1) + 0.01) ** -1.5
    return (gaps * (masses * inverse_cubes)[..., None]).sum(axis=1)


@kernel(lambda n: (rand(n, 3), rand(n, 3, seed=1), (rand(n) + 1.5) / n, 10), 400)
def n_body(positions, velocities, masses, steps):
    dt = 0.01
    for _ in range(steps):
        velocities += dt / 2 * accelerations(positions, masses)
        positions += dt * velocities
        velocities += dt / 2 * accelerations(positions, masses)
    return 0.5 * np.sum(masses * np.sum(velocities**2, axis=1))


def van_der_pol(y):
    return np.array([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]])


@kernel(lambda n: (np.array([2.0, 0.0]), n / 2, 1e-6), 200)
def adaptive_runge_kutta(y, end, tolerance):
    t, h, peaks = 0.0, 0.1, []
    while t < end:
        h = min(h, end - t)
        k1 = van_der_pol(y)
        k2 = van_der_pol(y + h / 2 * k1)
        k3 = van_der_pol(y + 3 * h / 4 * k2)
        new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = h * np.linalg.norm(-5 * k1 + 6 * k2 + 8 * k3 - 9 * van_der_pol(new)) / 72
        if error <= tolerance:
            if y[1] > 0 >= new[1]:
                peaks.append(new[0])
            t, y = t + h, new
        h *= min(4, max(0.2, 0.9 * (tolerance / (error + 1e-300)) ** (1 / 3)))
    return y, len(peaks)


def refine(f, a, b, whole, tolerance):
    middle = (a + b) / 2
    left, right = simpson(f, a, middle), simpson(f, middle, b)
    if abs(left + right - whole) <= 15 * tolerance:
        return left + right + (left + right - whole) / 15
    return refine(f, a, middle, left, tolerance / 2) + refine(f, middle, b, right, tolerance / 2)


def simpson(f, a, b):
    return (b - a) / 6 * (f(a) + 4 * f((a + b) / 2) + f(b))


@kernel(lambda n: (float(n), 1e-10), 300)
def adaptive_quadrature(frequency, tolerance):
    def f(x):
        return math.exp(-x) * math.sin(frequency * x * x)

    return refine(f, 0.0, 1.0, simpson(f, 0.0, 1.0), tolerance)


@kernel(lambda n: (n, 10, 7), 60)
def ising_model(n, sweeps, seed):
    rng = np.random.default_rng(seed)
    spins = np.where(rng.random((n, n)) < 0.5, -1, 1)
    for _ in range(sweeps * n * n):
        i, j = rng.integers(n), rng.integers(n)
        around = spins[i - 1, j] + spins[(i + 1) % n, j] + spins[i, j - 1] + spins[i, (j + 1) % n]
        cost = 2 * spins[i, j] * around
        if cost <= 0 or rng.random() < np.exp(-0.45 * cost):
            spins[i, j] *= -1
    return spins.mean()
