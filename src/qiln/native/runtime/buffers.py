"""Counted buffers. Each is linked into its call's context, so an error can free them all."""

from __future__ import annotations

from qiln.ir import MAX_ELEMENTS
from qiln.native.abi import (
    BIN_SHIFT,
    BINS,
    COPY_WORDS,
    HEADER_WORDS,
    Word,
    address,
    atomic_add,
    atomic_load,
    atomic_replace,
    c,
    lowest,
    stack,
    state,
    times,
)
from qiln.native.runtime.blocks import adopt_block, discard, new_buffer, regrow
from qiln.native.runtime.threads import launch

LARGE = 1 << 16
"""From this many bytes on, a freed buffer is kept for reuse: fresh pages are slow."""
KEPT_BYTES, KEPT_BUFFERS = 1 << 25, 16
"""How much freed memory waits for a buffer of its size, also from one call to the next."""


def open_context(context: Word) -> None:
    context.references, context.block, context.spare = 1 << 62, 0, 0
    context.previous, context.next = context, context
    context.boxes, context.dead, context.vacant = 0, 0, 0
    c.memset(context.bins, 0, 8 * BINS)


def close_context(context: Word, succeeded: Word) -> None:
    while context.bins[0]:
        header = context.bins[lowest(context.bins[0])]
        context.bins[0] &= context.bins[0] - 1
        while header:
            unlink(header)
            block, header = header.block, header.references
            discard(block)
    if context.spare:
        free_spares(context, KEPT_BYTES)
        if atomic_replace(address(state.stash), 0, context.spare):
            context.spare = 0
        free_spares(context, 0)
    while context.next != context:
        header = context.next
        unlink(header)
        discard(header.block)
        if succeeded:
            atomic_add(address(state.leaked), 1)


def free_spares(context: Word, room: Word) -> None:
    """Keep the latest that fit in so many bytes."""
    link, count = address(context.spare), 0
    while link[0]:
        header = link[0]
        if header.capacity <= room and count < KEPT_BUFFERS:
            link, room, count = address(header.next), room - header.capacity, count + 1
        else:
            link[0] = header.next
            discard(header.block)


def unlink(header: Word) -> None:
    header.previous.next = header.next
    header.next.previous = header.previous


def take_spare(context: Word, size: Word) -> Word:
    stash = 0 if context.spare else atomic_load(address(state.stash))
    if stash and atomic_replace(address(state.stash), stash, 0):
        context.spare = stash
    link = address(context.spare)
    while link[0]:
        header = link[0]
        if header.capacity >= size and header.capacity <= size + size // 4:
            link[0] = header.next
            return header
        link = address(header.next)
    free_spares(context, KEPT_BYTES)
    return 0


def allocate(context: Word, size: Word) -> Word:
    """The header of a buffer with one reference, or 0."""
    if size < 0 or size > MAX_ELEMENTS:
        return 0
    if state.quarantine:
        return allocate_anew(context, size)
    number = (size >> BIN_SHIFT) + 1
    if number >= BINS:
        return allocate_anew(context, (size + 15) & -16)
    header = context.bins[number]
    if not header:
        return allocate_anew(context, number << BIN_SHIFT)
    context.bins[number], header.references = header.references, 1
    return header


def take_over(context: Word, size: Word, header: Word, data: Word) -> Word:
    """One more reference to a buffer that has only one and starts at `data`, or else a new one."""
    if header.references != 1 or header.block != data:
        return allocate(context, size)
    header.references = 2
    return header


def allocate_anew(context: Word, size: Word) -> Word:
    header: Word = take_spare(context, size) if size >= LARGE else 0
    header = header if header else new_buffer(size)
    if header:
        link_buffer(context, header)
    return header


def link_buffer(context: Word, header: Word) -> None:
    header.references, header.previous, header.next = 1, context, context.next
    context.next.previous = header
    context.next = header


def release(context: Word, header: Word) -> None:
    header.references -= 1
    if header.references == 0 and header.block:
        number = header.capacity >> BIN_SHIFT
        if number and number < BINS and not state.quarantine:
            # It stays in the ring, and its count leads to the next in the bin.
            header.references, context.bins[number] = context.bins[number], header
            context.bins[0] |= 1 << number
            return
        unlink(header)
        if header.capacity < LARGE or state.quarantine:
            discard(header.block)
        else:
            header.next = context.spare
            context.spare = header


