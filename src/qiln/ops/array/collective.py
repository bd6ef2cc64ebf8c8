"""The op by which the elements of a `vmap`'s batch see one another's values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qiln.ir import (
    INDEX,
    Builder,
    CompileError,
    Node,
    Operand,
    Type,
    frozen,
    identity_index,
    require,
    size_of,
)
from qiln.ops.array.indexing import view
from qiln.ops.core import Batch, Batchable, Composite, Cotangents, Linear, Tangent, Tangents


@frozen
class Collective(Composite, Linear, Batchable):
    """The sum of its first operand over a batch, or if it `gathers`, all of its values, stacked.

    The second operand is the counter of the loop over that batch. Batching that loop removes the
    node, so no finished program has one.
    """

    name = "collective"
    gathers: bool = False
    differentiated: bool = False
    """Whether a derivative was begun between the `vmap` and the node."""

    def verify(self, node: Node) -> None:
        value, counter = node.operands
        require(counter.type == INDEX, "it takes a value and a counter")
        row = Type(node.result.dtype, node.result.shape[self.gathers :])
        require(value.type == row, "it keeps the value's type")

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        message = "this collective is used after the vmap that names its axis has ended"
        raise CompileError(message, node.location)

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent]:
        value, counter = node.operands
        return [cx.builder.emit(self, [cx.dense(tangents[0], value), counter], node.result.type)]

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        # Every element has used the result, so each gets its part of the sum of their cotangents.
        (value, counter), (cotangent,) = node.operands, cotangents
        total: Operand = cx.builder.emit(
            replace(self, gathers=False), [cotangent, counter], cotangent.type
        )
        if self.gathers:
            index = (size_of(counter), *identity_index(len(value.shape)))
            total = view(cx.builder, total, index, value.shape)
        cx.add(value, total)

    def batch(self, cx: Batch, node: Node) -> Operand:
        """The rule for an inner batch, over which it does not communicate."""
        value, counter = cx.stacked(node.operands[0]), node.operands[1]
        if not self.gathers:
            return cx.builder.emit(self, [value, counter], value.type)
        count, *row = node.result.shape
        gathered = cx.builder.emit(self, [value, counter], Type(value.dtype, (count, *value.shape)))
        inner, outer, *rest = identity_index(len(gathered.shape))
        return view(cx.builder, gathered, (outer, inner, *rest), (cx.size, count, *row))
