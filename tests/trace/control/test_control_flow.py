"""Python's own control flow on run-time values."""

import math
import time
from collections import deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from oracle import (
    Corpus,
    agree,
    agree_at_every_stage,
    agree_in_python,
    behaves_alike,
    define,
    rand,
    same,
)

import qiln
from qiln import ops

corpus = Corpus()


@corpus.add((np.array([1, 4, 9, 16]), 9), (np.array([1, 4, 9]), 5), (np.array([2, 3]), 2))
def early_return_from_a_loop(a, wanted):
    low, high = 0, len(a) - 1
    while low <= high:
        middle = (low + high) // 2
        if a[middle] == wanted:
            return middle
        elif a[middle] < wanted:
            low = middle + 1
        else:
            high = middle - 1
    return -1


@corpus.add((30,), (2,), (60,))
def break_continue_and_else(limit):
    total = 0
    for n in range(2, limit):
        if n > 2 and n % 2 == 0:
            continue
        for p in range(2, n):
            if n % p == 0:
                break
        else:
            total += n
    return total


@corpus.add((rand(6),), (np.ones(3),))
def and_short_circuits(x):
    i = 0
    while i < len(x) and x[i] > 0:
        i += 1
    return i, (x[i] if 0 <= i < len(x) else 0.0)


@corpus.add((rand(5),), (rand(9),))
def accumulator_widens(x):
    total = 0
    for i, (a, b) in enumerate(zip(x[:-1], reversed(x[1:]), strict=True)):
        total += i * a * b
    return total, i


@corpus.add((0.5,), (3.0,))
def while_true_with_walrus(x):
    guess = 1.0
    while True:
        if abs(error := guess * guess - x) < 1e-12:
            return guess, math.floor(guess), max(guess, 1.0)
        guess -= error / (2 * guess)


@dataclass
class Tally:
    count: int = 0
    total: float = 0.0

    def add(self, value):
        if value > 0:
            self.count += 1
            self.total += value


@corpus.add((rand(8),), (rand(20),))
def objects_dicts_and_nonlocals_are_carried(x):
    tally, seen, calls = Tally(), {"low": 0.0}, 0

    def visit(value):
        nonlocal calls
        calls += 1
        tally.add(value)
        seen["low"] = min(seen["low"], value)

    for value in x:
        visit(value)
    return tally.count, tally.total, seen, calls


Body = namedtuple("Body", "position velocity")


@corpus.add((Body(rand(3), rand(3, seed=1)), 5), (Body(rand(2), rand(2)), 0))
def named_tuples(body, steps):
    for _ in range(steps):
        body = body._replace(position=body.position + 0.1 * body.velocity)
    return body


@corpus.add(({"w": rand(3), "b": 0.5}, 4), ({"w": rand(7), "b": 2.0}, 0))
def a_dict_is_rebuilt_in_a_loop(params, steps):
    for _ in range(steps):
        params = {name: value * 0.9 for name, value in params.items()}
    return params


@corpus.add((rand(5), rand(5, seed=1), rand(5), 4), (rand(4), rand(4, seed=1), rand(4), 2))
def three_buffers_rotate(a, b, c, steps):
    for _ in range(steps):
        c[1:] = a[:-1] + b[1:]
        a, b, c = b, c, a
    return a.sum()


@corpus.add((rand(7),), (rand(20),))
def insertion_sort(a):
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1]
            j -= 1


