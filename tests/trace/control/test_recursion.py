"""Functions that call themselves at run time."""

import numpy as np
import pytest
from oracle import Corpus, agree, behaves_alike, rand

import qiln

corpus = Corpus()


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@corpus.add((1,), (12,))
def recursion(n):
    return fibonacci(n), fibonacci(16)


def is_even(n):
    return n == 0 or is_odd(n - 1)


def is_odd(n):
    return n != 0 and is_even(n - 1)


def ackermann(m, n):
    if m == 0:
        return n + 1
    return ackermann(m - 1, 1 if n == 0 else ackermann(m, n - 1))


@corpus.add((0,), (3,), (4,))
def mutual_and_nested(n):
    return is_even(n), ackermann(2, n)


@corpus.add((rand(9),), (rand(30),))
def quicksort(a):
    if len(a) > 1:
        end = 0
        for i in range(len(a)):
            if a[i] <= a[-1]:
                a[i], a[end] = a[end], a[i]
                end += 1
        quicksort(a[: end - 1])
        quicksort(a[end:])


@corpus.add((rand(9),), (rand(30),))
def returns_new_arrays(a):
    if len(a) <= 1:
        return a
    rest = a[1:]
    return np.concatenate(
        [returns_new_arrays(rest[rest < a[0]]), a[:1], returns_new_arrays(rest[rest >= a[0]])]
    )


@corpus.add((rand(4, 5) > -0.5,), (rand(6, 7) > 0,))
def flood_fill_writes_outside_itself(grid):
    calls, path = 0, []

    def fill(i, j):
        nonlocal calls
        calls += 1
        if 0 <= i < grid.shape[0] and 0 <= j < grid.shape[1] and grid[i, j]:
            grid[i, j] = False
            path.append((i, j))
            for di, dj in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                fill(i + di, j + dj)

    fill(0, 0)
    return calls, path


def simpson(f, a, b, tolerance):
    middle = (a + b) / 2
    coarse, fine = (b - a) * f(middle), (b - a) * (f(a) + 4 * f(middle) + f(b)) / 6
    if abs(coarse - fine) < tolerance:
        return fine, 1
    (left, m), (right, n) = (
        simpson(f, a, middle, tolerance / 2),
        simpson(f, middle, b, tolerance / 2),
    )
    return left + right, m + n


@corpus.add((2.0,), (3.5,))
def adaptive_integration(k):
    return simpson(lambda x: np.sin(k * x), 0, 1, 1e-3)


@corpus.add((rand(3),), (-rand(4),))
def recursion_over_a_fixed_tree(x):
    def walk(tree):
        if not isinstance(tree, tuple):
            return x * tree
        return walk(tree[0]) if x[0] > 0 else walk(tree[0]) - walk(tree[1])

    return walk(((1, (2, 3)), 4))


@corpus.add((np.arange(9), 4), (np.arange(20), 30))
def the_first_call_fills_in_a_default(a, wanted, low=0, high=None):
    if high is None:
        high = len(a)
    if low == high:
        return low
    middle = (low + high) // 2
    low, high = (middle + 1, high) if a[middle] < wanted else (low, middle)
    return the_first_call_fills_in_a_default(a, wanted, low, high)


@corpus.each
def test_agrees_with_python(f, calls, options):
    agree(f, *calls, **options)
    program = qiln.capture(f)(*calls[0])
    behaves_alike(f, *calls, compile=lambda f: lambda *args: qiln.evaluate(program, *args))


def test_errors_pass_through_all_the_calls():
    def f(x, i):
        kept = x * 2
        return x[i] if i > 5 else f(x, i + 2) + kept[0]

    behaves_alike(f, (rand(7), 0), (rand(7), 1), (rand(9), 1))


def test_endless_recursion_is_a_recursion_error():
    def f(n):
        return 0 if n == 0 else f(n - 1)

    compiled = qiln.jit(f)
    with pytest.raises(RecursionError):
        compiled(-1)
    assert compiled(5000) == 0
