"""Runs one of PennyLane's QNodes as one of qiln's.

Its operators usually stream into the circuit. Where PennyLane must see all of them first, as a
transform does, they go on a tape, for which the loops around them are unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pennylane as qml

from qiln import quantum
from qiln.api.stacking import Stacking, row_of
from qiln.ir import Failure, Size, tree
from qiln.numpy.operands import require_equal
from qiln.plugin import gates, internals
from qiln.plugin.arrays import is_trained
from qiln.plugin.crossing import admitted, given, received
from qiln.plugin.measurements import Request, is_measurement, request, rotates, takes_all_wires
from qiln.plugin.session import session
from qiln.plugin.stream import Circuit, has_standard_wires
from qiln.quantum.devices import NULL, SIMULATORS, this_run
from qiln.trace.context import Retrace, current
from qiln.trace.foreign import adopt
from qiln.trace.objects import call
from qiln.trace.protocols import Direct
from qiln.trace.tracers import Tracer

_EXACT_METHODS = (
    "best",
    "backprop",
    "adjoint",
    "device",
    "parameter-shift",
    qml.gradients.param_shift,
)
_SMALL_STEP = 1e-6
"""Up to this step, all schemes of finite differences agree."""


@dataclass
class _Learnt:
    """What earlier traces of this call have shown."""

    needs_tape: bool = False
    prefers_tape: bool | None = None
    """So that its effects happen once. False if it uses outcomes as PennyLane's tapes cannot."""
    returns_values: bool = False


def refuse_device(name: str) -> NoReturn:
    current().leave_to_plugin(
        f"the device {name} cannot be compiled, since qiln would have to put its own noiseless "
        f"simulator in its place. Use {' or '.join(map(repr, SIMULATORS))}"
    )


def make_device(name: Any, *args: Any, **kwargs: Any) -> Any:
    """`pennylane.device` in a compiled function. No other plugin gets to connect to anything."""
    if name not in (*SIMULATORS, NULL):
        refuse_device(repr(name))
    seed = kwargs.pop("seed", None)
    args, kwargs = given((args, kwargs))
    if args:
        kwargs["wires"], args = args[0], args[1:]
    if isinstance(wires := kwargs.get("wires"), Tracer):
        kwargs["wires"] = wires.concrete("the wires of a device")
    options = {} if name == NULL else {"seed": None}
    device = received(session().run(lambda: qml.device(name, *args, **kwargs, **options)))
    current().plan.notes[make_device, id(device)] = quantum.device(name, seed=seed).seeds
    return device


@contextmanager
def _sealing() -> Iterator[None]:
    state = session()
    outer, state.sealed = state.sealed, []
    try:
        with state.control(False):
            yield
    finally:
        for storage in state.sealed:
            storage.sealed = None
        state.sealed = outer


