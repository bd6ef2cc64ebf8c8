"""Functions that join arrays into a new one."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import INT64, Failure
from qiln.numpy.base import as_array, new_array, one_axis, require_equal, value_of
from qiln.numpy.functions.shapes import at_least, expand_dims, flat_copy, moveaxis, transpose
from qiln.trace import core
from qiln.trace.core import Array, Unsupported, as_operand, current, implements, native_form
from qiln.trace.values import RunTimeList


@implements(np.concatenate)
def concatenate(arrays: Any, /, axis: Any = 0, *, dtype: Any = None) -> Array:
    if isinstance(arrays, RunTimeList) and dtype is None:
        return as_array(native_form("concatenate a list")(arrays, axis, 0))
    trace, values = current(), list(map(value_of, arrays))
    if axis is None and dtype is None and any(map(core.is_weak, values)):
        dtype = core.common_dtype(*values)  # Python's numbers give way, as they do in a ufunc.
        if dtype.kind in "iu" and dtype != INT64:
            raise Unsupported  # Whether an int that does not fit wraps depends on NumPy's version.
        values = [as_array(value, dtype) if core.is_weak(value) else value for value in values]
    parts = list(map(as_array, values))
    if not parts:
        raise ValueError("need at least one array to concatenate")
    if axis is None:
        parts, axis = list(map(flat_copy, parts)), 0
    first = parts[0].extents
    if not first:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    if any(len(part.extents) != len(first) for part in parts):
        raise ValueError("all the input arrays must have same number of dimensions")
    axis = one_axis(axis, len(first))
    dtype = core.supported(
        np.result_type(*(part.dtype for part in parts)) if dtype is None else dtype
    )
    pieces = []
    for number, part in enumerate(parts):
        if not np.can_cast(part.dtype, dtype, "same_kind"):
            raise TypeError(f"Cannot cast array data from {part.dtype!r} to {dtype!r}")
        for k, pair in enumerate(zip(first, part.extents, strict=True)):
            message = (
                "all the input array dimensions except for the concatenation axis must match "
                f"exactly, but along dimension {k}, the array at index 0 has size {{0}} and the "
                f"array at index {number} has size {{1}}"
            )
            if k != axis:
                require_equal([pair], Failure(ValueError, message), pair)
        shape = (*first[:axis], part.extents[axis], *first[axis + 1 :])
        pieces.append(ops.cast(trace, as_operand(part, dtype), shape))
    joined = ops.concatenate(trace, pieces, axis)
    return as_array(core.laid_like(joined, *parts, rule=partial(_joined_samples, axis)))


def _joined_samples(axis: int, *samples: np.ndarray) -> np.ndarray:
    """Concatenate samples, cut to their shortest in the other axes, which agree at run time."""
    shortest = np.min([each.shape for each in samples], 0)
    key = tuple(slice(None if k == axis else n) for k, n in enumerate(shortest))
    return np.concatenate([each[key] for each in samples], axis)


@implements(np.stack)
def _stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Array:
    if isinstance(arrays, RunTimeList | Array) and dtype is None:
        rows = as_array(arrays)
        stacked = moveaxis(rows, 0, axis).read()
        return as_array(core.laid_like(stacked, rows, rule=partial(np.stack, axis=axis)))
    return concatenate([expand_dims(part, axis) for part in arrays], axis, dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any) -> Array:
    if isinstance(tup, RunTimeList):
        return as_array(native_form("concatenate a list")(tup, 0, 2))
    return concatenate([at_least(2, part) for part in tup])


@implements(np.hstack)
def _hstack(tup: Any) -> Array:
    if isinstance(tup, RunTimeList) and tup.fields:
        axis = 1 if len(tup.fields[0].shape or ()) > 1 else 0
        return as_array(native_form("concatenate a list")(tup, axis, 1))
    parts = [at_least(1, part) for part in tup]
    return concatenate(parts, 1 if parts and len(parts[0].extents) > 1 else 0)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Array:
    if isinstance(tup, RunTimeList) and tup.fields and len(tup.fields[0].shape or ()) < 2:
        return new_array(transpose(_vstack(tup)).read())
    parts = [as_array(part) for part in tup]
    return concatenate([p if p.extents[1:] else transpose(at_least(2, p)) for p in parts], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Array:
    return concatenate([as_array(arr), as_array(values)], axis)
