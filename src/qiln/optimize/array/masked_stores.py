"""Keeps a masked write inside `prange` from touching the elements that its mask leaves out.

    %old: f64[%n] = view %a[%i, $0]
    %new: f64[%n] = select %m, %x, %old
    %b: f64[%n, %n] = update %a[%i, $0], %new

is how such a write is traced, and it stores the old elements again. Another iteration may be
writing them meanwhile, so the update becomes a loop that stores only where `%m` holds:

    %b: f64[%n, %n] = for [%n] %a
      (%j: i64, %c: f64[%n, %n]) {
        %0: bool = view %m[%j]
        %1: f64[%n, %n] = branch %0
          ...
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import analysis, ops
from qiln.analysis import is_declared_parallel
from qiln.ir import Node, Operand, Program, Shape, compose, identity_index, within_domain
from qiln.optimize.core import Rewriter


def narrow_masked_stores(program: Program) -> Program:
    loops = filter(is_declared_parallel, program.body.walk())
    inside = (node for loop in loops for node in loop.body.walk())
    if not any(isinstance(node.op, ops.Select) and node.result.shape for node in inside):
        return program
    return _Narrowing().program(program)


class _Narrowing(Rewriter):
    def mask(self, update: Node) -> Operand | None:
        """The mask, if the update selects between new elements and the ones that it replaces."""
        definitions = self.definitions
        base, value = (analysis.uncast(operand, definitions) for operand in update.operands)
        select = definitions.get(value)
        if not value.shape or select is None or not isinstance(select.op, ops.Select):
            return None
        mask, _, otherwise = select.operands
        if analysis.uncast(otherwise, definitions) is base:
            return None
        # The old elements may have been broadcast, which changes nothing within the window.
        position = index = identity_index(len(value.shape))
        while (old := analysis.uncast(otherwise, definitions)) is not base:
            if old not in definitions or not isinstance(definitions[old].op, ops.View):
                return None
            otherwise, index = definitions[old].operands[0], compose(definitions[old].sizes, index)
        index = within_domain(index, position, update.operands[1].shape)
        return mask if index == update.sizes else None

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        is_store = isinstance(node.op, ops.Update) and any(
            map(is_declared_parallel, self.originals)
        )
        if not is_store or (mask := self.mask(node)) is None:
            return None
        builder, (base, value) = self.builder, node.operands

        def write(position: Shape, array: Operand) -> Sequence[Operand]:
            def store() -> Sequence[Operand]:
                element = ops.view(builder, value, position)
                return [ops.update(builder, array, compose(node.sizes, position), element)]

            return ops.branch(builder, ops.view(builder, mask, position), store, lambda: [array])

        return ops.for_each(builder, value.shape, [base], write)
