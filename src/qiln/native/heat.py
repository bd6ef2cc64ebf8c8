"""Tells the loops that are worth LLVM's optimiser from those that mostly wait for other code."""

from __future__ import annotations

from qiln import ops
from qiln.ir import Node, Operand, Region

_KERNEL, _LIBRARY = 10, 40
"""About how many scalar ops, badly compiled, go unnoticed beside one call."""


def _cover(node: Node) -> int:
    op = node.op
    if isinstance(op, ops.Routine | ops.Host):
        return 10 * _LIBRARY
    if isinstance(op, ops.MatMul | ops.Sort | ops.UfuncLoop):
        return _LIBRARY
    if isinstance(op, ops.Loop):
        return 0 if is_hot(node) else _LIBRARY
    return _KERNEL * isinstance(op, ops.Kernel)


def _work(region: Region) -> int:
    branches = (n for n in region.nodes if isinstance(n.op, ops.Branch))
    own = sum(not node.regions and not isinstance(node.op, ops.Release) for node in region.nodes)
    return own + sum(max(map(_work, node.regions)) for node in branches)


def is_hot(loop: Node) -> bool:
    """Only the calls that every iteration makes count."""
    (body,) = loop.regions
    return sum(map(_cover, body.nodes)) <= _work(body)


def queueing_loops(body: Region) -> set[Node]:
    """The loops of a program that fill a queue once. Simulating its rows takes far longer."""
    found, rows = set[Node](), set[Operand]()

    def visit(region: Region) -> None:
        for node in reversed(region.nodes):
            if isinstance(node.op, ops.Evolve) and region is body:
                rows.add(node.operands[-4])
            for k, result in enumerate(node.results):
                if result in rows and isinstance(node.op, ops.Loop):
                    found.add(node)
                    rows.update([node.operands[k], node.regions[0].results[k]])
                    visit(node.regions[0])
                elif result in rows:
                    rows.update(node.operands[:1])

    visit(body)
    return found
