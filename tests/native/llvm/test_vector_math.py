"""The vector functions are within 4 ulp of the true value, and the same in every lane."""

import numpy as np
import pytest

import qiln
from qiln.native.llvm.vector_math import FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    exponents = random.uniform(np.log2(limits.smallest_subnormal), limits.maxexp - 1, 50_000)
    every_scale = 2.0**exponents * random.choice([-1, 1], exponents.size)
    near_one = 1 + random.uniform(-1, 1, 20_000) * 10.0 ** random.uniform(-12, 0, 20_000)
    quarter_turns = (
        np.append(np.arange(-3000, 3000), random.integers(0, 700_000, 50_000)) * np.pi / 2
    )
    widths = (random.uniform(-width, width, 50_000) for width in (1, 10, 110, 750, 2e6))
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.tiny]
    return np.concatenate([every_scale, near_one, quarter_turns, *widths, special]).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name != "arctan2"])
def test_accuracy(function, dtype):
    x, function = samples(dtype), getattr(np, function)
    got, exact = qiln.jit(lambda x: function(x))(x), function(x.astype(np.longdouble))
    rounded = exact.astype(dtype)
    ordinary = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
    ulps = np.abs(got - exact)[ordinary] / np.spacing(np.abs(rounded[ordinary]))
    assert np.nanmax(ulps) <= 4
    assert np.isfinite(got[ordinary]).all()
    assert (np.signbit(got) == np.signbit(rounded))[ordinary].all()

    @qiln.jit
    def one_at_a_time(x):
        i = 0
        while i < len(x):
            x[i], i = function(x[i]), i + 1

    one_at_a_time(x)
    np.testing.assert_array_equal(x, got)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_angles_in_every_quadrant(dtype):
    values = samples(dtype)
    x = np.concatenate([values[::600], values[-7:], -values[-7:]])
    got, exact = qiln.jit(lambda x: np.arctan2(x[:, None], x))(x), x.astype(np.longdouble)
    want = np.arctan2(exact[:, None], exact).astype(dtype)
    np.testing.assert_array_max_ulp(got, want, 3)
    assert (np.signbit(got) == np.signbit(want))[~np.isnan(want)].all()


def test_values_that_people_compare_exactly():
    def f(one):
        angles = np.arctan2(one, one), np.arctan2(0 * one, -one), np.arcsin(one), np.arccos(-one)
        return (
            *angles,
            np.arccos(one),
            np.cosh(0 * one),
            np.log2(one * 2.0**-29),
            4 * np.arctan(one),
        )

    for one in (np.float64(1), np.float32(1)):
        assert qiln.jit(f)(one)[4:7] == (0, 1, -29)
    assert qiln.jit(f)(1.0) == f(1.0)
