"""How running code learns that it must stop: for a signal, for a failure, or for lack of stack.

Loops read `state.poll_flag`, and call `stops` while it is not 0. During a long call on the main
thread, a ticker thread sets it ten times a second, and Python's signal handlers then run. qiln
installs no handler of its own, so every signal means what it means to Python.
"""

from __future__ import annotations

from qiln.native.abi import Record, Word, c_int, state
from qiln.native.language import address, atomic_load, c, compare_and_swap, int32, stack

TICK_MICROSECONDS, IDLE_TICKS = 100_000, 10
STACK_MARGIN = 1 << 18
"""What recursion leaves for BLAS and for callbacks."""
UNKNOWN_STACK = 1 << 18
"""What recursion may use where the C library cannot tell a stack's size."""


class PollFlag(Record):
    """The two halves of the word that `state` starts with, which different threads write."""

    ticked: Word = c_int()
    cancelling: Word = c_int()


class Task(Record):
    """`kernel(arguments, begin, end, chunk, resumes)` over `range(extent)`, in chunks.

    A chunk has `stride` iterations, and runs `span` of them between two chances to stop.
    """

    kernel: Word
    arguments: Word
    extent: Word
    stride: Word
    span: Word
    first_failure: Word


class Claim(Record):
    """The chunk that a thread is running. The thread finds it under `state.claim_key`."""

    task: Task
    chunk: Word


def is_main() -> Word:
    return c.pthread_self() == state.main_thread


def watch() -> None:
    """A long call starts on the main thread."""
    state.running += 1
    if not state.ticking and compare_and_swap(address(state.ticking), 0, 1):
        thread = 0
        if int32(c.pthread_create(address(thread), 0, ticker, 0)):
            state.ticking = 0
        else:
            c.pthread_detach(thread)


def unwatch() -> Word:
    """The call ends. Tells whether a signal handler has set an exception."""
    raised = state.raised
    state.running, state.raised = max(state.running - 1, 0), 0
    return raised


def ticker(_: Word) -> None:
    """The ticker thread, which ends after a second without a long call."""
    idle = 0
    while True:
        if idle == IDLE_TICKS:
            # It stays for one more tick, in case a call has just counted on it.
            compare_and_swap(address(state.ticking), 1, 0)
        c.usleep(TICK_MICROSECONDS)
        running = atomic_load(address(state.running)) != 0
        PollFlag(state).ticked = running
        if idle == IDLE_TICKS and not (running and compare_and_swap(address(state.ticking), 0, 1)):
            return
        idle = 0 if running else idle + 1


def is_interrupted() -> Word:
    """Run Python's signal handlers if that is due. Tells whether one has raised in this call."""
    if not is_main():
        return 0
    flag = PollFlag(state)
    if flag.ticked and not state.raised:
        # A handler may call compiled functions, which are no part of this thread's chunk.
        lock, claim = int32(c.PyGILState_Ensure()), c.pthread_getspecific(state.claim_key)
        c.pthread_setspecific(state.claim_key, 0)
        flag.ticked = 0
        state.raised = int32(c.PyErr_CheckSignals()) != 0
        flag.ticked |= state.raised
        c.pthread_setspecific(state.claim_key, claim)
        c.PyGILState_Release(lock)
    return state.raised


def stops() -> Word:
    """Whether this thread must stop: for a signal, or because an earlier chunk has failed."""
    claim: Claim = c.pthread_getspecific(state.claim_key)
    if is_interrupted():
        return 1
    return claim and claim.chunk > atomic_load(address(claim.task.first_failure))


def cancel(task: Task, chunk: Word) -> None:
    """Stop the chunks after this one."""
    while True:
        first = atomic_load(address(task.first_failure))
        if compare_and_swap(address(task.first_failure), first, min(first, chunk)):
            PollFlag(state).cancelling = 1
            return


def stack_floor() -> Word:
    """The lowest address that recursion may reach on this thread."""
    floor = c.pthread_getspecific(state.floor_key)
    if floor:
        return floor
    attributes, low, size = stack(32), 0, 0
    if not state.stack_query or int32(state.stack_query(c.pthread_self(), attributes)):
        return attributes - UNKNOWN_STACK
    c.pthread_attr_getstack(attributes, address(low), address(size))
    c.pthread_attr_destroy(attributes)
    floor = low + min(size // 2, STACK_MARGIN)
    c.pthread_setspecific(state.floor_key, floor)
    return floor
