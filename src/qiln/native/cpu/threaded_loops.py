"""A loop whose iterations are split among threads, as `runtime/loop_chunks.py` runs it.

The loop becomes a function over a range of its iterations, and gives what the serial loop gives,
but for the order in which floats are summed or multiplied.

    total = 0.5                     iterations(begin, end, chunk):
    for i in range(n):        ->        total = 0.5 if chunk == 0 else -0.0
        total += f(i)                   for i in range(begin, end): total += f(i)
                                        partials[chunk] = total

The function reads its arguments from a block of words. That has the number of chunks, which the
runtime fills in, the address of the partial results, and then the `Outline`'s arguments.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import partial, reduce

from qiln import ops
from qiln.analysis import LAST, Estimate, Plan, Reduction, Work
from qiln.ir import FLOAT64, INT64, Node, Size, is_inexact
from qiln.native.cpu.control_flow import Function
from qiln.native.cpu.frame import CONTEXT, Frame, failure_bytes
from qiln.native.cpu.outlining import Outline
from qiln.native.cpu.partial_results import PARTIALS_BYTES, combine_slots, slot_of
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, Lanes, Number, lanes, ufunc_formulas, word

_PARAMS = "ptr %context, ptr %outputs, ptr noalias %captured, i64 %begin, i64 %end, i64 %chunk"
_COUNTS_TWICE = ("add", "multiply", "bitwise_xor")
"""In these reductions only the first chunk may start from the initial value."""


def combined(frame: Frame, scope: Scope, how: Reduction, a: Number, b: Number) -> Number:
    """The total of a run of iterations `a` and the run `b` that follows it."""
    if how.check is not None:
        total, overflow = ufunc_formulas.checked("add", a.parts[0], b.parts[0])
        values = [scope.new_var(how.check.result.type, number) for number in (a, b)]
        frame.fail_if(scope, overflow.ref, how.check, ops.Checked("add").failure, values)
        return total
    if how.kind == LAST:
        return b
    if how.kind != how.ufunc:
        # A min/max reduction repeats the loop's own comparison, so that ties and NaNs go as there.
        return ufunc_formulas.select(ufunc_formulas.ufunc(how.kind, b, a).parts[0], b, a)
    return ufunc_formulas.ufunc(how.kind, a, b)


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


class ThreadedLoop:
    """`work` is 0 at run time if iterations may overlap, and the loop then runs as one chunk."""

    def __init__(
        self, caller: Function, scope: Scope, node: Node, plan: Plan, estimate: Estimate
    ) -> None:
        self.caller, self.node, self.plan, self.estimate = caller, node, plan, estimate
        self.edge = ops.boundary(node)
        self.offsets = {k: PARTIALS_BYTES * number for number, k in enumerate(plan.reductions)}
        """Where the partial results of each scalar carry start."""
        total = reduce(operator.add, _terms(scope, estimate.total))
        self.work = is_independent(scope, plan).choose(_whole(total), 0)

    def emit(self, scope: Scope, effort: Effort) -> None:
        caller, node, code = self.caller, self.node, self.caller.code
        uses = node.uses - {*self.edge.inputs} | node.body.uses
        outline = Outline(caller, "iterations", scope, self.edge.params, uses)
        arguments = outline.arguments(caller, scope, self.edge.inputs)
        block = code.reserve(8 * (len(arguments) + 2))
        partials = code.reserve(PARTIALS_BYTES * len(self.offsets))
        for k, register in enumerate([("ptr", partials), *arguments], 1):
            code.store(register, code.offset(block, 8 * k))

        earlier = len(caller.unit.raises)
        self.define(outline, [type for type, _ in arguments], effort)
        failure_words = failure_bytes(caller.unit.raises[earlier:]) // 8
        largest = reduce(lambda a, b: (a > b).choose(a, b), _terms(scope, self.estimate.calls))
        function = code.function("i64", outline.name, [*["ptr"] * 3, *["i64"] * 3])
        sizes = scope.size(self.edge.extents[0]).typed, self.work.typed, _whole(largest).typed
        pointers = CONTEXT, "%outputs", function, block
        caller.pass_on(code.call("i64", "qiln.launch_loop", *pointers, *sizes, failure_words))

        for k, (initial, param, _, result) in enumerate(self.edge.carries):
            if param.shape:
                # An array has been written in place.
                registers = caller.registers(scope, [param], [initial])
                caller.bind_registers(scope, [result], (ref for _, ref in registers))
            else:
                chunks = word(code, code.load("i64", block))
                slots = code.offset(partials, self.offsets[k])
                combine = partial(combined, caller, scope.nested(), self.plan.reductions[k])
                scope.bind(result, combine_slots(param.dtype, slots, chunks, combine))

    def define(self, outline: Outline, types: list[str], effort: Effort) -> None:
        # If a test at run time may keep this loop serial, the loops inside may be threaded too.
        nesting = self.caller.nesting._replace(is_threaded=not self.plan.choices)
        callee = type(self.caller)(self.caller.unit, effort, nesting)
        code, loads = callee.code, enumerate(["ptr", *types], 1)
        partials, *refs = (code.load(type, code.offset("%captured", 8 * k)) for k, type in loads)
        scope = outline.enter(callee, refs)
        # Reference counts are not atomic, so no chunk may touch the header of an outer array.
        for array in (var for var in outline.captured if var.shape):
            scope.bind(array, scope.array(array)._replace(buffer=CONTEXT))
        is_first = word(code, "%chunk").equals(0)
        for k, start in enumerate(self.edge.params):
            if start.shape:
                callee.borrow(scope, start)
            elif (kind := self.plan.reductions[k].kind) in _COUNTS_TWICE:
                neutral = ops.identity(kind, start.dtype)
                if kind == "add" and is_inexact(start):
                    neutral = ops.negative_zero(start.dtype)  # Adding 0.0 would change a -0.0.
                cases = scope.number(start), scope.number(neutral)
                scope.bind(start, ufunc_formulas.select(is_first, *cases))

        callee.loop(scope, self.node.replace(operands=self.edge.params), ("%begin", "%end"))
        for k, offset in self.offsets.items():
            slot = slot_of(code, code.offset(partials, offset), "%chunk")
            lanes.store(scope.number(self.node.results[k]), slot)
        callee.define(outline.name, _PARAMS)
