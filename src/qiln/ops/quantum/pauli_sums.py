"""Sums of Pauli words: which words share shots, and a sum's matrix and eigenvalues.

A word is two bit masks, in which bit `w` stands for wire `w`. `flips` has the wires with X or Y,
and `signs` those with Y or Z. Simulation and the exports both use these functions. For masks that
are run-time values, they are traced like the user's own code.
"""

from __future__ import annotations

from typing import Any

import numpy as np

__traced__ = True

_DIGITS = 12


def _clash(x: Any, z: Any, flips: Any, signs: Any) -> Any:
    """Whether two words have different letters on a wire that both act on."""
    return ((x ^ flips) | (z ^ signs)) & (x | z) & (flips | signs) != 0


def grouped(flips: Any, signs: Any) -> tuple[Any, Any, Any]:
    """The number of each word's group, and the two masks of each group's basis.

    The words of a group do not clash, so one set of shots measures them all.
    """
    count, used = len(flips), 0
    groups, clashes = np.zeros(count, np.int64), np.zeros(count, np.int64)
    xs, zs = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for k in range(count):
        clashes[k] = np.sum(_clash(flips[k], signs[k], flips, signs))
    # Greedy colouring, as in PennyLane: the words with the most clashes go first.
    for k in np.argsort(-clashes, kind="stable"):
        # The group after the last is empty, so the word always fits somewhere.
        group = int(np.argmin(_clash(flips[k], signs[k], xs[: used + 1], zs[: used + 1])))
        groups[k], used = group, max(used, group + 1)
        xs[group] |= flips[k]
        zs[group] |= signs[k]
    return groups, xs[:used], zs[:used]


def wires_of_sum(flips: Any, signs: Any, qubits: Any) -> Any:
    """The wires that any word acts on. A multiple of the identity gets wire 0."""
    mask = np.bitwise_or.reduce(flips | signs, initial=0) or 1
    return np.flatnonzero(mask >> np.arange(qubits) & 1)


def matrix_of_sum(weights: Any, flips: Any, signs: Any, wires: Any) -> Any:
    """The sum as a dense matrix, in whose indices the first wire is the highest bit."""
    index, places = np.arange(1 << len(wires)), 1 << np.arange(len(wires))[::-1]
    matrix = np.zeros((len(index), len(index)), complex)
    for k in range(len(weights)):
        x, z = np.sum((flips[k] >> wires & 1) * places), np.sum((signs[k] >> wires & 1) * places)
        # Y = iXZ, so a word has one entry in each column, and a factor i for each Y.
        phase = 1j ** int(np.bitwise_count(x & z))
        matrix[index ^ x, index] += weights[k] * phase * (1.0 - np.bitwise_count(index & z) % 2 * 2)
    return matrix


def as_outcomes(eigenvalues: Any) -> Any:
    """Eigenvalues that differ only by rounding error become equal, and -0.0 becomes 0.0."""
    return np.round(eigenvalues, _DIGITS) + 0.0
