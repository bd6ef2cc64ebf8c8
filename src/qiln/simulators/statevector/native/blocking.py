"""Runs ops on a state, with few passes over its memory.

A pass picks some bits of the index, and takes every op that mixes amplitudes along those alone and
does not depend on an op that it has skipped. Each block of amplitudes that those bits span is
copied together, stays in the cache for all the ops, and is copied back. Threads split the blocks.
"""

from __future__ import annotations

from qiln.native import runtime
from qiln.native.abi import CHUNK_WORK, MAX_CHUNKS, Complexes, Word
from qiln.native.language import NULL, SIZE, c, lowest_bit, popcount, splat, stack, store
from qiln.simulators.statevector.native import amplitudes, dispatch
from qiln.simulators.statevector.native.dispatch import apply, has_angle, run_pieces
from qiln.simulators.statevector.native.fusion import dagger, product
from qiln.simulators.statevector.native.layout import MATRIX_BYTES, SUMS_BYTES, Form, Job, Op

RUN_BITS = 5
"""A block always spans the lowest bits, so that it is copied in runs of whole cache lines."""
THREADED_QUBITS = 13
STOPPABLE_QUBITS = 6
"""Running a smaller state's queue takes about as long as filling it."""
MAX_CHOSEN, MAX_SKIPPED = 512, 1024
TABLE_BITS, MAX_TABLES, LEAST_FOR_TABLE = 10, 48, 3
TABLE_BYTES = Op.SIZE + (Complexes.SIZE << TABLE_BITS)


