"""The state vector as a `Simulator`, and the results that follow from its amplitudes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from qiln.api.core import fresh
from qiln.api.lax import run as call_with
from qiln.ir import FLOAT64, INT64, Builder, Operand, Region, Size, Type, named, size_of
from qiln.simulators import GateQueue, Simulator, State
from qiln.simulators.statevector import routines
from qiln.simulators.statevector.queueing import Queueing
from qiln.simulators.statevector.routines import BASIS, PAULIS
from qiln.trace.calls import adopt
from qiln.trace.core import as_operand, as_size, current
from qiln.trace.values import Range


@named("Simulator")
class StateVector(routines.Settings, Simulator):
    def lower(self, builder: Builder, size: Operand, body: Region) -> None:
        Queueing(builder, self, size_of(size), body).nodes(body)

    def most_qubits(self, memory: int) -> int:
        return (memory // np.dtype(self.dtype).itemsize).bit_length() - 1

    def memory(self, qubits: Any) -> Any:
        return np.dtype(self.dtype).itemsize * np.exp2(np.minimum(qubits, 1000))

    def state_type(self, qubits: Any) -> Type:
        return Type(np.dtype(self.dtype), (as_size(np.left_shift(1, qubits)),))

    def run(self, qubits: Any, size: Size, queue: GateQueue, initial: Operand | None) -> State:
        return _Amplitudes(self.evolve(current(), size, queue, initial), qubits)


def _integers(*arrays: Any) -> list[Operand]:
    return [as_operand(adopt(array), INT64) for array in arrays]


def _indices(count: Any) -> Any:
    return np.arange(count) if isinstance(count, int) else call_with(np.asarray, Range(0, count, 1))


class _Amplitudes(NamedTuple):
    operand: Operand
    qubits: Any

    def amplitudes(self) -> Any:
        return fresh(self.operand)

    def probabilities(self, wires: Any) -> Any:
        state, count = self.operand, as_size(np.left_shift(1, wires.shape[0]))
        return fresh(routines.values(current(), BASIS, state, state, _integers(wires), count))

    def density_matrix(self, wires: Any) -> Any:
        every = adopt(_indices(self.qubits))
        others = every[~np.any(every[:, None] == wires, axis=1)]
        # Row `a` has the amplitudes in which the wires hold `a`, for each state of the others.
        rows = self.amplitudes()[self._offsets(wires)[:, None] + self._offsets(others)]
        return rows @ rows.conj().T

    def _offsets(self, wires: Any) -> Any:
        """For each basis state of the wires, its index if all other wires hold 0."""
        count = wires.shape[0]
        bits = call_with(np.arange, 1 << count)[..., None] >> (count - 1 - _indices(count)) & 1
        return np.sum(bits << (self.qubits - 1 - wires), axis=1)

    def expectations(self, flips: Any, signs: Any) -> Any:
        state, masks = self.operand, _integers(flips, signs)
        return fresh(routines.values(current(), PAULIS, state, state, masks, masks[0].shape[0]))

    def mean_square(self, weights: Any, flips: Any, signs: Any) -> Any:
        # The sum is Hermitian, so this is the squared norm of the state that it gives.
        factors, masks = as_operand(adopt(weights), FLOAT64), _integers(flips, signs)
        image = fresh(routines.combined(current(), PAULIS, self.operand, factors, masks))
        return np.sum(image.real**2 + image.imag**2, dtype=FLOAT64)

    def draw(self, random: Any, shots: Any) -> Any:
        amplitudes = self.amplitudes()
        running = np.cumsum(amplitudes.real**2 + amplitudes.imag**2, dtype=float)
        # The total is 1 only up to rounding, so the random numbers are scaled by it.
        found = np.searchsorted(running, random.random(shots) * running[-1], "right")
        return np.minimum(found, running.shape[0] - 1)
