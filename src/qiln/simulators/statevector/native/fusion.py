"""Decodes a queue's rows into ops, and fuses them.

Gates on one wire fuse, together with those that one other wire controls: the result has a matrix
for each value of that wire. It costs what one gate costs, where a 4x4 matrix would cost twice that.
"""

from __future__ import annotations

from qiln.native.abi import Word, c, stack
from qiln.ops import CODES, DENSE, INVERSE, LIST_SHIFT, PAULI, ROW_WORDS
from qiln.simulators.statevector.native.layout import (
    CORE_BYTES,
    DIAGONAL,
    EXCHANGE,
    FUSED,
    GENERAL,
    MATRIX,
    NUMBER,
    OP_BYTES,
    PAIR,
    PARITY,
    WHOLE,
    conj,
    cores,
    exceeds,
    imag,
    lowest,
    mirrored,
    number,
    ones,
    put,
    real,
    scaled,
    turn,
)

RX, RY, RZ = CODES["RX"], CODES["RY"], CODES["RZ"]


def index_bits(wires: Word, qubits: Word) -> Word:
    return mirrored(wires << (64 - qubits)) if wires else 0


def product(result: Word, left: Word, right: Word) -> None:
    """Of 2x2 matrices. The result may be either."""
    a, b, e, f = number(left), number(left + NUMBER), number(right), number(right + NUMBER)
    c, d = number(left + 2 * NUMBER), number(left + 3 * NUMBER)
    g, h = number(right + 2 * NUMBER), number(right + 3 * NUMBER)
    put(result, a * e + b * g)
    put(result + NUMBER, a * f + b * h)
    put(result + 2 * NUMBER, c * e + d * g)
    put(result + 3 * NUMBER, c * f + d * h)


def dagger(result: Word, matrix: Word) -> None:
    above, below = number(matrix + NUMBER), number(matrix + 2 * NUMBER)
    put(result, conj(number(matrix)))
    put(result + NUMBER, conj(below))
    put(result + 2 * NUMBER, conj(above))
    put(result + 3 * NUMBER, conj(number(matrix + 3 * NUMBER)))


def decode(job: Word, op: Word, position: Word, small_matrices: Word) -> None:
    """With `small_matrices`, a user's matrix on one wire becomes an op like any other."""
    row, qubits = job.rows + 8 * ROW_WORDS * position, job.qubits
    code, inverse = row[0] & (INVERSE - 1), row[0] & INVERSE
    mask, bits = index_bits(row[1], qubits), index_bits(row[2], qubits)
    flip, signs = index_bits(row[3], qubits), index_bits(row[4], qubits)
    op.op_form, op.pattern, op.rate, op.touches = PAIR, GENERAL, 0, mask | flip | signs
    op.halves[0], op.second_half, op.own_halves, op.selector = op.own, 0, 1, 0
    op.done, op.earlier, op.latest, op.position = 0, 0, op, position
    if code > PAULI:
        listed, mask = job.lists + 8 * (row[0] >> LIST_SHIFT), mask | flip
        matrix = job.matrices + NUMBER * listed[0]
        if small_matrices and code == DENSE and ones(flip) == 1:
            c.memcpy(op.own, matrix, MATRIX)
        else:
            op.op_form, op.wires, op.inverse = WHOLE + code - DENSE, listed + 8, inverse
            op.halves[0], inverse = matrix, 0
    else:
        if code == PAULI and flip:
            # Between two amplitudes, a word with k Ys acts as X, Y, -X or -Y.
            count, mask = ones(flip & signs), mask | 1 << (63 - lowest(mirrored(flip)))
            code, inverse = RY if count & 1 else RX, inverse ^ (INVERSE if count & 2 else 0)
            signs = signs & ~(mask & flip)
        elif code == PAULI and ones(signs) == 1:
            code, mask, flip, signs = RZ, mask | signs, signs, 0
        elif code == PAULI:
            code, op.op_form = RZ, PARITY
        core = cores + code * CORE_BYTES
        op.pattern = core[1]
        if core[0]:
            phase = turn(scaled(real(job.angles + 8 * position), real(core)))
            op.rate, op.generator = -1 if inverse else 1, core + NUMBER + 3 * MATRIX
            for k in range(4):
                entry = core + NUMBER + k * NUMBER
                varying = scaled(number(entry + MATRIX), phase) + scaled(
                    number(entry + 2 * MATRIX), imag(phase)
                )
                put(op.own + k * NUMBER, number(entry) + varying)
        else:
            c.memcpy(op.own, core + NUMBER, MATRIX)
    if inverse:
        dagger(op.own, op.own)
    op.mask, op.bits, op.flip, op.signs = mask, bits, flip, signs
    op.dense = 0 if op.pattern == DIAGONAL and not job.phi else flip


