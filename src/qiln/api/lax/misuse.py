"""Raises a misuse of `lax` at compile time, even if it is found in a branch that never runs.

An ordinary exception in a traced branch or loop is raised only when that code runs. JAX raises
these errors whatever the path, so they leave the branch as a signal instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from qiln.api.core import setting
from qiln.trace.calls import aware
from qiln.trace.core import Signal

_passed_refs: ContextVar[tuple[Any, ...]] = ContextVar("passed_refs", default=())


class _Misuse(Signal):
    """Carries an exception out to `reporting`."""


def misuse(error: Exception) -> NoReturn:
    raise _Misuse(error)


@contextmanager
def reporting(refs: Sequence[Any] = ()) -> Iterator[None]:
    """Raise any misuse in the block. `refs` are operands, which a branch must not close over."""
    try:
        with setting(_passed_refs, (*_passed_refs.get(), *refs)):
            yield
    except _Misuse as signal:
        raise signal.args[0] from None


@aware
def require_not_passed(ref: Any) -> None:
    if any(ref is each for each in _passed_refs.get()):
        misuse(ValueError("a ref was both passed to a branch and closed over by it. Do only one"))
