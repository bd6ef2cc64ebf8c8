"""What holds while a function is traced or compiled: one thread does so at a time."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from qiln.trace import Limits

_FRAMES_PER_LEVEL = 30
_MOST_FRAMES = 15_000
"""More could overflow the C stack."""

lock = threading.RLock()

# A child would otherwise inherit this lock, and LLVM's, from a thread that it does not have.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@contextmanager
def compiling(limits: Limits) -> Iterator[None]:
    """Takes the lock, and makes room on Python's stack for a program that nests to its limit.

    Compiling makes many objects and few cycles. Looking for those would take a quarter of it.
    """
    with lock:
        collects, frames = gc.isenabled(), sys.getrecursionlimit()
        room = max(frames, min(frames + _FRAMES_PER_LEVEL * limits.depth, _MOST_FRAMES))
        try:
            gc.disable()
            sys.setrecursionlimit(room)
            yield
        finally:
            if collects:
                gc.enable()
            if sys.getrecursionlimit() == room:
                sys.setrecursionlimit(frames)
