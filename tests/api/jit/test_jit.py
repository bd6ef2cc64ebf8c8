"""The options of `jit`, and the forms that arguments and results take."""

import gc
import inspect
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from oracle import agree, rand, same

import qiln


def test_it_looks_like_the_function():
    def f(x, *, scale: float = 2):
        """Scales."""

    compiled = qiln.qjit(f)
    assert (compiled.__name__, compiled.__doc__) == ("f", "Scales.")
    assert inspect.signature(compiled) == inspect.signature(f)


def test_keyword_and_default_arguments():
    def f(x, a=1, *rest, b=10, **more):
        return x + a + 2 * b + sum(rest) + 3 * sum(more.values())

    compiled, x = qiln.jit(f), rand(3)
    calls = [((x,), {}), ((x, 2), {}), ((x,), {"a": 3}), ((x,), {"b": 3}), ((x, 1, 5), {"z": 4})]
    calls += [((), {"b": 1, "x": x, "a": 2}), ((), {"a": 1, "x": x, "b": 2})]
    for args, kwargs in calls * 2:
        same(compiled(*args, **kwargs), f(*args, **kwargs))
    assert compiled.stats.compiles == len(calls)
    with pytest.raises(TypeError, match="missing a required argument"):
        compiled()


def test_static_arguments_keep_their_type():
    f, x = qiln.jit(lambda x, k: x * k, static_argnums=1), np.arange(3, dtype=np.int8)
    for k in (1, 1.0, True, 1):
        same(f(x, k), x * k)
    assert f.stats.compiles == 3


@pytest.mark.parametrize("options", [{"static_argnames": "axis"}, {"static_argnums": -1}])
def test_static_arguments_by_position_or_name(options):
    f, x = qiln.jit(lambda x, axis: x.sum(axis), **options), rand(2, 3)
    same([f(x, 0), f(x, axis=1), f(x, (0, 1))], [x.sum(0), x.sum(1), x.sum()])


def test_strings_none_and_callables_are_static_unasked():
    def f(x, how, extra, activation):
        y = activation(x) if how == "apply" else x
        return y if extra is None else y + extra

    x = rand(3)
    agree(
        f,
        (x, "apply", None, np.sin),
        (x, "skip", 1.0, np.sin),
        (x, "apply", None, np.cos),
        compiles=3,
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"static_argnums": 2}, ValueError),
        ({"static_argnames": "z"}, ValueError),
        ({"abstracted_axes": {"n": 0}}, TypeError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        qiln.jit(lambda x: x, **options)


def test_baked_sizes_compile_again():
    agree(lambda x, k: x * k, (rand(3), 1), (rand(3), 2), (rand(4), 1), dynamic=False, compiles=2)


@pytest.mark.parametrize(
    "axes", [({0: "n", 1: "m"}, {0: "m"}), (("n", "m"), ("m",)), [{-1: "m"}, {0: "m"}]]
)
def test_named_axes_for_each_argument(axes):
    f = qiln.jit(lambda a, v: a @ v, abstracted_axes=axes)
    for m in (3, 1, 5):
        same(f(rand(2, m), rand(m)), rand(2, m) @ rand(m))
    assert f.stats.compiles == 1
    with pytest.raises(ValueError, match=r"'m'.*size 3.*size 4"):
        f(rand(2, 3), rand(4))


Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Layer:
    weights: np.ndarray
    name: str


def test_pytrees():
    def f(tree):
        pair, layer = tree["parts"]
        return [
            Pair(pair.second, pair.first + 1),
            {"layer": Layer(layer.weights * 2, layer.name)},
            (),
            None,
        ]

    compiled = qiln.jit(f)
    for n in (2, 5):
        pair, found, *rest = compiled({"parts": [Pair(n, rand(n)), Layer(rand(n), "dense")]})
        same((pair, rest), (Pair(rand(n), n + 1), [(), None]))
        same(vars(found["layer"]), {"weights": rand(n) * 2, "name": "dense"})
    assert compiled.stats.compiles == 1


def test_scalars_keep_their_classes():
    values = 1, 2.5, True, 1j, np.float32(1), np.int8(2), np.True_, np.complex64(1j), np.array(1.0)
    results = qiln.jit(
        lambda *values: tuple(+v if v is not values[6] else ~v for v in values[:6]) + values
    )(*values)
    assert [type(r) for r in results[6:]] == [type(v) for v in values]
    assert [type(r) for r in results[:6]] == [type(+v) for v in values[:6]]


def test_compiled_functions_call_each_other():
    inner = qiln.jit(lambda x: x * 2)
    outer = qiln.jit(lambda x: inner(x) + sum(map(inner, [x, x])))
    same(outer(rand(3)), rand(3) * 6)
    assert inner.stats.compiles == 0


def test_disable_jit():
    seen = []

    @qiln.jit
    def f(x):
        if seen:
            seen.append(type(x).__name__)
        return x + 1

    f(1)
    with qiln.disable_jit():
        seen.append("start")
        assert f(2**70) == 2**70 + 1
    assert (seen, f.stats.compiles) == (["start", "int"], 1)


def test_stats_and_stages():
    f = qiln.jit(lambda: np.arange(100.0).sum())
    assert "define i64 @main" in f.llvmir and "main:" in f.asm
    assert f() == 4950 and f.stats.compiles == 1
    assert set(f.stats.times) == {"trace", "optimize", "emit", "llvm", "load"}
    assert all(seconds > 0 for seconds in f.stats.times.values())
    with pytest.raises(ValueError, match="call the function first"):
        _ = qiln.jit(lambda x: x).asm


def test_many_recompiles_warn_once_with_the_cause():
    f = qiln.jit(lambda n: len("x" * n))
    with pytest.warns(qiln.PerformanceWarning, match="needs the value of n") as caught:
        assert [f(n) for n in range(40)] == list(range(40))
    assert [warning.filename for warning in caught] == [__file__]


def test_errors_show_the_users_line():
    @qiln.jit
    def f(x, i):
        y = x * 2
        return y[i]

    with pytest.raises(
        IndexError, match=r"(?s)index 7 .* size 3.*test_jit\.py.*return y\[i\]"
    ) as caught:
        f(rand(3), 7)
    assert str(caught.traceback[-1].statement).strip() == "return y[i]"


def test_threads_compile_and_call_at_once():
    f = qiln.jit(lambda x: np.sin(x).sum())
    arrays = [rand(n).astype(dtype) for n in (5, 300_000) for dtype in ("f8", "c16")] * 8
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(f, arrays)), [np.sin(x).sum() for x in arrays])


def test_a_dropped_function_is_freed_and_its_results_live_on():
    f = qiln.jit(lambda x: x + 1)
    result, reference = f(rand(3)), weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None
    same(result, rand(3) + 1)
