"""`for_loop`, `while_loop`, `cond` and `switch`. The oracle is their own eager form."""

import warnings

import numpy as np
import pytest
from oracle import Corpus, agree_at_every_stage, rand, same

import qiln

corpus = Corpus()


@corpus.add((rand(4), 3), (rand(6), 0))
def loop_without_carries_writes_its_array(x, n):
    @qiln.for_loop(n)
    def loop(i):
        x[i] += i

    return loop()


@corpus.add((rand(3), 4), (rand(5), 1))
def nested_loops_carry_pytrees(x, n):
    @qiln.for_loop(0, n, 1)
    def outer(i, state):
        @qiln.while_loop(lambda k, _: k < i)
        def inner(k, a):
            return k + 1, a * x + k

        count, value = inner(0, state["value"])
        return {"value": value, "count": state["count"] + count}

    return outer({"value": x, "count": 0})


@corpus.add((rand(3), rand(3, seed=1), 3), (rand(5), rand(5, seed=1), 0))
def carries_that_grow_together_still_mix(x, y, n):
    @qiln.for_loop(0, n, 1, allow_array_resizing=True)
    def loop(_, a, b):
        return np.append(a * b, x), np.append(a - b, x)

    return loop(x, x * y)


@corpus.add((rand(3), -1), (rand(4), 0), (rand(5), 2))
def cond_as_a_function(x, k):
    pick = qiln.cond(
        k < 0, lambda v, by: v[:by], lambda v, by: v * by, elifs=[(k, lambda v, by: v[by:])]
    )
    return pick(x, by=2)


@corpus.add((rand(3), True), (rand(3), False))
def cond_without_otherwise(x, flag):
    @qiln.cond(flag)
    def clear():
        x[0] = 0

    return clear()


@corpus.add((0,), (1,), (2,), (-1,))
def switch_on_neighbouring_cases(k):
    choice = qiln.switch(k)(lambda: np.zeros(2))
    choice.branch(0)(lambda: np.ones(3))
    choice.branch(1)(lambda: np.arange(k + 3.0))
    return choice()


@corpus.add((rand(3),), (rand(4),))
def loop_that_indexes_a_list(x):
    return qiln.for_loop(0, 3, 1)(lambda i, a: a * [2, 3, 4][i])(x)


@corpus.add((rand(3), 5), (rand(4), 0))
def forms_defined_in_a_python_loop(x, n):
    for i in range(n):

        @qiln.cond(i % 2 == 0)
        def term():
            return x * i

        @term.otherwise
        def term():
            return -x

        @qiln.switch(i)
        def shift():
            return 1.0

        @shift.branch(2)
        def shift():
            return 0.5 * i

        @qiln.for_loop(0, i, 1)
        def repeat(j, a):
            return a * 0.5 + j + shift()

        @qiln.while_loop(lambda k, _: k < 2)
        def twice(k, a):
            return k + 1, repeat(a)

        x = twice(0, term())[1]
    return x


@corpus.each
def test_agrees_with_the_eager_form(f, calls, options):
    agree_at_every_stage(f, *calls, **options)


def test_forms_made_outside_read_what_they_hold_at_each_call():
    class Gain:
        factor = np.ones(2)

        def __call__(self, *args):
            return args[-1] * self.factor

    gain, flag, index = Gain(), np.array(True), np.array(0)
    forms = [
        qiln.for_loop(0, 2, 1)(gain.__call__),
        qiln.while_loop(lambda a: a[0] < 9)(lambda a: gain(a) + 1),
        qiln.cond(flag, gain, np.negative),
        qiln.switch(index)(np.negative).branch(1)(gain),
    ]

    def f(x):
        return [form(x) for form in forms]

    compiled = qiln.jit(f)
    for k in range(3):
        with warnings.catch_warnings(action="error"):
            same(compiled(np.ones(2)), f(np.ones(2)))
        gain.factor, flag[...], index[...] = np.array([2.0, k]), k, k + 1


def test_eager_forms_are_plain_python():
    assert qiln.for_loop(1, 8, 3)(lambda i, seen: [*seen, i])([]) == [1, 4, 7]
    assert qiln.while_loop(lambda a, b: a < 20)(lambda a, b: (a + b, a))(1, 0) == (21, 13)
    assert qiln.cond(False, lambda: "a", lambda: "b", (True, lambda: "c"))() == "c"
    assert qiln.switch(5)(lambda: "default").branch(5)(lambda: "five")() == "five"


def test_a_preserving_loop_checks_at_run_time_what_it_cannot_prove():
    f = qiln.jit(lambda x, y: qiln.for_loop(0, 2, 1)(lambda _, a: y * 2)(x))
    same(f(rand(3), np.ones(3)), np.full(3, 2.0))
    with pytest.raises(ValueError, match=r"from 3 to 4.*allow_array_resizing"):
        f(rand(3), rand(4))


@pytest.mark.parametrize("body", [lambda a: np.append(a, a), lambda a: a[1:], lambda a: a[a > 0]])
def test_a_preserving_while_loop_refuses_to_resize(body):
    f = qiln.jit(lambda x: qiln.while_loop(lambda a: len(a) == 3)(body)(x))
    with pytest.raises(qiln.CompileError, match="allow_array_resizing"):
        f(rand(3))


def test_branches_of_different_rank():
    f = qiln.jit(lambda x: qiln.cond(x[0] > 0, lambda: x, lambda: x[0])())
    assert (f(np.ones(2)).tolist(), f(-np.ones(2)).tolist()) == ([1, 1], -1)


def test_a_body_must_return_its_carries():
    f = qiln.jit(lambda n: qiln.for_loop(0, n, 1)(lambda i, a, b: a)(1, 2))
    with pytest.raises(TypeError, match="2 carries"):
        f(3)
