"""A loop around one elementwise kernel moves inside it, and gives the same."""

import numpy as np
import pytest
from oracle import behaves_alike, define, rand, same

import qiln

REMARK = "each element makes all its steps in a register"


@pytest.mark.parametrize(
    ("statement", "moves"),
    [
        ("x = np.cos(x) * c", True),
        ("x += 0.1 * y; y -= 0.1 * x * step", True),
        ("x, y = y, 0.5 * (x + y)", False),
        ("near = x * x < 4; y[near] = step; x[near] = x[near] ** 2 + c[near]", True),
        ("x = np.where(x > step * -0.1, x * 0.5 - c, x)", True),
        ("x = np.where(x < c, x, x - 0.3)", True),
        ("x = x * 0.5 + c[0]", None),
        ("x = x * 0.5 + x[0]", False),
        ("x = x[::-1] + c", False),
        ("x += c * x.max() / 9", False),
    ],
)
def test_a_loop_around_a_kernel(statement, moves):
    f = define(
        "def f(x, steps):\n    y, c = x * 2, x + 0.25\n    for step in range(steps):\n"
        f"        {statement}\n    return x, y\n"
    )
    calls = [(rand(40, 3), 7), (rand(2, 3), 9), (rand(9, 11), 0), (rand(70, 70), 12)]
    calls += [(rand(70), 6), (rand(9, 30).T, 7)] if "near" in statement or moves is None else []
    compiled = behaves_alike(f, *calls[::-1])
    assert moves is None or (REMARK in compiled.explain()) == moves


def test_a_later_error_leaves_the_steps_in_the_argument():
    @qiln.jit
    def f(x, steps, k):
        for _ in range(steps):
            x *= 0.5
        return x[k, 0]

    with pytest.raises(IndexError):
        f(x := np.ones((20, 20)), 7, 20)
    same(x, np.full((20, 20), 2.0**-7))
    assert REMARK in f.explain()
