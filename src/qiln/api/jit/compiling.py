"""What holds while a function is traced or compiled: one thread does so at a time."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np

from qiln.api.jit import signal_handlers, turns
from qiln.api.jit.bystanders import setting
from qiln.native.cpu import plain_python
from qiln.trace import Argument, Traced, trace_call, users_part
from qiln.trace.core import History, Limits, Options

T = TypeVar("T")
_FRAMES_PER_LEVEL = 30
_MOST_FRAMES = 15_000
"""More could overflow the C stack."""


class _Settings:
    """Python's own, which the first compilation changes and the last to end puts back.

    Compiling makes many objects and few cycles. Looking for those would take a quarter of it.
    """

    def __init__(self) -> None:
        self.threads: list[int] = []
        """That of each compilation under way."""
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
            # A handler that compiles from here on must find either all of them changed, or none.
            with signal_handlers.deferred():
                self.threads.remove(threading.get_ident())
                if not self.threads:
                    self.restore()

    def restore(self) -> None:
        if self.collects:
            # It is due anyway, and llvmlite's finalisers need the room on the stack.
            gc.collect(0)
            gc.enable()
        if sys.getrecursionlimit() == self.room:
            sys.setrecursionlimit(self.frames)

    def forget_other_threads(self) -> None:
        ours = [thread for thread in self.threads if thread == threading.get_ident()]
        if self.threads and not ours:
            self.restore()
        self.threads = ours


_settings = _Settings()


@contextmanager
def compiling(limits: Limits) -> Iterator[None]:
    """Takes a turn, and makes room on Python's stack for a program that nests to its limit.

    What is computed while compiling must not depend on the caller's error state.
    """
    with (
        turns.turn(),
        signal_handlers.diverted(),
        _settings.changed(limits.depth),
        np.errstate(all="ignore"),
    ):
        yield


def on_one_stack(function: Callable[..., T], *args: Any) -> T:
    """CPython keeps frames in chunks of 16 kB, and maps and unmaps one at each call that crosses.

    The tracer does so thousands of times. This function's large frame gets a chunk of twice its
    size, and the calls below it use the rest.
    """
    return function(*args)


on_one_stack.__code__ = on_one_stack.__code__.replace(co_stacksize=1 << 14)


def run_tracer(
    function: Any,
    arguments: Sequence[Argument],
    keywords: Iterable[str],
    options: Options,
    history: History,
) -> Traced:
    """Every trace starts here. The caller has entered `compiling`."""
    # With this set, a compiled function that is called joins the trace.
    with setting(plain_python, True):
        return on_one_stack(trace_call, function, arguments, list(keywords), options, history)


def trace_afresh(
    function: Any, arguments: Sequence[Argument], keywords: Iterable[str], options: Options
) -> Traced:
    """A trace that learns nothing from earlier calls, and that no compilation follows."""
    __tracebackhide__ = True
    try:
        with compiling(options.limits):
            return run_tracer(function, arguments, keywords, options, History())
    except Exception as error:
        raise error.with_traceback(users_part(error))  # noqa: B904


@contextmanager
def using_llvm() -> Iterator[None]:
    """Neither another thread nor a signal handler gets to compile meanwhile."""
    with turns.turn(), signal_handlers.diverted(), signal_handlers.deferred(), turns.llvm_turn():
        yield


# A child would otherwise inherit LLVM's locks from a thread that it does not have.
_forks: dict[int, ExitStack] = {}


def _before_fork() -> None:
    _forks.setdefault(threading.get_ident(), ExitStack()).enter_context(turns.llvm_turn())


def _after_fork() -> None:
    _forks.pop(threading.get_ident(), ExitStack()).close()


def _in_child() -> None:
    _after_fork()
    turns.forget_other_threads()
    _settings.forget_other_threads()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
