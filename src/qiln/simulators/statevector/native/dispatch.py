"""Runs the ops of one pass on each block of amplitudes, with the loops of `amplitudes.py`.

A block spans the `local` bits of the index, and its other bits are `base`. If it is `packed`, it
has been copied together, so the op's masks are renumbered to match.
"""

from __future__ import annotations

from qiln.native.abi import Complexes, Word
from qiln.native.language import LANE_MASK, SIZE, c, popcount, stack, subsets, vector_if
from qiln.native.runtime import scratch
from qiln.simulators.statevector.native import amplitudes, layout
from qiln.simulators.statevector.native.layout import Form, Job, Op, Pattern

BLOCK_BYTES = 1 << 18


def extract(bits: Word, mask: Word) -> Word:
    """The bits under the mask, moved together, as by x86's `pext`."""
    found, bits = 0, bits & mask
    while bits:
        found, bits = found | 1 << popcount(mask & ((bits & -bits) - 1)), bits & (bits - 1)
    return found


def deposit(bits: Word, mask: Word) -> Word:
    """The inverse of `extract`."""
    found = 0
    while bits:
        found, bits, mask = found | (mask & -mask if bits & 1 else 0), bits >> 1, mask & (mask - 1)
    return found


def fits(free: Word, others: Word) -> Word:
    """Whether a loop can use full vectors, because it treats all their lanes alike."""
    return free & LANE_MASK == LANE_MASK and not others & LANE_MASK


def apply(
    op: Op, data: Word, back: Word, local: Word, base: Word, packed: Word, sums: Complexes
) -> None:
    """An adjoint sweep has the block `back` too, and passes `sums` if the op has an angle."""
    free, flip, signs, odd = local & ~op.mask, op.flip, op.signs & local, popcount(op.signs & base)
    if packed:
        free, flip, signs = extract(free, local), extract(flip, local), extract(signs, local)
    is_wide, found = fits(free, flip | signs), Complexes(stack(2))
    for half in range(2 if op.selector else 1):
        matrix, bits = op.halves[half], op.bits | op.selector * half
        if not matrix:
            continue
        if op.pattern == Pattern.DIAGONAL and not op.dense and op.form != Form.PARITY:
            # Each entry of the diagonal scales its own amplitudes, and an entry of 1 is skipped.
            for k in range(2):
                where, phase = bits ^ op.flip * k, Complexes(matrix + 3 * Complexes.SIZE * k)
                if not (where ^ base) & op.mask & ~local and (phase[0] - 1.0).exceeds(0.0):
                    value = extract(where, local) if packed else where & local
                    vector_if(fits(free, 0), amplitudes.scale)(data, phase, free, value)
        elif not (bits ^ base) & op.mask & ~local:
            # The controls that lie outside the block hold for it.
            value = extract(bits, local) if packed else bits & local
            if back and sums and op.form != Form.PARITY:
                part = sums + half * layout.MATRIX_BYTES
                loop = vector_if(is_wide, amplitudes.unrotate)
                loop(data, back, matrix, free, value, flip, signs, odd & 1, part)
                continue
            if back and sums:
                vector_if(is_wide, amplitudes.overlap)(found, back, data, free, value, 0, signs)
                sums[0] += found[0].signed(odd)
            for k in range(2 if back else 1):
                rotate_pairs(op, back if k else data, matrix, free, value, flip, signs, odd & 1)


def rotate_pairs(
    op: Op, data: Word, matrix: Word, free: Word, value: Word, flip: Word, signs: Word, odd: Word
) -> None:
    """Call the cheapest loop that serves the op."""
    is_wide = fits(free, flip | signs)
    if op.form == Form.PARITY:
        vector_if(is_wide, amplitudes.scale_by_parity)(data, matrix, free, value, signs, odd)
    elif signs | odd:
        vector_if(is_wide, amplitudes.rotate_signed)(data, matrix, free, value, flip, signs, odd)
    elif op.pattern == Pattern.EXCHANGE:
        vector_if(is_wide, amplitudes.exchange)(data, free, value, flip)
    else:
        vector_if(is_wide, amplitudes.rotate)(data, matrix, free, value, flip)


