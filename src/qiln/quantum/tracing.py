"""Traces a quantum function into a `circuit` node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qiln import ops
from qiln.api.jit import Span, with_passes_applied
from qiln.ir import (
    COMPLEX128,
    FLOAT64,
    INDEX,
    INT64,
    Effect,
    Node,
    Operand,
    Region,
    Size,
    Type,
    Var,
)
from qiln.ops import ROW_WORDS
from qiln.quantum.devices import Run
from qiln.quantum.operations import operands_of
from qiln.trace.core import Unreachable, integer


def without(nodes: Sequence[Node], withdrawn: set[int]) -> list[Node]:
    kept = []
    for node in nodes:
        if node.regions and node.effects & (Effect.QUANTUM | Effect.HOST):
            regions = [
                Region(r.params, without(r.nodes, withdrawn), r.results) for r in node.regions
            ]
            kept.append(node.replace(regions=regions))
        elif id(node.op) not in withdrawn:
            kept.append(node)
    return kept


def record(
    run: Run, op: ops.Circuit, shots: Any, body: Callable[[], Any]
) -> tuple[Any, list[Var], Var | None]:
    """Gives the body's result, the gates still to run, and the state that they start from."""
    trace = run.trace
    numbers = operands_of([integer(run.length), run.count, 0 if shots is None else shots], INT64)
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
    counts = [Var(INDEX, name) for name in ("steps", "entries", "listed")]
    steps, entries, listed = map(Size.of, counts)
    types = (
        (INT64, (steps, Size.of(ROW_WORDS))),
        (FLOAT64, (steps,)),
        (COMPLEX128, (entries,)),
        (INT64, (listed,)),
    )
    names = "rows", "angles", "matrices", "lists"
    queue = [Var(Type(*type), name) for type, name in zip(types, names, strict=True)]
    measures = any(isinstance(node.op, ops.Measure) for node in _own(span.nodes))
    state = (
        Var(Type(run.device.c_dtype, (run.length,)), "state")
        if measures and run.simulator
        else None
    )
    trace.add(
        Node(ops.Queue(), (), [*counts, *queue, *filter(None, [state])], location=trace.location)
    )
    close()
    for size in (steps, entries, listed):
        trace.facts.assume_extent(size)
    return result, queue, state


def _own(nodes: Sequence[Node]) -> list[Node]:
    """The quantum nodes, at any depth, but not those of other circuits."""
    quantum = [node for node in nodes if Effect.QUANTUM in node.effects]
    return [*quantum, *(inner for node in quantum for r in node.regions for inner in _own(r.nodes))]


def final_state(run: Run, queue: Sequence[Operand], initial: Operand | None) -> Operand:
    assert run.simulator is not None
    return ops.evolve(run.trace, run.simulator, run.length, queue, initial)


def after(run: Run, state: Operand, gates: Callable[[], Any]) -> Operand:
    """A circuit without a label is qiln's own."""
    return final_state(run, record(run, ops.Circuit("", run.simulator), None, gates)[1], state)
