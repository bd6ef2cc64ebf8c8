"""Runs a tape's operators, and follows each possible outcome of its mid-circuit measurements.

With shots, a measurement divides the shots among its outcomes. So the work follows the number of
distinct paths, and not the number of shots.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml

from qiln.interop.pennylane.device.encoding import Encoding, Places, Queue
from qiln.interop.pennylane.device.readouts import Outcomes
from qiln.simulators.statevector import programs

_IMPOSSIBLE = 1e-24
"""A probability below this is only the rounding error of an amplitude that is zero."""


class Path(NamedTuple):
    """`shots` has the numbers of the shots that took the path. `state` is None for |0...0>."""

    state: Any
    probability: float
    outcomes: Outcomes
    shots: Any


class Simulation(NamedTuple):
    """What the paths of one tape share. With `keeps_shots`, a projector discards none."""

    places: Places
    dtype: np.dtype[Any]
    random: np.random.Generator
    keeps_shots: bool = False

    def evolve(self, queue: Queue) -> Any:
        return programs.evolve(self.dtype.type(0), len(self.places), *queue)

    def advance(self, path: Path, queue: Queue, projects: bool) -> Path | None:
        """The path after these gates, or None if a projector among them has ended it."""
        state = self.evolve(queue) if path.state is None else programs.propagate(path.state, *queue)
        if not projects:
            return Path(state, *path[1:])
        chance, shots = float(np.vdot(state, state).real), path.shots
        if chance < _IMPOSSIBLE:
            if self.keeps_shots:
                raise RuntimeError("the postselected outcome has probability 0, so no shot has it")
            return None
        if shots is not None and not self.keeps_shots:
            shots = shots[self.random.random(len(shots)) < chance]
        return Path(state / math.sqrt(chance), path.probability * chance, path.outcomes, shots)

    def walk(self, ops: Sequence[Any], start: Path) -> Iterator[Path]:
        """The ends of all paths, depth first, so that few states are held at a time."""
        pending = [(0, start, Encoding(self.places))]
        while pending:
            position, before, encoding = pending.pop()
            while position < len(ops) and not isinstance(op := ops[position], qml.ops.MidMeasure):
                if not isinstance(op, qml.ops.Conditional):
                    encoding.add(op)
                elif op.meas_val.concretize(before.outcomes):
                    encoding.add(op.base)
                position += 1
            (queue,) = encoding.queues()
            if (path := self.advance(before, queue, encoding.projects)) is None:
                continue
            if position == len(ops):
                yield path
            else:
                pending += ((position + 1, *each) for each in self._branches(ops[position], path))

    def _branches(self, op: Any, path: Path) -> Iterator[tuple[Path, Encoding]]:
        """The path for each outcome, with a queue that starts with the collapse."""
        wire = self.places[op.wires[0]]
        chances = programs.probabilities(path.state, np.array([wire]))
        chances[chances < _IMPOSSIBLE] = 0
        shares, shots = chances / chances.sum(), [None, None]
        if path.shots is not None:
            is_one = self.random.random(len(path.shots)) < shares[1]
            shots = [path.shots[~is_one], path.shots[is_one]]
        for outcome, taken in enumerate(shots):
            is_taken = shares[outcome] > 0 if taken is None else len(taken)
            if is_taken and op.postselect in (None, outcome):
                collapse, encoding = np.zeros((2, 2)), Encoding(self.places)
                collapse[0 if op.reset else outcome, outcome] = chances[outcome] ** -0.5
                encoding.add_array("dense", collapse, [wire])
                probability = path.probability * shares[outcome]
                yield Path(path.state, probability, {**path.outcomes, op: outcome}, taken), encoding
