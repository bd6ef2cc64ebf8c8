"""Derivatives at zeros, ties and repeated eigenvalues: right or NaN, and right where they exist."""

import itertools
import os

import numpy as np
import pytest
from derivatives import verified
from oracle import define, expression, listed, rand

import qiln
from qiln import ops

pytestmark = pytest.mark.filterwarnings("error::qiln.PerformanceWarning", "ignore::RuntimeWarning")
ALL_ORDERS = "FUZZ_SEED" in os.environ
"""`make fuzz` also tries the other ways to nest forward and reverse mode."""


def along(f):
    """The slope and the curvature of `f` at `x` in a direction, as `hessian` gets them."""

    def forward(g):
        return lambda x, d: qiln.jvp(lambda x: g(x, d), (x,), (d,))[1]

    def reverse(g):
        return lambda x, d: np.sum(qiln.grad(g)(x, d) * d)

    def plain(x, d):
        return f(x.copy())

    def derivatives(x, d):
        slope, curvature = qiln.jvp(lambda x: reverse(plain)(x, d), (x,), (d,))
        slopes, curvatures = [slope], [curvature]
        if ALL_ORDERS:
            slopes.append(forward(plain)(x, d))
            curvatures += [reverse(reverse(plain))(x, d), forward(forward(plain))(x, d)]
        return np.array(slopes), np.array(curvatures)

    return derivatives


def differences(f, x, d, step=1e-3):
    """The slope and the curvature, from five points."""
    values = np.array([f(x + k * step * d) for k in range(-2, 3)])
    slope = np.tensordot([1, -8, 0, 8, -1], values, 1) / (12 * step)
    return slope, np.tensordot([-1, 16, -30, 16, -1], values, 1) / (12 * step**2)


HELPERS = """
import math
from numpy.linalg import eig, eigh, eigvalsh, lstsq, norm, pinv, solve, svd
DATA = np.array([[1.0, 2, 3], [np.nan, 1, np.inf], [0.5, -1, 2]])
SEEN = np.array([True, False, True])
PUSH = np.array([[1.0, 2, -1], [2, 0.5, 3], [-1, 3, 0.2]])
def put(array, key, value):
    array[key] = value
    return array
def pairs(x):
    points = x[:, None] * np.array([1.0, -2]) + np.array([0.0, 1])
    return points[:, None] - points
def potential(x):
    distances = norm(pairs(x), axis=-1)
    np.fill_diagonal(distances, np.inf)
    return (1 / distances).sum()
def by_loops(x):
    total = 0.0
    for a in range(len(x)):
        for b in range(len(x)):
            total += math.sqrt((x[a] - x[b]) ** 2)
    return total
def skipping(x):
    roots, total = np.sqrt(x), 0.0
    for i in range(len(x)):
        if x[i] > 0.5:
            total += roots[i]
    return total
def replacing(x):
    a = np.log(x)
    for i in range(len(x)):
        a[i] = a[i] * x[i] if x[i] > 0.5 else x[i] ** 2
    return a.sum()
def dropped(x):
    kept = []
    for value in np.sqrt(x):
        kept.append(value)
    return kept[-1]
def last(x, n):
    return np.sqrt(x)[-1] if n == 0 else last(x * 2, n - 1)
def not_taken(x):
    root = np.sqrt(x[0])
    return root if x[0] > 0.5 else x[2] ** 2
def moved(diagonal, x):
    return np.diag(np.array(diagonal)) + PUSH * x[0] + np.diag(x) + x[1] * PUSH @ PUSH
def weighed(vector):
    return np.abs(vector @ np.array([1.0, 2, 3])) ** 2
def turned(diagonal, x):
    q = np.linalg.qr(PUSH)[0]
    return q @ moved(diagonal, x) @ q.T
def rebuilt(values, vectors):
    return ((vectors * np.exp(values)) @ vectors.T * PUSH).sum()
root = qiln.custom_vjp(np.sqrt)
root.defvjp(lambda x: (np.sqrt(x), x), lambda x, g: (g / (2 * np.sqrt(x)),))
"""


def program(source):
    return define(f"{HELPERS}\ndef f(x):\n    return {source}\n")


