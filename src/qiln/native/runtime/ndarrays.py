"""The ndarrays that compiled code shares with Python. None of this needs the GIL."""

from __future__ import annotations

from qiln.native.abi import ARRAY_WORDS, Word, c, stack
from qiln.native.runtime.boxes import object_in
from qiln.native.runtime.boxing import is_array, is_array_of, may_overlap
from qiln.native.runtime.buffers import (
    bytes_of,
    clone_on_threads,
    copy_elements,
    release,
    strides_of,
)


def home_in(box: Word, dtype: Word, rank: Word, flags: Word) -> Word:
    """The ndarray in the box, or 0 unless it has this dtype, this rank and all these flags."""
    home = object_in(box)
    return home if is_array_of(home, dtype, rank) and home.np_flags & flags == flags else 0


def describe(record: Word, array: Word) -> None:
    record.data, record.rank = array.np_data, array.np_rank
    record.itemsize = array.np_dtype.np_itemsize
    c.memcpy(record.shape, array.np_shape, 8 * record.rank)
    c.memcpy(strides_of(record), array.np_strides, 8 * record.rank)


def homes_overlap(first: Word, second: Word) -> Word:
    a, b = stack(ARRAY_WORDS + 2 * first.np_rank), stack(ARRAY_WORDS + 2 * second.np_rank)
    describe(a, first)
    describe(b, second)
    return may_overlap(a, b)


def probe(boxes: Word, dtype: Word, count: Word, rank: Word, flags: Word) -> Word:
    """Whether the first box has such a home, apart from the others. Leaves its shape in `boxes`."""
    home = home_in(boxes[0], dtype, rank, flags)
    for k in range(count - 1):
        other = object_in(boxes[k + 1])
        if home and is_array(other) and homes_overlap(home, other):
            home = 0
    for k in range(rank):
        boxes[k] = home.np_shape[k] if home else 0
    return home != 0


def coincide(a: Word, b: Word) -> Word:
    """Whether two arrays of one shape are the same elements, in the same order."""
    for k in range(a.rank):
        if a.shape[k] > 1 and strides_of(a)[k] != strides_of(b)[k]:
            return 0
    return a.data == b.data and a.itemsize == b.itemsize


def disturbs(target: Word, read: Word, is_in_step: Word) -> Word:
    """A read `is_in_step` if each of its elements is read only for the target's at that index."""
    return may_overlap(target, read) and not (is_in_step and coincide(target, read))


def store_array(context: Word, window: Word, value: Word) -> Word:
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
