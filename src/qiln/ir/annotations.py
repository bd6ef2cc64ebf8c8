"""Handles the annotations of users' functions without evaluating them.

Since Python 3.14, annotations are evaluated on first use and may name things that do not exist.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, which leaves deferred annotations as text."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def with_readable_annotations(function: FunctionType) -> FunctionType:
    """The function, or else a copy with its annotations as text if they cannot be evaluated."""
    if sys.version_info >= (3, 14):
        try:
            get_annotations(function)
        except Exception:
            copy = FunctionType(
                function.__code__, function.__globals__, closure=function.__closure__
            )
            for name in ("name", "qualname", "module", "doc", "dict", "defaults", "kwdefaults"):
                setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
            copy.__annotations__ = get_annotations(function, format=Format.STRING)
            return copy
    return function


class _Forwarded:
    """A descriptor: the class keeps its annotations, and an instance has its function's."""

    def __init__(self, of_class: dict[str, Any]) -> None:
        self.of_class = of_class

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self.of_class if wrapper is None else wrapper.__wrapped__.__annotations__


def forward_annotations(wrappers: type) -> None:
    """Give the class's instances the `__annotations__` of their `__wrapped__` function.

    `functools.update_wrapper` now hands on only `__annotate__`, which only real functions call.
    """
    if sys.version_info >= (3, 14):
        wrappers.__annotations__ = _Forwarded(wrappers.__annotations__)
