"""Decodes a queue's rows into ops, and fuses them.

Gates on one wire fuse, together with those that one other wire controls: the result has a matrix
for each value of that wire. It costs what one gate costs, where a 4x4 matrix would cost twice that.

    H(1), CNOT(0, 1), RZ(1)    ->    on wire 1: RZ·H where wire 0 is 0, and RZ·X·H where it is 1
"""

from __future__ import annotations

from qiln.native.abi import Complexes, Floats, Pointer, Word
from qiln.native.language import NULL, c, lowest_bit, popcount, reverse_bits, stack
from qiln.simulators import CODES, DENSE, INVERSE, LIST_SHIFT, PAULI
from qiln.simulators.statevector.native.layout import MATRIX_BYTES, Form, Job, Op, Pattern, cores

RX, RY, RZ = CODES["RX"], CODES["RY"], CODES["RZ"]


def index_bits(wires: Word, qubits: Word) -> Word:
    """A row's mask as bits of the index, in which wire 0 is the highest."""
    return reverse_bits(wires << (64 - qubits)) if wires else 0


def product(result: Complexes, left: Complexes, right: Complexes) -> None:
    """Of 2x2 matrices. The result may be the same memory as either."""
    a, b, c, d = left[0], left[1], left[2], left[3]
    e, f, g, h = right[0], right[1], right[2], right[3]
    result[0], result[1] = a * e + b * g, a * f + b * h
    result[2], result[3] = c * e + d * g, c * f + d * h


def dagger(result: Complexes, matrix: Complexes) -> None:
    result[0], result[3] = matrix[0].conj(), matrix[3].conj()
    result[1], result[2] = matrix[2].conj(), matrix[1].conj()


def decode(job: Job, op: Op, position: Word, small_matrices: Word) -> None:
    """With `small_matrices`, a user's matrix on one wire becomes an op like any other."""
    row, qubits = job.rows[position], job.qubits
    code, inverse = row.code & (INVERSE - 1), row.code & INVERSE
    mask, bits = index_bits(row.fixed, qubits), index_bits(row.value, qubits)
    flip, signs = index_bits(row.flip, qubits), index_bits(row.signs, qubits)
    op.form, op.pattern, op.rate, op.touches = Form.PAIR, Pattern.GENERAL, 0, mask | flip | signs
    op.halves[0], op.halves[1], op.own_halves, op.selector = op.own, NULL, 1, 0
    op.done, op.earlier, op.latest, op.position = 0, NULL, op, position
    if code > PAULI:
        # The row's list has the place of its array among the matrices, and then its wires.
        listed, mask = job.lists + 8 * (row.code >> LIST_SHIFT), mask | flip
        matrix = job.matrices + Complexes.SIZE * listed[0]
        if small_matrices and code == DENSE and popcount(flip) == 1:
            c.memcpy(op.own, matrix, MATRIX_BYTES)
        else:
            op.form, op.wires, op.inverse = Form.MATRIX + code - DENSE, listed + 8, inverse
            op.halves[0], inverse = matrix, 0
    else:
        if code == PAULI and flip:
            # Between two amplitudes, a word with k Ys acts as X, Y, -X or -Y. The first of each
            # pair is the one whose highest flipped bit is 0.
            count, mask = popcount(flip & signs), mask | 1 << (63 - lowest_bit(reverse_bits(flip)))
            code, inverse = RY if count & 1 else RX, inverse ^ (INVERSE if count & 2 else 0)
            signs = signs & ~(mask & flip)
        elif code == PAULI and popcount(signs) == 1:
            code, mask, flip, signs = RZ, mask | signs, signs, 0
        elif code == PAULI:
            code, op.form = RZ, Form.PARITY
        core = cores[code]
        op.pattern = core.pattern
        if core.frequency:
            # The frequency is a float, and the first field.
            phase = job.angles[position].scaled(Floats(core)[0]).cis()
            op.rate, op.generator = -1 if inverse else 1, core.generator
            for k in range(4):
                varying = core.cosine[k].scaled(phase) + core.sine[k].scaled(phase.imag())
                op.own[k] = core.constant[k] + varying
        else:
            c.memcpy(op.own, core.constant, MATRIX_BYTES)
    if inverse:
        dagger(op.own, op.own)
    op.mask, op.bits, op.flip, op.signs = mask, bits, flip, signs
    # An adjoint sweep sums over pairs, so it needs both amplitudes even of a diagonal gate.
    op.dense = 0 if op.pattern == Pattern.DIAGONAL and not job.phi else flip


