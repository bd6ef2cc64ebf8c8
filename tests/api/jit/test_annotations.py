"""Code that is asked for before any call is compiled from the function's annotations."""

import numpy as np
import pytest

import qiln

VECTOR = qiln.ShapeDtypeStruct((3,), np.float32)
FLAGS = {"on": bool}


def test_mlir_from_annotations():
    @qiln.qjit
    def double(x: float):
        return 2 * x

    assert double.stats.compiles == 0
    assert "func.func" in double.mlir
    assert double(1.5) == 3
    assert double.stats.compiles == 1
    assert double(2) == 4 and type(double(2)) is int


def test_arrays_trees_strings_and_defaults():
    @qiln.jit
    def f(x: "VECTOR", pair: tuple[int, np.float32], /, power=2, *, flags: FLAGS):
        return x**power * pair[0] + pair[1] if flags["on"] else x

    assert "f32" in qiln.debug.get_compilation_stage(f, "traced")
    got = f(np.full(5, 2, np.float32), (3, np.float32(1)), flags={"on": True})
    assert got.tolist() == [13] * 5
    assert f.stats.compiles == 1


def test_jaxs_abstract_arrays():
    jax = pytest.importorskip("jax")

    @qiln.jit(target="mlir", dynamic=False)
    def f(x: jax.core.ShapedArray((2, 3), np.float32), k: jax.numpy.int32):
        return np.sum(x) * k

    assert "tensor<2x3xf32>" in f.mlir


def vague(x: np.ndarray):
    return x


def unknown(x: "Missing"):  # noqa: F821
    return x


def listed(x: int):
    return {str(k): k for k in range(x)}


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (vague, {}, "gives no dtype and shape"),
        (unknown, {}, "'Missing' is not defined"),
        (listed, {}, "depends on the value of x"),
        (listed, {"static_argnums": 0}, "depends on the value of x"),
    ],
)
def test_annotations_that_will_not_do_spoil_no_call(function, options, words):
    compiled = qiln.jit(function, **options)
    with pytest.raises(ValueError, match=words):
        _ = compiled.mlir
    assert compiled(2) == function(2)
    assert "func.func" in compiled.mlir
