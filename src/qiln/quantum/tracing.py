"""Traces a quantum function into a `circuit` node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qiln import ops
from qiln.api.core import Span
from qiln.api.jit import with_passes_applied
from qiln.ir import INT64, Effect, Node, Operand, Region, Size, Var
from qiln.quantum.devices import Run
from qiln.quantum.known_arrays import operands_of
from qiln.simulators import GateQueue, State, gate_queue
from qiln.trace.core import Unreachable, integer


def without(nodes: Sequence[Node], withdrawn: set[int]) -> list[Node]:
    """The nodes without the gates, at any depth, whose ops have these `id`s."""
    kept = []
    for node in nodes:
        if node.regions and node.effects & (Effect.QUANTUM | Effect.HOST):
            inner = [Region(r.params, without(r.nodes, withdrawn), r.results) for r in node.regions]
            kept.append(node.replace(regions=inner))
        elif id(node.op) not in withdrawn:
            kept.append(node)
    return kept


def record(
    run: Run, op: ops.Circuit, shots: Any, body: Callable[[], Any]
) -> tuple[Any, GateQueue, Var | None]:
    """Gives the body's result, the gates still to run, and the state that they start from."""
    trace = run.trace
    numbers = operands_of([integer(run.size), run.count, 0 if shots is None else shots], INT64)
    span, watcher = Span(), trace.options.watcher if op.label else None

    def close() -> None:
        span.replace(without(span.nodes, run.withdrawn))
        span.enclose(op, numbers)
        if watcher or (op.passes and trace.derivatives.count):
            # A derivative lowers the circuit at once, so its passes cannot wait.
            node = with_passes_applied(span.nodes[0])
            span.replace([watcher(node) if watcher else node])

    try:
        with run.open():
            result = body()
    except (Exception, Unreachable):
        close()  # What has been traced still runs, up to the error.
        raise
    lengths, arrays = gate_queue.variables()
    state = Var(run.state_type, "state") if run.simulator and _measures(span.nodes) else None
    results = [*lengths, *arrays, *filter(None, [state])]
    trace.add(Node(ops.Queue(), (), results, location=trace.location))
    close()
    for length in lengths:
        trace.facts.assume_extent(Size.of(length))
    return result, GateQueue(*arrays), state


def _measures(nodes: Sequence[Node]) -> bool:
    """Whether there is a mid-circuit measurement. Another circuit's has no effect out here."""
    return any(
        isinstance(node.op, ops.Measure) or any(_measures(r.nodes) for r in node.regions)
        for node in nodes
        if Effect.QUANTUM in node.effects
    )


def final_state(run: Run, queue: GateQueue, initial: Operand | None) -> State:
    assert run.simulator is not None
    return run.simulator.run(run.count, run.size, queue, initial)
