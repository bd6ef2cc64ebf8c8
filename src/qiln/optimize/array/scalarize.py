"""Computes the arrays of a few elements inside loops as scalars, which stay in registers.

Each such array is also filled in element by element. Where nothing needs it whole, that is dead.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial, reduce

from qiln import ops
from qiln.ir import Node, Operand, Program, Shape, Size, compose, product
from qiln.optimize.core import Rewriter, eliminate_dead_code

_FEW = 4


def _positions(shape: Shape) -> list[Shape]:
    """Empty unless the shape is known to be small."""
    lengths = [size.constant or 0 for size in shape]
    if not shape or not all(lengths) or (product(shape).constant or 0) > _FEW:
        return []
    return list(itertools.product(*(map(Size.of, range(length)) for length in lengths)))


def _computes_few(node: Node) -> bool:
    if isinstance(node.op, ops.Reduce):
        return bool(_positions(node.operands[0].shape))
    return isinstance(node.op, ops.Elementwise | ops.Gather) and bool(_positions(node.result.shape))


def _is_worth_it(node: Node) -> bool:
    repeats = isinstance(node.op, ops.Loop | ops.Recursion)
    return repeats and any(map(_computes_few, node.body.walk()))


def scalarize(program: Program) -> Program:
    if not any(map(_is_worth_it, program.body.walk())):
        return program
    return eliminate_dead_code(_Scalars().program(program))


class _Scalars(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.elements: dict[Operand, dict[Shape, Operand]] = {}
        self.is_repeated = False

    def visit(self, node: Node) -> None:
        outer = self.is_repeated
        self.is_repeated = outer or _is_worth_it(node)
        super().visit(node)
        self.is_repeated = outer

    def at(self, operand: Operand, position: Shape) -> Operand:
        if (known := self.elements.get(operand, {}).get(position)) is not None:
            return known
        node = self.definitions.get(operand)
        if operand.shape and node and isinstance(node.op, ops.View):
            return self.at(node.operands[0], compose(node.sizes, position))
        return ops.view(self.builder, operand, position)

    def written(self, array: Operand, elements: dict[Shape, Operand]) -> Operand:
        is_fixed = all(size.constant is not None for position in elements for size in position)
        known = self.elements.get(array, {}) | elements
        for position, element in elements.items():
            array = ops.update(self.builder, array, position, element)
        if is_fixed and _positions(array.shape):
            self.elements[array] = known
        return array

    def made(self, like: Operand, elements: dict[Shape, Operand]) -> Operand:
        if not like.shape:
            return elements[()]
        return self.written(ops.empty(self.builder, *like.type), elements)

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op = node.op
        if not self.is_repeated:
            return None
        if isinstance(op, ops.View) and not node.result.shape:
            known = self.elements.get(node.operands[0], {}).get(node.sizes)
            return None if known is None else [known]
        if isinstance(op, ops.Update):
            base, value = node.operands
            positions = _positions(value.shape) if value.shape else [()]
            elements = {compose(node.sizes, p): self.at(value, p) for p in positions}
            return [self.written(base, elements)] if positions else None
        if not _computes_few(node):
            return None
        if isinstance(op, ops.Fusible):
            positions = _positions(node.result.shape)
            return [self.made(node.result, {p: op.element(self, node, p) for p in positions})]
        assert isinstance(op, ops.Reduce)
        (source,), groups = node.operands, dict[Shape, list[Operand]]()
        for position in _positions(source.shape):
            kept = tuple(size for k, size in enumerate(position) if k not in op.axes)
            groups.setdefault(kept, []).append(self.at(source, position))
        combine = partial(ops.ufunc, self.builder, op.function)
        start = [ops.identity("add", source.dtype)] * (op.function == "add")
        return [self.made(node.result, {p: reduce(combine, start + g) for p, g in groups.items()})]
