"""Python's complex arithmetic, where it differs from NumPy's.

From 3.14 on, Python follows Annex G of C99. A real operand has no imaginary part, so
`2.0 * complex(inf, 1)` has no `0 * inf` in it. And where both parts of a product or a quotient come
out as NaN, an infinity or a zero is recovered.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, Const, Failure, Operand
from qiln.trace.core import Scalar, as_operand, current, dtype_of
from qiln.trace.numbers.predicates import ufunc

_FOLLOWS_C99 = sys.version_info >= (3, 14)


def _parts(number: Operand) -> list[Any]:
    return [Scalar(ufunc(name, number), weak=False) for name in ("real", "imag")]


def _complex(real: Any, imag: Any) -> Operand:
    return ufunc("complex", as_operand(real, FLOAT64), as_operand(imag, FLOAT64))


def _direction(real: Any, imag: Any) -> tuple[Any, Any, Any]:
    """Whether a number is infinite, and parts of size 1 or 0 that point the same way."""
    flags = np.isinf(real), np.isinf(imag)
    return flags[0] | flags[1], np.copysign(flags[0] * 1.0, real), np.copysign(flags[1] * 1.0, imag)


def _recover_product(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any]:
    """Whether `(a + bj) * (c + dj)` should be infinite, and the parts that it then has."""
    overflows, factors = np.isinf(a * c) | np.isinf(b * d) | np.isinf(a * d) | np.isinf(b * c), []
    for pair in (a, b), (c, d):
        is_infinite, *units = _direction(*pair)
        overflows = overflows | is_infinite
        for unit, part in zip(units, pair, strict=True):
            factors.append(np.where(is_infinite | np.isnan(part), unit, part)[()])
    a, b, c, d = factors
    return overflows, np.inf * (a * c - b * d), np.inf * (a * d + b * c)


def _recover_quotient(is_real: bool, a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any]:
    """Whether `(a + bj) / (c + dj)` should be infinite or zero, and the parts that it then has."""
    (top, p, q), (bottom, r, s) = _direction(a, b), _direction(c, d)
    is_huge = top & np.isfinite(c) & np.isfinite(d)
    is_tiny = bottom & np.isfinite(a) & np.isfinite(b)
    tiny = (a * r, -a * s) if is_real else (a * r + b * s, b * r - a * s)
    real = np.where(is_huge, np.inf * (p * c + q * d), 0.0 * tiny[0])
    imag = np.where(is_huge, np.inf * (q * c - p * d), 0.0 * tiny[1])
    return is_tiny if is_real else is_huge | is_tiny, real[()], imag[()]


def _with_recovery(result: Operand, recover: Callable[..., Any], *operands: Operand) -> Operand:
    """The result, or what `recover` makes of the operands' parts if both of its parts are NaN."""
    if not _FOLLOWS_C99:
        return result
    trace, (real, imag) = current(), _parts(result)

    def again() -> list[Operand]:
        applies, *parts = recover(*(part for operand in operands for part in _parts(operand)))
        return [ops.select(trace, applies.read(), _complex(*parts), result)]

    return ops.branch(trace, (np.isnan(real) & np.isnan(imag)).read(), again, lambda: [result])[0]


def _times(left: Operand, right: Operand) -> Operand:
    return _with_recovery(ufunc("multiply", left, right), _recover_product, left, right)


def _divided(top: Operand, bottom: Operand, is_real: bool) -> Operand:
    """Smith's method. NumPy multiplies by a reciprocal instead, so its `z / z` need not be 1."""
    (a, b), (c, d) = _parts(top), _parts(bottom)
    is_real_larger = abs(c) >= abs(d)

    def pick(first: Any, second: Any) -> Any:
        return np.where(is_real_larger, first, second)[()]

    large, small = pick(c, d), pick(d, c)
    ratio = small / large
    if is_real:
        real, imag = pick(a, a * ratio), -pick(a * ratio, a)
    else:
        real, imag = pick(a + b * ratio, a * ratio + b), pick(b - a * ratio, b * ratio - a)
    scale = large + small * ratio
    return _with_recovery(
        _complex(real / scale, imag / scale), partial(_recover_quotient, is_real), top, bottom
    )


def complex_square(number: Operand) -> Operand:
    """Python's `z ** 2`, which is `(1 + 0j) * (z * z)`.

    The first factor matters only if a part is zero, infinite or NaN, so it is on a cold path.
    """
    trace = current()

    def again() -> list[Operand]:
        result = _times(Const(1, COMPLEX128), _times(number, number))
        if trace.options.checks:
            fits = as_operand(~np.isinf(Scalar(result, weak=False)), BOOL)
            failure = Failure(OverflowError, "{0} ** 2: numerical result out of range")
            ops.check(trace, fits, failure, [number])
        return [result]

    square = ufunc("multiply", number, number)
    real, imag = _parts(square)
    size = abs(real * imag)
    return ops.branch(trace, ((size > 0) & (size < np.inf)).read(), lambda: [square], again)[0]


def check_magnitude(number: Operand) -> None:
    """Python's `abs` raises `OverflowError` if finite parts have no finite length."""
    trace, (real, imag) = current(), _parts(number)

    def check() -> list[Operand]:
        is_finite = np.isfinite(real) & np.isfinite(imag)
        fits = as_operand(~is_finite | np.isfinite(np.hypot(real, imag)), BOOL)
        ops.check(trace, fits, Failure(OverflowError, "absolute value too large"))
        return []

    # The sum of the parts is cheaper than the length, and overflows whenever that does.
    ops.branch(trace, (abs(real) + abs(imag) < np.inf).read(), list, check)


def complex_arithmetic(name: str, left: Any, right: Any) -> Operand:
    """`add`, `subtract`, `multiply` or `divide` of Python's numbers, of which one is complex."""
    pair = as_operand(left, COMPLEX128), as_operand(right, COMPLEX128)
    is_real = [_FOLLOWS_C99 and dtype_of(value) != COMPLEX128 for value in (left, right)]
    if name == "divide" and not is_real[1]:
        return _divided(*pair, is_real[0])
    if not any(is_real):
        return _times(*pair) if name == "multiply" else ufunc(name, *pair)
    # One operand is real, and has no imaginary part to take part in the arithmetic.
    real = Scalar(as_operand(left if is_real[0] else right, FLOAT64), weak=False)
    (x, y), function = _parts(pair[1] if is_real[0] else pair[0]), getattr(np, name)
    if name in ("multiply", "divide"):
        return _complex(function(x, real), function(y, real))
    if is_real[0]:
        return _complex(function(real, x), -y if name == "subtract" else y)
    return _complex(function(x, real), y)
