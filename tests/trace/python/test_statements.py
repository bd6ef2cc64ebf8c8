"""Statements that have no native form run in Python, at their place."""

import collections
import contextlib
import itertools
import threading

import numpy as np
import pytest
from oracle import same
from scenarios import X, scenario

import qiln
from qiln.trace.core import rules


@scenario(compiles=1)
def test_try_with_break_continue_and_finally(jit):
    @jit
    def f(x, n):
        total = 0.0
        for i in range(n):
            try:
                v = x[i]
            except IndexError:
                break
            else:
                if v > 1.2:
                    continue
            finally:
                total += 1
            total += v
        return total

    return f(X, 2), f(X, 10)


@scenario(compiles=1)
def test_a_return_from_try(jit):
    @jit
    def f(x, k):
        y = x * 2
        try:
            return y[k]
        except IndexError as e:
            msg = str(e)
        y[0] = 5
        return y, msg

    return f(X, 2), f(X, 10)


@scenario(compiles=1)
def test_with_sees_and_writes_arrays(jit):
    lock = threading.Lock()
    acc = np.zeros(4)

    @jit
    def f(x):
        y = np.sin(x)
        with lock:
            acc[:] += y
        return acc.sum() + y.sum()

    return f(X), f(X), acc


@scenario(compiles=1)
def test_a_context_manager_of_the_users(jit):
    @contextlib.contextmanager
    def timer(log):
        log.append("in")
        yield 3
        log.append("out")

    log = []

    @jit
    def f(x):
        with timer(log) as k:
            y = x * k
        return y + 1

    return f(X), f(X), log


@scenario(compiles=1)
def test_errstate_that_raises(jit):
    @jit
    def f(x):
        with np.errstate(divide="raise"):
            return 1 / x

    try:
        f(np.zeros(2))
    except FloatingPointError:
        return f(X)


@scenario(compiles=1)
def test_a_generator_function(jit):
    def gen(n):
        for i in range(n):
            yield i * i

    @jit
    def f(x, n):
        s = 0.0
        for k, v in enumerate(gen(n)):
            s += x[k % 4] * float(v)
            if s > 100:
                break
        return s, list(gen(3)), sum(gen(n))

    return f(X, 3), f(X, 30)


@scenario(compiles=1)
def test_a_compiled_generator(jit):
    @jit
    def f(n):
        yield from range(n)

    return list(f(3))


@scenario(compiles=1)
def test_a_generator_that_is_sent_values(jit):
    @jit
    def f(x):
        def run():
            t = 0
            while True:
                t += yield t

        g = run()
        next(g)
        for v in x:
            last = g.send(v)
        return last

    return f(X)


@scenario(compiles=1)
def test_a_generator_expression_stays_lazy(jit):
    @jit
    def f(x):
        g = (v * k for v in x for k in (1, 2))
        s = 0
        for v in g:
            s += v
            if s > 2:
                break
        return s, list(g)

    return f(X)


@scenario(compiles=1)
def test_an_iterator_goes_on_after_a_break(jit):
    def f(x):
        rest = iter(x)
        for v in rest:
            if v > 1:
                break
        return next(rest, -1.0)

    return jit(f)(np.arange(6.0))


@scenario(compiles=1)
def test_map_stops_at_a_break(jit):
    def f(x):
        def bump(i):
            x[i] += 1
            return x[i]

        for v in map(bump, range(3)):
            if v > 0:
                break
        return x

    return jit(f)(np.zeros(3))


@scenario(compiles=1)
def test_an_iterator_from_outside(jit):
    it = iter(range(10))

    @jit
    def f(k):
        for v in it:
            if v >= k:
                break
        return v

    return f(2), f(1), next(it)


@scenario(compiles=1)
def test_an_iterator_of_the_users(jit):
    class It:
        def __init__(s, n):
            s.n = n

        def __iter__(s):
            return s

        def __next__(s):
            if s.n == 0:
                raise StopIteration
            s.n -= 1
            return s.n

    it = It(5)
    f = jit(lambda n: sum(v for v in It(n)) + next(it))
    return f(3), f(4), it.n


@scenario(compiles=1)
def test_an_endless_iterator(jit):
    @jit
    def f(x):
        for i in itertools.count():
            x = x * 2
            if x > 100:
                return i

    return f(1.0), f(0.001)


@scenario(compiles=1)
def test_a_dict_that_grows(jit):
    @jit
    def f(a):
        d = {}
        for v in a:
            d[v] = d.get(v, 0) + 1
        return d

    return f(np.array([1, 2, 1])), f(np.array([3, 3, 3, 4]))


@scenario(compiles=1)
def test_a_set_that_grows(jit):
    @jit
    def f(a):
        seen = set()
        out = []
        for v in a:
            if v not in seen:
                seen.add(v)
                out.append(v)
        return out, len(seen)

    return f(np.array([1, 2, 1])), f(np.array([3, 3, 3, 4]))


@scenario(compiles=1)
def test_defaultdict_and_counter(jit):
    @jit
    def f(a):
        d = collections.defaultdict(list)
        c = collections.Counter()
        for i, v in enumerate(a):
            d[int(v)].append(i)
            c[int(v)] += 1
        return dict(d), c.most_common(1)

    return f(np.array([1, 2, 1])), f(np.array([3, 3, 3, 4]))


