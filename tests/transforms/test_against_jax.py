"""JAX is the oracle for conventions: complex numbers, ties, kinks, and the shapes of results."""

from types import SimpleNamespace

import numpy as np
import pytest
from oracle import expression, listed, rand, same

import qiln


@pytest.fixture(scope="module")
def jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def both(jax, params, source):
    """The expression as a function on qiln, where `q` is the library, and as one on JAX."""
    ours, theirs = expression(params, source), expression(params, source)
    ours.__globals__["q"] = qiln
    theirs.__globals__.update(np=jax.numpy, q=SimpleNamespace(**vars(jax)))
    return ours, lambda *args: jax.tree.map(
        np.asarray, theirs(*jax.tree.map(jax.numpy.asarray, args))
    )


@pytest.mark.parametrize(
    "source",
    listed("""
    q.grad(lambda z: np.abs(z).sum())(z); q.grad(lambda z: (z**2).imag.sum() + np.angle(z[0]))(z)
    q.grad(lambda z: np.sum(np.exp(z) / z[0]), holomorphic=True)(z); q.vjp(np.conj, z)[1](z * z)
    q.jvp(lambda z: np.abs(z) * z.real, (z,), (z * z,)); q.vjp(lambda x: x * z, x)[1](z)
    q.jacfwd(lambda x: np.exp(1j * x) * z)(x); q.jacrev(lambda z: (z * z[::-1]).real)(z)
    q.jacrev(np.sin, holomorphic=True)(z); q.linear_transpose(lambda z: (z * 2j).imag, z)(x)
    q.grad(lambda m: np.linalg.det(m * z).imag + np.linalg.solve(m, z).real.sum())(m)
    q.grad(lambda x: np.abs(x - x[0] * 1.0).sum())(x); q.grad(lambda x: np.clip(x, 0, 1).sum())(t)
    q.grad(lambda t: t.max() + np.minimum(t, 0).sum())(t); q.grad(lambda t: np.sort(t) @ x)(t)
    q.hessian(lambda p: np.sum(p["a"] ** 3) * p["b"])({"a": m, "b": x[0]})
    q.jacrev(lambda a, b: (a @ b, b[0]), (0, 1))(m, x); q.vmap(q.jacfwd(np.tanh), 1, -1)(m)
    q.grad(lambda m: np.linalg.eigh(m @ m.T)[0] @ x + np.linalg.cholesky(m @ m.T).sum())(m)
    q.grad(lambda x: q.lax.scan(lambda c, v: (c * v, c + v), x[0], x, reverse=True)[1] @ x)(x)
    q.hessian(lambda x: q.lax.fori_loop(0, 3, lambda i, v: np.sin(v) * x[i], x).sum())(x)
    q.jvp(lambda v: q.lax.while_loop(lambda c: c < 9, lambda c: c * c + 1, v), (x[0],), (x[1],))
    q.vmap(q.grad(lambda v, k: q.lax.switch(k, [np.sin, np.exp], v)))(x, np.arange(3) - 1)
    q.grad(lambda x: q.checkpoint(lambda v: q.lax.cond(v[0] > 0, np.cos, np.sin, v))(x) @ x)(x)
    q.linearize(lambda x: q.lax.select(x > 0, x * x, q.lax.stop_gradient(x)), x)[1](t)
    """),
)
def test_same_as_jax(jax, source):
    ours, theirs = both(jax, "x, z, m, t", source)
    args = rand(3), rand(3, seed=1) + 1j * rand(3, seed=2), rand(3, 3), np.array([1.0, 0, 1])
    want = theirs(*args)
    same(qiln.jit(ours)(*args), want)
    same(ours(*args), want)
