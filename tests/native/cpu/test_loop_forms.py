"""A loop is threaded only where its iterations are independent, and the result is the same."""

import math
import warnings

import numpy as np
import pytest
from oracle import Corpus, agree, behaves_alike, define, outcome, rand, same, same_outcome

import qiln
from qiln import analysis, ops
from qiln.optimize.pipeline import optimize

independent, dependent = Corpus(), Corpus()
MATRICES = (rand(300, 200),), (rand(3, 2),), (rand(0, 2),)
VECTORS = (rand(60_000),), (rand(5),)


def schedules(f, args):
    nodes = optimize(qiln.capture(f)(*args)).body.walk()
    return [node.op for node in nodes if isinstance(node.op, ops.Loop)]


def is_threaded(f, args):
    return any(op.threaded or op.as_kernel for op in schedules(f, args))


@independent.add(*MATRICES)
def stencil(a):
    out = np.zeros_like(a)
    for i in range(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            out[i, j] = a[i - 1, j] + a[i + 1, j] - 2 * a[i, j - 1]
    return out


@independent.add(*MATRICES)
def rows_with_temporaries(a):
    for i in range(len(a)):
        row = np.sort(a[i])
        a[i] = np.cumsum(row) if row[0] < -0.99 else row[::-1] * a[i]


@independent.add(*MATRICES, (np.asfortranarray(rand(300, 200)),))
def columns_backwards(a):
    for j in range(a.shape[1] - 1, -1, -1):
        for i in range(1, len(a)):
            a[i, j] += 0.5 * a[i - 1, j]


@independent.add(*MATRICES)
def flattened(a):
    rows, columns = a.shape
    out = np.empty(a.size)
    for i in range(rows):
        for j in range(columns):
            out[i * columns + j] = a[i, j] + j
    return out


@independent.add(*VECTORS)
def red_and_black(x):
    for start in (1, 2):
        for i in range(start, len(x) - 1, 2):
            x[i] = math.sin(x[i - 1] + x[i + 1])


@independent.add((rand(260, 260) + 9 * np.eye(260),))
def elimination(a):
    for k in range(2):
        for i in range(k + 1, len(a)):
            factor = a[i, k] / a[k, k]
            for j in range(k, len(a)):
                a[i, j] -= factor * a[k, j]


@independent.add(*VECTORS, (np.where(rand(60_000) > 0.9, np.nan, rand(60_000, seed=1)),))
def reductions(x):
    total, turns, count, mask, best, least, last = 1.5, 1j, 7, 0, -5.0, 10**9, 0.0
    for i in range(len(x)):
        total -= np.sin(x[i])
        turns += 1j * i
        if x[i] > 0:
            count += i
            mask ^= i
        best, least = max(best, x[i]), min(i * 7919 % 1009 + 3, least)
        last = 2 * x[i]
    return total, turns, count, mask, best, least, last


@independent.add((3000,), (0,))
def searches_and_recursion(n):
    def depth(k):
        return 0 if k < 2 else 1 + depth(k // 2)

    steps = 0
    for start in range(1, n):
        k = start
        while k != 1:
            k = k // 2 if k % 2 == 0 else 3 * k + 1
            steps += 1
        steps += depth(start)
    return steps


@independent.add(*((rand(90_000), shift) for shift in (45_000, 44_999, 1)))
def halves_that_may_overlap(x, shift):
    for i in range(45_000):
        x[i + shift] = np.cos(x[i])


@independent.add((rand(40_000), 0), (rand(40_000), -40_000))
def indices_that_may_wrap_around(x, start):
    for i in range(start, len(x)):
        x[i] = np.cos(x[i]) + i


@independent.add(*VECTORS)
def inside_a_time_loop(x):
    y = np.zeros_like(x)
    for _ in range(3):
        for i in range(1, len(x)):
            y[i] = np.cos(x[i - 1]) + y[i]
        x, y = y, x
    return x


@independent.each
def test_independent_iterations_are_threaded(f, calls, options):
    agree(f, *calls, compiles=None, **options)
    assert is_threaded(f, calls[0])


@pytest.mark.parametrize(
    "statement",
    [
        "x[i] = np.cos(x[i - 1])",
        "x[i] = np.cos(x[len(x) - 1 - i])",
        "x[i // 2] += np.cos(x[i])",
        "x[int(abs(x[i]) * 9)] = np.cos(i)",
        "x[0] += np.cos(i)",
        "x[i] = np.cos(x[:3].sum())",
        "x[i : i + 2] *= np.cos(i)",
        "s = 0.5 * s + np.cos(x[i])",
        "s += np.cos(x[i]); x[i] = s",
        "s = np.cos(x[i]) - s",
        "s = max(np.cos(x[i]), s)",
        "s = max(s, np.cos(x[i])) + 1e-3",
        "s, k = (x[i], i) if np.cos(x[i]) > s else (s, k)",
        "s = np.cos(x[i]) if x[i] > 0 else s",
        "k += 1; x[k % 7] = np.cos(i)",
        "k = k + k % 3 + int(np.cos(i))",
        "k += 1 + (k > 500) * int(9 * np.cos(i))",
    ],
)
def test_dependent_iterations_keep_their_order(statement):
    f = define(
        "def f(x):\n    s, k = 0.0, 0\n    for i in range(len(x)):\n"
        f"        {statement}\n    return s, k\n"
    )
    agree(f, (rand(20_000),))


def test_the_failure_is_the_one_that_python_meets_first():
    def f(x, at):
        out = np.empty(len(at))
        for i in range(len(at)):
            out[i] = np.cumsum(x)[at[i]]
        return out

    compiled, at = qiln.jit(f), np.zeros(50_000, int)
    at[[20_000, 30_000, 49_999]] = 11, 12, 13
    for _ in range(20):
        with pytest.raises(IndexError, match=r"index 11 .* size 9"):
            compiled(rand(9), at)
    same(compiled(rand(20), at), f(rand(20), at))


def test_a_failure_ends_later_iterations_that_python_never_starts():
    def f(n):
        total = 0
        for i in range(n):
            assert i != 1000
            k = i
            while k > 1000:
                k |= 1
            total += k
        return total

    behaves_alike(f, (100_000,), (1000,))


def test_a_threaded_sum_still_overflows():
    def f(n, step):
        total = 0
        for i in range(n):
            total += step + i % 7
        return total

    compiled = qiln.jit(f)
    assert compiled(10**5, 2**45) == f(10**5, 2**45)
    with pytest.raises(OverflowError):
        compiled(10**5, 2**47)


def permuted(x, order):
    out = np.zeros(len(x))
    for i in qiln.prange(len(order)):
        out[order[i]] = np.sin(x[i]) * x[i - 1]
    return out


def test_prange_allows_indices_that_depend_on_data():
    x, order = rand(50_000), np.random.default_rng(0).permutation(50_000)
    agree(permuted, (x, order))
    assert is_threaded(permuted, (x, order))
    assert "for<independent=True>" in str(qiln.parse(str(qiln.capture(permuted)(x, order))))
    gradient = qiln.grad(lambda x: permuted(x, order).sum())(x)
    same(gradient, np.cos(x) * np.roll(x, 1) + np.roll(np.sin(x), -1))


@pytest.mark.parametrize(
    "statement",
    [
        "window[mine] = k",
        "window[mine] += labels[mine]",
        "np.copyto(window, labels + 1, where=mine)",
        "np.add(window, 1, out=window, where=mine)",
        "window[0, :3][mine[0, :3]] = 7",
        "window.T[mine.T] = k",
    ],
)
def test_prange_stores_nothing_that_a_mask_leaves_to_other_iterations(statement):
    f = define(
        "def f(out, starts, labels):\n    for k in qiln.prange(len(starts)):\n"
        "        window = out[starts[k] : starts[k] + len(labels)]\n"
        f"        mine = labels == k\n        {statement}\n"
    )
    labels = np.arange(20_000).reshape(100, 200) % 64
    args = np.zeros((101, 200)), np.ones(64, int), labels
    agree(f, *[args] * 30)
    assert is_threaded(f, args)
    nodes = list(optimize(qiln.capture(f)(*args)).body.walk())
    # The nest may have several versions. Each must store only under a branch on the mask.
    masks = [n for n in nodes if isinstance(n.op, ops.Branch) and not n.regions[1].nodes]
    masks = [n for n in masks if any(r.shape for r in n.results)]
    stores = [n for n in nodes if analysis.targets(n) and n.results[0].type == masks[0].result.type]
    assert stores and set(stores) <= {n for mask in masks for n in mask.regions[0].nodes}


def test_prange_adds_nothing_between_shifted_windows():
    def f(out, starts, x):
        for k in qiln.prange(len(starts)):
            row, added = out[starts[k]], x[k, :5]
            row[:5] += added
            row[10:15] += added
            row[20:25] += added

    args = np.zeros((3, 25)), np.array([2, 0]), rand(2, 5)
    agree(f, args, dynamic=False)
    program = optimize(qiln.capture(f, dynamic=False)(*args))
    assert not any(isinstance(node.op, ops.Select) for node in program.body.walk())


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("x[i] = x[i - 1] + 1", "uses elements that another one writes"),
        ("x[0] += i", "uses elements that another one writes"),
        ("s = s * 0.5 + x[i]", "needs `s` from the one before"),
        ("if x[i] > 0.9: break", "may end early"),
    ],
)
def test_prange_warns_and_stays_right_where_it_plainly_cannot_hold(statement, reason):
    f = define(
        "def f(x):\n    s = 0.0\n    for i in qiln.prange(1, len(x)):\n"
        f"        {statement}\n    return s, i\n"
    )
    with pytest.warns(qiln.PerformanceWarning, match=reason):
        qiln.jit(f)(rand(5))
    with warnings.catch_warnings(action="ignore"):
        behaves_alike(f, (rand(70_000),))


