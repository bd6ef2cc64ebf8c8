"""The loops over amplitudes. Each is built twice: for one amplitude at a time, and for a vector.

A loop runs over the indices that have `value` and any of the bits in `free`. `(i - free) & free`
steps from one subset of those bits to the next, so one loop serves any wires and controls.
"""

from __future__ import annotations

from qiln.native.abi import Word
from qiln.simulators.statevector.native.layout import (
    MATRIX,
    NUMBER,
    SIZE,
    STEP,
    conj,
    number,
    ones,
    put,
    signed,
    spread,
    total,
    wave,
    widened,
)

GROUP = 8
"""A table of phases covers at least this many neighbouring amplitudes."""


def rotate(data: Word, matrix: Word, free: Word, value: Word, flip: Word) -> None:
    a, b = spread(number(matrix)), spread(number(matrix + NUMBER))
    c, d = spread(number(matrix + 2 * NUMBER)), spread(number(matrix + 3 * NUMBER))
    free, value, flip, i = free * SIZE & -STEP, value * SIZE, flip * SIZE, 0
    while True:
        first, second = data + (i | value), data + ((i | value) ^ flip)
        x, y = wave(first), wave(second)
        put(first, a * x + b * y)
        put(second, c * x + d * y)
        i = (i - free) & free
        if not i:
            return


def rotate_signed(
    data: Word, matrix: Word, free: Word, value: Word, flip: Word, signs: Word, odd: Word
) -> None:
    """For a Pauli word: the second of a pair counts with the parity of the first's `signs`."""
    a, b = spread(number(matrix)), spread(number(matrix + NUMBER))
    c, d = spread(number(matrix + 2 * NUMBER)), spread(number(matrix + 3 * NUMBER))
    free, value, flip, signs, i = free * SIZE & -STEP, value * SIZE, flip * SIZE, signs * SIZE, 0
    while True:
        first, second = data + (i | value), data + ((i | value) ^ flip)
        parity = ones((i | value) & signs) + odd
        x, y = wave(first), signed(wave(second), parity)
        put(first, a * x + b * y)
        put(second, signed(c * x + d * y, parity))
        i = (i - free) & free
        if not i:
            return


def unrotate(
    data: Word,
    back: Word,
    matrix: Word,
    free: Word,
    value: Word,
    flip: Word,
    signs: Word,
    odd: Word,
    sums: Word,
) -> None:
    """Add the 2x2 matrix `|data><back|` to `sums`, and then rotate both."""
    a, b = spread(number(matrix)), spread(number(matrix + NUMBER))
    c, d = spread(number(matrix + 2 * NUMBER)), spread(number(matrix + 3 * NUMBER))
    free, value, flip, signs, i = free * SIZE & -STEP, value * SIZE, flip * SIZE, signs * SIZE, 0
    xu, xv, yu, yv = spread(0.0), spread(0.0), spread(0.0), spread(0.0)
    while True:
        first, second = i | value, (i | value) ^ flip
        x, y, u, v = (
            wave(data + first),
            wave(data + second),
            wave(back + first),
            wave(back + second),
        )
        parity = 0
        if signs | odd:
            parity = ones(first & signs) + odd
            y, v = signed(y, parity), signed(v, parity)
        xu, xv, yu, yv = xu + conj(u) * x, xv + conj(v) * x, yu + conj(u) * y, yv + conj(v) * y
        put(data + first, a * x + b * y)
        put(back + first, a * u + b * v)
        y, v = c * x + d * y, c * u + d * v
        if signs | odd:
            y, v = signed(y, parity), signed(v, parity)
        put(data + second, y)
        put(back + second, v)
        i = (i - free) & free
        if not i:
            break
    put(sums, number(sums) + total(xu))
    put(sums + NUMBER, number(sums + NUMBER) + total(xv))
    put(sums + 2 * NUMBER, number(sums + 2 * NUMBER) + total(yu))
    put(sums + 3 * NUMBER, number(sums + 3 * NUMBER) + total(yv))


def exchange(data: Word, free: Word, value: Word, flip: Word) -> None:
    free, value, flip, i = free * SIZE & -STEP, value * SIZE, flip * SIZE, 0
    while True:
        first, second = data + (i | value), data + ((i | value) ^ flip)
        x, y = wave(first), wave(second)
        put(first, y)
        put(second, x)
        i = (i - free) & free
        if not i:
            return


