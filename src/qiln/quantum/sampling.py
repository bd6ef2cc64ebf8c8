"""Samples of final measurements. Those that can be measured together come from the same shots."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from qiln.api.lax import run as call_with
from qiln.ops import Circuit, FinalKind, finals, pauli_sums
from qiln.quantum import sampling_loops
from qiln.quantum.devices import Run
from qiln.quantum.known_arrays import array, known, length, traced
from qiln.quantum.measurements import Measurement
from qiln.quantum.readout import Tally, bits_at, forbid, moments, numbers_of, tally_of_values
from qiln.quantum.tracing import final_state, record
from qiln.simulators import State
from qiln.trace.calls import Direct
from qiln.trace.core import Tracer, holds_tracer

_NOT_SMOOTH = "samples have no derivative with respect to the state that they are drawn from"


class Sampler(NamedTuple):
    run: Run
    state: State
    shots: Any
    random: Any
    apart: bool
    """Whether measurements of wires share no shots with words, as on PennyLane's devices."""

    def draw(self, rotate: Any = None, *args: Any) -> Any:
        """The numbers of basis states, after the gates of `rotate`."""
        state = self.state
        if rotate is not None:
            # This circuit has no label, since it is not the user's.
            op = Circuit("", self.run.simulator)
            _, queue, _ = record(self.run, op, None, lambda: call_with(rotate, *traced(args)))
            state = final_state(self.run, queue, state.operand)
        forbid(_NOT_SMOOTH, state.operand)
        return state.draw(self.random, self.shots)

    def in_basis(self, flips: Any, signs: Any) -> Any:
        """The numbers of basis states, in the basis that diagonalises a Pauli word."""
        if not isinstance(flips, Tracer) and not flips:
            return self.draw()
        return self.draw(sampling_loops.rotate_to_z, flips, signs, self.run.count)

    def tallies(self, requests: Sequence[Measurement]) -> list[Tally]:
        words = {each: word for each in requests if (word := _word(each))}
        plain = [each for each in requests if each.sampled_wires is not None]
        if plain and words and not self.apart:
            # All the measurements of wires count as one word, with Z on each of their wires.
            used = reduce(operator.or_, (_mask(known(each.sampled_wires)) for each in plain))
            words |= dict.fromkeys(plain, (np.int64(0), used))
            plain = []
        indices = dict(zip(words, self.shared(list(words.values())), strict=True))
        if self.apart:
            projectors = (each for each in plain if isinstance(each.subject, finals.OfProjector))
            indices |= {each: self.draw() for each in projectors}
        if plain := [each for each in plain if each not in indices]:
            indices |= dict.fromkeys(plain, self.draw())
        return [self.tally(request, indices.get(request)) for request in requests]

    def shared(self, words: Sequence[tuple[Any, Any]]) -> list[Any]:
        """The basis states for each word. The words of a group get the same ones."""
        if len(words) < 2:
            return [self.in_basis(*word) for word in words]
        groups, flips, signs = _grouped(*(array(list(each)) for each in zip(*words, strict=True)))
        if not isinstance(groups, Tracer) and len(flips) == 1:
            return [self.in_basis(flips[0], signs[0])] * len(words)
        draw, masks = Direct(self.in_basis), traced((flips, signs))
        table = call_with(sampling_loops.samples_of_groups, draw, *masks, self.shots)
        return [table[groups[k]] for k in range(len(words))]

    def of_sum(self, request: Measurement) -> Any:
        """Samples of a sum, word by word. None if the sum must be diagonalised instead."""
        weights, flips, signs = map(known, request.subject)
        # Groups with shots of their own give the right mean, but only one group gives eigenvalues.
        is_mean = request.kind is FinalKind.expval
        if not is_mean and (request.all_outcomes or holds_tracer([flips, signs])):
            return None
        grouping = _grouped(flips, signs)
        if not is_mean and len(grouping[1]) > 1:
            return None
        parts = traced((weights, flips | signs, grouping))
        draw, count = Direct(self.in_basis), self.run.count
        total = call_with(sampling_loops.sum_of_samples, draw, *parts, self.shots, count)
        return pauli_sums.as_outcomes(total) if request.kind.is_per_shot else total

    def tally(self, request: Measurement, index: Any) -> Tally:
        """`index` has the basis states of the shots that it shares with others, if it has any."""
        kind, count = request.kind, self.run.count
        possible: Any
        if kind.reads_state:
            return Tally(kind, moments(self.state, request))
        match request.mapped(known).subject:
            case finals.OfWires(wires):
                samples = numbers_of(bits_at(index, wires, count))
                return Tally(kind, samples, length(wires), request.all_outcomes)
            case finals.OfProjector(bits, wires):
                samples = np.all(bits_at(index, wires, count) == bits, axis=1) * 1.0
                possible = 0, 1
            case finals.OfMatrix() as subject:
                samples, possible = self.of_matrix(*traced(subject))
            case finals.OfPaulis(weights, flips, signs) if index is not None:
                weight, mask = weights[0], flips[0] | signs[0]
                samples = weight * call_with(sampling_loops.signs_of, index, mask, count)
                possible = weight, -weight
            case finals.OfPaulis() as subject:
                samples, possible = self.of_sum(request), (0, 0)
                if samples is None:
                    weights, *masks = traced(subject)
                    wires = call_with(pauli_sums.wires_of_sum, *masks, count)
                    matrix = call_with(pauli_sums.matrix_of_sum, weights, *masks, wires)
                    samples, possible = self.of_matrix(matrix, wires)
            case _:
                return tally_of_values(request, self.shots)
        return Tally(kind, samples, None, request.all_outcomes and possible)

    def of_matrix(self, matrix: Any, wires: Any) -> tuple[Any, Any]:
        """Samples of a Hermitian matrix's eigenvalues, and all those eigenvalues."""
        values, vectors = np.linalg.eigh(matrix)
        possible = pauli_sums.as_outcomes(values)
        index = self.draw(sampling_loops.rotate_by, vectors.conj().T, wires)
        return possible[numbers_of(bits_at(index, wires, self.run.count))], possible


def _grouped(flips: Any, signs: Any) -> Any:
    if holds_tracer([flips, signs]):
        return call_with(pauli_sums.grouped, *traced((flips, signs)))
    return pauli_sums.grouped(flips, signs)


def _mask(positions: Any) -> Any:
    return np.bitwise_or.reduce(np.left_shift(1, positions))


def _word(request: Measurement) -> tuple[Any, Any] | None:
    """The masks of its observable, if that is one Pauli word."""
    match request.mapped(known).subject:
        case finals.OfPaulis(weights, flips, signs):
            if isinstance(count := length(weights), int) and count == 1:
                return flips[0], signs[0]
    return None
