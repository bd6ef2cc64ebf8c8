"""Renaming of values, in operands, sizes and types alike."""

from __future__ import annotations

from collections.abc import Sequence

from qiln.ir.builder import Builder
from qiln.ir.nodes import Node, Region
from qiln.ir.sizes import Atom, Shape, Size
from qiln.ir.values import INDEX, Operand, Var, size_of


class Renaming:
    """A map from old values to new ones.

    A value whose type mentions a renamed size gets a new `Var`. All others keep theirs, so
    applying a renaming costs nothing where it changes nothing.
    """

    clones = False
    """Whether every value that it defines gets a new `Var`, even if its type stays the same."""

    def __init__(self) -> None:
        self.values: dict[Var, Operand] = {}
        self.sizes: dict[Atom, Size] = {}

    def bind(self, old: Var, new: Operand) -> None:
        if old is not new:
            self.values[old] = new
            if old.type == INDEX:
                self.sizes[old] = size_of(new)

    def bind_all(self, old: Sequence[Var], new: Sequence[Operand]) -> None:
        if old is not new:
            for pair in zip(old, new, strict=True):
                self.bind(*pair)

    def operand(self, operand: Operand) -> Operand:
        return self.values.get(operand, operand) if isinstance(operand, Var) else operand

    def operands(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        return tuple(map(self.operand, operands))

    def shape(self, sizes: Shape) -> Shape:
        return tuple([size.substitute(self.sizes) for size in sizes]) if self.sizes else sizes

    def define(self, variables: Sequence[Var]) -> tuple[Var, ...]:
        """The values to define in place of `variables`."""
        defined = []
        for var in variables:
            type = var.type.substitute(self.sizes)
            defined.append(Var(type, var.name) if self.clones or type != var.type else var)
            self.bind(var, defined[-1])
        return tuple(defined)

    def node(self, node: Node) -> Node:
        if not self.clones and (not self.values or self.values.keys().isdisjoint(node.uses)):
            return node
        operands, sizes = self.operands(node.operands), self.shape(node.sizes)
        regions = [self.region(region) for region in node.regions]
        return Node(node.op, operands, self.define(node.results), sizes, regions, node.location)

    def region(self, region: Region) -> Region:
        if not self.clones and self.values.keys().isdisjoint(region.uses):
            return region
        params = self.define(region.params)
        nodes = [self.node(node) for node in region.nodes]
        return Region(params, nodes, self.operands(region.results))


class Cloning(Renaming):
    """A renaming that gives every value it defines a new `Var`, so code can be used twice."""

    clones = True

    def __init__(self, old: Sequence[Var] = (), new: Sequence[Operand] = ()) -> None:
        super().__init__()
        self.bind_all(old, new)

    def region(self, region: Region) -> Region:
        # The bindings made in a region end with it.
        inner = type(self)()
        inner.values, inner.sizes = dict(self.values), dict(self.sizes)
        return Renaming.region(inner, region)

    def inline(self, builder: Builder, region: Region) -> tuple[Operand, ...]:
        """Emit a copy of a region whose parameters are bound, and return what it yields."""
        for node in region.nodes:
            self.bind_all(node.results, builder.add(self.node(node)))
        return self.operands(region.results)
