"""Copies the loaded arrays that are still needed after Python's memory may have changed.

A `load` and its views borrow the memory of an ndarray. After this pass none is live across a
`store` or a call into Python that may write. Only what is live is copied, often a small view:

    %x: f64[%n, 3] = load<strided=False> %a         %x: f64[%n, 3] = load<strided=False> %a
    %row: f64[3] = view %x[%i, $0]                  %row: f64[3] = view %x[%i, $0]
                                               ->   %old: f64[3] = copy %row
    store<strided=False> %a[%i, 0], %y              store<strided=False> %a[%i, 0], %y
    %s: f64 = view %row[0]                          %s: f64 = view %old[0]

Bufferization runs it, and that alone makes programs correct. The passes that see through views run
it first too, or they would keep all of `%x` live.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qiln import analysis, ops
from qiln.ir import Effect, Node, Op, Operand, Program, Region, Renaming, Var

_BOTH = Effect.READS | Effect.WRITES


def snapshot_loads(program: Program, copy: Op) -> Program:
    """`copy` is the op that makes each snapshot."""
    if _BOTH not in program.body.effects:
        return program
    return replace(program, body=_Snapshots(copy).region(program.body, ()))


def may_write_shared(node: Node) -> bool:
    """Whether it may write to an array that Python shares.

    A recursive call counts, since it does not show the effects of the function that it calls.
    """
    return Effect.WRITES in node.effects or bool(ops.outer_calls(node))


class _Snapshots:
    def __init__(self, copy: Op) -> None:
        self.copy = copy
        self.writers: set[int] = set()
        """The labels of the recursive functions that write."""

    def writes(self, node: Node) -> bool:
        return Effect.WRITES in node.effects or analysis.calls_any(node, self.writers)

    def region(self, region: Region, outer: Iterable[Var]) -> Region:
        """`outer` are the borrowed arrays that nothing needs after this region."""
        last_use: dict[Operand, int] = {}
        for number, used in enumerate([*(node.uses for node in region.nodes), region.results]):
            last_use.update(dict.fromkeys(used, number))
        borrowed, renaming, nodes = dict.fromkeys(outer), Renaming(), []
        for number, node in enumerate(region.nodes):
            dying: list[Var] = []
            if self.writes(node):
                # The next iteration of a loop reads again what this one has read.
                runs_once = isinstance(node.op, ops.Branch | ops.Scoped | ops.Custom)
                again = set[Var]().union(*(r.uses for r in node.regions if not runs_once))
                for array in borrowed:
                    if last_use.get(array, -1) > number or array in again:
                        snapshot = Var(array.type, array.name)
                        nodes.append(Node(self.copy, [array], [snapshot], location=node.location))
                        renaming.bind(array, snapshot)
                    elif runs_once:
                        # Only this node still reads it, so its regions copy it if they must.
                        dying.append(array)
                borrowed.clear()
                if isinstance(node.op, ops.Recursion):
                    self.writers.add(node.op.label)
            node = renaming.node(node)
            if node.regions and (dying or Effect.READS in node.effects):
                node = node.replace(regions=[self.region(inner, dying) for inner in node.regions])
            nodes.append(node)
            if analysis.is_loaded(node, borrowed):
                borrowed[node.result] = None
        return Region(region.params, nodes, renaming.operands(region.results))
