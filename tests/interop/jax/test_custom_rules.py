"""Rules that were written for JAX get its arrays and its classes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

X = np.linspace(0.5, 2.0, 4)


@jax.custom_jvp
def product(x, y):
    return x * y


@partial(product.defjvp, symbolic_zeros=True)
def _(primals, tangents):
    dx, dy = tangents
    assert type(dy) is SymbolicZero and dy.shape == primals[1].shape
    return product(*primals), 7 * dx


@jax.custom_vjp
def pair(x, y):
    return x * y, y


def forward(x, y):
    return pair(*custom_vjp_primal_tree_values((x, y))), 1.0 * x.perturbed + 2.0 * y.perturbed


def backward(code, cotangents):
    assert isinstance(cotangents[1], SymbolicZero)
    return cotangents[0].at[0].add(code), cotangents[1]


pair.defvjp(forward, backward, symbolic_zeros=True)


@jax.custom_gradient
def clipped(x):
    return jnp.sin(x), lambda g: (jnp.clip(g * x, -1, 1),)


@jax.custom_batching.custom_vmap
def shifted(x, w):
    return x + w


@shifted.def_vmap
def _(size, batched, x, w):
    return x.at[0].add(size + 10 * batched[0] + 100 * batched[1]) + w, True


def test_rules_from_outside(agree):
    def f(x):
        slope = jax.grad(lambda v: (product(v, x) + pair(v, x)[0] + clipped(v)).sum())(x)
        return slope, jax.vmap(shifted, (0, None))(x, 2.0), shifted(x, x), clipped(x)

    agree(f, (jnp.asarray(X),), oracle=jax.jit(f))


def test_rules_made_inside(agree):
    def f(x):
        doubled = jax.custom_batching.custom_vmap(jnp.sin)
        doubled.def_vmap(lambda size, batched, v: (v.at[1].set(0), batched[0]))

        def loss(w):
            converted, closed = jax.closure_convert(lambda v: jnp.sin(v * w), x)
            return converted(x, *closed).at[0].set(0).sum()

        return jax.vmap(doubled)(x), jax.grad(loss)(x)

    agree(f, (jnp.asarray(X),), oracle=jax.jit(f))


@pytest.mark.parametrize("x64", [False, True], indirect=True)
def test_the_dtypes_of_collectives(agree, x64):
    def each(v):
        k = lax.axis_index("i")
        return lax.psum((v > 1, k), "i"), lax.pmean((v, k, v > 1), "i"), lax.all_gather(k, "i")

    def f(x):
        return jax.vmap(each, axis_name="i")(x)

    agree(f, (jnp.asarray(X),), oracle=jax.jit(f))


@jax.custom_batching.custom_vmap
def centred(x):
    return x


@centred.def_vmap
def _(size, batched, x):
    return x - x.max(0) + 100 * size, True


def test_map_gives_a_batching_rule_each_chunk(agree):
    def f(x, size):
        def mapped(v):
            return lax.map(lambda row: {"y": jnp.sin(centred(row["x"]))}, {"x": v}, batch_size=size)

        return mapped(x), lax.map(centred, x)

    rows = jnp.arange(14.0).reshape(7, 2) ** 2
    agree(f, (rows, 3), (rows[:6], 3), (rows, 0), (rows, 10**12), (rows[:2], 1))


def test_collectives_that_move_values(agree):
    def each(v):
        count = lax.axis_size("i")
        ring = [(k, (k + 1) % count) for k in range(count)]
        return (
            lax.ppermute((v, v > 2), "i", ring),
            lax.all_to_all(v, "i", 0, 0),
            (lax.psum_scatter(v, "i")),
        )

    def f(x):
        return jax.vmap(each, axis_name="i")(x)

    agree(f, *[(jnp.arange(n * n, dtype=jnp.float32).reshape(n, n),) for n in (3, 2)])


def test_extremes_of_an_empty_batch(agree):
    def f(x):
        return jax.vmap(lambda v: (lax.pmax(v, "i"), lax.pmin(v, "i")), 0, (0, None), "i")(x)

    agree(f, (jnp.zeros((0, 2)),), (jnp.arange(6.0).reshape(3, 2),))