def apply_table(op: Op, data: Word, local: Word, base: Word) -> None:
    """Multiply a packed block by a table, which has a phase for each subset of the op's mask."""
    common = op.mask & local & -amplitudes.GROUP
    in_table, in_block = extract(common, op.mask), extract(common, local)
    table, free = op.halves[0] + SIZE * extract(base, op.mask), extract(local & ~op.mask, local)
    # `i` and `j` step through the same subsets, in the block's numbering and in the table's.
    j = 0
    for i in subsets(in_block):
        vector_if(1, amplitudes.scale_by_table)(data + SIZE * i, table + SIZE * j, free)
        j = (j - in_table) & in_table


def apply_matrix(job: Job, op: Op, data: Word, local: Word, base: Word, room: Word) -> None:
    """Run an op that has an array of the user's on one block, in place."""
    free, size = local & ~op.mask, 1 << popcount(op.flip)
    if (op.bits ^ base) & op.mask & ~local:
        return
    if op.form == Form.MATRIX:
        loop = vector_if(fits(free, 0), amplitudes.multiply)
        loop(data, op.halves[0], job.offsets, size, free, op.bits & local, room)
    else:
        # Preparing a state multiplies by |state><0|, or by its adjoint.
        where = amplitudes.IN_ROW if op.inverse else amplitudes.IN_COLUMN
        where = amplitudes.ON_DIAGONAL if op.form == Form.DIAGONAL else where
        loop = vector_if(fits(free, 0), amplitudes.multiply_by_vector)
        loop(data, op.halves[0], job.offsets, size, free, op.bits & local, where)


def copy_block(buffer: Word, data: Word, local: Word, writes_back: Word) -> None:
    length = (local + 1) & ~local  # The unbroken low bits of `local` span so many amplitudes.
    for i in subsets(local & -length):
        if writes_back:
            c.memcpy(data + SIZE * i, buffer, SIZE * length)
        else:
            c.memcpy(buffer, data + SIZE * i, SIZE * length)
        buffer += SIZE * length


def has_angle(op: Op) -> Word:
    """Whether any of the rows that were fused into it has one."""
    step = op.latest
    while step and not step.rate:
        step = step.earlier
    return step


def run_pieces(job: Job, begin: Word, end: Word, _: Word, __: Word) -> Word:
    """The threads' kernel for a pass. Returns 1 if it has run out of memory."""
    local, piece_blocks = job.local, (1 << popcount(job.outer)) // job.pieces
    room = BLOCK_BYTES if job.packed else 0
    if job.chosen[0].form == Form.MATRIX:
        # A user's matrix has a pass to itself, which is never packed.
        room = SIZE * (LANE_MASK + 1) << popcount(job.chosen[0].flip)
    buffer = scratch(room)
    if not buffer:
        return 1
    for block in range((end - begin) * piece_blocks):
        base = deposit(begin * piece_blocks + block, job.outer)
        psi, phi = job.psi + SIZE * base, job.phi and job.phi + SIZE * base
        data, back = psi, phi
        if job.packed:
            data, back = buffer, phi and buffer + BLOCK_BYTES // 2
            copy_block(data, psi, local, 0)
            if phi:
                copy_block(back, phi, local, 0)
        sums = job.sums + layout.SUMS_BYTES * job.chosen_count * (begin + block // piece_blocks)
        for k in range(job.chosen_count):
            op = job.chosen[k]
            if op.form == Form.TABLE:
                apply_table(op, data, local, base)
            elif op.form >= Form.MATRIX:
                apply_matrix(job, op, data, local, base, buffer)
            else:
                own_sums = back and has_angle(op) and sums + layout.SUMS_BYTES * k
                apply(op, data, back, local, base, job.packed, own_sums)
        if job.packed:
            copy_block(data, psi, local, 1)
            if phi:
                copy_block(back, phi, local, 1)
    return 0


def add_term(
    target: Word, source: Word, weight: Complexes, free: Word, value: Word, flip: Word, signs: Word
) -> None:
    """`amplitudes.add_flipped`, unless the weight is zero."""
    if weight[0].exceeds(0.0):
        loop = vector_if(fits(free, flip | signs), amplitudes.add_flipped)
        loop(target, source, weight, free, value, flip, signs)
