"""Outside state is changed in place and in order, whatever else sees it."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import pickle
import queue
import threading
import time
import types
import warnings

import numpy as np
import pytest
import scipy.integrate
from scenarios import Thing, X, in_threads, scenario

import qiln


@scenario
def test_a_generator_keeps_its_progress_after_an_exception(jit):
    def draw(rng):
        if rng.random() > 0.5:
            raise ValueError("rejected")

    rng, f, accepted = np.random.default_rng(0), jit(draw), 0
    for _ in range(100):
        try:
            f(rng)
            accepted += 1
        except ValueError:
            pass
    return accepted


@scenario(compiles=1)
def test_attributes_keep_their_progress_after_an_exception(jit):
    class S:
        def __init__(s):
            s.n = 0
            s.u = np.zeros(2)

    s = S()

    @jit
    def f(s, x, k):
        for i in range(k):
            s.n += 1
            s.u = s.u + x[i]

    with pytest.raises(IndexError):
        f(s, X, 9)
    return s.n, s.u


@scenario
def test_writes_before_a_raise_that_always_runs(jit):
    class S:
        n = 0

    s = S()
    out = []

    @jit
    def f(x):
        s.n += 1
        out.append(1)
        raise ValueError("no")

    for _ in range(3):
        with pytest.raises(ValueError):
            f(X)
    return s.n, out


@scenario
def test_threads_share_a_generator(jit):
    rng, f, seen = np.random.default_rng(0), jit(lambda rng: rng.random(20_000)[0]), []
    f(rng)
    in_threads(lambda: seen.extend([f(rng) for _ in range(200)]))
    return len(set(seen))


@scenario
def test_threads_append_to_one_list(jit):
    results, x = [], np.ones(500_000)
    f = jit(lambda x: results.append(np.sin(x).sum()))
    in_threads(lambda: [f(x) for _ in range(4)])
    return len(results)


@scenario(compiles=2)
def test_threads_count_in_one_attribute(jit):
    ns = types.SimpleNamespace(n=0, t=0.0)
    q = queue.SimpleQueue()

    @jit
    def f(k):
        for i in range(k):
            ns.n += 1
            q.put(i)

    f(1)
    f(1)
    ts = [threading.Thread(target=f, args=(2000,)) for _ in range(3)]
    [t.start() for t in ts]
    [t.join() for t in ts]
    return q.qsize()


@scenario
def test_compiled_code_sees_a_callbacks_write(jit):
    rate = Thing(1.0)

    def decay():
        rate.k *= 0.5

    def f(n):
        total = 0.0
        for _ in range(n):
            total += rate.k
            qiln.debug.callback(decay)
        return total

    return jit(f)(4)


@scenario(compiles=2)
def test_a_callback_and_compiled_code_see_each_others_writes(jit):
    ns = types.SimpleNamespace(t=0.0)
    seen = []
    buf = np.zeros(3)

    def cb():
        seen.append((ns.t, buf.copy()))
        buf[2] += 1

    @jit
    def f(n):
        for i in range(n):
            ns.t += 0.5
            buf[0] = i + buf[2]
            qiln.debug.callback(cb)
        return buf.sum()

    return f(3), f(2), seen


@scenario(compiles=2)
def test_a_simulation_that_reports_through_a_method(jit):
    class Sim:
        def __init__(s):
            s.u = np.ones(4)
            s.t = 0.0
            s.out = io.StringIO()
            s.dt = 0.1

        def save(s):
            with contextlib.redirect_stdout(s.out):
                print(s.t, s.u.sum())

        def run(s, n):
            for i in range(n):
                s.u = s.u + s.dt * np.roll(s.u, 1)
                s.t += s.dt
                if i % 2:
                    s.save()

    s = Sim()
    f = jit(Sim.run)
    f(s, 4)
    f(s, 5)
    return s.u, s.t, len(s.out.getvalue().split())


@scenario(compiles=1)
def test_an_attribute_of_a_class(jit):
    class C:
        count = 0

        def __init__(self):
            C.count += 1

    @jit
    def f(n):
        for _ in range(n):
            C()
        return C.count

    return f(2), f(3)


@scenario(compiles=1)
def test_appending_does_not_compile_again(jit):
    log = []

    @jit
    def f(x):
        log.append(x.sum())
        log.append(x * 2)

    for _ in range(3):
        f(X)
    return log


@scenario(compiles=1)
def test_a_list_is_appended_to_and_read(jit):
    log = [1]

    @jit
    def f(x):
        log.append(x.sum())
        return len(log), log[-1]

    return [f(X) for _ in range(3)]


@scenario(compiles=1)
def test_appending_to_a_long_list(jit):
    log = list(range(200000))
    f = jit(lambda k: log.append(k))
    f(1)
    f(2)
    return log[-3:]


def test_threads_that_take_two_generators_in_either_order():
    f, pair = (
        qiln.jit(lambda a, b: a.random(1000)[0] + b.random()),
        list(map(np.random.default_rng, (1, 2))),
    )
    orders = itertools.cycle([1, -1])
    in_threads(lambda: [f(*pair[:: next(orders)]) for _ in range(200)])
    for generator, seed in zip(pair, (1, 2), strict=True):
        assert generator.bit_generator.lock.acquire(blocking=False)
        generator.bit_generator.lock.release()
        assert generator.random() in np.random.default_rng(seed).random(801_000)[800:]


@scenario(compiles=1)
def test_a_log_handler_of_the_users_changes_a_variable(jit):
    count, log = 1, logging.Logger("sim")

    class Counting(logging.Handler):
        def emit(self, record):
            nonlocal count
            count += 1

    log.addHandler(Counting())
    f = jit(lambda x: log.warning("step") or x * count)
    return f(1.0), f(1.0)


def test_a_change_by_code_that_cannot_be_foreseen_is_never_missed(monkeypatch):
    state = types.SimpleNamespace(scale=1.0, size=1)

    def hook(*args):
        state.scale, state.size = state.scale + 1, state.size + (args[0] == "size")

    monkeypatch.setattr(warnings, "showwarning", lambda message, *_: hook(str(message)))
    f = qiln.jit(lambda what: warnings.warn(what, stacklevel=1) or state.scale * state.size)
    warnings.simplefilter("always")
    warnings.simplefilter("ignore", qiln.PerformanceWarning)
    assert (f("scale"), f("scale")) == (2, 3)
    with pytest.raises(qiln.CompileError, match=r"state\.size was changed during this call"):
        f("size")
    assert f("size") == state.scale * state.size == 15


@scenario
def test_threads_that_count_under_a_lock_lose_nothing(jit):
    state, lock = types.SimpleNamespace(n=0), threading.Lock()

    @jit
    def count(times):
        for _ in range(times):
            lock.acquire()
            state.n += 1
            lock.release()
            time.sleep(0)

    in_threads(functools.partial(count, 300))
    return state.n


@scenario
def test_a_value_that_another_thread_hands_over(jit):
    state, asked, ready = types.SimpleNamespace(v=None), threading.Event(), threading.Event()

    @jit
    def f(x):
        asked.set()
        ready.wait()
        return x * state.v

    def answer():
        asked.wait()
        state.v = 3
        ready.set()

    threading.Thread(target=answer).start()
    return f(2.0)


@scenario
def test_a_function_that_counts_its_calls_by_both_sides(jit):
    def g(x):
        g.calls += 1
        return x

    g.calls = 0
    f = jit(lambda x: (g(x), scipy.integrate.quad(g, 0, 1)[0], g.calls))
    return f(1.0), f(2.0)


@scenario
def test_an_object_restored_through_its_dict(jit):
    @jit
    def f(thing):
        saved = pickle.dumps(vars(thing))
        thing.k += 1
        with io.BytesIO(saved) as file:
            thing.__dict__.update(pickle.load(file))
        return thing.k

    return f(Thing(1)), f(Thing(2))


@scenario
def test_python_gives_another_type_to_a_number_that_is_read_no_more(jit):
    state, jobs = types.SimpleNamespace(v=0.5), queue.Queue()

    @jit
    def f(x):
        before = state.v * x
        jobs.get()()
        return before

    jobs.put(lambda: setattr(state, "v", "done"))
    return f(2), state.v


@scenario
def test_a_record_that_a_loop_replaces_beside_a_callback(jit):
    state, seen = types.SimpleNamespace(point=dataclasses.make_dataclass("Point", "x")(1)), []

    @jit
    def f(n):
        for k in range(n):
            qiln.debug.callback(lambda: seen.append(state.point.x))
            state.point = dataclasses.replace(state.point, x=k + 5)

    return f(3), seen, state.point.x


@scenario
def test_a_shared_array_that_a_loop_may_replace(jit):
    buffer, limits = np.arange(3.0), collections.deque([np.ones(2)])

    @jit
    def f(n):
        b = buffer
        limits.append(buffer)
        for i in range(n):
            if i > 5:
                return None
            b = b * 2
        return b

    return f(0) is buffer, f(2), f(9)


@scenario
def test_a_function_from_a_queue_that_is_read_from_python(jit):
    state, jobs = types.SimpleNamespace(v=1, jobs=None), queue.Queue()
    state.jobs = jobs

    @jit
    def f():
        before = state.v
        state.jobs.get()()
        return before, state.v

    jobs.put(lambda: setattr(state, "v", "new"))
    return f()


@scenario
def test_a_call_into_python_beside_an_attribute_of_several_types(jit):
    state, items = types.SimpleNamespace(best=None), itertools.count()

    @jit
    def f(x):
        if x > 0:
            state.best = [x, 1] if x > 1 else x
        return list(itertools.islice(items, 2)), next(items)

    return f(0.0), f(0.5), f(2.0), state.best


@scenario
def test_a_statement_of_pythons_calls_a_function_from_a_queue(jit):
    state, jobs = types.SimpleNamespace(v=1), queue.Queue()

    @jit
    def f():
        before = state.v
        with contextlib.nullcontext():
            jobs.get()()
        return before, state.v

    jobs.put(lambda: setattr(state, "v", "new"))
    return f()


@scenario
def test_errors_on_a_path_that_is_not_taken_are_the_programs_own(jit):
    @jit
    def f(flag, small, n):
        items = [n]
        if n == 1:
            return flag - flag
        if n == 2:
            return small + -2
        if n == 3:
            items[1] = 0
        return items

    return f(np.True_, np.uint8(1), 0)


@dataclasses.dataclass
class Tally:
    calls: int = 0


@pytest.mark.parametrize("between", ["nothing", "a loop", "Python", "a writer"])
def test_threads_that_count_with_no_lock_lose_nothing(between):
    state, tally, table, calls = types.SimpleNamespace(n=0, t=0.0), Tally(), {"n": 0}, 0

    row, counter = [0], collections.Counter()

    def f(x):
        nonlocal calls
        state.n += 1
        state.t = state.t - 0.5
        calls += 1
        if between == "a writer":
            try:
                x[0] = 0
            except IndexError:
                state.n = calls = 0
        if between in ("Python", "a writer"):
            counter["n"] += 1
        else:
            row[0] += 1
            tally.calls += 1
            table["n"] += 1
        for i in range(len(x) if between == "a loop" else 0):
            x[int(x[i])] = 0
        state.n += 2
        return np.sin(x).sum()

    compiled = qiln.jit(f)
    with warnings.catch_warnings(action="ignore"):
        in_threads(lambda: [compiled(np.zeros(3000)) for _ in range(300)])
    assert (state.n, state.t, calls) == (3600, -600, 1200)
    assert tally.calls == table["n"] == row[0] == 1200 - counter["n"]
    assert counter["n"] == (1200 if between in ("Python", "a writer") else 0)


@scenario(compiles=3)
def test_an_error_leaves_the_writes_to_an_array_that_replaced_an_attribute(jit):
    state, seen = types.SimpleNamespace(a=np.zeros(1), b=np.zeros(1)), []

    @jit
    def fill(steps, n):
        state.b = b = np.ones(4)
        for step in range(steps):
            state.a = np.zeros(3)
            for i in range(n + step):
                b[i] += 1
                state.a[i] = step + i + 1

    for steps, n in ((2, 1), (3, 2), (1, 9)):
        with contextlib.suppress(IndexError):
            fill(steps, n)
        seen += [state.a.copy(), state.b.copy()]
    return seen
