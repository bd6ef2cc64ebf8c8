"""One compile serves every size, through loops and branches."""

import sys

import numpy as np
import pytest
from oracle import Corpus, agree, agree_at_every_stage, rand, same

import qiln
import qiln.numpy as qnp

corpus = Corpus()


@corpus.add(
    (rand(1, 3), rand(1, 3, seed=1)), (rand(1, 900), rand(1, 900)), abstracted_axes={1: "n"}
)
def loop_mixes_captured_and_carried(x, y):
    @qiln.for_loop(0, 10, 1, experimental_preserve_dimensions=True)
    def loop(_, a):
        return a * x

    return qnp.sum(loop(y))


@corpus.add((rand(3), 4), (rand(1), 0), (rand(0), 2), abstracted_axes={0: "n"})
def loop_resizes_its_carry(x, steps):
    @qiln.for_loop(0, steps, 1, experimental_preserve_dimensions=False)
    def loop(i, a):
        return np.ones(a.shape[0] + 1) * (a.sum() + i)

    return loop(x)


@corpus.add((rand(3), rand(3, seed=1)), (rand(8), rand(8, seed=1)))
def loop_resizes_one_carry_and_mixes_another(x, y):
    @qiln.for_loop(0, 4, 1, allow_array_resizing=True)
    def loop(_, kept, grown):
        return kept * x, np.concatenate([grown, kept])

    return loop(y, y)


@corpus.add((rand(2), 50), (rand(5), 3))
def while_doubles(x, limit):
    @qiln.while_loop(lambda a: a.shape[0] < limit, allow_array_resizing=True)
    def loop(a):
        return np.concatenate([a, -a])

    return loop(x)


@corpus.add((2,), (4,), (0,), (100_000,))
def creates_arrays_of_run_time_size(n):
    return np.ones((n,)), np.zeros((n, 2), dtype=np.int32), np.arange(n), np.full(2 * n + 1, 0.5)


@corpus.add((3,), (17,))
def equal_sizes_spelled_differently(n):
    return np.arange(n + n) * np.ones(2 * n) + np.zeros((n, 2)).reshape(-1)


@corpus.add((rand(9),), (-np.ones(4),), (rand(1000),))
def size_depends_on_data(x):
    kept = x[x > 0]
    return kept * 2, kept.shape[0], (kept * np.arange(len(kept))).sum()


@corpus.add((rand(4), 0), (rand(6), 1), (rand(2), 2))
def branches_return_different_sizes(x, k):
    @qiln.cond(k == 0)
    def pick():
        return x[1:]

    @pick.else_if(k == 1)
    def _():
        return np.concatenate([x, x])

    @pick.otherwise
    def _():
        return np.zeros(k)

    return pick() + 1


@corpus.add((0, 1.5), (3, 1.5), (-7, 1.5))
def switch_by_case(k, x):
    @qiln.switch(k)
    def choose(v):
        return -v

    @choose.branch(0)
    def _(v):
        return v * 2

    @choose.branch(3)
    def _(v):
        return v + 10

    return choose(x)


@corpus.add((10, 0, -3), (0, 10, 4), (5, 5, 1), (0, 5, -1))
def loop_bounds_follow_range(start, stop, step):
    return qiln.for_loop(start, stop, step)(lambda i, total: 2 * total + i)(0)


@corpus.add(
    ({"w": rand(3, 4), "b": rand(4)}, rand(5, 3)),
    ({"w": rand(70, 20), "b": rand(20)}, rand(33, 70)),
)
def dense_layer(params, x):
    z = np.tanh(x @ params["w"] + params["b"])
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return {"p": e / e.sum(axis=1, keepdims=True), "best": np.argmax(z, axis=1)}


@corpus.add((rand(6, 6), rand(6)), (rand(40, 40), rand(40)))
def conjugate_gradient(m, b):
    a = m @ m.T + len(b) * np.eye(len(b))
    x, r = np.zeros_like(b), b.copy()
    p, rho = r.copy(), r @ r
    while rho > 1e-26:
        ap = a @ p
        alpha = rho / (p @ ap)
        x, r = x + alpha * p, r - alpha * ap
        previous, rho = rho, r @ r
        p = r + rho / previous * p
    return x


