"""The arguments, results and errors of `grad` and its relatives."""

import functools
import gc
import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from oracle import central_difference, close, rand, same

import qiln


class Pair(NamedTuple):
    w: np.ndarray
    b: float


@dataclass
class Model:
    layer: Pair
    name: str = "model"

    def loss(self, x):
        return np.sum((self.layer.w * x + self.layer.b) ** 2)


def test_named_tuples_dataclasses_methods_and_keywords():
    model, x = Model(Pair(rand(3), 0.5)), rand(3, seed=1)
    inner = 2 * (model.layer.w * x + 0.5)
    found = qiln.grad(Model.loss)(model, x=x)
    assert found.name is None
    same(found.layer, Pair(inner * x, inner.sum()))
    by_input = qiln.grad(model.loss)
    same(by_input(x), inner * model.layer.w)
    model.layer = Pair(np.ones(3), 0.0)
    same(by_input(x), 2 * x)
    assert qiln.grad(model.loss) is by_input


def test_a_callable_object_is_never_served_stale():
    class Scale:
        def __call__(self, x):
            return np.sum(self.by * x)

    scale = Scale()
    inner = qiln.jit(scale)
    functions = (
        qiln.grad(scale),
        qiln.jit(qiln.grad(inner)),
        qiln.jit(lambda x: qiln.grad(scale)(x)),
    )
    for scale.by in (rand(3), rand(3, seed=1)):
        for f in functions:
            same(f(np.ones(3)), scale.by)


def test_dtypes_follow_the_arguments():
    x = rand(3).astype(np.float32)
    same(
        qiln.grad(lambda x, s: np.sum(x * s), (0, -1))(x, 2.0),
        (np.full(3, 2, "f4"), np.float64(x.sum())),
    )
    same(qiln.grad(lambda x, k: x * k, (0, 1), allow_int=True)(1.0, 3), (3.0, 0))
    assert type(qiln.grad(lambda x: x * x)(np.array(2.0))) is np.ndarray


def test_results_share_no_memory():
    x = rand(3)
    first, second = qiln.grad(lambda a, b: np.sum(a + b), (0, 1))(x, x)
    out, pullback = qiln.vjp(lambda a: a, x)
    (back,) = pullback(x)
    arrays = [x, first, second, out, back]
    assert not any(np.shares_memory(a, b) for k, a in enumerate(arrays) for b in arrays[:k])


def test_an_argument_passed_twice_or_also_captured_is_told_apart():
    x = rand(3)
    same(qiln.grad(lambda a, b: a @ b)(x, x), x)
    same(qiln.jit(lambda x: qiln.grad(lambda a: a @ x)(x))(x), x)
    assert qiln.grad(lambda x: x * qiln.grad(lambda y: x + y)(1.0))(1.0) == 1


@pytest.mark.parametrize("layout", [lambda a: a, lambda a: a.T, lambda a: a[::2, 1:]])
def test_arguments_are_left_as_a_plain_call_leaves_them(layout):
    def f(a, log):
        a[0] *= a[1]
        log[0] += 1
        return np.sum(a * a)

    ours, theirs, log = rand(4, 3), rand(4, 3), np.zeros(2)
    want = central_difference(f, layout(ours), log)
    close(qiln.grad(f)(layout(ours), log), want)
    f(layout(theirs), np.zeros(2))
    same((ours, log), (theirs, np.array([1.0, 0])))
    with pytest.raises(qiln.CompileError, match="another name"):
        qiln.grad(f)(log, log)


def test_transforming_in_a_loop_compiles_once_and_keeps_nothing_alive():
    def f(x):
        return x * x

    assert [qiln.grad(f)(x) for x in (1.0, 2.0)] == [2, 4] and qiln.grad(f).stats.compiles == 1
    assert qiln.grad(functools.wraps(f)(lambda x: -x))(3.0) == -1
    gone = weakref.ref(f)
    del f
    gc.collect()
    assert gone() is None


def test_transformations_work_under_disable_jit():
    with qiln.disable_jit():
        assert qiln.jit(lambda x: qiln.grad(qiln.jit(math.sin))(x))(0.0) == 1


def test_a_linear_function_keeps_its_own_residuals_and_runs_nothing_again(capfd):
    weights = rand(3)

    def f(x, steps):
        print("ran")
        for _ in range(steps):
            x = np.sin(x * weights)
        return x

    x = rand(3, seed=1)
    jacobian = central_difference(f, x, 3)
    capfd.readouterr()
    _, pullback = qiln.vjp(lambda x: f(x, 3), x)
    _, push = qiln.linearize(lambda x: f(x, 3), x)
    weights[:], x[:] = 0, 0
    close(np.stack([pullback(row)[0] for row in np.eye(3)]), jacobian)
    close(qiln.vmap(push, out_axes=1)(np.eye(3)), jacobian)
    close(qiln.jit(lambda g, v: g(v)[0])(pullback, np.ones(3)), jacobian.sum(0))
    close(qiln.linear_transpose(push, x)(np.ones(3))[0], jacobian.sum(0))
    assert capfd.readouterr().out == "ran\nran\n"


