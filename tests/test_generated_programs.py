"""CPython, `evaluate` and native code agree on random programs.

`QILN_TEST_PROGRAMS=start:stop` chooses the seeds.
"""

import os
import random

import pytest
from oracle import define, outcome, same_outcome
from program_generator import Generator

import qiln
from qiln.api.pipeline import PASSES
from qiln.ir import verify

SEEDS = range(*map(int, os.environ.get("QILN_TEST_PROGRAMS", "0:60").split(":")))


def is_stated_difference(got):
    return isinstance(got, ValueError) and "1 only at run time" in str(got)


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_program(seed):
    generator = Generator(random.Random(seed))
    source = generator.source()
    print(source)
    f, calls = define(source), [generator.arguments() for _ in range(6)]
    compiled, traced = qiln.jit(f), qiln.capture(f)(*calls[0])
    optimized = traced
    for step in PASSES:
        optimized = step(optimized)
        verify(optimized)
    for args in calls:
        want = outcome(f, args)
        for program in (traced, optimized, None):
            got = outcome(
                compiled if program is None else lambda *a: qiln.evaluate(program, *a), args
            )
            if not is_stated_difference(got):
                same_outcome(got, want)
    assert compiled.stats.compiles == 1
