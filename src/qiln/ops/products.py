"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import (
    ZERO,
    Builder,
    Evaluator,
    Node,
    Operand,
    Shape,
    Type,
    identity_index,
    product,
    require,
)
from qiln.ops.base import Batch, Batchable, Composite, Cotangents, Linear, Tangent, Tangents
from qiln.ops.control import for_each
from qiln.ops.create import empty
from qiln.ops.elementwise import ufunc
from qiln.ops.indexing import reshape, update, view
from qiln.ops.reductions import reduce

_SMALL_PRODUCT = 512
"""Up to this many multiplications, a call to BLAS costs more than it saves."""


@dataclass(frozen=True)
class MatMul(Composite, Linear, Batchable):
    """`[..., m, k] @ [..., k, n]` with equal leading axes. Large floats with one of them stay."""

    name = "matmul"

    def verify(self, node: Node) -> None:
        left, right = node.operands
        require(len(left.shape) == len(right.shape) >= 2, "operands are matrices of one rank")
        require(left.dtype == right.dtype, "operands have one dtype")
        require(left.shape[:-2] == right.shape[:-2], "the leading axes agree")
        require(left.shape[-1] == right.shape[-2], "the inner axes agree")
        require(node.result.type == _product_type(left, right), "the result's type is wrong")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return [np.matmul(*values)]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand] | None:
        left, right = node.operands
        *batch, m, n = node.result.shape
        work = product([m, n, left.shape[-1]]).constant
        small = m == n == 1 or left.shape[-1] == 1 or (work is not None and work <= _SMALL_PRODUCT)
        if small or left.dtype.kind not in "fc":
            return [multiply_and_sum(builder, left, right)]
        if len(batch) < 2:
            return None

        def one_stack(position: Shape, result: Operand) -> Sequence[Operand]:
            index = (*position, *identity_index(3))
            pair = (view(builder, operand, index, operand.shape[-3:]) for operand in node.operands)
            return [update(builder, result, index, matmul(builder, *pair))]

        return for_each(builder, tuple(batch[:-1]), [empty(builder, *node.result.type)], one_stack)

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        (left, right), builder = node.operands, cx.builder
        pairs = (tangents[0], right), (left, tangents[1])
        first, *others = (matmul(builder, a, b) for a, b in pairs if a and b)
        return [ufunc(builder, "add", first, *others) if others else first]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not all(linear)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (left, right), cotangent = node.operands, cx.term(cotangents[0])
        if cx.is_linear(left):
            cx.add(left, (cotangent @ cx.term(right).T).operand)
        else:
            cx.add(right, (cx.term(left).T @ cotangent).operand)

    def batch(self, cx: Batch, node: Node) -> Operand:
        (left, right), builder = node.operands, cx.builder
        if len(left.shape) > 2 or all(map(cx.is_batched, node.operands)):
            return matmul(builder, cx.stacked(left), cx.stacked(right))
        if cx.is_batched(left):
            return _rows_times(builder, cx.stacked(left), right)
        swapped = (transposed(builder, operand) for operand in (cx.stacked(right), left))
        return transposed(builder, _rows_times(builder, *swapped))


def _rows_times(builder: Builder, stack: Operand, matrix: Operand) -> Operand:
    """A stack of matrices times one matrix, as a single product."""
    count, rows, inner = stack.shape
    if rows == 1:
        batch, column = identity_index(2)
        flat = view(builder, stack, (batch, ZERO, column), (count, inner))
    else:
        flat = reshape(builder, stack, (count * rows, inner))
    return reshape(builder, matmul(builder, flat, matrix), (count, rows, matrix.shape[1]))


def transposed(builder: Builder, matrices: Operand) -> Operand:
    (*batch, i, j), (*lead, m, n) = identity_index(len(matrices.shape)), matrices.shape
    return view(builder, matrices, (*batch, j, i), (*lead, n, m))


def _product_type(left: Operand, right: Operand) -> Type:
    return Type(left.dtype, (*left.shape[:-1], right.shape[-1]))


def multiply_and_sum(builder: Builder, left: Operand, right: Operand) -> Operand:
    """The product as fusible ops."""
    shape = (*left.shape, right.shape[-1])
    *batch, i, k, j = identity_index(len(shape))
    pair = view(builder, left, (*batch, i, k), shape), view(builder, right, (*batch, k, j), shape)
    return reduce(builder, "add", ufunc(builder, "multiply", *pair), [len(shape) - 2])


def matmul(builder: Builder, left: Operand, right: Operand) -> Operand:
    return builder.emit(MatMul(), [left, right], _product_type(left, right))
