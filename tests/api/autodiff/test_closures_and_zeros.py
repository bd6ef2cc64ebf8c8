"""`symbolic_zeros`, `custom_gradient` and `closure_convert`."""

import pickle
from functools import partial

import jax
import numpy as np
import pytest
from oracle import close, rand, same

import qiln
from qiln import lax

X = rand(3)


def like_jax(make, *args):
    """`make(library, numpy, SymbolicZero)` gives the function."""
    with jax.enable_x64():
        want = jax.jit(make(jax, jax.numpy, jax.custom_derivatives.SymbolicZero))(*args)
    got = qiln.jit(make(qiln, np, qiln.SymbolicZero))(*args)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        close(ours, np.asarray(theirs))


def test_symbolic_zeros():
    sine = qiln.custom_jvp(lambda x: np.sin(x))
    sine.defjvp(lambda p, t: (np.sin(p[0]), 2 * t[0]), symbolic_zeros=True)
    assert qiln.grad(sine)(0.0) == 2


def test_a_jvp_rule_sees_which_tangents_are_zero():
    def make(lib, np, Zero):
        f = lib.custom_jvp(lambda x, y, k: (x * y, y))

        def rule(primals, tangents):
            dx, dy, dk = tangents
            assert isinstance(dk, Zero) and dy.shape == primals[1].shape
            slope = 7 * dx if isinstance(dy, Zero) else dy if type(dx) is Zero else dx - 3 * dy
            return f(*primals), (slope, dy)

        f.defjvp(rule, symbolic_zeros=True)

        def loss(x, y):
            a, b = f(x, 2 * y, 1)
            return (a * b + f(x, lib.lax.stop_gradient(x), 1)[0]).sum()

        return lambda x: [lib.grad(loss, k)(x, x + 1) for k in (0, 1, (0, 1))]

    like_jax(make, X)


def test_a_tangent_that_arrives_in_a_later_iteration_is_no_zero():
    f = qiln.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda p, t: (f(*p), t[0] if isinstance(t[0], qiln.SymbolicZero) else 2 * t[0]), True)

    def loss(x):
        a = np.zeros(3)
        for _ in range(len(x)):
            a += f(a) + x
        return a.sum()

    same(pickle.loads(pickle.dumps(qiln.grad(loss)))(X), np.full(3, 13.0))


def test_vjp_rules_see_perturbed_arguments_and_unused_results():
    def make(lib, np, Zero):
        f = lib.custom_vjp(lambda k, x, y: (x * y, x + y), nondiff_argnums=(0,))

        def forward(k, x, y):
            return f(k, x.value, y.value), 1.0 * x.perturbed + 2.0 * y.perturbed

        def backward(k, code, cotangents):
            first, second = cotangents
            if isinstance(second, Zero):
                return k * code * first, second
            return (second if isinstance(first, Zero) else first * second), code * second

        f.defvjp(forward, backward, symbolic_zeros=True)

        def loss(x, y):
            a, b = f(5, x, x)
            return (f(3, x, y)[0] + f(4, y, x)[1] + a * b).sum()

        return lambda x: (lib.grad(loss)(x, x + 1), lib.vmap(lib.grad(loss, 1))(x, x))

    like_jax(make, X)


def test_custom_gradient():
    def make(lib, np, Zero):
        @lib.custom_gradient
        def scaled(x, y):
            both = np.sin(x) * y
            return {"out": both}, lambda g: (g["out"] * both, (g["out"] * x).sum())

        @lib.custom_gradient
        def clipped(x):
            return x, lambda g: np.clip(g, -0.5, 0.5)

        def loss(x, y):
            return (clipped(scaled(x, y)["out"]) ** 2).sum()

        return lambda x: (loss(x, 2.0), lib.value_and_grad(loss, (0, 1))(x, 2.0))

    like_jax(make, X)
    assert qiln.custom_gradient(lambda x: (x + 1, None))(1.0) == 2
    with pytest.raises(TypeError, match="a result and the function for its gradient"):
        qiln.grad(qiln.custom_gradient(lambda x: x))(1.0)


def test_closure_convert():
    def make(lib, np, Zero):
        @partial(lib.custom_vjp, nondiff_argnums=(0,))
        def apply(f, x, *closed):
            return f(x, *closed)

        def backward(f, args, g):
            return tuple(2 * each for each in lib.vjp(f, *args)[1](g))

        apply.defvjp(lambda f, *args: (f(*args), args), backward)

        def loss(w, x, fixed):
            converted, closed = lib.closure_convert(lambda v: np.sin(v * w + fixed).sum(), x)
            assert len(closed) == 1 or lib is jax  # It also takes out what has no tangent.
            return apply(converted, x, *closed)

        return lambda x: lib.value_and_grad(loss, (0, 1))(x, x * x, x + 1)

    like_jax(make, X)
    assert qiln.closure_convert(np.sin, 1.0) == (np.sin, [])


def test_jvp_of_a_function_that_returns_a_comprehension():
    order = np.array([1, 0])
    _, tangents = qiln.jvp(lambda x: [x[i] for i in order], (np.ones(2),), (np.arange(2.0),))
    assert tangents == [1, 0]


def test_other_transformations_of_a_comprehension():
    def f(x):
        return [v * v for v in x]

    same(qiln.jacrev(f)(X), list(np.diag(2 * X)))
    same(qiln.vmap(f)(X[None]), list(X[:, None] ** 2))
    same(qiln.jit(lambda x: lax.scan(lambda c, _: (f(c), f(c)), f(x), length=1)[0])(X), list(X**4))
