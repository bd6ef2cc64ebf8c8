"""Estimates of the work in loops: which are worth LLVM's optimiser, threads, or a way to stop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from qiln import ops
from qiln.analysis.aliasing import targets
from qiln.ir import Atom, Node, Operand, Region, Shape, Size, size_of

_KERNEL, _LIBRARY = 10, 40
"""About how many scalar ops, badly compiled, go unnoticed beside one call."""
_SCALAR = 2
"""What an addition costs outside a vector."""
_UNKNOWN, _VOUCHED = 32, 1 << 14
"""The guess for a count that is not known yet, and that under `prange`."""
_BRIEF = 1 << 16


def _cover(node: Node) -> int:
    op = node.op
    if isinstance(op, ops.Routine | ops.Host):
        return 10 * _LIBRARY
    if isinstance(op, ops.MatMul | ops.Sort | ops.UfuncLoop):
        return _LIBRARY
    if isinstance(op, ops.Loop):
        return 0 if is_hot(node) else _LIBRARY
    if isinstance(op, ops.Store) and node.operands[1].shape:
        return _KERNEL
    return _KERNEL * isinstance(op, ops.Kernel)


def _work(region: Region) -> int:
    branches = (n for n in region.nodes if isinstance(n.op, ops.Branch))
    own = sum(not node.regions and not isinstance(node.op, ops.Release) for node in region.nodes)
    return own + sum(max(map(_work, node.regions)) for node in branches)


def is_hot(loop: Node) -> bool:
    """Only the calls that every iteration makes count."""
    body = loop.body
    return sum(map(_cover, body.nodes)) <= _work(body)


def queueing_loops(body: Region) -> set[Node]:
    """The loops that fill a queue, or read the derivatives of its rows. Simulating is slower."""
    found, rows, slopes = set[Node](), set[Operand](), set[Operand]()

    def backwards(region: Region) -> None:
        for node in reversed(region.nodes):
            if isinstance(node.op, ops.Routine):
                rows.update(node.op.queued_rows(node))
            for k, result in enumerate(node.results):
                if result in rows and isinstance(node.op, ops.Loop):
                    found.add(node)
                    carry = ops.boundary(node).carries[k]
                    rows.update([carry.initial, carry.yielded])
                elif result in rows:
                    rows.update(node.operands[:1])
            for inner in node.regions:
                backwards(inner)

    backwards(body)
    for node in body.walk() if rows else ():
        if isinstance(node.op, ops.Routine):
            slopes.update(node.op.angle_cotangents(node))
        elif isinstance(node.op, ops.Kernel) and not slopes.isdisjoint(node.uses):
            slopes.update(result for _, result in targets(node))
        elif isinstance(node.op, ops.Loop) and not slopes.isdisjoint(node.operands):
            found.add(node)
            for carry in ops.boundary(node).carries:
                if carry.initial in slopes:
                    slopes.update([carry.param, carry.result])
    return found


Work = Counter[tuple[Size, ...]]
"""A sum of products of sizes, in additions. As one size it might overflow."""


class Estimate:
    """The work of a loop, and of each kernel or product in it, from what is known as it starts."""

    def __init__(self, loop: Node, op: ops.Loop) -> None:
        self.known, self.guess = loop.uses, _VOUCHED if op.independent else _UNKNOWN
        self.middles: dict[Atom, Size] = {}
        self.total: Work = Counter()
        self.calls: Work = Counter()
        self.node(loop, 1, ())

    def scaled(self, factor: int, sizes: Iterable[Size]) -> tuple[int, tuple[Size, ...]]:
        kept = []
        for size in (each.substitute(self.middles) for each in sizes):
            if size.constant is None and self.known >= size.leaves:
                kept.append(size)
            else:
                factor *= self.guess if size.constant is None else size.constant
        return factor, tuple(kept)

    def node(self, node: Node, factor: int, around: tuple[Size, ...]) -> None:
        op = node.op
        if isinstance(op, ops.Loop | ops.Recursion | ops.Branch):
            own, sizes = self.scaled(1, node.sizes[: op.name == "for"])
            if op.name == "for" and (own == 1 or not sizes):
                self.middles[op.boundary(node).counter] = (sizes or [Size.of(own)])[0] // 2
            elif op.name != "for" and not isinstance(op, ops.Branch):
                own = self.guess
            for inner in (inner for region in node.regions for inner in region.nodes):
                self.node(inner, factor * own, (*around, *sizes))
            return
        cost, domain = _call_cost(node)
        own, sizes = self.scaled(cost, domain)
        self.total[(*around, *sizes)] += factor * own
        if domain:
            self.total[around] += factor * _SCALAR * _KERNEL
            self.calls[sizes] = max(self.calls[sizes], own)


def _scalar_cost(node: Node) -> int:
    return max(node.op.cost(node), 1) if isinstance(node.op, ops.Fusible) else 1


def _call_cost(node: Node) -> tuple[int, Shape]:
    """The cost of each point of a domain, and the domain."""
    op = node.op
    if isinstance(op, ops.Kernel):
        return sum(map(_scalar_cost, node.body.nodes)) + 1, op.domain(node)
    if isinstance(op, ops.MatMul):
        return 1, (*node.operands[0].shape, node.result.shape[-1])
    if isinstance(op, ops.Routine):
        return _LIBRARY, next(
            v for v in (*node.results, *node.operands) if v.dtype.kind == "c"
        ).shape
    if isinstance(op, ops.Sort | ops.UfuncLoop | ops.Clone):
        return 2 if isinstance(op, ops.Clone) else _LIBRARY, node.operands[0].shape
    return _SCALAR * _scalar_cost(node), ()


def is_leaf(loop: Node) -> bool:
    """Whether it computes with scalars alone, and holds no other loop."""
    return not any(
        _cover(node) or isinstance(node.op, ops.Loop | ops.Call) for node in loop.body.walk()
    )


def is_brief(loop: Node) -> bool:
    """Whether it ends soon for sure: it is short, or does little for each element of an array."""
    body = loop.body
    if not loop.sizes or not is_leaf(loop):
        return False
    cost = sum(map(_scalar_cost, body.walk()))
    if (count := loop.sizes[0].constant) is not None and count * cost < _BRIEF:
        return True
    counts = {ops.boundary(loop).counter}
    for node in body.nodes if cost < _LIBRARY else ():
        sizes = [size_of(node.operands[0])] if isinstance(node.op, ops.CheckIndex) else node.sizes
        moves = any(size.coefficient(c).constant for size in sizes for c in counts)
        if moves and isinstance(node.op, ops.SizeOf):
            counts.add(node.result)
        elif moves and isinstance(node.op, ops.View | ops.Update | ops.CheckIndex):
            return True
    return False
