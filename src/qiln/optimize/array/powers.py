"""Writes small constant powers as products, quotients and square roots, which have vector forms.

    %y: f64 = power %x, f64(5.0)      ->      %0: f64 = multiply %x, %x
                                              %1: f64 = multiply %0, %0
                                              %y: f64 = multiply %x, %1

The result is within 4 ulp, and keeps the special cases of `pow`. The pass comes after
differentiation, since `x ** 1.5` has a derivative at 0 and `x * sqrt(x)` does not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from qiln import ops
from qiln.ir import Builder, Const, Node, Operand, Program
from qiln.optimize.core import apply_rule

_POWER = ops.Ufunc("power")
_LEAST, _MOST = -3, 6
"""Beyond these, the roundings could add up to more than 4 ulp."""


def _exponent(node: Node) -> float | None:
    """The exponent of a power that is to be expanded. That of a float may be a half."""
    if node.op != _POWER or not isinstance(exponent := node.operands[1], Const):
        return None
    value = complex(exponent.value)
    if exponent.dtype.kind != "f":
        is_simple = 1 <= value.real <= _MOST and value.real.is_integer()
    else:
        is_simple = _LEAST <= value.real <= _MOST and (2 * value.real).is_integer()
    return value.real if is_simple and value and not value.imag else None


def expand_powers(program: Program) -> Program:
    return apply_rule(program, _expand) if any(map(_exponent, program.body.walk())) else program


def _whole_power(builder: Builder, x: Operand, count: int) -> Operand:
    if count == 1:
        return x
    if count % 2:
        return ops.ufunc(builder, "multiply", x, _whole_power(builder, x, count - 1))
    half = _whole_power(builder, x, count // 2)
    return ops.ufunc(builder, "multiply", half, half)


def _expand(builder: Builder, node: Node) -> Sequence[Operand] | None:
    if (exponent := _exponent(node)) is None or node.operands[0].type != node.result.type:
        return None
    x, count, roots = node.operands[0], int(abs(exponent)), []
    ufunc = partial(ops.ufunc, builder)
    if exponent == 1:
        return [ops.copy(builder, x)]
    if exponent % 1:
        # `pow` drops the signs of zero and infinity, and `sqrt` does not.
        is_infinite = ufunc("equal", x, Const(-math.inf, x.dtype))
        signless = ufunc("add", x, Const(0, x.dtype))
        x = ops.select(builder, is_infinite, Const(math.inf, x.dtype), signless)
        roots = [ufunc("sqrt", x)]
    if exponent < 0:
        # One division for each factor, since their product may overflow.
        return [reduce(partial(ufunc, "divide"), [Const(1, x.dtype), *[x] * count, *roots])]
    factors = [_whole_power(builder, x, count), *roots] if count else roots
    return [reduce(partial(ufunc, "multiply"), factors)]
