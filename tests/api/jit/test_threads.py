"""Compiled functions among threads, callbacks and forks, and their end."""

import asyncio
import contextvars
import gc
import os
import signal
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from oracle import define, rand, same

import qiln
from qiln.api.jit import compile_queue


def norm(x):
    return np.sqrt(np.sum(x * x))


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_many_threads_share_one_function(eager_switching):
    f, inputs = qiln.jit(norm), [rand(n) for n in (5, 50, 500_000)] * 30
    with ThreadPoolExecutor(8) as pool:
        same(list(pool.map(f, inputs)), [norm(x) for x in inputs])
    assert f.stats.compiles == 1


def test_threads_add_variants_while_others_call(eager_switching):
    f = qiln.jit(lambda x, k: x * k, static_argnums=1)
    factors = list(range(8)) * 25
    with ThreadPoolExecutor(8) as pool:
        same(list(pool.map(f, factors, factors)), [k * k for k in factors])
    assert f.stats.compiles == 8


def test_threads_trace_transform_and_run_circuits_at_once(eager_switching):
    @qiln.qnode(qiln.device("default.qubit", wires=1))
    def circuit(a):
        qiln.RX(a, 0)
        return qiln.expval(qiln.Z(0))

    x, settings = rand(4), (gc.isenabled(), sys.getrecursionlimit(), list(warnings.filters))
    cases = [
        (lambda: qiln.grad(norm)(x), x / norm(x)),
        (lambda: qiln.vmap(circuit)(x), np.cos(x)),
        (lambda: qiln.evaluate(qiln.capture(norm)(x), x), norm(x)),
        (lambda: qiln.jit(norm)(x), norm(x)),
    ] * 4
    with ThreadPoolExecutor(8) as pool:
        same(list(pool.map(lambda case: case[0](), cases)), [want for _, want in cases])
    assert qiln.grad(norm).stats.compiles == 1
    assert settings == (gc.isenabled(), sys.getrecursionlimit(), warnings.filters)


def test_a_callback_may_compile_and_call_even_its_own_caller():
    inner, result = qiln.jit(norm), qiln.ShapeDtypeStruct((), np.float64)

    def shorter(x):
        return inner(x) + outer(x[1:])

    @qiln.jit
    def outer(x):
        return qiln.pure_callback(shorter, result, x) if len(x) else 0.0

    arrays = [rand(n) for n in (2, 3, 4, 5)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(outer, arrays))
    same(found, [sum(norm(x[k:]) for k in range(len(x))) for x in arrays])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_child_forked_while_another_thread_compiles():
    started = threading.Event()
    slow = define(
        "def f(x, started):\n    started()\n"
        "    for k in qiln.unroll(range(300)):\n        x = x / 2 + k\n    return x"
    )
    thread = threading.Thread(target=qiln.jit(slow), args=(1.0, started.set))
    thread.start()
    assert started.wait(600)
    if not (child := os.fork()):
        status = 1
        try:
            pool = ThreadPoolExecutor(1)
            here, there = qiln.jit(lambda x: x + 1)(1), pool.submit(qiln.jit(norm), np.ones(4))
            status = int((here, there.result(600), gc.isenabled()) != (2, 2, True))
        finally:
            os._exit(status)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def _qnode(f):
    @qiln.qnode(qiln.device("default.qubit", wires=1))
    def circuit(a):
        qiln.RX(f(a), 0)
        return qiln.expval(qiln.Z(0))

    return qiln.grad(circuit)


def _with_callback(f):
    return qiln.jit(lambda x: qiln.pure_callback(lambda v: f(v), x, x))


@pytest.mark.parametrize(
    "make",
    [qiln.jit, qiln.grad, qiln.hessian, _qnode, _with_callback, lambda f: qiln.grad(partial(f))],
)
def test_a_dropped_function_frees_its_machine_code(make):
    scale = np.array(2.0)
    f = make(lambda x, scale=scale: np.sin(x) * scale)
    f(1.0)
    references = weakref.ref(f._latest.executable), weakref.ref(scale)
    del f, scale
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_what_changes_between_a_trace_and_its_call_is_traced_again():
    settings = {"mode": "a"}

    def meddling(program):
        settings["mode"] = next(modes, settings["mode"])
        return program

    def compiled():
        return qiln.jit(lambda: len(settings["mode"]), pipelines=[("meddle", [meddling])])

    modes = iter(["bb"])
    assert compiled()() == 2
    modes = ("c" * k for k in range(99))
    with pytest.raises(qiln.CompileError, match="different each time it is read"):
        compiled()()


# What runs while a function compiles, without being part of it

PHASES = {
    "tracing": (sys.modules["qiln.trace.entry"]._Attempt, "call"),
    "optimising": (sys.modules["qiln.api.jit.variants"], "stages"),
    "llvm": (sys.modules["qiln.api.jit.dispatcher"], "Executable"),
}


def compile_with(monkeypatch, phase, intrusion):
    """Compiles a function, and runs the intrusion once, in the middle of this phase."""
    owner, name = PHASES[phase]
    original, todo = getattr(owner, name), [intrusion]

    def interrupted(*args, **kwargs):
        if todo:
            todo.pop()()
        return original(*args, **kwargs)

    def f(x):
        return np.sin(x) if x > 0 else x

    monkeypatch.setattr(owner, name, interrupted)
    settings, compiled = (gc.isenabled(), sys.getrecursionlimit()), qiln.jit(f)
    try:
        same(compiled(1.0), np.sin(1.0))
    finally:
        assert settings == (gc.isenabled(), sys.getrecursionlimit())
    assert not todo and compiled.stats.compiles == 1


