"""Ops that steer differentiation: stopped gradients, checkpoints and users' own rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from qiln import ir
from qiln.ir import INT64, Builder, Const, Evaluator, Node, Operand, Var, require
from qiln.ops import core
from qiln.ops.array.indexing import Cast
from qiln.ops.core import Batch, Batchable, Composite, Cotangents, Differentiable, Linear

NO_FORWARD_MODE = "can't apply forward-mode autodiff (jvp) to a custom_vjp function"


class StopGradient(Composite, Differentiable, Batchable):
    """Its operand, with a derivative of zero."""

    name = "stop_gradient"
    takes_objects = is_flat = True

    def verify(self, node: Node) -> None:
        require([o.type for o in node.operands] == [node.result.type], "it passes a value on")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return node.operands

    def batch(self, cx: Batch, node: Node) -> Operand:
        source = cx.stacked(node.operands[0])
        return cx.builder.emit(self, [source], source.type)


class Checkpoint(core.Branch):
    """A branch with one arm. Reverse mode runs the arm again, and so saves nothing from it."""

    name = "checkpoint"


class Barrier(Cast):
    """Its operand as a new value, so that passes do not merge a recomputation with the original."""

    name = "barrier"
    unique = True


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Forbidden(Composite):
    """Does nothing, but it is an error to differentiate anything that its operands depend on."""

    name = "forbidden"
    takes_objects = True
    effects = ir.Effect.RAISES
    reason: str

    def verify(self, node: Node) -> None:
        require(not node.results, "it gives nothing")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return []

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        return []


def checkpointed(builder: Builder, body: Callable[[], Operand]) -> Operand:
    with builder.inside() as block:
        region = block.region((), [body()])
    result = Var(region.results[0].type)
    builder.keep(Node(Checkpoint(), [Const(0, INT64)], [result], (), [region], builder.here()))
    return result
