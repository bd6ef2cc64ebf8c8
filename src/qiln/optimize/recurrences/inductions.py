"""Computes an index that moves by a fixed step from the loop's counter. No result changes.

    %m: i64, ... = for [%n] %start, ...           ... = for [%n] ...
      (%i: i64, %k: i64, ...) {                     (%i: i64, ...) {
        ... update %a[%k], %x               ->        ... update %a[%start + 2*%i], %x
        %next: i64 = size [%k + 2]                    yield ...
        yield %next, ...                            }
      }                                           %m: i64 = size [%start + 2*max(%n, 0)]

The iterations then no longer wait for `%k`, and its checks can be made before the loop. A carry
that is no index stays as it is: as a sum, it lets the loops around it run on threads.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from qiln import analysis, ops
from qiln.ir import INDEX, Atom, Node, Operand, Program, Region, Size, Var, size_of
from qiln.optimize.core import Rewriter, eliminate_dead_code


def without_inductions(program: Program, loops: Collection[Node]) -> Program:
    if not any(_steps(loop).keys() & _indices(loop) for loop in loops):
        return program
    return eliminate_dead_code(_Inductions(loops).program(program))


def _steps(loop: Node) -> dict[Var, Size]:
    """The carries to which each iteration adds the same, with what it adds."""
    if ops.boundary(loop).controls:
        return {}
    found, makers = {}, analysis.definitions(loop.body.nodes)
    for _, param, yielded, _ in ops.boundary(loop).carries:
        if param.type == INDEX and yielded in makers:
            found[param] = analysis.written_out(size_of(yielded), makers) - Size.of(param)
    if not found:
        return found
    # A carry that is the length of another one must stay with it.
    inside = analysis.defined_in(loop.body)
    lengths = analysis.leaves_of(size for var in inside for size in var.shape)
    return {v: step for v, step in found.items() if v not in lengths and not step.leaves & inside}


def _indices(loop: Node) -> set[Atom]:
    """The integers that an index in the loop is a sum of."""
    found: set[Atom] = set()
    for node in reversed(list(loop.body.walk())):
        if isinstance(node.op, ops.CheckIndex):
            found |= size_of(node.operands[0]).leaves
        elif node.op.indexed or (isinstance(node.op, ops.SizeOf) and node.result in found):
            found |= analysis.leaves_of(node.sizes)
    return found


class _Inductions(Rewriter):
    def __init__(self, loops: Collection[Node]) -> None:
        super().__init__()
        self.loops = loops

    def rewrite(self, node: Node) -> Sequence[Operand] | None:
        if self.originals[-1] not in self.loops:
            return None
        indices, edge, body = _indices(node), ops.boundary(node), node.body
        steps = {param: step for param, step in _steps(node).items() if param in indices}
        if not steps:
            return None
        # Each such carry is now defined by a node, and its place among the carries is left dead.
        carries = [carry for carry in edge.carries if carry.param in steps]
        counter, nodes = Size.of(edge.counter), []
        for initial, param, _, _ in carries:
            size = size_of(initial) + steps[param] * counter
            nodes.append(Node(ops.SizeOf(), (), [param], [size], location=node.location))
        params = [Var(INDEX) if param in steps else param for param in body.params]
        new = node.replace(regions=[Region(params, [*nodes, *body.nodes], body.results)])
        results: dict[Var, Operand] = dict(zip(node.results, self.keep(new), strict=True))
        for initial, param, _, result in carries:
            total = size_of(initial) + steps[param] * node.sizes[0].clamped()
            results[result] = ops.size(self.builder, total)
        self.remarks.append(
            (node.location, "an index that moves in steps follows from the counter")
        )
        return list(results.values())
