"""Turns a loop whose iterations are independent into ops on the whole batch.

    (%i: i64) {
      %row: f64[%m] = view %x[%i, $0]
      %s: f64 = reduce<function='add', axes=(0,)> %row
      yield %s
    }

becomes

    %0: f64[%n, %m] = view %x[$0, $1]
    %1: f64[%n] = reduce<function='add', axes=(1,)> %0

What does not depend on the counter runs once. A loop or a branch is kept if the whole batch takes
the same path through it. Otherwise it runs in a loop over the batch, so a path that an element does
not take has no effects, raises nothing and leaks no NaN. Such a loop also runs the ops that have no
batching rule, and the nodes that handle *ragged* values: Python objects, and arrays whose sizes
differ across the batch.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ir, ops
from qiln.analysis import by_age, positions_in
from qiln.ir import INT64, Builder, Const, Effect, Node, Operand, Region, Shape, Size, Var
from qiln.transforms.stacked_loops import stack

_IN_ORDER = Effect.QUANTUM | Effect.IMPURE | Effect.WRITES
"""With any of these effects, the elements of the batch must run one after another."""


class _Ragged(Exception):
    """A region cannot yield whole batches, so the node that holds it must run in a loop."""


def map_over(builder: Builder, count: Size, body: Region) -> list[Operand]:
    """What the body yields for each value of its one parameter, stacked."""
    loop = Node(ops.Loop(), (), (), [count], [body], builder.here())
    if not body.effects & _IN_ORDER and not any(map(_must_run_in_order, body.walk())):
        scratch = Builder(builder.here())
        batching = _Batching(scratch, count, ops.boundary(loop).counter)
        try:
            batching.nodes(body)
        except _Ragged:
            pass
        else:
            # Only now do the nodes go to the real builder, so a failed attempt leaves none behind.
            results = [batching.stacked(result) for result in body.results]
            for node in scratch.block.nodes:
                builder.keep(node)
            return results
    return stack(builder, loop)


def _must_run_in_order(node: Node) -> bool:
    """Whether it is a call into Python for the sake of its effect, such as a print or a seed."""
    return isinstance(node.op, ops.Host) and (not node.results or node.op.label == "seed")


def _mentions(variables: Sequence[Operand], sizes: set[Var]) -> bool:
    """Whether the shape of any of the variables mentions one of these integers."""
    return any(not sizes.isdisjoint(ir.variables_in(var.shape)) for var in variables)


class _Batching:
    """Emits nodes for the whole batch, with the interface `ops.Batch` that the rules use."""

    def __init__(self, builder: Builder, size: Size, counter: Var) -> None:
        self.builder, self.size, self.counter = builder, size, counter
        self.batched: dict[Operand, Operand] = {}
        self.varying = {counter}
        """The values that differ across the batch: the counter, and those in `batched`."""
        self.loop_depth = 0
        self.batched_carries: dict[Node, set[int]] = {}
        """The carries of each loop that an earlier attempt found to be batched."""

    def is_batched(self, operand: Operand) -> bool:
        return operand in self.varying

    def bind(self, var: Var, value: Operand) -> None:
        self.batched[var] = value
        self.varying.add(var)

    def stacked(self, operand: Operand, shape: Shape | None = None) -> Operand:
        builder, window = self.builder, (self.size, *(operand.shape if shape is None else shape))
        index = ir.identity_index(1 + len(operand.shape))
        if operand is self.counter:
            return ops.size(builder, index[0], window)
        if operand in self.varying:
            return ops.view(builder, self.batched[operand], index, window)
        if operand.shape:
            return ops.view(builder, operand, index[1:], window)
        return ops.full(builder, operand, window)

    def index(
        self, index: Shape, window: Shape, indices: Sequence[Operand]
    ) -> tuple[Shape, list[Operand]]:
        # The counter becomes the new first axis, and any other varying integer an index array.
        gathered = by_age(self.varying.intersection(ir.variables_in(index)) - {self.counter})
        axes: dict[ir.Atom, Size] = {self.counter: Size.of(ir.axis(0))}
        for k, var in enumerate(gathered, 1 + len(window) + len(indices)):
            axes[var] = Size.of(ir.axis(k))
        moved = tuple(size.substitute(axes) for size in ir.shifted(index, 1))
        return moved, [self.stacked(operand, window) for operand in (*indices, *gathered)]

    def write(
        self, base: Operand, index: Shape, value: Operand, indices: Sequence[Operand]
    ) -> Operand:
        if indices or not ir.is_affine(index):
            return ops.scatter(self.builder, base, index, value, indices)
        return ops.update(self.builder, base, index, value)

    def evaluate(self, size: Size, window: Shape) -> Operand:
        builder = self.builder
        if self.varying.intersection(size.leaves) <= {self.counter}:
            (moved,), _ = self.index((size,), window, ())
            return ops.size(builder, moved, (self.size, *window))
        # The size mentions batched integers, so its polynomial is computed with array ops.
        if isinstance(size.atom, Var):
            return self.stacked(size.atom, window)
        if isinstance(size.atom, ir.Compound):
            parts = [self.evaluate(part, window) for part in size.atom.parts]
            if isinstance(size.atom, ir.Clamp):
                return ops.ufunc(builder, "maximum", parts[0], Const(0, INT64))
            return ops.ufunc(builder, "floor_divide", *parts)
        total: Operand = Const(0, INT64)
        for monomial, coefficient in size.terms:
            term = ops.size(builder, Size.of(coefficient))
            for atom in monomial:
                term = ops.ufunc(builder, "multiply", term, self.evaluate(Size.of(atom), window))
            total = ops.ufunc(builder, "add", total, term)
        return total

    def nodes(self, region: Region) -> None:
        start = 0
        while start < len(region.nodes):
            self.builder.location = region.nodes[start].location
            start = start + 1 if self.node(region.nodes[start]) else self.run_in_loop(region, start)

    def node(self, node: Node) -> bool:
        """Emit the node for the whole batch, if that can be done."""
        op = node.op
        if self.varying.isdisjoint(node.uses):
            self.builder.keep(node)
            return True
        if _mentions(node.results, self.varying):
            return False
        if isinstance(op, ops.Batchable):
            self.bind(node.result, op.batch(self, node))
            return True
        if not isinstance(op, ops.Branch | ops.Loop) or self.among(op.boundary(node).steering):
            return False
        before = set(self.varying), self.loop_depth
        try:
            (self.branch if isinstance(op, ops.Branch) else self.loop)(node)
        except _Ragged:
            self.varying, self.loop_depth = before
            return False
        return True

    def with_batch_axis(self, variables: Sequence[Var], positions: set[int]) -> list[Var]:
        """Parameters or results, with new, batched variables at these positions."""
        if _mentions(variables, {variables[k] for k in positions}):
            raise _Ragged
        found = list(variables)
        for k in positions:
            found[k] = Var(ir.Type(found[k].dtype, (self.size, *found[k].shape)), found[k].name)
            self.bind(variables[k], found[k])
        return found

    def passed(self, values: Sequence[Operand], positions: set[int]) -> list[Operand]:
        """What to pass or yield for the variables that `with_batch_axis` gives."""
        return [self.stacked(value) if k in positions else value for k, value in enumerate(values)]

    def among(self, values: Sequence[Operand]) -> set[int]:
        return set(positions_in(values, self.varying))

    def branch(self, node: Node) -> None:
        blocks, arms = [], []
        for arm in node.regions:
            with self.builder.inside() as block:
                self.nodes(arm)
            blocks.append(block)
        # A result is batched if any arm batches it, so the arms are finished only now.
        positions = set[int]().union(*(self.among(arm.results) for arm in node.regions))
        results = self.with_batch_axis(node.results, positions)
        for block, arm in zip(blocks, node.regions, strict=True):
            with self.builder.inside(block):
                arms.append(block.region((), self.passed(arm.results, positions)))
        self.builder.keep(node.replace(results=results, regions=arms))

    def loop(self, node: Node) -> None:
        body, edge, outer = node.body, ops.boundary(node), set(self.varying)
        positions = self.batched_carries.setdefault(node, set())
        positions |= self.among(edge.inputs)
        self.loop_depth += 1
        # A carry is batched if it starts so or becomes so. Emit the body until no more of them do.
        while True:
            if any(edge.params[k] in edge.controls for k in positions):
                raise _Ragged
            self.varying = set(outer)
            with self.builder.inside() as block:
                params = [edge.counter, *self.with_batch_axis(edge.params, positions)]
                self.nodes(body)
                if self.among(body.results) <= positions:
                    region = block.region(params, self.passed(body.results, positions))
                    break
            positions |= self.among(body.results)
        self.loop_depth -= 1
        initial = self.passed(edge.inputs, positions)
        results = self.with_batch_axis(node.results, positions)
        if not all(node.results[k].shape for k in positions):
            node = ops.in_order(node)  # A total is now an array that every iteration writes.
        self.builder.keep(node.replace(operands=initial, results=results, regions=[region]))

    def run_in_loop(self, region: Region, start: int) -> int:
        """Run the node at `start` in a loop over the batch, and give the position to go on from."""
        nodes, stop, last = region.nodes, start, start + 1
        defined: set[Var] = set()
        ragged: set[Var] = set()
        # A ragged value cannot be stacked, so the loop takes in every node up to its last use.
        while stop < last:
            fresh = [result for node in nodes[stop:last] for result in node.results]
            defined.update(fresh)
            ragged.update(var for var in fresh if _mentions([var], defined | self.varying))
            ragged.update(filter(ir.is_object, fresh))
            stop = last
            for k, node in enumerate(nodes[stop:], stop):
                if not ragged.isdisjoint(node.uses) or _mentions(node.results, defined):
                    last = k + 1
        later = Region((), nodes[stop:], region.results).uses
        passed_on = by_age(defined & later)
        # In a loop, copying out every element's array would make each write cost the whole array.
        copies_in_loop = self.loop_depth and any(var.shape for var in passed_on)
        if copies_in_loop or not ragged.isdisjoint(passed_on):
            raise _Ragged
        span, counter = Region((), nodes[start:stop], passed_on), Var(self.counter.type, "i")
        cloning = ir.Cloning([self.counter], [counter])
        with self.builder.inside() as block:
            for var in by_age((span.uses & self.varying) - {self.counter}):
                index = (Size.of(counter), *ir.identity_index(len(var.shape)))
                cloning.bind(var, ops.view(self.builder, self.batched[var], index, var.shape))
            body = block.region([counter], cloning.inline(self.builder, span))
        loop = Node(ops.Loop(), (), (), [self.size], [body], self.builder.here())
        for var, value in zip(passed_on, stack(self.builder, loop), strict=True):
            self.bind(var, value)
        return stop
