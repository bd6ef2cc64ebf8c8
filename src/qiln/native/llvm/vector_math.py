"""The common elementary functions for any number of lanes, within 4 ulp.

Each reduces its argument to a small interval and evaluates a polynomial, fitted there at Chebyshev
nodes in high precision. A scalar takes the same steps as a vector, so an element's result does not
depend on where it lies in its array. Each function is compiled once, as a library of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qiln.ir import FLOAT64, DType
from qiln.native.llvm.lanes import Lanes
from qiln.native.llvm.llvm_text import Code, Module
from qiln.ops import UFUNCS

PREFIX = "qiln.math."


class _Format(NamedTuple):
    """One float format. Coefficients come lowest power first."""

    bits: DType
    mantissa: int
    bias: int
    exp_limits: tuple[float, float]
    """Beyond these, `exp` is zero or infinite. At the lower one both factors of 2**k are zero
    already, so that `exp(-inf)` takes no underflow, which is slow."""
    ln2: tuple[float, float]
    """Its first part is short enough for an exact product with any exponent."""
    exp: tuple[float, ...]
    """`exp(r) = 1 + r + r²·P(r)`"""
    sin: tuple[float, ...]
    """`sin(r) = r·(1 + r²·P(r²))`"""
    cos: tuple[float, ...]
    """`cos(r) = 1 - r²/2 + r⁴·P(r²)`"""
    log: tuple[float, ...]
    """`log((1 + s) / (1 - s)) = 2s + s³·P(s²)`"""
    arctan: tuple[float, ...]
    """`arctan(t) = t + t³·P(t²)`"""

    @property
    def rounder(self) -> float:
        """Adding it rounds a small number to an integer, which lands in the sum's low bits."""
        return 1.5 * 2.0**self.mantissa


# fmt: off
_FORMATS = {
    8: _Format(
        np.dtype(np.uint64), 52, 1023, (-1418.0, 710.0),
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        exp=(0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326136,
             0.001388888888888375, 0.00019841269874815834, 2.480158732554432e-05,
             2.7557255406285044e-06, 2.7557273647451087e-07, 2.5105214474751413e-08,
             2.0914685161418067e-09),
        sin=(-0.16666666666666666, 0.008333333333333331, -0.0001984126984126506,
             2.755731921933466e-06, -2.505210623088241e-08, 1.6058531370931902e-10,
             -7.586682497157786e-13),
        cos=(0.041666666666666664, -0.0013888888888887395, 2.480158729876295e-05,
             -2.755731727031051e-07, 2.087614597263508e-09, -1.1382611119025631e-11),
        log=(0.666666666666667, 0.3999999999989945, 0.28571428626001427, 0.22222211130560726,
             0.18182889433757515, 0.15331711346672997, 0.14616576421644387),
        arctan=(-0.3333333333333333, 0.19999999999995505, -0.1428571428466294, 0.1111111101496664,
                -0.09090904566354399, 0.07692182917461161, -0.06664507597561675,
                0.05858115476299884, -0.050852748016420944, 0.03922660551087136,
                -0.01917070039374299),
    ),
    4: _Format(
        np.dtype(np.uint32), 23, 127, (-176.0, 89.0),
        ln2=(0.693115234375, 3.1946184945309415e-05),
        exp=(0.5, 0.16666576998242924, 0.041666554627878084, 0.008363177629994445,
             0.0013926181810489343),
        sin=(-0.16666666663852564, 0.008333331873650577, -0.00019840086163020333,
             2.7249851596168045e-06),
        cos=(0.0416666646580437, -0.0013888302752417692, 2.454788084226998e-05),
        log=(0.6666668504478588, 0.3998877843365144, 0.29580046168312196),
        arctan=(-0.3333333175810319, 0.19999539779241027, -0.1426393119734655, 0.10743467811156401,
                -0.06451054484834363),
    ),
}
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
# fmt: on
_SMALL_ANGLE = 0.785
_LARGEST_ANGLE = 1e6
"""Up to here, products with the parts of `_HALF_PI` are exact. The C library does the rest."""


def _fma(a: Lanes, b: Lanes | float, c: Lanes | float) -> Lanes:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """Estrin's scheme, whose chain of dependent steps is short."""
    terms = [x.like(c) for c in coefficients]
    while True:
        pairs = [terms[k : k + 2] for k in range(0, len(terms), 2)]
        terms = [_fma(pair[1], x, pair[0]) if pair[1:] else pair[0] for pair in pairs]
        if len(terms) == 1:
            return terms[0]
        x = x * x


