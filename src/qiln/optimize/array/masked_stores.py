"""Keeps a masked write inside `prange` from touching the elements that its mask leaves out.

    a[k:] = where(m, x, a[k:])

is how such a write is spelled, and it stores those elements again. Another iteration may be writing
them meanwhile, so here it becomes a loop that stores only where `m` holds.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import analysis, ops
from qiln.ir import Node, Operand, Program, Shape, compose, identity_index, within_domain
from qiln.optimize.core import Rewriter


def is_vouched(node: Node) -> bool:
    """Whether threads may share it on the user's word, which covers only the user's own writes."""
    return isinstance(node.op, ops.Loop) and node.op.independent


def narrow_masked_stores(program: Program) -> Program:
    inside = (n for loop in filter(is_vouched, program.body.walk()) for n in loop.body.walk())
    if not any(isinstance(node.op, ops.Select) and node.result.shape for node in inside):
        return program
    return _Narrowing().program(program)


class _Narrowing(Rewriter):
    is_shared = False

    def visit(self, node: Node) -> None:
        outer = self.is_shared
        self.is_shared = outer or is_vouched(node)
        super().visit(node)
        self.is_shared = outer

    def mask(self, update: Node) -> Operand | None:
        """What chooses between new elements and those that the update replaces."""
        made = self.definitions
        base, value = (analysis.uncast(operand, made) for operand in update.operands)
        if not value.shape or value not in made or not isinstance(made[value].op, ops.Select):
            return None
        mask, _, otherwise = made[value].operands
        if analysis.uncast(otherwise, made) is base:
            return None
        # The old elements may have been broadcast, which changes nothing within the window.
        position = index = identity_index(len(value.shape))
        while (old := analysis.uncast(otherwise, made)) is not base:
            if old not in made or not isinstance(made[old].op, ops.View):
                return None
            otherwise, index = made[old].operands[0], compose(made[old].sizes, index)
        index = within_domain(index, position, update.operands[1].shape)
        return mask if index == update.sizes else None

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        is_store = self.is_shared and isinstance(node.op, ops.Update)
        if not is_store or (mask := self.mask(node)) is None:
            return None
        builder, (base, value) = self.builder, node.operands

        def write(position: Shape, array: Operand) -> Sequence[Operand]:
            def store() -> Sequence[Operand]:
                element = ops.view(builder, value, position)
                return [ops.update(builder, array, compose(node.sizes, position), element)]

            return ops.branch(builder, ops.view(builder, mask, position), store, lambda: [array])

        return ops.for_each(builder, value.shape, [base], write)
