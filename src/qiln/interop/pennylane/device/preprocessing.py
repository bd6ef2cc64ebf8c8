"""Rewrites a tape into what the device runs, and what its adjoint method differentiates.

It is one transform, whose steps run only if the tape needs them. For a small circuit, each of
PennyLane's transforms takes longer than the simulation.

The device differentiates expectation values, variances and probabilities by real numbers. All else
is left to the framework: a matrix is taken apart into its entries before the circuit, and another
measurement is computed from the state after it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pennylane as qml
from autograd.tracer import isbox
from pennylane.devices import preprocess
from pennylane.exceptions import DeviceError
from pennylane.measurements import ExpectationMP, SampleMeasurement, StateMeasurement

from qiln.interop.pennylane.device.encoding import TABLED, Entries, array_of
from qiln.interop.pennylane.device.execution import alone_or_tuple, measures_midway, places_of
from qiln.interop.pennylane.device.readouts import LINEAR, StateParts
from qiln.interop.pennylane.device.sampling import SHADOWS, STANDARD
from qiln.ir import tree

NAME = "qiln.qubit"
Transformed = tuple[Sequence[Any], Callable[[Any], Any]]

_MATRIX_WIRES = 4
"""On more wires, an operator's decomposition is preferred to its matrix."""
_ARRAYS = (qml.QubitUnitary, qml.DiagonalQubitUnitary)
_NAMES = {*TABLED.values(), *(kind.__name__ for kind in _ARRAYS)}
_GATE_SET = {form.format(name) for name in _NAMES for form in ("{}", "C({})", "Adjoint({})")}
_GATE_SET |= {"MultiControlledX", "ControlledQubitUnitary", "MidMeasureMP", "Projector"}
"""What PennyLane's graph-based decompositions may aim at."""
_PLAIN = (float, int, np.ndarray, np.generic)
_first = itemgetter(0)


def is_tracked(params: Iterable[Any]) -> bool:
    """Whether a framework follows one of them. Outside `grad`, Autograd follows no tensor."""
    return any(not isinstance(each, _PLAIN) and qml.math.requires_grad(each) for each in params)


def _params(tape: Any) -> Iterator[Any]:
    observables = (each.obs for each in tape.measurements if each.obs is not None)
    return (each for ops in (tape.operations, observables) for op in ops for each in op.data)


def has_tracked(tape: Any) -> bool:
    return is_tracked(_params(tape))


def derivative_order(tape: Any) -> int:
    """How many of Autograd's derivatives are being taken, since each wraps a value in a box."""
    order, params = 0, _params(tape)
    while boxes := list(filter(isbox, params)):
        order, params = order + 1, (box._value for box in boxes)
    return order


def _innermost(op: Any) -> Any:
    while type(op) not in TABLED and isinstance(op, qml.ops.Adjoint | qml.ops.Controlled):
        op = op.base
    return op


def _is_supported(op: Any, is_adjoint: bool) -> bool:
    if isinstance(op, qml.ops.Conditional):
        op = op.base
    if isinstance(op, qml.ops.MidMeasure | qml.Snapshot):
        return True
    base = _innermost(op)
    if type(base) in TABLED or isinstance(base, _ARRAYS):
        return True
    if isinstance(base, qml.operation.StatePrepBase):
        return False  # PennyLane leaves one at the start of a tape alone.
    if op.has_decomposition and (
        len(base.wires) > _MATRIX_WIRES or (is_adjoint and is_tracked(op.data))
    ):
        return False
    return bool(base.has_matrix or base.has_sparse_matrix)


def _decomposed(tape: Any, wires: Any, is_adjoint: bool) -> Any:
    if all(type(op) in TABLED for op in tape.operations):
        return tape
    accepts = partial(_is_supported, is_adjoint=is_adjoint)
    options = {"device_wires": wires, "target_gates": _GATE_SET, "name": NAME}
    (tape,), _ = preprocess.decompose(tape, accepts, **options)
    return tape


