"""Translates PennyLane's final measurements to qiln's, and their results back to PennyLane's."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane import measurements as theirs

from qiln import quantum
from qiln.api.core import dtype
from qiln.interop.pennylane.circuits.applying import Gates, batched
from qiln.interop.pennylane.circuits.pauli_words import matrix_of, observable, real
from qiln.interop.pennylane.core import entropy, from_pennylane, internals, session, wires_of
from qiln.ir import BOOL, Effect, Var
from qiln.ops import FinalKind
from qiln.quantum import PauliSum, length, summed
from qiln.trace.calls import call
from qiln.trace.core import Scalar, holds_tracer

_MOST_DIAGONALISED = 8
"""An observable on more wires is estimated from its Pauli words."""
_STATISTICS = {
    theirs.ExpectationMP: FinalKind.expval,
    theirs.VarianceMP: FinalKind.var,
    theirs.ProbabilityMP: FinalKind.probs,
    theirs.SampleMP: FinalKind.sample,
    theirs.CountsMP: FinalKind.counts,
}


class Request(NamedTuple):
    """A tree of qiln's measurements, and a function of their results."""

    measurements: Any
    finish: Callable[[Any], Any] = lambda result: result


def is_measurement(value: Any) -> bool:
    return isinstance(value, theirs.MeasurementProcess)


def rotates(measurement: Any) -> bool:
    """Whether it needs gates that would disturb the other measurements."""
    return type(measurement) is theirs.ProbabilityMP and measurement.obs is not None


def takes_all_wires(measurement: Any) -> bool:
    return measurement.obs is None and measurement.mv is None and not wires_of(measurement)


def _entropy(matrix: Any, base: Any) -> Any:
    return call(entropy, [matrix], {}) / (np.log(base) if base else 1)


def _estimated_apart(op: Any, is_alone: bool) -> list[Any]:
    """The parts of an observable that PennyLane gives shots of their own.

    The words of a sum are grouped. Anything else is sampled in its own eigenbasis, though a
    multiple or a product of sums is first multiplied out if other things are measured too.
    """
    words = op.pauli_rep
    if isinstance(op, qml.ops.Sum) and not (words and isinstance(op, qml.ops.LinearCombination)):
        others = [each for each in op.operands if len(each.pauli_rep or ()) != 1]
        if others:
            plain = [observable(each) for each in op.operands if len(each.pauli_rep or ()) == 1]
            parts = [part for each in others for part in _estimated_apart(each, False)]
            # With a further term, even a single word shares no shots with other measurements.
            return [*parts, summed(*plain, 0.0)] if plain else parts
    is_spread = isinstance(op, qml.ops.Sum) or (op.arithmetic_depth > 1 and words and not is_alone)
    is_fixed = not holds_tracer([*op.data, *wires_of(op)]) and len(op.wires) <= _MOST_DIAGONALISED
    if is_spread or not is_fixed or isinstance(op, qml.Projector) or len(words or ()) == 1:
        return [observable(op)]
    matrix = matrix_of(op)
    return [quantum.Hermitian((matrix + matrix.conj().T) / 2, wires_of(op))]


def _outcome(gates: Gates, value: Any) -> Any:
    """`probs` lists the branches of a measurement, whatever is then computed from it."""
    if isinstance(value, qml.ops.MeasurementValue) and len(value.measurements) == 1:
        return gates.outcomes[value.measurements[0].hash]
    operand = value.read() if isinstance(value, Scalar) else None
    node = gates.trace.definitions.get(operand) if isinstance(operand, Var) else None
    if node is not None and Effect.QUANTUM not in node.effects:
        gates.run.is_logical(False)  # Only a tape shows which measurement it is of.
    return gates.value(value)


def _statistic(gates: Gates, measurement: Any, is_sampled: bool, is_alone: bool) -> Request:
    kind, value = _STATISTICS[type(measurement)], measurement.mv
    options = {"all_outcomes": measurement.all_outcomes} if kind is FinalKind.counts else {}
    if value is not None:
        get = partial(_outcome if kind.is_distribution else Gates.value, gates)
        options["op"] = found = list(map(get, value)) if type(value) is list else get(value)
        if options.get("all_outcomes") and type(found) is not list and dtype(found) != BOOL:
            gates.trace.leave_to_plugin("all_outcomes of a computed value cannot be compiled")
    elif rotates(measurement):
        for gate in measurement.diagonalizing_gates():
            gates.apply(gate)
        options["wires"] = wires_of(measurement)
    elif measurement.obs is not None:
        if any(batched(measurement.obs)):
            problem = "an observable with a batch of parameters cannot be compiled"
            gates.trace.leave_to_plugin(problem)
        options["op"] = made = observable(measurement.obs)
        if isinstance(made, PauliSum) and not isinstance(measurement.obs, qml.ops.Sum):
            # Of a sum, PennyLane too measures the Hermitian part. Of a word, it gives the rest.
            weights = made.parts[0]
            real(weights * (length(weights) == 1), "this observable is not Hermitian")
        if is_sampled and kind is FinalKind.expval and not gates.trace.options.exporting:
            parts = tuple(map(quantum.expval, _estimated_apart(measurement.obs, is_alone)))
            return Request(parts, partial(reduce, operator.add))
    elif (values := measurement.eigvals()) is not None:
        options["op"] = quantum.Hermitian(np.diag(from_pennylane(values)), wires_of(measurement))
    else:
        options["wires"] = wires_of(measurement)
    made = quantum.measurements.request(kind, **options)
    if kind is FinalKind.sample and (wanted := internals.sample_dtype(measurement)) is not None:
        return Request(made, lambda samples: samples.astype(wanted))
    return Request(made)


def _of_state(gates: Gates, measurement: Any) -> Request:
    """A measurement that is a function of the state or of density matrices."""
    kind = type(measurement)
    if kind is theirs.StateMP:
        return Request(quantum.state())
    if kind is theirs.MutualInfoMP:
        first, second = map(list, internals.mutual_wires(measurement))
        parts = tuple(map(quantum.density_matrix, (first, second, first + second)))

        def information(matrices: Any) -> Any:
            a, b, both = (_entropy(each, measurement.log_base) for each in matrices)
            return a + b - both

        return Request(parts, information)
    finishes: dict[type, Callable[[Any], Any]] = {
        theirs.DensityMatrixMP: lambda matrix: matrix,
        theirs.PurityMP: lambda matrix: np.sum(matrix.real**2 + matrix.imag**2),
        theirs.VnEntropyMP: lambda matrix: _entropy(matrix, measurement.log_base),
    }
    if kind not in finishes:
        gates.trace.leave_to_plugin(f"the measurement {kind.__name__} cannot be compiled")
    return Request(quantum.density_matrix(wires_of(measurement)), finishes[kind])


def request(gates: Gates, value: Any, is_sampled: bool, is_alone: bool) -> Request:
    """For one leaf of what a QNode returns, which may also be a plain value."""
    if isinstance(value, qml.operation.Operator | qml.ops.MeasurementValue):
        raise TypeError(f"a QNode returns measurements and values, not {value.name}")
    if not is_measurement(value):
        return Request(value)
    with session().recording(None), session().control(True):
        if type(value) in _STATISTICS:
            return _statistic(gates, value, is_sampled, is_alone)
        return _of_state(gates, value)
