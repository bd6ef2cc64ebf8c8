"""Passes on loops whose iterations depend on each other. Each is imported only if needed."""

from __future__ import annotations

from collections.abc import Iterator

from qiln import analysis, ops
from qiln.ir import INDEX, Node, Program, Region, Var


def _loops(region: Region) -> Iterator[Node]:
    """The loops that are not cold, outer ones first."""
    for node in region.nodes:
        if node.regions and isinstance(node.op, ops.ControlFlow):
            if isinstance(node.op, ops.Loop):
                if node.op.cold:
                    continue
                yield node
            for inner in node.regions:
                yield from _loops(inner)


def _has_integer_carry(loop: Node) -> bool:
    return bool(loop.sizes) and any(result.type == INDEX for result in loop.results)


def _rereads(loop: Node) -> bool:
    """Whether it is a scalar loop that reads elements of an array that it carries."""
    arrays: set[Var] = {param for param in loop.body.params if param.shape}
    is_serial = loop.op in (ops.Loop(), ops.Loop(conditional=True))
    if not arrays or not is_serial or not analysis.is_leaf(loop):
        return False
    reads = False
    for node in loop.body.walk():
        if isinstance(node.op, ops.Update | ops.Branch):
            arrays.update(result for result in node.results if result.shape)
        reads |= isinstance(node.op, ops.View) and node.operands[0] in arrays
    return reads


def replace_inductions(program: Program) -> Program:
    if not (loops := set(filter(_has_integer_carry, _loops(program.body)))):
        return program
    from qiln.optimize.recurrences.inductions import without_inductions

    return without_inductions(program, loops)


def overlap_recurrences(program: Program) -> Program:
    def is_nest(loop: Node) -> bool:
        inner = [node for node in loop.body.nodes if isinstance(node.op, ops.Loop)]
        return not loop.effects and len(inner) == 1 and analysis.is_leaf(inner[0])

    if not (loops := list(filter(is_nest, _loops(program.body)))):
        return program
    from qiln.optimize.recurrences.jamming import jammed

    return jammed(program, loops)


def forward_stores(program: Program) -> Program:
    if not (loops := list(filter(_rereads, _loops(program.body)))):
        return program
    from qiln.optimize.recurrences.forwarding import forwarded

    return forwarded(program, loops)