def _on_device(tape: Any, wires: Any, allows_resets: bool) -> Any:
    """The tape with a wire for each dynamic one, and with the wires that a measurement implies."""
    if any(op.name == "Allocate" for op in tape.operations):
        (tape,), _ = preprocess.device_resolve_dynamic_wires(tape, wires, allows_resets)
    used = places_of(tape, wires)
    implies = any(each.obs is None and not each.wires for each in tape.measurements)
    if implies or (wires and not used.keys() <= set(wires.labels)):
        (tape,), _ = preprocess.validate_device_wires(
            tape, wires or qml.wires.Wires(list(used)), NAME
        )
    return tape


def _can_be_sampled(observable: Any, is_linear: bool) -> bool:
    if observable.pauli_rep is None and is_linear:
        if isinstance(observable, qml.ops.Sum):
            return all(_can_be_sampled(term, True) for term in observable.operands)
        if isinstance(observable, qml.ops.SProd):
            return _can_be_sampled(observable.base, True)
    return observable.pauli_rep is not None or observable.has_diagonalizing_gates


def _check_measurements(tape: Any) -> None:
    for each in tape.measurements:
        if not tape.shots:
            if not isinstance(each, StateMeasurement):
                raise DeviceError(f"{each} needs shots on {NAME}")
        elif not isinstance(each, (SampleMeasurement, *SHADOWS)):
            raise DeviceError(f"{each} is not accepted with finite shots on {NAME}")
        elif each.obs is not None and not _can_be_sampled(each.obs, type(each) is ExpectationMP):
            raise DeviceError(f"{each.obs.name} is not supported with finite shots on {NAME}")


def _must_defer(tape: Any, config: Any) -> bool:
    """Whether to defer the measurements, because following their outcomes would not do."""
    mcm = config.mcm_config
    if mcm.mcm_method == "deferred" or mcm.postselect_mode == "fill-shots":
        return True
    if not all(type(each) in (STANDARD if tape.shots else LINEAR) for each in tape.measurements):
        return True
    return config.gradient_method == "adjoint" and not tape.shots and has_tracked(tape)


def _constant(op: Any) -> Any:
    """The operator without tensors of PennyLane's, which count as trainable even outside `grad`."""
    if not any(map(qml.math.requires_grad, op.data)):
        return op
    return qml.ops.functions.bind_new_parameters(op, qml.math.unwrap(op.data))


def _with_constant_observable(measurement: Any) -> Any:
    if measurement.obs is None or (observable := _constant(measurement.obs)) is measurement.obs:
        return measurement
    measurement = copy.copy(measurement)
    measurement.obs = observable
    return measurement


def _with_numbers(op: Any) -> Any:
    """The operator with a real number for each parameter that PennyLane will call trainable."""
    if type(op) in TABLED and not any(getattr(each, "ndim", 0) for each in op.data):
        return op
    if not is_tracked(op.data):
        return _constant(op)
    if type(_innermost(op)) in TABLED or isinstance(op, qml.BasisState):
        return op
    if isinstance(op, qml.ops.Adjoint):
        return qml.ops.Adjoint(_with_numbers(op.base))
    if isinstance(op, qml.ops.Controlled):
        return qml.ops.Controlled(_with_numbers(op.base), op.control_wires, op.control_values)
    step, array = array_of(op)
    flat = qml.math.reshape(array, (-1,))
    if is_complex := "complex" in qml.math.get_dtype_name(flat):
        flat = qml.math.reshape(
            qml.math.stack([qml.math.real(flat), qml.math.imag(flat)], 1), (-1,)
        )
    return Entries(*flat, wires=op.wires, step=step, is_complex=is_complex)


