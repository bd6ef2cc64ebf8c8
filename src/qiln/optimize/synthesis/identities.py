"""Ways to write one gate with others, each exact with its global phase.

An angle is a vector of coefficients: of 1, and of each of the gate's parameters. Wires are
positions among the gate's own, where the controls come first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qiln.ops import CONTROLLED, GATES, gates
from qiln.optimize.circuits import is_own_inverse, is_rotation
from qiln.optimize.synthesis.sequences import Instruction, conjugation

ONE, *PARAMS = np.eye(4)
PI, THETA, NONE = np.pi * ONE, PARAMS[0], 0 * ONE
_NAMES = {"x": "PauliX", "y": "PauliY", "z": "PauliZ", "h": "Hadamard", "p": "PhaseShift"}
"""Of instructions. The others differ from their gates' only in case."""
_CHANGES = {("x", 0): "PauliX", ("x", 1): "CNOT", ("h", 0): "Hadamard", ("rx", 0): "SX"}
"""The gates of a change of basis, by an instruction's name and number of controls.

`SX` is `rx(pi/2)` but for a phase, which undoing the change cancels. More gate sets have it.
"""


class Kind(NamedTuple):
    """A gate without its angles, and with only the numbers of its wires and controls."""

    name: str
    wires: int
    controls: int = 0
    inverse: bool = False
    word: str | None = None


class Part(NamedTuple):
    kind: Kind
    angles: tuple[Any, ...]
    wires: tuple[int, ...]

    def inverted(self) -> Part:
        return self._replace(kind=self.kind._replace(inverse=not self.kind.inverse))

    def controlled(self, controls: Sequence[int]) -> Part:
        kind = self.kind._replace(controls=self.kind.controls + len(controls))
        return Part(kind, self.angles, (*controls, *self.wires))


Parts = list[Part]
Rule = tuple[Parts, Parts]
"""A change of basis, and the gates to apply before it is undone. Only those take controls."""


def part(name: str, wires: Sequence[int] | int, *angles: Any, word: str | None = None) -> Part:
    wires = (wires,) if isinstance(wires, int) else tuple(wires)
    return Part(Kind(name, len(wires), word=word), angles, wires)


def undone(parts: Parts) -> Parts:
    return [each.inverted() for each in reversed(parts)]


def _phase(angle: Any) -> Part:
    return part("GlobalPhase", (), angle)


def _on_one_wire(name: str, w: int) -> list[Rule]:
    x, z, h, s, t, root = (part(n, w) for n in ("PauliX", "PauliZ", "Hadamard", "S", "T", "SX"))
    rx, ry, rz, shift = (partial(part, n, w) for n in ("RX", "RY", "RZ", "PhaseShift"))
    half_turn = [part(f"R{name[-1]}", w, PI), _phase(-PI / 2)]
    rules: dict[str, list[Rule]] = {
        "PauliX": [([], half_turn), ([h], [z]), ([], [root, root])],
        "PauliY": [([], half_turn), ([s.inverted()], [x])],
        "PauliZ": [([], [shift(PI)]), ([h], [x]), ([], [s, s])],
        "Hadamard": [
            ([], [z, ry(PI / 2)]),
            ([ry(-PI / 4)], [z]),
            ([], [s, root, s, _phase(PI / 4)]),
        ],
        "S": [([], [shift(PI / 2)]), ([], [t, t])],
        "T": [([], [shift(PI / 4)])],
        "SX": [([h], [s]), ([], [rx(PI / 2), _phase(-PI / 4)])],
        "RX": [([h], [rz(THETA)]), ([rz(PI / 2)], [ry(THETA)])],
        "RY": [
            ([rz(-PI / 2)], [rx(THETA)]),
            ([root], [rz(THETA)]),
            ([], [part("Rot", w, NONE, THETA, NONE)]),
            ([], [part("U3", w, THETA, NONE, NONE)]),
        ],
        "RZ": [
            ([], [shift(THETA), _phase(THETA / 2)]),
            ([h], [rx(THETA)]),
            ([rx(-PI / 2)], [ry(THETA)]),
            ([], [part("Rot", w, THETA, NONE, NONE)]),
        ],
        "PhaseShift": [
            ([], [rz(THETA), _phase(-THETA / 2)]),
            ([], [part("U1", w, THETA)]),
            ([], [part("U3", w, NONE, NONE, THETA)]),
        ],
    }
    return rules.get(name, [])


