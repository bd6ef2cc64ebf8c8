"""Expectation values and products of Pauli words and basis states. None copies the state.

A Pauli word is two masks: `x` has its Xs and Ys, and `z` its Zs and Ys. The `_values` routines
implement the op `Values`, and the `_sum` routines the op `Combined`.
"""

from __future__ import annotations

from qiln.native.abi import CHUNK_WORK, MAX_CHUNKS, Array, Complexes, Floats, Word
from qiln.native.language import SIZE, c, load, lowest_bit, popcount, splat, stack, store, vector_if
from qiln.native.runtime import launch, next_array, raw_free, raw_malloc
from qiln.simulators.statevector.native import amplitudes
from qiln.simulators.statevector.native.dispatch import add_term, fits
from qiln.simulators.statevector.native.fusion import index_bits

BLOCK = 1 << 11
"""All the words pass over so many amplitudes while those are in the cache."""
LOW = 1 << 8
"""The outcomes of so many neighbouring indices are looked up in a table."""


def times_phase(value: Complexes, count: Word) -> None:
    """Multiply by `i**count`. A word with Ys is such a phase times a product of Xs and Zs."""
    if count & 1:
        value[0] = 1j * value[0]
    value[0] = value[0].signed(count >> 1)


def value_blocks(arguments: Word, begin: Word, end: Word, chunk: Word, resumes: Word) -> None:
    """The `arguments` are the first record, and a row of sums for each chunk."""
    a, b, found = Array(arguments[0]), next_array(arguments[0]), Complexes(stack(2))
    flips, qubits, size = next_array(b), lowest_bit(a.shape[0]), min(a.shape[0], BLOCK)
    signs, sums = next_array(flips), Floats(arguments[1] + 8 * chunk * flips.shape[0])
    if not resumes:
        c.memset(sums, 0, 8 * flips.shape[0])
    for block in range(end - begin):
        for k in range(flips.shape[0]):
            x, z = index_bits(flips.data[k], qubits), index_bits(signs.data[k], qubits)
            overlap = vector_if(fits(size - 1, x | z), amplitudes.overlap)
            overlap(found, a.data, b.data, size - 1, (begin + block) * size, x, z)
            times_phase(found, popcount(x & z))
            sums[k] += found[0]


def paulis_values(a: Array) -> Word:
    result, arguments = next_array(next_array(next_array(next_array(a)))), stack(2)
    count, blocks = result.shape[0], max(a.shape[0] // BLOCK, 1)
    work = 4 * a.shape[0] * count
    # This is the test that `launch` makes. A single chunk sums straight into the result.
    is_threaded = blocks > 1 and work >= 2 * CHUNK_WORK
    sums: Floats = raw_malloc(8 * count * MAX_CHUNKS) if is_threaded else result.data
    if is_threaded and not sums:
        return 0
    arguments[0], arguments[1] = a, sums
    chunks = launch(value_blocks, arguments, blocks, work)
    if is_threaded:
        for k in range(count):
            total = 0.0
            for chunk in range(chunks):
                total += sums[chunk * count + k]
            Floats(result.data)[k] = total
        raw_free(sums)
    return chunks


def sum_blocks(state: Array, begin: Word, end: Word, _: Word, __: Word) -> None:
    weights, weight, qubits = next_array(state), Complexes(stack(2)), lowest_bit(state.shape[0])
    flips, size = next_array(weights), min(state.shape[0], BLOCK)
    signs = next_array(flips)
    result = next_array(signs).data
    for block in range(end - begin):
        base = (begin + block) * size
        c.memset(result + SIZE * base, 0, SIZE * size)
        for k in range(weights.shape[0]):
            x, z = index_bits(flips.data[k], qubits), index_bits(signs.data[k], qubits)
            weight[0] = Floats(weights.data)[k]
            # `add_term` takes its signs from the target's index, which conjugates the phase.
            times_phase(weight, -popcount(x & z))
            add_term(result, state.data, weight, size - 1, base, x, z)


def paulis_sum(state: Array) -> Word:
    work = 4 * state.shape[0] * (1 + next_array(state).shape[0])
    return launch(sum_blocks, state, max(state.shape[0] // BLOCK, 1), work)


def outcome(index: Word, wires: Array, qubits: Word) -> Word:
    """The basis state of these wires at an index. It is a sum over the index's bits."""
    found = 0
    for k in range(wires.shape[0]):
        found = 2 * found + (index >> (qubits - 1 - wires.data[k]) & 1)
    return found


def low_outcomes(table: Word, wires: Array, length: Word) -> Word:
    """Fill the table for the lowest indices, and give how many those are."""
    table[0] = 0
    for bit in range(lowest_bit(min(length, LOW))):
        step = outcome(1 << bit, wires, lowest_bit(length))
        for k in range(1 << bit):
            table[(1 << bit) + k] = table[k] + step
    return min(length, LOW)


def basis_values(a: Array) -> Word:
    b, table, length = next_array(a), stack(LOW), a.shape[0]
    wires = next_array(b)
    result, size = next_array(wires), low_outcomes(table, wires, length)
    c.memset(result.data, 0, 8 * result.shape[0])
    for block in range(length // size):
        sums = Floats(result.data + 8 * outcome(block * size, wires, lowest_bit(length)))
        for k in range(size):
            offset = SIZE * size * block + SIZE * k
            sums[table[k]] += (load(a.data + offset).conj() * load(b.data + offset)).sum()
    return 1


def basis_sum(state: Array) -> Word:
    weights, table, length = next_array(state), stack(LOW), state.shape[0]
    wires = next_array(weights)
    result, size = next_array(wires), low_outcomes(table, wires, length)
    for block in range(length // size):
        factors = Floats(weights.data + 8 * outcome(block * size, wires, lowest_bit(length)))
        for k in range(size):
            offset = SIZE * size * block + SIZE * k
            store(result.data + offset, load(state.data + offset).scaled(splat(factors[table[k]])))
    return 1
