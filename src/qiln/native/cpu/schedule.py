"""Chooses a kernel's loops: their order, which of them join, and the innermost one's width."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from qiln import ops
from qiln.ir import (
    ZERO,
    Atom,
    Node,
    Operand,
    Shape,
    Size,
    Var,
    compose,
    linear_offset,
    stretch_factors,
    without_factors,
)
from qiln.native.llvm import has_vector_form, part_dtype

_REPEATABLE = (ops.NEW, ops.INTO, "maximum", "minimum", "bitwise_and", "bitwise_or")
_COSTLY_REST = 64


class Access(NamedTuple):
    """One element of an array, by its offset in bytes."""

    array: Operand
    offset: Size


class Schedule:
    """The loops of one kernel node.

    `loops` lists their counters from the outermost in, and `extents` says how far each runs.
    Threads share the loop `split`. The positions in `dropped` stay at 0.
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
        (self.body,) = node.regions
        self.outputs = list(node.op.each_output(node))
        self.reductions = [o for o in self.outputs if o.kind not in (ops.NEW, ops.INTO)]
        self.extents = dict(zip(self.body.params, node.op.domain(node), strict=True))
        self.reduced = {self.body.params[k] for k in node.op.axes}
        self.in_order = any(ops.depends_on_order(o.kind, o.result.dtype) for o in self.reductions)
        """Whether each total takes its elements one by one, with the last axis moving fastest."""
        self.accesses: dict[Var, Access] = {}
        self._find_accesses(strides)
        inside = self.body.defines
        self.factors = [
            factor
            for factor in dict.fromkeys(
                factor for _, offset in self.accesses.values() for factor in stretch_factors(offset)
            )
            if inside.isdisjoint(Size.of(factor).leaves)
        ]
        self.divides = False
        """Whether the scalar loop divides its counter, to find its place along two joined axes."""

        self.loops = [p for p, extent in self.extents.items() if extent != 1]
        if self.reduced and self.reduced.isdisjoint(self.loops):
            self.loops.insert(0, self.body.params[node.op.axes[0]])
        if any(o.result.shape for o in self.reductions) and self.reduced.issuperset(self.loops):
            # Chunks may share a reduced loop only if each has a partial result of its own.
            self.loops.insert(0, next(p for p in self.extents if p not in self.reduced))
        self.loops = self.loops or [self.body.params[-1]]
        slower = [p for p in self.loops if p in self.reduced][:-1] if self.in_order else []
        free = [p for p in reversed(self.loops) if p not in slower]
        inner = max(free, key=lambda p: (self.extents[p] != 1, self._votes(p)))
        self.loops.sort(key=lambda p: (p is inner, p in self.reduced))
        for outer, following in list(zip(self.loops, self.loops[1:], strict=False)):
            if self._can_join(outer, following, self.usual if joins_stretched else Size.of):
                self._join(outer, following)
        self.dropped = [p for p in self.body.params if p not in self.loops]
        zeros: dict[Atom, Size] = dict.fromkeys(self.dropped, ZERO)
        for key, (array, offset) in self.accesses.items():
            self.accesses[key] = Access(array, offset.substitute(zeros))

        self.inner = self.loops[-1]
        across = next(filter(self._is_transposed, self.loops[:-1] * (not self.reductions)), None)
        self.is_tiled = across is not None
        """Whether the last two loops take a strip at a time, so that both reuse cache lines."""
        self.loops.sort(key=lambda p: (p is self.inner, p is across))
        self.split = next((p for p in self.loops if p not in self.reduced), self.loops[0])
        self.varying = {self.inner}
        for step in self.body.nodes:
            if not self.varying.isdisjoint(step.uses):
                self.varying.add(step.result)
        self.assumed = [
            factor
            for factor in self.factors
            if any(
                factor in monomial and not self.varying.isdisjoint(Size({monomial: 1}).leaves)
                for _, offset in self.accesses.values()
                for monomial, _ in offset.terms
            )
        ]
        self.cost = len(self.outputs) + sum(
            max(n.op.cost(n), 1) for n in self.body.nodes if isinstance(n.op, ops.Fusible)
        )
        self.counts = any(self.inner in used for used in self._computed()) or any(
            self.step(key) not in (size, -size, 0)
            for key, (array, _) in self.accesses.items()
            for size in [array.dtype.itemsize]
        )
        """Whether each lane needs its own position."""
        self.lanes = self._choose_lanes(vector_bytes)
        loaded = {n.operands[0] for n in self.body.nodes if isinstance(n.op, ops.View)}
        self.overlaps = (
            len(self.loops) > 1
            and self.lanes * self.cost >= _COSTLY_REST
            and all(o.kind in _REPEATABLE and o.target not in loaded for o in self.outputs)
        )
        """Whether a row's last vector goes back over earlier elements, so that none are left."""

    def _find_accesses(self, strides: Callable[[Operand], Shape]) -> None:
        position = [Size.of(p) for p in self.body.params]
        kept = [size for size in position if size.atom not in self.reduced]

        def add(key: Var, array: Operand, index: Shape) -> None:
            self.accesses[key] = Access(array, linear_offset(index, strides(array)))

        for step in self.body.nodes:
            if isinstance(step.op, ops.View):
                add(step.result, step.operands[0], step.sizes)
        for output in self.outputs:
            if output.kind == ops.INTO:
                add(output.result, output.result, compose(output.index, position))
            elif output.result.shape:
                index = position if output.kind == ops.NEW else kept
                add(output.result, output.result, tuple(index))

    def usual(self, offset: Size) -> Size:
        """The offset if no axis stretches."""
        return without_factors(offset, lambda f, _: f in self.factors) if self.factors else offset

    def _votes(self, position: Var) -> int:
        """How many arrays are walked in memory order along this axis. Stores count double."""
        stores = {o.result for o in self.outputs} - {o.result for o in self.reductions}
        return sum(
            1 + (key in stores)
            for key, (array, offset) in self.accesses.items()
            if abs(self.usual(offset).coefficient(position).constant or 0) == array.dtype.itemsize
        )

    def _is_transposed(self, position: Var) -> bool:
        """Whether an array is in memory order along this axis, and far from it along the inner."""
        return any(
            self.usual(offset).coefficient(position) == array.dtype.itemsize
            and self.usual(offset).coefficient(self.inner).constant is None
            for array, offset in self.accesses.values()
        )

    def _computed(self) -> list[Collection[Operand]]:
        """What the kernel uses as values, and not only to find elements."""
        nodes = (n for n in self.body.nodes if not isinstance(n.op, ops.View))
        return [*(n.uses for n in nodes), self.body.results]

    def _can_join(self, outer: Var, inner: Var, seen: Callable[[Size], Size]) -> bool:
        """Whether one counter can run over both axes, because every array is flat across them."""
        if (outer in self.reduced) != (inner in self.reduced) or any(
            outer in used or inner in used for used in self._computed()
        ):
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

    def step(self, key: Var) -> Size | None:
        """The bytes from one element of an access to the next, if they are always the same."""
        offset = self.usual(self.accesses[key].offset)
        step = offset.coefficient(self.inner)
        rest = offset - step * Size.of(self.inner)
        return step if self.varying.isdisjoint(rest.leaves | step.leaves) else None

    def _choose_lanes(self, vector_bytes: int) -> int:
        if self.in_order and self.inner in self.reduced:
            return 1
        steps = [n for n in self.body.nodes if n.result in self.varying]
        for n in steps:
            if isinstance(n.op, ops.Ufunc) and not has_vector_form(
                n.op.function, n.operands[0].dtype
            ):
                return 1
        scattered = sum(
            (step := self.step(key)) is None or step.constant not in (0, size, -size)
            for key, (array, _) in self.accesses.items()
            for size in [array.dtype.itemsize]
        )
        if scattered * 8 > self.cost:
            return 1
        dtypes = [n.result.dtype for n in steps] + [o.result.dtype for o in self.outputs]
        # Two registers at a time hide the latency of each step.
        lanes = min(2 * vector_bytes // max(part_dtype(dtype).itemsize for dtype in dtypes), 32)
        length = self.extents[self.inner].constant
        return lanes if length is None or length >= lanes else (length & -length) or 1