@corpus.add((rand(5, 7), 3), (rand(300, 200), 10))
def heat(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )


@corpus.add((27,), (1,), (97,))
def collatz_steps(n):
    steps = 0
    while n != 1:
        if n % 2 == 0:
            n //= 2
        else:
            n = 3 * n + 1
        steps += 1
    return steps


@corpus.each
def test_agrees_with_numpy(f, calls, options):
    agree_at_every_stage(f, *calls, **options)


def test_no_python_runs_per_iteration():
    def python_events(steps):
        events, u = [], rand(5, 7)

        def record(frame, event, _):
            events.append(event)
            return record

        before = sys.gettrace()
        sys.settrace(record)
        try:
            compiled(u, steps)
        finally:
            sys.settrace(before)
        return len(events)

    compiled = qiln.jit(heat)
    compiled(rand(5, 7), 2)
    assert python_events(2000) <= python_events(2)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int32", "int64", "uint64", "float32", "complex128"]
)
def test_promotion_follows_numpy(dtype):
    x = np.arange(5).astype(dtype)
    agree(lambda x: (x + 1, x * 0.5, x + np.float32(2), x / 2, x.sum(), x == 1, np.abs(x)), (x,))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, ::2],
        lambda a: a[:0],
        lambda a: np.broadcast_to(a[0], (3, 8)),
    ],
    ids=["transposed", "strided", "empty", "broadcast"],
)
def test_any_memory_layout(view):
    f, x = qiln.jit(lambda x: (x * 2).sum(axis=0)), rand(6, 8)
    f(x)
    same(f(view(x)), (view(x) * 2).sum(axis=0))


def test_unit_axes_broadcast():
    agree(lambda a, b: a + b, (rand(3, 4), rand(3, 4)), (rand(1, 4), rand(3, 1)), compiles=None)


def test_long_float32_sum_is_as_accurate_as_numpy():
    x = np.full(20_000_000, 0.1, dtype=np.float32)
    assert abs(qiln.jit(lambda x: x.sum())(x) / x.sum(dtype=np.float64) - 1) < 1e-5


def test_preserving_loop_refuses_to_resize():
    @qiln.jit(abstracted_axes={0: "n"})
    def f(x):
        return qiln.for_loop(0, 3, 1)(lambda _, a: np.ones(a.shape[0] + 1))(x)

    with pytest.raises(qiln.CompileError, match="allow_array_resizing"):
        f(rand(3))


def test_axes_with_one_name_must_match():
    f = qiln.jit(lambda x, y: x + y, abstracted_axes={0: "n"})
    with pytest.raises(ValueError, match=r"(?s)size 3.*size 4"):
        f(rand(3), rand(4))


def test_run_time_errors_are_python_exceptions_and_leave_the_function_usable():
    add, pick, make = (
        qiln.jit(lambda x, y: x + y),
        qiln.jit(lambda x, i: x[i]),
        qiln.jit(lambda n: np.ones(n)),
    )
    x = rand(3)
    same((add(x, x), pick(x, -1), make(2)), (x + x, x[-1], np.ones(2)))
    with pytest.raises(ValueError, match=r"(?s)\(3,\).*\(4,\)"):
        add(x, rand(4))
    with pytest.raises(IndexError, match=r"(?s)index 7.*size 3"):
        pick(x, 7)
    with pytest.raises(ValueError, match="negative"):
        make(-1)
    with pytest.raises(MemoryError):
        make(2**50)
    same((add(x, x), pick(x, -3), make(1)), (x + x, x[0], np.ones(1)))


def test_captured_program_runs_at_another_size():
    program = qiln.capture(lambda n: (qnp.ones((n,)), qnp.zeros((2, n)), qnp.arange(n)))(2)
    same(qiln.evaluate(program, 4), (np.ones(4), np.zeros((2, 4)), np.arange(4)))
