"""Exact measurements of a state, with their derivatives.

A readout first gives *moments*, which are linear in the density matrix. So they can be averaged
over the paths through mid-circuit measurements before the result is formed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pennylane as qml
from pennylane.exceptions import DeviceError
from pennylane.measurements import ExpectationMP, ProbabilityMP, StateMeasurement, VarianceMP

from qiln.interop.pennylane.device.encoding import Encoding, Places
from qiln.simulators.statevector import programs

Outcomes = Mapping[Any, int]
"""What each mid-circuit measurement so far has given."""

LINEAR = (ExpectationMP, VarianceMP, ProbabilityMP)
"""The measurements that have moments, and derivatives on the device."""


class StateParts(StateMeasurement):  # type: ignore[misc]
    """The real parts of the amplitudes, and then the imaginary ones, as one real vector."""

    @property
    def numeric_type(self) -> type:
        return float

    def shape(self, shots: int | None = None, num_device_wires: int = 0) -> tuple[int]:
        return (2 << len(self.wires),)

    def process_state(self, state: Any, wire_order: Any) -> Any:
        return np.concatenate([state.real, state.imag], dtype=float)


def masks_of(word: Mapping[Any, str], places: Places) -> tuple[int, int]:
    """A Pauli word's wires with X or Y, and those with Y or Z."""
    flips = signs = 0
    for wire, letter in word.items():
        flips |= (letter in "XY") << places[wire]
        signs |= (letter in "YZ") << places[wire]
    return flips, signs


def positions_of(wires: Sequence[Any], places: Places) -> np.ndarray:
    """No wires stand for all of them."""
    return np.array([places[wire] for wire in wires or places], np.int64)


def rotated(state: np.ndarray, ops: Sequence[Any], places: Places, inverse: bool = False) -> Any:
    if not ops:
        return state
    (queue,) = Encoding(places, ops[::-1] if inverse else ops, inverse).queues()
    return programs.propagate(state, *queue)


def value_on_path(measurement: Any, outcomes: Outcomes) -> Any:
    """A value computed from outcomes. A list of outcomes gives the number of a basis state."""
    if not isinstance(measurement.mv, Sequence):
        return measurement.mv.concretize(outcomes)
    return sum(int(each.concretize(outcomes)) << k for k, each in enumerate(measurement.mv[::-1]))


def width_of(measurement: Any) -> int:
    """How many bits `value_on_path` gives."""
    return len(measurement.mv) if isinstance(measurement.mv, Sequence) else 1


def _paulis(sentence: Any, places: Places) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weights = np.array(list(sentence.values()))
    if weights.ndim > 1:
        raise DeviceError("qiln.qubit does not broadcast over the coefficients of an observable")
    masks = np.array([masks_of(word, places) for word in sentence], np.int64).reshape(-1, 2)
    return weights, masks[:, 0].copy(), masks[:, 1].copy()


def _times_spectrum(holder: Any, state: np.ndarray, places: Places) -> Any:
    """Apply an observable or a measurement by way of its eigenvalues."""
    ops, wires = holder.diagonalizing_gates(), positions_of(holder.wires, places)
    eigenvalues = np.array(np.real(holder.eigvals()), float)
    image = programs.times_diagonal(rotated(state, ops, places), eigenvalues, wires)
    return rotated(image, ops, places, inverse=True)


def _times(observable: Any, state: np.ndarray, places: Places) -> Any:
    """The observable applied to the state."""
    if observable.pauli_rep is not None:
        weights, *masks = _paulis(observable.pauli_rep, places)
        image = programs.times_paulis(state, weights.real.astype(float), *masks)
        if weights.imag.any():
            image += 1j * programs.times_paulis(state, weights.imag.astype(float), *masks)
        return image
    if isinstance(observable, qml.ops.Sum):
        return sum(_times(term, state, places) for term in observable.operands)
    if isinstance(observable, qml.ops.SProd):
        return complex(observable.scalar) * _times(observable.base, state, places)
    if isinstance(observable, qml.ops.Prod):
        for factor in observable.operands[::-1]:
            state = _times(factor, state, places)
        return state
    if not observable.has_matrix and observable.has_sparse_matrix:
        return (observable.sparse_matrix(wire_order=list(places)) @ state).astype(state.dtype)
    if observable.has_matrix and not isinstance(observable, qml.Projector):
        return rotated(state, [observable], places)
    return _times_spectrum(observable, state, places)


def _inner(left: np.ndarray, right: np.ndarray) -> Any:
    return np.float64(np.vdot(left, right).real)


