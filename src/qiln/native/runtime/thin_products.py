"""Products of stacks of real matrices with a short axis, in tiles, on qiln's own threads.

BLAS would spend as long on packing and clearing as on such a product. Its threads also keep
spinning after each call, on the cores that the kernels in between need.
"""

from __future__ import annotations

from qiln.native.abi import CHUNK_WORK, Array, Record, Word, state
from qiln.native.language import new, saturating_mul
from qiln.native.llvm import ROWS
from qiln.native.runtime.blocks import scratch
from qiln.native.runtime.buffers import strides_of
from qiln.native.runtime.threads import launch

THIN = 128
PANEL_BYTES, COLUMN_BYTES = 1 << 16, 1 << 11
"""The right matrix is packed so much at a time, with so much of each column."""
CALL_WORK = 128
LEAST_ROWS = 8 * ROWS


class Product(Record):
    """Each matrix of the product is cut into `parts` of `part_size` rows, or else columns.

    `multiply` and `pack` are the routines of `llvm/tiles.py`, for vectors of so many `lanes`.
    """

    left: Array
    right: Array
    product: Word
    multiply: Word
    pack: Word
    lanes: Word
    parts: Word
    part_size: Word
    cuts_rows: Word


def multiply_block(job: Product, room: Word, out: Word, a: Word, b: Word, m: Word, n: Word) -> None:
    """Pack a piece of `b` into the `room`, pass all the rows of `a` over it, and so on."""
    a_steps, b_steps, size = strides_of(job.left), strides_of(job.right), job.left.itemsize
    k, step, lanes = job.left.shape[2], job.right.shape[2] * size, job.lanes
    deepest = min(k, COLUMN_BYTES // size)
    widest, first = PANEL_BYTES // (size * deepest) & -lanes, 0
    while first < n:
        width, done = min(widest, n - first), 0
        while done < k:
            depth, j = min(deepest, k - done), 0
            while j < width:
                right = b + done * b_steps[1] + (first + j) * b_steps[2]
                columns = min(lanes, width - j)
                job.pack(room + j * depth * size, right, b_steps[1], b_steps[2], depth, columns)
                j += lanes
            for tile in range((m + ROWS - 1) // ROWS):
                i, j = tile * ROWS, 0
                left, row = a + i * a_steps[1] + done * a_steps[2], out + i * step + first * size
                while j < width:
                    job.multiply(
                        row + j * size, step, left, a_steps[1], a_steps[2],
                        room + j * depth * size, depth, m - i, min(lanes, width - j), done,
                    )  # fmt: skip
                    j += lanes
            done += depth
        first += width


def multiply_parts(job: Product, begin: Word, end: Word, _: Word, __: Word) -> Word:
    left, right, panels = job.left, job.right, scratch(PANEL_BYTES)
    if not panels:
        return 1
    for number in range(end - begin):
        matrix = (begin + number) // job.parts
        first = (begin + number) % job.parts * job.part_size
        m, n, size = left.shape[1], right.shape[2], left.itemsize
        a, b = left.data + matrix * strides_of(left)[0], right.data + matrix * strides_of(right)[0]
        out = job.product + matrix * m * n * size
        if job.cuts_rows:
            out, a = out + first * n * size, a + first * strides_of(left)[1]
            m = min(job.part_size, m - first)
        else:
            out, b = out + first * size, b + first * strides_of(right)[2]
            n = min(job.part_size, n - first)
        multiply_block(job, panels, out, a, b, m, n)
    return 0


def thin_product(
    left: Array, right: Array, result: Word, multiply: Word, pack: Word, lanes: Word
) -> Word:
    """Every element is summed in the same order, however the work is cut."""
    job, count, m, n = new(Product), left.shape[0], left.shape[1], right.shape[2]
    job.left, job.right, job.product = left, right, result
    job.multiply, job.pack, job.lanes, job.cuts_rows = multiply, pack, lanes, m > n
    work = saturating_mul(m * n, left.shape[2] // 4 + 1)
    length, unit = max(m, n), ROWS if m > n else lanes
    # About four parts for each thread, and more where one would run too long to be stopped.
    parts = max(4 * state.threads // count, 1) + (work >> 24 & 0xFFFFFFFF)
    parts = min(parts, work // CHUNK_WORK) if work >= 0 else length
    part_size = max((length - 1) // max(parts, 1) + 1, LEAST_ROWS if m > n else 2 * lanes)
    job.part_size = (part_size + unit - 1) // unit * unit
    job.parts = (length - 1) // job.part_size + 1
    return launch(multiply_parts, job, count * job.parts, saturating_mul(work + CALL_WORK, count))
