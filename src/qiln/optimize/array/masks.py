"""Works on all elements and then selects, where a program first picks some of them with a mask.

Listing the positions costs more than cheap work on the other elements. So `x[m].sum()`,

    %at: i64[%count] = nonzero %m
    %0: f64[%count] = gather %x[$1], %at
    %s: f64 = reduce<function='add', axes=(0,)> %0

becomes

    %0: f64[%n] = select %m, %x, f64(0.0)
    %s: f64 = reduce<function='add', axes=(0,)> %0

and `z[m] = z[m] ** 2 + c[m]` becomes `z[...] = where(m, z**2 + c, z)`.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ops
from qiln.ir import Node, Operand, Program, Shape, Type, axis, is_affine, shifted, size_of
from qiln.optimize.core import Rewriter

_MAX_COST = 48
"""Of the work on one element, where an addition is 1."""


def select_under_masks(program: Program) -> Program:
    if not any(isinstance(node.op, ops.Nonzero) for node in program.body.walk()):
        return program
    return _Selection().program(program)


class _Selection(Rewriter):
    def made_by(self, value: Operand, name: str) -> Node | None:
        node = self.definitions.get(value)
        return node if node and node.op.name == name else None

    def mask(self, node: Node, indices: Sequence[Operand]) -> Operand | None:
        """The mask, if a gather or a scatter is indexed with exactly its positions."""
        if not is_affine(node.sizes) or any(axis(0) in size.leaves for size in node.sizes):
            return None
        # A mask of several axes is flattened, and its positions are taken apart by division.
        flat, lengths = indices[0], []
        for index in indices[1:]:
            quotient, rest = self.made_by(flat, "floor_divide"), self.made_by(index, "remainder")
            if not quotient or not rest or quotient.operands != rest.operands:
                return None
            flat, length = quotient.operands
            if length.shape:
                return None
            formula = self.made_by(length, "size")
            lengths.append(formula.sizes[0] if formula else size_of(length))
        if not (listing := self.made_by(flat, "nonzero")):
            return None
        (mask,) = listing.operands
        if lengths and (flattening := self.made_by(mask, "reshape")):
            (mask,) = flattening.operands
        return mask if list(mask.shape[1:]) == lengths else None

    def computation(self, value: Operand) -> Node | None:
        """The node that computes a value, past updates of all of it such as that of `x[m] += 1`."""
        node = self.definitions.get(value)
        while node and isinstance(node.op, ops.Update):
            if not ops.is_whole(node.sizes, node.operands[1].shape, value.shape):
                return None
            node = self.definitions.get(node.operands[1])
        return node

    def masks(self, value: Operand, costs: dict[Operand, int]) -> set[Operand | None]:
        """The masks that pick the inputs of a value. None stands for any other input."""
        if not value.shape or value in costs:
            return set()
        node = self.computation(value)
        if node is None or not isinstance(node.op, ops.Gather | ops.Elementwise):
            return {None}
        costs[value] = max(node.op.cost(node), 1)
        if sum(costs.values()) > _MAX_COST:
            return {None}
        if isinstance(node.op, ops.Gather):
            costs[value] = 1
            return {self.mask(node, node.operands[1:])}
        return set().union(*(self.masks(operand, costs) for operand in node.operands))

    def on_all_elements(self, value: Operand, shape: Shape) -> Operand:
        """Compute the value again, over the mask's whole shape."""
        if not value.shape:
            return value
        node = self.computation(value)
        assert node
        if isinstance(node.op, ops.Gather):
            return ops.view(self.builder, node.operands[0], shifted(node.sizes, -1), shape)
        operands = [self.on_all_elements(operand, shape) for operand in node.operands]
        return self.builder.emit(node.op, operands, Type(value.dtype, shape))

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        op, builder = node.op, self.builder
        if isinstance(op, ops.Reduce) and len(node.operands[0].shape) == 1:
            (values,), found = node.operands, self.masks(node.operands[0], {})
            # Multiplying a complex infinity by one gives a NaN.
            has_identity = op.function != "multiply" or values.dtype.kind != "c"
            if has_identity and len(found) == 1 and (mask := found.pop()):
                nothing = ops.identity(op.function, values.dtype)
                chosen = ops.select(
                    builder, mask, self.on_all_elements(values, mask.shape), nothing
                )
                return [ops.reduce(builder, op.function, chosen, range(len(mask.shape)))]
        if op == ops.Scatter() and len(node.operands[1].shape) == 1:
            base, values, *indices = node.operands
            mask = self.mask(node, indices) if indices else None
            if mask and self.masks(values, {}) <= {mask}:
                index, new = shifted(node.sizes, -1), self.on_all_elements(values, mask.shape)
                chosen = ops.select(builder, mask, new, ops.view(builder, base, index, mask.shape))
                return [ops.update(builder, base, index, chosen)]
        return None
