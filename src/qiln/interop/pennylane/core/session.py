"""What one trace knows about PennyLane: whose code is running, and which queues are open.

PennyLane's own stack of queues is shared by all threads, so a trace keeps another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import pennylane as qml

from qiln.api.core import assigned
from qiln.interop.pennylane.core import internals
from qiln.ir import CompileError, Operand
from qiln.quantum import Run, maybe_running
from qiln.trace.core import Provenance, Scope, Signal, Storage, current
from qiln.trace.outside import Outside
from qiln.trace.values import birth_of, born, running_plugin

_NEEDS_LIST = "PennyLane must see these operators as a list, to transform or broadcast them"
_UNSEEN = "PennyLane records this function, and cannot see qiln's gates or modifiers. Use its own"


class NeedsListError(CompileError):
    """An operator is queued in a run-time loop or branch, and PennyLane needs a tape of them."""


class Frame(NamedTuple):
    """An open queue, or None while recording is stopped, with the circuit's state at its start."""

    queue: Any
    scope: Scope
    run: Run | None
    emitted: int
    modifiers: int


class Stream:
    """A queue that applies its operators at once, so that run-time loops and branches can stay."""

    def settle(self) -> None:
        """Apply the operators that have been queued since the last call."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Forget those operators instead."""
        raise NotImplementedError


class Discarded:
    """The queue of a function that is run only for its effects."""

    def append(self, item: Any) -> None:
        if any(isinstance(each, qml.ops.MeasurementValue) for each in getattr(item, "data", ())):
            raise TypeError("PennyLane takes no outcome as a parameter")

    def remove(self, item: Any) -> None:
        pass

    def update_info(self, item: Any, **_: Any) -> None:
        pass


class _Misplaced(Discarded):
    """Stands in for the queue inside a QNode of qiln's own, and refuses every operator."""

    def append(self, item: Any, **_: Any) -> None:
        current().refuse(
            f"{getattr(item, 'name', 'this measurement')} is PennyLane's, but the QNode is qiln's. "
            "Make the QNode with pennylane.qnode"
        )


class Session:
    def __init__(self) -> None:
        self.trace = current()
        self.frames: list[Frame] = []
        self.has_control = False
        """Whether PennyLane's own code is running, and not the user's."""
        self.compares_wires = True
        """If false, run-time wires count as different, and the circuit checks that as it runs."""
        self.trainable: WeakKeyDictionary[Storage, bool] = WeakKeyDictionary()
        """The `requires_grad` of the arrays that stand for PennyLane's tensors."""
        self.trainable_values: set[Operand | None] = set()
        self.has_tensors = False
        self.queued = 0
        self.unfinished = 0
        """How many of the user's operators are being initialised, and so cannot be applied."""
        self.sealed: list[Storage] | None = None
        """The arrays that the operators of the innermost QNode hold, which must not be written."""
        self.outcome_errors: list[Exception] = []
        """What PennyLane has raised when asked for the truth of a symbolic outcome."""

    @property
    def queue(self) -> Any:
        run = maybe_running()
        # A queue that was opened outside the running circuit does not apply inside it.
        if self.frames and self.frames[-1].run is run:
            return self.frames[-1].queue
        return None if run is None else _Misplaced()

    @property
    def streams(self) -> bool:
        return isinstance(self.queue, Stream)

    @property
    def has_own_arrays(self) -> bool:
        return bool(self.trainable)

    def push(self, queue: Any) -> None:
        run = maybe_running()
        counts = (len(run.emitted), len(run.modifiers)) if run else (0, 0)
        self.frames.append(Frame(queue, self.trace.scope, run, *counts))

    def pop(self) -> Any:
        queue, _, run, emitted, _ = self.frames.pop()
        # qiln's own gates go straight into the circuit, so a tape would miss them.
        if run and len(run.emitted) > emitted and not isinstance(queue, Stream | None):
            self.trace.refuse(_UNSEEN)
        return queue

    @contextmanager
    def recording(self, queue: Any) -> Iterator[None]:
        self.push(queue)
        try:
            yield
        finally:
            self.pop()

    def control(
        self, is_pennylanes: bool, compares_wires: bool = True
    ) -> AbstractContextManager[None]:
        """Say whose code runs in the block."""
        return assigned(self, has_control=is_pennylanes, compares_wires=compares_wires)

    def append(self, item: Any, **notes: Any) -> None:
        """Queue an operator or a measurement, in place of `QueuingManager.append`."""
        if (queue := self.queue) is None:
            if not self.frames:
                self._require_no_outer_queue()
            return
        if isinstance(queue, Discarded):
            queue.append(item)
            return
        trace, frame, message, kind = self.trace, self.frames[-1], "", CompileError
        is_outside, made_in = trace[Outside].holds(item), birth_of(item) or trace.scope
        # Only a stream takes an item in a run-time loop or branch, and only an operator made there.
        if isinstance(item, qml.measurements.MeasurementProcess):
            message = "a QNode must take the same final measurements on all paths"
        elif not self.streams:
            message, kind = _NEEDS_LIST, NeedsListError
            if frame.run and len(frame.run.modifiers) > frame.modifiers:
                trace.refuse(_UNSEEN)
        elif is_outside or made_in is not trace.scope:
            message = "one operator is queued only once"
        if message:
            message += ", so this cannot depend on a run-time loop or branch"
            trace[Provenance].happens_once(frame.scope, kind(message, trace.location))
        self.queued += 1
        queue.append(item if is_outside else born(item), **notes)

    def _require_no_outer_queue(self) -> None:
        """The plain function would put this operator in the caller's circuit."""
        outside, records = self.trace[Outside], internals.records_in_this_thread
        if records():
            self.trace.refuse(
                "a compiled function cannot add gates to a QNode that is not compiled. "
                "Compile the QNode"
            )
        if not outside.holds(records):
            outside.guard(outside.source_of(records, "PennyLane's queue"), records)

    def settle(self) -> None:
        if not self.unfinished and isinstance(queue := self.queue, Stream):
            queue.settle()

    def run(self, action: Callable[[], Any], compares_wires: bool = True) -> Any:
        """Run PennyLane's code, and then apply the operators that it has left in the queue."""
        self.settle()
        try:
            with self.control(True, compares_wires):
                result = action()
        except BaseException as error:
            if isinstance(queue := self.queue, Stream):
                queue.abandon()
            # NumPy wraps whatever a traced value raises as it is stored in a plain array.
            if type(error) is ValueError and isinstance(error.__cause__, Signal | CompileError):
                raise error.__cause__ from None
            raise
        self.settle()
        return result


def session() -> Session:
    return cast(Session, running_plugin())
