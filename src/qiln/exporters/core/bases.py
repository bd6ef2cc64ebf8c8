"""Final measurements, as one change of basis and then one measurement of each wire.

A machine gives bits. Each result therefore gets a formula, in Python's syntax, for its value in one
shot, in which `final[w]` is the bit of the device's wire number `w`:

    expval(0.5 * X(0) @ Z(2))    h 0, and then    0.5 * (-1) ** (final[0] + final[2])
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from qiln.exporters.core.partial_evaluation import Late, scalars, shape_of
from qiln.ir import CompileError, Location
from qiln.ops.quantum import gates
from qiln.optimize.synthesis import sequences

MAX_MATRIX_WIRES = 8
"""A general matrix on so many wires already takes more than 100,000 gates."""

_PAULIS = {"I": np.eye(2)} | {letter: gates.CORES[letter].matrix for letter in "XYZ"}


@dataclass(frozen=True, eq=False)
class Request(Late):
    """A result of the job, with the attributes and operands of an `observe`."""

    kind: str
    source: str
    data: Sequence[Any]
    location: Location


def _nested(parts: Sequence[str], shape: tuple[int, ...]) -> str:
    if not shape:
        return parts[0]
    step = len(parts) // max(shape[0], 1)
    rows = (_nested(parts[k * step :][:step], shape[1:]) for k in range(shape[0]))
    return f"[{', '.join(rows)}]"


class Readout:
    """The gates that come before the final measurements, and the wires that those measure."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.rotation: list[sequences.Instruction] = []
        self.bases: dict[int, Hashable] = {}
        self.requests = requests
        self.formulas = [None if r.source == "value" else self.formula(r) for r in requests]
        self.wires = sorted(self.bases)

    def legend(self, spelled: Callable[[Any], str]) -> list[str]:
        """A line for each result. `spelled` gives the formula of a value from inside the job."""
        lines = []
        for k, (request, formula) in enumerate(zip(self.requests, self.formulas, strict=True)):
            value = request.data[0]
            text = formula or _nested(list(map(spelled, scalars(value))), shape_of(value))
            lines.append(f"result {k}: {request.kind} of {text}")
        return lines

    def formula(self, request: Request) -> str:
        self.request, (first, *rest) = request, request.data
        if request.kind in ("state", "density_matrix"):
            raise CompileError(
                f"{request.kind} cannot be exported, since no run of a circuit measures it. "
                "Return probs, sample, counts, expval or var",
                request.location,
            )
        if request.source == "paulis":
            return self.sum_of_words(first, *rest)
        if request.source == "matrix":
            return self.eigenvalues(first, rest[0].tolist())
        wires = request.data[-1].tolist()
        self.measure_letters(dict.fromkeys(wires, "Z"))
        bits = _nested([f"final[{wire}]" for wire in wires], (len(wires),))
        return bits if request.source == "wires" else f"{bits} == {first.tolist()}"

    def claim(self, wires: Sequence[int], basis: Hashable) -> bool:
        """Whether the wires have yet to be turned to this basis."""
        is_new = not any(wire in self.bases for wire in wires)
        for wire in wires:
            if self.bases.setdefault(wire, basis) != basis:
                raise CompileError(
                    f"{self.request.kind} needs wire number {wire} in another basis than an "
                    "earlier measurement does, so one run cannot take both. Export a circuit "
                    "for each",
                    self.request.location,
                )
        return is_new

    def measure_letters(self, letters: dict[int, str]) -> None:
        for wire, letter in letters.items():
            if self.claim([wire], letter):
                self.rotation += sequences.to_z(letter, wire)

    def sum_of_words(self, weights: Any, flips: Any, signs: Any) -> str:
        totals: dict[tuple[int, int], float] = {}
        for weight, x, z in zip(weights.tolist(), flips.tolist(), signs.tolist(), strict=True):
            totals[x, z] = totals.get((x, z), 0.0) + weight
        words = [(total, gates.letters_of(*masks)) for masks, total in totals.items() if total]
        letters = {pair for _, word in words for pair in word.items()}
        wires = sorted({wire for wire, _ in letters})
        if len(letters) > len(wires):
            # The words disagree on a wire, but their sum still has a basis of its own.
            self.require_small(wires, "a sum whose words need different bases")
            matrices = (
                weight * reduce(np.kron, [_PAULIS[word.get(wire, "I")] for wire in wires])
                for weight, word in words
            )
            return self.eigenvalues(sum(matrices), wires)
        self.measure_letters(dict(sorted(letters)))
        terms = [
            f"{weight!r} * (-1) ** ({' + '.join(f'final[{w}]' for w in word)})"
            if word
            else repr(weight)
            for weight, word in words
        ]
        return " + ".join(terms) or "0.0"

    def eigenvalues(self, matrix: Any, wires: list[int]) -> str:
        values = np.diag(matrix).real
        if np.array_equal(matrix, np.diag(values)):
            self.measure_letters(dict.fromkeys(wires, "Z"))
        else:
            self.require_small(wires, "a Hermitian matrix")
            values, vectors = np.linalg.eigh(matrix)
            if self.claim(wires, (*wires, matrix.tobytes())):
                self.rotation += sequences.unitary(vectors.conj().T, tuple(wires))
        index = " + ".join(f"{1 << k} * final[{wire}]" for k, wire in enumerate(reversed(wires)))
        return f"{values.tolist()}[{index}]"

    def require_small(self, wires: Sequence[int], what: str) -> None:
        if len(wires) > MAX_MATRIX_WIRES:
            raise CompileError(
                f"{self.request.kind} of {what} can be exported on at most {MAX_MATRIX_WIRES} "
                f"wires, not {len(wires)}. Export a circuit for each group of words that agree",
                self.request.location,
            )
