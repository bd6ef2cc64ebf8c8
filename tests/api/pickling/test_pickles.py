"""Compiled functions pickle as their source and data, in a format that lasts."""

import copy
import functools
import gc
import inspect
import pickle
import pickletools
import re
import subprocess
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints

import cloudpickle
import numpy as np
import pytest
from oracle import define, rand, same

import qiln
from qiln.api.pickling import by_value, pickles

HERE = Path(__file__).parent


def again(value, pickler=pickle):
    return pickle.loads(pickler.dumps(value))


def norm(x):
    return np.sqrt(np.sum(x * x))


@qiln.jit
def importable(x):
    return x + 1


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle(protocol):
    f = qiln.jit(norm)
    f(rand(3))
    same(pickle.loads(pickle.dumps(f, protocol))(rand(9)), norm(rand(9)))


def test_what_can_be_imported_goes_by_name():
    assert again(importable) is importable
    assert all(again(gate) is gate for gate in qiln.quantum.OPERATIONS.values())


def test_it_keeps_its_looks_and_options():
    @qiln.jit(static_argnums=1, dynamic=False)
    def f(x, k: int = 2):
        """Repeats."""
        return x.sum() * len("a" * k)

    f.unit = "m"
    g = again(f)
    assert (g.__name__, g.__doc__, g.unit) == ("f", "Repeats.", "m")
    assert inspect.signature(g) == inspect.signature(f)
    assert [g(np.ones(n), 3) for n in (2, 3)] == [6, 9] and g.stats.compiles == 2


@pytest.mark.parametrize(
    "text",
    [
        "f = [lambda x: 0, lambda x: 1 if x > 0 else 2][1]",
        "é = 'é'; f = (lambda x:  # one\n  1 if x > 0\n  else 2); y = 3",
        "if True:\n\tdef f(x):\n\t\t'''a\nb\x0c'''\n\t\treturn 1 if x > 0 else 2  # end",
        "def same(f): return f\n@same\n@same\ndef f(x):\n    return 1 if x > 0 else 2",
        "def make():\n    return lambda x: 1 if x > 0 else 2\ndef f(x): return make()(x)",
        "def f(x): return 1 if x > 0 else f(-x) + 1",
        "from __future__ import annotations\ndef f(x: T):\n"
        "    def g(y: T): return 1 if y > 0 else 2\n    return g(x)",
        "class A:\n    def f(self, x): return 1 if x > 0 else 0\n"
        "class B(A):\n    def f(self, x):\n        self.__y = super().f(x)\n"
        "        return self.__y or 2\nf = B().f",
    ],
)
def test_the_source_travels(text, monkeypatch):
    plain = define(text)
    data = pickle.dumps(qiln.jit(plain))
    monkeypatch.setattr("linecache.getlines", lambda *_: [])
    if inspect.isfunction(plain):
        assert b"bytecode" not in data
    for f in (pickle.loads(data), again(pickle.loads(data))):
        assert [f(np.ones(1)[0]), f(-np.ones(1)[0])] == [1, 2]


def test_errors_keep_their_line():
    f = define("\n\ndef f(x):\n    y = x + 1\n    return y[5]")
    with pytest.raises(IndexError, match=f'"{f.__code__.co_filename}", line 5, in f'):
        again(qiln.jit(f))(rand(3))


def test_a_function_without_source_needs_the_same_python(monkeypatch):
    data = pickle.dumps(qiln.jit(eval("lambda x: x * 2", {"__name__": "nowhere"})))
    assert pickle.loads(data)(2) == 4
    monkeypatch.setattr(by_value, "MAGIC_NUMBER", b"1234")
    with pytest.raises(pickle.UnpicklingError, match=r"<lambda> had no source.*only Python 3\.1"):
        pickle.loads(data)


class Model:
    def __init__(self):
        self.weights = np.ones(3)
        self.step = qiln.jit(self.predict)
        self.slope = qiln.grad(lambda x: (self.weights * x).sum())

    def predict(self, x):
        return (self.weights * x).sum()

    @qiln.jit
    def twice(self, x):
        return 2 * self.predict(x)


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_an_object_and_its_functions_stay_one(pickler):
    x, first = np.ones(3), Model()
    for factor in (2, 3):
        model = again(first, pickler)
        model.weights = model.weights * factor
        assert (model.step(x), model.twice(x)) == (3 * factor, 6 * factor)
        same(model.slope(x), model.weights)
    step = again(first.step, pickler)
    assert step.__wrapped__.__self__.step is step
    assert (first.step(x), again(first.twice, pickler)(x)) == (3, 6)


