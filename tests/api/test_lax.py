"""`qiln.lax` has the signatures and semantics of `jax.lax`, eagerly and compiled."""

import numpy as np
import pytest
from oracle import rand, same

import qiln
import qiln.numpy as qnp
from qiln import lax

both_ways = pytest.mark.parametrize("run", [lambda f: f, qiln.jit], ids=["eager", "compiled"])


@both_ways
def test_switch_clamps_its_index(run):
    f = run(lambda i, x: lax.switch(i, [lambda v: v + 1, lambda v: v * 2, lambda v: -v], x))
    assert [f(i, 5.0) for i in (-9, 0, 1, 2, 3, 2**40)] == [6, 6, 10, -5, -5, -5]


@both_ways
def test_cond_takes_numbers_trees_and_the_operand_keyword(run):
    f = run(
        lambda p, t: lax.cond(
            p, lambda t: {"a": t[0] + t[1]}, lambda t: {"a": t[0] - t[1]}, operand=t
        )
    )
    assert [f(p, (3.0, 1.0))["a"] for p in (True, False, 2, 0, -0.5, 0.0)] == [4, 2, 4, 2, 4, 2]


@both_ways
def test_loops(run):
    xs = rand(6)
    total, before = run(lambda xs: lax.scan(lambda c, x: (c + x, c), 0.0, xs, reverse=True))(xs)
    same((total, before), (xs.sum(), np.cumsum(xs[::-1])[::-1] - xs))
    assert run(lambda n: lax.fori_loop(0, n, lambda i, t: t + i, 0))(5) == 10
    assert run(lambda x: lax.while_loop(lambda v: v < 100, lambda v: v * 2, x))(3) == 192


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: lax.cond(None, lambda: x, lambda: x), TypeError, "None"),
        (lambda x: lax.cond(x > 0, lambda: x, lambda: x), TypeError, "scalar"),
        (lambda x: lax.cond(x[0] > 0, x, x), TypeError, "callable"),
        (lambda x: lax.cond(x[0] > 0, abs, abs, x, operand=x), TypeError, "operand"),
        (lambda x: lax.switch(x[0], [abs, abs], x), TypeError, "integer"),
        (lambda x: lax.cond(x[0] * 1j, abs, abs, x), TypeError, "complex"),
        (lambda x: lax.cond([True], abs, abs, x), TypeError, "scalar"),
        (lambda x: lax.switch(x.astype(int), [abs, abs], x), TypeError, "scalar"),
        (lambda x: lax.switch(0, [abs, x], x), TypeError, "callable"),
        (lambda x: lax.platform_dependent(x, cpu=x), TypeError, "callable"),
        (lambda x: lax.cond(x[0] > 0, lambda: x, lambda: x.astype("int32")), TypeError, "int32"),
        (lambda x: lax.switch(0, [], x), ValueError, "(?i)empty"),
        (
            lambda x: lax.cond(x[0] > 0, lambda: {"a": (x, x)}, lambda: {"a": [x, x]}),
            TypeError,
            r"\['a'\]",
        ),
        (
            lambda x: lax.cond(x[0] > 0, lambda: {"a": x, "b": x}, lambda: {"a": x, "b": x[0]}),
            TypeError,
            r"\['b'\]",
        ),
        (lambda x: lax.platform_dependent(x, gpu=abs), ValueError, "cuda"),
    ],
)
def test_misuse(f, error, message):
    with pytest.raises(error, match=message):
        qiln.jit(f)(rand(3))


def test_platform_dependent():
    def f(x):
        return lax.platform_dependent(x, cpu=qnp.sin, cuda=qnp.cos, default=qnp.exp)

    same(
        (f(0.5), qiln.jit(f)(0.5), qiln.jit(qiln.grad(f))(0.5)),
        (np.sin(0.5), np.sin(0.5), np.cos(0.5)),
    )
    same(qiln.vmap(f)(rand(3)), np.sin(rand(3)))
    with pytest.raises(Exception, match="cpu"):
        qiln.jit(lambda x: lax.platform_dependent(x, tpu=qnp.sin))(0.5)


def test_platform_is_chosen_when_lowering():
    def f(x):
        return lax.platform_dependent(x, cpu=qnp.negative, cuda=qnp.tanh)

    compiled = qiln.jit(f)
    assert compiled(1.0) == -1
    assert "tanh" in str(qiln.capture(f)(1.0)) and "tanh" not in compiled.llvmir


def test_only_the_taken_branch_has_effects(capfd):
    def say(word):
        return lambda: qiln.debug.print(word + " {x}", x=1)

    qiln.jit(lambda p: lax.cond(p, say("yes"), say("no")))(False)
    assert capfd.readouterr().out == "no 1\n"


def test_refs_are_written_in_branches():
    @qiln.jit
    def f(p, x):
        ref = qiln.new_ref(x)

        def bump():
            ref[0] += 1

        lax.cond(p, bump, lambda: None)
        return ref[...]

    same((f(True, np.zeros(2)), f(False, np.zeros(2))), (np.array([1.0, 0]), np.zeros(2)))


def test_disable_jit_runs_plain_python():
    seen = []
    f = qiln.jit(
        lambda x: lax.cond(x > 0, lambda: seen.append(float(x)), lambda: seen.append(None))
    )
    with qiln.disable_jit():
        f(2.0)
    assert seen == [2.0]
