"""Gates. Calling one applies it at once.

If its result then becomes part of an observable or of another gate, as in `expval(Z(0))` or
`adjoint(S(0))`, the gate is *withdrawn*: its node is dropped when the circuit ends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from inspect import Parameter, Signature
from operator import matmul
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.core import dtype, is_value, rank, shape_text, unified
from qiln.api.lax import run as run_with
from qiln.api.pickling import record
from qiln.ir import BOOL, COMPLEX128, FLOAT64, INT64, Op, Operand
from qiln.ops import ALIASES, GATES
from qiln.quantum.devices import Run, count_of, listed, maybe_running, this_run
from qiln.quantum.known_arrays import array, insist, length, operands_of
from qiln.quantum.observables import Operator, PauliSum, pauli_product, square, word
from qiln.trace.calls import Handle, Interpreted, aware
from qiln.trace.control import describe

_LETTERS = {"PauliX": "X", "PauliY": "Y", "PauliZ": "Z", "Hadamard": "H", "Identity": "I"}
_MAX_MATRIX_WIRES = 12


class Applied(Operator, Handle):
    """Gates that have been applied. `again` applies them once more, and `value` is their sum of
    Pauli words, if they can be an observable.
    """

    def __init__(
        self,
        name: str,
        again: Callable[[], Any],
        value: Callable[[], PauliSum] | None = None,
        first_use: int | None = None,
    ) -> None:
        self.name, self.again, self.value, self.run = name, again, value, this_run(name)
        start = len(self.run.emitted)
        first = len(self.run.uses) if first_use is None else first_use
        again()
        self.uses = range(first, len(self.run.uses))
        self.gates: list[Op] = self.run.emitted[start:]
        self.scope = self.run.trace.scope

    @property
    def is_here(self) -> bool:
        """Whether it was applied on just the paths that lead here."""
        return self.scope is self.run.trace.scope

    def withdraw(self, on_every_path: bool = False) -> None:
        fresh = not self.run.withdrawn.issuperset(map(id, self.gates))
        if fresh and not (on_every_path or self.is_here):
            self.run.trace.refuse(
                f"{self.name} was applied outside this run-time loop or branch, so it cannot "
                "become part of another gate here. Pass a function that applies it"
            )
        self.run.withdrawn.update(map(id, self.gates))

    def paulis(self) -> PauliSum:
        if self.value is None:
            raise TypeError(f"{self.name} is not an observable")
        self.withdraw(on_every_path=True)
        for uses in self.run.uses[self.uses.start : self.uses.stop]:
            uses.clear()
        return self.value()

    def __matmul__(self, other: Any) -> Any:
        """A product of gates is a gate, and may still become an observable."""
        observes = isinstance(other, Applied) and self.value and other.value
        if not isinstance(other, Applied) or (observes and not (self.is_here and other.is_here)):
            return pauli_product(self, other)
        # The right factor acts first, so both are applied again in that order.
        self.withdraw()
        other.withdraw()
        value = (lambda: pauli_product(self, other)) if observes else None
        return Applied(f"{self.name} @ {other.name}", lambda: (other.again(), self.again()), value)

    def dropped(self) -> None:
        """It has been applied already."""

    def __repr__(self) -> str:
        return self.name


def as_gate(target: Any) -> Any:
    """A Pauli word that is only an observable so far, as a gate. Its weight is a global phase."""
    if not isinstance(target, Operator) or isinstance(target, Applied):
        return target
    run, paulis = this_run("an observable that is applied"), target.paulis()
    weights, (_, flips, signs) = paulis.parts[0], paulis.on(run)
    message = "only one Pauli word times a phase can be applied as a gate. Did you mean expval?"
    insist(length(weights) == 1, ValueError, message)
    insist(np.abs(np.abs(weights[0]) - 1) < 1e-9, ValueError, message)

    def again() -> None:
        # A rotation by pi about a word is -i times that word.
        emit(run, "PauliRot", [angle(np.pi, "")], [flips[0], signs[0]])
        emit(run, "GlobalPhase", [angle(-run_with(np.angle, 1j * weights[0]), "")], [])

    return Applied("a Pauli word", again, lambda: paulis)


Operator.apply = staticmethod(as_gate)


@aware
def prod(*operators: Any) -> Any:
    """The matrix product of observables or gates."""
    if operators and all(isinstance(each, Applied) for each in operators):
        return reduce(matmul, operators)
    return pauli_product(*operators)


def emit(
    run: Run, name: str, params: Sequence[Operand], wires: Sequence[Any], word: str | None = None
) -> None:
    if name == "StatePrep" and "adjoint" in run.modifiers:
        advice = "For an overlap, take expval of a Projector"
        run.trace.refuse(f"a state preparation has no adjoint. {advice}")
    run.add(ops.Gate(name, len(wires), word=word), [*params, *operands_of(wires, INT64)])


def angle(value: Any, what: str) -> Operand:
    value = array(value) if isinstance(value, list | tuple) else unified(value)
    if not is_value(value) or dtype(value).kind == "c":
        found = dtype(value) if is_value(value) else describe(value)
        raise TypeError(f"{what} takes real numbers, not {found}")
    if rank(value) > 1:
        shape = shape_text(value)
        raise ValueError(f"{what} takes a number or a vector of them, not shape {shape}")
    return operands_of([this_run(what).unbatched(value, 0)], FLOAT64)[0]


class PublicGate(Interpreted):
    """A gate or a template, which prints and pickles as its name in `qiln`."""

    __name__: str

    def __repr__(self) -> str:
        return f"qiln.{self.__name__}"

    def __reduce__(self) -> tuple[Any, ...]:
        return record("public", "qiln", self.__name__)


class GateType(PublicGate):
    """One row of the table of gates."""

    def __init__(self, name: str, *extra: str, **options: Any) -> None:
        self.__name__ = self.name = name
        row, kind = GATES[name], Parameter.POSITIONAL_OR_KEYWORD
        self.num_wires, self.num_params = row.wires, len(row.params)
        optional = {"wires": ()} if name in ("Identity", "GlobalPhase") else {}
        defaults = optional | options | {"id": None}
        names = dict.fromkeys([*row.params, *extra, "wires", *defaults])
        params = [Parameter(n, kind, default=defaults.get(n, Parameter.empty)) for n in names]
        self.__signature__ = Signature(params)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self.__signature__.bind(*args, **kwargs)
            # PennyLane's `id` is last, so a surplus positional argument would land in it.
            if not isinstance(given.arguments.get("id"), str | None):
                raise TypeError("too many positional arguments")
        except TypeError as error:
            names = ", ".join(name for name in self.__signature__.parameters if name != "id")
            raise TypeError(f"{self.name} takes ({names}): {error}") from None
        given.apply_defaults()
        *values, _ = given.arguments.values()
        place = list(given.arguments).index("wires")
        wires, letter = listed(values.pop(place)), _LETTERS.get(self.name)
        if self.num_wires is not None:
            count = length(wires)
            noun = "wires" if self.num_wires > 1 else "wire"
            message = f"{self.name} acts on {self.num_wires} {noun}, not {{0}}"
            items = wires if isinstance(wires, list) else ()
            if not any(rank(getattr(wire, "positions", 0)) for wire in items):
                insist(count == self.num_wires, ValueError, message, count)
            wires = [wires[k] for k in range(self.num_wires)]

        def value() -> PauliSum:
            return word(letter or "", wires[0] if self.num_wires else 0)

        # Outside a circuit, a Pauli gate can only be an observable.
        if letter and maybe_running() is None:
            return value()
        run = this_run(self.name)
        first_use, positions = len(run.uses), run.positions(wires)
        run.require_distinct(positions)
        again = self.prepared(run, positions, *values)
        return Applied(self.name, again, value if letter else None, first_use)

    def prepared(self, run: Run, positions: list[Any], *values: Any) -> Callable[[], None]:
        """Check the parameters, and give the function that emits the gate."""
        params = [angle(value, self.name) for value in values]
        return lambda: emit(run, self.name, params, positions)


class _PauliRot(GateType):
    def prepared(self, run: Run, positions: list[Any], *values: Any) -> Callable[[], None]:
        theta, letters = angle(values[0], self.name), values[1]
        if not isinstance(letters, str) or set(letters) - set("IXYZ"):
            raise ValueError(f"a Pauli word has the letters I, X, Y and Z, but this is {letters!r}")
        count, message = count_of(positions), f"the word {letters} does not fit {{0}} wires"
        insist(count == len(letters), ValueError, message, count)
        if any(map(rank, positions)):
            positions = [positions[0][k] for k in range(len(letters))]
        return lambda: emit(run, self.name, [theta], positions, letters)


class _Matrix(GateType):
    axes = 2

    def prepared(self, run: Run, positions: list[Any], *values: Any) -> Callable[[], None]:
        values = run.unbatched(array(values[0]), self.axes), *values[1:]
        params = operands_of([self.checked(count_of(positions), *values)], COMPLEX128)
        return lambda: emit(run, self.name, params, positions)

    def checked(self, count: Any, *values: Any) -> Any:
        message = f"{self.name} takes at most {_MAX_MATRIX_WIRES} wires, not {{0}}"
        insist(count <= _MAX_MATRIX_WIRES, ValueError, message, count)
        matrix = square(values[0], count, self.name)
        if values[1]:
            gaps = matrix @ matrix.conj().T - np.eye(1 << count)
            is_unitary = np.all(np.abs(gaps) < 1e-6)
            insist(is_unitary, ValueError, "the matrix of QubitUnitary is not unitary")
        return matrix


class _Vector(_Matrix):
    axes = 1

    def checked(self, count: Any, *values: Any) -> Any:
        vector = array(values[0], COMPLEX128)
        pad_with, normalize, validate = values[1:] or (None,) * 3
        if rank(vector) != 1:
            shape = shape_text(vector)
            raise ValueError(f"{self.name} needs a vector, not an array of shape {shape}")
        size, message = 1 << count, f"{self.name} on {{0}} wires needs {{1}} numbers, not {{2}}"
        fits = length(vector) == size if pad_with is None else length(vector) <= size
        insist(fits, ValueError, message, count, size, length(vector))
        if pad_with is not None:
            padding = array(run_with(np.full, size - length(vector), pad_with), COMPLEX128)
            vector = np.concatenate([vector, padding])
        if self.name != "StatePrep":
            is_unitary = np.all(np.abs(np.abs(vector) - 1) < 1e-5)
            insist(is_unitary, ValueError, "the diagonal is not unitary")
            return vector
        norm = np.linalg.norm(vector)
        if normalize or pad_with is not None:
            insist(norm > 0, ValueError, "a state of norm {0} cannot be normalised", norm)
            return vector / norm
        message = "a state must have norm 1, not {0}. Pass normalize=True to have it normalised"
        insist(np.abs(norm - 1) < 1e-5 if validate else True, ValueError, message, norm)
        return vector


def control_values(values: Any, positions: Sequence[Any]) -> list[Operand]:
    """One operand for each of the positions, which are numbers or one vector."""
    count = count_of(positions)
    if values is None:
        # `p == p` is a vector of True with the size of `p`.
        return operands_of([p == p if rank(p) else True for p in positions], BOOL)
    values = array([int(bit) for bit in values] if isinstance(values, str) else values)
    values = values if rank(values) else values[None]
    message = "there are {0} control values for {1} controls"
    insist(length(values) == count, ValueError, message, length(values), count)
    insist(np.all((values == 0) | (values == 1)), ValueError, "control values must be 0 or 1")
    parts, start = [], 0
    for each in positions:
        if rank(each):
            # The second term gives the values the same size as their wires.
            parts.append((values[start : start + length(each)] == 1) & (each == each))
        else:
            parts.append(values[start] == 1)
        start = start + count_of([each])
    return operands_of(parts, BOOL)


_SPECIAL = [
    _PauliRot("PauliRot", "pauli_word"),
    _Matrix("QubitUnitary", unitary_check=False),
    _Vector("DiagonalQubitUnitary"),
    _Vector("StatePrep", pad_with=None, normalize=False, validate_norm=True),
]
GATE_TYPES = {name: GateType(name) for name in GATES} | {gate.name: gate for gate in _SPECIAL}
GATE_TYPES |= {alias: GATE_TYPES[name] for alias, name in ALIASES.items()}
