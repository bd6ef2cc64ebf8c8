"""Comparing a square gives just what comparing the compiled magnitude gives."""

import numpy as np
import pytest
from oracle import define, same

import qiln
from qiln.optimize.loops.magnitudes import _is_magnitude
from qiln.optimize.pipeline import optimize


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("limit", [2.001, 1e-6])
def test_at_the_limit_and_at_the_ends_of_the_range(dtype, limit):
    tests = f"abs(z) < {limit}, abs(z) <= {limit}, {limit} < abs(z), abs(z) >= {limit}"
    f, floats = define(f"def f(z):\n    return {tests}\n"), np.finfo(dtype)
    parts = np.array([0, limit, floats.tiny, floats.max, np.inf, np.nan], floats.dtype)
    pairs = np.stack(np.meshgrid(parts, -parts), axis=-1).view(dtype).ravel()
    z = np.append((limit * np.exp(1j * np.arange(500))).astype(dtype), pairs)
    lengths = qiln.jit(np.abs)(z)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(lengths, np.abs(z), rtol=4 * floats.eps)
    same(qiln.jit(f)(z), f(lengths))
    assert not any(map(_is_magnitude, optimize(qiln.capture(f)(z)).body.walk()))
