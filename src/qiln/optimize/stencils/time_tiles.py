"""Runs several steps of a time loop on each block of rows, while that is in the cache.

    for [%steps] %u, %v
      (%t: i64, ...) {
        kernel<outputs=('into',)> [%rows, %columns, $0 + 1, $1 + 1] %v.1
      }

becomes

    for<tiles=True> [%rounds] %u, %v            two for each tile of `%depth` steps
      for<blocks=True> [%strips] ...            on all threads
        for<tiles=True> [%blocks] ...           from the top of the strip down
          for<tiles=True> [%depth] ...
            kernel<outputs=('into',)> [%count, %columns, $0 + %start + 1, $1 + 1] %v.4

Each block leans back by the lags from `skew.py`, so it needs only the blocks before it. In the
first round a strip leaves out the triangle at its start, which needs the strip before. The second
round fills in those triangles.

    steps ^   \\ 2 /  \\  \\  \\ 2 /  \\  \\
          |    \\ /  1 \\ 1\\  \\ /  1 \\ 1\\
          +-----+------------+-----------> rows

Each element is computed by the same operations from the same values as before. `tile_sizes.py`
chooses all extents at run time. If the arrays are small, or `preview.py` finds that a check may
fail, one block has all rows and all steps, which is the loop as it was written.

A loop along the last axis, such as one over `a[:, :, k]`, needs no lags. Each block then takes all
the steps, and so uses the whole of each cache line.

Every block starts with the storages in their first places, so the depth is a multiple of the steps
after which swapped buffers return. Temporaries become buffers that last for the whole loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import FALSE, ZERO, Builder, Cloning, Node, Operand, Region, Renaming, Size, Var
from qiln.optimize.stencils.blocks import BLOCKS, TILES, Arithmetic, add_loop, add_part, moved
from qiln.optimize.stencils.candidates import goes_along_columns
from qiln.optimize.stencils.preview import Preview, is_length
from qiln.optimize.stencils.skew import Skew, Statement
from qiln.optimize.stencils.steps import Step, Unfit, require
from qiln.optimize.stencils.tile_sizes import FAR, choose_tiles

REMARK = "if the arrays are large, each block of rows takes several steps while it is in the cache"

_MOST_TEMPORARIES, _MOST_REPEATED = 8, 64


class _Window(NamedTuple):
    """A row runs if `top <= row + right < bottom` and `low <= row - left < high`, for its lags."""

    top: Size
    bottom: Size
    low: Size
    high: Size


def tiled(loop: Node, writes_arguments: bool) -> tuple[list[Node], Sequence[Operand]] | None:
    """The nodes that replace a loop, and the values of its results. None if it must stay."""
    try:
        tiling = _Tiling(loop, writes_arguments)
    except Unfit:
        return None
    return tiling.builder.block.nodes, tiling.emit()


def _repeats_little(region: Region, exempt: set[Node]) -> bool:
    """Every block repeats all that is no statement, such as a product or an array of draws."""
    for node in region.nodes:
        if node in exempt or isinstance(node.op, ops.View | ops.Constant | ops.Empty):
            continue
        if not isinstance(node.op, ops.Branch):
            shapes = [value.shape for value in (*node.operands, *node.results)]
            if node.regions:
                if not isinstance(node.op, ops.Loop | ops.Kernel) or not node.sizes:
                    return False
                shapes.append(ops.boundary(node).extents)
            counts = (ir.product(shape).constant for shape in shapes)
            if any(count is None or count > _MOST_REPEATED for count in counts):
                return False
        if not all(_repeats_little(inner, exempt) for inner in node.regions):
            return False
    return True


class _Tiling:
    def __init__(self, loop: Node, writes_arguments: bool) -> None:
        self.body, self.builder = loop.body, Builder(loop.location)
        self.math, self.step = Arithmetic(self.builder), Step(loop)
        self.edge, step = self.step.edge, self.step
        require(step.accesses and len(step.temporaries) <= _MOST_TEMPORARIES)
        self.preview = preview = Preview(step, loop.body, self.math)
        require(FALSE not in preview.conditions)
        skipped = {node for arm in preview.skipped for node in arm.walk()}
        require(_repeats_little(loop.body, skipped.union(step.accesses)))
        self.skew = skew = Skew(step, loop.body, [n for n in step.accesses if n not in skipped])
        require(skew.left.slope + skew.right.slope or goes_along_columns(loop))
        require(any(each.axis is not None and each.writes for each in skew.statements))
        sizes = [*skew.zeros, *(each.anchor for each in skew.statements)]
        sizes += [self.extent(each) for each in skew.statements if each.node.regions]
        require(preview.is_known(analysis.leaves_of(sizes)))
        # An argument's memory would serve as a spare buffer, which an error must not expose.
        rotates = any(step.sources[k] != k for k in step.temporaries.values())
        is_late = any(n.effects and not preview.is_known(n.uses) for n in loop.body.nodes)
        require(not (rotates and writes_arguments and is_late))

        self.initial = dict(enumerate(self.edge.inputs))
        """The first value of each carry, and then the buffers."""
        self.initial |= {k: self.buffer(array) for array, k in step.temporaries.items()}
        self.storages = [k for k, value in self.initial.items() if value.shape]

    @staticmethod
    def extent(statement: Statement) -> Size:
        return statement.node.sizes[statement.axis or 0]

    def buffer(self, temporary: Var) -> Operand:
        """Memory for a temporary. It is allocated before the checks that come before its use."""
        edge, step, leaves = self.edge, self.step, analysis.leaves_of(temporary.shape)
        arrays = [*edge.params, *(value for value in self.body.uses if value.shape)]
        lengths = analysis.leaves_of(size for array in arrays for size in array.shape)
        formulas = {n.result: n.sizes[0] for n in self.body.nodes if isinstance(n.op, ops.SizeOf)}
        require(all(is_length(size, lengths, formulas) for size in temporary.shape))
        if not step.lengths:
            require(self.preview.is_known(leaves))
            shape = tuple(map(self.preview.size, temporary.shape))
            return ops.empty(self.builder, temporary.dtype, shape)
        # Its shape changes as the sizes change places, so the buffer has room for the largest.
        # Only kernels and single elements can use an array of another type than they expect.
        require(leaves.isdisjoint(formulas))
        own = {v for v, (k, _) in step.values.items() if k == step.temporaries[temporary]}
        users = (node for node in self.body.nodes if not own.isdisjoint(node.uses))
        require(not any(isinstance(node.op, ops.ControlFlow | ops.Cast) for node in users))
        turns = list(map(step.lengths_at, step.turns))
        shape = tuple(self.math.most(*map(size.substitute, turns)) for size in temporary.shape)
        return ops.empty(self.builder, temporary.dtype, shape)

    def emit(self) -> Sequence[Operand]:
        edge, step = self.edge, self.step
        arrays = [self.initial[k] for k in self.storages]
        self.tiles = choose_tiles(self.preview, self.skew, self.body, arrays, len(step.turns))
        initial = arrays + [edge.inputs[k] for k in step.evolving]
        results = add_loop(self.builder, TILES, self.tiles.rounds, initial, self.round)
        final = self.initial | dict(zip([*self.storages, *step.evolving], results, strict=True))
        if len(step.turns) > 1:
            # Now the values take the places that they have after all the steps.
            moving, choices = [k for k in range(len(edge.params)) if k not in step.evolving], []
            for turn in step.turns:
                values = {k: final[source] for k, source in turn.items()}
                for length, size in step.lengths_at(turn).items():
                    values[edge.params.index(length)] = self.math.operand(size)
                choices.append([values[k] for k in moving])
            variables = Cloning().define([edge.results[k] for k in moving])
            final |= zip(moving, self.choose(edge.extents[0], variables, choices), strict=True)
        return [final[k] for k in range(len(edge.results))]

    def choose(
        self, steps: Size, variables: Sequence[Var], choices: list[list[Operand]]
    ) -> Sequence[Var]:
        """Give the variables the values for the turn that is reached after so many steps."""
        builder, arms = self.builder, []
        for values in choices:
            sizes = Cloning(variables, values).sizes
            with builder.inside() as block:
                shapes = (variable.type.substitute(sizes).shape for variable in variables)
                arms.append(block.region((), list(map(partial(ops.cast, builder), values, shapes))))
        turn = self.math.operand(steps - steps // len(choices) * len(choices))
        return builder.add(Node(ops.Branch(), [turn], variables, (), arms, builder.here()))

    def round(self, number: Size, *carries: Var) -> Sequence[Operand]:
        builder, math, tiles, count = self.builder, self.math, self.tiles, len(self.storages)
        tile = math.named(number // 2)
        is_second = math.equal(number - 2 * tile, 1)
        first = math.named(tile * tiles.depth)
        steps = math.least(tiles.depth, self.edge.extents[0] - first)
        blocks = math.either(is_second, tiles.triangle_blocks, tiles.blocks)

        def strip(place: Size, *outer: Var) -> Sequence[Operand]:
            start = math.named(tiles.origin + place * tiles.width)
            sides = math.either(is_second, -FAR, start), math.either(is_second, start, FAR)

            def block(k: Size, *inner: Var) -> Sequence[Operand]:
                top = math.named(start + k * tiles.height)
                window = _Window(top, math.least(top + tiles.height, start + tiles.width), *sides)
                # Each block computes the evolving scalars anew, from their values before the tile.
                return self.steps(first, steps, window, [*inner[:count], *carries[count:]])

            return add_loop(builder, TILES, blocks, [*outer[:count], *carries[count:]], block)

        results = add_loop(builder, BLOCKS, tiles.strips, carries, strip)
        if not self.step.evolving:
            return results
        ends_tile = math.equal(math.least(tiles.rounds, 2) - 1, number - 2 * tile)
        scalars = map(partial(ops.select, builder, ends_tile), results[count:], carries[count:])
        return [*results[:count], *scalars]

    def steps(
        self, first: Size, count: Size, window: _Window, values: Sequence[Operand]
    ) -> Sequence[Operand]:
        """The loop itself, for one block. It takes and gives the storages in their first places."""
        builder, math, edge, step = self.builder, self.math, self.edge, self.step
        places = [*self.storages, *step.evolving]
        given = self.initial | dict(zip(places, values, strict=True))
        buffers = {array: Var(given[k].type) for array, k in step.temporaries.items()}
        counter, params = Var(ir.INDEX, "t"), [*edge.params, *buffers.values()]
        with builder.inside() as block:
            renaming, time = Renaming(), Size.of(counter)
            if edge.counter in Region((), self.body.nodes, self.body.results).uses:
                renaming.bind(edge.counter, math.operand(first + time))
            right, left = time * self.skew.right.slope, time * self.skew.left.slope
            moves = (-right, -right, left, left)
            window = _Window(*(math.named(a + b) for a, b in zip(window, moves, strict=True)))
            yields = list(_Restriction(self, renaming, window, buffers).region(self.body))
            for array, k in step.temporaries.items():
                spare = renaming.operand(step.latest[step.sources[k]])
                yields.append(ops.cast(builder, spare, buffers[array].shape))
            region = block.region([counter, *params], yields)
        inputs, results = [given[k] for k in range(len(params))], Cloning().define(params)
        builder.add(Node(TILES, inputs, results, [count], [region], builder.here()))

        arrays: Sequence[Operand] = [results[k] for k in self.storages]
        if len(step.turns) > 1:
            backwards = [{j: k for k, j in turn.items()} for turn in step.turns]
            choices: list[list[Operand]] = [
                [results[back[k]] for k in self.storages] for back in backwards
            ]
            arrays = self.choose(count, [Var(given[k].type) for k in self.storages], choices)
        arrays = list(map(partial(ops.cast, builder), arrays, (v.shape for v in values)))
        return [*arrays, *(results[k] for k in step.evolving)]


class _Restriction:
    """Copies the step, with each statement restricted to its rows in a window."""

    def __init__(
        self, tiling: _Tiling, renaming: Renaming, window: _Window, buffers: dict[Var, Var]
    ) -> None:
        self.builder, self.math, self.skew = tiling.builder, tiling.math, tiling.skew
        self.renaming, self.window, self.buffers = renaming, window, buffers

    def region(self, region: Region) -> Sequence[Operand]:
        for node in region.nodes:
            self.renaming.bind_all(node.results, self.node(node))
        return self.renaming.operands(region.results)

    def node(self, old: Node) -> Sequence[Operand]:
        builder, renaming = self.builder, self.renaming
        if isinstance(old.op, ops.Empty) and old.result in self.buffers:
            return [self.buffers[old.result]]
        if isinstance(old.op, ops.Branch) and any(n in self.skew.numbers for n in ir.walk([old])):
            arms = []
            for arm in old.regions:
                with builder.inside() as block:
                    arms.append(block.region((), self.region(arm)))
            operands, results = renaming.operands(old.operands), renaming.define(old.results)
            return builder.add(old.replace(operands=operands, results=results, regions=arms))
        node = renaming.node(old)
        if old not in self.skew.numbers or isinstance(old.op, ops.View):
            return builder.add(node)
        return self.statement(old, node)

    def rows(self, number: int, extent: Size | int, anchor: Size) -> tuple[Size, Size]:
        """The first of a statement's rows in the window, counted from its anchor, and how many."""
        math, (top, bottom, low, high) = self.math, self.window
        left, right = self.skew.left.starts[number], self.skew.right.starts[number]
        start = math.most(top - right, low + left, anchor)
        stop = math.least(bottom - right, high + left, anchor + extent)
        return start - anchor, math.most(stop - start, 0)

    def statement(self, old: Node, node: Node) -> Sequence[Operand]:
        builder, number = self.builder, self.skew.numbers[old]
        _, axis, anchor, *_ = self.skew.statements[number]
        (anchor,) = self.renaming.shape((anchor,))
        start, count = self.rows(number, 1 if axis is None else node.sizes[axis], anchor)
        if isinstance(node.op, ops.Update):
            base, value = node.operands
            arms = lambda: [ops.update(builder, base, node.sizes, value)], lambda: [base]
            return ops.branch(builder, self.math.equal(count, 1), *arms)
        if axis is None:
            axis, start, count = 0, ZERO, self.math.named(count * node.sizes[0])
        if isinstance(node.op, ops.Loop):
            body = moved(node.body, {node.body.params[0]: start})
            return builder.add(node.replace(sizes=[count], regions=[body]))
        pairs = zip(old.results, node.results, strict=True)
        targets = {new: self.buffers[result] for result, new in pairs if result in self.buffers}
        return add_part(builder, node, {axis: (start, count)}, targets)
