"""Products of stacks of real matrices, in the tiles of `llvm/tiles.py`, on qiln's own threads.

The method, and every cut of the inner axis, depend only on the sizes and the strides. So each
element is summed in the same order, however the rows and the columns are divided among threads.
"""

from __future__ import annotations

from qiln.native.abi import CHUNK_WORK, TILE_ROWS, Array, Record, Tiles, Word, state
from qiln.native.language import new, saturating_mul
from qiln.native.runtime.blocks import scratch
from qiln.native.runtime.buffers import strides_of
from qiln.native.runtime.stopping import stops
from qiln.native.runtime.threads import launch

PACKED, STREAMED, DOTTED = 0, 1, 2
"""The methods: from panels, from the right matrix where it lies, or by dot products."""
DEPTH_BYTES, BLOCK_BYTES = 1 << 11, 1 << 18
"""The right matrix is packed with so much of each column, and so much in all, to stay in L2."""
LEFT_TILES = 8
"""A left matrix with contiguous columns is packed for so many rows of tiles at a time."""
ROOM_BYTES = 3 * BLOCK_BYTES
"""The first two thirds hold the panels, with their spare rows."""
FEW_ROWS = 16
"""Up to here, a right matrix is not read often enough to be worth packing."""
BAND_ROWS, BAND_BYTES = 16, 1 << 14
"""The rows of the right matrix that are streamed together: so many, or more if they are short."""
STRIP_BYTES = 1 << 13
"""The most of each of those rows that one part takes."""
TALLEST, LEAST_ROWS = 256 * TILE_ROWS, 4 * TILE_ROWS
CALL_WORK = 128


class Product(Record):
    """`count` products of `m` by `k` with `k` by `n`, whose results lie one after another.

    Each is cut into parts of `height` rows, `width` columns and `depth` terms. If there are several
    `depth_parts`, each has a whole stack of results to itself. Of a product that `is_symmetric`,
    only the tiles that reach the diagonal or lie above it are computed.
    """

    tiles: Tiles
    left: Array
    right: Array
    product: Word
    size: Word
    count: Word
    m: Word
    k: Word
    n: Word
    row_step: Word
    left_step: Word
    right_step: Word
    column_step: Word
    is_symmetric: Word
    method: Word
    height: Word
    width: Word
    depth: Word
    row_parts: Word
    column_parts: Word
    depth_parts: Word


class Part(Record):
    """Its operands and its sizes. `diagonal` is its first row less its first column."""

    out: Word
    a: Word
    b: Word
    m: Word
    k: Word
    n: Word
    diagonal: Word


def matrix_at(matrices: Array, number: Word) -> Word:
    """Where a matrix of a stack starts. They are numbered in C order."""
    data, axis, strides = matrices.data, matrices.rank - 3, strides_of(matrices)
    while axis > 0:
        data += number % matrices.shape[axis] * strides[axis]
        number, axis = number // matrices.shape[axis], axis - 1
    return data + number * strides[0]


def pieces(length: Word, piece: Word) -> Word:
    return (length - 1) // piece + 1


def even_piece(length: Word, most: Word, unit: Word) -> Word:
    """The multiple of `unit` that cuts the length into as few pieces as `most` does, but evenly."""
    return pieces(pieces(length, pieces(length, most)), unit) * unit


