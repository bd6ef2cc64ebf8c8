"""Measurements with shots.

Each measurement has a *column*, with one number for each shot. A column is a sum of *terms*, and
each term reads the basis states that are drawn in one basis. Terms whose Pauli words agree on their
common wires share a basis, and so read the same shots.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane import measurements
from pennylane.exceptions import DeviceError
from pennylane.measurements import CountsMP, ExpectationMP, ProbabilityMP, SampleMP, VarianceMP

from qiln.interop.pennylane.device import readouts
from qiln.interop.pennylane.device.encoding import Encoding, Places, Queue, mask_of
from qiln.interop.pennylane.device.paths import Path, Simulation
from qiln.ops import gates, pauli_sums
from qiln.simulators.statevector import programs

SHADOWS = (measurements.ClassicalShadowMP, measurements.ShadowExpvalMP)
_OF_VALUES = (ExpectationMP, VarianceMP, SampleMP, CountsMP)
_OF_STATES = (ProbabilityMP, SampleMP, CountsMP)
STANDARD = (*_OF_VALUES, ProbabilityMP)
"""The measurements that can be taken of mid-circuit outcomes."""
_PADDING = np.iinfo(np.int32).min
"""What PennyLane puts in place of a discarded sample, where JAX needs a fixed shape."""

Read = Callable[[np.ndarray], Any]


class _Basis(NamedTuple):
    """The gates that rotate to it, and the terms that read it, each with its column's number."""

    rotation: Queue
    terms: list[tuple[int, Read]]


def _parity(weight: float, mask: int, drawn: np.ndarray) -> Any:
    return np.where(np.bitwise_count(drawn & mask) & 1, -weight, weight)


def _number_on(shifts: Sequence[int], drawn: np.ndarray) -> Any:
    """The basis states of some wires, whose bits in those of all wires are at these shifts."""
    found = np.zeros_like(drawn)
    for shift in shifts:
        found = found << 1 | drawn >> shift & 1
    return found


def _bits(numbers: np.ndarray, width: int) -> Any:
    return numbers[:, None] >> np.arange(width - 1, -1, -1) & 1


def _counts(column: np.ndarray, possible: Iterable[Any], key: Callable[[Any], Any]) -> Any:
    found = dict.fromkeys(possible, np.int64(0))
    found.update(zip(*np.unique(column, return_counts=True), strict=True))
    return {key(outcome): found[outcome] for outcome in found}


def _from_values(measurement: Any, column: np.ndarray) -> Any:
    if isinstance(measurement, CountsMP):
        possible = np.real(measurement.eigvals()) if measurement.all_outcomes else ()
        return _counts(column, possible, np.float64)
    if isinstance(measurement, SampleMP):
        # PennyLane declares all samples of outcomes to be ints, also those of `0.5 * m`.
        is_declared = measurement.mv is None or measurement.numeric_type is not int
        return column.astype(measurement.numeric_type) if is_declared else column
    if not len(column):
        return np.float64(np.nan)
    return column.mean() if isinstance(measurement, ExpectationMP) else column.var()


def _from_states(measurement: Any, width: int, column: np.ndarray) -> Any:
    column = column.astype(np.int64, copy=False)
    if isinstance(measurement, CountsMP):
        possible = range(1 << width) if measurement.all_outcomes else ()
        return _counts(column, possible, lambda number: format(number, f"0{width}b"))
    if isinstance(measurement, SampleMP):
        return _bits(column, width).astype(measurement.numeric_type, copy=False)
    return np.bincount(column, minlength=1 << width) / (len(column) or np.nan)


def _by_pennylane(measurement: Any, wires: Any, column: np.ndarray) -> Any:
    return measurement.process_samples(_bits(column.astype(np.int64), len(wires)), wires)


