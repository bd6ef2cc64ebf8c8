"""An error finds in the caller's arrays every write that came before it."""

import numpy as np
import pytest
from oracle import define, rand

import qiln
from qiln import analysis

CHECK = "assert k < 5"


def function(lines):
    return define("def f(u, w, k):\n" + "".join(f"    {line}\n" for line in lines))


@pytest.mark.parametrize(
    "lines",
    [
        ["u[:] = u[:, ::-1] * 0.25 + w", "return u[k, 0]"],
        ["for t in range(k):", "    u[:] = u[:, ::-1] * 0.25 + w[t]"],
        ["for t in range(3):", "    w[1:] = u[:-1] + u[1:]", "    u[:] = u.T + w", CHECK],
        ["s = (u[::-1] * w).sum()", "if s > -k:", "    u[:] = u[::-1]", CHECK],
        ["u += 1", "s = w[k, 0]", "return (u * s).sum()"],
        ["g = u[2:] * u[2:]", "u[:-2] += g", "u[1:-1] += g", CHECK, "u[2:] += g"],
        ["u[np.array([1, 0])] = u[:2]", CHECK],
        ["a = -u", "u[0] = 1", CHECK, "return -a"],
        ["c = w * 2", "if k > 1:", "    c = np.where(True, u, w)", "u[0] = 1", CHECK, "return c"],
        [
            "s = u.reshape(2, 6, 12)",
            "p = s.transpose(0, 2, 1) @ s",
            "u[0] = 1",
            CHECK,
            "return p.sum(0)",
        ],
    ],
)
def test_the_caller_sees_the_writes(lines):
    f = function(lines)
    compiled = qiln.jit(f)
    for k in (2, 99):
        outcomes = []
        for each in (f, compiled):
            u, w = rand(12, 12), rand(12, 12, seed=1)
            try:
                result = each(u, w, k)
            except (IndexError, AssertionError):
                result = -1
            outcomes.append([u, w, 0 if result is None else result])
        for wanted, found in zip(*outcomes, strict=True):
            np.testing.assert_allclose(found, wanted)


@pytest.mark.parametrize(("term", "copies"), [("w", False), ("w[t]", True)])
def test_only_a_write_that_an_error_may_follow_is_copied_back(term, copies):
    kernels = []

    def count(program):
        nodes = program.body.walk()
        kernels.extend(node for node in nodes if analysis.targets(node))
        return program

    f = function(["for t in range(k):", f"    u[:] = u[:, ::-1] * 0.25 + {term}"])
    passes = ["simplify", "dce", "lower", "simplify", "dce", "fuse", count]
    qiln.jit(f, pipelines=[("own", passes)])(rand(6, 6), rand(6, 6), 3)
    assert bool(kernels) == copies
