"""A loop whose iterations are split among threads, as `runtime/loop_chunks.py` runs it.

The loop becomes a function over a range of its iterations, and gives what the serial loop gives,
but for the order in which floats are summed or multiplied.

    total = 0.5                     iterations(begin, end, chunk):
    for i in range(n):        ->        total = 0.5 if chunk == 0 else -0.0
        total += f(i)                   for i in range(begin, end): total += f(i)
                                        partials[chunk] = total

Each chunk has its own copy of a private array. The first chunk has the histogram itself, and the
others are added to that in order, up to the chunk that has failed. The last has the scratch array.

The function reads its arguments from a block of words. That starts with the number of chunks, which
the runtime fills in, and `_HEAD`. The `Outline`'s arguments follow.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce

from qiln import ops
from qiln.analysis import LAST, Estimate, Plan, Work
from qiln.ir import BOOL, FLOAT64, INT64, Node, Size, Type, Var, product, variables_in
from qiln.native.abi import CHUNK_WORK, MAX_CHUNKS
from qiln.native.cpu.control_flow import Function, Runner
from qiln.native.cpu.frame import CONTEXT, Frame, failure_bytes
from qiln.native.cpu.outlining import Outline
from qiln.native.cpu.partial_results import (
    PARTIALS_BYTES,
    Totals,
    combined,
    define_sweep,
    slot_of,
    start_of,
)
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, Lanes, Number, lanes, masks, ufunc_formulas, word

_PARAMS = "ptr %context, ptr %outputs, ptr noalias %captured, i64 %begin, i64 %end, i64 %chunk"
_HEAD = "ptr", "ptr", "i64", "i64"
"""The partial results, the private arrays, and the number and the length of the blocks."""
_COPY_WORK, _COPIES_BYTES = 32, 1 << 24
"""The work that a chunk needs for each element of its histograms, and the room for all copies."""


def checked_totals(
    frame: Frame, scope: Scope, plan: Plan, a: Totals, b: Totals
) -> dict[int, Number]:
    """As `combined`, but a sum of Python's ints fails if it overflows."""
    for k in a:
        if check := plan.reductions[k].check:
            _, overflow = ufunc_formulas.checked("add", a[k].parts[0], b[k].parts[0])
            values = [scope.new_var(check.result.type, each[k]) for each in (a, b)]
            frame.fail_if(scope, overflow.ref, check, ops.Checked("add").failure, values)
    return combined(plan.reductions, a, b)


def _order(sizes: Iterable[Size]) -> list[tuple[object, ...]]:
    """A key to sort sets by, since the text must be the same in every process."""
    return sorted(size.key for size in sizes)


def none_negative(scope: Scope, sizes: Iterable[Size]) -> Lanes:
    """One compare serves them all, since their bitwise or has the sign bit if any has."""
    values = map(scope.size, sorted(sizes, key=lambda size: size.key))
    return reduce(operator.or_, values, Lanes.of(scope.code, 0, INT64)) >= 0


def is_independent(scope: Scope, plan: Plan) -> Lanes:
    """The tests that the analysis has left for run time."""
    holds = none_negative(scope, plan.signs)
    for choice in sorted(plan.choices, key=lambda each: sorted(map(_order, each))):
        holds &= reduce(operator.or_, (none_negative(scope, p) for p in sorted(choice, key=_order)))
    return holds


def _terms(scope: Scope, work: Work) -> Iterable[Lanes]:
    """Zero, and then each product. They are floats, which cannot overflow."""
    yield Lanes.of(scope.code, 0, FLOAT64)
    for sizes, factor in work.items():
        floats = (scope.size(size).cast("sitofp", FLOAT64) for size in sizes)
        yield reduce(operator.mul, floats, Lanes.of(scope.code, min(factor, 2**62), FLOAT64))


def _whole(work: Lanes) -> Lanes:
    return (work < 2.0**62).choose(work, 2.0**62).cast("fptosi", INT64)


def _copy_bytes(array: Var) -> Size:
    """The room for one copy, so that no two share a cache line."""
    return (product(array.shape) * array.dtype.itemsize + 255) // 128 * 128