def add_gradients(job: Job, op: Op, sums: Complexes) -> None:
    """Turn an op's `|psi><phi|` into the derivatives of its rows, from the last to the first."""
    step, inverse = op.latest, stack(MATRIX_BYTES // 8)
    while step:
        for half in range(2 if op.selector else 1):
            outer = Complexes(sums + half * MATRIX_BYTES)
            if not step.own_halves >> half & 1:
                continue
            if step.rate:
                # <phi|G|psi> is the trace of G·|psi><phi|.
                g = step.generator
                trace = g[0] * outer[0] + g[1] * outer[2] + g[2] * outer[1] + g[3] * outer[3]
                job.gradient[step.position] += trace.signed(step.rate < 0)
            if step.earlier:
                # Undo this row on both sides, which gives the matrix that the one before needs.
                dagger(inverse, step.own)
                product(outer, outer, step.own)
                product(outer, inverse, outer)
        step = step.earlier


def run_pass(job: Job, local: Word, packs: Word) -> Word:
    """Run the chosen ops on every block that may be nonzero. Tells whether that worked."""
    count, every = job.chosen_count, (1 << job.qubits) - 1
    job.local, job.outer = local, job.live & every & ~local
    job.packed = packs and local & (local + 1)  # A block of the lowest bits is contiguous already.
    job.pieces = min(1 << popcount(job.outer), MAX_CHUNKS)
    if job.phi:
        job.sums = runtime.raw_calloc(job.pieces * count, SUMS_BYTES)
        if not job.sums:
            return 0
    worked = runtime.launch(run_pieces, job, job.pieces, job.pieces * CHUNK_WORK)
    for k in range(count):
        op = job.chosen[k]
        job.live |= op.dense
        if job.phi and has_angle(op):
            # The pieces are added in order, so the result does not depend on the threads.
            sums = Complexes(job.sums + SUMS_BYTES * k)
            for piece in range(job.pieces - 1):
                for j in range(SUMS_BYTES // Complexes.SIZE):
                    sums[j] += Complexes(sums + SUMS_BYTES * count * (piece + 1))[j]
            add_gradients(job, op, sums)
    if job.phi:
        runtime.raw_free(job.sums)
    return worked


def entry_count(op: Op) -> Word:
    """The length of a user's array."""
    return 1 << popcount(op.flip) * (2 if op.form == Form.MATRIX else 1)


def list_offsets(job: Job, op: Op) -> Word:
    """A new block with the byte offset of the amplitude for each row of a user's array, or 0."""
    count = popcount(op.flip)
    offsets = runtime.raw_malloc(8 << count)
    if offsets:
        offsets[0] = 0
        for k in range(count):
            step = SIZE << (job.qubits - 1 - op.wires[count - 1 - k])
            for j in range(1 << k):
                offsets[(1 << k) + j] = offsets[j] + step
    return offsets


def run_alone(job: Job, op: Op) -> Word:
    """Run a user's array, or an op that is too wide for a block, in place."""
    # Threads split the state along the highest bits that the op does not flip, at most six.
    spare = ((1 << job.qubits) - 1) & ~op.flip & -(1 << THREADED_QUBITS - 2)
    while popcount(spare) > 6:
        spare &= spare - 1
    local = ((1 << job.qubits) - 1) & ~(spare if job.qubits >= THREADED_QUBITS else 0)
    job.chosen[0], job.chosen_count, op.done = op, 1, 1
    if op.form < Form.MATRIX:
        return run_pass(job, local, 0)
    matrix, count, size = op.halves[0], entry_count(op), 1 << popcount(op.flip)
    job.offsets = list_offsets(job, op)
    adjoint: Complexes = runtime.raw_malloc(Complexes.SIZE * count if op.inverse else 1)
    worked = job.offsets and adjoint
    for k in range(count if worked and op.inverse else 0):
        adjoint[k] = matrix[k if count == size else k % size * size + k // size].conj()
    op.halves[0] = adjoint if op.inverse else matrix
    worked = worked and run_pass(job, local, 0)
    op.halves[0] = matrix
    runtime.raw_free(adjoint)
    runtime.raw_free(job.offsets)
    return worked


def choose(job: Job, op: Op, end: Op, direction: Word, width: Word) -> Word:
    """Fill `chosen`, starting at this op. Gives the `width` bits that a block must span."""
    local, mixed, touched, skipped = (1 << RUN_BITS) - 1, 0, 0, 0
    job.chosen_count = 0
    while op != end and skipped < MAX_SKIPPED and job.chosen_count < MAX_CHOSEN:
        if not op.done:
            # An op may overtake the skipped ones unless one side mixes a bit that the other
            # touches. Phases commute with one another, and with controls.
            waits = op.touches & mixed or op.dense & touched
            if waits or op.form >= Form.MATRIX or popcount(local | op.dense) > width:
                mixed, touched, skipped = mixed | op.dense, touched | op.touches, skipped + 1
            else:
                job.chosen[job.chosen_count], op.done, local = op, 1, local | op.dense
                job.chosen_count += 1
        op = op[direction]
    while popcount(local) < width:
        local |= local + 1
    return local


def tabulate(job: Job, table: Op) -> None:
    """Replace runs of diagonal ops by tables. Each is an `Op` that is followed by its phases."""
    kept, start, left = 0, 0, MAX_TABLES
    while start < job.chosen_count:
        stop, bits = start, amplitudes.GROUP - 1
        while stop < job.chosen_count and not job.chosen[stop].dense:
            if popcount(bits | job.chosen[stop].touches) > TABLE_BITS:
                break
            bits, stop = bits | job.chosen[stop].touches, stop + 1
        op = job.chosen[start]
        if stop - start >= LEAST_FOR_TABLE and left:
            op, phases, table, left = table, table + Op.SIZE, table + TABLE_BYTES, left - 1
            op.form, op.mask, op.dense, op.halves[0] = Form.TABLE, bits, 0, phases
            # The phases are what the ops make of a packed block of ones.
            for k in range(1 << popcount(bits)):
                store(phases + SIZE * k, splat(1.0))
            for k in range(stop - start):
                apply(job.chosen[start + k], phases, 0, bits, 0, 1, NULL)
            start = stop - 1
        job.chosen[kept], kept, start = op, kept + 1, start + 1
    job.chosen_count = kept


def run_small(job: Job, op: Op, end: Op, direction: Word) -> Word:
    """The whole state is one block."""
    every, sums = (1 << job.qubits) - 1, stack(SUMS_BYTES // 8)
    while op != end:
        if op.form >= Form.MATRIX:
            if not run_alone(job, op):
                return 0
        elif not op.done and job.phi and has_angle(op):
            c.memset(sums, 0, SUMS_BYTES)
            apply(op, job.psi, job.phi, every, 0, 0, sums)
            add_gradients(job, op, sums)
        elif not op.done:
            apply(op, job.psi, job.phi, every, 0, 0, NULL)
        op = op[direction]
    return job.qubits < STOPPABLE_QUBITS or not runtime.stops()


def run(job: Job, op: Op, count: Word, direction: Word) -> Word:
    """Run so many ops, forwards (1) or backwards (-1). Tells whether they finished."""
    end, job.chosen = op[count * direction], stack(MAX_CHOSEN)
    if job.qubits < THREADED_QUBITS:
        job.live = -1
        return run_small(job, op, end, direction)
    # An adjoint sweep keeps a block of each of its two states in the cache.
    width = min(lowest_bit(dispatch.BLOCK_BYTES // SIZE) - (job.phi != 0), job.qubits - 2)
    tables = runtime.raw_malloc(MAX_TABLES * TABLE_BYTES)
    worked = tables != 0
    while worked and op != end:
        if op.done:
            op = op[direction]
        elif op.form >= Form.MATRIX or popcount(op.dense | (1 << RUN_BITS) - 1) > width:
            worked = run_alone(job, op)
        else:
            local = choose(job, op, end, direction, width)
            if not job.phi:
                tabulate(job, tables)
            worked = run_pass(job, local, 1)
    runtime.raw_free(tables)
    return worked
