"""The thread pool. A kernel is cut into chunks by its size alone, whatever the number of threads.

The two halves of `state.unclaimed` hold the range of chunks that nobody has taken. The caller takes
from its low end and the workers from its high end, so repeated kernels meet the same data in the
same cache.
"""

from __future__ import annotations

from qiln.ir import INT64_MAX
from qiln.native.abi import CHUNK_WORK, MAX_CHUNKS, Layers, Word, state
from qiln.native.language import address, atomic_add, atomic_load, c, compare_and_swap, int32, new
from qiln.native.runtime.stopping import Claim, PollFlag, Task, cancel, is_interrupted, stops

SPAN_WORK = 1 << 26
"""The most work between two chances to stop."""
SPINS = 400
"""How often an idle worker yields before it sleeps."""
LOCK_BYTES = 128
PARTS, LAYER_WORK = 32, 384
"""The parts of a reduction across rows, and the work for each total that makes a layer worth it."""


def launch(kernel: Word, arguments: Word, extent: Word, work: Word) -> Word:
    """Run a kernel over `range(extent)`. Returns the number of chunks, or 0 if it must stop.

    A kernel returns 0 unless it has failed. Negative `work` has overflowed.
    """
    if extent < 2 or (work >= 0 and work < 2 * CHUNK_WORK):
        return not (kernel(arguments, 0, extent, 0, 0) or (state.poll_flag and stops()))
    task, work = new(Task), INT64_MAX if work < 0 else work
    chunks = divide(task, kernel, arguments, extent, work)
    task.span = SPAN_WORK // (work // extent + 1) + 1
    return chunks if run_task(task, chunks, 1) else 0


def cut_into_layers(cut: Layers, rows: Word, columns: Word, widest: Word, work: Word) -> None:
    """Long runs of each row go to one thread, since memory delivers short ones slowly."""
    cut.height, cut.width, cut.count, cut.parts = rows, widest, 1, columns > 0
    if columns <= widest and work >= 0 and work < 2 * CHUNK_WORK:
        return
    work = INT64_MAX if work < 0 else work
    blocks, wanted = (columns - 1) // widest + 1, max(min(work // CHUNK_WORK, PARTS), work >> 28)
    layers = min(min((wanted - 1) // blocks + 1, work // max(columns, 1) // LAYER_WORK), rows)
    if layers > 1:
        cut.height = (rows - 1) // layers + 1
        cut.count = (rows - 1) // cut.height + 1
    # If the rows are too few to share out, the blocks are narrower instead.
    blocks = max(blocks, wanted // cut.count // 2)
    cut.width = ((columns - 1) // blocks + 64) & -64
    cut.parts = cut.count * ((columns - 1) // cut.width + 1)


def divide(task: Task, kernel: Word, arguments: Word, extent: Word, work: Word) -> Word:
    """Cut the range into at least two chunks, and give their number."""
    stride = (extent - 1) // min(work // CHUNK_WORK, MAX_CHUNKS) + 1
    if stride > 256:
        stride = (stride + 63) & -64  # Whole vectors and whole cache lines.
    task.kernel, task.arguments, task.extent = kernel, arguments, extent
    task.stride, task.span, task.first_failure = stride, stride, MAX_CHUNKS
    return (extent - 1) // stride + 1


def run_task(task: Task, chunks: Word, threaded: Word) -> Word:
    """Tells whether all the chunks ran to their ends."""
    # The pool has one task at a time. Any other runs the same chunks on its caller's thread.
    if not threaded or state.threads < 2 or not compare_and_swap(address(state.busy), 0, 1):
        chunk = 0
        while chunk < chunks and run_chunk(task, chunk):
            chunk += 1
        return chunk == chunks

    start_workers()
    state.task, state.pending = task, chunks
    compare_and_swap(address(state.unclaimed), 0, chunks)
    if atomic_load(address(state.sleepers)):
        c.pthread_mutex_lock(state.mutex)
        c.pthread_cond_broadcast(state.condition)
        c.pthread_mutex_unlock(state.mutex)
    claim_chunks(1)
    waited = 0
    while atomic_load(address(state.pending)):
        waited += 1
        if waited > 2000:
            # Only the main thread can run signal handlers, so it does while it waits.
            c.sched_yield()
            if is_interrupted():
                cancel(task, -1)
    if task.first_failure < MAX_CHUNKS:
        PollFlag(state).cancelling = 0
    compare_and_swap(address(state.busy), 1, 0)
    return task.first_failure == MAX_CHUNKS


def run_chunk(task: Task, chunk: Word) -> Word:
    """Tells whether it ran to its end."""
    first = chunk * task.stride
    begin, end = first, first + min(task.stride, task.extent - first)
    while begin < end:
        stop = begin + min(task.span, end - begin)
        if state.poll_flag and stops():
            return 0
        if task.kernel(task.arguments, begin, stop, chunk, begin != first):
            return 0
        begin = stop
    return 1


def claim_chunks(from_low_end: Word) -> None:
    """Take chunks and run them, until none is left."""
    claim = new(Claim)
    c.pthread_setspecific(state.claim_key, claim)
    left = atomic_load(address(state.unclaimed))
    while left:
        low, high = left >> 32, left & 0xFFFFFFFF
        rest = 0 if high - low == 1 else left + (1 << 32) if from_low_end else left - 1
        if compare_and_swap(address(state.unclaimed), left, rest):
            claim.task, claim.chunk = state.task, low if from_low_end else high - 1
            if not run_chunk(claim.task, claim.chunk):
                cancel(claim.task, -1 if is_interrupted() else claim.chunk)
            atomic_add(address(state.pending), -1)
        left = atomic_load(address(state.unclaimed))
    c.pthread_setspecific(state.claim_key, 0)


def worker(_: Word) -> None:
    idle = 0
    while True:
        idle += 1
        if atomic_load(address(state.unclaimed)):
            claim_chunks(0)
            idle = 0
        elif idle < SPINS:
            c.sched_yield()
        else:
            # It counts itself before it looks again, so that no wake-up can be lost.
            c.pthread_mutex_lock(state.mutex)
            atomic_add(address(state.sleepers), 1)
            if not atomic_load(address(state.unclaimed)):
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
