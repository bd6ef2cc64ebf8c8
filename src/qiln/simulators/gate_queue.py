"""The *queue*: a circuit's gates as four ordinary arrays, which is how a simulator receives them.

`rows` has a row for each step of a gate, and `angles` an angle for each row. A row has five words,
and bit `w` of each mask stands for wire `w`:

    code    the step's number in `CODES`, plus `INVERSE`, plus its list's offset << `LIST_SHIFT`
    fixed   the mask of the controls, and of a core's own wires
    value   what those wires hold in the first amplitude of each pair
    flip    the wires that differ in the second amplitude. For a Pauli word, those with X or Y
    signs   a Pauli word's wires with Y or Z

`matrices` holds the entries of the user's matrices, one after another. Each such step has a list in
`lists`: the offset of its entries, and then its wires.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiln.ir import COMPLEX128, FLOAT64, INDEX, INT64, Operand, Size, Type, Var
from qiln.ops import gates

ROW_WORDS = 5
INVERSE = 1 << 8
LIST_SHIFT = 16
CODES = {name: k for k, name in enumerate([*gates.CORES, "pauli", *gates.MATRIX_STEPS])}
PAULI, DENSE, DIAGONAL = CODES["pauli"], CODES["dense"], CODES["diagonal"]
FREQUENCIES = np.array([*(core.frequency for core in gates.CORES.values()), 0.5, 0, 0, 0])
"""By code. A state is a trigonometric polynomial of degree 1 in a row's angle times this."""


class GateQueue(NamedTuple):
    rows: Operand
    angles: Operand
    matrices: Operand
    lists: Operand


def variables() -> tuple[Sequence[Var], Sequence[Var]]:
    """New variables for the lengths and the arrays that a `queue` op gives."""
    lengths = [Var(INDEX, name) for name in ("steps", "entries", "listed")]
    steps, entries, listed = map(Size.of, lengths)
    return lengths, [
        Var(Type(INT64, (steps, Size.of(ROW_WORDS))), "rows"),
        Var(Type(FLOAT64, (steps,)), "angles"),
        Var(Type(COMPLEX128, (entries,)), "matrices"),
        Var(Type(INT64, (listed,)), "lists"),
    ]
