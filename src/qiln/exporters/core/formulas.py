"""Legalises scalar ufuncs: writes each, in qiln's own IR, with ufuncs that any machine has.

A formula keeps NumPy's meaning where a machine's instructions have another, or none. In it, every
integer division is exact or unsigned, no divisor of an integer is 0 or -1, and the result of a
shift is used only if its count is in range. So there `floor_divide`, `fmod` and the shifts
can be plain instructions. For unsigned bytes,

    %r: u8 = floor_divide %a, %b

becomes

    %0: bool = equal %b, u8(0)
    %1: u8 = select %0, u8(1), %b
    %2: u8 = floor_divide %a, %1
    %r: u8 = select %0, u8(0), %2
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeVar

import numpy as np

from qiln import ops
from qiln.ir import FLOAT64, Builder, Const, DType, Operand, Region, Type, Var
from qiln.ops import Term

T = TypeVar("T")
PREDICATES = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}


def op_rows(prefix: str, kinds: str, pairs: str) -> dict[tuple[str, str], str]:
    """Ops by ufunc and kind of dtype, from words `ufunc=op`, or `op` if both have that name."""
    words = [word.split("=") for word in pairs.split()]
    return {(word[0], kind): prefix + word[-1] for word in words for kind in kinds}


def predicate(comparison: str, kind: str) -> str:
    """The predicate for a comparison of real numbers, which LLVM and MLIR spell alike."""
    name = PREDICATES[comparison]
    if kind == "f":
        # Only `!=` is unordered, which makes it true for a NaN.
        return "une" if name == "ne" else f"o{name}"
    sign = "s" if kind == "i" else "u"
    return name if name in ("eq", "ne") else sign + name


def _is_signed(a: Term) -> bool:
    return a.dtype.kind == "i"


def _safe_divisor(b: Term) -> Term:
    """Dividing by 0, or the least integer by -1, would trap."""
    traps = b.equal(0).bitwise_or(b.equal(-1)) if _is_signed(b) else b.equal(0)
    return traps.where(1, b)


def _fmod(a: Term, b: Term) -> Term:
    return a.fmod(b if a.dtype.kind == "f" else _safe_divisor(b))


def _rounds_up(rest: Term, b: Term) -> Term:
    """Whether C's division, which leaves this remainder, gives one more than the floor."""
    return rest.not_equal(0).bitwise_and(rest.less(0).not_equal(b.less(0)))


def _remainder(a: Term, b: Term) -> Term:
    rest = _fmod(a, b)
    if a.dtype.kind == "u":
        return rest
    rest = _rounds_up(rest, b).where(rest + b, rest)
    # A float's zero takes the divisor's sign too.
    return rest if _is_signed(a) else rest.equal(0).where(rest.copysign(b), rest)


def _floor_divide(a: Term, b: Term) -> Term:
    if a.dtype.kind == "u":
        return b.equal(0).where(0, a.floor_divide(_safe_divisor(b)))
    rest = _fmod(a, b)
    whole = (a - rest).floor_divide(_safe_divisor(b)) if _is_signed(a) else (a - rest) / b
    whole = _rounds_up(rest, b).where(whole - 1, whole)
    if _is_signed(a):
        return b.equal(0).where(0, b.equal(-1).where(-a, whole))
    # The quotient of floats is a whole number but for rounding, so NumPy takes the nearest one.
    below, exact = whole.floor(), a / b
    nearest = (whole - below).greater(0.5).where(below + 1, below)
    return b.equal(0).where(exact, nearest.copysign(exact))


def _shift(name: str, a: Term, b: Term) -> Term:
    # One unsigned compare rejects negative counts and large ones.
    bits = 8 * a.dtype.itemsize
    fits = b.astype(np.dtype(f"u{a.dtype.itemsize}")).less(bits)
    if name == "right_shift" and _is_signed(a):
        return a.right_shift(fits.where(b, bits - 1))
    return fits.where(a.apply(name, a, b), 0)


def _extreme(comparison: str, a: Term, b: Term) -> Term:
    """A NaN wins. As in NumPy, a tie gives the first complex number, but the second real one."""
    wins = a.apply(f"{comparison}_equal" if a.dtype.kind == "c" else comparison, a, b)
    return (wins.bitwise_or(a.not_equal(a)) if a.dtype.kind in "fc" else wins).where(a, b)


def _lexicographic(name: str, a: Term, b: Term) -> Term:
    """Complex numbers are ordered by their real parts first. A NaN in either part gives false."""
    x, y, u, v = a.real, a.imag, b.real, b.imag
    by_real = a.apply(name.removesuffix("_equal"), x, u)
    decided = by_real.bitwise_and(y.equal(y)).bitwise_and(v.equal(v))
    return decided.bitwise_or(x.equal(u).bitwise_and(a.apply(name, y, v)))


def _hyperbolic(first: str, second: str, a: Term) -> Term:
    x, y = a.real, a.imag
    return (a.apply(first, x) * y.cos()).complex(a.apply(second, x) * y.sin())


FORMULAS: dict[str, Callable[..., Term]] = {
    "negative": lambda a: -a.dtype.type(0).item() - a,
    "absolute": lambda a: a.less(0).where(-a, a) if _is_signed(a) else a,
    "invert": lambda a: a.bitwise_xor(~a.dtype.type(0)),
    "maximum": partial(_extreme, "greater"),
    "minimum": partial(_extreme, "less"),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "ratio": lambda a, b: a.astype(FLOAT64) / b.astype(FLOAT64),
    "sinh": partial(_hyperbolic, "sinh", "cosh"),
    "cosh": partial(_hyperbolic, "cosh", "sinh"),
    **{name: partial(_shift, name) for name in ("left_shift", "right_shift")},
    **{
        name: partial(_lexicographic, name)
        for name in ("less", "less_equal", "greater", "greater_equal")
    },
}
"""A format uses one only for the dtypes for which it has no instruction of its own."""


@cache
def _region(name: str, dtype: DType) -> Region:
    builder, params = Builder(), [Var(Type(dtype)) for _ in range(ops.UFUNCS[name].arity)]
    result = FORMULAS[name](*(Term(builder, param) for param in params))
    return builder.block.region(params, [result.operand])


def expand(
    name: str,
    dtype: DType,
    arguments: Sequence[T],
    literal: Callable[[Const], T],
    write: Callable[[ops.Elementwise, DType, list[T]], T],
) -> T:
    """Run a formula on a format's own values. `write` gets each op, its dtype and its operands."""
    region = _region(name, dtype)
    values: dict[Operand, T] = dict(zip(region.params, arguments, strict=True))
    for node in region.nodes:
        assert isinstance(node.op, ops.Elementwise)
        operands = [literal(o) if isinstance(o, Const) else values[o] for o in node.operands]
        values[node.result] = write(node.op, node.result.dtype, operands)
    return values[region.results[0]]
