"""A kernel as a function of its own, vectorised here so that LLVM need not optimise it.

    i64 kernel(ptr arguments, i64 begin, i64 end, i64 chunk, i64 resumes)

runs one of its loops from `begin` to `end`, so that threads can divide the work, and returns 0. A
reduction to one scalar leaves a partial result for each chunk, or adds to it if it `resumes`.
`schedule.py` has chosen the loops. The innermost one is called a row, and `rows.py` emits it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from qiln import ops
from qiln.ir import INT64, Operand, Quotient, Size, Var
from qiln.native.cpu.partial_results import SLOT, slot_of
from qiln.native.cpu.rows import Row, total_dtype, unpack
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Code, Lanes, Module, Number, Typed, lanes, ufunc_formulas, word

PARAMS = "ptr %arguments, i64 %begin, i64 %end, i64 %chunk, i64 %resumes"
_STRIP = 64
"""How many elements of a row a tiled kernel takes at a time."""
_BLOCK = 512
"""How many running totals a reduction across rows keeps at a time."""
_Body = Callable[[Scope, list[Typed]], Sequence[Typed]]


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
            scope.bind(position, Lanes.of(self.code, 0, INT64))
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
            operands += sorted((v for v in size.leaves if isinstance(v, Var)), key=lambda v: v.key)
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

    def bounds(self, scope: Scope, depth: int) -> tuple[str, str]:
        if self.schedule.loops[depth] is self.schedule.split:
            return "%begin", "%end"
        return "0", scope.size(self.schedule.extents[self.schedule.loops[depth]]).ref

    def each(
        self, scope: Scope, depth: int, body: _Body, carries: Sequence[Typed] = ()
    ) -> list[Typed]:
        """The outer loop at this depth."""
        types = [type for type, _ in carries]

        def iteration(counter: str, refs: list[str]) -> list[str]:
            inner = scope.nested()
            inner.bind(self.schedule.loops[depth], word(self.code, counter))
            return [ref for _, ref in body(inner, list(zip(types, refs, strict=True)))]

        _, refs = self.code.count(*self.bounds(scope, depth), 1, carries, iteration)
        return list(zip(types, refs, strict=True))

    def kept_loops(self, scope: Scope, depth: int) -> Sequence[Typed]:
        """The loops from this depth in. Those over axes that are not reduced carry nothing."""
        schedule = self.schedule
        position, last = schedule.loops[depth], len(schedule.loops) - 1
        if depth == last - 1 and schedule.is_tiled:
            self.strips(scope, depth)
        elif depth < last and position not in schedule.reduced:
            self.each(scope, depth, lambda inner, _: self.kept_loops(inner, depth + 1))
        elif not schedule.reductions:
            self.row(scope, *self.bounds(scope, last), [])
        elif schedule.inner in schedule.reduced:
            self.reduce_along_rows(scope, depth)
        else:
            self.reduce_across_rows(scope, depth)
        return ()

    def strips(self, scope: Scope, depth: int) -> None:
        """The last two loops, with all rows passing through one strip of columns at a time."""
        begin, end = self.bounds(scope, depth + 1)

        def strip(first: str, _: list[str]) -> None:
            span = self.block(first, _STRIP, end)
            self.each(scope.nested(), depth, lambda inner, _: self.row(inner, *span, []))

        self.code.count(begin, end, _STRIP, (), strip)

    def block(self, first: str, length: int, end: str) -> tuple[str, str]:
        return first, (word(self.code, first) + length).intrinsic("smin", word(self.code, end)).ref

    def reduced_loops(
        self, scope: Scope, depth: int, span: tuple[str, str] | None, totals: list[Typed]
    ) -> list[Typed]:
        if depth == len(self.schedule.loops) - 1:
            return self.row(scope, *(span or self.bounds(scope, depth)), totals)
        return self.each(
            scope, depth, lambda s, carried: self.reduced_loops(s, depth + 1, span, carried), totals
        )

    def identities(self, count: int) -> list[Number]:
        starts = [ops.identity(o.kind, total_dtype(o)) for o in self.schedule.reductions]
        return [lanes.spread(lanes.literal(self.code, s.value, s.dtype), count) for s in starts]

    def reduce_along_rows(self, scope: Scope, depth: int) -> None:
        """The totals stay in registers: scalars, and then vectors if there is a vector loop."""
        schedule, width = self.schedule, self.schedule.lanes
        starts = self.identities(1) + (self.identities(width) if width > 1 else [])
        carried = [part.typed for start in starts for part in start.parts]
        refs = [ref for _, ref in self.reduced_loops(scope, depth, None, carried)]
        vectors = unpack(self.code, schedule, refs[len(refs) // 2 :], width) if width > 1 else []
        for k, total in enumerate(unpack(self.code, schedule, refs, 1)):
            output = schedule.reductions[k]
            if width > 1:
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

        def block(first: str, _: list[str]) -> None:
            start, span = word(code, first), self.block(first, _BLOCK, end)
            self.totals = [code.offset(buffer, (start * -size).ref) for buffer, size in buffers]

            def clear(counter: str, _: list[str]) -> None:
                for k, identity in enumerate(self.identities(schedule.lanes)):
                    lanes.store(identity, self.total_at(k, counter))

            def finish(counter: str, _: list[str]) -> None:
                inner = scope.nested()
                inner.bind(schedule.inner, word(code, counter))
                for k, output in enumerate(schedule.reductions):
                    total = lanes.load(code, total_dtype(output), self.total_at(k, counter))
                    self.store_total(inner, output, total)

            code.count(*span, schedule.lanes, (), clear)
            self.reduced_loops(scope.nested(), depth, span, [])
            code.count(*span, 1, (), finish)

        code.count(begin, end, _BLOCK, (), block)

    def total_at(self, k: int, counter: str) -> str:
        size = total_dtype(self.schedule.reductions[k]).itemsize
        return self.code.offset(self.totals[k], self.code.let(f"mul i64 {counter}, {size}"))

    def store_total(self, scope: Scope, output: ops.Output, total: Number) -> None:
        array, offset = self.schedule.accesses[output.result]
        pointer = self.code.offset(self.arguments[array], scope.size(offset).ref)
        lanes.store(ufunc_formulas.convert(total, array.dtype), pointer)

    def row(self, scope: Scope, begin: str, end: str, totals: list[Typed]) -> list[Typed]:
        # An empty row must load nothing, since its arrays may have no elements.
        code = self.code
        before, work, after = code.block, code.label(), code.label()
        code.fork(code.let(f"icmp slt i64 {begin}, {end}"), work, after)
        code.start(work)
        row = Row(self.schedule, scope.nested(), self.arguments, self.total_at)
        pairs, last = zip(totals, row.run(begin, end, totals), strict=True), code.block
        code.jump(after)
        code.start(after)
        return [(type, code.phi(type, [(old, before), (new, last)])) for (type, old), new in pairs]


def _fold(function: str, vector: Number) -> Number:
    """Combine a vector's lanes."""
    while (count := vector.parts[0].count) > 1:
        halves = (range(count // 2), range(count // 2, count))
        pair = (lanes.join([part.shuffle(half) for part in vector.parts]) for half in halves)
        vector = ufunc_formulas.ufunc(function, *pair)
    return vector
