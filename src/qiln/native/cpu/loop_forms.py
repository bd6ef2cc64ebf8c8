"""Decides what becomes of a loop, and notes the decision in `Unit.loops`.

An innermost loop with independent iterations becomes a kernel if it can. Any other independent loop
is threaded, if it may be long. The rest stay serial, and a hot one is outlined for the optimiser.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

from qiln import ops
from qiln.analysis import Dependent, Estimate, Plan, is_hot, is_leaf, plan_loop
from qiln.ir import FALSE, Node, Operand, Var
from qiln.native.abi import CHUNK_WORK
from qiln.native.cpu import launching
from qiln.native.cpu.control_flow import Function
from qiln.native.cpu.frame import LoopForm
from qiln.native.cpu.scope import Scope
from qiln.native.cpu.threaded_loops import ThreadedLoop, combined, is_independent, none_negative
from qiln.native.cpu.vectorize import MIN_COUNT, Vectorized, vectorize
from qiln.native.llvm import Effort, ufunc_formulas


def emit_loop(function: Function, scope: Scope, node: Node, op: ops.Loop) -> None:
    unit, nesting = function.unit, function.nesting
    if node in unit.cold:
        return function.loop(scope, node)
    is_outlined = function.effort == Effort.QUICK and is_hot(node)
    serial = partial(function.outlined_loop if is_outlined else function.loop, node=node)
    is_innermost, estimate, extents = is_leaf(node), Estimate(node, op), op.boundary(node).extents
    may_vectorize = is_innermost and extents and (extents[0].constant or MIN_COUNT) >= MIN_COUNT
    # Even a call would slow an innermost loop of a few iterations, so that keeps a serial copy.
    is_copied = is_innermost and function.effort == Effort.OPTIMISED
    # The work's term `()` is its constant part. Any other term has a size that may be large.
    may_be_long = any(estimate.total) or estimate.total[()] >= 2 * CHUNK_WORK
    is_too_deep = is_copied and nesting.depth >= 2 and not op.independent
    may_thread = may_be_long and not nesting.is_threaded and not is_too_deep
    # A `prange` is always analysed, so that the user hears if it cannot hold.
    if not (may_vectorize or may_thread or op.independent):
        return serial(scope)
    try:
        plan = plan_loop(node, op)
    except Dependent as reason:
        unit.loops[node] = reason.with_traceback(None)  # Its frames would keep all the text alive.
        return serial(scope)

    # Under `prange`, another thread may own the elements that a branch here leaves alone.
    may_rewrite = not nesting.is_declared_parallel and not op.independent
    if may_vectorize and (vectorized := vectorize(node, plan, may_rewrite)):
        unit.loops[node] = LoopForm.VECTORIZED
        return _as_kernel(function, scope, node, plan, vectorized, serial)
    if not may_thread:
        return serial(scope)
    unit.loops[node], loop = LoopForm.THREADED, ThreadedLoop(function, scope, node, plan, estimate)
    threaded = partial(loop.emit, effort=Effort.OPTIMISED if is_outlined else function.effort)
    if is_copied:
        return function.either(scope, loop.work >= 2 * CHUNK_WORK, node.results, [threaded, serial])
    return threaded(scope)


def _as_kernel(
    function: Function,
    scope: Scope,
    node: Node,
    plan: Plan,
    made: Vectorized,
    serial: partial[None],
) -> None:
    """Try the kernel. If the loop is short, or a test or a check fails, run the loop instead."""
    edge = ops.boundary(node)
    scalars = [edge.inputs[k] for k in made.totals]
    done, *totals = [Var(value.type) for value in (FALSE, *scalars)]

    def skip(_: Scope) -> Sequence[Operand]:
        return [FALSE, *scalars]

    def run(inner: Scope) -> Sequence[Operand]:
        launching.kernel(function, inner, made.kernel, [])
        return [made.passed, *made.totals.values()]

    def attempt(inner: Scope) -> None:
        for step in made.prelude:
            inner.compute(step)
        tests = [is_independent(inner, plan), none_negative(inner, made.signs)]
        tests += map(inner.lanes, made.conditions)
        for name, *sizes in made.arithmetic:
            _, overflows = ufunc_formulas.checked(name, *map(inner.size, sizes))
            tests.append(~overflows)
        function.either(inner, reduce(operator.and_, tests), [done, *totals], [run, skip])

    def finish(inner: Scope) -> Sequence[Operand]:
        # The kernel's reductions start from their identities, so the initial values join here.
        values = list(edge.inputs)
        for (k, how), total in zip(plan.reductions.items(), totals, strict=True):
            pair = inner.number(values[k]), inner.number(total)
            inner.bind(total, combined(function, inner, how, *pair))
            values[k] = total
        return values

    is_long = scope.size(edge.extents[0]) >= MIN_COUNT
    function.either(scope, is_long, [done, *totals], [attempt, skip])
    function.either(scope, scope.lanes(done), node.results, [finish, serial])
    function.unit.kernels[node] = function.unit.kernels[made.kernel]
