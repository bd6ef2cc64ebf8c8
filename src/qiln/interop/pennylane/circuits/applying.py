"""Applies PennyLane's operators as qiln's gates. One that qiln lacks is decomposed.

A `CompileError` from here means that the operator is no gate, or none that qiln can run.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pennylane as qml

from qiln.api.core import Span, dtype, rank
from qiln.interop.pennylane import core
from qiln.interop.pennylane.circuits import excitations, pauli_words
from qiln.interop.pennylane.circuits.pauli_words import matrix_of, number, real, traced_call, users
from qiln.interop.pennylane.core import from_pennylane, session, wires_of
from qiln.ops import GATES, Check
from qiln.quantum import OPERATIONS, Run, adjoint, array, ctrl, measure, rotate_by_terms
from qiln.trace.calls import Direct, call
from qiln.trace.core import Signal, Tracer, as_size, holds_tracer, integer
from qiln.trace.interpreter import explicit

_WITH_ARRAYS = ("QubitUnitary", "DiagonalQubitUnitary", "StatePrep", "PauliRot")
NATIVE = {getattr(qml, name): OPERATIONS[name] for name in GATES if name not in _WITH_ARRAYS}
"""The operators that take only angles and wires, and are gates of qiln's."""
NO_OPS = (qml.Barrier, qml.WireCut)
_NOT_UNITARY = "this exponential is left in the circuit as a gate, but is not unitary"
_SMALL = 3
"""A sum on up to so many wires is tried as a gate."""


class Broadcast(Signal):
    """An operator has a batch of parameters."""


def batched(op: Any) -> list[bool]:
    """For each of its parameters, whether that has a batch axis."""
    if isinstance(op, qml.ops.CompositeOp):
        return [each for operand in op.operands for each in batched(operand)]
    ranks = [2 if hasattr(each, "tocsr") else rank(each) for each in op.data]
    if not any(ranks) or getattr(op, "is_sparse", False):
        return [False] * len(ranks)
    if isinstance(op, qml.ops.Evolution):
        return [ranks[0] > 0]
    if isinstance(op, qml.ops.SymbolicOp) and len(op.data) >= len(op.base.data):
        own = len(op.data) - len(op.base.data)
        return [each > 0 for each in ranks[:own]] + batched(op.base)
    return [found > usual for found, usual in zip(ranks, op.ndim_params, strict=True)]


def decomposition_of(op: Any) -> Sequence[Any] | None:
    """Its decomposition, unless it has none or its author has given it a matrix instead."""
    if method := users(op, "decomposition"):
        return traced_call(method, op)  # type: ignore[no-any-return]
    if method := users(op, "compute_decomposition"):
        return traced_call(method, *op.data, wires=op.wires, **op.hyperparameters)  # type: ignore[no-any-return]
    return op.decomposition() if op.has_decomposition and not users(op, "compute_matrix") else None


