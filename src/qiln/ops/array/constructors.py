"""Ops that make values from sizes and literals alone: `size`, `empty` and `constant`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import (
    INT64,
    Builder,
    Const,
    Evaluator,
    Node,
    Op,
    Operand,
    Shape,
    Size,
    Type,
    frozen,
    require,
)
from qiln.ops.array.elementwise import Copy
from qiln.ops.array.indexing import Cast, evaluate_index, verify_index
from qiln.ops.core import Batch, Batchable, Elements, Fusible


class SizeOf(Fusible, Batchable):
    """The node's one size as a value. `size [2*$0] : i64[n]` is `2 * arange(n)`."""

    name = "size"

    def shareable(self, node: Node) -> bool:
        return not node.result.shape

    def verify(self, node: Node) -> None:
        require(not node.operands and len(node.sizes) == 1, "it takes one size and no operand")
        require(node.result.dtype == INT64, "a size is an i64")
        verify_index(node.sizes, len(node.result.shape))

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        (value,) = evaluate_index(cx, node.sizes, node.result.shape)
        return [np.array(value if node.result.shape else _wrapped(int(value)), INT64)]

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        return size(cx.builder, ir.compose(node.sizes, position)[0])

    def batch(self, cx: Batch, node: Node) -> Operand:
        return cx.evaluate(node.sizes[0], node.result.shape)


class Empty(Op):
    """An array whose elements are unspecified until they are updated. As an object it is None."""

    name = "empty"
    takes_objects = True
    unique = True

    def verify(self, node: Node) -> None:
        require(not node.operands, "it takes no operands")
        require(node.result.shape or ir.is_object(node.result), "it makes an array or an object")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        if ir.is_object(node.result):
            return [None]
        return [np.zeros(cx.shape(node.result.shape), node.result.dtype)]


@frozen(eq=False)
class Constant(Op):
    """A literal array. `data` is C-ordered and read-only."""

    name = "constant"
    data: np.ndarray

    # Ops are compared by identity, since an ndarray has no hash.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def attributes(self) -> dict[str, Any]:
        return {"data": self.data.tolist()}

    def verify(self, node: Node) -> None:
        require(node.result.type == (self.data.dtype, self.data.shape), "the type is the data's")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [self.data]


def _wrapped(number: int) -> int:
    """In 64 bits, as the same arithmetic would give at run time."""
    return (number + 2**63) % 2**64 - 2**63


def size(builder: Builder, value: Size, shape: Shape = ()) -> Operand:
    if not shape:
        if value.constant is not None:
            return Const(_wrapped(value.constant), INT64)
        if isinstance(value.atom, ir.Var):
            return value.atom
    return builder.emit(SizeOf(), (), Type(INT64, shape), [value])


def empty(builder: Builder, dtype: ir.DType, shape: Shape) -> Operand:
    if shape or dtype == ir.OBJECT:
        return builder.emit(Empty(), (), Type(dtype, shape))
    return Const(0, dtype)


def constant(builder: Builder, array: np.ndarray) -> Operand:
    dtype = array.dtype.newbyteorder("=")
    if not array.ndim:
        return Const(array[()], dtype)
    data = np.array(array, dtype, order="C")
    data.flags.writeable = False
    return builder.emit(Constant(data), (), Type(dtype, tuple(map(Size.of, data.shape))))


def define(builder: Builder, var: ir.Var, value: Operand) -> None:
    """Give a value to a variable that other nodes already use."""
    # Both ops pass the value on unchanged.
    op = Cast() if var.shape else Copy()
    builder.keep(Node(op, [value], [var], ir.identity_index(len(var.shape)), (), builder.here()))
