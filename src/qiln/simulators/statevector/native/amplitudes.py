"""The loops over amplitudes. Each is built twice: for one amplitude at a time, and for a vector.

A loop visits the indices `value | i`, where `i` runs through the subsets of the bits in `free`, so
one loop serves any wires and controls. The masks are first multiplied by `SIZE`, which turns
indices into byte offsets. `& -STEP` then leaves out the bits that lie within one vector.
"""

from __future__ import annotations

from qiln.native.abi import Complexes, Word
from qiln.native.language import SIZE, STEP, load, popcount, splat, store, subsets

GROUP = 8
"""A table of phases covers at least this many neighbouring amplitudes."""
ON_DIAGONAL, IN_COLUMN, IN_ROW = range(3)


def rotate(data: Word, matrix: Complexes, free: Word, value: Word, flip: Word) -> None:
    a, b, c, d = splat(matrix[0]), splat(matrix[1]), splat(matrix[2]), splat(matrix[3])
    value, flip = value * SIZE, flip * SIZE
    for i in subsets(free * SIZE & -STEP):
        first, second = data + (i | value), data + ((i | value) ^ flip)
        x, y = load(first), load(second)
        store(first, a * x + b * y)
        store(second, c * x + d * y)


def rotate_signed(
    data: Word, matrix: Complexes, free: Word, value: Word, flip: Word, signs: Word, odd: Word
) -> None:
    """For a Pauli word. The second of a pair is negated if the first's `signs` have odd parity."""
    a, b, c, d = splat(matrix[0]), splat(matrix[1]), splat(matrix[2]), splat(matrix[3])
    value, flip, signs = value * SIZE, flip * SIZE, signs * SIZE
    for i in subsets(free * SIZE & -STEP):
        first, second = data + (i | value), data + ((i | value) ^ flip)
        parity = popcount((i | value) & signs) + odd
        x, y = load(first), load(second).signed(parity)
        store(first, a * x + b * y)
        store(second, (c * x + d * y).signed(parity))


def unrotate(
    data: Word,
    back: Word,
    matrix: Complexes,
    free: Word,
    value: Word,
    flip: Word,
    signs: Word,
    odd: Word,
    sums: Complexes,
) -> None:
    """For the adjoint sweep: add the 2x2 matrix `|data><back|` to `sums`, and rotate both."""
    a, b, c, d = splat(matrix[0]), splat(matrix[1]), splat(matrix[2]), splat(matrix[3])
    value, flip, signs = value * SIZE, flip * SIZE, signs * SIZE
    xu, xv, yu, yv = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for i in subsets(free * SIZE & -STEP):
        first, second = i | value, (i | value) ^ flip
        x, y = load(data + first), load(data + second)
        u, v = load(back + first), load(back + second)
        # This test is the same in every iteration, so that plain gates pay nothing for signs.
        parity = 0
        if signs | odd:
            parity = popcount(first & signs) + odd
            y, v = y.signed(parity), v.signed(parity)
        xu, xv, yu, yv = xu + u.conj() * x, xv + v.conj() * x, yu + u.conj() * y, yv + v.conj() * y
        store(data + first, a * x + b * y)
        store(back + first, a * u + b * v)
        y, v = c * x + d * y, c * u + d * v
        if signs | odd:
            y, v = y.signed(parity), v.signed(parity)
        store(data + second, y)
        store(back + second, v)
    sums[0] += xu.sum()
    sums[1] += xv.sum()
    sums[2] += yu.sum()
    sums[3] += yv.sum()


def exchange(data: Word, free: Word, value: Word, flip: Word) -> None:
    value, flip = value * SIZE, flip * SIZE
    for i in subsets(free * SIZE & -STEP):
        first, second = data + (i | value), data + ((i | value) ^ flip)
        x, y = load(first), load(second)
        store(first, y)
        store(second, x)


def scale(data: Word, phase: Complexes, free: Word, value: Word) -> None:
    factor, data = splat(phase[0]), data + value * SIZE
    for i in subsets(free * SIZE & -STEP):
        store(data + i, factor * load(data + i))


def scale_by_parity(
    data: Word, matrix: Complexes, free: Word, value: Word, signs: Word, odd: Word
) -> None:
    """By the first entry of the diagonal where `signs` have even parity, and else by the second."""
    # The two entries are `middle + gap` and `middle - gap`, so the loop needs no branch.
    even, other = matrix[0], matrix[3]
    middle, gap = splat(0.5 * (even + other)), splat(0.5 * (even - other))
    value, signs = value * SIZE, signs * SIZE
    for i in subsets(free * SIZE & -STEP):
        x, parity = load(data + (i | value)), popcount((i | value) & signs) + odd
        store(data + (i | value), middle * x + (gap * x).signed(parity))


def scale_by_table(data: Word, table: Word, free: Word) -> None:
    """Multiply each run of `GROUP` amplitudes by the first `GROUP` entries of the table."""
    for i in subsets(free * SIZE):
        for k in range(GROUP * SIZE // STEP):
            store(data + i + k * STEP, load(table + k * STEP) * load(data + i + k * STEP))


def overlap(
    result: Complexes, left: Word, right: Word, free: Word, value: Word, flip: Word, signs: Word
) -> None:
    """The sum of `conj(left[i ^ flip]) * right[i]`, each negated if `i & signs` has odd parity."""
    value, flip, signs = value * SIZE, flip * SIZE, signs * SIZE
    total = splat(0.0).to_double()
    for i in subsets(free * SIZE & -STEP):
        index = i | value
        product = load(left + (index ^ flip)).conj() * load(right + index)
        total += product.signed(popcount(index & signs)).to_double()
    result[0] = total.sum()


def add_flipped(
    target: Word, source: Word, weight: Complexes, free: Word, value: Word, flip: Word, signs: Word
) -> None:
    """Add `weight * source[i ^ flip]` to `target[i]`, negated if `i & signs` has odd parity."""
    value, flip, signs, factor = value * SIZE, flip * SIZE, signs * SIZE, splat(weight[0])
    for i in subsets(free * SIZE & -STEP):
        index = i | value
        term = (factor * load(source + (index ^ flip))).signed(popcount(index & signs))
        store(target + index, load(target + index) + term)


def multiply(
    data: Word, matrix: Complexes, offsets: Word, size: Word, free: Word, value: Word, before: Word
) -> None:
    """By a square matrix, whose rows stand for the amplitudes at these byte offsets.

    `before` has room for a vector of each, since the results overwrite them.
    """
    data += value * SIZE
    for i in subsets(free * SIZE & -STEP):
        for k in range(size):
            store(before + k * STEP, load(data + i + offsets[k]))
        for row in range(size):
            total, entries = splat(0.0), Complexes(matrix + row * size * Complexes.SIZE)
            for k in range(size):
                total += splat(entries[k]) * load(before + k * STEP)
            store(data + i + offsets[row], total)


def multiply_by_vector(
    data: Word, vector: Complexes, offsets: Word, size: Word, free: Word, value: Word, where: Word
) -> None:
    """By the matrix that has the vector on its diagonal, its first column or its first row."""
    data += value * SIZE
    for i in subsets(free * SIZE & -STEP):
        first, total = load(data + i), splat(0.0)
        for k in range(size):
            place, entry = data + i + offsets[k], splat(vector[k])
            if where == IN_COLUMN:
                store(place, entry * first)
            elif where == ON_DIAGONAL:
                store(place, entry * load(place))
            else:
                total += entry * load(place)
                store(place, splat(0.0))
        if where == IN_ROW:
            store(data + i, total)