def scale(data: Word, phase: Word, free: Word, value: Word) -> None:
    factor, free, data, i = spread(number(phase)), free * SIZE & -STEP, data + value * SIZE, 0
    while True:
        put(data + i, factor * wave(data + i))
        i = (i - free) & free
        if not i:
            return


def scale_by_parity(
    data: Word, matrix: Word, free: Word, value: Word, signs: Word, odd: Word
) -> None:
    """By the first of the matrix's diagonal where `signs` are even, and else by the second."""
    even, other = number(matrix), number(matrix + MATRIX - NUMBER)
    middle, gap = spread(0.5 * (even + other)), spread(0.5 * (even - other))
    free, value, signs, i = free * SIZE & -STEP, value * SIZE, signs * SIZE, 0
    while True:
        x = wave(data + (i | value))
        put(data + (i | value), middle * x + signed(gap * x, ones((i | value) & signs) + odd))
        i = (i - free) & free
        if not i:
            return


def scale_by_table(data: Word, table: Word, free: Word) -> None:
    """Each run of `GROUP` amplitudes by the table's first `GROUP`."""
    free, i = free * SIZE, 0
    while True:
        for k in range(GROUP * SIZE // STEP):
            put(data + i + k * STEP, wave(table + k * STEP) * wave(data + i + k * STEP))
        i = (i - free) & free
        if not i:
            return


def overlap(
    result: Word, left: Word, right: Word, free: Word, value: Word, flip: Word, signs: Word
) -> None:
    """The sum of `conj(left[i ^ flip]) * right[i]`, with the parity of `i`'s signs."""
    free, value, flip, signs, i = free * SIZE & -STEP, value * SIZE, flip * SIZE, signs * SIZE, 0
    found = widened(spread(0.0))
    while True:
        index = i | value
        product = conj(wave(left + (index ^ flip))) * wave(right + index)
        found = found + widened(signed(product, ones(index & signs)))
        i = (i - free) & free
        if not i:
            break
    put(result, total(found))


def add_flipped(
    target: Word, source: Word, weight: Word, free: Word, value: Word, flip: Word, signs: Word
) -> None:
    """Add `weight * source[i ^ flip]` to `target[i]`, with the parity of `i`'s signs."""
    free, value, flip, signs, i = free * SIZE & -STEP, value * SIZE, flip * SIZE, signs * SIZE, 0
    factor = spread(number(weight))
    while True:
        index = i | value
        term = signed(factor * wave(source + (index ^ flip)), ones(index & signs))
        put(target + index, wave(target + index) + term)
        i = (i - free) & free
        if not i:
            return


def multiply(
    data: Word, matrix: Word, offsets: Word, size: Word, free: Word, value: Word, before: Word
) -> None:
    """By a square matrix, whose rows stand for the amplitudes at these offsets.

    `before` has room for a wave of each.
    """
    free, data, i = free * SIZE & -STEP, data + value * SIZE, 0
    while True:
        for k in range(size):
            put(before + k * STEP, wave(data + i + offsets[k]))
        for row in range(size):
            found, entries = spread(0.0), matrix + row * size * NUMBER
            for k in range(size):
                found = found + spread(number(entries + k * NUMBER)) * wave(before + k * STEP)
            put(data + i + offsets[row], found)
        i = (i - free) & free
        if not i:
            return


def multiply_by_vector(
    data: Word, vector: Word, offsets: Word, size: Word, free: Word, value: Word, shape: Word
) -> None:
    """By the matrix that has the vector on its diagonal (0), in its first column (1) or row (2)."""
    free, data, i = free * SIZE & -STEP, data + value * SIZE, 0
    while True:
        first, found = wave(data + i), spread(0.0)
        for k in range(size):
            place, entry = data + i + offsets[k], spread(number(vector + k * NUMBER))
            if shape == 1:
                put(place, entry * first)
            elif shape == 0:
                put(place, entry * wave(place))
            else:
                found = found + entry * wave(place)
                put(place, spread(0.0))
        if shape == 2:
            put(data + i, found)
        i = (i - free) & free
        if not i:
            return
