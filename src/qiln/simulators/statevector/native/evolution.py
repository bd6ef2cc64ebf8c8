"""The routines that run a queue, forwards and backwards. Their ops say what they give.

Each gets a run of records, of its operands and then its results, and tells whether it finished.
One that did not has run out of memory, or been told to stop.
"""

from __future__ import annotations

from typing import Any

from qiln.native.abi import Array, Complexes, Floats, Word
from qiln.native.language import SIZE, c, lowest_bit, new, popcount, splat, stack, store, vector_if
from qiln.native.runtime import launch, next_array, raw_free, raw_malloc
from qiln.simulators import INVERSE, PAULI
from qiln.simulators.statevector.native import amplitudes
from qiln.simulators.statevector.native.blocking import entry_count, list_offsets, run
from qiln.simulators.statevector.native.dispatch import add_term, fits
from qiln.simulators.statevector.native.fusion import dagger, decode, drop_swaps, fuse
from qiln.simulators.statevector.native.layout import MATRIX_BYTES, Form, Job, Op

WINDOW = 4096
"""How many rows are decoded at a time."""
FUSED_QUBITS = 6
"""A smaller state is quicker to update than two gates are to fuse."""
CHECKED_SIZE = 32
"""The largest matrix that is tested for being unitary."""


def open_job(job: Job, state: Array, queue: Array) -> Array:
    """Gives the record after the queue's four."""
    angles = next_array(queue)
    matrices = next_array(angles)
    lists = next_array(matrices)
    job.psi, job.phi, job.qubits, job.live = state.data, 0, lowest_bit(state.shape[0]), -1
    job.rows, job.angles = queue.data, angles.data
    job.matrices, job.lists = matrices.data, lists.data
    return next_array(lists)


def clear_part(data: Word, begin: Word, end: Word, _: Word, __: Word) -> None:
    c.memset(data + SIZE * begin, 0, SIZE * (end - begin))


def start(job: Job, initial: Word) -> Word:
    """Set the state to the one at this address, or else to |0...0>."""
    length = 1 << job.qubits
    job.live = -1 if initial else 0
    if initial:
        c.memcpy(job.psi, initial, SIZE * length)
        return 1
    worked = launch(clear_part, job.psi, length, 2 * length)
    store(job.psi, splat(1.0))
    return worked


def forward(job: Job, count: Word) -> Word:
    """Run the first rows of the queue."""
    ops, done = Op(raw_malloc(Op.SIZE * min(count, WINDOW) + 1)), 0
    worked = ops != 0
    while worked and done < count:
        size = min(count - done, WINDOW)
        for k in range(size):
            decode(job, ops[k], done + k, 1)
        if job.qubits >= FUSED_QUBITS:
            if not job.live:
                drop_swaps(ops, size)
            fuse(ops, size)
        worked, done = run(job, ops, size, 1), done + size
    raw_free(ops)
    return worked


def evolve(queue: Array) -> Word:
    job = new(Job)
    open_job(job, next_array(next_array(next_array(next_array(queue)))), queue)
    return start(job, 0) and forward(job, queue.shape[0])


def propagate(state: Array) -> Word:
    job, queue = new(Job), next_array(state)
    open_job(job, state, queue)
    return forward(job, queue.shape[0])


def run_one(job: Job, op: Op, data: Word) -> Word:
    """Run one op on the state at `data`, and leave the job's own states alone."""
    psi, phi = job.psi, job.phi
    job.psi, job.phi, job.live, op.done = data, 0, -1, 0
    worked = run(job, op, 1, 1)
    job.psi, job.phi = psi, phi
    return worked


def add_generator(job: Job, op: Op, tangent: Word, change: Floats) -> None:
    """Add the generator times the state, times the change of the angle."""
    free, weight = ((1 << job.qubits) - 1) & ~op.mask, Complexes(stack(2))
    # Each entry of the generator is one term. The signs of a parity op cover its whole diagonal.
    for k in range(1 if op.form == Form.PARITY else 4):
        row, crosses = k >> 1, (k ^ k >> 1) & 1
        signs = op.signs if crosses or op.form == Form.PARITY else 0
        entry = op.generator[k].signed((op.rate < 0) + row * popcount(op.flip & signs))
        weight[0] = entry.scaled(change[0])
        value = op.bits ^ (op.flip & op.mask) * row
        add_term(tangent, job.psi, weight, free, value, op.flip * crosses, signs)