MIXED, ORIGIN, DIRECTION = np.array([-1.0, 0.0, 4.0]), np.zeros(3), np.array([0.3, -0.7, 0.5])
UNUSED = listed("""
np.where(x > 1, np.sqrt(x), 0).sum(); np.where(x > 1, x * np.log(x), x**2).sum(); np.sqrt(x)[2]
put(np.log(x), slice(2), 1.0).prod(); put(1 / x, np.array([1]), x[0]).sum()
np.nansum(x * DATA[1, 0] + 1) + x @ x; np.log(x)[x > 1].sum()
np.concatenate([np.sqrt(x), x])[2:].sum(); np.cumsum(np.sqrt(x[::-1]))[0]
np.maximum(np.log(np.maximum(x - 1, 0)), -5).sum()
np.where(x > 3, x, np.log1p(np.exp(x * 300 - 100)))[::2].sum()
np.where(SEEN, (DATA @ x) ** 2, 0).sum(); ((x @ DATA.T)[SEEN] ** 2).sum()
np.sqrt(x[:, None] * PUSH**2).sum(1)[2]; (np.sqrt(x)[:, None] @ PUSH[:1])[2].sum()
np.abs(np.log(x + 0j))[2]; solve(PUSH, np.sqrt(x * PUSH**2))[0, 2]; skipping(x); replacing(x)
dropped(x); last(x, len(x)); not_taken(x); np.sum(np.sqrt(x), where=x > 1); potential(x)
norm(pairs(x), axis=-1).sum(); np.sqrt((pairs(x) ** 2).sum(-1)).sum(); by_loops(x)
np.exp(-np.sqrt((x[:, None] / 2 - x[None] / 2) ** 2)).sum()
((np.hypot(x.reshape(-1, 1) - x, x[:, None] - x) - PUSH) ** 2).sum()
""")
SQUARES = listed("""
np.std(x) ** 2; np.nanstd(x) ** 2; norm(x) ** 2; norm(x) * norm(x); norm(x) ** 4 + x[0]
np.exp(-((norm(x) / 0.7) ** 2)); -0.5 * norm(x) * norm(x) + x[0]
np.square(np.abs(x + 1j * x[::-1])).sum(); (np.hypot(x, 2 * x[0]) ** 2).sum()
math.hypot(x[0], x[1], x[2]) ** 2; (norm(x) ** 6 + 1) * x[0]; norm(norm(x * PUSH, axis=1)) ** 2
(np.abs(x) ** 2).sum(); math.dist((x[0], x[1]), (x[2], 0.0)) ** 2; np.linalg.vector_norm(x) ** 2
np.linalg.matrix_norm(x * PUSH) ** 2
""")
MATRICES = listed("""
weighed(eigh(moved([-2.0, 1, 1], x))[1][:, 0]); weighed(eigh(turned([1.0, 1, 3], x))[1][:, 2])
weighed(eigh(moved([-2.0, 1, 1], x) + 1j * x[2] * np.tril(PUSH, -1))[1][:, 0])
eigvalsh(moved([0.0, 0, 2], x))[2]; (pinv(moved([1.0, 1, 1], x)) * PUSH).sum()
(pinv(moved([1.0, 1, 1], x)[:2]) * PUSH[:, :2]).sum()
pinv(np.outer(x + 1, PUSH[0] - x)* 1.0, 1e-9)[0, 1]
lstsq(moved([1.0, 1, 1], x)[:, :2], PUSH[0])[0][0]; pinv(moved([3.0, 2, 0.1], x), 0.2)[0, 2]
lstsq(moved([3.0, 2, 0.1], x), PUSH[0], 0.2)[0][2]; weighed(svd(turned([3.0, 2, 0], x))[2][2])
norm(moved([3.0, 1, 1], x), 2)
""")
ONLY_SLOPES = listed("""
weighed(svd(moved([3.0, 1, 1], x))[0][:, 0]); np.exp(eigvalsh(turned([1.0, 1, 3], x))).sum()
weighed(eig(moved([-2.0, 1, 1], x) + np.triu(PUSH, 1) * x[2] * 1j)[1][:, 0]); np.cos(norm(x))
""")
NOT_FOUND = listed("""
rebuilt(*eigh(turned([1.0, 1, 3], x))); np.cos(np.sqrt(x @ x))
eig(np.array([[0, 1], [x[0] - 1, x[1] - 2]]))[0].prod().real
(eig(moved([1.0, 1, 3], x) + np.eye(3, k=1))[0] ** 2).sum().real
np.float64(rebuilt(*eigh(turned([1.0, 1, 3], x).astype("f"))))
""")


