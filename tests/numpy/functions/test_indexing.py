"""Reading and writing through every form of index, with bounds known only at run time."""

import itertools
import warnings

import numpy as np
import pytest
from oracle import (
    Corpus,
    agree,
    agree_at_every_stage,
    behaves_alike,
    define,
    expression,
    listed,
    rand,
    same,
)

import qiln

BOUNDS = [-(2**63), -9, -5, -1, 0, 1, 4, 5, 9, 2**63 - 1]


@pytest.mark.parametrize(
    "form",
    ["i:j:k", "i:j", "i::k", ":j:k", "i:j:-1", "i:j:2", "i:j:-3", "2:j", "-2:j", "i:-1", "::k"],
)
def test_run_time_slices(form):
    compiled = qiln.jit(f := expression("v, i, j, k", f"v[{form}] + 0"))
    for n, i, j, k in itertools.product([0, 2, 5], BOUNDS, BOUNDS, [-7, -2, -1, 1, 3]):
        assert compiled(np.arange(n), i, j, k).tolist() == f(np.arange(n), i, j, k).tolist(), (
            n,
            i,
            j,
            k,
        )
    assert compiled.stats.compiles == 1


def test_constant_slices():
    limits = [None, -3, -1, 0, 2]
    slices = [slice(*parts) for parts in itertools.product(limits, limits, [None, -1, 2])]
    agree(
        lambda v: [v[part].sum() + 100 * len(v[part]) for part in slices],
        *[(np.arange(n),) for n in (0, 2, 3, 8)],
    )


WRITES = """
v[1:] = v[:-1]; v[:-1] = v[1:]; v[:] = v[::-1]; v[1:] += v[:-1]; v[::2] += v[: (len(v) + 1) // 2]
v += v[0]; v -= v[:1]; v /= v.sum(); m[:] = v; m[0] = m[1] * 2; m[:, 0] = m[:, 1]; m[1:] = m[:-1]
m[1][2] = 5; m.T[0] *= 2; m[:3, :3] = m[:3, :3].T; m[:3, :3] += m[:3, :3].T; m -= m[0]; m[...] = 1
m[0] = v[None]; m[0, :2] = [1, v[0]]; m.reshape(-1)[5] = 7; m.reshape(-1)[1:] = m.ravel()[:-1]
m[1:].reshape(-1, 1)[0] = 3; m.fill(2); v[v > 0] = 0; m[m < 0] *= -1; m[m[:, 0] > 0] = v
v[[0, 2, 0]] = [1, 2, 3]; v[[0, 0, 1]] += 1; m[[0, 1], [1, 0]] = v[:2]; v[[1, 0]] = v[:2]
m[:, [0, 1]] = m[:, [1, 0]]; m[0], m[1] = m[1], m[0]; m[0], m[1] = m[1].copy(), m[0].copy()
np.add(v, v[::-1], out=v); np.negative(m[::-1], m); m[:3, :3] @= m[:3, :3]; m.sum(0, out=v)
m[:, 1:].flatten()[0] = 9; m[:, 1:].ravel()[0] = 9; m.copy()[0] = 9; m[[0]][0] = 9
np.asarray(v)[0] = 9; np.array(v)[0] = 9; (+v)[0] = 9
"""


@pytest.mark.parametrize("statement", listed(WRITES))
def test_writes(statement):
    f = define(f"def f(m, v):\n    before = v * m\n    {statement}\n    return before, v * m\n")
    agree_at_every_stage(f, (rand(4, 3), rand(3, seed=1)), (rand(40, 50), rand(50, seed=1)))


@pytest.mark.parametrize(
    "view", [lambda a: a.T, lambda a: a[::-1, ::2], lambda a: a[1:, 2:], lambda a: a.astype(">f8")]
)
def test_writes_reach_arguments_of_any_layout(view):
    def f(m, steps):
        for i in range(steps):
            m[1:] += m[:-1]
            m[0, i] = m.sum()
        return m * 2

    ours, theirs = view(rand(9, 40)), view(rand(9, 40))
    same(qiln.jit(f)(ours, 3), f(theirs, 3))
    np.testing.assert_allclose(
        ours if ours.base is None else ours.base, theirs if theirs.base is None else theirs.base
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.float32, bool])
@pytest.mark.parametrize("value", [2.7, -1, 300, np.nan, np.int64(300), np.float64(-2.5), True])
def test_assigned_scalars_convert_or_raise_as_in_numpy(dtype, value):
    def f(a, x):
        a[0] = x

    behaves_alike(f, (np.zeros(2, dtype), value))


def test_results_that_are_views_share_memory():
    def f(a, swaps):
        fresh = a * 2
        b = a
        for _ in range(swaps):
            b, fresh = fresh, b
        return a, a.T[1:], b, fresh[0], fresh

    compiled, a = qiln.jit(f), rand(3, 4)
    for swaps in (0, 1, 2):
        got, want = compiled(a, swaps), f(a, swaps)
        same(got, want)
        for k, j in itertools.combinations(range(5), 2):
            assert (got[k] is got[j]) == (want[k] is want[j])
            assert np.shares_memory(got[k], got[j]) == np.shares_memory(want[k], want[j])


def test_a_write_through_a_reshape_that_may_be_a_view_reaches_only_a_view():
    def f(m):
        m.reshape(-1)[0] = 9

    for key in (np.s_[:, ::2], np.s_[:, :3]):
        ours, theirs = rand(4, 6), rand(4, 6)
        with warnings.catch_warnings(action="ignore", category=qiln.PerformanceWarning):
            qiln.jit(f)(ours[key])
        f(theirs[key])
        same(ours, theirs)


def test_views_that_numpy_makes_read_only_are_so():
    def f(v):
        np.broadcast_to(v, (2, len(v)))[0] = 1

    behaves_alike(f, (rand(3),))


corpus = Corpus()


@corpus.add((rand(6),), (rand(1000),))
def overlapping_slices(a):
    a[1:] = a[:-1] + 1
    a[:] = a[::-1]
    a[:-1] += a[1:]


@corpus.add((rand(3, 4),), (rand(5, 2),))
def views_share_memory_and_copies_do_not(a):
    row, flat, kept, picked = a[1], a.reshape(-1), a.copy(), a[[0, 1]]
    a.T[0] *= 2
    flat[-1] = 7
    row += 1
    picked[:] = 0
    return row, flat, kept, picked


@corpus.add((rand(5), rand(5, seed=1), 3), (rand(4), rand(4, seed=1), 2))
def buffers_swap(a, b, steps):
    for _ in range(steps):
        b[1:] = a[:-1] + 1
        a, b = b, a
    return a.sum()


@corpus.add((rand(6), np.array([0, 2, 2, -1])), (rand(9), np.array([1, 1, 1])))
def masks_and_repeated_indices(a, index):
    a[a < 0] = 0
    a[index] += 1
    np.add.at(a, index, 1)
    np.multiply(a, 2, out=a)
    return a[index]


@corpus.each
def test_views_and_copies(f, calls, options):
    agree_at_every_stage(f, *calls, **options)
