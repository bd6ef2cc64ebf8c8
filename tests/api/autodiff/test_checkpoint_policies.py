"""A policy decides what a checkpoint saves, and never changes a derivative."""

import pickle

import jax
import numpy as np
import pytest
from derivatives import PASSES
from oracle import central_difference, close, rand, round_trip, same

import qiln
from qiln import checkpoint_policies as policies
from qiln import lax

X, W = rand(2, 3), rand(3, 3, seed=1)


def layer(x, w):
    return np.sin(qiln.checkpoint_name(np.tanh(x @ w), "hidden"))


def straight(x, w):
    return layer(layer(x, w), w)


def in_branch(x, w):
    return straight(x, w) if x[0, 0] < 10 else x


def in_loop(x, w):
    for _ in range(len(w)):
        x = straight(x, w)
    return x


def gradient(f, policy):
    return qiln.grad(lambda x, w: qiln.checkpoint(f, policy=policy)(x, w).sum())


def repeats(f, policy):
    """How many more products and `tanh`s the gradient has than with no checkpoint."""

    def count(g):
        nodes = list(qiln.capture(g)(X, W).body.walk())
        return np.array([sum(n.op.name == name for n in nodes) for name in ("matmul", "tanh")])

    return tuple(count(gradient(f, policy)) - count(qiln.grad(lambda x, w: f(x, w).sum())))


@pytest.mark.parametrize("f", [straight, in_branch, in_loop])
@pytest.mark.parametrize("library", [policies, jax.checkpoint_policies])
def test_a_policy_decides_what_is_computed_again(f, library):
    assert repeats(f, library.everything_saveable) == (0, 0)
    assert repeats(f, library.nothing_saveable) == (2, 2)
    assert repeats(f, library.dots_saveable) == (0, 2)
    assert repeats(f, library.save_only_these_names("other")) == (2, 2)


@pytest.mark.parametrize("f", [straight, in_branch, in_loop])
def test_the_gradient_stays_the_same(f):
    want = central_difference(lambda x: f(x, W).sum(), X)
    close(gradient(f, policies.dots_saveable)(X, W), want)
    program = qiln.capture(gradient(f, policies.save_only_these_names("hidden")))(X, W)
    close(qiln.evaluate(program, X, W), want)


def saved(f, policy):
    """The arrays that reverse mode holds between its two sweeps, without the inputs."""
    _, pull_back = qiln.vjp(qiln.checkpoint(f, policy=policy), X, W)
    arrays = [each for each in pull_back._residuals if np.ndim(each)]
    return [a for a in arrays if not any(np.array_equal(a, given) for given in (X, W))]


def test_the_saved_values_are_the_policys():
    def f(x, w):
        return np.sin(qiln.checkpoint_name(np.exp(x) @ w, "product") * 2)

    product = np.exp(X) @ W
    same(saved(f, None), [])
    same(saved(f, policies.dots_with_no_batch_dims_saveable), [product])
    same(saved(f, jax.checkpoint_policies.offload_dot_with_no_batch_dims("a", "b")), [product])
    same(saved(f, policies.save_any_names_but_these("other")), [product])
    same(saved(f, lambda primitive, *_, **__: primitive.name == "cos")[0], np.cos(2 * product))


def test_a_loop_with_nothing_to_save_keeps_no_carries():
    def f(x, w):
        return lax.fori_loop(0, 50, lambda _, c: np.sin(c), x @ w)

    same(saved(f, policies.dots_saveable), [X @ W])


def test_the_passes_do_not_merge_the_second_run_with_the_first():
    def tanhs(policy):
        f = qiln.checkpoint(lambda x, w: straight(x, w).sum(), policy=policy)
        program = qiln.capture(qiln.value_and_grad(f))(X, W)
        for step in PASSES:
            program = step(program)
        return sum(node.op.name == "tanh" for node in program.body.walk())

    # The last layer's two runs follow one another, so they fuse into one kernel and hold no array.
    assert (tanhs(policies.dots_saveable), tanhs(policies.everything_saveable)) == (3, 2)


def test_checkpoint_policies_reach_into_branches():
    def f(x):
        return lax.cond(x.sum() > 0, lambda: np.sin(np.outer(x, x) @ x), lambda: x).sum()

    x = np.linspace(0.5, 2.0, 4)
    for policy in (policies.nothing_saveable, policies.dots_saveable, policies.everything_saveable):
        close(qiln.grad(qiln.checkpoint(f, policy=policy))(x), central_difference(f, x))


def test_second_order_batches_text_and_pickles():
    both = policies.save_from_both_policies(
        policies.dots_saveable, policies.save_only_these_names("hidden")
    )
    f = pickle.loads(pickle.dumps(qiln.checkpoint(policy=both)(in_loop)))
    round_trip(program := qiln.capture(f)(X, W))
    assert "name hidden" in str(program)

    def curvature(g):
        hessian = qiln.hessian(lambda x: qiln.vmap(g, (0, None))(x[:, None], W).sum())
        return qiln.evaluate(qiln.capture(hessian)(X), X)

    same(curvature(f), curvature(in_loop))


def test_a_policy_must_be_callable():
    with pytest.raises(TypeError, match="must be callable"):
        qiln.checkpoint(np.sin, policy="dots")
