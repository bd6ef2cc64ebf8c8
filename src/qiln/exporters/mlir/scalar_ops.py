"""Each ufunc on scalars, in the arith, math and complex dialects, and sizes likewise.

A ufunc for which MLIR has no op with NumPy's meaning is written by its formula in
`exporters/core/formulas.py`, as a call into C's library, or as a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from qiln import ops
from qiln.exporters.core import formulas
from qiln.exporters.mlir.syntax import Value, Writer, listed, type_text, types
from qiln.ir import BOOL, INT64, Atom, Axis, Clamp, DType, Quotient, Size, Var


def op_rows(dialect: str, kinds: str, pairs: str) -> dict[tuple[str, str], str]:
    """Ops by ufunc and kind of dtype, from words `ufunc=op`, or `op` if both have that name."""
    words = [word.split("=") for word in pairs.split()]
    return {(word[0], kind): f"{dialect}.{word[-1]}" for word in words for kind in kinds}


_OPS = {
    **op_rows("arith", "biu", "bitwise_and=andi bitwise_or=ori bitwise_xor=xori"),
    **op_rows("arith", "b", "add=ori multiply=andi maximum=ori minimum=andi"),
    **op_rows("arith", "iu", "add=addi subtract=subi multiply=muli"),
    **op_rows("arith", "i", "maximum=maxsi minimum=minsi"),
    **op_rows("arith", "u", "maximum=maxui minimum=minui"),
    **op_rows("math", "i", "absolute=absi"),
    **op_rows("arith", "f", "add=addf subtract=subf multiply=mulf divide=divf negative=negf"),
    **op_rows("arith", "f", "maximum=maximumf minimum=minimumf fmod=remf"),
    **op_rows("math", "f", "absolute=absf power=powf rint=roundeven floor ceil trunc copysign"),
    **op_rows("math", "f", "sqrt cbrt exp exp2 expm1 log log2 log10 log1p erf erfc"),
    **op_rows("math", "f", "sin cos tan arcsin=asin arccos=acos arctan=atan arctan2=atan2"),
    **op_rows("math", "f", "sinh cosh tanh arcsinh=asinh arccosh=acosh arctanh=atanh"),
    **op_rows("complex", "c", "add subtract=sub multiply=mul divide=div negative=neg absolute=abs"),
    **op_rows("complex", "c", "real=re imag=im equal=eq not_equal=neq"),
    **op_rows("complex", "c", "power=pow exp log sqrt sin cos tan tanh"),
}
_FROM_LLVM = {"sdiv": "divsi", "udiv": "divui", "srem": "remsi", "urem": "remui"}
_FROM_LLVM |= {"shl": "shli", "ashr": "shrsi", "lshr": "shrui"}
PREDICATES = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
IMPRECISE = ("expm1", "log1p")
"""Catalyst computes these as `exp(x) - 1` and `log(1 + x)`, so an export calls C's own."""
_FROM_C = {name: name for name in ("hypot", "nextafter", "lgamma", *IMPRECISE)}
_FROM_C["gamma"] = "tgamma"


