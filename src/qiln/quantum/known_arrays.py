"""Helpers for values that may be traced or known. Known arrays stay NumPy's, and cost no code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.api.lax import run
from qiln.ir import BOOL, INT64, Failure, Operand
from qiln.trace.calls import adopt
from qiln.trace.core import Array, Tracer, active, as_operand, current, dtype_of
from qiln.trace.numbers import require
from qiln.trace.values import Range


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
