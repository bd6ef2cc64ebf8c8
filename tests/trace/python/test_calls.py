"""A call that is not known to be pure runs on each call and iteration, on the path taken."""

import bisect
import collections
import functools
import io
import logging
import os
import queue
import random
import tempfile
import time
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
from oracle import rand
from scenarios import Thing, X, around, scenario
from scipy import stats
from scipy.cluster.hierarchy import DisjointSet
from tqdm import tqdm, trange

import qiln


@scenario(compiles=1)
def test_a_distribution_draws_afresh(jit):
    def f(n):
        d = stats.multivariate_normal([0, 0], np.eye(2), seed=1)
        out = np.empty((n, 2))
        for i in range(n):
            out[i] = d.rvs()
        return out

    return jit(f)(5)


@scenario(compiles=1)
def test_an_ode_stepper_advances(jit):
    def f(n):
        r = (
            scipy.integrate.ode(lambda t, y: -y)
            .set_integrator("dopri5")
            .set_initial_value([1.0], 0)
        )
        out = np.empty(n)
        for i in range(n):
            out[i] = r.integrate(r.t + 0.5)[0]
        return out

    return jit(f)(5)


@scenario(compiles=1)
def test_an_object_changes_only_in_the_branch_taken(jit):
    def f(P):
        groups = DisjointSet(range(len(P)))
        for i in range(len(P)):
            for j in range(i):
                if np.linalg.norm(P[i] - P[j]) < 1:
                    groups.merge(i, j)
        return groups.n_subsets

    return jit(f)(np.array([[0, 0], [0.1, 0], [5, 5], [9, 9]]))


@scenario
def test_an_object_changes_in_each_iteration(jit):
    def f(n):
        q = queue.SimpleQueue()
        for _ in range(n):
            q.put(1)
        return q.qsize()

    return jit(f)(7)


@scenario
def test_a_random_state_moves_on(jit):
    state = np.random.RandomState(0)
    f = jit(lambda: stats.norm.rvs(random_state=state))
    return f(), f()


@scenario
def test_a_file_is_read_each_time(jit, tmp_path):
    path = tmp_path / "gain.txt"
    path.write_text("2")
    return around(jit(lambda: float(path.read_text())), lambda: path.write_text("5"))


@scenario
def test_a_result_is_fresh_each_time(jit):
    f = jit(lambda: np.poly1d([1.0, 2.0]))
    f().coeffs[0] = 9
    return f().coeffs


def test_a_warning_fires_when_its_branch_runs():
    def f(x):
        if x.max() > 1:
            warnings.warn("CFL violated", stacklevel=1)
        return x

    def counts(g):
        out = []
        for v in (0.1, 5.0):
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                g(np.array([v]))
            out.append(len(seen))
        return out

    assert counts(qiln.jit(f)) == counts(f)


def test_a_log_line():
    def lines(wrap):
        text, log = io.StringIO(), logging.Logger("sim")
        log.addHandler(logging.StreamHandler(text))

        def f(x):
            log.warning("residual %g", x.sum())
            return x

        wrap(f)(X)
        return text.getvalue()

    assert lines(qiln.jit) == lines(lambda f: f)


@scenario(compiles=1)
def test_a_long_loop_with_a_progress_bar(jit):

    def f(x, n):
        for _ in tqdm(range(n), disable=True):
            x = x + 1
        return x

    return jit(f)(0.0, 25_000)


@scenario(compiles=1)
def test_progress_bars(jit):
    s = io.StringIO()

    @jit
    def f(x, n):
        x = x.copy()
        bar = tqdm(range(n), file=s)
        for i in bar:
            x[i % 4] += i
            bar.set_description(f"{x[0]}")
        for row in tqdm(x, disable=True):
            x[0] += row
        for j in trange(n, disable=True):
            x[1] += j
        return x, bar.n

    return f(X, 5), f(X, 50)


