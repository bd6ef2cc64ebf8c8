"""Each ufunc on scalars, in the arith, math and complex dialects, and sizes likewise.

The formulas have NumPy's meaning where MLIR's ops have none: dividing by zero, shifting too far.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from qiln import ops
from qiln.exporters.mlir.syntax import Value, Writer, listed, types
from qiln.ir import BOOL, INT64, Atom, Axis, Clamp, DType, Quotient, Size, Var


def _rows(kinds: str, dialect: str, pairs: str) -> dict[tuple[str, str], str]:
    """From `ufunc=op`, or from one word where both have the same name."""
    words = [word.split("=") for word in pairs.split()]
    return {(word[0], kind): f"{dialect}.{word[-1]}" for word in words for kind in kinds}


_OPS = {
    **_rows("biu", "arith", "bitwise_and=andi bitwise_or=ori bitwise_xor=xori"),
    **_rows("b", "arith", "add=ori multiply=andi maximum=ori minimum=andi"),
    **_rows("iu", "arith", "add=addi subtract=subi multiply=muli"),
    **_rows("i", "arith", "maximum=maxsi minimum=minsi"),
    **_rows("u", "arith", "maximum=maxui minimum=minui"),
    **_rows("i", "math", "absolute=absi"),
    **_rows("f", "arith", "add=addf subtract=subf multiply=mulf divide=divf negative=negf"),
    **_rows("f", "arith", "maximum=maximumf minimum=minimumf fmod=remf"),
    **_rows("f", "math", "absolute=absf power=powf rint=roundeven floor ceil trunc copysign sqrt"),
    **_rows("f", "math", "exp exp2 expm1 log log2 log10 log1p cbrt erf erfc sin cos tan sinh cosh"),
    **_rows("f", "math", "tanh arcsin=asin arccos=acos arctan=atan arctan2=atan2"),
    **_rows("f", "math", "arcsinh=asinh arccosh=acosh arctanh=atanh"),
    **_rows("c", "complex", "add subtract=sub multiply=mul divide=div negative=neg absolute=abs"),
    **_rows("c", "complex", "real=re imag=im equal=eq not_equal=neq exp log sqrt sin cos tan tanh"),
    **_rows("c", "complex", "power=pow"),
}
_PREDICATES = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
IMPRECISE = ("expm1", "log1p")
"""Catalyst computes these as `exp(x) - 1` and `log(1 + x)`, so an export calls C's own."""
_FROM_C = {name: name for name in ("hypot", "nextafter", "lgamma", *IMPRECISE)} | {
    "gamma": "tgamma"
}


class Scalar:
    """A value and its writer. Every ufunc is a method, whose other operands may be numbers."""

    def __init__(self, out: Writer, value: Value) -> None:
        self.out, self.value, self.dtype = out, value, value.dtype
        self.kind, self.bits = value.dtype.kind, 8 * value.dtype.itemsize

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
            return self._from_c(_FROM_C[name] + "f" * (self.bits == 32), *others)
        if name in _PREDICATES:
            return self._compare(name, *others)
        return _FORMULAS[name](self, *others)

    def _from_c(self, name: str, *others: Scalar) -> Scalar:
        operands = [each.value for each in (self, *others)]
        signature = f"({types(operands)}) -> {self.value.type}"
        self.out.symbols[name] = [f"  func.func private @{name}{signature}"]
        text = f"func.call @{name}({listed(operands)}) : {signature}"
        return self.of(self.out.let(text, self.dtype))

    def _compare(self, name: str, other: Scalar) -> Scalar:
        predicate = _PREDICATES[name]
        if self.kind == "c":
            a, b, c, d = self.real(), self.imag(), other.real(), other.imag()
            decided = a._compare(name.removesuffix("_equal"), c) & b.equal(b) & d.equal(d)
            return decided | a.equal(c) & b._compare(name, d)
        if self.kind == "f":
            op = f"arith.cmpf {'u' if predicate == 'ne' else 'o'}{predicate},"
        else:
            sign = "" if predicate in ("eq", "ne") else "s" if self.kind == "i" else "u"
            op = f"arith.cmpi {sign}{predicate},"
        return self.op(op, other, dtype=BOOL)

    def _cast(self, name: str, dtype: DType) -> Scalar:
        result = self.out.fresh(dtype)
        if result.type == self.value.type:
            return self.of(self.value._replace(dtype=dtype))
        self.out.line(f"arith.{name} {self.value} : {self.value.type} to {result.type}", [result])
        return self.of(result)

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
        large = self.greater(0) & self.less(2.0**64)
        return large.where(self._cast("fptoui", dtype), result)