def moved(bits: Word, places: Word) -> Word:
    found = 0
    while bits:
        found, bits = found | places[lowest(bits)], bits & (bits - 1)
    return found


def drop_swaps(ops: Word, count: Word) -> None:
    """From |0...0>, a swap can instead rename the wires of all that comes before it."""
    places, any_swap = stack(64), 0
    for k in range(count):
        if (ops + k * OP_BYTES).op_form >= WHOLE:
            return
    for k in range(64):
        places[k] = 1 << k
    for k in range(count):
        op = ops + (count - 1 - k) * OP_BYTES
        if op.pattern == EXCHANGE and op.mask == op.flip and ones(op.flip) == 2:
            low, high = lowest(op.flip), lowest(op.flip & (op.flip - 1))
            places[low], places[high], op.done, any_swap = places[high], places[low], 1, 1
        elif any_swap:
            op.mask, op.bits, op.flip = (
                moved(op.mask, places),
                moved(op.bits, places),
                moved(op.flip, places),
            )
            op.signs, op.dense = moved(op.signs, places), moved(op.dense, places)
            op.touches = moved(op.touches, places)


def is_simple(op: Word) -> Word:
    """Whether it has one target and at most one control."""
    return op.op_form == PAIR and not op.signs and ones(op.flip) == 1 and ones(op.mask) <= 2


def can_take(before: Word, op: Word, target: Word, last: Word) -> Word:
    """Whether the last op on the target can absorb this one."""
    if not before or before.flip != target or not is_simple(before):
        return 0
    other = op.mask ^ target
    if not other or not before.selector:
        return not other or before.pattern != DIAGONAL or op.pattern != DIAGONAL
    return before.selector == other and last[lowest(other)] == before


def absorb(before: Word, op: Word) -> Word:
    """Fuse two ops. Gives the one that is left, which is the later if that brings a selector."""
    head = op if op.selector != before.selector and op.selector else before
    for half in range(2 if head.selector else 1):
        first, result = before.halves[half if before.selector else 0], head + FUSED + half * MATRIX
        if not op.selector or op.own_halves >> half & 1:
            if first:
                product(result, op.own, first)
            else:
                c.memcpy(result, op.own, MATRIX)
            first = result
        head.halves[half] = first
    is_diagonal = before.pattern == DIAGONAL and op.pattern == DIAGONAL
    head.pattern, head.dense = DIAGONAL if is_diagonal else GENERAL, before.dense | op.dense
    op.earlier, before.done, op.done = before.latest, 1, 1
    head.latest, head.done = op, 0
    return head


def fuse(ops: Word, count: Word) -> None:
    last = stack(64)
    c.memset(last, 0, 8 * 64)
    for k in range(count):
        op = ops + k * OP_BYTES
        if op.done:
            continue
        touched = op.touches
        if is_simple(op):
            control = op.mask ^ op.flip
            is_phase = op.pattern == DIAGONAL and op.bits and not exceeds(number(op.own) - 1.0, 0.0)
            fixed = not op.rate or not exceeds(number(op.generator), 0.0)
            if is_phase and fixed and can_take(last[lowest(control)], op, control, last):
                # A controlled phase is the same with its wires exchanged.
                op.flip, op.bits, op.dense, control = (
                    control,
                    op.flip,
                    control if op.dense else 0,
                    op.flip,
                )
            op.selector, op.own_halves = control, 3 if not control else 2 if op.bits else 1
            if op.bits:
                op.halves[0], op.second_half, op.bits = 0, op.own, 0
            if can_take(last[lowest(op.flip)], op, op.flip, last):
                op = absorb(last[lowest(op.flip)], op)
        while touched:
            last[lowest(touched)], touched = op, touched & (touched - 1)
