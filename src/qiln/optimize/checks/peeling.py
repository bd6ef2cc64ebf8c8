"""Gives the first and the last iterations of a loop their own copies, if only those wrap around.

    for i in range(n):                                  for i in range(0, 1): ...
        v[i] = u[i - 1] + u[(i + 1) % n]       ->       for i in range(1, n - 1): ...
                                                        for i in range(n - 1, n): ...

The iterations run in the same order, so nothing changes. `remove-checks` then finds that no index
in the middle loop wraps around, and that loop can use vectors.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from qiln import analysis, ops
from qiln.ir import Cloning, Node, Operand, Program, Size, size_of
from qiln.optimize.core import Rewriter

MAX_PEELED, MAX_NODES, MIN_COUNT = 3, 48, 16
"""The iterations at each end, the nodes of a loop, and its least count, if that is known."""


def with_ends_peeled(program: Program, loops: Collection[Node]) -> Program:
    ends = {loop: found for loop in loops if any(found := _ends(loop))}
    return _Peeling(ends).program(program) if ends else program


def _ends(loop: Node) -> tuple[int, int]:
    """How many iterations wrap around at the start, and at the end."""
    nodes, count = loop.body.nodes, loop.sizes[0].unclamped()
    if len(nodes) > MAX_NODES or (count.constant or MIN_COUNT) < MIN_COUNT:
        return 0, 0
    counter, first, last = Size.of(ops.boundary(loop).counter), 0, 0
    sizes: dict[Operand, Size] = {n.result: n.sizes[0] for n in nodes if type(n.op) is ops.SizeOf}
    indices = analysis.leaves_of(size for n in nodes if n.op.indexed for size in n.sizes)
    indices |= {var for n in nodes if isinstance(n.op, ops.CheckIndex) for var in n.uses}
    for node in nodes:
        is_periodic = node.op == ops.Ufunc("remainder") and node.result in indices
        if is_periodic or isinstance(node.op, ops.CheckIndex):
            index, *period = (sizes.get(operand) or size_of(operand) for operand in node.operands)
            if shift := (index - counter).constant:
                if period and period[0] != count:
                    return 0, 0
                first, last = max(first, -shift), max(last, shift if period else 0)
    return (first, last) if max(first, last) <= MAX_PEELED else (0, 0)


class _Peeling(Rewriter):
    def __init__(self, ends: dict[Node, tuple[int, int]]) -> None:
        super().__init__()
        self.ends = ends

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if (ends := self.ends.get(self.originals[-1])) is None:
            return None
        builder, edge, (first, last) = self.builder, ops.boundary(node), ends
        whole = node.sizes[0].clamped()
        head = whole - (whole - first).clamped()
        middle = (whole - first - last).clamped()
        parts = (Size.of(0), head), (Size.of(first), middle), (head + middle, whole - head - middle)
        carries: Sequence[Operand] = edge.inputs
        for start, length in (part for part in parts if part[1] != 0):

            def body(i: Size, *values: Operand, start: Size = start) -> Sequence[Operand]:
                copy = Cloning(
                    [edge.counter, *edge.params], [ops.size(builder, start + i), *values]
                )
                copy.sizes[edge.counter] = start + i
                return copy.inline(builder, node.body)

            carries = ops.for_range(builder, length, carries, body)
        self.remarks.append((node.location, "the iterations whose indices wrap around run apart"))
        return carries
