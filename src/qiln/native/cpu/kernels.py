"""A kernel as a function of its own, vectorised here so that LLVM need not optimise it.

    i64 kernel(ptr arguments, i64 begin, i64 end, i64 chunk, i64 resumes)

runs one of its loops from `begin` to `end`, so threads can share the work, and returns 0. A
reduction to one scalar leaves a partial result for each chunk, or adds to it if it `resumes`.
Kernels with the same text are compiled once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import COMPLEX128, FLOAT64, INT64, ZERO, DType, Operand, Quotient, Size, Var, product
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Code, Lanes, Module, Number, Typed, lanes, ufunc_formulas

SLOT = 16
"""The bytes that one argument or partial result takes."""
PARAMS = "ptr %arguments, i64 %begin, i64 %end, i64 %chunk, i64 %resumes"
_STRIP = 64
_BLOCK = 512
"""How many running totals a reduction across rows keeps at a time."""


def total_dtype(output: ops.Output) -> DType:
    """Single-precision sums run in double precision, which makes their order harmless."""
    dtype = output.result.dtype
    if output.kind != "add" or dtype.kind not in "fc":
        return dtype
    return FLOAT64 if dtype.kind == "f" else COMPLEX128


class KernelCode:
    """One kernel's function. `arguments` lists what the caller must put in each slot.

    An array stands for its data, and a scalar result for the place of its partial results.
    """

    def __init__(self, module: Module, schedule: Schedule) -> None:
        self.schedule = schedule
        self.code = Code(module)
        self.arguments: dict[Operand, Any] = {}
        self.totals: list[str] = []
        scope = Scope(self.code)
        self.load_arguments(scope)
        for position in schedule.dropped:
            scope.bind(position, Lanes.of(self.code, 0, INT64))
        self.kept_loops(scope, 0)
        self.code.do("ret i64 0")

    def load_arguments(self, scope: Scope) -> None:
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
                    self.arguments[operand] = code.let(f"load ptr, ptr {slot}")
                else:
                    self.arguments[operand] = lanes.load(code, operand.dtype, slot)
                    scope.bind(operand, self.arguments[operand])
        for monomial, _ in (term for size in sizes for term in size.terms):
            fixed = tuple(atom for atom in monomial if inside.isdisjoint(Size.of(atom).leaves))
            if any(isinstance(atom, Quotient) for atom in fixed):
                scope.size(Size({fixed: 1}))  # Once, and not in each row.

    def bounds(self, scope: Scope, depth: int) -> tuple[str, str]:
        if self.schedule.loops[depth] is self.schedule.split:
            return "%begin", "%end"
        return "0", scope.size(self.schedule.extents[self.schedule.loops[depth]]).ref

    def each(
        self,
        scope: Scope,
        depth: int,
        carries: Sequence[Typed],
        body: Callable[[Scope, list[Typed]], Sequence[Typed]],
    ) -> list[Typed]:
        """One of the outer loops."""
        types = [type for type, _ in carries]

        def iteration(counter: str, refs: list[str]) -> list[str]:
            inner = scope.nested()
            inner.bind(self.schedule.loops[depth], Lanes(self.code, INT64, 1, counter))
            return [ref for _, ref in body(inner, list(zip(types, refs, strict=True)))]

        _, refs = self.code.count(*self.bounds(scope, depth), 1, carries, iteration)
        return list(zip(types, refs, strict=True))

    def kept_loops(self, scope: Scope, depth: int) -> Sequence[Typed]:
        schedule = self.schedule
        position, last = schedule.loops[depth], len(schedule.loops) - 1
        if depth == last - 1 and schedule.is_tiled:
            self.strips(scope, depth)
        elif depth < last and position not in schedule.reduced:
            self.each(scope, depth, (), lambda inner, _: self.kept_loops(inner, depth + 1))
        elif not schedule.reductions:
            self.row(scope, *self.bounds(scope, last), [])
        elif schedule.inner in schedule.reduced:
            self.reduce_along_rows(scope, depth)
        else:
            self.reduce_across_rows(scope, depth)
        return ()

    def strips(self, scope: Scope, depth: int) -> None:
        begin, end = self.bounds(scope, depth + 1)

        def strip(first: str, _: list[str]) -> list[str]:
            span = self.block(first, _STRIP, end)
            self.each(scope.nested(), depth, (), lambda inner, _: self.row(inner, *span, []))
            return []

        self.code.count(begin, end, _STRIP, (), strip)

    def block(self, first: str, length: int, end: str) -> tuple[str, str]:
        start, stop = (Lanes(self.code, INT64, 1, ref) for ref in (first, end))
        return first, (start + length).intrinsic("smin", stop).ref

    def reduced_loops(
        self, scope: Scope, depth: int, span: tuple[str, str] | None, totals: list[Typed]
    ) -> list[Typed]:
        if depth == len(self.schedule.loops) - 1:
            return self.row(scope, *(span or self.bounds(scope, depth)), totals)
        return self.each(
            scope, depth, totals, lambda s, carried: self.reduced_loops(s, depth + 1, span, carried)
        )

    def identities(self, count: int) -> list[Number]:
        starts = [ops.identity(o.kind, total_dtype(o)) for o in self.schedule.reductions]
        return [lanes.spread(lanes.literal(self.code, s.value, s.dtype), count) for s in starts]

    def unpack(self, refs: Sequence[str], count: int) -> list[Number]:
        rest, numbers = list(refs), []
        for output in self.schedule.reductions:
            parts = 1 + (output.result.dtype.kind == "c")
            numbers.append(lanes.named(self.code, total_dtype(output), rest[:parts], count))
            del rest[:parts]
        return numbers

    def reduce_along_rows(self, scope: Scope, depth: int) -> None:
        """The totals stay in registers: scalars, and then vectors if there is a vector loop."""
        schedule, width = self.schedule, self.schedule.lanes
        starts = self.identities(1) + (self.identities(width) if width > 1 else [])
        carried = [part.typed for start in starts for part in start.parts]
        refs = [ref for _, ref in self.reduced_loops(scope, depth, None, carried)]
        vectors = self.unpack(refs[len(refs) // 2 :], width) if width > 1 else []
        for k, (output, total) in enumerate(
            zip(schedule.reductions, self.unpack(refs, 1), strict=True)
        ):
            if width > 1:
                total = ufunc_formulas.ufunc(output.kind, _fold(output.kind, vectors[k]), total)
            if output.result.shape:
                self.store_total(scope, output, total)
            else:
                self.store_partial(output, total)

    def store_partial(self, output: ops.Output, total: Number) -> None:
        code = self.code
        place = code.offset(self.arguments[output.result], code.let(f"mul i64 %chunk, {SLOT}"))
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
        buffers = [
            code.reserve(_BLOCK * total_dtype(o).itemsize, align=64) for o in schedule.reductions
        ]

        def block(first: str, _: list[str]) -> list[str]:
            start = Lanes(code, INT64, 1, first)
            span = self.block(first, _BLOCK, end)
            self.totals = [
                code.offset(buffer, (start * -total_dtype(o).itemsize).ref)
                for o, buffer in zip(schedule.reductions, buffers, strict=True)
            ]

            def clear(counter: str, _: list[str]) -> list[str]:
                for k, identity in enumerate(self.identities(schedule.lanes)):
                    lanes.store(identity, self.total_at(k, counter))
                return []

            def finish(counter: str, _: list[str]) -> list[str]:
                inner = scope.nested()
                inner.bind(schedule.inner, Lanes(code, INT64, 1, counter))
                for k, output in enumerate(schedule.reductions):
                    total = lanes.load(code, total_dtype(output), self.total_at(k, counter))
                    self.store_total(inner, output, total)
                return []

            code.count(*span, schedule.lanes, (), clear)
            self.reduced_loops(scope.nested(), depth, span, [])
            code.count(*span, 1, (), finish)
            return []

        code.count(begin, end, _BLOCK, (), block)

    def total_at(self, k: int, counter: str) -> str:
        size = total_dtype(self.schedule.reductions[k]).itemsize
        return self.code.offset(self.totals[k], self.code.let(f"mul i64 {counter}, {size}"))

    def store_total(self, scope: Scope, output: ops.Output, total: Number) -> None:
        array, offset = self.schedule.accesses[output.result]
        pointer = self.code.offset(self.arguments[array], scope.size(offset).ref)
        lanes.store(ufunc_formulas.convert(total, array.dtype), pointer)

    def stretched_step(self, moving: Size) -> Size | None:
        """The bytes between the elements of a row, if they are even and have stretch factors."""
        schedule = self.schedule
        if not schedule.assumed or schedule.usual(moving) == moving:
            return None
        step = moving.coefficient(schedule.inner)
        is_even = moving == step * Size.of(schedule.inner)
        return step if is_even and schedule.varying.isdisjoint(step.leaves) else None

    def vector_limit(self, scope: Scope, begin: str, limit: str) -> str:
        """Where the vector loop ends, which is at once if an axis stretches."""
        if not self.schedule.assumed:
            return limit
        is_usual = scope.size(product(map(Size.of, self.schedule.assumed))) > 0
        return is_usual.choose(*(Lanes(self.code, INT64, 1, ref) for ref in (limit, begin))).ref

    def row(self, scope: Scope, begin: str, end: str, totals: list[Typed]) -> list[Typed]:
        """The innermost loop: whole vectors, then the elements that are left."""
        schedule, code, width = self.schedule, self.code, self.schedule.lanes
        reductions = {output.result for output in schedule.reductions}
        starts: dict[Var, str] = {}

        def locate(key: Var) -> None:
            array, offset = schedule.accesses[key]
            terms = {m: c for m, c in offset.terms if m}
            fixed = {
                m: c for m, c in terms.items() if schedule.varying.isdisjoint(Size({m: 1}).leaves)
            }
            start = code.offset(self.arguments[array], scope.size(Size(fixed)).ref)
            starts[key], moving[key] = code.offset(start, offset.offset), Size(terms) - Size(fixed)
            if (step := self.stretched_step(moving[key])) is not None:
                scope.size(step)  # Once, and not for each element.

        moving: dict[Var, Size] = {}
        # An empty row must load nothing, since its arrays may have no elements.
        before, work, after = code.block, code.label(), code.label()
        code.fork(code.let(f"icmp slt i64 {begin}, {end}"), work, after)
        code.start(work)
        scope = scope.nested()
        for node in schedule.body.nodes:
            if isinstance(node.op, ops.View):
                locate(node.result)
                if node.result not in schedule.varying:
                    scope.bind(
                        node.result, lanes.load(code, node.result.dtype, starts[node.result])
                    )
            elif node.result not in schedule.varying:
                scope.compute(node)
        for output in schedule.outputs:
            if output.result not in reductions:
                locate(output.result)

        def elements(count: int) -> Callable[[str, list[str]], list[str]]:
            return lambda counter, refs: _Elements(self, scope, starts, moving, counter, count).run(
                refs
            )

        half = len(totals) // 2 if width > 1 else len(totals)
        wide: list[str] = []
        if width > 1 and schedule.overlaps:
            final = Lanes(code, INT64, 1, end) - width
            limit = (final < Lanes(code, INT64, 1, begin)).choose(final, final + width).ref
            limit = self.vector_limit(scope, begin, limit)

            def clamped(counter: str, refs: list[str]) -> list[str]:
                return elements(width)(
                    final.intrinsic("smin", Lanes(code, INT64, 1, counter)).ref, refs
                )

            begin, wide = code.count(begin, limit, width, totals[half:], clamped)
        elif width > 1:
            limit = self.vector_limit(scope, begin, code.let(f"sub i64 {end}, {width - 1}"))
            begin, wide = code.count(begin, limit, width, totals[half:], elements(width))
        _, narrow = code.count(begin, end, 1, totals[:half], elements(1))
        code.jump(after)
        last = code.block
        code.start(after)
        pairs = zip(totals, narrow + wide, strict=True)
        return [(type, code.phi(type, [(old, before), (new, last)])) for (type, old), new in pairs]


class _Elements:
    """One iteration of a kernel's innermost loop, over `count` elements."""

    def __init__(
        self,
        kernel: KernelCode,
        scope: Scope,
        starts: dict[Var, str],
        moving: dict[Var, Size],
        counter: str,
        count: int,
    ) -> None:
        self.kernel, self.schedule, self.code = kernel, kernel.schedule, kernel.code
        self.starts, self.moving, self.count = starts, moving, count
        self.counter = Lanes(self.code, INT64, 1, counter)
        self.scope = scope.nested()
        position = self.counter
        if count > 1 and self.schedule.counts:
            steps = f"<{', '.join(f'i64 {k}' for k in range(count))}>"
            position = position.spread(count) + Lanes(self.code, INT64, count, steps)
        self.scope.bind(self.schedule.inner, position)

    def run(self, refs: list[str]) -> list[str]:
        schedule, scope, kernel = self.schedule, self.scope, self.kernel
        for node in schedule.body.nodes:
            if node.result in schedule.varying and isinstance(node.op, ops.View):
                scope.bind(node.result, self.access(node.result, None))
            elif node.result in schedule.varying:
                scope.compute(node)
        totals = kernel.unpack(refs, self.count) if refs else []
        for output in schedule.outputs:
            value = lanes.spread(scope.number(output.value), self.count)
            if output not in schedule.reductions:
                self.access(output.result, value)
                continue
            k, dtype = schedule.reductions.index(output), total_dtype(output)
            value = ufunc_formulas.convert(value, dtype)
            if totals:
                totals[k] = ufunc_formulas.ufunc(output.kind, totals[k], value)
            else:
                place = kernel.total_at(k, self.counter.ref)
                total = lanes.load(self.code, dtype, place, self.count)
                lanes.store(ufunc_formulas.ufunc(output.kind, total, value), place)
        return [part.ref for total in totals for part in total.parts]

    def access(self, key: Var, value: Number | None) -> Number:
        """Load an access, or store `value` to it."""
        dtype, count = self.schedule.accesses[key].array.dtype, self.count
        step = (self.schedule.step(key) or ZERO).constant
        if count > 1 and step not in (dtype.itemsize, -dtype.itemsize):
            offsets = self.scope.size(self.schedule.usual(self.moving[key])).spread(count)
            if value is None:
                return lanes.gather(dtype, self.starts[key], offsets)
            lanes.scatter(value, self.starts[key], offsets)
            return value
        backward = count > 1 and step == -dtype.itemsize

        def ordered(number: Number) -> Number:
            order = range(count - 1, -1, -1)
            return lanes.join([p.shuffle(order) for p in number.parts]) if backward else number

        if count > 1 and step is not None:
            offset = (self.counter + (count - 1) if backward else self.counter) * step
        elif (stretched := self.kernel.stretched_step(self.moving[key])) is not None:
            offset = self.counter * self.scope.size(stretched)
        else:
            offset = self.scope.size(self.moving[key])
        pointer = self.code.offset(self.starts[key], offset.ref)
        if value is None:
            return ordered(lanes.load(self.code, dtype, pointer, count))
        lanes.store(ordered(value), pointer)
        return value


def _fold(function: str, vector: Number) -> Number:
    """Combine a vector's lanes."""
    while (count := vector.parts[0].count) > 1:
        halves = (range(count // 2), range(count // 2, count))
        pair = (lanes.join([part.shuffle(half) for part in vector.parts]) for half in halves)
        vector = ufunc_formulas.ufunc(function, *pair)
    return vector


def define_combine(module: Module, function: str, dtype: DType) -> str:
    """A function that combines `count` partial results into the first, in order."""
    name = f"combine.{function}.{np.dtype(dtype).name}"
    if name not in module.definitions:
        code = Code(module)

        def add(offset: str, _: list[str]) -> list[str]:
            pair = (lanes.load(code, dtype, code.offset("%partials", at)) for at in ("0", offset))
            lanes.store(ufunc_formulas.ufunc(function, *pair), "%partials")
            return []

        code.count(str(SLOT), code.let(f"mul i64 %count, {SLOT}"), SLOT, (), add)
        code.do("ret void")
        code.define("void", name, "ptr %partials, i64 %count")
    return name
