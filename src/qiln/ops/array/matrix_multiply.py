"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import BOOL, Builder, Evaluator, Node, Operand, Type, frozen, identity_index, require
from qiln.ops.array.elementwise import (
    IsStructuralZero,
    is_structural_zero,
    negative_zero,
    select,
    ufunc,
)
from qiln.ops.array.indexing import reshape, view
from qiln.ops.array.reductions import reduce
from qiln.ops.core import Batch, Batchable, Composite, Cotangents, Linear, Tangent, Tangents

_SMALL_PRODUCT = 512
"""Up to this many multiplications, a call to BLAS costs more than it saves."""


@frozen
class MatMul(Composite, Linear, Batchable):
    """`[..., m, k] @ [..., k, n]`, with equal leading axes.

    A large inexact product is left to the back end. Any other is lowered.

    The structural zeros of the operand at position `sparse` add nothing, even times inf or NaN. If
    it `encodes`, a whole row or column of them gives structural zeros, and all other zeros are
    +0.0.

    A real product that is `tiled` never runs in BLAS. So it can be stopped, and its result does not
    depend on the number of threads. It stands for a loop: unless it is `sparse`, a sum whose terms
    are all -0.0 is -0.0.
    """

    name = "matmul"
    sparse: int | None = None
    encodes: bool = False
    tiled: bool = False

    @property
    def keeps_sign(self) -> bool:
        return self.tiled and self.sparse is None

    def attributes(self) -> dict[str, Any]:
        own = {} if self.sparse is None else {"sparse": self.sparse, "encodes": self.encodes}
        return own | ({"tiled": True} if self.tiled else {})

    def emit(self, builder: Builder, left: Operand, right: Operand) -> Operand:
        return builder.emit(self, [left, right], _product_type(left, right))

    def as_sum(self, builder: Builder, left: Operand, right: Operand) -> Operand:
        """The product as fusible ops."""
        shape = (*left.shape, right.shape[-1])
        *batch, i, k, j = identity_index(len(shape))
        a, b = (
            view(builder, left, (*batch, i, k), shape),
            view(builder, right, (*batch, k, j), shape),
        )
        terms = ufunc(builder, "multiply", a, b)
        inner, zero = [len(shape) - 2], ir.Const(0, left.dtype)
        if self.sparse is None:
            return reduce(builder, "add", terms, inner)
        is_zero = is_structural_zero(builder, a if self.sparse == 0 else b)
        total = reduce(builder, "add", select(builder, is_zero, zero, terms), inner)
        if not self.encodes:
            return total
        all_zero = reduce(builder, "bitwise_and", is_zero, inner)
        total = ufunc(builder, "add", total, zero)  # This turns -0.0 into +0.0.
        return select(builder, all_zero, negative_zero(zero.dtype), total)

    def verify(self, node: Node) -> None:
        left, right = node.operands
        require(len(left.shape) == len(right.shape) >= 2, "operands are matrices of one rank")
        require(left.dtype == right.dtype, "operands have one dtype")
        require(left.shape[:-2] == right.shape[:-2], "the leading axes agree")
        require(left.shape[-1] == right.shape[-2], "the inner axes agree")
        require(node.result.type == _product_type(left, right), "the result's type is wrong")
        is_possible = self.sparse in (0, 1) and ir.is_inexact(left)
        require(self.sparse is None or is_possible, "only an inexact operand can be sparse")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        result = np.matmul(*values)
        if self.keeps_sign and result.dtype.kind == "f":
            signs = np.matmul(*(np.copysign(1.0, each, dtype=float) for each in values))
            is_negative = (signs == -values[0].shape[-1]) & (signs < 0)
            return [np.where(is_negative, -abs(result), result + 0)]
        if self.sparse is None:
            return [result]
        pair = values[0][..., None], values[1][..., None, :, :]
        is_zero = IsStructuralZero().apply(BOOL, pair[self.sparse])
        # A NaN may come from a structural zero times inf, so sum again without those terms.
        if np.isnan(result).any():
            result = np.where(is_zero, 0, pair[0] * pair[1]).sum(-2)
        zero = negative_zero(result.dtype).value
        return [np.where(is_zero.all(-2), zero, result + 0) if self.encodes else result]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand] | None:
        left, right = node.operands
        m, n = node.result.shape[-2:]
        work = ir.product([m, n, left.shape[-1]]).constant
        # A dot product, an outer product or a tiny one becomes a kernel, which can fuse with its
        # neighbours.
        small = m == n == 1 or left.shape[-1] == 1 or (work is not None and work <= _SMALL_PRODUCT)
        stays = not small and left.dtype.kind in "fc"
        return None if stays else [self.as_sum(builder, left, right)]

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        (left, right), builder = node.operands, cx.builder
        if self.sparse is not None:
            tangents = _sparse_tangents(cx, node, self.sparse, tangents)
        # The product rule, without the terms whose tangent is zero.
        pairs = (tangents[0], right), (left, tangents[1])
        first, *others = (matmul(builder, a, b) for a, b in pairs if a and b)
        return [ufunc(builder, "add", first, *others) if others else first]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return not all(linear)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (left, right), (cotangent,), builder = node.operands, cotangents, cx.builder
        if cx.is_linear(left):
            cx.add(left, matmul(builder, cotangent, transposed(builder, right)))
        else:
            cx.add(right, matmul(builder, transposed(builder, left), cotangent))

    def batch(self, cx: Batch, node: Node) -> Operand:
        (left, right), builder = node.operands, cx.builder
        # If only one matrix is batched, a single large product can replace a stack of small ones.
        if len(left.shape) > 2 or all(map(cx.is_batched, node.operands)):
            return self.emit(builder, cx.stacked(left), cx.stacked(right))
        if cx.is_batched(left):
            return _rows_times(builder, cx.stacked(left), right, self)
        # Only the right operand is batched, and `a @ b` is `(b.T @ a.T).T`.
        stack, matrix = (transposed(builder, operand) for operand in (cx.stacked(right), left))
        swapped = self if self.sparse is None else replace(self, sparse=1 - self.sparse)
        return transposed(builder, _rows_times(builder, stack, matrix, swapped))


