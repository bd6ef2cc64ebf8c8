"""Matrix products on BLAS, through its Fortran interface, which is the same for every dtype.

BLAS stores by columns, so it sees each C-ordered matrix as its transpose: C.T = B.T @ A.T.
"""

from __future__ import annotations

from qiln.native.abi import Array, Blas, Word
from qiln.native.language import address
from qiln.native.runtime.buffers import clone, strides_of
from qiln.native.runtime.contexts import Context, release

AS_IS, TRANSPOSED, LOWER = ord("N"), ord("T"), ord("L")


def leading(matrix: Array, axis: Word) -> Word:
    """BLAS's leading dimension along `axis`, or 0 unless the other axis is contiguous."""
    strides, size, length = strides_of(matrix), matrix.itemsize, matrix.shape[1 - axis]
    if length > 1 and strides[1 - axis] != size:
        return 0
    if matrix.shape[axis] == 1:
        return length
    step = strides[axis] // size
    return step if step >= length and strides[axis] % size == 0 else 0


def prepare(context: Context, matrix: Array) -> Word:
    """Take a reference to the matrix, or to a copy in a layout that BLAS knows."""
    if leading(matrix, 0) or leading(matrix, 1):
        matrix.buffer.references += 1
        return 1
    return clone(context, matrix)


def matrix_by_vector(blas: Blas, matrix: Array, axis: Word, x: Word, step: Word, y: Word) -> None:
    """Sum over `axis` of the matrix times `x`, whose elements are `step` apart."""
    major = 0 if leading(matrix, 0) else 1
    order = AS_IS if major == axis else TRANSPOSED
    lead, unit = leading(matrix, major), 1
    blas.gemv(
        address(order), address(matrix.shape[1 - major]), address(matrix.shape[major]), blas.one,
        matrix.data, address(lead), x, address(step), blas.zero, y, address(unit), 1,
    )  # fmt: skip


def rank_update(context: Context, blas: Blas, matrix: Array, result: Word) -> Word:
    """The upper triangle of the matrix times its own transpose."""
    if not prepare(context, matrix):
        return 0
    n, k, triangle = matrix.shape[0], matrix.shape[1], LOWER
    order = TRANSPOSED if leading(matrix, 0) else AS_IS
    lead = leading(matrix, order == AS_IS)
    if max(max(n, k), lead) > blas.largest:
        return 0
    blas.syrk(
        address(triangle), address(order), address(n), address(k), blas.one, matrix.data,
        address(lead), blas.zero, result, address(n), 1, 1,
    )  # fmt: skip
    release(context, matrix.buffer)
    return 1


def on_blas(context: Context, blas: Blas, left: Array, right: Array, result: Word) -> Word:
    m, k, n = left.shape[0], left.shape[1], right.shape[1]
    if not prepare(context, left) or not prepare(context, right):
        return 0
    left_order = AS_IS if leading(left, 0) else TRANSPOSED
    right_order = AS_IS if leading(right, 0) else TRANSPOSED
    left_lead = leading(left, left_order == TRANSPOSED)
    right_lead = leading(right, right_order == TRANSPOSED)
    if max(max(max(m, n), k), max(left_lead, right_lead)) > blas.largest:
        return 0
    # Fortran takes every argument by address, and then the length of each string.
    if n == 1:
        step = right_lead if right_order == AS_IS else 1
        matrix_by_vector(blas, left, 1, right.data, step, result)
    elif m == 1:
        step = 1 if left_order == AS_IS else left_lead
        matrix_by_vector(blas, right, 0, left.data, step, result)
    else:
        blas.gemm(
            address(right_order), address(left_order), address(n), address(m), address(k),
            blas.one, right.data, address(right_lead), left.data, address(left_lead),
            blas.zero, result, address(n), 1, 1,
        )  # fmt: skip
    release(context, left.buffer)
    release(context, right.buffer)
    return 1
