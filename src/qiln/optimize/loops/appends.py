"""Makes room for a loop's appends ahead of it, so that its iterations become independent.

    for i in range(n):                  for start in range(0, n, STRIP):
        out.append(f(i))        ->          reserve room in out for the strip
                                            for i in the strip:
                                                out[used + i - start] = f(i)

In the IR a list is three carries: its capacity, its array and its length. An append is a `resize`
to a capacity that has doubled if it was too small, and then an `update`. No result changes. Room is
made a strip at a time, so a loop that fails or is interrupted never asks for all that it might
need.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import INDEX, Cloning, Effect, Node, Operand, Program, Size, Var
from qiln.optimize.core import Rewriter, eliminate_dead_code

STRIP = 1 << 18
MIN_COST = 16
"""An iteration with no inner loop must cost this much for threads and lanes to be worth having."""


class _List(NamedTuple):
    """The positions of its carries, the `resize` in the body, and how many rows that adds."""

    capacity: int
    array: int
    length: int
    resize: Node
    rows: int


def reserve_appends(program: Program) -> Program:
    if not any(map(_lists, program.body.walk())):
        return program
    return eliminate_dead_code(_Strips().program(program))


def _lists(loop: Node) -> list[_List]:
    """The loop's lists, if it carries no other array, and appends once to each but reads none."""
    if not isinstance(loop.op, ops.Loop) or loop.op.conditional or loop.effects & ~Effect.RAISES:
        return []
    resizes = [node for node in loop.body.nodes if isinstance(node.op, ops.Resize)]
    edge = ops.boundary(loop)
    if not resizes or len(resizes) != sum(bool(param.shape) for param in edge.params):
        return []
    nodes, defined = list(loop.body.walk()), analysis.definitions(loop.body.nodes)
    has_loop = any(isinstance(node.op, ops.Loop) for node in nodes)
    if not has_loop and max(map(analysis.scalar_cost, nodes)) < MIN_COST:
        return []
    found, positions = [], {param: k for k, param in enumerate(edge.params)}
    for resize in resizes:
        (array,), room = resize.operands, resize.result.shape[0].atom
        choice = defined.get(room) if isinstance(room, Var) else None
        if choice is None or choice.op != ops.Select() or resize.op != ops.Resize():
            return []
        test, capacity = defined.get(choice.operands[0]), choice.operands[2]
        if test is None or test.op != ops.Ufunc("greater") or test.operands[1] is not capacity:
            return []
        if (needed := defined.get(test.operands[0])) is None or needed.op != ops.SizeOf():
            return []
        rows = needed.sizes[0].offset
        carries = capacity, array, (needed.sizes[0] - rows).atom
        places = [
            positions[each] for each in carries if isinstance(each, Var) and each in positions
        ]
        if len(places) < 3 or rows < 1 or array.shape[0].atom is not capacity:
            return []
        yields = [edge.yields[0][k] for k in places]
        users = [n for n in loop.body.nodes if array in n.uses or resize.result in n.uses]
        update = defined.get(yields[1])
        if update is None or users != [resize, update] or yields[::2] != [room, needed.result]:
            return []
        if not loop.body.uses >= set(ir.variables_in(array.shape[1:])) or update.op != ops.Update():
            return []
        found.append(_List(places[0], places[1], places[2], resize, rows))
    return found


class _Strips(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if not (lists := _lists(node)):
            return None
        builder, edge, strip = self.builder, ops.boundary(node), Var(INDEX, "strip")
        params, start = Cloning().define(edge.params), Size.of(strip) * STRIP
        with builder.inside() as block:
            count = (STRIP - (start + STRIP - edge.extents[0]).clamped()).clamped()
            body = block.region([strip, *params], self.strip(node, lists, params, start, count))
        strips = edge.extents[0] // STRIP + 1  # The last may be empty. Rounding up could overflow.
        self.remarks.append((node.location, "room for the appends is made ahead of the loop"))
        return self.keep(
            Node(ops.Loop(), node.operands, node.results, [strips], [body], node.location)
        )

    def strip(
        self, loop: Node, lists: list[_List], params: Sequence[Var], start: Size, count: Size
    ) -> list[Operand]:
        """The carries after `count` iterations, from the one at `start`."""
        builder, edge, values = self.builder, ops.boundary(loop), list[Operand](params)
        for capacity, array, length, _, rows in lists:
            end = Size.of(params[length]) + count * rows
            values[array] = ops.reserve(builder, params[array], end)
            values[capacity] = ops.size(builder, values[array].shape[0])
            values[length] = ops.size(builder, end)
        settled = {k for each in lists for k in (each.capacity, each.length)}
        moving = [k for k in range(len(params)) if k not in settled]

        def iteration(i: Size, *carries: Operand) -> list[Operand]:
            cloning = Cloning([edge.counter], [ops.size(builder, start + i)])
            cloning.bind_all([edge.params[k] for k in moving], carries)
            for capacity, array, length, resize, rows in lists:
                room = resize.result.shape[0].atom
                assert isinstance(room, Var)
                cloning.bind_all([edge.params[capacity], room], [values[capacity]] * 2)
                used = Size.of(params[length]) + i * rows
                cloning.bind(edge.params[length], ops.size(builder, used))
                cloning.bind(resize.result, carries[moving.index(array)])
            nodes = [n for n in loop.body.nodes if cloning.values.keys().isdisjoint(n.results)]
            yields = [edge.yields[0][k] for k in moving]
            return list(cloning.inline(builder, ir.Region((), nodes, yields)))

        finals = ops.for_range(builder, count, [values[k] for k in moving], iteration)
        builder.block.nodes[-1] = builder.block.nodes[-1].replace(op=loop.op)
        for k, final in zip(moving, finals, strict=True):
            values[k] = final
        return values
