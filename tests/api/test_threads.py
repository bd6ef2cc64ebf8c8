"""Compiled functions among threads, callbacks and forks, and their end."""

import gc
import os
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from oracle import define, rand, same

import qiln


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
