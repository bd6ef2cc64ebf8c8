"""State that belongs to a `with` block, or to the current scope of a trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from qiln.trace.core import active
from qiln.trace.values import born

T = TypeVar("T")


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for the duration of the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def assigned(owner: Any, **values: Any) -> Iterator[None]:
    """Set attributes of an object for the duration of the block."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def born_if_traced(made: T) -> T:
    """Tell the trace, if there is one, that it made this object and need not guard it."""
    if active.get() is not None:
        born(made)
    return made
