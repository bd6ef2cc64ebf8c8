"""Runs ops on a state, with few passes over its memory.

A pass picks some bits of the index, and takes every op that mixes amplitudes along those alone and
need not wait for one that it has left. Each block of amplitudes that those bits span is copied
together, stays in the cache for all the ops, and is copied back. Threads share the blocks.
"""

from __future__ import annotations

from qiln.native.abi import Word, c, stack
from qiln.native.runtime import (
    CHUNK_WORK,
    MAX_CHUNKS,
    discard,
    launch,
    obtain,
    obtain_zeros,
    scratch,
    stops,
)
from qiln.simulators.statevector.native import amplitudes
from qiln.simulators.statevector.native.amplitudes import GROUP
from qiln.simulators.statevector.native.fusion import dagger, product
from qiln.simulators.statevector.native.layout import (
    DIAGONAL,
    EXCHANGE,
    LANES,
    MATRIX,
    NUMBER,
    OP_BYTES,
    PARITY,
    SIZE,
    TABLE,
    WHOLE,
    conj,
    exceeds,
    lowest,
    number,
    ones,
    put,
    put_real,
    real,
    signed,
    spread,
    wide,
)

BLOCK_BYTES = 1 << 18
RUN_BITS = 5
"""A block always spans the lowest bits, so that it is copied in runs of whole cache lines."""
THREADED_QUBITS = 13
STOPPABLE_QUBITS = 6
"""Running a smaller state's queue takes about as long as filling it."""
MAX_CHOSEN, MAX_SKIPPED = 512, 1024
TABLE_BITS, MAX_TABLES, LEAST_FOR_TABLE = 10, 48, 3
TABLE_BYTES = OP_BYTES + (NUMBER << TABLE_BITS)


def extract(bits: Word, mask: Word) -> Word:
    """The bits under the mask, moved together."""
    found, bits = 0, bits & mask
    while bits:
        found, bits = found | 1 << ones(mask & ((bits & -bits) - 1)), bits & (bits - 1)
    return found


def deposit(bits: Word, mask: Word) -> Word:
    found = 0
    while bits:
        found, bits, mask = found | (mask & -mask if bits & 1 else 0), bits >> 1, mask & (mask - 1)
    return found


def fits(free: Word, others: Word) -> Word:
    """Whether a wide kernel can run, since its lanes are all treated alike."""
    return free & LANES == LANES and not others & LANES


def apply(
    op: Word, data: Word, back: Word, local: Word, base: Word, packed: Word, sums: Word
) -> None:
    """Run an op on one block, whose other bits are `base`. An adjoint sweep has `back` too."""
    free, flip, signs, odd = local & ~op.mask, op.flip, op.signs & local, ones(op.signs & base)
    if packed:
        free, flip, signs = extract(free, local), extract(flip, local), extract(signs, local)
    quick, found = fits(free, flip | signs), stack(2)
    for half in range(2 if op.selector else 1):
        matrix, bits = op.halves[half], op.bits | op.selector * half
        if not matrix:
            continue
        if op.pattern == DIAGONAL and not op.dense and op.op_form != PARITY:
            for k in range(2):
                where, phase = bits ^ op.flip * k, matrix + 3 * NUMBER * k
                if not (where ^ base) & op.mask & ~local and exceeds(number(phase) - 1.0, 0.0):
                    value = extract(where, local) if packed else where & local
                    (wide(amplitudes.scale) if fits(free, 0) else amplitudes.scale)(
                        data, phase, free, value
                    )
        elif not (bits ^ base) & op.mask & ~local:
            value = extract(bits, local) if packed else bits & local
            if back and sums and op.op_form != PARITY:
                kernel = wide(amplitudes.unrotate) if quick else amplitudes.unrotate
                kernel(data, back, matrix, free, value, flip, signs, odd & 1, sums + half * MATRIX)
                continue
            if back and sums:
                (wide(amplitudes.overlap) if quick else amplitudes.overlap)(
                    found, back, data, free, value, 0, signs
                )
                put(sums, number(sums) + signed(number(found), odd))
            for k in range(2 if back else 1):
                turn_pairs(op, back if k else data, matrix, free, value, flip, signs, odd & 1)


