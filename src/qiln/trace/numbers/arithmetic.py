"""The operators on traced values.

If all operands stand for Python's own numbers (they are *weak*), the operator follows Python: it
raises on a zero divisor, compares ints with floats exactly, and may change type, as `2 ** -1` does.
An int has 64 bits, and raises `OverflowError` where Python's would grow. Any other operand makes
the operator NumPy's ufunc.
"""

from __future__ import annotations

import math
import operator
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.ir import BOOL, COMPLEX128, FALSE, FLOAT64, INT64, TRUE, Const, Failure, Operand, Size
from qiln.trace import core
from qiln.trace.core import Array, Scalar, Tracer, as_operand, current, integer, native_form, wrap
from qiln.trace.numbers.common_cases import shared_result
from qiln.trace.numbers.complexes import check_magnitude, complex_arithmetic, complex_square
from qiln.trace.numbers.mixed import Mixed, each_case, either
from qiln.trace.numbers.predicates import all_of, compare_sizes, negation, require, ufunc
from qiln.trace.numbers.signs import may_be_complex, never_negative

UFUNC_NAMES: dict[Any, str] = {
    operator.add: "add", operator.sub: "subtract", operator.mul: "multiply",
    operator.truediv: "divide", operator.floordiv: "floor_divide", operator.mod: "remainder",
    operator.pow: "power", operator.matmul: "matmul", operator.and_: "bitwise_and",
    operator.or_: "bitwise_or", operator.xor: "bitwise_xor", operator.lshift: "left_shift",
    operator.rshift: "right_shift", operator.eq: "equal", operator.ne: "not_equal",
    operator.lt: "less", operator.le: "less_equal", operator.gt: "greater",
    operator.ge: "greater_equal", operator.neg: "negative", operator.pos: "positive",
    operator.abs: "absolute", operator.invert: "invert", divmod: "divmod",
}  # fmt: skip
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ZERO_TO_NEGATIVE = Failure(ZeroDivisionError, "zero cannot be raised to a negative power")
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {mirror: name for name, mirror in _MIRRORED.items()}
_FIELD_OPERATORS = ("add", "subtract", "multiply", "divide")
_COMPLEX_OPERATORS = (*_FIELD_OPERATORS, "power", "equal", "not_equal")
_MAX_TERMS, _MAX_DEGREE = 6, 3
"""An int stays a symbolic size while its polynomial is no larger than this."""
_POWER_SHORTCUTS: dict[tuple[str, type, float], np.ufunc] = {
    ("c", int, -1): np.reciprocal,
    ("c", float, 0.5): np.sqrt,
    ("b", int, 2): np.square,
}
"""The ufuncs that NumPy uses for `array ** constant`, by the kind of dtype and the constant.
Only those are listed that differ from `np.power`, at infinity or in their dtype."""


class BoolLogic:
    negates_bools = False
    """Whether `~` means `not` for Python's bools, as it does once a circuit has measured."""


_python_number = partial(wrap, weak=True)


def _on_ints(name: str, a: Size, b: Size, may_overflow: bool = False) -> Operand:
    trace = current()
    emit = ops.checked if may_overflow and trace.options.checks else ops.ufunc
    return emit(trace, name, ops.size(trace, a), ops.size(trace, b))


def _is_zero(value: Operand) -> Operand:
    if isinstance(value, Const):
        return FALSE if value.value else TRUE
    return ufunc("equal", value, Const(0, value.dtype))


def _is_finite(value: Operand) -> Operand:
    if value.dtype.kind == "c":
        return all_of([_is_finite(ufunc(part, value)) for part in ("real", "imag")])
    size = ufunc("absolute", value)
    return ufunc("less", size, Const(math.inf, size.dtype))


def _polynomial(name: str, a: Size, b: Size) -> Any:
    """Sums and products stay polynomials, so that sizes spelled differently are still equal."""
    trace = current()
    size = a + b if name == "add" else a - b if name == "subtract" else a * b
    may_overflow = not trace.facts.fits(size) and trace.options.checks
    is_small = len(size.terms) <= _MAX_TERMS and all(
        len(monomial) <= _MAX_DEGREE and abs(factor) < 2**31 for monomial, factor in size.terms
    )
    if is_small and not may_overflow:
        return integer(size)
    # The checked op is emitted for its error, even if the polynomial stands for its result.
    value = _on_ints(name, a, b, may_overflow)
    return integer(size) if is_small and size.constant is None else _python_number(value)


