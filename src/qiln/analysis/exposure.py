"""Which writes to arguments an error may follow, so that they must be made in place and on time.

A program gives the final value of each argument that it writes, but an error leaves none to give.
The caller then finds what is in the argument's own memory. Ctrl-C and a lack of memory may come at
any point, and are not counted.
"""

from __future__ import annotations

from collections import defaultdict

from qiln import ir, ops
from qiln.analysis.aliasing import memory_flows
from qiln.analysis.dataflow import reachable
from qiln.ir import Effect, Node, Operand, Program, Region, Var


def exposed_arrays(program: Program) -> set[Var]:
    """The values that an argument takes on the way to its final one, and that an error may follow.

    It needs a program that is not fused yet, where each write is still an update.
    """
    if not program.written or not may_raise(program.body):
        return set()
    later: dict[Operand, list[Var]] = defaultdict(list)
    earlier: dict[Operand, list[Var]] = defaultdict(list)
    for source, receiver in memory_flows(program, (ops.Cast, ops.Reshape)):
        if isinstance(source, Var) and source.shape:
            later[source].append(receiver)
            earlier[receiver].append(source)
    params, finals = zip(*ir.writes(program), strict=True)
    found: set[Var] = set()
    _add_before_errors(program.body, False, found)
    return found & reachable(params, later) & reachable(finals, earlier)


def may_raise(code: Node | Region) -> bool:
    return Effect.RAISES in code.effects


def _add_before_errors(region: Region, is_followed: bool, found: set[Var]) -> None:
    """Add the results that an error may follow. If `is_followed`, one may follow the region."""
    for node in reversed(region.nodes):
        if node.regions:
            again = isinstance(node.op, ops.Recursion) or _may_raise_again(node)
            for inner in node.regions:
                _add_before_errors(inner, is_followed or again, found)
        is_followed = is_followed or may_raise(node)
        if is_followed:
            found.update(node.results)


def _may_raise_again(node: Node) -> bool:
    """Whether a loop may raise after its first iteration. A check that never changes cannot."""
    if not isinstance(node.op, ops.Loop) or not may_raise(node):
        return False
    varying = set(node.body.params)
    for inner in node.body.nodes:
        if inner.effects not in (Effect.NONE, Effect.RAISES) or not varying.isdisjoint(inner.uses):
            if may_raise(inner):
                return True
            varying.update(inner.results)
    return False
