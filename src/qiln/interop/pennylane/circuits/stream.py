"""The queue of a QNode whose loops and branches stay in the compiled program.

PennyLane queues each operator as it is made, and takes it out again when it becomes part of an
observable or of another operator. So each is applied at once, and its gates are withdrawn if need
be. One that cannot be applied is an error only if it is still there at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pennylane as qml

from qiln.api.core import Span
from qiln.interop.pennylane.circuits import applying
from qiln.interop.pennylane.core import Stream, wires_of
from qiln.ir import CompileError, Op, walk
from qiln.quantum import Run, emit
from qiln.trace.core import Provenance, Scope


@dataclass
class _Entry:
    """A queued item, with the gates that applying it has emitted or the error that it raised."""

    item: Any
    scope: Scope
    notes: dict[str, Any]
    gates: list[Op] = field(default_factory=list)
    error: Exception | None = None


class Circuit(Stream):
    def __init__(self, run: Run) -> None:
        self.run, self.trace, self.gates, self.span = run, run.trace, applying.Gates(run), Span()
        self.entries: dict[int, _Entry] = {}
        self.pending: list[_Entry] = []

    def append(self, item: Any, **notes: Any) -> None:
        if id(item) not in self.entries:
            self.entries[id(item)] = entry = _Entry(item, self.trace.scope, notes)
            self.pending.append(entry)

    def remove(self, item: Any) -> None:
        if (entry := self.entries.get(id(item))) is None:
            return
        if entry.error is None and _is_operator(item):
            message = (
                f"{item.name} was applied outside this run-time loop or branch, so it cannot "
                "become part of another operator here. Make it here, or outside the QNode"
            )
            error = CompileError(message, self.trace.location)
            self.trace[Provenance].happens_once(entry.scope, error)
        self.run.withdrawn.update(map(id, self.entries.pop(id(item)).gates))

    def update_info(self, item: Any, **notes: Any) -> None:
        if id(item) in self.entries:
            self.entries[id(item)].notes.update(notes)

    def get_info(self, item: Any) -> dict[str, Any]:
        return self.entries[id(item)].notes

    def has_applied(self, item: Any) -> bool:
        return id(item) in self.entries and bool(self.entries[id(item)].gates)

    def abandon(self) -> None:
        self.pending = []

    def settle(self) -> None:
        pending, self.pending = self.pending, []
        for entry in pending:
            if self.entries.get(id(entry.item)) is entry and _is_operator(entry.item):
                self._apply(entry)

    def _apply(self, entry: _Entry) -> None:
        run, start = self.run, len(self.run.emitted)
        if entry.scope is not self.trace.scope:
            self.trace.refuse(f"{entry.item.name} was made by code that qiln cannot follow")
        try:
            applying.apply(self.gates, entry.item)
        except Exception as error:
            entry.error = error  # It is raised in `close`, if the operator is still queued.
            if getattr(error, "location", None) is None:
                error.location = self.trace.location  # type: ignore[attr-defined]
            # Identity gates let `close` see whether this code stays in the program. There are
            # two, since an `adjoint` around a single gate would replace it.
            for _ in range(2):
                emit(run, "Identity", [], [])
        entry.gates = run.emitted[start:]

    def close(self) -> list[Any]:
        """Gives the operators and measurements that are left."""
        self.settle()
        # Leave out the entries from a trace of a loop's body that was undone.
        present = {id(node.op) for node in walk(self.span.nodes)}
        left = [
            entry
            for entry in self.entries.values()
            if entry.scope is self.gates.scope or not present.isdisjoint(map(id, entry.gates))
        ]
        has_measured = False
        for entry in left:
            if entry.error is not None:
                raise entry.error
            if has_measured and _is_operator(entry.item):
                raise ValueError(f"{entry.item.name} comes after a final measurement. Move it up")
            has_measured = not _is_operator(entry.item)
        return [entry.item for entry in left]


def _is_operator(item: Any) -> bool:
    return not isinstance(item, qml.measurements.MeasurementProcess)


def has_standard_wires(run: Run, items: Sequence[Any]) -> bool:
    """Whether a device without wires has found just those that PennyLane would, in its order."""
    used = {wire for item in items if _is_operator(item) for wire in wires_of(item)}
    return bool(used) and used == set(run.found) == set(range(len(used)))
