"""`vmap` gives what a Python loop over the batch gives."""

import numpy as np
import pytest
from derivatives import check_vmap
from oracle import rand, same

import qiln


def test_axes_as_trees_negative_axes_and_keywords():
    def f(p, y, *, z):
        return {"sum": p["a"] + p["b"] * y + z, "same": (p["b"], "text")}

    a, b, y, z = rand(3, 4), rand(3), rand(4, 3), rand(4)
    mapped = qiln.vmap(f, [{"b": None, "a": -1}, 0], {"sum": 1, "same": None})
    same(mapped({"a": a, "b": b}, y, z=z), {"sum": a + (b * y).T + z, "same": (b, "text")})
    same(qiln.vmap(lambda: 1.5, axis_size=2)(), np.full(2, 1.5))


def test_one_compile_serves_every_batch_size_with_whole_array_ops():
    def layer(w, x):
        return np.tanh(w @ x)

    f, w = qiln.jit(qiln.vmap(qiln.vmap(layer, (None, 0)), (None, 0))), rand(5, 3)
    for x in (rand(2, 4, 3), rand(7, 2, 3), rand(0, 2, 3)):
        same(f(w, x), np.tanh(x @ w.T))
    names = [node.op.name for node in qiln.capture(f)(w, rand(2, 4, 3)).body.walk()]
    assert f.stats.compiles == 1 and names.count("matmul") == 1 and "for" not in names


def test_writes_and_random_draws_happen_as_in_a_loop():
    def f(row, total, rng):
        row[0] += rng.random()
        total += row
        return total[0]

    ours, theirs = ([rand(3, 2), np.zeros(2), np.random.default_rng(1)] for _ in range(2))
    want = np.array([f(row, *theirs[1:]) for row in theirs[0]])
    same((qiln.vmap(f, (0, None, None))(*ours), ours[:2]), (want, theirs[:2]))


def test_sizes_may_differ_inside_but_not_in_the_results():
    def inside(x, n):
        return np.sort(np.repeat(x[x > 0], n)).cumsum().sum()

    check_vmap(inside, [(rand(5, seed=k), k) for k in range(4)])
    positive = qiln.vmap(lambda x: x[x > 0])
    same(positive(np.array([[1.0, -1, 2], [0, 3, 4]])), np.array([[1.0, 2], [3, 4]]))
    with pytest.raises(ValueError, match="size 1 along an axis where another has size 2"):
        positive(np.array([[1.0, -1, 2], [0, 3, 0]]))


def test_a_loop_that_python_must_unroll():
    def f():
        return qiln.vmap(lambda k: len("ab" * int(k)))(np.array([1, 3]))

    same(qiln.jit(f)(), np.array([2, 6]))


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (
            lambda: qiln.vmap(np.add)(rand(3), rand(2)),
            ValueError,
            r"args\[0\] has 3, and args\[1\] has 2",
        ),
        (lambda: qiln.vmap(np.sin, axis_size=2)(rand(3)), ValueError, "inconsistent"),
        (lambda: qiln.vmap(np.sin)(1.0), ValueError, "axis 0"),
        (lambda: qiln.vmap(np.sin, 1)(rand(3)), ValueError, "axis 1"),
        (lambda: qiln.vmap(np.sin, None)(rand(3)), ValueError, "at least one"),
        (lambda: qiln.vmap(np.add, (0,))(rand(3), rand(3)), ValueError, "each of the 2"),
        (lambda: qiln.vmap(np.sin, ((0, 0),))(rand(3)), ValueError, "tree prefix"),
        (lambda: qiln.vmap(np.sin, out_axes=None)(rand(3)), ValueError, "depends on the batch"),
        (lambda: qiln.vmap(np.sin, out_axes=1)(rand(3)), ValueError, "axis 1"),
        (lambda: qiln.vmap(np.sin, "0"), TypeError, "ints and None"),
        (lambda: qiln.vmap(lambda i: np.ones(3)[i])(np.array([0, 5])), IndexError, "index 5"),
    ],
)
def test_misuse(run, error, message):
    with pytest.raises(error, match=message):
        run()


def test_a_result_that_shares_a_loop_with_the_batch_need_not_depend_on_it():
    def f(x):
        while x < 5:
            x = x * 2 if x > 1 else x + 1
        return x

    both = qiln.vmap(lambda t: qiln.jvp(f, (0.5,), (t,)), out_axes=(None, 0))
    same(both(np.array([1.0, 2])), (6.0, np.array([4.0, 8])))
    with pytest.raises(ValueError, match="depends on the batch"):
        qiln.vmap(lambda t: 1.0 if t > 0 else 2.0, out_axes=None)(rand(2))


def test_a_batch_of_pullbacks():
    x = rand(3, 2)
    _, pullbacks = qiln.vmap(lambda row: qiln.vjp(np.sin, row))(x)
    same(qiln.vmap(lambda pullback, c: pullback(c)[0])(pullbacks, x), x * np.cos(x))


def test_each_element_gets_a_fresh_generator_of_its_own():
    draws = qiln.vmap(lambda x: x + np.random.default_rng().random())(np.zeros(5))
    assert len(set(draws)) == 5
