"""Results that a faster order, a narrower total or a wrapping integer would spoil."""

import itertools
import math
import random

import numpy as np
import pytest
from oracle import agree, behaves_alike, expression, listed, outcome

import qiln

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "error::qiln.PerformanceWarning")
inf, nan = math.inf, math.nan


def alike_to_the_bit(f, calls):
    """`repr` tells the types, the signs of zeros, and which part of a complex number is NaN."""
    compiled = qiln.jit(f)
    for args in calls:
        got, want = outcome(compiled, args), outcome(f, args)
        if isinstance(want, Exception):
            assert type(got) is type(want), args
        else:
            assert repr(got) == repr(want)


def test_products_multiply_in_order():
    def f(x, m, start):
        total = 1.0
        for value in x:
            total *= value
        masked = np.prod(x[x != 2]), np.prod(x, where=x != 2), np.prod(x, initial=start)
        along = (
            m.prod(),
            m.T.prod(),
            (m.T * 1).prod(),
            m.prod(0),
            m.prod(1),
            np.multiply.reduce(m, 1, initial=start),
        )
        return total, x.prod(), math.prod(x), np.cumprod(x)[-1], np.nanprod(x), masked, along

    with_zero, balanced = -np.arange(300_000.0), np.tile([1e200, 1e-200], 150_000)
    late = np.concatenate([np.full(8, 1e50), np.ones(299_992)])
    agree(f, *[(x, x.reshape(-1, 100), 1e-300) for x in (with_zero, balanced, late)])


@pytest.mark.parametrize(
    "source",
    listed("""
    x.T @ x; x[:, :2].T.dot(x); np.einsum("ki,kj", x, x); x[:, 0] @ x; x.T @ x[:, 0]
    x[:, 0] @ x[:, 1]; np.histogram(x[:, 0], 1, weights=x[:, 1])[0]
    np.histogram(x[:, 0], [0, 1], weights=x[:, 1])[0]
    """),
)
def test_single_precision_totals_are_about_as_accurate_as_numpys(source):
    f, x = expression("x", source), np.full((10**6, 4), 0.3, np.float32)
    exact = f(x.astype(float))
    ours, theirs = (np.abs(g(x) / exact - 1).max() for g in (qiln.jit(f), f))
    assert ours < max(4 * theirs, 1e-4)


def test_double_precision_sums_are_about_as_accurate_as_pairwise_ones():
    def f(x):
        rows = x.reshape(3, -1)
        along_rows = rows.sum(1), np.exp(np.sin(rows)).sum(1), (rows * (1 + 2j)).sum(1)
        return x.sum(), x[:, 0].sum(), x[:, 1:].sum(), rows[:, 1:].mean(), *along_rows

    compiled, x = qiln.jit(f), np.full((300_003, 5), 0.1)
    for got, want in zip(compiled(x), f(x.astype(np.longdouble)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-14)
    # The rounding error of an infinite sum must not turn it into NaN.
    x[7], x[150_000:160_000] = inf, 1e305
    for got, want in zip(compiled(x), f(x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-11)


@pytest.mark.parametrize("kind", [np.int8, np.uint32])
def test_counts_of_a_small_or_unsigned_dtype_do_not_wrap(kind):
    def f(x, n):
        repeated = np.tile(x, (n, 1)).shape, np.repeat(x, n).shape, np.roll(x, n)
        return np.hanning(n), repeated, np.var(x, ddof=n), math.perm(n, 3), np.histogram(x, n)

    agree(f, (np.arange(300.0), kind(16)), (np.arange(5.0), kind(126)))


def test_sum_promotes_before_it_adds():
    def f(times, small):
        return sum(times, 0.0) / len(times), sum(small, np.float64(0)), sum(times, np.uint64(0))

    agree(f, (np.full(10, 17 * 10**17), np.full(9, 0.1, np.complex64)))


def test_sum_is_compensated_where_pythons_is():
    def f(x, n):
        a, b, c = float(x[0]), float(x[1]), float(x[2])
        looped = sum(float(v) for v in x), sum(x.tolist(), 0.5), sum(v for v in x[:3])
        mixed = sum([a, n, c]), sum([a, b, x[2]]), sum([a, 1j, b, c]), sum([n, a, b, c], 1j)
        return looped, mixed, sum([complex(b, a), complex(a, b), complex(c, c)])

    rows = [1e100, 1.0, -1e100], [0.1] * 10, [1e308, 1e308, -1.0], [inf, 1.0, 2.0]
    calls = [(np.array(row), 3) for row in rows]
    compiled = qiln.jit(f)
    for args in calls:
        np.testing.assert_equal(compiled(*args), f(*args))


def test_ints_divide_with_one_rounding():
    rng = random.Random(0)
    edges = [0, 1, -1, 3, 2**53 - 1, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)]
    pairs = [*itertools.product(edges, repeat=2), (7 * (2**53 + 1), 7), (3 * (2**53 + 3), 3)]
    for _ in range(2000):
        pairs.append(tuple(rng.choice((1, -1)) * rng.getrandbits(rng.randint(1, 63)) for _ in "ab"))
    alike_to_the_bit(lambda a, b: (a / 10**9, a / 4, a / b, 1 / b), pairs)

    def each(tops, bottoms):
        out = np.empty(len(tops))
        for k in range(len(tops)):
            out[k] = int(tops[k]) / int(bottoms[k])
        return out

    columns = np.array([pair for pair in pairs if pair[1]]).T.copy()
    np.testing.assert_array_equal(qiln.jit(each)(*columns), each(*columns))
    np.testing.assert_array_equal(
        qiln.evaluate(qiln.capture(each)(*columns), *columns), each(*columns)
    )


def test_pow_with_a_modulus():
    rng = random.Random(0)
    edges = [0, 1, -1, 2, -6, 2**63 - 1, -(2**63)]
    calls = [*itertools.product(edges, repeat=3), (3, 10**9, 1_000_003), (12345, 65537, 2**61 - 1)]
    for _ in range(2000):
        calls.append(
            [rng.choice((1, -1)) * rng.getrandbits(rng.choice((9, 40, 63))) for _ in "abc"]
        )
    calls += [(True, 2, 5), (2.0, 3, 5), (2j, 3, 5), (2, np.int64(3), 5)]
    alike_to_the_bit(lambda a, e, m: pow(a, e, m), calls)


def test_pythons_complex_numbers_at_infinity():
    def f(z, w, x):
        quotients = z / (x or 2.0), z / (w or 49j), x / (w or 1j)
        return z * x, x * z, z + x, x + z, x - z, z - x, z * 2, z * w, quotients

    parts = [-0.0, 49.0, -inf, nan]
    numbers = [complex(*pair) for pair in itertools.product(parts, repeat=2)]
    alike_to_the_bit(f, itertools.product(numbers, numbers, parts))
    alike_to_the_bit(lambda z: z**2, [(z,) for z in (*numbers, 1e200 + 0j, 1e200 + 1e200j)])
    huge = [complex(part, part) for part in (1.7e308, 2.0**1023, inf)]
    alike_to_the_bit(lambda z: abs(z), [(z,) for z in (*huge, 3 + 4j, complex(nan, inf))])


def test_where_treats_an_int_that_does_not_fit_as_numpy_does():
    x = np.arange(3, dtype=np.uint64)
    behaves_alike(lambda x, k: (np.where(x > 0, x, k), np.where(x > 0, -3, x)), (x, -3), (x, 3))
