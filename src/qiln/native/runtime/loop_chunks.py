"""Runs the chunks of a loop whose iterations are independent. Each has a context of its own.

    i64 iterations(ptr context, ptr outputs, ptr captured, i64 begin, i64 end, i64 chunk)

fails as a program does. The failure that counts is the one that a plain loop would meet first.
"""

from __future__ import annotations

from qiln.native.abi import CHUNK_WORK, PYTHON_ERROR, Record, Word, state
from qiln.native.language import c, new, stack
from qiln.native.runtime.contexts import Context, close_context, open_context
from qiln.native.runtime.stopping import Task
from qiln.native.runtime.threads import divide, run_task


class Loop(Record):
    """Each chunk leaves what it returns in `failures`, and a failure's values in `outputs`."""

    iterations: Word
    captured: Word
    outputs: Word
    output_words: Word
    failures: Word


def launch_loop(
    context: Context,
    outputs: Word,
    iterations: Word,
    captured: Word,
    extent: Word,
    work: Word,
    largest: Word,
    words: Word,
) -> Word:
    """Leaves the number of chunks in the first captured word, up to the one that has failed.

    `largest` is the work of the largest kernel inside. A failure has so many `words` of values.
    """
    captured[0] = 1
    if extent < 2 or work < 2 * CHUNK_WORK:
        return iterations(context, outputs, captured, 0, extent, 0)
    task, loop = new(Task), new(Loop)
    captured[0] = divide(task, run_iterations, loop, extent, work)
    loop.iterations, loop.captured, loop.output_words = iterations, captured, words
    loop.failures, loop.outputs = stack(captured[0]), stack(captured[0] * words)
    c.memset(loop.failures, 0, 8 * captured[0])
    # A kernel that can keep all the threads busy gets them, and the chunks then run in turn.
    if run_task(task, captured[0], largest < 2 * CHUNK_WORK * state.threads):
        return 0
    chunks, captured[0] = captured[0], 1
    for chunk in range(chunks):
        if loop.failures[chunk]:
            # After a signal, some of the earlier chunks may never have started.
            captured[0] = 1 if task.first_failure < 0 else chunk + 1
            c.memcpy(outputs, loop.outputs + 8 * chunk * words, 8 * words)
            return loop.failures[chunk]
    return PYTHON_ERROR


def run_iterations(loop: Loop, begin: Word, end: Word, chunk: Word, _: Word) -> Word:
    context, outputs = new(Context), loop.outputs + 8 * chunk * loop.output_words
    open_context(context)
    loop.failures[chunk] = loop.iterations(context, outputs, loop.captured, begin, end, chunk)
    close_context(context, not loop.failures[chunk])
    return loop.failures[chunk]
