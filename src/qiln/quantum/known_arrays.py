"""Arrays that stay NumPy's own while their values are known, so that constants cost no code."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln import ops
from qiln.api.lax import run
from qiln.ir import BOOL, INT64, Failure
from qiln.trace.calls import adopt
from qiln.trace.core import Array, Tracer, active, as_operand, current, dtype_of
from qiln.trace.numbers import require


def known(value: Any) -> Any:
    """A traced array that is a literal, as that literal."""
    if isinstance(value, Array):
        node = current().definitions.get(value.read())  # type: ignore[arg-type]
        if node is not None and isinstance(node.op, ops.Constant):
            return node.op.data
    return value


def array(value: Any, dtype: Any = None) -> Any:
    found = known(run(np.asarray, traced(value)))
    return found if dtype is None or found.dtype == dtype else found.astype(dtype)


def traced(value: Any) -> Any:
    """A tree as the trace holds it, if there is one."""
    return value if active.get() is None else adopt(value)


def length(value: Any) -> Any:
    return value.shape[0]


def insist(condition: Any, error: type[Exception], message: str, *values: Any) -> None:
    """Raise, now or at run time, unless the condition holds. `{0}` is the first value."""
    if not isinstance(condition, Tracer) and not any(isinstance(v, Tracer) for v in values):
        if not condition:
            raise error(message.format(*values))
        return
    shown = [as_operand(value, dtype_of(value)) for value in values]
    require(as_operand(condition, BOOL), Failure(error, message), shown)


def literal(text: object) -> str:
    """For a message whose braces stand for values."""
    return str(text).replace("{", "{{").replace("}", "}}")


def first_bit(mask: Any) -> Any:
    return np.log2(np.maximum(mask & -mask, 1)).astype(INT64)
