"""What a `for` loop can run over without being unrolled."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from qiln import ops
from qiln.ir import Failure, Size, size_of
from qiln.trace.context import current
from qiln.trace.numbers import compare_sizes, negation, require
from qiln.trace.tracers import Array, RunTime, as_size, implements, integer, wrap


class Counted(NamedTuple):
    """A sequence given by its length and a way to get each item."""

    length: Size
    item: Callable[[Size], Any]


class Range(RunTime):
    """`range` with run-time bounds."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = (integer(as_size(v)) for v in (start, stop, step))
        zero = Failure(ValueError, "range() arg 3 must not be zero")
        require(negation(compare_sizes("equal", as_size(step), 0)), zero)

    def counted(self) -> Counted:
        start, step = as_size(self.start), as_size(self.step)
        return Counted(
            count(as_size(self.stop - self.start), step), lambda k: integer(start + k * step)
        )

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


def if_negative(size: Size, then: Size, otherwise: Size) -> Size:
    trace, negative = current(), compare_sizes("less", size, 0)
    if isinstance(known := wrap(negative, weak=True), bool):
        return then if known else otherwise
    return size_of(ops.select(trace, negative, ops.size(trace, then), ops.size(trace, otherwise)))


def count(distance: Size, step: Size) -> Size:
    """How many steps stay short of the distance."""
    distance, stride = if_negative(step, -distance, distance), if_negative(step, -step, step)
    return current().facts.clamp((distance - 1) // stride + 1)


@implements(range)
def _range(*bounds: Any) -> Range:
    range(*[1] * len(bounds))  # Raises Python's own TypeError.
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return Range(start, stop, step)


def counted(value: Any) -> Counted | None:
    if isinstance(value, range):
        value = Range(value.start, value.stop, value.step)
    if isinstance(value, Range):
        return value.counted()
    if isinstance(value, Array) and value.extents:
        return Counted(value.extents[0], lambda k: value[integer(k)])
    return value if isinstance(value, Counted) else None


def _enumerate(items: Counted, start: Any = 0) -> Counted:
    return Counted(items.length, lambda k: (start + integer(k), items.item(k)))


def _reversed(items: Counted) -> Counted:
    return Counted(items.length, lambda k: items.item(items.length - 1 - k))


def _zip(*sequences: Counted, strict: bool = False) -> Counted:
    length = sequences[0].length
    for other in sequences[1:]:
        if strict:
            failure = Failure(ValueError, "zip() arguments have lengths {0} and {1}")
            require(
                compare_sizes("equal", length, other.length), failure, (), [length, other.length]
            )
        else:
            length = current().facts.minimum(length, other.length)
    return Counted(length, lambda k: tuple(each.item(k) for each in sequences))


ADAPTERS: dict[Any, Callable[..., Counted]] = {
    enumerate: _enumerate,
    reversed: _reversed,
    zip: _zip,
}
"""These make iterators, which have state, so they stay rolled only in a loop's own header."""