@scenario(compiles=1)
def test_a_list_of_objects_that_grows(jit):
    class T:
        def __init__(s, k):
            s.k = k

    @jit
    def f(x):
        ts = []
        for v in x:
            if v > 1:
                ts.append(T(v))
        for t in ts:
            t.k += 1
        return [t.k for t in ts]

    return f(X), f(X * 2)


@scenario(compiles=1)
def test_a_list_holds_the_array_itself(jit):
    @jit
    def f(x, n):
        h = []
        u = x.copy()
        for i in range(n):
            h.append(u)
            u[0] += 1
        return h

    return f(X, 3)


@scenario(compiles=1)
def test_text_that_grows(jit):
    @jit
    def f(x):
        s = ""
        for v in x:
            if v > 1:
                s += f"{v:.1f},"
        return s.upper(), len(s)

    return f(X), f(X * 2)


@scenario(compiles=2)
def test_a_loop_too_long_to_unroll(jit):
    @jit
    def f(n):
        out = []
        for i in range(n):
            out.append(str(i) + "a")
        return out[-1], len(out)

    return f(3), f(30000), f(5000)


@scenario(compiles=1)
def test_a_class_statement(jit):
    @jit
    def f(x):
        class A:
            k = 2

            def m(self):
                return x * self.k

        return A().m() + 1

    return f(X)


@scenario(compiles=3)
def test_patterns_on_mappings_and_with_stars(jit):
    @jit
    def f(d, x):
        match d:
            case {"k": k}:
                return x * k
            case [a, *rest]:
                return a, rest
        return None

    return f({"k": 2}, X), f([1, 2, 3], X), f(3, X)


@scenario(compiles=1)
def test_eval_sees_the_variables(jit):
    @jit
    def f(x):
        y = x + 1  # noqa: F841
        return eval("y * 2")

    return f(X)


@scenario(compiles=1)
def test_raise_from(jit):
    @jit
    def f(x):
        if x > 0:
            raise KeyError(x) from ValueError("a")
        return x

    try:
        f(1)
    except KeyError as e:
        return repr(e), repr(e.__cause__), f(-1)


@scenario(compiles=1)
def test_a_closure_is_returned(jit):
    @jit
    def f(x):
        y = x * 2
        n = 0

        def g():
            nonlocal n
            n += 1
            return y.sum() * n

        return g

    g = f(X)
    return g(), g()


@scenario(compiles=1)
def test_an_exception_with_attributes(jit):
    class Bad(Exception):
        def __init__(s, step, u):
            super().__init__(f"at {step}")
            s.step = step
            s.u = u

    @jit
    def f(x):
        for i in range(len(x)):
            if x[i] > 1:
                raise Bad(i, x)

    try:
        f(X)
    except Bad as e:
        return str(e), e.step, e.u


def test_a_fault_of_the_compiler_never_passes_for_the_programs(monkeypatch):
    def faulty(x):
        return {}["missing"]

    def f(x, k):
        if k:
            x = np.flip(x)
        return x

    monkeypatch.setitem(rules._RULES, id(np.flip), rules.Rule(faulty))
    with pytest.warns(qiln.PerformanceWarning, match="compiling it raised KeyError"):
        same(qiln.jit(f)(X, 1), X[::-1])


def test_a_statement_in_a_circuit_is_refused():
    @qiln.qnode(qiln.device("default.qubit", wires=1))
    def circuit(x):
        with contextlib.nullcontext():
            qiln.RX(x, 0)
        return qiln.expval(qiln.Z(0))

    with pytest.raises(qiln.CompileError, match="cannot be compiled in a circuit"):
        circuit(1.0)


@scenario(compiles=1)
def test_an_unbound_variable_in_a_statement_of_pythons(jit):
    @jit
    def f(n):
        with contextlib.nullcontext():
            if n > 5:
                late = 1
            return late

    with pytest.raises(UnboundLocalError, match="'late'"):
        f(1)
    return f(6)


@scenario
def test_a_recursion_that_builds_a_tree(jit):
    def tree(x):
        return x.sum() if len(x) < 2 else {"l": tree(x[: len(x) // 2]), "r": tree(x[len(x) // 2 :])}

    return jit(tree)(X)


@scenario
def test_a_recursion_whose_end_depends_on_what_it_has_written(jit):
    @jit
    def orders(k):
        found = []

        def extend(path):
            if len(path) == k:
                found.append(tuple(path))
                return
            for i in range(k):
                if i not in path:
                    path.append(i)
                    extend(path)
                    path.pop()

        extend([])
        return found

    @jit
    def descend(x):
        depth = 0

        def down():
            nonlocal depth
            depth += 1
            if depth < 40:
                down()

        down()
        return x * depth

    return orders(2), orders(3), descend(2.0)


@scenario(compiles=1)
def test_an_unbound_variable_is_caught_by_its_own_class(jit):
    @jit
    def f(n):
        try:
            if n > 5:
                late = 1
            late += 1
        except UnboundLocalError:
            return "unbound"
        return late

    return f(1), f(6)
