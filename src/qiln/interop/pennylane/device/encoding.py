"""Turns PennyLane's operators into a queue of gates, as `simulators/gate_queue.py` describes it.

A gate of qiln's table becomes its rows, also under `adjoint` and `ctrl`. Any other operator becomes
one row with its matrix. Each row remembers which of the tape's parameters its angle comes from.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError

from qiln.ops import gates
from qiln.simulators import CODES, INVERSE, LIST_SHIFT, gate_queue

Queue = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
Places = Mapping[Any, int]
"""The position of each wire in the state."""

TABLED: dict[type, str] = {
    getattr(qml, name): name
    for name, row in gates.GATES.items()
    if hasattr(qml, name) and not any(step.core in gates.MATRIX_STEPS for step in row.steps)
}
"""The classes whose parameters are all angles. A subclass may mean something else."""
_CONTROLLED = {kind for kind in TABLED if issubclass(kind, qml.ops.Controlled)}
_ROUNDING = 1e-10


class Entries(qml.operation.Operation):  # type: ignore[misc]
    """A matrix, a diagonal or a state, with a parameter for each real part and each imaginary one.

    PennyLane can chain a device's Jacobian only to parameters that are real numbers.
    """

    def __init__(self, *parts: Any, wires: Any, step: str, is_complex: bool) -> None:
        super().__init__(*parts, wires=wires)
        self.hyperparameters.update(step=step, is_complex=is_complex)


def array_of(op: Any) -> tuple[str, Any]:
    """An operator as one of `gates.MATRIX_STEPS`, and that step's array."""
    if isinstance(op, qml.operation.StatePrepBase):
        state = op.state_vector()
        state = state.toarray() if hasattr(state, "toarray") else state
        batch = () if op.batch_size is None else (op.batch_size,)
        return "prepare", qml.math.reshape(state, (*batch, -1))
    if type(op) is qml.DiagonalQubitUnitary:
        return "diagonal", op.data[0]
    if not op.has_matrix and op.has_sparse_matrix:
        return "dense", op.sparse_matrix().toarray()
    return "dense", op.matrix()


def labels_of(op: Any) -> tuple[Any, ...]:
    """Its wires. A controlled operator's `wires` joins two lists, which is slow."""
    if type(op) in _CONTROLLED:
        return (*op.control_wires.labels, *labels_of(op.base))
    return op.wires.labels  # type: ignore[no-any-return]


def mask_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in positions)


class _Modifiers(NamedTuple):
    """The mask of the controls, what they must hold, and 0 or `INVERSE`."""

    fixed: int = 0
    value: int = 0
    inverse: int = 0


_PLAIN, _INVERTED = _Modifiers(), _Modifiers(inverse=INVERSE)


@lru_cache(maxsize=1 << 14)
def _rows(
    name: str, wires: tuple[int, ...], word: str | None, modifiers: _Modifiers
) -> tuple[tuple[tuple[int, ...], int | None, float], ...]:
    """For each step of a gate, its row, the number of its parameter, and its angle's scale."""
    rows = []
    for step in gates.GATES[name].steps:
        own, targets = mask_of(wires[: step.controls]), wires[step.controls :]
        pattern = (word or "Z" * len(targets)) if step.pattern is None else step.pattern
        flips, signs, pair, ones = (
            mask_of(wire for wire, letter in zip(targets, pattern, strict=False) if letter in among)
            for among in (*gates.MASK_LETTERS, "01", "1")
        )
        fixed, value = modifiers.fixed | own | pair, modifiers.value | own | ones
        row = CODES[step.core] | modifiers.inverse, fixed, value, flips | pair, signs
        rows.append((row, step.param, step.scale))
    return tuple(rows[::-1] if modifiers.inverse else rows)


class _Link(NamedTuple):
    """Where the parameters of an `Entries` are among the values, and among the matrices."""

    first: int
    offset: int
    size: int
    is_complex: bool


