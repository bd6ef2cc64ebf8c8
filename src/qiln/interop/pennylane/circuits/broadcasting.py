"""PennyLane's parameter broadcasting: a parameter with an extra axis makes a batch of circuits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import pennylane as qml

from qiln.api.lax import common_size, row_of
from qiln.interop.pennylane.circuits.applying import batched, decomposition_of
from qiln.interop.pennylane.core import from_pennylane, session
from qiln.ir import Size
from qiln.quantum import MISMATCH, stack_circuits
from qiln.trace.core import holds_tracer


def with_batch_exposed(op: Any) -> list[Any]:
    """The operator, or its parts if only they show that it has a batch, as Trotter steps do."""
    has_arrays = any(map(qml.math.ndim, op.data)) or holds_tracer(op.hyperparameters)
    if any(batched(op)) or not has_arrays or (parts := decomposition_of(op)) is None:
        return [op]
    found = [each for part in parts for each in with_batch_exposed(part)]
    return found if any(any(batched(each)) for each in found) else [op]


def _has_evolution(op: Any) -> bool:
    inner = [op.base] if isinstance(op, qml.ops.SymbolicOp) else getattr(op, "operands", ())
    return isinstance(op, qml.ops.Evolution) or any(map(_has_evolution, inner))


def _rebound(op: Any, data: Sequence[Any]) -> Any:
    """PennyLane cannot bind an evolution, whose data leave out those of its generator."""
    if not _has_evolution(op):
        return qml.ops.functions.bind_new_parameters(op, data)
    other = copy.copy(op)
    other.data = tuple(data)
    return other


def broadcast(operations: Sequence[Any], run: Callable[[Sequence[Any]], Any]) -> Any:
    """What `run` gives for the operators, stacked over their batch if they have one."""
    with session().control(True):
        flags = list(map(batched, operations))
    # The batched parameters, by the number of the operator and that of the parameter.
    arrays = {
        (k, j): from_pennylane(op.data[j])
        for k, op in enumerate(operations)
        for j, flag in enumerate(flags[k])
        if flag
    }
    if not arrays:
        return run(operations)
    count = common_size([each.extents[0] for each in arrays.values()], MISMATCH)

    def one(counter: Size) -> Any:
        rows = list(operations)
        for k in dict.fromkeys(k for k, _ in arrays):
            data = [
                row_of(arrays[k, j], counter) if flag else rows[k].data[j]
                for j, flag in enumerate(flags[k])
            ]
            with session().control(True):
                rows[k] = _rebound(rows[k], data)
        return run(rows)

    return stack_circuits(count, one)
