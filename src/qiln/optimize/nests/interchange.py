"""Moves a loop inwards, by fission and interchange, as far as the dependences allow.

    for j in 0..m:                          for j in 0..m:
        s[j] = 0.0                              s[j] = 0.0
        for k in 0..n:              ->      for k in 0..n:
            s[j] = s[j] + a[k, j]               for j in 0..m:
        out[j] = s[j]                               s[j] = s[j] + a[k, j]
                                            for j in 0..m:
                                                out[j] = s[j]

The private scalar `s` then needs an array, which `writer.py` gives it. Only a sum that both loops
add to takes its terms in another order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from qiln import analysis
from qiln.analysis.nests import (
    For,
    Item,
    Meeting,
    Statement,
    conflicts,
    implies,
    may_interchange,
    references,
)
from qiln.ir import Atom, Size


def fission(loop: For) -> list[tuple[Item, ...]]:
    """The body in as many parts as can each have a loop of their own, in the same order."""
    refs = [references([item], (loop,)) for item in loop.body]

    def runs_backwards(later: int, earlier: int) -> bool:
        meetings = (Meeting(a, b) for a, b in conflicts(refs[later], refs[earlier], True))
        return any(m.is_possible(m.gap(loop) - 1) for m in meetings)

    cuts, reach = [0], 0
    for first in range(len(refs)):
        tied = (k for k in range(len(refs) - 1, max(reach, first), -1) if runs_backwards(k, first))
        reach = next(tied, max(reach, first))
        if reach == first:
            cuts.append(first + 1)
    return [loop.body[start:stop] for start, stop in pairwise(cuts)]


def sink(loop: For, enters: Callable[[For], bool]) -> list[Item]:
    """The loop, moved inside each inner loop that it `enters`. All else stays together."""
    if not any(isinstance(item, For) and enters(item) for item in loop.body):
        return [loop]
    parts: list[For] = []
    for body in fission(loop):
        part, (inner, *rest) = replace(loop, body=body), body
        if isinstance(inner, For) and enters(inner):
            part = (_forward_substitution if rest else _interchanged)(part, inner) or part
        if part.counter is not loop.counter:
            each = (sink(item, enters) if isinstance(item, For) else [item] for item in part.body)
            part = replace(part, body=tuple(item for items in each for item in items))
        parts.append(part)
    joined: list[Item] = []
    for stays, run in groupby(parts, lambda part: part.counter is loop.counter):
        same = list(run)
        joined += [replace(loop, body=sum((p.body for p in same), ()))] if stays else same
    return joined


def larger(a: Size, b: Size, known: Sequence[Size] = ()) -> Size:
    return a if implies(known, a - b) else b if implies(known, b - a) else b + (a - b).clamped()


def smaller(a: Size, b: Size, known: Sequence[Size] = ()) -> Size:
    return -larger(-a, -b, known)


def extent_line(inner: For, outer: For) -> analysis.Affine | None:
    """The inner extent, if at most one bound moves with the outer counter, and by 1 a step."""
    counter = outer.counter
    if not inner.moves_with(counter):
        return analysis.Affine(Size.of(0), inner.stop - inner.start)
    line = analysis.affine_in(inner.extent, counter)
    start = analysis.affine_in(inner.start, counter)
    if line is None or start is None or line.step not in (1, -1):
        return None
    return line if start.step in (0, -line.step) else None


def widest(inner: For, outer: For, line: analysis.Affine) -> For:
    """The inner loop in the outer iteration in which it is longest. That holds all the others."""
    if line.step == 0:
        return inner
    at: dict[Atom, Size] = {outer.counter: outer.stop - 1 if line.step == 1 else outer.start}
    start = inner.start.substitute(at)
    return replace(inner, start=start, stop=start + inner.extent.substitute(at))


def where(loop: For, size: Size, known: Sequence[Size] = ()) -> For:
    """The iterations in which a size, which moves by 1 with the counter, is not negative."""
    line = analysis.affine_in(size, loop.counter)
    assert line is not None
    if line.step == 1:
        return replace(loop, start=larger(loop.start, -line.start, known))
    return replace(loop, stop=smaller(loop.stop, line.start + 1, known))


def _interchanged(outer: For, inner: For) -> For | None:
    line = extent_line(inner, outer)
    if line is None or not may_interchange(outer, inner, reorders_sums=True):
        return None
    new_outer, new_inner = widest(inner, outer, line), replace(outer, body=inner.body)
    # In a triangle, the inner loop's moving bound becomes a bound of the other counter.
    for size in inner.constraints:
        if outer.counter in size.leaves:
            new_inner = where(new_inner, size, new_outer.constraints)
    return For(inner.counter, new_outer.start, new_outer.stop, (new_inner,), inner.location)


def _forward_substitution(outer: For, inner: For) -> For | None:
    """Interchange `for j: (for k < j: S(j, k)); T(j)` to `for k: T(k); for j > k: S(j, k)`.

    This is a plain interchange if `T(j)` counts as the iteration `k = j` of the inner loop.
    """
    j, k, rest = Size.of(outer.counter), Size.of(inner.counter), outer.body[1:]
    is_triangle = inner.start == outer.start and inner.extent == j - outer.start
    if not is_triangle or not all(isinstance(item, Statement) for item in rest):
        return None
    diagonal = replace(inner, start=j, stop=j + 1, body=rest)
    if not may_interchange(replace(outer, body=(inner, diagonal)), inner):
        return None
    body = (
        replace(outer, start=k, stop=k + 1, body=rest),
        replace(outer, start=k + 1, body=inner.body),
    )
    return For(inner.counter, outer.start, outer.stop, body, inner.location)
