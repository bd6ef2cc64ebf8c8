"""The ndarrays that compiled code shares with Python. None of this needs the GIL."""

from __future__ import annotations

from qiln.native.abi import Array, NdArray, NumpyDtype, Word
from qiln.native.language import NULL, new
from qiln.native.runtime.boxes import object_in
from qiln.native.runtime.boxing import describe, is_array, is_array_of, may_overlap
from qiln.native.runtime.buffers import bytes_of, clone_on_threads, copy_elements, strides_of
from qiln.native.runtime.contexts import Box, Context, release


def ndarray_in(box: Box, dtype: NumpyDtype, rank: Word, flags: Word) -> NdArray:
    """The ndarray in the box, or NULL unless it has this dtype, this rank and all these flags."""
    array: NdArray = object_in(box)
    return array if is_array_of(array, dtype, rank) and array.flags & flags == flags else NULL


def ndarrays_overlap(first: NdArray, second: NdArray) -> Word:
    a, b = new(Array, 2 * first.rank), new(Array, 2 * second.rank)
    describe(a, first)
    describe(b, second)
    return may_overlap(a, b)


def probe(boxes: Word, dtype: NumpyDtype, count: Word, rank: Word, flags: Word) -> Word:
    """Whether the first box has such an ndarray, and no other box has one that overlaps it.

    The array's shape is written over the list of boxes.
    """
    array = ndarray_in(boxes[0], dtype, rank, flags)
    for k in range(count - 1):
        other = object_in(boxes[k + 1])
        if array and is_array(other) and ndarrays_overlap(array, other):
            array = NULL
    for k in range(rank):
        boxes[k] = array.shape[k] if array else 0
    return array != 0


def coincide(a: Array, b: Array) -> Word:
    """Whether two arrays of one shape are the same elements, in the same order."""
    for k in range(a.rank):
        if a.shape[k] > 1 and strides_of(a)[k] != strides_of(b)[k]:
            return 0
    return a.data == b.data and a.itemsize == b.itemsize


def clobbers(target: Array, read: Array, is_elementwise: Word) -> Word:
    """Whether writing the target may change what is read.

    A read `is_elementwise` if each of its elements is read only for the target's at that index.
    """
    return may_overlap(target, read) and not (is_elementwise and coincide(target, read))


def store_array(context: Context, window: Array, value: Array) -> Word:
    """Copy the value into the window, which it may overlap. Tells whether that worked."""
    if not bytes_of(value) or coincide(window, value):
        return 1
    is_staged = may_overlap(window, value)
    if is_staged and not clone_on_threads(context, value):
        return 0
    worked = copy_elements(window.data, strides_of(window), value, 1)
    if is_staged:
        release(context, value.buffer)
    return worked
