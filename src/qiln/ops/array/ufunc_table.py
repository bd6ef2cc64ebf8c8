"""The ufuncs of the IR, as three tables: what each one is, its derivative, and its transpose.

A derivative has one rule per operand, which gets that operand's tangent `t`, the result `r`, and
then all the operands. Complex transposes do not conjugate, as in JAX.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import BOOL, DType, Operand
from qiln.ops.core import Formula, Tangent, Tangents


class Row(NamedTuple):
    """One ufunc of the IR. `kinds` are the NumPy dtype kinds that it takes."""

    function: Callable[..., Any]
    arity: int
    kinds: str
    cost: int
    result: str

    def result_dtype(self, dtype: DType) -> DType:
        if self.result == "real" and dtype.kind == "c":
            return np.dtype(f"f{dtype.itemsize // 2}")
        if self.result == "complex":
            return np.dtype(f"c{dtype.itemsize * 2}")
        return _FIXED_RESULTS.get(self.result, dtype)


_FIXED_RESULTS: dict[str, DType] = {
    "bool": BOOL,
    "byte": np.dtype(np.uint8),
    "double": np.dtype(np.float64),
}


def _rows(names: str, kinds: str, cost: int = 1, result: str = "same") -> dict[str, Row]:
    functions = {name: getattr(np, name) for name in names.split()}
    return {n: Row(f, getattr(f, "nin", 1), kinds, cost, result) for n, f in functions.items()}


def _complex(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


def _from_math(function: Callable[[float], float]) -> Row:
    """A function of C's that NumPy lacks. The front end has ruled out its poles."""

    def safely(x: float) -> float:
        try:
            return function(x)
        except (OverflowError, ValueError):
            return math.inf

    return Row(np.vectorize(safely, [float]), 1, "f", 64, "same")


UFUNCS: dict[str, Row] = {
    **_rows("add multiply maximum minimum", "biufc"),
    **_rows("subtract negative", "iufc"),
    **_rows("absolute", "biufc", result="real"),
    **_rows("divide sqrt", "fc", 4),
    **_rows("floor_divide remainder fmod", "iuf", 16),
    **_rows("power", "iufc", 64),
    **_rows("equal not_equal less less_equal greater greater_equal", "biufc", result="bool"),
    **_rows("bitwise_and bitwise_or bitwise_xor invert", "biu"),
    **_rows("left_shift right_shift", "iu"),
    **_rows("bitwise_count", "iu", 4, "byte"),
    **_rows("gcd", "iu", 64),
    **_rows("floor ceil trunc rint copysign", "f"),
    **_rows("exp log sin cos tanh", "fc", 16),
    **_rows("tan arcsin arccos arctan sinh cosh", "fc", 24),
    **_rows("hypot expm1 log2 log1p arctan2", "f", 24),
    **_rows("arcsinh arccosh arctanh", "fc", 64),
    **_rows("exp2 log10 cbrt nextafter", "f", 64),
    **_rows("real imag", "c", 0, "real"),
    **{name: _from_math(getattr(math, name)) for name in ("erf", "erfc", "gamma", "lgamma")},
    "complex": Row(_complex, 2, "f", 0, "complex"),
    # Python's division of ints, which rounds only once.
    "ratio": Row(np.vectorize(lambda a, b: int(a) / int(b or 1), [float]), 2, "i", 6, "double"),
}


Rule = Callable[..., Formula]

_SERIES = (-1 / 12, 1 / 120, -1 / 252, 1 / 240, -1 / 132, 691 / 32760, -1 / 12)
"""Digamma's asymptotic series in 1/x², which is exact to rounding from `_SHIFT` on."""
_SHIFT = 10


def _digamma(x: Formula) -> Formula:
    # Reflect small arguments, step up to where the series is exact, and undo both afterwards.
    reflected = x.less(0.5)
    z = reflected.where(1 - x, x)
    far = z + _SHIFT
    inverse_square = 1 / (far * far)
    total = inverse_square * _SERIES[-1]
    for coefficient in _SERIES[-2::-1]:
        total = inverse_square * (total + coefficient)
    total = total + far.log() - 0.5 / far
    for k in range(_SHIFT):
        total = total - 1 / (z + k)
    return reflected.where(total - math.pi / (math.pi * reflected.where(x, 0.25)).tan(), total)


def _absolute(t: Formula, r: Formula, x: Formula) -> Formula:
    if x.dtype.kind == "c":
        return (t * (x.conjugate() / r.nonzero()).kink(r)).real
    return x.greater_equal(0).where(t, -t)


def _extreme(t: Formula, r: Formula, x: Formula, other: Formula) -> Formula:
    """Operands that tie share the derivative."""
    return x.equal(r).where(t * other.equal(r).where(r.like(0.5), 1), 0)


def _base(t: Formula, r: Formula, x: Formula, y: Formula) -> Formula:
    if y.constant == 2:
        return t * (2 * x)
    if y.constant is not None and y.constant != 0:
        return t * (y * x.power(y.constant - 1))
    # `x**0` has slope 0 everywhere, but at x = 0 the formula would give `0 * inf`.
    return t * (y * x.equal(0).bitwise_and(y.equal(0)).where(1, x).power(y - 1))


def _exponent(t: Formula, r: Formula, x: Formula, y: Formula) -> Formula:
    """At a base of zero, `r * log(x)` tends to 0 for y > 0, and so does its own slope for y > 1."""
    if x.constant:
        return t * (r * x.log())
    slope = r * x.equal(0).bitwise_and(y.real.greater(0)).where(1, x).log()
    return t * slope.kink(y.real.greater(1).where(1, x))


