"""Writes a tree of loops and statements as IR again, as the inverse of `read_nest`.

A private value stays a scalar unless a loop around it has been split, and then gets an axis for
that loop. Long innermost loops with independent iterations become kernels. Where a loop around such
a kernel keeps writing the same elements, it is unrolled and jammed, so that they stay in registers:

    for k in 0..n:                      for k in 0..n // 4:
        for j in 0..m:            ->        kernel j: c[j] = c[j] + a[4*k, j] + ... + a[4*k + 3, j]
            c[j] = c[j] + a[k, j]       and a loop for the rest

Each element still takes its terms in the same order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile

from qiln import analysis, ir, ops
from qiln.analysis.nests import (
    For,
    Item,
    Meeting,
    Nest,
    Statement,
    carries_dependence,
    references,
    statements,
)
from qiln.ir import INDEX, Builder, Cloning, Const, Node, Operand, Region, Shape, Size, Var

JAM = 4
_MAX_JAMMED_COST = 16
"""A costlier body is not limited by its loads and stores."""

Positions = Mapping[Var, Size]
Ranges = Mapping[Var, tuple[Size, Size]]


def perfect_nest(loop: For) -> list[For]:
    """The loop, and those inside it that are all of a body."""
    return [loop, *perfect_nest(loop.inner)] if loop.inner else [loop]


def is_map(band: Sequence[For], nest: Nest, around: For | None = None) -> bool:
    """Whether a perfect nest is a box of independent iterations, whose stores may come last.

    With a loop `around`, it must write the same elements in each of that loop's iterations.
    """
    loops = [around, *band] if around else band
    if not band[-1].is_leaf or any(a.moves_with(b.counter) for a in band for b in loops):
        return False
    refs = references([loops[0]])
    for write in (ref for ref in refs if ref.writes):
        assert isinstance(write.array, Var)
        statement, private = write.statement, nest.storages[write.array].private
        window = analysis.as_window(write.element, [loop.counter for loop in band])
        leaves = analysis.leaves_of(window)
        if statement.guards or statement.definitions.keys() & leaves or not ir.is_affine(window):
            return False
        if not write.array.shape:
            # A scalar from outside has no place in a kernel, even in one of a single iteration.
            if not all(loop.counter in private for loop in band):
                return False
            if not around or around.counter in private:
                continue
        if around and around.counter in leaves:
            return False
        others = (ref for ref in refs if ref.array is write.array and ref.element != write.element)
        if any(ref.writes or Meeting(ref, write).is_possible() for ref in others):
            return False
    return not any(carries_dependence(loop, within=loops[0]) for loop in band)


def may_jam(loop: For, nest: Nest) -> bool:
    nodes = (node for statement, _ in statements([loop]) for node in statement.nodes)
    cost = sum(analysis.scalar_cost(n) for n in nodes if not isinstance(n.op, ops.SizeOf))
    is_worth_it = cost <= _MAX_JAMMED_COST and (loop.extent.constant or JAM) >= JAM
    return bool(loop.inner and is_worth_it and is_map(perfect_nest(loop.inner), nest, loop))


def place(names: Cloning, builder: Builder, positions: Positions) -> None:
    """Let the counters stand for these sizes, in indices and as operands."""
    for counter, size in positions.items():
        names.values[counter], names.sizes[counter] = ops.size(builder, size), size


def copy_nodes(names: Cloning, builder: Builder, nodes: Sequence[Node]) -> None:
    names.inline(builder, Region((), nodes, ()))


class Writer:
    """`long` has the counters of the loops that are long enough for kernels.

    `ranges` has the start and stop of each loop that has been split, and `strips` the counters of
    the loops that were added around others.
    """

    def __init__(
        self,
        builder: Builder,
        nest: Nest,
        long: Collection[Var] = (),
        ranges: Ranges | None = None,
        strips: Collection[Var] = (),
    ) -> None:
        self.builder, self.nest = builder, nest
        self.long, self.ranges, self.strips = long, ranges or {}, strips
        self.names = Cloning()
        self.live: dict[Var, None] = {}
        """The storages that exist at this point. `names` has their current values."""
        self.homes: dict[For | None, list[Var]] = defaultdict(list)
        """The private storages that each loop's body makes."""
        self.axes: dict[Operand, list[Var]] = {}
        """The counters along which each private storage has been expanded."""
        self.deferred: dict[Var, tuple[Shape, Operand]] | None = None

    def write(self, items: Sequence[Item]) -> list[Operand]:
        """Gives the final value of each of the nest's carries."""
        self.find_homes(items)
        for array, (initial, _) in self.nest.storages.items():
            if initial is not None:
                self.live[array], self.names.values[array] = None, initial
        self.body(None, items)
        return [self.names.values[array] for array in self.nest.carried]

    def find_homes(self, items: Sequence[Item]) -> None:
        """A storage is made in the innermost loop that holds all of its uses and is its own."""
        paths: dict[Operand, Sequence[For]] = {}
        for ref in references(items):
            pairs = zip(paths.get(ref.array, ref.loops), ref.loops, strict=False)
            paths[ref.array] = [a for a, _ in takewhile(lambda pair: pair[0] is pair[1], pairs)]
        for array, (initial, private) in self.nest.storages.items():
            if initial is None and array in paths:
                own = {*private, *self.strips}
                counters = takewhile(own.__contains__, (loop.counter for loop in paths[array]))
                around = list(counters)
                self.homes[paths[array][len(around) - 1] if around else None].append(array)
                self.axes[array] = [counter for counter in private if counter not in around]

    def size(self, size: Size) -> Size:
        return size.substitute(self.names.sizes)

    def count(self, start: Size, stop: Size) -> Size:
        return self.size(stop - start).clamped()

    def body(self, loop: For | None, items: Sequence[Item]) -> None:
        for array in self.homes[loop]:
            added = (self.count(*self.ranges[counter]) for counter in self.axes[array])
            shape = (*map(self.size, array.shape), *added)
            self.live[array] = None
            self.names.values[array] = ops.empty(self.builder, array.dtype, shape)
        for item in items:
            self.builder.location = item.location
            if isinstance(item, For):
                self.loop(item)
            elif isinstance(item, Statement):
                self.statement(item, 0)
            else:
                copy_nodes(self.names, self.builder, [item])
        for array in self.homes[loop]:
            del self.live[array]

    def index(self, array: Operand, index: Shape) -> Shape:
        added = (Size.of(c) - self.ranges[c][0] for c in self.axes.get(array, ()))
        return tuple(map(self.size, (*index[: len(array.shape)], *added)))

    def load(self, node: Node) -> Operand:
        (array,), index = node.operands, self.index(node.operands[0], node.sizes)
        assert isinstance(array, Var)
        if self.deferred and array in self.deferred and self.deferred[array][0] == index:
            return self.deferred[array][1]
        return ops.view(self.builder, self.names.operand(array), index)

    def store(self, array: Var, index: Shape, value: Operand) -> None:
        if self.deferred is not None and index:
            self.deferred[array] = index, value
        else:
            values = self.names.values
            values[array] = ops.update(self.builder, values[array], index, value)

    def statement(self, statement: Statement, passed: int) -> None:
        """So many of its guards have been `passed` already."""
        names, array = self.names, statement.array
        if passed < len(statement.guards):
            (test, truth), before = statement.guards[passed], names.values[array]

            def run() -> Sequence[Operand]:
                self.statement(statement, passed + 1)
                return [names.values[array]]

            arms = [run, lambda: [before]][:: 1 if truth else -1]
            (names.values[array],) = ops.branch(self.builder, self.load(test), *arms)
            return
        for node in statement.nodes:
            if isinstance(node.op, ops.View):
                names.bind(node.result, self.load(node))
            else:
                copy_nodes(names, self.builder, [node])
        self.store(array, self.index(array, statement.index), names.operand(statement.value))

    def written(self, loop: For) -> list[Var]:
        arrays = {statement.array for statement, _ in statements([loop])}
        return [array for array in self.live if array in arrays]

    def counted(self, loop: For, count: Size, body: Callable[[Size], None]) -> None:
        """An IR loop that carries what `loop` writes."""
        arrays, values, builder = self.written(loop), self.names.values, self.builder
        initial = [values[array] for array in arrays]
        counter, params = Var(INDEX, loop.counter.name), [Var(value.type) for value in initial]
        values.update(zip(arrays, params, strict=True))
        with builder.inside() as block:
            body(Size.of(counter))
            region = block.region([counter, *params], [values[array] for array in arrays])
        results = [Var(value.type) for value in initial]
        builder.add(Node(loop.op, initial, results, [count], [region], loop.location))
        values.update(zip(arrays, results, strict=True))

    def loop(self, loop: For) -> None:
        band, count = perfect_nest(loop), self.count(loop.start, loop.stop)
        start, is_long = self.size(loop.start), band[-1].counter in self.long

        def iteration(counter: Size) -> None:
            place(self.names, self.builder, {loop.counter: start + counter})
            self.body(loop, loop.body)

        def jammed(first: Size, copies: int, counter: Size) -> None:
            steps = (first + counter * copies + k for k in range(copies))
            self.map(band[1:], [{loop.counter: step} for step in steps])

        if count == 1:
            iteration(ir.ZERO)
        elif (is_long or band[-1].kernel) and self.has_no_arrays(band) and is_map(band, self.nest):
            self.map(band, [{}])
        elif is_long and self.has_no_arrays(band) and may_jam(loop, self.nest):
            done = count // JAM * JAM
            self.counted(loop, count // JAM, partial(jammed, start, JAM))
            if count != done:
                self.counted(loop, count - done, partial(jammed, start + done, 1))
        else:
            self.counted(loop, count, iteration)

    def has_no_arrays(self, band: Sequence[For]) -> bool:
        """Whether all that these loops make are scalars of the innermost one."""
        is_scalar = not any(a.shape or self.axes[a] for a in self.homes[band[-1]])
        return is_scalar and not any(self.homes[loop] for loop in band[:-1])

    def elements(self, leaf: For, copies: Sequence[Positions]) -> dict[Var, tuple[Shape, Operand]]:
        """Compute the body once for each of the `copies`, and give what it has to store."""
        self.deferred = stores = dict[Var, tuple[Shape, Operand]]()
        for positions in copies:
            place(self.names, self.builder, positions)
            self.body(leaf, leaf.body)
        self.deferred = None
        return stores

    def map(self, band: Sequence[For], copies: Sequence[Positions]) -> None:
        """A kernel for the band, if one can work in place. Otherwise its outermost loop."""
        builder, values, loop = self.builder, self.names.values, band[0]
        if self.kernel(band, copies):
            return

        def iteration(counter: Size) -> None:
            place(self.names, builder, {loop.counter: self.size(loop.start) + counter})
            if len(band) > 1:
                self.map(band[1:], copies)
                return
            for array, (index, value) in self.elements(loop, copies).items():
                values[array] = ops.update(builder, values[array], index, value)

        self.counted(loop, self.count(loop.start, loop.stop), iteration)

    def kernel(self, band: Sequence[For], copies: Sequence[Positions]) -> bool:
        builder, values = self.builder, self.names.values
        position = [Var(INDEX, loop.counter.name) for loop in band]
        domain = tuple(self.count(loop.start, loop.stop) for loop in band)
        with builder.inside() as block:
            for loop, counter in zip(band, position, strict=True):
                place(self.names, builder, {loop.counter: self.size(loop.start) + Size.of(counter)})
            stores = self.elements(band[-1], copies)
        outputs = [
            ops.Output(ops.INTO, value, Var(values[array].type), values[array], window)
            for array, (index, value) in stores.items()
            for window in [analysis.as_window(index, position)]
        ]
        # An element of a target that all positions read is loaded before the kernel.
        targets, inside = {output.target for output in outputs}, block.region(position, ()).defines
        early = [n for n in block.nodes if targets & n.uses and inside.isdisjoint(n.uses)]
        nodes = [node for node in block.nodes if node not in early]
        kernel = ops.kernel_node(domain, position, nodes, outputs, (), band[-1].location)
        if not outputs or any(node.regions for node in block.nodes):
            return False
        if not all(analysis.updates_in_place(kernel, target) for target in kernel.operands):
            return False

        def run() -> Sequence[Operand]:
            for node in (*early, kernel):
                builder.keep(node)
            return kernel.results

        if early:
            # The index of that element need not be valid if the domain is empty.
            has_work = is_positive(builder, ir.product(domain))
            results: Sequence[Operand] = ops.branch(builder, has_work, run, lambda: kernel.operands)
        else:
            results = run()
        values.update(zip(stores, results, strict=True))
        return True


def is_positive(builder: Builder, size: Size) -> Operand:
    return ops.ufunc(builder, "greater", ops.size(builder, size), Const(0, ir.INT64))
