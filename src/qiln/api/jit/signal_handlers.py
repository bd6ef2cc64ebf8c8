"""Keeps Python's signal handlers out of the compiler's way.

Python runs a handler on the main thread, in the context of whatever it interrupts. While that
thread compiles, each handler is replaced in Python's table by a wrapper, which

- runs it outside the trace, so that it gets arrays from compiled functions and adds no nodes;
- carries its exception past the compiler, which would otherwise take it for the program's error;
- defers it while LLVM works, or while another handler compiles. Otherwise a timer that fires faster
  than a compilation ends would nest compilations without end.

What the operating system does with a signal never changes, and Ctrl-C is left alone.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # Ten times as quick as `signal`, with no enums.
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

from qiln.api.jit.reentry import outside_any_trace

_SIGACTION_BYTES = 512
"""More than a `struct sigaction` has anywhere."""


class _Interruption(BaseException):
    """Holds a handler's exception. No `except Exception` catches it."""


class _State:
    main = threading.main_thread().ident
    is_diverting = False
    is_in_handler = False
    deferred: dict[int, Callable[[], Any]] | None = None
    """The handler calls that are waiting, by signal number. None unless they are deferred."""


class _Wrapper:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _State.deferred is not None:
            _State.deferred[number] = partial(self, number, frame)
        elif _State.is_diverting:
            self._interrupt(number, frame)
        else:
            self.handler(number, frame)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        with outside_any_trace():
            outer = _State.is_in_handler
            try:
                # The handler sees the table as the user left it, and may change it.
                _State.is_in_handler = True
                _restore()
                self.handler(number, frame)
            except Exception as error:
                raise _Interruption(error) from None
            finally:
                _State.is_in_handler = outer
                _divert()


def _replace(number: int, handler: Callable[..., Any]) -> None:
    """`signal.signal` would also reset the flags, and any handler that a C library has chained."""
    sigaction, saved = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, saved)
    try:
        _signal.signal(number, handler)
    finally:
        sigaction(number, saved, None)


def _divert() -> None:
    _State.is_diverting = True
    for number in range(1, _signal.NSIG):
        handler = _signal.getsignal(number)
        is_users = callable(handler) and handler is not _signal.default_int_handler
        if is_users and not isinstance(handler, _Wrapper):
            _replace(number, _Wrapper(handler))


def _restore() -> None:
    _State.is_diverting = False
    for number in range(1, _signal.NSIG):
        if isinstance(handler := _signal.getsignal(number), _Wrapper):
            _replace(number, handler.handler)


def _is_main() -> bool:
    return threading.get_ident() == _State.main


@contextmanager
def diverted() -> Iterator[None]:
    """Wrap the handlers for the duration of the block."""
    if _State.is_diverting or not _is_main():
        yield
        return
    error = None
    try:
        try:
            with deferred() if _State.is_in_handler else nullcontext():
                _divert()
                yield
        finally:
            _restore()
    except _Interruption as interruption:
        (error,) = interruption.args
    if error is not None:  # Raised out here, so that the interruption is not its context.
        raise error


@contextmanager
def deferred() -> Iterator[None]:
    """Hold the wrapped handlers back during the block. Each that was due then runs once."""
    if _State.deferred is not None or not _is_main():
        yield
        return
    due: dict[int, Callable[[], Any]] = {}
    try:
        _State.deferred = due
        yield
    finally:
        _State.deferred = None
        with ExitStack() as calls:  # One that raises does not keep the others from running.
            for call in reversed(due.values()):
                calls.callback(call)


def _after_fork() -> None:
    """A thread that forks becomes the main one, which may have been compiling."""
    if not _is_main():
        _State.deferred, _State.is_in_handler = None, False
        _restore()
    _State.main = threading.get_ident()


os.register_at_fork(after_in_child=_after_fork)
