"""Random programs: CPython, `evaluate` and native code agree, and so do their transformations.

`make fuzz` runs more of them.
"""

import os
from contextlib import suppress

import numpy as np
import pytest
from derivatives import NotSmooth, check_derivatives, check_vmap
from hypothesis import Phase, given, note, seed, settings
from hypothesis import strategies as st
from oracle import define, every_stage, outcome, same_outcome
from program_generator import Generator

import qiln

FIRST_SEED = int(os.environ.get("FUZZ_SEED", 0))
BATCHES = int(os.environ.get("FUZZ_LONG_PROGRAMS", 60)) // 10


def check(generator):
    source = generator.source()
    note(source)
    f, calls = define(source), [generator.arguments() for _ in range(6)]
    compiled, traced = qiln.jit(f), qiln.capture(f)(*calls[0])
    *_, optimized = every_stage(traced)
    runners = [compiled, *(lambda *a, p=p: qiln.evaluate(p, *a) for p in (traced, optimized))]
    for args in calls:
        want = outcome(f, args)
        for runner in runners:
            same_outcome(outcome(runner, args), want)
    assert compiled.stats.compiles == 1


def check_transformations(generator):
    source = generator.source()
    note(source)
    f, args = define(source), generator.arguments()

    def total(*args):
        *values, log, box = f(*args)
        return sum([np.sin(value).sum() for value in values[3:11]]) + sum(log) + box["sum"]

    def runs(args):
        return not isinstance(outcome(f, args), Exception)

    if not runs(args):
        return
    note(args)
    checkpointed = generator.random.random() < 0.2
    with suppress(NotSmooth):
        check_derivatives(qiln.checkpoint(f) if checkpointed else f, *args)
    mapped = generator.random.sample(range(6), generator.random.randint(1, 6))
    others = [
        [vary(generator.random, arg) if k in mapped else arg for k, arg in enumerate(args)]
        for _ in range(3)
    ]
    check_vmap(total, [args, *filter(runs, others)], mapped)


def vary(random, value):
    if isinstance(value, np.ndarray):
        return np.random.default_rng(random.randrange(2**32)).uniform(-1, 1, value.shape)
    return random.randint(0, 3) if isinstance(value, int) else random.random()


@pytest.mark.parametrize("batch", range(FIRST_SEED, FIRST_SEED + BATCHES))
@pytest.mark.parametrize(("check", "count"), [(check, 10), (check_transformations, 2)])
def test_generated_programs(check, count, batch):
    @seed(batch)
    @settings(max_examples=count, derandomize=False, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def run(random):
        random.seed(random.random() + batch)  # Hypothesis starts every batch with the same example.
        check(Generator(random))

    run()
