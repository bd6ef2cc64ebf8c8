"""The entry point `qiln.qjit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from qiln.api.jit import jit
from qiln.plugin.internals import QJIT

__all__ = ["qjit"]


def qjit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    """What `pennylane.qjit(fn, compiler="qiln", **options)` calls. The options are `jit`'s."""
    make = jit(**options)

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = make(function)
        compiled.__class__ = QJIT
        return compiled

    return decorate if fn is None else decorate(fn)
