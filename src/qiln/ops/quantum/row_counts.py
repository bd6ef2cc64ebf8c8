"""How many rows a loop will queue, where that shows before it starts.

The queue then grows once. Each row's place is a polynomial in the counters, so the loop's gradient
need save nothing to find it again.
"""

from __future__ import annotations

from collections.abc import Iterable

from qiln.ir import (
    FLOAT64,
    MAX_ELEMENTS,
    ZERO,
    Builder,
    Const,
    Effect,
    Failure,
    Node,
    Size,
    variables_in,
)
from qiln.ops.array import Term, check, size
from qiln.ops.core import outer_calls
from qiln.ops.quantum import gates
from qiln.ops.quantum.instructions import Gate, Modified

_TOO_MANY = Failure(MemoryError, "a loop of this circuit has {0:.3g} gates")


def row_count(nodes: Iterable[Node]) -> Size | None:
    total = ZERO
    for node in nodes:
        op = node.op
        if outer_calls(node):
            return None
        if Effect.QUANTUM not in node.effects:
            continue
        if isinstance(op, Gate) and not op.has_matrix:
            total += len(gates.GATES[op.gate].steps)
            continue
        if not isinstance(op, Modified) and op.name != "for":
            return None
        each = row_count(node.regions[0].nodes)
        if each is None or not node.regions[0].defines.isdisjoint(variables_in([each])):
            return None
        total += each * node.sizes[0].clamped() if node.sizes else each
    return total


def check_count(builder: Builder, count: Size) -> None:
    """As an integer, the count could wrap round."""
    estimate = zero = Term(builder, Const(0, FLOAT64))
    for monomial, coefficient in count.terms:
        term = zero.like(float(coefficient))
        for atom in monomial:
            term = term * zero.of(size(builder, Size.of(atom))).astype(FLOAT64)
        estimate = estimate + term
    check(builder, estimate.less(float(MAX_ELEMENTS)).operand, _TOO_MANY, [estimate.operand])
