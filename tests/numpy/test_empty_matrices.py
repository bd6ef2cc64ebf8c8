"""The factorisations of matrices that have no rows or no columns."""

import numpy as np
import pytest
from oracle import behaves_alike, expression, listed, rand, same

import qiln

pytestmark = pytest.mark.filterwarnings("error::qiln.PerformanceWarning")

SHAPES = [(3, 2), (0, 3), (3, 0), (0, 0)]
CALLS = listed("""
    svd(a); svd(a, full_matrices=False); svd(a, compute_uv=False); svdvals(a); qr(a); qr(a, "r")
    pinv(a); matrix_rank(a); cond(a); norm(a, 2, (-2, -1)); norm(a, -2, (-2, -1))
    norm(a, "nuc", (-2, -1)); norm(a, 1, (-2, -1)); norm(a, -np.inf, (-2, -1)); norm(a)
""")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("batch", "dtype"), [((), "f8"), ((2,), "c8"), ((0,), "i8")])
def test_factorisations(call, batch, dtype, capfd):
    calls = [((5 * rand(*batch, *shape)).astype(dtype),) for shape in SHAPES]
    assert behaves_alike(expression("a", f"np.linalg.{call}"), *calls).stats.compiles == 1
    assert capfd.readouterr() == ("", ""), "LAPACK complained of its arguments"


@pytest.mark.parametrize("columns", [[()], [(2,), (0,)]])
def test_least_squares(columns, capfd):
    calls = [(rand(*shape), rand(shape[0], *rest, seed=1)) for shape in SHAPES for rest in columns]
    behaves_alike(expression("a, b", "np.linalg.lstsq(a, b)"), *calls)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "call", ["svdvals(a)", "qr(a).R", "pinv(a)", "lstsq(a, a.sum(1))[0]", "norm(a, 'nuc')"]
)
def test_gradients(call):
    gradient = qiln.grad(expression("a", f"np.linalg.{call}.sum()"))
    for shape in SHAPES[1:]:
        same(gradient(rand(*shape)), np.zeros(shape))
