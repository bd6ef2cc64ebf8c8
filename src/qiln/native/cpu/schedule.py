"""Chooses a kernel's loops: their order, which of them join, and the innermost one's width."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis import affine_in, scalar_cost
from qiln.ir import ZERO, Atom, Node, Operand, Shape, Size, Var
from qiln.native.llvm import part_dtype, ufunc_formulas

_REPEATABLE = (ops.NEW, ops.INTO, "maximum", "minimum", "bitwise_and", "bitwise_or")
"""The outputs that stay the same if an element is computed twice."""
_COSTLY_REST, _COSTLY_STEP = 64, 4
_MOST_GROUPED = 8
"""With more accesses, a group of rows would need too many registers."""


class Access(NamedTuple):
    """One element of an array, by its offset in bytes."""

    array: Operand
    offset: Size


class Schedule:
    """The loops of one kernel node.

    `loops` lists their counters from the outermost in, and `extents` says how far each runs.
    Threads divide the loop `split`. The positions in `dropped` stay at 0.
    `accesses` has an entry for each load and each stored result.

    The loops are chosen for the usual case, in which no axis stretches at run time. Vectors run
    only if the stretch factors in `assumed` are 1, and else the scalar loop takes every element.
    """

    def __init__(
        self,
        node: Node,
        strides: Callable[[Operand], Shape],
        vector_bytes: int,
        joins_stretched: bool = True,
    ) -> None:
        assert isinstance(node.op, ops.Kernel)
        self.body, edge = node.body, ops.boundary(node)
        self.outputs = list(node.op.each_output(node))
        self.reductions = [o for o in self.outputs if o.kind not in (ops.NEW, ops.INTO)]
        self.extents = dict(zip(edge.indices, edge.extents, strict=True))
        self.reduced = {edge.indices[k] for k in node.op.axes}
        self.in_order = any(ops.depends_on_order(o.kind, o.result.dtype) for o in self.reductions)
        """Whether each total takes its elements one by one, with the last axis moving fastest."""
        others = (n.uses for n in self.body.nodes if not isinstance(n.op, ops.View))
        self.computed = set(self.body.results).union(*others)
        """What the kernel uses as values, and not only to find elements."""
        has_position = any(output.kind in ops.POSITIONS for output in self.reductions)
        self.computed |= self.reduced if has_position else set()
        self.accesses = {
            key: Access(array, ir.linear_offset(index, strides(array)))
            for key, array, index in self._elements()
        }
        factors = (f for _, offset in self.accesses.values() for f in ir.stretch_factors(offset))
        inside = self.body.defines
        self.factors = [f for f in dict.fromkeys(factors) if inside.isdisjoint(Size.of(f).leaves)]
        self.divides = False
        """Whether the scalar loop divides its counter, to find its place along two joined axes."""

        self.loops = self._ordered_loops([edge.indices[k] for k in node.op.axes])
        for outer, following in list(pairwise(self.loops)):
            if self._can_join(outer, following, self.usual if joins_stretched else Size.of):
                self._join(outer, following)
        self.dropped = [p for p in self.extents if p not in self.loops]
        zeros: dict[Atom, Size] = dict.fromkeys(self.dropped, ZERO)
        for key, (array, offset) in self.accesses.items():
            self.accesses[key] = Access(array, offset.substitute(zeros))

        self.inner = self.loops[-1]
        outer_loops = [] if self.reductions else self.loops[:-1]
        across = next(filter(self._is_transposed, outer_loops), None)
        self.is_tiled = across is not None
        """Whether the last two loops take a strip at a time, so that both reuse cache lines."""
        self.loops.sort(key=lambda p: (p is self.inner, p is across))
        self.split = next((p for p in self.loops if p not in self.reduced), self.loops[0])
        is_across = self.split is self.inner and self.inner not in self.reduced
        self.is_layered = (
            is_across and bool(self.reductions) and not (self.in_order or has_position)
        )
        """Whether threads divide the first loop too, into layers that each have a whole result."""
        self.varying = {self.inner}
        """The values that change along the innermost loop."""
        for step in self.body.nodes:
            if not self.varying.isdisjoint(step.uses):
                self.varying.add(step.result)
        terms = [monomial for _, offset in self.accesses.values() for monomial, _ in offset.terms]
        self.assumed = [f for f in self.factors if any(f in m and self.varies(m) for m in terms)]
        self.cost = len(self.outputs) + sum(map(scalar_cost, self.body.nodes))
        scattered = sum(map(self._is_scattered, self.accesses))
        self.counts = scattered > 0 or self.inner in self.computed
        """Whether each lane needs its own position."""
        # Scattered elements are moved one by one, which only enough arithmetic makes up for.
        self.lanes = 1 if scattered * 8 > self.cost else self._choose_lanes(vector_bytes)
        loaded = {n.operands[0] for n in self.body.nodes if isinstance(n.op, ops.View)}
        may_repeat = all(o.kind in _REPEATABLE and o.target not in loaded for o in self.outputs)
        is_worth_it = len(self.loops) > 1 and self.lanes * self.cost >= _COSTLY_REST
        self.overlaps = may_repeat and is_worth_it
        """Whether a row's last vector goes back over earlier elements, so that none are left."""
        self.is_costly = has_position or any(
            scalar_cost(n) >= _COSTLY_STEP for n in self.body.nodes if n.result in self.varying
        )
        """Whether an element that vectors leave costs much more than loading it does."""
        self.group = self._choose_group(vector_bytes)
        """How many rows take what their vectors leave together, one in each lane. Or else 0."""

    def _choose_group(self, vector_bytes: int) -> int:
        """Only for a row's own total, or for costly work with it, as in softmax or a layer norm."""
        if len(self.loops) < 2 or self.is_tiled or self.in_order or self.divides:
            return 0
        across, length = self.loops[-2], self.extents[self.inner].constant
        if across in self.reduced or (self.reductions and self.inner not in self.reduced):
            return 0
        inside, steps = self.body.defines - self.extents.keys(), []
        for _, offset in self.accesses.values():
            down, along = affine_in(offset, across), affine_in(offset, self.inner)
            if not down or not along or self.inner in down.step.leaves or offset.leaves & inside:
                return 0
            steps.append((down.step, along.step))
        is_per_row = any(down != 0 and along == 0 for down, along in steps)
        if not (self.reductions or (is_per_row and self.is_costly)) or len(steps) > _MOST_GROUPED:
            return 0
        calls = [n for n in self.body.nodes if isinstance(n.op, ops.Ufunc)]
        if not all(ufunc_formulas.has_vector_form(n.op.name, n.operands[0].dtype) for n in calls):
            return 0
        width = self._widest(vector_bytes)
        count = min(max(width // 2, 2), 8)
        is_few = (self.extents[across].constant or count) < count
        # Only rows with vectors of their own have a path for being empty.
        if (
            is_few
            or (self.lanes == 1 and not length)
            or (length is not None and length % count == 0)
        ):
            return 0
        has_vectors = self.lanes > 1 and (length or width) >= width
        if has_vectors and length and not self.is_costly:
            return 0
        self.lanes, self.overlaps = width if has_vectors else 1, False
        return count

    def _ordered_loops(self, reduced: list[Var]) -> list[Var]:
        """Kept axes, then reduced ones, and last the one that most arrays are contiguous on."""
        loops = [p for p, extent in self.extents.items() if extent != 1]
        if reduced and self.reduced.isdisjoint(loops):
            loops.insert(0, reduced[0])
        if any(o.result.shape for o in self.reductions) and self.reduced.issuperset(loops):
            # Threads may divide a reduced loop only if each chunk has its own partial result.
            loops.insert(0, next(p for p in self.extents if p not in self.reduced))
        loops = loops or list(self.extents)[-1:]
        # Where the order matters, the reduced axes keep theirs.
        slower = [p for p in loops if p in self.reduced][:-1] if self.in_order else []
        free = [p for p in reversed(loops) if p not in slower]
        inner = max(free, key=lambda p: (self.extents[p] != 1, self._votes(p)))
        return sorted(loops, key=lambda p: (p is inner, p in self.reduced))

    def _elements(self) -> Iterator[tuple[Var, Operand, Sequence[Size]]]:
        """Each load and each stored result, with the array and the index that it touches."""
        position = [Size.of(p) for p in self.extents]
        kept = [size for size in position if size.atom not in self.reduced]
        for step in self.body.nodes:
            if isinstance(step.op, ops.View):
                yield step.result, step.operands[0], step.sizes
        for output in self.outputs:
            if output.kind == ops.INTO:
                yield output.result, output.result, ir.compose(output.index, position)
            elif output.result.shape:
                yield output.result, output.result, position if output.kind == ops.NEW else kept

    def usual(self, offset: Size) -> Size:
        """The offset if no axis stretches."""
        if not self.factors:
            return offset
        return ir.without_factors(offset, lambda factor, _: factor in self.factors)

    def varies(self, monomial: tuple[Atom, ...]) -> bool:
        return not self.varying.isdisjoint(Size({monomial: 1}).leaves)

    def _votes(self, position: Var) -> int:
        """How many arrays are walked in memory order along this axis. Stores count double."""
        stores = {o.result for o in self.outputs} - {o.result for o in self.reductions}
        # Totals are stored only once, so together they must not outvote the rows that are read.
        silent = {o.result for o in self.reductions[1:]}
        return sum(
            2 if key in stores else 1
            for key, (array, offset) in self.accesses.items()
            if abs(self.usual(offset).coefficient(position).constant or 0) == array.dtype.itemsize
            and key not in silent
        )

    def _is_transposed(self, position: Var) -> bool:
        """Whether an array is in memory order along this axis, and far from it along the inner."""
        return any(
            self.usual(offset).coefficient(position) == array.dtype.itemsize
            and self.usual(offset).coefficient(self.inner).constant is None
            for array, offset in self.accesses.values()
        )

    def _can_join(self, outer: Var, inner: Var, seen: Callable[[Size], Size]) -> bool:
        """Whether one counter can run over both axes, because every array is flat across them."""
        is_computed = outer in self.computed or inner in self.computed
        if is_computed or (outer in self.reduced) != (inner in self.reduced):
            return False
        for offset in (seen(access.offset) for access in self.accesses.values()):
            step = offset.coefficient(inner)
            rest = offset - step * (Size.of(outer) * self.extents[inner] + Size.of(inner))
            if not (rest.leaves | step.leaves).isdisjoint([outer, inner]):
                return False
        return True

    def _join(self, outer: Var, inner: Var) -> None:
        counter, length = Size.of(inner), self.extents[inner]
        row = counter // length
        for key, (array, offset) in self.accesses.items():
            # A stretched array is not flat, so it needs both positions. Where it is, they cancel.
            if self.usual(offset) != offset:
                offset = offset.substitute({outer: row, inner: counter - row * length})
                self.accesses[key] = Access(array, offset)
                self.divides = True
        self.loops.remove(outer)
        self.extents[inner] *= self.extents[outer]

    def even_step(self, offset: Size) -> Size | None:
        """The bytes from one element of a row to the next, if they are always the same."""
        line = affine_in(offset, self.inner)
        return line.step if line and self.varying.isdisjoint(offset.leaves - {self.inner}) else None

    def step(self, key: Var) -> int | None:
        """The step of an access in the usual case, if that is a constant."""
        step = self.even_step(self.usual(self.accesses[key].offset))
        return None if step is None else step.constant

    def _is_scattered(self, key: Var) -> bool:
        size = self.accesses[key].array.dtype.itemsize
        return self.step(key) not in (0, size, -size)

    def _widest(self, vector_bytes: int) -> int:
        """Two registers at a time hide the latency of each step."""
        dtypes = [n.result.dtype for n in self.body.nodes if n.result in self.varying]
        dtypes += [output.result.dtype for output in self.outputs]
        return min(2 * vector_bytes // max(part_dtype(dtype).itemsize for dtype in dtypes), 32)

    def _choose_lanes(self, vector_bytes: int) -> int:
        if self.in_order and self.inner in self.reduced:
            return 1
        steps = [n for n in self.body.nodes if n.result in self.varying]
        calls = [(n.op.function, n.operands[0].dtype) for n in steps if isinstance(n.op, ops.Ufunc)]
        if not all(ufunc_formulas.has_vector_form(*call) for call in calls):
            return 1
        lanes = self._widest(vector_bytes)
        length = self.extents[self.inner].constant
        # A short row gets the largest power of two that divides it, so that no elements are left.
        return lanes if length is None or length >= lanes else (length & -length) or 1
