"""The `math` module. Unlike NumPy, it raises where a finite argument has no finite result."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, Failure
from qiln.trace import core
from qiln.trace.calls import python_type, to_float, to_int
from qiln.trace.core import as_operand, as_size, current, dtype_of, implements, integer, wrap
from qiln.trace.numbers import by_case, require

_OVERFLOWING = "exp exp2 expm1 sinh cosh"
"""For these and `pow`, an infinite result is an overflow. For the others it is a domain error."""
_SAME_NAMES = f"""{_OVERFLOWING} sqrt cbrt log2 log10 log1p sin cos tan tanh fabs copysign fmod
    degrees radians isnan isinf isfinite"""
_INVERSES = "sin cos tan tan2 sinh cosh tanh"
"""`math` puts "a" before these names, and NumPy "arc"."""
_TOTAL = "cbrt tanh fabs copysign degrees radians arctan arctan2 arcsinh hypot"
"""These never raise."""
_RANGE = Failure(OverflowError, "math range error")
_DOMAIN = Failure(ValueError, "math domain error")


def _apply(name: str, *args: Any) -> Any:
    values = [to_float(value) for value in args]
    result = core.native_form(getattr(np, name))(*values)
    if name not in _TOTAL.split() and result.dtype != BOOL:
        # A NaN or an infinity is an error only if no argument was one already.
        had_nan, had_infinity = np.False_, np.False_
        for value in values:
            had_nan, had_infinity = had_nan | np.isnan(value), had_infinity | np.isinf(value)
        require(as_operand(had_nan | ~np.isnan(result), BOOL), _DOMAIN)
        infinite = _RANGE if name in (*_OVERFLOWING.split(), "power") else _DOMAIN
        require(as_operand(had_infinity | ~np.isinf(result), BOOL), infinite)
    return wrap(as_operand(result, result.dtype), weak=True)


for _name in _SAME_NAMES.split():
    implements(getattr(math, _name))(partial(_apply, _name))
for _name in _INVERSES.split():
    implements(getattr(math, f"a{_name}"))(partial(_apply, f"arc{_name}"))


def _special(name: str, x: Any, /) -> Any:
    """One of the functions that the IR has and NumPy lacks."""
    x = to_float(x)
    if name.endswith("gamma"):
        at_pole = (x <= 0) & (np.floor(x) == x) & (np.isfinite(x) | (name == "gamma"))
        require(as_operand(~at_pole, BOOL), _DOMAIN)
    result = wrap(ops.ufunc(current(), name, x.read()), weak=True)
    require(as_operand(np.isinf(x) | ~np.isinf(result), BOOL), _RANGE)
    return result


for _name in ("erf", "erfc", "gamma", "lgamma"):
    implements(getattr(math, _name))(partial(_special, _name))


@implements(math.log)
def _log(x: Any, base: Any = None, /) -> Any:
    return _apply("log", x) if base is None else _apply("log", x) / _apply("log", base)


@implements(math.pow)
def _pow(x: Any, y: Any, /) -> Any:
    x, y = to_float(x), to_float(y)
    require(as_operand(np.not_equal(x, 0) | ~np.less(y, 0) | np.isinf(y), BOOL), _DOMAIN)
    return _apply("power", x, y)


@implements(math.hypot)
def _hypot(*coordinates: Any) -> Any:
    total = 0.0
    for coordinate in coordinates:
        total = _apply("hypot", total, coordinate)
    return total


@by_case
def _rounded(ufunc: np.ufunc, x: Any, /) -> Any:
    """`floor`, `ceil` or `trunc`. A type without its own method for it goes through a float."""
    has_method = hasattr(kind := python_type(x), f"__{ufunc.__name__}__")
    if ufunc is np.trunc and not has_method:
        raise TypeError(f"type {kind.__name__} doesn't define __trunc__ method")
    return to_int(x if has_method and dtype_of(x).kind in "biu" else ufunc(to_float(x)))


for _name in ("floor", "ceil", "trunc"):
    implements(getattr(math, _name))(partial(_rounded, getattr(np, _name)))


@implements(math.gcd)
def _gcd(*integers: Any) -> Any:
    total = 0
    for value in integers:
        if python_type(value) is np.bool_:
            raise TypeError("'numpy.bool' object cannot be interpreted as an integer")
        total = integer(as_size(np.gcd(total, integer(as_size(value)))))
    return abs(total)  # Only 2**63 comes out negative, and then raises.
