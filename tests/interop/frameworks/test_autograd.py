"""Autograd, and so PennyLane, differentiates a compiled function."""

import autograd
import numpy as np
import pennylane as qml
import pytest
from numpy.testing import assert_allclose
from pennylane import numpy as pnp

import qiln

X = np.array([0.5, 1.0, 2.0])


def model(xp):
    def f(params, power):
        x, (scale,) = params["x"], params["rest"]
        return power + 1, xp.sum(xp.sin(x * scale) ** power)

    return f


def test_first_and_second_derivatives():
    def derivatives(f):
        def cost(x, scale):
            return f({"x": x, "rest": [scale]}, 3)[1]

        by_tree = autograd.grad(lambda params: f(params, 3)[1])({"x": X, "rest": [2.0]})
        forward = autograd.make_jvp(cost)(X, 2.0)(X)
        return [by_tree["x"], by_tree["rest"], *forward, autograd.hessian(cost)(X, 2.0)]

    pairs = zip(derivatives(qiln.jit(model(np))), derivatives(model(autograd.numpy)), strict=True)
    for ours, theirs in pairs:
        assert_allclose(ours, theirs)


def test_an_optimizer_steps_on_a_compiled_qnode_that_runs_once():
    log = []

    @qml.qnode(qml.device("default.qubit", wires=2))
    def cost(w):
        log.append("ran")
        qml.RX(w[0], 0)
        qml.CRY(w[1], [0, 1])
        return qml.expval(qml.Z(1))

    w = pnp.array([0.4, 0.9])
    found = qml.GradientDescentOptimizer().step_and_cost(qiln.jit(cost), w)
    assert log == ["ran"]
    for pair in zip(found, qml.GradientDescentOptimizer().step_and_cost(cost, w), strict=True):
        assert_allclose(*pair)


def test_a_write_to_an_argument():
    def f(scale, x):
        x[0] = scale
        return x.sum()

    with pytest.raises(qiln.CompileError, match="f writes to its argument x, and Autograd"):
        autograd.grad(qiln.jit(f), 1)(2.0, x := X.copy())
    assert x[0] == X[0]


def test_a_box_in_a_closure_is_left_to_python():
    def cost(scale):
        return qiln.jit(lambda x: (x * scale).sum())(X * scale)

    with pytest.warns(qiln.PerformanceWarning):
        assert autograd.grad(cost)(2.0) == 4 * X.sum()
