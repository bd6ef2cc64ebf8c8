"""The run-time half of keeping compiled code and Python in step. One `Mirror` serves one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln import ops
from qiln.ir import CompileError
from qiln.ir.guards import MISSING, Action

Getter = Callable[[Any, Any, Any], Any]


class Watch(NamedTuple):
    """Something that compiled code has read: `get(owner, key, MISSING)`, or else its `Contents`.

    `demote` has the function compiled again, to read it from Python each time.
    """

    get: Getter | None
    key: Any
    name: str
    demote: Callable[[], None]


class Contents:
    """The items of a container, or the keys of a dict, as a value that can be watched."""

    def __init__(self, container: Any) -> None:
        self.items = list(container)

    def get(self, container: Any, key: Any, default: Any) -> Contents:
        is_same = len(container) == len(self.items) and all(
            map(operator.is_, container, self.items)
        )
        return self if is_same else Contents(container)


def write(owner: Any, action: Action | None, key: Any, value: Any) -> None:
    """Change one member of an outside object, or with no `action` all the items of a list."""
    if action is None:
        owner[:] = value
    elif value is MISSING:
        (vars(owner) if action == Action.ATTRIBUTE else owner).pop(key, None)
    elif action == Action.ATTRIBUTE:
        object.__setattr__(owner, key, value)
    else:
        owner[key] = value


class Mirror:
    """What compiled code takes the outside to hold, and the locks of its generators."""

    def __init__(
        self, watches: Sequence[Watch], owners: Sequence[Any], generators: Sequence[Any]
    ) -> None:
        self.held: list[Any] = []
        self.slots: dict[tuple[int, Any], list[Any]] = {}
        for watch, owner in zip(watches, owners, strict=True):
            get, key = watch.get, watch.key
            get = get or Contents(owner).get
            self.slots[id(owner), key] = [get, owner, key, get(owner, key, MISSING), watch]
        self.watched = list(self.slots.values())
        # One order for all threads, so that two that share several generators do not deadlock.
        self.locks = sorted((each.bit_generator.lock for each in generators), key=id)
        self.acquire()

    def acquire(self) -> None:
        for lock in self.locks:
            lock.acquire()
            self.held.append(lock)

    def release(self) -> None:
        while self.held:
            self.held.pop().release()

    __del__ = release

    def publish(self, owner: Any, action: Action | None, key: Any, value: Any) -> None:
        write(owner, action, key, value)
        if slot := self.slots.get((id(owner), key)):
            slot[3] = value

    def has_changed(self) -> bool:
        for get, owner, key, expected, _ in self.watched:
            if get(owner, key, MISSING) is not expected:
                return True
        return False

    def reread(self, owner: Any, key: Any, old: Any) -> Any:
        """A number, if it still has the type that it was compiled for."""
        slot = self.slots.get((id(owner), key))
        if slot is None or type(now := slot[0](owner, key, MISSING)) is not type(old):
            return old
        if now is slot[3]:
            return old
        slot[3] = now
        return now

    def check(self) -> None:
        for slot in self.watched:
            get, owner, key, expected, watch = slot
            now = slot[3] = get(owner, key, MISSING)
            is_plain = type(now) is type(expected) and isinstance(
                now, int | float | str | np.number
            )
            if now is not expected and not (is_plain and now == expected):
                watch.demote()
                raise CompileError(
                    f"{watch.name} was changed during this call, by code that qiln could not see "
                    "while compiling. The next call will read it from Python each time"
                )


def begin(watches: Sequence[Watch], *objects: Any) -> tuple[Any, ...]:
    """The objects are the owner of each watch, and then the generators. Also gives their words."""
    generators = objects[len(watches) :]
    mirror = Mirror(watches, objects[: len(watches)], generators)
    return mirror, *(word for each in generators for word in ops.generator_words(each))
