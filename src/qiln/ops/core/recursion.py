"""A function that calls itself. It is defined where it is first called, and may use outer values.

%r: i64 = recursion<label=0> %n
  (%k: i64) {
    ...
    %a: i64 = recur<label=0> %smaller
    ...
  }
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qiln.ir import Effect, Evaluator, Failure, Node, Op, frozen
from qiln.ops.core.boundaries import Boundary, ControlFlow
from qiln.ops.core.control_flow import verify_binding

TOO_DEEP = Failure(RecursionError, "maximum recursion depth exceeded")


@frozen
class Call(ControlFlow):
    """The base of both ops. The operands are the arguments of the function with this label."""

    effects = Effect.RAISES
    unique = True
    label: int

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return cx.call(self.label, node.regions, values)


class Recursion(Call):
    """Defines the function as its region, and calls it."""

    name = "recursion"

    def boundary(self, node: Node) -> Boundary:
        return Boundary(node.results, [node.body.results], node.operands, node.body.params)

    def verify(self, node: Node) -> None:
        body = node.body
        verify_binding(body.params, node.operands, "arguments")
        verify_binding(node.results, body.results, "yielded values")
        # Only this node knows the function's types, so it checks the calls inside it.
        for inner in body.walk():
            if inner.op == Recur(self.label):
                verify_binding(body.params, inner.operands, "arguments of a recursive call")
                verify_binding(node.results, inner.results, "results of a recursive call")


class Recur(Call):
    """Calls the `recursion` around it that has its label."""

    name = "recur"
    nested = False

    def belongs(self, around: Sequence[Op]) -> bool:
        return Recursion(self.label) in around

    def verify(self, node: Node) -> None:
        """The `recursion` checks its types."""


class Boundaries:
    """Boundaries for nodes that are visited in program order, with each `recur` resolved.

    On its own, a `recur` has no region, so its boundary shows no values crossing.
    """

    def __init__(self) -> None:
        self._functions: dict[int, Node] = {}

    def of(self, node: Node) -> Boundary:
        op = node.op
        assert isinstance(op, ControlFlow)
        if isinstance(op, Recursion):
            self._functions[op.label] = node
        elif isinstance(op, Recur) and (function := self._functions.get(op.label)):
            # Every call gives what the outermost one does, so they all need the same results.
            return Boundary(node.results, [function.results], node.operands, function.body.params)
        return op.boundary(node)


def outer_calls(node: Node) -> set[int]:
    """The labels of the enclosing functions that the node calls, at any depth."""
    if isinstance(node.op, Recur):
        return {node.op.label}
    # Every call has an effect, so nodes without one need no search.
    inside = (inner for region in node.regions for inner in region.nodes if inner.effects)
    labels = set[int]().union(*map(outer_calls, inside))
    return labels - {node.op.label} if isinstance(node.op, Recursion) else labels
