"""Broadcasting a size that is 1 only at run time, and masks that are empty."""

import itertools

import numpy as np
import pytest
from oracle import (
    agree,
    agree_at_every_stage,
    behaves_alike,
    central_difference,
    close,
    define,
    expression,
    listed,
    rand,
    same,
)

import qiln

pytestmark = pytest.mark.filterwarnings("error::qiln.PerformanceWarning")

# Rows of 37 take both the vector loop and the scalar one.
X, M, T = rand(37), rand(37, 37, seed=1), rand(37, 2, 3, seed=2)
PAIRS = list(itertools.product([37, 1, 0, 5], repeat=2))

EXPRESSIONS = listed("""
    x[:j] + x; x[:j] * x[:k]; np.sin(x[:j]) * x[:k] + np.cos(m[0, :j]) - m[1, :k]
    (x[:j] + x[:k])[::-1][1:] + x[:j][1:]; x[:j] + x[:k] + x[k:]; (x[:j] * x[:k]).sum()
    m[:j] - m[:k]; m[:, :j] - m[:, :k]; m[:j, :k] * m[:k, :j]; m[:j, :k].T - m[:j, :k]
    m[:j] - m[k : k + 1]; x[j : j + 1] + x[k : k + 1]; t[:j] + t[:k]; t[:j, :1] * t[:k]
    (m[:j] * m[:k]).sum(0); (m[:, :j] * m[:, :k]).sum(0); (m[:, :j] * m[:, :k]).sum(1)
    (t[:j] * t[:k]).sum(); np.exp(m[:j, :k]) * m; t[:j] % t[:k]; x[::-1][:j] + x[::-1][:k]
    x[np.arange(37) < j] * x[:k]; np.arange(j) + np.ones(k); np.where(x[:j] > 0, x[:k], x[:j])
    np.broadcast_to(x[:j], k) * 2; np.broadcast_to(m[:j], (2, k, 37))[:, 1:3].copy()
    np.broadcast_arrays(x[:j], x[:k])[0] * 1; np.full(k, x[:j]); np.clip(x[:j], x[:k] - 1, 0.5)
    m[np.arange(j), np.arange(k)]; t[:j] @ t[:k].mT; np.einsum("i,i->i", x[:j], x[:k])
    np.einsum("bij,bkj->bik", t[:j], t[:k]); np.linalg.solve(t[:j, :, :2], t[:k])
    np.sum(x[:j], where=x[:k] > 0); np.add(x[:j], x[:k], out=np.zeros(37))
    np.repeat(x[:j], np.arange(k) + 1); np.isclose(x[:j], x[:k])
""")


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_expressions(text):
    f = expression("x, m, t, j, k", text)
    compiled = behaves_alike(f, *[(X, M, T, *pair) for pair in PAIRS])
    assert compiled.stats.compiles == 1


STATEMENTS = listed("""
    x[:j] = m[0, :k]; x[:j] = x[::-1][:k]; x[:j] += x[:k]; x[:j] = x[:j] * m[0, :k]
    x[:j] = x[:k] + x[:j]; m[:j, :k] = m[:k, :j]; m[:j] -= m[:k]; t[:j] *= t[:k] + 1
    x[np.arange(j)] = m[0, :k]; x[np.arange(37) < j] = m[0, :k]; np.copyto(x[:j], m[0, :k])
    np.add.at(x, np.arange(j) // 2, m[0, :k]); np.negative(x[:k], out=x[:j], where=m[0, :k] > 0)
""")


@pytest.mark.parametrize("text", STATEMENTS)
def test_writes(text):
    f = define(f"def f(x, m, t, j, k):\n    {text}\n")
    compiled = behaves_alike(f, *[(X, M, T, *pair) for pair in PAIRS])
    assert compiled.stats.compiles == 1


def a_carry_that_stretches(x, j, k):
    total = x[:j]
    for i in range(3):
        total = total * 0.5 + np.sin(x[:k] * i)
    return total


def a_chain(x, j, k):
    return np.exp(x[:j]) * np.sin(x[:k]) + x[::-1][:j]


def two_axes(x, j, k):
    m = x[:, None] * np.cos(x)
    return m[:j, :k] * m[:k, :j] + x[:j]


def a_store(x, j, k):
    y = x * x
    y[: max(j, k)] = np.sin(x[:j])
    return y


def a_slice_of_a_broadcast(x, j, k):
    return np.broadcast_to(np.sin(x[:j]), max(j, k))[:3] * x[0]


def a_batch_of_products(x, j, k):
    t = x[:, None, None] * np.cos(x[:2, None] + x[:2])
    return t[:j] @ t[:k]


PROGRAMS = [
    a_carry_that_stretches,
    a_chain,
    two_axes,
    a_store,
    a_slice_of_a_broadcast,
    a_batch_of_products,
]
FITTING = [(5, 5), (1, 5), (5, 1), (1, 1), (1, 0)]


