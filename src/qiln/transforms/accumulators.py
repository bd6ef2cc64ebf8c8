"""The running total of each linear value's cotangent, during a transposition.

A total starts as None, and becomes an array of zeros only when a window of it is added to. Reading
an element of an array transposes to adding to that element. Writing one transposes to passing the
total on with that element cleared. Both take constant time, so a loop's gradient stays linear.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from qiln import analysis, ir, ops
from qiln.ir import ZERO, Builder, Const, Node, Operand, Shape, Size, axis, identity_index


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
    """For a window that only broadcasts, the axes that may stretch at run time.

    It maps each such axis of the array to that of the window. For other windows it is empty.
    """
    found, axes = {}, identity_index(rank)
    for k, (size, length) in enumerate(zip(index, array, strict=True)):
        if size == 0 or size in axes:
            continue
        shown = [j for j, each in enumerate(axes) if size == each * ir.stretch_factor(length)]
        if not shown or sum(axis(shown[0]) in other.leaves for other in index) > 1:
            return {}
        found[k] = shown[0]
    return found


def _unstretched(builder: Builder, cotangent: Operand, k: int, length: Size) -> Operand:
    """The transpose of stretching axis `k` from this length to that of the cotangent."""
    shape, index = cotangent.shape, list(identity_index(len(cotangent.shape)))
    own = (*shape[:k], length, *shape[k + 1 :])

    def summed() -> list[Operand]:
        if ir.members(length) <= ir.members(shape[k]) or builder.facts.broadcasts(length, shape[k]):
            total = ops.reduce(builder, "add", cotangent, [k])  # Here the length is 1.
            return [(ops.reshape if total.shape else ops.full)(builder, total, own)]
        # The window may be a slice of a broadcast, and so be shorter than the array.
        index[k] *= ir.stretch_factor(length)
        zeros = ops.zeros(builder, cotangent.dtype, own)
        return [ops.scatter(builder, zeros, tuple(index), cotangent, (), "add")]

    same = ops.ufunc(builder, "equal", ops.size(builder, length), ops.size(builder, shape[k]))
    return ops.branch(builder, same, lambda: [ops.cast(builder, cotangent, own)], summed)[0]


class Accumulators:
    """The totals, with the interface `ops.Cotangents` that the transpose rules use."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.linear: set[Operand] = set()
        self.aliases: dict[Operand, Node] = {}
        """The casts and reshapes. Each shares the total of its operand."""
        self.totals: dict[Operand, Operand] = {}
        self.uncleared: dict[Operand, tuple[Shape, Shape]] = {}
        """For a total, the index and shape of a window that must be cleared before it is read.

        The next addition often replaces just that window, which saves the clearing.
        """
        self.in_place: set[Operand] = set()
        """The totals that a loop carries. They are updated, so that they keep their memory."""

    def term(self, operand: Operand) -> ops.Term:
        return ops.Term(self.builder, operand)

    def is_linear(self, operand: Operand) -> bool:
        return operand in self.linear

    def root(self, var: Operand) -> Operand:
        """The value whose total `var` shares."""
        while var in self.aliases:
            var = self.aliases[var].operands[0]
        return var

    @contextmanager
    def scope(self, totals: Mapping[Operand, Operand], carried: bool) -> Iterator[None]:
        """Work on these totals alone, inside a region. `carried` totals are updated in place."""
        outer = self.totals, self.uncleared, self.in_place
        self.totals, self.uncleared = dict(totals), {}
        self.in_place = self.in_place | set(totals) if carried else self.in_place
        try:
            yield
        finally:
            self.totals, self.uncleared, self.in_place = outer

    def _reshaped(self, alias: Node, value: Operand, shape: Shape) -> Operand:
        change = ops.reshape if isinstance(alias.op, ops.Reshape) else ops.cast
        return change(self.builder, value, shape)

    def get(self, var: Operand) -> Operand | None:
        """The total so far, or None if nothing has been added."""
        if alias := self.aliases.get(var):
            total = self.get(alias.operands[0])
            return total and self._reshaped(alias, total, var.shape)
        if var in self.uncleared:
            index, window = self.uncleared.pop(var)
            self.totals[var] = self._cleared(self.totals[var], index, window)
        return self.totals.get(var)

    def dense(self, var: Operand) -> Operand:
        return self.get(var) or ops.zeros(self.builder, *var.type)

    def put(self, var: Operand, total: Operand) -> None:
        if alias := self.aliases.get(var):
            (source,) = alias.operands
            self.put(source, self._reshaped(alias, total, source.shape))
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
            # This is the first contribution, so it becomes the total, and is cleared later.
            self.put(operand, cotangent)
            self.uncleared[array] = index, window

    def add_at(
        self, operand: Operand, index: Shape, cotangent: Operand, indices: Sequence[Operand] = ()
    ) -> None:
        builder, window = self.builder, cotangent.shape
        if operand not in self.linear:
            return
        used = analysis.leaves_of(index)
        repeats = [k for k in range(len(window)) if axis(k) not in used]
        if repeats and not indices:
            self._add_repeated(operand, index, cotangent, repeats)
        elif not indices and (axes := _stretched_axes(index, operand.shape, len(window))):
            # First give the cotangent the operand's own lengths, which it usually has already.
            plain = list(index)
            for k, j in axes.items():
                cotangent = _unstretched(builder, cotangent, j, operand.shape[k])
                plain[k] = Size.of(axis(j))
            self.add_at(operand, tuple(plain), cotangent)
        elif indices or not ir.is_affine(index) or not analysis.is_injective(index, window):
            # Several positions may add to one element.
            total = self.dense(operand)
            self.put(operand, ops.scatter(builder, total, index, cotangent, indices, "add"))
        elif (inverse := _inverse(index, window, operand.shape)) is None:
            self._add_to_window(operand, index, cotangent)
        elif window:
            self.add(operand, ops.view(builder, cotangent, inverse, operand.shape))
        else:
            self.add(operand, ops.full(builder, cotangent, operand.shape))

    def _add_to_window(self, operand: Operand, index: Shape, cotangent: Operand) -> None:
        builder, window = self.builder, cotangent.shape
        array = analysis.uncast(operand, self.aliases)
        pending = self.uncleared.get(array)
        # The clearing of this very window is needless, and that of a disjoint one can wait.
        replaces = pending == (index, window)
        waits = pending is not None and analysis.are_disjoint(pending[0], index)
        if replaces or waits:
            del self.uncleared[array]
        if not replaces and (total := self.get(operand)):
            old = ops.view(builder, total, index, window)
            cotangent = ops.ufunc(builder, "add", old, cotangent)
        self.put(operand, ops.update(builder, self.dense(operand), index, cotangent))
        if pending and waits:
            self.uncleared[array] = pending

    def _add_repeated(
        self, operand: Operand, index: Shape, cotangent: Operand, repeats: Sequence[int]
    ) -> None:
        """First sum along the axes that the index does not mention, as those of a broadcast."""
        builder, window = self.builder, cotangent.shape
        kept = iter(identity_index(len(window)))
        first = tuple(ZERO if k in repeats else next(kept) for k in range(len(window)))
        narrowed, rest = ir.compose(index, first), ops.without(window, repeats)
        count = ir.product(window[k] for k in repeats)
        if count == 1:
            only = ops.copy(builder, ops.view(builder, cotangent, first, rest))
            self.add_at(operand, narrowed, only)
            return
        total = ops.reduce(builder, "add", cotangent, repeats)
        pairs = zip(narrowed, operand.shape, strict=True)
        if count.constant or all(i in identity_index(len(rest)) or n == 1 for i, n in pairs):
            self.add_at(operand, narrowed, total)
            return
        # The index of an empty window need not lie in the array, so add only if `count > 0`.
        root, before = self.root(operand), self.dense(self.root(operand))

        def added() -> list[Operand]:
            with self.scope({root: before}, carried=True):
                self.add_at(operand, narrowed, total)
                return [self.dense(root)]

        some = ops.ufunc(builder, "greater", ops.size(builder, count), Const(0, ir.INT64))
        self.put(root, ops.branch(builder, some, added, lambda: [before])[0])
