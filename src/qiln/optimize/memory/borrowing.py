"""Lets a loop that stores single elements to shared arrays update them as it would its own.

A shared array is an ndarray that Python can see too. Each one that the loop writes becomes a carry,
and the others are loaded once, before it. Every later pass then applies, with vectors and threads.
That is right only if no written array overlaps another, which `probe` tests at run time. The loop
stays as it was for when a test fails, and raises any error there:

    for [%n]                                  %fits: bool, %size: i64 = probe<...> %out, %x
      (%i: i64) {                             ...
        %a: f64[%n] = load<...> %x            branch %all_fit
        %0: f64 = view %a[%i]          ->       {
        store<...> %out[%i], %0                   %b: f64[%size] = borrow<...> %out
        yield                                     %a: f64[%n] = load<...> %x
      }                                           %c: f64[%size] = for [%n] %b
                                                    ...
                                                  store<...> %out[$0], %c

The last store finds nothing to copy. Nothing else holds the carry, and no pass moves the update of
one element. So each update reaches Python's memory at once, and is there after an error too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from qiln import analysis, ir, ops
from qiln.ir import Builder, Cloning, DType, Effect, Node, Operand, Program, Region, Type, Var
from qiln.optimize.core import snapshot_loads

_MAX_ARRAYS = 16
"""Each written one is probed against all the others."""


def borrow_shared_arrays(program: Program) -> Program:
    if Effect.WRITES not in program.body.effects:
        return program
    program = snapshot_loads(program, ops.Copy())
    return replace(program, body=_region(program.body))


def _region(region: Region) -> Region:
    builder = Builder()
    for node in region.nodes:
        # A branch that this pass has made has an arm that starts with a `borrow`.
        is_done = any(isinstance(n.op, ops.Borrow) for r in node.regions for n in r.nodes[:1])
        if not node.regions or Effect.WRITES not in node.effects or is_done:
            builder.keep(node)
        elif isinstance(node.op, ops.Loop) and _can_borrow(node):
            builder.location = node.location
            _add_versions(builder, node)
        else:
            builder.keep(node.replace(regions=list(map(_region, node.regions))))
    return builder.block.region(region.params, region.results)


def _accesses(node: Node, kind: type[ops.Access]) -> list[Node]:
    return [inner for r in node.regions for inner in r.walk() if isinstance(inner.op, kind)]


def _written(node: Node) -> list[Operand]:
    return list(dict.fromkeys(store.operands[0] for store in _accesses(node, ops.Store)))


def _dtype_and_rank(access: Node) -> tuple[DType, int]:
    """What an access takes its shared array to be."""
    if isinstance(access.op, ops.Store):
        return access.operands[1].dtype, len(access.sizes)
    return access.result.dtype, len(access.result.shape)


def _can_borrow(loop: Node) -> bool:
    body, written = loop.body, _written(loop)
    kinds: dict[Operand, tuple[DType, int]] = {}
    borrowed: set[Operand] = set()
    handed_over = set(body.results)
    for node in body.walk():
        op = node.op
        if isinstance(op, ops.Load | ops.Store):
            shared, (dtype, rank) = node.operands[0], _dtype_and_rank(node)
            is_consistent = kinds.setdefault(shared, (dtype, rank)) == (dtype, rank)
            # A hoisted scalar could be a size, which the types in the loop would have to follow.
            is_unfit = not rank or (isinstance(op, ops.Store) and node.operands[1].shape)
            # The object and the sizes of a load must come from outside the loop.
            needed = node.uses if isinstance(op, ops.Load) else {shared}
            if is_unfit or not is_consistent or not needed <= loop.uses:
                return False
            if shared in written:
                if op.strided:
                    return False
                borrowed.update(node.results)
        elif isinstance(op, ops.Host | ops.Call | ops.Access):
            return False
        elif analysis.is_alias(node) and node.operands[0] in borrowed:
            borrowed.add(node.result)
        elif node.regions:
            if not isinstance(op, ops.Loop | ops.Branch):
                return False
            handed_over.update(value for value, _ in op.boundary(node).crossings())
    # A second reference to the carry would make the next update go to a copy.
    return borrowed.isdisjoint(handed_over) and len(kinds) <= _MAX_ARRAYS


def _add_versions(builder: Builder, loop: Node) -> None:
    """Emit the probes, and a branch between the borrowing loop and the original one."""
    written, accesses = _written(loop), _accesses(loop, ops.Access)
    objects = list(dict.fromkeys(access.operands[0] for access in accesses))
    tests: list[Operand] = []
    types: dict[Operand, Type] = {}
    for shared in objects:
        own = [access for access in accesses if access.operands[0] is shared]
        loaded = dict.fromkeys(result.type for access in own for result in access.results)
        others = [other for other in objects if other is not shared]
        fits, type = _probe(builder, own, others, shared in written)
        # Each load states a shape, which the array must really have.
        pairs = (pair for each in loaded for pair in zip(each.shape, type.shape, strict=True))
        tests.append(fits)
        tests += (ops.ufunc(builder, "equal", *(ops.size(builder, s) for s in p)) for p in pairs)
        types[shared] = next(iter(loaded), type)
    selector = reduce(partial(ops.ufunc, builder, "bitwise_and"), tests)

    with builder.inside() as block:
        borrow = ops.Borrow(strided=False)
        carrying = _Carrying(builder, {s: builder.emit(borrow, [s], types[s]) for s in written})
        fast = Cloning().node(loop)
        carrying.hoist(_accesses(fast, ops.Load))
        carrying.nodes([fast])
        for shared, array in carrying.arrays.items():
            ops.store(builder, shared, ir.identity_index(len(array.shape)), array, strided=False)
        arms = [block.region((), fast.results)]
    slow = _in_order(Cloning().node(loop))
    arms.append(Region((), [slow], slow.results))
    builder.keep(Node(ops.Branch(), [selector], loop.results, (), arms, loop.location))


def _probe(
    builder: Builder, accesses: Sequence[Node], others: Sequence[Operand], writes: bool
) -> tuple[Operand, Type]:
    """Emit the test that one shared array suits all of its accesses. Also gives its type."""
    first = accesses[0]
    dtype, rank = _dtype_and_rank(first)
    strided = all(isinstance(each.op, ops.Access) and each.op.strided for each in accesses)
    operands = [first.operands[0], *others] if writes else first.operands[:1]
    op = ops.Probe(strided, dtype, writes)
    fits, *sizes = builder.emit_several(op, operands, [Type(ir.BOOL), *[ir.INDEX] * rank])
    return fits, Type(dtype, tuple(map(ir.Size.of, sizes)))


def _in_order(node: Node) -> Node:
    """Drop `prange` from the slow version, which would otherwise warn that it has no threads."""
    if Effect.WRITES not in node.effects or not node.regions:
        return node
    regions = [Region(r.params, list(map(_in_order, r.nodes)), r.results) for r in node.regions]
    return ops.in_order(node.replace(regions=regions))


class _Carrying:
    """Emits nodes with updates in place of stores. `arrays` has the current value of each."""

    def __init__(self, builder: Builder, arrays: dict[Operand, Operand]) -> None:
        self.builder, self.arrays, self.renaming = builder, arrays, ir.Renaming()
        self.loaded: set[Operand] = set()
        """A load states a shape, so the front end has checked the indices into these arrays."""

    def hoist(self, loads: Sequence[Node]) -> None:
        """Emit the loads of the arrays that are only read, once for each array and type."""
        first: dict[tuple[Operand, Type], Var] = {}
        for load in loads:
            (shared,) = load.operands
            self.loaded.add(shared)
            if shared in self.arrays:
                continue
            array = first.setdefault((shared, load.result.type), load.result)
            if array is load.result:
                self.builder.keep(load)
            self.renaming.bind(load.result, array)

    def nodes(self, nodes: Sequence[Node]) -> None:
        builder = self.builder
        for node in nodes:
            builder.location = node.location
            if isinstance(node.op, ops.Store):
                self.store(self.renaming.node(node))
            elif isinstance(node.op, ops.Load):
                if (array := self.arrays.get(node.operands[0])) is not None:
                    self.renaming.bind(node.result, ops.cast(builder, array, node.result.shape))
            elif node.effects & (Effect.READS | Effect.WRITES):
                self.control(node)
            else:
                builder.keep(self.renaming.node(node))

    def store(self, node: Node) -> None:
        builder, (shared, value) = self.builder, node.operands
        array = self.arrays[shared]
        if shared not in self.loaded:
            # A store checks its index, and an update does not.
            for size, length in zip(node.sizes, array.shape, strict=True):
                index = ops.Term(builder, ops.size(builder, size))
                inside = index.greater_equal(0).bitwise_and(index.less(index.size(length)))
                ops.check(builder, inside.operand, ops.SHARED_ARRAY_CHANGED)
        self.arrays[shared] = ops.update(builder, array, node.sizes, value)

    def renewed(self, objects: Sequence[Operand]) -> list[Var]:
        variables = [Var(self.arrays[each].type, getattr(each, "name", "")) for each in objects]
        self.arrays = self.arrays | dict(zip(objects, variables, strict=True))
        return variables

    def control(self, node: Node) -> None:
        """Make a loop or a branch pass on the arrays that it writes."""
        builder, objects, before = self.builder, _written(node), self.arrays
        is_loop, regions = ops.boundary(node).feeds_back, []
        for region in node.regions:
            self.arrays = dict(before)
            with builder.inside() as block:
                params = [*region.params, *(self.renewed(objects) if is_loop else ())]
                self.nodes(region.nodes)
                finals = [self.arrays[shared] for shared in objects]
            regions.append(block.region(params, [*self.renaming.operands(region.results), *finals]))
        self.arrays = before
        operands = [*self.renaming.operands(node.operands)]
        operands += [before[shared] for shared in objects if is_loop]
        results = [*node.results, *self.renewed(objects)]
        builder.keep(node.replace(operands=operands, results=results, regions=regions))
