"""Ops for structural zeros, which `transforms/sparsity.py` explains."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qiln.ir import (
    BOOL,
    Builder,
    Const,
    DType,
    Evaluator,
    Node,
    Operand,
    Type,
    identity_index,
    require,
)
from qiln.ops.base import (
    Batch,
    Batchable,
    Composite,
    Differentiable,
    Tangent,
    Tangents,
    batched_type,
)
from qiln.ops.control import branch
from qiln.ops.elementwise import Elementwise, select, ufunc
from qiln.ops.indexing import view
from qiln.ops.reductions import reduce


def negative_zero(dtype: DType) -> Const:
    """The one number that leaves every other unchanged when it is added, +0.0 included."""
    return Const(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0, dtype)


@dataclass(frozen=True)
class IsStructuralZero(Composite, Elementwise):
    """Whether an element of a tangent or a cotangent is -0.0, in both parts if it is complex."""

    name = "is_structural_zero"

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.dtype.kind in "fc", "it takes inexact numbers")
        require(node.result.type == (BOOL, source.shape), "it gives a boolean for each")

    def apply(self, dtype: DType, *values: Any) -> Any:
        (x,) = values
        return (x == 0) & np.signbit(x.real) & (np.signbit(x.imag) | np.isrealobj(x))

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        (x,) = node.operands
        if x.dtype.kind == "c":
            parts = (ufunc(builder, part, x) for part in ("real", "imag"))
            tests: list[Operand] = [builder.emit(self, [part], node.result.type) for part in parts]
        else:
            zero, sign = Const(0, x.dtype), ufunc(builder, "copysign", Const(1, x.dtype), x)
            tests = [ufunc(builder, "equal", x, zero), ufunc(builder, "less", sign, zero)]
        return [ufunc(builder, "bitwise_and", *tests)]


@dataclass(frozen=True)
class MaskProduct(Composite, Differentiable, Batchable):
    """Of the operands `product, left, right, mask`, it gives the matrix product without the terms
    of the masked elements of one factor: `left` if `side` is 0, and else `right`.

    Those elements are zeros, so `product` is right already unless it holds a NaN.
    """

    name = "mask_product"
    side: int

    def verify(self, node: Node) -> None:
        product, left, right, mask = node.operands
        require(self.side in (0, 1), "the side is 0 or 1")
        require(product.type == node.result.type, "it keeps the product's type")
        require(product.shape == (*left.shape[:-1], *right.shape[-1:]), "the factors fit")
        require(mask.type == (BOOL, (left, right)[self.side].shape), "the mask fits its factor")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        product, left, right, mask = values
        if not np.isnan(product).any():
            return [product]
        masked = mask[..., None, :, :] if self.side else mask[..., None]
        return [np.where(masked, 0, left[..., None] * right[..., None, :, :]).sum(-2)]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        product, left, right, mask = node.operands
        shape = (*left.shape, right.shape[-1])
        *batch, i, k, j = identity_index(len(shape))
        indices = (*batch, i, k), (*batch, k, j)

        def term_by_term() -> list[Operand]:
            pair = view(builder, left, indices[0], shape), view(builder, right, indices[1], shape)
            masked, zero = view(builder, mask, indices[self.side], shape), Const(0, left.dtype)
            terms = select(builder, masked, zero, ufunc(builder, "multiply", *pair))
            return [reduce(builder, "add", terms, [len(shape) - 2])]

        is_nan = ufunc(builder, "not_equal", product, product)
        has_nan = reduce(builder, "bitwise_or", is_nan, range(len(product.shape)))
        return branch(builder, has_nan, term_by_term, lambda: [product])

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        k, terms = self.side, []
        *factors, mask = map(cx.term, node.operands[1:])
        # Where the masked factor has a whole row or column of zeros, the other's tangent is unused.
        rank, other = len(mask.shape), factors[1 - k]
        unused = mask.reduce("bitwise_and", rank - 2 + k).repeated([rank - 1 - k], other.shape)
        for j, tangent in enumerate(tangents[1:3]):
            if tangent:
                pair = list(factors)
                pair[j] = (mask if j == k else unused).where(0, cx.term(tangent))
                terms.append(pair[0] @ pair[1])
        return [sum(terms[1:], terms[0]).operand if terms else None]

    def batch(self, cx: Batch, node: Node) -> Operand:
        return cx.builder.emit(self, list(map(cx.stacked, node.operands)), batched_type(cx, node))


def is_structural_zero(builder: Builder, value: Operand) -> Operand:
    return builder.emit(IsStructuralZero(), [value], Type(BOOL, value.shape))
