"""NumPy's ufuncs. NumPy itself picks the dtypes. Those that the IR lacks are composed."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, FALSE, INT64, UINT64, ZERO, Const, DType, Failure, Operand, Shape
from qiln.numpy import base
from qiln.numpy.base import as_array, elements, shape_of, spread, value_of
from qiln.numpy.functions.compiled_routines import ufunc_loop
from qiln.ops import Term
from qiln.trace import core, numbers
from qiln.trace.control import each_type, empty_or_not, may_be_empty, unions_in
from qiln.trace.core import Array, Tracer, Unsupported, current, dtype_of, implements, native_form
from qiln.trace.numbers import Mixed, all_of, compare_sizes, each_case, negation, require


def op(name: str, first: Operand, *others: Operand | float) -> Operand:
    """Emit a ufunc of the IR. A Python number takes the first operand's dtype."""
    operands = [o if hasattr(o, "type") else Const(o, first.dtype) for o in others]
    return ops.ufunc(current(), name, first, *operands)  # type: ignore[arg-type]


def _same(x: Term) -> Term:
    """The ufunc changes nothing for this dtype, but its result is still a new array."""
    return x.of(ops.copy(x.builder, x.operand))


def _by_parts(name: str, x: Term) -> Term:
    if x.dtype.kind == "c":
        return _by_parts(name, x.real).complex(_by_parts(name, x.imag))
    return x.apply(name, x) if x.dtype.kind == "f" else _same(x)


def _isnan(x: Term) -> Term:
    return x.not_equal(x)


def _isinf(x: Term) -> Term:
    if x.dtype.kind == "c":
        return _isinf(x.real).bitwise_or(_isinf(x.imag))
    # For an integer or a boolean, `_isnan` is false everywhere, which is the answer here too.
    return x.absolute().equal(math.inf) if x.dtype.kind == "f" else _isnan(x)


def _sign(x: Term) -> Term:
    if x.dtype.kind == "c":
        # An infinite part alone sets the direction. Two of them give none.
        real, imag = x.real, x.imag
        lone, size = _isinf(real).bitwise_xor(_isinf(imag)), x.absolute()
        real, imag = (lone.where(_isinf(p).where(_sign(p), 0), p / size) for p in (real, imag))
        return x.equal(0).where(0, real.complex(imag))
    sign = x.greater(0).astype(x.dtype) - x.less(0).astype(x.dtype)
    return _isnan(x).where(x, sign) if x.dtype.kind == "f" else sign


def _power(x: Term, exponent: Term) -> Term:
    known = exponent.constant
    if exponent.dtype.kind == "i":
        if known is None:
            negative = exponent.less(0).reduce("bitwise_or", *range(len(exponent.shape))).operand
        else:
            negative = Const(known < 0, BOOL)
        if x.shape and negative != FALSE:
            # An empty array computes no power, and so raises nothing.
            some = [compare_sizes("less", ZERO, size) for size in x.shape]
            negative = all_of([negative, *some])
        message = "Integers to negative integer powers are not allowed."
        require(negation(negative), Failure(ValueError, message))
        if known is None and not exponent.shape:
            exponent = exponent.maximum(0)  # The check may apply to one member of a union.
    # Common constant exponents become cheaper ops.
    if known == 2:
        return x * x
    if known in (3, 4) and x.dtype.kind != "c":
        square = x * x
        return square * (x if known == 3 else square)
    if x.shape and x.dtype.kind == "f" and known in (0.5, -1):
        return x.sqrt() if known == 0.5 else 1 / x
    return x.power(exponent)


with np.errstate(all="ignore"):
    _RECIPROCAL_DIVIDES = bool(np.isinf(np.reciprocal(0j)))
    """Older versions of NumPy give NaN for both parts of the reciprocal of zero."""


def _reciprocal(x: Term) -> Term:
    result = 1 / x
    if x.dtype.kind != "c" or _RECIPROCAL_DIVIDES:
        return result
    return x.equal(0).where(complex(math.nan, math.nan), result)


def _ignoring_nan(name: str, a: Term, b: Term) -> Term:
    return _isnan(b).where(a, _isnan(a).where(b, a.apply(name, a, b)))


def _logical(name: str, *terms: Term) -> Term:
    return terms[0].apply(name, *(x.astype(BOOL) for x in terms))


def _logaddexp(a: Term, b: Term) -> Term:
    """Each side of the comparison is the whole function, so a tie has the right derivatives."""
    first = a.greater_equal(b)
    high, low = first.where(a, b), first.where(b, a)
    # `inf - inf` would be NaN.
    same_infinity = a.equal(b).bitwise_and(_isinf(a))
    return high + same_infinity.where(0, low - high).exp().log1p()


