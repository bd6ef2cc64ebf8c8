"""A kernel as a function of its own, vectorised here so that LLVM need not optimise it.

    i64 kernel(ptr arguments, i64 begin, i64 end, i64 chunk, i64 resumes)

runs one of its loops from `begin` to `end`, so that threads can divide the work, and returns 0. A
reduction to one scalar leaves a partial result for each chunk, or adds to it if it `resumes`.
`schedule.py` has chosen the loops. The innermost one is called a row, and `rows.py` emits it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from qiln import ops
from qiln.analysis import by_age
from qiln.ir import ZERO, Operand, Quotient, Size, Var, variables_in
from qiln.native.cpu.partial_results import SLOT, slot_of
from qiln.native.cpu.rows import Row, total_dtype
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Code, Lanes, Module, Number, lanes, ufunc_formulas, word

PARAMS = "ptr %arguments, i64 %begin, i64 %end, i64 %chunk, i64 %resumes"
_STRIP = 64
"""How many elements of a row a tiled kernel takes at a time."""
_BLOCK = 512
"""How many running totals a reduction across rows keeps at a time."""
_Span = tuple[Lanes, Lanes]
"""Where a loop begins and ends."""


class KernelCode:
    """One kernel's function. `arguments` lists what the caller must put in each slot.

    An array stands for its data, and a scalar result for the place of its partial results.
    """

    def __init__(self, module: Module, schedule: Schedule) -> None:
        self.schedule = schedule
        self.code = Code(module)
        self.arguments: dict[Operand, Any] = {}
        self.totals: list[str] = []
        """In a reduction across rows, where each output's total for position 0 would lie."""
        scope = Scope(self.code)
        self.load_arguments(scope)
        for position in schedule.dropped:
            scope.bind(position, scope.size(ZERO))
        self.kept_loops(scope, 0)
        self.code.do("ret i64 0")

    def load_arguments(self, scope: Scope) -> None:
        """Give a slot to each outer value that the kernel uses, in a reproducible order."""
        schedule, code = self.schedule, self.code
        sizes = [schedule.extents[p] for p in schedule.loops if p is not schedule.split]
        sizes += [access.offset for access in schedule.accesses.values()]
        operands: list[Operand] = [access.array for access in schedule.accesses.values()]
        for node in schedule.body.nodes:
            if not isinstance(node.op, ops.View):
                operands += node.operands
                sizes += node.sizes
        operands += schedule.body.results
        for size in sizes:
            operands += by_age(variables_in([size]))
        partials = [o.result for o in schedule.reductions if not o.result.shape]
        inside = {*schedule.body.params, *(node.result for node in schedule.body.nodes)}
        for operand in (*operands, *partials):
            if isinstance(operand, Var) and operand not in inside and operand not in self.arguments:
                slot = code.offset("%arguments", SLOT * len(self.arguments))
                if operand.shape or operand in partials:
                    self.arguments[operand] = code.load("ptr", slot)
                else:
                    self.arguments[operand] = lanes.load(code, operand.dtype, slot)
                    scope.bind(operand, self.arguments[operand])
        for monomial, _ in (term for size in sizes for term in size.terms):
            fixed = tuple(atom for atom in monomial if inside.isdisjoint(Size.of(atom).leaves))
            if any(isinstance(atom, Quotient) for atom in fixed):
                scope.size(Size({fixed: 1}))  # Divide once here, and not in each row.

    def bounds(self, scope: Scope, depth: int) -> _Span:
        if (position := self.schedule.loops[depth]) is self.schedule.split:
            return word(self.code, "%begin"), word(self.code, "%end")
        return scope.size(ZERO), scope.size(self.schedule.extents[position])

    def each(
        self, scope: Scope, depth: int, body: Callable[..., object], *totals: Number
    ) -> list[Number]:
        """The outer loop at this depth. The body takes a scope and the totals, and gives those."""

        def iteration(counter: Lanes, *carried: Number) -> object:
            inner = scope.nested()
            inner.bind(self.schedule.loops[depth], counter)
            return body(inner, *carried)

        return lanes.for_range(*self.bounds(scope, depth), 1, iteration, *totals)[1:]

    def kept_loops(self, scope: Scope, depth: int) -> None:
        """The loops from this depth in. Those over axes that are not reduced carry nothing."""
        schedule = self.schedule
        position, last = schedule.loops[depth], len(schedule.loops) - 1
        if depth == last - 1 and schedule.is_tiled:
            self.strips(scope, depth)
        elif depth < last and position not in schedule.reduced:
            self.each(scope, depth, lambda inner: self.kept_loops(inner, depth + 1))
        elif not schedule.reductions:
            self.row(scope, self.bounds(scope, last))
        elif schedule.inner in schedule.reduced:
            self.reduce_along_rows(scope, depth)
        else:
            self.reduce_across_rows(scope, depth)

    def strips(self, scope: Scope, depth: int) -> None:
        """The last two loops, with all rows passing through one strip of columns at a time."""
        begin, end = self.bounds(scope, depth + 1)

        def strip(first: Lanes) -> None:
            span = _block(first, _STRIP, end)
            self.each(scope.nested(), depth, lambda inner: self.row(inner, span))

        lanes.for_range(begin, end, _STRIP, strip)

    def reduced_loops(
        self, depth: int, span: _Span | None, scope: Scope, *totals: Number
    ) -> list[Number]:
        if depth == len(self.schedule.loops) - 1:
            return self.row(scope, span or self.bounds(scope, depth), *totals)
        return self.each(scope, depth, partial(self.reduced_loops, depth + 1, span), *totals)

    def identities(self, count: int) -> list[Number]:
        starts = [ops.identity(o.kind, total_dtype(o)) for o in self.schedule.reductions]
        return [lanes.spread(lanes.literal(self.code, s.value, s.dtype), count) for s in starts]

    def reduce_along_rows(self, scope: Scope, depth: int) -> None:
        """The totals stay in registers: scalars, and then vectors if there is a vector loop."""
        schedule, width = self.schedule, self.schedule.lanes
        starts = self.identities(1) + (self.identities(width) if width > 1 else [])
        totals = self.reduced_loops(depth, None, scope, *starts)
        vectors = totals[len(schedule.reductions) :]
        for k, output in enumerate(schedule.reductions):
            total = totals[k]
            if vectors:
                total = ufunc_formulas.ufunc(output.kind, _fold(output.kind, vectors[k]), total)
            if output.result.shape:
                self.store_total(scope, output, total)
            else:
                self.store_partial(output, total)

    def store_partial(self, output: ops.Output, total: Number) -> None:
        code = self.code
        place = slot_of(code, self.arguments[output.result], "%chunk")
        # A long chunk is run in several calls, so that it can be stopped in between.
        with code.rarely(code.let("icmp ne i64 %resumes, 0"), rejoin=False):
            earlier = lanes.load(code, total_dtype(output), place)
            lanes.store(ufunc_formulas.ufunc(output.kind, earlier, total), place)
            code.jump(after := code.label())
        lanes.store(total, place)
        code.jump(after)
        code.start(after)

    def reduce_across_rows(self, scope: Scope, depth: int) -> None:
        """A block of totals stays on the stack, while the rows that add to it pass by."""
        schedule, code = self.schedule, self.code
        begin, end = self.bounds(scope, len(schedule.loops) - 1)
        sizes = [total_dtype(output).itemsize for output in schedule.reductions]
        buffers = [(code.reserve(_BLOCK * size, align=64), size) for size in sizes]

        def block(first: Lanes) -> None:
            span = _block(first, _BLOCK, end)
            self.totals = [code.offset(buffer, (first * -size).ref) for buffer, size in buffers]

            def clear(counter: Lanes) -> None:
                for k, identity in enumerate(self.identities(schedule.lanes)):
                    lanes.store(identity, self.total_at(k, counter))

            def finish(counter: Lanes) -> None:
                inner = scope.nested()
                inner.bind(schedule.inner, counter)
                for k, output in enumerate(schedule.reductions):
                    total = lanes.load(code, total_dtype(output), self.total_at(k, counter))
                    self.store_total(inner, output, total)

            lanes.for_range(*span, schedule.lanes, clear)
            self.reduced_loops(depth, span, scope.nested())
            lanes.for_range(*span, 1, finish)

        lanes.for_range(begin, end, _BLOCK, block)

    def total_at(self, k: int, counter: Lanes) -> str:
        size = total_dtype(self.schedule.reductions[k]).itemsize
        return self.code.offset(self.totals[k], (counter * size).ref)

    def store_total(self, scope: Scope, output: ops.Output, total: Number) -> None:
        array, offset = self.schedule.accesses[output.result]
        pointer = self.code.offset(self.arguments[array], scope.size(offset).ref)
        lanes.store(ufunc_formulas.convert(total, array.dtype), pointer)

    def row(self, scope: Scope, span: _Span, *totals: Number) -> list[Number]:
        # An empty row must load nothing, since its arrays may have no elements.
        code, (begin, end) = self.code, span
        before, work, after = code.block, code.label(), code.label()
        code.fork((begin < end).ref, work, after)
        code.start(work)
        row = Row(self.schedule, scope.nested(), self.arguments, self.total_at)
        pairs, last = zip(totals, row.run(begin, end, totals), strict=True), code.block
        code.jump(after)
        code.start(after)
        merge = partial(Lanes.merge, blocks=[before, last])
        return [lanes.join(list(map(merge, old.parts, new.parts))) for old, new in pairs]


def _block(first: Lanes, length: int, end: Lanes) -> _Span:
    return first, (first + length).intrinsic("smin", end)


def _fold(function: str, vector: Number) -> Number:
    """Combine a vector's lanes."""
    while (count := vector.parts[0].count) > 1:
        halves = (range(count // 2), range(count // 2, count))
        pair = (lanes.join([part.shuffle(half) for part in vector.parts]) for half in halves)
        vector = ufunc_formulas.ufunc(function, *pair)
    return vector
