"""What a custom rule gets with `symbolic_zeros`, and how the trace finds out which zeros there are.

A rule is traced at the call. Whether an argument has a tangent shows from how it was computed. But
whether a result has a cotangent shows only later, so the trace then notes that and starts again.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from qiln import ir, ops
from qiln.analysis import Dataflow, positions_in
from qiln.api import core
from qiln.api.control import ShapeDtypeStruct
from qiln.ir import Node, Operand, Var, is_inexact
from qiln.trace.calls import aware
from qiln.trace.core import Retrace, current, integer
from qiln.trace.values import born, new_site


@aware
class SymbolicZero(ShapeDtypeStruct):
    """A tangent or a cotangent that is known to be zero. It has a `shape` and a `dtype`."""

    def __init__(self, aval: Any) -> None:
        super().__init__(aval.shape, aval.dtype)
        self.aval = aval

    def __repr__(self) -> str:
        return "SymbolicZero"


@aware
class CustomVJPPrimal:
    """An argument's `value` for a forward rule, and whether it is `perturbed` by a derivative."""

    def __init__(self, value: Any, perturbed: bool) -> None:
        self.value, self.perturbed = value, perturbed


@aware
def custom_vjp_primal_tree_values(tree: Any) -> Any:
    """The tree with the value of each `CustomVJPPrimal` in its place."""
    return core.map_leaves(lambda x: x.value if isinstance(x, CustomVJPPrimal) else x, tree)


def zero_like(value: Any, kind: type) -> Any:
    dtype, shape = core.type_of(value)
    return born(kind(ShapeDtypeStruct(list(map(integer, shape)), dtype)))


def is_perturbed(operand: Operand) -> bool:
    """Whether a derivative may give it a tangent."""
    state = current().derivatives
    if not state.perturbed:  # A captured program may be differentiated by any input.
        return is_inexact(operand)
    return core.may_depend_on(operand, state.perturbed, derivatives=True)


class _UsedResults(dict[Hashable, set[int]]):
    """In the plan: for each call, those of its inexact results that get a cotangent."""


class _Calls(dict[int, tuple[ops.Custom, Hashable]]):
    """In the trace: the site of each call by the `id` of its op, which copies of a node share."""


def used_results(op: ops.Custom) -> set[int] | None:
    """The inexact results of this call that get a cotangent. None if that is not yet known."""
    trace = current()
    site = new_site((trace.location, op.label))
    trace[_Calls][id(op)] = op, site
    return trace.plan[_UsedResults].get(site)


def note_used_results(
    nodes: Sequence[Node], seeds: Sequence[Var], outputs: Sequence[Operand]
) -> None:
    """Start again unless the backward rules in these nodes were traced for the right cotangents."""
    trace = current()
    if not (calls := trace[_Calls]):
        return
    flow, planned = Dataflow(nodes, derivatives=True), trace.plan[_UsedResults]
    active, before = flow.after(seeds) & flow.before(outputs), dict(planned)
    for node in ir.walk(nodes):
        if id(node.op) in calls and not active.isdisjoint(node.results):
            _, site = calls[id(node.op)]
            used = positions_in(list(filter(is_inexact, node.results)), active)
            planned[site] = planned.get(site, set()).union(used)
    if planned != before:
        raise Retrace
