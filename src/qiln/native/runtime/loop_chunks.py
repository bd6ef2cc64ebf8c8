"""Runs the chunks of a loop whose iterations are independent. Each has a context of its own.

    i64 iterations(ptr context, ptr outputs, ptr captured, i64 begin, i64 end, i64 chunk)

fails as a program does. The failure that counts is the one that a plain loop would meet first.
"""

from __future__ import annotations

from qiln.native.abi import (
    CONTEXT_WORDS,
    PYTHON_ERROR,
    SHARED_LOOP_WORDS,
    TEAM_WORDS,
    Word,
    c,
    stack,
    state,
)
from qiln.native.runtime.buffers import close_context, open_context
from qiln.native.runtime.threads import CHUNK_WORK, divide, run_team


def share_loop(
    context: Word,
    outputs: Word,
    iterations: Word,
    captured: Word,
    extent: Word,
    work: Word,
    largest: Word,
    words: Word,
) -> Word:
    """Leaves the number of chunks in the first captured word.

    `largest` is the work of the largest kernel inside. One that can use all threads keeps them.
    A failure has so many `words` of values.
    """
    captured[0] = 1
    if extent < 2 or work < 2 * CHUNK_WORK:
        return iterations(context, outputs, captured, 0, extent, 0)
    team, loop = stack(TEAM_WORDS), stack(SHARED_LOOP_WORDS)
    captured[0] = divide(team, run_iterations, loop, extent, work)
    loop.iterations, loop.captured, loop.evidence_words = iterations, captured, words
    loop.verdicts, loop.evidence = stack(captured[0]), stack(captured[0] * words)
    c.memset(loop.verdicts, 0, 8 * captured[0])
    if run_team(team, captured[0], largest < 2 * CHUNK_WORK * state.threads):
        return 0
    for chunk in range(captured[0]):
        if loop.verdicts[chunk]:
            c.memcpy(outputs, loop.evidence + 8 * chunk * words, 8 * words)
            return loop.verdicts[chunk]
    return PYTHON_ERROR


def run_iterations(loop: Word, begin: Word, end: Word, chunk: Word, _: Word) -> Word:
    context, outputs = stack(CONTEXT_WORDS), loop.evidence + 8 * chunk * loop.evidence_words
    open_context(context)
    loop.verdicts[chunk] = loop.iterations(context, outputs, loop.captured, begin, end, chunk)
    close_context(context, not loop.verdicts[chunk])
    return loop.verdicts[chunk]
