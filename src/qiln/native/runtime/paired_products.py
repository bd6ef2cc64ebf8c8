"""Two matrix-vector products in one pass, where they turn out to have the same large matrix."""

from __future__ import annotations

from qiln.native.abi import CHUNK_WORK, SWEPT_ROWS, Array, Blas, Record, Tiles, Word, state
from qiln.native.language import c, new, saturating_mul, stack
from qiln.native.runtime.buffers import next_array, strides_of
from qiln.native.runtime.contexts import Context, allocate, release
from qiln.native.runtime.products import MOST_LAYERS, add_layers, copy_record, matmul
from qiln.native.runtime.stopping import stops
from qiln.native.runtime.threads import launch
from qiln.native.runtime.tiled_products import even_piece, pieces

LEAST_ELEMENTS = 1 << 15
"""A smaller matrix is still in the cache for the second product."""
LAYER_ROWS = 32
"""Each layer of rows has its own sums, which are worth having only for so many rows."""


class Sweep(Record):
    """`dots = matrix @ vector` and `weights @ matrix`, whose `layers` each sum `height` rows.

    Where the weights are the dots, they `lag` by one group of rows.
    """

    tiles: Tiles
    matrix: Array
    vector: Word
    dots: Word
    weights: Word
    layers: Word
    height: Word
    lags: Word


def sweep_rows(job: Sweep, sums: Word, first: Word, stop: Word, height: Word) -> Word:
    """Whole groups of `height` rows. Tells whether it came to their end."""
    matrix, size, step = job.matrix, job.matrix.itemsize, strides_of(job.matrix)[1]
    sweep, n = job.tiles.sweep if height > 1 else job.tiles.sweep_one, matrix.shape[2]
    if job.lags and first < stop:
        rows = matrix.data + first * step
        job.tiles.dots(job.dots + first * size, rows, step, job.vector, n, height, size, size)
    spare = stack(SWEPT_ROWS)
    while first < stop:
        ahead = first + height if job.lags else first
        dots, rows = job.dots + ahead * size, matrix.data + ahead * step
        if ahead == stop:
            dots, rows = spare, rows - height * step  # The last group has none after it.
        sweep(
            dots,
            rows,
            step,
            job.vector,
            n,
            sums,
            matrix.data + first * step,
            job.weights + first * size,
        )
        first += height
        if state.poll_flag and stops():
            return 0
    return 1


def sweep_layers(job: Sweep, begin: Word, end: Word, _: Word, __: Word) -> Word:
    row_bytes = job.matrix.shape[2] * job.matrix.itemsize
    for k in range(end - begin):
        first, sums = (begin + k) * job.height, job.layers + (begin + k) * row_bytes
        stop = min(first + job.height, job.matrix.shape[1])
        rest = stop - (stop - first) % SWEPT_ROWS
        c.memset(sums, 0, row_bytes)
        if not (
            sweep_rows(job, sums, first, rest, SWEPT_ROWS) and sweep_rows(job, sums, rest, stop, 1)
        ):
            return 1
    return 0


def both_ways(context: Context, blas: Blas, job: Sweep, sums: Word) -> Word:
    m, n, size = job.matrix.shape[1], job.matrix.shape[2], job.matrix.itemsize
    work = saturating_mul(m, n)
    wanted = max(min(MOST_LAYERS, work // CHUNK_WORK), 1) if work >= 0 else MOST_LAYERS
    job.height = even_piece(m, max(pieces(m, wanted), LAYER_ROWS), SWEPT_ROWS)
    count = pieces(m, job.height)
    layers = allocate(context, saturating_mul(count * size, n))
    if not layers:
        return 0
    job.layers = layers.block
    worked = launch(sweep_layers, job, count, work)
    worked = worked and add_layers(blas, job.tiles, sums, layers.block, count, n, size)
    release(context, layers)
    return worked


def same_way(
    context: Context,
    blas: Blas,
    matrix: Array,
    x: Array,
    y: Array,
    first: Word,
    second: Word,
    tiles: Tiles,
) -> Word:
    """The two vectors are the rows of one matrix, which multiplies the transpose."""
    m, n, size = matrix.shape[1], matrix.shape[2], matrix.itemsize
    rows, turned, both = new(Array, 6), new(Array, 6), allocate(context, 2 * m * size)
    if not both:
        return 0
    copy_record(rows, x)
    rows.shape[1], rows.shape[2] = 2, n
    strides_of(rows)[1], strides_of(rows)[2] = y.data - x.data, size
    copy_record(turned, matrix)
    turned.shape[1], turned.shape[2] = n, m
    strides_of(turned)[1], strides_of(turned)[2] = strides_of(matrix)[2], strides_of(matrix)[1]
    worked = matmul(context, blas, rows, turned, both.block, tiles, 1)
    c.memcpy(first, both.block, m * size)
    c.memcpy(second, both.block + m * size, m * size)
    release(context, both)
    return worked


def is_same(a: Array, b: Array, turned: Word) -> Word:
    """Whether the matrix `b` is `a`, or else its transpose."""
    for axis in range(2):
        own, other = 1 + axis, 1 + (axis ^ turned)
        if a.shape[own] != b.shape[other] or strides_of(a)[own] != strides_of(b)[other]:
            return 0
    return a.data == b.data


def is_sweepable(matrix: Array) -> Word:
    is_dense = strides_of(matrix)[2] == matrix.itemsize
    return is_dense and matrix.shape[1] >= 2 * LAYER_ROWS and matrix.shape[2] >= 16


def matvec_pair(
    context: Context, blas: Blas, a: Array, first: Word, second: Word, tiles: Tiles
) -> Word:
    """`first = a @ x` and `second = b @ y`, whose four records follow one another."""
    x = next_array(a)
    b = next_array(x)
    y, job, size = next_array(b), new(Sweep), a.itemsize
    are_dense = strides_of(x)[1] == size and strides_of(y)[1] == size
    if are_dense and a.shape[1] * a.shape[2] >= LEAST_ELEMENTS:
        job.tiles, job.lags = tiles, y.data == first
        if is_same(a, b, 1) and is_sweepable(a):
            job.matrix, job.vector, job.dots, job.weights = a, x.data, first, y.data
            return both_ways(context, blas, job, second)
        if is_same(a, b, 1) and is_sweepable(b) and not job.lags:
            job.matrix, job.vector, job.dots, job.weights = b, y.data, second, x.data
            return both_ways(context, blas, job, first)
        if is_same(a, b, 0) and not job.lags:
            return same_way(context, blas, a, x, y, first, second, tiles)
    return matmul(context, blas, a, x, first, tiles, 1) and matmul(
        context, blas, b, y, second, tiles, 1
    )
