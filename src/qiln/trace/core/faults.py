"""Tells the program's own exceptions from those that may be faults of the compiler.

An exception that tracing meets is raised at run time, where the code that met it would run. That is
right only if Python would raise it too. So an exception that nothing raised on purpose gets a
*doubt*, which is a `CompileError`. If the finished program can still raise that exception, the
doubt is raised instead, and so the statement is left to Python.
"""

from __future__ import annotations

import dis
import os
import traceback
from types import TracebackType
from typing import Any

from qiln import ops
from qiln.ir import CompileError, Region, VerifyError, is_own_frame
from qiln.trace.core.context import current

_RAISE = dis.opmap["RAISE_VARARGS"]
_OF_BAD_ARGUMENTS = (TypeError, ValueError, IndexError, ArithmeticError)
"""What NumPy and Python raise when qiln passes the program's values on to them."""


class Suspects(list[tuple[Exception, CompileError | None]]):
    """The exceptions met so far, each with its doubt or None."""


def accept(error: Exception) -> None:
    """Note that Python would raise this exception too."""
    current()[Suspects].append((error, None))


def is_accepted(error: Exception) -> bool:
    """Whether it has been met before, and is beyond doubt."""
    return any(each is error for each, _ in current()[Suspects]) and not doubt_about(error)


def _origin(error: Exception) -> TracebackType | None:
    """The entry of its traceback for the frame that raised it."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def is_deliberate(error: Exception) -> bool:
    """Whether a `raise` statement made it, and not an operation that failed.

    The class cannot tell. qiln and NumPy raise a plain `ValueError` for a bad shape, as the user
    expects, and a fault in the compiler may raise one too.
    """
    if isinstance(error, AssertionError | VerifyError) or (origin := _origin(error)) is None:
        return False
    return origin.tb_frame.f_code.co_code[origin.tb_lasti] == _RAISE


def variables_at(error: Exception) -> dict[str, Any]:
    """The local variables of the function that raised it, or none if that is one of qiln's."""
    origin = _origin(error)
    return dict(origin.tb_frame.f_locals) if origin and not is_own_frame(origin.tb_frame) else {}


def examine(error: Exception) -> None:
    """Classify an exception as it leaves a statement, unless an inner one has done so."""
    trace = current()
    if isinstance(error, CompileError):
        trace.fallback.attach(error)
    elif not isinstance(error, RecursionError) and all(error is not e for e, _ in trace[Suspects]):
        doubt = None
        # Under a derivative or in a circuit, Python could not take the statement over.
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
    """Raise the doubt about any exception that the finished program can still raise."""
    if any(doubt for _, doubt in current()[Suspects]):
        for node in body.walk():
            if isinstance(node.op, ops.Check) and (doubt := doubt_about(node.op.failure.prototype)):
                raise doubt
