"""Which operands an op may overwrite or pass on, and which results share their memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

from qiln import ir, ops
from qiln.analysis.dataflow import reachable
from qiln.ir import Effect, Node, Operand, Program, Var

_TRANSFERS = ops.Cast, ops.Own, ops.Share


def is_alias(node: Node) -> bool:
    """Whether the result is an array that shares its operand's memory."""
    return isinstance(node.op, ops.View | ops.Reshape) and bool(node.result.shape)


def is_counted(operand: Operand) -> bool:
    """Whether values of its type have a reference count: arrays and objects."""
    return bool(operand.shape) or ir.is_object(operand)


def alias_owners(nodes: Iterable[Node]) -> dict[Operand, Operand]:
    """For each alias that these nodes define, the array whose memory it shows."""
    owners: dict[Operand, Operand] = {}
    for node in filter(is_alias, nodes):
        (source,) = node.operands
        owners[node.result] = owners.get(source, source)
    return owners


def is_loaded(node: Node, loaded: Container[Operand]) -> bool:
    """Whether the result is an array from a `load`, or an alias of one of the `loaded` arrays."""
    if isinstance(node.op, ops.Load):
        return bool(node.result.shape)
    return is_alias(node) and node.operands[0] in loaded


def loaded_arrays(program: Program) -> set[Operand]:
    """The arrays that may lie in memory which Python shares: loads, and their aliases."""
    found: set[Operand] = set()
    for node in program.body.walk() if Effect.READS in program.body.effects else ():
        if is_loaded(node, found):
            found.add(node.result)
    return found


def uncast(value: Operand, definitions: Mapping[Operand, Node]) -> Operand:
    """The value from before any casts, which change only how its shape is written."""
    while value in definitions and isinstance(definitions[value].op, ops.Cast):
        value = definitions[value].operands[0]
    return value


def keeps_order(node: Node) -> bool:
    """Whether an alias of a C-ordered array is C-ordered itself."""
    if isinstance(node.op, ops.Cast | ops.Reshape):
        return True
    offset = ir.linear_offset(node.sizes, ir.dense_strides(node.operands[0].shape))
    shape = node.result.shape
    # The stride of an axis of length 1 is never used.
    return all(
        size == 1 or offset.coefficient(ir.axis(k)) == stride
        for k, (size, stride) in enumerate(zip(shape, ir.dense_strides(shape), strict=True))
    )


_UPDATING = ops.Update, ops.Resize, ops.Routine, ops.Kernel


def targets(node: Node) -> list[tuple[Operand, Var]]:
    """The operands that the node updates, each with the result that it becomes. They come first."""
    if not isinstance(node.op, _UPDATING):
        return []
    if isinstance(node.op, ops.Routine):
        return list(zip(node.operands, node.results[: node.op.in_place], strict=False))
    if isinstance(node.op, ops.Kernel):
        return [(o.target, o.result) for o in node.op.each_output(node) if o.target]
    return [(node.operands[0], node.result)]


def updated_carries(loop: Node) -> list[Operand]:
    """The initial values of the carries that a bufferized loop writes an element of, in place.

    Each holds the only reference to its memory, so no other array that the loop uses overlaps it.
    """
    written: set[Operand] = set()
    for node in loop.body.walk():
        if isinstance(node.op, ops.Update):
            written.add(node.operands[0])
    inner = [node for node in loop.body.walk() if isinstance(node.op, ops.Loop)]
    for node in reversed([loop, *inner]):
        carries = [carry for carry in ops.boundary(node).carries if carry.param in written]
        written.update(carry.initial for carry in carries)
    return [carry.initial for carry in carries]


def strided_values(program: Program) -> set[Var]:
    """The values that may live in a strided argument's memory, because it is updated in place."""
    written = [program.body.params[k] for k in program.strided if k in program.written]
    return _in_memory_of(program, written)


def visible_arrays(program: Program) -> set[Var]:
    """The values whose memory the caller may still see after an error."""
    written = [program.body.params[k] for k in program.written]
    borrowed = [node.result for node in program.body.walk() if isinstance(node.op, ops.Borrow)]
    return _in_memory_of(program, written + borrowed)


def _in_memory_of(program: Program, written: list[Var]) -> set[Var]:
    successors: dict[Operand, list[Var]] = defaultdict(list)
    for source, receiver in memory_flows(program, _TRANSFERS) if written else ():
        successors[source].append(receiver)
    return reachable(written, successors)


def memory_flows(program: Program, transfers: tuple[type, ...]) -> Iterator[tuple[Operand, Var]]:
    """Each value with one that gets its memory, by an update, control flow or one of these ops."""
    boundaries = ops.Boundaries()
    for node in program.body.walk():
        yield from targets(node)
        if isinstance(node.op, transfers):
            yield node.operands[0], node.result
        elif isinstance(node.op, ops.ControlFlow):
            yield from boundaries.of(node).crossings()
