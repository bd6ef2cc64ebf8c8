"""Raw memory. It is the C library's, unless `QILN_DEBUG_ALLOCATOR` asks for guarded blocks.

A guarded block has a mapping of its own: a page for its `Mapping`, a page that faults, the block's
pages, and another that faults. Blocks touch the two guards in turn. They start full of NaNs, and
fault for a while after they are freed.
"""

from __future__ import annotations

from qiln.native.abi import DEBUG_RING, Header, Record, Word, inline, state
from qiln.native.language import NULL, address, atomic_add, c, compare_and_swap, int32

HUGE = 1 << 22
MADV_HUGEPAGE, READ_WRITE = 14, 3
DEBUG_KEPT_BYTES = 1 << 18
"""A larger guarded block is unmapped as soon as it is freed."""


class Mapping(Record):
    """A guarded block's header lies here, since behind the block it would hide an overrun."""

    length: Word
    block_size: Word
    header: Header = inline(Header.SIZE)


def mapping_of(block: Word) -> Mapping:
    return Mapping((block & -state.page) - 2 * state.page)


def guarded(size: Word) -> Word:
    page = state.page
    usable = (max(size, 1) + page - 1) & -page
    mapping = Mapping(c.mmap(0, usable + 3 * page, 0, state.mmap_flags, -1, 0))
    if mapping == -1:
        return 0
    start = mapping + 2 * page
    if int32(c.mprotect(mapping, page, READ_WRITE)) or int32(c.mprotect(start, usable, READ_WRITE)):
        c.munmap(mapping, usable + 3 * page)
        return 0
    mapping.length, mapping.block_size = usable + 3 * page, size
    c.memset(start, 0xFF, min(usable, HUGE))
    at_end = size and atomic_add(address(state.debug_allocations), 1) & 1
    return start + usable - size if at_end else start


def raw_malloc(size: Word) -> Word:
    return guarded((size + 15) & -16) if state.debug_ring else c.malloc(size)


def raw_calloc(count: Word, size: Word) -> Word:
    if not state.debug_ring:
        return c.calloc(count, size)
    block = raw_malloc(count * size)
    return c.memset(block, 0, count * size) if block else 0


def raw_free(block: Word) -> None:
    if not state.debug_ring or not block:
        c.free(block)
        return
    mapping, slot = mapping_of(block), atomic_add(address(state.debug_frees), 1) % DEBUG_RING
    if mapping.length > DEBUG_KEPT_BYTES:
        c.munmap(mapping, mapping.length)
        return
    # The block stays mapped without access, in place of the one that was freed longest ago.
    c.mprotect(mapping + 2 * state.page, mapping.length - 2 * state.page, 0)
    c.memset(mapping.header, 0xFF, Header.SIZE)
    old: Mapping = state.debug_ring[slot]
    while not compare_and_swap(state.debug_ring + 8 * slot, old, mapping):
        old = state.debug_ring[slot]
    if old:
        c.munmap(old, old.length)


def raw_realloc(block: Word, size: Word) -> Word:
    """A large block is moved by remapping its pages, so growing copies nothing."""
    if not state.debug_ring:
        return c.realloc(block, size)
    moved = raw_malloc(size)
    if moved and block:
        c.memcpy(moved, block, min(size, mapping_of(block).block_size))
        raw_free(block)
    return moved


def scratch(size: Word) -> Word:
    """Aligned bytes that are this thread's until it next asks, or 0. Its stack may be small."""
    # The first word of the block has its size, and the bytes start at the next cache line.
    block = c.pthread_getspecific(state.scratch_key)
    if not block or block[0] < size:
        larger = c.malloc(size + 72)
        if not larger or int32(c.pthread_setspecific(state.scratch_key, larger)):
            c.free(larger)
            return 0
        c.free(block)
        block = larger
        block[0] = size
    return (block + 71) & -64


def new_buffer(size: Word) -> Header:
    block = 0
    if state.debug_ring:
        block = guarded(size)
    elif size < 2048:
        block = c.malloc(size + Header.SIZE)
    elif int32(c.posix_memalign(address(block), 64, size + Header.SIZE)):
        return NULL
    return add_header(block, size) if block else NULL


def add_header(block: Word, size: Word) -> Header:
    if size >= HUGE:
        # Whole pages, since advice for a part would split the mapping, which then cannot grow.
        c.madvise(block & -4096, (block & 4095) + size + Header.SIZE, MADV_HUGEPAGE)
    # With the header at the end, the data starts the block, and NumPy can free it as its own.
    header = mapping_of(block).header if state.debug_ring else Header(block + size)
    header.block, header.capacity = block, size
    return header


# NumPy frees and resizes the buffers that results take over, through these.


def numpy_malloc(_: Word, size: Word) -> Word:
    return raw_malloc(size)


def numpy_calloc(_: Word, count: Word, size: Word) -> Word:
    return raw_calloc(count, size)


def numpy_realloc(_: Word, block: Word, size: Word) -> Word:
    return raw_realloc(block, size)


def numpy_free(_: Word, block: Word, size: Word) -> None:
    raw_free(block)
