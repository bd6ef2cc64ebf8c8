"""Copies and resizes the arrays in buffers. A routine that may fail tells whether it worked."""

from __future__ import annotations

from qiln.ir import MAX_ELEMENTS
from qiln.native.abi import Array, CInt, Header, Record, Word, state
from qiln.native.language import c, new, saturating_mul, stack
from qiln.native.runtime.blocks import add_header, raw_realloc
from qiln.native.runtime.contexts import Context, allocate, link_buffer, release, unlink
from qiln.native.runtime.threads import launch

AMPLE_FROM, AMPLE_UNTIL, AMPLE = 1 << 20, 1 << 27, 8
"""An array that grows to such a size asks for so many times the room. Untouched pages cost nothing,
whereas each move leaves a ragged end that faults in small pages."""


class Copy(Record):
    """The axes after `last_axis` are contiguous on both sides, and make up a run of bytes."""

    source: Array
    target: Word
    target_strides: Word
    last_axis: Word
    run_bytes: Word


def strides_of(array: Array) -> Word:
    return array.shape + 8 * array.rank


def next_array(array: Array) -> Array:
    """In a run of records, such as the operands and the results of a call."""
    return Array(array + 8 * (Array.SIZE // 8 + 2 * max(array.rank, 1)))


def bytes_of(array: Array) -> Word:
    size = array.itemsize
    for k in range(array.rank):
        size = saturating_mul(size, array.shape[k])
    return size


def copy_axis(copy: Copy, to: Word, data: Word, axis: Word, count: Word) -> None:
    source, size = copy.source, copy.run_bytes
    step, to_step = strides_of(source)[axis], copy.target_strides[axis]
    if axis < copy.last_axis:
        for k in range(count):
            copy_axis(copy, to + k * to_step, data + k * step, axis + 1, source.shape[axis + 1])
    elif step == size and to_step == size:
        c.memcpy(to, data, count * size)
    # The usual elements are moved without a call for each.
    elif size == 8:
        for k in range(count):
            (to + k * to_step)[0] = (data + k * step)[0]
    elif size == 4:
        for k in range(count):
            CInt(to + k * to_step).value = CInt(data + k * step).value
    else:
        for k in range(count):
            c.memcpy(to + k * to_step, data + k * step, size)


def copy_rows(copy: Copy, begin: Word, end: Word, _: Word, __: Word) -> None:
    data = copy.source.data + begin * strides_of(copy.source)[0]
    copy_axis(copy, copy.target + begin * copy.target_strides[0], data, 0, end - begin)


def copy_elements(to: Word, to_strides: Word, source: Array, threaded: Word) -> Word:
    """Only a `threaded` copy can be stopped before its end."""
    if not source.rank:
        c.memcpy(to, source.data, source.itemsize)
        return 1
    copy, axis, size = new(Copy), source.rank - 1, source.itemsize
    while axis and strides_of(source)[axis] == size and to_strides[axis] == size:
        axis, size = axis - 1, size * source.shape[axis]
    copy.source, copy.target, copy.target_strides = source, to, to_strides
    copy.last_axis, copy.run_bytes = axis, size
    if threaded:
        return launch(copy_rows, copy, source.shape[0], bytes_of(source) // 4)
    copy_rows(copy, 0, source.shape[0], 0, 0)
    return 1


def clone(context: Context, array: Array) -> Word:
    return clone_with(context, array, 0)


def clone_on_threads(context: Context, array: Array) -> Word:
    return clone_with(context, array, 1)


def clone_with(context: Context, array: Array, threaded: Word) -> Word:
    """Point the record at a new C-ordered copy of its elements."""
    header = allocate(context, bytes_of(array))
    if not header:
        return 0
    state.cloned += header.capacity
    strides = stack(array.rank + 1)
    step = array.itemsize
    for k in range(array.rank):
        strides[array.rank - 1 - k] = step
        step *= array.shape[array.rank - 1 - k]
    if step and not copy_elements(header.block, strides, array, threaded):
        return 0
    c.memcpy(strides_of(array), strides, 8 * array.rank)
    array.buffer, array.data = header, header.block
    return 1


def unshare(context: Context, array: Array) -> Word:
    """`clone`, which also gives up the reference to the old buffer."""
    old = array.buffer
    if not clone(context, array):
        return 0
    release(context, old)
    return 1


def resize(context: Context, array: Array, size: Word, clears: Word) -> Word:
    """Give a C-ordered array that nobody else sees room for `size` bytes."""
    if size < 0 or size > MAX_ELEMENTS:
        return 0
    header, used = array.buffer, bytes_of(array)
    if header.block != array.data and not unshare(context, array):
        return 0
    header = array.buffer
    if size > header.capacity:
        # The header moves with the block's end, so it leaves the ring meanwhile.
        capacity = (size + 15) & -16
        unlink(header)
        block = 0
        if capacity >= AMPLE_FROM and capacity <= AMPLE_UNTIL and not state.debug_ring:
            block = raw_realloc(header.block, AMPLE * capacity + Header.SIZE)
        if block:
            capacity *= AMPLE
        else:
            block = raw_realloc(header.block, capacity + Header.SIZE)
        if block:
            header = add_header(block, capacity)
        link_buffer(context, header)
        if not block:
            return 0
        array.buffer, array.data = header, block
    if clears and size > used:
        c.memset(array.data + used, 0, size - used)
    return 1
