"""The faster form of a nest, and the tests of sizes under which it runs.

Small nests run as they were written. No result depends on the number of strips.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from math import prod
from typing import NamedTuple

from qiln import ops
from qiln.analysis.nests import For, Item
from qiln.ir import (
    FLOAT64,
    INDEX,
    Atom,
    Builder,
    Const,
    Location,
    Operand,
    Shape,
    Size,
    Var,
    size_of,
)

THREADED_WORK = 200_000
"""From so many iterations on, a nest is cut into strips for the threads."""


class AtLeast(NamedTuple):
    """The test that a product of sizes reaches a number. None of them may be negative."""

    sizes: Shape
    least: int

    @staticmethod
    def of(sizes: Iterable[Size], least: int) -> AtLeast:
        return AtLeast(tuple(sorted(sizes, key=lambda size: size.key)), max(least, 1))

    @property
    def outcome(self) -> bool | None:
        """None unless it is known before run time."""
        numbers = [size.constant for size in self.sizes if size.constant is not None]
        return prod(numbers) >= self.least if len(numbers) == len(self.sizes) else None

    def emit(self, builder: Builder) -> Operand:
        values = [ops.size(builder, size) for size in self.sizes]
        if len(values) > 1:
            values = [ops.convert(builder, value, FLOAT64) for value in values]  # No overflow.
        total = reduce(partial(ops.ufunc, builder, "multiply"), values)
        return ops.ufunc(builder, "greater_equal", total, Const(self.least, total.dtype))


def mean_extents(path: Sequence[For]) -> list[Size]:
    """The extent of each loop, with the loops around it halfway."""
    middles: dict[Atom, Size] = {}
    extents = []
    for loop in path:
        extents.append((loop.stop - loop.start).substitute(middles).clamped())
        middles[loop.counter] = loop.start.substitute(middles) + extents[-1] // 2
    return extents


def divided_up(size: Size, divisor: Size | int) -> Size:
    return (size + divisor - 1) // divisor


@dataclass
class Version:
    """The fields `long`, `ranges` and `strips` are those of `Writer`.

    `setup` has the scalar nodes that the items need before them.
    """

    items: list[Item] = field(default_factory=list)
    tests: list[AtLeast] = field(default_factory=list)
    remarks: list[tuple[Location, str]] = field(default_factory=list)
    setup: Builder = field(default_factory=Builder)
    long: set[Var] = field(default_factory=set)
    ranges: dict[Var, tuple[Size, Size]] = field(default_factory=dict)
    strips: set[Var] = field(default_factory=set)

    def remark(self, item: Item, text: str) -> None:
        self.remarks.append((item.location, text))

    def value(self, size: Size) -> Size:
        """The size under a name of its own, which keeps the indices short."""
        return size_of(ops.size(self.setup, size))

    def cut(self, loop: For, width: Size) -> For:
        """A loop over strips of this width. Its body is the loop over one strip."""
        strip = Var(INDEX, "strip")
        start = loop.start + width * Size.of(strip)
        stop = start + width - (start + width - loop.stop).clamped()
        self.strips.add(strip)
        self.ranges[loop.counter] = start, stop
        count = self.value(divided_up(loop.stop - loop.start, width))
        part = replace(loop, start=start, stop=stop)
        return For(strip, Size.of(0), count, (part,), loop.location)

    def cut_evenly(self, loop: For, widest: Size, unit: int, parts: Size | int = 1) -> Size:
        """A width of at most about `widest`, that gives a multiple of `parts` strips."""
        extent = self.value(loop.stop - loop.start)
        count = self.value(divided_up(extent, widest * parts) * parts)
        return self.value(divided_up(divided_up(extent, count), unit) * unit)

    def cut_for_threads(self, loop: For, path: Sequence[For], widest: int, unit: int) -> For:
        """Cut a loop with independent iterations. It stays whole if the `path` has little work."""
        setup = self.setup
        threads = Size.of(setup.emit(ops.Threads(), (), INDEX))
        narrow = ops.size(setup, self.cut_evenly(loop, Size.of(widest), unit, threads))
        is_large = AtLeast.of(mean_extents(path), THREADED_WORK).emit(setup)
        width = ops.select(setup, is_large, narrow, ops.size(setup, loop.stop - loop.start))
        return replace(self.cut(loop, size_of(width)), op=ops.Loop(blocks=True))
