"""How running code learns that it must stop: for a signal, for a failure, or for lack of stack.

Loops read `state.attention`, and call `stops` while it is not 0. During a long call on the main
thread, a ticker sets it ten times a second, and Python's signal handlers then get their turn. No
handler of ours is installed, so every signal means what it means to Python.
"""

from __future__ import annotations

from qiln.native.abi import Word, address, atomic_load, atomic_replace, c, int32, stack, state

TICK_MICROSECONDS, IDLE_TICKS = 100_000, 10
STACK_MARGIN = 1 << 18
"""What recursion leaves for BLAS and for callbacks."""
UNKNOWN_STACK = 1 << 18


def is_main() -> Word:
    return c.pthread_self() == state.main_thread


def watch() -> None:
    """A long call starts on the main thread."""
    state.running += 1
    if not state.ticking and atomic_replace(address(state.ticking), 0, 1):
        thread = 0
        if int32(c.pthread_create(address(thread), 0, ticker, 0)):
            state.ticking = 0
        else:
            c.pthread_detach(thread)


def unwatch() -> Word:
    """Tells whether a handler has set an exception."""
    raised = state.raised
    state.running, state.raised = max(state.running - 1, 0), 0
    return raised


def ticker(_: Word) -> None:
    idle = 0
    while True:
        if idle == IDLE_TICKS:
            # It stays for one more tick, in case a call has just counted on it.
            atomic_replace(address(state.ticking), 1, 0)
        c.usleep(TICK_MICROSECONDS)
        is_running = atomic_load(address(state.running)) != 0
        state.ticked = is_running
        if idle == IDLE_TICKS and not (is_running and atomic_replace(address(state.ticking), 0, 1)):
            return
        idle = 0 if is_running else idle + 1


def is_interrupted() -> Word:
    if not is_main():
        return 0
    if state.ticked and not state.raised:
        # A handler may call compiled functions, which are no part of this thread's chunk.
        lock, turn = int32(c.PyGILState_Ensure()), c.pthread_getspecific(state.turn_key)
        c.pthread_setspecific(state.turn_key, 0)
        state.ticked = 0
        state.raised = int32(c.PyErr_CheckSignals()) != 0
        state.ticked |= state.raised
        c.pthread_setspecific(state.turn_key, turn)
        c.PyGILState_Release(lock)
    return state.raised


def stops() -> Word:
    """A thread's turn is its team and its chunk. Chunks after one that has failed are given up."""
    turn = c.pthread_getspecific(state.turn_key)
    return is_interrupted() or (turn and turn[1] > atomic_load(address(turn[0].first_failure)))


def cancel(team: Word, chunk: Word) -> None:
    """Stop the chunks after this one."""
    while True:
        first = atomic_load(address(team.first_failure))
        if atomic_replace(address(team.first_failure), first, min(first, chunk)):
            state.cancelling = 1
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
