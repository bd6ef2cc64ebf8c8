"""Emits the code that chooses the extents of a time loop's tiles, as the loop starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qiln import analysis, ir, ops
from qiln.ir import ONE, ZERO, Operand, Region, Size
from qiln.optimize.stencils.preview import Preview
from qiln.optimize.stencils.skew import Skew

LEAST_BYTES, LARGE_BYTES = 1 << 17, 1 << 24
"""Less is not worth the threads, and more is not in the cache. Between the two, tiles pay only if
some statement is too small to be threaded on its own."""
NEAR_BYTES, FAR_BYTES = 1 << 19, 1 << 23
"""What a thread may keep in its own cache, and in the one that all share."""
MOST_DEPTH = 32
"""With so many steps in a tile, the time that goes to memory no longer counts."""
COLUMNS = 128
"""How many columns a block has, if the loop goes along the last axis. Each takes a cache line."""
_THREADED_WORK = 120_000
_STRIPS_EACH = 4
FAR = 1 << 60
"""Beyond all rows, even after the lags of every step that a loop could live to make."""


class Tiles(NamedTuple):
    """Rows are counted with their right lags added."""

    rounds: Size
    depth: Size
    strips: Size
    origin: Size
    width: Size
    """The rows of a strip, of which the first starts at `origin`."""
    height: Size
    """The rows of a block."""
    blocks: Size
    triangle_blocks: Size


def choose_tiles(
    preview: Preview, skew: Skew, body: Region, storages: Sequence[Operand], period: int
) -> Tiles:
    """The depth is a multiple of the `period`, unless one tile has the whole loop."""
    math, steps, slope = preview.math, preview.count, skew.left.slope + skew.right.slope
    rows = math.most(*(array.shape[0] for array in storages))
    shape = max((array.shape for array in storages), key=len)
    row_bytes = math.named(_row_bytes(skew, body, storages))
    threads = Size.of(math.builder.emit(ops.Threads(), (), ir.INDEX))
    # Two triangles must stay too far apart to depend on one another.
    margin = max(skew.left.starts) + max(skew.right.starts) + skew.widest
    room = math.named(rows // threads) - margin
    if slope:
        # Each step adds its right slope to the rows that must stay in the cache.
        fitting = Size.of(FAR_BYTES // max(skew.right.slope, 1)) // row_bytes
        # Threads share the triangles less evenly, so those should be the smaller part.
        apart = math.named(room // slope)
        periods = math.least(fitting, apart, math.most(apart // 4, 4), MOST_DEPTH) // period
        least, height = _least_bytes(preview, skew, shape), Size.of(NEAR_BYTES // 2) // row_bytes
    else:
        periods = math.either(math.at_least(room, 2), math.pieces(steps, period), 0)
        least, height = Size.of(NEAR_BYTES), Size.of(COLUMNS) // ir.product(shape[1:-1])
    periods = math.named(periods)

    tests = [math.equal(preview.size(size), 0) for size in skew.zeros]
    gaps = map(preview.size, skew.gaps)
    tests += [math.at_least(math.most(gap, -gap), skew.reach + 1) for gap in gaps]
    for node, axis, anchor, *_ in skew.statements:
        # Tiles cover the rows alone. A loop that guards its accesses may count beyond those.
        if isinstance(node.op, ops.Loop) and any(inner.regions for inner in node.body.nodes):
            end = anchor + (1 if axis is None else node.sizes[0])
            tests += math.at_least(preview.size(anchor), 0), math.at_least(rows, preview.size(end))
    sweeps = sum(each.axis is not None for each in skew.statements)
    tests += [math.at_least(periods * period * sweeps, 2), math.at_least(steps, 2)]
    tests += [math.at_least(rows * row_bytes, least), *preview.conditions]

    def many() -> list[Operand]:
        count = math.pieces(steps, periods * period)
        depth = math.pieces(steps, count * period) * period
        triangle = math.named(depth * slope + margin if slope else margin + 1)
        # More strips balance the threads better, but each triangle is fetched a second time.
        each = math.least(math.most(rows // (threads * triangle * 8), 1), _STRIPS_EACH)
        strips, block = math.named(threads * each), math.most(height, 1)
        width = math.pieces(rows + depth * skew.right.slope + max(skew.right.starts), strips)
        blocks = math.pieces(width, block), math.pieces(triangle, block)
        return list(map(math.operand, Tiles(2 * count, depth, strips, ZERO, width, block, *blocks)))

    def one() -> list[Operand]:
        whole = Size.of(2 * FAR)
        tiles = Tiles(ONE, steps, ONE, Size.of(-FAR), whole, whole, ONE, ONE)
        return list(map(math.operand, tiles))

    is_tiled = preview.if_rehearsal_passes(math.all(tests))
    return Tiles(*map(ir.size_of, ops.branch(math.builder, is_tiled, many, one)))


def _row_bytes(skew: Skew, body: Region, storages: Sequence[Operand]) -> Size:
    """The bytes in one row of all that the sweeps go through."""
    arrays = dict.fromkeys(storages)
    for node, axis, *_ in skew.statements:
        for load in node.body.walk() if axis is not None else ():
            is_outer = isinstance(load.op, ops.View) and load.operands[0] in body.uses
            if is_outer and node.body.params[axis or 0] in load.sizes[0].leaves:
                arrays[load.operands[0]] = None
    return sum((ir.product(array.shape[1:]) * array.dtype.itemsize for array in arrays), ZERO)


def _least_bytes(preview: Preview, skew: Skew, shape: ir.Shape) -> Size:
    """The size from which arrays of this shape are tiled."""
    costs = []
    for node, axis, *_ in skew.statements:
        inside = list(ir.walk([node]))
        rank = sum(len(ops.boundary(each).indices) for each in inside if each.regions)
        if axis is None or rank < len(shape):
            return Size.of(LEAST_BYTES)
        costs.append(sum(map(analysis.scalar_cost, inside)))
    is_threaded = preview.math.at_least(ir.product(shape) * min(costs), _THREADED_WORK)
    return preview.math.either(is_threaded, LARGE_BYTES, LEAST_BYTES)
