"""The body of a loop, rewritten so that a block of its iterations can run in vector lanes.

If a check fails in any lane, the block runs again as the plain loop, which raises Python's error.
So nothing may be stored until the last check has passed, and the rewriting puts the stores off:

    for i in range(n):                  count = steps[i]
        while f(x):             ->      while f(x):
            steps[i] += 1                   count += 1
        y[i] = 1 / x                    check x != 0
                                        steps[i], y[i] = count, 1 / x

- An element whose index is fixed for the iteration is a *cell*, and lives in a register.
- A short row that inner loops go over again and again is a *tile*. It is copied with its lanes side
  by side, so that reading an element takes one load and no gather. A scratch array is a tile too,
  and so is one that the body allocates.
- Any other store is made in place, and then no check may come after it.

The result is no ordinary IR. Its loops and branches carry no arrays, since each array stays in its
memory. An `update` has no result, and neither has a `scatter`, which adds to one element. A
`check_index` with no result tests that its first size is from 0 up to its second.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from qiln import ir, ops
from qiln.analysis import LAST, Plan, accumulations, are_disjoint, leaves_of
from qiln.analysis.vectors.divergence import Divergence
from qiln.analysis.vectors.fitness import Unfit, require
from qiln.analysis.vectors.kernel_form import MIN_COUNT
from qiln.analysis.vectors.opening import ARRAY_OPS, Opened
from qiln.analysis.vectors.survey import Access, Element, Survey
from qiln.ir import INDEX, ZERO, Effect, Node, Operand, Region, Shape, Size, Type, Var

MAX_ROW, MAX_SCRATCH = 256, 4096
"""The most elements in the tile of a row that is read, and in that of a scratch or local array."""
_MAX_NODES, _MAX_CELLS, _MAX_TILES = 400, 24, 24
_ALONG = Size.of(ir.axis(0))
"""In the index of a row, this stands for the position along it."""
_CHECKS = ops.Check | ops.CheckIndex | ops.Checked
_SCALAR_OPS = ops.Elementwise | ops.SizeOf | _CHECKS

_Cells = dict[Element, Operand]
"""The value that each cell has at one point of the body."""


def may_have_lanes(body: Region) -> bool:
    """A quick test of whether the body has only what lanes can run."""
    count = 0
    for count, node in enumerate(body.walk(), 1):
        if isinstance(node.op, _SCALAR_OPS):
            if isinstance(node.op, ops.Checked) and node.op.function == "power":
                return False
            if any(result.shape or ir.is_object(result) for result in node.results):
                return False
        elif isinstance(node.op, ARRAY_OPS):
            if any(map(ir.is_object, [*node.operands, *node.results])):
                return False
        elif not isinstance(node.op, ops.View | ops.Update | ops.Loop | ops.Branch):
            return False
        if count > _MAX_NODES:
            return False
    return count > 0


class LaneLoop:
    """`nodes` run one iteration, and leave its scalar carries in `yields`. May raise `Unfit`.

    They may run only if none of the `signs` is negative. Each of the `tiles` is an array of its
    own. If it `may_rewrite`, a cell is stored even if it has not changed. If it `tiles_all`, a row
    that is written becomes a tile even if it is gone over only once.
    """

    def __init__(self, loop: Node, plan: Plan, may_rewrite: bool, tiles_all: bool) -> None:
        self.tiles: list[Var] = []
        self.signs: set[Size] = set()
        self.origins: dict[Node, Node] = {}
        """The original of each inner loop, unless that stands for a kernel or a copy."""
        self.opened, self.known = None, loop.body.uses
        if any(isinstance(node.op, ARRAY_OPS) for node in loop.body.walk()):
            self.opened = Opened(loop)
            loop, self.signs = self.opened.loop, set(self.opened.signs)

        # The rest is needed only while the nodes are built.
        edge, self.survey = ops.boundary(loop), Survey(loop)
        self.location, self.renaming = loop.location, ir.Renaming()
        self.prologue: list[Node] = []
        self.epilogue: list[Node] = []
        self.cells: _Cells = {}
        self.in_tiles: dict[Node, Element] = {}
        self.sums: dict[Node, tuple[str, Operand]] = {}
        self.dropped: set[Node] = set()
        self.is_declared_parallel, self.tiles_all = not may_rewrite, tiles_all
        kinds: dict[Operand, str] = {edge.params[k]: how.kind for k, how in plan.reductions.items()}
        by_array: dict[Operand, dict[Node, Access]] = defaultdict(dict)
        for node, access in self.survey.accesses.items():
            by_array[access.array][node] = access
        stored = []
        for local in self.survey.locals:
            require(loop.body.uses >= set(ir.variables_in(local.shape)))
            tile, strides = (
                self.new_tile(local, ir.product(local.shape), MAX_SCRATCH),
                ir.dense_strides(local.shape),
            )
            for node, access in by_array.pop(local, {}).items():
                self.in_tiles[node] = tile, (ir.linear_offset(access.position, strides),)
        for array, accesses in by_array.items():
            if not any(isinstance(node.op, ops.Update) for node in accesses):
                self.place_reads(accesses)
            elif self.place_writes(loop.body, array, accesses, kinds.get(array)):
                stored.append((array, kinds.get(array) == LAST))
        require(len(self.cells) <= _MAX_CELLS and len(self.tiles) <= _MAX_TILES)

        cells = dict(self.cells)
        nodes = self.region(loop.body, cells)
        for array, is_scratch in stored:
            for key in (
                key for key in cells if key[0] is array and cells[key] is not self.cells[key]
            ):
                is_sure = is_scratch or may_rewrite or self.is_always_stored(loop.body, key)
                self.epilogue += self.store(key, cells[key], None if is_sure else self.cells[key])
        self.yields = {
            k: self.renaming.operand(loop.body.results[k])
            for k, param in enumerate(edge.params)
            if not param.shape
        }
        self.nodes = _without_dead([*self.prologue, *nodes], self.epilogue, [*self.yields.values()])
        """What comes before the scalar carries are combined. The `epilogue` comes after."""
        scalars = [edge.params[k] for k in self.yields]
        self.divergence = Divergence(
            [*self.nodes, *self.epilogue], edge.counter, [*scalars, *self.tiles]
        )
        self.before_checks = self.find_before_checks(any(h.check for h in plan.reductions.values()))
        """The nodes, at any depth, after which a check may still fail."""

    def row_steps(self) -> dict[Operand, Size]:
        """The arrays that inner loops go through with a row for each lane, and the rows' bytes."""
        found = {}
        loops = (node for node in ir.walk(self.nodes) if node in self.origins)
        inside = (n for loop in loops if isinstance(loop.op, ops.Loop) for n in loop.body.walk())
        for node in (n for n in inside if n.op.indexed and n.operands[0] not in self.tiles):
            array = node.operands[0]
            steps = [self.divergence.step(size) or ZERO for size in node.sizes]
            step = ir.linear_offset(steps, ir.dense_strides(array.shape, array.dtype.itemsize))
            if self.known >= step.leaves and (step.constant is None or step.constant > 64):
                found[array] = step
        return found

    def find_before_checks(self, ends_in_check: bool) -> set[Node]:
        found: set[Node] = set(ir.walk(self.nodes)) if ends_in_check else set()

        def visit(nodes: Sequence[Node], is_followed: bool) -> None:
            for node in reversed(nodes):
                repeats = isinstance(node.op, ops.Loop) and Effect.RAISES in node.effects
                if is_followed or repeats:
                    found.add(node)
                for region in node.regions:
                    visit(region.nodes, is_followed or repeats)
                is_followed |= Effect.RAISES in node.effects
            # Lanes run the arms of a branch in turn, so one's check may follow another's store.
            for node in (n for n in nodes if isinstance(n.op, ops.Branch)):
                if (
                    sum(bool(arm.nodes) for arm in node.regions) > 1
                    and Effect.RAISES in node.effects
                ):
                    found.update(ir.walk([node]))

        visit(self.nodes, False)
        stores = (node for node in found if isinstance(node.op, ops.Update | ops.Scatter))
        require(all(node.operands[0] in self.tiles for node in stores))
        return found

    def is_always_stored(self, body: Region, key: Element) -> bool:
        updates = (node for node in body.nodes if isinstance(node.op, ops.Update))
        return any(self.survey.accesses[node][:2] == key for node in updates)

    # Where each element lives

    def node(self, op: ir.Op, operands: Sequence[Operand], type: Type | None, *sizes: Size) -> Node:
        return Node(op, operands, [Var(type)] if type else [], sizes, (), self.location)

    def test_bounds(self, array: Operand, index: Shape, but: int | None = None) -> None:
        for k, pair in enumerate(zip(index, array.shape, strict=True)):
            if k != but:
                self.prologue.append(self.node(ops.CheckIndex(k), [], None, *pair))

    def add_cell(self, array: Operand, index: Shape) -> None:
        if (array, index) not in self.cells:
            self.test_bounds(array, index)
            self.prologue.append(self.node(ops.View(), [array], Type(array.dtype), *index))
            self.cells[array, index] = self.prologue[-1].result

    def row_of(self, access: Access) -> Shape | None:
        """The index with `$0` for its one part that is not fixed, if the row could be a tile."""
        survey, index = self.survey, access.position
        free = [k for k, size in enumerate(index) if not survey.is_fixed(size)]
        if len(free) != 1 or not survey.is_uniform(index[free[0]]):
            return None
        return (*index[: free[0]], _ALONG, *index[free[0] + 1 :])

    def place_reads(self, accesses: dict[Node, Access]) -> None:
        """Take out of the inner loops what they would otherwise load or gather many times."""
        survey, rows = self.survey, defaultdict[Shape, dict[Node, Access]](dict)
        for node, access in accesses.items():
            array, index, counters = access
            if not counters or survey.counter not in leaves_of(index):
                continue
            if all(map(survey.is_fixed, index)):
                self.add_cell(array, index)
            elif survey.counter in leaves_of(index[:-1]) and (row := self.row_of(access)):
                rows[row][node] = access
        for row, own in rows.items():
            array, _, _ = next(iter(own.values()))
            length = array.shape[row.index(_ALONG)].constant or 0
            if length <= MAX_ROW and any(map(_is_repeated, own.values())):
                self.use_tile(self.load_tile(array, row, MAX_ROW), row, own)

    def place_writes(
        self, body: Region, array: Operand, accesses: dict[Node, Access], kind: str | None
    ) -> bool:
        """Tells whether the array's elements have become cells. `kind` is that of a private one."""
        indices = list(dict.fromkeys(access.position for access in accesses.values()))
        is_fixed = all(self.survey.is_fixed(size) for index in indices for size in index)
        pairs = ((a, b) for k, a in enumerate(indices) for b in indices[:k])
        if kind in (None, LAST) and is_fixed and all(are_disjoint(*pair) for pair in pairs):
            for index in indices:
                self.add_cell(array, index)
            return True
        rows = {self.row_of(access) for access in accesses.values()} - {None}
        if kind in (None, LAST) and len(rows) == 1 and (row := rows.pop()):
            k = row.index(_ALONG)
            fit = (
                self.survey.is_uniform(i[k]) and (*i[:k], row[k], *i[k + 1 :]) == row
                for i in indices
            )
            is_repeated = any(map(_is_repeated, accesses.values()))
            if all(fit) and (kind == LAST or is_repeated or self.tiles_all):
                if kind == LAST and len(row) == 1:
                    tile = self.new_tile(array, array.shape[0], MAX_SCRATCH)
                else:
                    # A longer row is better served by a kernel along it.
                    tile = self.load_tile(array, row, MIN_COUNT - 1)
                self.use_tile(tile, row, accesses)
                self.store_tile(array, row, tile, is_scratch=kind == LAST)
                return False
        require(kind != LAST)
        # Lanes may add to the same element, even in a loop that is declared parallel.
        is_scattered = not self.survey.unruly.isdisjoint(leaves_of(s for i in indices for s in i))
        if kind or (self.is_declared_parallel and is_scattered):
            require(kind or not self.opened)
            found = accumulations(body, list(accesses))
            require(found or not kind)
            if found and self.opened:
                # Here an array keeps its name after a write, so none may lie between the two.
                earlier = {node: before for before, node in pairwise(accesses)}
                for node, (read, *_) in found.items():
                    require(earlier[node] is read)
                    require(accesses[node].counters == accesses[read].counters)
            for node, (read, step, function, term) in (found or {}).items():
                self.sums[node] = function, term
                self.dropped.update([read, step])
        return False

    def copy_row(self, length: Size, position: Var, nodes: Sequence[Node]) -> Node:
        return Node(ops.Loop(), [], [], [length], [Region([position], nodes, [])], self.location)

    def new_tile(self, like: Operand, length: Size, room: int) -> Var:
        require((length.constant or 0) <= room)
        self.signs.add(room - length)
        self.tiles.append(Var(Type(like.dtype, (length,))))
        return self.tiles[-1]

    def load_tile(self, array: Operand, row: Shape, room: int) -> Var:
        k, position = row.index(_ALONG), Var(INDEX)
        tile, at = self.new_tile(array, array.shape[k], room), Size.of(position)
        self.test_bounds(array, row, but=k)
        load = self.node(ops.View(), [array], Type(array.dtype), *ir.compose(row, [at]))
        store = self.node(ops.Update(), [tile, load.result], None, at)
        self.prologue.append(self.copy_row(array.shape[k], position, [load, store]))
        return tile

    def use_tile(self, tile: Var, row: Shape, accesses: dict[Node, Access]) -> None:
        k = row.index(_ALONG)
        self.in_tiles.update((node, (tile, (each.position[k],))) for node, each in accesses.items())

    def store_tile(self, array: Operand, row: Shape, tile: Var, is_scratch: bool) -> None:
        """Other threads may own some of a row, so only the elements that have changed go back."""
        position, type = Var(INDEX), Type(array.dtype)
        tiles = [tile] if is_scratch else [tile, self.load_tile(array, row, MIN_COUNT - 1)]
        loads = [self.node(ops.View(), [each], type, Size.of(position)) for each in tiles]
        key = array, ir.compose(row, [Size.of(position)])
        nodes = self.store(key, loads[0].result, None if is_scratch else loads[1].result)
        self.epilogue.append(self.copy_row(tile.shape[0], position, [*loads, *nodes]))

    def store(self, key: Element, value: Operand, old: Operand | None) -> list[Node]:
        """Store a value, unless its bits are those of the `old` one."""
        update = self.node(ops.Update(), [key[0], value], None, *key[1])
        if old is None:
            return [update]
        builder = ir.Builder(self.location)
        arms = [Region([], [update], []), Region([], [], [])]
        builder.add(Node(ops.Branch(), [_differ(builder, value, old)], [], (), arms, self.location))
        return builder.block.nodes

    # The rewriting

    def region(self, region: Region, cells: _Cells) -> list[Node]:
        """The region's new nodes. It brings the `cells` up to date."""
        nodes, survey, renaming = [], self.survey, self.renaming
        for node in region.nodes:
            self.location = node.location
            if node.regions:
                nodes.append(self.control_flow(node, cells))
            elif node in self.dropped or (
                node not in survey.accesses and any(r.shape for r in node.results)
            ):
                continue
            elif node in survey.accesses:
                nodes += self.access(node, cells)
            elif node in survey.bounds:
                sizes = renaming.shape((survey.bounds[node], *node.sizes))
                nodes.append(self.node(node.op, [], None, *sizes))
                renaming.bind(node.result, renaming.operand(node.operands[0]))
            else:
                nodes.append(renaming.node(node))
        return nodes

    def access(self, node: Node, cells: _Cells) -> list[Node]:
        key = self.in_tiles.get(node) or self.survey.accesses[node][:2]
        array, index = key[0], self.renaming.shape(key[1])
        if isinstance(node.op, ops.View) and key in cells:
            self.renaming.bind(node.result, cells[key])
        elif isinstance(node.op, ops.View):
            return [Node(ops.View(), [array], node.results, index, (), node.location)]
        elif key in cells:
            cells[key] = self.renaming.operand(node.operands[1])
        else:
            function, value = self.sums.get(node) or (None, node.operands[1])
            op = ops.Scatter(function) if function else node.op
            return [self.node(op, [array, self.renaming.operand(value)], None, *index)]
        return []

    def control_flow(self, node: Node, cells: _Cells) -> Node:
        """The node without its arrays, and with the cells that it writes as further results."""
        edge, renaming = ops.boundary(node), self.renaming
        updates = (n for n in ir.walk([node]) if isinstance(n.op, ops.Update))
        keys = (self.survey.accesses[update][:2] for update in updates)
        written = [key for key in dict.fromkeys(keys) if key in cells]
        kept = [k for k, result in enumerate(node.results) if not result.shape]
        operands, params, inside = list(renaming.operands(node.operands)), [], dict(cells)
        if edge.feeds_back:
            operands = [*(operands[k] for k in kept), *(cells[key] for key in written)]
            carried = {key: Var(Type(key[0].dtype)) for key in written}
            params = [edge.counter, *(edge.params[k] for k in kept), *carried.values()]
            inside.update(carried)
        regions = []
        for region in node.regions:
            nodes = self.region(region, after := dict(inside))
            yields = [renaming.operand(region.results[k]) for k in kept]
            regions.append(Region(params, nodes, [*yields, *(after[key] for key in written)]))
        made = {key: Var(Type(key[0].dtype)) for key in written}
        cells.update(made)
        results = [*(node.results[k] for k in kept), *made.values()]
        new = Node(node.op, operands, results, renaming.shape(node.sizes), regions, node.location)
        if original := self.opened.origins.get(node) if self.opened else node:
            self.origins[new] = original
        return new


