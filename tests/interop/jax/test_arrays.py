"""JAX's arrays keep JAX's rules in a compiled function, and compile once for every size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qiln

both_widths = pytest.mark.parametrize("x64", [False, True], indirect=True)


def ramp(*shape):
    return jnp.asarray(np.linspace(0.5, 2.0, np.prod(shape)).reshape(shape))


def test_an_array_never_changes_and_an_index_is_clamped(agree):
    def f(x, i):
        y = x
        y += 1
        return x, y, x[i], x[7], x[i:], x.at[i].add(1.0), x.at[i:].set(0), x[x > 1]

    agree(f, (ramp(3), 1), (ramp(3), 9), (ramp(3), -9))


def test_assigning_to_an_item_is_jaxs_error():
    def f(x):
        x[0] = 1.0

    with pytest.raises(TypeError, match="immutable"):
        qiln.jit(f)(ramp(3))


@both_widths
def test_promotion_and_weak_types(agree):
    def f(small, weak, plain, number, count):
        plain += weak
        return (
            (small * weak, small * number, small / count, weak + count, jnp.sin(number), plain),
            (np.float64(2) * small, np.sin(weak), np.sum(small), abs(small), sum(small)),
            (small.dtype == jnp.int8, isinstance(small, jax.Array), float(weak), len(small)),
        )

    agree(f, (jnp.array([1, -2], jnp.int8), jnp.array(1.5), np.ones(2), 2.5, 3))


def test_enabling_x64_compiles_again():
    f = qiln.jit(lambda x: jnp.sin(x))
    assert f(np.ones(2)).dtype == np.float64
    with jax.enable_x64(False):
        assert f(np.ones(2)).dtype == np.float32


@pytest.mark.parametrize("x64", [False], indirect=True)
def test_loops_branches_and_lists_carry_them(agree):
    step = jnp.array([0.5, 2.0])

    def f(x, n):
        total, seen = 0.0, []
        for i in range(n):
            x = x * step if x[0] < 1 else jnp.subtract(x, i)
            total += x[9]
            seen.append(x.sum())
        return x, total, seen, jnp.array(seen)

    agree(f, (np.ones(2), 3), (np.ones(2), 0))


def test_captured_and_carried_arrays_mix(agree):
    def power(x, y):
        @qiln.for_loop(0, 3, 1, experimental_preserve_dimensions=True)
        def loop(_, a):
            return a * x

        return jnp.sum(loop(y))

    calls = ((ramp(1, 3), ramp(1, 3)), (ramp(1, 5), ramp(1, 5)), (ramp(1, 1), ramp(1, 3)))
    agree(power, *calls, abstracted_axes=({1: "m"}, {1: "n"}))


def test_one_compile_serves_every_size(agree):
    def f(x, w, n):
        scores = jax.nn.softmax(x @ w) + jax.scipy.special.logsumexp(jnp.einsum("ij,j", x, w))
        return scores, x.reshape(-1, 2).mean(), jnp.concatenate([w, jnp.ones((n,)) + jnp.arange(n)])

    agree(
        f, (ramp(2, 2), ramp(2), 2), (ramp(3, 4), ramp(4), 0), oracle=jax.jit(f, static_argnums=2)
    )


def test_what_jax_must_know_is_guarded(agree):
    def f(x, axis):
        return jnp.max(x, axis=axis)

    compiled = agree(f, (ramp(2, 2), 0), (ramp(3, 4), 0), (ramp(3, 4), 1), compiles=2)
    with pytest.raises(ValueError, match="zero-size"):
        compiled(jnp.ones((0, 2)), 0)


def test_sizes_that_do_not_fit_are_jaxs_error():
    for f in (lambda x, y: x + y, lambda x, y: jnp.stack([x, y])):
        compiled = qiln.jit(f)
        compiled(ramp(2), ramp(2))
        with pytest.raises((TypeError, ValueError)) as error:
            f(ramp(2), ramp(3))
        with pytest.raises(error.type):
            compiled(ramp(2), ramp(3))


def test_a_captured_program_takes_run_time_sizes():
    program = qiln.capture(lambda n, x: jnp.ones((n,)) + jnp.arange(n) * x[0])(2, ramp(2))
    assert qiln.evaluate(qiln.parse(str(program)), 4, 2 * ramp(3)).tolist() == [1, 2, 3, 4]


def test_a_numpy_argument_borrows_at(same):
    same(qiln.jit(lambda x, i: x.at[i].set(5.0))(np.zeros(2), 1), jnp.array([0.0, 5.0], float))


@pytest.mark.parametrize("x64", [False], indirect=True)
def test_random_keys_give_the_same_bits(agree):
    def f(key, seed, n):
        key, draw = jax.random.split(key)
        picks = jax.random.randint(jax.random.PRNGKey(seed), (n,), 0, 9)
        return key, jax.vmap(jax.random.uniform)(jax.random.split(draw, n)), picks

    agree(f, (jax.random.key(1), 2**40 + 5, 3))


def test_a_primitive_without_a_rule_runs_in_jax(same):
    def f(x):
        return jax.scipy.special.gammainc(x, 2.0) + 1

    with pytest.warns(qiln.PerformanceWarning, match="primitive igamma") as caught:
        same(qiln.jit(f)(ramp(3)), f(ramp(3)))
    assert caught[0].lineno == f.__code__.co_firstlineno + 1
    with pytest.raises(
        qiln.CompileError, match=r"(?s)primitive igamma has no derivative.*gammainc"
    ):
        qiln.grad(f)(1.0)


@pytest.mark.parametrize("x64", [False], indirect=True)
def test_shapes_that_jax_cannot_infer(same):
    def f(np, x):
        return np.split(x, 2), np.nonzero(x), np.where(x), np.argwhere(x), np.unique(x)

    compiled = qiln.jit(lambda x: f(jnp, x))
    for x in (np.array([3, 0]), np.array([0, 5, 2, 5])):
        same(compiled(x), jax.device_put(f(np, x)))
    assert compiled.stats.compiles == 1


def test_any_other_shape_that_depends_on_data_is_left_to_python(same):
    with pytest.warns(qiln.PerformanceWarning, match="bincount"):
        same(qiln.jit(lambda x: jnp.bincount(x))(np.array([2, 0])), jnp.array([1, 0, 1]))


def test_an_unsupported_version_is_named(monkeypatch, same):
    monkeypatch.setattr(jax, "__version__", "0.4.30")
    with pytest.warns(qiln.PerformanceWarning, match=r"this is JAX 0\.4\.30"):
        same(qiln.jit(lambda x: jnp.sin(x))(1.0), jnp.sin(1.0))
    with pytest.raises(qiln.CompileError, match=r"JAX 0\.4\.30"):
        qiln.grad(lambda x: jnp.cos(x))(1.0)


def test_nothing_of_an_unsupported_version_is_relied_on(script):
    printed = script("""
        import sys, warnings
        import jax, qiln

        jax.__version__ = "0.7.1"
        del jax.export
        with warnings.catch_warnings(record=True) as caught:
            print(qiln.jit(lambda x: 2 * x)(jax.numpy.ones(1)), caught[0].message)
        try:
            qiln.grad(lambda x: x.sum())(jax.numpy.ones(1))
        except qiln.CompileError as error:
            print(error)
        assert "qiln.interop.jax.frontend" not in sys.modules
    """)
    assert printed.startswith("[2.]")
    assert printed.count("this is JAX 0.7.1") == 2


@pytest.mark.parametrize("kind", [int, np.int16, jnp.int32])
def test_integer_powers_with_a_run_time_exponent(agree, kind):
    def f(x, n):
        return x**n, jnp.power(x.astype(jnp.int8), n), pow(x > 0, n), jnp.pow(3, n), (x / 2) ** n

    x = jnp.arange(-2, 4)
    compiled = agree(f, *((x, kind(n)) for n in (0, 3, 131)))
    for g in (f, compiled):
        with pytest.raises(TypeError, match="cannot be raised to negative powers"):
            g(x, kind(-1))


def test_an_exponent_that_jax_cannot_see_may_be_negative(agree):
    def f(x, n):
        return jax.jit(lambda a, b: a**b)(x, n), x ** jnp.full(x.shape, n)

    agree(f, (jnp.arange(-2, 4), -1))


def test_importing_qiln_imports_no_jax(script):
    assert script("import sys, qiln; print('jax' in sys.modules)") == "False\n"