@pytest.mark.parametrize(
    ("source", "x"), [*((s, MIXED) for s in UNUSED), *((s, ORIGIN) for s in SQUARES + MATRICES)]
)
def test_smooth_to_second_order(source, x):
    f = program(source)
    for got, want in zip(
        qiln.jit(along(f))(x, DIRECTION), differences(f, x, DIRECTION), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("source", ONLY_SLOPES + NOT_FOUND)
def test_right_or_nan(source):
    f = program(source)
    slopes, curvatures = qiln.jit(along(f))(ORIGIN, DIRECTION)
    slope, curvature = differences(f, ORIGIN, DIRECTION)
    assert source in NOT_FOUND or not np.isnan(slopes).any()
    assert np.all(np.isnan(slopes) | np.isclose(slopes, slope, atol=1e-6))
    assert np.all(np.isnan(curvatures) | np.isclose(curvatures, curvature, atol=1e-5))


@pytest.mark.parametrize(
    "source", ["np.where(SEEN, np.sqrt(DATA @ x), 0).sum()", "replacing(x)", MATRICES[0]]
)
def test_the_evaluator_and_the_passes_agree(source):
    assert np.isfinite(verified(qiln.grad(program(source)))(MIXED + [0, 0, 1])).all()


POINTS = np.array([-2.0, -1, -0.5, 0, 0.5, 1, 2])
STEP = 1e-4
RULES = [name for name, rules in ops.PARTIALS.items() if rules and hasattr(np, name)]


def one_sided(f, x, d, side):
    """The slope and curvature on one side. They are NaN where smaller steps change them."""

    def with_step(step):
        a, b, c, e = (f(x + k * step * d) for k in range(4))
        return np.array([(4 * b - 3 * a - c) / (2 * step), (2 * a - 5 * b + 4 * c - e) / step**2])

    coarse, fine = with_step(side * 4 * STEP), with_step(side * STEP)
    return np.where(np.isclose(coarse, fine, rtol=1e-3, atol=1e-3), fine, np.nan)


@pytest.mark.parametrize("name", RULES)
def test_each_ufunc_at_zeros_and_ties(name):
    """Where it is smooth it is right. At a kink it is that of one side, between the two, or NaN."""
    function = getattr(np, name)
    count = getattr(function, "nin", 1)
    call = f"np.{name}({', '.join(f'x[{k}]' for k in range(count))})"
    call = call.replace("x[1]", "3") if name == "ldexp" else call
    call = call.replace("x[0]", "x[0] * (1 + 2j)") if name in ("real", "imag") else call
    f = expression("x", call + "[0]" * (getattr(function, "nout", 1) > 1))
    grid = np.array(list(itertools.product(POINTS, repeat=count))).T
    directions = [*np.eye(count), np.array([0.6, -0.8])][: 2 * count - 1]
    x = np.tile(grid, len(directions))
    d = np.repeat(np.transpose(directions), grid.shape[1], axis=1)

    def forward(g):
        return lambda x: qiln.jvp(g, (x,), (d,))[1]

    def reverse(g):
        return lambda x: (qiln.grad(lambda x: g(x).sum())(x) * d).sum(0)

    def derivatives(x):
        return [[mode(f)(x), mode(reverse(f))(x)] for mode in (forward, reverse)]

    below, above = one_sided(f, x, d, -1), one_sided(f, x, d, 1)
    agrees = np.logical_and.accumulate(np.isclose(below, above, rtol=1e-3, atol=1e-3))
    is_smooth = np.tile(agrees.reshape(2, len(directions), -1).all(1), len(directions))
    for got in np.array(qiln.jit(derivatives)(x)):
        is_right = np.isclose(got, above, rtol=1e-3, atol=1e-3)
        may_be_nan = ~np.isfinite(got) & (x == 0).any(0)
        assert not (wrong := is_smooth & ~is_right & ~may_be_nan).any(), x.T[wrong.any(0)]
        is_kink = np.isfinite(below[0] + above[0] + got[0]) & (d.max(0) == 1)
        low, high = np.minimum(below[0], above[0]), np.maximum(below[0], above[0])
        assert np.isclose(got[0], got[0].clip(low, high), 1e-3, 1e-3)[is_kink].all()


@pytest.mark.parametrize(
    "source",
    listed("""
norm(x); np.std(x); np.nanstd(x); np.hypot(x[0], x[1]); norm(x, 1); norm(x, 3); norm(x, np.inf)
norm(x * 1j); norm(x * PUSH, 2); norm(x * PUSH, "nuc"); norm(x * PUSH, 1)
norm(x * PUSH, axis=0).sum()
"""),
)
def test_slope_zero_at_zero(source):
    assert qiln.grad(program(source))(ORIGIN).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "source",
    listed("""
np.cos(np.sqrt(x)).sum(); np.cos(np.sqrt(x)[::-1])[1:].sum()
np.where(x < 1, np.cos(np.sqrt(x)), 0).sum(); np.cos(put(np.sqrt(x), 2, 1.0)).sum()
(np.sqrt(x) * -0.0)[:2].sum(); np.cos(np.sqrt(x)[np.array([0, 1])]).sum()
"""),
)
def test_a_zero_that_is_computed_does_not_hide_an_infinite_slope(source):
    assert np.isnan(qiln.grad(program(source))(ORIGIN)[0])