class Encoding:
    """A queue as it is filled. A broadcast circuit has one queue for each item of its batch."""

    def __init__(self, places: Places, ops: Iterable[Any] = (), inverse: bool = False) -> None:
        self._places = places
        self._words: list[int] = []
        self._values: list[Any] = [1.0]
        """One, for the steps with a fixed angle, and then each parameter of the tape."""
        self._sources: list[int] = []
        self._scales: list[float] = []
        """A row's angle is one of the values times its scale."""
        self._arrays: list[np.ndarray] = []
        self._entries = 0
        self._lists: list[int] = []
        self._links: list[_Link] = []
        self._opaque: set[int] = set()
        """The parameters that have gone into a matrix, and so have no derivative."""
        self.projects = False
        """Whether the state needs to be normalised afterwards."""
        self.is_batched = False
        for op in ops:
            self.add(op, _INVERTED if inverse else _PLAIN)

    @property
    def parameter_count(self) -> int:
        return len(self._values) - 1

    def is_number(self, parameter: int) -> bool:
        """Whether the parameter is an angle or an entry, and not a batch of them."""
        is_known = parameter < self.parameter_count and parameter not in self._opaque
        return is_known and not getattr(self._values[parameter + 1], "ndim", 0)

    def add(self, op: Any, modifiers: _Modifiers = _PLAIN) -> None:
        wires = tuple([self._places[wire] for wire in labels_of(op)])
        if name := TABLED.get(type(op)):
            word = op.hyperparameters["pauli_word"] if name == "PauliRot" else None
            self.add_gate(name, wires, op.data, word, modifiers)
        elif isinstance(op, qml.ops.Adjoint):
            self.add(op.base, modifiers._replace(inverse=modifiers.inverse ^ INVERSE))
        elif isinstance(op, qml.ops.Controlled):
            controls = [self._places[wire] for wire in op.control_wires]
            ones = (wire for wire, bit in zip(controls, op.control_values, strict=True) if bit)
            fixed, value = modifiers.fixed | mask_of(controls), modifiers.value | mask_of(ones)
            self.add(op.base, _Modifiers(fixed, value, modifiers.inverse))
        elif type(op) is Entries:
            self._add_entries(op, wires, modifiers)
        else:
            self._add_other(op, wires, modifiers)

    def add_gate(
        self,
        name: str,
        wires: tuple[int, ...],
        params: Sequence[Any] = (),
        word: str | None = None,
        modifiers: _Modifiers = _PLAIN,
    ) -> None:
        first = len(self._values)
        self._values += params
        for row, param, scale in _rows(name, wires, word, modifiers):
            self._words += row
            self._sources.append(0 if param is None else first + param)
            self._scales.append(scale)

    def add_array(
        self, step: str, array: Any, wires: Sequence[int], modifiers: _Modifiers = _PLAIN
    ) -> None:
        array, shape = np.asarray(array, complex), (1 << len(wires),) * (1 + (step == "dense"))
        batch = array.shape[: -len(shape)]
        # The simulator would read beyond an array that is too small.
        if array.shape[-len(shape) :] != shape or len(batch) > 1:
            raise ValueError(f"an array for {len(wires)} wires has the shape {array.shape}")
        code = CODES[step] | modifiers.inverse | len(self._lists) << LIST_SHIFT
        self._words += code, modifiers.fixed, modifiers.value, mask_of(wires), 0
        self._sources.append(0)
        self._scales.append(0.0)
        self._lists += self._entries, *wires
        self._arrays.append(array.reshape(*batch, -1))
        self._entries += self._arrays[-1].shape[-1]

    def _add_entries(self, op: Entries, wires: Sequence[int], modifiers: _Modifiers) -> None:
        step, is_complex = op.hyperparameters["step"], op.hyperparameters["is_complex"]
        array = np.array(op.data, float).view(complex if is_complex else float)
        self._links.append(_Link(self.parameter_count, self._entries, len(array), is_complex))
        self._values += [0.0] * len(op.data)
        shape = (1 << len(wires), -1) if step == "dense" else (-1,)
        self.add_array(step, array.reshape(shape), wires, modifiers)

    def _add_other(self, op: Any, wires: Sequence[int], modifiers: _Modifiers) -> None:
        for _ in op.data:
            self._opaque.add(self.parameter_count)
            self._values.append(0.0)
        if isinstance(op, qml.BasisState) and np.ndim(op.data[0]) == 1:
            for wire, bit in zip(wires, op.data[0], strict=True):
                if bit:
                    self.add_gate("PauliX", (wire,), modifiers=modifiers)
        elif not isinstance(op, qml.Snapshot):
            self.projects |= isinstance(op, qml.Projector)
            self.add_array(*array_of(op), wires, modifiers)

    def queues(self) -> list[Queue]:
        rows = np.array(self._words, np.int64).reshape(-1, gate_queue.ROW_WORDS)
        try:
            values = np.array(self._values)
        except ValueError:  # Some of the values are vectors.
            values = np.stack(np.broadcast_arrays(*self._values), axis=-1)
        if values.dtype.kind == "c":
            if np.abs(values.imag).max() > _ROUNDING:
                raise DeviceError("the angles of gates must be real")
            values = values.real
        angles = values.take(np.array(self._sources, int), -1) * np.array(self._scales)
        lists, arrays = np.array(self._lists, np.int64), self._arrays
        batch = angles.shape[:-1]
        if arrays:
            batch = np.broadcast_shapes(batch, *(array.shape[:-1] for array in arrays))
            arrays = [np.broadcast_to(array, (*batch, array.shape[-1])) for array in arrays]
        matrices = np.concatenate(arrays, axis=-1) if arrays else np.zeros((*batch, 0), complex)
        self.is_batched = bool(batch)
        if not batch:
            return [(rows, angles, matrices, lists)]
        pairs = zip(np.broadcast_to(angles, (*batch, len(rows))), matrices, strict=True)
        return [(rows, angle.copy(), matrix.copy(), lists) for angle, matrix in pairs]

    def tangents(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tangents of the angles and the matrices, from those of the parameters."""
        angles = np.append(0.0, params)[self._sources] * self._scales
        matrices = np.zeros(self._entries, complex)
        for first, offset, size, is_complex in self._links:
            parts = params[first : first + size * (1 + is_complex)]
            matrices[offset : offset + size] = parts.view(complex) if is_complex else parts
        return angles, matrices

    def cotangents(self, angles: np.ndarray, matrices: np.ndarray) -> np.ndarray:
        """The transpose of `tangents`."""
        sources = np.array(self._sources, int)
        params = np.bincount(sources, angles * self._scales, len(self._values))[1:]
        for first, offset, size, is_complex in self._links:
            entries = matrices[offset : offset + size]
            parts = entries.conj().view(float) if is_complex else entries.real
            params[first : first + len(parts)] = parts
        return params
