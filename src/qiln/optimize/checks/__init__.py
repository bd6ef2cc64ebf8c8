"""Passes that take checks out of loops. Each is imported only for a program that it may change."""

from __future__ import annotations

from collections.abc import Callable

from qiln import analysis, ops
from qiln.ir import INDEX, Const, Node, Program, Region

MAX_ARRAY_NODES = 48
"""In a loop of array statements checks cost little, so they go only if the loop is this small."""
_DIVISIONS = ops.Ufunc("remainder"), ops.Ufunc("floor_divide")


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
    count, regions, is_indexed = 0, [loop.body], False
    for region in regions:
        for node in region.nodes:
            # A time loop, which never uses its counter, repeats whole-array statements.
            is_indexed = is_indexed or (bool(region.params) and region.params[0] in node.uses)
            count += not isinstance(node.op, ops.SizeOf | ops.CheckIndex)
            if count > MAX_ARRAY_NODES:
                return False
            if isinstance(node.op, ops.ControlFlow):
                regions += node.regions
            if isinstance(node.op, ops.UfuncLoop | ops.Sort | ops.Resize | ops.Host):
                return False
    return bool(loop.sizes) and is_indexed


def _is_check(node: Node) -> bool:
    return isinstance(node.op, ops.Check | ops.CheckIndex | ops.Checked)


def _is_check_or_wrap(node: Node) -> bool:
    """An integer `select` or remainder may be the wrap-around of an index."""
    may_wrap = isinstance(node.op, ops.Select) or (
        node.op == _DIVISIONS[0] and _is_costly_division(node)
    )
    return _is_check(node) or (may_wrap and node.result.type == INDEX)


def _is_costly_division(node: Node) -> bool:
    if node.op not in _DIVISIONS or node.result.type != INDEX:
        return False
    divisor = node.operands[1]
    return not isinstance(divisor, Const) or int(divisor.value).bit_count() != 1


def simplify_divisions(program: Program) -> Program:
    if not (divisions := _in_loops(program, _is_costly_division)):
        return program
    from qiln.optimize.checks.divisions import with_cheaper_divisions

    return with_cheaper_divisions(program, divisions)


def peel_ends(program: Program) -> Program:
    def may_wrap(loop: Node) -> bool:
        if not loop.regions or loop.op != ops.Loop():
            return False
        if not any(map(_is_check_or_wrap, loop.body.nodes)):
            return False
        shifts = (n.sizes[0] for n in loop.body.nodes if isinstance(n.op, ops.SizeOf))
        offsets = [s.offset for s in shifts if (s - s.offset).atom is loop.body.params[0]]
        is_periodic = any(node.op == _DIVISIONS[0] for node in loop.body.nodes)
        # Each carry must keep its type, and so none may be the length of another.
        lengths = analysis.leaves_of(size for result in loop.results for size in result.shape)
        is_simple = lengths.isdisjoint(loop.results) and analysis.is_leaf(loop)
        return bool(offsets) and (is_periodic or min(offsets) < 0) and is_simple

    if not (loops := list(filter(may_wrap, program.body.walk()))):
        return program
    from qiln.optimize.checks.peeling import with_ends_peeled

    return with_ends_peeled(program, loops)


def remove_checks(program: Program) -> Program:
    if not (questions := _in_loops(program, _is_check_or_wrap)):
        return program
    from qiln.optimize.checks.removal import without_needless_checks

    return without_needless_checks(program, questions)


def hoist_checks(program: Program) -> Program:
    if not (checks := _in_loops(program, _is_check)):
        return program
    from qiln.optimize.checks.roots import may_be_root

    if not any(may_be_root(node, checks) for node in program.body.walk()):
        return program
    from qiln.optimize.checks.hoisting import with_versioned_nests

    return with_versioned_nests(program, checks)
