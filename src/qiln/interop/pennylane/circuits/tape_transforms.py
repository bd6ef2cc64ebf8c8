"""Applies a QNode's transforms to its tape, and takes the snapshots that one of them asks for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pennylane as qml

from qiln.api.autodiff import jacfwd
from qiln.api.core import rank
from qiln.interop.pennylane.core import admitted, from_pennylane, fubini_study, is_trained, session
from qiln.ir import CompileError
from qiln.trace.calls import Direct, call
from qiln.trace.core import Tracer, current

_NEED_VALUES = (qml.clifford_t_decomposition.tape_transform,)
"""These choose their gates by the angles, and keep what they have found in a global cache."""
_METRICS = {
    qml.adjoint_metric_tensor.tape_transform: 1,
    qml.gradients.quantum_fisher.tape_transform: 4,
}
"""Each gives this multiple of the Fubini-Study metric. `metric_tensor` only estimates it."""

Run = Callable[[Any], Any]
"""Gives the result of a tape."""


def transformed(tape: Any, transforms: Sequence[Any], run: Run) -> Any:
    """The tape's result under these transforms, each of which may make several tapes of it."""
    if not transforms:
        return run(tape)
    for each in transforms:
        _require_native(each)
    first, *rest = transforms
    tapes, finish = _applied(first, tape)
    if not first.is_informative:
        tapes = tuple(transformed(each, rest, run) for each in tapes)
    with session().control(False):
        return call(finish, [tapes], {})


def _require_native(transform: Any) -> None:
    function = transform.tape_transform
    is_final = transform.is_final_transform and not transform.is_informative
    if function is None or is_final or transform.classical_cotransform:
        name = getattr(function, "__name__", transform.pass_name)
        current().leave_to_plugin(
            f"the transform {name} cannot be compiled. Apply it outside the compiled function, "
            "or take derivatives with pennylane.grad or pennylane.jacobian"
        )


def _applied(transform: Any, tape: Any) -> Any:
    function = transform.tape_transform
    if function in _NEED_VALUES:
        tape = _with_values(tape, function.__name__)
    with session().control(False):
        args, kwargs = admitted((transform.args, transform.kwargs), function.__name__)
        return call(function, [tape, *args], kwargs)


def _measures(tape: Any) -> bool:
    return any(isinstance(op, qml.ops.MidMeasure) for op in tape.operations)


def is_metric(transforms: Sequence[Any]) -> bool:
    """Whether they end in a metric tensor, with its classical Jacobian."""
    if not transforms or (last := transforms[-1]).tape_transform not in _METRICS or last.args:
        return False
    options = dict(last.kwargs)
    is_exact = isinstance(device := options.pop("device", None), qml.devices.DefaultQubit)
    return (is_exact or device is None) and options.pop("hybrid", True) and not options


def metric(
    tape: Any,
    transforms: Sequence[Any],
    args: Sequence[Any],
    record: Callable[[Sequence[Any]], Any],
    run: Run,
) -> Any:
    """The metric for each trainable argument, from the state's Jacobian. `record` makes a tape."""
    trace, positions = current(), tuple(k for k, each in enumerate(args) if is_trained(each))
    # For one number and one gate, the shape of PennyLane's result depends on the Jacobian's value.
    is_lone = len(positions) == len(tape.trainable_params) == 1 and not rank(args[positions[0]])
    if not (positions and tape.trainable_params) or is_lone or _measures(tape) or tape.shots:
        trace.leave_to_plugin(
            "this metric tensor cannot be compiled. It needs a trainable array of pennylane.numpy, "
            "no shots and no mid-circuit measurements"
        )

    def state(*args: Any) -> Any:
        again, _ = record(args)
        for transform in transforms[:-1]:
            if transform.tape_transform is not qml.adjoint_metric_tensor.expand_transform:
                _require_native(transform)
                again, *others = _applied(transform, again)[0]
                if others:
                    trace.leave_to_plugin("the metric of several circuits cannot be compiled")
        # Any order of the wires will do, so this fixes one for a device that has none.
        gates = session().run(lambda: [qml.Identity(again.wires), *again.operations])
        found = run(session().run(lambda: qml.tape.QuantumScript(gates, [qml.state()])))
        if rank(found) > 1:
            trace.leave_to_plugin("the metric of a batch of circuits cannot be compiled")
        return found, found

    jacobians, vector = call(jacfwd(Direct(state), positions, has_aux=True), args, {})
    factor = _METRICS[transforms[-1].tape_transform]
    with session().control(False):
        found = tuple(factor * call(fubini_study, [vector, each], {}) for each in jacobians)
    return found[0] if len(found) == 1 else found


def _with_values(tape: Any, name: str) -> Any:
    """The same tape, specialised on its parameters."""
    found = dict(enumerate(tape.get_parameters(trainable_only=False)))
    places = [k for k, each in found.items() if isinstance(each, Tracer)]
    try:
        values = [found[k].concrete(name) for k in places]
    except CompileError:
        current().leave_to_plugin(f"{name} needs angles that are known only at run time")
    return from_pennylane(session().run(lambda: tape.bind_new_parameters(values, places)))


def take_snapshots(tape: Any, found: dict[Any, Any], run: Run) -> Any:
    """Run the tape up to each snapshot, as a circuit of its own. Gives the tape without them."""
    if tape.shots.has_partitioned_shots or _measures(tape):
        current().leave_to_plugin(
            "snapshots cannot be compiled with mid-circuit measurements or a shot vector"
        )
    operations = [
        qml.Identity(op.wires) if type(op) is qml.Snapshot else op for op in tape.operations
    ]
    # A device without wires has those of the later gates too.
    idle = [qml.Identity(op.wires) for op in operations]
    for k, op in enumerate(tape.operations):
        if type(op) is qml.Snapshot:
            measurement, shots = op.hyperparameters["measurement"], op.hyperparameters["shots"]
            shots = tape.shots if shots == "workflow" else shots
            value = run(qml.tape.QuantumScript(operations[:k] + idle[k:], [measurement], shots))
            value = value[0] if shots.has_partitioned_shots else value
            tag = len(found) if op.tag is None else op.tag
            if tag in found:  # A tag that repeats collects a list.
                earlier = found[tag]
                value = [*earlier, value] if isinstance(earlier, list) else [earlier, value]
            found[tag] = value
    return tape.copy(operations=operations)