def _as_part(instruction: Instruction) -> Part:
    name, wires, angle, controls = instruction
    if name == "gphase":
        return _phase(-angle).controlled(controls)
    angles = [] if angle is None else [angle if np.ndim(angle) else angle * ONE]
    return part(_NAMES.get(name, name.upper()), wires, *angles).controlled(controls)


def _step(kind: Kind, step: gates.Step, wires: Sequence[int]) -> Rule:
    angle = step.scale * (ONE if step.param is None else PARAMS[step.param])
    change, centre = conjugation(step, angle, wires, (), kind.word, chained=True)
    around = [part(_CHANGES[name, len(held)], (*held, *own)) for name, own, _, held in change]
    return around, list(map(_as_part, centre))


def _whole(rule: Rule, controls: Sequence[int] = ()) -> Parts:
    return [*rule[0], *(each.controlled(controls) for each in rule[1]), *undone(rule[0])]


def _with_controls(name: str, controls: Sequence[int], wires: Sequence[int]) -> Iterator[Parts]:
    *rest, last = controls
    for (base, count), whole in CONTROLLED.items():
        if base == name and count == len(controls):
            yield [part(whole, (*controls, *wires), *PARAMS[: len(GATES[name].params)])]
    if name == "GlobalPhase":
        yield [part("PhaseShift", last, -THETA).controlled(rest)]
    elif name in ("RY", "RZ") and not rest:
        flip = part("CNOT", (last, *wires))
        yield [part(name, wires, THETA / 2), flip, part(name, wires, -THETA / 2), flip]
    elif name == "RZ":
        # The four quarters add up only where both halves of the controls flip the target.
        middle = len(controls) // 2
        ahead, back = part(name, wires, THETA / 4), part(name, wires, -THETA / 4)
        a, b = (part("RX", wires, PI).controlled(c) for c in (controls[:middle], controls[middle:]))
        yield [ahead, a, back, b, ahead, a.inverted(), back, b.inverted()]
    elif name == "PauliZ" and len(controls) == 2:
        # The usual circuit of 6 CNOTs: each parity of the three wires gets a T or its inverse.
        x, y, z = *controls, wires[0]
        tx, ty, tz = (part("T", wire) for wire in (x, y, z))
        xz, yz, xy = (part("CNOT", pair) for pair in ((x, z), (y, z), (x, y)))
        yield [tx, ty, tz, xz, tz.inverted(), yz, tz, xz, tz.inverted(), yz, xy, ty.inverted(), xy]


def identities(kind: Kind) -> Iterator[Parts]:
    """Each sequence that equals the gate. They may lead in circles, so the caller must search."""
    name, params = kind.name, PARAMS[: len(GATES[kind.name].params)]
    controls, wires = range(kind.controls), range(kind.controls, kind.controls + kind.wires)
    if kind.inverse:
        forwards = kind._replace(inverse=False)
        if is_own_inverse(name) or is_rotation(name):
            yield [Part(forwards, tuple(-p for p in params), (*controls, *wires))]
        # T has order 8, and the other two have order 4.
        if name in ("S", "T", "SX"):
            yield [Part(forwards, (), (*controls, *wires))] * (7 if name == "T" else 3)
        yield from map(undone, identities(forwards))
        return
    steps = GATES[name].steps
    if any(step.core in gates.MATRIX_STEPS for step in steps):
        return
    if controls:
        yield from _with_controls(name, controls, wires)
    if rules := _on_one_wire(name, kind.controls):
        yield from (_whole(rule, controls) for rule in rules)
    else:
        yield [each for step in steps for each in _whole(_step(kind, step, wires), controls)]
