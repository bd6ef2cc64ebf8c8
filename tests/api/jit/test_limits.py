"""Each limit gives an error that names its option, and the option moves it."""

import re
from pathlib import Path

import numpy as np
import pytest
from oracle import define, rand, same

import qiln
from qiln.trace.core.limits import Limits


def refusal(name, limit):
    return pytest.raises(qiln.CompileError, match=rf"(?s) {limit} .*limits={{'{name}': ")


def chain_of_calls(n):
    text = "".join(f"def g{k + 1}(x): return g{k}(x) + 1\n" for k in range(n))
    return define(f"def g0(x): return x\n{text}", f"g{n}")


def chain_of_elifs(n):
    text = "".join(f" elif x < {k}: y = x * {k}\n" for k in range(1, n))
    return define(f"def f(x):\n if x < 0: y = x\n{text} else: y = -x\n return y")


@pytest.mark.parametrize("make", [chain_of_calls, chain_of_elifs])
def test_depth(make):
    deep, deeper = make(190), make(210)
    assert qiln.jit(deep)(150.5) == deep(150.5)
    with refusal("depth", 200):
        qiln.jit(deeper)(150.5)
    assert qiln.jit(deeper, limits={"depth": 250})(150.5) == deeper(150.5)


def long_in_ops(x):
    for _ in qiln.unroll(range(100)):
        x = np.sin(x)
    return x


def long_in_python(x):
    for _ in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10):
        for _ in (1, 2, 3, 4, 5, 6, 7, 8, 9, 10):
            pass
    return x


@pytest.mark.parametrize("f", [long_in_ops, long_in_python])
@pytest.mark.parametrize(
    "use", [qiln.jit, qiln.capture, lambda f, **options: qiln.grad(qiln.jit(f, **options))]
)
def test_operations(f, use):
    with refusal("operations", 100):
        use(f, limits={"operations": 100})(1.0)
    assert use(f, limits={"operations": 1000})(1.0) is not None


def explicit(x):
    return qiln.for_loop(0, 12, 1)(lambda i, a: a + len("a" * i))(x)


def scanned(x):
    return qiln.lax.scan(lambda i, _: (i + 1, x + len("a" * i)), 0, None, length=12)[1]


def plain(x):
    for i in range(12):
        x += len("a" * i)
    return x


@pytest.mark.parametrize("f", [plain, explicit, scanned])
def test_unroll(f):
    with refusal("unroll", 11):
        qiln.jit(f, limits={"unroll": 11})(1.0)
    same(qiln.jit(f, limits={"unroll": 12})(1.0), f(1.0))


def test_compiles():
    f = qiln.jit(lambda k: k + 1, static_argnums=0, limits={"compiles": 3})
    assert [f(k) for k in range(3)] == [1, 2, 3]
    with refusal("compiles", 3) as caught:
        f(3)
    assert "k is 3, and was 2" in str(caught.value)
    assert f(1) == 2


@pytest.mark.parametrize(
    ("limits", "error"),
    [
        ({"size": 1}, ValueError),
        ({"depth": 0}, ValueError),
        ({"depth": 1e3}, ValueError),
        (5, TypeError),
    ],
)
def test_bad_limits(limits, error):
    with pytest.raises(error, match="limits"):
        qiln.jit(limits=limits)


def test_the_manual_states_the_defaults():
    page = (Path(__file__).parents[3] / "docs" / "limits.md").read_text()
    stated = re.findall(r'^\| `"(\w+)"` \| ([\d,]+) \|', page, re.MULTILINE)
    assert {name: int(n.replace(",", "")) for name, n in stated} == Limits()._asdict()


GAIN = 2


def scaled(x, how="plain", *rest):
    return np.sum(x) * GAIN + (len("a" * rest[0]) if rest else 0)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ((rand(3),), (rand(2, 2),), "x is a 2-D array of float64, and was a 1-D array of float64"),
        ((1,), (1.0,), "x is of type float, and was of type int"),
        ((rand(4),), (rand(4)[::2],), "x is strided, and was C-ordered"),
        ((rand(2, 3),), (rand(2, 1),), "axis 1 of x has size 1, and had another size"),
        (([1, 2],), ([1],), "x is of length 1, and was of length 2"),
        ((1, "a"), (1, "b"), "how is 'b', and was 'a'"),
        ((1, np.sin), (1, np.cos), "how is cos, and was sin"),
        ((1, lambda: 0), (1, lambda: 1), "how is another object"),
        ((1, "", 2), (1, "", 3), "args[0] is 3, and was 2, and Python needs the value of args[0]"),
        (
            (1,),
            (1, "a"),
            "it was called with 2 positional arguments, and before with 1 positional argument",
        ),
    ],
)
def test_the_reason_for_a_recompile(first, second, reason):
    f = qiln.jit(scaled)
    f(*first)
    assert f._recompile_reason is None
    f(*second)
    assert f._recompile_reason == reason


def test_the_reason_names_a_changed_global(monkeypatch):
    f = qiln.jit(scaled)
    f(1)
    monkeypatch.setitem(globals(), "GAIN", 3)
    f(1)
    assert f._recompile_reason == "GAIN is no longer 2, so it is now a run-time int"
