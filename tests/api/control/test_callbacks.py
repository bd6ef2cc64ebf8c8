"""Python functions that compiled code calls at run time."""

import functools

import numpy as np
import pytest
from oracle import rand, same

import qiln

both_ways = pytest.mark.parametrize("run", [lambda f: f, qiln.jit], ids=["eager", "compiled"])


class Recorder:
    def __init__(self):
        self.seen = []

    def note(self, *values):
        self.seen.append(values)


@both_ways
def test_callbacks_run_in_order_with_the_values_of_their_moment(run):
    seen, recorder = [], Recorder()

    def f(x, n):
        for i in range(n):
            scale = 2 * i

            def note(v, offset=0.5):
                seen.append(float(v[0] * scale + offset))

            qiln.debug.callback(note, x)
            x[0] += 1
            qiln.debug.callback(seen.append, i)
            qiln.debug.callback(lambda *, k: seen.append(k["a"]), k={"a": "text"})
        qiln.debug.callback(functools.partial(recorder.note, "end"), n)

    compiled = run(f)
    compiled(np.ones(2), 2)
    compiled(np.ones(2), 1)
    assert seen == [0.5, 0, "text", 4.5, 1, "text", 0.5, 0, "text"]
    assert recorder.seen == [("end", 2), ("end", 1)]
    assert compiled is f or compiled.stats.compiles == 1


def test_a_callback_gets_the_object_of_this_call():
    f = qiln.jit(lambda log, x: qiln.debug.callback(log.append, x))
    first, second = [], []
    for log in (first, second, first):
        f(log, 1.0)
    assert (first, second) == ([1, 1], [1])


@both_ways
def test_an_exception_in_a_callback_reaches_the_caller(run):
    def fail(x):
        raise KeyError(x)

    for f in (lambda x: qiln.debug.callback(fail, x), lambda x: qiln.pure_callback(fail, x, x)):
        with pytest.raises(KeyError, match=r"2\.5"):
            run(f)(2.5)


@both_ways
def test_pure_callback_with_run_time_sizes_and_trees(run):
    def f(x, n):
        wanted = {"tiled": qiln.ShapeDtypeStruct((n, len(x)), x.dtype), "top": x[0]}
        found = qiln.pure_callback(
            lambda v, n: {"top": max(v), "tiled": np.tile(v, (n, 1))}, wanted, x, n=n
        )
        return found["tiled"] * found["top"]

    for x, n in ((rand(3), 2), (rand(5), 4)):
        same(run(f)(x, n), np.tile(x, (n, 1)) * x.max())


@both_ways
@pytest.mark.parametrize("wrong", [lambda x: x[1:], lambda x: x.astype("f4"), lambda x: (x, x)])
def test_pure_callback_checks_its_results(run, wrong):
    with pytest.raises(RuntimeError, match="callback must give"):
        run(lambda x: qiln.pure_callback(wrong, x, x))(rand(3))


def test_pure_callback_under_vmap_and_a_custom_rule():
    @qiln.custom_jvp
    def bessel(x):
        return qiln.pure_callback(np.sin, x, x)

    bessel.defjvps(lambda t, _, x: t * qiln.pure_callback(np.cos, x, x))
    same(qiln.vmap(qiln.value_and_grad(bessel))(rand(4)), (np.sin(rand(4)), np.cos(rand(4))))


@pytest.mark.parametrize(
    "transform", [qiln.grad, qiln.jacfwd, qiln.hessian, lambda f: qiln.grad(qiln.checkpoint(f))]
)
def test_a_derivative_prints_as_often_as_the_function(transform, capfd):
    def f(x):
        for i in range(2):
            qiln.debug.print("step {} of {n}", i, n=2)
            x = np.sin(x)
        return x.sum()

    transform(f)(rand(3))
    assert capfd.readouterr().out == "step 0 of 2\nstep 1 of 2\n"


@both_ways
def test_a_callback_writes_to_the_functions_own_variables(run):
    def f(x):
        log, last, seen = [], 0.0, np.zeros(2)

        def keep(v):
            nonlocal last
            last, seen[1] = v, seen[0] + v

        seen[0] = 3
        qiln.debug.callback(lambda v: log.append(v), x)
        qiln.debug.callback(keep, 2 * x)
        return log, last, seen.sum()

    assert run(f)(1.0) == ([1.0], 2.0, 8.0)


@both_ways
def test_print_of_a_value(run, capsys):
    def f(x):
        qiln.debug.print(x + 1)
        qiln.debug.print({"sum": int(x.sum())}, x[0], sep="|")

    run(f)(np.arange(3))
    assert capsys.readouterr().out == "[1 2 3]\n{'sum': 3}|0\n"


def test_an_accelerated_function_is_compiled_and_differentiated():
    @qiln.accelerate(dev=None)
    def outside(x):
        return np.sum(x**2)

    def f(x):
        return outside(x) + qiln.accelerate(np.sum)(x) + qiln.accelerate()(lambda y: y[0])(x)

    assert qiln.grad(f)(np.array([1.0, 2.0])).tolist() == [4, 5]
    with pytest.warns(qiln.PerformanceWarning, match="not for the gpu"):
        qiln.accelerate(f, dev=type("Device", (), {"platform": "gpu"}))
