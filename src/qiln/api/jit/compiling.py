"""Sets the process up for tracing and compiling, and starts every trace.

`compiling` is the context of all such work, and `run_tracer` is the only caller of `trace_call`.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from qiln.api.core import setting
from qiln.api.jit import signal_handlers
from qiln.api.jit.compile_queue import forget_other_threads, llvm_turn, turn
from qiln.native.cpu import plain_python
from qiln.trace import Argument, Traced, trace_call, users_part
from qiln.trace.calls import inner_modes
from qiln.trace.core import History, Limits, Options

T = TypeVar("T")
_FRAMES_PER_LEVEL = 30
_MOST_FRAMES = 15_000
"""More could overflow the C stack."""


class _Settings:
    """Python's recursion limit and collector. They are restored when the last compilation ends.

    Compiling makes many objects and few cycles, so the collector would waste a quarter of its time.
    """

    def __init__(self) -> None:
        self.threads: list[int] = []
        """The thread of each compilation that is under way."""
        self.collects, self.frames, self.room = True, 0, 0

    @contextmanager
    def changed(self, depth: int) -> Iterator[None]:
        frames = sys.getrecursionlimit()
        before = gc.isenabled(), frames
        self.threads.append(threading.get_ident())
        try:
            if len(self.threads) == 1:
                self.collects, self.frames = before
            self.room = max(frames, min(frames + _FRAMES_PER_LEVEL * depth, _MOST_FRAMES))
            gc.disable()
            sys.setrecursionlimit(self.room)
            yield
        finally:
            # A signal handler that compiles must not find the settings half restored.
            with signal_handlers.deferred():
                self.threads.remove(threading.get_ident())
                if not self.threads:
                    self.restore()

    def restore(self) -> None:
        if self.collects:
            # Collect before the limit is lowered, since llvmlite's finalisers need the stack.
            gc.collect(0)
            gc.enable()
        if sys.getrecursionlimit() == self.room:  # Otherwise the user has set it meanwhile.
            sys.setrecursionlimit(self.frames)

    def forget_other_threads(self) -> None:
        ours = [thread for thread in self.threads if thread == threading.get_ident()]
        if self.threads and not ours:
            self.restore()
        self.threads = ours


_settings = _Settings()


@contextmanager
def compiling(limits: Limits) -> Iterator[None]:
    """Wait for this thread's turn, and make room on Python's stack for the deepest program.

    NumPy's error state is reset, since what is computed now must not depend on the caller's.
    """
    with (
        turn(),
        signal_handlers.diverted(),
        _settings.changed(limits.depth),
        np.errstate(all="ignore"),
    ):
        yield


def on_one_stack(function: Callable[..., T], *args: Any) -> T:
    """Call the function with room for all its frames in one chunk of CPython's frame stack.

    Chunks have 16 kB, and each call that crosses into a new one maps and unmaps memory, which the
    tracer would do thousands of times. This function's frame is made huge, so it gets a chunk of
    twice its size, and the calls below it use the rest.
    """
    return function(*args)


on_one_stack.__code__ = on_one_stack.__code__.replace(co_stacksize=1 << 14)


def run_tracer(
    function: Any,
    arguments: Sequence[Argument],
    keywords: Iterable[str],
    options: Options,
    history: History,
    is_strict: bool = False,
) -> Traced:
    """Trace a call. The caller must have entered `compiling`.

    With `is_strict`, the program also repeats NumPy's operations in NumPy, to report their errors.
    """
    # With `plain_python` set, a compiled function skips its machine code and joins the trace.
    with setting(plain_python, True), setting(inner_modes, () if is_strict else None):
        return on_one_stack(trace_call, function, arguments, list(keywords), options, history)


def trace_afresh(
    function: Any, arguments: Sequence[Argument], keywords: Iterable[str], options: Options
) -> Traced:
    """Trace a call that is not going to be compiled, with no history of earlier calls."""
    __tracebackhide__ = True
    try:
        with compiling(options.limits):
            return run_tracer(function, arguments, keywords, options, History())
    except Exception as error:
        raise error.with_traceback(users_part(error))  # noqa: B904


@contextmanager
def using_llvm() -> Iterator[None]:
    """Keep other threads and signal handlers from compiling during the block."""
    with turn(), signal_handlers.diverted(), signal_handlers.deferred(), llvm_turn():
        yield


# A fork waits until no thread is in LLVM, or the child would inherit locks that nobody releases.
_forks: dict[int, ExitStack] = {}


def _before_fork() -> None:
    _forks.setdefault(threading.get_ident(), ExitStack()).enter_context(llvm_turn())


def _after_fork() -> None:
    _forks.pop(threading.get_ident(), ExitStack()).close()


def _in_child() -> None:
    _after_fork()
    forget_other_threads()
    _settings.forget_other_threads()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