class MatVecPair(Composite):
    """Two matrices, each times a column. With no fourth operand, that is the first result.

    If the two are the same memory, either way round, the back end reads it only once.
    """

    name = "matvec_pair"

    def emit(self, builder: Builder, *operands: Operand) -> Sequence[Operand]:
        types = [Type(matrix.dtype, (matrix.shape[0], ir.ONE)) for matrix in operands[::2]]
        return builder.emit_several(self, operands, types)

    def verify(self, node: Node) -> None:
        require(len(node.operands) in (3, 4) and len(node.results) == 2, "it has two products")
        factors, dtype = [*node.operands, node.results[0]], node.results[0].dtype
        require(dtype.kind == "f" and all(f.dtype == dtype for f in factors), "all are real")
        for matrix, column, result in zip(factors[::2], factors[1::2], node.results, strict=False):
            require(len(matrix.shape) == 2, "it takes matrices")
            require(column.shape == (matrix.shape[1], ir.ONE), "the inner axes agree")
            require(result.type == _product_type(matrix, column), "the result's type is wrong")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        first = values[0] @ values[1]
        return [first, values[2] @ (*values, first)[3]]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        first = matmul(builder, *node.operands[:2])
        return [first, matmul(builder, *(*node.operands, first)[2:4])]


def _sparse_tangents(
    cx: Tangents, node: Node, k: int, tangents: Sequence[Tangent]
) -> tuple[Tangent, ...]:
    """The tangents, set to zero where they cannot affect the product.

    That is at the structural zeros of operand `k`, and at those rows or columns of the other
    operand that meet only such zeros.
    """
    mask = cx.term(is_structural_zero(cx.builder, node.operands[k]))
    rank, other = len(mask.shape), node.operands[1 - k]
    unused = mask.reduce("bitwise_and", rank - 2 + k).repeated([rank - 1 - k], other.shape)
    pairs = zip((unused, mask) if k else (mask, unused), tangents, strict=True)
    return tuple(tangent and zero.where(0, cx.term(tangent)).operand for zero, tangent in pairs)


def _rows_times(builder: Builder, stack: Operand, matrix: Operand, op: MatMul) -> Operand:
    """A stack of matrices times one matrix, as a single product."""
    count, rows, inner = stack.shape
    if rows == 1:
        batch, column = identity_index(2)
        flat = view(builder, stack, (batch, ir.ZERO, column), (count, inner))
    else:
        flat = reshape(builder, stack, (count * rows, inner))
    return reshape(builder, op.emit(builder, flat, matrix), (count, rows, matrix.shape[1]))


def transposed(builder: Builder, matrices: Operand) -> Operand:
    (*batch, i, j), (*lead, m, n) = identity_index(len(matrices.shape)), matrices.shape
    return view(builder, matrices, (*batch, j, i), (*lead, n, m))


def _product_type(left: Operand, right: Operand) -> Type:
    return Type(left.dtype, (*left.shape[:-1], right.shape[-1]))


def matmul(builder: Builder, left: Operand, right: Operand) -> Operand:
    return MatMul().emit(builder, left, right)