def _from_parts(measurements: Sequence[Any], places: Any, results: Any) -> Any:
    """Take the measurements in the framework's own arrays, from the result of `StateParts`."""
    (parts,), size = results, 1 << len(places)
    batch = tuple(qml.math.shape(parts)[:-1])
    state = qml.math.reshape(parts[..., :size] + 1j * parts[..., size:], batch + (2,) * len(places))
    with qml.QueuingManager.stop_recording():
        mapped = [each.map_wires(places) for each in measurements]
        return alone_or_tuple([qml.devices.qubit.measure(m, state, bool(batch)) for m in mapped])


@qml.transform  # type: ignore[untyped-decorator]
def _differentiable(tape: Any, wires: Any) -> Transformed:
    measurements, finish = list(tape.measurements), _first
    is_native = all(
        type(each) in LINEAR and not (each.obs is not None and is_tracked(each.obs.data))
        for each in measurements
    )
    if (is_followed := has_tracked(tape)) and tape.shots:
        raise DeviceError(f"the adjoint method of {NAME} does not support shots")
    with qml.QueuingManager.stop_recording():
        ops = list(map(_with_numbers if is_followed else _constant, tape.operations))
        if is_followed and not is_native:
            places = places_of(tape, wires)
            finish = partial(_from_parts, measurements, places)  # type: ignore[assignment]
            measurements = [StateParts(wires=qml.wires.Wires(list(places)))]
        measurements = list(map(_with_constant_observable, measurements))
    pairs = zip([*ops, *measurements], tape.circuit, strict=False)
    if len(measurements) != len(tape.measurements) or any(new is not old for new, old in pairs):
        tape = tape.copy(operations=ops, measurements=measurements)
    return (tape,), finish


def _has_tracked_batch(op: Any) -> bool:
    has_array = any(getattr(each, "ndim", 0) for each in op.data)
    return has_array and is_tracked(op.data) and op.batch_size is not None


def _has_tracked_weights(tape: Any) -> bool:
    """Whether it takes only expectation values of Pauli sums, and a framework follows a weight."""
    observables = [each.obs for each in tape.measurements if type(each) is ExpectationMP]
    if len(observables) < len(tape.measurements) or any(each is None for each in observables):
        return False
    is_followed = any(is_tracked(each.data) for each in observables)
    return is_followed and all(each.pauli_rep is not None for each in observables)


def _as_number(result: Any) -> Any:
    """Under Autograd, PennyLane makes each number an array, which would be an optimizer's cost."""
    return 1 * result if isbox(result) and getattr(result, "ndim", None) == 0 else result


@qml.transform  # type: ignore[untyped-decorator]
def prepare(tape: Any, wires: Any, config: Any) -> Transformed:
    is_adjoint = config.gradient_method == "adjoint"
    _check_measurements(tape)
    tape = _decomposed(tape, wires, is_adjoint)
    tape = _on_device(tape, wires, allows_resets=config.mcm_config.mcm_method != "deferred")
    if (is_branching := measures_midway(tape)) and _must_defer(tape, config):
        (tape,), _ = qml.defer_measurements(tape)
        tape, is_branching = _decomposed(tape, None, is_adjoint), False
    # With NumPy's arrays, nothing can ask for a derivative by more than the angles.
    differentiates = is_adjoint and config.interface != qml.math.Interface.NUMPY
    if not (differentiates or is_branching):
        return (tape,), _first
    steps = qml.CompilePipeline()
    if is_branching or any(map(_has_tracked_batch, tape.operations)):
        steps.add_transform(qml.transforms.broadcast_expand)
    if differentiates:
        if _has_tracked_weights(tape):
            steps.add_transform(qml.transforms.split_to_single_terms)
        steps.add_transform(_differentiable, wires)
    tapes, finish = steps((tape,))
    if differentiates and config.interface == qml.math.Interface.TORCH:
        from qiln.interop.pennylane.device.first_order import guarded  # It imports PyTorch.

        params = [each for part in tapes for each in _params(part)]
        return tapes, lambda results: finish(guarded(results, params))[0]
    return tapes, lambda results: tree.map_leaves(_as_number, finish(results)[0])