@scenario(compiles=1)
def test_a_progress_bar_gives_python_the_items(jit):
    @jit
    def f(x, n):
        x, total = x.copy(), 0.0
        with tqdm(range(5, n), disable=True) as bar:
            for i in bar:
                total += i
        for a, b in zip(tqdm(x, disable=True), x, strict=True):
            x[-1] += 1.0
            total += a * b
        return total, sum(tqdm(x, disable=True))

    return f(X, 9)


def test_a_progress_bar_leaves_a_list_run_time():
    def f(x, n):
        items, total = [], 0.0
        for _ in range(2):
            for i in range(n):
                items.append(x * i)
            for item in tqdm(items, disable=True):
                total += item * item
        return total

    compiled, slope = qiln.jit(f), qiln.jit(qiln.grad(f))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", qiln.PerformanceWarning)
        for n in (3, 0, 1000):
            assert compiled(0.5, n) == f(0.5, n)
            # A derivative could not pass through a list that Python holds.
            assert slope(0.5, n) == 4 * f(0.5, n)
    assert compiled.stats.compiles == slope.stats.compiles == 1


@scenario
def test_a_progress_bar_follows_a_list_that_grows(jit):
    def f(n):
        items = []
        for i in range(n):
            items.append(i)
        for item in tqdm(items, disable=True):
            if item > 0:
                items.append(item - 2)
        return items

    return jit(f)(5)


@scenario(compiles=1)
def test_vectorize(jit):
    def f(x):
        return np.vectorize(lambda v: v if v > 1 else 0.0)(x)

    return jit(f)(X)


@scenario(compiles=1)
def test_a_column_of_a_data_frame(jit):

    def f(df):
        return df["m"].to_numpy().sum()

    return jit(f)(pd.DataFrame({"m": X}))


@scenario(compiles=1)
def test_a_data_frame_is_changed_and_iterated_over(jit):
    @jit
    def f(df, k):
        df["z"] = df["m"] * k
        s = 0.0
        for _, row in df.iterrows():
            s += row["z"]
        return s, len(df), df.z.mean(), np.sum(df.m)

    return f(pd.DataFrame({"m": X}), 2.0), f(pd.DataFrame({"m": X[:2]}), 3.0)


@scenario(compiles=1)
def test_a_masked_array(jit):
    f = jit(lambda m, x: (m + x).sum() * 2)
    return f(np.ma.array(X, mask=[0, 1, 0, 0]), X)


@scenario(compiles=2)
def test_a_dtype_with_no_native_form(jit):
    f = jit(lambda a: np.sin(a) + 1)
    return f(np.int8([1, 2])), f(np.float16([1, 2]))


@scenario(compiles=1)
def test_the_global_generators(jit):
    np.random.seed(0)
    random.seed(0)
    f = jit(lambda n: (np.random.rand(n), [random.random() for _ in range(n)]))
    return f(2), f(3)


@scenario(compiles=1)
def test_draws_of_every_kind(jit):
    np.random.seed(0)
    random.seed(0)
    g = np.random.default_rng(0)
    mt = np.random.Generator(np.random.MT19937(0))

    @jit
    def f(n, x):
        a = np.random.randn(n, 2)
        k = np.random.randint(0, n)
        b = g.poisson(x)
        c = g.choice(x)
        d = mt.random(n)
        return (
            a * 2,
            k,
            b,
            c,
            d,
            random.gauss(0, x[0]),
            random.randint(0, n),
            g.permutation(n),
            g.choice(["a", "b"]),
            random.choice([1, 2.0]),
            g.choice(n, p=np.ones(n) / n),
            np.random.normal(),
            np.random.rand(),
            np.random.choice(x, 2, replace=False),
        )

    return f(3, X), f(5, X[:3])


@scenario(compiles=1)
def test_native_draws_between_pythons(jit):
    rng = np.random.default_rng(0)

    @jit
    def f(rng, x):
        a = rng.random()
        rng.shuffle(x)
        b = rng.gamma(2.0, size=2)
        return a, b, rng.normal(size=2), x[0]

    x = X.copy()
    return f(rng, x), f(rng, x), x, rng.random()


