"""Products that are folded, paired or fused give NumPy's results, errors and writes."""

import numpy as np
import pytest
from oracle import agree, expression, listed, rand, same

import qiln
from qiln import ops
from qiln.optimize.pipeline import optimize


def whole(*shape, seed=0, dtype=np.float64):
    """Small integers, whose sums are exact in any order."""
    return (rand(*shape, seed=seed) * 4).round().astype(dtype)


def count(kind, f, *args):
    return sum(isinstance(n.op, kind) for n in optimize(qiln.capture(f)(*args)).body.walk())


def vector_calls(dtype):
    for m, n in [(3, 2), (0, 4), (4, 0), (67, 500), (1031, 37), (6, 9000)]:
        yield tuple(whole(*s, seed=k, dtype=dtype) for k, s in enumerate([(m, n), (n,), (m,)]))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "source",
    listed("(y @ a, a @ x); (a @ x, a.T @ (2 * y)); (a @ x) @ a; a @ (y @ a); (a @ x, a @ -x)"),
)
def test_two_products_of_one_matrix(source, dtype):
    f, calls = expression("a, x, y", source), list(vector_calls(dtype))
    assert count(ops.MatVecPair, f, *calls[0]) == 1
    agree(f, *calls, *((np.asfortranarray(a), x, y) for a, x, y in calls[3:5]), compiles=None)


def test_different_windows_of_one_matrix():
    f = expression("a, x, y", "(a[:-1] @ x, y @ a, a @ (a @ x)[::-1][: len(x)])")
    agree(f, (whole(300, 200), whole(200), whole(300)))


def both(a, x, y, first, second):
    first += a @ x
    second += y @ a


def updated(a, x, y, first, second):
    a += np.outer(first, x)
    second += 2 * y @ a
    first += 3 * a @ second


@pytest.mark.parametrize("f", [both, updated])
def test_writes_before_a_misfit_are_kept(f):
    compiled, sizes = qiln.jit(f), [(300, 200), (200,), (300,), (300,), (200,)]
    ours, theirs = ([whole(*size, seed=k) for k, size in enumerate(sizes)] for _ in "12")
    compiled(*ours), f(*theirs)
    same(ours, theirs)
    for function, (a, x, y, *rest) in ((compiled, ours), (f, theirs)):
        with pytest.raises(ValueError, match="is different from"):
            function(a, x, np.ones(9), *rest)
    same(ours, theirs)


@pytest.mark.parametrize("source", listed("2 * a @ x; y @ abs(a); (a * a).T @ y; x @ (a - 1).T"))
def test_a_computed_matrix_is_not_stored(source):
    f, calls = expression("a, x, y", source), list(vector_calls(np.float64))
    assert count(ops.MatMul, f, *calls[0]) == 0
    agree(f, *calls)


@pytest.mark.parametrize(
    "source",
    listed("""
(a.swapaxes(2, 3) @ b).sum((0, 1)); (a.swapaxes(2, 3) @ b).sum(0); (a @ a.swapaxes(2, 3)).sum(1)
(a[:, ::2, :1].swapaxes(2, 3) @ b[:, ::2, :1]).sum((0, 1))
"""),
)
def test_a_sum_of_products_is_one_product(source):
    f = expression("a, b", source)
    calls = [(whole(n, 3, 5, 4), whole(n, 3, 5, 9, seed=1)) for n in (2, 0, 70)]
    assert count(ops.Kernel, f, *calls[0]) == 0
    agree(f, *calls)


def test_a_window_is_multiplied_where_it_lies():
    f = expression("a, b", "np.tensordot(a[:, 1:, 1:], b, 1)")
    calls = [(whole(3, 4, n, 5), whole(5, 17, seed=1)) for n in (3, 0, 60)]
    assert count(ops.Clone, f, *calls[0]) == 0
    agree(f, *calls)


def test_the_gradient_of_a_shared_matrix():
    stack, basis = rand(4, 5, 6), rand(6, 3, seed=1)
    slope = qiln.grad(lambda basis, stack: np.sum((stack[:, :, None] @ basis) ** 2))
    rows = stack.reshape(-1, 6)
    same(slope(basis, stack), 2 * rows.T @ rows @ basis)
    assert "a sum of products is one product" in slope.explain()


def test_symmetry_is_reported():
    compiled = qiln.jit(lambda x: np.cov(x))
    found = compiled(x := rand(70, 300))
    same(found, np.cov(x))
    assert np.array_equal(found, found.T) and "symmetric" in compiled.explain()


def test_every_stage_can_be_dumped_and_read_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    f, args = expression("a, x, y", "(a @ x, (y @ a).argmax())"), (rand(4, 3), rand(3), rand(4))
    same(qiln.jit(f, keep_intermediate="changed")(*args), f(*args))
    for path in tmp_path.rglob("*Pass.qiln"):
        program = qiln.parse(path.read_text())
        same(qiln.evaluate(program, *args), f(*args))
        if "FindPositions" in path.name:
            assert "matvec_pair" in str(program) and "position<" in str(program)
            assert "stablehlo.dot_general" in path.with_suffix(".mlir").read_text()
            same(qiln.jit(program)(*args), f(*args))
