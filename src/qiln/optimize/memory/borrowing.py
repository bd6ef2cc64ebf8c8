"""Lets a loop that stores single elements to shared arrays update them as it would its own.

Each home that the loop writes becomes a carry, and the others are loaded once, before it. Every
later pass then applies, with vectors and threads. That is right only if no written home overlaps
another, so the loop stays as it was for when the probes say no, and raises any error there:

    for [%n]                                  %fits: bool, %size: i64 = probe<...> %out, %x
      (%i: i64) {                             ...
        %a: f64[%n] = load<...> %x            branch %all_fit
        %0: f64 = view %a[%i]          ->       {
        store<...> %out[%i], %0                   %b: f64[%size] = borrow<...> %out
        yield                                     %a: f64[%n] = load<...> %x
      }                                           %c: f64[%size] = for [%n] %b
                                                    ...
                                                  store<...> %out[$0], %c

The last store finds nothing to copy. Since nothing else holds the carry and no pass moves the
update of one element, each update reaches the home at once, and is there after an error too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from qiln import analysis, ops
from qiln.ir import (
    BOOL,
    INDEX,
    Builder,
    Cloning,
    DType,
    Effect,
    Node,
    Operand,
    Program,
    Region,
    Renaming,
    Size,
    Type,
    Var,
    identity_index,
    variables_in,
)
from qiln.optimize.core import snapshot_loads

_MAX_HOMES = 16
"""Each written one is probed against all the others."""


def borrow_homes(program: Program) -> Program:
    if Effect.WRITES not in program.body.effects:
        return program
    program = snapshot_loads(program, ops.Copy())
    return replace(program, body=_region(program.body))


def _region(region: Region) -> Region:
    builder = Builder()
    for node in region.nodes:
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


def _kind(access: Node) -> tuple[DType, int]:
    """The dtype and the rank that it takes its home to have."""
    if isinstance(access.op, ops.Store):
        return access.operands[1].dtype, len(access.sizes)
    return access.result.dtype, len(access.result.shape)


def _can_borrow(loop: Node) -> bool:
    (body,), written = loop.regions, _written(loop)
    kinds: dict[Operand, tuple[DType, int]] = {}
    borrowed: set[Operand] = set()
    handed_over = set(body.results)
    for node in body.walk():
        op = node.op
        if isinstance(op, ops.Load | ops.Store):
            home, kind = node.operands[0], _kind(node)
            types = (size for result in node.results for size in result.shape)
            is_invariant = loop.uses >= {home, *variables_in(types)}
            # A hoisted scalar could be a size, which the types in the loop would have to follow.
            is_unfit = not kind[1] or (isinstance(op, ops.Store) and node.operands[1].shape)
            if not is_invariant or is_unfit or kinds.setdefault(home, kind) != kind:
                return False
            if home in written:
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
    return borrowed.isdisjoint(handed_over) and len(kinds) <= _MAX_HOMES


def _add_versions(builder: Builder, loop: Node) -> None:
    written, accesses = _written(loop), _accesses(loop, ops.Access)
    homes = list(dict.fromkeys(access.operands[0] for access in accesses))
    tests: list[Operand] = []
    types: dict[Operand, Type] = {}
    for home in homes:
        own = [access for access in accesses if access.operands[0] is home]
        loaded = dict.fromkeys(result.type for access in own for result in access.results)
        fits, type = _probe(builder, own, [h for h in homes if h is not home], home in written)
        pairs = (pair for each in loaded for pair in zip(each.shape, type.shape, strict=True))
        tests.append(fits)
        tests += (ops.ufunc(builder, "equal", *(ops.size(builder, s) for s in p)) for p in pairs)
        types[home] = next(iter(loaded), type)
    selector = reduce(partial(ops.ufunc, builder, "bitwise_and"), tests)

    with builder.inside() as block:
        arrays: dict[Operand, Operand] = {
            home: builder.emit(ops.Borrow(strided=False), [home], types[home]) for home in written
        }
        threading = _Threading(builder, arrays)
        fast = Cloning().node(loop)
        threading.hoist(_accesses(fast, ops.Load))
        threading.nodes([fast])
        for home, array in threading.arrays.items():
            ops.store(builder, home, identity_index(len(array.shape)), array, strided=False)
        arms = [block.region((), fast.results)]
    slow = _in_order(Cloning().node(loop))
    arms.append(Region((), [slow], slow.results))
    builder.keep(Node(ops.Branch(), [selector], loop.results, (), arms, loop.location))


def _probe(
    builder: Builder, accesses: Sequence[Node], others: Sequence[Operand], writes: bool
) -> tuple[Operand, Type]:
    """Whether all these accesses of one home can be done at once, and the type that it has."""
    first = accesses[0]
    dtype, rank = _kind(first)
    strided = all(isinstance(each.op, ops.Access) and each.op.strided for each in accesses)
    operands = [first.operands[0], *others] if writes else first.operands[:1]
    op = ops.Probe(strided, dtype, writes)
    fits, *sizes = builder.emit_several(op, operands, [Type(BOOL), *[INDEX] * rank])
    return fits, Type(dtype, tuple(map(Size.of, sizes)))


def _in_order(node: Node) -> Node:
    """No `prange` in it is to warn that it cannot have threads: those are the other version's."""
    if Effect.WRITES not in node.effects or not node.regions:
        return node
    regions = [Region(r.params, list(map(_in_order, r.nodes)), r.results) for r in node.regions]
    return ops.in_order(node.replace(regions=regions))


