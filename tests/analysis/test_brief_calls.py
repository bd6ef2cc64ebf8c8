"""A call keeps the GIL only if the sizes of its arguments bound its work."""

import numpy as np
import pytest
from oracle import define

import qiln
from qiln.analysis import brief_size
from qiln.optimize.pipeline import optimize


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("return (x[1:] - x[:-1]).sum()", 129),
        ("for _ in range(8): x = np.sin(x)", 129),
        ("return np.sin(x[:, None, None] * x[:, None] + x).sum()", 9),
        ("for _ in range(10**6): x = np.sin(x)", 0),
        ("for _ in range(n): x = np.sin(x)", 0),
        ("while x[0] > 0.1: x = np.sin(x)", 0),
        ("return np.sin(np.arange(n)).sum()", 0),
        ("for _ in range(40): x = np.concatenate([x, x])", 0),
    ],
)
def test_the_size_below_which_a_call_is_brief(body, size):
    f = define(f"def f(x, n):\n    {body}\n    return x\n")
    assert brief_size(optimize(qiln.capture(f)(np.ones(3), 2))) == size