def turn_pairs(
    op: Word, data: Word, matrix: Word, free: Word, value: Word, flip: Word, signs: Word, odd: Word
) -> None:
    quick = fits(free, flip | signs)
    if op.op_form == PARITY:
        (wide(amplitudes.scale_by_parity) if quick else amplitudes.scale_by_parity)(
            data, matrix, free, value, signs, odd
        )
    elif signs | odd:
        (wide(amplitudes.rotate_signed) if quick else amplitudes.rotate_signed)(
            data, matrix, free, value, flip, signs, odd
        )
    elif op.pattern == EXCHANGE:
        (wide(amplitudes.exchange) if quick else amplitudes.exchange)(data, free, value, flip)
    else:
        (wide(amplitudes.rotate) if quick else amplitudes.rotate)(data, matrix, free, value, flip)


def apply_table(op: Word, data: Word, local: Word, base: Word) -> None:
    """The table's bits and the contiguous block's step through their subsets together."""
    shared = op.mask & local & -GROUP
    in_table, in_block = extract(shared, op.mask), extract(shared, local)
    table, free = op.halves[0] + SIZE * extract(base, op.mask), extract(local & ~op.mask, local)
    i, j = 0, 0
    while True:
        wide(amplitudes.scale_by_table)(data + SIZE * i, table + SIZE * j, free)
        i, j = (i - in_block) & in_block, (j - in_table) & in_table
        if not i:
            return


def apply_matrix(job: Word, op: Word, data: Word, local: Word, base: Word, room: Word) -> None:
    free, size, kind = local & ~op.mask, 1 << ones(op.flip), op.op_form - WHOLE
    if (op.bits ^ base) & op.mask & ~local:
        return
    if kind:
        kernel = (
            wide(amplitudes.multiply_by_vector) if fits(free, 0) else amplitudes.multiply_by_vector
        )
        shape = 0 if kind == 1 else 2 if op.inverse else 1
        kernel(data, op.halves[0], job.offsets, size, free, op.bits & local, shape)
    else:
        kernel = wide(amplitudes.multiply) if fits(free, 0) else amplitudes.multiply
        kernel(data, op.halves[0], job.offsets, size, free, op.bits & local, room)


def copy_block(buffer: Word, data: Word, local: Word, out: Word) -> None:
    run = (local + 1) & ~local
    rest, i = local & -run, 0
    while True:
        if out:
            c.memcpy(data + SIZE * i, buffer, SIZE * run)
        else:
            c.memcpy(buffer, data + SIZE * i, SIZE * run)
        buffer, i = buffer + SIZE * run, (i - rest) & rest
        if not i:
            return


def is_differentiated(op: Word) -> Word:
    step = op.latest
    while step and not step.rate:
        step = step.earlier
    return step


