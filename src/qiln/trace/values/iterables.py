"""What a `for` loop can run over without being unrolled.

A `Counted` has a length before the loop starts, and gives a `for` op. A `Pulled` is asked for each
item, and gives a `while` op.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from qiln.ir import CompileError, Failure, Size
from qiln.trace.core import Array, RunTime, as_size, current, implements, integer
from qiln.trace.numbers import compare_sizes, if_negative, negation, require
from qiln.trace.values import conversions
from qiln.trace.values.lists import RunTimeList


class Counted(NamedTuple):
    """A sequence given by its length and a way to get each item."""

    length: Size
    item: Callable[[Size], Any]
    live: RunTimeList | None = None
    """A list whose length at each iteration counts, since the loop may change it."""
    is_independent: bool = False
    """Whether the user has declared the iterations parallel."""


class Pulled(NamedTuple):
    """An iterator of Python's. `pull` gives whether there is a next item, and that item."""

    pull: Callable[[Size], tuple[Any, Callable[[], Any]]]

    def enumerated(self, start: Any = 0) -> Pulled:
        def pull(k: Size) -> tuple[Any, Callable[[], Any]]:
            more, item = self.pull(k)
            return more, lambda: (start + integer(k), item())

        return Pulled(pull)


class Hint:
    """What `unroll` and `nounroll` give while tracing. `MAKERS` has `rolled` for each."""

    MAKERS: ClassVar[dict[Any, bool]] = {}

    def __init__(self, items: Any, rolled: bool) -> None:
        self.items, self.rolled = items, rolled

    def __iter__(self) -> Iterator[Any]:
        yield from self.items


class Range(RunTime):
    """`range` with run-time bounds. Any use but a loop needs their values while tracing."""

    python_type = range

    def __init__(self, start: Any, stop: Any, step: Any, is_independent: bool = False) -> None:
        self.is_independent = is_independent
        start, stop, step = map(conversions.index, (start, stop, step))
        self.start, self.stop, self.step = (integer(as_size(v)) for v in (start, stop, step))
        zero = Failure(ValueError, "range() arg 3 must not be zero")
        require(negation(compare_sizes("equal", as_size(step), 0)), zero)

    def counted(self) -> Counted:
        start, step = as_size(self.start), as_size(self.step)
        length = count(as_size(self.stop - self.start), step)
        return Counted(length, lambda k: integer(start + k * step), None, self.is_independent)

    def concrete(self) -> range:
        return range(*map(operator.index, (self.start, self.stop, self.step)))

    def __iter__(self) -> Iterator[int]:
        return iter(self.concrete())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self.concrete())

    def __len__(self) -> int:
        return len(self.concrete())

    def __getitem__(self, key: Any) -> Any:
        return self.concrete()[key]

    def __eq__(self, other: object) -> bool:
        return self.concrete() == other

    def __repr__(self) -> str:
        return repr(self.concrete())


def count(distance: Size, step: Size) -> Size:
    """The length of `range(0, distance, step)`."""
    distance, stride = if_negative(step, -distance, distance), if_negative(step, -step, step)
    return current().facts.clamp((distance - 1) // stride + 1)


@implements(range)
def make_range(*bounds: Any, is_independent: bool = False) -> Range:
    range(*[1] * len(bounds))  # Raises Python's own TypeError.
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return Range(start, stop, step, is_independent)


def counted(value: Any) -> Counted | None:
    """The value as a counted sequence, or None if it is not one."""
    if isinstance(value, range):
        value = Range(value.start, value.stop, value.step)
    if isinstance(value, Range):
        return value.counted()
    if isinstance(value, RunTimeList):
        return Counted(value.length, value.item, value)
    if isinstance(value, Array) and value.extents:
        return Counted(value.extents[0], lambda k: value[integer(k)])
    return value if isinstance(value, Counted) else None


def _enumerate(items: Counted, start: Any = 0) -> Counted:
    return Counted(items.length, lambda k: (start + integer(k), items.item(k)), items.live)


def _fixed(items: Counted, index: Size) -> Any:
    """An item, for a loop whose length was fixed as it began. A list must still have it."""
    if items.live is not None:
        message = "a list changed its length under zip() or reversed(). Loop over a copy"
        is_unchanged = compare_sizes("equal", items.live.length, items.length)
        require(is_unchanged, Failure(CompileError, message))
    return items.item(index)


def _reversed(items: Counted) -> Counted:
    return Counted(items.length, lambda k: _fixed(items, items.length - 1 - k))


def _zip(*sequences: Counted, strict: bool = False) -> Counted:
    length = sequences[0].length
    for other in sequences[1:]:
        if strict:
            failure = Failure(ValueError, "zip() arguments have lengths {0} and {1}")
            lengths = length, other.length
            require(compare_sizes("equal", *lengths), failure, sizes=lengths)
        else:
            length = current().facts.minimum(length, other.length)
    return Counted(length, lambda k: tuple(_fixed(each, k) for each in sequences))


ADAPTERS: dict[Any, Callable[..., Counted]] = {
    enumerate: _enumerate,
    reversed: _reversed,
    zip: _zip,
}
"""These make iterators, which have state, so they stay rolled only in a loop's own header."""