def _is_repeated(access: Access) -> bool:
    """Whether an inner loop seems to come back to the same elements."""
    return not leaves_of(access.position) >= set(access.counters)


def _differ(builder: ir.Builder, a: Operand, b: Operand) -> Operand:
    """Whether the bits of two numbers differ."""
    if a.dtype.kind == "c":
        parts = [[ops.ufunc(builder, part, z) for z in (a, b)] for part in ("real", "imag")]
        return ops.ufunc(builder, "bitwise_or", *(_differ(builder, *pair) for pair in parts))
    if a.dtype.kind == "f":
        a, b = (ops.bitcast(builder, x, np.dtype(f"i{x.dtype.itemsize}")) for x in (a, b))
    return ops.ufunc(builder, "not_equal", a, b)


def _without_dead(nodes: list[Node], later: list[Node], results: list[Operand]) -> list[Node]:
    """Drop the scalars that nothing needs, such as the old value of a cell that is overwritten."""
    needed, kept = set(results).union(*(node.uses for node in later)), []
    for node in reversed(nodes):
        if node.regions or node.effects or not node.results or node.result in needed:
            needed |= node.uses
            kept.append(node)
    return kept[::-1]


def in_lanes(loop: Node, plan: Plan, may_rewrite: bool) -> LaneLoop | None:
    """If it `may_rewrite`, an element that a branch leaves alone may get its own value again."""
    if may_have_lanes(loop.body):
        # A tile puts off the stores that a later check would rule out.
        for tiles_all in (False, True) if Effect.RAISES in loop.effects else (False,):
            with suppress(Unfit):
                return LaneLoop(loop, plan, may_rewrite, tiles_all)
    return None
