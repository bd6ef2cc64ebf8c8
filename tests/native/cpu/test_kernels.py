"""Kernels in every loop order, across the sizes at which vectors, blocks and threads begin."""

import itertools

import numpy as np
import pytest
from oracle import agree, expression, rand, same

import qiln
from qiln.native import abi
from qiln.native.llvm import engine
from qiln.optimize.core.simplify import _Simplifier

LAYOUTS = {
    "c": lambda a: a,
    "fortran": np.asfortranarray,
    "permuted": lambda a: a.swapaxes(0, 1).copy().swapaxes(0, 1),
    "rows": lambda a: np.concatenate([a, a], -1)[..., : a.shape[-1]],
    "reversed": lambda a: a[..., ::-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float64, np.int16, np.complex64])
def test_reductions_along_every_set_of_axes(layout, dtype):
    choices = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]

    def f(x):
        return [(x.sum(axes), (x * 2).max(axes)) for axes in choices]

    compiled = qiln.jit(f)
    for shape in [(2, 3, 4), (3, 5, 1100), (300, 40, 33), (2, 2, 70_001)]:
        x = LAYOUTS[layout]((rand(*shape) * 9).astype(int).astype(dtype))
        same(compiled(x), f(x))


@pytest.mark.parametrize(
    "source", ["x @ x", "x[:, None].sum(0)", "x[None].argmax(1)", "x[None] @ x"]
)
@pytest.mark.parametrize("simplifies", [True, False])
def test_long_reductions_whose_other_axes_have_size_one(source, simplifies, monkeypatch):
    if not simplifies:
        monkeypatch.setattr(_Simplifier, "rewrite", lambda self, node: None)
    agree(expression("x", source), (rand(5),), (rand(300_000),))


def test_every_length_around_the_vector_width():
    def f(x, flags):
        y = np.where(flags, np.exp(x), x[::-1])
        return y, y.sum(), flags.sum(), ~flags, np.arange(len(x)) * x

    calls = [(rand(n).astype(np.float32), rand(n, seed=1) > 0) for n in (0, *range(2, 70), 250_003)]
    agree(f, *calls)


def test_costly_work_on_scattered_elements():
    def f(x, index):
        x[::3] = np.exp(np.sin(x[::3]))
        return np.tanh(np.exp(x[index])), np.cos(np.exp(x[1::2]))

    agree(f, (rand(100), np.arange(-50, 50, 3)), (rand(5), np.arange(2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("has_blas", [True, False])
def test_products_of_any_layout(dtype, has_blas, monkeypatch):
    if not has_blas:
        monkeypatch.setattr(abi, "blas", lambda dtype: None)
    compiled = qiln.jit(lambda a, b: a @ b, abstracted_axes=({0: "m", 1: "k"}, {0: "k", 1: "n"}))
    layouts = [LAYOUTS[name] for name in ("c", "fortran", "rows", "reversed")][
        : 4 if has_blas else 2
    ]
    layouts.append(lambda a: np.broadcast_to(a[:1], a.shape))
    for m, k, n in [(5, 6, 7), (1, 6, 7), (5, 1, 7), (5, 6, 1), (1, 6, 1), (5, 0, 7), (0, 6, 7)]:
        unit = 1 + 1j * (np.dtype(dtype).kind == "c")
        a, b = ((rand(*s) * 5).round() * (unit if unit.imag else 1) for s in ((m, k), (k, n)))
        for left, right in zip(layouts, [*layouts[1:], layouts[0]], strict=True):
            pair = left(a.astype(dtype)), right(b.astype(dtype))
            same(compiled(*pair), pair[0] @ pair[1])
    assert ("qiln.matmul" in compiled.llvmir) == has_blas


def test_kernels_use_the_hosts_vectors():
    f = qiln.jit(lambda x: x * x + 1)
    f(rand(9))
    assert f"<{engine().vector_bytes // 4} x double>" in f.llvmir


def test_equal_kernels_are_compiled_once():
    f = qiln.jit(lambda x, y: (x * 2, y * 2))
    f(rand(3), rand(4))
    assert f.llvmir.count("define i64 @kernel") == 1
