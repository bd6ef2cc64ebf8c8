"""Boolean carries leave their loops, or become reductions, only where that changes nothing."""

import numpy as np
import pytest
from oracle import PASSES, agree_at_every_stage, define, rand

import qiln
from qiln import ops
from qiln.analysis import Dependent, Obstacle, plan_loop

SETTLED = {
    "always set": "flag = True",
    "set to an outer value": "flag = c",
    "set by some iterations": "if x[i] > 0: flag = True",
    "cleared by some iterations": "if x[i] > 0: flag = False",
    "set by an inner loop": "for j in range(n): flag = True",
    "set by a ragged inner loop": "for j in range(i - 2): flag = True",
    "follows a maximum": "if x[i] > best: best, flag = x[i], True",
    "follows a minimum": "if best > x[i]: best, flag = x[i], c",
}
CARRIED = {
    "toggled": "flag = not flag",
    "read": "best += flag\n        if x[i] > 0: flag = True",
    "set and cleared": "if x[i] > 0.5: flag = True\n        if x[i] < -0.5: flag = False",
    "follows ties too": "if x[i] >= best: best, flag = x[i], True",
    "follows a maximum that decays": "best *= 0.5\n        if x[i] > best: best, flag = x[i], True",
}


def obstacles(program):
    """What keeps each of its loops in order, if anything does."""
    for loop in (node for node in program.body.walk() if isinstance(node.op, ops.Loop)):
        try:
            plan_loop(loop, loop.op)
        except Dependent as dependent:
            yield dependent.obstacle


@pytest.mark.parametrize("name", SETTLED | CARRIED)
def test_flags(name):
    f = define(
        "def f(x, n, flag, c):\n    best = np.float64(0)\n    for i in range(len(x)):\n"
        f"        {(SETTLED | CARRIED)[name]}\n    return flag, best\n"
    )
    arrays = rand(40), np.zeros(2), np.zeros(0), np.array([np.nan, -1.0, 1.0])
    calls = [
        (x, n, flag, not flag) for x in arrays for n, flag in ((0, False), (2, False), (2, True))
    ]
    agree_at_every_stage(f, *calls)
    program = qiln.capture(f)(*calls[0])
    for step in PASSES:
        program = step(program)
    assert (Obstacle.CARRIED_VALUE in obstacles(program)) == (name in CARRIED)
