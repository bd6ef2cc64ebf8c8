"""Each ufunc on scalars, in the arith, math and complex dialects, and sizes likewise.

A ufunc for which MLIR has no op with NumPy's meaning is written by its formula in
`exporters/core/formulas.py`, as a call into C's library, or as a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from qiln import ops
from qiln.exporters.core import formulas, op_rows
from qiln.exporters.mlir.syntax import Body, Value, Writer, listed, type_text, types
from qiln.ir import INT64, Atom, Axis, Clamp, Compound, DType, Size, Var

_OPS = {
    **op_rows("arith.", "biu", "bitwise_and=andi bitwise_or=ori bitwise_xor=xori"),
    **op_rows("arith.", "b", "add=ori multiply=andi maximum=ori minimum=andi"),
    **op_rows("arith.", "iu", "add=addi subtract=subi multiply=muli"),
    **op_rows("arith.", "i", "maximum=maxsi minimum=minsi"),
    **op_rows("arith.", "u", "maximum=maxui minimum=minui"),
    **op_rows("math.", "i", "absolute=absi"),
    **op_rows("arith.", "f", "add=addf subtract=subf multiply=mulf divide=divf negative=negf"),
    **op_rows("arith.", "f", "maximum=maximumf minimum=minimumf fmod=remf"),
    **op_rows("math.", "f", "absolute=absf power=powf rint=roundeven floor ceil trunc copysign"),
    **op_rows("math.", "f", "sqrt cbrt exp exp2 expm1 log log2 log10 log1p erf erfc"),
    **op_rows("math.", "f", "sin cos tan arcsin=asin arccos=acos arctan=atan arctan2=atan2"),
    **op_rows("math.", "f", "sinh cosh tanh arcsinh=asinh arccosh=acosh arctanh=atanh"),
    **op_rows("complex.", "c", "add subtract=sub multiply=mul divide=div negative=neg"),
    **op_rows("complex.", "c", "absolute=abs real=re imag=im equal=eq not_equal=neq"),
    **op_rows("complex.", "c", "power=pow exp log sqrt sin cos tan tanh"),
}
_UNGUARDED = {
    **op_rows("arith.", "i", "floor_divide=divsi fmod=remsi left_shift=shli right_shift=shrsi"),
    **op_rows("arith.", "u", "floor_divide=divui fmod=remui left_shift=shli right_shift=shrui"),
}
"""These have NumPy's meaning only inside a formula."""
IMPRECISE = ("expm1", "log1p")
"""Catalyst computes these as `exp(x) - 1` and `log(1 + x)`, so an export calls C's own."""
_FROM_C = "hypot", "nextafter", "gamma", "lgamma", *IMPRECISE


def instruction(out: Writer, name: str, *values: Value, dtype: DType | None = None) -> Value:
    """An op whose operands have one type. Its result has that too, unless `dtype` is given."""
    text = f"{name} {listed(values)} : {values[0].type}"
    return out.let(text, values[0].dtype if dtype is None else dtype)


def ufunc(out: Writer, name: str, first: Value, *others: Value | float) -> Value:
    """Numbers among the other operands take the dtype of the first."""
    values = [first, *(o if isinstance(o, Value) else out.number(o, first.dtype) for o in others)]
    kind, dtype = first.dtype.kind, ops.UFUNCS[name].result_dtype(first.dtype)
    if (name, kind) in _OPS and not (out.exporting and name in IMPRECISE):
        return instruction(out, _OPS[name, kind], *values, dtype=dtype)
    if name in _FROM_C:
        symbol = ("tgamma" if name == "gamma" else name) + ("f" if dtype.itemsize == 4 else "")
        signature = f"({types(values)}) -> {first.type}"
        out.symbols[symbol] = [f"  func.func private @{symbol}{signature}"]
        return out.let(f"func.call @{symbol}({listed(values)}) : {signature}", dtype)
    if name in formulas.PREDICATES and kind != "c":
        compare = "arith.cmpf" if kind == "f" else "arith.cmpi"
        op = f"{compare} {formulas.predicate(name, kind)},"
        return instruction(out, op, *values, dtype=dtype)
    if name == "complex":
        return out.let(f"complex.create {listed(values)} : {type_text(dtype)}", dtype)
    if name in _LOOPS:
        return _LOOPS[name](out, *values)
    return formulas.expand(name, first.dtype, values, out.__getitem__, partial(_unguarded, out))


def _select(out: Writer, *values: Value) -> Value:
    """The values are a condition, and the results for true and for false."""
    return out.let(f"arith.select {listed(values)} : {values[1].type}", values[1].dtype)


def _cast(out: Writer, name: str, value: Value, dtype: DType) -> Value:
    # Integers are signless, so a change of sign alone needs no op.
    if value.type == type_text(dtype):
        return value._replace(dtype=dtype)
    return out.let(f"arith.{name} {value} : {value.type} to {type_text(dtype)}", dtype)


