"""Gates as sequences of simpler ones. Every sequence is exact, global phase included.

`instructions` writes a row of `GATES` as controlled one-wire gates and swaps, and `expanded`
rewrites those until a machine has them. No extra wire is ever needed:

    IsingZZ(a) on 0, 1  ->  x 1 if 0, rz(a) 1, x 1 if 0
    ry(a) 1 if 0        ->  rx(pi/2) 1, rz(a/2) 1, x 1 if 0, rz(-a/2) 1, x 1 if 0, rx(-pi/2) 1

Wires are only passed on, and angles only multiplied by numbers, so both may be symbolic. Matrices
must be arrays, and their first wire is the highest bit of an index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from qiln.ops import GATES, gates

Wires = tuple[Any, ...]

_NEGLIGIBLE = 1e-14
_PHASES = {
    "z": math.pi,
    "s": math.pi / 2,
    "sdg": -math.pi / 2,
    "t": math.pi / 4,
    "tdg": -math.pi / 4,
}
_INVERSES = {"s": "sdg", "t": "tdg", "sx": "sxdg", "sdg": "s", "tdg": "t", "sxdg": "sx"}
_ANGLES_ABOUT_X = {"iX": -math.pi, "root iX": -math.pi / 2}


class Instruction(NamedTuple):
    """A gate that acts where all its controls are 1.

    The names are OpenQASM's: x, y, z, h, s, t, sx, their inverses sdg, tdg and sxdg, and with an
    angle rx, ry, rz and p. `swap` has two wires. `gphase` has none, and is `exp(1j * angle)`.
    """

    name: str
    wires: Wires
    angle: Any = None
    controls: Wires = ()


def _on(name: str, wire: Any, angle: Any = None, controls: Sequence[Any] = ()) -> Instruction:
    return Instruction(name, (wire,), angle, tuple(controls))


def _flip(wire: Any, *controls: Any) -> Instruction:
    return _on("x", wire, None, controls)


def inverse(sequence: Sequence[Instruction]) -> list[Instruction]:
    return [
        Instruction(_INVERSES.get(name, name), wires, None if angle is None else angle * -1, held)
        for name, wires, angle, held in reversed(sequence)
    ]


def _within(change: Sequence[Instruction], *inner: Instruction) -> list[Instruction]:
    """Conjugation. The change cancels wherever the inner gates are off, so it needs no controls."""
    return [*change, *inner, *inverse(change)]


def to_z(letter: str, wire: Any) -> list[Instruction]:
    """Takes the eigenvectors of a Pauli matrix to those of Z."""
    return instructions(*gates.TO_Z_BASIS[letter], [wire]) if letter in gates.TO_Z_BASIS else []


# The table of gates


def instructions(
    gate: str,
    params: Sequence[Any],
    wires: Sequence[Any],
    controls: Sequence[Any] = (),
    word: str | None = None,
) -> list[Instruction]:
    """A row of `GATES`. `StatePrep` gives a unitary that makes its state from zeros."""
    found: list[Instruction] = []
    for step in GATES[gate].steps:
        if step.core in _MATRICES:
            found += _MATRICES[step.core](params[0], tuple(wires), tuple(controls))
            continue
        angle = step.scale if step.param is None else params[step.param] * step.scale
        held, targets = (*controls, *wires[: step.controls]), tuple(wires[step.controls :])
        letters = _letters(step, targets, word)
        # Machines have swaps and rotations about X and Y, so those need no change of basis.
        if (step.core, step.pattern) == ("X", "01"):
            found.append(Instruction("swap", targets, None, held))
        elif step.core == "pauli" and len(letters) == 1:
            found += [_on(f"r{letter.lower()}", wire, angle, held) for letter, wire in letters]
        else:
            change, centre = conjugation(step, angle, wires, controls, word)
            found += _within(change, *centre)
    return found


def _letters(step: gates.Step, wires: Sequence[Any], word: str | None) -> list[tuple[str, Any]]:
    """Each wire with its character of the step's pattern, but for those that have the identity."""
    pattern = (word or "Z" * len(wires)) if step.pattern is None else step.pattern
    return [(letter, wire) for letter, wire in zip(pattern, wires, strict=False) if letter != "I"]


