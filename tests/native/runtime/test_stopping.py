"""Signals stop whatever is running, and recursion stops before the stack ends."""

import signal
import threading
import time

import numpy as np
import pytest
from oracle import rand, same

import qiln

FOREVER = 2**60


def spin(n):
    x = float(n > 9)
    while x > 0:
        x = x / 2 + 1
    return x


def counted(n):
    x = 0.0
    for _ in range(n):
        x = x / 2 + 1
    return x


def small_kernels(n):
    a = np.ones(50)
    for _ in range(n):
        a = np.sin(a[::-1])
    return a


def one_kernel(n):
    return np.sin(np.arange(min(n, 2**44))).sum()


def shared_loop(n):
    total = 0.0
    for i in qiln.prange(64):
        total += counted(n * (i == 63))
    return total


def kernels_in_a_shared_loop(n):
    total = 0.0
    for i in qiln.prange(64):
        total += one_kernel(n * (i > 1))
    return total


def branching(n):
    def paths(k):
        return 1.0 if k < 2 else paths(k - 1) / 2 + paths(k - 2) / 2

    return paths(min(n, 200))


@qiln.qnode(qiln.device("default.qubit", wires=20))
def circuit(n):
    for i in range(min(n, 500_000)):
        qiln.RX(0.1, i % 20)
        qiln.CNOT([i % 20, (i + 7) % 20])
    return qiln.expval(qiln.Z(0))


@pytest.fixture
def alarm():
    def set_alarm(handler, interval=0):
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.05, interval)

    before = signal.getsignal(signal.SIGALRM)
    yield set_alarm
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize(
    "f",
    [
        *(spin, counted, small_kernels, one_kernel, shared_loop),
        *(kernels_in_a_shared_loop, branching, circuit),
    ],
)
def test_an_interrupt_stops_it_and_it_stays_usable(f, alarm):
    compiled = qiln.jit(f)
    compiled(5)
    alarm(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        compiled(FOREVER)
    same(compiled(5), f(5))
    assert compiled.stats.compiles == 1


def test_a_handler_that_returns_lets_the_call_go_on(alarm):
    outer, inner, seen = qiln.jit(shared_loop), qiln.jit(one_kernel), []
    outer(1), inner(1)

    def handler(*_):
        seen.append(inner(10**6))
        if len(seen) == 3:
            raise TimeoutError

    alarm(handler, 0.1)
    with pytest.raises(TimeoutError):
        outer(FOREVER)
    same(seen[:3], [one_kernel(10**6)] * 3)


def test_an_interrupt_leaves_other_threads_alone(alarm):
    compiled, other, results, done = qiln.jit(spin), qiln.jit(one_kernel), set(), threading.Event()
    compiled(1)
    expected = other(10**6)

    def work():
        while not done.is_set():
            results.add(other(10**6))

    thread = threading.Thread(target=work)
    thread.start()
    alarm(signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        compiled(FOREVER)
    time.sleep(0.01)
    assert thread.is_alive()
    done.set()
    thread.join()
    assert results == {expected}


def test_a_sum_in_several_spans_adds_them_all():
    n = 3 * 10**9
    assert qiln.jit(lambda n: (np.arange(n) & 3).sum())(n) == n // 4 * 6


@pytest.mark.parametrize("stack", [1 << 18, 1 << 24])
def test_recursion_fits_the_stack_of_its_thread(stack):
    @qiln.jit
    def down(x, n):
        return x if n == 0 else np.sin(down(x, n - 1)) + x

    outcomes, x = [], rand(3)
    down(x, 1)

    def work():
        outcomes.append(down(x, 100))
        try:
            down(x, -1)
        except RecursionError as error:
            outcomes.append(error)

    before = threading.stack_size(stack)
    thread = threading.Thread(target=work)
    thread.start()
    threading.stack_size(before)
    thread.join()
    same(outcomes[0], down.__wrapped__(x, 100))
    assert isinstance(outcomes[1], RecursionError)
