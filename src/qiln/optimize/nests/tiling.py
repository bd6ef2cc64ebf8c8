"""Puts the loops of a nest in the order of least stride, and cuts them into tiles.

Each public function here gives a `Version` of the nest, or None. These apply, in this order.

- A box of independent iterations that strides in every order, as a transpose does, or only in the
  order written, becomes one kernel. The back end orders and tiles that. A transpose that cannot
  be a kernel, such as one in place, runs in strips of rows.
- A loop that walks memory in order moves inwards. If its iterations are independent, it leaves a
  loop over strips behind, for the threads and the cache.
- If an independent loop around it reads the same matrix in each iteration, a few of its iterations
  move inwards too, and share each row of that matrix while it is in the first cache.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from qiln import analysis, ops
from qiln.analysis.nests import (
    For,
    Item,
    Nest,
    Statement,
    carries_dependence,
    is_independent,
    load,
    references,
    statements,
)
from qiln.ir import Builder, Size, Var
from qiln.optimize.nests.contractions import Axis, spans, tabulated
from qiln.optimize.nests.interchange import extent_line, sink, widest
from qiln.optimize.nests.strides import better_inside, is_contiguous, is_reused, jumps, moves
from qiln.optimize.nests.versions import AtLeast, Version, mean_extents
from qiln.optimize.nests.writer import is_map, may_jam, perfect_nest

MIN_LENGTH, MIN_WORK = 24, 2000
"""The least iterations of a loop that becomes the innermost, and of the whole nest."""
MIN_SWEEP, MIN_PRODUCT = 2_000_000, 300_000
"""The least work of two loops and of more, if the back end could run them in vector lanes."""
MIN_PASSES = 8
"""The least iterations of the old innermost loop in that case."""
TILE_ROWS, TILE_COLUMNS, STRIP_COLUMNS, VECTOR = 8, 256, 1024, 16
MIN_TRANSPOSE, TRANSPOSED_ROWS, CACHED_ELEMENTS = 30_000, 32, 1 << 19
"""A transpose becomes a kernel from the first size on, and else takes strips from the last."""
SHARED_COLUMNS = 2048
"""Threads that keep writing narrower parts of the same rows take cache lines from each other."""


def in_tiles(nest: Nest) -> Version | None:
    """Tile a perfect nest whose innermost loop goes across the rows of some array."""
    band, refs = perfect_nest(nest.root), references([nest.root])
    root, (*outer, leaf) = nest.root, band
    # A kernel that is part of the nest has the best order of its own axes already.
    own = [loop for loop in band if loop is leaf or (leaf.kernel and loop.kernel is leaf.kernel)]
    far = [ref for ref in refs if all(jumps([ref], loop.counter) for loop in own)]
    along = [loop for loop in outer if any(is_contiguous(ref, loop.counter) for ref in far)]
    if not along or not leaf.is_leaf:
        return None
    extents = dict(zip(band, mean_extents(band), strict=True))
    tests = [AtLeast.of([extents[loop]], MIN_LENGTH) for loop in (*along, leaf)]
    tests.append(AtLeast.of(extents.values(), MIN_TRANSPOSE))
    if is_map(band, nest) and not any(n.regions for ref in refs for n in ref.statement.nodes):
        remark = "the nest runs as one kernel, in tiles that follow the order of memory"
        return Version([root], tests, [(root.location, remark)], long={leaf.counter})
    # Take a strip of rows at a time, and go down it. The lines of those rows stay in the cache.
    is_transpose = (
        len(band) == 2
        and not leaf.kernel
        and jumps(refs, root.counter) >= jumps(refs, leaf.counter)
    )
    if not is_transpose or extent_line(leaf, root) is None or carries_dependence(root):
        return None
    version = Version([], tests, [(root.location, "the nest runs in tiles that fit in the cache")])
    version.tests.append(AtLeast.of(extents.values(), CACHED_ELEMENTS))
    strips = version.cut_for_threads(root, band, TRANSPOSED_ROWS, TILE_ROWS)
    assert strips.inner is not None
    version.items.append(replace(strips, body=tuple(sink(strips.inner, lambda _: True))))
    return version


def _paths(items: Sequence[Item], wanted: Collection[Statement]) -> list[tuple[For, ...]]:
    return list(dict.fromkeys(path for each, path in statements(items) if each in wanted))


def _sunk(nest: Nest, loop: For, wanted: Collection[Statement], leaves: bool = True) -> list[Item]:
    """The loop moved in to the wanted statements, and into their own loops if it enters `leaves`.

    An array that each iteration makes gets another axis, so it must have one shape in all of them.
    """
    if any(loop.counter in analysis.leaves_of(array.shape) for array in nest.storages):
        return [loop]

    def enters(inner: For) -> bool:
        return (leaves or not inner.is_leaf) and bool(_paths([inner], wanted))

    return sink(loop, enters)


def _is_recurrence(loop: For) -> bool:
    return carries_dependence(loop, reorders_sums=True)


def _gains(nest: Nest, loop: For, wanted: Collection[Statement]) -> bool:
    """Whether the loop can become the innermost of all those statements, and loses no vectors."""
    # Branches that write are left to the back end, which runs them in vector lanes with masks.
    if any(statement.guards for statement, _ in statements([loop])):
        return False
    before = [path[-1] for path in _paths([loop], wanted)]
    after = [path[-1] for path in _paths(_sunk(nest, loop, wanted), wanted)]
    if any(leaf.counter is not loop.counter for leaf in after):
        return False
    return not any(map(_is_recurrence, after)) or all(map(_is_recurrence, before))


def _packed(version: Version, nest: Nest, loop: For) -> For:
    """Let the sums in a loop just inside the root read transposed copies of their matrices.

    In `for i: for j: for k: s += f(a[i, k], b[j, k])`, the loop on `j` is then the best innermost.
    """
    root, builder = nest.root, Builder(loop.location)
    if (line := extent_line(loop, root)) is None:
        return loop

    def packed(statement: Statement, leaf: For) -> Statement:
        axes, nodes = [Axis(leaf), Axis(widest(loop, root, line))], []
        for node in statement.nodes:
            if isinstance(node.op, ops.View) and spans(node, loop.counter, leaf.counter):
                is_fixed = node.operands[0] not in nest.storages and root.counter not in node.uses
                is_affine = statement.definitions.keys().isdisjoint(node.uses)
                if is_fixed and is_affine and leaf.counter in node.sizes[-1].leaves:
                    if (key := (node.operands[0], node.sizes)) not in tables:
                        tables[key] = tabulated(builder, statement, node.result, axes)
                    node = load(tables[key], tuple(axis.position for axis in axes), node.result)
            nodes.append(node)
        return replace(statement, nodes=tuple(nodes))

    body, tables = list(loop.body), dict[object, Var]()
    for k, leaf in enumerate(body):
        is_box = isinstance(leaf, For) and not any(leaf.moves_with(c.counter) for c in (root, loop))
        if is_box and isinstance(leaf, For) and leaf.is_leaf:
            each = [statement for statement, _ in statements([leaf])]
            if not any(statement.guards for statement in each):
                body[k] = replace(leaf, body=tuple(packed(statement, leaf) for statement in each))
    version.items += builder.block.nodes
    return replace(loop, body=tuple(body))


def in_best_order(nest: Nest) -> Version | None:
    """Reorder the root or a loop that is all of its body, or tile a nest that is in order."""
    band, version = perfect_nest(nest.root), Version()
    for depth, loop in enumerate(band):
        if (wanted := better_inside(loop)) and _gains(nest, loop, wanted):
            return _reordered(version, nest, band[:depth], loop, wanted)
    root, leaf = band[0], band[-1]
    if root.inner:
        loop = _packed(version, nest, root.inner)
        wanted = better_inside(loop) if version.items else set()
        is_free = wanted and not carries_dependence(root) and not carries_dependence(loop)
        if is_free and _gains(nest, loop, wanted):
            return _reordered(version, nest, [replace(root, body=(loop,))], loop, wanted)
    # A product-like nest that is in order still gains from strips, tiles and jamming.
    refs = references([leaf])
    if len(band) in (2, 3) and not jumps(refs, leaf.counter) and may_jam(band[-2], nest):
        summed = band[-2].counter
        if any(spans(node, summed, leaf.counter) for r in refs for node in r.statement.loads):
            return _reordered(Version(), nest, band[:-1], leaf, {ref.statement for ref in refs})
    return None


def _has_lanes(loop: For) -> bool:
    """Whether it is an independent loop around scalar loops, which the back end vectorises."""
    inside = [inner for _, path in statements([loop]) for inner in path[1:]]
    if not inside or any(inner.kernel for inner in inside):
        return False
    return is_independent(loop)


def _rewrites_rows(root: For, loop: For) -> bool:
    """Whether the nest sweeps over the same rows again and again, and writes them each time."""
    for ref in references([root]):
        steps = [moves(ref, each.counter) for each in ref.loops if each.counter is not loop.counter]
        if ref.writes and (False, True) in pairwise(steps):
            return True
    return False


def _tests(root: For, loop: For, path: Sequence[For]) -> list[AtLeast]:
    """The sizes from which it pays to make `loop` the innermost on this path from the root."""
    extents = dict(zip(path, mean_extents(path), strict=True))
    if not _has_lanes(loop):
        return [AtLeast.of([extents[loop]], MIN_LENGTH), AtLeast.of(extents.values(), MIN_WORK)]
    # In the cache, vector lanes do better than kernels, since their totals stay in registers.
    length = max(MIN_LENGTH, SHARED_COLUMNS // 4 if _rewrites_rows(root, loop) else 0)
    return [
        AtLeast.of([extents[loop]], length),
        AtLeast.of([extents[path[-1]]], MIN_PASSES),
        AtLeast.of(extents.values(), MIN_SWEEP if len(path) == 2 else MIN_PRODUCT),
    ]


def _least_width(root: For, loop: For, depth: int) -> int:
    """The narrowest strip that a thread should take. The more it writes, the wider it must be."""
    if _rewrites_rows(root, loop):
        return SHARED_COLUMNS
    writes = (ref for ref in references([root]) if ref.writes and len(ref.loops) == depth)
    is_sweep = any(all(moves(ref, each.counter) for each in ref.loops) for ref in writes)
    return TILE_COLUMNS if is_sweep else VECTOR


def _reordered(
    version: Version, nest: Nest, around: Sequence[For], loop: For, wanted: Collection[Statement]
) -> Version | None:
    """`loop` becomes the innermost of the wanted statements. It is alone in those `around`."""
    root = around[0] if around else loop
    path = max(_paths([root], wanted), key=len)
    version.long.add(loop.counter)
    version.ranges[loop.counter] = loop.start, loop.stop
    version.tests += _tests(root, loop, path)
    if not loop.is_leaf:
        version.remark(loop, "the loop moves inwards, to follow the order of memory")
    inside = (inner for _, loops in statements([loop]) for inner in loops)
    is_triangle = any(loop.moves_with(outer.counter) for outer in around)
    is_triangle |= any(inner.moves_with(loop.counter) for inner in inside)
    has_strips = not is_triangle and not carries_dependence(loop, within=root)

    def sunk(part: For | None, outer: Sequence[For]) -> tuple[Item, ...]:
        assert part is not None
        items = tuple(_sunk(nest, part, wanted))
        for each in reversed(outer):
            items = (replace(each, body=items),)
        return items

    if around and not carries_dependence(root):
        refs = [ref for ref in references([root]) if ref.statement in wanted]
        if len(path) != 3 or not is_reused(refs, root.counter, path[1].counter, path[2].counter):
            return None  # The root keeps the threads, and the loop inside gets its own turn.
        version.tests.append(AtLeast.of(mean_extents([root]), TILE_ROWS))
        strips = version.cut_for_threads(root, path, TILE_ROWS, 1)
        assert strips.inner is not None
        if has_strips:
            columns = version.cut(loop, version.cut_evenly(loop, Size.of(TILE_COLUMNS), VECTOR))
            rows = replace(strips.inner, body=sunk(columns.inner, around[1:]))
            tile = replace(columns, body=tuple(_sunk(nest, rows, wanted, leaves=False)))
        else:
            tile = replace(strips.inner, body=sunk(loop, around[1:]))
        version.items.append(replace(strips, body=(tile,)))
        version.remark(root, "the nest runs in tiles that reuse what is in the cache")
    elif has_strips:
        unit = _least_width(root, loop, len(path))
        strips = version.cut_for_threads(loop, path, max(STRIP_COLUMNS, unit), unit)
        version.items.append(replace(strips, body=sunk(strips.inner, around)))
        version.remark(loop, "the loop is cut into strips for the threads")
    elif around:
        return None
    else:
        version.items += sunk(loop, ())
    return version
