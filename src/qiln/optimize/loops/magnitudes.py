"""Compares the square of a magnitude with a constant, as an escape test does, and takes no root.

    %0: f64 = absolute %z                       %0: f64 = add %re_squared, %im_squared
    %1: bool = less %0, f64(2.0)        ->      %1: bool = less %0, f64(4.0)

The new constant is the first float whose rounded root passes the old one, so no result changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from qiln import analysis, ops
from qiln.ir import Const, Node, Operand, Program
from qiln.optimize.core import Rewriter, eliminate_dead_code

_MODERATE = 1e9
"""With a constant within this factor of 1, squares may overflow or underflow and do no harm."""


def compare_squares(program: Program) -> Program:
    found = analysis.definitions(filter(_is_magnitude, program.body.walk()))
    if not found or not any(_test(node, found) for node in program.body.walk()):
        return program
    return eliminate_dead_code(_Squares().program(program))


def _is_magnitude(node: Node) -> bool:
    name = node.op.function if isinstance(node.op, ops.Ufunc) else ""
    return name == "hypot" or (name == "absolute" and node.operands[0].dtype.kind == "c")


def _test(node: Node, definitions: dict[Operand, Node]) -> tuple[str, Node, Const] | None:
    """The node as a comparison of a magnitude with a constant, in that order."""
    if not isinstance(node.op, ops.Ufunc) or (name := node.op.function) not in analysis.MIRRORED:
        return None
    value, limit = node.operands
    if isinstance(value, Const):
        name, value, limit = analysis.MIRRORED[name], limit, value
    source = definitions.get(value)
    if source is None or not _is_magnitude(source) or not isinstance(limit, Const):
        return None
    if any(part.shape != node.result.shape for part in source.operands):
        return None
    return (name, source, limit) if 1 / _MODERATE < limit.value < _MODERATE else None


def _first_square(limit: Const, is_beyond: bool) -> Const:
    """The least float whose root is at least the limit, or beyond it."""
    square = limit.value * limit.value * limit.dtype.type(1 - 8 * np.finfo(limit.dtype).eps)
    while np.sqrt(square) < limit.value or (is_beyond and np.sqrt(square) == limit.value):
        square = np.nextafter(square, limit.dtype.type(np.inf))
    return Const(square, limit.dtype)


class _Squares(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if (test := _test(node, self.definitions)) is None:
            return None
        name, source, limit = test
        apply, parts = partial(ops.ufunc, self.builder), list(source.operands)
        if len(parts) == 1:
            parts = [apply(part, parts[0]) for part in ("real", "imag")]
        square = apply("add", *(apply("multiply", part, part) for part in parts))
        first = _first_square(limit, is_beyond=name in ("greater", "less_equal"))
        if name.startswith("less"):
            return [apply("less", square, first)]
        # One infinite part makes the magnitude infinite, even if the other is NaN.
        huge = (apply("equal", apply("absolute", x), Const(np.inf, x.dtype)) for x in parts)
        return [
            apply("bitwise_or", apply("greater_equal", square, first), apply("bitwise_or", *huge))
        ]
