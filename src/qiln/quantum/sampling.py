"""Samples of final measurements. Those that can be measured together come from the same shots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.api.conditionals import run as call_with
from qiln.api.values import fresh
from qiln.ir import Operand
from qiln.quantum import bases
from qiln.quantum.arrays import known, length, traced
from qiln.quantum.circuits import after
from qiln.quantum.devices import Run
from qiln.quantum.measurements import Measurement
from qiln.quantum.readout import (
    Tally,
    bits_at,
    forbid,
    moments,
    numbers_of,
    pauli_values,
    tally_of_values,
)
from qiln.trace.expressions import choose
from qiln.trace.tracers import Tracer

_NOT_SMOOTH = "samples have no derivative with respect to the state that they are drawn from"


class Sampler:
    def __init__(self, run: Run, state: Operand, shots: Any, random: Any) -> None:
        self.run, self.state, self.shots, self.random = run, state, shots, random

    def draw(self, rotate: Any = None, *args: Any) -> Any:
        """The numbers of basis states, after the gates of `rotate`."""
        state = (
            self.state
            if rotate is None
            else after(self.run, self.state, lambda: call_with(rotate, *traced(args)))
        )
        forbid(_NOT_SMOOTH, state)
        amplitudes = fresh(state)
        running = np.cumsum(amplitudes.real**2 + amplitudes.imag**2, dtype=float)
        found = np.searchsorted(running, self.random.random(self.shots) * running[-1], "right")
        return np.minimum(found, length(running) - 1)

    def in_basis(self, flips: Any, signs: Any) -> Any:
        is_plain = not isinstance(flips, Tracer) and not flips
        return (
            self.draw() if is_plain else self.draw(bases.rotate_to_z, flips, signs, self.run.count)
        )

    def tallies(self, requests: Sequence[Measurement]) -> list[Tally]:
        """The first that agree on the basis of every wire share their samples."""
        words, members = [_word(request) for request in requests], []
        flips, signs = np.int64(0), np.int64(0)
        for x, z in (word or (0, 0) for word in words):
            agrees = ((x ^ flips) | (z ^ signs)) & (x | z) & (flips | signs) == 0
            members.append(agrees)
            flips, signs = flips | x * agrees, signs | z * agrees
        shared = self.in_basis(flips, signs) if any(words) else None
        tallies = []
        for request, word, member in zip(requests, words, members, strict=True):
            index = word and choose(member, lambda: shared, lambda word=word: self.in_basis(*word))  # type: ignore[misc]
            tallies.append(self.tally(request, index))
        return tallies

    def tally(self, request: Measurement, index: Any) -> Tally:
        kind, source, data, count = (
            request.kind,
            request.source,
            list(map(known, request.data)),
            self.run.count,
        )
        if source == "value":
            return tally_of_values(request, self.shots)
        if kind in ("state", "density_matrix"):
            return Tally(kind, moments(self.run, self.state, request))
        if source == "wires":
            return Tally(
                kind,
                numbers_of(bits_at(index, data[0], count)),
                length(data[0]),
                request.all_outcomes,
            )
        if source == "projector":
            samples, possible = (
                np.all(bits_at(index, data[1], count) == data[0], axis=1) * 1.0,
                (0, 1),
            )
        elif index is not None:
            wires = call_with(bases.wires_of, data[1][0] | data[2][0], count)
            samples = data[0][0] * (1 - np.sum(bits_at(index, wires, count), axis=1) % 2 * 2)
            possible = -data[0][0], data[0][0]
        elif kind == "expval" and source == "paulis":
            values = pauli_values(self.state, *data[1:])
            forbid(_NOT_SMOOTH, values)
            samples, possible = (
                call_with(bases.sum_of_samples, traced(data[0]), values, self.random, self.shots),
                (0, 0),
            )
        else:
            matrix, wires = (
                traced(tuple(data))
                if source == "matrix"
                else call_with(bases.matrix_of, *traced(data), count)
            )
            values, vectors = np.linalg.eigh(matrix)
            possible = np.round(values, _DIGITS) + 0.0
            index = self.draw(bases.rotate_by, vectors.conj().T, wires)
            samples = possible[numbers_of(bits_at(index, wires, count))]
        return Tally(kind, samples, None, request.all_outcomes and possible)


_DIGITS = 12
"""Eigenvalues that differ only by rounding are one outcome."""


def _word(request: Measurement) -> tuple[Any, Any] | None:
    """The masks of the basis that it is measured in, if that is one of X, Y and Z on each wire."""
    data = list(map(known, request.data))
    if request.source in ("wires", "projector") and request.kind not in ("state", "density_matrix"):
        return np.int64(0), np.bitwise_or.reduce(np.left_shift(1, data[-1]))
    is_word = (
        request.source == "paulis" and isinstance(length(data[0]), int) and length(data[0]) == 1
    )
    return (data[1][0], data[2][0]) if is_word else None
