"""What both passes build with: integer arithmetic, loops over blocks, and parts of kernels."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from qiln import analysis, ir, ops
from qiln.ir import TRUE, Atom, Builder, Node, Operand, Region, Renaming, Size, Var

Number = Size | int
BLOCKS, TILES = ops.Loop(blocks=True), ops.Loop(tiles=True)


class Arithmetic:
    """Emits integer code. Each result is a plain variable, so that the sizes stay short."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def operand(self, number: Number) -> Operand:
        return ops.size(self.builder, Size.of(number))

    def named(self, number: Number) -> Size:
        return ir.size_of(self.operand(number))

    def _fold(self, function: str, numbers: Sequence[Number]) -> Size:
        operands = dict.fromkeys(map(self.operand, numbers))
        return ir.size_of(reduce(partial(ops.ufunc, self.builder, function), operands))

    def least(self, *numbers: Number) -> Size:
        return self._fold("minimum", numbers)

    def most(self, *numbers: Number) -> Size:
        return self._fold("maximum", numbers)

    def pieces(self, length: Number, piece: Number) -> Size:
        """How many pieces cover the length."""
        return self.named((Size.of(length) - 1) // piece + 1)

    def at_least(self, number: Number, bound: Number) -> Operand:
        if (gap := (Size.of(number) - bound).constant) is not None:
            return ir.Const(gap >= 0, ir.BOOL)
        return ops.ufunc(self.builder, "greater_equal", self.operand(number), self.operand(bound))

    def equal(self, left: Number, right: Number) -> Operand:
        if (gap := (Size.of(left) - right).constant) is not None:
            return ir.Const(gap == 0, ir.BOOL)
        return ops.ufunc(self.builder, "equal", self.operand(left), self.operand(right))

    def all(self, conditions: Sequence[Operand]) -> Operand:
        unknown = [each for each in dict.fromkeys(conditions) if each != TRUE] or [TRUE]
        return reduce(partial(ops.ufunc, self.builder, "bitwise_and"), unknown)

    def either(self, condition: Operand, if_true: Number, if_false: Number) -> Size:
        cases = self.operand(if_true), self.operand(if_false)
        return ir.size_of(ops.select(self.builder, condition, *cases))


def add_loop(
    builder: Builder,
    op: ops.Loop,
    count: Size,
    initial: Sequence[Operand],
    body: Callable[..., Sequence[Operand]],
    results: Sequence[Var] = (),
) -> Sequence[Var]:
    """`ops.for_range`, with an op of one's choice. It defines the `results`, if any are given."""
    made, nodes = ops.for_range(builder, count, initial, body), builder.block.nodes
    nodes[-1] = nodes[-1].replace(op=op, results=results or made)
    return nodes[-1].results


def shift_from(position: Var, index: Size) -> tuple[int, list[Atom]] | None:
    """The `c` of an index `position + c`, and the stretch factors that must be 1 for that.

    Where a factor is 0, the index is no greater.
    """
    if (shift := (index - Size.of(position)).constant) is not None:
        return shift, []
    factors = ir.stretch_factors(index)
    if any(c < 0 for _, c in index.terms) or any(position in Size.of(f).leaves for f in factors):
        return None
    usual = ir.without_factors(index, lambda *_: True)
    shift = (usual - Size.of(position)).constant
    return None if shift is None else (shift, factors)


def can_be_cut(kernel: Node, owners: Mapping[Operand, Operand]) -> bool:
    """Whether no block of a kernel can read what another has written to its targets."""
    for target in kernel.operands:
        owner = owners.get(target, target)
        aliases = (v for v in kernel.uses if v is not target and owners.get(v, v) is owner)
        if any(aliases) or not analysis.updates_in_place(kernel, target):
            return False
    return True


def is_stored(nodes: Sequence[Node], number: int) -> bool:
    """The back end lets the kernel before a store write straight to the shared array."""
    return any(isinstance(node.op, ops.Store) for node in nodes[number + 1 : number + 2])


def with_chains_emitted(
    region: Region, emitters: Mapping[Node, Callable[[Builder], object]], taken: Container[Node]
) -> Region:
    """The region with each chain emitted in its sink's place, and the nodes it has `taken` gone."""
    builder = Builder()
    for node in region.nodes:
        if node in emitters:
            builder.location = node.location
            emitters[node](builder)
        elif node not in taken:
            builder.block.nodes.append(node)
    return builder.block.region(region.params, region.results)


def moved(region: Region, starts: Mapping[Var, Size]) -> Region:
    """The region with `start` added to each of these counters, which are its parameters."""
    renaming, nodes = Renaming(), []
    values = {*region.results, *(o for node in region.walk() for o in node.operands)}
    values.update(r for node in region.walk() for inner in node.regions for r in inner.results)
    for counter, start in starts.items():
        if start != 0:
            total, value = Size.of(counter) + start, Var(ir.INDEX)
            renaming.values[counter], renaming.sizes[counter] = value, total
            if counter in values:
                location = region.nodes[0].location if region.nodes else ir.NOWHERE
                nodes.append(Node(ops.SizeOf(), (), [value], [total], (), location))
    nodes += map(renaming.node, region.nodes)
    return Region(region.params, nodes, renaming.operands(region.results))


def add_part(
    builder: Builder,
    kernel: Node,
    window: Mapping[int, tuple[Size, Size]],
    targets: Mapping[Var, Operand],
) -> tuple[Var, ...]:
    """Emit the kernel over a start and a length along some axes, and give its results.

    The new arrays among `targets` are written into those, at their places in the whole domain.
    Any other new array holds only the part.
    """
    op = kernel.op
    assert isinstance(op, ops.Kernel)
    position, domain = kernel.body.params, list(op.domain(kernel))
    place = list(ir.identity_index(len(domain)))
    for axis, (start, length) in window.items():
        place[axis], domain[axis] = place[axis] + start, length
    body = moved(kernel.body, {position[axis]: start for axis, (start, _) in window.items()})
    outputs = []
    for output, value in zip(op.each_output(kernel), body.results, strict=True):
        if (target := targets.get(output.result, output.target)) is not None:
            index = ir.compose(output.index, place) if output.kind == ops.INTO else tuple(place)
            outputs.append(ops.Output(ops.INTO, value, Var(target.type), target, index))
        else:
            shape = ops.without(tuple(domain), () if output.kind == ops.NEW else op.axes)
            result = Var(ir.Type(output.result.dtype, shape))
            outputs.append(replace(output, value=value, result=result))
    node = ops.kernel_node(tuple(domain), position, body.nodes, outputs, op.axes, kernel.location)
    return builder.add(node)
