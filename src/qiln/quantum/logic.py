"""What `~`, `&`, `|` and `^` mean once a circuit has measured.

An outcome is a Python bool, but PennyLane's programs expect these operators to be logical. So `~`
negates a bool, and a 0 or 1 that is computed from outcomes. Other integers keep their bits, as a
packed syndrome must, unless the circuit is one that PennyLane itself could run.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from qiln.ir import BOOL, Effect, Var
from qiln.quantum.devices import maybe_running
from qiln.trace.context import current
from qiln.trace.tracers import Scalar, as_size, dtype_of, implements, is_number, is_weak


def comes_from_outcomes(value: Any) -> bool:
    """Whether it is computed from the result of a measurement, or of a loop or branch with one."""
    trace, seen = current(), set[Var]()
    todo = [value.read()] if isinstance(value, Scalar) else []
    while todo:
        if not isinstance(var := todo.pop(), Var) or var in seen:
            continue
        seen.add(var)
        if (node := trace.definitions.get(var)) is not None:
            if Effect.QUANTUM in node.effects:
                return True
            todo += node.uses
    return False


@implements("logic on outcomes")
def _logic(function: Any, values: Sequence[Any]) -> Any:
    """Gives `NotImplemented` where the operator has its usual meaning."""
    run, negates = maybe_running(), function is operator.invert
    if run is None or not all(map(is_number, values)):
        return NotImplemented
    if all(dtype_of(value) == BOOL for value in values):
        return values[0] ^ True if negates and is_weak(values[0]) else NotImplemented
    if not any(map(comes_from_outcomes, values)):
        return NotImplemented
    if run.is_logical():
        return function(*(value != 0 for value in values))
    if negates and values[0].dtype.kind in "iu":
        least, most = run.trace.facts.range(as_size(values[0]))
        if least >= 0 and most <= 1:
            return values[0] == 0
    return NotImplemented
