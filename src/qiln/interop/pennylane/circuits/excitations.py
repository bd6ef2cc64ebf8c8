"""Fermionic excitations as rotations about Pauli words.

Decomposed, a double excitation is over a hundred gates, and a molecule has hundreds of them. As a
table of words, a whole `UCCSD` is one loop.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pennylane as qml

from qiln.interop.pennylane.core import from_pennylane
from qiln.quantum import PauliSum, array, sum_of_words

KINDS = (qml.UCCSD, qml.FermionicSingleExcitation, qml.FermionicDoubleExcitation)
_FACTORS = {
    1: {"YX": -1 / 4, "XY": 1 / 4},
    2: {
        **dict.fromkeys(("XXYX", "YXYY", "XYYY", "XXXY"), -1 / 16),
        **dict.fromkeys(("YXXX", "XYXX", "YYYX", "YYXY"), 1 / 16),
    },
}
"""By the number of ranges of wires, the letters at their ends, which have Z between them."""


def _words(ranges: Sequence[Sequence[Any]]) -> Iterator[tuple[float, dict[Any, str]]]:
    ends = [wire for each in ranges for wire in (each[0], each[-1])]
    between = {wire: "Z" for each in ranges for wire in list(each)[1:-1]}
    for letters, factor in _FACTORS[len(ranges)].items():
        yield factor, between | dict(zip(ends, letters, strict=True))


def _excitations(op: Any) -> list[tuple[int, Sequence[Sequence[Any]]]]:
    """In order, each with the place of its weight and its ranges of wires."""
    options = op.hyperparameters
    if type(op) is qml.FermionicSingleExcitation:
        return [(0, [op.wires])]
    if type(op) is qml.FermionicDoubleExcitation:
        return [(0, [options["wires1"], options["wires2"]])]
    singles, doubles = options["s_wires"], options["d_wires"]
    # The doubles are applied first, but their weights come after those of the singles.
    layer = [*enumerate(doubles, len(singles)), *((k, [each]) for k, each in enumerate(singles))]
    return [(r * len(layer) + k, each) for r in range(options["n_repeats"]) for k, each in layer]


def generators(op: Any) -> PauliSum:
    """The operator is the product of `exp(-1j * term)` over the terms of this sum."""
    rows = []
    for place, ranges in _excitations(op):
        wires = [wire for each in ranges for wire in each]
        if len(set(wires)) < len(wires) or min(map(len, ranges)) < 2:
            raise ValueError(f"an excitation needs ranges of two or more different wires: {ranges}")
        rows += [(place, *each) for each in _words(ranges)]
    places, factors, words = zip(*rows, strict=True)
    weights = np.ravel(array(from_pennylane(op.data[0])))
    return sum_of_words(np.take(weights, np.array(places)) * np.array(factors), words)
