"""`method="fd"` gives forward differences, in the form that the exact derivative has."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import qiln
from qiln.ir import tree

X = np.array([[0.3, -1.2, 0.5], [0.9, 0.1, 2.0]])


def close(got, want, atol=1e-5):
    assert tree.map_leaves(np.shape, got) == tree.map_leaves(np.shape, want)
    for ours, theirs in zip(tree.leaves(got), tree.leaves(want), strict=True):
        assert_allclose(ours, theirs, atol=atol)


def several(x, scale):
    return {"rows": np.sin(x).sum(axis=1) * scale["a"], "all": (x * x).sum() * scale["a"]}


def test_the_step_is_forwards_and_one_compile_serves_all_sizes():
    gradient = qiln.grad(lambda x: np.sum(x**2), method="fd", h=0.25)
    for x in (X, np.ones((4, 5))):
        close(gradient(x), 2 * x + 0.25, 1e-12)
    assert gradient.stats.compiles == 1
    close(pickle.loads(pickle.dumps(gradient))(X), 2 * X + 0.25, 1e-12)


def test_jacobians_of_trees():
    want = qiln.jacfwd(several, (0, 1))(X, {"a": 0.7})
    for jacobian in (qiln.jacfwd, qiln.jacobian):
        close(jacobian(several, (0, 1), method="fd")(X, {"a": 0.7}), want)


@pytest.mark.parametrize("run", [lambda f: f, qiln.jit], ids=["eager", "compiled"])
def test_jvp_and_vjp(run):
    def products(x, method):
        forward = qiln.jvp(several, (x, {"a": 0.7}), (x + 1, {"a": 2.0}), method=method)
        value, pull_back = qiln.vjp(several, x, {"a": 0.7}, method=method)
        return forward, pull_back(value)

    close(run(products)(X, "fd"), products(X, "auto"), 1e-4)


def test_the_function_may_call_python_and_write_to_its_argument():
    def f(x):
        x *= 2
        return qiln.pure_callback(np.sum, 0.0, x * x), "note"

    x = np.array([1.0, 2.0])
    (value, note), slope = qiln.value_and_grad(f, has_aux=True, method="fd")(x)
    close((value, slope, x), (20, np.array([8, 16]), np.array([2, 4])))
    assert note == "note"


def test_nesting_batches_and_single_precision():
    second = qiln.vmap(qiln.grad(qiln.grad(np.sin), method="fd"))
    close(second(X[0]), -np.sin(X[0]))
    close(qiln.grad(qiln.grad(lambda x: x**3, method="fd", h=1.0))(2.0), 15)
    slope = qiln.grad(np.sin, method="fd")(np.float32(0.5))
    assert slope.dtype == np.float32
    close(slope, np.cos(0.5), 1e-3)


def test_a_float32_result_takes_the_larger_step():
    def slopes(x):
        total = 0.0
        for _ in range(len(x)):
            total = total + qiln.grad(lambda x: np.sin(x.astype("f")).sum(), method="fd")(x)
        return total / len(x), qiln.grad(lambda x: np.sin(x).sum(), method="fd")(x)

    x = np.array([0.5, 1.0])
    single, double = qiln.jit(slopes)(x)
    close(single, np.cos(x), 2e-3)
    close(double, np.cos(x), 1e-6)


def test_misuse():
    with pytest.raises(ValueError, match="'auto' or 'fd'"):
        qiln.grad(np.sin, method="central")
    with pytest.raises(ValueError, match="other than zero"):
        qiln.grad(np.sin, method="fd", h=0)
    with pytest.raises(TypeError, match="real-valued inputs"):
        qiln.grad(np.sin, method="fd")(1)
    with pytest.raises(TypeError, match="scalar-output"):
        qiln.grad(np.sin, method="fd")(X)