@scenario(compiles=1)
def test_a_clock(jit):
    @jit
    def f(x):
        t = time.perf_counter()
        while time.perf_counter() - t < 0.01:
            x = np.cos(x)
        return time.perf_counter() - t >= 0.01

    return f(X)


@scenario(compiles=1)
def test_the_environment(jit):
    f = jit(lambda x: x * float(os.environ.get("QQ", "1")))
    a = f(1.0)
    os.environ["QQ"] = "3"
    b = f(1.0)
    del os.environ["QQ"]
    return a, b


@scenario(compiles=1)
def test_a_solver_calls_a_closure_that_counts(jit):
    @jit
    def f(a):
        calls = 0

        def g(x):
            nonlocal calls
            calls += 1
            return x * x - a

        r = scipy.optimize.brentq(g, 0, 10)
        return r, calls

    return f(2.0), f(3.0)


@scenario(compiles=1)
def test_a_solver_in_a_loop(jit):
    @jit
    def f(y0, k):
        A = np.array([[0, 1], [-k, 0]])
        out = np.empty((3, 2))
        for i in range(3):
            sol = scipy.integrate.solve_ivp(lambda t, y: A @ y * i, (0, 1), y0)
            out[i] = sol.y[:, -1]
        return out

    return f(np.ones(2), 1.0), f(np.ones(2), 2.0)


@scenario(compiles=1)
def test_a_librarys_exception_reaches_the_caller(jit):
    f = jit(lambda a: scipy.optimize.brentq(lambda x: x * x + a, 0, 1))
    try:
        f(1.0)
    except ValueError as e:
        return str(e), f(-0.25)


@scenario(compiles=1)
def test_a_library_writes_to_an_array(jit):
    @jit
    def f(x):
        out = np.zeros((2, 4))
        y = x * 2
        scipy.ndimage.uniform_filter1d(y, 2, output=out[1])
        np.random.default_rng(0).random(out=y)
        return out.sum(axis=0), y

    return f(X)


@scenario(compiles=1)
def test_a_library_that_keeps_an_array_sees_later_writes(jit):
    def f(x):
        box, y = queue.SimpleQueue(), 2 * x
        box.put(y)
        y[0] = -1
        return box.get()

    return jit(f)(X)


@scenario(compiles=1)
def test_an_object_lives_as_long_as_its_variable(jit):
    @jit
    def f(x):
        d = tempfile.TemporaryDirectory()
        p = os.path.join(d.name, "a.npy")
        np.save(p, x)
        return np.load(p)

    return f(X)


@scenario(compiles=1)
def test_calls_in_a_recursion(jit):
    out = io.StringIO()

    @jit
    def f(n):
        def rec(k):
            if k <= 1:
                return 1
            out.write(f"{k} ")
            return rec(k - 1) + rec(k - 2)

        return rec(n)

    return f(4), f(6), out.getvalue()


@scenario(compiles=1)
def test_memoised_recursions(jit):
    @functools.cache
    def fib(n):
        return n if n < 2 else fib(n - 1) + fib(n - 2)

    memo = {}

    def fib2(n):
        if n not in memo:
            memo[n] = n if n < 2 else fib2(n - 1) + fib2(n - 2)
        return memo[n]

    f = jit(lambda n: fib(n) + fib2(n))
    return f(10), f(12), memo


@scenario(compiles=1)
def test_calls_in_a_prange_keep_their_order(jit):
    q = collections.deque()

    @jit
    def f(x):
        for i in qiln.prange(len(x)):
            q.append(x[i])

    f(X)
    return list(q)


def test_it_is_named_once_and_the_rest_stays_native():
    inbox = queue.SimpleQueue()

    @qiln.jit
    def f(x, steps):
        for _ in range(steps):
            x = np.sin(x) + 1
            inbox.put(x.sum())
        return x

    with pytest.warns(qiln.PerformanceWarning, match="put") as seen:
        f(rand(4), 3)
        f(rand(9), 5)
    assert (len(seen), inbox.qsize(), f.stats.compiles) == (1, 8, 1)
    assert "fused" in f.explain() and "SimpleQueue.put is sent to Python" in f.explain()


