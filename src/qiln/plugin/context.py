"""The entry points `qiln.context` and `qiln.qjit`.

PennyLane loads the first for each `adjoint` or `cond` in any program, so it stays light.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qiln.api.jit import jit
from qiln.trace import active

__all__ = ["is_tracing", "qjit"]


def is_tracing() -> bool:
    """False while PennyLane's own code runs, whose branches for compilers import JAX."""
    trace = active.get()
    return trace is not None and trace.guest is not None and not trace.guest.has_control


def qjit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """What `pennylane.qjit(fn, compiler="qiln", **options)` calls. The options are `jit`'s."""
    return jit(**options) if fn is None else jit(fn, **options)
