"""Matrix products on both sides of every threshold between tiles and BLAS."""

import numpy as np
import pytest
from oracle import rand, same

import qiln
from qiln.native.llvm import engine

product = qiln.jit(lambda a, b: a @ b)
SIZES = [
    *((m, k, n) for m in (2, 6, 7) for k in (2, 129) for n in (3, 8, 16, 17, 33)),
    *((1000, 5, 40), (5, 40, 3001), (20, 3000, 9), (130, 128, 700), (129, 129, 129), (0, 4, 3)),
    (3, 0, 4),
]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda a: a[::-1, ::-1]])
def test_matrices(dtype, layout):
    for m, k, n in SIZES:
        a, b = (
            layout(rand(*shape, seed=n).round(1) * 10).round().astype(dtype)
            for shape in ((m, k), (k, n))
        )
        same(product(a, layout(b)), a @ layout(b))


@pytest.mark.parametrize(
    "shape", [(3, 70, 20, 50), (500, 3, 3, 3), (2, 130, 130, 130), (2, 3, 9, 5, 4)]
)
def test_stacks(shape):
    (*batch, m, k, n), product = shape, qiln.jit(lambda a, b: a @ b)
    a, b = rand(*batch, m, k), rand(*batch, k, n, seed=1)
    same(product(a, b), a @ b)
    same(product(a, b[0]), a @ b[0])
    same(product(a, b[..., :1]), a @ b[..., :1])


def test_an_infinity_stays_in_its_row_and_column():
    a, b = rand(7, 4), rand(4, 9)
    a[6, 0], b[1, 8] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        same(product(a, b), a @ b)


def whole(*shape, seed=0, dtype=np.float64):
    return (rand(*shape, seed=seed) * 4).round().astype(dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_few_rows_long_sums_and_several_blocks(dtype):
    product = qiln.jit(lambda a, b: a @ b)
    sizes = [(m, 300, 2100) for m in (2, 5, 8, 16, 17)] + [(13, 9000, 11), (1700, 70, 600)]
    sizes += [(1, 9000, 3), (1, 5000, 70), (1, 70, 5000), (101, 1100, 300)]
    for m, k, n in sizes:
        a, b = whole(m, k, dtype=dtype), whole(k, n, seed=1, dtype=dtype)
        for left, right in ((a, b), (np.asfortranarray(a), np.asfortranarray(b))):
            assert np.array_equal(product(left, right), a @ b)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
def test_a_matrix_times_its_transpose_is_exactly_symmetric(dtype):
    both = qiln.jit(lambda a: (a @ a.swapaxes(1, 2), a.swapaxes(1, 2) @ a))
    for shape in [(2, 5, 3), (2, 13, 11), (2, 900, 11), (3, 50, 61), (2, 53, 1100), (2, 300, 270)]:
        a = (rand(*shape) + (1j if dtype is np.complex128 else 0)).astype(dtype)
        for got, want in zip(both(a), (a @ a.swapaxes(1, 2), a.swapaxes(1, 2) @ a), strict=True):
            np.testing.assert_allclose(got, want, atol=2e4 * np.finfo(dtype).eps)
            assert np.array_equal(got, got.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_stacks_that_share_one_factor(dtype):
    def f(a, b):
        return a @ b, a[:, :, :1] @ b, a[:, 1:, 1:] @ b, b.T @ a[..., 0, :, None], a @ b[:, 0]

    a, b = whole(5, 40, 3, 9, dtype=dtype), whole(9, 20, seed=1, dtype=dtype)
    same(qiln.jit(f)(a, b), f(a, b))


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_widths_of_vectors(vector_bytes, monkeypatch):
    """Large products then go to BLAS."""
    monkeypatch.setattr(engine(), "vector_bytes", vector_bytes)

    def f(a, b):
        return a @ b, a.T @ a, b @ b.T, a[:3] @ b, a @ b[:, 0], a[:, 0] @ a, (a @ a[0]) @ a

    compiled = qiln.jit(f)
    for m, k, n in [(7, 5, 3), (50, 61, 45), (260, 131, 140)]:
        same(compiled(a := whole(m, k), b := whole(k, n, seed=1)), f(a, b))
