"""Code that runs during a trace, or in a copy of its context, without being part of it.

A signal handler, a finalizer, or a thread that was given the context would see the trace, and the
compiled functions that it calls would join that. Here they are told apart, and run as at any time.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

from qiln.ir import is_own_frame
from qiln.native.cpu import plain_python
from qiln.trace import trace_call
from qiln.trace.core import active

T = TypeVar("T")

disabled: ContextVar[bool] = ContextVar("disabled", default=False)
"""What `disable_jit` has set."""


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def outside_any_trace() -> Iterator[None]:
    with setting(active, None), setting(plain_python, disabled.get()):
        yield


def _is_finalizer(frame: FrameType) -> bool:
    """A `__del__`, or a weak reference's callback, whose last argument is the dead reference."""
    code = frame.f_code
    if code.co_name == "__del__":
        return True
    last = frame.f_locals.get(code.co_varnames[code.co_argcount - 1]) if code.co_argcount else None
    return issubclass(type(last), weakref.ref) and weakref.ref.__call__(last) is None  # type: ignore[arg-type]


def is_part_of_trace() -> bool:
    """Whether a trace is on this thread's stack, with no finalizer between it and the caller."""
    frame: FrameType | None = sys._getframe(1) if active.get() is not None else None
    while frame is not None and frame.f_code is not trace_call.__code__:
        if not is_own_frame(frame) and _is_finalizer(frame):
            return False
        frame = frame.f_back
    return frame is not None
