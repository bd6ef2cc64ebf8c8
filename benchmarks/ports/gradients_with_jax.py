"""JAX's reverse mode needs loops of a fixed count. These replace the ports that have others."""

import jax
import jax.numpy as jnp
from jax import lax


def k_means(points, k):
    def step(_, centres):
        labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
        moved = jax.ops.segment_sum(points, labels, k) / jnp.bincount(labels, length=k)[:, None]
        return jnp.where(jnp.allclose(moved, centres), centres, moved)

    return lax.fori_loop(0, 15, step, points[:k])


def cholesky(a):
    """A column at a time, under a mask."""
    index = jnp.arange(len(a))

    def add_column(j, lower):
        rest = a[:, j] - lower @ lower[j]
        return lower.at[:, j].set(jnp.where(index >= j, rest / jnp.sqrt(rest[j]), 0))

    return lax.fori_loop(0, len(a), add_column, jnp.zeros_like(a))


def gram_schmidt(a):
    """All the later columns are projected at once, under a mask."""
    index = jnp.arange(a.shape[1])

    def add_column(a, k):
        unit = a[:, k] / jnp.linalg.norm(a[:, k])
        return a - jnp.outer(unit, jnp.where(index > k, unit @ a, 0)), unit

    return lax.scan(add_column, a, index)[1].T


def sparse_conjugate_gradient(b):
    """Once it has converged, its steps have length zero."""

    def step(_, state):
        x, r, p, previous = state
        ap = 2.05 * p - jnp.pad(p[:-1], (1, 0)) - jnp.pad(p[1:], (0, 1))
        alpha = jnp.where(jnp.sqrt(previous) < 1e-5, 0, previous / (p @ ap))
        x, r = x + alpha * p, r - alpha * ap
        rho = r @ r
        return x, r, r + rho / previous * p, rho

    return lax.fori_loop(0, 60, step, (jnp.zeros_like(b), b, b, b @ b))[0]
