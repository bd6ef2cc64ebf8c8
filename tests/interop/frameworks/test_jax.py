"""JAX transforms a compiled function as it does the same function in `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
import pytest
from numpy.testing import assert_allclose

import qiln
from qiln.interop import frameworks

jax.config.update("jax_enable_x64", True)
X, XS = jnp.array([0.5, 1.0, 2.0]), jnp.arange(6.0).reshape(2, 3) / 4


def model(xp):
    return lambda x, scale: xp.sin(x * scale) @ x


COMPILED = qiln.jit(model(np))


def same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(a, b, rtol=1e-10 if a.dtype.itemsize >= 8 else 1e-5, atol=1e-14)


USES = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1))(X, 2.0),
    "jit of grad": lambda f: jax.jit(jax.value_and_grad(f, (0, 1)))(X, 2.0),
    "grad of jit": lambda f: jax.grad(jax.jit(f), (0, 1))(X, 2.0),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f, (0, 1)), (1, None))(XS.T, 2.0),
    "grad of vmap": lambda f: jax.grad(lambda *a: jax.vmap(f, (0, None))(*a).sum(), (0, 1))(
        XS, 2.0
    ),
    "two vmaps": lambda f: jax.jit(jax.vmap(jax.vmap(f, (0, None)), (None, 0)))(XS, X),
    "an empty batch": lambda f: jax.vmap(f)(XS[:0], X[:0]),
    "jvp": lambda f: jax.jvp(f, (X, 2.0), (X, 1.0)),
    "hessian": lambda f: jax.hessian(f)(X, 2.0),
    "scan": lambda f: jax.grad(lambda s: jax.lax.scan(lambda c, x: (f(x, c), c), s, XS)[0])(2.0),
}


@pytest.mark.parametrize("name", USES)
def test_transformations(name):
    same(USES[name](COMPILED), USES[name](model(jnp)))


def test_trees_keywords_integers_and_other_dtypes():
    def f(params, *, mode, count):
        z = params["z"][0] ** 2 * count if mode == "square" else params["z"][0]
        return (z * params["w"]).real.sum(), {"z": z, "count": count + 1, "none": None}

    def use(f):
        params = {"w": X.astype("float32"), "z": [jnp.array(1 + 2j)]}
        slope = jax.grad(lambda p, n: f(p, mode="square", count=n), has_aux=True)
        return slope(params, jnp.array(3)), jax.jit(slope)(params, jnp.array(3))

    same(use(qiln.jit(f)), use(f))


def test_an_eager_gradient_runs_the_function_once_at_any_size():
    log = []

    @qiln.jit
    def f(x):
        log.append("ran")
        while x.sum() < 10:
            x = x * 2
        return x[x > 2]

    assert jax.jacrev(f)(X).tolist() == [[0, 4, 0], [0, 0, 4]]
    assert log == ["ran"]


def test_a_compiled_qnode():
    @qml.qnode(qml.device("default.qubit", wires=2))
    def cost(w):
        qml.RX(w[0], 0)
        qml.CRY(w[1], [0, 1])
        return qml.expval(qml.Z(1))

    expected, compiled = qml.grad(cost, 0)(np.array(X)), qiln.jit(cost)
    assert_allclose(jax.grad(compiled)(X), expected, atol=1e-12)
    assert_allclose(jax.jit(jax.grad(compiled))(X), expected, atol=1e-12)


def test_the_function_gets_jaxs_arrays_and_keys():
    def f(x, key):
        return jnp.sum(x.at[7].add(1.0) ** 2 * jax.random.uniform(key, x.shape))

    def use(f):
        return jax.jit(jax.grad(f))(X, jax.random.key(0))

    same(use(qiln.jit(f)), use(f))


calls = 0


def counts(x):
    global calls
    calls += 1
    return x


def prints(x):
    print(x)
    return x


def draws(x):
    return x * np.random.default_rng().random()


@qiln.qnode(qiln.device("default.qubit", wires=1), shots=10)
def samples(x):
    qiln.RX(x[0], 0)
    return qiln.expval(qiln.Z(0))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (counts, "counts changes calls, but jax.jit"),
        (prints, "(?s)runs print.*jax.jit.*print\\(x\\)"),
        (draws, "random numbers"),
        (samples, "random numbers"),
        (lambda x: np.flatnonzero(x > 1), "size of a result.*only at run time"),
    ],
)
def test_what_jit_cannot_stage(function, words):
    with pytest.raises(qiln.CompileError, match=words):
        jax.jit(qiln.jit(function))(X)
    assert calls == 0


def test_a_derivative_that_would_repeat_an_effect():
    with pytest.raises(qiln.CompileError, match="would run it again"):
        jax.jvp(qiln.jit(draws), (X,), (X,))


def test_a_write_to_a_container_of_tracers():
    def f(params):
        params["w"] = params["w"] * 2
        return params["w"].sum()

    with pytest.raises(qiln.CompileError, match="writes to its argument params"):
        jax.grad(qiln.jit(f))({"w": X})


def test_a_write_to_one_of_numpys_arrays_under_jit():
    def f(x, out):
        out[0] = 1
        return x

    with pytest.raises(qiln.CompileError, match=r"f changes out, but jax\.jit"):
        jax.jit(lambda x: qiln.jit(f)(x, np.zeros(2)))(X)


def test_a_tracer_in_a_closure():
    with pytest.raises(qiln.CompileError, match=r"scale is a jax\.core\.Tracer"):
        jax.grad(lambda scale: qiln.jit(lambda x: x * scale)(2.0))(1.0)


def test_a_ragged_batch():
    with pytest.raises(qiln.CompileError, match="differ in size"):
        jax.vmap(qiln.jit(lambda x: np.flatnonzero(x > 0.3)))(XS)


def test_an_old_version_is_named(monkeypatch):
    frameworks._bridge.cache_clear()
    monkeypatch.setattr(jax, "__version__", "0.4.30")
    with pytest.raises(qiln.CompileError, match=r"JAX 0\.4\.30 is too old"):
        jax.grad(COMPILED)(X, 2.0)
