"""Ways to write one gate with others, each exact with its global phase.

An angle is a vector of coefficients: of 1, and of each of the gate's parameters. Wires are
positions among the gate's own, where the controls come first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from qiln.ops import CONTROLLED, GATES, Step
from qiln.optimize.circuits import is_own_inverse, is_rotation

ONE, *PARAMS = np.eye(4)
PI, THETA, NONE = np.pi * ONE, PARAMS[0], 0 * ONE


class Kind(NamedTuple):
    """A gate, apart from its angles and which wires it has. Controls are on 1."""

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
"""The first parts, then the second, then the first undone. Only the second need the controls."""


def part(name: str, wires: Sequence[int] | int, *angles: Any, word: str | None = None) -> Part:
    wires = (wires,) if isinstance(wires, int) else tuple(wires)
    return Part(Kind(name, len(wires), word=word), angles, wires)


def undone(parts: Parts) -> Parts:
    return [each.inverted() for each in reversed(parts)]


def _phase(angle: Any) -> Part:
    return part("GlobalPhase", (), angle)


def _on_one_wire(name: str, w: int) -> list[Rule]:
    x, z, h, s, t, root = (part(n, w) for n in ("PauliX", "PauliZ", "Hadamard", "S", "T", "SX"))

    def turn(name: str, *angles: Any) -> Part:
        return part(name, w, *angles)

    half_turn = [turn(f"R{name[-1]}", PI), _phase(-PI / 2)]
    rules: dict[str, list[Rule]] = {
        "PauliX": [([], half_turn), ([h], [z]), ([], [root, root])],
        "PauliY": [([], half_turn), ([s.inverted()], [x])],
        "PauliZ": [([], [turn("PhaseShift", PI)]), ([h], [x]), ([], [s, s])],
        "Hadamard": [
            ([], [z, turn("RY", PI / 2)]),
            ([turn("RY", -PI / 4)], [z]),
            ([], [s, root, s, _phase(PI / 4)]),
        ],
        "S": [([], [turn("PhaseShift", PI / 2)]), ([], [t, t])],
        "T": [([], [turn("PhaseShift", PI / 4)])],
        "SX": [([h], [s]), ([], [turn("RX", PI / 2), _phase(-PI / 4)])],
        "RX": [([h], [turn("RZ", THETA)]), ([turn("RZ", PI / 2)], [turn("RY", THETA)])],
        "RY": [
            ([turn("RZ", -PI / 2)], [turn("RX", THETA)]),
            ([root], [turn("RZ", THETA)]),
            ([], [turn("Rot", NONE, THETA, NONE)]),
            ([], [turn("U3", THETA, NONE, NONE)]),
        ],
        "RZ": [
            ([], [turn("PhaseShift", THETA), _phase(THETA / 2)]),
            ([h], [turn("RX", THETA)]),
            ([turn("RX", -PI / 2)], [turn("RY", THETA)]),
            ([], [turn("Rot", THETA, NONE, NONE)]),
        ],
        "PhaseShift": [
            ([], [turn("RZ", THETA), _phase(-THETA / 2)]),
            ([], [turn("U1", THETA)]),
            ([], [turn("U3", NONE, NONE, THETA)]),
        ],
    }
    return rules.get(name, [])


def _word(letters: str, wires: Sequence[int], angle: Any) -> Rule:
    """Rotate the wires to Z, and gather their parity on the last."""
    used = [(letter, wire) for letter, wire in zip(letters, wires, strict=False) if letter != "I"]
    if not used:
        return [], [_phase(angle / 2)]
    bases = [part("Hadamard" if c == "X" else "SX", wire) for c, wire in used if c != "Z"]
    ladder = [part("CNOT", pair) for pair in pairwise(wire for _, wire in used)]
    return bases + ladder, [part("RZ", used[-1][1], angle)]


def _step(kind: Kind, step: Step, wires: Sequence[int]) -> Rule:
    angle = step.scale * (ONE if step.param is None else PARAMS[step.param])
    if step.core == "pauli":
        letters = step.pattern if step.pattern is not None else kind.word or "Z" * len(wires)
        return _word(letters, wires, angle)
    pattern = step.pattern or ""
    controls, (first, *others) = wires[: step.controls], wires[step.controls :][: len(pattern)]
    cores = {
        **{letter: [part(f"Pauli{letter}", first)] for letter in "XYZ"},
        **{name: [part(name, first)] for name in ("S", "T", "SX")},
        **{name: [part(name, first, angle)] for name in ("RX", "RY", "RZ")},
        "H": [part("Hadamard", first)],
        "phase": [part("PhaseShift", first, angle)],
        "iX": [part("RX", first, -PI)],
        "root iX": [part("RX", first, -PI / 2)],
        "phased X": [part("PauliX", first), _phase(-angle)],
    }
    # After these, the two amplitudes differ in the first wire alone, and the others hold ones.
    around = [part("CNOT", (first, wire)) for wire in others]
    bits = zip(others, pattern[1:], strict=True)
    around += [part("PauliX", wire) for wire, bit in bits if bit == "0"]
    return around, [each.controlled([*controls, *others]) for each in cores[step.core]]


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
        middle, turns = (
            len(controls) // 2,
            [part(name, wires, sign * THETA / 4) for sign in (1, -1)],
        )
        a, b = (part("RX", wires, PI).controlled(c) for c in (controls[:middle], controls[middle:]))
        yield [turns[0], a, turns[1], b, turns[0], a.inverted(), turns[1], b.inverted()]
    elif name == "PauliZ" and len(controls) == 2:
        # Each parity of the three wires gets an eighth of a turn.
        x, y, z = *controls, wires[0]
        parts = [part("T", wire) for wire in (x, y, z)]
        for source, target, sign in (
            (x, z, -1),
            (y, z, 1),
            (x, z, -1),
            (y, z, 0),
            (x, y, -1),
            (x, y, 0),
        ):
            eighth = part("T", target)
            parts += [
                part("CNOT", (source, target)),
                *[eighth.inverted() if sign < 0 else eighth] * abs(sign),
            ]
        yield parts


def identities(kind: Kind) -> Iterator[Parts]:
    name, params = kind.name, PARAMS[: len(GATES[kind.name].params)]
    controls, wires = range(kind.controls), range(kind.controls, kind.controls + kind.wires)
    if kind.inverse:
        forwards = kind._replace(inverse=False)
        if is_own_inverse(name) or is_rotation(name):
            yield [Part(forwards, tuple(-p for p in params), (*controls, *wires))]
        if name in ("S", "T", "SX"):
            yield [Part(forwards, (), (*controls, *wires))] * (7 if name == "T" else 3)
        yield from map(undone, identities(forwards))
        return
    steps = GATES[name].steps
    if any(step.core in ("dense", "diagonal", "prepare") for step in steps):
        return
    if controls:
        yield from _with_controls(name, controls, wires)
    if rules := _on_one_wire(name, kind.controls):
        yield from (_whole(rule, controls) for rule in rules)
    else:
        yield [each for step in steps for each in _whole(_step(kind, step, wires), controls)]
