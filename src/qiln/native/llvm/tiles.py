"""The innermost steps of a real matrix product, built once for each dtype and vector width.

A *tile* is a few rows of the product, two registers wide, that stay in registers while the factors
pass by. A *panel* is a copy of the right matrix's columns for one tile, row after row. `library`
defines the record `Tiles`, which has the address of each routine here. All steps are in bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln.ir import DType
from qiln.native.abi import SWEPT_ROWS, TILE_ROWS, Tiles
from qiln.native.llvm import lanes
from qiln.native.llvm.lanes import Lanes, word
from qiln.native.llvm.llvm_text import Code, Module

PREFIX = "qiln.tiles."
_UNROLL = 4
_RUN = 4096
"""A dot product is summed from zero again after so many terms, to keep its rounding error small."""


def symbol(dtype: DType, count: int, keeps_sign: bool = False) -> str:
    """Tiles that `keeps_sign` sum from -0.0, so they give -0.0 where every term is that."""
    return f"{PREFIX}{dtype.name}.{count}{'.signed' * keeps_sign}"


class _Routine:
    """One function on tiles of `count` columns. All its parameters are words."""

    def __init__(self, module: Module, dtype: DType, count: int, keeps_sign: bool) -> None:
        self.keeps_sign = keeps_sign
        self.code, self.dtype, self.count, self.size = Code(module), dtype, count, dtype.itemsize
        self.names: list[str] = []
        self.zero = word(self.code, "0")

    def params(self, names: str) -> list[Lanes]:
        self.names = names.split()
        return [word(self.code, f"%{name}") for name in self.names]

    def define(self, name: str) -> str:
        self.code.do("ret i64 0")
        self.code.define("i64", name, ", ".join(f"i64 %{param}" for param in self.names))
        return f"ptrtoint (ptr @{name} to i64)"

    def pointer(self, address: Lanes, offset: Lanes | int = 0) -> str:
        start = self.code.let(f"inttoptr {address} to ptr")
        return self.code.offset(start, offset if isinstance(offset, int) else offset.ref)

    def load(self, address: Lanes, offset: Lanes | int = 0, count: int = 1) -> Lanes:
        return lanes.load(self.code, self.dtype, self.pointer(address, offset), count).parts[0]

    def prefetch(self, address: Lanes, offset: Lanes | int = 0) -> None:
        options = [("i32", option) for option in "031"]  # To read, into every cache, as data.
        self.code.call("void", "llvm.prefetch.p0", self.pointer(address, offset), *options)

    def zeros(self, height: int, count: int) -> list[Lanes]:
        return [Lanes.of(self.code, -0.0 if self.keeps_sign else 0, self.dtype, count)] * height

    def rows(self, first: Lanes, step: Lanes | int, rows: Lanes, height: int) -> list[Lanes]:
        """Where each row starts. Past the last of the `rows`, that one is computed again."""
        return [first + (rows - 1).intrinsic("smin", k) * step for k in range(height)]

    def add_terms(
        self, lefts: Sequence[Lanes], along: Lanes, row: Lanes, totals: Sequence[Lanes]
    ) -> list[Lanes]:
        factors = (self.load(left, along).spread(row.count) for left in lefts)
        return [f.intrinsic("fmuladd", row, t) for f, t in zip(factors, totals, strict=True)]

    def put(self, sums: Sequence[Lanes], places: Sequence[Lanes], at: Lanes, adds: Lanes) -> None:
        """Store a tile, or add it to what is there. Only `keeps_sign` lets an element be -0.0.

        Each stretch of the inner axis is summed from zero. Running on from the last one's totals,
        the rounding errors of a long axis would grow with its whole length.
        """
        sums = sums if self.keeps_sign else [each + 0 for each in sums]
        with self.code.when(adds.differs(0).ref) as blocks:
            added = [s + self.load(p, at, s.count) for s, p in zip(sums, places, strict=True)]
        totals = [a.merge(b, blocks) for a, b in zip(sums, added, strict=True)]
        for total, place in zip(totals, places, strict=True):
            lanes.store(total, self.pointer(place, at))

    def put_first(
        self, sums: list[Lanes], places: Sequence[Lanes], at: Lanes, adds: Lanes, columns: Lanes
    ) -> None:
        """The first `columns`, a power of two at a time. Masked stores are slow or missing."""
        width = sums[0].count
        while width:
            low = [s if s.count == width else s.shuffle(range(width)) for s in sums]
            with self.code.when((columns & width).differs(0).ref) as blocks:
                self.put(low, places, at, adds)
                rest = [s.shuffle(range(width, 2 * width)) if s.count > width else s for s in sums]
                further = at + width * self.size
            sums = [a.merge(b, blocks) for a, b in zip(low, rest, strict=True)]
            at, width = at.merge(further, blocks), width // 2


def _transposed(pieces: list[Lanes]) -> list[Lanes]:
    """From a piece of each column, whole registers of rows. No shuffle leaves its 16 bytes."""
    side = pieces[0].count
    vectors = []
    for first in range(side):
        parts = pieces[first::side]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [a.shuffle(range(2 * a.count), b) for a, b in pairs]
        vectors += parts
    width, half = len(pieces), side // 2
    low = [
        start + k + other
        for start in range(0, width, side)
        for k in range(half)
        for other in (0, width)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle([k + skip for k in low], b) for a, b in pairs for skip in (0, half)]
    return vectors


def _pack_right(f: _Routine) -> None:
    """Copy the right matrix into panels. A spare row after each keeps them apart in the cache."""
    panels, right, row_step, column_step, depth, columns = f.params(
        "panels right row_step column_step depth columns"
    )
    count, size = f.count, f.size
    dense = column_step.equals(size).choose(columns & -count, 0)
    column_bytes = (depth + 1) * size

    def copy_row(k: Lanes) -> None:
        source, target = right + k * row_step, panels + k * (count * size)

        def copy(j: Lanes) -> None:
            f.prefetch(source + row_step * 8, j * size)
            lanes.store(f.load(source, j * size, count), f.pointer(target, j * column_bytes))

        lanes.for_range(f.zero, dense, count, copy)

    def gather_panel(j: Lanes) -> None:
        # Past the last column, that one is repeated.
        taken = lanes.positions(f.code, count).intrinsic("smin", (columns - j - 1).spread(count))
        offsets = taken * column_step.spread(count)
        source, target = right + j * column_step, panels + j * column_bytes

        def copy(k: Lanes) -> None:
            row = lanes.gather(f.dtype, f.pointer(source, k * row_step), offsets)
            lanes.store(row, f.pointer(target, k * (count * size)))

        def turn(k: Lanes) -> None:
            for first in (0, count // 2):
                pieces = [f.load(starts[first + c], k * size, side) for c in range(count // 2)]
                for r, row in enumerate(_transposed(pieces)):
                    lanes.store(
                        row, f.pointer(target + (r * count + first) * size, k * (count * size))
                    )

        starts, side = f.rows(source, column_step, columns - j, count), 16 // size
        limit = row_step.equals(size).choose(depth - (side - 1), 0)
        (rest,) = lanes.for_range(f.zero, limit, side, turn)
        lanes.for_range(rest, depth, 1, copy)

    lanes.for_range(f.zero, (dense > 0).choose(depth, 0), 1, copy_row)
    lanes.for_range(dense, columns, count, gather_panel)


def _pack_left(f: _Routine) -> None:
    """Copy the rows of so many tiles together, from a left matrix whose columns are contiguous."""
    packed, left, column_step, depth, tiles = f.params("packed left column_step depth tiles")
    piece = TILE_ROWS * f.size

    def copy_column(k: Lanes) -> None:
        source, target = left + k * column_step, packed + k * piece

        def copy(tile: Lanes) -> None:
            f.prefetch(source + column_step * 8, tile * piece)
            column = f.load(source, tile * piece, TILE_ROWS)
            lanes.store(column, f.pointer(target, tile * depth * piece))

        lanes.for_range(f.zero, tiles, 1, copy)

    lanes.for_range(f.zero, depth, 1, copy_column)


def _multiply(f: _Routine, height: int) -> None:
    """A row of tiles, from panels. The last tile prefetches what lies `ahead` of the left rows."""
    product, step, left, row_step, column_step, panels, depth, rows, columns, adds, ahead = (
        f.params("product step left row_step column_step panels depth rows columns adds ahead")
    )
    count, size, half = f.count, f.size, f.count // 2
    lefts, places = f.rows(left, row_step, rows, height), f.rows(product, step, rows, height)

    def tile(j: Lanes, width: int, prefetches: bool) -> list[Lanes]:
        panel = panels + j * (depth + 1) * size
        for place in places:
            f.prefetch(place + (count * size - 1), j * size)

        def add(unroll: int, k: Lanes, *carried: Lanes) -> list[Lanes]:
            along, *totals = carried
            for source in lefts if prefetches and unroll > 1 else ():
                f.prefetch(source, along + ahead)
            row = panel + k * (count * size)
            for u in range(unroll):
                totals = f.add_terms(lefts, along, f.load(row, u * count * size, width), totals)
                along = _opaque(along + column_step)
            return [along, *totals]

        start = f.zero, *f.zeros(height, width)
        k, *middle = lanes.for_range(
            f.zero, depth - (_UNROLL - 1), _UNROLL, partial(add, _UNROLL), *start
        )
        return lanes.for_range(k, depth, 1, partial(add, 1), *middle)[2:]

    def whole(j: Lanes) -> None:
        f.put(tile(j, count, False), places, j * size, adds)

    (last,) = lanes.for_range(f.zero, columns - count, count, whole)
    rest = columns - last
    for width, fits in ((count, rest > half), (half, rest <= half)):
        with f.code.when(fits.ref):
            f.put_first(tile(last, width, True), places, last * size, adds, rest)


def _opaque(value: Lanes) -> Lanes:
    """Hidden from LLVM, which would give each address of an unrolled loop its own register."""
    return value.let(f'call i64 asm "", "=r,0"({value})')


def _stream(f: _Routine, height: int) -> None:
    """A row of whole tiles, from a right matrix with contiguous rows, which is read where it lies.

    It prefetches from `ahead` on, and moves on there by `advance` for each tile.
    """
    product, step, left, row_step, column_step, right, right_step, depth, rows, columns, *more = (
        f.params(
            "product step left row_step column_step right right_step depth rows columns "
            "adds ahead advance"
        )
    )
    (adds, ahead, advance), count, size = more, f.count, f.size
    lefts, places = f.rows(left, row_step, rows, height), f.rows(product, step, rows, height)

    def tile(j: Lanes, later: Lanes) -> list[Lanes]:
        source = right + j * size

        def add(k: Lanes, *totals: Lanes) -> list[Lanes]:
            down = k * right_step
            # Where few steps lie between the loads, the processor prefetches better unaided.
            for line in range(0, count * size, 64) if height > 2 else ():
                f.prefetch(later + line, down)
            return f.add_terms(lefts, k * column_step, f.load(source, down, count), totals)

        _, *sums = lanes.for_range(f.zero, depth, 1, add, *f.zeros(height, count))
        f.put(sums, places, j * size, adds)
        return [later + advance]

    lanes.for_range(f.zero, columns, count, tile, ahead)


def _total(vector: Lanes) -> Lanes:
    while (count := vector.count) > 1:
        vector = vector.shuffle(range(count // 2)) + vector.shuffle(range(count // 2, count))
    return vector


def _dot_products(
    f: _Routine,
    rows: Sequence[Lanes],
    vector: Lanes,
    depth: Lanes,
    steps: Sequence[Lanes],
    width: int,
    also: Callable[[Lanes, int], None] = lambda at, count: None,
) -> list[Lanes]:
    """Each row times the vector. `steps` has the step along the rows, and that along the vector."""
    is_dense = steps[0].equals(f.size) & steps[1].equals(f.size)

    def add(count: int, k: Lanes, *totals: Lanes) -> list[Lanes]:
        at, along = (k * step for step in steps) if count == 1 else [k * f.size] * 2
        factor, terms = f.load(vector, along, count), [f.load(row, at, count) for row in rows]
        for row in rows if count > 1 else ():
            f.prefetch(row + 192, at)
        also(at, count)
        return [x.intrinsic("fmuladd", factor, t) for x, t in zip(terms, totals, strict=True)]

    def run(first: Lanes, *totals: Lanes) -> list[Lanes]:
        end, sums = (first + _RUN).intrinsic("smin", depth), f.zeros(len(rows), 1)
        limit = is_dense.choose(end - (width - 1), first)
        with f.code.when((first < limit).ref) as blocks:
            start = f.zeros(len(rows), width)
            rest, *vectors = lanes.for_range(first, limit, width, partial(add, width), *start)
            folded = list(map(_total, vectors))
        rest, *sums = (
            a.merge(b, blocks) for a, b in zip([first, *sums], [rest, *folded], strict=True)
        )
        _, *sums = lanes.for_range(rest, end, 1, partial(add, 1), *sums)
        return [a + b for a, b in zip(totals, sums, strict=True)]

    return lanes.for_range(f.zero, depth, _RUN, run, *f.zeros(len(rows), 1))[1:]


def _dots(f: _Routine) -> None:
    """A matrix times a vector."""
    product, matrix, row_step, vector, depth, rows, *steps = f.params(
        "product matrix row_step vector depth rows column_step vector_step"
    )

    def group(i: Lanes) -> None:
        sources = f.rows(matrix + i * row_step, row_step, rows - i, SWEPT_ROWS)
        sums = _dot_products(f, sources, vector, depth, steps, f.count)
        places = f.rows(product + i * f.size, f.size, rows - i, SWEPT_ROWS)
        for total, place in zip(sums, places, strict=True):
            lanes.store(total, f.pointer(place))

    lanes.for_range(f.zero, rows, SWEPT_ROWS, group)


def _sweep(f: _Routine, height: int) -> None:
    """The dot products of some contiguous rows, while `others` are weighted and added to `sums`."""
    product, matrix, row_step, vector, depth, sums, others, weights = f.params(
        "product matrix row_step vector depth sums others weights"
    )
    width = f.count // 2
    rows, added = ([first + row_step * k for k in range(height)] for first in (matrix, others))
    factors = {1: [f.load(weights, k * f.size) for k in range(height)]}
    factors[width] = [factor.spread(width) for factor in factors[1]]

    def add_rows(at: Lanes, count: int) -> None:
        total = f.load(sums, at, count)
        for row, factor in zip(added, factors[count], strict=True):
            total = f.load(row, at, count).intrinsic("fmuladd", factor, total)
        lanes.store(total, f.pointer(sums, at))

    steps = [depth.like(f.size)] * 2
    for k, total in enumerate(_dot_products(f, rows, vector, depth, steps, width, add_rows)):
        lanes.store(total, f.pointer(product, k * f.size))


_ROUTINES: dict[str, Callable[[_Routine], None]] = {
    "pack_right": _pack_right,
    "pack_left": _pack_left,
    **{f"multiply_{rows}": partial(_multiply, height=rows) for rows in (2, 4, TILE_ROWS)},
    **{f"stream_{rows}": partial(_stream, height=rows) for rows in (1, 2, 4, TILE_ROWS)},
    "dots": _dots,
    "sweep": partial(_sweep, height=SWEPT_ROWS),
    "sweep_one": partial(_sweep, height=1),
}


def library(wanted: str) -> str:
    """The module that defines a `symbol`."""
    name, count, *signed = wanted.removeprefix(PREFIX).split(".")
    module, dtype = Module(), np.dtype(name)
    fields: dict[str, Any] = {"lanes": int(count)}
    for field, write in _ROUTINES.items():
        write(routine := _Routine(module, dtype, int(count), bool(signed)))
        fields[field] = routine.define(f"{wanted}.{field}")
    words = [f"i64 {each}" for each in Tiles.pack(**fields)]
    module.definitions[wanted] = f"@{wanted} = constant [{len(words)} x i64] [{', '.join(words)}]"
    return str(module)
