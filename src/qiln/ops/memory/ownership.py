"""Ops that say who holds an array's memory. Only bufferization emits them.

After it, every array is either *counted* (it holds one reference to its buffer, and exactly one
node consumes it) or *borrowed* (a view, a constant, or a parameter that is only read).
Python objects are counted in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qiln.ir import Effect, Evaluator, Node, Op, is_object, require


class Transfer(Op):
    """The base of the ops whose result has the same value as their operand."""

    effects = Effect.MEMORY
    unique = True

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.shape or is_object(source), "it passes an array or an object on")
        require(source.type == node.result.type, "it keeps the type")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values


class Share(Transfer):
    """A new counted reference to the operand's buffer."""

    name = "share"
    takes_objects = True


class Own(Transfer):
    """Consumes a counted array, and gives one with no other reference. Copies only if it must."""

    name = "own"


class Clone(Transfer):
    """A counted, C-ordered copy of the operand."""

    name = "clone"


@dataclass(frozen=True)
class Release(Op):
    """Consumes a counted array or object."""

    name = "release"
    takes_objects = True
    effects = Effect.MEMORY
    unique = True
    on_stack: bool = False
    """The array was made in this iteration, and needs no memory that outlasts it."""

    def attributes(self) -> dict[str, Any]:
        return {"on_stack": True} if self.on_stack else {}

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.shape or is_object(source), "it takes an array or an object")
        require(not node.results, "it gives nothing")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return []
