"""Views that show an element more than once: broadcasts and sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qiln.ir import Failure, identity_index
from qiln.numpy import base
from qiln.numpy.base import as_array, new_shape, several_axes
from qiln.trace.core import Array, Storage, View, current, implements, refuse_views, standing_for
from qiln.trace.numbers import compare_sizes, require


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Array:
    array, target = as_array(array), new_shape(shape)
    if len(array.extents) > len(target):
        raise ValueError("input operand has more dimensions than allowed by the axis remapping")
    base.require_broadcasts(array.extents, target)
    view = base.stretched(array, target)
    view.read_only = True
    return view


def _broadcast_for_writing(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return np.broadcast_arrays(array, np.broadcast_to(0, shape))[0]


@implements(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> tuple[Array, ...]:
    """NumPy lets these views be written. Compiled code cannot, so it refuses such a write."""
    arrays, facts = list(map(as_array, args)), current().facts
    shape = base.broadcast_shape([array.extents for array in arrays])

    def broadcast(array: Array) -> Array:
        if len(array.extents) == len(shape) and all(map(facts.equal, array.extents, shape)):
            return array
        storage = Storage(base.stretched(array, shape).read(), ordered=False)
        message = "a write to a broadcast array cannot be compiled. Call .copy() on it"
        storage.sealed = partial(refuse_views, message, storage)
        return standing_for(storage, View(array, _broadcast_for_writing, (shape,)))

    return tuple(map(broadcast, arrays))


@implements(sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    array, widths = as_array(x), new_shape(window_shape)
    rank = len(array.extents)
    index, shape = list(identity_index(rank)), list(array.extents)
    steps = identity_index(rank + len(widths))[rank:]
    for k, width, step in zip(several_axes(axis, rank), widths, steps, strict=True):
        too_wide = Failure(ValueError, "window shape cannot be larger than input array shape")
        require(compare_sizes("less_equal", width, shape[k]), too_wide)
        # Each window is a new last axis, whose position adds to the index along axis `k`.
        index[k], shape[k] = index[k] + step, shape[k] - width + 1
        current().facts.assume_extent(shape[k])
    view = array.window(tuple(index), (*shape, *widths))
    view.read_only = True
    return view
