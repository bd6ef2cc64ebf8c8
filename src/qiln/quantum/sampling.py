"""Samples of final measurements. Those that can be measured together come from the same shots."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from qiln.api.jit import fresh
from qiln.api.lax import run as call_with
from qiln.ir import Operand
from qiln.ops import grouped
from qiln.quantum import sampling_loops
from qiln.quantum.devices import Run
from qiln.quantum.known_arrays import array, known, length, traced
from qiln.quantum.measurements import Measurement
from qiln.quantum.readout import (
    SAMPLED,
    Tally,
    bits_at,
    forbid,
    moments,
    numbers_of,
    tally_of_values,
)
from qiln.quantum.tracing import after
from qiln.trace.calls import Direct
from qiln.trace.core import Tracer, holds_tracer

_NOT_SMOOTH = "samples have no derivative with respect to the state that they are drawn from"


class Sampler:
    """With `apart`, measurements of wires share no shots with words, as on PennyLane's devices."""

    def __init__(self, run: Run, state: Operand, shots: Any, random: Any, apart: bool) -> None:
        self.run, self.state, self.shots, self.random = run, state, shots, random
        self.apart = apart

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
            self.draw()
            if is_plain
            else self.draw(sampling_loops.rotate_to_z, flips, signs, self.run.count)
        )

    def tallies(self, requests: Sequence[Measurement]) -> list[Tally]:
        words = {each: word for each in requests if (word := _word(each))}
        plain = [each for each in requests if _is_of_wires(each)]
        if plain and words and not self.apart:
            used = reduce(operator.or_, (_mask(known(each.data[-1])) for each in plain))
            words |= dict.fromkeys(plain, (np.int64(0), used))
            plain = []
        indices = dict(zip(words, self.shared(list(words.values())), strict=True))
        if self.apart:
            indices |= {each: self.draw() for each in plain if each.source == "projector"}
        if plain := [each for each in plain if each not in indices]:
            indices |= dict.fromkeys(plain, self.draw())
        return [self.tally(request, indices.get(request)) for request in requests]

    def shared(self, words: Sequence[tuple[Any, Any]]) -> list[Any]:
        """The basis states for each word."""
        if len(words) < 2:
            return [self.in_basis(*word) for word in words]
        groups, flips, signs = _grouped(*(array(list(each)) for each in zip(*words, strict=True)))
        if not isinstance(groups, Tracer) and len(flips) == 1:
            return [self.in_basis(flips[0], signs[0])] * len(words)
        masks = traced((flips, signs))
        table = call_with(
            sampling_loops.samples_of_groups, Direct(self.in_basis), *masks, self.shots
        )
        return [table[groups[k]] for k in range(len(words))]

    def of_sum(self, request: Measurement) -> Any:
        """Samples of a sum, word by word. None unless they will do for its eigenvalues."""
        weights, flips, signs = map(known, request.data)
        is_mean = request.kind == "expval"
        if not is_mean and (request.all_outcomes or holds_tracer([flips, signs])):
            return None
        grouping = _grouped(flips, signs)
        if not is_mean and len(grouping[1]) > 1:
            return None
        parts = traced((weights, flips | signs, grouping))
        draw, count = Direct(self.in_basis), self.run.count
        total = call_with(sampling_loops.sum_of_samples, draw, *parts, self.shots, count)
        return np.round(total, _DIGITS) + 0.0 if request.kind in SAMPLED else total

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
            samples = data[0][0] * call_with(
                sampling_loops.signs_of, index, data[1][0] | data[2][0], count
            )
            possible = -data[0][0], data[0][0]
        elif source == "paulis" and (samples := self.of_sum(request)) is not None:
            possible = 0, 0
        else:
            matrix, wires = (
                traced(tuple(data))
                if source == "matrix"
                else call_with(sampling_loops.matrix_of, *traced(data), count)
            )
            values, vectors = np.linalg.eigh(matrix)
            possible = np.round(values, _DIGITS) + 0.0
            index = self.draw(sampling_loops.rotate_by, vectors.conj().T, wires)
            samples = possible[numbers_of(bits_at(index, wires, count))]
        return Tally(kind, samples, None, request.all_outcomes and possible)


_DIGITS = 12
"""Eigenvalues that differ only by rounding are one outcome."""


def _grouped(flips: Any, signs: Any) -> Any:
    if holds_tracer([flips, signs]):
        return call_with(grouped, *traced((flips, signs)))
    return grouped(flips, signs)


def _mask(positions: Any) -> Any:
    return np.bitwise_or.reduce(np.left_shift(1, positions))


def _is_of_wires(request: Measurement) -> bool:
    is_exact = request.kind in ("state", "density_matrix")
    return request.source in ("wires", "projector") and not is_exact


def _word(request: Measurement) -> tuple[Any, Any] | None:
    """The masks of its observable, if that is one Pauli word."""
    data = list(map(known, request.data))
    is_word = (
        request.source == "paulis" and isinstance(length(data[0]), int) and length(data[0]) == 1
    )
    return (data[1][0], data[2][0]) if is_word else None
