"""The running total of each linear value's cotangent.

A total starts as nothing, and becomes an array of zeros only when a part of it is added to. Reading
an element of an array transposes to adding to that element, and writing one to handing the total on
with that element cleared. Both take constant time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise

from qiln import analysis, ops
from qiln.ir import (
    INT64,
    ZERO,
    Builder,
    Const,
    Node,
    Operand,
    Shape,
    Size,
    axis,
    compose,
    identity_index,
    is_affine,
    members,
    product,
    stretch_factor,
)


def _is_injective(index: Shape, window: Shape) -> bool:
    """Whether no two positions of an affine window show one element. False if unsure."""
    open_axes = {axis(k): size for k, size in enumerate(window) if size != 1}
    for size in index:
        steps = [(size.coefficient(a), n, a) for a, n in open_axes.items() if a in size.leaves]
        # As with the digits of a number, each step must be longer than all the later ones together.
        gaps = [
            (outer - inner * length.unclamped()).constant
            for (outer, *_), (inner, length, _) in pairwise(steps)
        ]
        last = steps[-1][0].constant if steps else None
        if last and (len(steps) == 1 or last > 0) and all(g is not None and g >= 0 for g in gaps):
            open_axes = {a: n for a, n in open_axes.items() if a not in size.leaves}
    return not open_axes


def _are_apart(first: tuple[Shape, Shape], second: tuple[Shape, Shape]) -> bool:
    """Whether two windows, each an index and a shape, lie in different rows of some axis."""
    moving = {axis(k) for k in range(len(first[1]))}
    pairs = zip(first[0], second[0], strict=True)
    return any((a - b).constant and moving.isdisjoint(a.leaves) for a, b in pairs)


def _inverse(index: Shape, window: Shape, array: Shape) -> Shape | None:
    """For a window that only reorders an array's axes, the index that restores them."""
    inverse = [ZERO] * len(window)
    for k, (size, length) in enumerate(zip(index, array, strict=True)):
        shown = [j for j, each in enumerate(identity_index(len(window))) if each == size]
        if shown and window[shown[0]] == length and inverse[shown[0]] == 0:
            inverse[shown[0]] = Size.of(axis(k))
        elif size != 0 or length != 1:
            return None
    return tuple(inverse)


def _stretched_axes(index: Shape, array: Shape, rank: int) -> dict[int, int]:
    """For a window that only broadcasts: its axes that may stretch at run time, by the array's."""
    found, axes = {}, identity_index(rank)
    for k, (size, length) in enumerate(zip(index, array, strict=True)):
        if size == 0 or size in axes:
            continue
        shown = [j for j, each in enumerate(axes) if size == each * stretch_factor(length)]
        if not shown or sum(axis(shown[0]) in other.leaves for other in index) > 1:
            return {}
        found[k] = shown[0]
    return found


def _unstretched(builder: Builder, cotangent: Operand, k: int, length: Size) -> Operand:
    """The transpose of stretching axis `k` from this length to that of the cotangent."""
    shape, index = cotangent.shape, list(identity_index(len(cotangent.shape)))
    own = (*shape[:k], length, *shape[k + 1 :])

    def summed() -> list[Operand]:
        if members(length) <= members(shape[k]) or builder.facts.broadcasts(length, shape[k]):
            total = ops.reduce(builder, "add", cotangent, [k])  # Here the length is 1.
            return [(ops.reshape if total.shape else ops.full)(builder, total, own)]
        # The window may be a slice of a broadcast, and so be shorter than the array.
        index[k] *= stretch_factor(length)
        zeros = ops.zeros(builder, cotangent.dtype, own)
        return [ops.scatter(builder, zeros, tuple(index), cotangent, (), "add")]

    same = ops.ufunc(builder, "equal", ops.size(builder, length), ops.size(builder, shape[k]))
    return ops.branch(builder, same, lambda: [ops.cast(builder, cotangent, own)], summed)[0]


