"""Calls NumPy's own compiled routines, whose addresses `abi/numpy_routines.py` finds."""

from __future__ import annotations

from errno import ENOMEM

from qiln.native.abi import Array, CInt, Record, Word, state
from qiln.native.language import c, int32, new, stack
from qiln.native.runtime.buffers import next_array, strides_of
from qiln.native.runtime.threads import launch

FE_INVALID = 1
SORTING = 64
"""The work of sorting, for each element."""


class Sort(Record):
    function: Word
    values: Array
    positions: Word
    worked: Word


def ufunc_loop(loop: Word, record: Array, count: Word, dimensions: Word) -> Word:
    """`loop` holds a function and its data. The `count` records are operands, then results.

    Gives 0 if it has run out of memory, 2 if it has signalled an invalid operation, and else 1.
    """
    # NumPy wants the outer stride of every array first, and then the inner ones of each.
    pointers, steps, used = stack(count), stack(4 * count), count
    for k in range(count):
        pointers[k], steps[k] = record.data, strides_of(record)[0]
        for axis in range(record.rank - 1):
            steps[used] = strides_of(record)[axis + 1]
            used += 1
        record = next_array(record)
    errno: CInt = state.errno_query()
    errno.value = 0
    outcome = run_loop(loop, pointers, dimensions, steps, count)
    if errno.value != ENOMEM:
        return outcome
    # `malloc` may have found memory elsewhere. If not, NumPy has set an exception, but a thread of
    # the pool has dropped that with its Python state. It tries again with a state that lasts.
    has_state = c.PyGILState_GetThisThreadState()
    lock = int32(c.PyGILState_Ensure())
    if not has_state:
        thread = c.PyEval_SaveThread()
        outcome = run_loop(loop, pointers, dimensions, steps, count)
        c.PyEval_RestoreThread(thread)
    if int32(c.PyErr_ExceptionMatches(c.PyExc_MemoryError[0])):
        c.PyErr_Clear()
        outcome = 0
    c.PyGILState_Release(lock)
    return outcome


def run_loop(loop: Word, pointers: Word, dimensions: Word, steps: Word, count: Word) -> Word:
    moving = stack(count)  # NumPy's wrappers of LAPACK advance them.
    c.memcpy(moving, pointers, 8 * count)
    c.feclearexcept(FE_INVALID)
    if dimensions[0]:
        loop[0](moving, dimensions, steps, loop[1])
    return 2 if int32(c.fetestexcept(FE_INVALID)) else 1


def sort_rows(job: Sort, begin: Word, end: Word, _: Word, __: Word) -> None:
    function, values, length = job.function, job.values, job.values.shape[1]
    for row in range(end - begin):
        first = (begin + row) * length
        start, positions = values.data + first * values.itemsize, job.positions + 8 * first
        if not job.positions:
            status = function(start, length, 0)
        else:
            for k in range(length):
                positions[k] = k
            status = function(start, positions, length, 0)
        if int32(status) < 0:
            job.worked = 0


def sort(function: Word, values: Array, positions: Word) -> Word:
    """Sort the rows of `values`, or else those of `positions` by them. Tells if that worked."""
    job, count = new(Sort), values.shape[0] * values.shape[1]
    job.function, job.values, job.positions, job.worked = function, values, positions, 1
    return launch(sort_rows, job, values.shape[0] if count else 0, SORTING * count) and job.worked


def draw(source: Word, words: Word, out: Word, count: Word, bounded: Word) -> None:
    """`source` holds a sampler and PCG64's four functions. Two bounds follow the six `words`."""
    # These are NumPy's `pcg64_state` and `bitgen_t`, around the program's own words.
    inner, generator = stack(2), stack(5)
    inner[0], inner[1] = words, words[4] | words[5] << 32
    generator[0] = inner
    for k in range(4):
        generator[k + 1] = source[k + 1]
    if bounded:
        source[0](generator, words[6], words[7] - words[6], count, 0, out)
    else:
        source[0](generator, count, out)
    words[4], words[5] = inner[1] & 1, inner[1] >> 32 & 0xFFFFFFFF