def _integer_division(name: str, a: Size, b: Size) -> Any:
    trace = current()
    message = "integer modulo by zero" if name == "remainder" else "integer division by zero"
    require(negation(compare_sizes("equal", b, 0)), Failure(ZeroDivisionError, message))
    if name == "floor_divide":
        if (overflows := compare_sizes("equal", b, -1)) != FALSE:
            overflows = all_of([overflows, compare_sizes("equal", a, ir.INT64_MIN)])
        failure = Failure(OverflowError, "{0} // -1 does not fit in a 64-bit integer")
        require(negation(overflows), failure, sizes=[a])
        if trace.facts.fits(a) and (b.constant or 0) > 0:
            return integer(a // b)
    result = _on_ints(name, a, b)
    if name == "remainder" and isinstance(result, ir.Var) and trace.facts.nonnegative(b):
        trace.facts.assume_between(result, 0, b - 1)
    return _python_number(result)


def _integer_operator(name: str, *values: Any) -> Any:
    a, b = core.as_size(values[0]), core.as_size(values[-1])  # A unary operator ignores `b`.
    match name:
        case "add" | "subtract" | "multiply":
            return _polynomial(name, a, b)
        case "positive":
            return integer(a)
        case "negative":
            return _polynomial("subtract", Size.of(0), a)
        case "invert":
            return integer(-a - 1)
        case "absolute":
            opposite = as_operand(_integer_operator("negative", values[0]), INT64)
            return _python_number(ufunc("maximum", ops.size(current(), a), opposite))
        case "floor_divide" | "remainder":
            return _integer_division(name, a, b)
        case "equal" | "less" | "less_equal":
            return _python_number(compare_sizes(name, a, b))
        case "not_equal":
            return _python_number(negation(compare_sizes("equal", a, b)))
        case "greater" | "greater_equal":
            return _python_number(compare_sizes(_MIRRORED[name], b, a))
        case "power" if b.constant in (1, 2):
            return _polynomial("multiply", a, a if b.constant == 2 else b)
        case "power":
            return _integer_power(a, b)
        case "left_shift" | "right_shift":
            negative = Failure(ValueError, "negative shift count {0}")
            require(compare_sizes("less", Size.of(-1), b), negative, sizes=[b])
    return _python_number(_on_ints(name, a, b, may_overflow=name == "left_shift"))


def _integer_power(base: Size, exponent: Size) -> Any:
    """An int, or a float if the exponent is negative."""
    trace, negative = current(), compare_sizes("less", exponent, 0)
    whole = fraction = None
    if negative != FALSE:
        require(negation(all_of([compare_sizes("equal", base, 0), negative])), _ZERO_TO_NEGATIVE)
        reals = (as_operand(integer(size), FLOAT64) for size in (base, exponent))
        fraction = _python_number(ufunc("power", *reals))
    if negative != TRUE:
        # Both members are computed, so this one must not fail where the exponent is negative.
        whole = _python_number(_on_ints("power", base, trace.facts.clamp(exponent), True))
    return either(negative, fraction, whole)


def _is_imaginary(base: Operand, exponent: Operand) -> Operand:
    """Whether Python's power of these floats is complex."""
    is_whole = isinstance(exponent, Const) and exponent.value.real % 1 == 0
    if base.dtype != FLOAT64 or is_whole or never_negative(base):
        return FALSE
    fraction = ufunc("less", ufunc("floor", exponent), exponent)
    imaginary = all_of([ufunc("less", base, Const(0, FLOAT64)), _is_finite(base), fraction])
    if may_be_complex():
        return imaginary
    message = "{0} ** {1} is complex, but a real number is needed. Make the base complex"
    require(negation(imaginary), Failure(ValueError, message), [base, exponent])
    return FALSE


def _complex_power(base: Operand, exponent: Operand, imaginary: Operand) -> Any:
    """The complex member of a power. It is costly, so a branch computes it only where it counts."""
    trace = current()

    def power() -> list[Operand]:
        operands = (ops.convert(trace, each, COMPLEX128) for each in (base, exponent))
        return [ufunc("power", *operands)]

    return _python_number(ops.branch(trace, imaginary, power, lambda: [Const(0, COMPLEX128)])[0])


def _float_power(base: Operand, exponent: Operand) -> Any:
    known = exponent.value if isinstance(exponent, Const) else None
    if known is None or known.real < 0 or known.imag:
        # Python refuses zero to a negative power, and also to one with an imaginary part.
        refused = ufunc("less", exponent, Const(0, base.dtype))
        if base.dtype == COMPLEX128:
            refused = ufunc("bitwise_or", refused, negation(_is_zero(ufunc("imag", exponent))))
        refused = all_of([_is_zero(base), refused, _is_finite(exponent)])
        require(negation(refused), _ZERO_TO_NEGATIVE)
    imaginary = _is_imaginary(base, exponent)
    if known == 2 and base.dtype == COMPLEX128:
        return _python_number(complex_square(base))
    result = ufunc("multiply", base, base) if known == 2 else ufunc("power", base, exponent)
    # Python raises if finite operands give infinity. An exponent from 0 to 1 cannot overflow.
    if current().options.checks and (known is None or not 0 <= known.real <= 1):
        finite = [_is_finite(base), _is_finite(exponent), negation(imaginary)]
        overflow = all_of([*finite, negation(_is_finite(result))])
        failure = Failure(OverflowError, "{0} ** {1}: numerical result out of range")
        require(negation(overflow), failure, [base, exponent])
    value = _python_number(result)
    if imaginary == FALSE:
        return value
    return either(imaginary, _complex_power(base, exponent, imaginary), value)


def _compare_int_with_float(name: str, whole: Operand, real: Operand) -> Operand:
    """Python compares exactly. Where the int rounds to the float, the ints decide."""
    trace = current()
    rounded = ops.convert(trace, whole, FLOAT64)
    # The largest ints round to 2.0**63, which is above every int and cannot be converted back.
    small = ufunc("less", real, Const(2.0**63, FLOAT64))
    exact = ufunc(name, whole, ops.convert(trace, real, INT64))
    exact = ops.select(trace, small, exact, Const(getattr(np, name)(0, 1), BOOL))
    tie = ufunc("equal", rounded, real)
    return ops.select(trace, tie, exact, ufunc(name, rounded, real))


def _may_round(whole: Any) -> bool:
    """Whether an int may be too large for a float to hold exactly."""
    return max(map(abs, current().facts.range(core.as_size(whole)))) > 2**53


def _needs_long_division(a: Any, b: Any) -> bool:
    """Whether `a / b` for ints could be rounded wrongly if each were converted to a float first.

    Dividing by a power of two is exact. An int beyond 64 bits can only go through a float.
    """
    known = [abs(number) for number in (a, b) if type(number) is int]
    if max(known, default=0) > ir.INT64_MAX or (type(b) is int and b.bit_count() == 1):
        return False
    return _may_round(a) or _may_round(b)


def _python_operator(function: Any, *values: Any) -> Any:
    trace, name = current(), UFUNC_NAMES[function]
    kinds = [v.python_type if isinstance(v, Tracer) else type(v) for v in values]
    sample = function(*(kind(1) for kind in kinds))  # Raises Python's own TypeError.
    if function is divmod:
        return tuple(_python_operator(f, *values) for f in (operator.floordiv, operator.mod))
    dtype: ir.DType = np.result_type(*map(core.dtype_of, values))
    if dtype == BOOL and type(sample) is bool:
        return _python_number(ufunc(name, *(as_operand(v, BOOL) for v in values)))
    if dtype.kind in "bi" and name != "divide":
        return _integer_operator(name, *values)

    if name in COMPARISONS and dtype == FLOAT64 and int in kinds:
        whole, real = values if kinds[0] is int else reversed(values)
        if _may_round(whole):
            name = name if kinds[0] is int else _MIRRORED.get(name, name)
            pair = as_operand(whole, INT64), as_operand(real, FLOAT64)
            return _python_number(_compare_int_with_float(name, *pair))
    operands = [as_operand(v, COMPLEX128 if dtype == COMPLEX128 else FLOAT64) for v in values]
    if all(isinstance(operand, Const) for operand in operands):
        # The member of a union may be a constant, and should stay one through a loop.
        own = (as_operand(v, core.dtype_of(v)) if isinstance(v, Tracer) else v for v in values)
        return function(*(_python_number(v) if isinstance(v, Const) else v for v in own))
    if name in ("divide", "floor_divide", "remainder"):
        message = "modulo by zero" if name == "remainder" else "division by zero"
        require(negation(_is_zero(operands[1])), Failure(ZeroDivisionError, message))
    if name == "power":
        return _float_power(*operands)
    if dtype == INT64 and _needs_long_division(*values):
        return _python_number(ufunc("ratio", *(as_operand(v, INT64) for v in values)))
    if dtype == COMPLEX128 and name == "absolute" and trace.options.checks:
        check_magnitude(operands[0])
    if dtype == COMPLEX128 and name in _FIELD_OPERATORS:
        return _python_number(complex_arithmetic(name, *values))
    return _python_number(operands[0] if name == "positive" else ufunc(name, *operands))


def _compare_with_infinity(function: Any, left: Any, right: Any) -> Any:
    """The constant result of comparing an int with infinity, or None for any other operands.

    So in a search that starts with `best = math.inf`, the first test always replaces the float.
    """
    for whole, other in ((left, right), (right, left)):
        if isinstance(whole, Scalar) and whole.dtype.kind in "iu" and core.is_weak(other):
            known = core.constant_of(other)
            if type(known) is float and math.isinf(known):
                zero = whole.python_type(0)
                return function(zero, known) if whole is left else function(known, zero)
    return None


def _is_complex_with_float64(left: Any, right: Any) -> bool:
    is_complex = core.is_weak(left) and core.dtype_of(left) == COMPLEX128
    return is_complex and core.is_number(right) and core.dtype_of(right) == FLOAT64


def _operator(function: Any, *values: Any) -> Any:
    values = tuple(v.value if isinstance(v, IntEnum) else v for v in values)
    name, is_mixed = UFUNC_NAMES[function], any(isinstance(v, Mixed) for v in values)
    if is_mixed and all(map(core.is_number, values)):
        share = partial(shared_result, name, name in COMPARISONS)
        return each_case(partial(_on_members, function), *values, share=share)
    # `np.float64` is a subclass of `float`, so Python's complex on the left never asks NumPy.
    if name in _COMPLEX_OPERATORS and len(values) == 2 and _is_complex_with_float64(*values):
        values = values[0], _python_number(as_operand(values[1], FLOAT64))
    if name in COMPARISONS and (known := _compare_with_infinity(function, *values)) is not None:
        return known
    is_logic = function in (operator.invert, operator.and_, operator.or_, operator.xor)
    if is_logic and current()[BoolLogic].negates_bools:
        found = native_form("logic on outcomes")(function, values)
        if found is not NotImplemented:
            return found
    if all(map(core.is_weak, values)):
        return _python_operator(function, *values)
    if name == "power" and isinstance(values[0], Array) and type(values[1]) in (int, float):
        key = values[0].dtype.kind, type(values[1]), values[1]
        if key in _POWER_SHORTCUTS:
            return native_form(_POWER_SHORTCUTS[key])(values[0])
    has_sequence = any(isinstance(v, list | tuple) for v in values)
    scalars_only = not any(isinstance(v, Array) for v in values)
    if has_sequence and scalars_only and (name == "multiply" or any(map(core.is_weak, values))):
        return NotImplemented  # Python's own sequence rules apply.
    if is_mixed and has_sequence:
        return native_form("each type")(values, lambda each: _on_members(function, *each))
    array_like = core.RunTime, np.ndarray, list, tuple, range
    if all(core.is_number(v) or isinstance(v, array_like) for v in values):
        return native_form(getattr(np, name))(*values)
    if function in (operator.eq, operator.ne) and not scalars_only:
        current().refuse(
            "an array can be compared only with numbers and arrays. For None, use `is`"
        )
    return NotImplemented


def _on_members(function: Any, *values: Any) -> Any:
    """The operator on one member of each union. Members may be constants."""
    if isinstance(values[0], np.generic) and core.holds_tracer(values):
        return _operator(function, *values)  # NumPy's scalar would pass itself on as an array.
    with np.errstate(all="ignore"):
        return function(*values)


def _in_place(name: str, target: Array, other: Any) -> Any:
    return native_form(getattr(np, name))(target, other, out=target)


def _register() -> None:
    for function, name in UFUNC_NAMES.items():
        core.implements(function)(partial(_operator, function))
        if in_place := getattr(operator, f"i{function.__name__.strip('_')}", None):
            core.implements(in_place)(partial(_in_place, name))
    core.implements(abs)(native_form(operator.abs))


_register()


def only_element(value: Tracer, failure: Failure) -> Operand:
    """The element of an array that must have just one."""
    require(all_of([compare_sizes("equal", size, 1) for size in value.extents]), failure)
    return ops.view(current(), value.read(), (Size.of(0),) * len(value.extents))


@core.implements(bool, operator.truth)
def truth(value: Any) -> Any:
    if not isinstance(value, Tracer):
        return bool(value)
    if isinstance(value, Mixed):
        return _python_number(as_operand(value, BOOL))
    if value.weak and value.dtype == INT64:
        return _integer_operator("not_equal", value, 0)
    message = (
        "The truth value of an array that does not have exactly one element is ambiguous. "
        "Use a.any() or a.all()"
    )
    element = only_element(value, Failure(ValueError, message))
    return _python_number(ops.convert(current(), element, BOOL))
