"""Walks the table of primitives against JAX, for values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import subjaxprs
from oracle import rand

import qiln
from qiln.interop.jax.primitives import RULES

UNARY = (
    "abs acos asin asinh atan atanh cbrt ceil cos cosh digamma erf erf_inv erfc exp exp2 expm1 "
    "floor lgamma log log1p logistic neg rsqrt sign sin sinh sqrt square tan tanh is_finite"
)
BINARY = "add sub mul div rem max min pow atan2 eq ne lt le gt ge"


def integers(x):
    return (40 * x - 20).astype(jnp.int32)


def functions(x):
    return [getattr(lax, name)(x) for name in UNARY.split()], lax.acosh(1 + x), x**3, x**-2


def operators(x):
    y, z, frozen = x[::-1] / 2, lax.complex(x, x * x), lax.stop_gradient(x)
    return (
        [getattr(lax, name)(x, y) for name in BINARY.split()],
        (lax.real(z * z), lax.imag(lax.conj(z)), lax.abs(z), lax.nextafter(frozen, 2.0)),
        (lax.clamp(0.3, x, 0.7), jnp.round(4 * x), lax.round(jnp.floor(8 * x) / 2 - 2)),
        (lax.select_n(integers(x) % 3, x, y, x * y), jnp.where(x > y, x, 1), x / x.size),
        (jnp.copy(x), jax.device_put(x), lax.optimization_barrier(x)),
        jax.grad(lambda v: jnp.sum(v * v))(x),
        jnp.searchsorted(jnp.array([0.2, 0.5]), x, side="right") + jnp.searchsorted(x[0], 0.5),
        lax.eq_to_p.bind(frozen, -frozen),
    )


def bits(x):
    k, j = integers(x), integers(x[::-1]) % 5
    names = "div rem bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical"
    return (
        [getattr(lax, name)(k, j) for name in [*names.split(), "shift_right_arithmetic"]],
        (~k, lax.population_count(k), lax.clz(k), lax.bitcast_convert_type(x, jnp.int64)),
        (jnp.array([1e30, -1e30, jnp.nan, -2.7]) * x[0, 0]).astype(jnp.int32),
        (jnp.all(k > 0, 0), jnp.any(k > 0, 1), lax.reduce_xor(k, [0]), lax.empty((0,), float)),
    )


def shapes(x):
    return (
        (x.T, x.reshape(2, -1), lax.reshape(x, (x.size,), (1, 0)), x[None].squeeze(), x[::-1]),
        (lax.slice(x, (1, 0), x.shape, (1, 2)), jnp.split(x, [1], 1), jnp.unstack(x)),
        (jnp.concatenate([x, 2 * x], 1), jnp.stack([x, -x], 1), jnp.tile(x, (2, 3))),
        (lax.pad(x, x[0, 0], [(1, -1, 0), (-1, 2, 2)]), jnp.tril(x), jnp.flip(x, 1)),
    )


def indexing(x):
    k, one = jnp.array([2, -1, 7, 2]), integers(x)[0, 0]
    return (
        (
            x[k % 3],
            x.at[k, k].get(mode="clip"),
            x.at[k].get(mode="fill", fill_value=5),
            jnp.take(x, 1, axis=1),
        ),
        jnp.take_along_axis(x, jnp.argsort(x), 1),
        (
            lax.dynamic_slice(x, (one, one + 1), (2, 2)),
            lax.dynamic_update_slice(x, x[:2, :1], (one + 30, -one)),
        ),
        (x.at[k[1:]].set(x[0]), x.at[k].add(x[0]), x.at[:, k].subtract(x), x.at[1, 2].set(x[0, 0])),
        (x.at[k].max(0.5), x.at[k, 1].min(0.5), x.at[1].multiply(x[2]), x.at[9].set(1.0)),
        x.at[k].add(1.0, mode="clip"),
    )


def reductions(x):
    windows = (2, 2), (1, 2), "SAME"
    return (
        (x.sum(0), x.prod(1), x.max(), x.min(0), x.argmax(1), x.argmin(0)),
        [f(x, 1, True) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)],
        (lax.cumlogsumexp(x), jnp.sort(x, 0), lax.sort([integers(x) % 2, x, -x], num_keys=2)),
        lax.top_k(x, 2),
        lax.reduce_window(x, 0.0, lax.add, *windows),
        lax.reduce_window(x, -np.inf, lax.max, *windows),
        lax.reduce_window(x, np.inf, lax.min, *windows),
    )


def products(x):
    image, kernel = jnp.stack([x, x * x])[None], x.reshape(3, 2, 1, 2)
    return (
        (x @ x.T, x @ x[0], x[0] @ x[1], jnp.einsum("ij,ik->ijk", x, x), jnp.tensordot(x, x)),
        lax.conv_general_dilated(image, kernel, (2, 1), [(1, 0), (0, 2)], (1, 2), (1, 2)),
        jnp.convolve(x[0], x[1, :3]),
    )


def factorizations(x):
    a = x[:, :3]
    q, r = jnp.linalg.qr(a)
    return (
        (jnp.linalg.solve(a, x), jnp.linalg.cholesky(x @ x.T), q * q, r * r),
        (jnp.linalg.eigvalsh(a), jnp.linalg.svd(x, compute_uv=False)),
        lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(a)[1], 3),
        lax.linalg.triangular_solve(a, x.T, transpose_a=True),
    )


def random(x):
    key = jax.random.fold_in(jax.random.key(3), integers(x)[0, 0])
    keys = jax.random.split(jax.random.clone(key), 3)
    return jax.random.normal(keys[1], x.shape) * x, jax.random.key_data(keys), legacy_bits(x)


def legacy_bits(x):
    return jax.random.bits(jax.random.PRNGKey(1), x.shape, jnp.uint8)


@jax.custom_vjp
def clipped(x):
    return 2 * x


def regions(x):
    halved = lax.while_loop(lambda k: k > 1, lambda k: k // 2, 40)
    return (
        lax.scan(lambda c, row: (c * row, c + row), x[0], x, reverse=True),
        lax.cond(x[0, 0] > 0.5, jnp.sin, jnp.cos, x) * halved,
        (jax.nn.relu(x - x[1, 1]), jax.checkpoint(jnp.sin)(x), clipped(jnp.ones(2))),
        lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos),
    )


clipped.defvjp(lambda x: (2 * x, None), lambda _, t: (t,))
CASES = [
    functions,
    operators,
    bits,
    shapes,
    indexing,
    reductions,
    products,
    factorizations,
    random,
    regions,
]
X = 0.1 + 0.8 * np.random.default_rng(0).random((3, 4))


def total(results):
    floats = [leaf for leaf in jax.tree.leaves(results) if leaf.dtype.kind == "f"]
    return sum(jnp.sum(leaf * rand(*leaf.shape)) for leaf in floats), results


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, agree):
    def whole(x):
        return total(case(x))

    # As a function of JAX's own, the case is one jaxpr, and takes no shortcut.
    jaxpr = jax.make_jaxpr(whole)(X)
    imported = qiln.interop.jax.primitives.Importer(qiln.interop.jax.core.Symbols())
    run = qiln.trace.calls.Direct(lambda x: [each[()] for each in imported.run(jaxpr, [x])])

    def value_first(x):
        value, *rest = run(x)
        return value, rest

    (_, values), slope = qiln.jit(qiln.value_and_grad(value_first, has_aux=True), dynamic=False)(X)
    (_, wanted), gradient = jax.jit(jax.value_and_grad(whole, has_aux=True))(X)
    for k, pair in enumerate(
        zip([slope, *values], jax.tree.leaves([gradient, wanted]), strict=True)
    ):
        np.testing.assert_allclose(*pair, rtol=1e-8, atol=1e-11, strict=True, err_msg=f"result {k}")


def primitives_in(jaxpr):
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in subjaxprs(jaxpr):
        yield from primitives_in(inner)


def test_each_rule_has_a_case():
    used = {name for case in CASES for name in primitives_in(jax.make_jaxpr(case)(X).jaxpr)}
    # Only symbolic sizes give the first, and the rules for random keys expand to the others.
    assert RULES.keys() - used == {"dim_as_value", "iota_2x32_shape", "threefry2x32"}
