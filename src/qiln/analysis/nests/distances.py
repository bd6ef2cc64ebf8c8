"""Dependences between the iterations of a nest, with their distance and direction vectors.

Two references *meet* in the pairs of iterations in which they touch the same element. That is a
system of inequalities: the bounds of both sets of loops, and one equation for each axis. In

    for i in 1..n:
        for j in 0..m - 1:
            a[i, j] = a[i - 1, j + 1]

the write meets the read one step of `i` later and one of `j` earlier: at the distance `(1, -1)`, in
the direction `(<, >)`. An axis whose index depends on data gives no equation. So a dependence that
is not reported does not exist, but one that is reported may not exist either.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from qiln.analysis.nests.inequalities import bounds, implies, is_satisfiable
from qiln.analysis.nests.statements import For, Reference, references
from qiln.ir import INDEX, Atom, Size, Var


class Distance(NamedTuple):
    """The limits of the sink's counter less the source's. None stands for no limit."""

    least: int | None
    most: int | None

    @property
    def direction(self) -> str:
        """How the source's counter compares with the sink's."""
        if self.least is not None and self.least >= 0:
            return "=" if self.most == 0 else "<" if self.least else "<="
        if self.most is not None and self.most <= 0:
            return ">" if self.most else ">="
        return "*"


class Dependence(NamedTuple):
    """The source must come before the sink. There is a distance for each loop around both."""

    source: Reference
    sink: Reference
    distances: tuple[Distance, ...]


class Meeting:
    """The iterations in which two references to one array touch the same element.

    The counters of loops around `a.loops` and `b.loops` are the same for both.
    """

    def __init__(self, a: Reference, b: Reference) -> None:
        self.copies: dict[Atom, Size] = {loop.counter: Size.of(Var(INDEX)) for loop in b.loops}
        """The counters of `b`, which has its own."""
        self.nonnegative = a.constraints + [size.substitute(self.copies) for size in b.constraints]
        self.zero = [x - y.substitute(self.copies) for x, y in _equal_subscripts(a, b)]

    def gap(self, loop: For, other: For | None = None) -> Size:
        """The counter of `b` less that of `a`. If `b` is in another loop, that is `other`."""
        return self.copies[(other or loop).counter] - Size.of(loop.counter)

    def is_possible(self, *nonnegative: Size, same: Iterable[For] = ()) -> bool:
        """Whether they may meet with no size negative, in one iteration of the `same` loops."""
        zero = [*self.zero, *map(self.gap, same)]
        # Most pairs have an axis that rules the question out at once.
        if any(
            (size + sign * z).constant == -1
            for size in nonnegative
            for z in zero
            for sign in (1, -1)
        ):
            return False
        return is_satisfiable([*self.nonnegative, *nonnegative], zero)

    def distance(
        self, loop: For, other: For | None = None, *nonnegative: Size, same: Iterable[For] = ()
    ) -> Distance | None:
        """The limits of the `gap`, under the conditions of `is_possible`. None if it is not."""
        zero = [*self.zero, *map(self.gap, same)]
        found = bounds(self.gap(loop, other), [*self.nonnegative, *nonnegative], zero)
        return found and Distance(*found)


def _equal_subscripts(a: Reference, b: Reference) -> Iterator[tuple[Size, Size]]:
    for x, y in zip(a.element, b.element, strict=True):
        if any(ref.statement.definitions.keys() & size.leaves for ref, size in ((a, x), (b, y))):
            continue
        first, second = _row_and_column(x, a), _row_and_column(y, b)
        if first and second and first[0] == second[0]:
            yield from zip(first[1:], second[1:], strict=True)
        else:
            yield x, y


def _row_and_column(size: Size, ref: Reference) -> tuple[Size, Size, Size] | None:
    """Split an index such as `i*n + j` into `n`, `i` and `j`, if `0 <= j < n` is sure."""
    counters = {loop.counter for loop in ref.loops}
    products = (m for m, _ in size.terms if len(m) == 2 and len(counters.intersection(m)) == 1)
    width = next((atom for m in products for atom in m if atom not in counters), None)
    if width is None or not counters.isdisjoint((length := Size.of(width)).leaves):
        return None
    row = size.coefficient(width)
    column, known = size - row * length, ref.constraints
    fits = implies(known, column) and implies(known, length - 1 - column)
    return (length, row, column) if fits else None


def conflicts(
    first: Sequence[Reference], second: Sequence[Reference], reorders_sums: bool = False
) -> Iterator[tuple[Reference, Reference]]:
    """The pairs on one array of which at least one writes.

    If it `reorders_sums`, two additions to a running total are no such pair.
    """
    written = {ref.array for ref in (*first, *second) if ref.writes}
    second = [ref for ref in second if ref.array in written]
    for a in first:
        for b in second if a.array in written else ():
            is_pair = a.array is b.array and (a.writes or b.writes)
            if is_pair and not (reorders_sums and a.is_total and b.is_total):
                yield a, b


def _meetings(loop: For, reorders_sums: bool) -> Iterator[Meeting]:
    """Those of the conflicts in a loop, without repeats."""
    refs, seen = references([loop]), set()
    for a, b in conflicts(refs, refs, reorders_sums):
        if (
            key := (a.element, a.loops, a.statement.domain, b.element, b.loops, b.statement.domain)
        ) not in seen:
            seen.add(key)
            yield Meeting(a, b)


def carries_dependence(loop: For, reorders_sums: bool = False, within: For | None = None) -> bool:
    """Whether an iteration may touch an element that another one writes.

    If the loop is all that is `within` an outer one, iterations from all of its runs count.
    """
    return any(m.is_possible(m.gap(loop) - 1) for m in _meetings(within or loop, reorders_sums))


def is_independent(loop: For) -> bool:
    """Whether the loop carries no dependence but sums of scalars, as vectors and threads need."""
    refs = references([loop])
    pairs = conflicts(refs, refs)
    meetings = (Meeting(a, b) for a, b in pairs if a.array.shape or not (a.is_total and b.is_total))
    return not any(m.is_possible(m.gap(loop) - 1) for m in meetings)


def may_interchange(outer: For, inner: For, reorders_sums: bool = False) -> bool:
    """Whether no dependence has the direction `<` in one loop and `>` in one inside it.

    Every statement of the outer loop must lie in the inner one.
    """
    meetings = _meetings(outer, reorders_sums)
    return not any(m.is_possible(m.gap(outer) - 1, -m.gap(inner) - 1) for m in meetings)


def dependences(loop: For) -> list[Dependence]:
    """One for each conflict and each loop that carries it, and one if it needs no such loop."""
    found, refs = [], references([loop])
    for source, sink in conflicts(refs, refs):
        pairs = takewhile(
            lambda pair: pair[0] is pair[1], zip(source.loops, sink.loops, strict=False)
        )
        common, meeting = [each for each, _ in pairs], Meeting(source, sink)
        is_forward = (source.position, source.writes) < (sink.position, sink.writes)
        for depth in range(len(common) + is_forward):
            later = [meeting.gap(each) - 1 for each in common[depth : depth + 1]]
            limits = [meeting.distance(each, each, *later, same=common[:depth]) for each in common]
            if None not in limits:
                found.append(Dependence(source, sink, tuple(d for d in limits if d is not None)))
    return found
