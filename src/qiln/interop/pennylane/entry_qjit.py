"""The entry point `qiln.qjit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qiln.api.jit import jit

__all__ = ["qjit"]


def qjit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """What `pennylane.qjit(fn, compiler="qiln", **options)` calls. The options are `jit`'s."""
    return jit(**options) if fn is None else jit(fn, **options)