@pytest.mark.parametrize(
    ("source", "x", "slope"),
    [
        ("np.log(1 / (1 + np.exp(-x)))", np.float32(-60), 1),
        ("np.arcsinh(np.exp(x))", 400.0, 1),
        ("np.arctan2(x * 1e160, 1e160)", 1.0, 0.5),
        ("qiln.grad(lambda x: np.log(np.cosh(x)))(x)", 400.0, 0),
    ],
)
def test_a_rule_does_not_overflow_before_its_function(source, x, slope):
    assert qiln.grad(expression("x", source))(x) == pytest.approx(slope, abs=1e-6)


def test_a_true_infinity_stays():
    assert qiln.grad(np.sqrt)(0.0) == np.inf


def test_an_unused_element_has_a_gradient_of_positive_zero():
    gradient = qiln.grad(program("skipping(x) + np.sqrt(x)[2] + (x * x)[2]"))(MIXED)
    assert not np.signbit(gradient).any()


def test_jacobians_keep_their_rows_and_columns_apart():
    for jacobian in (qiln.jacrev, qiln.jacfwd):
        assert jacobian(np.sqrt)(np.array([0.0, 4])).tolist() == [[np.inf, 0], [0, 0.25]]


def test_a_custom_rule_for_unused_elements():
    assert qiln.grad(program("np.where(x > 0, root(x), 0).sum()"))(MIXED).tolist() == [0, 0, 0.25]


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_products_skip_the_unused_terms(dtype):
    """Each output has its own missing rows, and the products are large enough for BLAS."""

    def f(w, data, seen):
        once, again = data @ w, (w.mT @ data.mT).mT
        return np.where(seen, once + again, 0).real.sum()

    data, seen = rand(2, 40, 30).astype(dtype), rand(2, 40, 20, seed=1) > -0.9
    seen[:, 3], seen[0, 7, 2:], seen[0, 7, :2] = False, False, True
    want = 2 * data.mT @ seen
    data[:, 3], data[0, 7, 5], want[0, 5, :2] = np.nan, np.inf, np.inf
    got = qiln.grad(f)(np.ones((2, 30, 20), dtype), data, seen)
    np.testing.assert_allclose(got[..., 2:], want[..., 2:], atol=1e-4, equal_nan=False)
    assert np.array_equal(np.isfinite(got), np.isfinite(want))


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_unused_rows_pass_through_products(dtype):
    def f(x, w, seen):
        return np.where(seen, np.cos(np.sqrt(x) @ w + (w.T @ np.sqrt(x).T).T), 0).real.sum()

    x, w, seen = np.zeros((40, 30), dtype), -np.ones((30, 20), dtype), np.arange(40)[:, None] < 7
    got = qiln.grad(f)(x, w, seen)
    assert np.isnan(got[:7]).all() and not got[7:].any()


def test_a_batch_of_gradients_with_missing_data():
    f = program("np.where(SEEN, (DATA @ x) ** 2, 0).sum()")
    batch = rand(4, 3)
    want = [[differences(f, x, d)[0] for d in np.eye(3)] for x in batch]
    np.testing.assert_allclose(qiln.vmap(qiln.grad(f))(batch), want, rtol=1e-7)


def test_a_derivative_with_structural_zeros_is_still_linear():
    def f(x):
        return np.where(x > 1, np.sqrt(x), 0)[1:] @ rand_matrix

    rand_matrix = rand(2, 2)
    wrapped = qiln.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: qiln.jvp(f, primals, tangents))
    want = qiln.jacfwd(f)(MIXED)
    np.testing.assert_allclose(qiln.jacrev(wrapped)(MIXED), want, equal_nan=False)
    pull_back = qiln.vjp(f, MIXED)[1]
    (pushed,) = qiln.linear_transpose(lambda c: pull_back(c)[0], np.ones(2))(DIRECTION)
    np.testing.assert_allclose(pushed, want @ DIRECTION, equal_nan=False)


def test_an_integer_has_no_tangent():
    def scaled(x, n):
        return x * n

    for tangent in (1.0, 1):
        with pytest.raises(TypeError, match="must be zero or None"):
            qiln.jvp(lambda x: x * x, (3,), (tangent,))
    with pytest.raises(TypeError, match=r"at \[1\] must be zero"):
        qiln.linearize(scaled, 2.0, 3)[1](1.0, 1.0)
    assert qiln.jvp(scaled, (2.0, 3), (1.0, 0)) == qiln.jvp(scaled, (2.0, 3), (1.0, None)) == (6, 3)


def test_an_integer_has_no_cotangent():
    with pytest.raises(TypeError, match="Use floats"):
        qiln.vjp(lambda x: x * x, 3)
    dx, factor, index = qiln.vjp(lambda x, n, i: x[i] * n, np.ones(2), 3, 1)[1](1.0)
    assert dx.tolist() == [0, 3] and np.isnan(factor) and index == 0
