"""Passes that take checks out of loops. Each is imported only for a program that it may change."""

from __future__ import annotations

from collections.abc import Callable

from qiln import analysis, ops
from qiln.ir import INDEX, Node, Program, Region

MAX_ARRAY_NODES = 48
"""In a loop of array statements checks cost little, so they go only if the loop is this small."""


def _in_loops(program: Program, is_wanted: Callable[[Node], bool]) -> dict[Node, None]:
    """The wanted nodes that are worth the analysis, in program order."""
    found: dict[Node, None] = {}
    queueing: list[set[Node]] = []

    def search(region: Region, is_worth: bool, is_small: bool) -> None:
        for node in region.nodes:
            op, inner_worth, inner_small = node.op, is_worth, is_small
            if not node.regions:
                if is_worth and is_wanted(node):
                    found[node] = None
                continue
            if isinstance(op, ops.Loop):
                queueing[:] = queueing or [analysis.queueing_loops(program.body)]
                if op.cold or node in queueing[0]:
                    continue
                inner_small = is_small or _is_small_nest(node)
                inner_worth = inner_small or analysis.is_hot(node)
            for inner in node.regions if isinstance(op, ops.ControlFlow) else ():
                search(inner, inner_worth or isinstance(op, ops.Recursion), inner_small)

    search(program.body, False, False)
    return found


def _is_small_nest(loop: Node) -> bool:
    """Whether other passes may want it free of checks: it has only counted loops and kernels."""
    count, regions = 0, [loop.body]
    for region in regions:
        for node in region.nodes:
            count += not isinstance(node.op, ops.SizeOf | ops.CheckIndex)
            if isinstance(node.op, ops.ControlFlow):
                regions += node.regions
            if isinstance(node.op, ops.UfuncLoop | ops.Sort | ops.Resize | ops.Host):
                return False
    return bool(loop.sizes) and count <= MAX_ARRAY_NODES


def _is_check(node: Node) -> bool:
    return isinstance(node.op, ops.Check | ops.CheckIndex | ops.Checked)


def _is_check_or_wrap(node: Node) -> bool:
    """An integer `select` may be the wrap-around of an index, or the sign of a step."""
    return _is_check(node) or (isinstance(node.op, ops.Select) and node.result.type == INDEX)


def remove_checks(program: Program) -> Program:
    if not (questions := _in_loops(program, _is_check_or_wrap)):
        return program
    from qiln.optimize.checks.removal import without_needless_checks

    return without_needless_checks(program, questions)


def hoist_checks(program: Program) -> Program:
    if not (checks := _in_loops(program, _is_check)):
        return program
    from qiln.optimize.checks.hoisting import with_versioned_nests

    return with_versioned_nests(program, checks)
