"""Gates that are made of others. They are traced like the user's code, so loops stay loops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qiln.quantum.composing import (
    TEMPLATES,
    bits_of,
    positions,
    rotate_by_word,
    template,
    terms_of,
    unbatched,
)
from qiln.quantum.devices import At
from qiln.quantum.modifiers import ctrl
from qiln.quantum.operations import GATE_TYPES

__traced__ = True

H, X, RX, CNOT = (GATE_TYPES[name] for name in ("H", "X", "RX", "CNOT"))
ROT, SWAP, PHASE = (GATE_TYPES[name] for name in ("Rot", "SWAP", "ControlledPhaseShift"))
GLOBAL_PHASE = GATE_TYPES["GlobalPhase"]
UNITARY, PREPARE = GATE_TYPES["QubitUnitary"], GATE_TYPES["StatePrep"]
ROTATIONS = {axis: GATE_TYPES[f"R{axis}"] for axis in "XYZ"}


@template
def BasisState(state: Any, wires: Any) -> None:
    """Flip the wires whose bits are 1. The state may also be given by its number."""
    w = positions(wires)
    bits = bits_of(state, len(w), "BasisState")
    for i in range(len(w)):
        if bits[i]:
            X(At(w[i]))


@template
def BasisEmbedding(features: Any, wires: Any) -> None:
    """Another spelling of `BasisState`."""
    TEMPLATES["BasisState"](features, wires)


@template
def AmplitudeEmbedding(
    features: Any,
    wires: Any,
    pad_with: Any = None,
    normalize: bool = False,
    validate_norm: bool = True,
) -> None:
    """Another spelling of `StatePrep`."""
    PREPARE(features, wires, pad_with, normalize, validate_norm)


@template
def AngleEmbedding(features: Any, wires: Any, rotation: str = "X") -> None:
    """Rotate each of the first wires by one feature."""
    w, features = positions(wires), unbatched(features, 1)
    if rotation not in ROTATIONS:
        raise ValueError(f"the rotation of AngleEmbedding is 'X', 'Y' or 'Z', not {rotation!r}")
    if len(features) > len(w):
        raise ValueError(f"AngleEmbedding has {len(features)} features for {len(w)} wires")
    for i in range(len(features)):
        ROTATIONS[rotation](features[i], At(w[i]))


@template
def MultiControlledX(wires: Any, control_values: Any = None, work_wires: Any = None) -> None:
    """Flip the last wire if the others hold `control_values`, or ones."""
    w = positions(wires)
    ctrl(X, At(w[:-1]), control_values)(At(w[-1]))


@template
def ControlledQubitUnitary(
    base: Any,
    wires: Any,
    control_values: Any = None,
    unitary_check: bool = False,
    work_wires: Any = None,
) -> None:
    """The matrix acts on as many of the last wires as it needs, and the others control it."""
    w, base = positions(wires), unbatched(base, 2)
    controls = max(len(w) - int(np.log2(len(base))), 0)
    ctrl(UNITARY, At(w[:controls]), control_values)(base, At(w[controls:]), unitary_check)


@template
def QFT(wires: Any) -> None:
    """The quantum Fourier transform."""
    w = positions(wires)
    for i in range(len(w)):
        H(At(w[i]))
        angle = math.pi
        for j in range(i + 1, len(w)):
            angle *= 0.5
            PHASE(angle, [At(w[j]), At(w[i])])
    for i in range(len(w) // 2):
        SWAP([At(w[i]), At(w[-1 - i])])


@template
def BasicEntanglerLayers(weights: Any, wires: Any, rotation: Any = None) -> None:
    """Each layer rotates every wire, by default with `RX`, and then applies a ring of `CNOT`s."""
    w, weights = positions(wires), unbatched(weights, 2)
    if weights.ndim != 2 or weights.shape[1] != len(w):
        raise ValueError(f"the weights must have the shape (layers, {len(w)}), not {weights.shape}")
    for layer in weights:
        for i in range(len(w)):
            (rotation or RX)(layer[i], wires=At(w[i]))
        for i in range(len(w) if len(w) > 2 else len(w) - 1):
            CNOT([At(w[i]), At(w[(i + 1) % len(w)])])


@template
def StronglyEntanglingLayers(
    weights: Any, wires: Any, ranges: Any = None, imprimitive: Any = None
) -> None:
    """Each layer applies `Rot` to every wire, and then joins each to the one a range further on."""
    w, weights = positions(wires), unbatched(weights, 3)
    if weights.ndim != 3 or weights.shape[1] != len(w) or weights.shape[2] != 3:
        raise ValueError(
            f"the weights must have the shape (layers, {len(w)}, 3), not {weights.shape}"
        )
    if ranges is not None and len(ranges) != len(weights):
        raise ValueError(f"there are {len(ranges)} ranges for {len(weights)} layers")
    for k in range(len(weights)):
        for i in range(len(w)):
            ROT(weights[k, i, 0], weights[k, i, 1], weights[k, i, 2], At(w[i]))
        if len(w) > 1:
            reach = k % (len(w) - 1) + 1 if ranges is None else np.asarray(ranges)[k]
            for i in range(len(w)):
                (imprimitive or CNOT)(wires=[At(w[i]), At(w[(i + reach) % len(w)])])


@template
def FlipSign(n: Any, wires: Any) -> None:
    """Negate the amplitude of one basis state, given by its number or its bits."""
    w = positions(wires)
    ctrl(GLOBAL_PHASE, At(w), bits_of(n, len(w), "FlipSign"))(math.pi)


@template
def GroverOperator(wires: Any, work_wires: Any = None) -> None:
    """The reflection about the uniform superposition."""
    w = positions(wires)
    for half in range(2):
        for i in range(len(w)):
            H(At(w[i]))
        if half == 0:
            # No position is negative, so every control value is 0.
            ctrl(GLOBAL_PHASE, At(w), w < 0)(math.pi)
    GLOBAL_PHASE(math.pi)


@template
def ApproxTimeEvolution(hamiltonian: Any, time: Any, n: Any) -> None:
    """`n` Trotter steps. As in PennyLane, a word that is repeated acts once, at its first place."""
    weights, flips, signs = terms_of(hamiltonian)
    totals, kept = np.zeros(len(weights)), flips | signs != 0
    for k in range(len(weights)):
        first = np.argmax((flips == flips[k]) & (signs == signs[k]))
        totals[first] += weights[k]
        kept[k] &= first == k
    _rotate(totals, flips, signs, kept, time, n)


def rotate_by_terms(words: Any, time: Any, n: Any) -> None:
    """As `ApproxTimeEvolution`, but a repeated word acts at each of its places."""
    weights, flips, signs = terms_of(words)
    _rotate(weights, flips, signs, flips | signs != 0, time, n)


def _rotate(weights: Any, flips: Any, signs: Any, kept: Any, time: Any, n: Any) -> None:
    for _ in range(n):
        for k in range(len(weights)):
            if kept[k]:
                rotate_by_word(2 * time * weights[k] / n, flips[k], signs[k])
