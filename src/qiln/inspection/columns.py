"""Arranges a circuit in columns of labelled symbols, for text and for plots alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln.inspection.watching import MEASURE, Operation, Watched
from qiln.ops import CONTROLLED, letters_of

ON, OFF = "●", "○"
_BARE = {whole: key for key, whole in reversed(CONTROLLED.items())}
_SHORT = {
    "Hadamard": "H",
    "Identity": "I",
    "PhaseShift": "Rϕ",
    "QubitUnitary": "U",
    "StatePrep": "|Ψ⟩",
}
_FINAL = {"expval": "<{}>", "var": "Var[{}]", "state": "State", "density_matrix": "State"}

Symbol = dict[int, str]
"""A label for each row that it has. A line joins the first of them to the last."""


class Layout(NamedTuple):
    labels: Sequence[str]
    columns: list[list[Symbol]]
    finals: list[list[Symbol]]


def _symbol(operation: Operation, wires: Sequence[int], decimals: int | None) -> Symbol:
    gate, count = _BARE.get(operation.gate, (operation.gate, 0))
    if gate == MEASURE:
        return {operation.wires[0]: "┤↗│  │0⟩" if operation.word else "┤↗├"}
    label = f"R{operation.word}" if operation.word else _SHORT.get(gate, gate.removeprefix("Pauli"))
    if decimals is not None and (angles := [p for p in operation.params if not np.ndim(p)]):
        label += f"({','.join(f'{angle:.{decimals}f}' for angle in angles)})"
    controls = {wire: ON if value else OFF for wire, value in operation.controls}
    controls |= dict.fromkeys(operation.wires[:count], ON)
    targets = operation.wires[count:] or [w for w in wires if w not in controls]
    if not targets:
        return controls | {max(controls): controls[max(controls)] + label + "†" * operation.inverse}
    return controls | dict.fromkeys(targets, label + "†" * operation.inverse)


def _final(kind: str, source: str, data: Sequence[Any]) -> Symbol:
    wires, name = data[-1].tolist(), {"matrix": "𝓗", "value": "MCM"}.get(source, "")  # noqa: RUF001
    if source == "paulis":
        words = list(map(letters_of, data[1].tolist(), data[2].tolist()))
        is_word = len(words) == 1 and data[0][0] == 1
        wires = [wire for word in words for wire in word] or [0]
        name = "@".join(words[0].values()) or "I" if is_word else "𝓗"  # noqa: RUF001
    elif source == "projector":
        bits = "".join(map(str, data[0].tolist()))
        name = f"|{bits}⟩⟨{bits}|"
    template = _FINAL.get(kind, kind.capitalize() + "[{}]" * bool(name))
    return dict.fromkeys([0] if source == "value" else wires, template.format(name))


def _columns(symbols: Sequence[Symbol], rows: dict[int, int]) -> list[list[Symbol]]:
    """Each symbol goes in the first column after all that it would cross."""
    columns: list[list[Symbol]] = []
    free = [0] * len(rows)
    for symbol in filter(None, symbols):
        placed = {rows[wire]: label for wire, label in symbol.items()}
        low, high = min(placed), max(placed) + 1
        column = max(free[low:high])
        free[low:high] = [column + 1] * (high - low)
        columns += [[]] * (column == len(columns))
        columns[column].append(placed)
    return columns


def arranged(circuit: Watched, decimals: int | None, show_all_wires: bool) -> Layout:
    finals = [_final(*final) for final in circuit.finals]
    used = {w for each in circuit.operations for w in each.every_wire}.union(*finals)
    wires = range(len(circuit.labels)) if show_all_wires or not used else sorted(used)
    rows = {wire: row for row, wire in enumerate(wires)}
    symbols = [_symbol(operation, wires, decimals) for operation in circuit.operations]
    labels = [
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in circuit.labels[w]) for w in wires
    ]
    return Layout(labels, _columns(symbols, rows), _columns(finals, rows))
