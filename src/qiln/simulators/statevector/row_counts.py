"""How many rows a loop will queue, where that shows before it starts.

The queue then grows only once. Each row's place is a polynomial in the counters, so the loop's
gradient can compute it again instead of storing it.
"""

from __future__ import annotations

from collections.abc import Iterable

from qiln import ir, ops
from qiln.ir import Builder, Const, Effect, Failure, Node, Size

_TOO_MANY = Failure(MemoryError, "a loop of this circuit has {0:.3g} gates")


def row_count(nodes: Iterable[Node]) -> Size | None:
    """None unless the nodes have only gates without matrices, modifiers and counted loops."""
    total = ir.ZERO
    for node in nodes:
        op = node.op
        if ops.outer_calls(node):
            return None
        if Effect.QUANTUM not in node.effects:
            continue
        if isinstance(op, ops.Gate) and not op.has_matrix:
            total += len(ops.GATES[op.gate].steps)
            continue
        if not isinstance(op, ops.Modified) and op.name != "for":
            return None
        each = row_count(node.body.nodes)
        if each is None or not node.body.defines.isdisjoint(ir.variables_in([each])):
            return None
        total += each * node.sizes[0].clamped() if node.sizes else each
    return total


def check_count(builder: Builder, count: Size) -> None:
    """Check that a queue can hold so many rows. It uses floats, since integers could overflow."""
    estimate = zero = ops.Term(builder, Const(0, ir.FLOAT64))
    for monomial, coefficient in count.terms:
        term = zero.like(float(coefficient))
        for atom in monomial:
            term = term * zero.size(Size.of(atom)).astype(ir.FLOAT64)
        estimate = estimate + term
    fits = estimate.less(float(ir.MAX_ELEMENTS))
    ops.check(builder, fits.operand, _TOO_MANY, [estimate.operand])