def moved(bits: Word, places: Word) -> Word:
    """The mask with each bit k replaced by `places[k]`."""
    found = 0
    while bits:
        found, bits = found | places[lowest_bit(bits)], bits & (bits - 1)
    return found


def drop_swaps(ops: Op, count: Word) -> None:
    """From |0...0>, a swap can instead rename the wires of all that comes before it."""
    places, any_swap = stack(64), 0
    for k in range(count):
        if ops[k].form >= Form.MATRIX:
            return  # Its list of wires belongs to the queue, and cannot be renamed.
    for k in range(64):
        places[k] = 1 << k
    for k in range(count):
        op = ops[count - 1 - k]
        if op.pattern == Pattern.EXCHANGE and op.mask == op.flip and popcount(op.flip) == 2:
            low, high = lowest_bit(op.flip), lowest_bit(op.flip & (op.flip - 1))
            places[low], places[high], op.done, any_swap = places[high], places[low], 1, 1
        elif any_swap:
            op.mask, op.bits = moved(op.mask, places), moved(op.bits, places)
            op.flip, op.signs = moved(op.flip, places), moved(op.signs, places)
            op.dense, op.touches = moved(op.dense, places), moved(op.touches, places)


def is_simple(op: Op) -> Word:
    """Whether it has one target and at most one control."""
    is_pair = op.form == Form.PAIR and not op.signs
    return is_pair and popcount(op.flip) == 1 and popcount(op.mask) <= 2


def is_controlled_phase(op: Op) -> Word:
    """Whether a simple op changes only the amplitudes where both its wires are 1, at any angle."""
    if op.pattern != Pattern.DIAGONAL or not op.bits or (op.own[0] - 1.0).exceeds(0.0):
        return 0
    return not op.rate or not op.generator[0].exceeds(0.0)


def can_absorb(before: Op, op: Op, target: Word, last: Pointer[Op]) -> Word:
    """Whether `before`, the last op on the target, can fuse with this one."""
    if not before or before.flip != target or not is_simple(before):
        return 0
    other = op.mask ^ target
    if not other or not before.selector:
        return not other or before.pattern != Pattern.DIAGONAL or op.pattern != Pattern.DIAGONAL
    return before.selector == other and last[lowest_bit(other)] == before


def absorb(before: Op, op: Op) -> Op:
    """Fuse two ops, and give the one that is left."""
    # If the later op brings a selector, others may have acted on that wire in between. The result
    # must then take the later place.
    head = op if op.selector != before.selector and op.selector else before
    for half in range(2 if head.selector else 1):
        first = before.halves[half if before.selector else 0]
        result = head.fused + half * MATRIX_BYTES
        if not op.selector or op.own_halves >> half & 1:
            if first:
                product(result, op.own, first)
            else:
                c.memcpy(result, op.own, MATRIX_BYTES)
            first = result
        head.halves[half] = first
    is_diagonal = before.pattern == Pattern.DIAGONAL and op.pattern == Pattern.DIAGONAL
    head.pattern = Pattern.DIAGONAL if is_diagonal else Pattern.GENERAL
    head.dense = before.dense | op.dense
    op.earlier, before.done, op.done = before.latest, 1, 1
    head.latest, head.done = op, 0
    return head


def fuse(ops: Op, count: Word) -> None:
    """An op that another has absorbed is marked `done`."""
    last: Pointer[Op] = stack(64)  # The latest op on each bit of the index.
    c.memset(last, 0, 8 * 64)
    for k in range(count):
        op = ops[k]
        if op.done:
            continue
        touched = op.touches
        if is_simple(op):
            control = op.mask ^ op.flip
            if is_controlled_phase(op) and can_absorb(last[lowest_bit(control)], op, control, last):
                # A controlled phase is the same with its wires exchanged.
                op.bits, op.dense = op.flip, control if op.dense else 0
                op.flip, control = control, op.flip
            # The control becomes the selector, and the matrix goes in the half where it holds.
            op.selector, op.own_halves = control, 3 if not control else 2 if op.bits else 1
            if op.bits:
                op.halves[0], op.halves[1], op.bits = NULL, op.own, 0
            if can_absorb(last[lowest_bit(op.flip)], op, op.flip, last):
                op = absorb(last[lowest_bit(op.flip)], op)
        while touched:
            last[lowest_bit(touched)], touched = op, touched & (touched - 1)
