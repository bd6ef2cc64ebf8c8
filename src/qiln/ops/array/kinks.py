"""Ops that define the derivative at singular points, where the chain rule alone would fail."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.ir import Builder, DType, Evaluator, Node, Operand, require
from qiln.ops.array.elementwise import Elementwise, ufunc
from qiln.ops.core import Composite, Differentiable, Tangent, Tangents


class Magnitude(Composite, Elementwise):
    """The square root of a sum of squares. At zero its slope is 0, and its curvature is NaN."""

    name = "magnitude"

    def verify(self, node: Node) -> None:
        require([o.type for o in node.operands] == [node.result.type], "it keeps the type")
        require(node.result.dtype.kind == "f", "it takes real numbers")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return np.sqrt(values[0])

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return [ufunc(builder, "sqrt", *node.operands)]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return False

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        root, tangent = cx.term(node.result), cx.term(cx.dense(tangents[0], node.result))
        return [(tangent * root.equal(0).where(0, 0.5 / root).kink(root)).operand]


class Kink(Composite, Elementwise):
    """Its first operand, whose derivative is NaN wherever the second is zero and may change."""

    name = "kink"

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.operands) == 2, "it takes two operands")
        require(node.operands[0].type == node.result.type, "it passes a value on")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return values[0]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return node.operands[:1]

    def is_linear(self, node: Node, linear: Sequence[bool]) -> bool:
        return False

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        own, moved = tangents
        if moved is None:
            return [own]
        at_kink, elsewhere = cx.term(node.operands[1]).equal(0), cx.dense(own, node.result)
        # Multiplying by NaN keeps the result linear in the tangent, so it can be transposed.
        undefined = (cx.term(moved) * math.nan).astype(node.result.dtype)
        return [at_kink.where(undefined, cx.term(elsewhere)).operand]


class WithDerivative(Composite, Differentiable):
    """Passes on its operands after the first, but differentiates them as functions of that one."""

    def verify(self, node: Node) -> None:
        given = [operand.type for operand in node.operands[1:]]
        require(given == [result.type for result in node.results], "it passes values on")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values[1:]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return node.operands[1:]


class Pseudoinverse(WithDerivative):
    """`p` of the operands `a, p`. It is smooth where singular values repeat."""

    name = "pseudoinverse"

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        a, p = cx.term(node.operands[0]), cx.term(node.result)
        da = cx.term(cx.dense(tangents[0], a.operand))
        # Golub and Pereyra's formula, which holds while the rank of `a` stays the same.
        left, right = p @ p.H @ da.H, da.H @ p.H @ p
        return [(left + right - (left @ a + p @ da) @ p - p @ (a @ right)).operand]
