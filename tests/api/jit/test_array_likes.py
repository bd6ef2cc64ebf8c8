"""Transformations and `lax` on other libraries' arrays. JAX's own functions are the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import same

import qiln
from qiln import lax

pytestmark = pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
XS = np.arange(4, dtype=np.float32)


class Wrapped:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.data)


def as_numpy(tree):
    return jax.tree.map(np.asarray, tree)


def control(lax, xs):
    start = jnp.zeros(2, np.float32)
    return (
        lax.scan(lambda c, x: (c + x, {"y": jnp.sin(x) * c}), start, xs, reverse=True),
        lax.scan(lambda c, x: (jnp.sin(x) + c, c), np.float32(0), jnp.asarray(xs)),
        lax.fori_loop(0, jnp.int32(3), lambda i, a: a.at[0].add(1), start),
        lax.while_loop(lambda a: a[0] < 3, lambda a: a + 1, start),
        lax.cond(jnp.sum(xs) > 1, jnp.cos, jnp.sin, xs),
        lax.switch(jnp.argmax(xs), [jnp.cos, lambda a: -a], xs),
        lax.select(jnp.asarray(xs) > 1, xs, jnp.cos(xs)),
    )


@pytest.mark.parametrize("jit", [lambda f: f, qiln.jit], ids=["eager", "compiled"])
def test_control_flow_takes_and_stacks_them(jit):
    same(as_numpy(jit(lambda xs: control(lax, xs))(XS)), as_numpy(control(jax.lax, XS)))


def test_vmap_stacks_them():
    def f(x):
        return jnp.sin(x) * jnp.ones(2, np.float32), {"sum": jnp.add(x, 1)}

    same(qiln.vmap(f, out_axes=-1)(XS), as_numpy(jax.vmap(f, out_axes=-1)(XS)))


def test_any_object_that_offers_an_array_is_stacked():
    outside = Wrapped(np.ones(2))
    rows = qiln.vmap(lambda x: (Wrapped(x * np.ones(2)), outside))(XS)
    same(rows, (XS[:, None] * np.ones(2), np.ones((4, 2))))
    for jit in (lambda f: f, qiln.jit):
        same(jit(lambda xs: lax.scan(lambda c, x: (c, Wrapped(x + 1)), 0, xs)[1])(XS), XS + 1)
    same(qiln.jacfwd(lambda x: Wrapped(x * x))(XS), np.diag(2 * XS))


def test_a_python_loop_carries_one():
    outside = jnp.ones(2, np.float32)

    def f(n):
        a, b = jnp.zeros(2, np.float32), np.zeros(2, np.float32)
        for i in range(n):
            a, b = a.at[i % 2].add(outside[0]), jnp.cos(b)
        return a, b

    compiled = qiln.jit(f)
    for n in (3, 0):
        assert list(map(type, compiled(n))) == list(map(type, f(n)))
        same(as_numpy(compiled(n)), as_numpy(f(n)))
    assert compiled.stats.compiles == 1


def test_a_derivative_of_one_has_its_shape():
    def f(x):
        return {"constant": jnp.ones((2, 3), np.float32), "square": x * x}, jnp.arange(2)

    x = XS.astype(float)
    for jacobian in (qiln.jacfwd, qiln.jacrev):
        found, aux = jacobian(f, has_aux=True)(x)
        dtype = np.float32 if jacobian is qiln.jacfwd else float  # That of a tangent, or of x.
        same(found["square"], np.diag(2 * x))
        same(np.asarray(found["constant"]), np.zeros((2, 3, 4), jnp.zeros((), dtype).dtype))
        assert isinstance(aux, jax.Array) and aux.tolist() == [0, 1]
        np.testing.assert_allclose(jacobian(lambda x: jnp.sin(x))(x), np.diag(np.cos(x)), 1e-6)
    _, tangent, _ = qiln.jvp(f, (x,), (np.ones(4),), has_aux=True)
    same(as_numpy(tangent), {"constant": np.zeros((2, 3), np.float32), "square": 2 * x})
    same(as_numpy(qiln.hessian(lambda x: jnp.ones(2))(x)), np.zeros((2, 4, 4), jnp.ones(2).dtype))


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
@pytest.mark.parametrize("other", [np.negative, np.cumsum, abs, np.transpose])
def test_a_switch_between_bare_functions_of_two_libraries(other):
    def f(k, x):
        return lax.switch(k, [jnp.cos, other], x)

    compiled, x = qiln.jit(f), np.array([1.0, -2.0])
    for k in (0, 1):
        got, want = compiled(k, x), f(k, x)
        assert type(got) is type(want)
        same(np.asarray(got), np.asarray(want))