COMPOSED: dict[str, Callable[..., Term]] = {
    "positive": _same,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "fabs": lambda x: x.absolute(),
    "sign": _sign,
    "signbit": lambda x: x.like(1).copysign(x).less(0),
    "heaviside": lambda x, at_zero: x.equal(0).where(at_zero, _sign(x).maximum(0)),
    "power": _power,
    "float_power": _power,
    "conjugate": lambda x: x.conjugate() if x.dtype.kind == "c" else _same(x),
    "isnan": _isnan,
    "isinf": _isinf,
    "isfinite": lambda x: _isnan(x).bitwise_or(_isinf(x)).invert(),
    "fmax": partial(_ignoring_nan, "maximum"),
    "fmin": partial(_ignoring_nan, "minimum"),
    "logaddexp": _logaddexp,
    # Divide first, so that no intermediate value is larger than the result.
    "lcm": lambda a, b: a.absolute().floor_divide(a.gcd(b)) * b.absolute(),
    "logical_and": partial(_logical, "bitwise_and"),
    "logical_or": partial(_logical, "bitwise_or"),
    "logical_xor": partial(_logical, "bitwise_xor"),
    "logical_not": partial(_logical, "invert"),
    **{name: partial(_by_parts, name) for name in ("floor", "ceil", "trunc", "rint")},
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
}


def _compare_mixed(name: str, a: Term, b: Term) -> Term:
    """Compare an int64 with a uint64. No dtype holds both, so the sign is tested first."""
    signed, signs = (a, (-1, 0)) if a.dtype == INT64 else (b, (0, -1))
    if_negative = getattr(np, name)(*signs)
    return signed.less(0).where(if_negative, a.apply(name, a.astype(UINT64), b.astype(UINT64)))


def _descriptor(name: str, value: Any, others: Sequence[Any]) -> Any:
    """What stands for a value in `resolve_dtypes`: a Python number's class, or else the dtype."""
    dtype = dtype_of(value)
    gives_way = core.is_weak(value) and dtype != BOOL and not all(map(core.is_weak, others))
    if not gives_way or name.startswith("logical"):
        return dtype
    if name in numbers.COMPARISONS and all(dtype_of(other).kind in "iu" for other in others):
        # Python's ints compare by value, even where they do not fit the other side's dtype.
        limits = np.iinfo(next(dtype_of(other) for other in others if other is not value))
        low, high = numbers.bounds_of(value) if isinstance(value, Tracer) else (value, value)
        if low < limits.min or high > limits.max:
            return dtype
    return type(dtype.type(0).item())


def resolve(
    ufunc: np.ufunc,
    values: Sequence[Any],
    dtype: Any = None,
    outs: Sequence[Any] = (),
    casting: Any = "same_kind",
) -> list[DType]:
    """The dtypes of the loop that NumPy would run: the operands', then the results'."""
    wanted = [None if out is None else out.dtype for out in outs or [None] * ufunc.nout]
    given = (*(_descriptor(ufunc.__name__, value, values) for value in values), *wanted)
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    return list(
        map(core.supported, ufunc.resolve_dtypes(given, signature=signature, casting=casting))
    )


def _compute(
    name: str, operands: list[Operand], results: list[DType], shape: Shape
) -> list[Operand]:
    dtypes = [operand.dtype for operand in operands]
    terms = (Term(current(), operand) for operand in operands)
    if name in numbers.COMPARISONS and dtypes[0] != dtypes[1]:
        return [_compare_mixed(name, *terms).operand]
    if name == "divmod":
        return [op(part, *operands) for part in ("floor_divide", "remainder")]
    if name in COMPOSED and (name != "reciprocal" or dtypes[0].kind in "fc"):
        return [COMPOSED[name](*terms).operand]
    if name in ops.UFUNCS and dtypes[0].kind in ops.UFUNCS[name].kinds:
        return [op(name, *operands)]
    # There is no native form, so the compiled code calls NumPy's own inner loop.
    types = "->".join("".join(dtype.char for dtype in side) for side in (dtypes, results))
    loop = ops.UfuncLoop(f"numpy.{name}", types)
    return ufunc_loop(loop, operands, shape, [()] * len(results))[0]


def _has_one_loop(ufunc: np.ufunc, args: Sequence[Any], dtype: Any) -> bool:
    """Whether NumPy picks the same dtypes for all members of the unions among the operands."""
    values = list(map(value_of, args[: ufunc.nin]))
    try:
        return (
            len({tuple(resolve(ufunc, case.operands, dtype)) for case in numbers.cases_of(values)})
            == 1
        )
    except TypeError:
        return False