@pytest.mark.parametrize("f", PROGRAMS)
def test_every_stage(f):
    agree_at_every_stage(f, *[(X[:6], *pair) for pair in FITTING])


@pytest.mark.parametrize("f", PROGRAMS)
def test_transformations(f):
    def total(x, j, k):
        return (f(x, j, k) ** 2).sum()

    gradient, hessian = qiln.jit(qiln.grad(total)), qiln.jit(qiln.hessian(total))
    mapped = qiln.jit(qiln.vmap(f, in_axes=(0, None, None)))
    for j, k in FITTING:
        x, rows = X[:6], M[:3, :6].copy()
        close(gradient(x, j, k), central_difference(lambda x, j=j, k=k: total(x, j, k), x))
        slope = central_difference(lambda x, j=j, k=k: gradient(x, j, k)[0], x)
        close(hessian(x, j, k)[0], slope)
        same(mapped(rows, j, k), np.stack([f(row, j, k) for row in rows]))


def test_sizes_that_differ_across_a_batch():
    def f(x, k):
        return (x[:k] * x).sum()

    counts = np.array([37, 1, 37])
    same(qiln.vmap(f)(M[:3], counts), np.array(list(map(f, M, counts))))


def test_threads_share_a_stretched_kernel():
    def f(a, j):
        return np.sin(a[:j]) + a, (a[:j] * a).sum()

    agree(f, (rand(100_003, 3), 100_003), (rand(100_003, 3), 1))


def test_a_long_chain_of_slices_has_short_sizes():
    def f(x, y):
        for _ in qiln.unroll(range(12)):
            x, y = x[1:] + y[1:], y[:-1]
        return x

    agree(f, (X, X + 1), (X[:13], X[:13] + 1))
    assert max(map(len, str(qiln.capture(f)(X, X + 1)).splitlines())) < 10_000


def test_a_loop_that_preserves_sizes_checks_them_at_run_time():
    def f(x, y):
        @qiln.for_loop(0, 3, 1)
        def step(i, total):
            return total + y[1:]

        return step(x[1:])

    agree(f, (X, M[0]), (X, M[0, :2]))
    with pytest.raises(ValueError, match="allow_array_resizing"):
        qiln.jit(f)(X[:2], M[0])


def test_named_axes():
    def f(x, y):
        return x + y

    agree(f, (X, X + 1), (X[:1], M[0]), (X, M[0, :1]), abstracted_axes=({0: "n"}, {0: "m"}))


def test_parameters_of_a_generator():
    def f(x, j, k):
        generator = np.random.default_rng(1)
        return generator.normal(x[:j], x[:k] + 2), generator.uniform(x[:j], 2, size=k)

    behaves_alike(f, *[(X, *pair) for pair in PAIRS])


def test_the_usual_case_is_one_kernel_on_vectors_and_in_place():
    @qiln.jit
    def f(x, y, j, k):
        x[:j] = np.sin(x[:j]) * y[:k] + x[:j]

    f(X.copy(), M[0], 5, 5)
    assert f.llvmir.count("define i64 @kernel") == 1
    assert " x double>" in f.llvmir and "gather" not in f.llvmir


def test_a_captured_program_says_why_an_argument_does_not_stretch():
    program = qiln.capture(lambda x, y: x + y)(X, M[0])
    with pytest.raises(ValueError, match="abstracted_axes"):
        qiln.evaluate(program, X[:1], M[0])


@pytest.mark.parametrize(
    "text",
    listed("""
        return x[a]; return x[a].sum(); return m[a]; return m[:, a]; return m[b]; return m[b].sum()
        x[a] = 2; x[a] += 1; x[a] = x[a] * m[0, a]; m[a] = x; m[b] = 2; m[b] *= 2; return m[a, a]
    """),
)
def test_an_empty_mask_fits_any_array(text):
    f = define(f"def f(x, m, a, b):\n    {text}\n")
    shapes = [(4, 4), (0, 0), (0, 4), (4, 0), (3, 0), (0, 3), (3, 4)]
    calls = [(X[:4], rand(4, 4), rand(shape[0]) > 0, rand(*shape) > 0) for shape in shapes]
    behaves_alike(f, *calls)


def test_a_gradient_has_no_stretching_until_an_argument_needs_it():
    def f(u, v):
        v = v.copy()
        v[1:-1] = u[2:] * u[:-2]
        return np.sum(np.sin(v))

    gradient = qiln.jit(qiln.grad(f))
    for m, n, compiles in (9, 9, 1), (3, 3, 1), (20, 20, 1), (3, 9, 2), (3, 5, 2), (7, 7, 2):
        u, v = rand(m), rand(n, seed=1)
        close(gradient(u, v), central_difference(f, u, v))
        assert gradient.stats.compiles == compiles
        assert compiles > 1 or "divsi" not in gradient.mlir
