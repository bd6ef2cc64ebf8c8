"""Which Pauli words are measured with the same shots.

Words can be if they have the same letter on each wire that they share. As in PennyLane, those that
clash with the most others go first, each into the first group that it fits. For masks that are
run-time values, this is traced like the user's own code.
"""

from __future__ import annotations

from typing import Any

import numpy as np

__traced__ = True


def clash(x: Any, z: Any, flips: Any, signs: Any) -> Any:
    """Whether two words have different letters on some wire."""
    return ((x ^ flips) | (z ^ signs)) & (x | z) & (flips | signs) != 0


def grouped(flips: Any, signs: Any) -> tuple[Any, Any, Any]:
    """The number of each word's group, and the two masks of each group's basis."""
    count, used = len(flips), 0
    groups, clashes = np.zeros(count, np.int64), np.zeros(count, np.int64)
    xs, zs = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for k in range(count):
        clashes[k] = np.sum(clash(flips[k], signs[k], flips, signs))
    for k in np.argsort(-clashes, kind="stable"):
        # The group after the last is empty, so the word always fits somewhere.
        group = int(np.argmin(clash(flips[k], signs[k], xs[: used + 1], zs[: used + 1])))
        groups[k], used = group, max(used, group + 1)
        xs[group] |= flips[k]
        zs[group] |= signs[k]
    return groups, xs[:used], zs[:used]