class Call:
    def __init__(self, qnode: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.qnode, self.trace, self.name = qnode, current(), getattr(qnode, "__name__", "circuit")
        if not internals.is_plain_simulator(device := qnode.device):
            is_changed = device.name in (*SIMULATORS, NULL)
            refuse_device(f"{device.name!r}{f' ({type(device).__name__})' * is_changed}")
        kwargs, function = dict(kwargs), admitted(qnode.func, self.name)
        self.shots = session().run(lambda: internals.shots_of(qnode, kwargs))
        self.body: Callable[[], Any] = lambda: call(function, args, kwargs)
        code = getattr(function, "node", getattr(function, "__code__", self.name))
        key = Call, code, self.trace.location, self.trace.path
        self.learnt: _Learnt = self.trace.plan.notes.setdefault(key, _Learnt())

    def result(self) -> Any:
        if self.learnt.needs_tape or self.qnode.compile_pipeline:
            return self.taped()
        if self.shots.has_partitioned_shots and self.learnt.prefers_tape is None:
            self.learnt.prefers_tape = True
        if self.learnt.prefers_tape:
            try:
                return self.taped()
            except Exception:
                self.learnt.prefers_tape = False
                raise Retrace from None
        try:
            return _for_each_count(self.shots, self.streamed)
        except gates.Broadcast:
            self.use_tape()

    def use_tape(self) -> NoReturn:
        self.learnt.needs_tape = True
        raise Retrace

    def differentiation(self, shots: Any) -> str | None:
        method, options = self.qnode.diff_method, self.qnode.gradient_kwargs
        if method is None or not self.trace.open_derivatives:
            return method and "best"
        if method in _EXACT_METHODS or str(method).endswith("hadamard"):
            return method if shots is not None and method in ("backprop", "adjoint") else "best"
        is_fine = options.keys() <= {"h", "strategy", "approx_order"}
        if (
            method == "finite-diff"
            and shots is None
            and is_fine
            and options.get("h", 0) <= _SMALL_STEP
        ):
            return "finite-diff"
        self.trace.refuse(
            f"qiln cannot reproduce the estimate of diff_method={method!r} with these settings. "
            "Use 'best'"
        )

    def execute(self, wires: Any, shots: Any, body: Callable[[], list[Request]]) -> list[Any]:
        """The result of each request that the body makes."""
        theirs, trace, requests = self.qnode.device, self.trace, list[Request]()
        device = quantum.device(
            theirs.name,
            None if wires is None else list(wires),
            c_dtype=getattr(theirs, "c_dtype", np.complex128),
        )
        if id(theirs) in trace.births:
            device.seeds = trace.plan.notes.get((make_device, id(theirs)))
        elif trace.options.seeds is None and not trace.options.standalone:
            device.seeds = internals.generator_of(theirs)

        def function() -> Any:
            requests[:] = body()
            return tuple(each.measurements for each in requests)

        # PennyLane's default is the exact average, but it has no way to return an outcome itself.
        method = self.qnode.execute_kwargs["mcm_method"]
        if method in (None, "device") and not self.learnt.returns_values:
            method = "tree-traversal"
        named = Direct(function)
        named.__name__ = self.name  # type: ignore[attr-defined]
        node = quantum.QNode(
            named, device, diff_method=self.differentiation(shots), shots=shots, mcm_method=method
        )
        return [each.finish(result) for result, each in zip(node(), requests, strict=False)]

    def require_all_shots(self, items: Sequence[Any], postselects: bool) -> None:
        sampled = qml.measurements.SampleMP | qml.measurements.CountsMP
        fills = self.qnode.execute_kwargs["postselect_mode"] == "fill-shots"
        if postselects and not fills and any(isinstance(each, sampled) for each in items):
            self.trace.leave_to_plugin(
                "PennyLane drops the shots that fail a postselection, but qiln repeats them. "
                "Pass postselect_mode='fill-shots' to the QNode"
            )

    def streamed(self, shots: Any) -> Any:
        returned: list[Any] = []

        def body() -> list[Request]:
            circuit = Circuit(run := this_run(self.name))
            with _sealing(), session().recording(circuit):
                returned[:] = [self.body()]
                items, leaves = circuit.close(), list(tree.leaves(returned[0]))
            if returned[0] is None:
                raise TypeError(f"the QNode {self.name} returns nothing. Return a measurement")
            measurements = list(filter(is_measurement, leaves))
            if len(measurements) < len(leaves) and not self.learnt.returns_values:
                self.learnt.returns_values = True
                raise Retrace
            if self.learnt.prefers_tape is None and circuit.repeats_effects:
                self.learnt.prefers_tape = True
                raise Retrace
            self.require_all_shots(measurements, circuit.gates.postselects)
            requests = [request(circuit.gates, leaf) for leaf in leaves]
            finds_wires = run.device.count is None and any(map(takes_all_wires, measurements))
            if (finds_wires and not has_standard_wires(run, items)) or (
                len(leaves) > 1 and any(map(rotates, measurements))
            ):
                self.use_tape()
            return requests

        return _shaped_like(returned, self.execute(self.qnode.device.wires, shots, body))

    def taped(self) -> Any:
        queue = qml.queuing.AnnotatedQueue()
        with _sealing(), session().recording(queue):
            returned = self.body()
        leaves = list(tree.leaves(returned))
        with session().recording(None):
            tape = session().run(lambda: qml.tape.QuantumScript.from_queue(queue, self.shots))
            if list(map(id, leaves)) != list(map(id, tape.measurements)):
                raise TypeError(
                    f"the QNode {self.name} must return just its measurements, in their order"
                )
            parameters = enumerate(tape.get_parameters(trainable_only=False))
            tape.trainable_params = [k for k, each in parameters if is_trained(each)]
            result = self.transformed(received(tape), list(self.qnode.compile_pipeline))

        def shaped(result: Any) -> Any:
            parts = [result] if len(leaves) == 1 else result
            fits = isinstance(parts, list | tuple) and len(parts) == len(leaves)
            return _shaped_like([returned], parts) if fits else result

        if self.qnode.compile_pipeline.is_informative:
            return result
        return tuple(map(shaped, result)) if self.shots.has_partitioned_shots else shaped(result)

    def transformed(self, tape: Any, transforms: Sequence[Any]) -> Any:
        """PennyLane's result for a tape: one for each measurement, and each count of shots."""
        if not transforms:
            return _for_each_count(tape.shots, lambda shots: self.broadcast(tape, shots))
        first, *rest = transforms
        function = first.tape_transform
        if function is None or (first.is_final_transform and not first.is_informative):
            name = getattr(function, "__name__", first.pass_name)
            self.trace.leave_to_plugin(
                f"the transform {name} cannot be compiled. Apply it outside the compiled function, "
                "or take derivatives with pennylane.grad or pennylane.jacobian"
            )
        with session().control(False):
            args, kwargs = admitted((first.args, first.kwargs), function.__name__)
            tapes, finish = call(function, [tape, *args], kwargs)
            if not first.is_informative:
                tapes = tuple(self.transformed(each, rest) for each in tapes)
            return call(finish, [tapes], {})

    def broadcast(self, tape: Any, shots: Any) -> Any:
        """Parameters with an axis too many make a batch of circuits."""
        with session().control(True):
            flags = list(map(gates.batched, tape.operations))
        arrays = {
            (k, j): received(op.data[j])
            for k, op in enumerate(tape.operations)
            for j, flag in enumerate(flags[k])
            if flag
        }
        if not arrays:
            return self.run_tape(tape, tape.operations, shots)
        count, *others = (each.extents[0] for each in arrays.values())
        failure = Failure(ValueError, "batches of {0} and {1} parameters cannot be broadcast")
        for other in others:
            require_equal([(count, other)], failure, [count, other])

        def one(counter: Size) -> Any:
            operations = list(tape.operations)
            for k in {k for k, _ in arrays}:
                op = operations[k]
                data = [
                    row_of(arrays[k, j], counter) if flag else op.data[j]
                    for j, flag in enumerate(flags[k])
                ]
                with session().control(True):
                    operations[k] = qml.ops.functions.bind_new_parameters(op, data)
            return self.run_tape(tape, operations, shots)

        return Stacking(count, one, {}, batched=True).stacked()

    def run_tape(self, tape: Any, operations: Sequence[Any], shots: Any) -> Any:
        measurements, wires = tape.measurements, self.qnode.device.wires
        if wires is None and any(map(takes_all_wires, measurements)):
            wires = session().run(lambda: _wire_order(tape))

        def run(group: Sequence[Any]) -> list[Any]:
            def body() -> list[Request]:
                applied = gates.Gates(this_run(self.name))
                for op in operations:
                    gates.apply(applied, op)
                self.require_all_shots(group, applied.postselects)
                return [request(applied, each) for each in group]

            return self.execute(wires, shots, body) if group else []

        together = iter(run([each for each in measurements if not rotates(each)]))
        results = [run([each])[0] if rotates(each) else next(together) for each in measurements]
        return results[0] if len(results) == 1 else tuple(results)


def _wire_order(tape: Any) -> list[Any]:
    """PennyLane takes it after its device has decomposed the operators that it lacks."""
    order, seen = internals.wire_order(tape), set[Any]()
    for op in () if order == list(range(len(order))) else tape.operations:
        base = op.base if isinstance(op, qml.ops.Controlled) else op
        stays = type(base) in gates.NATIVE or isinstance(op, qml.operation.StatePrepBase)
        if not stays and len(set(op.wires) - seen) > 1:
            current().leave_to_plugin(
                f"the order of the wires of {op.name} is unclear. Give the device wires"
            )
        seen.update(op.wires)
    return order


def _for_each_count(shots: Any, run: Callable[[Any], Any]) -> Any:
    return tuple(map(run, shots)) if shots.has_partitioned_shots else run(shots.total_shots)


def _shaped_like(returned: list[Any], results: Sequence[Any]) -> Any:
    """`returned` holds the tree that the quantum function gave."""
    rest = iter(results)
    return adopt(tree.map_leaves(lambda _: next(rest), returned[0]))
