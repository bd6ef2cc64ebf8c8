"""Finds the circuits that a call runs, for `draw` and `specs`.

The call is compiled with a *report* after each gate and measurement: a `host` op that hands its
operands to the `Watcher`. So loops, branches and run-time wires show as they really happen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.core import Span
from qiln.api.jit import Compiled, Signature, disable_jit
from qiln.ir import CompileError, Node, Operand, Program, Region, walk
from qiln.ops import letters_of, shown_name
from qiln.optimize import circuit_passes, with_passes_applied
from qiln.trace.calls import Interpreted, call, held_by
from qiln.trace.core import Options

MEASURE = "MidMeasure"
_UNSEEN = (
    "the circuits of a Program cannot be drawn or counted. Pass the function that it came from"
)


@dataclass(frozen=True)
class Operation:
    """A gate or a mid-circuit measurement. `controls` are pairs of a wire and its value."""

    gate: str
    wires: tuple[int, ...]
    params: tuple[Any, ...] = ()
    controls: tuple[tuple[int, bool], ...] = ()
    inverse: bool = False
    word: str = ""

    @property
    def name(self) -> str:
        all_ones = all(value for _, value in self.controls)
        count = len(self.controls)
        name = shown_name(self.gate, count, self.inverse, all_ones)
        return f"{count}{name}" if count > 1 and name.startswith("C(") else name

    @property
    def every_wire(self) -> tuple[int, ...]:
        return (*(wire for wire, _ in self.controls), *self.wires)


@dataclass
class Watched:
    """One run of a circuit."""

    labels: Sequence[str]
    shots: int | None
    operations: list[Operation] = field(default_factory=list)
    finals: list[ops.FinalMeasurement] = field(default_factory=list)


def _flat(values: Sequence[Any]) -> list[Any]:
    return [each for value in values for each in np.ravel(value).tolist()]


def _is_report(node: Node) -> bool:
    return isinstance(node.op, ops.Host) and node.op.label == "watch"


class Watcher:
    """Adds reports to circuits and collects them. Of several shots or paths it keeps the last."""

    def __init__(self, passes: Sequence[Sequence[str]]) -> None:
        self.passes = passes
        self.reset()

    def reset(self) -> None:
        self.circuits: list[Watched] = []
        self._running: list[Watched] = []
        self._firsts: dict[int, int] = {}
        """Where the current call's circuits start, by how many QNodes are around it."""
        self._starts: list[int] = []
        """For each modifier that is running, where its operations start."""

    def separate(self) -> Sequence[Any]:
        """A new call of a QNode starts, whose circuit must not replace the last one."""
        self._firsts[len(self._running)] = len(self.circuits)
        return ()

    def __call__(self, circuit: Node) -> Node:
        body = with_passes_applied(circuit, self.passes).body
        start = self.report(circuit, self.begin, circuit.operands[1:])
        nodes = [start, *self.region(body).nodes, self.report(circuit, self.end, ())]
        return circuit.replace(regions=[Region((), nodes, body.results)])

    def report(self, node: Node, method: Callable[..., None], operands: Sequence[Operand]) -> Node:
        op = ops.Host("watch", lambda *values: method(node, *values) or ())  # type: ignore[func-returns-value]
        return Node(op, operands, (), location=node.location)

    def region(self, region: Region) -> Region:
        nodes: list[Node] = []
        methods = {ops.Gate: self.gate, ops.Measure: self.measure, ops.Request: self.final}
        for node in region.nodes:
            if _is_report(node):
                continue  # An interpreter has rewritten a circuit that was being watched.
            if node.regions and not node.op.contains:
                node = node.replace(regions=list(map(self.region, node.regions)))
            # The region reports its bare gates, and `leave` then applies the modifier to them.
            if isinstance(node.op, ops.Modified):
                report = partial(self.report, node)
                nodes += [report(self.enter, ()), node, report(self.leave, node.operands)]
                continue
            nodes.append(node)
            if method := methods.get(type(node.op)):
                shown = node.operands[:1] if isinstance(node.op, ops.Measure) else node.operands
                nodes.append(self.report(node, method, shown))
        return Region(region.params, nodes, region.results)

    def begin(self, node: Any, qubits: Any, shots: Any) -> None:
        watched = Watched(node.op.wires or list(map(str, range(qubits))), int(shots) or None)
        # A later shot or path replaces the earlier one, with the circuits that it called.
        self.circuits[self._firsts[len(self._running)] :] = [watched]
        self._running.append(watched)

    def end(self, node: Any) -> None:
        self._running.pop()

    def gate(self, node: Any, *values: Any) -> None:
        op = node.op
        params, wires, controls, bits = op.parts(node.replace(operands=values))
        wires, word = _flat(wires), op.word or ""
        if op.has_masks:
            wires, word = list(letters := letters_of(*wires)), "".join(letters.values())
        pairs = tuple(zip(_flat(controls), _flat(bits), strict=True))
        # An array is copied, since it must outlast this report.
        numbers = tuple(np.array(param)[()] for param in params)
        operation = Operation(op.gate, tuple(wires), numbers, pairs, op.inverse, word)
        self._running[-1].operations.append(operation)

    def measure(self, node: Any, wire: Any) -> None:
        operation = Operation(MEASURE, (int(wire),), word="0" if node.op.reset else "")
        self._running[-1].operations.append(operation)

    def final(self, node: Any, *values: Any) -> None:
        self._running[-1].finals.append(ops.final_of(node, list(map(np.array, values))))

    def enter(self, node: Any) -> None:
        self._starts.append(len(self._running[-1].operations))

    def leave(self, node: Any, *values: Any) -> None:
        start, operations = self._starts.pop(), self._running[-1].operations
        pairs = tuple(zip(*map(_flat, node.op.controls(values)), strict=True))
        operations[start:] = [
            replace(each, controls=pairs + each.controls, inverse=each.inverse != node.op.inverse)
            for each in operations[start:][:: -1 if node.op.inverse else 1]
        ]


class _Unused(Interpreted):
    """Calls a function and drops its results, so that only what decides its gates is simulated."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        span = Span()
        call(held_by(self, "__wrapped__"), args, kwargs)
        for node in walk(span.nodes):
            is_users = isinstance(node.op, ops.Circuit) and node.op.label
            if is_users and not any(map(_is_report, node.body.nodes)):
                raise CompileError(_UNSEEN, node.location)


def settings_of(function: Callable[..., Any]) -> tuple[Signature, Options, list[list[str]]]:
    """The signature, options and circuit passes that `jit` has given it, or else the defaults."""
    inner = function.__func__ if isinstance(function, MethodType) else function
    signature = Signature(function, None, None, None)
    if not isinstance(inner, Compiled):
        return signature, Options(), []
    passes = circuit_passes(inner._build_options.pipelines)
    return inner._signature if inner is function else signature, inner._options, passes


def watching(function: Callable[..., Any]) -> Callable[..., list[Watched]]:
    if isinstance(function, Program):
        raise TypeError(_UNSEEN)
    signature, options, passes = settings_of(function)
    watcher = Watcher(passes)
    compiled: Any = Compiled(_Unused(function), signature, replace(options, watcher=watcher))

    def circuits(*args: Any, **kwargs: Any) -> list[Watched]:
        watcher.reset()
        with disable_jit(False):
            compiled(*args, **kwargs)
        if not watcher.circuits:
            raise ValueError("this call runs no circuit")
        return watcher.circuits

    return circuits
