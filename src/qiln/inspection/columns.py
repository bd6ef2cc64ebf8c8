"""Arranges a circuit in columns of labelled symbols, for text and for plots alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qiln.inspection.watching import MEASURE, Operation, Watched
from qiln.ops import CONTROLLED, FinalMeasurement, finals, letters_of

ON, OFF = "●", "○"
_OBSERVABLE = "𝓗"  # noqa: RUF001
_BARE = {whole: key for key, whole in reversed(CONTROLLED.items())}
_SHORT = {
    "Hadamard": "H",
    "Identity": "I",
    "PhaseShift": "Rϕ",
    "QubitUnitary": "U",
    "StatePrep": "|Ψ⟩",
}

Symbol = dict[int, str]
"""A label for each row that it has. A line joins the first of them to the last."""


class Layout(NamedTuple):
    labels: Sequence[str]
    columns: list[list[Symbol]]
    finals: list[list[Symbol]]


def _symbol(operation: Operation, wires: Sequence[int], decimals: int | None) -> Symbol:
    # A gate such as `CNOT` is drawn as its base gate with controls.
    gate, count = _BARE.get(operation.gate, (operation.gate, 0))
    if gate == MEASURE:
        return {operation.wires[0]: "┤↗│  │0⟩" if operation.word else "┤↗├"}
    label = f"R{operation.word}" if operation.word else _SHORT.get(gate, gate.removeprefix("Pauli"))
    if decimals is not None and (angles := [p for p in operation.params if not np.ndim(p)]):
        label += f"({','.join(f'{angle:.{decimals}f}' for angle in angles)})"
    label += "†" if operation.inverse else ""
    controls = {wire: ON if value else OFF for wire, value in operation.controls}
    controls |= dict.fromkeys(operation.wires[:count], ON)
    # A global phase has no wires, and is drawn on all those that do not control it.
    targets = operation.wires[count:] or [w for w in wires if w not in controls]
    if not targets:
        return controls | {max(controls): controls[max(controls)] + label}
    return controls | dict.fromkeys(targets, label)


def _final(final: FinalMeasurement) -> Symbol:
    match final.mapped(np.ndarray.tolist).subject:
        case finals.OfPaulis(weights, flips, signs):
            words = list(map(letters_of, flips, signs))
            wires = [wire for word in words for wire in word] or [0]
            name = "@".join(words[0].values()) or "I" if weights == [1] else _OBSERVABLE
        case finals.OfProjector(bits, wires):
            name = "|{0}⟩⟨{0}|".format("".join(map(str, bits)))
        case finals.OfMatrix(_, wires):
            name = _OBSERVABLE
        case finals.OfWires(wires):
            name = ""
        case _:
            wires, name = [0], "MCM"
    return dict.fromkeys(wires, final.kind.symbol.format(name).removesuffix("[]"))


def _columns(symbols: Sequence[Symbol], rows: dict[int, int]) -> list[list[Symbol]]:
    """Each symbol goes in the first column after all that it would cross."""
    columns: list[list[Symbol]] = []
    # For each row, the first column that nothing crosses.
    free = [0] * len(rows)
    for symbol in filter(None, symbols):
        placed = {rows[wire]: label for wire, label in symbol.items()}
        low, high = min(placed), max(placed) + 1
        column = max(free[low:high])
        free[low:high] = [column + 1] * (high - low)
        if column == len(columns):
            columns.append([])
        columns[column].append(placed)
    return columns


def arranged(circuit: Watched, decimals: int | None, show_all_wires: bool) -> Layout:
    measured = list(map(_final, circuit.finals))
    used = {w for each in circuit.operations for w in each.every_wire}.union(*measured)
    wires = range(len(circuit.labels)) if show_all_wires or not used else sorted(used)
    rows = {wire: row for row, wire in enumerate(wires)}
    symbols = [_symbol(operation, wires, decimals) for operation in circuit.operations]
    labels = [
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in circuit.labels[w]) for w in wires
    ]
    return Layout(labels, _columns(symbols, rows), _columns(measured, rows))