class Readout:
    """Any measurement of a state. Only its subclasses have derivatives."""

    shape: tuple[int, ...] = ()

    def __init__(self, measurement: Any, places: Places) -> None:
        self.measurement, self.places = measurement, places

    def moments(self, state: np.ndarray, outcomes: Outcomes) -> Any:
        state = rotated(state, self.measurement.diagonalizing_gates(), self.places)
        # Some of PennyLane's measurements take their wires for positions.
        with qml.QueuingManager.stop_recording():
            mapped = self.measurement.map_wires(dict(self.places))
        return mapped.process_state(state, qml.wires.Wires(range(len(self.places))))

    def result(self, moments: Any) -> Any:
        return moments

    def back(self, state: np.ndarray, cotangent: Any) -> Any:
        """The vector `b` such that `cotangent · result` changes by `Re <b|tangent>`."""
        raise DeviceError(
            f"the adjoint method of qiln.qubit cannot differentiate {self.measurement}"
        )

    def tangent(self, state: np.ndarray, tangent: np.ndarray) -> Any:
        return _inner(self.back(state, 1.0), tangent)


class _Expectation(Readout):
    def __init__(self, measurement: Any, places: Places) -> None:
        super().__init__(measurement, places)
        sentence = None if measurement.obs is None else measurement.obs.pauli_rep
        self.paulis = None
        if sentence is not None:
            weights, flips, signs = _paulis(sentence, places)
            self.paulis = weights.real.astype(float), flips, signs

    def times(self, state: np.ndarray, factor: float = 1.0) -> Any:
        if self.paulis:
            return programs.times_paulis(state, factor * self.paulis[0], *self.paulis[1:])
        if self.measurement.obs is None:
            return factor * _times_spectrum(self.measurement, state, self.places)
        return factor * _times(self.measurement.obs, state, self.places)

    def moments(self, state: np.ndarray, outcomes: Outcomes) -> Any:
        if outcomes and self.measurement.mv is not None:
            return np.float64(value_on_path(self.measurement, outcomes))
        if self.paulis:
            return self.paulis[0].dot(programs.expectations(state, *self.paulis[1:]))
        return _inner(state, self.times(state))

    def back(self, state: np.ndarray, cotangent: Any) -> Any:
        return self.times(state, 2 * float(cotangent))


class _Variance(_Expectation):
    def moments(self, state: np.ndarray, outcomes: Outcomes) -> Any:
        if outcomes and self.measurement.mv is not None:
            return super().moments(state, outcomes) ** np.array([1, 2])
        image = self.times(state)
        return np.array([_inner(state, image), _inner(image, image)])

    def result(self, moments: Any) -> Any:
        return moments[1] - moments[0] ** 2

    def back(self, state: np.ndarray, cotangent: Any) -> Any:
        image = self.times(state, 2 * float(cotangent))
        return self.times(image) - 2 * float(_inner(state, self.times(state))) * image


class _Probabilities(Readout):
    def __init__(self, measurement: Any, places: Places) -> None:
        super().__init__(measurement, places)
        self.wires = positions_of(measurement.wires, places)
        self.rotation, self.shape = measurement.diagonalizing_gates(), (1 << len(self.wires),)

    def moments(self, state: np.ndarray, outcomes: Outcomes) -> Any:
        if outcomes and self.measurement.mv is not None:
            number = int(value_on_path(self.measurement, outcomes))
            return np.eye(1, 1 << width_of(self.measurement), number)[0]
        return programs.probabilities(rotated(state, self.rotation, self.places), self.wires)

    def back(self, state: np.ndarray, cotangent: Any) -> Any:
        state = rotated(state, self.rotation, self.places)
        image = programs.times_diagonal(state, 2 * cotangent, self.wires)
        return rotated(image, self.rotation, self.places, inverse=True)

    def tangent(self, state: np.ndarray, tangent: np.ndarray) -> Any:
        pair = (rotated(each, self.rotation, self.places) for each in (state, tangent))
        return 2 * programs.overlaps(*pair, self.wires)


class _Parts(Readout):
    def __init__(self, measurement: Any, places: Places) -> None:
        super().__init__(measurement, places)
        self.shape = measurement.shape()

    def back(self, state: np.ndarray, cotangent: Any) -> Any:
        return (cotangent[: len(state)] + 1j * cotangent[len(state) :]).astype(state.dtype)

    def tangent(self, state: np.ndarray, tangent: np.ndarray) -> Any:
        return self.moments(tangent, {})


_READOUTS: dict[type, type[Readout]] = {
    ExpectationMP: _Expectation,
    VarianceMP: _Variance,
    ProbabilityMP: _Probabilities,
    StateParts: _Parts,
}


def readout_of(measurement: Any, places: Places) -> Readout:
    return _READOUTS.get(type(measurement), Readout)(measurement, places)
