"""Compares the values of two paths: whether they are the same, and whether they can be joined."""

from __future__ import annotations

from collections import deque
from types import MethodType
from typing import Any

import numpy as np

from qiln.ir import INT64, tree
from qiln.trace.core import Array, Method, RunTime, Scalar, as_size, is_number, wrap
from qiln.trace.numbers import Mixed
from qiln.trace.values.iterables import Range
from qiln.trace.values.journal import Maybe
from qiln.trace.values.lists import RunTimeList
from qiln.trace.values.unions import Choice

PLAIN = (str, bytes, range, frozenset, type(None), np.dtype)
"""Immutable types whose instances are compared by value."""


def components(value: Any) -> tuple[Any, ...] | None:
    """The parts of an immutable compound value, or None for any other."""
    if isinstance(value, slice | Range):
        return value.start, value.stop, value.step
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, Method):
        return value.parts[0], value.__self__
    if isinstance(value, Choice):
        return Scalar(value.index, weak=True), *value.items
    if isinstance(value, Mixed):
        return str((value.kinds, value.bounds)), *map(wrap, value.flags), *value.payloads.values()
    if isinstance(value, Maybe):
        return Scalar(value.bound, weak=True), value.value
    return value if isinstance(value, tuple) else None


def is_atomic(value: Any) -> bool:
    """Whether a join treats it as one compile-time object, and does not take it apart."""
    is_container = isinstance(value, (tuple, list, *tree.DICTS))
    is_traced = isinstance(value, RunTime) and not isinstance(value, Method | Range)
    return not (is_number(value) or is_container or is_traced)


def structure(value: Any) -> Any:
    """Equal for values that can share one member of a union."""
    if is_number(value):
        return "number"
    if isinstance(value, Array):
        return value.dtype, len(value.extents), type(value)
    if type(value) in (list, deque, RunTimeList):
        return "list"
    items = tree.children(value)
    return None if items is None else (type(value), *items)


def identity(value: Any) -> Any:
    """Equal for values that cannot be told apart."""
    if isinstance(value, Scalar) and not isinstance(value, Mixed):
        # Ints compare as canonical polynomials, so that `n + n` is `2 * n`.
        return value.weak, as_size(value) if value.dtype == INT64 else value.content
    if isinstance(value, Array):
        window = value.position, value.extents, value.flattened
        return value.storage.serial, *window, value.read_only, type(value)
    if (parts := components(value)) is not None:
        return type(value), *map(identity, parts)
    if is_number(value):
        # `repr` tells 0.0 from -0.0, and makes NaN equal to itself.
        return type(value), repr(value)
    return (type(value), value) if isinstance(value, PLAIN) else id(value)
