"""`custom_jvp`, `custom_vjp` and `checkpoint`."""

from functools import partial

import numpy as np
import pytest
from derivatives import check_derivatives
from oracle import rand, same

import qiln


@qiln.custom_jvp
def odd(x, scale=1.0):
    """Its rule differs from its true derivative, so a test can tell which was used."""
    return np.exp(x) * scale


@odd.defjvp
def _(primals, tangents):
    value = odd(*primals)
    return value, 2 * value * tangents[0]


@partial(qiln.custom_vjp, nondiff_argnums=(0,))
def applied(f, p, k):
    return {"y": f(p["x"]) * k, "kept": p["x"][p["x"] > 0]}


applied.defvjp(
    lambda f, p, k: (applied(f, p, k), (p["x"], "any object")),
    lambda f, saved, g: ({"x": 3 * g["y"] * saved[0] + g["kept"].sum(), "unused": None}, None),
)


def test_the_rule_is_used_at_every_order_and_in_both_modes():
    assert odd(0.0) == qiln.jit(odd)(0.0) == qiln.evaluate(qiln.capture(odd)(0.0), 0.0) == 1
    f = odd
    for order, transform in enumerate([qiln.grad, qiln.jacfwd, qiln.grad], 1):
        f = transform(f)
        assert f(0.0) == 2**order
    assert qiln.grad(lambda x: odd(x, scale=3.0))(0.0) == 6


def test_the_rule_survives_loops_branches_vmap_and_checkpoint():
    def f(x, n):
        total = 0.0
        for i in range(n):
            total += qiln.vmap(qiln.checkpoint(odd))(x).sum() if i else 0
        return total

    same(qiln.grad(f)(rand(4), 3), 4 * np.exp(rand(4)))
    same(qiln.vmap(qiln.grad(f), (0, None))(rand(2, 4), 3), 4 * np.exp(rand(2, 4)))


def test_custom_vjp_with_trees_sizes_from_data_and_arguments_that_are_not_differentiated():
    def f(x):
        out = applied(np.sin, {"x": x, "unused": 1.0}, 2)
        return out["y"].sum() + out["kept"].sum()

    x = np.array([0.5, -1, 2])
    same(qiln.value_and_grad(f)(x), (f(x), 3 * x + 2))
    same(qiln.jacrev(qiln.grad(f))(x), 3 * np.eye(3))
    same(qiln.vmap(qiln.grad(f))(np.stack([x, -x])), np.stack([3 * x + 2, 1 - 3 * x]))
    for forward in (
        lambda: qiln.jvp(f, (x,), (x,)),
        lambda: qiln.jacfwd(f)(x),
        lambda: qiln.linearize(f, x)[1](x),
    ):
        with pytest.raises(TypeError, match="forward-mode"):
            forward()


def test_a_fixed_point_differentiated_by_its_own_iteration():
    @qiln.custom_vjp
    def root(a):
        x = a
        while abs(x * x - a) > 1e-12:
            x = (x + a / x) / 2
        return x

    def backward(x, g):
        qiln.debug.callback(seen.append, g)
        return (g / (2 * x),)

    seen = []
    root.defvjp(lambda a: (root(a),) * 2, backward)
    assert qiln.grad(lambda a: 3 * root(a))(4.0) == pytest.approx(0.75) and seen == [3]
    assert qiln.grad(qiln.grad(root))(4.0) == pytest.approx(-1 / 32)


def with_jvp(rule, f=np.sin):
    custom = qiln.custom_jvp(f)
    custom.defjvp(rule)
    return custom


def with_vjp(backward):
    custom = qiln.custom_vjp(np.sin)
    custom.defvjp(lambda x: (x, x), backward)
    return custom


def overwriting(x):
    x[0] = 0
    return x


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (qiln.custom_jvp(np.sin), AttributeError, "defjvp"),
        (with_jvp(lambda p, t: p[0]), TypeError, "result and its tangent"),
        (with_jvp(lambda p, t: (p, t)), TypeError, "like the function's"),
        (with_jvp(lambda p, t: (p[0], t[0][1:])), ValueError, "shape"),
        (with_jvp(lambda p, t: (p[0], np.sin(t[0]))), qiln.CompileError, "not linear"),
        (with_jvp(lambda p, t: (t[0], t[0])), qiln.CompileError, "depends on a tangent"),
        (with_jvp(lambda p, t: (p[0], t[0]), overwriting), qiln.CompileError, "write"),
        (with_vjp(lambda x, g: g), TypeError, "tuple"),
        (with_vjp(lambda x, g: (g[1:],)), ValueError, "shape"),
        (
            lambda x: with_jvp(lambda p, t: (p[0], t[0]), lambda y: x * y)(x),
            qiln.CompileError,
            "closes over",
        ),
    ],
)
def test_misuse(f, error, message):
    with pytest.raises(error, match=message):
        qiln.grad(lambda x: f(x).sum())(rand(3))


def test_checkpoint_changes_no_derivative():
    @qiln.checkpoint
    def inner(a, i):
        a[i] *= a[i - 1]
        return np.sin(a[a > 0])

    @partial(qiln.checkpoint, prevent_cse=False)
    def f(x, n):
        total = 0.0
        for i in range(n):
            total += inner(x, i).sum() * x[0]
        return total

    check_derivatives(f, rand(4), 3, order=3)


def test_a_rule_inside_a_backward_rule_counts_when_the_pullback_is_differentiated():
    inner, outer = with_vjp(lambda x, g: (10 * g,)), with_vjp(lambda x, g: (inner(g),))
    _, pullback = qiln.vjp(outer, 1.0)
    assert qiln.grad(lambda g: pullback(g)[0])(1.0) == 10


def test_a_write_to_an_argument_that_was_returned_is_never_lost():
    same_array = with_jvp(lambda p, t: (p[0], t[0]), lambda x: x)

    def f(x):
        hidden = x * 1
        same_array(hidden)[0] = 5
        return hidden.sum()

    with pytest.raises(qiln.CompileError, match="custom derivative"):
        qiln.grad(f)(rand(2))


def test_a_returned_argument_is_that_array():
    identity, x = qiln.custom_jvp(lambda a: a), np.ones(3)
    identity.defjvp(lambda primals, tangents: (*primals, *tangents))
    assert qiln.jit(lambda a: identity(a))(x) is x
