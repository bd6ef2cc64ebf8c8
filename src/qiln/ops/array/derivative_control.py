"""Ops that steer differentiation: stopped gradients, checkpoints and users' own rules.

`magnitude` and `kink` define the derivative at singular points, where the chain rule would fail.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln import ir
from qiln.ir import INT64, Builder, Const, DType, Evaluator, Node, Operand, Var, frozen, require
from qiln.ops import core
from qiln.ops.array.elementwise import Elementwise, ufunc
from qiln.ops.array.indexing import Cast
from qiln.ops.core import (
    Batchable,
    Composite,
    Cotangents,
    Differentiable,
    Linear,
    Tangent,
    Tangents,
)

NO_FORWARD_MODE = "can't apply forward-mode autodiff (jvp) to a custom_vjp function"


class PassThrough(Composite):
    """An op that matters only to differentiation. Its results are the operands in `passed`."""

    passed = slice(None)

    def verify(self, node: Node) -> None:
        given = [operand.type for operand in node.operands[self.passed]]
        require(given == [result.type for result in node.results], "it passes values on")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values[self.passed]

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return node.operands[self.passed]


class StopGradient(PassThrough, Differentiable, Batchable):
    """Its operand, with a derivative of zero."""

    name = "stop_gradient"
    takes_objects = is_flat = True

    def verify(self, node: Node) -> None:
        require([o.type for o in node.operands] == [node.result.type], "it passes a value on")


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


class Kink(Elementwise, PassThrough):
    """Its first operand, whose derivative is NaN wherever the second is zero and may change."""

    name = "kink"
    passed = slice(1)

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.operands) == 2, "it takes two operands")
        require(node.operands[0].type == node.result.type, "it passes a value on")

    def apply(self, dtype: DType, *values: Any) -> Any:
        return values[0]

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


@frozen
class Checkpoint(core.Branch):
    """A branch with one arm, which reverse mode computes again.

    All that it saves from the arm are the results of the kinds of node in `saves`.
    """

    name = "checkpoint"
    saves: tuple[str, ...] = ()

    def attributes(self) -> dict[str, Any]:
        return super().attributes() if self.saves else {}


@frozen
class Named(PassThrough, Linear, Batchable):
    """Its operand, with a label by which a checkpoint may save it."""

    name = "named"
    label: str

    def jvp(self, cx: Tangents, node: Node, *tangents: Tangent) -> Sequence[Tangent] | None:
        return tangents

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        cx.add(node.operands[0], cotangents[0])


class Barrier(Cast):
    """Its operand as a new value, so that passes do not merge a recomputation with the original."""

    name = "barrier"
    unique = True


@frozen
class Custom(Composite):
    """Runs its first region, which uses the operands.

    The second, if there is one, is the user's derivative rule. It takes the tangents of the inexact
    operands, and yields the results and then the tangents of the inexact ones.

    This is no `RegionOp`: the rule belongs to the body as a whole, so no pass may drop a result.
    """

    name = "custom"
    nested = takes_objects = True
    label: str

    def verify(self, node: Node) -> None:
        body, *rules = node.regions
        require(not body.params and len(rules) < 2, "it has a body and at most one rule")
        core.verify_binding(node.results, body.results, "yielded values")
        for rule in rules:
            wanted = [operand.type for operand in node.operands if ir.is_inexact(operand)]
            require([param.type for param in rule.params] == wanted, "the rule takes tangents")
            values, tangents = rule.results[: len(node.results)], rule.results[len(node.results) :]
            core.verify_binding(node.results, values, "values that the rule yields")
            wanted = [value.type for value in values if ir.is_inexact(value)]
            require([tangent.type for tangent in tangents] == wanted, "the rule gives tangents")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return cx.run(node.regions[0], [])

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return ir.Cloning().inline(builder, node.regions[0])


class CustomLinear(Linear):
    """A linear map that is known only by its transpose, which is its region.

    This is no `RegionOp`: the region runs backwards, from the results to the operands.
    """

    name = "custom_linear"
    nested = True

    def verify(self, node: Node) -> None:
        (transpose,) = node.regions
        pairs = (transpose.params, node.results), (transpose.results, node.operands)
        for inside, outside in pairs:
            require([v.type for v in inside] == [v.type for v in outside], "it is no transpose")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        raise TypeError(NO_FORWARD_MODE)

    def transpose(self, cx: Cotangents, node: Node, *cotangents: Operand) -> None:
        (transpose,) = node.regions
        results = ir.Cloning(transpose.params, cotangents).inline(cx.builder, transpose)
        for operand, cotangent in zip(node.operands, results, strict=True):
            cx.add(operand, cotangent)


@frozen
class Forbidden(PassThrough):
    """Does nothing, but it is an error to differentiate anything that its operands depend on."""

    name = "forbidden"
    takes_objects = True
    effects = ir.Effect.RAISES
    passed = slice(0)
    reason: str


def checkpointed(builder: Builder, body: Callable[[], Operand]) -> Operand:
    with builder.inside() as block:
        region = block.region((), [body()])
    result = Var(region.results[0].type)
    builder.keep(Node(Checkpoint(), [Const(0, INT64)], [result], (), [region], builder.here()))
    return result
