"""Computes a chain of stencils block by block, so that its temporaries stay in the cache.

    %a: f64[%n - 1] = kernel<outputs=('new',)> [%n - 1]         reads %x[%i] and %x[%i + 1]
    %b: f64[%n - 2] = kernel<outputs=('new',)> [%n - 2]         reads %a[%i] and %a[%i + 1]

becomes

    %0: f64[%n - 2] = empty
    %b: f64[%n - 2] = for<blocks=True> [%count] %0
      (%k: i64, %1: f64[%n - 2]) {
        ...
        %a: f64[%more] = kernel<outputs=('new',)> [%more]       reads %x[%i + %start] and so on
        %2: f64[%n - 2] = kernel<outputs=('into',)> [%length, $0 + %start] %1
        yield %2
      }

A *stage* is a kernel whose new arrays only the chain reads, at constant shifts. The last kernel is
the *sink*. Each block computes the *halo* of every stage again, which is what the later kernels
read beyond the block's end. Blocks therefore share nothing, and run on all threads.

Each element is computed by the same operations as before. The block's size is chosen at run time.
Small arrays, and those with an axis that stretches, are one block.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from qiln import analysis, ir, ops
from qiln.ir import Atom, Builder, Location, Node, Operand, Region, Renaming, Size, Var
from qiln.optimize.core import may_write_shared
from qiln.optimize.stencils.blocks import (
    BLOCKS,
    Arithmetic,
    add_loop,
    add_part,
    can_be_cut,
    is_stored,
    shift_from,
    with_chains_emitted,
)

BLOCK_BYTES = 1 << 19
"""The room for one block's temporaries, which is a part of a core's own cache."""
LEAST_BYTES = 1 << 20
"""Smaller temporaries are left whole."""
HALOS = 8
"""A block is at least so many halos long, which limits the work that is repeated."""
RUN = 4096
"""Rows are not cut into runs of fewer elements, which memory would deliver slowly."""
_LEAST_BLOCKS = 4
_SHORT = 64
"""A constant extent below this is not cut, since the back end does better if it knows that."""
_LOOK_BACK, _MOST_STAGES = 400, 24


@dataclass
class _Axis:
    """How the chain reads its stages along one axis."""

    halos: dict[Node, int]
    factors: dict[Atom, None]
    """The stretch factors that must be 1."""


def staged(region: Region, remarks: list[tuple[Location, str]]) -> Region:
    nodes, owners = region.nodes, analysis.alias_owners(region.nodes)
    readers: dict[Operand, set[Node | None]] = defaultdict(set)
    for node in nodes:
        for value in node.uses:
            readers[value].add(node)
    for result in region.results:
        readers[result].add(None)

    chains, taken = dict[Node, _Chain](), set[Node]()
    for number in reversed(range(len(nodes))):
        sink = nodes[number]
        if sink not in taken and _can_be_sink(sink, owners) and not is_stored(nodes, number):
            chain = _Chain(sink)
            chain.grow(nodes[max(number - _LOOK_BACK, 0) : number], readers, owners)
            if chain.is_stencil():
                chains[sink] = chain
                taken.update(chain.kernels[1:])

    for sink, chain in reversed(chains.items()):
        count = len(chain.kernels)
        remark = f"if the arrays are large, {count} passes meet in the cache, block by block"
        remarks.append((sink.location, remark))
    return with_chains_emitted(region, {sink: chain.emit for sink, chain in chains.items()}, taken)


def _can_be_sink(node: Node, owners: dict[Operand, Operand]) -> bool:
    if not isinstance(node.op, ops.Kernel):
        return False
    for output in node.op.each_output(node):
        dtype = output.result.dtype
        if output.kind not in (ops.NEW, ops.INTO):
            # A sum in single precision would be rounded after each block.
            is_single = dtype.kind in "fc" and dtype not in (ir.FLOAT64, ir.COMPLEX128)
            is_ordered = output.kind in ops.POSITIONS or ops.depends_on_order(output.kind, dtype)
            if output.result.shape or is_single or is_ordered:
                return False
    return can_be_cut(node, owners)


class _Chain:
    """A sink and its stages. `kernels` has them from the last to the first."""

    def __init__(self, sink: Node) -> None:
        self.sink, self.kernels = sink, [sink]
        self.rank = len(sink.body.params)
        self.axes = [_Axis({sink: 0}, {}) for _ in range(min(self.rank, 2))]
        """Blocks are cut along the first axis, and along the second if all stages allow it."""
        self.loads: dict[Operand, list[tuple[Node, Node]]] = defaultdict(list)
        """For each array, the chain's kernels that read it, each with the load."""
        self.note_loads(sink)

    def note_loads(self, kernel: Node) -> None:
        for load in kernel.body.nodes:
            if isinstance(load.op, ops.View):
                self.loads[load.operands[0]].append((kernel, load))

    def grow(
        self,
        earlier: Sequence[Node],
        readers: dict[Operand, set[Node | None]],
        owners: dict[Operand, Operand],
    ) -> None:
        """Take in the stages. They move down to the sink, so not past a write to what they read."""
        written = {owners.get(target, target) for target in self.sink.operands}
        for node in reversed(earlier):
            if may_write_shared(node) or len(self.kernels) > _MOST_STAGES:
                return
            is_stage = (
                isinstance(node.op, ops.Kernel)
                and set(node.op.outputs) == {ops.NEW}
                and len(node.body.params) == self.rank
                and all(r in self.loads and r not in self.sink.operands for r in node.results)
                and all(readers[result].issubset(self.kernels) for result in node.results)
                and written.isdisjoint(owners.get(value, value) for value in node.uses)
            )
            if is_stage and self.measure(node, 0):
                if len(self.axes) > 1 and not self.measure(node, 1):
                    del self.axes[1]
                self.kernels.append(node)
                self.note_loads(node)
            else:
                written.update(owners.get(array, array) for array in analysis.overwritten(node))

    def measure(self, stage: Node, number: int) -> bool:
        """Note the stage's halo along an axis, if all that read it do so at constant shifts."""
        axis, halo, factors = self.axes[number], 0, list[Atom]()
        for kernel, load in (each for result in stage.results for each in self.loads[result]):
            found = shift_from(kernel.body.params[number], load.sizes[number])
            if found is None or found[0] < 0:
                return False
            if not all(kernel.body.defines.isdisjoint(Size.of(f).leaves) for f in found[1]):
                return False
            halo, factors = max(halo, axis.halos[kernel] + found[0]), factors + found[1]
        axis.halos[stage] = halo
        axis.factors.update(dict.fromkeys(factors))
        return True

    def is_stencil(self) -> bool:
        arrays = (result for stage in self.kernels[1:] for result in stage.results)
        return any(len({load.sizes for _, load in self.loads[array]}) > 1 for array in arrays)

    def block_shape(self, math: Arithmetic, lengths: Sequence[Size]) -> list[Size]:
        """The extent of a block along each of the axes that are cut."""
        cut, domain = len(lengths), ops.Kernel.domain(self.sink)
        itemsizes = sum(r.dtype.itemsize for stage in self.kernels[1:] for r in stage.results)
        # A cell is all that lies at one position of those axes.
        elements = math.most(ir.product(map(math.named, domain[cut:])), 1)
        cells = math.named(Size.of(BLOCK_BYTES // itemsizes) // elements)
        least = [max(HALOS * max(axis.halos.values()), 1) for axis in self.axes[:cut]]
        shape = []
        if cut > 1:
            widest = math.most(cells // least[0], least[1], Size.of(RUN) // elements)
            shape = [math.pieces(lengths[1], math.most(lengths[1] // widest, 1))]
            cells = cells // shape[0]
        shape.insert(0, math.most(cells, least[0]))

        size = ir.product(lengths) * elements
        count = ir.product(map(math.pieces, lengths, shape))
        tests = [math.at_least(size, max(LEAST_BYTES // itemsizes, 1))]
        tests.append(math.at_least(count, _LEAST_BLOCKS))
        factors = [Size.of(factor) for axis in self.axes[:cut] for factor in axis.factors]
        is_cut = math.all([*tests, *(math.equal(factor, 1) for factor in factors)])
        return [math.either(is_cut, *pair) for pair in zip(shape, lengths, strict=True)]

    def emit(self, builder: Builder) -> None:
        sink, math, domain = self.sink, Arithmetic(builder), ops.Kernel.domain(self.sink)
        assert isinstance(sink.op, ops.Kernel)
        # Without a halo, the back end may join the second axis to the first, so it stays whole.
        has_halo = len(self.axes) > 1 and any(self.axes[1].halos.values())
        cut = 2 if has_halo and (domain[1].constant or _SHORT) >= _SHORT else 1
        lengths = [math.named(length) for length in domain[:cut]]
        ends = {k: [math.named(n) for n in k.sizes[:cut]] for k in self.kernels}
        shape = self.block_shape(math, lengths)
        counts = list(map(math.pieces, lengths, shape))
        outputs = list(sink.op.each_output(sink))

        def block(number: Size, *carries: Var) -> Sequence[Operand]:
            places = [number]
            if cut > 1:
                places = [row := math.named(number // counts[1]), number - row * counts[1]]
            starts = [math.named(p * extent) for p, extent in zip(places, shape, strict=True)]
            renaming, targets = Renaming(), dict[Var, Operand]()
            for output, carry in zip(outputs, carries, strict=True):
                if isinstance(output.target, Var):
                    renaming.bind(output.target, carry)
                elif output.kind == ops.NEW:
                    targets[output.result] = carry
            parts: dict[Operand, Operand] = {}
            for kernel in reversed(self.kernels):
                window = {}
                for k, start in enumerate(starts):
                    wanted = shape[k] + self.axes[k].halos[kernel]
                    window[k] = start, math.most(math.least(wanted, ends[kernel][k] - start), 0)
                node = _reading(renaming.node(kernel), parts, starts)
                results = add_part(builder, node, window, targets)
                parts.update(zip(kernel.results, results, strict=True))
            return [
                part if part.shape else ops.ufunc(builder, output.kind, carry, part)
                for output, carry, part in zip(outputs, carries, results, strict=True)
            ]

        initial = [output.target or _start(builder, output) for output in outputs]
        add_loop(builder, BLOCKS, math.named(ir.product(counts)), initial, block, sink.results)


def _start(builder: Builder, output: ops.Output) -> Operand:
    if output.kind == ops.NEW:
        return ops.empty(builder, *output.result.type)
    return ops.identity(output.kind, output.result.dtype)


def _reading(kernel: Node, parts: dict[Operand, Operand], starts: Sequence[Size]) -> Node:
    """The kernel, reading the stages' `parts`, which begin at `starts`, and not the whole."""
    body, nodes = kernel.body, []
    for node in body.nodes:
        if isinstance(node.op, ops.View) and node.operands[0] in parts:
            # The position moves to the start too, so this cancels whatever the stretch factor is.
            back: dict[Atom, Size] = {
                p: Size.of(p) - start for p, start in zip(body.params, starts, strict=False)
            }
            index = [size.substitute(back) for size in node.sizes[: len(starts)]]
            index += node.sizes[len(starts) :]
            node = node.replace(operands=[parts[node.operands[0]]], sizes=index)
        nodes.append(node)
    return kernel.replace(regions=[Region(body.params, nodes, body.results)])
