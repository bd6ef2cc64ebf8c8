"""Keeps an element that an innermost loop writes in every iteration in a register.

The back end then sees a reduction, which it can vectorise. No other access of the loop may touch
that element. Its index need not be valid if the loop is empty, which is why there is a test.

    %r: f64[%n] = for [%m] %x                   branch %m_is_positive {
      (%j: i64, %0: f64[%n]) {                    %0: f64 = view %x[%i]
        %1: f64 = view %0[%i]                     %s: f64 = for [%m] %0
        %2: f64 = view %a[%i, %j]        ->         (%j: i64, %1: f64) {
        %3: f64 = add %1, %2                          %2: f64 = view %a[%i, %j]
        %4: f64[%n] = update %0[%i], %3               %3: f64 = add %1, %2
        yield %4                                      yield %3
      }                                             }
                                                  %4: f64[%n] = update %x[%i], %s
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from qiln import analysis, ops
from qiln.analysis.nests import (
    Meeting,
    Nest,
    Statement,
    Storage,
    load,
    read_nest,
    references,
    statements,
)
from qiln.ir import Node, Operand, Program, Shape, Type, Var
from qiln.optimize.core import Rewriter, eliminate_dead_code
from qiln.optimize.nests.candidates import has_accumulator
from qiln.optimize.nests.writer import Writer, is_positive


def promote(program: Program) -> Program:
    promoted = (rewriter := _Promoter()).program(program)
    return eliminate_dead_code(promoted) if rewriter.remarks else program


def _accumulators(nest: Nest) -> dict[tuple[Operand, Shape], Var]:
    """A new scalar for each element that can be promoted."""
    refs, found = references([nest.root]), {}
    for write in (
        ref for ref in refs if ref.writes and ref.array.shape and ref.array in nest.carried
    ):
        leaves, statement = analysis.leaves_of(write.element), write.statement
        if statement.guards or nest.root.counter in leaves or statement.definitions.keys() & leaves:
            continue
        others = (ref for ref in refs if ref.array is write.array and ref.element != write.element)
        if not any(Meeting(ref, write).is_possible() for ref in others):
            found[write.array, write.element] = Var(Type(write.array.dtype))
    return found


class _Promoter(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        # The rewriter may have renamed a size, but then what is known of the old name is harmless.
        around = self.originals[:-1]
        nest = read_nest(node, around) if has_accumulator(node) else None
        if nest is None or not (scalars := _accumulators(nest)):
            return None

        def read(step: Node) -> Node:
            key = (step.operands[0], step.sizes) if isinstance(step.op, ops.View) else None
            return load(scalars[key], (), step.result) if key and key in scalars else step

        def moved(target: Var, index: Shape, source: Operand, position: Shape) -> Statement:
            value = Var(Type(source.dtype))
            return Statement(target, index, value, (load(source, position, value),), node.location)

        body = []
        for statement, _ in statements([nest.root]):
            if scalar := scalars.get((statement.array, statement.index)):
                statement = replace(statement, array=scalar, index=())
            body.append(replace(statement, nodes=tuple(map(read, statement.nodes))))
        before = [moved(scalar, (), *element) for element, scalar in scalars.items()]
        after = [moved(a, index, s, ()) for (a, index), s in scalars.items() if isinstance(a, Var)]
        nest.storages.update(dict.fromkeys(scalars.values(), Storage(None)))
        self.remarks.append(
            (node.location, "the element that the loop updates stays in a register")
        )

        def run() -> Sequence[Operand]:
            loop = replace(nest.root, body=tuple(body))
            return Writer(self.builder, nest).write([*before, loop, *after])

        if (node.sizes[0].constant or 0) > 0:
            return run()
        has_work = is_positive(self.builder, node.sizes[0])
        return ops.branch(self.builder, has_work, run, lambda: node.operands)
