"""Guards for PennyLane's objects from outside, which its code reads where no trace can see."""

from __future__ import annotations

import operator
from types import CellType, FunctionType
from typing import Any

import numpy as np
import pennylane as qml

from qiln.plugin import internals
from qiln.trace.context import current
from qiln.trace.foreign import is_user_class, is_user_function
from qiln.trace.outside import Source
from qiln.trace.source import nested_code

_ABSENT = object()


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*map(_names, nested_code(code)))


def _graph_text(graph: Any) -> str:
    return repr((list(graph.nodes(data=True)), list(graph.edges(data=True))))


def is_graph(value: Any) -> bool:
    return any(base.__module__.startswith("networkx.") for base in type(value).__mro__)


class Snapshot:
    """All that can change within an object. Calling it tells whether that is still the same."""

    def __init__(self, value: Any) -> None:
        self.members: list[tuple[Any, str, Any]] = []
        self.cells: list[tuple[CellType, Any]] = []
        self.containers: list[tuple[Any, list[Any]]] = []
        self.arrays: list[tuple[np.ndarray, bytes]] = []
        self.graphs: list[tuple[Any, str]] = []
        self._seen: dict[int, Any] = {}
        self._visit(value)

    def __call__(self, _: Any) -> bool:
        return (
            all(names.get(key, _ABSENT) is value for names, key, value in self.members)
            and all(cell.cell_contents is value for cell, value in self.cells)
            and all(_are_same(_items(holder), items) for holder, items in self.containers)
            and all(array.tobytes() == data for array, data in self.arrays)
            and all(_graph_text(graph) == text for graph, text in self.graphs)
        )

    def _note(self, names: Any, keys: Any) -> None:
        for key in keys:
            if key in names:
                self.members.append((names, key, names[key]))
                self._visit(names[key])

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            self.arrays.append((value, value.tobytes()))
        elif isinstance(value, list | tuple | dict):
            if not isinstance(value, tuple):
                self.containers.append((value, _items(value)))
            for part in _items(value):
                self._visit(part)
        elif isinstance(value, qml.operation.Operator):
            is_users = is_user_class(type(value))
            if is_users or value.data or value.hyperparameters or value.arithmetic_depth:
                self._note(vars(value), internals.STATE)
            self._visit(type(value))
        elif isinstance(value, qml.QNode):
            self.members.append((vars(value), "func", value.func))
            self._note(vars(value), internals.QNODE_STATE)
        elif isinstance(value, qml.devices.Device):
            self._note(vars(value), internals.DEVICE_STATE)
        elif isinstance(value, qml.CompilePipeline):
            self._visit(internals.transforms_of(value))
        elif isinstance(value, qml.transforms.core.BoundTransform):
            self._visit((value.tape_transform, value.args, value.kwargs))
        elif isinstance(value, qml.transforms.core.Transform):
            self._visit(value.tape_transform)
        elif isinstance(value, qml.measurements.MeasurementProcess):
            self._visit(value.obs)
        elif isinstance(value, qml.tape.QuantumScript):
            self._visit((value.operations, value.measurements))
        elif is_graph(value):
            self.graphs.append((value, _graph_text(value)))
        elif type(value).__module__.startswith("scipy.sparse"):
            self._note(vars(value), ("data", "indices", "indptr"))
        else:
            self._visit_code(value)

    def _visit_code(self, value: Any) -> None:
        """PennyLane calls the methods of a user's operator by itself."""
        if isinstance(value, type):
            for base in filter(is_user_class, value.__mro__):
                self._note(vars(base), [name for name in vars(base) if name[0] != "_"])
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType) and is_user_function(value):
            self._note(value.__globals__, _names(value.__code__))
            for cell in value.__closure__ or ():
                self.cells.append((cell, cell.cell_contents))
                self._visit(cell.cell_contents)


def _items(holder: Any) -> list[Any]:
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def guard_contents(source: Source) -> None:
    snapshot = Snapshot(source.value)
    if snapshot.members or snapshot.containers or snapshot.arrays or snapshot.graphs:
        current().outside.guard(source, snapshot)
