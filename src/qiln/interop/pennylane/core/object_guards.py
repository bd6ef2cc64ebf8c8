"""Guards the contents of PennyLane's objects from outside, since its code reads them unseen."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import pennylane as qml

from qiln.interop.pennylane.core import autoray_arrays, internals
from qiln.ir import Action
from qiln.trace.core import Axes, Source, current, is_user_class, is_user_function
from qiln.trace.outside import Outside
from qiln.trace.syntax import nested_code
from qiln.trace.values import is_graph, plugin_spec_of, snapshot

_ABSENT = object()
_FIXED = qml.wires.Wires | qml.measurements.Shots


_PARTS: list[tuple[type, Callable[[Any], Any]]] = [
    (qml.CompilePipeline, internals.transforms_of),
    (qml.transforms.core.BoundTransform, operator.attrgetter("tape_transform", "args", "kwargs")),
    (qml.transforms.core.Transform, operator.attrgetter("tape_transform")),
    (qml.measurements.MeasurementProcess, operator.attrgetter("obs")),
    (qml.tape.QuantumScript, operator.attrgetter("operations", "measurements")),
]
"""Objects that are fixed themselves, with the parts of them that may change."""


def _names(code: Any) -> set[str]:
    """The globals and attributes that the code, or a function inside it, may read."""
    return set(code.co_names).union(*map(_names, nested_code(code)))


class Snapshot:
    """All that can change within an object. Calling it tells whether that is still the same."""

    def __init__(self, value: Any) -> None:
        self.members: list[tuple[Any, str, Any]] = []
        self.cells: list[tuple[CellType, Any]] = []
        self.containers: list[tuple[Any, list[Any]]] = []
        self.readings: list[tuple[Callable[[], Any], Any]] = []
        """Each way to read an array, a graph or a device's tracker, and what it gives now."""
        self._seen: dict[int, Any] = {}
        self._visit(value)

    def __call__(self, _: Any) -> bool:
        return (
            all(names.get(key, _ABSENT) is value for names, key, value in self.members)
            and all(cell.cell_contents is value for cell, value in self.cells)
            and all(_are_same(_items(holder), items) for holder, items in self.containers)
            and all(read() == expected for read, expected in self.readings)
        )

    def _note(self, names: Any, keys: Any) -> None:
        for key in keys:
            if key in names:
                self.members.append((names, key, names[key]))
                self._visit(names[key])

    def _note_all(self, holder: Any) -> None:
        self.containers.append((holder, items := _items(holder)))
        self._visit(tuple(items))

    def _note_reading(self, read: Callable[[], Any]) -> None:
        self.readings.append((read, read()))

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value  # Holding the value keeps its `id` from being reused.
        if isinstance(value, np.ndarray):
            self._note_reading(value.tobytes)
        elif isinstance(value, tuple):
            for part in value:
                self._visit(part)
        elif isinstance(value, list | set | dict):
            self._note_all(value)
        elif isinstance(value, qml.operation.Operator) and not is_user_class(type(value)):
            # A gate without parameters, such as X, has nothing that can change.
            if value.data or value.hyperparameters or value.arithmetic_depth:
                self._note(vars(value), internals.STATE)
        elif isinstance(value, qml.QNode):
            # Only the function's identity is kept. The tracer guards what the function reads.
            self.members.append((vars(value), "func", value.func))
            self._note(vars(value), internals.QNODE_STATE)
        elif isinstance(value, qml.devices.Device):
            self._note(vars(value), internals.DEVICE_STATE)
            self._note_reading(lambda: value.tracker.active)
        elif rule := next((r for kind, r in _PARTS if isinstance(value, kind)), None):
            self._visit(rule(value))
        elif is_graph(value):
            self._note_reading(lambda: snapshot(value))
        elif type(value).__module__.startswith("scipy.sparse"):
            self._note(vars(value), ("data", "indices", "indptr"))
        elif _is_record(value):
            self._note_all(value)
            self._visit(type(value))
        else:
            self._visit_code(value)

    def _visit_code(self, value: Any) -> None:
        """PennyLane calls the methods of a user's operator by itself."""
        if isinstance(value, type):
            for base in filter(is_user_class, value.__mro__):
                self._note_all(base)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType) and is_user_function(value):
            # Guard each global that the code names, and each such name in a module that it uses.
            names = _names(value.__code__)
            self._note(value.__globals__, names)
            for found in map(value.__globals__.get, names):
                if isinstance(found, ModuleType):
                    self._note(vars(found), names)
            self._visit(value.__defaults__)
            for cell in value.__closure__ or ():
                self.cells.append((cell, cell.cell_contents))
                self._visit(cell.cell_contents)


def _is_record(value: Any) -> bool:
    """Whether it is an object such as a user's operator or a molecule, with state in attributes."""
    if isinstance(value, type | _FIXED):
        return False
    is_pennylanes = plugin_spec_of(value) is not None and not callable(value)
    return is_pennylanes or isinstance(value, SimpleNamespace) or is_user_class(type(value))


def _attributes(holder: Any) -> dict[str, Any]:
    """The attributes of a class or an object, with its slots, but no dunders or caches."""
    state: Any = vars(holder) if isinstance(holder, type) else object.__getstate__(holder)
    return {
        name: value
        for part in filter(None, state if isinstance(state, tuple) else [state])
        for name, value in part.items()
        if not name.endswith("__") and name not in internals.CACHES
    }


def _items(holder: Any) -> list[Any]:
    if isinstance(holder, list | set):
        return list(holder)
    named = holder if isinstance(holder, dict) else _attributes(holder)
    return [*named, *named.values()]


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def admit_object(source: Source, dynamic: bool | None, axes: Axes) -> Any:
    """What traced code gets for an outside object: an array for a tensor, or else that object."""
    value = source.value
    if isinstance(value, qml.numpy.tensor):
        return autoray_arrays.admit_tensor(source, dynamic, axes)
    if type(value).__module__.startswith("autograd.") and not callable(value):
        current().refuse(
            f"Autograd cannot follow {source.name} into this code. Pass it as an argument, and "
            "keep all that depends on it native"
        )
    current()[Outside].step(Action.IS, source, value)
    guard_contents(source)
    return value


def guard_contents(source: Source) -> None:
    """Make the variant apply only while the object's contents stay as they are now."""
    state = Snapshot(source.value)
    if state.members or state.containers or state.readings:
        current()[Outside].guard(source, state)
