"""The run-time half of `sync.py`. One `Mirror` serves one call of a compiled function.

It holds what the compiled code takes each watched member to be. After a call into Python,
`has_changed` compares those with the real members by identity. If any differs, numbers are read
again, and any other change is an error.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from qiln import ops
from qiln.ir import MISSING, Action, CompileError
from qiln.trace.syntax import nested_code
from qiln.trace.values import write, write_counter


class Watch(NamedTuple):
    """A member that compiled code has read: `get(owner, key, MISSING)`, or else its `Contents`.

    `demote` has the function compiled again, to read it from Python each time. It is None if the
    program has no more use for the value once Python has run.
    """

    get: Callable[[Any, Any, Any], Any] | None
    key: Any
    name: str
    demote: Callable[[], None] | None


class Contents:
    """The items of a container, or the keys of a dict, as a value that can be watched."""

    def __init__(self, container: Any) -> None:
        self.items = list(container)

    def get(self, container: Any, key: Any, default: Any) -> Contents:
        """Itself while the container holds the same objects, so that `is` detects a change."""
        is_same = len(container) == len(self.items)
        is_same = is_same and all(map(operator.is_, container, self.items))
        return self if is_same else Contents(container)


def publish(
    owner: Any, action: Action, key: Any, value: Any, expected: list[Any], place: int
) -> None:
    """Writes a watched member, and tells the mirror to expect the new value."""
    write(owner, action, key, value)
    expected[place] = value


def update(
    owner: Any, action: Action, key: Any, number: Any, expected: list[Any], place: int, adds: bool
) -> None:
    """Publishes a number if it is new. Writing it again could undo another thread's write."""
    last = expected[place]
    is_same = type(number) is type(last) and number == last
    if not is_same or (not number and str(number) != str(last)):  # 0.0 and -0.0 differ.
        if adds:
            write_counter(owner, action, key, number, last)
        else:
            write(owner, action, key, number)
        expected[place] = number


@cache
def _comparison(count: int) -> CodeType:
    """The code of `has_changed`, unrolled. A loop would take three times as long."""
    params = "".join(f", get{k}, owner{k}, key{k}" for k in range(count))
    tests = (f"get{k}(owner{k}, key{k}, missing) is not expected[{k}]" for k in range(count))
    text = f"def has_changed(expected, missing{params}): return {' or '.join(tests) or False}"
    return nested_code(compile(text, "<mirror>", "exec"))[0]


class Mirror:
    """What compiled code takes the outside to hold, and the locks of its random generators."""

    def __init__(
        self, watches: Sequence[Watch], owners: Sequence[Any], generators: Sequence[Any]
    ) -> None:
        self.held: list[Any] = []
        self.watches = watches
        self.reads = [
            (watch.get or Contents(owner).get, owner, watch.key)
            for watch, owner in zip(watches, owners, strict=True)
        ]
        self.expected = [get(owner, key, MISSING) for get, owner, key in self.reads]
        given = self.expected, MISSING, *(part for read in self.reads for part in read)
        self.has_changed = FunctionType(_comparison(len(watches)), {}, None, given)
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

    def _now(self, number: int) -> Any:
        get, owner, key = self.reads[number]
        return get(owner, key, MISSING)

    def reread(self, number: int, old: Any) -> Any:
        """A watched number's present value, or `old` if it is unchanged or has another type."""
        now = self._now(number)
        if now is self.expected[number] or type(now) is not type(old):
            return old
        self.expected[number] = now
        return now

    def check(self, reread: Sequence[int]) -> None:
        """Raises if a member has changed that the program took to be constant.

        Another thread may change one of the `reread` numbers again at once. That is no error, and
        is picked up after the next call.
        """
        for number, watch in enumerate(self.watches):
            now, expected = self._now(number), self.expected[number]
            is_alike = type(now) is type(expected)
            if now is expected or (is_alike and number in reread):
                continue
            is_value = is_alike and isinstance(now, int | float | str | np.number)
            if watch.demote is not None and not (is_value and now == expected):
                watch.demote()
                raise CompileError(
                    f"{watch.name} was changed during this call, by code that qiln could not see "
                    "while compiling. The next call will read it from Python each time"
                )
            self.expected[number] = now


def begin(watches: Sequence[Watch], numbers: dict[int, Any], *objects: Any) -> tuple[Any, ...]:
    """Makes a call's mirror. Gives it, two of its attributes, and the generators' state words.

    `objects` are the owner of each watch, and then the generators. `numbers` are the values that
    the program starts with for some of the watches.
    """
    generators = objects[len(watches) :]
    mirror = Mirror(watches, objects[: len(watches)], generators)
    for place, number in numbers.items():
        if number != mirror.expected[place]:
            mirror.expected[place] = number
    words = (word for each in generators for word in ops.generator_words(each))
    return mirror, mirror.expected, mirror.has_changed, *words
