"""How `lax` reports a misuse that it finds inside a branch, and which refs a branch was passed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from qiln.trace.calls import aware
from qiln.trace.core import Signal

_lent: ContextVar[tuple[Any, ...]] = ContextVar("lent", default=())


class _Misuse(Signal):
    """An ordinary exception would be raised only if the branch or the loop ran."""


def misuse(error: Exception) -> NoReturn:
    raise _Misuse(error)


@contextmanager
def reporting(lent: Sequence[Any] = ()) -> Iterator[None]:
    """Raises what `misuse` is given in here. The `lent` refs must not be used meanwhile."""
    token = _lent.set((*_lent.get(), *lent))
    try:
        yield
    except _Misuse as signal:
        raise signal.args[0] from None
    finally:
        _lent.reset(token)


@aware
def require_not_lent(ref: Any) -> None:
    if any(ref is each for each in _lent.get()):
        misuse(ValueError("a ref was both passed to a branch and closed over by it. Do only one"))
