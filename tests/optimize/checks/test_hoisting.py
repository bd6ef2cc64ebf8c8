"""A versioned nest raises what CPython raises, and only an error enters its cold copy."""

import copy

import numpy as np
import pytest
from oracle import define, rand, same

import qiln
from qiln import ops
from qiln.ir import Effect
from qiln.optimize.pipeline import optimize


def triangle(a, b, n, k):
    for i in range(n):
        for j in range(i + 1, n):
            a[i + 1, j] += b[j] * b[k] // k + i * j


def test_errors_and_the_writes_before_them_are_pythons():
    compiled = qiln.jit(triangle)
    for rows, length, n, k in [
        (6, 6, 6, -2),
        (5, 6, 6, 1),
        (6, 4, 6, 1),
        (6, 6, 6, -7),
        (6, 2, 1, 9),
    ]:
        ours = rand(rows, 6), rand(length), n, k
        theirs = copy.deepcopy(ours)
        try:
            triangle(*theirs)
        except IndexError as error:
            with pytest.raises(IndexError, match=str(error)):
                compiled(*ours)
        else:
            compiled(*ours)
        same(ours, theirs)
    assert "made once, before the loop" in compiled.explain()


@pytest.mark.parametrize(
    ("statement", "is_cold"),
    [
        ("a[i, j] = b[j]", True),
        ("a[i, j] = b[k]", True),
        ("if j < k: a[i, j] = b[j]", True),
        ("a[i, j] = b[j + k]", False),
        ("if a[i, j] > 0: a[i, j] = b[j]", False),
    ],
)
def test_the_copy_is_cold_only_if_it_must_fail(statement, is_cold):
    head = "def f(a, b, k):\n for i in range(a.shape[0]):\n  for j in range(a.shape[1]):\n   "
    program = optimize(qiln.capture(define(head + statement))(np.ones((3, 4)), np.ones(5), 2))
    fast, original = next(n for n in program.body.nodes if isinstance(n.op, ops.Branch)).regions
    assert Effect.RAISES not in fast.effects
    assert {n.op.cold for n in original.walk() if isinstance(n.op, ops.Loop)} == {is_cold}


def test_a_chain_of_squares_is_not_multiplied_out():
    """Its polynomial would have millions of terms."""
    head = "def f(a, c):\n for i in range(1, len(a)):\n  x = i * c\n"
    f = define(head + "  x = x * x + c * x + i * c\n" * 12 + "  a[i] += a[i - 1] + a[x]\n return a")
    same(qiln.jit(f)(np.ones(9), 0), f(np.ones(9), 0))


def test_writes_before_an_error_reach_an_argument_that_has_a_second_name():
    def f(a, b, steps):
        for _ in range(steps):
            b[1] += b[0] + 1
            a = b
        assert steps < 0
        return a

    b = np.ones(4)
    with pytest.raises(AssertionError):
        qiln.jit(f)(np.zeros(4), b, 3)
    assert b[1] == 7