def conjugation(
    step: gates.Step,
    angle: Any,
    wires: Sequence[Any],
    controls: Sequence[Any],
    word: str | None,
    chained: bool = False,
) -> tuple[list[Instruction], list[Instruction]]:
    """A step as a change of basis, and the one-wire gates to apply before that change is undone.

    A Pauli word's parity is collected on its last wire: directly, or if `chained` from each wire to
    the next.
    """
    held = (*controls, *wires[: step.controls])
    letters = _letters(step, wires[step.controls :], word)
    targets = [wire for _, wire in letters]
    if step.core == "pauli":
        if not letters:
            return [], [Instruction("gphase", (), angle * -0.5, held)]
        change = [each for pair in letters for each in to_z(*pair)]
        change += [_flip(b if chained else targets[-1], a) for a, b in pairwise(targets)]
        return change, [_on("rz", targets[-1], angle, held)]
    # The core mixes the amplitudes that have the pattern, which starts with 0, and its complement.
    # After this change the two differ in the first wire alone, and have ones on the others.
    first, *others = targets
    change = [_flip(wire, first) for wire in others]
    change += [_flip(wire) for bit, wire in letters[1:] if bit == "0"]
    held = (*held, *others)
    if step.core == "phased X":
        return change, [_flip(first, *held), Instruction("gphase", (), angle, held)]
    if step.core in _ANGLES_ABOUT_X:
        return change, [_on("rx", first, _ANGLES_ABOUT_X[step.core], held)]
    name = "p" if step.core == "phase" else step.core.lower()
    return change, [_on(name, first, angle if name[0] in "rp" else None, held)]


# Matrices and states


def _multiplexed(
    name: str, angles: Any, selectors: Wires, target: Any, controls: Wires
) -> list[Instruction]:
    """A multiplexed rotation: about Y or Z, by `angles[k]` where the selectors hold the number `k`.

    A CNOT on both sides negates a rotation, so each term of the angles' Walsh series is a rotation
    between CNOTs. In the order of a Gray code, neighbouring terms differ by one CNOT.
    """
    count, series = len(selectors), np.reshape(angles, (2,) * len(selectors))
    # The fast Walsh-Hadamard transform.
    for axis in range(count):
        low, high = np.split(series, 2, axis)
        series = np.concatenate([low + high, low - high], axis) / 2

    def flips(mask: int) -> list[Instruction]:
        return [_flip(target, w) for k, w in enumerate(selectors) if mask >> count - 1 - k & 1]

    found, previous = [], 0
    for mask in (k ^ k >> 1 for k in range(1 << count)):
        if abs(angle := float(series.flat[mask])) > _NEGLIGIBLE:
            found += [*flips(mask ^ previous), _on(name, target, angle, controls)]
            previous = mask
    return found + flips(previous)


def diagonal(entries: Any, wires: Wires, controls: Wires = ()) -> list[Instruction]:
    phases, found = np.angle(entries), []
    # Each round takes out the phase differences along the last wire, and leaves their means.
    for k in reversed(range(len(wires))):
        low, high = phases.reshape(-1, 2).T
        found += _multiplexed("rz", high - low, wires[:k], wires[k], controls)
        phases = (low + high) / 2
    if abs(phases[0]) > _NEGLIGIBLE:
        found.append(Instruction("gphase", (), float(phases[0]), controls))
    return found


def preparation(state: Any, wires: Wires, controls: Wires = ()) -> list[Instruction]:
    (present,) = np.nonzero(state)
    # A basis state needs only flips and a phase.
    if len(present) == 1:
        ones = [wire for k, wire in enumerate(wires) if present[0] >> len(wires) - 1 - k & 1]
        return [_flip(wire, *controls) for wire in ones] + diagonal(state[present], (), controls)
    found = []
    # Each wire splits the probability of each state of the wires before it. The phases come last.
    for k, wire in enumerate(wires):
        low, high = np.linalg.norm(state.reshape(1 << k, 2, -1), axis=2).T
        found += _multiplexed("ry", 2 * np.arctan2(high, low), wires[:k], wire, controls)
    return found + diagonal(state, wires, controls)


def unitary(matrix: Any, wires: Wires, controls: Wires = ()) -> list[Instruction]:
    """Under `3 * 4 ** len(wires)` gates, by the block ZXZ form of De Vos and De Baerdemacker."""
    if np.abs(matrix - np.diag(np.diag(matrix))).max() < _NEGLIGIBLE:
        return diagonal(np.diag(matrix), wires, controls)
    if len(wires) == 1:
        return _euler(matrix, wires[0], controls)
    half, first, others = len(matrix) // 2, wires[0], wires[1:]
    (left_size, left), (right_size, right) = map(_polar, np.hsplit(matrix[:half], 2))
    # With H on the first wire, it is diag(upper, lower) @ H @ diag(1, middle) @ H @ diag(1, early).
    upper, early = (left_size + 1j * right_size) @ left, -1j * left.conj().T @ right
    lower = matrix[half:, :half] + matrix[half:, half:] @ early.conj().T
    middle = 2 * upper.conj().T @ matrix[:half, :half] - np.eye(half)
    start, first_angles, inner_start = _demultiplexed(np.eye(half), early)
    inner_end, last_angles, end = _demultiplexed(upper, lower)
    before, turns, after = _demultiplexed(inner_end @ inner_start, inner_end @ middle @ inner_start)

    part = partial(unitary, wires=others, controls=controls)
    rotations = partial(_multiplexed, "rz", selectors=others, target=first, controls=controls)
    centre = _within([_on("h", first)], *part(before), *rotations(turns), *part(after))
    return [*part(start), *rotations(first_angles), *centre, *rotations(last_angles), *part(end)]


