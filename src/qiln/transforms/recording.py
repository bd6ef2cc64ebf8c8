"""Builds the known part of a split: the nodes without the linear ones, saving the residuals.

The outermost loop or recursion makes the tables of all the regions in it, and each loop, branch and
call in between passes them on. A counted loop reserves its rows before it starts. Anything else
takes one row at a time, and doubles a table when it is full. `split.py` has an example.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qiln import ir, ops
from qiln.analysis import calls_any, picked
from qiln.ir import INDEX, ONE, Builder, Node, Operand, Region, Size, Type, Var, size_of
from qiln.transforms.residuals import Frame, Table, heap_index

_ZERO = ir.Const(0, ir.INT64)


@dataclass
class Site:
    """What the linear form of a loop, a branch or a call must learn from the known one."""

    row: Var
    """The first row that its region filled."""
    count: Var | None = None
    """How many iterations a `while` loop made."""
    rows: Table | None = None
    """The row of each iteration, where they do not follow one another."""

    @property
    def variables(self) -> list[Var]:
        found = [self.row, self.count] if self.count else [self.row]
        return found + self.rows.variables if self.rows else found


class _Function(NamedTuple):
    """The positions of the known parameters and results of a recursion, and what it saves."""

    entering: list[int]
    leaving: list[int]
    tables: list[Table]
    frame: Frame | None


class Recorder:
    """Emits the known part, once the linear part has said what it needs in `frames` and `sites`."""

    def __init__(
        self, linear: set[Var], frames: Mapping[Region, Frame], sites: Mapping[Node, Site]
    ) -> None:
        self.linear, self.frames, self.sites = linear, frames, sites
        self.builder = Builder()
        self.functions: dict[int, _Function] = {}
        self.state: dict[Table, ops.Growing] = {}
        """The current value of each table that is being filled."""

    # The tables

    def tables(self, node: Node) -> list[Table]:
        """The tables that change while the node runs, also by way of its recursive calls."""

        def inside(node: Node) -> Iterator[Table]:
            for region in filter(self.frames.__contains__, node.regions):
                yield from self.frames[region].tables
                for inner in region.nodes:
                    yield from inside(inner)

        labels = sorted(ops.outer_calls(node).intersection(self.functions))
        called = [table for label in labels for table in self.functions[label].tables]
        return list(dict.fromkeys([*inside(node), *called]))

    def start(self, table: Table) -> None:
        rows = [Type(array.dtype, array.shape[1:]) for array in table.arrays]
        self.state[table] = ops.Growing.start(self.builder, rows)

    def finish(self, table: Table) -> None:
        """Define the variables by which the linear part knows the table."""
        final = self.state.pop(table)
        for var, value in zip(table.variables, [final.capacity, *final.arrays], strict=True):
            ops.define(self.builder, var, value)

    def passed(
        self, values: Sequence[Operand], positions: list[int], tables: list[Table]
    ) -> list[Operand]:
        """What crosses into or out of a region: the values at these positions, then the tables."""
        return picked(values, positions) + [v for table in tables for v in self.state[table].values]

    def received(self, own: Sequence[Var], positions: list[int], tables: list[Table]) -> list[Var]:
        """The parameters or results for what is `passed`. The tables get new variables."""
        found = picked(own, positions)
        for table in tables:
            self.state[table], variables = self.state[table].renewed()
            found += variables
        return found

    def reserve(self, table: Table, amount: Size) -> Operand:
        """Make room for more rows, and give the first of them."""
        before = self.state[table]
        self.state[table] = before.extended(self.builder, amount)
        return before.used

    def put(self, table: Table, number: int, index: Sequence[Size], value: Operand) -> None:
        self.state[table] = self.state[table].written(self.builder, number, tuple(index), value)

    def save(self, frame: Frame, row: Size, variables: Sequence[Var]) -> None:
        """Write those of the variables that the frame saves into this row."""
        for var in variables:
            if (shape := frame.shapes.get(var)) is None:
                continue
            position = ir.identity_index(len(shape))
            part = ops.view(self.builder, var, position, shape)
            if var in frame.heaps:
                heap, start = frame.heaps[var]
                ops.define(self.builder, start, self.reserve(heap, ir.product(shape)))
                self.put(heap, 0, heap_index(Size.of(start), shape), part)
                self.save(frame, row, [start])
            else:
                self.put(frame.table, frame.columns[var], (row, *position), part)

    # The nodes

    def known(self, variables: Sequence[Var]) -> list[int]:
        return [k for k, var in enumerate(variables) if var not in self.linear]

    def defined_by(self, node: Node) -> list[Var]:
        site = self.sites.get(node)
        return [*node.results, *(site.variables if site else ())]

    def nodes(self, region: Region, row: Size | None) -> None:
        """Emit the known nodes. With a row, each residual is saved there as soon as it exists."""
        if row is not None:
            # Parameters and outer values exist from the start.
            frame = self.frames[region]
            later = {var for node in region.nodes for var in self.defined_by(node)}
            later.update(start for _, start in frame.heaps.values())
            self.save(frame, row, [v for v in (*frame.columns, *frame.heaps) if v not in later])
        for node in region.nodes:
            self.builder.location = node.location
            self.node(node)
            if row is not None:
                self.save(frame, row, self.defined_by(node))

    def nodes_in_new_row(self, region: Region) -> Operand:
        """Emit one run of a region, and give the row that it has taken, or 0 if it needs none."""
        frame = self.frames.get(region)
        row = self.reserve(frame.table, ONE) if frame and frame.columns else None
        self.nodes(region, None if row is None else size_of(row))
        return row or _ZERO

    def node(self, node: Node) -> None:
        """A linear node is dropped. Control flow that has linear values keeps its known ones."""
        is_mixed = not (self.linear.isdisjoint(node.uses) and self.linear.isdisjoint(node.results))
        if not is_mixed and not calls_any(node, self.functions):
            self.builder.keep(node)
        elif isinstance(node.op, ops.Branch):
            self.branch(node)
        elif isinstance(node.op, ops.ControlFlow):
            tables = self.tables(node)
            # The tables that nothing around this node has started begin and end here.
            own = [table for table in tables if table not in self.state]
            for table in own:
                self.start(table)
            (self.loop if isinstance(node.op, ops.Loop) else self.call)(node, tables)
            for table in own:
                self.finish(table)

    def branch(self, node: Node) -> None:
        builder, site, positions = self.builder, self.sites.get(node), self.known(node.results)
        tables = [table for table in self.tables(node) if table in self.state]
        frames = filter(None, map(self.frames.get, node.regions))
        exports = [(f.region, v, *export) for f in frames for v, export in f.exports.items()]
        before, arms = self.state, []
        for arm in node.regions:
            self.state = dict(before)
            with builder.inside() as block:
                row = self.nodes_in_new_row(arm)
                yields = self.passed(arm.results, positions, tables)
                # An arm yields placeholders for the residuals of the other arms.
                for region, var, carries, _ in exports:
                    yields += carries.pack(builder, [var if region is arm else None])
                arms.append(block.region((), [*yields, row] if site else yields))
        self.state = before
        results = self.received(node.results, positions, tables)
        results += [var for *_, variables in exports for var in variables]
        builder.keep(node.replace(results=[*results, site.row] if site else results, regions=arms))

    def loop(self, node: Node, tables: list[Table]) -> None:
        builder, site, edge = self.builder, self.sites.get(node), ops.boundary(node)
        body, counter, positions = node.body, Size.of(edge.counter), self.known(edge.params)
        frame = self.frames.get(body)
        own = frame.table if frame and frame.columns else None
        if site and own and site.count:
            ops.define(builder, site.row, self.state[own].used)
        elif site and own:
            ops.define(builder, site.row, self.reserve(own, edge.extents[0].clamped()))
        if site and site.rows:
            self.start(site.rows)
            tables = [*tables, site.rows]
        initial = self.passed(edge.inputs, positions, tables)
        with builder.inside() as block:
            params = [edge.counter, *self.received(edge.params, positions, tables)]
            self.nodes(body, self.iteration_row(site, own, counter) if site and own else None)
            yields = self.passed(body.results, positions, tables)
            results = self.received(node.results, positions, tables)
            if site and site.count:
                # One more carry counts the iterations.
                initial.append(_ZERO)
                params.append(Var(INDEX, "count"))
                yields.append(ops.size(builder, counter + 1))
                results.append(site.count)
        if any(table is not own for table in tables):
            node = ops.in_order(node)  # Each iteration takes the next free rows of those tables.
        region = block.region(params, yields)
        builder.keep(node.replace(operands=initial, results=results, regions=[region]))
        if site and site.rows:
            self.finish(site.rows)

    def iteration_row(self, site: Site, table: Table, counter: Size) -> Size:
        """A counted loop has reserved all of its rows. A `while` loop takes the next free one."""
        if not site.count:
            return Size.of(site.row) + counter
        row = self.reserve(table, ONE)
        if site.rows:
            self.put(site.rows, 0, [size_of(self.reserve(site.rows, ONE))], row)
        return size_of(row)

    def call(self, node: Node, tables: list[Table]) -> None:
        assert isinstance(node.op, ops.Call)
        builder, label, site = self.builder, node.op.label, self.sites.get(node)
        # Only a `recursion` has a region. A `recur` follows the function that this defines.
        for body in node.regions:
            positions = self.known(body.params), self.known(node.results)
            self.functions[label] = _Function(*positions, tables, self.frames.get(body))
        entering, leaving, tables, frame = self.functions[label]
        if site:
            # The callee takes the next free row before it does anything else.
            row = self.state[frame.table].used if frame and frame.table in tables else _ZERO
            ops.define(builder, site.row, row)
        operands, regions = self.passed(node.operands, entering, tables), []
        for body in node.regions:
            with builder.inside() as block:
                params = self.received(body.params, entering, tables)
                self.nodes_in_new_row(body)
                yields = self.passed(body.results, leaving, tables)
            regions.append(block.region(params, yields))
            del self.functions[label]
        results = self.received(node.results, leaving, tables)
        builder.keep(node.replace(operands=operands, results=results, regions=regions))
