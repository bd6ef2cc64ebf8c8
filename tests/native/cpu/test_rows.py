"""Short rows, totals across many rows, and the positions of extremes."""

import numpy as np
import pytest
from oracle import agree, rand, same

import qiln
from qiln.native.llvm import engine

SHAPES = [(m, n) for m in (2, 5, 9) for n in (2, 3, 7, 8, 9, 16, 19, 33)] + [
    (30_001, 5),
    (7, 30_001),
]


def normalised(x):
    e = np.exp(x - x.max(axis=1, keepdims=True))
    x /= np.abs(x).sum(axis=1, keepdims=True)
    return e / e.sum(axis=1, keepdims=True), (x * np.arange(len(x), dtype=x.dtype)[:, None]).min(
        axis=1
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_rows_of_every_short_length(dtype):
    agree(normalised, *((rand(*shape).astype(dtype),) for shape in SHAPES))


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_widths_of_vectors(vector_bytes, monkeypatch):
    monkeypatch.setattr(engine(), "vector_bytes", vector_bytes)

    def f(x):
        return np.abs(x).sum(1), x.argmin(1), (x + 1).argmax(0), x.max(0)

    agree(f, *((rand(*shape).astype(np.float32),) for shape in SHAPES))


def test_rows_of_a_length_that_is_known():
    agree(normalised, *((rand(6, n),) for n in (3, 10)), dynamic=False, compiles=2)


def test_empty_rows_and_no_rows():
    def f(x):
        return x.sum(0), (x + 1).sum(1), (x > 0).all(1), x[:, ::2].sum((0, 1))

    agree(f, *((rand(*shape),) for shape in [(0, 3, 5), (3, 0, 5), (3, 5, 0), (9, 70, 11)]))


def test_a_row_that_stretches():
    def f(x, w, k):
        return ((x - w[:k]) ** 2).sum(1), (x * w[:k]).sum(0)

    agree(f, *((rand(6, 11), rand(11), k) for k in (11, 1)))


def test_layers_of_many_rows():
    def f(x):
        x += 1
        return x.sum(0), x.max(0)

    agree(f, *((rand(*shape),) for shape in [(100_003, 3), (4001, 70), (500, 2500), (3, 100_000)]))


def positions(x):
    return [f(x, axis) for f in (np.argmax, np.argmin) for axis in (None, 0, 1)]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.uint8, bool])
def test_ties_go_to_the_first(dtype):
    compiled = qiln.jit(positions)
    for shape in [*SHAPES[::3], (30_001, 5), (7, 30_001)]:
        x = (rand(*shape) + 1).round().astype(dtype)
        for each in (x, np.zeros_like(x), np.ones_like(x)):
            same(compiled(each), positions(each))
    assert "argmax takes one pass" in compiled.explain()


def test_the_first_nan_wins_and_infinities_tie():
    compiled, values = qiln.jit(positions), np.array([np.nan, np.inf, -np.inf, 0.0, -0.0])
    for seed, shape in enumerate(SHAPES):
        chosen = np.random.default_rng(seed).integers(0, 5, shape)
        late = np.where(
            np.arange(chosen.size).reshape(shape) > chosen.size * 0.7, values[chosen], 1
        )
        for x in (values[chosen], values[np.maximum(chosen, 1)], late):
            same(compiled(x), positions(x))
        for bound in (np.inf, -np.inf):
            same(compiled(x := np.full(shape, bound)), positions(x))