class Sampling:
    """How the measurements of one tape are sampled."""

    def __init__(self, tape: Any, places: Places, measures_midway: bool, pads: bool) -> None:
        self._tape, self._places, self._pads = tape, places, pads
        self._bases: list[_Basis] = []
        self._words: list[tuple[int, int, int, Read]] = []
        """The terms that can share a basis, each after the two masks of its word."""
        self._of_outcomes = [
            k for k, each in enumerate(tape.measurements) if measures_midway and each.mv is not None
        ]
        self._results = [self._plan(k, each) for k, each in enumerate(tape.measurements)]
        self._group_words()

    def _plan(self, k: int, measurement: Any) -> Read | None:
        """Add a measurement's terms, and give the function from its column to its result."""
        kind, observable = type(measurement), measurement.obs
        if isinstance(measurement, SHADOWS):
            return None
        if k in self._of_outcomes:
            if kind is ProbabilityMP or isinstance(measurement.mv, Sequence):
                return partial(_from_states, measurement, readouts.width_of(measurement))
            return partial(_from_values, measurement)
        # The words of a sum may be sampled apart only for its mean.
        is_word = kind in _OF_VALUES and len(getattr(observable, "pauli_rep", None) or ()) == 1
        if is_word or (observable is not None and kind is ExpectationMP):
            self._add_terms(k, observable, 1.0)
            return partial(_from_values, measurement)
        wires = measurement.wires or qml.wires.Wires(list(self._places))
        read = partial(_number_on, self._shifts(wires))
        if observable is None:
            self._words.append((0, mask_of(self._places[wire] for wire in wires), k, read))
        else:
            self._add_basis(k, observable, read)
        is_plain = observable is None and measurement.eigvals() is None
        if kind is ProbabilityMP or (kind in _OF_STATES and is_plain):
            return partial(_from_states, measurement, len(wires))
        return partial(_by_pennylane, measurement, wires)

    def _shifts(self, wires: Iterable[Any]) -> list[int]:
        return [len(self._places) - 1 - self._places[wire] for wire in wires]

    def _add_terms(self, k: int, observable: Any, weight: Any) -> None:
        if observable.pauli_rep is not None:
            for word, factor in observable.pauli_rep.items() or [({}, 0.0)]:
                read = partial(
                    _parity, float(np.real(weight * factor)), mask_of(self._shifts(word))
                )
                self._words.append((*readouts.masks_of(word, self._places), k, read))
        elif isinstance(observable, qml.ops.Sum):
            for term in observable.operands:
                self._add_terms(k, term, weight)
        elif isinstance(observable, qml.ops.SProd):
            self._add_terms(k, observable.base, weight * observable.scalar)
        else:
            shifts, values = self._shifts(observable.wires), np.real(weight * observable.eigvals())
            self._add_basis(k, observable, lambda drawn: values[_number_on(shifts, drawn)])

    def _add_basis(self, k: int, observable: Any, read: Read) -> None:
        (rotation,) = Encoding(self._places, observable.diagonalizing_gates()).queues()
        self._bases.append(_Basis(rotation, [(k, read)]))

    def _group_words(self) -> None:
        masks = np.array([word[:2] for word in self._words], np.int64).reshape(-1, 2)
        groups, *bases = pauli_sums.grouped(masks[:, 0], masks[:, 1])
        first = len(self._bases)
        for flips, signs in zip(*bases, strict=True):
            encoding = Encoding(self._places)
            for wire, letter in gates.letters_of(int(flips), int(signs)).items():
                if letter in gates.TO_Z_BASIS:
                    name, angles = gates.TO_Z_BASIS[letter]
                    encoding.add_gate(name, (wire,), angles)
            self._bases.append(_Basis(encoding.queues()[0], []))
        for group, (_, _, k, read) in zip(groups, self._words, strict=True):
            self._bases[first + group].terms.append((k, read))

    def _columns(self, path: Path, random: np.random.Generator) -> list[Any]:
        count, wires = len(path.shots), np.arange(len(self._places))
        columns: list[Any] = [0] * len(self._results)
        for k in self._of_outcomes:
            value = readouts.value_on_path(self._tape.measurements[k], path.outcomes)
            columns[k] = np.full(count, value)
        for rotation, terms in self._bases:
            state = programs.propagate(path.state, *rotation) if len(rotation[0]) else path.state
            running = np.cumsum(programs.probabilities(state, wires))
            if not abs(running[-1] - 1) < 1e-3:
                raise ValueError(
                    f"the probabilities sum to {running[-1]}, so they cannot be sampled"
                )
            # The total is 1 only up to rounding, so the random numbers are scaled by it.
            drawn = np.searchsorted(running, random.random(count) * running[-1], "right")
            for k, read in terms:
                columns[k] = columns[k] + read(drawn)
        return columns

    def results(self, paths: Iterable[Path], simulation: Simulation) -> list[list[Any]]:
        """For each entry of the shot vector, the result of each measurement."""
        numbers, parts, state = [], [], None
        for path in paths:
            numbers.append(path.shots)
            parts.append(self._columns(path, simulation.random))
            state = path.state
        shots = np.concatenate(numbers) if numbers else np.zeros(0, int)
        order = np.argsort(shots, kind="stable") if len(parts) > 1 else slice(None)
        shots = shots[order]
        columns = [
            np.hstack([part[k] for part in parts] or [np.zeros(0)])[order] if result else None
            for k, result in enumerate(self._results)
        ]
        bins = self._tape.shots.bins()
        return [list(self._in_bin(each, shots, columns, state, simulation)) for each in bins]

    def _in_bin(
        self, bounds: tuple[int, int], shots: Any, columns: Any, state: Any, simulation: Simulation
    ) -> Iterator[Any]:
        """The results of the shots whose numbers lie within the bounds."""
        kept, (start, stop) = slice(*np.searchsorted(shots, bounds)), bounds
        for each, result, column in zip(
            self._tape.measurements, self._results, columns, strict=True
        ):
            if result is None:
                if state is None:
                    raise DeviceError("a postselection has left no state to take a shadow of")
                count, wires = len(shots[kept]), qml.wires.Wires(list(self._places))
                tensor = state.reshape((2,) * len(wires))
                yield each.process_state_with_shots(tensor, wires, count, rng=simulation.random)
            elif self._pads and isinstance(each, SampleMP) and len(shots[kept]) < stop - start:
                samples = result(column[kept])
                dtype = np.result_type(samples, np.int32)
                padded = np.full((stop - start, *samples.shape[1:]), _PADDING, dtype)
                padded[shots[kept] - start] = samples
                yield padded
            else:
                yield result(column[kept])
