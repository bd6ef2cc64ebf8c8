"""Matrix products: what their strides allow, and whether they run in qiln's tiles or in BLAS.

The choice depends only on the sizes, the strides and the processor, so a call always gives the same
bits. Tiles are preferred where the two tie, because BLAS's threads keep spinning after each call,
on the cores that the next kernel needs.
"""

from __future__ import annotations

from qiln.native.abi import CHUNK_WORK, SWEPT_ROWS, Array, Blas, CInt, Tiles, Word, state
from qiln.native.language import c, new, stack
from qiln.native.runtime.blas_products import on_blas, rank_update
from qiln.native.runtime.buffers import bytes_of, clone, clone_on_threads, copy_elements, strides_of
from qiln.native.runtime.contexts import Context, allocate, release
from qiln.native.runtime.stopping import stops
from qiln.native.runtime.threads import launch
from qiln.native.runtime.tiled_products import (
    BAND_ROWS,
    FEW_ROWS,
    Product,
    even_piece,
    matrix_at,
    pieces,
    run_product,
    work_of,
)

IN_BLAS = -1
"""What `matmul` gives if its result may hold -0.0."""
THIN = 128
"""With an axis this short, BLAS spends as long on packing and clearing as on the product."""
MATCHED_BYTES = 64
"""The width of tiles that were measured to match BLAS at every size. It is that of AVX2."""
LEAST_SYMMETRIC = 48
MOST_LAYERS, LAYER_ELEMENTS, LEAST_DEPTH = 16, 1 << 17, 256
"""A result this small cannot keep the threads busy, so its sums are cut into layers."""
SHORT_STACK = 48
"""Matrices with fewer rows are worth a copy, if that lets them fold into one."""


def copy_record(target: Array, source: Array) -> None:
    c.memcpy(target, source, Array.SIZE + 16 * source.rank)


def set_matrix(matrices: Array, data: Word, size: Word) -> None:
    """Make the record a stack of one matrix, whose sizes and steps a `Product` has."""
    matrices.data, matrices.rank, matrices.itemsize = data, 3, size
    matrices.shape[0], matrices.shape[3] = 1, 0


def set_up(job: Product, tiles: Tiles, left: Array, right: Array, result: Word) -> None:
    row = left.rank - 2
    job.tiles, job.left, job.right, job.product = tiles, left, right, result
    job.size, job.count, job.is_symmetric = left.itemsize, 1, 0
    job.m, job.k, job.n = left.shape[row], left.shape[row + 1], right.shape[row + 1]
    job.row_step, job.left_step = strides_of(left)[row], strides_of(left)[row + 1]
    job.right_step, job.column_step = strides_of(right)[row], strides_of(right)[row + 1]
    for axis in range(row):
        job.count *= left.shape[axis]


def fold(job: Product) -> None:
    """Make rows of the last leading axes, while the right matrix stays and the rows run on."""
    left, right, axis = job.left, job.right, job.left.rank - 3
    while axis >= 0 and job.count > 1:
        length, step = left.shape[axis], strides_of(left)[axis]
        if length > 1:
            if strides_of(right)[axis] or (job.m > 1 and step != job.m * job.row_step):
                return
            job.row_step = job.row_step if job.m > 1 else step
            job.m, job.count = job.m * length, job.count // length
            left.shape[axis], right.shape[axis] = 1, 1
        axis -= 1


def is_shared(matrices: Array) -> Word:
    """Whether the whole stack is one matrix."""
    for axis in range(matrices.rank - 2):
        if matrices.shape[axis] > 1 and strides_of(matrices)[axis]:
            return 0
    return 1


def transpose(job: Product) -> None:
    """`a @ b` becomes `b.T @ a.T`."""
    job.left, job.right, job.m, job.n = job.right, job.left, job.n, job.m
    job.row_step, job.column_step = job.column_step, job.row_step
    job.left_step, job.right_step = job.right_step, job.left_step


