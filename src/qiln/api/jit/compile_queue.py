"""Makes threads compile one at a time, in the order in which they ask, without deadlocks.

Tracing and passes run the user's code, which may wait for a thread that needs to compile too, so a
plain lock could deadlock. Instead, a thread that stays in one call out of qiln for half a second
counts as *stalled*, and the others go ahead. If it was waiting for them, their work nests inside
its own. If it was only slow, the worst outcome is a variant that is compiled twice.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from qiln.ir import is_own_frame

_STALL_SECONDS, _POLL_SECONDS = 0.5, 0.02


class _Turn:
    """A thread's place in the queue."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.has_started = False
        self.unfinished = threading.Lock()
        self.unfinished.acquire()
        self.place: tuple[FrameType, int] | None = None
        """The instruction in qiln's code at which its thread has been seen ever since `since`."""
        self.since = 0.0

    def has_stalled(self) -> bool:
        frame = sys._current_frames().get(self.thread)
        while frame is not None and not is_own_frame(frame):
            frame = frame.f_back
        place = frame and (frame, frame.f_lasti)
        # Waiting in the queue or working in LLVM is slow, but never waits for the user's code.
        if place != self.place or not self.has_started or self.thread in _in_llvm:
            self.place, self.since = place, time.monotonic()
        return time.monotonic() - self.since > _STALL_SECONDS

    def wait(self) -> None:
        # A waiter that is interrupted may keep the lock, so the queue is checked as well.
        while self in _queue and not self.has_stalled():
            if self.unfinished.acquire(timeout=_POLL_SECONDS):
                self.unfinished.release()


_queue: list[_Turn] = []
"""Each change is one atomic operation, since a signal handler may ask for a turn at any point."""
_llvm, _in_llvm = threading.RLock(), list[int]()


@contextmanager
def turn() -> Iterator[None]:
    """Wait until it is this thread's turn to compile. Turns of one thread may nest."""
    own = _Turn()
    try:
        _queue.append(own)
        queue = list(_queue)
        ours = [other for other in queue if other.thread == own.thread]
        if not any(other.has_started for other in ours):
            for other in queue[: queue.index(ours[0])]:
                other.wait()
        own.has_started = True
        yield
    finally:
        if own in _queue:
            _queue.remove(own)
        own.unfinished.release()
        own.place = None


@contextmanager
def llvm_turn() -> Iterator[None]:
    """A turn that nobody overtakes, for work that runs none of the user's code."""
    with turn(), _llvm:
        try:
            _in_llvm.append(threading.get_ident())
            yield
        finally:
            del _in_llvm[-1:]


def forget_other_threads() -> None:
    """Called in the child of a fork, where they no longer exist."""
    _queue[:] = [each for each in _queue if each.thread == threading.get_ident()]
