"""Makes a QNode's Python act once for each call, though its circuit runs for each shot or path.

Where the operators cannot go on a tape, because a random number chooses them, each run takes back
what it has assigned. All runs then see the same numbers. A *rehearsal* at the end runs the function
once more for its effects, with PennyLane's own outcomes and no circuit.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pennylane as qml

from qiln.api.jit import Span
from qiln.interop.pennylane.core.session import Discarded, session
from qiln.ir import Effect, Op, Region
from qiln.quantum import Run
from qiln.trace.core import States, Storage, Suspects, Unreachable, current, faults
from qiln.trace.values import Journal, Place

_PRINTS = ("print", "debug.print")
_REPEATABLE = ("updating outside objects", "raise", "round")
"""The labels of the calls that qiln itself makes, and that do no harm when they are repeated."""


class Changes:
    """What the current scope does from now on."""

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
        nodes = Region((), self.span.nodes, ()).walk()
        found = (n.op for n in nodes if not n.regions and n.effects & (Effect.HOST | Effect.WRITES))
        return [op for op in found if getattr(op, "label", None) not in _REPEATABLE]

    def take_back(self, written: set[Any], run: Run) -> bool:
        """Drop the prints and restore these places, if that undoes all. Tells whether it does."""
        calls = self.calls
        if any(getattr(op, "label", None) not in _PRINTS for op in calls):
            return False
        if any(isinstance(each, Storage) for each in written):
            return False
        run.withdrawn.update(map(id, calls))
        for place in written:
            place.assign(self.before.get(place, self.scope[Journal][place]))
        return True


def _is_about_outcome(error: Exception) -> bool:
    """Whether it was raised by code that was handling one of PennyLane's symbolic outcomes."""
    # An AttributeError names its object.
    subjects = [getattr(error, "obj", None), *faults.variables_at(error).values()]
    return any(issubclass(type(each), qml.ops.MeasurementValue) for each in subjects)


def attempt(action: Callable[[], Any]) -> list[Any]:
    """Its result in a list, which is empty if it needs outcomes that have values."""
    suspects = current()[Suspects]
    known = len(suspects)

    def has_failed() -> bool:
        """In a run-time loop or branch an error is put off. The user's own are no obstacle."""
        return any(
            doubt or isinstance(error, TypeError) or _is_about_outcome(error)
            for error, doubt in suspects[known:]
        )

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
    """Tells whether PennyLane could run the function."""
    with session().control(False), session().recording(Discarded()):
        return bool(attempt(body))