class Scalar:
    """A value and its writer. Every ufunc is a method, whose other operands may be numbers."""

    def __init__(self, out: Writer, value: Value) -> None:
        self.out, self.value, self.dtype, self.kind = out, value, value.dtype, value.dtype.kind

    def of(self, other: Any) -> Scalar:
        if isinstance(other, Scalar):
            return other
        known = other if isinstance(other, Value) else self.out.number(other, self.dtype)
        return Scalar(self.out, known)

    def op(self, name: str, *others: Any, dtype: DType | None = None) -> Scalar:
        operands = listed(self.of(each).value for each in (self, *others))
        text = f"{name} {operands} : {self.value.type}"
        return self.of(self.out.let(text, self.dtype if dtype is None else dtype))

    def __getattr__(self, name: str) -> Callable[..., Scalar]:
        if name not in ops.UFUNCS:
            raise AttributeError(name)
        return lambda *others: self._apply(name, *map(self.of, others))

    def __and__(self, other: Any) -> Scalar:
        return self.bitwise_and(other)

    def __or__(self, other: Any) -> Scalar:
        return self.bitwise_or(other)

    def where(self, if_true: Any, if_false: Any) -> Scalar:
        """One of the two must be a `Scalar`."""
        model = if_true if isinstance(if_true, Scalar) else if_false
        operands = listed([self.value, model.of(if_true).value, model.of(if_false).value])
        return self.of(self.out.let(f"arith.select {operands} : {model.value.type}", model.dtype))

    def _apply(self, name: str, *others: Scalar) -> Scalar:
        dtype = ops.UFUNCS[name].result_dtype(self.dtype)
        if (name, self.kind) in _OPS and not (self.out.exporting and name in IMPRECISE):
            return self.op(_OPS[name, self.kind], *others, dtype=dtype)
        if name in _FROM_C:
            return self._from_c(_FROM_C[name] + ("f" if self.dtype.itemsize == 4 else ""), *others)
        if name in PREDICATES and self.kind != "c":
            return self._compare(PREDICATES[name], *others)
        if name in _SPECIAL:
            return _SPECIAL[name](self, *others)
        out, values = self.out, [each.value for each in (self, *others)]
        write = partial(_unguarded, out)
        return self.of(formulas.expand(name, self.dtype, values, out.__getitem__, write))

    def _from_c(self, name: str, *others: Scalar) -> Scalar:
        operands = [each.value for each in (self, *others)]
        signature = f"({types(operands)}) -> {self.value.type}"
        self.out.symbols[name] = [f"  func.func private @{name}{signature}"]
        text = f"func.call @{name}({listed(operands)}) : {signature}"
        return self.of(self.out.let(text, self.dtype))

    def _compare(self, predicate: str, other: Scalar) -> Scalar:
        if self.kind == "f":
            # Only `!=` is unordered, which makes it true for a NaN.
            op = f"arith.cmpf {'u' if predicate == 'ne' else 'o'}{predicate},"
        else:
            sign = "" if predicate in ("eq", "ne") else "s" if self.kind == "i" else "u"
            op = f"arith.cmpi {sign}{predicate},"
        return self.op(op, other, dtype=BOOL)

    def _cast(self, name: str, dtype: DType) -> Scalar:
        source, target = self.value.type, type_text(dtype)
        # Integers are signless, so a change of sign alone needs no op.
        if source == target:
            return self.of(self.value._replace(dtype=dtype))
        return self.of(self.out.let(f"arith.{name} {self.value} : {source} to {target}", dtype))

    def astype(self, dtype: DType) -> Scalar:
        wider, sign = dtype.itemsize > self.dtype.itemsize, "s" if self.kind == "i" else "u"
        if dtype == self.dtype:
            return self
        if dtype.kind == "b":
            return self.not_equal(0)
        if dtype.kind == "c":
            part = np.finfo(dtype).dtype
            real = self.astype(part)
            return real.complex(self.imag().astype(part) if self.kind == "c" else 0)
        if self.kind == "c":
            return self.real().astype(dtype)
        if dtype.kind == "f":
            between_floats = "extf" if wider else "truncf"
            return self._cast(between_floats if self.kind == "f" else f"{sign}itofp", dtype)
        if self.kind != "f":
            return self._cast(f"ext{sign}i" if wider or self.kind == "b" else "trunci", dtype)
        # Beyond the range, MLIR's result is undefined and NumPy's is the least integer.
        through = INT64 if dtype.itemsize == 8 or dtype == np.uint32 else np.dtype(np.int32)
        least = np.iinfo(through).min
        fits = self.absolute().less(-float(least))
        result = fits.where(self._cast("fptosi", through), least).astype(dtype)
        if dtype != np.uint64:
            return result
        # Only uint64 has values beyond those of the signed conversion.
        large = self.greater(0) & self.less(2.0**64)
        return large.where(self._cast("fptoui", dtype), result)


