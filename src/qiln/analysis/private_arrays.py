"""Arrays that all iterations of a loop write, but that each thread may have a copy of.

    for i in range(n):              for i in range(n):
        h[k[i]] += w[i]                 for j in range(len(t)):
                                            t[j] = f(i, j)
                                        out[i] = g(t)

A *histogram* is only added to, so its copies are added up afterwards. A *scratch array* is wholly
overwritten by each iteration before that reads it, so only the last copy counts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis.carry_chains import LAST, ArrayChain, Reduction, running_total, runs_once
from qiln.analysis.obstacles import Dependent
from qiln.analysis.ranges import LoopRanges, may_be_nonnegative
from qiln.analysis.use_def import definitions, leaves_of
from qiln.ir import ZERO, Node, Operand, Region, Shape, Size


class Accumulation(NamedTuple):
    """`array[index] = step(read, term)`, where nothing else sees `read` or the new value."""

    read: Node
    step: Node
    function: str
    term: Operand


def _writes(node: Node) -> list[tuple[Operand, Shape, Operand]]:
    """The array, the index and the value of each element that an update or a kernel writes."""
    if isinstance(node.op, ops.Update):
        return [(node.operands[0], node.sizes, node.operands[1])]
    if not isinstance(node.op, ops.Kernel):
        return []
    position, outputs = list(map(Size.of, node.body.params)), node.op.each_output(node)
    return [(o.target, ir.compose(o.index, position), o.value) for o in outputs if o.target]


def accumulations(body: Region, users: Sequence[Node]) -> dict[Node, Accumulation] | None:
    """What each write among the `users` of an array accumulates, if that is all that they do."""
    defined, uses = definitions(body.walk()), Counter[Operand](body.results)
    for node in body.walk():
        uses.update([*node.operands, *ir.variables_in(node.sizes)])
        uses.update(value for region in node.regions for value in region.results)
    found = {}
    reads = {node for node in users if not isinstance(node.op, ops.Update | ops.Kernel)}
    for node in (node for node in users if node not in reads):
        if len(writes := _writes(node)) != 1:
            return None
        ((array, index, value),) = writes
        step = defined.get(value)
        if step is None or not isinstance(step.op, ops.Ufunc) or uses[value] != 1:
            return None
        function = step.op.function
        if function != "subtract" and (function not in ops.REDUCERS or function == "multiply"):
            return None
        for side in (0,) if function == "subtract" else (0, 1):
            read = defined.get(step.operands[side])
            # It reads the very value that is updated, so no write lies between the two.
            if read in reads and (read.op, read.operands, read.sizes) == (
                ops.View(),
                (array,),
                index,
            ):
                found[node] = Accumulation(read, step, function, step.operands[1 - side])
        if node not in found or uses[found[node].read.result] != 1:
            return None
    return found if reads == {each.read for each in found.values()} else None


def _as_histogram(body: Region, chain: ArrayChain, ranges: LoopRanges) -> Reduction | None:
    # Where all indices move in even steps, an inner loop can have the threads without any copy.
    if all(ranges.span(size) for access in chain.accesses for size in access.position):
        return None
    # So it can if there is one index, which does not depend on data.
    (position, *others) = {access.position for access in chain.accesses}
    leaves = leaves_of(ranges.expanded(size, []) for size in position)
    if not others and ranges.inside.isdisjoint(leaves - ranges.extents.keys()):
        return None
    found = accumulations(body, chain.users) or {}
    kinds = {"add" if each.function == "subtract" else each.function for each in found.values()}
    kinds = kinds or _running_totals(body, chain)
    return Reduction(kinds.pop()) if len(kinds) == 1 and kinds != {"multiply"} else None


def _running_totals(body: Region, chain: ArrayChain) -> set[str]:
    """How the elements are accumulated, if some stay in a scalar between their read and write."""
    kinds, writes = set[str](), list[Node]()
    for region in (body, *(region for node in body.walk() for region in node.regions)):
        for read in (n for n in region.nodes if n in chain.users and n.op != ops.Update()):
            if read.op != ops.View() or read.result.shape:
                return set()
            try:
                own, stores = running_total(region, read, chain.members)
            except Dependent:
                return set()
            kinds, writes = kinds | own, writes + stores
    updates = [node for node in chain.users if node.op == ops.Update()]
    return kinds if Counter(writes) == Counter(updates) else set()


class _Scratch:
    """Follows the writes with which an iteration fills an array, from its first element on."""

    def __init__(self, body: Region, chain: ArrayChain, ranges: LoopRanges) -> None:
        self.known, self.chain, self.ranges = body.uses, chain, ranges
        self.shape = chain.carry.shape

    def index(self, node: Node) -> Size:
        """Checks are left out. Only an index that is known not to be negative is accepted."""
        return self.ranges.expanded(node.sizes[0], [])

    def is_read(self, node: Node) -> bool:
        return node in self.chain.users and not isinstance(node.op, ops.Update | ops.Kernel)

    def signs(self, body: Region) -> frozenset[Size] | None:
        """The sizes that must not be negative for the body to fill the array before it reads."""
        filled = ZERO
        for node in (n for n in body.nodes if not self.chain.members.isdisjoint(n.uses)):
            if self.fills_all(node):
                return frozenset()
            if len(self.shape) == 1 and (end := self.fills_more(node, filled)) is not None:
                filled = end
            elif filled == 0 and isinstance(node.op, ops.Loop):
                runs, inner = runs_once(node, self.known), self.signs(node.body)
                return None if runs is None or inner is None else runs | inner
            else:
                break
        rest = filled - self.shape[0]
        if filled == 0 or not self.known >= rest.leaves or not may_be_nonnegative(rest):
            return None
        return frozenset([rest] if rest.constant is None else [])

    def fills_all(self, node: Node) -> bool:
        if not isinstance(node.op, ops.Kernel) or any(map(self.is_read, node.body.nodes)):
            return False
        outputs = (o for o in node.op.each_output(node) if o.target in self.chain.members)
        return any(ops.is_whole(o.index, node.op.domain(node), self.shape) for o in outputs)

    def fills_more(self, node: Node, filled: Size) -> Size | None:
        """How many elements are filled after the node, if it reads none that are not."""
        op = node.op
        if isinstance(op, ops.Update):
            return filled + 1 if self.index(node) == filled else filled
        if isinstance(op, ops.Kernel) and not any(map(self.is_read, node.body.nodes)):
            window = ((filled + Size.of(ir.axis(0)),), 1)
            outputs = (o for o in op.each_output(node) if o.target in self.chain.members)
            is_next = any((o.index, len(op.domain(node))) == window for o in outputs)
            return filled + op.domain(node)[0] if is_next else filled
        if isinstance(op, ops.View) and not node.result.shape:
            index = self.index(node).constant
            return filled if index is not None and 0 <= index < (filled.constant or 0) else None
        if not isinstance(op, ops.Loop) or op.conditional or filled.constant is None:
            return None
        # The loop writes one more element each time, and may read those up to there.
        edge, ahead = ops.boundary(node), filled.constant
        for step in node.body.nodes:
            for read in filter(self.is_read, ir.walk([step])):
                if read.op != ops.View() or read.result.shape:
                    return None
                offset = (self.index(read) - Size.of(edge.counter)).constant
                if offset is None or not 0 <= offset < ahead:
                    return None
            is_write = isinstance(step.op, ops.Update) and step in self.chain.users
            if is_write and self.index(step) == filled + Size.of(edge.counter):
                ahead = filled.constant + 1
        return filled + edge.extents[0] if ahead > filled.constant else None


def as_private(body: Region, chain: ArrayChain, ranges: LoopRanges) -> Reduction | None:
    """How the copies of a histogram or a scratch array are combined. None for any other array."""
    if not body.uses >= set(ir.variables_in(chain.carry.shape)):
        return None
    if (signs := _Scratch(body, chain, ranges).signs(body)) is not None:
        return Reduction(LAST, signs=signs)
    return _as_histogram(body, chain, ranges)
