"""Every ufunc on every dtype, natively and in `evaluate`, against NumPy on awkward values."""

import itertools

import numpy as np
import pytest
from oracle import agree_in_python, define

import qiln
from qiln.ir import DTYPE_NAMES, tree

UFUNCS = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} - {np.isnat}
NAMES = sorted(ufunc.__name__ for ufunc in UFUNCS)
REALS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, 1e-30, -1e30, np.inf, -np.inf, np.nan]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True] * 3)
    if dtype.kind == "f":
        return np.array(REALS, dtype)
    if dtype.kind == "c":
        return np.array([0, 1, -1.5, 2j, 0.5 - 0.25j, -3 + 4j, 2, 1e-3 + 1j], dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 12, 63, 64, -1, -2, -7, limits.min, limits.max]
    return np.array([v for v in values if v >= limits.min], dtype)


def operands(ufunc, dtype):
    values = awkward(dtype)
    columns = [
        np.array(c, dtype) for c in zip(*itertools.product(values, repeat=ufunc.nin), strict=True)
    ]
    if ufunc is np.power and dtype.kind == "i":
        columns[1] = np.abs(columns[1] % 70)
    return [np.resize(column, max(len(column), 70) + 3) for column in columns]


def check(got, want, signed_zeros):
    assert got.dtype == want.dtype
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want)
        return
    eps = np.finfo(want.dtype).eps
    np.testing.assert_allclose(got, want, rtol=eps * (8 if want.dtype.kind == "f" else 40), atol=0)
    if signed_zeros and want.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("name", NAMES)
def test_ufunc(name):
    ufunc, cases = getattr(np, name), []
    for dtype in DTYPE_NAMES:
        try:
            dtypes = ufunc.resolve_dtypes((*[dtype] * ufunc.nin, *[None] * ufunc.nout))
        except TypeError:
            continue
        if np.float16 not in dtypes:
            cases.append(operands(ufunc, dtype))
    f = define(f"def f(cases):\n    return [np.{name}(*case) for case in cases]\n")
    # Which of two equal zeros is the larger differs between NumPy's own builds.
    signed_zeros = name not in ("maximum", "minimum", "fmax", "fmin")
    for results in (qiln.jit(f)(cases), qiln.evaluate(qiln.capture(f)(cases), cases)):
        for got, want in zip(tree.leaves(results), tree.leaves(f(cases)), strict=True):
            check(got, want, signed_zeros)


@pytest.mark.parametrize("source", DTYPE_NAMES, ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_conversions(source):
    def f(x):
        return [x.astype(dtype) for dtype in targets]

    targets = list(DTYPE_NAMES)
    x = np.array([0, 0.9, 1, 2.5, 100], source) if source.kind in "fc" else awkward(source)
    x = np.resize(x, 75)
    for got, want in zip(qiln.jit(f)(x), f(x), strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("left", DTYPE_NAMES, ids=str)
def test_mixed_dtypes_promote_and_compare_as_in_numpy(left):
    def f(x, others):
        pairs = [(x * y, x < y, x == y) for y in others]
        return pairs, x * 2, x * 2.0, x * 2j, x * True, x < 1000, x > -1, np.where(x > 0, x, 3)

    x = np.resize(awkward(left), 5)[::-1].copy()
    others = [
        np.resize(awkward(dtype), 13)[-5:] if dtype.kind in "iu" else np.ones(5, dtype)
        for dtype in DTYPE_NAMES
    ]
    got, want = (tree.leaves(g(x, others)) for g in (qiln.jit(f), f))
    for pair in zip(got, want, strict=True):
        check(*pair, signed_zeros=False)


def test_a_python_int_must_fit_the_arrays_dtype():
    f, x = qiln.jit(lambda x, k: (x + k, x < k * 10)), np.arange(3, dtype=np.int8)
    np.testing.assert_equal(f(x, 100), (x + 100, x < 1000))
    with pytest.raises(OverflowError, match="Python integer 200 out of bounds for int8"):
        f(x, 200)


def test_negative_integer_powers_raise():
    f = qiln.jit(lambda x, y: x**y)
    with pytest.raises(ValueError, match="negative integer powers"):
        f(np.arange(3), np.array([1, -1, 2]))


def test_half_precision_is_left_to_python():
    agree_in_python(lambda x: np.sin(x), (np.arange(3, dtype=np.int8),))
