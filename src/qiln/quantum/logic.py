"""What `~`, `&`, `|` and `^` mean once a circuit has measured.

An outcome is a Python bool, but PennyLane's programs expect these operators to be logical. So `~`
negates a bool, and a 0 or 1 that is computed from outcomes. Other integers keep their bits, as a
packed syndrome must, unless the circuit is one that PennyLane itself could run.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from qiln import ops
from qiln.ir import BOOL, INDEX, Effect, Var
from qiln.quantum.devices import maybe_running
from qiln.trace import core


def _sources(values: Sequence[Any]) -> set[Var]:
    """All that these numbers are computed from."""
    trace, seen = core.current(), set[Var]()
    todo = [value.read() for value in values if isinstance(value, core.Scalar)]
    while todo:
        if isinstance(var := todo.pop(), Var) and var not in seen:
            seen.add(var)
            todo += trace.definitions[var].uses if var in trace.definitions else ()
    return seen


@core.implements("logic on outcomes")
def _logic(function: Any, values: Sequence[Any]) -> Any:
    """Gives `NotImplemented` where the operator has its usual meaning."""
    run, negates = maybe_running(), function is operator.invert
    if run is None or not all(map(core.is_number, values)):
        return NotImplemented
    if all(core.dtype_of(value) == BOOL for value in values):
        return values[0] ^ True if negates and core.is_weak(values[0]) else NotImplemented
    trace, sources = run.trace, _sources(values)
    nodes = list(filter(None, map(trace.definitions.get, sources)))
    is_sure = any(Effect.QUANTUM in node.effects for node in nodes)
    # A carry of a loop that is still being traced may yet be given an outcome.
    loops = trace[core.Provenance].loop_params
    if not is_sure and not any(var in loops and var in loops[var].memo.params for var in sources):
        return NotImplemented
    if run.is_logical(is_sure):
        return function(*(value != 0 for value in values))
    if is_sure and negates and values[0].dtype.kind in "iu":
        # `~` is logical on an integer that can only be 0 or 1.
        for node in nodes:
            is_conversion = isinstance(node.op, ops.Convert)
            if is_conversion and node.operands[0].dtype == BOOL and node.result.type == INDEX:
                trace.facts.assume_between(node.result, 0, 1)
        least, most = trace.facts.range(core.as_size(values[0]))
        if least >= 0 and most <= 1:
            return values[0] == 0
    return NotImplemented
