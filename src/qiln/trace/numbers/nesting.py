"""Walks the tuples, lists, dicts and slices among a call's arguments, to find or replace unions.

Unlike `ir.tree`, it enters slices but not dataclasses, and keeps a container that has not changed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qiln.ir import tree


def direct_parts(value: Any) -> Sequence[Any]:
    if type(value) is slice:
        return value.start, value.stop, value.step
    if type(value) in tree.DICTS:
        return list(value.values())
    return value if type(value) is list or isinstance(value, tuple) else ()


def with_parts(value: Any, parts: Sequence[Any]) -> Any:
    """The container with other parts. If none differs it is the same object, so aliases survive."""
    if all(new is old for new, old in zip(parts, direct_parts(value), strict=True)):
        return value
    return slice(*parts) if type(value) is slice else tree.assemble(type(value), list(value), parts)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    parts = direct_parts(value)
    return with_parts(value, [mapped(function, p) for p in parts]) if parts else function(value)


def leaves_of(value: Any) -> list[Any]:
    parts = direct_parts(value)
    return [leaf for part in parts for leaf in leaves_of(part)] if parts else [value]