@scenario(compiles=1)
def test_a_snapshot(jit, tmp_path):
    path = str(tmp_path / "u.npy")
    jit(lambda x: np.save(path, 2 * x))(X)
    return np.load(path)


@scenario(compiles=1)
def test_quad_compiles_once(jit):
    f = jit(lambda a: scipy.integrate.quad(lambda x: np.exp(-a * x * x), 0, 1)[0])
    return f(1.0), f(1.5), f(2.0)


def test_waiting_for_an_event_or_a_flag(script):
    script("""
        import threading, types, numpy as np, qiln
        stop, flags = threading.Event(), types.SimpleNamespace(stop=False)
        @qiln.jit
        def work(x):
            while not stop.is_set():
                x = np.cos(x)
            while not flags.stop:
                x = np.cos(x)
        work.compile(1.0)
        threading.Timer(0.1, stop.set).start()
        threading.Timer(0.3, setattr, (flags, "stop", True)).start()
        work(1.0)
    """)


def test_a_warning_and_a_log_record_show_the_users_line(caplog):
    @qiln.jit
    def f():
        warnings.warn("here", stacklevel=1)
        logging.getLogger("sim").warning("here")

    with pytest.warns(UserWarning) as seen:
        f()
    (warning,), (record,) = [each for each in seen if str(each.message) == "here"], caplog.records
    line = f.__wrapped__.__code__.co_firstlineno + 2
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert (record.pathname, record.lineno, record.funcName) == (__file__, line + 1, "f")


@scenario
def test_text_stays_text_in_generated_code(jit):
    return jit(lambda d: collections.OrderedDict(**{"a'); raise #\n": d}).popitem())(1.0)


def test_the_objects_of_a_loop_are_freed_as_it_goes():
    class Counted:
        alive = most = 0

        def __init__(self):
            Counted.alive += 1
            Counted.most = max(Counted.most, Counted.alive)

        def __del__(self):
            Counted.alive -= 1

    def f(n):
        for _ in range(n):
            last = Counted()
        return last is None

    assert qiln.jit(f)(1000) is False
    assert (Counted.alive, Counted.most <= 2) == (0, True)


@scenario(compiles=1)
def test_a_nested_function_keeps_its_attributes_and_its_identity(jit):
    @jit
    def f(start):
        def event(t, y):
            return y[0] - 0.2

        event.terminal, known = True, weakref.WeakSet()
        known.add(event)
        end = scipy.integrate.solve_ivp(lambda t, y: -y, (0, 5), start, events=event).t[-1]
        return end, event in known

    return f(X)


@scenario(compiles=1)
def test_a_view_of_a_captured_array_stays_one(jit):
    box, log = Thing(np.arange(3.0)), []
    whole = jit(lambda: log.append(box.k[:2]) or box.k[:])()
    box.k[0] = 5
    return log, whole, whole is box.k


@scenario(compiles=1)
def test_a_function_from_a_queue_may_change_anything(jit):
    jobs, box, numbers, buffer = collections.deque(), Thing(1), [1], np.zeros(2)

    def meddle():
        box.k, numbers[0], buffer[0] = "text", 2.5, 3

    def f():
        for job in jobs:
            job()
        return box.k, numbers[0], buffer.sum()

    return around(jit(f), lambda: jobs.append(meddle))


@scenario(compiles=1)
def test_a_query_that_names_a_local_variable(jit):
    table = pd.DataFrame({"a": [1, 2, 3, 4]})

    @jit
    def f(k):
        limit = k * 2
        return len(table.query("a > @limit")), limit

    return f(1), f(0)


