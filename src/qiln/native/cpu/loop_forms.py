"""Decides what becomes of a loop: a kernel, work for threads, a function of its own, or itself."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from qiln import ops
from qiln.analysis import Dependent, Estimate, Plan, is_hot, is_leaf, plan_loop
from qiln.ir import FALSE, Node, Operand, Var
from qiln.native.abi import CHUNK_WORK
from qiln.native.cpu import launching
from qiln.native.cpu.scope import Scope
from qiln.native.cpu.threaded_loops import SharedLoop, combined, is_safe, none_negative
from qiln.native.cpu.vectorize import LEAST, Widened, widen
from qiln.native.llvm import Effort, ufunc_formulas

if TYPE_CHECKING:
    from qiln.native.cpu.emit import Function


def place_loop(function: Function, scope: Scope, node: Node, op: ops.Loop) -> None:
    unit, around = function.unit, function.around
    if node in unit.cold:
        return function.loop(scope, node)
    is_outlined = function.effort == Effort.QUICK and is_hot(node)
    plainly = partial(function.outlined if is_outlined else function.loop, node=node)
    is_inner, estimate = is_leaf(node), Estimate(node, op)
    may_widen = is_inner and node.sizes and (node.sizes[0].constant or LEAST) >= LEAST
    # Even a call would be felt by an innermost loop of a few iterations, so that keeps a copy.
    is_copied = is_inner and function.effort == Effort.OPTIMISED
    may_share = (
        not around.is_shared
        and (any(estimate.total) or estimate.total[()] >= 2 * CHUNK_WORK)
        and (not is_copied or around.depth < 2 or op.independent)
    )
    if not (may_widen or may_share or op.independent):
        return plainly(scope)
    try:
        plan = plan_loop(node, op)
    except Dependent as reason:
        unit.loops[node] = str(reason)
        return plainly(scope)

    if may_widen and (widened := widen(node, plan, not around.is_vouched and not op.independent)):
        return _as_kernel(function, scope, node, plan, widened, plainly)
    if not may_share:
        return plainly(scope)
    unit.loops[node], shared = None, SharedLoop(function, node, plan, estimate)
    work, effort = shared.work(scope), Effort.OPTIMISED if is_outlined else function.effort
    arms = partial(shared.emit, work=work, effort=effort), plainly
    if is_copied:
        return function.either(scope, work >= 2 * CHUNK_WORK, node.results, arms)
    return arms[0](scope)


def _as_kernel(
    function: Function, scope: Scope, node: Node, plan: Plan, wide: Widened, plainly: partial[None]
) -> None:
    scalars = [node.operands[k] for k in wide.totals]
    done, *totals = [Var(value.type) for value in (FALSE, *scalars)]

    def skip(_: Scope) -> Sequence[Operand]:
        return [FALSE, *scalars]

    def run(inner: Scope) -> Sequence[Operand]:
        launching.kernel(function, inner, wide.kernel, [])
        return [wide.passed, *wide.totals.values()]

    def attempt(inner: Scope) -> None:
        for step in wide.prelude:
            inner.compute(step)
        tests = [is_safe(inner, plan), none_negative(inner, wide.signs)]
        tests += map(inner.lanes, wide.conditions)
        tests += (
            ~ufunc_formulas.checked(name, *map(inner.size, pair))[1] for name, *pair in wide.sums
        )
        function.either(inner, reduce(operator.and_, tests), [done, *totals], [run, skip])

    def finish(inner: Scope) -> Sequence[Operand]:
        values = list(node.operands)
        for (k, how), total in zip(plan.reductions.items(), totals, strict=True):
            pair = inner.number(values[k]), inner.number(total)
            inner.bind(total, combined(function, inner, how, *pair))
            values[k] = total
        return values

    function.either(scope, scope.size(node.sizes[0]) >= LEAST, [done, *totals], [attempt, skip])
    function.either(scope, scope.lanes(done), node.results, [finish, plainly])
    function.unit.kernels[node] = function.unit.kernels[wide.kernel]
