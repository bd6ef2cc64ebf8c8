"""Chains of stencils that are computed block by block give NumPy's bits."""

import numpy as np
import pytest
from oracle import agree, agree_at_every_stage, define, rand

import qiln
from qiln.optimize.stencils import staging


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name, value in {"LEAST_BYTES": 0, "BLOCK_BYTES": 256, "HALOS": 1, "RUN": 3}.items():
        monkeypatch.setattr(staging, name, value)


def chain(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return define(f"def f(a, out):\n    b = a[1:, 1:] / 3 + a[:-1, :-1] / 7\n{body}")


def is_staged(f, *args):
    compiled = qiln.jit(f)
    compiled(*args)
    return "block by block" in compiled.explain()


SHAPES = (40, 37), (9, 70), (70, 4), (4, 4), (3, 9), (2, 2), (0, 5)
SECOND = "c = b[1:, 1:] / 5 - b[:-1, :-1] / 9"


@pytest.mark.parametrize(
    ("lines", "is_chain"),
    [
        (["return b[1:] - b[:-1]"], True),
        (["return b[:, 2:] - b[:, :-2]"], True),
        ([SECOND, "return c[1:, 1:] * c[:-1, :-1] + b[2:, :-2]"], True),
        ([SECOND, "out[3:, 3:] += c[1:, 1:] * c[:-1, :-1]"], True),
        ([SECOND, "d = c[1:] - c[:-1]", "return (d * d).sum(), d.max(initial=0), d + 1"], True),
        (["return b[1:, ::-1] - b[:-1]"], True),
        (["return b[1:] - b[:-1], b"], False),
        (["return b[::-1] - b"], False),
        (["return (b[1:] - b[:-1]).sum(axis=1)"], False),
        (["a[2:, 1:] = b[1:] - b[:-1]"], False),
        (["a[:, :1] = 0", "return b[1:] - b[:-1]"], False),
    ],
    ids=str,
)
def test_chains(lines, is_chain):
    f = chain(*lines)
    agree(f, *((rand(*shape), rand(*shape, seed=1)) for shape in SHAPES))
    assert is_staged(f, rand(9, 9), rand(9, 9)) == is_chain


def test_the_bits_are_the_same_in_one_and_three_dimensions():
    def f(a):
        b = a[1:] / 3 + a[:-1] / 7
        c = np.where(b[2:] > b[:-2], b[1:-1] / 3, b[2:] / 5)
        return c[1:] - c[:-1]

    for a in rand(1000), rand(30, 5, 3), rand(60, 9)[::2, ::-2], rand(100).astype("f4"):
        assert np.array_equal(qiln.jit(f)(a), f(a)) and is_staged(f, a)


def test_a_stage_that_stretches_or_does_not_fit():
    f = chain(SECOND, "out[:] = c[1:, 1:] - c[:-1, :-1]")
    shapes = [(40, 40), (4, 40), (40, 4), (4, 4)]
    agree(f, *((rand(*shape), rand(37, 37)) for shape in shapes))
    with pytest.raises(ValueError, match="broadcast"):
        qiln.jit(f)(rand(30, 40), rand(37, 37))


def test_every_stage_evaluates_to_the_same():
    f = chain(SECOND, "return c[1:, 1:] - c[:-1, :-1]")
    agree_at_every_stage(f, (rand(14, 11), rand(2, 2)))