@scenario
def test_an_unrolled_enumerate_beside_an_iterator(jit):
    @jit
    def f(n):
        items, m = iter(range(n + 2)), None
        for _ in enumerate(range(n)):
            m = m is None
        return m, next(items)

    return f(2), f(3)


@scenario(compiles=1)
def test_a_warning_names_the_line_that_its_stacklevel_asks_for(jit):
    def check(level):
        warnings.warn("odd", stacklevel=level)

    @jit
    def f():
        check(1)
        check(2)
        check(3)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            f()
    return [(each.filename, each.lineno) for each in seen]


@scenario(compiles=1)
def test_a_logger_in_a_loop_sees_each_state(jit):
    log, stream = logging.Logger("quiet"), io.StringIO()
    log.addHandler(logging.StreamHandler(stream))

    @jit
    def f(n):
        u, history = np.zeros(n), []
        for i in range(n):
            u[i] += i
            history.append(i / 2)
            log.info("%s %s", u, history)
        return u, history

    return f(2), f(3), stream.getvalue()


@scenario(compiles=1)
def test_results_of_python_collected_in_a_list(jit):
    @jit
    def f(x):
        k, out = 1.0, []
        g = lambda t: t * k  # noqa: E731
        for k in x:
            out.append(scipy.integrate.quad(g, 0, 1)[0])
        return out

    return f(X[:2]), f(X[:3]), f(X)


@scenario
def test_the_seed_of_a_generator_reaches_those_that_it_spawns(jit):
    f = jit(lambda seed: [each.random() for each in np.random.default_rng(seed).spawn(2)])
    return f(1), f(2), jit(lambda: np.random.default_rng([3, 4]).spawn(1)[0].random())()


@scenario
def test_a_library_overwrites_an_array_in_fortran_order(jit):
    @jit
    def f(x):
        a, b = np.zeros((4, 4), order="F"), np.asfortranarray(np.outer(x, x) + np.eye(4))
        scipy.linalg.blas.dger(1.0, x, x[::-1], a=a, overwrite_a=1)
        scipy.linalg.lu_factor(b, overwrite_a=True)
        return a, b

    return f(X)


@scenario
def test_an_array_whose_shape_is_changed_in_place(jit):
    def folded(x):
        y = x * 2
        y.shape = 2, -1
        return y.sum(1)

    def grown(x):
        y = x * 2
        y.resize(8, refcheck=False)
        return y + 1

    return jit(folded)(X), jit(grown)(X)


@scenario
def test_a_series_takes_over_an_update(jit):
    table = pd.DataFrame({"a": X})

    @jit
    def f(k):
        x = np.arange(4.0) * k
        x += table["a"]
        return type(x), list(x)

    return f(1), f(2)


@scenario
def test_calls_that_cannot_take_a_stand_in(jit):
    @jit
    def f(days):
        a = np.zeros(days)
        return np.timedelta64(days, "D"), id([a][0]) == id(a)

    return f(2), f(3)


@scenario(compiles=1)
def test_long_containers_compile_as_short_ones_do(jit):
    table, few = {i: i / 2 for i in range(30_000)}, {3 * i - 9: i / 2 for i in range(40)[::-1]}

    @jit
    def f(items, n):
        for i in range(n):
            items[i] += bisect.bisect(items, i + 0.5) + table[i] + few[3 * i - 9]
        return items[:n]

    with pytest.raises(KeyError):
        jit(lambda k: few[k])(-8)
    return f([float(i) for i in range(1000)], 30)


@scenario(compiles=33)
def test_a_name_that_is_new_in_each_call(jit):
    f = jit(lambda name, x: (name.upper(), x * len(name)))
    return [f(f"run {k}", 2.0) for k in range(50)]


@scenario(compiles=2)
def test_a_list_of_labels_stops_compiling_for_each_size(jit):
    @jit
    def f(x):
        labels = []
        for i, v in enumerate(x):
            labels.append(f"p{i}".upper() if v > 1 else None)
        return labels

    return [f(np.linspace(0, 2, n)) for n in range(2, 7)]
