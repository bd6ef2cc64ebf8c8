"""Every gate, as data. The simulators, the circuit passes, drawing and the exports read this table.

A gate is a few *steps*. A step is a 2x2 *core* that mixes pairs of amplitudes, a rotation about a
Pauli word, or a matrix of the user's. `SWAP`, for one, is the core X between |01> and |10>.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

MAX_QUBITS = 62
"""A set of wires is a bit mask in an int64."""


class Core(NamedTuple):
    """`exp(angle * generator) @ matrix`. The generator's eigenvalues are 0 or ±i·frequency."""

    matrix: np.ndarray
    generator: np.ndarray = np.zeros((2, 2), complex)
    frequency: float = 0.0

    @property
    def series(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The constant part, and the factors of the cosine and the sine."""
        # With S = generator / frequency, the exponential is I + S sin(t) + S S (1 - cos(t)).
        sine = self.generator / (self.frequency or 1)
        # `dot` suits a small thread, whereas `@` takes 20 kB of the stack.
        cosine = -sine.dot(sine)
        return (_I - cosine).dot(self.matrix), cosine.dot(self.matrix), sine.dot(self.matrix)

    def at(self, angle: float) -> np.ndarray:
        (constant, cosine, sine), phase = self.series, self.frequency * angle
        return np.asarray(constant + cosine * np.cos(phase) + sine * np.sin(phase))


_I = np.eye(2, dtype=complex)
_X, _Y, _Z = _I[::-1], np.array([[0, -1j], [1j, 0]]), np.diag([1, -1 + 0j])

CORES = {
    "X": Core(_X),
    "Y": Core(_Y),
    "Z": Core(_Z),
    "H": Core((_X + _Z) / math.sqrt(2)),
    "S": Core(np.diag([1, 1j])),
    "T": Core(np.diag([1, (1 + 1j) / math.sqrt(2)])),
    "SX": Core(((1 + 1j) * _I + (1 - 1j) * _X) / 2),
    "iX": Core(1j * _X),
    "root iX": Core((_I + 1j * _X) / math.sqrt(2)),
    "RX": Core(_I, -0.5j * _X, 0.5),
    "RY": Core(_I, -0.5j * _Y, 0.5),
    "RZ": Core(_I, -0.5j * _Z, 0.5),
    "phase": Core(_I, np.diag([0, 1j]), 1),
    "phased X": Core(_X, 1j * _I, 1),
}
MATRIX_STEPS = ("dense", "diagonal", "prepare")
"""The steps whose parameter is an array: a unitary matrix, its diagonal, or a state."""


class Step(NamedTuple):
    """`core` is a key of `CORES`, "pauli", or one of `MATRIX_STEPS`.

    The angle is `scale` times the gate's parameter number `param`, or else `scale` itself. The
    gate's first `controls` wires control the step. `pattern` has a character for each other wire:
    its bit in the first amplitude of a pair, or its Pauli letter. None means the op's word.
    """

    core: str
    param: int | None = None
    controls: int = 0
    pattern: str | None = "0"
    scale: float = 1.0


class GateRow(NamedTuple):
    """`wires` is None for a gate on any number of them."""

    wires: int | None
    params: tuple[str, ...]
    steps: tuple[Step, ...]


def _single(core: str, controls: int = 0, pattern: str = "0", scale: float = 1.0) -> GateRow:
    has_angle = core == "pauli" or CORES[core].frequency
    step = Step(core, 0 if has_angle else None, controls, pattern, scale)
    return GateRow(controls + len(pattern), ("phi",) if has_angle else (), (step,))


def _rot(controls: int) -> GateRow:
    steps = (Step(core, k, controls) for k, core in enumerate(("RZ", "RY", "RZ")))
    return GateRow(controls + 1, ("phi", "theta", "omega"), tuple(steps))


GATES: dict[str, GateRow] = {
    "Identity": GateRow(None, (), ()),
    **{f"Pauli{name}": _single(name) for name in "XYZ"},
    "Hadamard": _single("H"),
    **{name: _single(name) for name in ("S", "T", "SX", "RX", "RY", "RZ")},
    **dict.fromkeys(("PhaseShift", "U1"), _single("phase")),
    "Rot": _rot(0),
    "U2": GateRow(
        1, ("phi", "delta"), (Step("phase", 1), Step("RY", scale=math.pi / 2), Step("phase", 0))
    ),
    "U3": GateRow(
        1, ("theta", "phi", "delta"), (Step("phase", 2), Step("RY", 0), Step("phase", 1))
    ),
    "CNOT": _single("X", 1),
    **{f"C{name}": _single(name, 1) for name in ("Y", "Z", "H", "RX", "RY", "RZ")},
    "CRot": _rot(1),
    "ControlledPhaseShift": _single("phase", 1),
    "Toffoli": _single("X", 2),
    "CCZ": _single("Z", 2),
    "SWAP": _single("X", 0, "01"),
    "CSWAP": _single("X", 1, "01"),
    "ISWAP": _single("iX", 0, "01"),
    "SISWAP": _single("root iX", 0, "01"),
    "PSWAP": _single("phased X", 0, "01"),
    "ECR": GateRow(2, (), (Step("pauli", None, 0, "ZX", math.pi / 2), Step("X"))),
    **{f"Ising{word}": _single("pauli", 0, word) for word in ("XX", "YY", "ZZ")},
    "IsingXY": _single("RX", 0, "01", -1),
    "SingleExcitation": _single("RY", 0, "01"),
    "DoubleExcitation": _single("RY", 0, "0011"),
    "GlobalPhase": GateRow(None, ("phi",), (Step("pauli", 0, 0, "", 2),)),
    **dict.fromkeys(
        ("MultiRZ", "PauliRot"), GateRow(None, ("theta",), (Step("pauli", 0, 0, None),))
    ),
    "QubitUnitary": GateRow(None, ("U",), (Step("dense"),)),
    "DiagonalQubitUnitary": GateRow(None, ("D",), (Step("diagonal"),)),
    "StatePrep": GateRow(None, ("state",), (Step("prepare"),)),
}
ALIASES = {
    **{name: f"Pauli{name}" for name in "XYZ"},
    "I": "Identity",
    "H": "Hadamard",
    "CPhase": "ControlledPhaseShift",
    "SQISW": "SISWAP",
}
CONTROLLED = {
    **{(f"Pauli{name}", 1): f"C{name}" for name in "YZ"},
    **{(name, 1): f"C{name}" for name in ("RX", "RY", "RZ", "Rot", "SWAP")},
    ("PauliX", 1): "CNOT",
    ("PauliX", 2): "Toffoli",
    ("CNOT", 1): "Toffoli",
    ("PauliZ", 2): "CCZ",
    ("CZ", 1): "CCZ",
    ("Hadamard", 1): "CH",
    ("PhaseShift", 1): "ControlledPhaseShift",
}
"""The name of a gate with so many controls, where that is a gate of its own."""
TO_Z_BASIS = {"X": ("Hadamard", ()), "Y": ("RX", (math.pi / 2,))}
"""The gate and its angles that take the eigenvectors of a Pauli matrix to those of Z."""
MASK_LETTERS = "XY", "YZ"
"""The letters that set a wire's bit in each of a Pauli word's two masks."""


def shown_name(gate: str, controls: int, inverse: bool, all_ones: bool = True) -> str:
    """The name that PennyLane gives the gate with these modifiers."""
    name = CONTROLLED.get((gate, controls)) if all_ones else None
    if controls and not name:
        special = {"PauliX": "MultiControlledX", "QubitUnitary": "ControlledQubitUnitary"}
        name = special.get(gate, f"C({gate})")
    return f"Adjoint({name or gate})" if inverse else name or gate


def letters_of(flips: int, signs: int) -> dict[int, str]:
    """The wires and letters of the Pauli word with these masks."""
    wires = range((flips | signs).bit_length())
    # X has a flip, Z a sign, and Y both.
    letters = {wire: "IXZY"[(flips >> wire & 1) + 2 * (signs >> wire & 1)] for wire in wires}
    return {wire: letter for wire, letter in letters.items() if letter != "I"}