def test_linear_transpose_takes_descriptions_and_loops_with_known_carries():
    def f(x):
        total, scale = np.zeros(2), 1.0
        while scale < 5:
            total, scale = total + scale * x[1:], scale * 2
        return total

    same(
        qiln.linear_transpose(f, qiln.ShapeDtypeStruct((3,), float))(np.ones(2)),
        (np.array([0.0, 7, 7]),),
    )


def test_jacobians_of_trees():
    def f(p, y):
        return {"u": np.outer(p["a"], y), "v": p["b"] * y.sum()}, "aux"

    p, y = {"a": rand(2), "b": 2.0}, rand(3)
    want = {
        "u": (
            {"a": np.einsum("ik,j", np.eye(2), y), "b": np.zeros((2, 3))},
            np.einsum("i,jk", p["a"], np.eye(3)),
        ),
        "v": ({"a": np.zeros(2), "b": y.sum()}, np.full(3, 2.0)),
    }
    for jacobian in (qiln.jacfwd, qiln.jacrev, qiln.jacobian):
        same(jacobian(f, (0, 1), has_aux=True)(p, y), (want, "aux"))
    same(qiln.hessian(lambda x: x @ x)(np.zeros(0)), np.zeros((0, 0)))


def test_any_order_through_a_loop_with_a_branch():
    def f(x, n):
        y = 1.0
        while n > 0:
            y, n = y * x if n % 2 else y * x * x, n - 1
        return y

    for order, transform in enumerate([qiln.grad, qiln.jacfwd, qiln.grad, qiln.grad], 1):
        f = transform(f)
        assert f(1.5, 4) == pytest.approx(math.perm(6, order) * 1.5 ** (6 - order))


def test_a_gradient_inside_a_loop_inside_a_gradient():
    def descend(rate, x):
        for _ in range(20):
            slope = qiln.grad(lambda v: np.sum(v * v) / 2)(x)
            if slope.max() > 0:
                x = x - rate * slope
        return x.sum()

    assert qiln.grad(descend)(0.1, np.ones(3)) == pytest.approx(-60 * 0.9**19)


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: qiln.grad(np.sin)(1), TypeError, "real- or complex-valued inputs, but got int64"),
        (lambda: qiln.grad(lambda x: x * 1j)(1.0), TypeError, "holomorphic"),
        (lambda: qiln.grad(np.sin, holomorphic=True)(1.0), TypeError, "complex-valued inputs"),
        (lambda: qiln.grad(lambda x: x > 0)(1.0), TypeError, "real-valued outputs"),
        (lambda: qiln.grad(lambda x: (x, x))(1.0), TypeError, "tuple"),
        (lambda: qiln.grad(np.sin)(rand(3)), TypeError, r"shape \(3,\)"),
        (lambda: qiln.grad(np.sin, 1)(1.0), TypeError, "argnums=1"),
        (lambda: qiln.grad(np.sin, has_aux=True)(1.0), TypeError, "pair"),
        (lambda: qiln.grad(3), TypeError, "function"),
        (lambda: qiln.grad(lambda r: r[...])(qiln.new_ref(1.0)), TypeError, "Ref"),
        (lambda: qiln.jacfwd(np.sin)(1j), TypeError, "real-valued inputs"),
        (lambda: qiln.jvp(np.sin, 1.0, 1.0), TypeError, "tuples or lists"),
        (lambda: qiln.jvp(np.sin, (1.0,), ([1.0],)), TypeError, "tree structure"),
        (lambda: qiln.jvp(np.sin, (rand(3),), (rand(3).astype("f4"),)), TypeError, "dtype"),
        (lambda: qiln.jvp(np.sin, (rand(3),), (rand(2),)), ValueError, r"\(3,\), not \(2,\)"),
        (lambda: qiln.vjp(np.sin, rand(3))[1](rand(2)), ValueError, r"\(3,\), not \(2,\)"),
        (lambda: qiln.vjp(np.sin, 1.0)[1](1.0, 1.0), TypeError, "one cotangent"),
        (lambda: qiln.linear_transpose(np.sin, 1.0), qiln.CompileError, "sin is not linear"),
        (lambda: qiln.linear_transpose(lambda x: x * x, 1.0), qiln.CompileError, "not linear"),
        (lambda: qiln.grad(lambda x: {x: x}[x] * float(f"{x}"))(1.0), qiln.CompileError, "lost"),
    ],
)
def test_misuse(run, error, message):
    with pytest.raises(error, match=message):
        run()


def test_errors_of_the_function_are_raised_by_its_gradient():
    gradient = qiln.grad(lambda x, i: x.sum() + 0 * x[i])
    with pytest.raises(IndexError, match="index 7"):
        gradient(rand(3), 7)
