"""Masks, constant powers, tiny arrays and reused memory: cheaper programs with the same results."""

import numpy as np
import pytest
from oracle import agree, agree_at_every_stage, define, expression, rand

import qiln
from qiln.optimize.pipeline import optimize


def ops_of(f, *args):
    return [node.op.name for node in optimize(qiln.capture(f)(*args)).body.walk()]


@pytest.mark.parametrize(
    ("statement", "selects"),
    [
        ("a[m] = a[m] ** 2 + b[m]", True),
        ("k = m.T.copy(); a.T[k] *= 2", True),
        ("a[1:][m[1:]] = b[:-1][m[1:]] - a[:-1][m[1:]]", True),
        ("k = b[1] > 0; a[0, k] += 1", True),
        ("a[0, 0] = np.exp(b[m]).sum() + a[m].max(initial=-2) + (1 / a[m]).mean()", True),
        ("a[m] = a[m][::-1]", False),
        ("a[m] = np.cumsum(b[m])", False),
        ("a[m] = b[::-1][m[::-1]]", False),
        ("a[m] = b.T[m.T]", False),
        ("a[m] = np.arctan2(a[m], 2) ** b[m].size", False),
    ],
)
def test_masks(statement, selects):
    f = define(f"def f(a, b):\n    m = a > -0.2\n    {statement}\n")
    agree_at_every_stage(f, (rand(3, 3), rand(3, 3, seed=1)), (rand(40, 40), rand(40, 40, seed=2)))
    assert ("for" not in ops_of(f, rand(3, 3), rand(3, 3))) == selects


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_constant_powers_keep_the_special_cases_and_four_ulp(dtype):
    exponents = [-3, -2.5, -2, -1.5, -0.5, 1, 1.5, 2.5, 5, 5.5, 6]
    f = expression("x", ", ".join(f"x ** {exponent}" for exponent in exponents))
    info = np.finfo(dtype)
    spread = np.exp2(rand(4000) * info.maxexp) * np.sign(rand(4000, seed=1))
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, info.tiny, *spread, *rand(4000)], dtype)
    assert "power" not in ops_of(f, x)
    with np.errstate(all="ignore"):
        for got, exponent in zip(qiln.jit(f)(x), exponents, strict=True):
            want = (x.astype(np.longdouble) ** exponent).astype(dtype)
            np.testing.assert_array_max_ulp(got, want, 4)
            assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


def test_a_constant_power_has_a_derivative_at_zero():
    assert qiln.grad(lambda x: x**1.5)(0.0) == 0


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_lengths_neither_overflow_nor_vanish(dtype):
    info = np.finfo(dtype)
    values = [0, 3, -4, np.inf, np.nan, info.max / 2, info.smallest_subnormal, info.tiny]
    x = np.array([*values, *np.exp2(rand(200) * (info.maxexp - 1))], dtype)
    got = qiln.jit(lambda x: np.hypot(x[:, None], x))(x)
    np.testing.assert_array_max_ulp(got, np.hypot(x[:, None], x), 1)
    assert got[1, 2] == 5


def test_tiny_arrays_in_a_loop_need_no_kernels():
    def f(path, steps):
        y, turn = np.array([1.0, 0.0]), np.array([[0.0, 1], [-1, 0]])
        for i in range(steps):
            old = y.copy()
            y[i % 2] += 0.5
            y = y + 0.1 * (turn @ y) / np.abs(old).sum()
            y[::-1] = y * np.array([1, i]).max()
            path[i, :2] = old[[1, 0]]
        return y

    agree_at_every_stage(f, (rand(9, 3), 9), (rand(4, 2), 0))

    def g(steps):
        y = np.array([1.0, 0.0])
        for _ in range(steps):
            y = y + 0.1 * np.array([y[1], -y[0]]) / np.linalg.norm(y)
        return y

    agree(g, (5,))
    assert "kernel" not in ops_of(g, 5)


@pytest.mark.parametrize(
    "statement",
    [
        "a[:] = np.minimum(a, a[:, k, None] + a[k])",
        "a -= a[k] * a[k, k]",
        "a[1:] = a[1:] * a[:-1, k, None]",
        "a[:] = a.T + a[k]",
        "a[:] = a.ravel()[::-1].reshape(a.shape) - a[k]",
    ],
)
def test_updates_that_read_what_they_replace(statement):
    f = define(f"def f(a):\n    for k in range(3):\n        {statement}\n")
    agree_at_every_stage(f, (rand(4, 4),), (rand(300, 300),))


def test_memory_is_taken_over_only_from_an_array_that_nothing_else_sees():
    def f(x, steps):
        kept = y = x
        for i in range(steps):
            kept = y if i % 3 == 0 else kept
            y = np.sin(y) + y.sum(axis=0)
            y = y[::-1] * y.max()
            y = y / y.max()
        return kept, y

    agree(f, (rand(5, 37), 5), (rand(300, 41), 4), compiles=1)


@pytest.mark.parametrize("width", [1, 7, 31, 32, 33, 70])
def test_the_last_vector_of_a_row(width):
    def f(a, b):
        b[:, 1:] = a[:, 1:] + a[:, :-1]
        a[:, 1:] += 3 * b[:, :-1]
        return (
            a[:, 1:].max(1, initial=0),
            a[:, 1:].min(0),
            (a[:, 1:] * 3).sum(1),
            np.exp(a[:, 1:] / 9),
        )

    a = (rand(4, width + 1) * 100).astype(np.int8)
    agree(f, (a, np.zeros_like(a)))


@pytest.mark.parametrize("shape", [(3, 2, 4), (70, 3, 130), (129, 64, 5)])
def test_transposes_in_strips(shape):
    def f(a, b):
        b[:, 0] += np.exp(a[:, 1].T)
        return a.T * b, a.transpose(0, 2, 1).copy(), a.transpose(2, 0, 1) + 1

    agree(f, (rand(*shape), rand(*shape[::-1], seed=1)))