def test_a_deep_copy_of_an_object_takes_its_compiled_methods_along():
    model, f = copy.deepcopy(Model()), qiln.jit(norm)
    model.weights *= 2
    assert model.step(np.ones(3)) == 6
    assert copy.deepcopy(f) is f and copy.copy(f) is f


def test_data_stays_shared_with_the_rest_of_the_pickle():
    table, log = np.ones(2), [0]

    def f():
        log[0] += 1
        return table.sum()

    f, table, log = again((qiln.jit(f), table, log))
    table += 1
    assert (f(), log) == (4, [1])


def test_loading_leaves_the_processs_own_classes_alone():
    gain = 1

    class Scaler:
        def __call__(self, x):
            return gain * x

    f = again(qiln.jit(Scaler()))
    assert f(1) == 1
    gain = 2
    assert Scaler()(1) == 2


def counter(table, transform=qiln.jit):
    count = 0

    def inner(x):
        return x * table.sum()

    compiled = qiln.jit(inner)

    def f(x):
        nonlocal count
        count += 1
        return compiled(x) + count

    return transform(f)


def test_copies_share_their_code_and_nothing_else():
    data = pickle.dumps(counter(np.ones(2)))
    first = pickle.loads(data)
    assert [first(1.0) for _ in range(3)] == [3, 4, 5]
    second, other = pickle.loads(data), again(counter(np.ones(5)))
    assert [second(1.0), other(1.0), second(1.0), first(1.0), other(1.0)] == [3, 6, 4, 6, 7]
    assert (second.stats.compiles, other.stats.compiles) == (0, 0)


def circuit(shots=None, wires=1, seed=None, gate=qiln.RX):
    device = qiln.device("default.qubit", wires=wires, shots=shots, seed=seed)

    @qiln.qnode(device)
    def f(a):
        gate(a, 0)
        return qiln.probs()

    return f


def calls_back(k):
    result = qiln.ShapeDtypeStruct((), float)
    return qiln.jit(lambda a: qiln.pure_callback(lambda v: v * k[0], result, a))


@pytest.mark.parametrize(
    ("make", "variations"),
    [
        (lambda wires: circuit(wires=wires), [1, 2]),
        (lambda gate: circuit(gate=gate), [qiln.RX, qiln.RZ]),
        (lambda seed: circuit(shots=1000, seed=seed), [1, 1, 2]),
        (lambda k: qiln.jit(lambda a: a * k), [1, 2, 2.5, 1j]),
        (lambda k: qiln.jit(functools.partial(lambda k, a: a * k[0], [k])), [1, 2, 3]),
        (lambda f: qiln.jit(lambda a: f(a)), [np.sin, lambda a: a, lambda a: -a]),
        (lambda k: qiln.vmap(lambda a: a, in_axes=None, axis_size=k), [1, 2]),
        (lambda k: calls_back([k]), [2, 3]),
        (lambda k: qiln.jit(lambda a: np.random.default_rng().random(), seed=k), [1, 1, 2]),
    ],
)
def test_copies_that_differ_are_never_confused(make, variations):
    for variation in variations:
        f = make(variation)
        same(again(f)(1.0), f(1.0))


def test_shared_code_keeps_no_copy_alive():
    f = again(counter(np.ones(7), lambda f: qiln.jit(f, checks=False)))
    f(1.0)
    reference = weakref.ref(f.__wrapped__)
    del f
    gc.collect()
    assert reference() is None


def test_a_wrapper_of_a_compiled_function():
    def wrapped(inner):
        inner(0.5)
        return qiln.jit(functools.wraps(inner)(lambda a: 2 * inner(a)))

    for f in (wrapped(qiln.jit(norm)), wrapped(circuit())):
        same(again(f)(0.5), f(0.5))


def test_a_program():
    program = qiln.capture(norm)(rand(3))
    assert str(again(program)) == str(program)


def test_what_cannot_be_pickled_is_refused():
    lock, (_, pull_back) = threading.Lock(), qiln.vjp(np.sin, 1.0)
    loop = qiln.for_loop(3)(lambda i, a: a + i)
    with pytest.raises(TypeError, match="lock"):
        pickle.dumps(qiln.jit(lambda: lock))
    for value in (pull_back, qiln.jit(lambda: pull_back(1.0)), qiln.jit(lambda: loop(0))):
        with pytest.raises(pickle.PicklingError, match=r"cannot (be )?pickle"):
            pickle.dumps(value)


