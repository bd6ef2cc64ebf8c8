"""NumPy's error state holds around compiled calls."""

import math
import warnings

import numpy as np
import pytest
from oracle import same

import qiln

pytestmark = pytest.mark.filterwarnings("ignore:np.errstate or np.seterr:qiln.PerformanceWarning")


def reports(function, *args):
    found = []
    with np.errstate(all="call", call=lambda kind, _: found.append(kind)):
        function(*args)
    return found


def test_a_function_raises_and_writes_as_the_plain_one_does():
    def f(a):
        a[0] = 5
        a[1] = 1 / a[1]
        a[2] = 7

    compiled = qiln.jit(f)
    for mode in ("raise", "ignore", "raise", "warn"):
        with np.errstate(divide=mode), warnings.catch_warnings(record=True):
            if mode == "raise":
                with pytest.raises(FloatingPointError, match="divide by zero"):
                    compiled(a := np.zeros(3))
            else:
                compiled(a := np.zeros(3))
        assert a.tolist() == ([5, 0, 0] if mode == "raise" else [5, np.inf, 7])
    assert compiled.stats.compiles == 1


def test_the_other_modes_and_the_warning(capfd):
    class Log(list):
        write = list.append

    compiled = qiln.jit(lambda a: a * a)
    compiled(tiny := np.full(2, 1e-200))
    with pytest.warns(qiln.PerformanceWarning, match="as plain Python") as caught:
        assert reports(compiled, tiny) == ["underflow"]
        with np.errstate(under="log", call=(log := Log())):
            compiled(tiny)
        before = np.seterr(under="print")
        try:
            compiled(tiny)
        finally:
            np.seterr(**before)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert len(log) == 1 and "underflow" in "".join(capfd.readouterr())


def test_seterr_inside_holds_for_the_rest_of_the_function():
    def f(a):
        before = np.seterr(all="raise")
        b = np.log(a)
        np.seterr(**before)
        return b

    with np.errstate(), pytest.warns(qiln.PerformanceWarning), pytest.raises(FloatingPointError):
        qiln.jit(f)(np.zeros(2))


def test_what_is_compiled_under_a_strict_state_does_not_keep_it():
    compiled = qiln.jit(lambda a: a + np.log(np.float64(0)))
    with np.errstate(all="raise"):
        compiled.compile(1.0)
    assert compiled(1.0) == -np.inf and compiled.stats.compiles == 1


def eventful(x, scale):
    scale = math.sqrt(scale * 1e308 * 10)  # Python's own floats overflow in silence.
    y = np.sqrt(x) + np.log(np.float64(0))
    for k in range(len(x)):
        if x[k] == 0:
            y[k] /= x[k]
            y[k] = 1 / x[k]
    with np.errstate(over="ignore"):
        y = y + np.exp(1000 * x)
    z = x * 1e-200
    z *= z
    return (x * 1e200).prod(axis=0) + np.multiply.reduce(z + 1e-200) + np.float32(x[0] * 1e99)


def test_transformations_report_what_their_function_does():
    x = np.array([2.0, 3.0, 0.0, -1.0])
    want = reports(eventful, x, 1.0)
    assert len(set(want)) == 4
    gradient = qiln.grad(eventful)
    usual = gradient(x, 1.0)
    assert reports(gradient, x, 1.0) == want
    assert reports(qiln.vmap(eventful, (0, None)), np.stack([x, x]), 1.0) == 2 * want
    with np.errstate(all="call", call=lambda *_: None):
        same(gradient(x, 1.0), usual)
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError, match="in sqrt"):
        gradient(x, 1.0)
    same(gradient(x, 1.0), usual)
    assert gradient.stats.compiles == 2


def test_a_derivatives_own_arithmetic_reports_nothing():
    with np.errstate(all="raise"):
        assert qiln.grad(lambda x: np.sqrt(x))(0.0) == np.inf


def test_circuits_and_seeds():
    @qiln.qnode(qiln.device("default.qubit", wires=1))
    def circuit(x):
        qiln.RX(np.arccos(x), 0)
        return qiln.expval(qiln.Z(0))

    def draw(x):
        return np.log(x) + np.random.default_rng().random()

    want = qiln.jit(draw, seed=3)(1.0)
    with np.errstate(all="raise"):
        assert circuit(0.5) == pytest.approx(0.5) and qiln.jit(draw, seed=3)(1.0) == want
        for function in (circuit, qiln.jit(draw, seed=3)):
            with pytest.raises(FloatingPointError, match="invalid value"):
                function(-2.0)


def test_custom_rules_stay_linear():
    double = qiln.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda xs, tangents: (2 * xs[0], 3 * tangents[0]))
    with np.errstate(all="raise"):
        same(qiln.grad(lambda x: double(x).sum())(np.ones(2)), np.full(2, 3.0))


def test_what_pennylane_can_only_compile_stays_compiled():
    qml = pytest.importorskip("pennylane")
    compiled = qiln.jit(lambda x: qml.value_and_grad(lambda y: np.log(y))(x))
    with np.errstate(divide="raise"):
        assert compiled(1.0) == (0, 1)
        with pytest.raises(FloatingPointError):
            compiled(0.0)


def test_a_transpose_under_a_strict_state():
    with np.errstate(all="raise"):
        (got,) = qiln.linear_transpose(lambda x: x[::-1] / 2, np.ones(2))(np.array([2.0, 4]))
    assert got.tolist() == [2, 1]
