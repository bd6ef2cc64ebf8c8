"""`lax.map` and `lax.associative_scan`."""

import json

import jax
import numpy as np
import pytest
from oracle import central_difference, close, rand, same

import qiln
from qiln import lax


def test_lax_map():
    assert lax.map(lambda x: x + 1, np.zeros(2)).tolist() == [1, 1]

    def f(x):
        return lax.map(
            lambda p: (p["a"].sum() * p["b"], None), {"a": x, "b": x[:, 0]}, batch_size=2
        )

    for x in (rand(5, 2), rand(0, 2)):
        for g in (f, qiln.jit(f)):
            same(g(x), (x.sum(1) * x[:, 0], None))


def test_map_in_chunks():
    sized = qiln.custom_vmap(lambda x: x)
    sized.def_vmap(lambda size, batched, x: (x + size, True))
    assert lax.map(sized, np.zeros(5), batch_size=2).tolist() == [2, 2, 2, 2, 1]
    x = rand(5, 2)
    close(qiln.grad(lambda x: lax.map(np.sin, x, batch_size=3).sum())(x), np.cos(x))
    with pytest.warns(qiln.PerformanceWarning):
        same(lax.map(lambda v: json.loads(str(v)), x[:, 0], batch_size=3), x[:, 0])
    with pytest.raises(ValueError, match="cannot be negative"):
        lax.map(sized, x, batch_size=-1)


def test_associative_scan():
    assert lax.associative_scan(np.add, np.ones(3)).tolist() == [1, 2, 3]
    compiled = qiln.jit(lambda x: lax.associative_scan(np.add, x))
    for n in range(2, 35):
        same(compiled(np.arange(n)), np.arange(n).cumsum())
    assert compiled.stats.compiles == 1
    for n in (0, 1):
        same(compiled(np.arange(n)), np.arange(n))


def recurrence(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


@pytest.mark.parametrize(("reverse", "axis"), [(False, -1), (True, 0)])
def test_trees_axes_and_order(reverse, axis):
    def f(x, lax=lax):
        return lax.associative_scan(recurrence, (x, x + 1), reverse, axis)

    x = rand(6, 7)
    with jax.enable_x64():
        want = tuple(map(np.asarray, jax.jit(lambda x: f(x, jax.lax))(x)))
    same(f(x), want)
    same(qiln.jit(f)(x), want)


def test_the_gradient_of_a_batch_of_matrix_products():
    def f(x):
        return lax.associative_scan(np.matmul, x).sum()

    x = rand(2, 5, 2, 2)
    close(qiln.vmap(qiln.grad(f))(x), np.stack([central_difference(f, each) for each in x]))


@pytest.mark.parametrize("wrap", [lambda f: f, qiln.jit])
def test_misuse(wrap):
    with pytest.raises(ValueError, match="different sizes along its axis: 2 and 3"):
        wrap(lambda *xs: lax.associative_scan(recurrence, xs))(np.ones(2), np.ones(3))
    with pytest.raises(TypeError, match="must keep the type of its elements"):
        wrap(lambda x: lax.associative_scan(np.divide, x))(np.arange(1, 4))


def test_a_carry_may_be_rebuilt_by_a_comprehension():
    order = np.array([1, 0])

    def swap(a, b):
        return lax.fori_loop(0, 3, lambda _, pair: [pair[i] for i in order], [a, b])

    assert swap(1.0, 2.0) == [2, 1]
    assert qiln.jit(swap)(1.0, 2.0) == [2, 1]