def _convert(out: Writer, value: Value, dtype: DType) -> Value:
    kind, wider = value.dtype.kind, dtype.itemsize > value.dtype.itemsize
    sign = "s" if kind == "i" else "u"
    if dtype == value.dtype:
        return value
    if dtype.kind == "b":
        return ufunc(out, "not_equal", value, 0)
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        real = _convert(out, value, part)
        imag = _convert(out, ufunc(out, "imag", value), part) if kind == "c" else 0
        return ufunc(out, "complex", real, imag)
    if kind == "c":
        return _convert(out, ufunc(out, "real", value), dtype)
    if dtype.kind == "f":
        between_floats = "extf" if wider else "truncf"
        return _cast(out, between_floats if kind == "f" else f"{sign}itofp", value, dtype)
    if kind != "f":
        return _cast(out, f"ext{sign}i" if wider or kind == "b" else "trunci", value, dtype)
    # Beyond the range, MLIR's result is undefined and NumPy's is the least integer.
    through = INT64 if dtype.itemsize == 8 or dtype == np.uint32 else np.dtype(np.int32)
    least = np.iinfo(through).min
    fits = ufunc(out, "less", ufunc(out, "absolute", value), -least)
    signed = _select(out, fits, _cast(out, "fptosi", value, through), out.number(least, through))
    result = _convert(out, signed, dtype)
    if dtype != np.uint64:
        return result
    # Only uint64 has values beyond those of the signed conversion.
    bounds = ufunc(out, "greater", value, 0), ufunc(out, "less", value, 2.0**64)
    large = ufunc(out, "bitwise_and", *bounds)
    return _select(out, large, _cast(out, "fptoui", value, dtype), result)


def _unguarded(out: Writer, op: ops.Elementwise, dtype: DType, values: Sequence[Value]) -> Value:
    """An op inside a formula, where MLIR's own divisions and shifts are safe."""
    if name := _UNGUARDED.get((op.name, dtype.kind)):
        return instruction(out, name, *values)
    return elementwise(out, op, dtype, values)


def _until_zero(out: Writer, initial: Sequence[Value], step: Body) -> Value:
    """The first carry, once the last one is zero."""
    return out.repeated(initial, lambda *carries: ufunc(out, "not_equal", carries[-1], 0), step)[0]


def _power(out: Writer, a: Value, b: Value) -> Value:
    """Of integers, by repeated squaring."""
    one = out.number(1, a.dtype)

    def step(total: Value, square: Value, left: Value) -> list[Value]:
        is_even = ufunc(out, "equal", ufunc(out, "bitwise_and", left, one), 0)
        return [
            _select(out, is_even, total, ufunc(out, "multiply", total, square)),
            ufunc(out, "multiply", square, square),
            instruction(out, "arith.shrui", left, one),
        ]

    return _until_zero(out, [one, a, b], step)


def _gcd(out: Writer, *values: Value) -> Value:
    initial = [ufunc(out, "absolute", value) for value in values]
    return _until_zero(out, initial, lambda x, y: [y, instruction(out, "arith.remui", x, y)])


_LOOPS: dict[str, Callable[..., Value]] = {"power": _power, "gcd": _gcd}


def has_formula(name: str, dtype: DType) -> bool:
    others = *formulas.PREDICATES, *_FROM_C, "complex", *_LOOPS, *formulas.FORMULAS
    return (name, dtype.kind) in _OPS or name in others


def elementwise(out: Writer, op: ops.Elementwise, dtype: DType, values: Sequence[Value]) -> Value:
    if isinstance(op, ops.Ufunc):
        return ufunc(out, op.function, *values)
    return _select(out, *values) if isinstance(op, ops.Select) else _convert(out, values[0], dtype)


def size_value(out: Writer, size: Size, axes: Sequence[Value] = ()) -> Value:
    """A size as an i64. `axes` are the values of `$0`, `$1`, ..."""

    def factor(atom: Atom) -> Value:
        if isinstance(atom, Axis | Var):
            return axes[atom.number] if isinstance(atom, Axis) else out[atom]
        assert isinstance(atom, Compound)
        parts = [size_value(out, part, axes) for part in atom.parts]
        if isinstance(atom, Clamp):
            return ufunc(out, "maximum", parts[0], 0)
        if (atom.parts[1].constant or 0) > 0:
            return instruction(out, "arith.floordivsi", *parts)
        return ufunc(out, "floor_divide", *parts)

    terms = []
    for monomial, coefficient in size.terms:
        factors = list(map(factor, monomial))
        if coefficient != 1 or not factors:
            # A coefficient wraps around, as the arithmetic on it does.
            factors.append(out.number((coefficient + 2**63) % 2**64 - 2**63))
        terms.append(reduce(partial(ufunc, out, "multiply"), factors))
    return reduce(partial(ufunc, out, "add"), terms) if terms else out.number(0)