def _leg(t: Formula, r: Formula, x: Formula) -> Formula:
    """The partial derivative of `hypot`. At zero the slope is 0, and the curvature is NaN."""
    return t * (x / r.nonzero()).kink(r)


def _times(slope: Rule) -> tuple[Rule]:
    return (lambda t, r, x: t * slope(r, x),)


def _over(slope: Rule) -> tuple[Rule]:
    return (lambda t, r, x: t / slope(r, x),)


def _same(t: Formula, *_: Formula) -> Formula:
    return t


def _negated(t: Formula, *_: Formula) -> Formula:
    return -t


def _real(t: Formula, *_: Formula) -> Formula:
    return t.real


def _as_real_part(t: Formula, *_: Formula) -> Formula:
    return t.complex(0)


_ERF = 2 / math.sqrt(math.pi)

PARTIALS: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "floor_divide", "spacing"), ()),
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "negative": (_negated,),
    "multiply": (lambda t, r, x, y: t * y, lambda t, r, x, y: x * t),
    # Two factors, since r / y may underflow where the whole product does not.
    "divide": (lambda t, r, x, y: t / y, lambda t, r, x, y: t * (1 / y) * -r),
    "power": (_base, _exponent),
    "absolute": (_absolute,),
    **dict.fromkeys(("maximum", "minimum"), (_extreme, lambda t, r, x, y: _extreme(t, r, y, x))),
    "remainder": (_same, lambda t, r, x, y: t * -x.floor_divide(y)),
    "fmod": (_same, lambda t, r, x, y: t * ((r - x) / y).rint()),
    "copysign": (lambda t, r, x, y: t * (x.like(1).copysign(x) * x.like(1).copysign(y)),),
    "nextafter": (_same,),
    # Some of these are no row of `UFUNCS`. They run as a `ufunc_loop`, which looks here too.
    "modf": (_same,),
    "frexp": (lambda t, r, x: t * x.equal(0).where(1, r / x.nonzero()),),
    "ldexp": (lambda t, r, x, n: t * n.astype(x.dtype).exp2(),),
    "sqrt": _over(lambda r, x: 2 * r),
    "cbrt": _over(lambda r, x: 3 * r * r),
    "exp": _times(lambda r, x: r),
    "exp2": _times(lambda r, x: r * math.log(2)),
    "expm1": _times(lambda r, x: x.exp()),
    "log": _over(lambda r, x: x),
    "log2": _over(lambda r, x: x * math.log(2)),
    "log10": _over(lambda r, x: x * math.log(10)),
    "log1p": _over(lambda r, x: x + 1),
    "logaddexp2": (lambda t, r, x, y: t * (x - r).exp2(), lambda t, r, x, y: t * (y - r).exp2()),
    "sin": _times(lambda r, x: x.cos()),
    "cos": _times(lambda r, x: -x.sin()),
    "tan": _times(lambda r, x: 1 + r * r),
    "sinh": _times(lambda r, x: x.cosh()),
    "cosh": _times(lambda r, x: x.sinh()),
    # `1 - r*r` would cancel where r is near 1.
    "tanh": _times(lambda r, x: (1 - r) * (1 + r)),
    "arcsin": _over(lambda r, x: ((1 - x) * (1 + x)).sqrt()),
    "arccos": _over(lambda r, x: -((1 - x) * (1 + x)).sqrt()),
    "arctan": _over(lambda r, x: 1 + x * x),
    # For real numbers, `hypot` avoids the overflow of `x * x`.
    "arcsinh": _over(lambda r, x: (1 + x * x).sqrt() if x.dtype.kind == "c" else x.hypot(1)),
    # Two roots, since the root of the product would be on the wrong branch for some complex x.
    "arccosh": _over(lambda r, x: (x - 1).sqrt() * (x + 1).sqrt()),
    "arctanh": _over(lambda r, x: (1 - x) * (1 + x)),
    # Dividing twice by the hypotenuse avoids the overflow of `x*x + y*y`.
    "arctan2": (
        lambda t, r, y, x: t * (x / x.hypot(y) / x.hypot(y)),
        lambda t, r, y, x: t * (-y / x.hypot(y) / x.hypot(y)),
    ),
    "hypot": (lambda t, r, x, y: _leg(t, r, x), lambda t, r, x, y: _leg(t, r, y)),
    "erf": _times(lambda r, x: _ERF * (-x * x).exp()),
    "erfc": _times(lambda r, x: -_ERF * (-x * x).exp()),
    "gamma": _times(lambda r, x: r * _digamma(x)),
    "lgamma": _times(lambda r, x: _digamma(x)),
    "real": (_real,),
    "imag": (lambda t, r, x: t.imag,),
    "complex": (_as_real_part, lambda t, r, x, y: t.like(0).complex(t)),
}

TRANSPOSES: dict[str, tuple[Rule, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, _negated),
    "negative": (_negated,),
    "multiply": (lambda c, x, y: c * y, lambda c, x, y: x * c),
    "divide": (lambda c, x, y: c / y,),
    "real": (_as_real_part,),
    "imag": (lambda c, x: c.like(0).complex(-c),),
    "complex": (_real, lambda c, x, y: -c.imag),
}
"""These rules get the cotangent `c`, and then the operands."""


def chain_rule(
    cx: Tangents,
    name: str,
    operands: Sequence[Operand],
    result: Operand,
    tangents: Sequence[Tangent],
) -> Tangent:
    """The tangent of a ufunc's result: the sum of the parts from each operand that has one."""
    values = [cx.term(value) for value in (result, *operands)]
    pairs = zip(PARTIALS[name], tangents, strict=False)
    parts = [rule(cx.term(tangent), *values) for rule, tangent in pairs if tangent]
    return sum(parts[1:], parts[0]).operand if parts else None
