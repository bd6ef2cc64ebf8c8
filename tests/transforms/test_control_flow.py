"""Derivatives and batches of every kind of control flow, and what they store."""

import numpy as np
import pytest
from derivatives import check_derivatives, check_vmap
from oracle import Corpus, rand

import qiln
from qiln.ir import tree
from qiln.native.cpu.loader import runtime

corpus = Corpus()


@corpus.add((rand(7),))
def halving_recursion(x):
    if len(x) < 2:
        return np.sin(x)
    half = len(x) // 2
    left, right = halving_recursion(x[:half]), halving_recursion(x[half:] * x[0])
    return np.concatenate([left * right[0], np.cos(right)])


@corpus.add((rand(3), 3))
def recursion_inside_a_while_loop(x, depth):
    def visit(v, depth):
        k = 0
        while k < depth:
            v = np.sin(visit(v * x[k], k)) + v * x[0]
            k += 1
        return v

    return visit(x[1], depth)


@corpus.add((rand(3), 4))
def mutual_recursion_that_writes_outside(x, n):
    log = np.zeros(3)

    def even(k, v):
        log[k % 3] += v * v
        return v if k == 0 else odd(k - 1, np.sin(v) * x[0])

    def odd(k, v):
        return v * x[1] if k == 0 else even(k - 1, v * x[2]) * odd(k // 2, v)

    return even(n, x.sum()), log


@corpus.add((rand(3), 5))
def grown_lists(x, n):
    numbers, arrays = [x[0]], [x]
    for i in range(n):
        numbers.append(numbers[-1] * numbers[i // 2] + x[i % 3])
        if numbers[-1] > 0:
            arrays.append(np.append(arrays[-1], numbers.pop(0)) ** 2)
            numbers.insert(0, 0.5)
    return np.array(numbers), arrays[-1]


@corpus.add((rand(4, 5), 3))
def swapped_buffers_and_views(u, steps):
    v = np.zeros_like(u)
    for _ in range(steps):
        v[1:-1, 1:-1] = u[1:-1, 1:-1] * (u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:] + u[1:-1, :-2])
        row = (u if v[1, 1] > 0 else v)[0]
        row[::2] *= v.reshape(-1)[7]
        u, v = v, u
    return u, v


@corpus.add((rand(4, 4) + 3 * np.eye(4),))
def nested_loops_with_continue_and_return(a):
    for k in range(len(a)):
        for i in range(k + 1, len(a)):
            if abs(a[i, k]) < 0.3:
                continue
            a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
            if a[i, i] > 3.9:
                return a * 2
    return a


@corpus.add((rand(3), 2.0))
def adaptive_steps(y, end):
    t, h = 0.0, 0.5
    while t < end:
        h = min(h, end - t)
        whole, half = y - h * np.sin(y), y - h / 2 * np.sin(y)
        error = np.linalg.norm(half - h / 2 * np.sin(half) - whole)
        if error < 0.01:
            y, t = whole, t + h
        h *= 0.09 / np.sqrt(error + 1e-4)
    return y


@corpus.each
def test_derivatives(f, calls, options):
    check_derivatives(f, *calls[0])


@corpus.each
def test_gradients_of_a_batch(f, calls, options):
    x, *rest = calls[0]

    def total(x, *rest):
        result = f(x, *rest)
        return sum([np.sum(part) for part in (result if isinstance(result, tuple) else [result])])

    check_vmap(
        qiln.grad(total), [(x, *rest), (x * 0.9, *rest), (x[::-1] + 0.1, *rest)], [0], qiln.jit
    )


@pytest.mark.parametrize(
    "shape", [(0,), (1,), (2,), (3,), (4,), (5,), (40,), (2, 7), (3, 3), (7, 2), (6, 13)]
)
def test_joined_shifts_at_every_size(shape):
    def f(u):
        total = u[2:] * 2 - u[:-2] * u[1:-1]
        if u.ndim == 2:
            total = total[:, 1:] + u[1:-1, :-1] * 3 + u[2:, 1:] - u[:-2, :-1] + u[:-2, 1:]
        return np.sin(total)

    check_derivatives(f, rand(*shape), order=1)


def stored(f, *args):
    return sum(
        np.size(leaf) for leaf in tree.leaves(qiln.vjp(lambda x: f(x, *args[1:]), args[0])[1])
    )


def in_place(x):
    a = x.copy()
    for i in range(1, len(a)):
        if a[i] > 2:
            a *= np.sin(a)
        for j in range(2):
            a[i] = a[i] * a[i - j]
    return a


def by_rows(x):
    a = x.reshape(-1, 2).copy()
    i = 1
    while i < len(a):
        a[i] = np.sin(a[i - 1]) * a.reshape(-1)[i]
        i += 1
    return a


def trajectory(x):
    states, y = [], np.ones(3)
    for rate in x:
        y = np.sin(y * rate)
        states.append(y)
    return np.stack(states)


def history(x):
    values = [1.0]
    for rate in x:
        values.append(np.sin(values[-1] * rate))
    return np.array(values)


@pytest.mark.parametrize("f", [in_place, by_rows, trajectory, history])
def test_in_place_loops_store_and_copy_in_proportion_to_their_length(f):
    x = rand(2000)
    assert stored(f, x) < 50 * len(x)
    gradient = qiln.grad(lambda x: f(x).sum())
    for function in (
        gradient,
        qiln.grad(lambda x: gradient(x) @ x),
        lambda x: qiln.vmap(gradient)(np.stack([x, x])),
    ):
        before = runtime().state.cloned
        function(x)
        assert runtime().state.cloned - before < 100 * x.nbytes


def test_a_loop_stores_no_invariant_and_under_checkpoint_only_its_carries():
    def step(x, w):
        return np.sin(np.exp(x) * np.cos(w)) * np.tanh(x)

    def loop(x, w, n, step):
        for _ in range(n):
            x = step(x, w)
        return x

    x, w, n = rand(100), rand(100), 50
    assert stored(loop, x, w, n, lambda x, w: x * np.cos(w)) < 3 * len(x)
    assert stored(loop, x, w, n, step) > 3 * n * len(x)
    assert stored(loop, x, w, n, qiln.checkpoint(step)) < (n + 3) * len(x)


def scattered(x, order):
    out = np.zeros_like(x)
    for i in qiln.prange(len(x)):
        out[order[i]] = np.sin(x[i])
    return out


def scattered_on_one_path(x, order):
    out = np.zeros_like(x)
    for i in qiln.prange(len(x)):
        if x[i] > 0.5:
            out[order[i]] = np.sin(np.exp(x[i]))
    return out


def summed_up(x, order):
    total = 0.0
    for i in qiln.prange(len(x)):
        total += x[order[i]]
    return total


def with_gates(x, order):
    def circuit():
        for i in qiln.prange(len(x)):
            if x[i] > 0.5:
                qiln.RX(x[order[i]], 0)
        return qiln.probs()

    return qiln.QNode(circuit, qiln.device("default.qubit", wires=1))()


@pytest.mark.parametrize(
    ("function", "transformation", "count"),
    [
        (scattered, "grad", 1),
        (scattered, "vmap", 1),
        (scattered_on_one_path, "grad", 0),
        (summed_up, "vmap", 0),
        (with_gates, "grad", 0),
    ],
)
def test_a_prange_loop_stays_one_only_while_it_is_independent(function, transformation, count):
    def transformed(x, order):
        if transformation == "vmap":
            return qiln.vmap(lambda row: function(row, order))(x)
        return qiln.grad(lambda row: np.sum(function(row, order) ** 2))(x[0])

    program = qiln.capture(transformed)(rand(3, 4), np.array([2, 0, 3, 1]))
    assert sum(getattr(node.op, "independent", False) for node in program.body.walk()) == count
