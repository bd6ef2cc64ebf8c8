"""Emits a loop in the form that `optimize/loops/schedule.py` has written on its op.

The analysis runs again, for the tests that it leaves to run time. Where it does not bear out the
schedule, the loop runs as it is written. A hot loop is outlined for LLVM's optimiser.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from qiln import ops
from qiln.analysis import Dependent, Plan, is_hot, is_leaf, plan_loop
from qiln.ir import FALSE, Node, Operand, Var
from qiln.native.abi import CHUNK_WORK
from qiln.native.cpu import launching
from qiln.native.cpu.control_flow import Function, Runner
from qiln.native.cpu.scope import Scope
from qiln.native.cpu.threaded_loops import (
    ThreadedLoop,
    checked_totals,
    is_independent,
    none_negative,
)
from qiln.native.llvm import Effort, ufunc_formulas

if TYPE_CHECKING:
    from qiln.analysis.vectors import KernelLoop

_MIN_BLOCKS = 4
"""With fewer blocks of lanes than this, the threads share out single iterations."""


def _plan(function: Function, node: Node, op: ops.Loop) -> Plan | None:
    if not (op.as_kernel or op.threaded or op.vectors):
        return None
    params = enumerate(op.boundary(node).params)
    private = [k for k, v in params if k in op.private and v not in function.unit.strided]
    try:
        return plan_loop(node, op, private)
    except Dependent:
        return None


def emit_loop(function: Function, scope: Scope, node: Node, op: ops.Loop) -> None:
    if node in function.unit.cold:
        return function.loop(scope, node)
    is_outlined = function.effort == Effort.QUICK and is_hot(node)

    def serial(own: Scope, run: Runner = Function.loop) -> None:
        return (
            function.outlined_loop(own, node, run)
            if is_outlined
            else run(function, own, node, None)
        )

    if (plan := _plan(function, node, op)) is None:
        return serial(scope)
    from qiln.analysis import vectors  # Only scheduled loops need these.

    # Under `prange`, another thread may own the elements that a branch here leaves alone.
    may_rewrite = not function.is_in_prange and not op.independent
    if op.as_kernel and is_leaf(node) and (made := vectors.as_kernel(node, plan, may_rewrite)):
        return _as_kernel(function, scope, node, plan, made, serial)
    in_lanes = None
    if op.vectors > 0 and (form := vectors.in_lanes(node, plan, may_rewrite)):
        from qiln.native.cpu.vector_loops import VectorLoop

        in_lanes = VectorLoop(node, plan, form, function.unit.vector_bytes)
    run: Runner = in_lanes.run if in_lanes else Function.loop
    if not op.threaded:
        return serial(scope, run)

    loop, count, grain = (
        ThreadedLoop(function, scope, node, op, plan),
        scope.size(node.sizes[0]),
        None,
    )
    if in_lanes:
        is_wide = in_lanes.is_usable(scope) & (count >= _MIN_BLOCKS * in_lanes.width)
        grain = is_wide.choose(count.like(in_lanes.width), 1)
    effort = Effort.OPTIMISED if is_outlined else function.effort
    if op.blocks:
        effort = Effort.QUICK  # A strip is long, and its hot loops are outlined in their turn.
    threaded = partial(loop.emit, effort=effort, run=run, grain=grain)
    if function.effort != Effort.OPTIMISED or not is_leaf(node):
        return threaded(scope)
    # Even a call would slow an innermost loop of a few iterations, so that keeps a serial copy.
    is_long = count >= in_lanes.width if in_lanes else loop.work >= 2 * CHUNK_WORK
    return function.either(scope, is_long, node.results, [threaded, serial])


def _as_kernel(
    function: Function,
    scope: Scope,
    node: Node,
    plan: Plan,
    made: KernelLoop,
    serial: Callable[[Scope], None],
) -> None:
    """Try the kernel. If the loop is short, or a test or a check fails, run the loop instead."""
    edge = ops.boundary(node)
    scalars = [edge.inputs[k] for k in made.totals]
    done, *totals = [Var(value.type) for value in (FALSE, *scalars)]

    def skip(_: Scope) -> Sequence[Operand]:
        return [FALSE, *scalars]

    def run(inner: Scope) -> Sequence[Operand]:
        launching.kernel(function, inner, made.kernel, [], of_loop=True)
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
        own = dict(zip(made.totals, totals, strict=True))
        pair = [{k: inner.number(each[k]) for k in own} for each in (values, own)]
        for k, total in checked_totals(function, inner, plan, *pair).items():
            values[k] = inner.new_var(own[k].type, total)
        return values

    is_long = scope.size(edge.extents[0]) >= made.min_count
    function.either(scope, is_long, [done, *totals], [attempt, skip])
    function.either(scope, scope.lanes(done), node.results, [finish, serial])
    function.unit.kernels[node] = function.unit.kernels[made.kernel]