class Accumulators:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.linear: set[Operand] = set()
        self.aliases: dict[Operand, Node] = {}
        """The casts and reshapes. Each shares the total of its operand."""
        self.totals: dict[Operand, Operand] = {}
        self.uncleared: dict[Operand, tuple[Shape, Shape]] = {}
        """Windows that count as zero. Clearing them late lets their readers go first."""
        self.in_place: set[Operand] = set()

    def term(self, operand: Operand) -> ops.Term:
        return ops.Term(self.builder, operand)

    def is_linear(self, operand: Operand) -> bool:
        return operand in self.linear

    def root(self, var: Operand) -> Operand:
        while var in self.aliases:
            var = self.aliases[var].operands[0]
        return var

    @contextmanager
    def scope(self, totals: Mapping[Operand, Operand], carried: bool) -> Iterator[None]:
        """Work on these totals alone. Those that a loop has `carried` in keep their memory."""
        outer = self.totals, self.uncleared, self.in_place
        self.totals, self.uncleared = dict(totals), {}
        self.in_place = self.in_place | set(totals) if carried else self.in_place
        try:
            yield
        finally:
            self.totals, self.uncleared, self.in_place = outer

    def _respelled(self, alias: Node, value: Operand, shape: Shape) -> Operand:
        change = ops.reshape if isinstance(alias.op, ops.Reshape) else ops.cast
        return change(self.builder, value, shape)

    def get(self, var: Operand) -> Operand | None:
        if alias := self.aliases.get(var):
            total = self.get(alias.operands[0])
            return total and self._respelled(alias, total, var.shape)
        if var in self.uncleared:
            index, window = self.uncleared.pop(var)
            self.totals[var] = self._cleared(self.totals[var], index, window)
        return self.totals.get(var)

    def dense(self, var: Operand) -> Operand:
        return self.get(var) or ops.zeros(self.builder, *var.type)

    def put(self, var: Operand, total: Operand) -> None:
        if alias := self.aliases.get(var):
            (source,) = alias.operands
            self.put(source, self._respelled(alias, total, source.shape))
        else:
            self.totals[var] = total

    def _cleared(self, total: Operand, index: Shape, window: Shape) -> Operand:
        return ops.update(self.builder, total, index, ops.zeros(self.builder, total.dtype, window))

    def add(self, operand: Operand, cotangent: Operand) -> None:
        builder = self.builder
        if operand not in self.linear:
            return
        if cotangent.shape and not operand.shape:
            cotangent = ops.reduce(builder, "add", cotangent, range(len(cotangent.shape)))
        if alias := self.aliases.get(operand):
            assert isinstance(alias.op, ops.Linear)
            alias.op.transpose(self, alias, cotangent)
        elif (total := self.get(operand)) is None:
            self.totals[operand] = cotangent
        else:
            both = ops.ufunc(builder, "add", total, cotangent)
            if operand in self.in_place:
                both = ops.update(builder, total, identity_index(len(total.shape)), both)
            self.totals[operand] = both

    def add_around(self, operand: Operand, index: Shape, window: Shape, cotangent: Operand) -> None:
        if operand not in self.linear or ops.is_whole(index, window, operand.shape):
            return
        array = analysis.uncast(operand, self.aliases)
        if array in self.aliases or array in self.totals:
            self.add(operand, self._cleared(cotangent, index, window))
        else:
            self.put(operand, cotangent)
            self.uncleared[array] = index, window

    def add_at(
        self, operand: Operand, index: Shape, cotangent: Operand, indices: Sequence[Operand] = ()
    ) -> None:
        builder, window = self.builder, cotangent.shape
        if operand not in self.linear:
            return
        used = frozenset().union(*(size.leaves for size in index))
        repeats = [k for k in range(len(window)) if axis(k) not in used]
        if repeats and not indices:
            self._add_repeated(operand, index, cotangent, repeats)
        elif not indices and (axes := _stretched_axes(index, operand.shape, len(window))):
            self._add_stretched(operand, index, cotangent, axes)
        elif indices or not is_affine(index) or not _is_injective(index, window):
            self.put(
                operand, ops.scatter(builder, self.dense(operand), index, cotangent, indices, "add")
            )
        elif (inverse := _inverse(index, window, operand.shape)) is not None:
            spread = ops.view if window else lambda b, value, _, shape: ops.full(b, value, shape)
            self.add(operand, spread(builder, cotangent, inverse, operand.shape))
        else:
            array = analysis.uncast(operand, self.aliases)
            pending = self.uncleared.get(array)
            waits = pending is not None and _are_apart(pending, (index, window))
            if waits or pending == (index, window):
                del self.uncleared[array]
            if pending != (index, window) and (total := self.get(operand)):
                old = ops.view(builder, total, index, window)
                cotangent = ops.ufunc(builder, "add", old, cotangent)
            self.put(operand, ops.update(builder, self.dense(operand), index, cotangent))
            if pending and waits:
                self.uncleared[array] = pending

    def _add_stretched(
        self, operand: Operand, index: Shape, cotangent: Operand, axes: Mapping[int, int]
    ) -> None:
        """Give the cotangent the operand's own lengths first, which it usually has already."""
        plain = list(index)
        for k, j in axes.items():
            cotangent = _unstretched(self.builder, cotangent, j, operand.shape[k])
            plain[k] = Size.of(axis(j))
        self.add_at(operand, tuple(plain), cotangent)

    def _add_repeated(
        self, operand: Operand, index: Shape, cotangent: Operand, repeats: Sequence[int]
    ) -> None:
        """Sum first along the axes that show the same elements again."""
        builder, window = self.builder, cotangent.shape
        kept = iter(identity_index(len(window)))
        narrowed = compose(
            index, [ZERO if k in repeats else next(kept) for k in range(len(window))]
        )
        count, rest = product(window[k] for k in repeats), ops.without(window, repeats)
        if count == 1:
            kept = iter(identity_index(len(window)))
            first = tuple(ZERO if k in repeats else next(kept) for k in range(len(window)))
            self.add_at(
                operand, narrowed, ops.copy(builder, ops.view(builder, cotangent, first, rest))
            )
            return
        total = ops.reduce(builder, "add", cotangent, repeats)
        pairs = zip(narrowed, operand.shape, strict=True)
        if count.constant or all(i in identity_index(len(rest)) or n == 1 for i, n in pairs):
            self.add_at(operand, narrowed, total)
            return
        # The index of an empty window need not lie in the array.
        root, before = self.root(operand), self.dense(self.root(operand))

        def added() -> list[Operand]:
            with self.scope({root: before}, carried=True):
                self.add_at(operand, narrowed, total)
                return [self.dense(root)]

        some = ops.ufunc(builder, "greater", ops.size(builder, count), Const(0, INT64))
        self.put(root, ops.branch(builder, some, added, lambda: [before])[0])