def derivative(moved: Array) -> Word:
    """Forward mode: the state and its tangent go through the queue together, row by row."""
    angles = next_array(moved)
    matrices = next_array(angles)
    final = next_array(matrices)
    initial = next_array(final)
    job, op, queue, weight = new(Job), new(Op), next_array(initial), Complexes(stack(2))
    tangent, size = open_job(job, final, queue).data, SIZE * final.shape[0]
    job.psi = raw_malloc(size * (2 if matrices.shape[0] else 1))
    if not job.psi:
        return 0
    worked, spare = start(job, initial.data if initial.shape[0] else 0), job.psi + size
    if moved.shape[0]:
        c.memcpy(tangent, moved.data, size)
    else:
        c.memset(tangent, 0, size)
    weight[0] = 1.0
    for k in range(queue.shape[0]):
        if not worked:
            break
        decode(job, op, k, 0)
        worked = run_one(job, op, tangent)
        if op.form >= Form.MATRIX:
            # The tangent of the user's array acts on a copy of the state, where the controls hold.
            own = op.halves[0]
            c.memcpy(spare, job.psi, size)
            op.halves[0] = matrices.data + own - job.matrices
            worked, op.halves[0] = worked and run_one(job, op, spare), own
            free = (final.shape[0] - 1) & ~(op.mask ^ op.flip)
            add_term(tangent, spare, weight, free, op.bits, 0, 0)
        worked = worked and run_one(job, op, job.psi)
        if op.rate:
            add_generator(job, op, tangent, angles.data + 8 * k)
    raw_free(job.psi)
    return worked


def is_unitary(op: Op) -> Word:
    """Whether a user's array is. It is false too if it would take long to tell."""
    size, matrix, is_square = 1 << popcount(op.flip), op.halves[0], op.form == Form.MATRIX
    if op.form > Form.DIAGONAL or (is_square and size > CHECKED_SIZE):
        return 0
    # The rows must be orthonormal. A diagonal is taken as rows of one entry each.
    length = size if is_square else 1
    for i in range(size):
        for j in range(i + 1 if is_square else 1):
            gap: Any = 0.0
            if not j:
                gap = -1.0
            for k in range(length):
                gap += matrix[length * i + k].conj() * matrix[length * (i - j) + k]
            if gap.exceeds(1e-14):
                return 0
    return 1


def undo_matrix(job: Job, position: Word, initial: Word, cotangents: Word) -> Word:
    """Take the adjoint sweep back through a user's array, and fill in that array's cotangent."""
    op, found, phi = new(Op), Complexes(stack(2)), job.phi
    decode(job, op, position, 0)
    inverse, op.inverse, job.phi = op.inverse, not op.inverse, 0
    if is_unitary(op):
        worked = run_one(job, op, job.psi)
    else:
        # A projector cannot be undone, so the state before it is computed from the start.
        worked = start(job, initial) and forward(job, position)
    offsets, size = list_offsets(job, op), 1 << popcount(op.flip)
    free, entries = ((1 << job.qubits) - 1) & ~op.mask, cotangents + op.halves[0] - job.matrices
    overlap = vector_if(fits(free, 0), amplitudes.overlap)
    for k in range(entry_count(op) if offsets else 0):
        row = k // size if op.form == Form.MATRIX else k
        column = k % size if op.form <= Form.DIAGONAL else 0
        if inverse:
            row, column = column, row
        overlap(found, phi + offsets[row], job.psi + offsets[column], free, op.bits, 0, 0)
        if inverse:
            found[0] = found[0].conj()
        Complexes(entries)[k] = found[0]
    raw_free(offsets)
    worked = worked and offsets and run_one(job, op, phi)
    job.phi, job.live = phi, -1
    return worked


def pullback(back: Array) -> Word:
    """The adjoint sweep. It undoes runs of plain gates together, and a user's array alone."""
    final = next_array(back)
    initial = next_array(final)
    job, queue = new(Job), next_array(initial)
    angles = next_array(next_array(open_job(job, final, queue)))
    matrices, stop = next_array(angles), queue.shape[0]
    c.memset(angles.data, 0, 8 * stop)
    c.memset(matrices.data, 0, Complexes.SIZE * matrices.shape[0])
    job.phi, job.gradient = back.data, angles.data
    ops: Op = raw_malloc(Op.SIZE * min(stop, WINDOW) + 1)
    worked = ops != 0
    while worked and stop:
        first = stop
        while first and stop - first < WINDOW and job.rows[first - 1].code & (INVERSE - 1) <= PAULI:
            first -= 1
        if first == stop:
            stop -= 1
            worked = undo_matrix(job, stop, initial.data if initial.shape[0] else 0, matrices.data)
            continue
        for k in range(stop - first):
            decode(job, ops[k], first + k, 0)
        if job.qubits >= FUSED_QUBITS:
            fuse(ops, stop - first)
        # The inverses go in `fused`, since the derivatives need each row's `own` matrix.
        for k in range(stop - first):
            op = ops[k]
            for half in range(0 if op.done else 2 if op.selector else 1):
                if op.halves[half]:
                    dagger(op.fused + half * MATRIX_BYTES, op.halves[half])
                    op.halves[half] = op.fused + half * MATRIX_BYTES
        worked, stop = run(job, ops[stop - first - 1], stop - first, -1), first
    raw_free(ops)
    return worked
