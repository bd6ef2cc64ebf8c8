"""Final measurements, described once for simulation, the exports and the drawings.

A final measurement has a *kind*, which is the function that the user called, and a *subject*, which
is what it was called on. The `request` and `observe` ops spell both as strings:

    expval(0.5 * Z(1))    observe<kind='expval', source='paulis'> %weights, %flips, %signs

A subject's fields are the op's operands. They hold whatever its user computes with: operands,
terms, traced arrays or NumPy's. Wires are positions on the device.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple, Self, TypeVar

from qiln.ir import frozen

T = TypeVar("T", bound=Any)


class OfWires(NamedTuple):
    wires: Any


class OfRegister(NamedTuple):
    """All the wires, in order. Only the export to Catalyst makes this one."""

    qubits: Any


class OfPaulis(NamedTuple):
    """A weighted sum of Pauli words, with the masks of `pauli_sums.py`."""

    weights: Any
    flips: Any
    signs: Any


class OfMatrix(NamedTuple):
    matrix: Any
    wires: Any


class OfProjector(NamedTuple):
    """The projector on the basis state in which the wires hold these bits."""

    bits: Any
    wires: Any


class OfValue(NamedTuple):
    """A number that the circuit has computed from mid-circuit outcomes, or a vector of bits."""

    value: Any


Subject = OfWires | OfRegister | OfPaulis | OfMatrix | OfProjector | OfValue
SUBJECTS: dict[str, type[Subject]] = {
    "wires": OfWires,
    "register": OfRegister,
    "paulis": OfPaulis,
    "matrix": OfMatrix,
    "projector": OfProjector,
    "value": OfValue,
}
"""By the `source` attribute of an op."""
_SOURCES = {subject: source for source, subject in SUBJECTS.items()}

_MOMENT, _SAMPLES, _DISTRIBUTION, _STATE = range(4)


class FinalKind(Enum):
    """Each row has what the kind gives, and its symbol in a drawing.

    The last column is the number of the result's axes that run over the basis states of the wires.
    """

    expval = _MOMENT, "<{}>", 0
    var = _MOMENT, "Var[{}]", 0
    sample = _SAMPLES, "Sample[{}]", 0
    counts = _SAMPLES, "Counts[{}]", 0
    probs = _DISTRIBUTION, "Probs[{}]", 1
    state = _STATE, "State", 1
    density_matrix = _STATE, "State", 2

    def __init__(self, gives: int, symbol: str, axes: int) -> None:
        self.symbol, self.axes = symbol, axes
        self.is_moment = gives == _MOMENT
        """It is a mean or a variance."""
        self.is_per_shot = gives == _SAMPLES
        """It needs the sample of each shot, and so has no exact value and no derivative."""
        self.is_distribution = gives == _DISTRIBUTION
        """It is the probability of each basis state."""
        self.reads_state = gives == _STATE
        """No shots can estimate it, so it is exact even on a device that has them."""
        self.has_phase = self.reads_state and axes == 1
        """The global phase shows in it. Every other kind depends on the density matrix alone."""

    def __str__(self) -> str:
        return self.name

    def moment(self, mean: T, mean_square: Callable[[], Any]) -> T:
        """The result of a kind that `is_moment`. Only a variance computes the mean square."""
        result: T = mean_square() - mean * mean if self is FinalKind.var else mean
        return result


@frozen(eq=False)
class FinalMeasurement:
    kind: FinalKind
    subject: Subject

    @property
    def attributes(self) -> tuple[str, str]:
        """The `kind` and `source` of its op."""
        return self.kind.name, _SOURCES[type(self.subject)]

    def mapped(self, function: Callable[[Any], Any]) -> Self:
        """With the function applied to each field of the subject."""
        return replace(self, subject=type(self.subject)(*map(function, self.subject)))

    @property
    def sampled_wires(self) -> Any:
        """The wires that it samples with no change of basis, or None if it does something else.

        All such measurements of one circuit share their shots.
        """
        if isinstance(self.subject, OfWires | OfProjector) and not self.kind.reads_state:
            return self.subject.wires
        return None
