"""A loop whose iterations threads share, as `native/runtime/loop_chunks.py` runs it.

The captured slots hold the number of chunks, the place of their partial results, the carries, and
then the outer values. A chunk leaves the counts of all outer buffers alone.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from qiln import ops
from qiln.analysis import LAST, Estimate, Plan, Reduction, Work
from qiln.ir import FLOAT64, INT64, Node, Size, Var
from qiln.native.abi import MAX_CHUNKS, Header
from qiln.native.cpu.frame import CONTEXT
from qiln.native.cpu.kernels import SLOT
from qiln.native.cpu.scope import Scope
from qiln.native.llvm import Effort, Lanes, Number, lanes, ufunc_formulas

if TYPE_CHECKING:
    from qiln.native.cpu.emit import Function

_PARAMS = "ptr %context, ptr %outputs, ptr noalias %captured, i64 %begin, i64 %end, i64 %chunk"
_COUNTS_TWICE = ("add", "multiply", "bitwise_xor")


def combined(function: Function, scope: Scope, how: Reduction, a: Number, b: Number) -> Number:
    if how.check is not None:
        total, overflow = ufunc_formulas.checked("add", a.parts[0], b.parts[0])
        values = [Var(how.check.result.type) for _ in (a, b)]
        for value, number in zip(values, (a, b), strict=True):
            scope.bind(value, number)
        function.fail_if(scope, overflow.ref, how.check, ops.Checked("add").failure, values, ())
        return total
    if how.kind == LAST:
        return b
    if how.kind.startswith(("less", "greater")):
        return ufunc_formulas.select(ufunc_formulas.ufunc(how.kind, b, a).parts[0], b, a)
    return ufunc_formulas.ufunc(how.kind, a, b)


def _order(sizes: Iterable[Size]) -> list[tuple[object, ...]]:
    return sorted(size.key for size in sizes)


def none_negative(scope: Scope, sizes: Iterable[Size]) -> Lanes:
    values = map(scope.size, sorted(sizes, key=lambda size: size.key))
    return reduce(operator.or_, values, Lanes.of(scope.code, 0, INT64)) >= 0


def is_safe(scope: Scope, plan: Plan) -> Lanes:
    holds = none_negative(scope, plan.signs)
    for choice in sorted(plan.choices, key=lambda each: sorted(map(_order, each))):
        holds &= reduce(operator.or_, (none_negative(scope, p) for p in sorted(choice, key=_order)))
    return holds


class SharedLoop:
    def __init__(self, outer: Function, node: Node, plan: Plan, estimate: Estimate) -> None:
        self.outer, self.node, self.plan, self.estimate = outer, node, plan, estimate
        self.carries = node.regions[0].params[1:]

    def terms(self, scope: Scope, work: Work) -> Iterable[Lanes]:
        yield Lanes.of(scope.code, 0, FLOAT64)
        for sizes, factor in work.items():
            floats = (scope.size(size).cast("sitofp", FLOAT64) for size in sizes)
            yield reduce(operator.mul, floats, Lanes.of(scope.code, min(factor, 2**62), FLOAT64))

    def work(self, scope: Scope) -> Lanes:
        """It is 0 where the tests find that iterations may meet."""

        total = reduce(operator.add, self.terms(scope, self.estimate.total))
        return is_safe(scope, self.plan).choose(_whole(total), 0)

    def emit(self, scope: Scope, work: Lanes, effort: Effort) -> None:
        outer, node, code = self.outer, self.node, self.outer.code
        captured = outer.captured(scope, node.uses - {*node.operands} | node.regions[0].uses)
        registers = outer.registers(scope, self.carries, node.operands)
        registers += outer.passed(scope, captured)
        slots = code.reserve(8 * (len(registers) + 2))
        partials = code.reserve(SLOT * MAX_CHUNKS * len(self.plan.reductions))
        for k, register in enumerate([("ptr", partials), *registers], 1):
            code.do(f"store {' '.join(register)}, ptr {code.offset(slots, 8 * k)}")

        first = len(outer.unit.raises)
        name = self.define(scope, captured, [type for type, _ in registers], effort)
        shown = max((len(each.dtypes) for each in outer.unit.raises[first:]), default=0)
        largest = reduce(lambda a, b: (a > b).choose(a, b), self.terms(scope, self.estimate.calls))
        function = code.function("i64", name, [*["ptr"] * 3, *["i64"] * 3])
        pointers = CONTEXT, ("ptr", "%outputs"), ("ptr", function), ("ptr", slots)
        numbers = scope.size(node.sizes[0]), work, _whole(largest), work.like(SLOT // 8 * shown)
        outer.pass_on(code.call("i64", "qiln.share_loop", *pointers, *(n.typed for n in numbers)))

        results = []
        for k, (carry, initial) in enumerate(zip(self.carries, node.operands, strict=True)):
            if carry.shape:
                results += [ref for _, ref in outer.registers(scope, [carry], [initial])]
            else:
                results += self.join(scope, k, partials, code.let(f"load i64, ptr {slots}"))
        outer.bind_registers(scope, node.results, results)

    def place(self, scope: Scope, partials: str, k: int, chunk: str) -> str:
        start = scope.code.offset(partials, SLOT * MAX_CHUNKS * list(self.plan.reductions).index(k))
        return scope.code.offset(start, scope.code.let(f"mul i64 {chunk}, {SLOT}"))

    def join(self, scope: Scope, k: int, partials: str, chunks: str) -> list[str]:
        code, dtype = scope.code, self.carries[k].dtype

        def add(chunk: str, refs: list[str]) -> list[str]:
            part = lanes.load(code, dtype, self.place(scope, partials, k, chunk))
            how, total = self.plan.reductions[k], lanes.named(code, dtype, refs)
            return [p.ref for p in combined(self.outer, scope.nested(), how, total, part).parts]

        first = lanes.load(code, dtype, self.place(scope, partials, k, "0"))
        return code.count("1", chunks, 1, [part.typed for part in first.parts], add)[1]

    def define(self, outer: Scope, captured: list[Var], types: list[str], effort: Effort) -> str:
        node, unit = self.node, self.outer.unit
        function = type(self.outer)(unit, effort)
        function.around = self.outer.around._replace(is_shared=not self.plan.choices)
        code, scope = function.code, Scope(function.code)
        loads = enumerate(["ptr", *types], 1)
        partials, *refs = (
            code.let(f"load {t}, ptr {code.offset('%captured', 8 * k)}") for k, t in loads
        )
        rest, starts = iter(refs), self.carries
        function.bind_registers(scope, starts, rest)
        function.bind_captured(scope, outer, captured, rest)
        for var in (var for var in captured if var.shape):
            scope.bind(var, scope.array(var)._replace(buffer="%context"))
        is_first = Lanes(code, INT64, 1, "%chunk").equals(0)
        for k, start in enumerate(starts):
            if start.shape:
                header = code.reserve(Header.SIZE)
                code.do(f"store i64 1, ptr {function.field(header, Header.references)}")
                code.do(f"store i64 0, ptr {function.field(header, Header.block)}")
                scope.bind(start, scope.array(start)._replace(buffer=header))
            elif (kind := self.plan.reductions[k].kind) in _COUNTS_TWICE:
                zero = -np.zeros((), start.dtype) if start.dtype.kind in "fc" else 0
                neutral = lanes.literal(code, 1 if kind == "multiply" else zero, start.dtype)
                scope.bind(start, ufunc_formulas.select(is_first, scope.number(start), neutral))

        function.loop(scope, node.replace(operands=starts), ("%begin", "%end"))
        for k in self.plan.reductions:
            lanes.store(scope.number(node.results[k]), self.place(scope, partials, k, "%chunk"))
        name = f"iterations.{next(unit.function_numbers)}"
        function.define(name, _PARAMS)
        return name


def _whole(work: Lanes) -> Lanes:
    return (work < 2.0**62).choose(work, 2.0**62).cast("fptosi", INT64)
