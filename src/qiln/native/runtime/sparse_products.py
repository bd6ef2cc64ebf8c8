"""Structural zeros in matrix products, which BLAS knows nothing of.

A derivative's structural zero is stored as -0.0, and must give zero even where it meets an infinity
or a NaN. This runs after the product, and computes again the rows where one did. It is here and
not in each program, so that it costs no compile time.
"""

from __future__ import annotations

from qiln.native.abi import Array, Blas, CInt, Word
from qiln.native.language import c, new, stack
from qiln.native.runtime.blas_products import on_blas
from qiln.native.runtime.buffers import clone, strides_of
from qiln.native.runtime.contexts import Context, allocate, release
from qiln.native.runtime.products import IN_BLAS
from qiln.native.runtime.tiled_products import matrix_at

SINGLE_EXPONENT, DOUBLE_EXPONENT = 0x7F800000, 0x7FF00000
"""In the highest 32 bits of a number. They are all set in an infinity or a NaN."""


def mend_product(
    context: Context,
    blas: Blas,
    left: Array,
    right: Array,
    result: Word,
    side: Word,
    part: Word,
    encodes: Word,
    outcome: Word,
) -> Word:
    """`side` is the factor with structural zeros, and `part` the bytes of a real number.

    If it `encodes`, -0.0 marks the structural zeros of the result too. Tells whether that worked.
    For the right factor it works on the transposes. `outcome` is what `matmul` gave.
    """
    m, n, size, count = left.shape[left.rank - 2], right.shape[left.rank - 1], left.itemsize, 1
    for axis in range(left.rank - 2):
        count *= left.shape[axis]
    sparse, other = new(Array, 4), new(Array, 4)
    steps, zero = stack(2), stack(2)
    steps[side], steps[1 - side] = n * size, size
    # `zero` is -0.0 in every part of an element, for any of the four dtypes.
    zero[0] = 1 << 63 if part == 8 else 1 << 63 | 1 << 31
    zero[1] = zero[0]
    for number in range(count if m and n else 0):
        product = result + number * m * n * size
        take_matrix(sparse, right if side else left, number)
        take_matrix(other, left if side else right, number)
        if side:
            swap_axes(sparse)
            swap_axes(other)
        # An infinity or a NaN in the other factor reaches every row, so only the first is tested.
        first = sparse.shape[0] if is_finite(product, other.shape[1], steps[1], part) else 0
        has_signs = outcome == IN_BLAS or first < sparse.shape[0]
        while first < sparse.shape[0]:
            stop = first + 1
            while stop < sparse.shape[0] and same_zeros(sparse, first, stop, zero):
                stop += 1
            if not multiply_rows(context, blas, sparse, other, first, stop, zero, product, steps):
                return 0
            first = stop
        if encodes:
            clear_signs_of_zeros(product, m * n * size // part if has_signs else 0, part)
            pass_rows_of_zeros(sparse, product, other.shape[1], steps, zero)
    return 1


def take_matrix(matrix: Array, matrices: Array, number: Word) -> None:
    """Make the record a view of one matrix of a stack."""
    matrix.buffer, matrix.data = matrices.buffer, matrix_at(matrices, number)
    matrix.rank, matrix.itemsize, row = 2, matrices.itemsize, matrices.rank - 2
    for k in range(2):
        matrix.shape[k] = matrices.shape[row + k]
        matrix.shape[k + 2] = strides_of(matrices)[row + k]


def clear_signs_of_zeros(numbers: Word, count: Word, part: Word) -> None:
    for k in range(count if part == 8 else 0):
        numbers[k] = 0 if numbers[k] == 1 << 63 else numbers[k]
    for k in range(count if part == 4 else 0):
        number = CInt(numbers + 4 * k)
        number.value = number.value if number.value & 0x7FFFFFFF else 0


def pass_rows_of_zeros(sparse: Array, product: Word, n: Word, steps: Word, zero: Word) -> None:
    """A row that has only structural zeros gives such a row in the product."""
    for i in range(sparse.shape[0]):
        k = 0
        while k < sparse.shape[1] and is_zero_at(sparse, i, k, zero):
            k += 1
        for j in range(n if k == sparse.shape[1] else 0):
            c.memcpy(product + i * steps[0] + j * steps[1], zero, sparse.itemsize)


def is_finite(numbers: Word, count: Word, step: Word, part: Word) -> Word:
    exponent = DOUBLE_EXPONENT if part == 8 else SINGLE_EXPONENT
    for k in range(count):
        if CInt(numbers + k * step + part - 4).value & exponent == exponent:
            return 0
    return 1


def swap_axes(matrix: Array) -> None:
    strides = strides_of(matrix)
    matrix.shape[0], matrix.shape[1] = matrix.shape[1], matrix.shape[0]
    strides[0], strides[1] = strides[1], strides[0]


def is_zero_at(matrix: Array, row: Word, column: Word, zero: Word) -> Word:
    element = matrix.data + row * strides_of(matrix)[0] + column * strides_of(matrix)[1]
    if matrix.itemsize == 4:
        return CInt(element).value == CInt(zero).value
    return element[0] == zero[0] and element[matrix.itemsize // 8 - 1] == zero[0]


def same_zeros(matrix: Array, first: Word, second: Word, zero: Word) -> Word:
    for column in range(matrix.shape[1]):
        if is_zero_at(matrix, first, column, zero) != is_zero_at(matrix, second, column, zero):
            return 0
    return 1


def multiply_rows(
    context: Context,
    blas: Blas,
    sparse: Array,
    other: Array,
    first: Word,
    stop: Word,
    zero: Word,
    product: Word,
    steps: Word,
) -> Word:
    """Rows with their zeros in the same columns, times the other factor without those rows."""
    rows, kept = new(Array, 4), new(Array, 4)
    c.memcpy(rows, sparse, Array.SIZE + 32)
    c.memcpy(kept, other, Array.SIZE + 32)
    rows.data, rows.shape[0] = rows.data + first * strides_of(rows)[0], stop - first
    size, n = other.itemsize, other.shape[1]
    found = allocate(context, (stop - first) * n * size)
    if not found or not clone(context, kept):
        return 0
    for k in range(kept.shape[0]):
        if is_zero_at(rows, 0, k, zero):
            c.memset(kept.data + k * n * size, 0, n * size)
    copy = kept.buffer
    if not on_blas(context, blas, rows, kept, found.block):
        return 0
    for i in range(stop - first):
        for j in range(n):
            place = product + (first + i) * steps[0] + j * steps[1]
            c.memcpy(place, found.block + (i * n + j) * size, size)
    release(context, copy)
    release(context, found)
    return 1
