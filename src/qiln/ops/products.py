"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import Builder, Evaluator, Node, Operand, Shape, Type, identity_index, product, require
from qiln.ops.base import Composite
from qiln.ops.control import for_each
from qiln.ops.create import empty
from qiln.ops.elementwise import ufunc
from qiln.ops.indexing import update, view
from qiln.ops.reductions import reduce

_SMALL_PRODUCT = 512
"""Up to this many multiplications, a call to BLAS costs more than it saves."""


@dataclass(frozen=True)
class MatMul(Composite):
    """`[..., m, k] @ [..., k, n]` with equal leading axes. Only large float matrices stay."""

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
        small = m == n == 1 or (work is not None and work <= _SMALL_PRODUCT)
        if small or left.dtype.kind not in "fc":
            return [multiply_and_sum(builder, left, right)]
        if not batch:
            return None

        def one_matrix(position: Shape, result: Operand) -> Sequence[Operand]:
            index = (*position, *identity_index(2))
            pair = (view(builder, operand, index, operand.shape[-2:]) for operand in node.operands)
            return [update(builder, result, index, matmul(builder, *pair))]

        return for_each(builder, tuple(batch), [empty(builder, *node.result.type)], one_matrix)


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