@pytest.mark.parametrize(
    ("statement", "want", "remark"),
    [
        ("x[i] *= 2", {"as_kernel": True}, "a loop whose checks are made before it starts"),
        ("x[i] = np.sort(x[i] * np.arange(3))[0]", {"threaded": True}, "threaded if it is long"),
        ("x[i] += x[i - 1]", {}, "on one thread, because an iteration uses elements"),
    ],
)
def test_explain_tells_each_form_of_a_loop(statement, want, remark):
    f, x = define(f"def f(x):\n    for i in range(1, len(x)):\n        {statement}\n"), rand(99)
    assert [op.attributes() for op in schedules(f, (x,))] == [want]
    compiled = qiln.jit(f)
    compiled.compile(x)
    assert remark in compiled.explain()


def test_a_batch_of_circuits():
    @qiln.qnode(qiln.device("default.qubit", wires=6))
    def circuit(angle):
        qiln.RX(angle, 0)
        return qiln.expval(qiln.Z(0))

    same(qiln.vmap(circuit)(rand(500)), np.cos(rand(500)))


@pytest.mark.parametrize(
    ("statement", "is_kernel"),
    [
        ("y[i] = x[i - 1] + 2 * y[i]; s += y[i] * x[i]", True),
        ("y[len(y) - 1 - i] = x[2 * i]", True),
        ("y[i] = math.sqrt(x[i] + 0.99) + i / start", True),
        ("y[i] = math.log(x[i]) if x[i] > 0 else x[i + 1]", True),
        ("if x[i] > 0: y[i] *= 2; k += 1", True),
        ("if x[i] > 0.98: raise KeyError\n        y[i] = x[i]", True),
        ("k += int(x[i] > 0) + 2; s = max(s, x[i] if i != 30 else np.float64(np.nan))", True),
        ("y[2 * i] = x[i]; y[2 * i + 1] = y[2 * i] + y[2 * i + 1]", True),
        ("y[i] = math.sqrt(y[i] + 0.99)", False),
        ("y[i] = x[int(50 * x[i])]", False),
        ("k += int(x[i] * 2.0**40)", False),
    ],
)
def test_an_innermost_loop_as_a_kernel_gives_the_same_results_and_errors(statement, is_kernel):
    f = define(
        "def f(x, y, start, stop):\n    s, k = 0.5, 3\n    for i in range(start, stop):\n"
        f"        {statement}\n    return s, k\n"
    )
    compiled, x, y = qiln.jit(f), rand(200), rand(150, seed=1)
    for bounds in [(1, 5), (1, 20), (0, 40), (1, 70), (-30, 30), (3, 150), (100, 2**62), (9, 0)]:
        got, want = (outcome(each, (x, y, *bounds)) for each in (compiled, f))
        same_outcome(got, want)
        assert not isinstance(want, IndexError) or str(want) in str(got)
    assert any(op.as_kernel for op in schedules(f, (x, y, 1, 5))) == is_kernel


def test_a_kernel_keeps_a_negative_zero():
    def f(x, total):
        for value in x:
            total -= value
        return np.signbit(total)

    agree(f, *((x, start) for x in (np.zeros(40), -np.zeros(40)) for start in (0.0, -0.0)))


def test_a_kernel_hides_no_overflow():
    @qiln.jit
    def f(count, step):
        total = 0.0
        for i in range(count):
            total += i * step
        return total

    assert f(64, 2**57) == 2016 * 2.0**57
    with pytest.raises(OverflowError, match="64 "):
        f(65, 2**57)
