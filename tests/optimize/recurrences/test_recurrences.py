"""Loops whose iterations depend on each other give exactly what CPython gives."""

import os
import random

import numpy as np
import pytest
from oracle import agree, define, rand, same

import qiln
from qiln.ir import verify
from qiln.optimize.pipeline import optimize

PROGRAMS, SEED = int(os.environ.get("CHECK_PROGRAMS", 30)), int(os.environ.get("SEED", 0))


def insertion_sort(a):
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1]
            j -= 1


def gauss_seidel(u):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


def ring(u):
    v = np.empty(len(u))
    for i in range(len(u)):
        v[i] = u[i - 1] - u[(i + 2) % len(u)]
    return v


def packed(table):
    out, k = np.zeros(table.size), 0
    for i in range(table.shape[0]):
        for j in range(table.shape[1]):
            out[k] = table[i, j]
            k += 1
    return out, k


def scratch(x):
    for i in range(1, len(x)):
        bins = np.zeros(8)
        for k in range(8):
            bins[(3 * k + i) % 8] += k * x[i - 1]
        x[i] = np.sin(bins[i % 8])


VECTORS = [(rand(n),) for n in (40, 0, 2, 3, 4)]
TABLES = [(rand(*shape),) for shape in ((9, 20), (0, 3), (6, 2), (2, 7), (12, 3))]


@pytest.mark.parametrize(
    ("f", "calls", "remark"),
    [
        (insertion_sort, [*VECTORS, (np.array([1.0, np.nan, 0.0, -0.0, -1.0]),)], "in a register"),
        (gauss_seidel, TABLES, "side by side"),
        (ring, VECTORS, "wrap around run apart"),
        (packed, TABLES, "follows from the counter"),
        (scratch, VECTORS, "on the stack"),
    ],
)
def test_agrees_and_is_explained(f, calls, remark):
    agree(f, *calls)
    assert any(remark in words for _, words in optimize(qiln.capture(f)(*calls[0])).remarks)


def random_sweep(chance):
    """A nest that updates a table or a row from its neighbours, in any direction."""
    pick = chance.choice

    def cell(j="j"):
        column = f"{j} + {pick([-1, -1, 0, 0, 1])}"
        return pick([f"a[i + {pick([-1, -1, 0, 0, 1])}, {column}]"] * 3 + [f"row[{column}]"])

    def outside():
        edge = pick(["1", "2", "m - 2"])
        return pick([[], [], [f"{cell(edge)} = {cell(edge)} + s"], [f"s = {cell(edge)}"]])

    target, other = pick(["a[i, j]", "a[i, j]", "row[j]"]), cell()
    left = target.replace("j]", "j - 1]")
    body = pick(
        [
            [f"{target} = {left} - 2 * {other}"],
            [f"{target} = {left} + 1", f"{cell()} = {other} - {cell()}"],
            [f"s = 3 * s + {other}", f"{target} = s"],
            [f"{left}, {target} = {target} + {pick([0, other])}, {left}"],
            [f"if {left} > {other}:", f"    {target} = {left} - 1", "else:", f"    {cell()} += 1"],
        ]
    )
    columns = pick(["1, m - 1", "1, m - 1", "m - 2, 0, -1"])
    inner = [f"for j in range({columns}):", *(f"    {line}" for line in body)]
    lines = ["s = np.int64(1)", *outside(), *inner, *outside()]
    head = "def f(a):\n    n, m = a.shape\n    row = a[0].copy()\n    for i in range(1, n - 1):\n"
    return head + "".join(f"        {line}\n" for line in lines) + "    return row\n"


@pytest.mark.parametrize("seed", range(SEED, SEED + PROGRAMS))
def test_random_sweeps(seed):
    f = define(random_sweep(random.Random(seed)))
    program = optimize(qiln.capture(f)(np.ones((5, 6), int)))
    verify(program)
    for shape in ((7, 6), (4, 4)):
        ours = np.random.default_rng(seed).integers(-9, 9, shape)
        theirs = ours.copy()
        with np.errstate(over="ignore"):
            same((qiln.evaluate(program, ours), ours), (f(theirs), theirs))
