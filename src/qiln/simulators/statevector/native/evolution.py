"""The routines that run a queue, forwards and backwards. Their ops say what they give.

Each gets a run of records, of its operands and then its results, and tells whether it finished.
One that did not has run out of memory, or been told to stop.
"""

from __future__ import annotations

from qiln.native.abi import Word, c, stack
from qiln.native.runtime import discard, following, launch, obtain
from qiln.ops import INVERSE, PAULI, ROW_WORDS
from qiln.simulators.statevector.native import amplitudes
from qiln.simulators.statevector.native.blocking import fits, list_offsets, matrix_entries, run
from qiln.simulators.statevector.native.fusion import dagger, decode, drop_swaps, fuse
from qiln.simulators.statevector.native.layout import (
    FUSED,
    JOB_WORDS,
    MATRIX,
    NUMBER,
    OP_BYTES,
    PARITY,
    SIZE,
    WHOLE,
    conj,
    exceeds,
    lowest,
    number,
    ones,
    put,
    real,
    scaled,
    signed,
    spread,
    wide,
)

WINDOW = 4096
"""How many rows are decoded at a time."""
FUSED_QUBITS = 6
"""A smaller state is quicker to update than two gates are to fuse."""
CHECKED_SIZE = 32


def open_job(job: Word, state: Word, queue: Word) -> Word:
    """Gives the record after the queue's four."""
    angles = following(queue)
    matrices = following(angles)
    lists = following(matrices)
    job.psi, job.phi, job.qubits, job.live = state.data, 0, lowest(state.shape[0]), -1
    job.rows, job.angles, job.matrices, job.lists = (
        queue.data,
        angles.data,
        matrices.data,
        lists.data,
    )
    return following(lists)


def clear_part(data: Word, begin: Word, end: Word, _: Word, __: Word) -> None:
    c.memset(data + SIZE * begin, 0, SIZE * (end - begin))


def start(job: Word, initial: Word) -> Word:
    """From the state at this address, or else from |0...0>."""
    length = 1 << job.qubits
    job.live = -1 if initial else 0
    if initial:
        c.memcpy(job.psi, initial, SIZE * length)
        return 1
    worked = launch(clear_part, job.psi, length, 2 * length)
    put(job.psi, spread(1.0))
    return worked


def forward(job: Word, count: Word) -> Word:
    """Run the first rows of the queue."""
    ops, done = obtain(OP_BYTES * min(count, WINDOW) + 1), 0
    worked = ops != 0
    while worked and done < count:
        size = min(count - done, WINDOW)
        for k in range(size):
            decode(job, ops + k * OP_BYTES, done + k, 1)
        if job.qubits >= FUSED_QUBITS:
            if not job.live:
                drop_swaps(ops, size)
            fuse(ops, size)
        worked, done = run(job, ops, size, OP_BYTES), done + size
    discard(ops)
    return worked


def evolve(queue: Word) -> Word:
    job = stack(JOB_WORDS)
    open_job(job, following(following(following(following(queue)))), queue)
    return start(job, 0) and forward(job, queue.shape[0])


def propagate(state: Word) -> Word:
    job, queue = stack(JOB_WORDS), following(state)
    open_job(job, state, queue)
    return forward(job, queue.shape[0])


def run_one(job: Word, op: Word, data: Word) -> Word:
    """On this state alone."""
    psi, phi = job.psi, job.phi
    job.psi, job.phi, job.live, op.done = data, 0, -1, 0
    worked = run(job, op, 1, OP_BYTES)
    job.psi, job.phi = psi, phi
    return worked


def add_part(
    target: Word, source: Word, weight: Word, free: Word, value: Word, flip: Word, signs: Word
) -> None:
    if exceeds(number(weight), 0.0):
        kernel = (
            wide(amplitudes.add_flipped) if fits(free, flip | signs) else amplitudes.add_flipped
        )
        kernel(target, source, weight, free, value, flip, signs)


def add_generator(job: Word, op: Word, tangent: Word, change: Word) -> None:
    """Add the generator times the state, times the float at `change`."""
    free, weight = ((1 << job.qubits) - 1) & ~op.mask, stack(2)
    for k in range(1 if op.op_form == PARITY else 4):
        row, crosses = k >> 1, (k ^ k >> 1) & 1
        signs = op.signs if crosses or op.op_form == PARITY else 0
        entry = signed(
            number(op.generator + k * NUMBER), (op.rate < 0) + row * ones(op.flip & signs)
        )
        put(weight, scaled(entry, real(change)))
        value = op.bits ^ (op.flip & op.mask) * row
        add_part(tangent, job.psi, weight, free, value, op.flip * crosses, signs)


