"""Makes the side effects of a QNode's function happen once, though its circuit runs for each shot.

Usually the function is recorded on a tape. That fails if a random number chooses the operators.
Then each run of the circuit undoes its assignments, so that all runs see the same numbers. A final
*rehearsal* runs the function once more for its effects, with symbolic outcomes and no circuit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pennylane as qml

from qiln.api.core import Span
from qiln.interop.pennylane.core.session import Discarded, session
from qiln.ir import Effect, Op, walk
from qiln.quantum import Run
from qiln.trace.core import States, Storage, Suspects, Unreachable, current
from qiln.trace.values import Journal, Place

_PRINTS = ("print", "debug.print")
_REPEATABLE = ("updating outside objects", "raise", "round")
"""The labels of the calls that qiln itself makes, and that do no harm when they are repeated."""


class Changes:
    """The writes and the calls into Python that the current scope makes from now on."""

    def __init__(self) -> None:
        self.scope, self.span = current().scope, Span()
        self.before = self._state()

    def _state(self) -> dict[Any, Any]:
        return {place: place.get() for place in self.scope[Journal]} | dict(self.scope[States])

    def written(self) -> set[Place | Storage]:
        """The variables, members and arrays from outside the scope that have new values."""
        return {
            each
            for each, value in self._state().items()
            if (each not in self.before or self.before[each] is not value)
            and not (each.scope if isinstance(each, Storage) else each.birth).within(self.scope)
        }

    @property
    def calls(self) -> list[Op]:
        """The calls into Python, and the writes to arrays that it shares."""
        nodes = walk(self.span.nodes)
        found = (n.op for n in nodes if not n.regions and n.effects & (Effect.HOST | Effect.WRITES))
        return [op for op in found if getattr(op, "label", None) not in _REPEATABLE]

    def take_back(self, written: set[Any], run: Run) -> bool:
        """Drop the prints and restore these places. False if there are other effects too."""
        calls = self.calls
        if any(getattr(op, "label", None) not in _PRINTS for op in calls):
            return False
        if any(isinstance(each, Storage) for each in written):
            return False
        run.withdrawn.update(map(id, calls))
        for place in written:
            place.assign(self.before.get(place, self.scope[Journal][place]))
        return True


def _needs_outcome(error: Exception) -> bool:
    """Whether it comes from using one of PennyLane's symbolic outcomes as if it were a number."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, qml.ops.MeasurementValue)
    return isinstance(error, TypeError) or error in session().outcome_errors


def attempt(action: Callable[[], Any]) -> list[Any]:
    """Run it with symbolic outcomes. Gives `[result]`, or `[]` if it needs their values."""
    suspects = current()[Suspects]
    known = len(suspects)

    def has_failed() -> bool:
        # In a run-time loop or branch, an exception is deferred to run time and only recorded.
        # One that the user raises on purpose is no reason to give up.
        return any(doubt or _needs_outcome(error) for error, doubt in suspects[known:])

    try:
        result = action()
    except Exception:
        return []
    except Unreachable:
        if has_failed():
            return []
        raise
    return [] if has_failed() else [result]


def rehearse(body: Callable[[], Any]) -> bool:
    """Trace the function for its effects alone, and say whether that was possible."""
    with session().control(False), session().recording(Discarded()):
        return bool(attempt(body))