def apply(
    ufunc: np.ufunc,
    *args: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Any:
    """Trace a call of a ufunc."""
    name = ufunc.__name__
    if not ufunc.nin <= len(args) <= ufunc.nargs:
        raise TypeError(f"{name}() takes {ufunc.nin} arguments, but {len(args)} were given")
    if out is ...:
        results = apply(ufunc, *args, where=where, dtype=dtype, casting=casting)
        return tuple(map(as_array, results)) if ufunc.nout > 1 else as_array(results)
    mixed = [value for value in args if isinstance(value, Mixed)]
    options = {"out": out, "where": where, "dtype": dtype, "casting": casting}
    if mixed and all(map(core.is_number, args)) and out is None and where is True:
        return each_case(partial(apply, ufunc, **options), *args)
    # Where an argument may have several types at run time, trace the call once for each.
    others = [v for v in (*args, out, where) if not isinstance(v, Tracer | int | float | None)]
    if others and (items := may_be_empty(others)) is not None:
        return empty_or_not(items, (args, options), lambda each: apply(ufunc, *each[0], **each[1]))
    if (others and unions_in(others)) or (mixed and not _has_one_loop(ufunc, args, dtype)):
        return each_type((args, options), lambda each: apply(ufunc, *each[0], **each[1]))
    values = [value_of(value) for value in args[: ufunc.nin]]
    outs = args[ufunc.nin :] or (out if isinstance(out, tuple) else (out,))
    outs = (*outs, *[None] * ufunc.nout)[: ufunc.nout]
    if not all(out is None or isinstance(out, Array) for out in outs):
        raise TypeError("return arrays must be of ArrayType")
    members = next(numbers.cases_of(values)).operands if mixed else values
    dtypes = resolve(ufunc, members, dtype, outs, casting)
    trace = current()
    mask = [] if where is True else [value_of(where)]
    shapes = [shape_of(value) for value in (*values, *mask)]
    shape = base.broadcast_shape(shapes, into=shape_of(outs[0]))
    for out in (out for out in outs if out is not None):
        if len(shape) > len(out.extents):
            raise ValueError("non-broadcastable output operand: it has too few dimensions")
        base.require_broadcasts(shape, out.extents)
        shape = out.extents

    operands = [elements(value, dtype, shape) for value, dtype in zip(values, dtypes, strict=False)]
    if mask and trace.derivatives.order:
        # NumPy never looks at the other elements, so no NaN of theirs may reach a derivative.
        chosen = elements(mask[0], BOOL, shape)
        operands = [
            o if isinstance(o, Const) else ops.select(trace, chosen, o, Const(1, o.dtype))
            for o in operands
        ]
    results = _compute(name, operands, dtypes[ufunc.nin :], shape)
    delivered = []
    for result, dtype, out in zip(results, dtypes[ufunc.nin :], outs, strict=True):
        result = ops.convert(trace, result, dtype)
        result = result if out is None else ops.convert(trace, result, out.dtype)
        result = result if result.shape == shape else ops.full(trace, result, shape)
        if out is None:
            out = core.laid_like(result, *values, *mask)
            if shape:
                out.storage.is_swapped = False  # A ufunc's result has native byte order.
        elif mask:
            out.write(ops.select(trace, elements(mask[0], BOOL, shape), result, out.read()))
        else:
            out.write(result)
        delivered.append(out)
    return tuple(delivered) if ufunc.nout > 1 else delivered[0]


for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and _ufunc.signature is None and _ufunc is not np.isnat:
        implements(_ufunc)(partial(apply, _ufunc))


def _wrapped(number: Any, dtype: DType) -> Any:
    if isinstance(number, Tracer):
        return core.wrap(number.converted(dtype))
    return np.array(number).astype(dtype)[()]


@implements(np.where)
def where(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2 or any(choice is None for choice in choices):
        raise Unsupported
    condition, x, y = values = [value_of(value) for value in (condition, *choices)]
    dtype, shape = core.common_dtype(x, y), base.broadcast_shape(list(map(shape_of, values)))
    if base.NUMPY_VERSION < (2, 5) and dtype.kind in "iu":
        # A Python int need not fit the dtype.
        x, y = (_wrapped(value, dtype) if core.is_weak(value) else value for value in (x, y))
    cases = elements(x, dtype, shape), elements(y, dtype, shape)
    result = ops.select(current(), elements(condition, BOOL, shape), *cases)
    return as_array(core.laid_like(result, *values))


@implements(np.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    a = value_of(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
        if core.is_weak(bound) and dtype_of(bound) == INT64 and dtype_of(a).kind in "iu":
            # A bound beyond the dtype's range has no effect.
            limits = np.iinfo(dtype_of(a))
            if ufunc is np.maximum:
                bound = native_form(builtins.max)(bound, int(limits.min))
            else:
                bound = native_form(builtins.min)(bound, builtins.min(int(limits.max), 2**63 - 1))
        a = a if bound is None else apply(ufunc, a, bound)
    if dtype_of(a) == BOOL and out is None:
        return a
    return apply(np.positive, a, out=out)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    a, decimals = value_of(a), int(decimals)
    if dtype_of(a).kind in "iu" and decimals >= 0:
        return apply(np.positive, a)
    if dtype_of(a) == BOOL:
        raise Unsupported
    if dtype_of(a).kind == "c":
        parts = (_round(part(a), decimals) for part in (np.real, np.imag))
        return core.laid_like(op("complex", *(part.read() for part in parts)), a)
    scale = 10.0 ** abs(decimals)
    if not decimals:
        return apply(np.rint, a)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    rounded = apply(back, apply(np.rint, apply(there, a, scale)), scale)
    return core.laid_like(spread(rounded, dtype_of(a), shape_of(a)), a)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = value_of(a), value_of(b)
    b = b if dtype_of(b).kind in "fc" and not isinstance(b, Mixed) else b * 1.0
    close = (np.abs(np.subtract(a, b)) <= atol + rtol * abs(b)) & np.isfinite(b) | np.equal(a, b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return native_form(bool)(np.all(_isclose(a, b, rtol, atol, equal_nan)))
