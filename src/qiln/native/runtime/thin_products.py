"""Products of stacks of real matrices with a short axis, in tiles, on qiln's own threads.

BLAS would spend as long on packing and clearing as on such a product. Its threads also keep
spinning after each call, on the cores that the kernels in between need.
"""

from __future__ import annotations

from qiln.native.abi import PRODUCT_WORDS, Word, stack, state, times
from qiln.native.llvm import ROWS
from qiln.native.runtime.blocks import scratch
from qiln.native.runtime.buffers import strides_of
from qiln.native.runtime.threads import CHUNK_WORK, launch

THIN = 128
PANEL_BYTES, COLUMN_BYTES = 1 << 16, 1 << 11
"""The right matrix is packed so much at a time, with so much of each column."""
CALL_WORK = 128
LEAST_SHARE = 8 * ROWS


def multiply_block(job: Word, panels: Word, out: Word, a: Word, b: Word, m: Word, n: Word) -> None:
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
                job.pack(panels + j * depth * size, right, b_steps[1], b_steps[2], depth, columns)
                j += lanes
            for tile in range((m + ROWS - 1) // ROWS):
                i, j = tile * ROWS, 0
                left, row = a + i * a_steps[1] + done * a_steps[2], out + i * step + first * size
                while j < width:
                    job.multiply(
                        row + j * size, step, left, a_steps[1], a_steps[2],
                        panels + j * depth * size, depth, m - i, min(lanes, width - j), done,
                    )  # fmt: skip
                    j += lanes
            done += depth
        first += width


def multiply_parts(job: Word, begin: Word, end: Word, _: Word, __: Word) -> Word:
    left, right, panels = job.left, job.right, scratch(PANEL_BYTES)
    if not panels:
        return 1
    for number in range(end - begin):
        matrix, first = (begin + number) // job.parts, (begin + number) % job.parts * job.share
        m, n, size = left.shape[1], right.shape[2], left.itemsize
        a, b = left.data + matrix * strides_of(left)[0], right.data + matrix * strides_of(right)[0]
        out = job.product + matrix * m * n * size
        if job.cuts_rows:
            out, a, m = (
                out + first * n * size,
                a + first * strides_of(left)[1],
                min(job.share, m - first),
            )
        else:
            out, b, n = (
                out + first * size,
                b + first * strides_of(right)[2],
                min(job.share, n - first),
            )
        multiply_block(job, panels, out, a, b, m, n)
    return 0


def thin_product(
    left: Word, right: Word, result: Word, multiply: Word, pack: Word, lanes: Word
) -> Word:
    """Every element is summed in the same order, however the work is cut."""
    job, count, m, n = stack(PRODUCT_WORDS), left.shape[0], left.shape[1], right.shape[2]
    job.left, job.right, job.product = left, right, result
    job.multiply, job.pack, job.lanes, job.cuts_rows = multiply, pack, lanes, m > n
    work, length, unit = times(m * n, left.shape[2] // 4 + 1), max(m, n), ROWS if m > n else lanes
    parts = max(4 * state.threads // count, 1) + (work >> 24 & 0xFFFFFFFF)
    parts = min(parts, work // CHUNK_WORK) if work >= 0 else length
    share = max((length - 1) // max(parts, 1) + 1, LEAST_SHARE if m > n else 2 * lanes)
    job.share = (share + unit - 1) // unit * unit
    job.parts = (length - 1) // job.share + 1
    return launch(multiply_parts, job, count * job.parts, times(work + CALL_WORK, count))