class Calls:
    """Calls a function that is compiled already, one that is not, and a transformation."""

    def __init__(self):
        self.ready, self.results = qiln.jit(lambda x: x * 2), []
        self.ready(np.ones(2))
        self.slope = qiln.grad(lambda x: np.sum(x * x))

    def __call__(self, *_):
        for f in (self.ready, qiln.jit(lambda x: x + 1), self.slope):
            self.results.append(f(np.ones(2)))

    def transforming(self, *_):
        self()
        self.results[-1] = qiln.grad(lambda x: np.sum(2 * x))(np.ones(2))

    def check(self):
        assert list(map(type, self.results)) == [np.ndarray] * 3
        same(self.results, [np.full(2, 2.0)] * 3)
        assert self.ready.stats.compiles == 1


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


send = partial(signal.raise_signal, signal.SIGUSR1)


def test_signal_handler_during_a_trace_gets_an_array():
    double, seen = qiln.jit(lambda x: x * 2), []

    def slow(x):
        for i in qiln.unroll(range(1500)):
            x = x * 0.5 + i
        return x

    double(np.ones(2))
    old = signal.signal(signal.SIGVTALRM, lambda *_: seen.append(type(double(np.ones(2)))))
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
    try:
        qiln.jit(slow)(1.0)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old)
    assert seen == [np.ndarray]


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize(
    "handler_of", [lambda c: c, lambda c: c.transforming, lambda c: partial(c.transforming, 1)]
)
def test_a_handler_may_call_and_compile_in_any_phase(monkeypatch, handle, phase, handler_of):
    calls = Calls()
    handle(handler := handler_of(calls))
    compile_with(monkeypatch, phase, send)
    calls.check()
    assert signal.getsignal(signal.SIGUSR1) is handler


@pytest.mark.parametrize("phase", PHASES)
def test_what_a_handler_raises_reaches_the_caller(monkeypatch, handle, phase):
    error = TimeoutError()

    def handler(*_):
        assert signal.signal(signal.SIGUSR1, print) is handler
        raise error

    handle(handler)
    with pytest.raises(TimeoutError) as caught:
        compile_with(monkeypatch, phase, send)
    assert caught.value is error and signal.getsignal(signal.SIGUSR1) is print


def test_a_signal_that_keeps_coming_does_not_nest_compilations(handle):
    def sending(program):
        send()
        return program

    f, results = qiln.jit(lambda x: x + 1, pipelines=[("sending", [sending])]), []
    handle(lambda *_: results.append(f(1)))
    assert f(2) == 3 and results == [2, 2]


def test_a_handler_keeps_the_variant_that_it_compiles(handle):
    todo = [send]

    def sending(program):
        return todo.pop()() or program if todo else program

    f = qiln.jit(lambda x: x + 1, pipelines=[("sending", [sending])])
    handle(lambda *_: f(1.5))
    assert (f(1), f(2.5), f.stats.compiles) == (2, 3.5, 2)


def test_a_handler_that_a_c_library_has_chained_stays(script):
    out = script(
        """
        import faulthandler, signal, sys, qiln
        signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        qiln.jit(lambda x: x + 1)(1)
        signal.raise_signal(signal.SIGUSR1)
        """
    )
    assert "most recent call first" in out and "handled" in out


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function).result(600)


def in_copied_context(function):
    in_thread(partial(contextvars.copy_context().run, function))


def by_asyncio(function):
    asyncio.run(asyncio.to_thread(function))


def polled(function):
    (thread := threading.Thread(target=function)).start()
    while thread.is_alive():
        time.sleep(0.001)


def by_del(function):
    class Dying:
        def __del__(self):
            function()

    Dying()


def by_finalize(function):
    weakref.finalize(set(), function)


def by_weak_reference(function):
    referent = set()
    reference = weakref.ref(referent, lambda _: function())
    del referent
    assert reference() is None


@pytest.mark.parametrize("phase", ["tracing", "optimising"])
@pytest.mark.parametrize(
    "way",
    [in_thread, in_copied_context, by_asyncio, polled, by_del, by_finalize, by_weak_reference],
)
def test_threads_and_finalizers_are_no_part_of_a_compilation(monkeypatch, phase, way):
    calls = Calls()
    compile_with(monkeypatch, phase, partial(way, calls.transforming))
    calls.check()


def test_a_context_that_outlives_its_trace(monkeypatch):
    calls, contexts = Calls(), []
    compile_with(monkeypatch, "tracing", lambda: contexts.append(contextvars.copy_context()))
    contexts[0].run(calls.transforming)
    calls.check()


def test_compiled_function_in_a_pool_while_tracing(script):
    out = script(
        """
        from concurrent.futures import ThreadPoolExecutor
        import qiln
        pool, double = ThreadPoolExecutor(2), qiln.jit(lambda k: k * 2.0)
        print(qiln.jit(lambda x: x * sum(pool.map(double, [1, 2])))(1.0))
        """
    )
    assert out == "6.0\n"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_a_child_forked_while_a_trace_waits_for_it(monkeypatch):
    def fork():
        if not (child := os.fork()):
            status = 1
            try:
                status = int((qiln.jit(lambda x: x + 1)(1), gc.isenabled()) != (2, True))
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0

    compile_with(monkeypatch, "tracing", partial(in_thread, fork))


def test_warnings_are_issued_once_compiling_is_over(monkeypatch):
    seen = []
    with warnings.catch_warnings(action="always"):
        monkeypatch.setattr(
            warnings, "showwarning", lambda *_: seen.append(list(compile_queue._queue))
        )
        qiln.jit(lambda x: np.i0(x))(np.ones(2))
    assert seen == [[]]
