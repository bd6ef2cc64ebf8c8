"""Matrix products on both sides of every threshold between tiles and BLAS."""

import numpy as np
import pytest
from oracle import rand, same

import qiln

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