class Gates:
    """Applies operators to one circuit. `_RULES` and `_FAMILIES` choose the method for each."""

    def __init__(self, run: Run) -> None:
        self.run, self.trace, self.scope = run, run.trace, run.trace.scope
        self.outcomes: dict[Hashable, Any] = {}
        self.measures = self.has_snapshot = False
        self.writes_in_cond = False
        """Whether a `cond` after a measurement has effects. PennyLane runs all its branches."""
        self.bookkeeping: set[Any] = set()
        """What qiln itself writes to as it decides the outcomes."""
        self.used: list[Any] = []
        """The wires that may have left the state 0."""

    def gate(self, name: str, *args: Any, wires: list[Any], **options: Any) -> None:
        self.used += wires
        OPERATIONS[name](*from_pennylane(args), wires=wires, **options)

    def apply(self, op: Any) -> None:
        kind = type(op)
        if any(batched(op)):
            raise Broadcast
        if kind in NATIVE:
            angles = [real(each, f"{op.name} takes real angles") for each in op.data]
            self.gate(NATIVE[kind].name, *angles, wires=wires_of(op))
        elif rule := _RULES.get(kind) or next((r for k, r in _FAMILIES if isinstance(op, k)), None):
            rule(self, op)
        else:
            self.decompose(op)

    def decompose(self, op: Any) -> None:
        if op.hyperparameters.get("seed", 0) is None:
            self.trace.leave_to_plugin(f"{op.name} would draw its gates only once. Give it a seed")
        if (parts := decomposition_of(op)) is None:
            if not (op.has_matrix or op.has_sparse_matrix):
                self.trace.refuse(
                    f"{op.name} has no decomposition and no matrix, so qiln cannot run it"
                )
            self.matrix(op)
            return
        period = _period(parts)
        if period < len(parts):  # A repeated sequence becomes a loop.
            self.repeat(len(parts) // period, lambda: list(map(self.apply, parts[:period])))
            return
        for part in parts:
            self.apply(part)

    def specialise(self, op: Any) -> None:
        """PennyLane's decomposition of an abstract real matrix has the wrong determinant."""
        (matrix,) = op.data
        if isinstance(matrix, Tracer):
            op = copy.copy(op)
            op.data = (matrix.concrete(op.name),)
        self.decompose(op)

    def matrix(self, op: Any) -> None:
        matrix = matrix_of(op)
        if not isinstance(matrix, Tracer) and not _is_unitary(matrix):
            self.not_unitary(op)
        self.gate("QubitUnitary", matrix, wires=wires_of(op), unitary_check=holds_tracer(matrix))

    def not_unitary(self, op: Any) -> None:
        self.trace.refuse(
            f"this {op.name} is left in the circuit as a gate, but is not known to be unitary. "
            "Measure it, or make it outside the QNode"
        )

    def observable(self, op: Any) -> None:
        """Try it as a gate. Most are only measured, so this must be quick and emit no checks."""
        wires = wires_of(op)
        if holds_tracer([*op.data, *wires]) or len(wires) > _SMALL:
            self.not_unitary(op)
        self.matrix(op)

    def project(self, op: Any) -> None:
        self.trace.leave_to_plugin(
            "this Projector is left in the circuit as a gate. Use measure with postselect"
        )

    def channel(self, op: Any) -> None:
        self.trace.leave_to_plugin(
            f"{op.name} is a noise channel, and qiln simulates only pure states"
        )

    def adjoint(self, op: Any) -> None:
        adjoint(Direct(lambda: self.apply(op.base)))()

    def controlled(self, op: Any) -> None:
        values = list(map(number, op.control_values))
        ctrl(Direct(lambda: self.apply(op.base)), wires_of(op, "control_wires"), values)()

    def product(self, op: Any) -> None:
        for operand in reversed(op.operands):
            self.apply(operand)

    def multiple(self, op: Any) -> None:
        scalar = number(op.scalar)
        if isinstance(scalar, Tracer) or abs(abs(scalar) - 1) > 1e-12:
            # The factor is not a phase, but its product with a sum or a matrix may be unitary.
            may_cancel = isinstance(op.base, qml.ops.Sum | qml.Hermitian)
            (self.observable if may_cancel else self.not_unitary)(op)
            return
        self.apply(op.base)
        self.gate("GlobalPhase", -np.angle(scalar), wires=[])

    def repeat(self, count: Any, body: Callable[[], Any]) -> None:
        def once(_: Any) -> None:
            body()

        explicit.loop((0, count, 1), None, Direct(once), (), False)

    def power(self, op: Any) -> None:
        # An integer power is a loop. Any other needs the matrix or a decomposition.
        z = number(op.z)
        if not isinstance(z, Tracer) and np.isreal(z) and float(np.real(z)).is_integer():
            z = int(np.real(z))
        if dtype(z).kind not in "biu":
            is_known = op.has_matrix and not holds_tracer(list(op.data))
            (self.matrix if is_known and not isinstance(z, Tracer) else self.decompose)(op)
            return
        z = integer(as_size(z))  # In a narrower dtype, its negative may wrap round.
        # For a run-time exponent both loops are emitted, and at most one of them runs.
        forwards = Direct(lambda: self.apply(op.base))
        for count, body in ((z, forwards), (-z, adjoint(forwards))):
            if isinstance(count, Tracer) or count > 0:
                self.repeat(count, body)

    def real_for_gate(self, value: Any) -> Any:
        """The value's real part, with a check that the exponential is unitary."""
        span, result = Span(), real(value, _NOT_UNITARY)
        # If it is measured after all, it need not be unitary, so the check goes with its gates.
        self.run.emitted += [node.op for node in span.nodes if isinstance(node.op, Check)]
        return result

    def exponential(self, op: Any) -> None:
        """Exactly: as Pauli rotations if the terms commute, and otherwise by the matrix."""
        if any(batched(op.base)):
            raise Broadcast
        factor, found, wires = 1j * number(op.coeff), pauli_words.words_of(op.base), list(op.wires)
        is_real = isinstance(op.coeff, Tracer) and op.coeff.dtype.kind != "c"
        if is_real and op.base.is_verified_hermitian:
            self.trace.refuse(_NOT_UNITARY)
        if found and all(a.commutes_with(b) for a, b in itertools.combinations(found[1], 2)):
            for weight, word in zip(*found, strict=True):
                angle, letters = self.real_for_gate(factor * weight), "".join(word.values())
                if letters:
                    self.gate("PauliRot", 2 * angle, letters, wires=list(word))
                else:
                    self.gate("GlobalPhase", angle, wires=[])
            return
        matrix = matrix_of(op.base)
        if isinstance(matrix, Tracer) or not np.allclose(matrix, matrix.conj().T):
            # Only the product needs to be Hermitian. Its defect, made imaginary, must vanish.
            matrix, factor = factor * matrix, 1
            self.real_for_gate(1j * np.abs(matrix - matrix.conj().T).max())
        if isinstance(matrix, Tracer) and self.trace.derivatives.order:
            # Eigenvectors have no derivative where eigenvalues repeat, but the exponential has.
            with session().control(False):
                unitary = call(core.expm, [np.multiply(-1j, matrix)], {})
                self.gate("QubitUnitary", unitary, wires=wires)
            return
        # Into the eigenbasis, where the exponential is diagonal, and back.
        values, vectors = np.linalg.eigh(matrix)
        self.gate("QubitUnitary", vectors.conj().T, wires=wires)
        phases = np.exp(-1j * self.real_for_gate(factor) * values)
        self.gate("DiagonalQubitUnitary", phases, wires=wires)
        self.gate("QubitUnitary", vectors, wires=wires)

    def prepare(self, op: Any) -> None:
        """Amplitudes can simply be set only on wires that nothing has touched."""
        state, wires = op.data[0], wires_of(op)
        state = state.toarray().ravel() if op.is_sparse else state
        in_loop = any(scope.loop is not None for scope in self.trace.since(self.scope))
        is_unclear = self.run.modifiers or in_loop or core.has_run_time_wires([*self.used, *wires])
        if is_unclear or not set(wires).isdisjoint(self.used):
            self.apply(qml.MottonenStatePreparation(state, wires))
        else:
            self.gate("StatePrep", state, wires=wires)

    def entangle(self, op: Any) -> None:
        options = dict(op.hyperparameters)
        name = "rotation" if "rotation" in options else "imprimitive"
        if options[name] not in NATIVE:
            self.decompose(op)
            return
        options[name] = NATIVE[options[name]]
        self.gate(op.name, op.data[0], wires=wires_of(op), **options)

    def evolve(self, op: Any) -> None:
        options = op.hyperparameters
        if any(map(rank, op.data)):
            raise Broadcast
        words = pauli_words.observable(options["hamiltonian"])
        self.rotate(op, words, number(op.data[-1]), options["n"])

    def rotate(self, op: Any, words: Any, time: Any, steps: int = 1) -> None:
        """Rotate about each Pauli word of a sum in turn, as a loop."""
        self.used += wires_of(op)
        call(rotate_by_terms, [words, time, steps], {})

    def excite(self, op: Any) -> None:
        if type(op) is qml.UCCSD:
            bits = array(list(op.hyperparameters["init_state"]))
            self.gate("BasisState", bits, wires=wires_of(op))
        self.rotate(op, excitations.generators(op), 1.0)

    def measure(self, op: Any) -> None:
        self.outcomes[op.hash] = self.collapse(wires_of(op), op.reset, op.postselect)

    def collapse(self, wires: Any, reset: bool, postselect: Any) -> Any:
        self.measures, changes = True, core.Changes()
        outcome = measure(wires, reset, postselect)
        self.bookkeeping |= changes.written()
        return outcome

    def value(self, value: Any) -> Any:
        """Evaluate a symbolic expression of mid-circuit measurements on their traced outcomes."""
        if not isinstance(value, qml.ops.MeasurementValue):
            return value
        outcomes = [self.outcomes[each.hash] for each in value.measurements]
        if not value.has_processing:
            return outcomes[0]
        return value.processing_fn(*(each + 0 for each in outcomes))  # They are ints to PennyLane.

    def snapshot(self, op: Any) -> None:
        self.has_snapshot = True

    def conditional(self, op: Any) -> None:
        case = self.value(op.meas_val), Direct(lambda: self.apply(op.base))
        explicit.cond([case], Direct(lambda: None), (), {})


def _period(parts: Sequence[Any]) -> int:
    """The length of the shortest prefix whose objects repeat to the end, as Trotter steps do."""
    for period in range(1, len(parts) // 2 + 1):
        if len(parts) % period == 0 and all(map(operator.is_, parts, parts[period:])):
            return period
    return len(parts)


def _is_unitary(matrix: np.ndarray) -> bool:
    return np.allclose(matrix @ matrix.conj().T, np.eye(len(matrix)), atol=1e-6)


def _as_it_is(gates: Gates, op: Any) -> None:
    data = [each.toarray() if hasattr(each, "tocsr") else each for each in op.data]
    gates.gate(op.name, *data, wires=wires_of(op))


def _pauli_rotation(gates: Gates, op: Any) -> None:
    angle = real(op.data[0], "PauliRot takes a real angle")
    gates.gate("PauliRot", angle, op.hyperparameters["pauli_word"], wires=wires_of(op))


def _angle_embedding(gates: Gates, op: Any) -> None:
    axis = op.hyperparameters["rotation"].__name__[-1]
    gates.gate("AngleEmbedding", op.data[0], wires=wires_of(op), rotation=axis)


Rule = Callable[[Gates, Any], None]
_SAME = (
    "QubitUnitary", "DiagonalQubitUnitary", "BasisState", "BasisEmbedding", "QFT", "GroverOperator",
)  # fmt: skip
_RULES: dict[type, Rule] = {
    **{getattr(qml, name): _as_it_is for name in _SAME},
    **dict.fromkeys(NO_OPS, lambda gates, op: None),
    **dict.fromkeys((qml.StatePrep, qml.AmplitudeEmbedding), Gates.prepare),
    **dict.fromkeys((qml.BasicEntanglerLayers, qml.StronglyEntanglingLayers), Gates.entangle),
    **dict.fromkeys(excitations.KINDS, Gates.excite),
    qml.Snapshot: Gates.snapshot,
    qml.BasisRotation: Gates.specialise,
    qml.PauliRot: _pauli_rotation,
    qml.AngleEmbedding: _angle_embedding,
    qml.ApproxTimeEvolution: Gates.evolve,
    qml.ops.MidMeasure: Gates.measure,
}
"""By exact class, since a subclass may mean something else."""
_FAMILIES: list[tuple[Any, Rule]] = [
    (qml.operation.Channel, Gates.channel),
    (qml.ops.Conditional, Gates.conditional),
    (qml.ops.Adjoint, Gates.adjoint),
    (qml.ops.Controlled, Gates.controlled),
    (qml.ops.Pow, Gates.power),
    (qml.ops.Exp, Gates.exponential),
    (qml.ops.Prod, Gates.product),
    (qml.ops.SProd, Gates.multiple),
    (qml.Projector, Gates.project),
    ((qml.ops.Sum, qml.Hermitian, qml.SparseHamiltonian), Gates.observable),
]


def apply(gates: Gates, op: Any) -> None:
    """Apply an operator with recording stopped, since decomposing it makes more operators."""
    with session().recording(None), session().control(True):
        gates.apply(op)
