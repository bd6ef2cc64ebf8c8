"""Finds the position of a maximum or a minimum in one pass, which can fuse with its producer.

`argmax` is traced as two plain reductions, which every transformation and exporter knows:

    %0: f64 = reduce<function='maximum', axes=(0,)> %x
    %1: f64[%n] = copy %0
    %2: bool[%n] = equal %x, %1
    %3: bool[%n] = not_equal %x, %x
    %4: bool[%n] = bitwise_or %2, %3
    %5: i64[%n] = size [$0]
    %6: i64[%n] = select %4, %5, %last
    %7: i64 = reduce<function='minimum', axes=(0,)> %6

That is `%7: i64 = position<function='argmax', axis=0> %x`.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ir, ops
from qiln.ir import INT64, Node, Operand, Program, Size
from qiln.optimize.core import Rewriter, eliminate_dead_code

FEW = 4
"""So few elements are left as they are, for `scalarize` to keep in registers."""


def with_positions(program: Program) -> Program:
    if not any(map(_is_least_position, program.body.walk())):
        return program
    finding = _Finding()
    found = finding.program(program)
    return eliminate_dead_code(found) if finding.remarks else program


def _is_least_position(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Reduce) and op.function == "minimum" and node.result.dtype == INT64


class _Finding(Rewriter):
    def operands(self, value: Operand, op: ir.Op) -> Sequence[Operand]:
        """The operands of the node that defines the value, if it has this op."""
        node = self.definitions.get(value)
        return node.operands if node and node.op == op else ()

    def size(self, value: Operand) -> Size | None:
        node = self.definitions.get(value)
        if node and isinstance(node.op, ops.SizeOf):
            return node.sizes[0]
        return None if value.shape else ir.size_of(value)

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if not _is_least_position(node) or not isinstance(node.op, ops.Reduce) or node.op.axes[1:]:
            return None
        (axis,), shape = node.op.axes, node.operands[0].shape
        if 0 < (ir.product(shape).constant or 0) <= FEW:
            return None
        if not (choice := self.operands(node.operands[0], ops.Select())):
            return None
        found, position, last = choice
        if self.size(position) != Size.of(ir.axis(axis)) or self.size(last) != shape[axis] - 1:
            return None
        is_equal, *is_nan = self.operands(found, ops.Ufunc("bitwise_or")) or [found]
        if not (compared := self.operands(is_equal, ops.Ufunc("equal"))):
            return None
        source, extreme = compared
        if source.dtype.kind == "c" or source.shape != shape:
            return None
        if not self.finds_nans(is_nan[0] if is_nan else None, source):
            return None
        if not (function := self.extreme(extreme, source, axis)):
            return None
        self.remarks.append((node.location, f"{function} takes one pass"))
        return [ops.Position(function, axis).emit(self.builder, source)]

    def finds_nans(self, mask: Operand | None, source: Operand) -> bool:
        if mask is not None and self.operands(mask, ops.Ufunc("not_equal")) == (source, source):
            return True
        is_never = mask is None or self.operands(mask, ops.Copy()) == (ir.FALSE,)
        return is_never and source.dtype.kind != "f"

    def extreme(self, spread: Operand, source: Operand, axis: int) -> str | None:
        """Which extreme of the source along the axis is repeated in `spread`, if either is."""
        node, rank = self.definitions.get(spread), len(source.shape)
        if node is None or type(node.op) is not (ops.View if rank > 1 else ops.Copy):
            return None
        index, shape = (
            ops.without(ir.identity_index(rank), [axis]),
            ops.without(source.shape, [axis]),
        )
        kept = zip(node.sizes, index, shape, strict=False)
        if any(at != wanted and size != 1 for at, wanted, size in kept):
            return None
        for function, reducer in ops.POSITIONS.items():
            if self.operands(node.operands[0], ops.Reduce(reducer, (axis,))) == (source,):
                return function
        return None
