"""Lets a transformation take the nodes of a call out of the trace, and put others in.

The call is traced where it stands, so its effects and writes are those of a plain call. A `Span`
marks where it starts. The transformation then replaces the span's nodes with others that define
the same variables, so the traced values that the call returned stay valid.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from qiln import ops
from qiln.api.core.pytrees import operand_of
from qiln.ir import Builder, Cloning, Node, Op, Operand, Region, Var
from qiln.numpy.base import new_array
from qiln.trace import core
from qiln.trace.core import current


def stand_in(like: Any, var: Operand) -> Any:
    """A traced value for the operand, with the Python type and the memory order of `like`."""
    if not isinstance(like, core.Array):
        return core.Scalar(var, core.is_weak(like))
    if isinstance(like, core.ForeignArray):
        return like.of(var)
    if core.is_c_ordered(like):
        return new_array(var)
    return core.held_in_c_order(var, core.known_order(like))


def marked(value: Any) -> Var:
    """A new variable for the value, so that its uses can be told from other uses of the value."""
    operand = operand_of(value)
    var = Var(operand.type)
    ops.define(current(), var, operand)
    return var


def scratch_builder() -> Builder:
    """A builder outside the trace, for nodes that are then given to `splice`."""
    return Builder(current().location)


def splice(nodes: Iterable[Node]) -> None:
    """Append finished nodes to the trace's current block, keeping their result variables."""
    for node in nodes:
        current().keep(node)


class Span:
    """The nodes that the current block gets from now on."""

    def __init__(self) -> None:
        self.block = current().block
        self.start = len(self.block.nodes)

    @property
    def nodes(self) -> list[Node]:
        return self.block.nodes[self.start :]

    def replace(self, nodes: Iterable[Node]) -> None:
        del self.block.nodes[self.start :]
        splice(nodes)

    def enclose(self, op: Op, operands: Sequence[Operand]) -> None:
        """Move the nodes into the region of one new node, whose results are all they define."""
        results = [var for node in self.nodes for var in node.results]
        region = Cloning().region(Region((), self.nodes, results))
        self.replace([Node(op, operands, results, (), [region], current().location)])
