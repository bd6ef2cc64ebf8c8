"""A first look for the loops that `hoisting.py` may version, which needs no range analysis."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from qiln import analysis, ops
from qiln.ir import Effect, Node
from qiln.optimize.stencils import may_be_time_loop

MIN_COUNT = 8
"""A single loop that is known to be shorter than this keeps its checks."""
MAX_NODES = 600
"""The largest nest to copy."""
_UNCOPIED = Effect.HOST | Effect.QUANTUM | Effect.MEMORY


def may_be_root(node: Node, checks: Collection[Node]) -> bool:
    op = node.op
    if not isinstance(op, ops.Loop) or op.conditional or op.cold or node.effects & _UNCOPIED:
        return False
    inside = list(node.body.walk()) if Effect.RAISES in node.effects else []
    if len(inside) > MAX_NODES or any(isinstance(each.op, ops.Call) for each in inside):
        return False
    is_short = (node.sizes[0].constant or MIN_COUNT) < MIN_COUNT and not has_loop(inside)
    if is_short or not inside:
        return False
    if may_be_time_loop(node) and not any(
        isinstance(n.op, ops.Loop) and analysis.is_leaf(n) for n in inside
    ):
        return False  # Its time goes to kernels, and `tile-in-time` needs no second copy.
    # A first look, which spares most loops the analysis: do any checks depend on counters alone?
    data = set(ops.boundary(node).params)
    for each in inside:
        if isinstance(each.op, ops.Loop):
            data.update(ops.boundary(each).params)
        if each.regions or isinstance(each.op, ops.View) or not data.isdisjoint(each.uses):
            data.update(each.results)
    own = [each for each in inside if each in checks]
    affine = {check for check in own if data.isdisjoint(check.uses)}
    if len(affine) in (0, len(own)):
        return bool(affine)
    for loop in (each for each in (node, *inside) if isinstance(each.op, ops.Loop)):
        mine = [each in affine for each in loop.body.walk() if each in checks]
        if mine and 2 * sum(mine) >= len(mine) and analysis.is_leaf(loop):
            return True
    return False


def has_loop(inside: Iterable[Node]) -> bool:
    return any(isinstance(node.op, ops.Loop) for node in inside)
