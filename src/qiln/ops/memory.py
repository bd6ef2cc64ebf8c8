"""Ops that say who holds an array's memory. Only bufferization emits them.

After it, every array is either *counted* (it holds one reference to its buffer, and exactly one
node consumes it) or *borrowed* (a view, a constant, or a parameter that is only read).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qiln.ir import Effect, Evaluator, Node, Op, require


@dataclass(frozen=True)
class Transfer(Op):
    """The rules of an op whose result has its operand's value."""

    effects = Effect.MEMORY

    def shareable(self, node: Node) -> bool:
        return False

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.shape and source.type == node.result.type, "it passes an array on")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return values


@dataclass(frozen=True)
class Share(Transfer):
    """A new counted reference to the operand's buffer."""

    name = "share"


@dataclass(frozen=True)
class Own(Transfer):
    """Consumes a counted array, and gives one that nobody else sees. Copies only if it must."""

    name = "own"


@dataclass(frozen=True)
class Clone(Transfer):
    """A counted, C-ordered copy of the operand."""

    name = "clone"


@dataclass(frozen=True)
class Release(Op):
    """Consumes a counted array."""

    name = "release"
    effects = Effect.MEMORY

    def shareable(self, node: Node) -> bool:
        return False

    def verify(self, node: Node) -> None:
        (source,) = node.operands
        require(source.shape and not node.results, "it takes an array and gives nothing")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        return []
