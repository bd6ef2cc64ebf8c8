"""Chains of kernels give the same bits in blocks of rows as they do whole."""

import copy

import numpy as np
from oracle import Corpus, rand, same

import qiln
from qiln.optimize.stencils import row_blocks

programs = Corpus()
MATRICES = [(rand(*shape),) for shape in [(37, 5), (3, 70), (0, 4), (50, 19)]]
STACKS = [(rand(*shape),) for shape in [(3, 11, 5), (9, 2, 3), (2, 0, 3), (0, 9, 3), (2, 3, 70)]]


@programs.add(*MATRICES)
@programs.add(*STACKS)
@programs.add((rand(2, 3, 7, 4),), (rand(5, 3, 2, 2),))
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


@programs.add(*MATRICES)
def normalised_in_place(x):
    x[:] = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


@programs.add(*STACKS[:2], *STACKS[3:])
def over_a_product(x):
    return softmax(x @ x.swapaxes(1, 2))


@programs.add(*STACKS)
def stages_that_are_results(x):
    e = np.exp(x - x.max(2)[:, :, None])
    return e, np.log(e.sum(2)) + np.arange(x.shape[1])


@programs.add(*MATRICES[:2])
def nearest(x):
    return (np.sin(x[:, None] - x[:3]) ** 2).sum(2).argmin(1)


@programs.add(*STACKS[:2])
def along_a_middle_axis(x):
    return np.tanh(x) / np.abs(x).sum(1, keepdims=True)


@programs.add(*MATRICES)
def written_in_between(x):
    totals = np.exp(x).sum(1, keepdims=True)
    x[:1] = 0
    y = x - x.max(1, keepdims=True) + totals
    x[::-1] = y / y.sum(1, keepdims=True)
    return y


@programs.each
def test_blocks_change_nothing(f, calls, options, monkeypatch):
    whole = qiln.jit(f, pipelines=qiln.default_pipelines()[:3])
    monkeypatch.setattr(row_blocks, "BLOCK_BYTES", 8 * 24)
    monkeypatch.setattr(row_blocks, "LEAST_BLOCKS", 2)
    monkeypatch.setattr(row_blocks, "LEAST_PASSES", 2)
    blocked = qiln.jit(f)
    for args in calls:
        copies = [copy.deepcopy(args) for _ in range(3)]
        found = [(each(*own), own) for each, own in zip((blocked, whole, f), copies, strict=True)]
        same(found[0], found[2])
        np.testing.assert_equal(found[0], found[1])
    assert "a block of rows" in blocked.explain()
