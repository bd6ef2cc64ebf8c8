"""Keeps an element that an innermost loop writes in every iteration in a register.

The back end then sees a reduction, which it can vectorise. No other access of the loop may touch
that element, unless all of them only add to it. Its index need not be valid if the loop is empty,
so there is a test unless the loops around it show that it is.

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
from functools import partial
from typing import NamedTuple

from qiln import analysis, ops
from qiln.analysis.nests import (
    Item,
    Meeting,
    Nest,
    Statement,
    Storage,
    implies,
    load,
    read_nest,
    references,
    statements,
)
from qiln.ir import Const, Location, Node, Operand, Program, Shape, Size, Type, Var
from qiln.optimize.core import Rewriter, eliminate_dead_code
from qiln.optimize.nests.candidates import has_accumulator
from qiln.optimize.nests.writer import Writer, is_positive


def promote(program: Program) -> Program:
    promoted = (rewriter := _Promoter()).program(program)
    return eliminate_dead_code(promoted) if rewriter.remarks else program


class _Accumulator(NamedTuple):
    """The scalar that stands for an element. One that `is_partial` holds only what is added."""

    scalar: Var
    array: Var
    element: Shape
    is_partial: bool

    def exists(self, known: Sequence[Size]) -> bool:
        """Whether the index is valid wherever none of these sizes is negative."""
        pairs = zip(self.element, self.array.shape, strict=True)
        return all(implies(known, at) and implies(known, length - 1 - at) for at, length in pairs)

    def before(self, location: Location) -> Statement:
        dtype = self.scalar.dtype
        if self.is_partial:
            zero = ops.negative_zero(dtype) if dtype.kind in "fc" else Const(0, dtype)
            return Statement(self.scalar, (), zero, (), location)
        read = load(self.array, self.element, Var(self.scalar.type))
        return Statement(self.scalar, (), read.result, (read,), location)

    def after(self, location: Location) -> Statement:
        final, old, total = (Var(self.scalar.type) for _ in range(3))
        nodes = [load(self.scalar, (), final)]
        if self.is_partial:
            nodes += [
                load(self.array, self.element, old),
                Node(ops.Ufunc("add"), [old, final], [total]),
            ]
        return Statement(self.array, self.element, nodes[-1].result, tuple(nodes), location)


def _accumulators(nest: Nest) -> dict[tuple[Operand, Shape], _Accumulator]:
    refs, found = references([nest.root]), dict[tuple[Operand, Shape], _Accumulator]()
    for write in refs:
        statement, array, index = write.statement, write.statement.array, write.element
        if not write.writes or not array.shape or array not in nest.carried or statement.guards:
            continue
        if not {nest.root.counter, *statement.definitions}.isdisjoint(analysis.leaves_of(index)):
            continue
        same = [ref for ref in refs if ref.array is array]
        own = [ref for ref in same if ref.element == index]
        met = [ref for ref in same if ref.element != index and Meeting(ref, write).is_possible()]
        if not met or all(ref.is_total for ref in (*own, *met)):
            found[array, index] = _Accumulator(Var(Type(array.dtype)), array, index, bool(met))
    return found


def _is_parallel(node: Node) -> bool:
    """Whether it is a loop whose independence the back end takes on trust."""
    return isinstance(node.op, ops.Loop) and (node.op.independent or node.op.blocks)


class _Promoter(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        # The rewriter may have renamed a size, but then what is known of the old name is harmless.
        nest = read_nest(node, self.originals[:-1]) if has_accumulator(node) else None
        if nest is None or not (found := _accumulators(nest)):
            return None

        def read(step: Node) -> Node:
            each = isinstance(step.op, ops.View) and found.get((step.operands[0], step.sizes))
            return load(each.scalar, (), step.result) if each else step

        body = []
        for statement, _ in statements([nest.root]):
            if each := found.get((statement.array, statement.index)):
                statement = replace(statement, array=each.scalar, index=())
            body.append(replace(statement, nodes=tuple(map(read, statement.nodes))))
        items: list[Item] = [each.before(node.location) for each in found.values()]
        items.append(replace(nest.root, body=tuple(body)))
        items += [each.after(node.location) for each in found.values()]
        nest.storages.update((each.scalar, Storage(None)) for each in found.values())
        self.remarks.append(
            (node.location, "the element that the loop updates stays in a register")
        )
        run = partial(Writer(self.builder, nest).write, items)
        # An element that an empty loop leaves alone may be another thread's.
        is_free = not any(map(_is_parallel, self.originals))
        known = body[0].domain[:-2]
        if (node.sizes[0].constant or 0) > 0 or (
            is_free and all(e.exists(known) for e in found.values())
        ):
            return run()
        has_work = is_positive(self.builder, node.sizes[0])
        return ops.branch(self.builder, has_work, run, lambda: node.operands)
