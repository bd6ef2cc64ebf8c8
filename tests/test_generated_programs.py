"""CPython, `evaluate` and native code agree on random programs. `make fuzz` runs more of them."""

import os

import pytest
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st
from oracle import define, outcome, same_outcome
from program_generator import Generator

import qiln
from qiln.api.pipeline import PASSES
from qiln.ir import verify

FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0))
BATCHES = int(os.environ.get("FUZZ_PROGRAMS", 60)) // 10


def is_stated_difference(got):
    return isinstance(got, ValueError) and "1 only at run time" in str(got)


def check(generator):
    source = generator.source()
    note(source)
    f, calls = define(source), [generator.arguments() for _ in range(6)]
    compiled, traced = qiln.jit(f), qiln.capture(f)(*calls[0])
    optimized = traced
    for step in PASSES:
        optimized = step(optimized)
        verify(optimized)
    runners = [compiled, *(lambda *a, p=p: qiln.evaluate(p, *a) for p in (traced, optimized))]
    for args in calls:
        want = outcome(f, args)
        for runner in runners:
            got = outcome(runner, args)
            if not is_stated_difference(got):
                same_outcome(got, want)
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("batch", range(FIRST_SEED, FIRST_SEED + BATCHES))
def test_generated_programs(batch):
    @seed(batch)
    @settings(max_examples=10, derandomize=False, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def run(random):
        random.seed(random.random() + batch)  # Hypothesis starts every batch with the same example.
        check(Generator(random))

    run()
