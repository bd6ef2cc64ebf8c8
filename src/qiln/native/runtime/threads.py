"""The thread pool. A kernel is cut into chunks by its size alone, whatever the number of threads.

`state.claim` holds the range of chunks that nobody has taken. The caller takes from its low end and
the workers from its high end, so repeated kernels meet the same data in the same cache.
"""

from __future__ import annotations

from qiln.native.runtime import (
    Word,
    address,
    atomic_add,
    atomic_load,
    atomic_replace,
    c,
    int32,
    state,
)

MAX_CHUNKS = 64
CHUNK_WORK = 60_000
"""The least work worth a chunk, in additions."""
SPINS = 400
"""How often an idle worker yields before it sleeps."""
LOCK_BYTES = 128


def launch(kernel: Word, arguments: Word, extent: Word, work: Word) -> Word:
    """Run a kernel over `range(extent)`. Returns the number of chunks."""
    chunks = MAX_CHUNKS if work < 0 else min(min(work // CHUNK_WORK, MAX_CHUNKS), extent)
    if chunks < 2 or extent < 2:
        kernel(arguments, 0, extent, 0)
        return 1
    stride = (extent + chunks - 1) // chunks
    if stride > 256:
        stride = (stride + 63) & -64
    chunks = (extent + stride - 1) // stride
    if state.threads < 2 or not atomic_replace(address(state.busy), 0, 1):
        for k in range(chunks):
            kernel(arguments, k * stride, min(k * stride + stride, extent), k)
        return chunks

    start_workers()
    state.job, state.job_arguments = kernel, arguments
    state.job_extent, state.job_stride, state.pending = extent, stride, chunks
    atomic_replace(address(state.claim), 0, chunks)
    if atomic_load(address(state.sleepers)):
        c.pthread_mutex_lock(state.mutex)
        c.pthread_cond_broadcast(state.condition)
        c.pthread_mutex_unlock(state.mutex)
    run_chunks(1)
    waited = 0
    while atomic_load(address(state.pending)):
        waited += 1
        if waited > 2000:
            c.sched_yield()
    atomic_replace(address(state.busy), 1, 0)
    return chunks


def run_chunks(from_low_end: Word) -> None:
    while True:
        claim = atomic_load(address(state.claim))
        if not claim:
            return
        low, high = claim >> 32, claim & 0xFFFFFFFF
        rest = 0 if high - low == 1 else claim + (1 << 32) if from_low_end else claim - 1
        if atomic_replace(address(state.claim), claim, rest):
            chunk = low if from_low_end else high - 1
            begin = chunk * state.job_stride
            end = min(begin + state.job_stride, state.job_extent)
            state.job(state.job_arguments, begin, end, chunk)
            atomic_add(address(state.pending), -1)


def worker(_: Word) -> None:
    idle = 0
    while True:
        idle += 1
        if atomic_load(address(state.claim)):
            run_chunks(0)
            idle = 0
        elif idle < SPINS:
            c.sched_yield()
        else:
            c.pthread_mutex_lock(state.mutex)
            atomic_add(address(state.sleepers), 1)
            if not atomic_load(address(state.claim)):
                c.pthread_cond_wait(state.condition, state.mutex)
            atomic_add(address(state.sleepers), -1)
            c.pthread_mutex_unlock(state.mutex)
            idle = 0


def start_workers() -> None:
    if state.started:
        return
    state.started = 1
    state.mutex, state.condition = c.malloc(LOCK_BYTES), c.malloc(LOCK_BYTES)
    if not state.mutex or not state.condition:
        return
    c.pthread_mutex_init(state.mutex, 0)
    c.pthread_cond_init(state.condition, 0)
    thread = 0
    for _ in range(state.threads - 1):
        if int32(c.pthread_create(address(thread), 0, worker, 0)):
            return  # The caller does the chunks that no worker takes.
        c.pthread_detach(thread)
