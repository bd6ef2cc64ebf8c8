"""Computes the arrays of a few elements inside loops as scalars, which stay in registers.

    %0: f64[2] = multiply %v, %s                  %0: f64 = view %v[0]
    %1: f64 = reduce<function='maximum',    ->    %1: f64 = multiply %0, %s
                     axes=(0,)> %0                %2: f64 = view %v[1]
                                                  %3: f64 = multiply %2, %s
                                                  %4: f64 = maximum %1, %3

Each such array is also filled in element by element. Unless something needs it whole, that code is
dead, and is removed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

from qiln import ops
from qiln.ir import Node, Operand, Program, Shape, Size, compose
from qiln.optimize.core import Rewriter, eliminate_dead_code

_FEW = 4


def _positions(shape: Shape) -> list[Shape]:
    """Every position of a shape that is known to be small, and else none."""
    lengths = [size.constant or 0 for size in shape]
    if not shape or not 0 < math.prod(lengths) <= _FEW:
        return []
    return list(itertools.product(*(map(Size.of, range(length)) for length in lengths)))


def _is_small(node: Node) -> bool:
    if isinstance(node.op, ops.Reduce):
        return bool(_positions(node.operands[0].shape))
    return isinstance(node.op, ops.Elementwise | ops.Gather) and bool(_positions(node.result.shape))


def scalarize(program: Program) -> Program:
    loops = (n for n in program.body.walk() if isinstance(n.op, ops.Loop | ops.Recursion))
    chosen = {loop for loop in loops if any(map(_is_small, loop.body.walk()))}
    return eliminate_dead_code(_Scalars(chosen).program(program)) if chosen else program


class _Scalars(Rewriter):
    def __init__(self, loops: set[Node]) -> None:
        super().__init__()
        self.loops = loops
        self.elements: dict[Operand, dict[Shape, Operand]] = {}
        """The scalars that are known to be in each small array, by position."""

    def at(self, operand: Operand, position: Shape) -> Operand:
        if (known := self.elements.get(operand, {}).get(position)) is not None:
            return known
        node = self.definitions.get(operand)
        if operand.shape and node and isinstance(node.op, ops.View):
            return self.at(node.operands[0], compose(node.sizes, position))
        return ops.view(self.builder, operand, position)

    def with_elements(self, array: Operand, elements: dict[Shape, Operand]) -> Operand:
        is_fixed = all(size.constant is not None for position in elements for size in position)
        known = self.elements.get(array, {}) | elements
        for position, element in elements.items():
            array = ops.update(self.builder, array, position, element)
        # After a write at a position that is not constant, no element is known.
        if is_fixed and _positions(array.shape):
            self.elements[array] = known
        return array

    def from_elements(self, like: Operand, elements: dict[Shape, Operand]) -> Operand:
        if not like.shape:
            return elements[()]
        return self.with_elements(ops.empty(self.builder, *like.type), elements)

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op = node.op
        if self.loops.isdisjoint(self.originals):
            return None
        if isinstance(op, ops.View) and not node.result.shape:
            known = self.elements.get(node.operands[0], {}).get(node.sizes)
            return None if known is None else [known]
        if isinstance(op, ops.Update):
            base, value = node.operands
            positions = _positions(value.shape) if value.shape else [()]
            elements = {compose(node.sizes, p): self.at(value, p) for p in positions}
            return [self.with_elements(base, elements)] if positions else None
        if not _is_small(node):
            return None
        if isinstance(op, ops.Fusible):
            positions = _positions(node.result.shape)
            return [
                self.from_elements(node.result, {p: op.element(self, node, p) for p in positions})
            ]
        assert isinstance(op, ops.Reduce)
        (source,), groups = node.operands, dict[Shape, list[Operand]]()
        for position in _positions(source.shape):
            groups.setdefault(ops.without(position, op.axes), []).append(self.at(source, position))
        combine = partial(ops.ufunc, self.builder, op.function)
        # As in a kernel, a sum starts at +0.0, which matters if all of its terms are -0.0.
        start = [ops.identity("add", source.dtype)] if op.function == "add" else []
        totals = {position: reduce(combine, [*start, *each]) for position, each in groups.items()}
        return [self.from_elements(node.result, totals)]
