"""Raw memory. It is the C library's, unless `QILN_DEBUG_ALLOCATOR` asks for guarded blocks.

A guarded block has a mapping of its own: a page of notes, a page that faults, the block's pages,
and another that faults. Blocks touch the two guards in turn. They start full of NaNs, and fault for
a while after they are freed.
"""

from __future__ import annotations

from qiln.native.abi import (
    HEADER_WORDS,
    QUARANTINE,
    Word,
    address,
    atomic_add,
    atomic_replace,
    c,
    int32,
    state,
)

HUGE = 1 << 22
MADV_HUGEPAGE, READ_WRITE = 14, 3
NOTE_WORDS = 2
"""The length of the mapping and of the block."""
QUARANTINED_BYTES = 1 << 18


def notes_of(block: Word) -> Word:
    return (block & -state.page) - 2 * state.page


def guarded(size: Word) -> Word:
    page = state.page
    usable = (max(size, 1) + page - 1) & -page
    notes = c.mmap(0, usable + 3 * page, 0, state.anonymous, -1, 0)
    if notes == -1:
        return 0
    start = notes + 2 * page
    if int32(c.mprotect(notes, page, READ_WRITE)) or int32(c.mprotect(start, usable, READ_WRITE)):
        c.munmap(notes, usable + 3 * page)
        return 0
    notes[0], notes[1] = usable + 3 * page, size
    c.memset(start, 0xFF, min(usable, HUGE))
    return start + usable - size if size and atomic_add(address(state.turns), 1) & 1 else start


def obtain(size: Word) -> Word:
    return guarded((size + 15) & -16) if state.quarantine else c.malloc(size)


def obtain_zeros(count: Word, size: Word) -> Word:
    if not state.quarantine:
        return c.calloc(count, size)
    block = obtain(count * size)
    return c.memset(block, 0, count * size) if block else 0


def discard(block: Word) -> None:
    if not state.quarantine or not block:
        c.free(block)
        return
    notes, slot = notes_of(block), atomic_add(address(state.discarded), 1) % QUARANTINE
    if notes[0] > QUARANTINED_BYTES:
        c.munmap(notes, notes[0])
        return
    c.mprotect(notes + 2 * state.page, notes[0] - 2 * state.page, 0)
    c.memset(notes + 8 * NOTE_WORDS, 0xFF, 8 * HEADER_WORDS)
    old = state.quarantine[slot]
    while not atomic_replace(state.quarantine + 8 * slot, old, notes):
        old = state.quarantine[slot]
    if old:
        c.munmap(old, old[0])


def regrow(block: Word, size: Word) -> Word:
    """A large block is moved by remapping its pages, so growing copies nothing."""
    if not state.quarantine:
        return c.realloc(block, size)
    moved = obtain(size)
    if moved and block:
        c.memcpy(moved, block, min(size, notes_of(block)[1]))
        discard(block)
    return moved


def scratch(size: Word) -> Word:
    """Aligned bytes that are this thread's until it next asks, or 0. Its stack may be small."""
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


def new_buffer(size: Word) -> Word:
    """The header of a new block, or 0."""
    block = 0
    if state.quarantine:
        block = guarded(size)
    elif size < 2048:
        block = c.malloc(size + 8 * HEADER_WORDS)
    elif int32(c.posix_memalign(address(block), 64, size + 8 * HEADER_WORDS)):
        return 0
    return adopt_block(block, size) if block else 0


def adopt_block(block: Word, size: Word) -> Word:
    if size >= HUGE:
        # Whole pages, since advice for a part would split the mapping, which then cannot grow.
        c.madvise(block & -4096, (block & 4095) + size + 8 * HEADER_WORDS, MADV_HUGEPAGE)
    header = notes_of(block) + 8 * NOTE_WORDS if state.quarantine else block + size
    header.block, header.capacity = block, size
    return header


# NumPy frees and resizes the buffers that results take over, through these.


def numpy_malloc(_: Word, size: Word) -> Word:
    return obtain(size)


def numpy_calloc(_: Word, count: Word, size: Word) -> Word:
    return obtain_zeros(count, size)


def numpy_realloc(_: Word, block: Word, size: Word) -> Word:
    return regrow(block, size)


def numpy_free(_: Word, block: Word, size: Word) -> None:
    discard(block)
