"""What may be passed to a compiled function besides plain arrays, and what is refused."""

import types
import warnings

import numpy as np
import pytest
from oracle import agree, behaves_alike, rand, same

import qiln


def norm(x):
    return np.sqrt(np.sum(x * x))


@pytest.mark.parametrize(
    "argument",
    [
        np.array(["a"]),
        np.array([1, None]),
        np.zeros(2, "i4,f8"),
        np.array(["2020"], "M8[Y]"),
        np.ma.array([1.0, 2.0], mask=[0, 1]),
        np.float16(1),
        [np.ones(2, np.float16)],
    ],
)
def test_python_handles_the_arguments_that_have_no_native_form(argument):
    f = behaves_alike(lambda values: np.sum(values), (np.ones(2),), (argument,))
    with warnings.catch_warnings(action="error"):
        assert f(np.ones(3)) == 3
    with pytest.raises(TypeError, match=r"values(\[0\])? is a.* cannot be captured"):
        qiln.capture(lambda values: np.sum(values))(argument)


@pytest.mark.parametrize(("argument", "name"), [(2**70, "values"), ([1, -(2**64)], r"values\[1\]")])
def test_huge_ints_are_refused_by_name(argument, name):
    f = qiln.jit(lambda values: np.sum(values))
    assert (f(1), f([1, 2])) == (1, 3)
    with pytest.raises(OverflowError, match=f"{name} is .* 64-bit"):
        f(argument)


def test_foreign_byte_order_and_misalignment():
    f, x = qiln.jit(norm), rand(50)
    f(x)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), offset=1)
    same((f(x.astype(">f8")), f(misaligned)), (norm(x), norm(x)))


def test_lists_scalars_and_arrays_without_axes():
    def f(x):
        return np.sum(x), np.sin(x), np.ones(1, np.float32) * x, x * 2

    values = [1, 2.5], [[1, 2], [3, 4]], (True, 2), [], np.float32(2), np.int16(3), np.array(1.5)
    agree(f, *((value,) for value in values), compiles=None)


class Series:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return np.array(self.data, dtype, copy=copy)


class Exporter:
    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)


def of_a_library(**members):
    """A class that qiln cannot see into."""
    members = {"__init__": Series.__init__, "__array__": Series.__array__} | members
    return type("Foreign", (), members | {"__module__": types.__name__})


@pytest.mark.parametrize("kind", [Series, of_a_library()], ids=["the user's", "a library's"])
def test_an_object_with_an_array_is_converted_where_numpy_would(kind):
    def f(x, y):
        return np.sum(x), np.exp(x), y * x, x - y, np.stack([x, y]), np.array(x, np.float32)

    compiled = qiln.jit(f)
    for n in (3, 5):
        x = kind(rand(n))
        same(compiled(x, rand(n, seed=1)), f(x, rand(n, seed=1)))
        x.data *= 2
        same(compiled(x, rand(n, seed=1)), f(x, rand(n, seed=1)))
    assert compiled.stats.compiles == 1


def test_dlpack():
    f = qiln.jit(lambda x: np.from_dlpack(x) * 2)
    same([f(Exporter(rand(3))), f(Exporter(rand(4))), f(rand(2))], [rand(n) * 2 for n in (3, 4, 2)])
    assert f.stats.compiles == 2


def test_a_captured_object_is_converted_at_each_call():
    table = of_a_library()(np.ones(3))
    f = qiln.jit(lambda: np.sum(table))
    assert f() == 3
    table.data = np.ones(4)
    assert f() == 4


@pytest.mark.parametrize(
    "f", [lambda x: np.sum(x), lambda x: x.sum(), lambda x: x * 2.0, lambda x: x * np.ones(2)]
)
def test_a_librarys_own_meanings_are_kept(f):
    own = eval(compile("lambda *_, **__: 'its own'", types.__file__, "eval"), vars(types))
    x = of_a_library(sum=own, __mul__=own)(rand(2))
    assert f(x) == "its own"
    assert qiln.jit(f)(x) == "its own"
    same(qiln.jit(lambda x: f(np.asarray(x)))(x), f(x.data))


def test_a_write_to_the_array_that_an_object_offers_reaches_it():
    def f(x):
        np.asarray(x)[0] = 1
        return np.asarray(x).sum()

    assert qiln.jit(f)(x := of_a_library()(np.zeros(2))) == 1
    assert x.data.tolist() == [1, 0]


def test_arrays_of_the_array_api_are_arrays():
    jax = pytest.importorskip("jax")
    f = qiln.jit(norm)
    for n in (3, 4):
        x = rand(n).astype(np.float32)
        same(f(jax.numpy.asarray(x)), norm(x))
    assert f.stats.compiles == 1


def test_a_memory_map_is_read_and_written_in_place(tmp_path):
    def double(x):
        x *= 2
        return x.sum()

    np.save(path := tmp_path / "x.npy", np.ones(3))
    assert qiln.jit(double)(np.load(path, "r+")) == 6 == np.load(path).sum()
    with pytest.raises(ValueError, match="read-only"):
        qiln.jit(double)(np.load(path, "r"))
