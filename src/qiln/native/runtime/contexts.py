"""Reference-counted buffers. Each call tracks its allocations, and frees them on an error.

A freed buffer is kept for reuse: a small one in a bin of its call, and a large one among the
spares, which outlast the call.
"""

from __future__ import annotations

from qiln.ir import MAX_ELEMENTS
from qiln.native.abi import Header, Record, Word, inline, state
from qiln.native.language import (
    NULL,
    address,
    atomic_add,
    atomic_load,
    c,
    compare_and_swap,
    lowest_bit,
)
from qiln.native.runtime.blocks import new_buffer, raw_free

IMMORTAL = 1 << 62
"""A reference count that never reaches 0."""
BINS, BIN_SHIFT = 16, 7
LARGE = 1 << 16
"""From this many bytes on, a freed buffer becomes a spare: fresh pages are slow."""
KEPT_BYTES, KEPT_BUFFERS = 1 << 25, 16
"""How much freed memory waits for a buffer of its size, also from one call to the next."""


class Box(Record):
    """A counted reference to a Python object, as `boxes.py` describes."""

    references: Word
    held: Word
    older: Box
    next: Box


class Context(Header):
    """One call. It heads the ring of its buffers, and is itself the header of all read-only data.

    `bins[k]` lists the freed buffers of `k << BIN_SHIFT` bytes, linked through their counts.
    `bins[0]` has a bit for each bin that has been used.
    """

    spare: Header
    boxes: Box
    dead: Box
    vacant: Box
    bins: Word = inline(8 * BINS)


def open_context(context: Context) -> None:
    context.references, context.block, context.spare = IMMORTAL, 0, NULL
    context.previous, context.next = context, context
    context.boxes, context.dead, context.vacant = NULL, NULL, NULL
    c.memset(context.bins, 0, 8 * BINS)


def close_context(context: Context, succeeded: Word) -> None:
    while context.bins[0]:
        header: Header = context.bins[lowest_bit(context.bins[0])]
        context.bins[0] &= context.bins[0] - 1
        while header:
            unlink(header)
            block, header = header.block, header.references
            raw_free(block)
    if context.spare:
        # The next call gets the spares, unless another thread has left its own.
        free_spares(context, KEPT_BYTES)
        if compare_and_swap(address(state.spare), 0, context.spare):
            context.spare = NULL
        free_spares(context, 0)
    # What is still in the ring was live when an error came, or else the compiler has leaked it.
    while context.next != context:
        header = context.next
        unlink(header)
        raw_free(header.block)
        if succeeded:
            atomic_add(address(state.leaked), 1)


def free_spares(context: Context, room: Word) -> None:
    """Free all but the most recent spares that fit in so many bytes."""
    link, count = address(context.spare), 0
    while link[0]:
        header = link[0]
        if header.capacity <= room and count < KEPT_BUFFERS:
            link, room, count = address(header.next), room - header.capacity, count + 1
        else:
            link[0] = header.next
            raw_free(header.block)


def unlink(header: Header) -> None:
    header.previous.next = header.next
    header.next.previous = header.previous


def take_spare(context: Context, size: Word) -> Header:
    """A spare that is at most a quarter too large, or NULL."""
    inherited = 0 if context.spare else atomic_load(address(state.spare))
    if inherited and compare_and_swap(address(state.spare), inherited, 0):
        context.spare = Header(inherited)
    link = address(context.spare)
    while link[0]:
        header = link[0]
        if header.capacity >= size and header.capacity <= size + size // 4:
            link[0] = header.next
            return header
        link = address(header.next)
    free_spares(context, KEPT_BYTES)
    return NULL


def allocate(context: Context, size: Word) -> Header:
    """A buffer with one reference, or NULL."""
    if size < 0 or size > MAX_ELEMENTS:
        return NULL
    if state.debug_ring:
        return allocate_anew(context, size)
    number = (size >> BIN_SHIFT) + 1
    if number >= BINS:
        return allocate_anew(context, (size + 15) & -16)
    header: Header = context.bins[number]
    if not header:
        return allocate_anew(context, number << BIN_SHIFT)
    context.bins[number], header.references = header.references, 1
    return header


def take_over(context: Context, size: Word, header: Header, data: Word) -> Header:
    """Reuse a buffer if it has one reference and starts at `data`, or else allocate one."""
    if header.references != 1 or header.block != data:
        return allocate(context, size)
    header.references = 2
    return header


def allocate_anew(context: Context, size: Word) -> Header:
    header = take_spare(context, size) if size >= LARGE else NULL
    header = header if header else new_buffer(size)
    if header:
        link_buffer(context, header)
    return header


def link_buffer(context: Context, header: Header) -> None:
    header.references, header.previous, header.next = 1, context, context.next
    context.next.previous = header
    context.next = header


def release(context: Context, header: Header) -> None:
    header.references -= 1
    if header.references == 0 and header.block:
        number = header.capacity >> BIN_SHIFT
        if number and number < BINS and not state.debug_ring:
            # It stays in the ring, and its count leads to the next in the bin.
            header.references, context.bins[number] = context.bins[number], header
            context.bins[0] |= 1 << number
            return
        unlink(header)
        if header.capacity < LARGE or state.debug_ring:
            raw_free(header.block)
        else:
            header.next = context.spare
            context.spare = header
