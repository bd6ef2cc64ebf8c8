"""Unrolls the short loops inside other loops, such as one over the coordinates of a point.

    for j in range(m):                      if d == 3:
        r = 0.0                                 for j in range(m):
        for k in range(d):          ->              r = 0.0 + p[j, 0] ** 2 + p[j, 1] ** 2 + ...
            r += p[j, k] ** 2                       if r < best: ...
        if r < best: ...                    elif d == 2: ...
                                            else: the loop as it was

The same operations run in the same order. A loop whose length is a small constant needs no version.
Versions take time to compile, so they are made only where no loop around could have vector lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from qiln import analysis, ir, ops
from qiln.ir import INT64, Cloning, Const, Node, Operand, Program, Region, Size, Var
from qiln.optimize.core import Rewriter, eliminate_dead_code

MAX_COUNT, MAX_NODES = 4, 64
"""The most iterations of a loop that is unrolled, and the most nodes that it may become."""
WIDTHS = 3, 2
"""The lengths that get a version of their own."""


def unroll_short_loops(program: Program) -> Program:
    nests = [nest for nest in _nests(program.body, ()) if len(nest) > 1 and _is_simple(nest[-1])]
    widths = {nest[-2]: width for nest in nests if (width := _width(nest))}
    # All versions must give the same types, so those may not mention the loop's own results.
    widths = {
        k: v
        for k, v in widths.items()
        if analysis.leaves_of(s for r in k.results for s in r.shape).isdisjoint(k.results)
    }
    if not widths and not any(_is_short(nest[-1]) for nest in nests):
        return program
    return eliminate_dead_code(_Unrolling(widths).program(program))


def _nests(region: Region, around: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
    """Each loop that is not cold, after those around it."""
    for node in region.nodes:
        if isinstance(node.op, ops.Loop) and not node.op.cold:
            yield (*around, node)
            yield from _nests(node.body, (*around, node))
        elif isinstance(node.op, ops.Branch):
            for arm in node.regions:
                yield from _nests(arm, around)


def _is_simple(loop: Node) -> bool:
    """Whether it is a plain counted loop that computes with scalars alone."""
    if loop.op != ops.Loop() or loop.effects & ~ir.Effect.RAISES or not analysis.is_leaf(loop):
        return False
    return all(
        isinstance(n.op, ops.Update) or not any(r.shape for r in n.results) for n in loop.body.nodes
    )


def _is_short(loop: Node, count: int | None = None) -> bool:
    count = loop.sizes[0].constant if count is None else count
    size = sum(1 for _ in loop.body.walk())
    return count is not None and count <= MAX_COUNT and count * size <= MAX_NODES


def _width(nest: Sequence[Node]) -> Var | None:
    """The length of the innermost loop, if that looks like a sum over coordinates."""
    *around, loop = nest
    width = loop.sizes[0].unclamped().atom
    if len(around) < 2 or not isinstance(width, Var) or width not in around[0].uses:
        return None
    if all(result.shape for result in loop.results) or not _is_short(loop, max(WIDTHS)):
        return None
    matrices = [var for var in loop.uses if len(var.shape) == 2]
    counts = [*(size for each in around for size in each.sizes), *(v.shape[0] for v in matrices)]
    if width in analysis.leaves_of(counts) or all(v.shape[1].atom is not width for v in matrices):
        return None
    return None if any(map(_is_independent, around[-2:])) else width


def _is_independent(loop: Node) -> bool:
    assert isinstance(loop.op, ops.Loop)
    try:
        analysis.plan_loop(loop, loop.op)
    except analysis.Dependent:
        return False
    return True


class _Unrolling(Rewriter):
    def __init__(self, widths: dict[Node, Var]) -> None:
        super().__init__()
        self.widths = widths

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if not isinstance(node.op, ops.Loop):
            return None
        if (width := self.widths.get(self.originals[-1])) is not None:
            self.remarks.append((node.location, "it has versions for rows of 2 and 3 elements"))
            return self.versions(node, self.renaming.operand(width), WIDTHS)
        around = [each.op for each in self.originals[:-1] if isinstance(each.op, ops.Loop)]
        if not around or not _is_simple(node) or not _is_short(node):
            return None
        self.remarks.append((node.location, "a short loop, unrolled"))
        return self.unrolled(node, node.sizes[0].constant or 0)

    def unrolled(self, loop: Node, count: int) -> Sequence[Operand]:
        values = loop.operands
        for k in range(count):
            values = Cloning(loop.body.params, [Const(k, INT64), *values]).inline(
                self.builder, loop.body
            )
        return values

    def versions(self, loop: Node, width: Operand, counts: Sequence[int]) -> Sequence[Operand]:
        if not counts:
            return self.builder.add(Cloning().node(loop))
        is_it = ops.ufunc(self.builder, "equal", width, Const(counts[0], INT64))
        version = partial(self.version, Cloning().node(loop), ir.size_of(width), counts[0])
        return ops.branch(
            self.builder, is_it, version, partial(self.versions, loop, width, counts[1:])
        )

    def version(self, node: Node, width: Size, count: int) -> Sequence[Operand]:
        """A copy of a node, in which each short loop over the width has so many iterations."""
        is_along = (
            isinstance(node.op, ops.Loop)
            and _is_simple(node)
            and node.sizes[0].unclamped() == width
        )
        if is_along and _is_short(node, count):
            return self.unrolled(node, count)
        if not isinstance(node.op, ops.Loop | ops.Branch):
            return self.builder.add(node)
        regions = []
        for region in node.regions:
            with self.builder.inside() as block:
                renaming = ir.Renaming()
                for inner in region.nodes:
                    renaming.bind_all(
                        inner.results, self.version(renaming.node(inner), width, count)
                    )
                regions.append(block.region(region.params, renaming.operands(region.results)))
        return self.builder.add(node.replace(regions=regions))
