"""Helpers for values that may be traced or known. Known arrays stay NumPy's, and cost no code."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.lax import run
from qiln.ir import BOOL, INT64, Effect, Evaluation, Failure, Node, Operand, Region, Type, Var
from qiln.trace.calls import adopt
from qiln.trace.core import Array, Tracer, active, as_operand, current, dtype_of
from qiln.trace.numbers import require
from qiln.trace.values import Range

_MOST_BOOLS = 8


def known(value: Any) -> Any:
    """The NumPy array behind a traced constant. Any other value is returned as it is."""
    if isinstance(value, Array):
        node = current().definitions.get(value.read())  # type: ignore[arg-type]
        if node is not None and isinstance(node.op, ops.Constant):
            return node.op.data
    return value


def array(value: Any, dtype: Any = None) -> Any:
    found = known(run(np.asarray, traced(value)))
    return found if dtype is None or found.dtype == dtype else found.astype(dtype)


def traced(value: Any) -> Any:
    """The tree with traced arrays in place of NumPy's. Outside a trace it stays as it is."""
    return value if active.get() is None else adopt(value)


def indices(count: Any) -> Any:
    """The vector 0, 1, ..., up to a count that may be a run-time value."""
    return array(Range(0, count, 1) if isinstance(count, Tracer) else range(count), INT64)


def operands_of(values: Sequence[Any], dtype: Any) -> list[Operand]:
    return [as_operand(traced(value), dtype) for value in values]


def length(value: Any) -> Any:
    """`len`, which may be a run-time value."""
    return len(value) if isinstance(value, list) else value.shape[0]


def insist(condition: Any, error: type[Exception], message: str, *values: Any) -> None:
    """Raise, now or at run time, unless the condition holds. `{0}` is the first value."""
    if not isinstance(condition, Tracer) and not any(isinstance(v, Tracer) for v in values):
        if not condition:
            raise error(message.format(*values))
        return
    shown = [as_operand(value, dtype_of(value)) for value in values]
    require(as_operand(condition, BOOL), Failure(error, message), shown)


def first_bit(mask: Any) -> Any:
    """The position of the lowest bit that is set, or 0 if none is."""
    return np.log2(np.maximum(mask & -mask, 1)).astype(INT64)


def possible_values(number: Tracer) -> list[int] | None:
    """All the values of an integer that is computed from a few bools. None for any other."""
    trace, result = current(), as_operand(number, INT64)
    bools, nodes, todo = set[Var](), set[Node](), [result]
    while todo:
        if not isinstance(var := todo.pop(), Var):
            continue
        node = trace.definitions.get(var)
        # A function of bools is followed, since it may not take both values independently.
        is_derived = node is not None and all(each.dtype == BOOL for each in node.uses)
        is_pure = node is not None and not node.effects & ~Effect.RAISES
        if var.type == Type(BOOL) and not (is_derived and is_pure):
            bools.add(var)
        elif node is None or not is_pure:
            return None
        elif node not in nodes:
            nodes.add(node)
            todo += node.uses
    if len(bools) > _MOST_BOOLS:
        return None
    region = Region(list(bools), sorted(nodes, key=trace.positions.__getitem__), [result])
    cases = itertools.product((np.False_, np.True_), repeat=len(bools))
    return sorted({int(Evaluation().run(region, case)[0]) for case in cases})
