"""The loops that sampling needs. They are traced like the user's own code."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from qiln.ops import gates
from qiln.quantum.devices import At
from qiln.quantum.operations import GATE_TYPES

__traced__ = True

X_TO_Z, Y_TO_Z = (partial(GATE_TYPES[name], *angles) for name, angles in gates.TO_Z_BASIS.values())
UNITARY = GATE_TYPES["QubitUnitary"]


def rotate_to_z(flips: Any, signs: Any, count: Any) -> None:
    for wire in range(count):
        if (flips & signs) >> wire & 1:
            Y_TO_Z(At(wire))
        elif flips >> wire & 1:
            X_TO_Z(At(wire))


def rotate_by(matrix: Any, wires: Any) -> None:
    UNITARY(matrix, At(wires))


def signs_of(index: Any, mask: Any, count: Any) -> Any:
    """For each basis state, -1 if an odd number of the mask's wires hold 1, and else 1."""
    bits = 0
    for wire in range(count):  # The first wire is a mask's lowest bit, and an index's highest.
        bits = 2 * bits + int(mask >> wire & 1)
    return 1.0 - 2.0 * (np.bitwise_count(index & bits) & 1)


def samples_of_groups(draw: Any, flips: Any, signs: Any, shots: Any) -> Any:
    """A row of basis states for each basis."""
    table = np.empty((len(flips), shots), np.int64)
    for group in range(len(flips)):
        table[group] = draw(flips[group], signs[group])
    return table


def sum_of_samples(
    draw: Any, weights: Any, masks: Any, grouping: Any, shots: Any, count: Any
) -> Any:
    """Each group of a sum's words gets shots of its own."""
    total, (groups, flips, signs) = np.zeros(shots), grouping
    for group in range(len(flips)):
        index = draw(flips[group], signs[group])
        for k in range(len(weights)):
            if groups[k] == group:
                total += weights[k] * signs_of(index, masks[k], count)
    return total
