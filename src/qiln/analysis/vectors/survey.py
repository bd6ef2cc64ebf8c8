"""Finds the array and the index of each access in a loop's body, with the counter in plain sight.

%1: i64 = size [%i + 1]
%2: i64 = check_index<axis=0> [%n] %1
%row: f64[%m] = view %a[%2, $0]
%3: f64 = view %row[%j]                     reads %a at (%i + 1, %j), if %i + 1 is not negative
"""

from __future__ import annotations

from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis import affine_in, defined_in
from qiln.analysis.vectors.fitness import require
from qiln.ir import Atom, Node, Operand, Region, Shape, Size, Var

_MAX_TERMS = 8
Element = tuple[Operand, Shape]
"""An array and an index into it."""


class Access(NamedTuple):
    array: Operand
    position: Shape
    counters: tuple[Var, ...]
    """Those of the inner loops around it."""


class Survey:
    def __init__(self, loop: Node) -> None:
        self.counter = ops.boundary(loop).counter
        self.inside = defined_in(loop.body) - {self.counter}
        self.unruly: set[Var] = set(ops.boundary(loop).params)
        """The inner values that may be varying, other than by an even step."""
        self.places: dict[Operand, Element] = {}
        """Each array that the body defines, as a window on one from before."""
        self.formulas: dict[Atom, Size] = {}
        self.accesses: dict[Node, Access] = {}
        self.bounds: dict[Node, Size] = {}
        """The index checks that may fail for a negative index too, with that index."""
        self.locals: list[Var] = []
        """The arrays that the body allocates."""
        self.region(loop.body, ())

    def place(self, array: Operand) -> Element:
        return self.places.get(array) or (array, ir.identity_index(len(array.shape)))

    def is_fixed(self, size: Size) -> bool:
        """Whether it is known as the iteration starts, and moves evenly with the counter."""
        return self.inside.isdisjoint(size.leaves) and affine_in(size, self.counter) is not None

    def is_uniform(self, size: Size) -> bool:
        return self.counter not in size.leaves and self.unruly.isdisjoint(size.leaves)

    def region(self, region: Region, counters: tuple[Var, ...]) -> None:
        for node in region.nodes:
            if node.regions:
                self.control_flow(node, counters)
                continue
            if isinstance(node.op, ops.View | ops.Update):
                array, window = self.place(node.operands[0])
                index = ir.compose(window, [s.substitute(self.formulas) for s in node.sizes])
                if isinstance(node.op, ops.Update):
                    self.places[node.result] = array, window
                elif node.result.shape:
                    self.places[node.result] = array, index
                    continue
                self.accesses[node] = Access(array, index, counters)
            elif isinstance(node.op, ops.SizeOf):
                self.define(node.result, node.sizes[0].substitute(self.formulas))
            elif isinstance(node.op, ops.CheckIndex):
                self.check_index(node)
            elif isinstance(node.op, ops.Empty):
                self.locals.append(node.result)
                self.unruly.add(node.result)
            if self.counter in node.uses or not self.unruly.isdisjoint(node.uses):
                self.unruly.update(node.results)

    def define(self, var: Var, size: Size) -> None:
        if len(size.terms) <= _MAX_TERMS and affine_in(size, self.counter):
            self.formulas[var] = size

    def check_index(self, node: Node) -> None:
        """An index that moves with the counter seldom wraps around. The plain loop can do that."""
        index = ir.size_of(node.operands[0]).substitute(self.formulas)
        moves = self.counter in index.leaves and self.unruly.isdisjoint(index.leaves)
        if (moves and affine_in(index, self.counter)) or (index.constant or 0) > 0 or index == 0:
            self.formulas[node.result] = self.bounds[node] = index

    def control_flow(self, node: Node, counters: tuple[Var, ...]) -> None:
        edge = ops.boundary(node)
        self.unruly.update([*edge.params, *edge.results])
        pairs = zip(edge.params, edge.inputs, strict=True)
        self.places.update((param, self.place(initial)) for param, initial in pairs if param.shape)
        for region in node.regions:
            self.region(region, (*counters, *edge.indices))
        for k, result in enumerate(node.results):
            if result.shape:
                places = set(map(self.place, [*edge.yielded(k), *edge.inputs[k : k + 1]]))
                require(len(places) == 1)
                self.places[result] = places.pop()
