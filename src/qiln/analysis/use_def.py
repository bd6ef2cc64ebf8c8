"""Look-ups between values and the nodes that define or use them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from qiln import ops
from qiln.ir import Atom, Compound, Node, Operand, Region, Size, Var

_MAX_DEGREE, _MAX_ATOMS = 4, 48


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


def _atom_count(size: Size) -> int:
    atoms = [atom for monomial, _ in size.terms for atom in monomial]
    parts = (part for atom in atoms if isinstance(atom, Compound) for part in atom.parts)
    return len(atoms) + sum(map(_atom_count, parts))


def is_bulky(size: Size) -> bool:
    """Whether to stop expanding it. Each `x = x*x + c` would double its degree."""
    terms = size.terms
    return bool(terms) and (len(terms[0][0]) > _MAX_DEGREE or _atom_count(size) > _MAX_ATOMS)


def expand(size: Size, formulas_for: Callable[[Size], Mapping[Atom, Size]]) -> Size:
    """Substitute formulas for its values again and again, but not so far that it gets bulky."""
    while (formulas := formulas_for(size)) and not is_bulky(longer := size.substitute(formulas)):
        size = longer
    return size


def written_out(
    size: Size,
    definitions: Mapping[Operand, Node],
    is_wanted: Callable[[Size], bool] = lambda formula: True,
) -> Size:
    """The size with the results of `size` nodes replaced by what they compute."""

    def formulas_for(size: Size) -> dict[Atom, Size]:
        makers = ((leaf, definitions.get(leaf)) for leaf in size.leaves if isinstance(leaf, Var))
        return {
            leaf: node.sizes[0]
            for leaf, node in makers
            if node and isinstance(node.op, ops.SizeOf) and is_wanted(node.sizes[0])
        }

    return expand(size, formulas_for)


def calls_any(node: Node, labels: Collection[int]) -> bool:
    """Whether the node calls one of these recursive functions around it, at any depth."""
    return bool(labels) and not ops.outer_calls(node).isdisjoint(labels)
