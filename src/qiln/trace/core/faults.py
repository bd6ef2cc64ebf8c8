"""Tells the program's own exceptions from those that may be faults of the compiler.

An exception that tracing meets is raised at run time, where the code that met it would run. That is
right only if Python would raise it too. So one that nothing raised on purpose is a suspect: if the
finished program can still raise it, its statement is left to Python, which shows the truth.
"""

from __future__ import annotations

import dis
import os
import traceback
from typing import Any

from qiln import ops
from qiln.ir import CompileError, Region, VerifyError, is_own_frame
from qiln.trace.core.context import current

_RAISE = dis.opmap["RAISE_VARARGS"]
_OF_BAD_ARGUMENTS = (TypeError, ValueError, IndexError, ArithmeticError)
"""What NumPy and Python raise when qiln passes the program's values on to them."""


class Suspects(list[tuple[Exception, CompileError | None]]):
    """The exceptions met so far. One that may be the compiler's own has an error beside it."""


def is_deliberate(error: Exception) -> bool:
    """Whether a `raise` statement made it, and not an operation that failed."""
    if isinstance(error, AssertionError | VerifyError) or error.__traceback__ is None:
        return False
    last = error.__traceback__
    while last.tb_next is not None:
        last = last.tb_next
    return last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE


def variables_at(error: Exception) -> dict[str, Any]:
    """Those of the function that raised it, which show what it was given. None of qiln's count."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return dict(frames[-1].f_locals) if frames and not is_own_frame(frames[-1]) else {}


def examine(error: Exception) -> None:
    """Note an exception as it leaves a statement, unless it has been noted."""
    trace = current()
    if isinstance(error, CompileError):
        trace.fallback.attach(error)
    elif not isinstance(error, RecursionError) and all(error is not e for e, _ in trace[Suspects]):
        doubt = None
        is_likely_right = trace.needs_native and isinstance(error, _OF_BAD_ARGUMENTS)
        if not (is_deliberate(error) or is_likely_right):
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{os.path.basename(place.filename)}, line {place.lineno}"
            doubt = CompileError(f"compiling it raised {error!r} in {where}", trace.location)
            trace.fallback.attach(doubt)
        trace[Suspects].append((error, doubt))


def doubt_about(error: BaseException | None) -> CompileError | None:
    return next((doubt for each, doubt in current()[Suspects] if each is error), None)


def require_no_doubts(body: Region) -> None:
    if any(doubt for _, doubt in current()[Suspects]):
        for node in body.walk():
            if isinstance(node.op, ops.Check) and (doubt := doubt_about(node.op.failure.prototype)):
                raise doubt
