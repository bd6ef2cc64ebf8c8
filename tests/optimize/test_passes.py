"""What the passes make of a program. That they keep its results is tested with each program."""

from collections import Counter

import numpy as np
import pytest
from oracle import agree, define, expression, rand

import qiln
from qiln import ops
from qiln.native.cpu.loader import runtime
from qiln.optimize.pipeline import optimize


def optimized(f, *args):
    return optimize(qiln.capture(f)(*args)).body


def names(region):
    return Counter(node.op.name for node in region.walk())


def allocations(region):
    kernels = (node.op for node in region.walk() if isinstance(node.op, ops.Kernel))
    fresh = sum(kernel.outputs.count(ops.NEW) for kernel in kernels)
    return fresh + sum(names(region)[name] for name in ("empty", "clone"))


def loop_body(region):
    return next(node.regions[0] for node in region.walk() if isinstance(node.op, ops.Loop))


@pytest.mark.parametrize(
    ("source", "kernels", "arrays"),
    [
        ("np.sum(np.sin(2 * v) * np.exp(-0.5 * v * v) + v)", 1, 0),
        ("(m * v).sum(axis=1)", 1, 0),
        ("(m[1:] - m[:-1]).T * 2", 1, 1),
        ("v.min(), v.max(), (v * v).sum()", 1, 0),
        ("np.arange(len(v)) * np.ones(len(v)) @ v", 1, 0),
        ("m * np.exp(v)", 2, 2),
    ],
)
def test_fusion(source, kernels, arrays):
    body = optimized(expression("m, v", source), rand(3, 4), rand(4))
    assert (names(body)["kernel"], allocations(body)) == (kernels, arrays)


@pytest.mark.parametrize(
    "statement",
    [
        "a[i] = a[i - 1] + 1",
        "a[i] += b[i]; b[i] = a[0]",
        "if a[i] > 0: a[i] = 0",
        "a[i] = a[:i].sum()",
        "a[1:] = b[:-1] * 2; a, b = b, a",
        "a += b * i",
        "c[i] = a[i]",
        "row = c[1:]; row[i] = row[0]",
    ],
)
def test_writes_in_a_loop_allocate_nothing(statement):
    f = define(f"def f(a, b, n):\n c = a * 2\n for i in range(n):\n  {statement}\n return c")
    body = loop_body(optimized(f, rand(5), rand(5), 3))
    assert allocations(body) == 0 and not names(body)["share"]


@pytest.mark.parametrize(
    "statement",
    [
        "q.append(q[-1] + 1)",
        "q.append(q.pop() * 0.5)",
        "m[i] += p; p = m[i]",
        "v = m[i] if i % 2 else p; m[i] = v * 2",
        "z[i] = z.real[i - 1]",
        "c = m if i % 2 else w; c[i, 0] += 1",
        "m, w = w, m; m[i] = w[i]",
        "m[i] = np.sort(m[i - 1])",
    ],
)
def test_no_loop_copies_a_whole_array_in_each_iteration(statement):
    f = define(
        f"def f(m, w, z, p):\n q = [p]\n for i in range(len(m)):\n  {statement}\n return q[-1]"
    )
    m, before = rand(500, 3), runtime().state.cloned
    agree(f, (m, m + 1, rand(500) * 1j, rand(3)))
    assert runtime().state.cloned - before < 20 * m.nbytes


def test_unused_work_is_dropped_but_its_checks_stay():
    def f(x, i):
        unused = np.exp(x)
        for _ in range(i):
            unused = unused * 2
        return x[i] * 0 + 1

    counts = names(optimized(f, rand(3), 1))
    assert (counts["kernel"], counts["for"], counts["check_index"]) == (0, 0, 1)


def test_indices_that_a_range_keeps_in_bounds_are_not_checked():
    def f(x):
        for i in range(1, len(x) - 1):
            x[i] = x[i - 1] + x[i + 1]

    assert not {"check_index", "checked_add"} & set(names(optimized(f, rand(5))))


def test_equal_masks_share_a_size():
    assert not names(optimized(lambda x: x[x > 0] * (2 * x)[x > 0], rand(5)))["check"]


@pytest.mark.parametrize(
    "terms",
    [
        "a[1:] -= v[:-1]; a[:-1] -= v[1:]",
        "a[:-3] += v[3:]; a[1:-2] -= v[:-3]",
        "a[2:] -= v[:-2]; a[:-2] += v[2:]; a[1:-1] -= v[1:-1] * 3",
    ],
)
def test_shifted_terms_join_the_vector_that_they_change(terms):
    f = define(f"def f(v):\n    a = 2.5 * v\n    {terms}\n    return a, np.signbit(a)\n")
    agree(f, *((rand(n),) for n in (0, 1, 2, 3, 4, 5, 40)), (-np.zeros(9),), compiles=None)
    assert names(optimized(f, rand(9)))["empty"] == 1
