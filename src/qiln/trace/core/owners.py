"""Lets each module keep its own state in a trace, a plan or a scope, without those knowing it."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")


class StateByOwner:
    """Holds one instance of any class: `trace[Objects]` is this trace's `Objects`.

    An instance is made, with no arguments, when it is first asked for. One that needs arguments, or
    that must be made in the outermost scope, is stored beforehand.
    """

    def __init__(self) -> None:
        self._state: dict[type, Any] = {}

    def __getitem__(self, kind: type[T]) -> T:
        state: T | None = self._state.get(kind)
        if state is None:
            state = self._state[kind] = kind()
        return state

    def __setitem__(self, kind: type[T], state: T) -> None:
        self._state[kind] = state
