"""Reads a loop without effects into the form of `statements.py`.

Each write becomes a statement, with its own copy of the scalar nodes that feed it. A value gets a
storage instead where that copy would read an element after it may have changed, or would repeat
costly work in an inner loop. Kernels become loops, and branches that write become guards.

Arrays are values, so two storages never overlap, and an array that the nest does not carry never
changes. A nest that reads an old version of an array, or moves one to another carry, is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis import by_age, is_bulky, scalar_cost, updates_in_place
from qiln.analysis.nests.inequalities import is_satisfiable
from qiln.analysis.nests.statements import For, Item, Nest, Statement, Storage, load
from qiln.ir import INDEX, ZERO, Atom, Location, Node, Operand, Region, Shape, Size, Type, Var

_MAX_NODES = 300
_COSTLY = 8
"""The work that is better stored than repeated in an inner loop."""
_WIDER = {"f": ir.FLOAT64, "c": ir.COMPLEX128}


class _Unfit(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unfit


class _Place(NamedTuple):
    """A point of the nest. Each write gives its storage a new stamp."""

    counters: tuple[Var, ...]
    guards: tuple[tuple[Node, bool], ...]
    stamps: Mapping[Operand, object]
    domain: tuple[Size, ...]

    def statement(
        self, array: Var, index: Shape, value: Operand, nodes: tuple[Node, ...], location: Location
    ) -> Statement:
        return Statement(array, index, value, nodes, location, self.guards, self.domain)


class _Value(NamedTuple):
    """A scalar that the nest computes. If it needs a storage, its statement goes in the `slot`."""

    node: Node
    place: _Place
    slot: list[Item]
    cost: int


def read_nest(loop: Node, around: Iterable[Node] = ()) -> Nest | None:
    """None unless the node is a counted loop that only computes, reads and writes elements.

    The bounds of the loops among the nodes `around` it help to tell its accesses apart.
    """
    if loop.effects or sum(1 for _ in loop.body.walk()) > _MAX_NODES:
        return None
    domain: list[Size] = []
    for outer in around:
        if isinstance(outer.op, ops.Loop) and (edge := ops.boundary(outer)).extents:
            counter = Size.of(edge.counter)
            domain += [counter, edge.extents[0].unclamped() - 1 - counter]
    try:
        nest = (reader := _Reader(set(), domain)).nest(loop)
        # A carry that proves never to change keeps no read in its place, so start again.
        return _Reader(reader.idle, domain).nest(loop) if reader.idle else nest
    except _Unfit:
        return None


class _Reader:
    def __init__(self, idle: set[Var], domain: Sequence[Size]) -> None:
        self.idle = idle
        """The parameters of the carries that their loops do not write."""
        self.storages: dict[Var, Storage] = {}
        self.versions: dict[Operand, tuple[Var, object]] = {}
        """The storage of each array value, with the stamp that it has while it holds that value."""
        self.aliases: dict[Operand, tuple[Operand, Shape]] = {}
        self.values: dict[Operand | Atom, _Value] = {}
        self.spills: dict[Var, Node] = {}
        self.formulas: dict[Atom, Size] = {}
        self.extents: dict[Atom, Size] = {}
        self.place = _Place((), (), {}, tuple(domain))
        self.slots: list[list[Item]] = []
        """The items of the body at hand, in groups."""
        self.location = ir.NOWHERE

    def nest(self, loop: Node) -> Nest:
        carried = [self.declare(value.type, value) for value in loop.operands]
        self.loop(loop, carried)
        (root,) = (item for slot in self.slots for item in slot)
        assert isinstance(root, For)
        return Nest(root, self.storages, carried)

    def declare(self, type: Type, initial: Operand | None = None) -> Var:
        array = Var(Type(type.dtype, tuple(map(self.bound, type.shape))))
        self.storages[array] = Storage(initial, self.place.counters)
        return array

    def expanded(self, size: Size) -> Size:
        return size.substitute(self.formulas)

    def bound(self, size: Size) -> Size:
        """An extent, which may depend on counters but not on data."""
        size = self.expanded(size)
        _require(self.values.keys().isdisjoint(size.leaves))
        return size

    def subscripts(self, array: Operand, index: Shape = ()) -> Shape:
        storage = self.storages.get(array) if isinstance(array, Var) else None
        own = (self.expanded(ir.without_factors(size, self.is_needless)) for size in index)
        return (*own, *map(Size.of, storage.private if storage else ()))

    def is_needless(self, factor: Atom, rest: Sequence[Atom]) -> bool:
        """Whether a stretch factor is 0 only if a counter beside it has no value but 0 anyway."""
        assert isinstance(factor, ir.Quotient)
        stretches = [self.expanded(factor.parts[0])]
        extents = (self.extents[atom] for atom in rest if atom in self.extents)
        return any(not is_satisfiable([extent - 2], stretches) for extent in extents)

    def restamp(self, array: Var) -> None:
        self.place = self.place._replace(stamps={**self.place.stamps, array: object()})

    def bind(self, value: Var, array: Var) -> None:
        """The value is what the storage holds now."""
        if value.shape:
            self.versions[value] = array, self.place.stamps.get(array)
        else:
            self.define(load(array, self.subscripts(array), value))

    def storage_of(self, value: Operand) -> Var:
        _require(value in self.versions)
        array, stamp = self.versions[value]
        _require(self.place.stamps.get(array) is stamp)
        return array

    def define(self, node: Node) -> None:
        cost = 0
        if isinstance(node.op, ops.Elementwise):
            inputs = (self.values[use].cost for use in node.uses if use in self.values)
            cost = scalar_cost(node) + sum(inputs)
        self.slots.append(slot := list[Item]())
        self.values.update(dict.fromkeys(node.results, _Value(node, self.place, slot, cost)))

    def is_stale(self, value: _Value, place: _Place) -> bool:
        """Whether it is a load from a storage that may have been written on the way there."""
        array = value.node.operands[0] if isinstance(value.node.op, ops.View) else None
        return array is not None and value.place.stamps.get(array) is not place.stamps.get(array)

    def current_load(self, operand: Operand) -> _Value | None:
        value = self.values.get(operand)
        is_load = value and isinstance(value.node.op, ops.View)
        return value if value and is_load and not self.is_stale(value, self.place) else None

    def slice(self, wanted: Iterable[Operand | Atom], place: _Place) -> tuple[Node, ...]:
        """The nodes that compute these values again at the place."""
        nodes: dict[Node, None] = {}

        def visit(var: Operand | Atom) -> None:
            if (value := self.values.get(var)) is None or value.node in nodes:
                return
            is_repeated = len(value.place.counters) < len(place.counters)
            if self.is_stale(value, place) or (is_repeated and value.cost >= _COSTLY):
                nodes[self.spill(value)] = None
                return
            for use in by_age(value.node.uses):
                visit(use)
            nodes[value.node] = None

        for var in wanted:
            visit(var)
        return tuple(nodes)

    def spill(self, value: _Value) -> Node:
        """Store the value where it is defined, and give the node that loads it."""
        if (var := value.node.result) not in self.spills:
            array, place = Var(var.type), value.place
            self.storages[array] = Storage(None, place.counters)
            index, nodes = self.subscripts(array), self.slice([var], place)
            value.slot.append(place.statement(array, index, var, nodes, self.location))
            self.spills[var] = load(array, index, var)
        return self.spills[var]

    def assign(self, array: Var, index: Shape, value: Operand) -> None:
        index, held = self.subscripts(array, index), self.current_load(value)
        if held and held.node.operands[0] is array and held.node.sizes == index:
            return
        nodes = self.slice([value, *by_age(ir.variables_in(index))], self.place)
        self.slots.append([self.place.statement(array, index, value, nodes, self.location)])
        self.restamp(array)

    def region(self, region: Region) -> None:
        for node in region.nodes:
            self.location = node.location
            self.node(node)

    def node(self, node: Node) -> None:
        op, operands = node.op, node.operands
        if isinstance(op, ops.Loop):
            self.loop(node, self.carry_storages(node))
        elif isinstance(op, ops.Kernel):
            self.kernel(node, op)
        elif isinstance(op, ops.Branch):
            self.branch(node)
        elif isinstance(op, ops.View):
            self.view(node)
        elif isinstance(op, ops.Update):
            _require(not operands[1].shape)
            self.assign(array := self.storage_of(operands[0]), node.sizes, operands[1])
            self.bind(node.result, array)
        elif isinstance(op, ops.Empty):
            _require(node.result.shape)
            self.bind(node.result, self.declare(node.result.type))
        else:
            _require(isinstance(op, ops.Elementwise | ops.SizeOf) and not node.result.shape)
            if isinstance(op, ops.SizeOf):
                node = node.replace(sizes=[self.expanded(node.sizes[0])])
                _require(not is_bulky(node.sizes[0]))
                self.formulas[node.result] = node.sizes[0]
            self.define(node)

    def view(self, node: Node) -> None:
        source, index = node.operands[0], node.sizes
        if source in self.aliases:
            source, window = self.aliases[source]
            index = ir.compose(window, index)
        if isinstance(node.op, ops.Cast) and node.operands[0] in self.versions:
            self.versions[node.result] = self.versions[source]
        elif node.result.shape:
            self.aliases[node.result] = source, index
        else:
            array = self.storage_of(source) if source in self.versions else source
            self.define(load(array, self.subscripts(array, index), node.result))

    def carry_storages(self, loop: Node) -> list[Var]:
        arrays: list[Var] = []
        for value in loop.operands:
            held = self.current_load(value)
            array = held.node.operands[0] if held else None
            # A scalar that comes straight from a carry at this depth goes on in that storage.
            is_near = held and held.place.counters == self.place.counters
            if value.shape:
                array = self.storage_of(value)
            elif not is_near or not isinstance(array, Var) or array.shape or array in arrays:
                self.assign(array := self.declare(value.type), (), value)
            _require(array not in arrays)
            arrays.append(array)
        return arrays

    def enter(self, counter: Var, extent: Size, node: Node) -> tuple[For, list[list[Item]]]:
        """Start the body of a loop or a kernel. Gives the loop, still empty, and the outer body."""
        _require(not self.place.guards)
        self.extents[counter] = extent = self.bound(extent)
        own, start = Var(INDEX, counter.name), self.start_of(counter, extent, node.body)
        outer, self.slots = self.slots, []
        loop, place = For(own, start, start + extent, (), node.location), self.place
        domain = (*place.domain, *loop.constraints)
        self.place = place._replace(counters=(*place.counters, own), domain=domain)
        self.formulas[counter] = Size.of(own) - start
        self.define(Node(ops.SizeOf(), (), [counter], [self.formulas[counter]]))
        if isinstance(node.op, ops.Loop):
            return replace(loop, op=node.op), outer
        return replace(loop, kernel=node), outer

    def leave(self, loop: For, outer: list[list[Item]]) -> None:
        body, self.slots = tuple(item for slot in self.slots for item in slot), outer
        place = self.place
        self.place = place._replace(counters=place.counters[:-1], domain=place.domain[:-2])
        self.slots.append([replace(loop, body=body)])

    def start_of(self, counter: Var, extent: Size, body: Region) -> Size:
        """Recover the start of `range(i, n)`, so that its indices do not mention `i`."""
        for outer in self.place.counters:
            if extent.unclamped().coefficient(outer) == -1:
                sizes = (size for node in body.walk() for size in node.sizes)
                moving = (size for size in sizes if size.coefficient(counter) == 1)
                if any(self.expanded(size).coefficient(outer) == 1 for size in moving):
                    return Size.of(outer)
        return ZERO

    def loop(self, node: Node, arrays: Sequence[Var]) -> None:
        op, edge, before = node.op, ops.boundary(node), self.place.stamps
        assert isinstance(op, ops.Loop)
        _require(not op.conditional and all(c.param.type == c.result.type for c in edge.carries))
        entered = self.enter(edge.counter, edge.extents[0], node)
        for param, array in zip(edge.params, arrays, strict=True):
            if param not in self.idle:
                self.restamp(array)
            self.bind(param, array)
        at_start = self.place.stamps
        self.region(node.body)
        self.yields(arrays, node.body.results)
        self.leave(*entered)
        for carry, array in zip(edge.carries, arrays, strict=True):
            if self.place.stamps.get(array) is at_start.get(array):
                self.idle.add(carry.param)
                self.place = self.place._replace(
                    stamps={**self.place.stamps, array: before.get(array)}
                )
            else:
                self.restamp(array)
            self.bind(carry.result, array)

    def yields(self, arrays: Sequence[Var], values: Sequence[Operand]) -> None:
        for array, value in zip(arrays, values, strict=True):
            if value.shape:
                _require(self.storage_of(value) is array)
            else:
                self.assign(array, (), value)

    def kernel(self, node: Node, op: ops.Kernel) -> None:
        """A kernel that works in place gives the same as its loops, whatever their order."""
        edge, outputs, arrays = ops.boundary(node), list(op.each_output(node)), []
        _require(all(updates_in_place(node, target) for target in node.operands))
        _require(not op.axes or len(edge.indices) == 1)
        _require(
            all(self.aliases[v][0] not in node.operands for v in node.uses & self.aliases.keys())
        )
        for output in outputs:
            if output.target is not None:
                arrays.append(self.storage_of(output.target))
            elif output.kind == ops.NEW:
                arrays.append(self.declare(output.result.type))
            else:
                _require(output.kind in ops.REDUCERS)
                # As in the kernel itself, a sum in single precision runs in double precision.
                dtype = output.result.dtype
                dtype = _WIDER.get(dtype.kind, dtype) if output.kind == "add" else dtype
                arrays.append(self.declare(Type(dtype)))
                self.assign(arrays[-1], (), ops.identity(output.kind, dtype))
        _require(len(set(arrays)) == len(arrays))
        axes = zip(edge.indices, edge.extents, strict=True)
        entered = [self.enter(index, extent, node) for index, extent in axes]
        for array in arrays:
            self.restamp(array)
        # Inside, the targets still go by their old names.
        for output, array in zip(outputs, arrays, strict=True):
            if isinstance(output.target, Var):
                self.bind(output.target, array)
        self.region(node.body)
        position = tuple(map(Size.of, edge.indices))
        for output, array in zip(outputs, arrays, strict=True):
            if output.kind in (ops.NEW, ops.INTO):
                index = ir.compose(output.index, position) if output.target else position
                self.assign(array, index, output.value)
            else:
                self.bind(total := Var(array.type), array)
                term = self.converted(output.value, Var(array.type))
                self.define(Node(ops.Ufunc(output.kind), [total, term], [new := Var(array.type)]))
                self.assign(array, (), new)
        for each in reversed(entered):
            self.leave(*each)
        for output, array in zip(outputs, arrays, strict=True):
            self.restamp(array)
            if array.dtype == output.result.dtype:
                self.bind(output.result, array)
            else:
                self.bind(total := Var(array.type), array)
                self.converted(total, output.result)

    def converted(self, value: Operand, result: Var) -> Operand:
        if value.dtype == result.dtype:
            return value
        self.define(Node(ops.Convert(), [value], [result], location=self.location))
        return result

    def branch(self, node: Node) -> None:
        selector, inside = node.operands[0], [n for arm in node.regions for n in arm.walk()]
        _require(selector.dtype == ir.BOOL)
        is_scalar = not any(r.shape for each in (node, *inside) for r in each.results)
        if is_scalar and not inside:
            for k, result in enumerate(node.results):
                operands = [selector, *(arm.results[k] for arm in node.regions)]
                self.define(Node(ops.Select(), operands, [result], location=node.location))
        elif is_scalar and not any(use.shape for use in node.uses):
            _require(
                all(isinstance(n.op, ops.Elementwise | ops.SizeOf | ops.Branch) for n in inside)
            )
            self.define(node)
        else:
            self.guarded(node)

    def guarded(self, node: Node) -> None:
        self.assign(flag := self.declare(Type(ir.BOOL)), (), node.operands[0])
        test, before = load(flag, self.subscripts(flag), Var(flag.type)), self.place
        arrays: list[Var] = []
        written: set[Operand] = set()
        for arm, truth in zip(node.regions, (True, False), strict=True):
            # Only one arm runs, so the second does not see what the first has written.
            self.place = before._replace(guards=(*before.guards, (test, truth)))
            self.region(arm)
            arrays = arrays or [
                self.storage_of(value) if value.shape else self.declare(value.type)
                for value in arm.results
            ]
            self.yields(arrays, arm.results)
            written.update(a for a, s in self.place.stamps.items() if s is not before.stamps.get(a))
        self.place = before
        for array in self.storages:
            if array in written:
                self.restamp(array)
        for result, array in zip(node.results, arrays, strict=True):
            self.bind(result, array)
