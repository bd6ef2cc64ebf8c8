"""Runs a chain of kernels that work row by row on a block of rows at a time, in the cache.

Softmax and a layer norm go over each row several times, since they need its total in between:

    %m: f64[%n] = kernel<outputs=('maximum',), axes=(1,)> [%n, %k]      reads %x[%i, %j]
    %y: f64[%n, %k] = kernel<outputs=('new',)> [%n, %k]                 reads that, and %m[%i]

becomes

    %0: f64[%n, %k] = empty
    %y: f64[%n, %k] = for<blocks=True> [%count] %0
      (%b: i64, %1: f64[%n, %k]) {
        ...
        %m: f64[%rows] = kernel<outputs=('maximum',), axes=(1,)> [%rows, %k]
        %2: f64[%n, %k] = kernel<outputs=('into',)> [%rows, %k, $0 + %start, $1] %1
        yield %2
      }

The *row axes* are the leading ones that all the kernels share and none reduces. The last kernel is
the *sink*, and the others move down to it. Each element is computed by the same operations as
before. The block's size is chosen at run time from the sizes alone, and small arrays are one block.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from qiln import analysis, ir, ops
from qiln.ir import Builder, Location, Node, Operand, Region, Renaming, Size, Var
from qiln.optimize.core import may_write_shared
from qiln.optimize.stencils.blocks import (
    BLOCKS,
    Arithmetic,
    add_loop,
    add_part,
    can_be_cut,
    is_stored,
    with_chains_emitted,
)

BLOCK_BYTES = 1 << 16
"""Of one array, so that a few stay in a core's own cache."""
LEAST_BLOCKS = 64
LEAST_PASSES = 3
"""With fewer passes over the rows, the gain does not repay the compile time."""
_LOOK_BACK, _MOST_KERNELS, _MOST_AXES = 100, 16, 3


def in_row_blocks(region: Region, remarks: list[tuple[Location, str]]) -> Region:
    nodes, owners = region.nodes, analysis.alias_owners(region.nodes)
    readers: dict[Operand, set[int]] = defaultdict(set)
    for number, used in enumerate([*(node.uses for node in nodes), region.results]):
        for value in used:
            readers[value].add(number)

    chains, taken = dict[int, _Chain](), set[int]()
    for number in reversed(range(len(nodes))):
        is_free = number not in taken and not is_stored(nodes, number)
        if is_free and _row_axes(nodes[number]) and can_be_cut(nodes[number], owners):
            chain = _Chain(nodes, number, readers)
            chain.grow(owners, taken)
            if chain.is_worth_it():
                chains[number] = chain
                taken.update(chain.members)

    for number, chain in reversed(chains.items()):
        count = len(chain.members)
        remark = f"if the arrays are large, {count} passes take a block of rows at a time"
        remarks.append((nodes[number].location, remark))
    emitters = {nodes[number]: chain.emit for number, chain in chains.items()}
    return with_chains_emitted(region, emitters, {nodes[number] for number in taken})


def _loads(kernel: Node) -> list[Node]:
    return [node for node in kernel.body.nodes if isinstance(node.op, ops.View)]


def _row_axes(node: Node) -> int:
    """How many of its leading axes could be cut. None can if it reads an array across its rows."""
    if not isinstance(node.op, ops.Kernel):
        return 0
    position = node.body.params
    for load in _loads(node):
        is_column = position[0] in load.sizes[-1].leaves
        if is_column and not analysis.leaves_of(load.sizes).isdisjoint(position[1:]):
            return 0
    return min(_MOST_AXES, len(position), *node.op.axes)