def test_a_newer_format_is_refused(monkeypatch):
    monkeypatch.setattr(pickles, "VERSION", 2)
    data = pickle.dumps(qiln.jit(norm))
    monkeypatch.undo()
    with pytest.raises(pickle.UnpicklingError, match=r"format 2, and this qiln reads .* up to 1"):
        pickle.loads(data)


_OPEN_ALL = """
    import pickle, sys
    from pathlib import Path
    import numpy as np

    for path in (path for folder in sys.argv[1:] for path in Path(folder).glob("*.pickle")):
        with path.open("rb") as file:
            (function, args), want = pickle.load(file), pickle.load(file)
        got = function(*args)
        for g, w in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
            np.testing.assert_allclose(g, w, 1e-9, 1e-12, err_msg=path.name, strict=True)
        print(path.stem)
"""


def strings_in(data):
    for _, argument, _ in pickletools.genops(data):
        if isinstance(argument, bytes) and argument.startswith(b"\x80\x05\x95"):
            yield from strings_in(argument)
        elif isinstance(argument, str):
            yield argument


def test_samples_of_every_format_open_in_a_new_process(script, tmp_path):
    subprocess.run([sys.executable, HERE / "pickle_samples.py", tmp_path], check=True)
    fresh = sorted(path.stem for path in tmp_path.glob("*.pickle"))
    assert len(fresh) >= 13
    assert sorted(script(_OPEN_ALL, tmp_path, HERE / "pickles_1").split()) == sorted(fresh * 2)

    words = {word for path in tmp_path.glob("*.pickle") for word in strings_in(path.read_bytes())}
    assert {"_unpickle", "source"} <= words and "bytecode" not in words
    assert not [word for word in words if re.match(r"qiln\.\w+\.", word)]


def test_functions_and_classes_of_a_script_reach_spawned_workers(script):
    assert "ok" in script("""
        import enum, multiprocessing, typing
        import numpy as np, qiln

        class Mode(enum.Enum):
            SUM, MAX = 1, 2

        class Result(typing.NamedTuple):
            value: float

        def work(f, *args):
            return f(*args), f.stats.compiles

        if __name__ == "__main__":
            GAIN = 2

            @qiln.jit
            def f(x, mode):
                return Result(GAIN * (x.sum() if mode is Mode.SUM and x[0] > 0 else x.max()))

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found = [pool.apply(work, (f, np.ones(n), Mode.SUM)) for n in (2, 3, 4)]
            assert found == [(Result(4), 1), (Result(6), 0), (Result(8), 0)], found
            print("ok")
    """)


def test_copies_share_code_for_the_functions_that_they_are_passed():
    def task(gain):
        table = np.array([gain])
        return qiln.jit(lambda g, x: g(x) - 1), lambda x: x * table[0]

    (first, g), (second, h) = (again(task(gain), cloudpickle) for gain in (2.0, 3.0))
    assert [first(g, 1.0), second(h, 1.0), second.stats.compiles] == [1, 2, 0]
    assert [first(h, 1.0), second(g, 1.0)] == [2, 1]


def test_a_pennylane_program():
    qml = pytest.importorskip("pennylane")
    from qiln.interop.pennylane.entry_qjit import qjit

    def program(offset):
        @qml.qnode(qml.device("default.qubit", wires=1))
        def circuit(a):
            qml.RX(a + offset[0] if a > 0 else 0.0, 0)
            return qml.expval(qml.Z(0))

        return qjit(circuit)

    for offset in (0.25, 0.5):
        f = program([offset])
        assert type(again(f)) is type(f)
        same(again(f)(1.0), np.cos(1 + offset))


def test_wrappers_have_the_annotations_of_their_function():
    def f(x: float) -> np.float64:
        return x

    device, sweep = qiln.device("default.qubit", wires=1), SimpleNamespace(submit=print)
    wrappers = [qiln.jit(f), qiln.grad(f), qiln.QNode(f, device), qiln.custom_jvp(f)]
    for wrapper in [*wrappers, *map(again, wrappers), qiln.vmap(f, executor=sweep)]:
        assert wrapper.__annotations__ == get_type_hints(wrapper) == f.__annotations__
        assert inspect.signature(wrapper) == inspect.signature(f)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_that_name_what_does_not_exist_yet():
    def f(n: Later, *, step: int = 1) -> Later:  # noqa: F821
        return 0 if n <= 0 else n + f(n - step)

    compiled = qiln.jit(f, static_argnames="step")
    copied = again(compiled)
    assert compiled(4) == copied(4) == 10
    assert copied.__annotations__ == {"n": "Later", "step": "int", "return": "Later"}

    class Later:
        pass

    assert compiled.__annotations__ == {"n": Later, "step": int, "return": Later}
