"""The collectives that move values between the elements of a batch.

>>> rotate = lambda x: qiln.lax.ppermute(x, "batch", [(0, 1), (1, 2), (2, 0)])
>>> print(qiln.vmap(rotate, axis_name="batch")(np.array([1, 2, 3])))
[3 1 2]

Each element gathers or sums the whole batch, and takes its own part of that. The functions that
take those parts are interpreted like the user's code, so sizes and `perm` may be run-time values.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from qiln.api import core
from qiln.api.core import Function
from qiln.api.vmap.collectives import all_gather, axis_index, axis_size, psum
from qiln.trace.calls import aware
from qiln.trace.core import current


def _interpreted(function: Function, *args: Any) -> Any:
    return current().upcalls.interpret(function, args, {})


def _each(function: Function, structure: Any, *args: Any) -> Any:
    arrays = (core.fresh(core.operand_of(v), array=True) for v in core.value_leaves(structure))
    return core.with_values(structure, [_interpreted(function, each, *args) for each in arrays])


def _sources_of_pairs(perm: Any, count: int) -> Any:
    """For each element, the one that sends to it, or -1."""
    sources = np.full(count, -1)
    for source, target in perm:
        if not (0 <= source < count and 0 <= target < count):
            raise ValueError(f"ppermute got the pair ({source}, {target}) for a batch of {count}")
        sources[target] = source
    return sources


def _sources_in_order(perm: Any, count: int) -> Any:
    sources = np.array(perm, np.int64)
    if len(sources) != count or np.any(np.sort(sources) != np.arange(len(sources))):
        raise ValueError(f"the perm of pshuffle is no permutation of a batch of {count}")
    return sources


def _one_source(source: int, count: int) -> Any:
    if count and not 0 <= source < count:
        raise ValueError(f"pbroadcast got the source {source} for a batch of {count}")
    return np.full(count, source)


def _received(gathered: Any, sources: Any, position: int) -> Any:
    source = sources[position]
    return np.where(source < 0, np.zeros((), gathered.dtype), gathered[source])[()]


def _sent(x: Any, axis_name: Any, find_sources: Function, description: Any) -> Any:
    gathered = all_gather(x, axis_name)
    sources = _interpreted(find_sources, description, axis_size(axis_name))
    return _each(_received, gathered, sources, axis_index(axis_name))


@aware
def ppermute(x: Any, axis_name: Any, perm: Any) -> Any:
    """Sends values along the pairs `(source, target)`. An element that gets none gets zeros."""
    return _sent(x, axis_name, _sources_of_pairs, perm)


@aware
def pshuffle(x: Any, axis_name: Any, perm: Any) -> Any:
    """Gives element `i` of the batch the value of element `perm[i]`."""
    return _sent(x, axis_name, _sources_in_order, perm)


@aware
def pbroadcast(x: Any, axis_name: Any, source: int) -> Any:
    """Gives each element of the batch the value of the element `source`."""
    return _sent(x, axis_name, _one_source, source)


def _part(array: Any, axis: int, count: int, position: int, tiled: bool) -> Any:
    """One of `count` equal parts along the axis. Unless `tiled`, that is one row."""
    size = array.shape[axis]
    width = size // max(count, 1) if tiled else 1
    if count and width * count != size:
        raise ValueError(f"an axis of size {size} cannot be split over a batch of {count}")
    if tiled:
        return np.take(array, position * width + np.arange(width), axis)
    return np.take(array, position, axis)


def _parts(structure: Any, axis_name: Any, axis: int, tiled: bool, front: int = 0) -> Any:
    """Each array's part for this element. `axis` does not count the `front` first axes."""
    count, position = axis_size(axis_name), axis_index(axis_name)

    def part(value: Any) -> Any:
        own = front + normalize_axis_index(axis, core.rank(value) - front)
        return _each(_part, value, own, count, position, tiled)

    return core.with_values(structure, list(map(part, core.value_leaves(structure))))


@aware
def psum_scatter(
    x: Any,
    axis_name: Any,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: None = None,
    tiled: bool = False,
) -> Any:
    """Splits the batch's sum along an axis, and gives each element a row, or if `tiled` a slice."""
    total = psum(x, axis_name, axis_index_groups=axis_index_groups)
    return _parts(total, axis_name, scatter_dimension, tiled)


@aware
def all_to_all(
    x: Any,
    axis_name: Any,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: None = None,
    tiled: bool = False,
) -> Any:
    """Each element sends a part of `split_axis` to each, and stacks or joins the parts it gets."""

    def joined(parts: Any) -> Any:
        axis = normalize_axis_index(concat_axis, core.rank(parts) - tiled)
        moved = np.moveaxis(parts, 0, axis)
        if not tiled:
            return moved
        shape = moved.shape
        return moved.reshape((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    gathered = all_gather(x, axis_name, axis_index_groups=axis_index_groups)
    parts = _parts(gathered, axis_name, split_axis, tiled, front=1)
    return core.with_values(parts, list(map(joined, core.value_leaves(parts))))


@aware
def pswapaxes(x: Any, axis_name: Any, axis: int, *, axis_index_groups: None = None) -> Any:
    """Swaps the batch with an axis of each value."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)
