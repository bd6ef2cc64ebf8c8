"""Executes one tape, and gives its results in PennyLane's nesting: shots, measurements, batch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pennylane as qml

from qiln.interop.pennylane.device.encoding import Encoding, Places, labels_of
from qiln.interop.pennylane.device.paths import Path, Simulation
from qiln.interop.pennylane.device.readouts import Readout, readout_of
from qiln.interop.pennylane.device.sampling import Sampling


def places_of(tape: Any, wires: Any) -> Places:
    """The wires that the tape uses, in the device's order, or else in that of `default.qubit`."""
    acted_on = {wire: None for op in tape.operations for wire in labels_of(op)}
    used = acted_on | {wire: None for each in tape.measurements for wire in each.wires.labels}
    order: Iterable[Any] = used
    if wires:
        # A deferred measurement may have added wires that the device lacks.
        order = {wire: None for wire in wires.labels if wire in used} | used
    elif all(each.keys() == set(range(len(each))) for each in (acted_on, used)):
        order = range(len(used))
    return {wire: position for position, wire in enumerate(order)}


def measures_midway(tape: Any) -> bool:
    return any(issubclass(kind, qml.ops.MidMeasure) for kind in set(map(type, tape.operations)))


def alone_or_tuple(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _stacked(items: Sequence[Any]) -> Any:
    """One measurement's results for a batch. Counts and ragged samples stay apart."""
    if isinstance(items[0], dict) or len({np.shape(item) for item in items}) > 1:
        return list(items)
    return np.stack(items)


def _averaged(readouts: Sequence[Readout], paths: Iterable[Path]) -> list[Any]:
    """The exact results, or none if a postselection is impossible."""
    totals: list[Any] = []
    probability = 0.0
    for path in paths:
        moments = [each.moments(path.state, path.outcomes) for each in readouts]
        probability += path.probability
        if totals:
            share = path.probability / probability
            moments = [old + share * (new - old) for old, new in zip(totals, moments, strict=True)]
        totals = moments
    return [each.result(total) for each, total in zip(readouts, totals, strict=False)]


def _undefined(tape: Any, readouts: Sequence[Readout], simulation: Simulation) -> list[Any]:
    """NaN in the shape of each result, as `default.qubit` gives."""
    state = np.eye(1, 1 << len(simulation.places), dtype=simulation.dtype)[0]
    outcomes = {op: 0 for op in tape.operations if isinstance(op, qml.ops.MidMeasure)}
    return [math.nan * each for each in _averaged(readouts, [Path(state, 1.0, outcomes, None)])]


def execute(tape: Any, simulation: Simulation, pads: bool) -> Any:
    places, shots, is_branching = simulation.places, tape.shots, measures_midway(tape)
    start = Path(None, 1.0, {}, np.arange(shots.total_shots) if shots else None)
    batch: Iterable[Iterable[Path]]
    if is_branching:
        batch, is_batched = [simulation.walk(tape.operations, start)], False
    else:
        encoding = Encoding(places, tape.operations)
        ends = (simulation.advance(start, queue, encoding.projects) for queue in encoding.queues())
        batch, is_batched = ([end] if end else [] for end in ends), encoding.is_batched
    if shots:
        sampling = Sampling(tape, places, is_branching, pads)
        found = [sampling.results(paths, simulation) for paths in batch]
    else:
        readouts = [readout_of(each, places) for each in tape.measurements]
        found = [
            [_averaged(readouts, paths) or _undefined(tape, readouts, simulation)]
            for paths in batch
        ]
    by_shots = found[0]
    if is_batched:
        by_shots = [
            list(map(_stacked, zip(*items, strict=True))) for items in zip(*found, strict=True)
        ]
    results = tuple(map(alone_or_tuple, by_shots))
    return results if shots.has_partitioned_shots else results[0]
