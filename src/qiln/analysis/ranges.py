"""The least and greatest value that an index takes over a window, a kernel or a loop.

The bounds are symbolic sizes, so a caller may compare them now or test them at run time. Inside

    for [%n]  (%i) {  for [%m]  (%j) {  view %a[%i*%m + %j + 1]  }  }

iteration `%i` of the outer loop touches `%m*%i + 1` to `%m*%i + %m`, provided that `%m >= 0`.
Such a proviso is an *assumption*: a size that must not be negative.

`ir/facts.py` answers another question, which is what the front end's checks have proved so far.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qiln import ops
from qiln.analysis.use_def import defined_in
from qiln.ir import ZERO, Atom, Node, Shape, Size, axis, compose, size_of


class Affine(NamedTuple):
    """`step * counter + start`."""

    step: Size
    start: Size

    def ends(self, count: Size) -> tuple[Size, Size]:
        """The first and the last value, as the counter takes `count` values from 0."""
        return self.start, self.start + self.step * (count - 1)

    def least(self, count: Size) -> list[Size]:
        """The end that is the least value, or both ends if the step's sign is unknown."""
        first, last = self.ends(count)
        if self.step.constant is None:
            return [first, last]
        return [last if self.step.constant < 0 else first]


def affine_in(size: Size, counter: Atom) -> Affine | None:
    """None unless the size moves by the same amount at each step of the counter."""
    step = size.coefficient(counter)
    start = size - step * Size.of(counter)
    return None if counter in start.leaves or counter in step.leaves else Affine(step, start)


def window_bounds(size: Size, window: Shape) -> tuple[Size, Size]:
    """The exact least and greatest value of an affine index over a window that is not empty."""
    (origin,) = compose([size], [ZERO] * len(window))
    travels = [size.coefficient(axis(k)) * (length - 1) for k, length in enumerate(window)]
    backwards = sum(((-travel).clamped() for travel in travels), ZERO)
    return origin - backwards, origin + sum((travel.clamped() for travel in travels), ZERO)


def may_be_nonnegative(size: Size) -> bool:
    """False if it is negative for sure, or whenever the values in it are large."""
    if size.constant is not None:
        return size.constant >= 0
    return any(coefficient > 0 for monomial, coefficient in size.terms if monomial)


class Ranges:
    """Bounds over counters that each run from 0 up to their extent, or without end for None."""

    def __init__(self, extents: Mapping[Atom, Size | None]) -> None:
        self.extents = dict(extents)
        self.definitions: dict[Atom, Node] = {}

    def expanded(self, size: Size, assumptions: list[Size]) -> Size:
        """The size with each value in `definitions` replaced by its formula, if it has one."""
        formulas: dict[Atom, Size] = {}
        for leaf in size.leaves & self.definitions.keys():
            node = self.definitions[leaf]
            if isinstance(node.op, ops.SizeOf):
                formulas[leaf] = self.expanded(node.sizes[0], assumptions)
            elif isinstance(node.op, ops.CheckIndex):
                # A checked index is its operand, unless that is negative and wraps around.
                formulas[leaf] = self.expanded(size_of(node.operands[0]), assumptions)
                assumptions.append(formulas[leaf])
        return size.substitute(formulas)

    def bound(self, size: Size, assumptions: list[Size], greatest: bool = False) -> Size | None:
        """The least or greatest value, if one is found. It adds to `assumptions` what it needs."""
        size = self.expanded(size, assumptions)
        while counters := size.leaves & self.extents.keys():
            # The innermost counter goes first, since its extent may mention outer ones.
            counter = max(counters, key=lambda leaf: leaf.key)
            if (line := affine_in(size, counter)) is None:
                return None
            # A symbolic step is assumed not to be negative.
            if line.step.constant is None:
                assumptions.append(line.step)
            rises = line.step.constant is None or line.step.constant > 0
            if rises != greatest:
                size = line.start
            elif (extent := self.extents[counter]) is None:
                return None
            else:
                _, size = line.ends(self.expanded(extent, assumptions).unclamped())
        return size


class Span(NamedTuple):
    """In one iteration, an index lies from `step * counter + low` to `step * counter + high`."""

    step: Size
    low: Size
    high: Size
    assumptions: frozenset[Size]
    """These mention only values from before the loop."""


class LoopRanges(Ranges):
    """Bounds within one iteration of a counted loop, over the loops and kernels inside it."""

    def __init__(self, loop: Node, windows: Mapping[Atom, Size]) -> None:
        """`windows` are further counters with their extents, which stand for axes of views."""
        super().__init__(windows)
        edge = ops.boundary(loop)
        self.counter, self.count = edge.counter, edge.extents[0].unclamped()
        self.inside = defined_in(loop.body) - {self.counter}
        for node in loop.body.walk():
            self.definitions.update(dict.fromkeys(node.results, node))
            if isinstance(node.op, ops.RegionOp):
                inner = node.op.boundary(node)
                self.extents.update(zip(inner.indices, inner.extents, strict=False))

    def _line(self, size: Size, assumptions: list[Size], greatest: bool = False) -> Affine | None:
        """A bound as a function of the loop's counter, if nothing else in the loop affects it."""
        bound = self.bound(size, assumptions, greatest)
        if bound is None or not self.inside.isdisjoint(bound.leaves):
            return None
        return affine_in(bound, self.counter)

    def span(self, index: Size) -> Span | None:
        """None if the index depends on data, or does not move in even steps."""
        todo: list[Size] = []
        low, high = self._line(index, todo), self._line(index, todo, greatest=True)
        # An assumption must hold in every iteration, so take its own least value over the loop.
        seen, assumptions = set[Size](), set[Size]()
        while todo:
            if (assumed := todo.pop()) not in seen:
                seen.add(assumed)
                if (line := self._line(assumed, todo)) is None:
                    return None
                assumptions.update(line.least(self.count))
        if low is None or high is None or low.step != high.step:
            return None
        if not all(map(may_be_nonnegative, assumptions)):
            return None
        unknown = frozenset(size for size in assumptions if size.constant is None)
        return Span(low.step, low.start, high.start, unknown)
