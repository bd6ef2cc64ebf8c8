"""Calls out to NumPy. Each gets a run of records: operands, then results."""

from __future__ import annotations

from errno import ENOMEM

from qiln.native.abi import ARRAY_WORDS, Word, c, int32, stack, state
from qiln.native.runtime.buffers import strides_of
from qiln.native.runtime.threads import launch

FE_INVALID = 1
SORTING = 64
"""The work of sorting, for each element."""


def following(record: Word) -> Word:
    return record + 8 * (ARRAY_WORDS + 2 * max(record.rank, 1))


def ufunc_loop(loop: Word, record: Word, count: Word, dimensions: Word) -> Word:
    """`loop` holds a function and its data.

    Gives 0 if it has run out of memory, 2 if it has signalled an invalid operation, and else 1.
    """
    pointers, steps, used = stack(count), stack(4 * count), count
    for k in range(count):
        pointers[k], steps[k] = record.data, strides_of(record)[0]
        for axis in range(record.rank - 1):
            steps[used] = strides_of(record)[axis + 1]
            used += 1
        record = following(record)
    errno = state.errno_query()
    errno.four_bytes = 0
    outcome = run_loop(loop, pointers, dimensions, steps, count)
    if errno.four_bytes != ENOMEM:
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


def sort_rows(arguments: Word, begin: Word, end: Word, _: Word, __: Word) -> None:
    function, values, length = arguments[0], arguments[1], arguments[1].shape[1]
    for row in range(end - begin):
        first = (begin + row) * length
        start, positions = values.data + first * values.itemsize, arguments[2] + 8 * first
        if not arguments[2]:
            status = function(start, length, 0)
        else:
            for k in range(length):
                positions[k] = k
            status = function(start, positions, length, 0)
        if int32(status) < 0:
            arguments[3] = 0


def sort(function: Word, values: Word, positions: Word) -> Word:
    """Sort the rows of `values`, or else those of `positions` by them. Tells if that worked."""
    arguments, count = stack(4), values.shape[0] * values.shape[1]
    arguments[0], arguments[1], arguments[2], arguments[3] = function, values, positions, 1
    return (
        launch(sort_rows, arguments, values.shape[0] if count else 0, SORTING * count)
        and arguments[3]
    )


def draw(source: Word, words: Word, out: Word, count: Word, bounded: Word) -> None:
    """`source` holds a sampler and PCG64's four functions. Two bounds follow the six `words`."""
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
