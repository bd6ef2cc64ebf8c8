"""How a circuit with mid-circuit measurements is run, and how shifted circuits give a derivative.

These are traced like the user's own code. Each call of `run` traces the circuit. Its argument
steers the mid-circuit measurements: an outcome is 1 if the `threshold` is below its probability,
and `note` is then told the outcome. A *path* is one sequence of outcomes.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qiln.quantum.readout import forbid, weighted
from qiln.simulators import INVERSE, PAULI, gate_queue

__traced__ = True

CUTOFF = 1e-14
"""Tree traversal follows no branch that is less likely than this."""
MAX_TRIES = 1_000_000
_ONE, _ZERO = -1.0, 2.0
"""The thresholds that force an outcome."""
_OPEN, _TOOK_ONE, _CLOSED = 0, 1, 2
"""A choice on a path: 0 with 1 still to explore, 1, or 0 with nothing more to explore."""
_NEVER = "postselection on an outcome of probability zero"
_CERTAIN = (
    "a mid-circuit outcome is impossible here, so its path cannot be followed, yet it may add to a "
    "second derivative. Move off this point, or take finite differences of the gradient"
)
_BIASED = (
    "the mid-circuit outcomes are sampled, and the gradient of a sampled path is biased. "
    "Pass mcm_method='tree-traversal' to the QNode, without shots"
)


class Sampled:
    """Draws outcomes. While nothing has been left to chance, a postselected one can be forced."""

    def __init__(self, random: Any, may_force: bool = True) -> None:
        self.random, self.certain, self.valid = random, may_force, True

    def threshold(self, wanted: Any) -> Any:
        if wanted is not None and self.certain:
            return _ONE if wanted else _ZERO
        return self.random.random()

    def note(self, outcome: Any, probability: Any, wanted: Any) -> None:
        forbid(_BIASED, probability)
        if wanted is None:
            # After an outcome that was left to chance, forcing a later one would bias it.
            self.certain = self.certain & bool(probability > 1 - CUTOFF)
        elif outcome != wanted:
            if self.certain:
                raise ValueError(_NEVER)
            self.valid = False


def sample_path(run: Any, random: Any, postselects: bool) -> Any:
    if not postselects:
        return run(Sampled(random))
    for _ in range(MAX_TRIES):
        outcomes = Sampled(random)
        result = run(outcomes)
        if outcomes.valid:
            return result
    raise ValueError(f"{_NEVER}, or too close to it: no run in {MAX_TRIES} had it")


def try_path(run: Any, random: Any) -> tuple[Any, Any]:
    """The result of one run, and whether it passed its postselections."""
    outcomes = Sampled(random, False)
    return run(outcomes), outcomes.valid


class Replayed:
    """Follows the `choices` of an earlier path, and then takes 0 where that is likely enough."""

    def __init__(self, order: int) -> None:
        self.order = order
        self.choices: list[int] = []
        self.depth, self.weight = 0, np.float64(1)

    def threshold(self, wanted: Any) -> Any:
        if wanted is not None:
            return _ONE if wanted else _ZERO
        if self.depth < len(self.choices):
            return _ONE if self.choices[self.depth] == _TOOK_ONE else _ZERO
        if self.weight > 2 * CUTOFF:
            # This takes 0, unless the path would then be less likely than the cutoff.
            return 1 - CUTOFF / self.weight
        # The path no longer counts, but it must end, so outcomes come at their usual rates.
        return self.depth * 0.6180339887498949 % 1

    def note(self, outcome: Any, probability: Any, wanted: Any) -> None:
        if self.order > 1 and wanted is None and not 1 - probability > CUTOFF:
            raise ValueError(_CERTAIN)
        if self.depth == len(self.choices):
            has_other = wanted is None and self.weight * (1 - probability) > CUTOFF
            self.choices.append(_TOOK_ONE if outcome else _OPEN if has_other else _CLOSED)
        self.depth += 1
        self.weight = self.weight * probability * (wanted is None or outcome == wanted)


def traverse(run: Any, order: int) -> Any:
    """The average over all paths, depth first, under so many derivatives."""
    path, mass, more, first = Replayed(order), np.float64(0), True, True
    while more:
        path.depth, path.weight = 0, np.float64(1)
        result = run(path)
        if first:  # noqa: SIM108
            total = weighted(result, path.weight)
        else:
            total = weighted(result, path.weight, total)
        mass, first = mass + path.weight, False
        # Backtrack to the last choice that is still open.
        while len(path.choices) and path.choices[-1] != _OPEN:
            path.choices.pop()
        more = len(path.choices) > 0
        if more:
            path.choices[-1] = _TOOK_ONE
    if mass == 0:
        raise ValueError(_NEVER)
    # Postselection drops some paths, so the weights need not add up to 1.
    return weighted(total, 1 / mass)


_FOUR_TERMS = np.array([1 / math.sin(math.pi / 8) ** 2, -1 / math.sin(3 * math.pi / 8) ** 2]) / 16
"""The weights of the shifts by pi/2 and by 3 pi/2 in the rule with four terms."""


def stream(words: Any, number: Any) -> Any:
    """The words of a generator, moved to an unrelated point of its sequence for each number."""
    mixed = (words[0] + np.uint64(number + 1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return mixed ^ mixed >> np.uint64(32), words[1] + mixed, *words[2:]


def shifted(
    f: Any, values: Any, rows: Any, angles: Any, moved: Any, step: Any, is_state: bool
) -> Any:
    """The derivative of `f`, a list of arrays, by parameter shifts or by steps of this size.

    A rotation needs one pair of shifts, and two if it leaves some amplitudes alone. `f` gets
    the angles, and a number that is different for each shifted circuit.
    """
    total = [np.zeros_like(value)[()] for value in values]
    for k in range(len(angles)):
        code, fixed = rows[k, 0] % INVERSE, rows[k, 1]
        rate = gate_queue.FREQUENCIES[code]
        # Without controls, a rotation turns every amplitude.
        is_whole = fixed & (fixed - 1) == 0 if code != PAULI else fixed == 0
        if rate == 0:
            pairs = 0
        else:
            pairs = 1 if step is not None or rate == 1 or (is_whole and not is_state) else 2
        for j in range(2 * pairs):
            # Even `j` shift forwards and odd ones backwards. The second pair goes further.
            sign, other = 1 - j % 2 * 2, angles.copy()
            other[k] += sign * ((0.5 + j // 2) * math.pi if step is None else step)
            factor = 0.5 / step if step is not None else 0.5 if pairs == 1 else _FOUR_TERMS[j // 2]
            total = weighted(f(other, 4 * k + j), sign * factor * moved[k], total)
    return total
