"""Parameter broadcasting: a gate's parameter with an extra first axis makes a batch of circuits.

The circuit runs in a loop over the batch, in which each such gate takes its own row. The loop needs
its size before it starts, but only a gate shows it. So the circuit is first traced up to that gate,
and that trace is thrown away.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from qiln.api.core import values_in, with_values
from qiln.api.lax import Stacking, common_size, row_of
from qiln.ir import TRUE, Block, Size
from qiln.quantum.devices import RowPicker
from qiln.quantum.known_arrays import traced
from qiln.quantum.measurements import map_measurements
from qiln.quantum.readout import Counts, Tally, result_of
from qiln.trace.control import flow
from qiln.trace.core import Array, Provenance, Scope, Signal, current, integer

MISMATCH = "batches of {0} and {1} parameters cannot be broadcast"


class _Sized(Signal):
    """Carries the size of the batch out of the circuit."""


def _batch_size(run: Callable[[RowPicker], Any]) -> Size | None:
    """None if the circuit raises an error before it reaches a batch."""
    trace = current()
    # It is traced as the arm of a branch, whose effects are undone, and which is never emitted.
    scope, location = Scope(trace.scope, Block(trace.scope.block), selector=TRUE), trace.location

    def stop(batch: Array) -> NoReturn:
        if not trace[Provenance].is_older(batch.extents[0], scope):
            trace.refuse(
                "the size of this batch of parameters is found only as the circuit runs. "
                "Compute the batch outside the QNode, and pass it in"
            )
        raise _Sized(batch.extents[0])

    try:
        flow.run_in(scope, partial(run, stop))
    except _Sized as signal:
        trace.location = location
        return signal.args[0]  # type: ignore[no-any-return]
    return None


def broadcast(run: Callable[[RowPicker], Any]) -> Any:
    """The results of `run` for each row of the batch, stacked."""
    size = _batch_size(run)
    count = Size.of(1) if size is None else size

    def row(counter: Size, batch: Array) -> Any:
        common_size([count, batch.extents[0]], MISMATCH)
        return row_of(batch, counter)

    return stack_circuits(count, lambda counter: run(partial(row, counter)))


def stack_circuits(count: Size, body: Callable[[Size], Any]) -> Any:
    """Stack what a circuit gives for each row. As in PennyLane, counts become a list of dicts."""

    def with_tallies(counter: Size) -> Any:
        return map_measurements(lambda x: x.tally if isinstance(x, Counts) else x, body(counter))

    def listed(leaf: Any) -> Any:
        if not isinstance(leaf, Tally):
            return leaf
        rows = range(operator.index(integer(count)))
        tallies = (with_values(leaf, (each[k] for each in values_in(leaf, ""))) for k in rows)
        return traced(list(map(result_of, tallies)))

    return map_measurements(
        listed, Stacking(count, with_tallies, {}, batched=True).stacked(), Tally
    )
