"""One call of a QNode in a trace.

A circuit without mid-circuit measurements is simulated once, whatever the shots. A circuit that has
them runs in a loop over shots or over paths. Only tracing the circuit shows which is the case, so
the first such measurement starts the trace again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple, NoReturn

from qiln import ops
from qiln.api.autodiff import checkpoint, custom_jvp, jvp
from qiln.api.core import fresh, is_pair, is_value, operand_of, values_in, with_values
from qiln.api.lax import Stacking
from qiln.api.lax import run as call_with
from qiln.ir import Operand
from qiln.numpy.functions import Generator, program_generator
from qiln.quantum import broadcasting, paths, readout
from qiln.quantum.devices import NULL, Device, RowPicker, Run
from qiln.quantum.known_arrays import insist, traced
from qiln.quantum.measurements import Measurement, map_measurements
from qiln.quantum.readout import Tally, averaged, forbid
from qiln.quantum.sampling import Sampler
from qiln.quantum.tracing import final_state, record
from qiln.simulators import GateQueue, State
from qiln.trace.calls import Direct, Handle
from qiln.trace.core import Provenance, Retrace, Tracer, as_size, current, integer
from qiln.trace.values import Choice

EXACT = ("tree-traversal", "deferred")


class Settings(NamedTuple):
    device: Device
    shots: Any
    diff_method: str | None
    mcm_method: str | None
    step: Any
    passes: tuple[tuple[str, ...], ...] = ()
    drops_shots: bool = False
    """Otherwise a shot that fails a postselection is repeated."""
    samples_apart: bool = False
    """Whether measurements of wires get other shots than Pauli words do."""
    numpy_counts: bool = False
    """Whether the dicts of `counts` hold NumPy's numbers, as PennyLane's do."""


@dataclass
class _Learnt:
    """What earlier traces of a call have shown about its circuit."""

    measures: bool = False
    postselects: bool = False
    is_batched: bool = False
    wires: list[Hashable] = field(default_factory=list)


class _Executions(dict[Hashable, _Learnt]):
    """What earlier attempts have learnt about each call of a circuit."""


class Execution:
    def __init__(self, settings: Settings, name: str, body: Callable[[], Any]) -> None:
        self.settings, self.name, self.body, self.trace = settings, name, body, current()
        # The key tells apart the calls of one QNode from different places.
        self.learnt = self.trace.plan[_Executions].setdefault(
            (name, self.trace.location, self.trace.stack.path), _Learnt()
        )
        self.counts = _shot_counts(settings.shots)
        self.pick_row: RowPicker = self.start_batch
        self.shots = reduce(operator.add, self.counts)

    @property
    def random(self) -> Generator:
        return program_generator(self.settings.device.seeds)

    @property
    def step(self) -> Any:
        """The step of finite differences. It divides the noise, so shots need a longer one."""
        if self.settings.step is not None:
            return self.settings.step
        is_single = self.settings.device.c_dtype.itemsize == 8
        return 0.2 if self.shots is not None else 0.02 if is_single else 1e-5

    def result(self) -> Any:
        if self.learnt.is_batched:
            return broadcasting.broadcast(self.for_row)
        return self.for_row(self.start_batch)

    def start_batch(self, _: Any) -> NoReturn:
        self.learnt.is_batched = True
        raise Retrace

    def for_row(self, pick_row: RowPicker) -> Any:
        self.pick_row = pick_row
        results = self.results()
        return tuple(results) if len(results) > 1 else results[0]

    def results(self) -> list[Any]:
        """One for each count of shots."""
        location = self.trace.location
        if watcher := self.trace.options.watcher:
            ops.host(self.trace, "next circuit", watcher.separate, [])
        if not self.learnt.measures:
            tallies = self.once(None, self.counts)
        elif self.shots is not None:
            tallies = list(map(self.shot_by_shot, self.counts))
        elif self.settings.mcm_method in EXACT:
            once = checkpoint(self.steered(None))
            # The checkpoint keeps a gradient from storing the states of every path.
            tallies = [call_with(paths.traverse, once, self.trace.derivatives.count)]
        else:
            tallies = [self.one_path(None)]
        self.trace.location = location
        style = readout.NUMPY if self.settings.numpy_counts else None
        return [
            _each_tally(lambda t: readout.result_of(replace(t, style=style)), each)
            for each in tallies
        ]

    def steered(self, shots: Any) -> Direct:
        """The circuit as `paths.py` runs it: a function of what decides its outcomes."""
        return Direct(lambda outcomes: self.once(outcomes, [shots])[0])

    def one_path(self, shots: Any) -> Any:
        once = self.steered(shots)
        return call_with(paths.sample_path, once, self.random, self.learnt.postselects)

    def shot_by_shot(self, shots: Any) -> Any:
        random = self.random  # It must exist before the loop.
        drops = self.settings.drops_shots and self.learnt.postselects

        def shot(_: Any) -> Any:
            if not drops:
                return self.one_path(1), ()
            return call_with(paths.try_path, self.steered(1), random)

        stacked, passed = Stacking(as_size(shots), shot, {}, batched=False).stacked()

        def kept(rows: Any) -> Any:
            return rows[passed] if drops and is_value(rows) else rows

        def joined(tally: Tally) -> Tally:
            # These two are the same in every shot.
            rest = tally.width, tally.all_outcomes
            width, outcomes = with_values(rest, (each[0] for each in values_in(rest, "")))
            # `null.qubit` gives moments at once, and no samples to average.
            if self.settings.device.name == NULL and not tally.kind.is_per_shot:
                return replace(tally, data=tally.data[0])
            return averaged(Tally(tally.kind, kept(tally.data[:, 0]), width, outcomes))

        return _each_tally(joined, stacked, kept)

    def once(self, outcomes: Any, counts: Sequence[Any]) -> list[Any]:
        """Run the circuit. For each count of shots, give its result with tallies in it."""
        learnt, trace = self.learnt, self.trace

        def deciding(postselects: bool) -> Any:
            # The loop around the circuit depends on these facts, so a change needs a new trace.
            if not learnt.measures or postselects > learnt.postselects:
                learnt.measures, learnt.postselects = True, learnt.postselects or postselects
                raise Retrace
            return outcomes

        known = len(learnt.wires)
        # The adjoint sweep has no derivative, so all but one of nested derivatives use shifts.
        run = Run(self.settings.device, learnt.wires, max(trace.derivatives.count - 1, 0))
        run.outcomes, run.pick_row = deciding, self.pick_row
        requests: list[Measurement] = []
        varied: list[int] = []

        def body() -> Any:
            result = self.body()
            map_measurements(lambda leaf: self.collect(leaf, requests, outcomes), result)
            for request in requests:
                op, data = ops.Request(*request.attributes), map(operand_of, request.subject)
                trace.emit_several(op, list(data), ())
            leaves = enumerate(values_in(tuple(requests), "") if trace.derivatives.order else ())
            for k, leaf in leaves:
                if isinstance(leaf, Tracer) and trace[Provenance].may_vary(leaf.read()):
                    varied.append(k)
            return result

        settings = self.settings
        averages = learnt.measures and self.shots is None and settings.mcm_method in EXACT
        op = ops.Circuit(self.name, run.simulator, run.shown_labels, averages, settings.passes)
        result, queue, initial = record(run, op, self.shots, body)
        self.settle_wires(run, known)
        if result is None:
            raise TypeError(f"the QNode {self.name} returns nothing. Return a measurement")

        def with_tallies(shots: Any) -> Any:
            if run.simulator is None:
                tallies = [readout.unsimulated(request, shots) for request in requests]
            elif outcomes is None:
                tallies = self.differentiable(run, queue, requests, varied, shots)
            else:
                state = final_state(run, queue, initial)
                tallies = self.read(run, state, requests, shots, self.random_if(shots))
            rest = iter(tallies)
            return map_measurements(
                lambda leaf: traced(next(rest)) if isinstance(leaf, Measurement) else leaf, result
            )

        return list(map(with_tallies, counts))

    def settle_wires(self, run: Run, known: int) -> None:
        """A device that lists no wires must have them all before its circuit starts."""
        wires: list[Any] = self.learnt.wires
        if len(wires) > known:
            # They are ordered by first use, unless they are the numbers 0, 1, 2, ...
            order = [*(k for each in run.uses for k in each), *range(len(wires))]
            wires[:] = [wires[k] for k in dict.fromkeys(order)]
            if set(wires) == set(range(len(wires))):
                wires.sort()
            raise Retrace

    def random_if(self, shots: Any) -> Generator | None:
        return None if shots is None else self.random

    def collect(self, leaf: Any, requests: list[Measurement], outcomes: Any) -> None:
        """Check a leaf of the QNode's result, and add it to the requests if it is a measurement."""
        if isinstance(leaf, Handle):
            advice = "Return expval of it"
            raise TypeError(f"a QNode returns measurements and values, not {leaf!r}. {advice}")
        if not isinstance(leaf, Measurement):
            return
        # Two branches may measure different values, but they must make one kind of measurement.
        if isinstance(leaf.kind, Choice) or isinstance(leaf.subject, Choice):
            self.trace.refuse("this needs to know which object a run-time index or branch picks")
        kind, has_shots = leaf.kind, self.shots is not None
        if kind.is_per_shot and not has_shots:
            raise ValueError(f"{kind} needs shots. Pass shots= to the device, or use set_shots")
        several_paths = outcomes is not None and (has_shots or self.settings.mcm_method in EXACT)
        if several_paths and (kind.has_phase or (kind.reads_state and has_shots)):
            raise ValueError(
                f"this circuit ends in a different state on each path, so it has no {kind}. "
                "Use density_matrix, with mcm_method='tree-traversal' and without shots"
            )
        requests.append(leaf)

    def read(
        self, run: Run, state: State, requests: Sequence[Measurement], shots: Any, random: Any
    ) -> list[Tally]:
        if shots is None:
            return [Tally(request.kind, readout.moments(state, request)) for request in requests]
        return Sampler(run, state, shots, random, self.settings.samples_apart).tallies(requests)

    def differentiable(
        self,
        run: Run,
        queue: GateQueue,
        requests: Sequence[Measurement],
        varied: list[int],
        shots: Any,
    ) -> list[Tally]:
        """The tallies of a circuit that has no mid-circuit measurement, by the chosen method.

        `varied` are the positions of the requests' values that may have derivatives.
        """
        method, (rows, angles, matrices, _) = self.settings.diff_method, queue
        method = ("adjoint" if shots is None else "parameter-shift") if method == "best" else method
        shifts = method in ("parameter-shift", "finite-diff") and self.trace.derivatives.order > 0
        if method is None:
            forbid("this QNode has diff_method=None, so it has no derivative", angles, matrices)
        elif shots is not None and method in ("adjoint", "backprop"):
            reason = f"diff_method={method!r} does not work with shots. Use 'parameter-shift'"
            forbid(reason, angles, matrices)
        elif any(request.kind.is_per_shot for request in requests):
            reason = "sample and counts have no derivative. Return expval, var or probs"
            forbid(reason, angles, matrices)
            shifts = False
        elif shifts:
            advice = "Use 'adjoint', without shots"
            forbid(f"{method} cannot differentiate a matrix or a state. {advice}", matrices)

        def tallies(angles: Operand, requests: Sequence[Measurement], random: Any) -> list[Tally]:
            state = final_state(run, queue._replace(angles=angles), None)
            found = self.read(run, state, requests, shots, random)
            return found if shots is None else list(map(averaged, found))

        if not shifts:
            return tallies(angles, requests, self.random_if(shots))
        # A custom rule cannot advance a generator, so each shifted circuit derives its own.
        words = () if shots is None else self.random.spawned()
        leaves = values_in(tuple(requests), "")

        def plain(angles: Any, coefficients: Sequence[Any], words: Any) -> list[Any]:
            # Only the values that may vary are arguments of the custom function.
            given = dict(enumerate(leaves)) | dict(zip(varied, coefficients, strict=True))
            angles, others = operand_of(angles), with_values(tuple(requests), given.values())
            found = tallies(angles, others, Generator(words) if words else None)
            return traced([tally.data for tally in found])  # type: ignore[no-any-return]

        def rule(primals: Any, tangents: Any) -> tuple[Any, Any]:
            values, step = function(*primals), self.step if method == "finite-diff" else None

            def at(other: Any, number: Any) -> Any:
                own: Any = words and call_with(paths.stream, primals[2], number)
                return function(other, primals[1], own)

            is_state = any(request.kind.has_phase for request in requests)
            parts = fresh(rows), primals[0], tangents[0]
            change = call_with(paths.shifted, Direct(at), values, *parts, step, is_state)
            if varied:
                # The observables' coefficients need no shifts, but have an ordinary derivative.
                at_angles = Direct(lambda each: plain(primals[0], each, primals[2]))
                _, by_coefficients = jvp(at_angles, primals[1:2], tangents[1:2])
                change = readout.weighted(by_coefficients, 1, change)
            return values, change

        function = custom_jvp(Direct(plain))
        function.__name__ = self.name
        function.defjvp(Direct(rule))
        found = function(fresh(angles), tuple(leaves[k] for k in varied), words)
        return [Tally(request.kind, data) for request, data in zip(requests, found, strict=True)]


def _shot_counts(shots: Any) -> list[Any]:
    """The shots of each result. In a shot vector, a pair is a number and its copies."""
    if not isinstance(shots, list | tuple):
        return [shots if shots is None else _checked(shots)]
    pairs = [each if is_pair(each) else (each, 1) for each in shots]
    if not pairs or not all(is_value(part) for pair in pairs for part in pair):
        raise ValueError("a shot vector must hold one or more numbers, or pairs of numbers")
    return [
        each
        for count, copies in pairs
        for each in [_checked(count)] * operator.index(_checked(copies))
    ]


def _checked(shots: Any) -> Any:
    shots = integer(as_size(shots))
    insist(shots >= 1, ValueError, "shots must be at least 1, not {0}", shots)
    return shots


def _each_tally(function: Any, result: Any, other: Any = lambda leaf: leaf) -> Any:
    """The result with the function applied to each tally, and `other` to the other leaves."""
    return map_measurements(
        lambda leaf: function(leaf) if isinstance(leaf, Tally) else other(leaf), result, Tally
    )
