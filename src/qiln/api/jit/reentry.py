"""Decides whether a call of a compiled function joins the current trace, or runs on its own.

A signal handler, a finalizer, or a thread with a copy of the context can see a trace that it has
nothing to do with. The compiled functions that it calls must run as they would at any other time.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from qiln.api.core import setting
from qiln.ir import is_own_frame
from qiln.native.cpu import plain_python
from qiln.trace import trace_call
from qiln.trace.core import active

disabled: ContextVar[bool] = ContextVar("disabled", default=False)
"""What `disable_jit` has set."""


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Run compiled functions as plain Python, in this thread, for a while."""
    with setting(disabled, disable), setting(plain_python, disable):
        yield


@contextmanager
def outside_any_trace() -> Iterator[None]:
    """Hide the current trace from the code in the block."""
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
    # Python calls a finalizer with no hook and no change of context, so only the stack shows it.
    frame: FrameType | None = sys._getframe(1) if active.get() is not None else None
    while frame is not None and frame.f_code is not trace_call.__code__:
        if not is_own_frame(frame) and _is_finalizer(frame):
            return False
        frame = frame.f_back
    return frame is not None