@corpus.add((rand(4, 4) + 4 * np.eye(4),), (rand(30, 30) + 30 * np.eye(30),))
def slices_that_move_with_the_loop(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.prod(np.diag(a))


@corpus.add((rand(3, 4), rand(4), 0), (rand(2, 5), rand(3), 1))
def a_variable_is_a_row_or_a_vector(m, v, k):
    target = m[1] if k else v
    target[1:] = 7
    return m.sum() + v.sum()


@corpus.add((rand(9),), (rand(30),))
def an_array_shrinks_until_it_is_empty(x):
    total = 0.0
    while len(x):
        total += x.max()
        x = x[x < x.mean()]
    return total


@corpus.add((rand(4),), (rand(6),))
def static_loops_unroll_when_python_needs_them_to(x):
    scales, parts, total = [1, 2.5, 4], [], 0
    for k in range(3):
        parts.append(x * scales[k])
    for _ in range(2):
        total = total + x
    return np.stack(parts), total


@corpus.add((rand(4),), (rand(6),), compiles=2)
def python_needs_the_size(x):
    return {f"x{i}": x[i] for i in range(len(x))}


@corpus.add((0, 1.5), (2, 0.5), (3, 2.0), (-4, 1.0), (9, 1.0))
def match_on_values(k, x):
    match k, "fixed":
        case 0, _:
            y = x
        case (1 | 2) as small, "fixed":
            y = x * small
        case other, _ if other < 0:
            return -x
        case 3, str():
            y = 0.0
        case _:
            y = x + 1
    return y


@corpus.add((rand(3), rand(3)), (rand(4), rand(5)), (rand(6), rand(6)))
def shapes_compare_at_run_time(x, y):
    return x.shape == y.shape, x.shape != (3,), x.shape < y.shape, sum(2**-k for k in range(len(x)))


@corpus.add((np.array([3, 200], np.uint8), 150), (np.zeros(0, np.uint8), 1))
def a_constant_that_the_dtype_cannot_hold(x, n):
    best = -1
    for value in x:
        if value > best:
            best = value
    return int(best), x.clip(-n, 100 * n)


@corpus.add((-7, 2), (7, -2), (9, 4))
def python_integer_arithmetic(a, b):
    quotients = a // b, a % b, a / b, divmod(a, b), round(a / b), int(a / b)
    return quotients, a >> 1, a**2, pow(a, b * b, 11), a.bit_length(), math.gcd(a, b)


@corpus.each
def test_agrees_with_python(f, calls, options):
    agree_at_every_stage(f, *calls, **options)


def test_an_exception_in_a_branch_is_raised_only_if_it_runs():
    def f(k):
        if k == 1:
            return {}["missing"]
        if k == 2:
            raise LookupError(f"bad {k:03d} in {{braces}}")
        assert k != 3, "three"
        return k

    compiled = behaves_alike(f, (0,), (1,), (2,), (3,), (4,))
    with pytest.raises(LookupError, match=r"^bad 002 in \{braces\}$"):
        compiled(2)
    assert compiled.stats.compiles == 1


def test_a_variable_that_a_loop_may_not_set():
    def f(n):
        for i in range(n):
            last = np.ones(i + 1)
        return last

    behaves_alike(f, (3,), (0,), (1,))


def test_a_conflict_matters_only_if_the_variable_is_read():
    def f(x, reads):
        if x.sum() > 0:
            result = x
        else:
            result = lambda: x  # noqa: E731
        return (result() if callable(result) else result) if reads else 0

    agree(f, (rand(3), False), static_argnums=1)
    with pytest.warns(qiln.PerformanceWarning):
        same(qiln.jit(f, static_argnums=1)(-np.ones(3), True), -np.ones(3))


@pytest.mark.parametrize(
    "body",
    [
        "found = []\nfor v in x:\n  if v > 0:\n    found.append('a')\nreturn found",
        "found = set()\nif x[0] > 0:\n  found.add(1)\nreturn found",
        "seen = {}\nif x[0] > 0:\n  seen['k'] = 1\nreturn seen",
        "items = iter([1, 2])\nwhile x[0] > 0:\n  x -= next(items)\nreturn list(items)",
        "a = b = [1]\nif x[0] > 0:\n  a = [2]\na[0] = 5\nreturn b",
        "return {'a': 1, '': 2}['a' * int(x[0])]",
        "np.random.seed(3)\nreturn x + np.random.rand()",
        "import random\nrandom.seed(3)\nreturn x * sum(map(random.gauss, [0], [1]))",
        "import statistics\nreturn statistics.NormalDist(x[0]).samples(1, seed=3)",
        "try:\n  x[9]\nexcept IndexError:\n  return 1",
        "found = []\nfor v in x:\n  found = (found, v) if v > 0 else [found]\nreturn found",
    ],
)
def test_what_has_no_native_form_runs_in_python(body):
    f = define("def f(x):\n" + "".join(f" {line}\n" for line in body.splitlines()))
    agree_in_python(f, (np.array([1.5, -1, 2]),), (np.array([-1.5, 1, 2]),))


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
def test_clocks_files_and_closures_are_never_frozen():
    clock = qiln.jit(lambda: time.perf_counter())
    assert clock() < clock()
    behaves_alike(lambda x: open("no such file"), (1,))  # noqa: SIM115
    assert qiln.jit(lambda x: lambda: x)(3)() == 3


def test_a_long_run_of_early_returns():
    lines = [f" y = x + {k}\n if y == 0: return {k}" for k in range(150)]
    behaves_alike(
        define("\n".join(["def f(x):", *lines, " return y"])), (0,), (-149,), (-70,), (5,)
    )


def test_deep_nests_are_not_traced_exponentially_often():
    depth, traces = 8, []
    lines = [f"{' ' * (k + 1)}for i{k} in range(n):" for k in range(depth)]
    body = f"{' ' * (depth + 1)}total += x[i0] * tick(); x = x * 0.5"
    f = define("\n".join(["def f(x, n, tick):", " total = 0", *lines, body, " return total"]))

    class Tick(qiln.trace.calls.protocols.Interpreted):
        __module__ = "builtins"

        def __call__(self):
            traces.append(1)
            return 1.0

    result = qiln.jit(f)(rand(2), 2, Tick())
    assert len(traces) <= 3 * depth
    same(result, f(rand(2), 2, lambda: 1.0))


def test_without_autograph_loops_unroll_and_run_time_conditions_are_refused():
    def f(x):
        for _ in range(3):
            x = x * 2
        return x

    agree(f, (rand(3),), (rand(4),), autograph=False)
    program = qiln.capture(f, autograph=False)(rand(3))
    assert not any(isinstance(node.op, ops.Loop) for node in program.body.walk())
    with pytest.raises(qiln.CompileError, match="autograph is off"):
        qiln.jit(lambda x: 1 if x > 0 else 2, autograph=False)(1.0)


def test_the_function_in_a_loop_header_is_evaluated_once():
    def f(n):
        makers, order = [range, range], [0, 1, 0]
        for k in makers[order.pop()](2):
            n += k
        return n, order

    agree(f, (1,))


def test_a_sequence_pattern_takes_any_sequence_but_text():
    def size(subject):
        match subject:
            case [_, _]:
                return 2
        return -1

    agree(lambda n: [size(s) for s in (deque([n, 2]), (n, n), "ab", np.ones(2), n)], (1,))


def test_is_does_not_guess_which_view_a_path_took():
    def f(x, drop):
        y = x[1:] if drop else x
        return y is x

    agree_in_python(f, (rand(3), False), (rand(3), True))
