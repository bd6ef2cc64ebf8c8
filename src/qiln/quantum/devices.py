"""Devices, and the circuit that is being traced on one."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qiln.api.core import dtype, escaped, is_value, rank
from qiln.api.lax import run as run_with
from qiln.api.pickling import Portable, Saved
from qiln.ir import INT64, INT64_MIN, CompileError, Location, Node, Op, Operand, Size, Type
from qiln.ops import MAX_QUBITS
from qiln.quantum.known_arrays import array, insist, known, length, possible_values, traced
from qiln.simulators import Simulator
from qiln.simulators.statevector import StateVector
from qiln.trace.calls import aware
from qiln.trace.control import each_object
from qiln.trace.core import Array, Scope, Tracer, active, as_size, current, integer
from qiln.trace.numbers import BoolLogic
from qiln.trace.values import Choice, Range, RunTimeList

SIMULATORS = ("default.qubit", "lightning.qubit", "qiln.qubit")
NULL = "null.qubit"
_MOST_WATCHED = 46
"""The limit on qubits for a circuit that is only drawn, and so seldom needs its state."""


RowPicker = Callable[[Array], Any]
"""Gives the row of a batch of parameters that the running circuit is for."""


class At(NamedTuple):
    """Wires by their positions on the device, which have been checked: one, or a vector of them."""

    positions: Any


class Device(Portable, kind="device"):
    """`count` is None until a circuit shows its wires. `labels` is None if they are 0, 1, 2, ..."""

    def __init__(self, name: str, wires: Any, shots: Any, seed: Any, c_dtype: Any) -> None:
        self.name, self.shots, self.c_dtype = name, shots, np.dtype(c_dtype)
        self.seeds: Any = None
        if seed is not None and not isinstance(seed, str):
            self.seeds = run_with(np.random.default_rng, seed)
        self.labels: tuple[Hashable, ...] | None = None
        if isinstance(wires, Range) and wires.start == 0 and wires.step == 1:
            wires = wires.stop
        if wires is None or (is_value(wires) and not rank(wires)):
            self.count = wires if wires is None else integer(as_size(wires))
            return
        labels = tuple(map(_label, known(wires)))
        if len(set(labels)) < len(labels):
            raise ValueError(f"the wires of a device must differ, but they are {list(labels)}")
        self.count = len(labels)
        self.labels = None if labels == tuple(range(len(labels))) else labels

    def _saved(self) -> Saved:
        wires, c_dtype = self.labels or self.count, self.c_dtype.name
        settings = {"name": self.name, "wires": wires, "shots": self.shots, "c_dtype": c_dtype}
        return settings, (self.seeds,)

    def _restore(self, *held: Any, **settings: Any) -> None:
        super()._restore(seed=held[0], **settings)

    @property
    def wires(self) -> Any:
        if self.labels or self.count is None:
            return self.labels
        return Range(0, self.count, 1) if isinstance(self.count, Tracer) else range(self.count)

    def __repr__(self) -> str:
        return f"<{self.name} device>"


@aware
def device(
    name: str,
    wires: Any = None,
    *,
    shots: Any = None,
    seed: Any = None,
    c_dtype: Any = np.complex128,
) -> Device:
    """qiln's state-vector simulator, under any of PennyLane's names for one.

    Args:
        name: "default.qubit", "lightning.qubit" or "qiln.qubit". "null.qubit" simulates nothing.
        wires: Their number, which may be a run-time value, or their labels. Without them, a circuit
            has the wires that its gates use.
        shots: How often to sample each circuit. Without them, results are exact.
        seed: Makes the sequence of this device's samples reproducible.
        c_dtype: complex128, or complex64 for half the memory and about twice the speed.
    """
    if name not in (*SIMULATORS, NULL):
        raise ValueError(f"there is no device {name!r}. Use one of {[*SIMULATORS, NULL]}")
    if np.dtype(c_dtype).name not in ("complex64", "complex128"):
        raise ValueError(f"c_dtype must be complex64 or complex128, not {np.dtype(c_dtype)}")
    return Device(name, wires, shots, seed, c_dtype)


def _label(wire: Any) -> Hashable:
    """A label must be known, so the program is specialised on a run-time integer."""
    label: Hashable = operator.index(wire) if isinstance(wire, np.integer | Tracer) else wire
    return label


def listed(wires: Any) -> Any:
    """Wires as a list of labels, or as a traced vector if their number is a run-time value."""
    if isinstance(wires, Range | RunTimeList):
        wires = array(wires, INT64)
    wires = known(wires)
    if isinstance(wires, Array) and wires.extents:
        if len(wires.extents) > 1 or wires.dtype.kind not in "iu":
            message = f"an array of wires must be a vector of integers, not of {wires.dtype}"
            raise ValueError(message)
        count = wires.extents[0].constant
        return wires if count is None else [wires[k] for k in range(count)]
    if isinstance(wires, np.ndarray):
        wires = wires.tolist()
    several = isinstance(wires, list | tuple | range | set | frozenset)
    return list(wires) if several and not isinstance(wires, At) else [wires]


@cache
def memory_limit() -> int:
    """The bytes of memory that this process can have."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    # A container's limit is in one of these files, for cgroups v2 and v1.
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)


