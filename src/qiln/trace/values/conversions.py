"""Converts one of Python's objects to a native value, where the program fixes its type.

A condition needs a bool, an index an int, and a store the array's dtype. Each function here emits
the call into Python that converts an `Object` in that way. The private ones run in that call.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import FLOAT64, CompileError, DType, tree
from qiln.trace.core import Array, Storage, Tracer, current, integer, wrap
from qiln.trace.values.python_access import Python
from qiln.trace.values.python_objects import Object

_END = object()


def index(value: Any) -> Any:
    if not isinstance(value, Object):
        return value
    return current()[Python].operate("an index", operator.index, [value], int, copies=True)


def truth(value: Any) -> Any:
    if not isinstance(value, Object):
        return value
    return current()[Python].operate("a condition", bool, [value], bool, copies=True)


def _converted(
    label: str, function: Callable[..., Any], like: Any, dtype: DType, *values: Any
) -> Any:
    """Emits `function(shape, dtype, *values)`, which gives an array with the shape of `like`."""
    trace, shape = current(), like.extents if isinstance(like, Tracer) else ()
    given = [tuple(map(integer, shape)), dtype, *values]
    made = trace[Python].operate(label, function, given, (dtype, len(shape)), copies=True)
    return wrap(ops.cast(trace, made.read(), shape)) if shape else made


def _as_array(shape: tuple[int, ...], dtype: DType, value: Any) -> Any:
    array = np.empty(shape, dtype)
    array[...] = value
    return array


def _as_element(shape: tuple[()], dtype: DType, value: Any) -> Any:
    # The common case needs no array.
    if type(value) is float and dtype is FLOAT64:
        return value
    array = np.empty(1, dtype)
    array[0] = value
    return array[0]


def stored(value: Any, target: Any) -> Any:
    """What assigning the object to this element or part of an array would put there."""
    function = _as_array if target.extents else _as_element
    return _converted("a store into an array", function, target, target.dtype, value)


def _updated(_: Any, __: Any, function: Callable[..., Any], array: np.ndarray, value: Any) -> Any:
    if function(array, value) is not array:
        raise CompileError(f"a {type(value).__name__} has taken over an update of an array")
    return array if array.ndim else array[()]


def update(function: Callable[..., Any], array: Array, value: Any) -> Array:
    """`array += value` and the like."""
    label = "an update of an array"
    array[...] = _converted(label, _updated, array, array.dtype, function, array, value)
    return array


def _real(shape: tuple[int, ...], dtype: DType, value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind in "biuf" and array.ndim <= len(shape):
        return np.broadcast_to(array.astype(dtype), shape)[()]
    raise CompileError(
        f"a derivative or a circuit uses a {type(value).__name__} that Python made at run time, "
        "and must know its type while compiling. Convert it with float() or complex(), or store it "
        "in an array"
    )


def real(value: Any, like: Any = None) -> Any:
    """Converts an object that a derivative or a gate needs to floats, in the shape of `like`."""
    made = _converted("a conversion to float", _real, like, FLOAT64, value)
    if isinstance(made, Array):
        narrow = like.dtype.kind == "f" and like.dtype != FLOAT64
        return Array(Storage(ops.convert(current(), made.read(), like.dtype))) if narrow else made
    return wrap(made.read(), weak=True)


def for_gate(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Converts the objects among a gate's arguments: to ints if named as wires, else to floats."""
    if not current()[Python].count:
        return args, kwargs

    def converted(name: str, value: Any) -> Any:
        convert = index if "wire" in name or name == "control" else real
        if not any(isinstance(leaf, Object) for leaf in tree.leaves(value)):
            return value
        return tree.map_leaves(lambda x: convert(x) if isinstance(x, Object) else x, value)

    return [converted("", value) for value in args], {k: converted(k, v) for k, v in kwargs.items()}


def _unpacked(value: Any, before: int, after: int | None) -> list[Any]:
    """Unpacks as Python does. `after` counts the targets that follow a starred one, if any."""
    items = list(value if after is not None else itertools.islice(value, before + 1))
    if len(items) < (least := before + (after or 0)):
        expected = least if after is None else f"at least {least}"
        raise ValueError(f"not enough values to unpack (expected {expected}, got {len(items)})")
    if after is None:
        if len(items) > before:
            raise ValueError(f"too many values to unpack (expected {before})")
        return items
    stop = len(items) - after
    return [*items[:before], items[before:stop], *items[stop:]]


def unpack(value: Any, count: int, star: int | None) -> list[Any]:
    """The values for `count` targets, of which the one at `star` is starred."""
    counts = (count, None) if star is None else (star, count - star - 1)
    python = current()[Python]
    return list(python.operate("unpacking", _unpacked, [value, *counts], [object] * count))


def _next(iterator: Iterator[Any]) -> tuple[bool, Any]:
    item = next(iterator, _END)
    return item is not _END, item


def advance(iterator: Object) -> tuple[Any, Any]:
    """Whether there is a next item, and that item."""
    more, item = current()[Python].operate("iteration", _next, [iterator], [bool, object])
    return more, item
