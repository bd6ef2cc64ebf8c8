"""Arguments whose names are swapped are written in their own memory, as an error shows."""

import numpy as np
import pytest
from oracle import define

import qiln
from qiln import ops

OUTER, INNER = "for t in range(k % 2 + 2):", "    for i in range(k % 3 + 1):"
CHECK = "assert j < k; j += 1"
NESTED = [OUTER, "    w += u", f"    {CHECK}", INNER, "        u[2] += 1", "        u, w = w, u"]
PROGRAMS = {
    "nested": NESTED,
    "rotation": [*NESTED[:-1], "        u, w, v = w, v, u"],
    "temporary": [*NESTED[:-1], "        x = u; u = w; w = x"],
    "three deep": [*NESTED, "        for m in range(k):", "            v += u; u, v = v, u"],
    "only the outer loop writes": [*NESTED[:4], NESTED[-1]],
    "early return": [*NESTED, "        if j == k - 1: return u[0]"],
    "old name read": ["a = u", *NESTED, "        w[0] += a[2]"],
    "branch in a loop": [OUTER, "    if (t + k) % 3: u, w = w, u", "    u += w", f"    {CHECK}"],
    "loop in a branch": ["if k % 4:", *NESTED[3:], "u += w"],
    "branch with a dead name": ["if k % 2: u, w = w, u", "u[0] += 1"],
    "write in a later branch": ["if k % 2: u, w = w, u", "if k % 3:", *NESTED[3:]],
    "write after the loop": [OUTER, "    u, w = w, u", "u[0] += 1"],
}


def function(lines):
    body = ["j = 0", *lines, "assert k > 6", "return u[1]"]
    return define("def f(u, w, v, k):\n" + "".join(f"    {line}\n" for line in body))


def outcome(f, k):
    arrays = [np.arange(3.0) + start for start in (1, 10, 100)]
    try:
        return np.hstack([f(*arrays, k), *arrays])
    except AssertionError:
        return np.hstack([np.nan, *arrays])


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_caller_sees_the_writes(name):
    f = function(PROGRAMS[name])
    compiled = qiln.jit(f)
    for k in range(10):
        np.testing.assert_array_equal(outcome(compiled, k), outcome(f, k))


def test_a_nest_carries_each_buffer_once():
    program = qiln.capture(function(NESTED))(np.ones(3), np.ones(3), np.ones(3), 9)
    loops = [node for node in program.body.walk() if isinstance(node.op, ops.Loop)]
    assert [sum(bool(result.shape) for result in loop.results) for loop in loops] == [2, 2]


def test_the_gradient_of_a_nest():
    f = function([*NESTED, "        w *= 0.5 + 0.01 * u"])

    def loss(x):
        return f(x * 1.0, x * x, x * 2.0, 7)

    x = np.arange(3.0) + 1
    wanted = [(loss(x + step) - loss(x - step)) / 2e-6 for step in np.eye(3) * 1e-6]
    np.testing.assert_allclose(qiln.grad(loss)(x), wanted, rtol=1e-6, atol=1e-6)
