"""The primitives that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.autodiff import stop_gradient
from qiln.interop.jax.core import internals
from qiln.interop.jax.primitives.table import Equation, may_vary, rule
from qiln.ir import INT64, Const, DType
from qiln.numpy.base import new_array
from qiln.trace.core import as_operand, current


def converted(x: Any, dtype: DType) -> Any:
    return new_array(as_operand(x, dtype))


def _as_kind(x: Any, kind: str) -> Any:
    """The integers as signed or unsigned ones of their width."""
    return converted(x, np.dtype(f"{kind}{x.dtype.itemsize}"))


def _of_the_ir(name: str, x: Any) -> Any:
    """A function that NumPy lacks."""
    return ops.ufunc(current(), name, x.read())


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind in "fc":
        return np.divide(x, y)
    # Integers are rounded towards zero, and dividing by zero sets all bits.
    quotient = np.floor_divide(np.subtract(x, np.fmod(x, y)), y)
    return np.where(np.equal(y, 0), ~x.dtype.type(0), quotient)


def _remainder(x: Any, y: Any) -> Any:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(np.equal(y, 0), x, np.fmod(x, y))


def _logistic(x: Any) -> Any:
    if x.dtype.kind == "c":
        return 1 / (1 + np.exp(-x))
    # The exponent is never positive, so neither the value nor its slope overflows.
    small = np.exp(-np.abs(x))
    return np.where(np.greater_equal(x, 0), 1, small) / (1 + small)


def _complex(real: Any, imag: Any) -> Any:
    parts: Any = np.broadcast_arrays(real, imag)
    return ops.ufunc(current(), "complex", *(part.read() for part in parts))


def _digamma(x: Any) -> Any:
    term = ops.Term(current(), x.read())
    return ops.PARTIALS["lgamma"][0](term.like(1), None, term).operand


def _leading_zeros(x: Any) -> Any:
    bits, width = _as_kind(x, "u"), 8 * x.dtype.itemsize
    for k in range(width.bit_length() - 1):  # Sets all bits below the highest.
        bits = bits | (bits >> (1 << k))
    return width - np.bitwise_count(bits)


def _total_order(compare: Any, x: Any, y: Any) -> Any:
    """Compares floats by their bits, so that -0.0 is below 0.0 and NaN has a place."""

    def rank(value: Any) -> Any:
        if value.dtype.kind != "f":
            return value
        dtype = np.dtype(f"i{value.dtype.itemsize}")
        bits: Any = new_array(ops.bitcast(current(), stop_gradient(value).read(), dtype))
        return np.where(bits < 0, bits ^ np.iinfo(dtype).max, bits)

    return compare(rank(x), rank(y))


_AS_IN_NUMPY = (
    "abs acos acosh add asin asinh atan atan2 atanh cbrt ceil conj cos cosh exp exp2 expm1 floor "
    "imag log log1p nextafter real sign sin sinh sqrt square tan tanh"
)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{name: partial(_of_the_ir, name) for name in ("erf", "erfc", "lgamma")},
    "add_any": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "div": _divide,
    "rem": _remainder,
    "max": np.maximum,
    "min": np.minimum,
    "pow": lambda x, y: np.power(x, converted(y, x.dtype)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": _logistic,
    "digamma": _digamma,
    "complex": _complex,
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq_to": partial(_total_order, np.equal),
    "lt_to": partial(_total_order, np.less),
    "le_to": partial(_total_order, np.less_equal),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_logical": lambda x, y: np.right_shift(_as_kind(x, "u"), _as_kind(y, "u")),
    "shift_right_arithmetic": lambda x, y: np.right_shift(_as_kind(x, "i"), _as_kind(y, "i")),
    "population_count": lambda x: np.bitwise_count(_as_kind(x, "u")),
    "clz": _leading_zeros,
    "stop_gradient": stop_gradient,
    **dict.fromkeys(("copy", "device_put", "optimization_barrier"), lambda *xs: xs),
}
for _name, _function in _FUNCTIONS.items():
    rule(_name)(partial(lambda function, _, *arrays: function(*arrays), _function))


@rule("mul")
def _multiply(equation: Equation, x: Any, y: Any) -> Any:
    return np.multiply(converted(x, equation.type.dtype), converted(y, equation.type.dtype))


@rule("integer_pow")
def _integer_power(equation: Equation, x: Any) -> Any:
    exponent, product = abs(equation["y"]), None
    while exponent:
        if exponent & 1:
            product = x if product is None else product * x
        exponent >>= 1
        x = x * x if exponent else x
    if product is None:
        return 1
    return product if equation["y"] > 0 else 1 / product


@rule("round")
def _round(equation: Equation, x: Any) -> Any:
    if equation["rounding_method"].name == "TO_NEAREST_EVEN":
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


@rule("clamp", jax_derivative=True)
def _clamp(_: Equation, low: Any, x: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


@rule("erf_inv", jax_derivative=True)
def _inverse_erf(equation: Equation, x: Any) -> Any:
    return equation.importer.inline(internals.erf_inv, equation.avals, [x])


@rule("select_n")
def _select(_: Equation, which: Any, *cases: Any) -> Any:
    if which.dtype.kind == "b":
        return np.where(which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = np.where(np.greater_equal(which, number), case, result)
    return result


@rule("convert_element_type")
def _convert(equation: Equation, x: Any) -> Any:
    dtype = equation.type.dtype
    if x.dtype.kind not in "fc" or dtype.kind not in "iu":
        return x
    # A float saturates, and NaN becomes 0.
    x, limits = np.real(x), np.iinfo(dtype)
    is_high, is_low = x >= float(limits.max), x <= float(limits.min)
    whole = converted(np.where(is_high | is_low | np.isnan(x), 0, x), dtype)
    return np.where(
        is_high, dtype.type(limits.max), np.where(is_low, dtype.type(limits.min), whole)
    )


@rule("bitcast_convert_type")
def _bitcast(equation: Equation, x: Any) -> Any:
    dtype = equation.type.dtype
    if dtype.itemsize != x.dtype.itemsize:
        raise equation.no_rule("between two widths")
    if (dtype.kind == "f") == (x.dtype.kind == "f"):
        return x
    return ops.bitcast(current(), (stop_gradient(x) if may_vary(x) else x).read(), dtype)


@rule("dim_as_value")
def _dimension(equation: Equation) -> Any:
    return ops.size(current(), equation.sizes([equation["dim"]])[0])


@rule("empty")
def _empty(_: Equation) -> Any:
    return Const(0, INT64)
