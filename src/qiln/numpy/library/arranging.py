"""Repeating, padding, splitting, joining, picking and placing."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from qiln.ir import CompileError
from qiln.numpy.library.grids import along, as_integers
from qiln.numpy.library.registry import stands_for
from qiln.trace.core import Unsupported


def at_axis(axis: int, key: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis + (key,)


def with_axis(a: Any, axis: Any) -> tuple[Any, int]:
    """The array and a non-negative axis. An axis of None means the flattened array."""
    a = np.asarray(a)
    return (a.flatten(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


@stands_for(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    reps = tuple(reps) if np.ndim(reps) else (reps,)
    array = np.array(A, ndmin=len(reps))
    pairs = list(zip((1,) * (array.ndim - len(reps)) + reps, array.shape, strict=True))
    # Put a broadcast axis before each axis, and then join each such pair.
    spread = np.broadcast_to(array[(None, slice(None)) * array.ndim], sum(pairs, ()))
    return spread.copy().reshape(tuple([count * size for count, size in pairs]))


@stands_for(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = with_axis(a, axis)
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if not np.ndim(repeats):
        if repeats < 0 and size:
            raise ValueError("negative dimensions are not allowed")
        repeats = max(repeats, 0)
        spread = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, size, repeats, *after))
        return spread.copy().reshape((*before, size * repeats, *after))
    counts = np.broadcast_to(as_integers(repeats), (size,))
    if np.any(counts < 0):
        raise ValueError("repeats may not contain negative values.")
    sources, end = np.empty(counts.sum(), np.int64), 0
    for k in range(size):
        for _ in range(counts[k]):
            sources[end] = k
            end += 1
    return a[at_axis(axis, sources)]


@stands_for(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = np.asarray(a)
    if axis is None:
        return _roll(a.flatten(), shift, 0).reshape(a.shape) if a.ndim > 1 else _roll(a, shift, 0)
    axes, shifts = (tuple(v) if np.ndim(v) else (v,) for v in (axis, shift))
    count = max(len(axes), len(shifts))
    for k, by in zip(axes * (count // len(axes)), shifts * (count // len(shifts)), strict=True):
        k = normalize_axis_index(k, a.ndim)
        cut = a.shape[k] - int(by) % max(a.shape[k], 1)
        rolled = np.empty_like(a)
        rolled[at_axis(k, slice(a.shape[k] - cut))] = a[at_axis(k, slice(cut, None))]
        rolled[at_axis(k, slice(a.shape[k] - cut, None))] = a[at_axis(k, slice(cut))]
        a = rolled
    return a


def _pairs(value: Any, rank: int) -> list[Any]:
    """A pair for each axis, from any of the short forms."""
    if not np.ndim(value):
        return [(value, value)] * rank
    rows = [value] if np.ndim(value) == 1 else list(value)
    return [(row[0], row[-1]) for row in rows] * (rank if len(rows) == 1 else 1)


def _padded_positions(positions: Any, size: Any, mode: str) -> Any:
    if mode == "edge":
        return np.clip(positions, 0, size - 1)
    if mode == "wrap":
        return positions % size
    # The array and its mirror image repeat. "reflect" does not repeat the two ends.
    period = max(2 * size - (2 if mode == "reflect" else 0), 1)
    turned = positions % period
    return np.where(turned < size, turned, period - turned - (mode == "symmetric"))


@stands_for(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    modes = "constant", "edge", "wrap", "reflect", "symmetric"
    if mode not in modes or isinstance(pad_width, dict):
        raise Unsupported
    array = np.asarray(array)
    widths = list(zip(array.shape, _pairs(pad_width, array.ndim), strict=True))
    for size, (before, after) in widths:
        if before < 0 or after < 0:
            raise ValueError("index can't contain negative values")
        if mode != "constant" and size == 0 and before + after:
            raise ValueError("can't extend an empty axis using modes other than 'constant'")
    shape = tuple([before + size + after for size, (before, after) in widths])
    result = np.empty(shape, array.dtype)
    inside = tuple([slice(before, before + size) for size, (before, _) in widths])
    result[inside] = array
    values = _pairs(constant_values, array.ndim)
    # Pad one axis at a time. Each covers the margins of the earlier ones, which fills the corners.
    for k, (size, (before, after)) in enumerate(widths):
        part = result[(slice(None),) * (k + 1) + inside[k + 1 :]]
        for side, (start, stop) in enumerate(((-before, 0), (size, size + after))):
            edge = at_axis(k, slice(before + start, before + stop))
            if mode == "constant":
                part[edge] = values[k][side]
            else:
                sources = _padded_positions(np.arange(start, stop), size, mode)
                part[edge] = part[at_axis(k, before + sources)]
    return result


@stands_for(np.flipud, first=(0,))
@stands_for(np.fliplr, first=(1,))
def _flip(axis: int, m: Any) -> Any:
    return np.flip(m, axis)


@stands_for(np.rot90)
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    first, second = normalize_axis_tuple(axes, np.ndim(m))
    if k % 4 == 1:
        return np.swapaxes(np.flip(m, second), first, second)
    if k % 4 == 3:
        return np.swapaxes(np.flip(m, first), first, second)
    return np.flip(m, (first, second)) if k % 4 else np.asarray(m)[...]


@stands_for(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    ary, axis = with_axis(ary, axis)
    if np.ndim(indices_or_sections):
        cuts = (0, *indices_or_sections, None)
    else:
        if indices_or_sections <= 0:
            raise ValueError("number sections must be larger than 0.")
        each, extra = divmod(ary.shape[axis], indices_or_sections)
        cuts = tuple([k * each + min(k, extra) for k in tuple(range(indices_or_sections + 1))])
    return [ary[at_axis(axis, slice(start, stop))] for start, stop in pairwise(cuts)]


@stands_for(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    if not np.ndim(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    return _array_split(ary, indices_or_sections, axis)


@stands_for(np.hsplit)
def _hsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return _split(ary, indices_or_sections, min(ary.ndim - 1, 1))


@stands_for(np.vsplit)
def _vsplit(ary: Any, indices_or_sections: Any) -> list[Any]:
    return _split(ary, indices_or_sections, 0 if ary.ndim > 1 else 2)


@stands_for(np.atleast_3d)
def _atleast_3d(ary: Any, /) -> Any:
    return ary if np.ndim(ary) > 2 else np.atleast_2d(ary)[..., None]


@stands_for(np.dstack)
def _dstack(tup: Any) -> Any:
    return np.concatenate([_atleast_3d(each) for each in tup], axis=2)


@stands_for("stack a list")
def _stack(items: Any) -> Any:
    if not items:
        raise ValueError("this list is empty, so its array would have another rank. Test for that")
    first = np.array(items[0])
    result = np.empty((len(items), *first.shape), first.dtype)
    for k, item in enumerate(items):
        if np.shape(item) != first.shape:
            raise ValueError("the items of the list have an inhomogeneous shape")
        result[k] = item
    return result


@stands_for("concatenate a list")
def _concatenate(items: Any, axis: Any, rank: int) -> Any:
    if not items:
        raise ValueError("need at least one array to concatenate")

    def rows(item: Any) -> Any:
        item = np.array(item, ndmin=rank)
        return item.flatten() if axis is None else np.moveaxis(item, axis, 0)

    first = rows(items[0])
    length = sum(len(rows(item)) for item in items)
    result, end = np.empty((length, *first.shape[1:]), first.dtype), 0
    for item in items:
        part = rows(item)
        if part.shape[1:] != first.shape[1:]:
            raise ValueError(
                "all the input array dimensions except for the concatenation axis must match"
            )
        result[end : end + len(part)] = part
        end += len(part)
    return np.moveaxis(result, 0, axis or 0)


@stands_for(np.block)
def _block(arrays: Any) -> Any:
    if not all(type(row) is list and not any(type(a) is list for a in row) for row in arrays):
        raise Unsupported
    rows = [np.concatenate([np.atleast_2d(a) for a in row], axis=-1) for row in arrays]
    return np.concatenate(rows, axis=-2)


@stands_for(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = with_axis(arr, axis)
    kept = np.ones(arr.shape[axis], bool)
    kept[list(obj) if isinstance(obj, tuple) else obj] = False
    return arr[at_axis(axis, kept)]


@stands_for(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = with_axis(arr, axis)
    if isinstance(obj, slice) or np.ndim(obj):
        raise Unsupported
    if not -arr.shape[axis] <= obj <= arr.shape[axis]:
        raise IndexError(
            f"index {obj} is out of bounds for axis {axis} with size {arr.shape[axis]}"
        )
    new = np.moveaxis(np.array(values, arr.dtype, ndmin=arr.ndim), 0, axis)
    new = np.broadcast_to(new, (*arr.shape[:axis], new.shape[axis], *arr.shape[axis + 1 :]))
    before, after = arr[at_axis(axis, slice(obj))], arr[at_axis(axis, slice(obj, None))]
    return np.concatenate([before, new, after], axis)


def _along_axis(shape: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    if np.ndim(indices) != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return tuple(
        [indices if k == axis else along(np.arange(n), k, len(shape)) for k, n in enumerate(shape)]
    )


@stands_for(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = with_axis(arr, axis)
    return arr[_along_axis(arr.shape, indices, axis)]


@stands_for(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    arr[_along_axis(arr.shape, indices, normalize_axis_index(axis, arr.ndim))] = values


@stands_for(np.put)
def _put(a: Any, ind: Any, v: Any) -> None:
    places, values = np.ravel(ind), np.ravel(v)
    if np.any((places >= a.size) | (places < -a.size)):
        raise IndexError(f"an index is out of bounds for axis 0 with size {a.size}")
    if len(values) and len(places):
        a[np.unravel_index(places % a.size, a.shape)] = values[np.arange(len(places)) % len(values)]


@stands_for(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    if np.size(mask) != a.size:
        raise ValueError("putmask: mask and data must be the same size")
    places, values = np.flatnonzero(mask), np.ravel(values)
    _put(a, places, values[places % len(values)])


def _pieces(key: Any) -> list[Any]:
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, str) for part in parts):
        raise CompileError("np.r_ and np.c_ cannot be compiled with a string. Use np.concatenate")
    parts = tuple([np.mgrid[part] if isinstance(part, slice) else part for part in parts])
    dtype = np.result_type(*[part if np.isscalar(part) else np.asarray(part) for part in parts])
    return [np.array(part, dtype, ndmin=1) for part in parts]


@stands_for(np.r_, field="subscript")
def _rows(key: Any) -> Any:
    return np.concatenate(_pieces(key))


@stands_for(np.c_, field="subscript")
def _columns(key: Any) -> Any:
    return np.concatenate([p if p.ndim > 1 else p[:, None] for p in _pieces(key)], axis=-1)


@stands_for(np.fromiter, always=True)
def _fromiter(iter: Any, dtype: Any) -> Any:
    return np.array([item for item in iter], dtype)  # noqa: C416


@stands_for(np.copyto)
def _copyto(dst: Any, src: Any, *, where: Any = True) -> None:
    dtype = np.result_type(src if np.isscalar(src) else np.asarray(src), dst)
    if not np.can_cast(dtype, dst.dtype, "same_kind"):
        raise TypeError(f"Cannot cast to {dst.dtype} according to the rule 'same_kind'")
    dst[...] = src if where is True else np.where(where, src, dst)


@stands_for(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2:
        raise Unsupported
    values, places = np.ravel(val), np.arange(min(a.shape))
    if len(values):
        a[places, places] = values[places % len(values)]


@stands_for(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    a, axis = with_axis(a, axis)
    return a[at_axis(axis, np.flatnonzero(condition))]


@stands_for(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    return _compress(condition, arr)


@stands_for(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = np.asarray(default).astype(np.result_type(*choicelist, default))
    # Go backwards, so that the first true condition wins.
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


@stands_for(np.choose)
def _choose(a: Any, choices: Any) -> Any:
    if not isinstance(choices, tuple | list):
        raise Unsupported
    if np.any((a < 0) | (a >= len(choices))):
        raise ValueError("invalid entry in choice array")
    return _select([a == k for k in tuple(range(len(choices)))], choices, choices[0])[()]
