"""Derivatives match finite differences of the plain program; `vmap` matches a Python loop."""

import numpy as np
import pytest
from oracle import Corpus, central_difference, close, rand, same

import qiln
from qiln import lax

corpus = Corpus()


@corpus.add((rand(3),), (-rand(5),))
def branch(x):
    return np.sum(np.sin(x) * x) if x[0] > 0 else np.prod(x)


@corpus.add((rand(3), 0), (rand(3), 1), (rand(4), 9))
def switch(x, k):
    return lax.switch(k, [lambda v: np.exp(v).sum(), lambda v: 1.0, lambda v: v @ v * x[0]], x)


@corpus.add((rand(4), 5), (rand(2), 0))
def loop_with_run_time_count(x, steps):
    a = np.ones_like(x)
    for i in range(steps):
        a = np.tanh(a * x + i)
    return a.sum()


@corpus.add((rand(3),), (rand(6),))
def while_until_converged(x):
    a = 2 + x
    while a.max() > 1.01:
        a = np.sqrt(a)
    return a.sum()


@corpus.add((rand(2), 4), (rand(3), 1))
def loop_that_resizes(x, steps):
    for _ in range(steps):
        x = np.concatenate([x * x[0], np.cos(x)])
    return x @ x


@corpus.add((rand(8),), (rand(3),))
def size_depends_on_data(x):
    kept = np.sort(x[x > 0])
    return np.sum(kept**2 * np.arange(len(kept)))


@corpus.add((rand(5),), (rand(9),))
def writes_in_place(x):
    a = x.copy()
    for i in range(1, len(a)):
        if a[i] < -0.95:
            break
        a[i] += a[i - 1] * a[i]
    a[::2] *= a[0]
    return a.sum()


@corpus.add((rand(3, 3),), (rand(4, 4),))
def linear_algebra(m):
    a = m @ m.T + np.eye(len(m))
    return np.linalg.solve(a, m[0]) @ m[1] + np.log(np.diag(np.linalg.cholesky(a))).sum()


@corpus.add((rand(4),), (rand(3),))
def through_complex_numbers(x):
    return np.abs(np.sum(np.exp(1j * x) * x)) ** 2


@corpus.each
def test_reverse_mode(f, calls, options):
    gradient = qiln.jit(qiln.grad(f))
    for args in calls:
        close(gradient(*args), central_difference(f, *args))
        close(qiln.grad(qiln.checkpoint(f))(*args), central_difference(f, *args))
    assert gradient.stats.compiles == 1


@corpus.each
def test_forward_mode(f, calls, options):
    for x, *rest in calls:
        direction = rand(*x.shape, seed=5)
        want = np.sum(central_difference(f, x, *rest) * direction)
        close(qiln.jvp(lambda x: f(x, *rest), (x,), (direction,))[1], want)
        close(qiln.linearize(lambda x: f(x, *rest), x)[1](direction), want)


@corpus.each
def test_second_derivatives(f, calls, options):
    gradient = qiln.jit(qiln.grad(f))
    want = central_difference(gradient, *calls[0])
    close(qiln.hessian(f)(*calls[0]), want)
    close(qiln.jacrev(qiln.grad(f))(*calls[0]), want)


@corpus.each
def test_vmap(f, calls, options):
    x, *rest = calls[0]
    batch, axes = np.stack([x, -x, x[::-1] / 2]), (0, *[None] * len(rest))
    same(
        qiln.jit(qiln.vmap(f, in_axes=axes))(batch, *rest),
        np.array([f(row, *rest) for row in batch]),
    )
    close(
        qiln.vmap(qiln.grad(f), in_axes=axes)(batch, *rest),
        np.array([central_difference(f, r, *rest) for r in batch]),
    )


def test_untaken_branch_leaks_no_nan_into_a_batched_gradient():
    def f(x):
        return lax.cond(x > 0, np.sqrt, lambda v: 0 * v, x)

    same(
        qiln.grad(lambda xs: qiln.vmap(f)(xs).sum())(np.array([4.0, 0.0, -1.0])),
        np.array([0.25, 0, 0]),
    )


def test_untaken_branch_raises_nothing_in_a_batch():
    table = rand(3)

    def lookup(i):
        return table[i] if i < 3 else -1.0

    same(qiln.vmap(lookup)(np.array([0, 99, 2])), np.array([table[0], -1, table[2]]))


def test_trees_aux_and_argnums():
    def loss(scale, p):
        return scale * np.sum(p["w"] ** 2) + p["b"], p["b"] * 2

    p = {"w": rand(3), "b": 0.5}
    (value, aux), (d_scale, d_p) = qiln.value_and_grad(loss, argnums=(0, 1), has_aux=True)(2.0, p)
    same(
        (value, aux, d_scale, d_p),
        (*loss(2.0, p), np.sum(p["w"] ** 2), {"w": 4 * p["w"], "b": 1.0}),
    )


def test_vjp_and_transpose():
    m, x, y = rand(2, 3), rand(3), rand(2)

    def linear(v):
        return lax.cond(m[0, 0] > 0, lambda: m @ v, lambda: v[:2])

    same(qiln.vjp(linear, x)[1](y), (m.T @ y,))
    same(qiln.linear_transpose(linear, x)(y), (m.T @ y,))


def test_custom_vjp():
    @qiln.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))
    assert qiln.jit(qiln.grad(lambda x: 5 * clipped(x)))(2.0) == 1


def test_gradient_of_an_array_output_is_refused():
    with pytest.raises(TypeError, match="scalar"):
        qiln.grad(np.sin)(rand(3))
