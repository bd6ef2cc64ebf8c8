"""Compiled generators give NumPy's own stream."""

import numpy as np
import pytest
from oracle import agree, agree_at_every_stage, behaves_alike, rand, same

import qiln


def draws(rng, n):
    total = 0.0
    for _ in range(n):
        if rng.random() < 0.5:
            total += rng.normal(1, 2) * rng.integers(10)
    arrays = rng.random(n), rng.uniform(-1, 3, (n, 2)), rng.normal(np.arange(n), 0.5)
    more = rng.integers(-3, n, 5, endpoint=True), rng.integers(2**40, size=n), rng.exponential(2, n)
    return total, arrays, more, rng.standard_normal((2, n)), rng.uniform(), rng.integers(n + 1)


def test_a_run_time_seed():
    agree_at_every_stage(
        lambda seed, n: draws(np.random.default_rng(seed), n), (1, 7), (2, 0), (2**40, 30)
    )


def test_a_constant_seed():
    agree_at_every_stage(lambda n: draws(np.random.default_rng(42), n), (7,), (3,))


def test_a_generator_from_outside_moves_on():
    compiled, ours, theirs = qiln.jit(draws), np.random.default_rng(3), np.random.default_rng(3)
    for n in (5, 6, 7):
        same((compiled(ours, n), ours.integers(9)), (draws(theirs, n), theirs.integers(9)))
    assert compiled.stats.compiles == 1


def test_without_a_seed_each_call_differs():
    f = qiln.jit(lambda: np.random.default_rng().integers(2**62))
    assert len({f(), f(), f()}) == 3


def test_bad_parameters():
    def f(seed, scale, high):
        rng = np.random.default_rng(seed)
        return rng.normal(0, scale), rng.integers(high)

    behaves_alike(f, (1, 1.0, 3), (-1, 1.0, 3), (1, -1.0, 3), (1, 1.0, 0))


def test_other_methods_draw_from_the_same_stream_in_python():
    def draw(rng, x):
        first = rng.random()
        rng.shuffle(x)
        return first, rng.gamma(2.0, size=2), rng.random(2, np.float32), rng.normal(), x[0]

    def seeded(seed, x):
        return draw(np.random.default_rng(seed), x)

    with pytest.warns(qiln.PerformanceWarning, match=r"Generator\."):
        same(qiln.jit(seeded)(1, rand(5)), seeded(1, rand(5)))
    for bits in (np.random.PCG64, np.random.MT19937):
        ours, theirs = (np.random.Generator(bits(1)) for _ in range(2))
        same(
            (qiln.jit(draw)(ours, rand(5)), ours.random()), (draw(theirs, rand(5)), theirs.random())
        )


def test_single_draws_in_a_hot_loop_follow_numpys_stream():
    def f(seed, low, high):
        rng, out = np.random.default_rng(seed), np.zeros((60, 2), np.int64)
        for i in range(60):
            out[i, 0] = rng.integers(low, high)
            if rng.random() < 0.5:
                out[i, 1] = rng.integers(7)
        return out, rng.random(), rng.integers(100, size=3)

    spans = [(0, 1), (-5, 60), (0, 2**31 + 9), (0, 2**32 - 1), (0, 2**32), (-(2**63), 2**63 - 1)]
    agree(f, *[(seed, *span) for seed, span in enumerate(spans)])