class _Threading:
    """Emits nodes with updates for their stores. `arrays` has each written home's value so far."""

    def __init__(self, builder: Builder, arrays: dict[Operand, Operand]) -> None:
        self.builder, self.arrays, self.renaming = builder, arrays, Renaming()
        self.known: set[Operand] = set()
        """The homes whose shape a load states, against which the front end has checked indices."""

    def hoist(self, loads: Sequence[Node]) -> None:
        first: dict[tuple[Operand, Type], Var] = {}
        for load in loads:
            (home,) = load.operands
            self.known.add(home)
            if home in self.arrays:
                continue
            if (home, load.result.type) not in first:
                self.builder.keep(load)
            self.renaming.bind(load.result, first.setdefault((home, load.result.type), load.result))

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
        builder, (home, value) = self.builder, node.operands
        array = self.arrays[home]
        if home not in self.known:
            for size, length in zip(node.sizes, array.shape, strict=True):
                index = ops.Term(builder, ops.size(builder, size))
                inside = index.greater_equal(0).bitwise_and(index.less(index.size(length)))
                ops.check(builder, inside.operand, ops.HOME_CHANGED)
        self.arrays[home] = ops.update(builder, array, node.sizes, value)

    def renewed(self, homes: Sequence[Operand]) -> list[Var]:
        variables = [Var(self.arrays[home].type, getattr(home, "name", "")) for home in homes]
        self.arrays = self.arrays | dict(zip(homes, variables, strict=True))
        return variables

    def control(self, node: Node) -> None:
        """The loop or the branch also carries the homes that it writes."""
        builder, homes, before = self.builder, _written(node), self.arrays
        is_loop, regions = ops.boundary(node).feeds_back, []
        for region in node.regions:
            self.arrays = dict(before)
            with builder.inside() as block:
                params = [*region.params, *(self.renewed(homes) if is_loop else ())]
                self.nodes(region.nodes)
                yields = [*self.renaming.operands(region.results), *(self.arrays[h] for h in homes)]
                regions.append(block.region(params, yields))
        self.arrays = before
        operands = [*self.renaming.operands(node.operands)]
        operands += [before[home] for home in homes if is_loop]
        results = [*node.results, *self.renewed(homes)]
        builder.keep(node.replace(operands=operands, results=results, regions=regions))
