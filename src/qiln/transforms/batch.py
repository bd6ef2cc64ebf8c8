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

A collective becomes a sum or a view of the whole batch, so it must not end up in such a loop.
`lockstep.py` moves it out of the paths that differ.
"""

from __future__ import annotations

from collections.abc import Sequence

from qiln import ir, ops
from qiln.analysis import by_age, positions_in
from qiln.ir import INT64, Builder, Const, Effect, Node, Operand, Region, Shape, Size, Var
from qiln.transforms.lockstep import collectives, converged, refuse_collective
from qiln.transforms.stacked_loops import stack

_IN_ORDER = Effect.QUANTUM | Effect.IMPURE | Effect.WRITES
"""With any of these effects, the elements of the batch must run one after another."""
_UNBATCHED = (
    "it is among code that runs for one element at a time, such as a recursion, a circuit, a use "
    "of Python's objects, or arrays whose sizes differ between the elements"
)


class _Ragged(Exception):
    """A region cannot yield whole batches, so the node that holds it must run in a loop."""


def map_over(builder: Builder, count: Size, body: Region) -> list[Operand]:
    """What the body yields for each value of its one parameter, stacked."""
    loop = Node(ops.Loop(), (), (), [count], [body], builder.here())
    counter = ops.boundary(loop).counter
    shared = collectives(body.nodes, counter)
    if shared:  # Calls into Python then take turns one by one, and not element by element.
        is_batched = not any(isinstance(node.op, ops.Store) for node in body.walk())
        is_batched &= Effect.QUANTUM not in body.effects
    else:
        is_batched = not _has_order(body.nodes)
    if is_batched:
        scratch = Builder(builder.here())
        batching = _Batching(scratch, count, counter, bool(shared))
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
    if shared:
        refuse_collective(shared[0], _UNBATCHED)
    return stack(builder, loop)


def _has_order(nodes: Sequence[Node]) -> bool:
    has_effects = any(node.effects & _IN_ORDER for node in nodes if node.effects)
    return has_effects or any(map(_must_run_in_order, ir.walk(nodes)))


def _must_run_in_order(node: Node) -> bool:
    """Whether it is a call into Python for the sake of its effect, such as a print or a seed."""
    return isinstance(node.op, ops.Host) and (not node.results or node.op.label == "seed")


def _mentions(variables: Sequence[Operand], sizes: set[Var]) -> bool:
    """Whether the shape of any of the variables mentions one of these integers."""
    return any(not sizes.isdisjoint(ir.variables_in(var.shape)) for var in variables)


class _Batching:
    """Emits nodes for the whole batch, with the interface `ops.Batch` that the rules use."""

    def __init__(self, builder: Builder, size: Size, counter: Var, communicates: bool) -> None:
        self.builder, self.size, self.counter = builder, size, counter
        self.communicates = communicates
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
            node = region.nodes[start]
            self.builder.location = node.location
            if self.has_collectives(node) and (new := converged(node, self.counter, self.varying)):
                nodes = [*region.nodes[:start], *new, *region.nodes[start + 1 :]]
                region = Region(region.params, nodes, region.results)
            else:
                start = start + 1 if self.node(node) else self.run_in_loop(region, start)

    def has_collectives(self, *nodes: Node) -> bool:
        return self.communicates and bool(collectives(nodes, self.counter))

    def node(self, node: Node) -> bool:
        """Emit the node for the whole batch, if that can be done."""
        op, is_shared = node.op, self.has_collectives(node)
        if self.communicates and not is_shared and _has_order([node]):
            return False
        if self.varying.isdisjoint(node.uses):
            self.builder.keep(node)
            return True
        if _mentions(node.results, self.varying):
            return False
        if is_shared and isinstance(op, ops.Collective):
            whole = self.stacked(node.operands[0])
            value = whole if op.gathers else ops.reduce(self.builder, "add", whole, [0])
            ops.define(self.builder, node.result, value)
            return True
        if is_shared and isinstance(op, ops.Custom | ops.CustomLinear):
            self.custom(node)
            return True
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

    def custom(self, node: Node) -> None:
        """Batch a function with a custom derivative, or its backward rule. All results vary."""
        builder, is_linear, regions = self.builder, isinstance(node.op, ops.CustomLinear), []
        operands = self.passed(node.operands, self.among(node.operands))
        tangents = self.among(list(filter(ir.is_inexact, node.operands)))
        for region in node.regions:
            with builder.inside() as block:
                every = set(range(len(region.params)))
                params = self.with_batch_axis(
                    region.params, every if is_linear else every & tangents
                )
                self.nodes(region)
                yields = list(map(self.stacked, region.results))
                # An operand that all elements share gets the sum of their cotangents.
                for k in sorted(set(range(len(yields))) - tangents) if is_linear else ():
                    yields[k] = ops.reduce(builder, "add", yields[k], [0])
                regions.append(block.region(params, yields))
        results = self.with_batch_axis(node.results, set(range(len(node.results))))
        builder.keep(node.replace(operands=operands, results=results, regions=regions))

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
        if (copies_in_loop and not self.communicates) or not ragged.isdisjoint(passed_on):
            raise _Ragged
        if self.has_collectives(*nodes[start:stop]):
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
