"""A kernel as a function of its own, vectorised here so that LLVM need not optimise it.

    i64 kernel(ptr arguments, i64 begin, i64 end, i64 chunk, i64 resumes)

runs one of its loops from `begin` to `end`, so that threads can divide the work, and returns 0. A
reduction to one scalar leaves a partial result for each chunk, or adds to it if it `resumes`.
`schedule.py` has chosen the loops. The innermost one is called a row, and `rows.py` emits it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from qiln import ops
from qiln.analysis import by_age
from qiln.ir import BOOL, INDEX, INT64_MAX, ZERO, DType, Operand, Quotient, Size, Var, variables_in
from qiln.native.cpu.partial_results import SLOT, slot_of
from qiln.native.cpu.rows import (
    SEGMENT,
    Row,
    RowGroup,
    Running,
    Total,
    hides_rows,
    in_segments,
    is_across,
    is_usual,
    merged_totals,
    split,
)
from qiln.native.cpu.schedule import Schedule
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Code, Lanes, Module, Number, lanes, ufunc_formulas, word

PARAMS = "ptr %arguments, i64 %begin, i64 %end, i64 %chunk, i64 %resumes"
_STRIP = 64
"""How many elements of a row a tiled kernel takes at a time."""
_BAND, _NARROW_BAND, _NARROW = 8, 64, 64
"""The rows that a reduction across rows takes at a time. It takes more if they are this narrow."""
_SEGMENT_ROWS = 8
"""How many rows a sum over several axes takes before it is compensated."""
_TOTALS_BYTES = 1 << 14
"""The room for the running totals of a reduction across rows."""
LAYER_ROWS, BLOCK_COLUMNS = Var(INDEX, "rows"), Var(INDEX, "columns")
"""The arguments of a layered kernel, whose work is numbered by layers and then by blocks."""
_Span = tuple[Lanes, Lanes]
"""Where a loop begins and ends."""


class KernelCode:
    """One kernel's function. `arguments` lists what the caller must put in each slot.

    An array stands for its data, and a scalar result for the place of its partial results.
    """

    def __init__(self, module: Module, schedule: Schedule, of_loop: bool = False) -> None:
        self.schedule = schedule
        self.code = Code(module)
        self.arguments: dict[Operand, Any] = {}
        self.totals = [Total.of(output, of_loop) for output in schedule.reductions]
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
        if schedule.is_layered:
            sizes += [schedule.extents[schedule.split], *map(Size.of, (LAYER_ROWS, BLOCK_COLUMNS))]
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
        self,
        scope: Scope,
        depth: int,
        body: Callable[..., object],
        *totals: Number,
        span: _Span | None = None,
    ) -> list[Number]:
        """The outer loop at this depth. The body takes a scope and the totals, and gives those."""
        # In a reduction across rows, the last loop over them is the innermost of all.
        is_innermost = is_across(self.schedule) and depth == len(self.schedule.loops) - 2
        hides = hides_rows(self.schedule) and not is_innermost

        def iteration(counter: Lanes, *carried: Number) -> object:
            inner = scope.nested()
            inner.bind(self.schedule.loops[depth], counter.opaque() if hides else counter)
            return body(inner, *carried)

        return lanes.for_range(*(span or self.bounds(scope, depth)), 1, iteration, *totals)[1:]

    def kept_loops(self, scope: Scope, depth: int) -> None:
        """The loops from this depth in. Those over axes that are not reduced carry nothing."""
        schedule = self.schedule
        position, last = schedule.loops[depth], len(schedule.loops) - 1
        if depth == last - 1 and schedule.is_tiled:
            self.strips(scope, depth)
        elif depth == last - 1 and schedule.group:
            self.groups(scope, depth)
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
        schedule = self.schedule
        extent = schedule.extents[schedule.loops[depth]]
        if depth == len(schedule.loops) - 1:
            whole, width = span or self.bounds(scope, depth), SEGMENT * schedule.lanes
            return in_segments(self.totals, extent, whole, partial(self.row, scope), totals, width)

        def rows(own: _Span, *carried: Number) -> list[Number]:
            inner = partial(self.reduced_loops, depth + 1, span)
            return self.each(scope, depth, inner, *carried, span=own)

        return in_segments(
            self.totals, extent, self.bounds(scope, depth), rows, totals, _SEGMENT_ROWS
        )

    def starts(self, scope: Scope, count: int) -> list[Number]:
        """The totals before any term, in one flat list."""
        schedule, first = self.schedule, None
        if any(total.is_position for total in self.totals):
            # Only a kernel with no other loop has its reduced axis divided among the threads.
            begin, end = self.bounds(scope, schedule.loops.index(next(iter(schedule.reduced))))
            first = (begin < end).choose(begin, INT64_MAX)
        return [number for total in self.totals for number in total.start(self.code, count, first)]

    def groups(self, scope: Scope, depth: int) -> None:
        """The last two loops. Rows that are shorter than a vector go a group at a time."""
        schedule, count = self.schedule, self.schedule.group
        (begin, end), (zero, length) = self.bounds(scope, depth), self.bounds(scope, depth + 1)
        whole = length & -schedule.lanes if schedule.lanes > 1 else zero
        if schedule.assumed and schedule.lanes > 1:
            whole = is_usual(schedule, scope).choose(whole, 0)
        if schedule.lanes > 1 and schedule.is_costly:
            return self.vectors_and_groups(scope, depth, whole)

        def group(first: Lanes) -> None:
            inner, first = scope.nested(), first.opaque()
            rows = RowGroup(schedule, inner, self.arguments, first, end - first)
            rows.run(zero, length, self.starts(inner, count))

        is_short = whole.equals(0) & (length > 0)
        lanes.for_range(begin, is_short.choose(end, begin), count, group)
        if schedule.lanes > 1:
            span = begin, is_short.choose(begin, end)
            self.each(scope, depth, lambda inner: self.kept_loops(inner, depth + 1), span=span)
        return None

    def vectors_and_groups(self, scope: Scope, depth: int, whole: Lanes) -> None:
        """Each row takes so many `whole` columns in vectors, and then its group takes the rest."""
        schedule, code, count = self.schedule, self.code, self.schedule.group
        (begin, end), (zero, length) = self.bounds(scope, depth), self.bounds(scope, depth + 1)
        dtypes = [dtype for total in self.totals for dtype in total.dtypes]
        buffers = [code.reserve(count * dtype.itemsize, align=64) for dtype in dtypes]
        starts, vectors = self.starts(scope, count), self.starts(scope, schedule.lanes)
        # Rows with no rest are one group. So are empty rows, which must load nothing.
        has_rest = whole < length
        height = has_rest.choose(count, end - begin)

        def own_vectors(first: Lanes, number: Lanes) -> None:
            inner, lane = scope.nested(), (number - first) & (count - 1)
            inner.bind(schedule.loops[depth], number.opaque())
            with code.when((whole > 0).ref) as blocks:
                found = Row(schedule, inner.nested(), self.arguments).vectors(zero, whole, vectors)
            running = split(self.totals, merged_totals(vectors, found, blocks))
            folded = [total.folded(each) for total, each in zip(self.totals, running, strict=True)]
            for output, total in zip(schedule.reductions, folded, strict=True):
                self.store_total(inner, output, total[-1])
            for part, buffer, dtype in zip(chain(*folded), buffers, dtypes, strict=True):
                lanes.store(part, code.offset(buffer, (lane * dtype.itemsize).ref))

        def group(first: Lanes) -> list[Lanes]:
            first = first.opaque()
            stop = (first + height).intrinsic("smin", end)
            with code.when(((whole > 0) | ~has_rest).ref) as blocks:
                lanes.for_range(first, stop, 1, partial(own_vectors, first))
                found = list(map(self.gathered, buffers, dtypes))
            totals = merged_totals(starts, found, blocks)
            with code.when(has_rest.ref):
                rows = RowGroup(schedule, scope.nested(), self.arguments, first, stop - first)
                rows.run(whole, length, totals)
            return [stop]

        lanes.while_loop([begin], lambda first: first < end, group)

    def gathered(self, buffer: str, dtype: DType) -> Number:
        """The totals of a group's rows. One load would have to wait for all their stores to end."""
        places = (self.code.offset(buffer, k * dtype.itemsize) for k in range(self.schedule.group))
        return lanes.vector_of([lanes.load(self.code, dtype, p, is_volatile=True) for p in places])

    def reduce_along_rows(self, scope: Scope, depth: int) -> None:
        """The totals stay in registers: scalars, and then vectors if there is a vector loop."""
        schedule, width = self.schedule, self.schedule.lanes
        starts = self.starts(scope, 1) + (self.starts(scope, width) if width > 1 else [])
        found = split(self.totals * 2, self.reduced_loops(depth, None, scope, *starts))
        for k, (output, how) in enumerate(zip(schedule.reductions, self.totals, strict=True)):
            total = found[k]
            if width > 1:
                total = how.merged(how.folded(found[len(self.totals) + k]), total, is_later=False)
            if output.result.shape:
                self.store_total(scope, output, total[-1])
            else:
                self.store_partial(output, how, total)

    def store_partial(self, output: ops.Output, how: Total, total: Running) -> None:
        code = self.code
        places = how.in_slot(code, slot_of(code, self.arguments[output.result], "%chunk"))
        # A long chunk is run in several calls, so that it can be stopped in between.
        with code.rarely(code.let("icmp ne i64 %resumes, 0"), rejoin=False):
            how.store(how.merged(how.load(code, places), total), places)
            code.jump(after := code.label())
        how.store(total, places)
        code.jump(after)
        code.start(after)

    def reduce_across_rows(self, scope: Scope, depth: int) -> None:
        """A block of totals stays on the stack, while the rows that add to it pass by."""
        schedule, most = self.schedule, most_columns(self.schedule)
        (begin, end), rows = self.bounds(scope, len(schedule.loops) - 1), self.bounds(scope, depth)
        dtypes = [dtype for total in self.totals for dtype in total.dtypes]
        buffers = {self.code.reserve(most * dtype.itemsize, align=64): dtype for dtype in dtypes}
        block = partial(self.block, scope, depth, buffers)
        if not schedule.is_layered:
            lanes.for_range(begin, end, most, lambda first: block(rows, _block(first, most, end)))
            return
        columns, width = scope.size(schedule.extents[schedule.inner]), scope.lanes(BLOCK_COLUMNS)
        height, blocks = scope.lanes(LAYER_ROWS), (columns + width - 1) / width

        def part(number: Lanes) -> None:
            layer = number / blocks
            span = _block((number - layer * blocks) * width, width, columns)
            block(_block(layer * height, height, rows[1]), span, layer * columns)

        lanes.for_range(begin, end, 1, part)

    def block(
        self,
        scope: Scope,
        depth: int,
        buffers: dict[str, DType],
        rows: _Span,
        columns: _Span,
        skipped: Lanes | int = 0,
    ) -> None:
        """Each vector of totals is in registers for a band of rows.

        The first band starts the totals, and the last stores them, so many `skipped` elements on.
        """
        schedule, code, (first, end) = self.schedule, self.code, columns
        height = (end - first > _NARROW).choose(first.like(_BAND), _NARROW_BAND)
        limit, banded = end - (schedule.lanes - 1), len(schedule.loops) - 2
        while (
            banded > depth and (schedule.extents[schedule.loops[banded]].constant or _BAND) < _BAND
        ):
            banded -= 1
        if schedule.assumed:
            limit = is_usual(schedule, scope.nested()).choose(limit, first)

        def bands(
            level: int, within: Scope, resumes: Lanes, goes_on: Lanes, is_empty: Lanes
        ) -> None:
            """Each loop runs at least once, so that the totals of nothing are stored too."""
            start, stop = rows if level == depth else self.bounds(within, level)
            is_empty |= stop <= start

            def step(top: Lanes) -> None:
                inner, span = within.nested(), _block(top, height if level == banded else 1, stop)
                flags = resumes | (top > start), goes_on | (span[1] < stop)
                if level < banded:
                    inner.bind(schedule.loops[level], top)
                    return bands(level + 1, inner, *flags, is_empty)
                run = partial(columns_at, inner, (top, is_empty.choose(top, span[1])), *flags)
                column, width = first, schedule.lanes
                if width > 1:
                    (column,) = lanes.for_range(first, limit, width, partial(run, width))
                lanes.for_range(column, end, 1, partial(run, 1))
                return None

            lanes.for_range(
                start, stop.intrinsic("smax", start + 1), height if level == banded else 1, step
            )

        def columns_at(
            outer: Scope, span: _Span, resumes: Lanes, goes_on: Lanes, count: int, at: Lanes
        ) -> None:
            inner, at = outer.nested(), at.opaque()
            places = [code.offset(b, ((at - first) * d.itemsize).ref) for b, d in buffers.items()]
            starts = self.starts(inner, count)
            with code.when(resumes.ref) as blocks:
                kept = [
                    lanes.load(code, d, p, count)
                    for d, p in zip(buffers.values(), places, strict=True)
                ]

            def add(level: int, within: Scope, *totals: Number) -> list[Number]:
                if level == len(schedule.loops) - 1:
                    return Row(schedule, within, self.arguments).elements(count, at, *totals)
                own = span if level == banded else None
                return self.each(within, level, partial(add, level + 1), *totals, span=own)

            totals = add(banded, inner, *merged_totals(starts, kept, blocks))
            for number, place in zip(totals, places, strict=True):
                lanes.store(number, place)
            with code.when((~goes_on).ref):
                inner.bind(schedule.inner, at + skipped)
                for output, total in zip(
                    schedule.reductions, split(self.totals, totals), strict=True
                ):
                    self.store_total(inner, output, total[-1])

        bands(depth, scope, *[Lanes.of(code, False, BOOL)] * 3)

    def store_total(self, scope: Scope, output: ops.Output, total: Number) -> None:
        array, offset = self.schedule.accesses[output.result]
        pointer = self.code.offset(self.arguments[array], scope.size(offset).ref)
        value = ufunc_formulas.convert(total, array.dtype)
        if (count := value.parts[0].count) == 1 or self.schedule.step(
            output.result
        ) == array.dtype.itemsize:
            lanes.store(value, pointer)
        else:
            step = scope.size(offset.coefficient(self.schedule.inner)).spread(count)
            lanes.scatter(value, pointer, lanes.positions(self.code, count) * step)

    def row(self, scope: Scope, span: _Span, *totals: Number) -> list[Number]:
        # An empty row must load nothing, since its arrays may have no elements.
        with self.code.when((span[0] < span[1]).ref) as blocks:
            row = Row(self.schedule, scope.nested(), self.arguments)
            found = row.run(*span, totals)
        return merged_totals(totals, found, blocks)


