"""The two optional rules of an op: fusing into a kernel, and lowering to simpler ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from qiln.ir import Builder, Node, Op, Operand, Shape


class Elements(Protocol):
    """What an element rule may ask of the kernel that is being built."""

    builder: Builder

    def at(self, operand: Operand, position: Shape) -> Operand:
        """The scalar at `position`. A scalar operand is the same everywhere."""


@dataclass(frozen=True)
class Fusible(Op):
    """An op whose result can be computed one element at a time."""

    def cost(self, node: Node) -> int:
        """Rough work per element, where an addition is 1."""
        return 1

    def reads(self, node: Node, operand: int) -> Shape | None:
        """Where element `($0, $1, ...)` reads this operand. None if that depends on data."""
        raise NotImplementedError

    def element(self, cx: Elements, node: Node, position: Shape) -> Operand:
        raise NotImplementedError


@dataclass(frozen=True)
class Composite(Op):
    """An op that the back end need not know, because it can be written with others."""

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand] | None:
        """Emit the replacement and return its results, or return None to keep the node."""
        raise NotImplementedError