def run_pieces(job: Word, begin: Word, end: Word, _: Word, __: Word) -> Word:
    """1 if it has run out of memory. A matrix has a pass to itself, which is never packed."""
    local, share = job.local, (1 << ones(job.outer)) // job.pieces
    room = BLOCK_BYTES if job.packed else 0
    if job.chosen[0].op_form == WHOLE:
        room = SIZE * (LANES + 1) << ones(job.chosen[0].flip)
    buffer = scratch(room)
    if not buffer:
        return 1
    for block in range((end - begin) * share):
        base = deposit(begin * share + block, job.outer)
        psi, phi = job.psi + SIZE * base, job.phi and job.phi + SIZE * base
        data, back = psi, phi
        if job.packed:
            data, back = buffer, phi and buffer + BLOCK_BYTES // 2
            copy_block(data, psi, local, 0)
            if phi:
                copy_block(back, phi, local, 0)
        sums = job.sums + 2 * MATRIX * job.chosen_count * (begin + block // share)
        for k in range(job.chosen_count):
            op = job.chosen[k]
            if op.op_form == TABLE:
                apply_table(op, data, local, base)
            elif op.op_form >= WHOLE:
                apply_matrix(job, op, data, local, base, buffer)
            else:
                apply(
                    op,
                    data,
                    back,
                    local,
                    base,
                    job.packed,
                    back and is_differentiated(op) and sums + 2 * MATRIX * k,
                )
        if job.packed:
            copy_block(data, psi, local, 1)
            if phi:
                copy_block(back, phi, local, 1)
    return 0


def distribute(job: Word, op: Word, sums: Word) -> None:
    """Turn an op's `|psi><phi|` into the derivatives of its steps, from the last to the first."""
    step, inverse = op.latest, stack(MATRIX // 8)
    while step:
        for half in range(2 if op.selector else 1):
            both = sums + half * MATRIX
            if not step.own_halves >> half & 1:
                continue
            if step.rate:
                k, place = step.generator, job.gradient + 8 * step.position
                trace = number(k) * number(both) + number(k + NUMBER) * number(both + 2 * NUMBER)
                trace = trace + number(k + 2 * NUMBER) * number(both + NUMBER)
                trace = trace + number(k + 3 * NUMBER) * number(both + 3 * NUMBER)
                put_real(place, real(place) + signed(trace, step.rate < 0))
            if step.earlier:
                dagger(inverse, step.own)
                product(both, both, step.own)
                product(both, inverse, both)
        step = step.earlier


def run_pass(job: Word, local: Word, packs: Word) -> Word:
    count, every = job.chosen_count, (1 << job.qubits) - 1
    job.local, job.outer, job.packed = (
        local,
        job.live & every & ~local,
        packs and local & (local + 1),
    )
    job.pieces = min(1 << ones(job.outer), MAX_CHUNKS)
    if job.phi:
        job.sums = obtain_zeros(job.pieces * count, 2 * MATRIX)
        if not job.sums:
            return 0
    worked = launch(run_pieces, job, job.pieces, job.pieces * CHUNK_WORK)
    for k in range(count):
        op = job.chosen[k]
        job.live |= op.dense
        if job.phi and is_differentiated(op):
            sums = job.sums + 2 * MATRIX * k
            for piece in range(job.pieces - 1):
                for j in range(2 * MATRIX // NUMBER):
                    part = sums + 2 * MATRIX * count * (piece + 1) + j * NUMBER
                    put(sums + j * NUMBER, number(sums + j * NUMBER) + number(part))
            distribute(job, op, sums)
    if job.phi:
        discard(job.sums)
    return worked


def matrix_entries(op: Word) -> Word:
    return 1 << ones(op.flip) * (1 + (op.op_form == WHOLE))


def list_offsets(job: Word, op: Word) -> Word:
    """The bytes from the first amplitude of a matrix's group to each, in a new block."""
    count = ones(op.flip)
    offsets = obtain(8 << count)
    if offsets:
        offsets[0] = 0
        for k in range(count):
            step = SIZE << (job.qubits - 1 - op.wires[count - 1 - k])
            for j in range(1 << k):
                offsets[(1 << k) + j] = offsets[j] + step
    return offsets


def run_alone(job: Word, op: Word) -> Word:
    """An op too wide for a block works in place. Threads share the highest other bits."""
    spare = ((1 << job.qubits) - 1) & ~op.flip & -(1 << THREADED_QUBITS - 2)
    while ones(spare) > 6:
        spare &= spare - 1
    outer = spare if job.qubits >= THREADED_QUBITS else 0
    job.chosen[0], job.chosen_count, op.done = op, 1, 1
    if op.op_form < WHOLE:
        return run_pass(job, ((1 << job.qubits) - 1) & ~outer, 0)
    matrix, count, size = op.halves[0], matrix_entries(op), 1 << ones(op.flip)
    job.offsets, copy = list_offsets(job, op), obtain(NUMBER * count if op.inverse else 1)
    worked = job.offsets and copy
    for k in range(count if worked and op.inverse else 0):
        mirror = k if count == size else k % size * size + k // size
        put(copy + NUMBER * k, conj(number(matrix + NUMBER * mirror)))
    op.halves[0] = copy if op.inverse else matrix
    worked = worked and run_pass(job, ((1 << job.qubits) - 1) & ~outer, 0)
    op.halves[0] = matrix
    discard(copy)
    discard(job.offsets)
    return worked


def choose(job: Word, op: Word, end: Word, stride: Word, width: Word) -> Word:
    """Fill `chosen`, starting at this op. Gives the bits that a block must span."""
    local, mixed, phased, skipped = (1 << RUN_BITS) - 1, 0, 0, 0
    job.chosen_count = 0
    while op != end and skipped < MAX_SKIPPED and job.chosen_count < MAX_CHOSEN:
        if not op.done:
            waits = op.touches & mixed or op.dense & phased
            if waits or op.op_form >= WHOLE or ones(local | op.dense) > width:
                # Phases commute with one another, and with controls.
                mixed, phased, skipped = mixed | op.dense, phased | op.touches, skipped + 1
            else:
                job.chosen[job.chosen_count], op.done, local = op, 1, local | op.dense
                job.chosen_count += 1
        op += stride
    while ones(local) < width:
        local |= local + 1
    return local


def tabulate(job: Word, tables: Word) -> None:
    """Replace runs of diagonal ops by tables of their phases."""
    kept, start, left = 0, 0, MAX_TABLES
    while start < job.chosen_count:
        stop, bits = start, GROUP - 1
        while stop < job.chosen_count and not job.chosen[stop].dense:
            if ones(bits | job.chosen[stop].touches) > TABLE_BITS:
                break
            bits, stop = bits | job.chosen[stop].touches, stop + 1
        op = job.chosen[start]
        if stop - start >= LEAST_FOR_TABLE and left:
            op, phases, left = tables, tables + OP_BYTES, left - 1
            op.op_form, op.mask, op.dense, op.halves[0], tables = (
                TABLE,
                bits,
                0,
                phases,
                tables + TABLE_BYTES,
            )
            for k in range(1 << ones(bits)):
                put(phases + SIZE * k, spread(1.0))
            for k in range(stop - start):
                apply(job.chosen[start + k], phases, 0, bits, 0, 1, 0)
            start = stop - 1
        job.chosen[kept], kept, start = op, kept + 1, start + 1
    job.chosen_count = kept


def run_small(job: Word, op: Word, end: Word, stride: Word) -> Word:
    """The whole state is one block."""
    every, sums = (1 << job.qubits) - 1, stack(2 * MATRIX // 8)
    while op != end:
        if op.op_form >= WHOLE:
            if not run_alone(job, op):
                return 0
        elif not op.done and job.phi and is_differentiated(op):
            c.memset(sums, 0, 2 * MATRIX)
            apply(op, job.psi, job.phi, every, 0, 0, sums)
            distribute(job, op, sums)
        elif not op.done:
            apply(op, job.psi, job.phi, every, 0, 0, 0)
        op += stride
    return job.qubits < STOPPABLE_QUBITS or not stops()


def run(job: Word, op: Word, count: Word, stride: Word) -> Word:
    """Run so many ops, forwards or backwards. Tells whether they finished."""
    end, job.chosen = op + count * stride, stack(MAX_CHOSEN)
    if job.qubits < THREADED_QUBITS:
        job.live = -1
        return run_small(job, op, end, stride)
    width = min(lowest(BLOCK_BYTES // SIZE) - (job.phi != 0), job.qubits - 2)
    tables = obtain(MAX_TABLES * TABLE_BYTES)
    worked = tables != 0
    while worked and op != end:
        if op.done:
            op += stride
        elif op.op_form >= WHOLE or ones(op.dense | (1 << RUN_BITS) - 1) > width:
            worked = run_alone(job, op)
        else:
            local = choose(job, op, end, stride, width)
            if not job.phi:
                tabulate(job, tables)
            worked = run_pass(job, local, 1)
    discard(tables)
    return worked