def _unguarded(out: Writer, op: ops.Elementwise, dtype: DType, values: Sequence[Value]) -> Value:
    """An op inside a formula, where MLIR's own divisions and shifts are safe."""
    if instruction := formulas.UNGUARDED.get((op.name, dtype.kind)):
        return Scalar(out, values[0]).op(f"arith.{_FROM_LLVM[instruction]}", values[1]).value
    return elementwise(out, op, dtype, values)


def _until_zero(a: Scalar, initial: Sequence[Scalar], step: Callable[..., Any]) -> Scalar:
    """The first carry, once the last one is zero."""
    results = a.out.repeated(
        [each.value for each in initial],
        lambda *carries: a.of(carries[-1]).not_equal(0).value,
        lambda *carries: [each.value for each in step(*map(a.of, carries))],
    )
    return a.of(results[0])


def _power(a: Scalar, b: Scalar) -> Scalar:
    """Of integers, by repeated squaring."""

    def step(total: Scalar, square: Scalar, left: Scalar) -> list[Scalar]:
        total = (left & 1).equal(0).where(total, total.multiply(square))
        return [total, square.multiply(square), left.op("arith.shrui", 1)]

    return _until_zero(a, [a.of(1), a, b], step)


def _gcd(a: Scalar, b: Scalar) -> Scalar:
    return _until_zero(a, [a.absolute(), b.absolute()], lambda x, y: [y, x.op("arith.remui", y)])


def _complex(a: Scalar, b: Scalar) -> Scalar:
    result = a.out.fresh(ops.UFUNCS["complex"].result_dtype(a.dtype))
    a.out.line(f"complex.create {a.value}, {b.value} : {result.type}", [result])
    return a.of(result)


_SPECIAL: dict[str, Callable[..., Scalar]] = {"power": _power, "gcd": _gcd, "complex": _complex}


def has_formula(name: str, dtype: DType) -> bool:
    tables = PREDICATES, _FROM_C, _SPECIAL, formulas.FORMULAS
    return (name, dtype.kind) in _OPS or any(name in table for table in tables)


def elementwise(out: Writer, op: ops.Elementwise, dtype: DType, values: Sequence[Value]) -> Value:
    first, *others = (Scalar(out, value) for value in values)
    if isinstance(op, ops.Ufunc):
        return first._apply(op.function, *others).value
    return (first.where(*others) if isinstance(op, ops.Select) else first.astype(dtype)).value


def size_value(out: Writer, size: Size, axes: Sequence[Value] = ()) -> Value:
    """A size as an i64. `axes` are the values of `$0`, `$1`, ..."""

    def number(value: int) -> Scalar:
        # A coefficient wraps around, as the arithmetic on it does.
        return Scalar(out, out.number((value + 2**63) % 2**64 - 2**63))

    def factor(atom: Atom) -> Scalar:
        if isinstance(atom, Clamp):
            return total(atom.parts[0]).maximum(0)
        if isinstance(atom, Quotient):
            top, bottom = map(total, atom.parts)
            is_safe = (atom.parts[1].constant or 0) > 0
            return top.op("arith.floordivsi", bottom) if is_safe else top.floor_divide(bottom)
        assert isinstance(atom, Axis | Var)
        return Scalar(out, axes[atom.number] if isinstance(atom, Axis) else out[atom])

    def total(part: Size) -> Scalar:
        terms = []
        for monomial, coefficient in part.terms:
            factors = list(map(factor, monomial))
            if coefficient != 1 or not factors:
                factors.append(number(coefficient))
            terms.append(reduce(lambda a, b: a.multiply(b), factors))
        return reduce(lambda a, b: a.add(b), terms) if terms else number(0)

    return total(size).value
