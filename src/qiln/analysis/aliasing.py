"""Which operands an op may overwrite or pass on, and which results share their memory."""

from __future__ import annotations

from collections.abc import Mapping

from qiln.ir import (
    Effect,
    Node,
    Operand,
    Program,
    Var,
    axis,
    dense_strides,
    is_object,
    linear_offset,
)
from qiln.ops import (
    Branch,
    Cast,
    Kernel,
    Load,
    Loop,
    Own,
    Recur,
    Recursion,
    Reshape,
    Resize,
    Routine,
    Share,
    Update,
    View,
)


def is_alias(node: Node) -> bool:
    """Whether the result is another way to see the operand's memory."""
    return isinstance(node.op, View | Reshape) and bool(node.result.shape)


def is_counted(operand: Operand) -> bool:
    """Whether values of its type have a reference count: arrays and objects."""
    return bool(operand.shape) or is_object(operand)


def loaded_arrays(program: Program) -> set[Operand]:
    """The arrays that may lie in memory which Python shares: loads, and their aliases."""
    found: set[Operand] = set()
    for node in program.body.walk() if Effect.READS in program.body.effects else ():
        is_load = isinstance(node.op, Load) and node.result.shape
        if is_load or (is_alias(node) and node.operands[0] in found):
            found.add(node.result)
    return found


def uncast(value: Operand, definitions: Mapping[Operand, Node]) -> Operand:
    """The array that a value is only another spelling of."""
    while value in definitions and isinstance(definitions[value].op, Cast):
        value = definitions[value].operands[0]
    return value


def keeps_order(node: Node) -> bool:
    """Whether an alias of a C-ordered array is C-ordered itself."""
    if isinstance(node.op, Cast | Reshape):
        return True
    offset = linear_offset(node.sizes, dense_strides(node.operands[0].shape))
    shape = node.result.shape
    return all(
        size == 1 or offset.coefficient(axis(k)) == stride
        for k, (size, stride) in enumerate(zip(shape, dense_strides(shape), strict=True))
    )


def targets(node: Node) -> list[tuple[int, Var]]:
    """The operands that the node updates, by position, each with the result that it becomes."""
    if isinstance(node.op, Update | Resize):
        return [(0, node.result)]
    if isinstance(node.op, Routine):
        return list(enumerate(node.results[: node.op.in_place]))
    if isinstance(node.op, Kernel):
        return list(enumerate(o.result for o in node.op.each_output(node) if o.target is not None))
    return []


def strided_values(program: Program) -> set[Var]:
    """The values that may live in a strided argument's memory, because it is updated in place."""
    found = {program.body.params[k] for k in program.strided if k in program.written}
    known = 0
    while len(found) > known:
        known = len(found)
        for node in program.body.walk():
            flows = [(node.operands[k], result) for k, result in targets(node)]
            if isinstance(node.op, Cast | Own | Share):
                flows.append((node.operands[0], node.result))
            elif isinstance(node.op, Loop):
                (body,) = node.regions
                flows += zip(node.operands, body.params[1:], strict=True)
                flows += zip(body.results, body.params[1:], strict=True)
                flows += zip(body.params[1:], node.results, strict=True)
            elif isinstance(node.op, Recursion):
                (body,) = node.regions
                calls = [node, *(n for n in body.walk() if n.op == Recur(node.op.label))]
                for call in calls:
                    flows += zip(call.operands, body.params, strict=True)
                    flows += zip(body.results, call.results, strict=True)
            elif isinstance(node.op, Branch):
                for region in node.regions:
                    flows += zip(region.results, node.results, strict=True)
            found.update(to for source, to in flows if source in found)
    return found