def derivative(moved: Word) -> Word:
    angles = following(moved)
    matrices = following(angles)
    final = following(matrices)
    initial = following(final)
    job, op, queue, weight = stack(JOB_WORDS), stack(OP_BYTES // 8), following(initial), stack(2)
    tangent, size = open_job(job, final, queue).data, SIZE * final.shape[0]
    job.psi = obtain(size * (2 if matrices.shape[0] else 1))
    if not job.psi:
        return 0
    worked, spare = start(job, initial.data if initial.shape[0] else 0), job.psi + size
    if moved.shape[0]:
        c.memcpy(tangent, moved.data, size)
    else:
        c.memset(tangent, 0, size)
    put(weight, 1.0)
    for k in range(queue.shape[0]):
        if not worked:
            break
        decode(job, op, k, 0)
        worked = run_one(job, op, tangent)
        if op.op_form >= WHOLE:
            own = op.halves[0]
            c.memcpy(spare, job.psi, size)
            op.halves[0] = matrices.data + own - job.matrices
            worked, op.halves[0] = worked and run_one(job, op, spare), own
            add_part(
                tangent, spare, weight, (final.shape[0] - 1) & ~(op.mask ^ op.flip), op.bits, 0, 0
            )
        worked = worked and run_one(job, op, job.psi)
        if op.rate:
            add_generator(job, op, tangent, angles.data + 8 * k)
    discard(job.psi)
    return worked


def is_unitary(op: Word) -> Word:
    """False if it would take long to tell."""
    size, matrix, dense = 1 << ones(op.flip), op.halves[0], op.op_form == WHOLE
    if op.op_form > WHOLE + 1 or (dense and size > CHECKED_SIZE):
        return 0
    length = size if dense else 1
    for i in range(size):
        for j in range(i + 1 if dense else 1):
            first, second = matrix + NUMBER * length * i, matrix + NUMBER * length * (i - j)
            gap = 0.0
            if not j:
                gap = -1.0
            for k in range(length):
                gap = gap + conj(number(first + NUMBER * k)) * number(second + NUMBER * k)
            if exceeds(gap, 1e-14):
                return 0
    return 1


def undo_matrix(job: Word, position: Word, initial: Word, cotangents: Word) -> Word:
    """A projector cannot be undone, so the state before it is computed from the start."""
    op, found, phi = stack(OP_BYTES // 8), stack(2), job.phi
    decode(job, op, position, 0)
    inverse, op.inverse, job.phi = op.inverse, not op.inverse, 0
    if is_unitary(op):
        worked = run_one(job, op, job.psi)
    else:
        worked = start(job, initial) and forward(job, position)
    offsets, size, free = (
        list_offsets(job, op),
        1 << ones(op.flip),
        ((1 << job.qubits) - 1) & ~op.mask,
    )
    kernel = wide(amplitudes.overlap) if fits(free, 0) else amplitudes.overlap
    for k in range(matrix_entries(op) if offsets else 0):
        row = k // size if op.op_form == WHOLE else k
        column = k % size if op.op_form <= WHOLE + 1 else 0
        if inverse:
            row, column = column, row
        kernel(found, phi + offsets[row], job.psi + offsets[column], free, op.bits, 0, 0)
        if inverse:
            put(found, conj(number(found)))
        put(cotangents + op.halves[0] - job.matrices + NUMBER * k, number(found))
    discard(offsets)
    worked = worked and offsets and run_one(job, op, phi)
    job.phi, job.live = phi, -1
    return worked


def pullback(back: Word) -> Word:
    final = following(back)
    initial = following(final)
    job, queue = stack(JOB_WORDS), following(initial)
    angles = following(following(open_job(job, final, queue)))
    matrices, stop = following(angles), queue.shape[0]
    c.memset(angles.data, 0, 8 * stop)
    c.memset(matrices.data, 0, NUMBER * matrices.shape[0])
    job.phi, job.gradient, ops = back.data, angles.data, obtain(OP_BYTES * min(stop, WINDOW) + 1)
    worked = ops != 0
    while worked and stop:
        first = stop
        while (
            first
            and stop - first < WINDOW
            and job.rows[ROW_WORDS * (first - 1)] & (INVERSE - 1) <= PAULI
        ):
            first -= 1
        if first == stop:
            stop -= 1
            worked = undo_matrix(job, stop, initial.data if initial.shape[0] else 0, matrices.data)
            continue
        for k in range(stop - first):
            decode(job, ops + k * OP_BYTES, first + k, 0)
        if job.qubits >= FUSED_QUBITS:
            fuse(ops, stop - first)
        for k in range(stop - first):
            op = ops + k * OP_BYTES
            for half in range(0 if op.done else 2 if op.selector else 1):
                if op.halves[half]:
                    dagger(op + FUSED + half * MATRIX, op.halves[half])
                    op.halves[half] = op + FUSED + half * MATRIX
        worked, stop = run(job, ops + (stop - first - 1) * OP_BYTES, stop - first, -OP_BYTES), first
    discard(ops)
    return worked