class ThreadedLoop:
    """`work` is 0 at run time if iterations may overlap, and the loop then runs as one chunk."""

    def __init__(
        self, caller: Function, scope: Scope, node: Node, op: ops.Loop, plan: Plan
    ) -> None:
        self.caller, self.node, self.plan, self.estimate = caller, node, plan, Estimate(node, op)
        self.edge = ops.boundary(node)
        scalars = [k for k in plan.reductions if not self.edge.params[k].shape]
        self.offsets = {k: PARTIALS_BYTES * number for number, k in enumerate(scalars)}
        """Where the partial results of each scalar carry start."""
        self.private: dict[int, Size] = {}
        """Where the copy of each private array starts, in the `room` bytes that a chunk has."""
        self.room = Size.of(0)
        for k in (k for k in plan.reductions if k not in scalars):
            self.private[k] = self.room
            self.room += _copy_bytes(self.edge.params[k])
        self.histograms = [k for k in self.private if plan.reductions[k].kind != LAST]
        if op.blocks:
            self.estimate.total, self.estimate.calls = Work({node.sizes: CHUNK_WORK}), Work()
        total = reduce(operator.add, _terms(scope, self.estimate.total))
        self.work = is_independent(scope, plan).choose(_whole(total), 0)
        if self.private:
            self.work = self.work.intrinsic("smin", self.most_chunks(scope) * CHUNK_WORK)

    def most_chunks(self, scope: Scope) -> Lanes:
        """As many as the copies are worth. A power of two gives each thread an equal share."""
        elements = sum((product(self.edge.params[k].shape) for k in self.histograms), Size.of(0))
        worth = self.work / scope.size(elements * _COPY_WORK + 2 * CHUNK_WORK)
        fit = worth.like(_COPIES_BYTES) / scope.size(self.room)
        return masks.last_bit(worth.intrinsic("smin", fit).intrinsic("smin", MAX_CHUNKS) | 1)

    def emit(self, scope: Scope, effort: Effort, run: Runner, grain: Lanes | None = None) -> None:
        """A chunk takes whole blocks of `grain` iterations, and the last also takes the rest."""
        caller, node, code = self.caller, self.node, self.caller.code
        uses = node.uses - {*self.edge.inputs} | node.body.uses | {*variables_in(node.sizes)}
        outline = Outline(caller, "iterations", scope, self.edge.params, uses)
        arguments = outline.arguments(caller, scope, self.edge.inputs)
        block = code.reserve(8 * (1 + len(_HEAD) + len(arguments)))
        partials = code.reserve(PARTIALS_BYTES * len(self.offsets))
        buffer, copies = self.allocate_copies(scope) if self.private else ("null", "null")
        count = scope.size(self.edge.extents[0])
        blocks = count / grain if grain else count
        head = zip(_HEAD, [partials, copies, blocks.ref, grain.ref if grain else "1"], strict=True)
        for k, register in enumerate([*head, *arguments], 1):
            code.store(register, code.offset(block, 8 * k))

        earlier = len(caller.unit.raises)
        self.define(outline, [type for type, _ in arguments], effort, run, grain is not None)
        failure_words = failure_bytes(caller.unit.raises[earlier:]) // 8
        largest = reduce(lambda a, b: (a > b).choose(a, b), _terms(scope, self.estimate.calls))
        function = code.function("i64", outline.name, [*["ptr"] * 3, *["i64"] * 3])
        sizes = blocks.typed, self.work.typed, _whole(largest).typed
        pointers = CONTEXT, "%outputs", function, block
        failure = code.call("i64", "qiln.launch_loop", *pointers, *sizes, failure_words)
        chunks = word(code, code.load("i64", block))
        if self.private:
            self.merge_copies(scope, copies, chunks)
            code.call("void", "qiln.release", CONTEXT, buffer)
        caller.pass_on(failure)

        for carry in (carry for carry in self.edge.carries if carry.param.shape):
            # An array has been written in place.
            registers = caller.registers(scope, [carry.param], [carry.initial])
            caller.bind_registers(scope, [carry.result], (ref for _, ref in registers))
        if self.offsets:
            self.combine_partials(scope, partials, chunks)

    def combine_partials(self, scope: Scope, partials: str, chunks: Lanes) -> None:
        code = self.caller.code

        def of_chunk(chunk: Lanes) -> dict[int, Number]:
            slot = slot_of(code, partials, chunk.ref)
            places = {k: code.offset(slot, offset) for k, offset in self.offsets.items()}
            return {k: lanes.load(code, self.edge.params[k].dtype, places[k]) for k in places}

        def step(chunk: Lanes, *totals: Number) -> list[Number]:
            pair = dict(zip(self.offsets, totals, strict=True)), of_chunk(chunk)
            return list(checked_totals(self.caller, scope.nested(), self.plan, *pair).values())

        first = of_chunk(chunks.like(0)).values()
        _, *totals = lanes.for_range(chunks.like(1), chunks, 1, step, *first)
        for k, total in zip(self.offsets, totals, strict=True):
            scope.bind(self.node.results[k], total)

    # Private arrays

    def allocate_copies(self, scope: Scope) -> list[str]:
        """Their buffer and their data. A loop of one chunk needs none."""
        code, most = self.caller.code, self.work / CHUNK_WORK
        with code.when((most > 1).ref) as blocks:
            inner = scope.nested()
            size = inner.new_sizes([(most * inner.size(self.room)).ref])
            self.caller.allocate(inner, self.node, memory := Var(Type(BOOL, size)))
            pointers = inner.array(memory)[:2]
        return [code.phi("ptr", zip((CONTEXT, each), blocks, strict=True)) for each in pointers]

    def copy_of(self, scope: Scope, copies: str, chunk: Lanes, k: int) -> str:
        offset = chunk * scope.size(self.room) + scope.size(self.private[k])
        return scope.code.offset(copies, offset.ref)

    def sweep(self, scope: Scope, k: int, target: str, source: str | None = None) -> None:
        array, module = self.edge.params[k], self.caller.unit.modules[Effort.AS_WRITTEN]
        name = define_sweep(module, self.plan.reductions[k].kind, array, clears=source is None)
        count = scope.size(product(array.shape)).typed
        scope.code.call("void", name, target, source or "null", count)

    def merge_copies(self, scope: Scope, copies: str, chunks: Lanes) -> None:
        def merge(chunk: Lanes) -> None:
            inner = scope.nested()
            for k in self.histograms:
                own = self.copy_of(inner, copies, chunk, k)
                self.sweep(inner, k, scope.array(self.edge.inputs[k]).data, own)

        lanes.for_range(chunks.like(1), chunks, 1, merge)

    def use_copy(self, scope: Scope, k: int, copies: str, has_original: Lanes) -> None:
        code, array = scope.code, scope.array(self.edge.params[k])
        own = self.copy_of(scope, copies, word(code, "%chunk"), k)
        if k in self.histograms:
            with code.when((~has_original).ref):
                self.sweep(scope.nested(), k, own)
        data = code.let(f"select {has_original}, ptr {array.data}, ptr {own}")
        scope.bind(self.edge.params[k], array._replace(data=data))

    # The function of a chunk

    def define(
        self, outline: Outline, types: list[str], effort: Effort, run: Runner, has_grain: bool
    ) -> None:
        callee = type(self.caller)(self.caller.unit, effort, self.caller.is_in_prange)
        code, loads = callee.code, enumerate([*_HEAD, *types], 1)
        words = [code.load(type, code.offset("%captured", 8 * k)) for k, type in loads]
        partials, copies, blocks, grain, *refs = words
        scope = outline.enter(callee, refs)
        # Reference counts are not atomic, so no chunk may touch the header of an outer array.
        for array in (var for var in outline.captured if var.shape):
            scope.bind(array, scope.array(array)._replace(buffer=CONTEXT))
        begin, end = word(code, "%begin"), word(code, "%end")
        is_first, is_last = word(code, "%chunk").equals(0), end.equals(word(code, blocks))
        for k, start in enumerate(self.edge.params):
            if k in self.private:
                self.use_copy(scope, k, copies, is_first if k in self.histograms else is_last)
            if start.shape:
                callee.borrow(scope, start)
                continue
            initial = scope.number(start)
            if (later := start_of(self.plan.reductions[k], start, initial)) is not initial:
                scope.bind(start, ufunc_formulas.select(is_first, initial, later))
        if has_grain:
            count, length = scope.size(self.edge.extents[0]), word(code, grain)
            begin, end = begin * length, is_last.choose(count, end * length)

        run(callee, scope, self.node.replace(operands=self.edge.params), (begin.ref, end.ref))
        for k, offset in self.offsets.items():
            slot = slot_of(code, code.offset(partials, offset), "%chunk")
            lanes.store(scope.number(self.node.results[k]), slot)
        callee.define(outline.name, _PARAMS)