def strides_of(array: Word) -> Word:
    return array.shape + 8 * array.rank


def bytes_of(array: Word) -> Word:
    size = array.itemsize
    for k in range(array.rank):
        size = times(size, array.shape[k])
    return size


def copy_axis(copy: Word, to: Word, data: Word, axis: Word, count: Word) -> None:
    source, size = copy.original, copy.run_bytes
    step, to_step = strides_of(source)[axis], copy.target_strides[axis]
    if axis < copy.last_axis:
        for k in range(count):
            copy_axis(copy, to + k * to_step, data + k * step, axis + 1, source.shape[axis + 1])
    elif step == size and to_step == size:
        c.memcpy(to, data, count * size)
    elif size == 8:
        for k in range(count):
            (to + k * to_step)[0] = (data + k * step)[0]
    elif size == 4:
        for k in range(count):
            (to + k * to_step).four_bytes = (data + k * step).four_bytes
    else:
        for k in range(count):
            c.memcpy(to + k * to_step, data + k * step, size)


def copy_rows(copy: Word, begin: Word, end: Word, _: Word, __: Word) -> None:
    data = copy.original.data + begin * strides_of(copy.original)[0]
    copy_axis(copy, copy.target + begin * copy.target_strides[0], data, 0, end - begin)


def copy_elements(to: Word, to_strides: Word, source: Word, shares: Word) -> Word:
    """Tells whether it finished. Only one that `shares` its work with the threads can stop."""
    if not source.rank:
        c.memcpy(to, source.data, source.itemsize)
        return 1
    copy, axis, size = stack(COPY_WORDS), source.rank - 1, source.itemsize
    while axis and strides_of(source)[axis] == size and to_strides[axis] == size:
        axis, size = axis - 1, size * source.shape[axis]
    copy.original, copy.target, copy.target_strides = source, to, to_strides
    copy.last_axis, copy.run_bytes = axis, size
    if shares:
        return launch(copy_rows, copy, source.shape[0], bytes_of(source) // 4)
    copy_rows(copy, 0, source.shape[0], 0, 0)
    return 1


def clone(context: Word, array: Word) -> Word:
    return clone_with(context, array, 0)


def clone_on_threads(context: Word, array: Word) -> Word:
    return clone_with(context, array, 1)


def clone_with(context: Word, array: Word, shares: Word) -> Word:
    """Point the record at a new C-ordered copy of its elements. Tells whether that worked."""
    header = allocate(context, bytes_of(array))
    if not header:
        return 0
    state.cloned += header.capacity
    strides = stack(array.rank + 1)
    step = array.itemsize
    for k in range(array.rank):
        strides[array.rank - 1 - k] = step
        step *= array.shape[array.rank - 1 - k]
    if step and not copy_elements(header.block, strides, array, shares):
        return 0
    c.memcpy(strides_of(array), strides, 8 * array.rank)
    array.buffer, array.data = header, header.block
    return 1


def unshare(context: Word, array: Word) -> Word:
    """`clone`, which also gives up the reference to the old buffer."""
    old = array.buffer
    if not clone(context, array):
        return 0
    release(context, old)
    return 1


def resize(context: Word, array: Word, size: Word, clears: Word) -> Word:
    """Give a C-ordered array that nobody else sees room for `size` bytes. Tells if that worked."""
    if size < 0 or size > MAX_ELEMENTS:
        return 0
    header, used = array.buffer, bytes_of(array)
    if header.block != array.data and not unshare(context, array):
        return 0
    header = array.buffer
    if size > header.capacity:
        capacity = (size + 15) & -16
        unlink(header)
        block = regrow(header.block, capacity + 8 * HEADER_WORDS)
        if block:
            header = adopt_block(block, capacity)
        link_buffer(context, header)
        if not block:
            return 0
        array.buffer, array.data = header, block
    if clears and size > used:
        c.memset(array.data + used, 0, size - used)
    return 1
