"""A run-time list that turns out to be empty is to NumPy what `[]` is."""

import warnings

import numpy as np
import pytest
from oracle import agree, define, listed, outcome, same_outcome
from scenarios import X

import qiln

USES = listed("""
    np.array(o); np.asarray(o, np.float32); np.sum(o, axis=0); np.max(o); np.stack(o); np.diff(o)
    np.abs(o); np.shape(o); np.array(o).reshape(-1, 2); np.array(o)[:, 0]; np.array([o, o])
    np.zeros(0, int) + o
""")
AS_INTEGERS = listed("""
    x[o]; x[np.array(o)]; np.take(x, o); x[np.ix_(o)]; np.repeat(x[: len(o)], o); np.bincount(o)
    np.bincount(np.array(o))
""")


@pytest.mark.parametrize(
    ("item", "use"),
    [(item, use) for item in ("i", "x[:2] * i") for use in USES]
    + [("i", use) for use in AS_INTEGERS]
    + [(item, "np.array(o)") for item in ("(i, v)", "v > 1", "1j * v", "i if v > 1 else v")],
)
def test_what_numpy_makes_of_it(item, use):
    f = define(
        "def f(x, least):\n    o = []\n    for i, v in enumerate(x):\n"
        f"        if v > least:\n            o.append({item})\n    return {use}\n"
    )
    compiled = qiln.jit(f)
    with warnings.catch_warnings(action="error", category=qiln.PerformanceWarning):
        try:
            compiled(X.copy(), 0.7)
        except (IndexError, ValueError):
            assert isinstance(outcome(f, (X, 0.7)), Exception)
    for args in (X, 0.7), (X, 9.0):
        same_outcome(outcome(compiled, args), outcome(f, args))


def test_a_list_that_starts_with_an_item_and_may_lose_it():
    def f(n):
        kept, sizes = [7], [0]
        for i in range(n):
            sizes.append(np.array(kept).dtype == np.int64)
            if i:
                kept.clear()
        return np.array(kept), np.array(sizes)

    agree(f, (0,), (1,), (4,))


def test_a_transformation_gets_the_type_of_the_items():
    def f(x):
        found = [i for i in range(len(x)) if x[i] > 1]
        picked = qiln.vmap(lambda i: x[i])(np.array(found))
        return picked, qiln.lax.fori_loop(0, np.sum(found), lambda i, total: total + 1, np.int64(0))

    agree(f, (X,))


def test_an_array_of_one_branch_may_have_a_size_that_is_negative_in_the_other():
    def f(n):
        return np.zeros(n - 1) if n > 0 else None

    agree(f, (3,), (0,), (-2,))


def test_a_list_in_a_loop_that_a_later_call_leaves_empty():
    def f(x, k):
        for _ in range(len(x)):
            rows = np.array([x * c for c in range(k)])
        return rows

    compiled = qiln.jit(f)
    for k in (2, 1, 3, 0, -1, 2):
        np.testing.assert_array_equal(compiled(np.ones(2), k), f(np.ones(2), k), strict=True)
    assert compiled.stats.compiles == 2