def _truncated(a: Scalar, b: Scalar, op: str) -> Scalar:
    """C's quotient or remainder, with 1 in place of the divisors that could trap."""
    traps = b.equal(0) | b.equal(-1) if a.kind == "i" else b.equal(0)
    return a.op(f"arith.{op}{'s' if a.kind == 'i' else 'u'}i", traps.where(1, b))


def _rounds_up(rest: Scalar, b: Scalar) -> Scalar:
    return rest.not_equal(0) & rest.less(0).not_equal(b.less(0))


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = a.fmod(b)
    if a.kind == "u":
        return rest
    rest = _rounds_up(rest, b).where(rest.add(b), rest)
    return rest.equal(0).where(rest.copysign(b), rest) if a.kind == "f" else rest


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if a.kind == "u":
        return b.equal(0).where(0, _truncated(a, b, "div"))
    rest = a.fmod(b)
    whole = a.subtract(rest).divide(b) if a.kind == "f" else _truncated(a, b, "div")
    whole = _rounds_up(rest, b).where(whole.subtract(1), whole)
    if a.kind == "i":
        return b.equal(0).where(0, b.equal(-1).where(a.negative(), whole))
    below, exact = whole.floor(), a.divide(b)
    nearest = whole.subtract(below).greater(0.5).where(below.add(1), below)
    return b.equal(0).where(exact, nearest.copysign(exact))


def _shift(a: Scalar, b: Scalar, op: str) -> Scalar:
    fits = b.op("arith.cmpi ult,", a.bits, dtype=BOOL)
    if op == "shrsi":
        return a.op("arith.shrsi", fits.where(b, a.bits - 1))
    return fits.where(a.op(f"arith.{op}", b), 0)


def _until_zero(a: Scalar, initial: Sequence[Scalar], step: Callable[..., Any]) -> Scalar:
    """The first carry, once the last one is zero."""
    results = a.out.repeated(
        [each.value for each in initial],
        lambda *carries: a.of(carries[-1]).not_equal(0).value,
        lambda *carries: [each.value for each in step(*map(a.of, carries))],
    )
    return a.of(results[0])


def _power(a: Scalar, b: Scalar) -> Scalar:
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


def _hyperbolic(a: Scalar, first: str, second: str) -> Scalar:
    x, y = a.real(), a.imag()
    return x._apply(first).multiply(y.cos()).complex(x._apply(second).multiply(y.sin()))


_FORMULAS: dict[str, Callable[..., Scalar]] = {
    "negative": lambda a: a.of(0).subtract(a),
    "absolute": lambda a: a,
    "invert": lambda a: a.bitwise_xor(~a.dtype.type(0)),
    "maximum": lambda a, b: (a.greater_equal(b) | a.not_equal(a)).where(a, b),
    "minimum": lambda a, b: (a.less_equal(b) | a.not_equal(a)).where(a, b),
    "fmod": lambda a, b: _truncated(a, b, "rem"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "left_shift": lambda a, b: _shift(a, b, "shli"),
    "right_shift": lambda a, b: _shift(a, b, "shrsi" if a.kind == "i" else "shrui"),
    "power": _power,
    "gcd": _gcd,
    "ratio": lambda a, b: a.astype(np.dtype(float)).divide(b.astype(np.dtype(float))),
    "complex": _complex,
    "sinh": lambda a: _hyperbolic(a, "sinh", "cosh"),
    "cosh": lambda a: _hyperbolic(a, "cosh", "sinh"),
}


def has_formula(name: str, dtype: DType) -> bool:
    return (name, dtype.kind) in _OPS or any(name in t for t in (_PREDICATES, _FROM_C, _FORMULAS))


def elementwise(out: Writer, op: ops.Elementwise, dtype: DType, values: Sequence[Value]) -> Value:
    first, *others = (Scalar(out, value) for value in values)
    if isinstance(op, ops.Ufunc):
        return first._apply(op.function, *others).value
    return (first.where(*others) if isinstance(op, ops.Select) else first.astype(dtype)).value


def size_value(out: Writer, size: Size, axes: Sequence[Value] = ()) -> Value:
    """A size as an i64. `axes` are the values of `$0`, `$1`, ..."""

    def number(value: int) -> Scalar:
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