def _split_exponential(x: Lanes, form: _Format, bias: int) -> tuple[Lanes, Lanes]:
    """`exp(x) = 2**k * (1 + p)`: gives `p`, and an integer whose low bits are `k + bias`."""
    rounded = _fma(x, 1 / math.log(2), form.rounder + bias)
    k = rounded - (form.rounder + bias)
    r = _fma(k, -form.ln2[1], _fma(k, -form.ln2[0], x))
    return _fma(r * r, _polynomial(r, form.exp), r), rounded.cast("bitcast", form.bits)


def _exp(x: Lanes, form: _Format) -> Lanes:
    low, high = form.exp_limits
    x = (x < low).choose(low, x)
    p, exponent = _split_exponential((x > high).choose(high, x), form, 2 * form.bias)
    # 2**k comes as two factors, because it may be subnormal or too large where the result is not.
    half = exponent >> 1
    first, second = ((e << form.mantissa).cast("bitcast", x.dtype) for e in (half, exponent - half))
    return _fma(p, first, first) * second


def _tanh(x: Lanes, form: _Format) -> Lanes:
    size = abs(x)
    p, exponent = _split_exponential((size > 20).choose(20, size) * 2, form, form.bias)
    scale = (exponent << form.mantissa).cast("bitcast", x.dtype)
    expm1 = _fma(p, scale, scale - 1)
    return (expm1 / (expm1 + 2)).intrinsic("copysign", x)


def _growth(x: Lanes, form: _Format) -> tuple[Lanes, Lanes]:
    """`exp(x) - 1` and `exp(x) / 2`. The second holds only where `x` is not negative."""
    high = (form.bias + 2) * math.log(2) + 0.02
    clamped = (x > high).choose(high, (x < -50).choose(-50, x))
    p, exponent = _split_exponential(clamped, form, form.bias - 2)
    quarter = (exponent << form.mantissa).cast("bitcast", x.dtype)
    is_tiny = abs(x) < 2.0**-60
    return is_tiny.choose(x, _fma(p, quarter, quarter - 0.25) * 4), _fma(p, quarter, quarter) * 2


def _sinh(x: Lanes, form: _Format) -> Lanes:
    size = abs(x)
    expm1, half = _growth(size, form)
    return (size > 20).choose(half, (expm1 + expm1 / (expm1 + 1)) * 0.5).intrinsic("copysign", x)


def _cosh(x: Lanes, form: _Format) -> Lanes:
    half = _growth(abs(x), form)[1]
    return half + x.like(0.25) / half


def _log1p(x: Lanes, form: _Format) -> Lanes:
    # `lost` corrects, to first order, for what the rounding of `x + 1` has dropped.
    total = x + 1
    lost = ((total > 0) & (total < math.inf)).choose((x - (total - 1)) / total, 0)
    return x.equals(0).choose(x, _log(total, form) + lost)


def _arctan2(y: Lanes, x: Lanes, form: _Format) -> Lanes:
    """The angle within an octant, measured from the nearer of its edges, and then reflected."""
    across, up = abs(x), abs(y)
    is_steep = up > across
    small, large = is_steep.choose(across, up), is_steep.choose(up, across)
    ratio = small.equals(large).choose(small.equals(0).choose(0, x.like(1)), small / large)
    # Above π/8, the angle is measured from the diagonal. π/4 is held as `quarter + rest`.
    is_wide = ratio > math.tan(math.pi / 8)
    t = is_wide.choose((ratio - 1) / (ratio + 1), ratio)
    quarter = float(x.dtype.type(math.pi / 4))
    rest = math.pi / 4 - quarter + math.cos(math.pi / 2) / 2
    angle = t + _fma(t * t * t, _polynomial(t * t, form.arctan), is_wide.choose(x.like(rest), 0))
    angle = angle + is_wide.choose(x.like(quarter), 0)
    angle = is_steep.choose(x.like(2 * rest) - angle + 2 * quarter, angle)
    is_behind = x.like(1).intrinsic("copysign", x) < 0
    return is_behind.choose(x.like(4 * rest) - angle + 4 * quarter, angle).intrinsic("copysign", y)


def _leg(x: Lanes) -> Lanes:
    """`sqrt(1 - x²)`"""
    return ((x.like(1) - x) * (x + 1)).intrinsic("sqrt")


