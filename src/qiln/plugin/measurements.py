"""PennyLane's final measurements as qiln's, each with what turns the result into PennyLane's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pennylane as qml
from pennylane import measurements as theirs

from qiln import quantum
from qiln.plugin import internals
from qiln.plugin.crossing import received
from qiln.plugin.gates import Gates, batched
from qiln.plugin.observables import observable, real
from qiln.plugin.session import session
from qiln.plugin.wires import wires_of
from qiln.quantum.arrays import length
from qiln.quantum.observables import PauliSum

_STATISTICS: dict[type, Callable[..., Any]] = {
    theirs.ExpectationMP: quantum.expval,
    theirs.VarianceMP: quantum.var,
    theirs.ProbabilityMP: quantum.probs,
    theirs.SampleMP: quantum.sample,
    theirs.CountsMP: quantum.counts,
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
    values = np.linalg.eigvalsh(matrix)
    values = np.where(values > 0, values, 1.0)
    return -np.sum(values * np.log(values)) / (np.log(base) if base else 1)


def _statistic(gates: Gates, measurement: Any) -> Request:
    kind, value = type(measurement), measurement.mv
    options = {"all_outcomes": measurement.all_outcomes} if kind is theirs.CountsMP else {}
    if value is not None:
        options["op"] = list(map(gates.value, value)) if type(value) is list else gates.value(value)
    elif rotates(measurement):
        for gate in measurement.diagonalizing_gates():
            gates.apply(gate)
        options["wires"] = wires_of(measurement)
    elif measurement.obs is not None:
        if any(batched(measurement.obs)):
            gates.trace.leave_to_plugin(
                "an observable with a batch of parameters cannot be compiled"
            )
        options["op"] = made = observable(measurement.obs)
        if isinstance(made, PauliSum) and not isinstance(measurement.obs, qml.ops.Sum):
            # Of a sum, PennyLane too measures the Hermitian part. Of a word, it gives the rest.
            weights = made.parts[0]
            real(weights * (length(weights) == 1), "this observable is not Hermitian")
    elif (values := measurement.eigvals()) is not None:
        options["op"] = quantum.Hermitian(np.diag(received(values)), wires_of(measurement))
    else:
        options["wires"] = wires_of(measurement)
    made = _STATISTICS[kind](**options)
    if kind is theirs.SampleMP and (dtype := internals.sample_dtype(measurement)) is not None:
        return Request(made, lambda samples: samples.astype(dtype))
    return Request(made)


def _request(gates: Gates, measurement: Any) -> Request:
    kind = type(measurement)
    if kind in _STATISTICS:
        return _statistic(gates, measurement)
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


def request(gates: Gates, value: Any) -> Request:
    """For one leaf of what a QNode returns, which may also be a plain value."""
    if isinstance(value, qml.operation.Operator | qml.ops.MeasurementValue):
        raise TypeError(f"a QNode returns measurements and values, not {value.name}")
    if not is_measurement(value):
        return Request(value)
    with session().recording(None), session().control(True):
        return _request(gates, value)
