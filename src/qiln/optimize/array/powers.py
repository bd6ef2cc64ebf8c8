"""Writes small constant powers as products, quotients and square roots, which have vector forms.

It comes after the transformations, since the derivative of `x * sqrt(x)` is not defined at 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from qiln import ops
from qiln.ir import Const, Node, Operand, Program
from qiln.optimize.core import Rewriter

_LEAST, _MOST = -3, 6
"""Beyond these, the roundings could add up to more than 4 ulp."""


def _exponent(node: Node) -> float | None:
    if node.op != ops.Ufunc("power") or not isinstance(exponent := node.operands[1], Const):
        return None
    value = complex(exponent.value)
    if exponent.dtype.kind != "f":
        is_simple = 1 <= value.real <= _MOST and value.real.is_integer()
    else:
        is_simple = _LEAST <= value.real <= _MOST and (2 * value.real).is_integer()
    return value.real if is_simple and value and not value.imag else None


def expand_powers(program: Program) -> Program:
    return _Expansion().program(program) if any(map(_exponent, program.body.walk())) else program


class _Expansion(Rewriter):
    def op(self, name: str, *operands: Operand) -> Operand:
        return ops.ufunc(self.builder, name, *operands)

    def whole_power(self, x: Operand, count: int) -> Operand:
        if count == 1:
            return x
        if count % 2:
            return self.op("multiply", x, self.whole_power(x, count - 1))
        return self.op("multiply", *[self.whole_power(x, count // 2)] * 2)

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if (exponent := _exponent(node)) is None or node.operands[0].type != node.result.type:
            return None
        x, count, root = node.operands[0], int(abs(exponent)), None
        if exponent % 1:
            # `pow` drops the signs of zero and infinity, and `sqrt` does not.
            is_infinite = self.op("equal", x, Const(-math.inf, x.dtype))
            signless = self.op("add", x, Const(0, x.dtype))
            x = ops.select(self.builder, is_infinite, Const(math.inf, x.dtype), signless)
            root = self.op("sqrt", x)
        if exponent > 0:
            power = self.whole_power(x, count) if count else None
            result = self.op("multiply", power, root) if power and root else power or root
            return [ops.copy(self.builder, x) if result is None or result is x else result]
        result = Const(1, x.dtype)
        for divisor in [*[x] * count, *filter(None, [root])]:
            result = self.op("divide", result, divisor)
        return [result]
