"""The vector functions are within 4 ulp of the true value, and the same in every lane."""

import numpy as np
import pytest

import qiln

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
@pytest.mark.parametrize("function", [np.exp, np.log, np.sin, np.cos, np.tanh])
def test_accuracy(function, dtype):
    x = samples(dtype)
    got, exact = qiln.jit(lambda x: function(x))(x), function(x.astype(np.longdouble))
    rounded = exact.astype(dtype)
    ordinary = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~ordinary], rounded[~ordinary])
    ulps = np.abs(got - exact)[ordinary] / np.spacing(np.abs(rounded[ordinary]))
    assert np.nanmax(ulps) <= 4
    assert np.isfinite(got[ordinary]).all()

    @qiln.jit
    def one_at_a_time(x):
        for i in range(len(x)):
            x[i] = function(x[i])

    one_at_a_time(x)
    np.testing.assert_array_equal(x, got)
