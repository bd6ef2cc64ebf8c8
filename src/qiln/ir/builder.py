"""Builds regions node by node, reusing equal nodes that are already in scope."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from qiln.ir.errors import NOWHERE, Location
from qiln.ir.facts import Facts
from qiln.ir.nodes import Node, Op, Region
from qiln.ir.sizes import Size
from qiln.ir.values import Operand, Type, Var


class Block:
    """A region under construction. `known` has the results of its shareable nodes."""

    def __init__(self, parent: Block | None = None) -> None:
        self.parent = parent
        self.nodes: list[Node] = []
        self.facts: Facts = Facts(parent.facts if parent else None)
        self.known: dict[Hashable, tuple[Var, ...]] = {}

    def region(self, params: Sequence[Var], results: Sequence[Operand]) -> Region:
        return Region(params, self.nodes, results)


def _key(node: Node) -> Hashable:
    """What two nodes have in common if one can stand for the other.

    It is looked up in each enclosing block. A frozen set keeps its hash, which a tuple does not.
    """
    types = [result.type for result in node.results]
    return frozenset([(node.op, node.operands, node.sizes, *types)])


class Builder:
    """Appends nodes to its current block."""

    def __init__(self, location: Location = NOWHERE) -> None:
        self.block = Block()
        self.location = location

    @property
    def facts(self) -> Facts:
        return self.block.facts

    def here(self) -> Location:
        """The source line that new nodes get."""
        return self.location

    @contextmanager
    def inside(self, block: Block | None = None) -> Iterator[Block]:
        """Build in `block` for a while, or in a new one nested in the current block."""
        outer = self.block
        self.block = block or Block(outer)
        try:
            yield self.block
        finally:
            self.block = outer

    def add(self, node: Node) -> tuple[Var, ...]:
        """Append `node` and return its results, or return those of an equal node in scope."""
        if node.op.shareable(node):
            key = _key(node)
            # Values of the enclosing blocks are in scope too.
            block: Block | None = self.block
            while block is not None:
                if (results := block.known.get(key)) is not None:
                    return results
                block = block.parent
            self.block.known[key] = node.results
        self.block.nodes.append(node)
        return node.results

    def keep(self, node: Node) -> None:
        """Append a node whose results are already in use, so that no equal one can stand in."""
        if node.op.shareable(node):
            self.block.known.setdefault(_key(node), node.results)
        self.block.nodes.append(node)

    def emit(
        self, op: Op, operands: Sequence[Operand], type: Type, sizes: Sequence[Size] = ()
    ) -> Var:
        """Add a node that has one result and no regions."""
        return self.add(Node(op, operands, (Var(type),), sizes, (), self.here()))[0]

    def emit_several(
        self, op: Op, operands: Sequence[Operand], types: Sequence[Type], sizes: Sequence[Size] = ()
    ) -> tuple[Var, ...]:
        """Add a node that has any number of results and no regions."""
        return self.add(Node(op, operands, list(map(Var, types)), sizes, (), self.here()))
