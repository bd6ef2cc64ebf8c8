"""The array programs as JAX needs them. The arguments that the original writes are donated."""

import jax.numpy as jnp
from jax import lax
from programs import arrays

rotate_rows, scatter_matrix = arrays.rotate_rows, arrays.scatter_matrix
both_ways, correlation = arrays.both_ways, arrays.correlation


def column_dots(lower, table):
    """A slice cannot shrink from step to step, so a mask covers the whole column."""
    index = jnp.arange(len(table))

    def add_row(i, table):
        column = jnp.where(index > i, lower[:, i], 0)
        _, dots = lax.scan(lambda _, other: (None, column @ other), None, table.T)
        return table.at[i].set(table[i] + dots)

    return lax.fori_loop(0, len(table), add_row, table)


def weighted_bins(values, weights):
    return jnp.histogram(values, 500, weights=weights)[0]


def two_products(alpha, a, b, c, beta, d):
    return alpha * a @ b @ c + beta * d


def rank_two_update(a, u, v, p, q, y):
    a += jnp.outer(u, v) + jnp.outer(p, q)
    return 1.5 * (a @ (1.2 * (y @ a) + y)), a


def forward_substitution(lower, b):
    """Products of whole rows need no mask, since the rest of `x` is still zero."""

    def solve(i, x):
        return x.at[i].set((b[i] - lower[i] @ x) / lower[i, i])

    return lax.fori_loop(0, len(b), solve, jnp.zeros_like(b))


def limited_flux(q, out):
    curve = q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2] - 4 * q[1:-1, 1:-1]
    east, north = curve[1:, 1:-1] - curve[:-1, 1:-1], curve[1:-1, 1:] - curve[1:-1, :-1]
    east, north = jnp.where(east > 0.1, 0.1, east), jnp.where(north > 0.1, 0.1, north)
    return q[2:-2, 2:-2] - 0.1 * (east[1:] - east[:-1] + north[:, 1:] - north[:, :-1])


def shallow_water(height, u, v, steps):
    def step(_, fields):
        height, u, v = fields
        u -= 0.2 * jnp.pad(height[1:] - height[:-1], ((1, 1), (0, 0)))
        v -= 0.2 * jnp.pad(height[:, 1:] - height[:, :-1], ((0, 0), (1, 1)))
        return height - 0.2 * (u[1:] - u[:-1] + v[:, 1:] - v[:, :-1]), u, v

    return lax.fori_loop(0, steps, step, (height, u, v))


def vertical_diffusion(field, mixing):
    def eliminate(lower, level):
        (below, ratio, value), (right, mix) = lower, level
        pivot = 1 + mix + below * (1 - ratio)
        ratio, value = mix / pivot, (right + below * value) / pivot
        return (mix, ratio, value), (ratio, value)

    def substitute(above, level):
        value = level[1] + level[0] * above
        return value, value

    zero = jnp.zeros(field.shape[:2])
    levels = jnp.moveaxis(field, 2, 0), jnp.moveaxis(mixing, 2, 0)
    _, eliminated = lax.scan(eliminate, (zero, zero, zero), levels)
    return jnp.moveaxis(lax.scan(substitute, zero, eliminated, reverse=True)[1], 0, 2)


def upwind_advection(tracer, u, v):
    east = u * jnp.where(u > 0, tracer[:, :, :-1], tracer[:, :, 1:])
    north = v * jnp.where(v > 0, tracer[:, :-1], tracer[:, 1:])
    outflow = east[:, 1:-1, 1:] - east[:, 1:-1, :-1] + north[:, 1:, 1:-1] - north[:, :-1, 1:-1]
    return tracer[:, 1:-1, 1:-1] - 0.1 * outflow


def wide_layer(batch, weights):
    return jnp.maximum(batch @ weights, 0)


def softmax_scores(scores):
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def feed_forward(x, up, down):
    normal = (x - x.mean(axis=-1, keepdims=True)) / jnp.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    h = normal @ up
    return x + (0.5 * h * (1 + jnp.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))) @ down


def batch_norm(x, shortcut, gain, bias):
    mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
    return jnp.maximum((x - mean) / jnp.sqrt(variance + 1e-5) * gain + bias + shortcut, 0)


WITH_ARGUMENTS = {"rank_two_update", "shallow_water"}
"""These return the original's result first, and then the other arrays that it writes."""