def _block(first: Lanes, length: Lanes | int, end: Lanes) -> _Span:
    first = first.opaque()
    return first, (first + length).intrinsic("smin", end)


def most_columns(schedule: Schedule) -> int:
    """How many running totals a reduction across rows keeps at a time."""
    each = sum(dtype.itemsize for o in schedule.reductions for dtype in Total.of(o).dtypes)
    return max(_TOTALS_BYTES // each & -64, 64)


def define_combiner(module: Module, total: Total, is_layered: bool) -> str:
    """A function that combines `count` partial results, in order, into the first.

    Those of a scalar lie in slots, and layers of `length` elements one after another.
    """
    name = f"combine.{'layers.' * is_layered}{total.kind}.{total.dtypes[0].name}"
    if name not in module.definitions:
        code, size = Code(module), total.dtypes[0].itemsize if is_layered else SLOT
        count, length = word(code, "%count"), word(code, "%length")

        def combine(part: Lanes, k: Lanes) -> None:
            starts = (code.offset("%partials", (at * size).ref) for at in (k, part * length + k))
            first, other = (total.in_slot(code, start) for start in starts)
            total.store(total.merged(total.load(code, first), total.load(code, other)), first)

        def each(part: Lanes) -> None:
            lanes.for_range(length.like(0), length, 1, partial(combine, part))

        lanes.for_range(count.like(1), count, 1, each)
        code.do("ret void")
        code.define("void", name, "ptr %partials, i64 %count, i64 %length")
    return name
