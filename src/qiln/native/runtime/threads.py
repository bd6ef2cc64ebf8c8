"""The thread pool. A kernel is cut into chunks by its size alone, whatever the number of threads.

`state.claim` holds the range of chunks that nobody has taken. The caller takes from its low end and
the workers from its high end, so repeated kernels meet the same data in the same cache.
"""

from __future__ import annotations

from qiln.ir import INT64_MAX
from qiln.native.abi import (
    TEAM_WORDS,
    Word,
    address,
    atomic_add,
    atomic_load,
    atomic_replace,
    c,
    int32,
    stack,
    state,
)
from qiln.native.runtime.stopping import cancel, is_interrupted, stops

MAX_CHUNKS = 64
CHUNK_WORK = 60_000
"""The least work worth a chunk, in additions."""
SPAN_WORK = 1 << 26
"""The most work between two chances to stop."""
SPINS = 400
"""How often an idle worker yields before it sleeps."""
LOCK_BYTES = 128


def launch(kernel: Word, arguments: Word, extent: Word, work: Word) -> Word:
    """Run a kernel over `range(extent)`. Returns the number of chunks, or 0 if it must stop.

    A kernel returns 0 unless it has failed.
    """
    if extent < 2 or (work >= 0 and work < 2 * CHUNK_WORK):
        return not (kernel(arguments, 0, extent, 0, 0) or (state.attention and stops()))
    team, work = stack(TEAM_WORDS), INT64_MAX if work < 0 else work
    chunks = divide(team, kernel, arguments, extent, work)
    team.span = SPAN_WORK // (work // extent + 1) + 1
    return chunks if run_team(team, chunks, 1) else 0


def divide(team: Word, kernel: Word, arguments: Word, extent: Word, work: Word) -> Word:
    """Into at least two chunks. Gives how many."""
    stride = (extent - 1) // min(work // CHUNK_WORK, MAX_CHUNKS) + 1
    if stride > 256:
        stride = (stride + 63) & -64
    team.job, team.job_arguments, team.extent = kernel, arguments, extent
    team.stride, team.span, team.first_failure = stride, stride, MAX_CHUNKS
    return (extent - 1) // stride + 1


def run_team(team: Word, chunks: Word, shares: Word) -> Word:
    """Tells whether all the chunks ran to their ends."""
    if not shares or state.threads < 2 or not atomic_replace(address(state.busy), 0, 1):
        chunk = 0
        while chunk < chunks and finishes(team, chunk):
            chunk += 1
        return chunk == chunks

    start_workers()
    state.team, state.pending = team, chunks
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
            if is_interrupted():
                cancel(team, -1)
    if team.first_failure < MAX_CHUNKS:
        state.cancelling = 0
    atomic_replace(address(state.busy), 1, 0)
    return team.first_failure == MAX_CHUNKS


def finishes(team: Word, chunk: Word) -> Word:
    first = chunk * team.stride
    begin, end = first, first + min(team.stride, team.extent - first)
    while begin < end:
        stop = begin + min(team.span, end - begin)
        if state.attention and stops():
            return 0
        if team.job(team.job_arguments, begin, stop, chunk, begin != first):
            return 0
        begin = stop
    return 1


def run_chunks(from_low_end: Word) -> None:
    turn = stack(2)
    c.pthread_setspecific(state.turn_key, turn)
    claim = atomic_load(address(state.claim))
    while claim:
        low, high = claim >> 32, claim & 0xFFFFFFFF
        rest = 0 if high - low == 1 else claim + (1 << 32) if from_low_end else claim - 1
        if atomic_replace(address(state.claim), claim, rest):
            turn[0], turn[1] = state.team, low if from_low_end else high - 1
            if not finishes(turn[0], turn[1]):
                cancel(turn[0], -1 if is_interrupted() else turn[1])
            atomic_add(address(state.pending), -1)
        claim = atomic_load(address(state.claim))
    c.pthread_setspecific(state.turn_key, 0)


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