def is_symmetric(job: Product) -> Word:
    """Whether each right matrix is the transpose of the left one, in the same memory."""
    for axis in range(job.left.rank - 2):
        if job.left.shape[axis] > 1 and strides_of(job.left)[axis] != strides_of(job.right)[axis]:
            return 0
    same_steps = job.row_step == job.column_step and job.left_step == job.right_step
    return same_steps and job.left.data == job.right.data and job.m == job.n


def mirror_rows(job: Product, begin: Word, end: Word, _: Word, __: Word) -> Word:
    """Fill bands of eight rows from the columns above the diagonal."""
    n, size, bands = job.n, job.size, pieces(job.n, 8)
    for k in range(end - begin):
        matrix, first = job.product + (begin + k) // bands * n * n * size, (begin + k) % bands * 8
        stop = min(first + 8, n)
        for j in range(stop - 1):
            i = max(first, j + 1)
            source, target = matrix + (j * n + i) * size, matrix + (i * n + j) * size
            for row in range(stop - i):
                if size == 4:
                    CInt(target + row * n * 4).value = CInt(source + row * 4).value
                else:
                    (target + row * n * size)[0] = (source + row * size)[0]
                    (target + row * n * size)[size // 16] = (source + row * size)[size // 16]
    return 0


def mirror(job: Product) -> Word:
    return launch(mirror_rows, job, job.count * pieces(job.n, 8), job.count * job.n * job.n)


def add_layers(
    blas: Blas, tiles: Tiles, result: Word, layers: Word, count: Word, n: Word, size: Word
) -> Word:
    """The sum of `count` rows of `n` elements, as a row of ones times them."""
    job, ones, rows = new(Product), new(Array, 6), new(Array, 6)
    set_matrix(ones, blas.one, size)
    set_matrix(rows, layers, size)
    job.tiles, job.left, job.right, job.product, job.size = tiles, ones, rows, result, size
    job.count, job.m, job.k, job.n, job.is_symmetric = 1, 1, count, n, 0
    job.row_step, job.left_step, job.right_step, job.column_step = 0, 0, n * size, size
    job.depth, job.depth_parts = count, 1
    return run_product(job)


def in_tiles(context: Context, blas: Blas, job: Product) -> Word:
    result, elements = job.product, job.count * job.m * job.n
    job.depth, job.depth_parts = job.k, 1
    # Dot products divide among the threads as they are, unless there are few.
    most = 64 if job.m == 1 and job.right_step == job.size else LAYER_ELEMENTS
    least = max(LEAST_DEPTH, elements >> 5)  # Adding a layer must cost little beside making it.
    if elements <= most and job.k >= 2 * least:
        work = work_of(job)
        wanted = min(MOST_LAYERS, work // CHUNK_WORK) if work >= 0 else MOST_LAYERS
        job.depth = even_piece(job.k, max(pieces(job.k, max(wanted, 1)), least), 16)
        job.depth_parts = pieces(job.k, job.depth)
    if job.depth_parts == 1:
        return run_product(job) and (not job.is_symmetric or mirror(job))
    layers = allocate(context, job.depth_parts * elements * job.size)
    if not layers:
        return 0
    job.product = layers.block
    if job.is_symmetric:
        c.memset(layers.block, 0, job.depth_parts * elements * job.size)
    worked = run_product(job)
    job.product = result
    worked = worked and add_layers(
        blas, job.tiles, result, layers.block, job.depth_parts, elements, job.size
    )
    release(context, layers)
    return worked and (not job.is_symmetric or mirror(job))


def as_transposed(context: Context, blas: Blas, job: Product) -> Word:
    """A few rows times a large matrix with contiguous columns, which then needs no packing."""
    result, size, m, n = job.product, job.size, job.m, job.n
    turned, source, steps = allocate(context, m * n * size), new(Array, 4), stack(2)
    if not turned:
        return 0
    transpose(job)
    job.product, source.data, source.rank, source.itemsize = turned.block, turned.block, 2, size
    source.shape[0], source.shape[1], source.shape[2], source.shape[3] = m, n, size, m * size
    steps[0], steps[1] = n * size, size
    worked = in_tiles(context, blas, job) and copy_elements(result, steps, source, 1)
    release(context, turned)
    return worked


def with_dense_vector(context: Context, blas: Blas, job: Product) -> Word:
    """Dot products run in vectors only if both factors are contiguous."""
    vector = new(Array, 6)
    vector.data, vector.rank, vector.itemsize = job.left.data, 1, job.size
    vector.shape[0], vector.shape[1] = job.k, job.left_step
    if not clone(context, vector):
        return 0
    set_matrix(vector, vector.data, job.size)
    job.left, job.left_step = vector, job.size
    worked = in_tiles(context, blas, job)
    release(context, vector.buffer)
    return worked


def set_steps(matrix: Array, rows: Word, columns: Word, row_step: Word, column_step: Word) -> None:
    matrix.rank, matrix.shape[0], matrix.shape[1] = 2, rows, columns
    matrix.shape[2], matrix.shape[3] = row_step, column_step


def in_blas(context: Context, blas: Blas, job: Product) -> Word:
    a, b = new(Array, 4), new(Array, 4)
    for number in range(job.count):
        a.buffer, a.data, a.itemsize = job.left.buffer, matrix_at(job.left, number), job.size
        b.buffer, b.data, b.itemsize = job.right.buffer, matrix_at(job.right, number), job.size
        set_steps(a, job.m, job.k, job.row_step, job.left_step)
        set_steps(b, job.k, job.n, job.right_step, job.column_step)
        result = job.product + number * job.m * job.n * job.size
        if job.is_symmetric:
            worked = rank_update(context, blas, a, result)
        else:
            worked = on_blas(context, blas, a, b, result)
        if not worked or (state.poll_flag and stops()):
            return 0
    return not job.is_symmetric or mirror(job)


def matmul(
    context: Context,
    blas: Blas,
    left: Array,
    right: Array,
    result: Word,
    tiles: Tiles,
    is_tiled: Word,
) -> Word:
    """Fill the C-ordered `result` from two stacks of matrices. It gives 0 if that failed.

    Complex numbers have no `tiles`.
    """
    job, a, b = new(Product), new(Array, 2 * left.rank), new(Array, 2 * left.rank)
    copy_record(a, left)
    copy_record(b, right)
    set_up(job, tiles, a, b, result)
    if not bytes_of(left) or not bytes_of(right):
        c.memset(result, 0, job.count * job.m * job.n * job.size)
        return 1
    fold(job)
    if job.count > 1 and job.m < SHORT_STACK and job.n >= 16 and is_shared(right):
        copy_record(a, left)
        if not clone_on_threads(context, a):
            return 0
        worked = matmul(context, blas, a, right, result, tiles, is_tiled)
        release(context, a.buffer)
        return worked
    if job.n == 1 and job.m > 1:
        # One column lies in memory as one row does.
        transpose(job)
        fold(job)
    is_square = job.m > 1 and is_symmetric(job)
    is_thin = min(min(job.m, job.n), job.k) <= THIN
    if not tiles or not (is_thin or is_tiled or tiles.lanes * job.size == MATCHED_BYTES):
        job.is_symmetric = is_square
        return IN_BLAS if in_blas(context, blas, job) else 0
    # Short sums are the same for an element and its mirror image, so a tiny product needs no copy.
    job.is_symmetric = is_square and (job.n >= LEAST_SYMMETRIC or job.k > BAND_ROWS)
    if job.count == 1 and job.right_step == job.size and job.column_step != job.size:
        if job.m == 1 and job.left_step != job.size and job.n >= SWEPT_ROWS and job.k >= 32:
            return with_dense_vector(context, blas, job)
        if job.m > 1 and job.m <= 2 * FEW_ROWS and job.n >= 8 * job.m and job.k >= 64:
            return as_transposed(context, blas, job)
    return in_tiles(context, blas, job)
