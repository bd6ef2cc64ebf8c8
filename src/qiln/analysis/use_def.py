"""Look-ups between values and the nodes that define or use them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from qiln import ops
from qiln.ir import Atom, Node, Operand, Region, Size, Var


def definitions(nodes: Iterable[Node]) -> dict[Operand, Node]:
    """The node that defines each result of these nodes."""
    return {result: node for node in nodes for result in node.results}


def defined_in(region: Region) -> set[Var]:
    """The parameters and results in a region, at any depth."""
    return region.defines.union(*(r.defines for node in region.walk() for r in node.regions))


def by_age(variables: Iterable[Var]) -> list[Var]:
    """The oldest first. A set's own order depends on addresses, and must not reach the output."""
    return sorted(variables, key=lambda var: var.key)


def leaves_of(sizes: Iterable[Size]) -> set[Atom]:
    """The values and axes that any of the sizes mentions."""
    return {leaf for size in sizes for leaf in size.leaves}


def calls_any(node: Node, labels: Collection[int]) -> bool:
    """Whether the node calls one of these recursive functions around it, at any depth."""
    return bool(labels) and not ops.outer_calls(node).isdisjoint(labels)
