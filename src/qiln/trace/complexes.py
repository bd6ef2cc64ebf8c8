"""Python's complex arithmetic, where it is not NumPy's. From 3.14 on, it follows Annex G of C99.

A real operand has no imaginary part, so `2.0 * complex(inf, 1)` has no `0 * inf` in it. And where
both parts of a product or quotient come out as NaN, an infinity or a zero is recovered.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, COMPLEX128, FLOAT64, Const, Operand
from qiln.trace.context import current
from qiln.trace.tracers import Scalar, as_operand, dtype_of

FOLLOWS_C99 = sys.version_info >= (3, 14)


def _parts(number: Operand) -> list[Any]:
    return [Scalar(ops.ufunc(current(), name, number), weak=False) for name in ("real", "imag")]


def _joined(real: Any, imag: Any) -> Operand:
    return ops.ufunc(current(), "complex", as_operand(real, FLOAT64), as_operand(imag, FLOAT64))


def _direction(real: Any, imag: Any) -> tuple[Any, Any, Any]:
    """Whether a number is infinite, and parts of size 1 or 0 that point the same way."""
    flags = np.isinf(real), np.isinf(imag)
    return flags[0] | flags[1], np.copysign(flags[0] * 1.0, real), np.copysign(flags[1] * 1.0, imag)


def _product(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any]:
    overflows, factors = np.isinf(a * c) | np.isinf(b * d) | np.isinf(a * d) | np.isinf(b * c), []
    for pair in (a, b), (c, d):
        is_infinite, *units = _direction(*pair)
        overflows = overflows | is_infinite
        for unit, part in zip(units, pair, strict=True):
            factors.append(np.where(is_infinite | np.isnan(part), unit, part)[()])
    a, b, c, d = factors
    return overflows, np.inf * (a * c - b * d), np.inf * (a * d + b * c)


def _quotient(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, Any, Any]:
    (top, p, q), (bottom, r, s) = _direction(a, b), _direction(c, d)
    is_huge = top & np.isfinite(c) & np.isfinite(d)
    is_tiny = bottom & np.isfinite(a) & np.isfinite(b)
    real = np.where(is_huge, np.inf * (p * c + q * d), 0.0 * (a * r + b * s))
    imag = np.where(is_huge, np.inf * (q * c - p * d), 0.0 * (b * r - a * s))
    return is_huge | is_tiny, real[()], imag[()]


def _recovered(name: str, recover: Callable[..., Any], left: Operand, right: Operand) -> Operand:
    trace = current()
    result = ops.ufunc(trace, name, left, right)
    real, imag = _parts(result)

    def again() -> list[Operand]:
        applies, *parts = recover(*_parts(left), *_parts(right))
        return [ops.select(trace, applies.read(), _joined(*parts), result)]

    return ops.branch(trace, (np.isnan(real) & np.isnan(imag)).read(), again, lambda: [result])[0]


def complex_square(number: Operand) -> Operand:
    """Python's `z ** 2` is `(1 + 0j) * (z * z)`, in which the one matters only at infinity."""
    trace = current()

    def times(left: Operand, right: Operand) -> Operand:
        if FOLLOWS_C99:
            return _recovered("multiply", _product, left, right)
        return ops.ufunc(trace, "multiply", left, right)

    def again() -> list[Operand]:
        return [times(Const(1, COMPLEX128), times(number, number))]

    square = ops.ufunc(trace, "multiply", number, number)
    is_finite = as_operand(np.isfinite(Scalar(square, weak=False)), BOOL)
    return ops.branch(trace, is_finite, lambda: [square], again)[0]


def c99_arithmetic(name: str, left: Any, right: Any) -> Operand:
    """`add`, `subtract`, `multiply` or `divide` of Python's numbers, of which one is complex."""
    pair = as_operand(left, COMPLEX128), as_operand(right, COMPLEX128)
    is_real = [dtype_of(value) != COMPLEX128 for value in (left, right)]
    if name == "divide" and not is_real[1]:
        return _recovered(name, _quotient, *pair)
    if not any(is_real):
        is_sum = name in ("add", "subtract")
        return ops.ufunc(current(), name, *pair) if is_sum else _recovered(name, _product, *pair)
    real = Scalar(as_operand(left if is_real[0] else right, FLOAT64), weak=False)
    (x, y), function = _parts(pair[is_real[0]]), getattr(np, name)
    if name in ("multiply", "divide"):
        return _joined(function(x, real), function(y, real))
    if is_real[0]:
        return _joined(function(real, x), -y if name == "subtract" else y)
    return _joined(function(x, real), y)