def _euler(matrix: Any, wire: Any, controls: Wires) -> list[Instruction]:
    """A one-wire matrix as rotations about Z, Y and Z, and a global phase."""
    root = np.sqrt(complex(np.linalg.det(matrix)))
    low, high = matrix[:, 0] / root
    turns = (
        ("rz", -np.angle(low) - np.angle(high)),
        ("ry", 2 * np.arctan2(abs(high), abs(low))),
        ("rz", np.angle(high) - np.angle(low)),
    )
    found = [each for name, turn in turns for each in _multiplexed(name, turn, (), wire, controls)]
    return found + diagonal(np.array([root]), (), controls)


def _polar(matrix: Any) -> tuple[Any, Any]:
    """The polar decomposition: a positive matrix and a unitary one, whose product this is."""
    left, values, right = np.linalg.svd(matrix)
    return left * values @ left.conj().T, left @ right


def _demultiplexed(upper: Any, lower: Any) -> tuple[Any, Any, Any]:
    """`diag(upper, lower)` as a matrix, the angles of a multiplexed RZ, and a second matrix."""
    ratio, one = upper @ lower.conj().T, np.eye(len(upper))
    # `eig` does not keep equal eigenvalues' vectors orthogonal. A Cayley transform is Hermitian,
    # and is well conditioned if its pole lies in the widest gap between the eigenvalues.
    phases = np.sort(np.angle(np.linalg.eigvals(ratio)))
    gaps = np.diff(phases, append=phases[0] + 2 * np.pi)
    turned = ratio * np.exp(-1j * (phases + gaps / 2)[gaps.argmax()])
    vectors = np.linalg.eigh(1j * np.linalg.solve(one - turned, one + turned))[1]
    angles = np.angle(np.diag(vectors.conj().T @ ratio @ vectors))
    return np.exp(0.5j * angles)[:, None] * vectors.conj().T @ lower, -angles, vectors


_MATRICES = {"dense": unitary, "diagonal": diagonal, "prepare": preparation}


# Fewer controls


def expanded(
    sequence: Sequence[Instruction], is_native: Callable[[str, int], bool]
) -> Iterator[Instruction]:
    """The same, in the gates whose name and number of controls `is_native` accepts.

    It must accept h, rx, rz and gphase without controls, and x with up to two. A gate with n
    controls then takes O(n²) gates, or O(n) if it is a rotation.
    """
    for each in sequence:
        if is_native(each.name, len(each.controls)):
            yield each
        else:
            yield from expanded(_simpler(each, is_native), is_native)


def _simpler(gate: Instruction, is_native: Callable[[str, int], bool]) -> list[Instruction]:
    """One rewrite. Every gate leads to a controlled `rz`, which then loses its controls."""
    name, wires, angle, controls = gate
    if name == "gphase":
        return [_on("p", controls[-1], angle, controls[:-1])]
    wire = wires[0]
    if name == "swap":
        return _within([_flip(wires[1], wire)], _flip(wire, *controls, wires[1]))
    if name in _PHASES:
        return [_on("p", wire, _PHASES[name], controls)]
    if name == "p":
        return [gate._replace(name="rz"), Instruction("gphase", (), angle * 0.5, controls)]
    if name == "h":
        return _within([_on("ry", wire, -math.pi / 4)], gate._replace(name="z"))
    if name == "y":
        return _within([_on("sdg", wire)], gate._replace(name="x"))
    if name != "rz":
        about_z = {"x": "z", "sx": "s", "sxdg": "sdg", "rx": "rz", "ry": "rz"}[name]
        return _within(to_z("Y" if name == "ry" else "X", wire), gate._replace(name=about_z))
    if is_native("x", len(controls)):
        flip = _flip(wire, *controls)
        return [_on("rz", wire, angle * 0.5), flip, _on("rz", wire, angle * -0.5), flip]
    # The four rotations add up only if both halves of the controls flip the wire.
    some, others = controls[: len(controls) // 2], controls[len(controls) // 2 :]
    return 2 * [
        *_borrowing(wire, some, others),
        _on("rz", wire, angle * -0.25),
        *_borrowing(wire, others, some),
        _on("rz", wire, angle * 0.25),
    ]


def _borrowing(target: Any, controls: Wires, spare: Wires) -> list[Instruction]:
    """A multi-controlled X from Toffoli gates. The spare wires may be in any state."""
    if len(controls) <= 2:
        return [_flip(target, *controls)]
    chain = [*spare[: len(controls) - 2], target]
    *rungs, top = (_flip(chain[k + 1], wire, chain[k]) for k, wire in enumerate(controls[2:]))
    return 2 * [top, *_within(rungs[::-1], _flip(chain[0], *controls[:2]))]
