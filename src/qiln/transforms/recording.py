"""The known part of a split: the nodes without the linear ones, saving what those will need.

The outermost loop or recursion makes the tables of all the regions in it, and they pass through
each as carries. A counted loop reserves its rows before it starts. Anything else doubles a table
when it is full.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qiln import ops
from qiln.analysis import picked
from qiln.ir import (
    INDEX,
    INT64,
    ONE,
    Builder,
    Const,
    Node,
    Operand,
    Region,
    Size,
    Type,
    Var,
    identity_index,
    product,
    size_of,
)
from qiln.transforms.residuals import Frame, Store, heap_index

_NONE = Const(0, INT64)


@dataclass
class Site:
    """What the linear form of a loop, a branch or a call must learn from the known one."""

    row: Var
    """The first row that its region filled."""
    count: Var | None = None
    rows: Store | None = None
    """The row of each iteration, where they do not follow one another."""


class _Function(NamedTuple):
    entering: list[int]
    leaving: list[int]
    stores: list[Store]
    frame: Frame | None


class Recorder:
    def __init__(
        self, linear: set[Var], frames: Mapping[Region, Frame], sites: Mapping[Node, Site]
    ) -> None:
        self.linear, self.frames, self.sites = linear, frames, sites
        self.builder = Builder()
        self.functions: dict[int, _Function] = {}
        self.state: dict[Store, ops.Growing] = {}

    # The stores

    def stores(self, node: Node) -> list[Store]:
        """Those that change while the node runs."""

        def inside(node: Node) -> Iterator[Store]:
            for region in filter(self.frames.__contains__, node.regions):
                yield from self.frames[region].stores
                for inner in region.nodes:
                    yield from inside(inner)

        called = (
            self.functions[k].stores for k in sorted(ops.outer_calls(node)) if k in self.functions
        )
        return list(dict.fromkeys([*inside(node), *(store for each in called for store in each)]))

    def start(self, store: Store) -> None:
        rows = [Type(array.dtype, array.shape[1:]) for array in store.arrays]
        self.state[store] = ops.Growing.start(self.builder, rows)

    def finish(self, store: Store) -> None:
        pairs = zip([store.capacity, *store.arrays], self.state.pop(store).values[1:], strict=True)
        for var, value in pairs:
            ops.define(self.builder, var, value)

    def carried(self, stores: Sequence[Store]) -> list[Operand]:
        return [value for store in stores for value in self.state[store].values]

    def renewed(self, stores: Sequence[Store]) -> list[Var]:
        found = []
        for store in stores:
            self.state[store], variables = self.state[store].renewed()
            found += variables
        return found

    def reserve(self, store: Store, amount: Size) -> Operand:
        """Make room for more rows, and give the first of them."""
        before = self.state[store]
        self.state[store] = before.extended(self.builder, amount)
        return before.used

    def put(self, store: Store, number: int, index: Sequence[Size], value: Operand) -> None:
        self.state[store] = self.state[store].written(self.builder, number, tuple(index), value)

    def save(self, frame: Frame, row: Size, variables: Sequence[Var]) -> None:
        for var in variables:
            if var in frame.heaps:
                heap, start = frame.heaps[var]
                ops.define(self.builder, start, self.reserve(heap, product(var.shape)))
                self.put(heap, 0, heap_index(Size.of(start), var.shape), var)
                var = start
            if var in frame.columns:
                self.put(
                    frame.table, frame.columns[var], (row, *identity_index(len(var.shape))), var
                )

    # The nodes

    def known(self, variables: Sequence[Var]) -> list[int]:
        return [k for k, var in enumerate(variables) if var not in self.linear]

    def nodes(self, region: Region, row: Size | None) -> None:
        """Each value is saved as soon as it exists, before anything can overwrite it."""
        frame = None if row is None else self.frames[region]
        if frame and row is not None:
            later = {result for node in region.nodes for result in node.results}
            later.update(v for node in region.nodes for v in _variables(self.sites.get(node)))
            later.update(start for _, start in frame.heaps.values())
            self.save(frame, row, [v for v in (*frame.columns, *frame.heaps) if v not in later])
        for node in region.nodes:
            self.builder.location = node.location
            self.node(node)
            if frame and row is not None:
                self.save(frame, row, [*node.results, *_variables(self.sites.get(node))])

    def first_row(self, region: Region) -> Operand | None:
        """Reserve a row for one run of the region, if it saves anything."""
        frame = self.frames.get(region)
        return self.reserve(frame.table, ONE) if frame and frame.columns else None

    def node(self, node: Node) -> None:
        is_mixed = not (self.linear.isdisjoint(node.uses) and self.linear.isdisjoint(node.results))
        calls = bool(self.functions) and not ops.outer_calls(node).isdisjoint(self.functions)
        if not (is_mixed or calls):
            self.builder.keep(node)
        elif isinstance(node.op, ops.Branch):
            self.branch(node)
        elif isinstance(node.op, ops.ControlFlow):
            stores = self.stores(node)
            own = [store for store in stores if store not in self.state]
            for store in own:
                self.start(store)
            (self.loop if isinstance(node.op, ops.Loop) else self.call)(node, stores)
            for store in own:
                self.finish(store)

    def branch(self, node: Node) -> None:
        builder, site, positions = self.builder, self.sites.get(node), self.known(node.results)
        stores = [store for store in self.stores(node) if store in self.state]
        frames = filter(None, map(self.frames.get, node.regions))
        exports = [(f.region, v, *export) for f in frames for v, export in f.exports.items()]
        before, arms = self.state, []
        for arm in node.regions:
            self.state = dict(before)
            with builder.inside() as block:
                row = self.first_row(arm)
                self.nodes(arm, None if row is None else size_of(row))
                yields = [*picked(arm.results, positions), *self.carried(stores)]
                for region, var, carries, _ in exports:
                    yields += carries.pack(builder, [var if region is arm else None])
                arms.append(block.region((), [*yields, *[row or _NONE] * bool(site)]))
        self.state = before
        results = [*(node.results[k] for k in positions), *self.renewed(stores)]
        results += [var for *_, variables in exports for var in variables]
        builder.keep(node.replace(results=[*results, *([site.row] if site else [])], regions=arms))

    def loop(self, node: Node, stores: list[Store]) -> None:
        builder, site, edge = self.builder, self.sites.get(node), ops.boundary(node)
        body, counter, carries = node.body, edge.counter, edge.params
        positions, frame = self.known(carries), self.frames.get(body)
        saves, grows = bool(frame and frame.columns), site is not None and site.count is not None
        if site and frame and saves:
            used = self.state[frame.table].used
            ops.define(
                builder,
                site.row,
                used if grows else self.reserve(frame.table, node.sizes[0].clamped()),
            )
        if site and site.rows:
            self.start(site.rows)
            stores = [*stores, site.rows]
        initial = [*picked(node.operands, positions), *self.carried(stores), *[_NONE] * grows]
        with builder.inside() as block:
            params = [counter, *(carries[k] for k in positions), *self.renewed(stores)]
            params += [Var(INDEX, "count")] * grows
            row = None
            if site and saves:
                fresh = self.first_row(body) if grows else None
                row = size_of(fresh) if fresh else Size.of(site.row) + Size.of(counter)
                if site.rows and fresh:
                    self.put(site.rows, 0, [size_of(self.reserve(site.rows, ONE))], fresh)
            self.nodes(body, row)
            yields = [*picked(body.results, positions), *self.carried(stores)]
            yields += [ops.size(builder, Size.of(counter) + 1)] if grows else []
            region = block.region(params, yields)
        results = [*(node.results[k] for k in positions), *self.renewed(stores)]
        results += [site.count] if site and site.count else []
        if any(frame is None or store is not frame.table for store in stores):
            node = ops.in_order(node)  # Each iteration takes the next free rows of the others.
        builder.keep(node.replace(operands=initial, results=results, regions=[region]))
        if site and site.rows:
            self.finish(site.rows)

    def call(self, node: Node, stores: list[Store]) -> None:
        assert isinstance(node.op, ops.Call)
        builder, label, site = self.builder, node.op.label, self.sites.get(node)
        for body in node.regions:
            positions = self.known(body.params), self.known(node.results)
            self.functions[label] = _Function(*positions, stores, self.frames.get(body))
        entering, leaving, stores, frame = self.functions[label]
        if site:
            saves = frame is not None and frame.table in stores
            ops.define(
                builder, site.row, self.state[frame.table].used if frame and saves else _NONE
            )
        operands, regions = [*picked(node.operands, entering), *self.carried(stores)], []
        for body in node.regions:
            with builder.inside() as block:
                params = [*(body.params[k] for k in entering), *self.renewed(stores)]
                row = self.first_row(body)
                self.nodes(body, None if row is None else size_of(row))
                regions.append(
                    block.region(params, [*picked(body.results, leaving), *self.carried(stores)])
                )
            del self.functions[label]
        results = [*(node.results[k] for k in leaving), *self.renewed(stores)]
        builder.keep(node.replace(operands=operands, results=results, regions=regions))


def _variables(site: Site | None) -> list[Var]:
    if site is None:
        return []
    rows = [site.rows.capacity, *site.rows.arrays] if site.rows else []
    return [site.row, *([site.count] if site.count else []), *rows]
