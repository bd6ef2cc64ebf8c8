"""Expectation values and products of Pauli words and basis states. None copies the state."""

from __future__ import annotations

from qiln.native.abi import Word, c, stack
from qiln.native.runtime import CHUNK_WORK, MAX_CHUNKS, discard, following, launch, obtain
from qiln.simulators.statevector.native import amplitudes
from qiln.simulators.statevector.native.blocking import fits
from qiln.simulators.statevector.native.evolution import add_part
from qiln.simulators.statevector.native.fusion import index_bits
from qiln.simulators.statevector.native.layout import (
    SIZE,
    conj,
    lowest,
    number,
    ones,
    put,
    put_real,
    real,
    scaled,
    signed,
    spread,
    total,
    wave,
    wide,
)

BLOCK = 1 << 11
"""All the words pass over so many amplitudes while those are in the cache."""
LOW = 1 << 8


def times_phase(value: Word, count: Word) -> None:
    """By `i**count`. A word with Ys is that times a product of Xs and Zs."""
    if count & 1:
        put(value, 1j * number(value))
    put(value, signed(number(value), count >> 1))


def value_blocks(arguments: Word, begin: Word, end: Word, chunk: Word, resumes: Word) -> None:
    a, b = arguments[0], following(arguments[0])
    flips, found, qubits, size = following(b), stack(2), lowest(a.shape[0]), min(a.shape[0], BLOCK)
    signs, sums = following(flips), arguments[1] + 8 * chunk * flips.shape[0]
    if not resumes:
        c.memset(sums, 0, 8 * flips.shape[0])
    for block in range(end - begin):
        for k in range(flips.shape[0]):
            x, z = index_bits(flips.data[k], qubits), index_bits(signs.data[k], qubits)
            kernel = wide(amplitudes.overlap) if fits(size - 1, x | z) else amplitudes.overlap
            kernel(found, a.data, b.data, size - 1, (begin + block) * size, x, z)
            times_phase(found, ones(x & z))
            put_real(sums + 8 * k, real(sums + 8 * k) + number(found))


def paulis_values(a: Word) -> Word:
    result, arguments = following(following(following(following(a)))), stack(2)
    count, blocks = result.shape[0], max(a.shape[0] // BLOCK, 1)
    work = 4 * a.shape[0] * count
    is_shared = blocks > 1 and work >= 2 * CHUNK_WORK
    sums = obtain(8 * count * MAX_CHUNKS) if is_shared else result.data
    if is_shared and not sums:
        return 0
    arguments[0], arguments[1] = a, sums
    chunks = launch(value_blocks, arguments, blocks, work)
    if is_shared:
        for k in range(count):
            found = 0.0
            for chunk in range(chunks):
                found = found + real(sums + 8 * (chunk * count + k))
            put_real(result.data + 8 * k, found)
        discard(sums)
    return chunks


def sum_blocks(state: Word, begin: Word, end: Word, _: Word, __: Word) -> None:
    weights, weight, qubits = following(state), stack(2), lowest(state.shape[0])
    flips, size = following(weights), min(state.shape[0], BLOCK)
    signs = following(flips)
    result = following(signs).data
    for block in range(end - begin):
        base = (begin + block) * size
        c.memset(result + SIZE * base, 0, SIZE * size)
        for k in range(weights.shape[0]):
            x, z = index_bits(flips.data[k], qubits), index_bits(signs.data[k], qubits)
            put(weight, real(weights.data + 8 * k))
            times_phase(weight, -ones(x & z))
            add_part(result, state.data, weight, size - 1, base, x, z)


def paulis_sum(state: Word) -> Word:
    work = 4 * state.shape[0] * (1 + following(state).shape[0])
    return launch(sum_blocks, state, max(state.shape[0] // BLOCK, 1), work)


def outcome(index: Word, wires: Word, qubits: Word) -> Word:
    found = 0
    for k in range(wires.shape[0]):
        found = 2 * found + (index >> (qubits - 1 - wires.data[k]) & 1)
    return found


def low_outcomes(table: Word, wires: Word, length: Word) -> Word:
    """Fill the table for the lowest indices, and give how many those are."""
    table[0] = 0
    for bit in range(lowest(min(length, LOW))):
        step = outcome(1 << bit, wires, lowest(length))
        for k in range(1 << bit):
            table[(1 << bit) + k] = table[k] + step
    return min(length, LOW)


def basis_values(a: Word) -> Word:
    b, table, length = following(a), stack(LOW), a.shape[0]
    wires = following(b)
    result, size = following(wires), low_outcomes(table, wires, length)
    c.memset(result.data, 0, 8 * result.shape[0])
    for block in range(length // size):
        sums, offset = (
            result.data + 8 * outcome(block * size, wires, lowest(length)),
            SIZE * size * block,
        )
        for k in range(size):
            product = total(
                conj(wave(a.data + offset + SIZE * k)) * wave(b.data + offset + SIZE * k)
            )
            put_real(sums + 8 * table[k], real(sums + 8 * table[k]) + product)
    return 1


def basis_sum(state: Word) -> Word:
    weights, table, length = following(state), stack(LOW), state.shape[0]
    wires = following(weights)
    result, size = following(wires), low_outcomes(table, wires, length)
    for block in range(length // size):
        first, offset = (
            weights.data + 8 * outcome(block * size, wires, lowest(length)),
            SIZE * size * block,
        )
        for k in range(size):
            factor = spread(real(first + 8 * table[k]))
            put(
                result.data + offset + SIZE * k,
                scaled(wave(state.data + offset + SIZE * k), factor),
            )
    return 1