def _log(x: Lanes, form: _Format, is_binary: bool = False) -> Lanes:
    def bits_of(number: float) -> int:
        return int(x.dtype.type(number).view(form.bits))

    subnormal = x < 2.0 ** (1 - form.bias)
    scaled = subnormal.choose(x * 2.0**form.mantissa, x)
    # x = 2**k * m, with m between sqrt(1/2) and sqrt(2).
    least = bits_of(math.sqrt(0.5))
    shifted = scaled.cast("bitcast", form.bits) + (bits_of(1) - least)
    m = ((shifted & (1 << form.mantissa) - 1) + least).cast("bitcast", x.dtype)
    k = ((shifted >> form.mantissa) | bits_of(form.rounder)).cast("bitcast", x.dtype)
    k = k - (form.rounder + form.bias) - subnormal.choose(x.like(form.mantissa), 0)
    f = m - 1
    s = f / (f + 2)
    # 2s = f - s·f, which keeps the rounding of s out of the leading term.
    near = _fma(s, _fma(s * s, _polynomial(s * s, form.log), -f), f)
    if is_binary:
        result = _fma(near, 1 / math.log(2), k)
    else:
        result = _fma(k, form.ln2[0], _fma(k, form.ln2[1], near))
    special = (x < 0).choose(math.nan, x.equals(0).choose(-math.inf, x))
    return ((x > 0) & (x < math.inf)).choose(result, special)


def _near_zero(r: Lanes, form: _Format, name: str) -> Lanes:
    z = r * r
    if name == "tan":
        return _near_zero(r, form, "sin") / _near_zero(r, form, "cos")
    if name == "sin":
        return r * _fma(z, _polynomial(z, form.sin), 1)
    return _fma(z, _fma(z, _polynomial(z, form.cos), -0.5), 1)


def _sine(x: Lanes, form: _Format, name: str) -> Lanes:
    code = x.code
    if x.count == 1:
        # A scalar loop waits for each result, and reducing a small angle would change nothing.
        with code.when((abs(x) < _SMALL_ANGLE).ref, rejoin=False):
            code.do(f"ret {_near_zero(x, form, name)}")
    # x = turns·π/2 + r, always in double precision. A cosine is a sine one quarter turn later.
    single = x.dtype != FLOAT64
    r = x.cast("fpext", FLOAT64) if single else x
    rounder = _FORMATS[8].rounder + (name == "cos")
    rounded = _fma(r, 2 / math.pi, rounder)
    turns = rounded - rounder
    for part in _HALF_PI[: 3 if single else 4]:
        r = _fma(turns, -part, r)
    quadrant = rounded.cast("bitcast", _FORMATS[8].bits)
    if single:
        r, quadrant = r.cast("fptrunc", x.dtype), quadrant.cast("trunc", form.bits)
    sine, cosine = _near_zero(r, form, "sin"), _near_zero(r, form, "cos")
    is_even = (quadrant & 1).equals(0)
    result = is_even.choose(sine, cosine)
    if name == "tan":
        result = result / is_even.choose(cosine, -sine)
    else:
        sign = (quadrant >> 1) << 8 * x.dtype.itemsize - 1
        result = (result.cast("bitcast", form.bits) ^ sign).cast("bitcast", x.dtype)

    large = abs(x) > _LARGEST_ANGLE
    with code.rarely(large.any(), rejoin=False):
        code.do(f"ret {large.choose(x.intrinsic(name), result)}")
    return result


FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "exp": _exp,
    "expm1": lambda x, form: _growth(x, form)[0],
    "log": _log,
    "log2": partial(_log, is_binary=True),
    "log1p": _log1p,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    **{name: partial(_sine, name=name) for name in ("sin", "cos", "tan")},
    "arcsin": lambda x, form: _arctan2(x, _leg(x), form),
    "arccos": lambda x, form: _arctan2(_leg(x), x, form),
    "arctan": lambda x, form: _arctan2(x, x.like(1), form),
    "arctan2": _arctan2,
}


def call(name: str, x: Lanes, *others: Lanes) -> Lanes:
    return x.call(f"{PREFIX}{name}.{x.dtype.name}.{x.count}", *others)


def library(symbol: str) -> str:
    """The module that defines a symbol which `call` has used."""
    name, dtype, count = symbol.removeprefix(PREFIX).split(".")
    code = Code(Module())
    xs = [Lanes(code, np.dtype(dtype), int(count), f"%x{k}") for k in range(UFUNCS[name].arity)]
    code.do(f"ret {FUNCTIONS[name](*xs, _FORMATS[xs[0].dtype.itemsize])}")
    code.define(xs[0].type, symbol, ", ".join(map(str, xs)))
    return str(code.module)
