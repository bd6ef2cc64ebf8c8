"""Runs one of PennyLane's QNodes as one of qiln's.

Its operators usually stream into the circuit, which keeps the function's loops and branches. Where
PennyLane must see all of them first, as a transform does, they go on a tape, and the loops around
them are unrolled. Which way fits often shows only during tracing. The call then notes that in the
trace's plan, and the trace starts again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NoReturn

import numpy as np
import pennylane as qml

from qiln import quantum
from qiln.api.core import Function, assigned
from qiln.interop.pennylane import core
from qiln.interop.pennylane.circuits import applying, broadcasting, tape_transforms
from qiln.interop.pennylane.circuits import final_measurements as finals
from qiln.interop.pennylane.circuits.final_measurements import Request, rotates, takes_all_wires
from qiln.interop.pennylane.circuits.passes import split_pipeline
from qiln.interop.pennylane.circuits.stream import Circuit, has_standard_wires
from qiln.interop.pennylane.core import Changes, from_pennylane, internals, session, to_pennylane
from qiln.ir import CompileError, tree
from qiln.quantum import NULL, SIMULATORS, changed, this_run
from qiln.trace.calls import Direct, adopt, call
from qiln.trace.core import Retrace, Scope, Tracer, current
from qiln.trace.values import birth_of

_SHIFTS = ("parameter-shift", qml.gradients.param_shift)
_EXACT_METHODS = ("best", "backprop", "adjoint", "device", *_SHIFTS)
_SMALL_STEP = 1e-6
"""Up to this step, all schemes of finite differences agree."""


class _Mode(Enum):
    """How the QNode's function is run, so that its side effects happen as often as in PennyLane."""

    STREAM = auto()
    """Inside the circuit. This is the default, until something shows that it would differ."""
    TAPE = auto()
    """Once, before the circuit, so that its effects are not repeated."""
    REHEARSAL = auto()
    """Inside the circuit with its effects undone, and then once more for the effects alone."""
    PYTHON = auto()
    """Inside the circuit. It uses outcomes as PennyLane cannot, so they are Python's bools."""


@dataclass
class _CallPlan:
    """What earlier traces of this call have shown."""

    mode: _Mode = _Mode.STREAM
    needs_tape: bool = False
    has_no_tape: bool = False
    """Recording a tape has been tried, and has failed."""
    hides_batch: bool = False
    """An operator's batch axis shows only once it is decomposed."""
    returns_values: bool = False
    """The function returns something other than measurements."""
    plan: Any = None
    """The unrolled loops and static inputs from before another way was tried."""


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
    args, kwargs = to_pennylane((args, kwargs))
    if args:
        kwargs["wires"], args = args[0], args[1:]
    if isinstance(wires := kwargs.get("wires"), Tracer):
        kwargs["wires"] = wires.concrete("the wires of a device")
    options = {} if name == NULL else {"seed": None}
    device = from_pennylane(session().run(lambda: qml.device(name, *args, **kwargs, **options)))
    current().plan[_DeviceSeeds][id(device)] = quantum.device(name, seed=seed).seeds
    return device


@contextmanager
def _sealing() -> Iterator[None]:
    """Run a QNode's function. The arrays that its operators hold are read-only until it ends."""
    sealed: list[Any] = []
    try:
        with assigned(session(), sealed=sealed), session().control(False):
            yield
    finally:
        for storage in sealed:
            storage.sealed = None


class _Calls(dict[Hashable, _CallPlan]):
    """What earlier attempts have learnt about each call of a QNode."""


class _DeviceSeeds(dict[int, Any]):
    """The seeds of the devices that the function makes, by the `id` of the device."""


