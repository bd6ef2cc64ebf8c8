"""Final measurements, as one change of basis and then one measurement of each wire.

A machine gives bits. Each result therefore gets a formula, in Python's syntax, for its value in one
shot, in which `final[w]` is the bit of the device's wire number `w`:

    expval(0.5 * X(0) @ Z(2))    h 0, and then    0.5 * (-1) ** (final[0] + final[2])
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from qiln import ops
from qiln.exporters.core.partial_evaluation import Late
from qiln.ir import CompileError, Location
from qiln.ops import FinalKind, finals, pauli_sums
from qiln.optimize.synthesis import sequences

MAX_MATRIX_WIRES = 8
"""A general matrix on so many wires already takes more than 100,000 gates."""


@dataclass(frozen=True, eq=False)
class Request(Late):
    """A result of the job. One without a `kind` is a plain value that the QNode returns."""

    kind: FinalKind | None
    subject: finals.Subject
    location: Location


def _nested(value: Any, spelled: Callable[[Any], str]) -> str:
    if not np.ndim(value):
        return spelled(value)
    return f"[{', '.join(_nested(row, spelled) for row in value)}]"


class Readout:
    """The gates that come before the final measurements, and the wires that those measure."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.rotation: list[sequences.Instruction] = []
        self.bases: dict[int, Hashable] = {}
        self.requests = requests
        self.values = [r.subject.value for r in requests if isinstance(r.subject, finals.OfValue)]
        self.formulas = list(map(self.formula, requests))
        self.wires = sorted(self.bases)

    def legend(self, spelled: Callable[[Any], str]) -> list[str]:
        """A line for each result. `spelled` gives the formula of a value from inside the job."""
        lines = []
        for k, (request, formula) in enumerate(zip(self.requests, self.formulas, strict=True)):
            text = formula or _nested(request.subject[0], spelled)
            lines.append(f"result {k}: {request.kind or 'value'} of {text}")
        return lines

    def refuse(self, problem: str) -> NoReturn:
        raise CompileError(f"{self.request.kind} {problem}", self.request.location)

    def formula(self, request: Request) -> str | None:
        """None for a value from inside the job, which only the format can spell."""
        self.request = request
        if request.kind and request.kind.reads_state:
            self.refuse(
                "cannot be exported, since no run of a circuit measures it. "
                "Return probs, sample, counts, expval or var"
            )
        match request.subject:
            case finals.OfPaulis(weights, flips, signs):
                return self.sum_of_words(weights, flips, signs)
            case finals.OfMatrix(matrix, wires):
                return self.eigenvalues(matrix, wires.tolist())
            case finals.OfProjector(bits, wires):
                return f"{self.bits(wires.tolist())} == {bits.tolist()}"
            case finals.OfWires(wires):
                return self.bits(wires.tolist())
        return None

    def bits(self, wires: Sequence[int]) -> str:
        self.measure_letters(dict.fromkeys(wires, "Z"))
        return f"[{', '.join(f'final[{wire}]' for wire in wires)}]"

    def claim(self, wires: Sequence[int], basis: Hashable) -> bool:
        """Fix the basis of these wires. Gives whether they have yet to be rotated into it."""
        is_new = not any(wire in self.bases for wire in wires)
        for wire in wires:
            if self.bases.setdefault(wire, basis) != basis:
                self.refuse(
                    f"needs wire number {wire} in another basis than an earlier measurement does, "
                    "so one run cannot take both. Export a circuit for each"
                )
        return is_new

    def measure_letters(self, letters: dict[int, str]) -> None:
        for wire, letter in letters.items():
            if self.claim([wire], letter):
                self.rotation += sequences.to_z(letter, wire)

    def sum_of_words(self, weights: Any, flips: Any, signs: Any) -> str:
        # Repeated words are added up first, since a word that cancels needs no basis.
        totals: dict[tuple[int, int], float] = {}
        for weight, x, z in zip(weights.tolist(), flips.tolist(), signs.tolist(), strict=True):
            totals[x, z] = totals.get((x, z), 0.0) + weight
        words = [(total, ops.letters_of(*masks)) for masks, total in totals.items() if total]
        letters = {pair for _, word in words for pair in word.items()}
        wires = sorted({wire for wire, _ in letters})
        if len(letters) > len(wires):
            # The words disagree on a wire, but their sum still has a basis of its own.
            self.require_small(wires, "a sum whose words need different bases")
            xs, zs = np.array([masks for masks, total in totals.items() if total]).T
            matrix = pauli_sums.matrix_of_sum([w for w, _ in words], xs, zs, np.array(wires))
            return self.eigenvalues(matrix, wires)
        self.measure_letters(dict(sorted(letters)))
        terms = [
            f"{weight!r} * (-1) ** ({' + '.join(f'final[{w}]' for w in word)})"
            if word
            else repr(weight)
            for weight, word in words
        ]
        return " + ".join(terms) or "0.0"

    def eigenvalues(self, matrix: Any, wires: list[int]) -> str:
        """Measure in the matrix's eigenbasis. The formula looks the outcome up in a list."""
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
            self.refuse(
                f"of {what} can be exported on at most {MAX_MATRIX_WIRES} wires, "
                f"not {len(wires)}. Export a circuit for each group of words that agree"
            )
