"""The simulator's routines in plain NumPy, one row at a time. `evaluate` runs these."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.ops import gates
from qiln.simulators import DENSE, INVERSE, LIST_SHIFT, PAULI, gate_queue

_CORES = list(gates.CORES.values())


def _bits(length: int, mask: int) -> int:
    """A mask of wires as a mask of an index's bits, in which wire 0 is the highest."""
    count = length.bit_length() - 1
    return sum(1 << count - 1 - wire for wire in range(count) if mask >> wire & 1)


def _pauli(state: np.ndarray, x: int, z: int) -> Any:
    x, z, index = _bits(len(state), x), _bits(len(state), z), np.arange(len(state))
    return (1j ** (x & z).bit_count() * (-1.0) ** np.bitwise_count(index & z) * state)[index ^ x]


def combined(family: str, state: np.ndarray, weights: np.ndarray, *names: np.ndarray) -> Any:
    if family == "paulis":
        terms = (w * _pauli(state, int(x), int(z)) for w, x, z in zip(weights, *names, strict=True))
        return sum(terms, np.zeros_like(state))
    index, outcomes = np.arange(len(state)), np.zeros(len(state), int)
    for wire in names[0]:
        outcomes = 2 * outcomes + (index & _bits(len(state), 1 << int(wire)) != 0)
    return state * weights[outcomes]


class _Row:
    """One step. `places` has a column of indices for each group of amplitudes that it mixes."""

    def __init__(self, length: int, words: Any, angle: float, matrices: Any, lists: Any) -> None:
        code, fixed, value, self.x, self.z = map(int, words)
        self.code, self.inverse = code % INVERSE, bool(code & INVERSE)
        self.angle, self.entries, offsets = angle, slice(0), np.zeros(1, int)
        # The codes below `PAULI` are those of cores, and the codes above it those of matrices.
        if self.code < PAULI:
            offsets = np.array([0, _bits(length, self.x)])
        elif self.code > PAULI:
            start, *wires = lists[code >> LIST_SHIFT :][: 1 + self.x.bit_count()]
            for wire in wires:
                offsets = np.add.outer(offsets, [0, _bits(length, 1 << int(wire))]).ravel()
            axes = 2 if self.code == DENSE else 1
            self.entries = slice(start, start + len(offsets) ** axes)
            fixed |= self.x
        index = np.arange(length)
        self.places = offsets[:, None] ^ index[index & _bits(length, fixed) == _bits(length, value)]
        self.data = matrices[self.entries]

    def _matrix(self, data: Any) -> Any:
        size = len(self.places)
        if self.code == DENSE:
            return data.reshape(size, size)
        if self.code == gate_queue.DIAGONAL:
            return np.diag(data)
        return np.outer(data, np.eye(size)[0])  # A prepared state takes the place of |0...0>.

    def apply(self, state: Any, undo: bool = False) -> Any:
        result, inverse = state.copy(), self.inverse != undo
        if self.code == PAULI:
            half = -self.angle / 2 if inverse else self.angle / 2
            turned = np.cos(half) * state - 1j * np.sin(half) * _pauli(state, self.x, self.z)
            result[self.places] = turned[self.places]
            return result
        matrix = self._matrix(self.data) if self.code > PAULI else _CORES[self.code].at(self.angle)
        result[self.places] = (matrix.conj().T if inverse else matrix) @ state[self.places]
        return result

    def tangent(self, state: Any, angle: float, data: Any) -> Any:
        """What a change to the parameters adds to the result, given the state before."""
        result, angle = np.zeros_like(state), -angle if self.inverse else angle
        if self.code == PAULI:
            change = -0.5j * angle * _pauli(self.apply(state), self.x, self.z)[self.places]
        elif self.code < PAULI:
            change = angle * _CORES[self.code].generator @ self.apply(state)[self.places]
        else:
            matrix = self._matrix(data)
            change = (matrix.conj().T if self.inverse else matrix) @ state[self.places]
        result[self.places] = change
        return result


def _rows(length: int, rows: Any, angles: Any, matrices: Any, lists: Any) -> list[_Row]:
    return [_Row(length, *pair, matrices, lists) for pair in zip(rows, angles, strict=True)]


def states(length: int, initial: Any, *queue: Any) -> list[Any]:
    """The state before each row, and then the last."""
    found = [np.array(initial, complex) if len(initial) else np.eye(1, length, dtype=complex)[0]]
    for row in _rows(length, *queue):
        found.append(row.apply(found[-1]))
    return found


def derivative(
    moved: Any, angles: Any, matrices: Any, final: Any, initial: Any, *queue: Any
) -> Any:
    length = len(final)
    total = np.array(moved, complex) if len(moved) else np.zeros(length, complex)
    steps = zip(_rows(length, *queue), states(length, initial, *queue), angles, strict=False)
    for row, state, angle in steps:
        total = row.apply(total) + row.tangent(state, angle, matrices[row.entries])
    return total


def pullback(back: Any, initial: Any, *queue: Any) -> tuple[Any, Any, Any]:
    length, back = len(back), np.array(back, complex)
    angles, matrices = np.zeros_like(queue[1]), np.zeros_like(queue[2])
    steps = zip(_rows(length, *queue), states(length, initial, *queue), strict=False)
    for k, (row, state) in reversed(list(enumerate(steps))):
        angles[k] = np.vdot(back, row.tangent(state, 1.0, 0 * row.data)).real
        for j, unit in enumerate(np.eye(len(row.data))):
            real, imag = (np.vdot(back, row.tangent(state, 0, u)).real for u in (unit, 1j * unit))
            matrices[row.entries.start + j] = real - 1j * imag
        back = row.apply(back, undo=True)
    return back, angles, matrices