def pass_rows(
    job: Product, part: Part, room: Word, first: Word, width: Word, done: Word, depth: Word
) -> None:
    """Pass the part's rows over the panels of `width` columns from `first` on."""
    tiles, size, step, packed = job.tiles, job.size, job.n * job.size, room + 2 * BLOCK_BYTES
    packs = job.row_step == size and job.left_step > 16 * size and width > 2 * tiles.lanes
    rows = min(part.m, first + width - part.diagonal) if job.is_symmetric else part.m
    i, tile = 0, 0
    while i < rows:
        height, left = min(rows - i, TILE_ROWS), part.a + i * job.row_step + done * job.left_step
        row_step, left_step, ahead = job.row_step, job.left_step, TILE_ROWS * job.row_step
        if packs and height == TILE_ROWS:
            if tile == 0:
                tiles.pack_left(
                    packed, left, left_step, depth, min((rows - i) // TILE_ROWS, LEFT_TILES)
                )
            row_step, left_step, ahead = size, TILE_ROWS * size, TILE_ROWS * size * depth
            left, tile = packed + tile * ahead, (tile + 1) % LEFT_TILES
        j = max(part.diagonal + i - first, 0) & -tiles.lanes if job.is_symmetric else 0
        multiply = (
            tiles.multiply_6 if height > 4 else tiles.multiply_4 if height > 2 else tiles.multiply_2
        )
        multiply(
            part.out + i * step + (first + j) * size, step, left, row_step, left_step,
            room + j * (depth + 1) * size, depth, height, width - j, done, ahead,
        )  # fmt: skip
        i += TILE_ROWS


def from_panels(job: Product, part: Part, first: Word) -> Word:
    """The part's columns from `first` on. Tells whether that worked."""
    size, lanes = job.size, job.tiles.lanes
    deepest, widest = part.k, part.n - first
    if deepest * size > DEPTH_BYTES:
        deepest = even_piece(part.k, DEPTH_BYTES // size, 4)
    if widest * deepest * size > BLOCK_BYTES:
        widest = even_piece(widest, BLOCK_BYTES // (size * deepest) & -lanes, lanes)
    while first < part.n:
        width, done = min(widest, part.n - first), 0
        while done < part.k:
            # A signal handler may have asked for other room meanwhile.
            depth, room = min(deepest, part.k - done), scratch(ROOM_BYTES)
            if not room:
                return 0
            right = part.b + done * job.right_step + first * job.column_step
            job.tiles.pack_right(room, right, job.right_step, job.column_step, depth, width)
            pass_rows(job, part, room, first, width, done, depth)
            done += depth
            if state.poll_flag and stops():
                return 0
        first += width
    return 1


def stream_bands(job: Product, part: Part, columns: Word) -> Word:
    """Read the right matrix once, a band of rows at a time, while the next band is prefetched."""
    tiles, step, done = job.tiles, job.n * job.size, 0
    deepest = BAND_ROWS if step * BAND_ROWS >= BAND_BYTES else min(BAND_BYTES // step, 256)
    passes = pieces(part.m, TILE_ROWS)
    tallest, advance = even_piece(part.m, TILE_ROWS, 2), tiles.lanes * job.size // passes
    while done < part.k:
        depth, right = min(deepest, part.k - done), part.b + done * job.right_step
        i, ahead = 0, right + depth * job.right_step
        while i < part.m:
            height = min(tallest, part.m - i)
            stream = tiles.stream_6 if height > 4 else tiles.stream_4
            stream = stream if height > 2 else tiles.stream_2 if height > 1 else tiles.stream_1
            stream(
                part.out + i * step, step, part.a + i * job.row_step + done * job.left_step,
                job.row_step, job.left_step, right, job.right_step, depth, height, columns, done,
                ahead, advance,
            )  # fmt: skip
            # Each pass prefetches its share, so that the memory is never idle.
            i, ahead = i + height, ahead + columns * job.size // passes
        done += depth
        if state.poll_flag and stops():
            return 0
    return 1


def multiply_part(job: Product, part: Part) -> Word:
    whole = part.n & -job.tiles.lanes if job.method == STREAMED else 0
    if whole and not stream_bands(job, part, whole):
        return 0
    if whole == part.n:
        return 1
    if job.m > 1:
        return from_panels(job, part, whole)
    job.tiles.dots(
        part.out + whole * job.size, part.b + whole * job.column_step, job.column_step, part.a,
        part.k, part.n - whole, job.right_step, job.left_step,
    )  # fmt: skip
    return 1


def multiply_parts(job: Product, begin: Word, end: Word, _: Word, __: Word) -> Word:
    part, each = new(Part), job.depth_parts * job.row_parts * job.column_parts
    for k in range(end - begin):
        matrix, layer, done, i, j = begin + k, 0, 0, 0, 0
        if each > 1:
            number, matrix = matrix % each, matrix // each
            j, number = number % job.column_parts * job.width, number // job.column_parts
            i, layer = number % job.row_parts * job.height, number // job.row_parts
            done = layer * job.depth
        part.out = job.product + (((layer * job.count + matrix) * job.m + i) * job.n + j) * job.size
        part.a = matrix_at(job.left, matrix) + i * job.row_step + done * job.left_step
        part.b = matrix_at(job.right, matrix) + done * job.right_step + j * job.column_step
        part.m, part.n = min(job.height, job.m - i), min(job.width, job.n - j)
        part.k, part.diagonal = min(job.depth, job.k - done), i - j
        if not (job.is_symmetric and i >= j + part.n) and not multiply_part(job, part):
            return 1
    return 0


def work_of(job: Product) -> Word:
    """In additions, or negative if that overflows. A few rows wait for memory, as four would."""
    each = saturating_mul(max(job.m, 3) * job.n, job.k // 4 + 1)
    return saturating_mul(each + CALL_WORK, job.count) if each >= 0 and each < 1 << 62 else -1


def cut(job: Product, work: Word) -> None:
    """Choose the `height` and the `width`: parts that suit the caches, and some for each thread."""
    lanes, m, n = job.tiles.lanes, job.m, job.n
    height, width = min(m, TALLEST), n
    if job.method == PACKED:
        width = min(n, BLOCK_BYTES // max(min(job.depth * job.size, DEPTH_BYTES), 64) & -lanes)
    elif job.method == STREAMED:
        width = min(n, STRIP_BYTES // job.size)
    wanted = (6 if state.threads > 1 else 1) * state.threads << job.is_symmetric
    wanted = min(wanted, work // CHUNK_WORK) if work >= 0 else wanted
    # A part packs its columns for all its rows, which costs more than reading the rows again.
    while job.count * job.depth_parts * pieces(m, height) * pieces(n, width) < wanted:
        if height >= 2 * LEAST_ROWS and (height > 2 * width or width < 4 * lanes):
            height //= 2
        elif width >= 4 * lanes:
            width //= 2
        else:
            break
    if job.method == DOTTED:
        width = min(width, (1 << 24) // job.depth + 1)  # It can be stopped only between parts.
    job.height, job.width = even_piece(m, height, TILE_ROWS), even_piece(n, width, lanes)
    job.row_parts, job.column_parts = pieces(m, job.height), pieces(n, job.width)


def run_product(job: Product) -> Word:
    """All is set up to `method`, and so are `depth` and `depth_parts`. Tells whether it worked."""
    work, job.method = work_of(job), PACKED
    if job.column_step == job.size and job.m <= FEW_ROWS and job.n >= job.tiles.lanes:
        job.method = STREAMED
    elif job.m == 1:
        job.method = DOTTED
    job.height, job.width, job.row_parts, job.column_parts = job.m, job.n, 1, 1
    if work < 0 or work >= 2 * CHUNK_WORK:
        cut(job, work)
    parts = job.count * job.depth_parts * job.row_parts * job.column_parts
    return launch(multiply_parts, job, parts, work)