class Run:
    """One trace of a quantum function. `found` has the wires so far of a device that lists none.

    `shifts` is the number of derivatives to take by shifted angles, or None to simulate nothing.
    """

    def __init__(self, device: Device, found: list[Hashable], shifts: int | None) -> None:
        self.device, self.found, self.trace = device, found, current()
        self.labels = device.labels if device.count is not None else tuple(found)
        self.count = device.count if device.count is not None else max(len(found), 1)
        self.simulator: Simulator | None = None
        if device.name != NULL and shifts is not None:
            self.simulator = StateVector(device.c_dtype.name, shifts)
        self.emitted: list[Op] = []
        """The op of every gate so far. Each is an object of its own."""
        self.uses: list[list[Any]] = []
        """On a device that lists no wires, the positions of each operation, in circuit order."""
        self.withdrawn: set[int] = set()
        """The `id`s of the gates that turned out to be parts of observables or of other gates."""
        self.modifiers: list[str] = []
        self.outcomes: Any = None
        """Decides the outcomes of mid-circuit measurements."""
        self.pick_row: RowPicker | None = None
        self.is_logical: Callable[[bool], bool] = lambda is_sure: False
        """Whether `~&|^` are logical on a number that comes from outcomes, surely or perhaps."""
        self.finished: list[Scope] = []
        """Where final measurements have been taken."""
        self.late: list[tuple[Op, Location]] = []
        """The gates after a final measurement. Each is an error unless it is withdrawn."""
        self.state_type = self._allocate()
        self.size = self.state_type.shape[0]

    @property
    def shown_labels(self) -> tuple[str, ...]:
        labels = self.labels or ()
        return () if labels == tuple(range(len(labels))) else tuple(map(str, labels))

    @contextmanager
    def open(self) -> Iterator[None]:
        trace, token, negates = self.trace, running.set(self), self.trace[BoolLogic].negates_bools
        self.finished, self.late = [], []
        try:
            yield
        finally:
            running.reset(token)
            trace[BoolLogic].negates_bools = negates
        for op, location in self.late:
            if id(op) not in self.withdrawn:
                raise CompileError("this comes after a final measurement. Move it before", location)

    def add(self, op: Op, operands: Sequence[Operand], location: Location | None = None) -> None:
        """Emit a gate."""
        trace = self.trace
        self.emitted.append(op)
        trace.add(Node(op, operands, (), location=location or trace.location))
        self.note(op)

    def note(self, op: Op) -> None:
        if any(map(self.trace.scope.within, self.finished)):
            self.late.append((op, self.trace.location))

    def unbatched(self, parameter: Any, axes: int) -> Any:
        """A parameter that should have so many axes. With one more, this circuit's row of it."""
        if rank(parameter) != axes + 1:
            return parameter
        if self.pick_row is None:
            self.trace.refuse("a batch of parameters cannot be exported. Export one circuit")
        return self.pick_row(traced(parameter))

    def _allocate(self) -> Type:
        """Check that the state fits in memory, and give its type."""
        count, simulator = self.count, self.simulator
        insist(count >= 1, ValueError, "a device needs at least one wire, not {0}", count)
        if simulator is None:
            return Type(self.device.c_dtype, (Size.of(1),))
        # Wires are bits of an int64 mask, whatever the memory allows.
        most = min(simulator.most_qubits(memory_limit()), MAX_QUBITS)
        most = _MOST_WATCHED if self.trace.options.watcher else most
        needed = simulator.memory(count)
        message = f"the state of {{0}} qubits needs {{1:.0f}} bytes, but there are {memory_limit()}"
        insist(count <= most, MemoryError, message, count, needed)
        type = simulator.state_type(count)
        self.trace.facts.assume_extent(type.shape[0])
        return type

    def position(self, wire: Any) -> Any:
        """The wire's position on the device. A device that lists no wires gains this one."""
        if isinstance(wire, At):
            return wire.positions
        if isinstance(wire, Choice):
            return each_object(wire, self.position)
        if is_value(wire) and (rank(wire) or dtype(wire).kind not in "biu"):
            raise ValueError(f"a wire must be an integer or a label, not a {dtype(wire)} value")
        if self.device.count is None:
            return self._gained(wire)
        if isinstance(wire, Tracer):
            return self._run_time_positions(integer(as_size(wire)))
        wire = _label(wire)
        if self.labels is not None and wire in self.labels:
            return self.labels.index(wire)
        is_number = self.labels is None and isinstance(wire, int) and wire >= 0
        self.require_on_device(is_number and wire < self.count, name=escaped(repr(wire)))
        return wire

    def _gained(self, wire: Any) -> Any:
        """A wire that outcomes choose gives the device each wire that they could choose."""
        try:
            labels = [_label(wire)]
        except CompileError:
            if (found := possible_values(wire)) is None:
                self.trace.refuse(
                    "a device without wires must know which wires its circuit can use, but this "
                    "one is found only as the circuit runs. Pass wires= to the device"
                )
            labels = list(found)
        self.found += [label for label in labels if label not in self.found]
        if len(labels) == 1:
            return self.found.index(labels[0])
        self.note_use(list(map(self.found.index, labels)))
        return self._run_time_positions(integer(as_size(wire)))

    def require_on_device(self, condition: Any, *wire: Any, name: str = "{1}") -> None:
        known = (
            "{0} wires" if self.labels is None else f"the wires {escaped(str(list(self.labels)))}"
        )
        message = f"wire {name} is not on the device, which has {known}"
        insist(condition, ValueError, message, self.count, *wire)

    def _run_time_positions(self, wires: Any) -> Any:
        positions = wires
        if self.labels is not None:
            # A wire that matches no label keeps the position -1, and fails the check below.
            positions = wires * 0 - 1
            for k, label in enumerate(self.labels):
                if isinstance(label, int):
                    positions = np.where(wires == label, k, positions)[()]
        inside = (positions >= 0) & (positions < self.count)
        if rank(wires):
            # The message names the largest of the wrong wires.
            inside, wires = np.all(inside), np.max(wires, where=~inside, initial=INT64_MIN)
        self.require_on_device(inside, wires)
        return positions

    def positions(self, wires: Any) -> list[Any]:
        """Each is one position, or a vector of them."""
        wires = listed(wires)
        if isinstance(wires, Array) and self.device.count is not None:
            return [self._run_time_positions(wires.astype(INT64))]
        found = [self.position(wire) for wire in wires]
        self.note_use(found)
        return found

    def note_use(self, positions: Sequence[Any]) -> None:
        if self.device.count is None:
            self.uses.append([each for each in positions if isinstance(each, int)])

    def vector(self, wires: Any) -> Any:
        """The positions of different wires, as one array."""
        is_interval = isinstance(wires, Range) and isinstance(wires.step, int) and wires.step == 1
        if is_interval and self.labels is None:
            # An interval repeats no wire, so only its ends need a check.
            start, stop, count = wires.start, wires.stop, self.count
            first_wrong = np.where(start < 0, start, np.maximum(start, count))[()]
            fits = (stop <= start) | (start >= 0) & (stop <= count)
            self.require_on_device(fits, first_wrong)
            return array(wires, INT64)
        positions = self.positions(wires)
        self.require_distinct(positions)
        return _joined(positions)

    def require_distinct(self, positions: Sequence[Any]) -> None:
        if any(map(rank, positions)) or sum(isinstance(p, Tracer) for p in positions) > _COMPARED:
            ordered = np.sort(_joined(positions))
            repeated = np.max(ordered[1:], where=ordered[1:] == ordered[:-1], initial=-1)
            self._repeated(repeated < 0, repeated)
            return
        seen: set[Any] = set()
        for k, position in enumerate(positions):
            if not isinstance(position, Tracer):
                self._repeated(position not in seen, position)
                seen.add(position)
            for other in positions[:k]:
                if isinstance(position, Tracer) or isinstance(other, Tracer):
                    self._repeated(position != other, position)

    def _repeated(self, distinct: Any, position: Any) -> None:
        # Only a check that may fail needs its message.
        if distinct is True:
            return
        name = "{0}"
        if self.labels is not None and not isinstance(position, Tracer):
            name = escaped(repr((*self.labels, *self.found[len(self.labels) :])[position]))
        elif self.labels is not None:
            name = "number {0} of the device"
        insist(distinct, ValueError, f"wire {name} is used twice in one operation", position)


_COMPARED = 5
"""Up to so many run-time wires are compared pair by pair. More are sorted first."""


def _joined(positions: Sequence[Any]) -> Any:
    if not any(map(rank, positions)):
        return array(list(positions), INT64)
    parts = [each if rank(each) else array([each], INT64) for each in positions]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def count_of(positions: Sequence[Any]) -> Any:
    return sum(length(each) if rank(each) else 1 for each in positions)


running: ContextVar[Run | None] = ContextVar("running", default=None)


def maybe_running() -> Run | None:
    run = running.get()
    return run if run is not None and run.trace is active.get() else None


def this_run(what: str) -> Run:
    if (run := maybe_running()) is None:
        trace = active.get()
        message = f"{what} is outside any QNode. Call it in a function that qnode(device) decorates"
        raise CompileError(message, None if trace is None else trace.location)
    return run