class _Chain:
    """`members` has the kernels by their numbers in the region, from the sink backwards."""

    def __init__(
        self, nodes: Sequence[Node], last: int, readers: Mapping[Operand, set[int]]
    ) -> None:
        self.nodes, self.last, self.readers = nodes, last, readers
        self.members, self.axes = {last: nodes[last]}, _row_axes(nodes[last])
        self.domain = ops.Kernel.domain(nodes[last])

    def outside_readers(self, array: Operand) -> set[int]:
        return self.readers[array] - self.members.keys()

    def grow(self, owners: Mapping[Operand, Operand], taken: set[int]) -> None:
        """Take in earlier kernels. None may move past a reader, or a write to what it reads."""
        written = {owners.get(target, target) for target in self.nodes[self.last].operands}
        for number in reversed(range(max(self.last - _LOOK_BACK, 0), self.last)):
            node = self.nodes[number]
            # A kernel that has joined a later chain reads after this one's sink, which is harmless.
            if may_write_shared(node) or len(self.members) == _MOST_KERNELS:
                return
            is_free = number not in taken and not node.operands
            is_movable = is_free and written.isdisjoint(owners.get(v, v) for v in node.uses)
            if is_movable and (axes := self.shared_axes(node)):
                self.members[number], self.axes = node, axes
            else:
                written.update(owners.get(array, array) for array in analysis.overwritten(node))

    def shared_axes(self, stage: Node) -> int:
        """The row axes that are left if this node joins, or 0 if it cannot."""
        axes = min(self.axes, _row_axes(stage))
        if not axes or all(self.readers[r].isdisjoint(self.members) for r in stage.results):
            return 0
        assert isinstance(stage.op, ops.Kernel)
        for output in stage.op.each_output(stage):
            # What others read too is stored whole, so they must wait for the sink.
            others = self.outside_readers(output.result)
            if others and (output.kind != ops.NEW or min(others) < self.last):
                return 0
            if output.result in self.nodes[self.last].operands:
                return 0
        fits = [a == b for a, b in zip(stage.op.domain(stage)[:axes], self.domain, strict=False)]
        for kernel in self.members.values():
            for load in (each for each in _loads(kernel) if each.operands[0] in stage.results):
                for k in range(axes):
                    is_own = load.sizes[k] == Size.of(kernel.body.params[k])
                    fits[k] &= is_own or self.domain[k] == 1
        return [*fits, False].index(False)

    def is_worth_it(self) -> bool:
        """Whether rows are reduced, and gone over several times. It settles the row axes."""
        kernels = self.members.values()
        if not any(getattr(kernel.op, "axes", ()) for kernel in kernels):
            return False
        domains = [ir.product(ops.Kernel.domain(kernel)[self.axes :]) for kernel in kernels]
        size = (ir.product(self.domain[: self.axes]) * max(domains, key=_degree)).constant
        is_small = size is not None and 8 * size < LEAST_BLOCKS * BLOCK_BYTES
        is_used = all(self.readers[result] for result in self.nodes[self.last].results)
        return sum(row != 1 for row in domains) >= LEAST_PASSES and is_used and not is_small

    def block_shape(self, math: Arithmetic, lengths: Sequence[Size]) -> list[Size]:
        """The extent of a block along each row axis. The later axes are filled first."""
        kernels = self.members.values()
        sizes = [ir.product(map(math.named, ops.Kernel.domain(k)[self.axes :])) for k in kernels]
        itemsize = max(value.dtype.itemsize for kernel in kernels for value in kernel.body.results)
        row = math.most(*(size for size in sizes if size != 1), 1)
        rows, shape = math.named(Size.of(max(BLOCK_BYTES // itemsize, 1)) // row), list[Size]()
        rows = math.most(rows, 1)
        is_cut = math.at_least(ir.product(lengths), rows * LEAST_BLOCKS)
        for length in reversed(lengths):
            shape.insert(0, math.either(is_cut, math.most(math.least(rows, length), 1), length))
            rows = rows // length
        return shape

    def dying(self, like: Var) -> Var | None:
        """A fresh array of this type that only the chain reads, each element in its own place."""
        fresh = (n for n in self.nodes[: self.last] if n not in self.members.values())
        fresh = (
            n for n in fresh if isinstance(n.op, ops.MatMul) or (_row_axes(n) and not n.operands)
        )
        for array in (result for node in fresh for result in node.results):
            if array.type == like.type and self.readers[array] and not self.outside_readers(array):
                reads = [
                    (k, load)
                    for k in self.members.values()
                    for load in _loads(k)
                    if array in load.operands
                ]
                if all(load.sizes == tuple(map(Size.of, k.body.params)) for k, load in reads):
                    return array
        return None

    def emit(self, builder: Builder) -> None:
        math, kernels = Arithmetic(builder), list(reversed(self.members.values()))
        lengths = [math.named(length) for length in self.domain[: self.axes]]
        shape = self.block_shape(math, lengths)
        counts = list(map(math.pieces, lengths, shape))
        outputs = [o for k in kernels if isinstance(k.op, ops.Kernel) for o in k.op.each_output(k)]
        kept = [o for o in outputs if o.target or self.outside_readers(o.result)]
        # As one kernel would, the sink writes over an array that dies here.
        reused = (
            self.dying(kept[-1].result)
            if kept[-1].kind == ops.NEW and kept[-1].result in kernels[-1].results
            else None
        )

        def block(number: Size, *carries: Var) -> Sequence[Operand]:
            window, renaming = {}, Renaming()
            for k in reversed(range(self.axes)):
                outer = math.named(number // counts[k]) if k else ir.ZERO
                start, number = math.named((number - outer * counts[k]) * shape[k]), outer
                if lengths[k] != 1:
                    window[k] = start, math.least(shape[k], lengths[k] - start)
            targets: dict[Var, Operand] = {}
            for output, carry in zip(kept, carries, strict=True):
                if isinstance(output.target, Var):
                    renaming.bind(output.target, carry)
                elif output.kind == ops.NEW:
                    targets[output.result] = carry
            if reused:
                renaming.bind(reused, carries[-1])
            made: dict[Operand, Operand] = {}
            for kernel in kernels:
                node = _reading(renaming.node(kernel), made, targets, window)
                made.update(
                    zip(kernel.results, add_part(builder, node, window, targets), strict=True)
                )
            return [
                made[o.result]
                if o.kind in (ops.NEW, ops.INTO)
                else _placed(builder, made[o.result], carry, window)
                for o, carry in zip(kept, carries, strict=True)
            ]

        initial = [
            o.target or ops.empty(builder, *o.result.type) for o in kept[: -1 if reused else None]
        ]
        initial += [reused] if reused else []
        count = math.named(ir.product(counts))
        add_loop(builder, BLOCKS, count, initial, block, [o.result for o in kept])


_Window = Mapping[int, tuple[Size, Size]]
"""The start and the length of a block along each axis that is cut."""


def _degree(size: Size) -> tuple[bool, int]:
    return size.constant is None, size.constant or 0


def _reading(
    kernel: Node, made: Mapping[Operand, Operand], whole: Mapping[Var, Operand], window: _Window
) -> Node:
    """The kernel, reading what the block has `made`. That starts with the block, if not `whole`."""
    body, nodes = kernel.body, []
    for node in body.nodes:
        if isinstance(node.op, ops.View) and (array := node.operands[0]) in made:
            index = list(node.sizes)
            for k, (start, _) in window.items() if array not in whole else ():
                index[k] -= start
            node = node.replace(operands=[made[array]], sizes=index)
        nodes.append(node)
    return kernel.replace(regions=[Region(body.params, nodes, body.results)])


def _placed(builder: Builder, totals: Operand, whole: Var, window: _Window) -> Operand:
    """Copy a block's totals to their place in the whole array."""
    position = [Var(ir.INDEX, "i") for _ in totals.shape]
    index = [
        at + window[k][0] if k in window else at
        for k, at in enumerate(ir.identity_index(len(position)))
    ]
    with builder.inside() as body:
        element = ops.view(builder, totals, tuple(map(Size.of, position)))
    output = ops.Output(ops.INTO, element, Var(whole.type), whole, tuple(index))
    return builder.add(
        ops.kernel_node(totals.shape, position, body.nodes, [output], (), builder.location)
    )[0]