class Call:
    """One call of one of PennyLane's QNodes."""

    def __init__(self, qnode: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.qnode, self.trace, self.name = qnode, current(), getattr(qnode, "__name__", "circuit")
        if not internals.is_plain_simulator(device := qnode.device):
            subclass = f" ({type(device).__name__})" if device.name in (*SIMULATORS, NULL) else ""
            refuse_device(f"{device.name!r}{subclass}")
        kwargs, function = dict(kwargs), core.admitted(qnode.func, self.name)
        self.shots = session().run(lambda: internals.shots_of(qnode, kwargs))
        self.args = args
        self.body: Function = lambda args=args: call(function, args, kwargs)
        self.diff_method = qnode.diff_method
        self.transforms, self.passes = split_pipeline(qnode.compile_pipeline)
        self.is_repeated = False
        """Whether the runs of the circuit have effects that could not be taken back."""
        # The key is the same in each attempt, though a function made in the trace is not.
        code = getattr(function, "node", getattr(function, "__code__", self.name))
        key = code, self.trace.location, self.trace.stack.path
        self.learnt = self.trace.plan[_Calls].setdefault(key, _CallPlan())

    def result(self) -> Any:
        learnt = self.learnt
        if self.qnode.device.tracker.active:
            self.leave_if_possible("a tracker counts only the circuits that PennyLane runs")
        if learnt.needs_tape or self.transforms:
            try:
                return self.taped()
            except core.NeedsListError as error:
                self.leave_if_possible(error.args[0])
                raise
        # For a function with effects, try a tape first, then a rehearsal, and then neither.
        if learnt.mode is _Mode.TAPE:
            if found := core.attempt(self.taped):
                return found[0]
            learnt.has_no_tape = True
            self.switch(_Mode.REHEARSAL)
        try:
            result = self.streamed()
        except applying.Broadcast:
            self.use_tape()
        if learnt.mode is _Mode.REHEARSAL and not core.rehearse(self.body):
            self.switch(_Mode.PYTHON)
        if self.is_repeated and not learnt.has_no_tape:
            self.switch(_Mode.TAPE)
        if self.is_repeated:
            self.trace.leave_to_plugin(
                "this QNode calls Python or writes to an array, which would happen again for each "
                "shot or path. Do that outside, and pass the results"
            )
        return result

    def leave_if_possible(self, reason: str) -> None:
        """Let PennyLane run the call, unless a derivative, an export or a drawing needs it."""
        try:
            self.trace.leave_to_plugin(reason)
        except CompileError as error:
            options = self.trace.options
            if error.fallback_sites and not (options.exporting or options.watcher):
                raise

    def switch(self, mode: _Mode) -> NoReturn:
        """Start again, without the unrolling and specialising that a failed way has asked for."""
        learnt, plan = self.learnt, self.trace.plan
        learnt.mode, learnt.plan = mode, learnt.plan or (plan.unrolled, plan.static)
        plan.unrolled, plan.static = (each.copy() for each in learnt.plan)
        raise Retrace

    def is_logical(self, is_sure: bool) -> bool:
        """Whether `~`, `&`, `|` and `^` act on truth values, as they do on PennyLane's outcomes.

        `is_sure` says that the operand comes from outcomes. Only a tape can show that of a carry.
        """
        if not is_sure and not self.learnt.has_no_tape and self.learnt.mode is not _Mode.PYTHON:
            self.switch(_Mode.TAPE)
        if self.learnt.mode is _Mode.STREAM:
            self.switch(_Mode.REHEARSAL)
        return self.learnt.mode is _Mode.REHEARSAL and is_sure

    def use_tape(self) -> NoReturn:
        self.learnt.needs_tape = True
        raise Retrace

    def differentiation(self, shots: Any) -> str | None:
        """The `diff_method` of qiln's that gives the same derivative as the QNode's."""
        method, options = self.diff_method, self.qnode.gradient_kwargs
        if method is None or not self.trace.derivatives.count:
            return method and "best"
        # qiln's QNode raises the error for a method that cannot take shots.
        if method in _EXACT_METHODS or str(method).endswith("hadamard"):
            return method if shots is not None and method in ("backprop", "adjoint") else "best"
        is_fine = options.keys() <= {"h", "strategy", "approx_order"}
        is_plain = method == "finite-diff" and shots is None and is_fine
        if is_plain and options.get("h", 0) <= _SMALL_STEP:
            return "finite-diff"
        self.trace.refuse(
            f"qiln cannot reproduce the estimate of diff_method={method!r} with these settings. "
            "Use 'best'"
        )

    def execute(self, wires: Any, shots: Any, body: Callable[[], list[Request]]) -> list[list[Any]]:
        """For each count of shots, the result of each request that the body makes."""
        theirs, trace, requests = self.qnode.device, self.trace, list[Request]()
        labels = None if wires is None else list(map(core.label_of, wires))
        c_dtype = getattr(theirs, "c_dtype", np.complex128)
        device = quantum.device(theirs.name, labels, c_dtype=c_dtype)
        # A device from outside keeps its own generator, unless `jit` has a seed.
        if birth_of(theirs):
            device.seeds = trace.plan[_DeviceSeeds].get(id(theirs))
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
        drops = self.qnode.execute_kwargs["postselect_mode"] != "fill-shots"
        style = {"drops_shots": drops, "samples_apart": True, "numpy_counts": True}
        found = changed(node, self.passes, **style)()
        return [
            [each.finish(result) for result, each in zip(results, requests, strict=False)]
            for results in (found if isinstance(shots, tuple) else [found])
        ]

    def streamed(self) -> Any:
        """Run the function inside the circuit."""
        returned: Any = None
        shots, outer = self.shots, self.trace.scope

        def body() -> list[Request]:
            nonlocal returned
            circuit, changes = Circuit(run := this_run(self.name)), Changes()
            run.is_logical = self.is_logical
            with _sealing(), session().recording(circuit):
                returned = self.body()
                items, leaves = circuit.close(), list(tree.leaves(returned))
            if returned is None:
                raise TypeError(f"the QNode {self.name} returns nothing. Return a measurement")
            measurements = list(filter(finals.is_measurement, leaves))
            if len(measurements) < len(leaves) and not self.learnt.returns_values:
                self.learnt.returns_values = True
                self.switch(_Mode.PYTHON)
            requests = _requests(circuit.gates, leaves, shots)
            self.limit_effects(circuit.gates, changes, outer)
            finds_wires = run.device.count is None and any(map(takes_all_wires, measurements))
            # A tape gives PennyLane's order of wires, and lets a measurement have its own circuit.
            needs_own_circuit = len(leaves) > 1 and any(map(rotates, measurements))
            if needs_own_circuit or (finds_wires and not has_standard_wires(run, items)):
                self.use_tape()
            return requests

        counts = tuple(shots) if shots.has_partitioned_shots else shots.total_shots
        found = self.execute(self.qnode.device.wires, counts, body)
        results = tuple(_shaped_like(returned, each) for each in found)
        return results if shots.has_partitioned_shots else results[0]

    def limit_effects(self, applied: applying.Gates, changes: Changes, outer: Scope) -> None:
        """Check the effects of the function, just traced in a circuit that may run many times."""
        mode, written = self.learnt.mode, changes.written() - applied.bookkeeping
        if mode is _Mode.PYTHON or (mode is _Mode.STREAM and not applied.measures):
            return
        if changes.scope is outer:
            # No loop is around it, so what it writes cannot be told from what it has made.
            runs_again = self.shots.total_shots not in (None, 1)
            if mode is _Mode.STREAM and runs_again:
                self.switch(_Mode.TAPE)
            self.is_repeated = mode is _Mode.REHEARSAL
        elif mode is _Mode.REHEARSAL:
            is_undone = not applied.writes_in_cond and changes.take_back(written, applied.run)
            self.is_repeated |= not is_undone
        elif written or changes.calls:
            self.switch(_Mode.TAPE)

    def record(self, args: Sequence[Any]) -> tuple[Any, Any]:
        """The function's tape for these arguments, and what it returns."""
        queue = qml.queuing.AnnotatedQueue()
        with _sealing(), session().recording(queue):
            returned = self.body(args)
        tape = session().run(lambda: qml.tape.QuantumScript.from_queue(queue, self.shots))
        if list(map(id, tree.leaves(returned))) != list(map(id, tape.measurements)):
            raise TypeError(
                f"the QNode {self.name} must return just its measurements, in their order"
            )
        parameters = enumerate(tape.get_parameters(trainable_only=False))
        tape.trainable_params = [k for k, each in parameters if core.is_trained(each)]
        return from_pennylane(tape), returned

    def taped(self) -> Any:
        """Record the function on a tape, transform that, and run the tapes that result."""
        steps = self.transforms
        with session().recording(None):
            tape, returned = self.record(self.args)
            if tape_transforms.is_metric(steps):
                self.diff_method = "best"
                return tape_transforms.metric(tape, steps, self.args, self.record, self.run)
            result = tape_transforms.transformed(tape, steps, self.run)
        count = len(tape.measurements)

        # A transform may change the number of results, and then they keep its structure.
        def shaped(result: Any) -> Any:
            parts = [result] if count == 1 else result
            fits = isinstance(parts, list | tuple) and len(parts) == count
            return _shaped_like(returned, parts) if fits else result

        if self.qnode.compile_pipeline.is_informative:
            return result
        return tuple(map(shaped, result)) if self.shots.has_partitioned_shots else shaped(result)

    def run(self, tape: Any) -> Any:
        """PennyLane's result for a tape: one for each measurement, and each count of shots."""

        def plainly(tape: Any) -> Any:
            if tape.shots.has_partitioned_shots:
                return tuple(self.broadcast(tape, shots) for shots in tape.shots)
            return self.broadcast(tape, tape.shots.total_shots)

        if (snapshots := internals.snapshots_of(self.qnode.device)) is not None:
            tape = tape_transforms.take_snapshots(tape, snapshots, plainly)
        return plainly(tape)

    def broadcast(self, tape: Any, shots: Any) -> Any:
        operations = tape.operations
        if self.learnt.hides_batch:
            with session().control(True):
                operations = [
                    each for op in operations for each in broadcasting.with_batch_exposed(op)
                ]
        try:
            return broadcasting.broadcast(operations, lambda rows: self.run_tape(tape, rows, shots))
        except applying.Broadcast:
            if self.learnt.hides_batch:
                self.trace.leave_to_plugin("this batch of parameters cannot be compiled. Use vmap")
            self.learnt.hides_batch = True
            raise Retrace from None

    def run_tape(self, tape: Any, operations: Sequence[Any], shots: Any) -> Any:
        measurements, wires = tape.measurements, self.qnode.device.wires
        if wires is None and any(map(takes_all_wires, measurements)):
            wires = session().run(lambda: _wire_order(tape))

        def run(group: Sequence[Any]) -> list[Any]:
            def body() -> list[Request]:
                applied = applying.Gates(this_run(self.name))
                for op in operations:
                    applying.apply(applied, op)
                if applied.has_snapshot and internals.snapshots_of(self.qnode.device) is not None:
                    self.trace.leave_to_plugin("a snapshot within an operator cannot be compiled")
                return _requests(applied, group, shots)

            return self.execute(wires, shots, body)[0] if group else []

        # A measurement that rotates the state gets a circuit of its own.
        together = iter(run([each for each in measurements if not rotates(each)]))
        results = [run([each])[0] if rotates(each) else next(together) for each in measurements]
        return results[0] if len(results) == 1 else tuple(results)


def _requests(applied: applying.Gates, leaves: Sequence[Any], shots: Any) -> list[Request]:
    is_sampled = isinstance(shots, Tracer) or bool(shots)
    return [finals.request(applied, leaf, is_sampled, len(leaves) == 1) for leaf in leaves]


def _wire_order(tape: Any) -> list[Any]:
    """The wires in PennyLane's order, which it takes after decomposing unsupported operators."""
    operations = [op for op in tape.operations if not isinstance(op, applying.NO_OPS)]
    tape = tape.copy(operations=operations)
    order, seen = internals.wire_order(tape), set[Any]()
    if not order:
        current().leave_to_plugin("this circuit has no wires")
    for op in () if order == list(range(len(order))) else tape.operations:
        base = op.base if isinstance(op, qml.ops.Controlled) else op
        stays = type(base) in applying.NATIVE or isinstance(op, qml.operation.StatePrepBase)
        if not stays and len(set(op.wires) - seen) > 1:
            current().leave_to_plugin(
                f"the order of the wires of {op.name} is unclear. Give the device wires"
            )
        seen.update(op.wires)
    return order


def _shaped_like(returned: Any, results: Sequence[Any]) -> Any:
    """The results in the tree that the quantum function has returned."""
    rest = iter(results)
    return adopt(tree.map_leaves(lambda _: next(rest), returned))
