"""Tells which loop of a nest should be the innermost: the one that walks its arrays in order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from qiln import analysis, ir, ops
from qiln.analysis.nests import For, Reference, Statement, references, statements
from qiln.ir import Node, Operand, Program, Var

_UNROLLED = 4
"""A loop of at most so many iterations is unrolled later, so its own stride does not matter."""


class Layouts:
    """The arrays whose last axis may not be the contiguous one. Show it each node in order."""

    def __init__(self, program: Program) -> None:
        strided = set(program.strided) - set(program.rows)
        self.unknown: set[Operand] = {program.body.params[k] for k in strided}

    def note(self, node: Node) -> None:
        if isinstance(node.op, ops.Load):
            is_unknown = node.op.strided
        elif analysis.is_alias(node):
            is_unknown = node.operands[0] in self.unknown or not _keeps_rows(node)
        elif isinstance(node.op, ops.ControlFlow):
            # Any array that goes in may come out anywhere.
            sources = [*node.operands, *(r for region in node.regions for r in region.results)]
            is_unknown = not self.unknown.isdisjoint(sources)
            if is_unknown:
                self.unknown.update(ops.boundary(node).params)
        else:
            pairs = analysis.targets(node)
            self.unknown.update(result for target, result in pairs if target in self.unknown)
            return
        if is_unknown:
            self.unknown.update(node.results)

    def are_known(self, node: Node) -> bool:
        return not any(len(array.shape) > 1 for array in node.uses & self.unknown)


def _keeps_rows(alias: Node) -> bool:
    if isinstance(alias.op, ops.Reshape):
        return True
    last = ir.axis(len(alias.result.shape) - 1)
    *leading, inner = alias.sizes
    return inner.coefficient(last) == 1 and last not in analysis.leaves_of(leading)


def moves(ref: Reference, counter: Var) -> bool:
    """Whether the counter changes the element. That of a private scalar is in no array yet."""
    return counter in ref.statement.sources(analysis.leaves_of(ref.element[: len(ref.array.shape)]))


def is_contiguous(ref: Reference, counter: Var) -> bool:
    """Whether each step of the counter goes to a neighbour in memory."""
    if not ref.array.shape:
        return False
    *leading, last = ref.element[: len(ref.array.shape)]
    line = analysis.affine_in(last, counter)
    if line is None or line.step not in (1, -1):
        return False
    return counter not in ref.statement.sources(analysis.leaves_of([*leading, line.start]))


def jumps(refs: Iterable[Reference], counter: Var) -> int:
    """How many of the reads and writes go to another cache line at each step of the counter."""
    far = (ref for ref in refs if moves(ref, counter) and not is_contiguous(ref, counter))
    return len({(ref.array, ref.element, ref.writes) for ref in far})


def better_inside(loop: For) -> set[Statement]:
    """The statements for which the loop has less stride than all the loops inside it."""
    found: set[Statement] = set()
    for path in dict.fromkeys(loops for _, loops in statements([loop])):
        leaf = path[-1]
        if leaf is loop or not leaf.is_leaf or (leaf.extent.constant or _UNROLLED + 1) <= _UNROLLED:
            continue
        refs = references([leaf])
        if any(is_contiguous(ref, loop.counter) for ref in refs):
            own = jumps(refs, loop.counter)
            if all(own < jumps(refs, inner.counter) for inner in path[1:]):
                found.update(ref.statement for ref in refs)
    return found


def is_reused(refs: Sequence[Reference], outer: Var, *inner: Var) -> bool:
    """Whether each iteration of the outer loop reads the same elements, along the inner ones."""
    return any(not moves(r, outer) and all(moves(r, c) for c in inner) for r in refs)
