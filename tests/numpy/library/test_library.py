"""The composite functions, each compiled once for two sets of sizes, with no help from NumPy."""

import numpy as np
import pytest
from oracle import (
    agree,
    agree_at_every_stage,
    agree_in_python,
    behaves_alike,
    define,
    expression,
    listed,
    rand,
    same,
)

import qiln

EXPRESSIONS = listed("""
np.sort(m, axis=0); np.argsort(v, kind="stable"); np.sort(m, axis=None)
np.argsort(np.round(m), axis=0); m.argsort(); np.sort(holes(m)); np.lexsort((v, np.round(v)))
np.unique(np.round(v)); np.unique(holes(m)); np.unique(np.round(m * 3), True, True, True)
np.unique(m > 0, return_counts=True); np.searchsorted(np.sort(v), m)
np.sort(v).searchsorted(v[0], "right"); np.digitize(m, [-0.5, 0, 0.5])
np.searchsorted(np.sort(holes(v)), holes(v)); np.digitize(v, [1, 0, -1], right=True)
np.isin(np.round(m * 3), [0, n]); np.union1d(v, m[0]); np.intersect1d(np.round(m), np.round(v))
np.setdiff1d(np.arange(9), [n, 1]); np.array_equal(m, m.T); np.array_equal(v, v * 1)
np.einsum("ij,kj->ik", m, m); np.einsum("ij,j", m, v); np.einsum("ii", m.T @ m); np.einsum("ji", m)
np.einsum("...j,j->...", m, v); np.einsum("i,j,kj->ik", v, v, m); np.einsum("ii->i", m.T @ m)
np.einsum("bij,bkj->bki", m[None], m[None]); np.einsum("ij,ij->", m, m); np.einsum("ij->j", m > 0)
np.tensordot(m, m, axes=(0, 0)); np.tensordot(m, m); np.tensordot(v, m, 0); np.kron(v, v)
np.kron(m, v); np.cross(m[:, :3], v[:3]); np.vecdot(m, v); np.matvec(m, v); np.vecmat(v, m.T)
np.linalg.vecdot(m, m); np.linalg.solve(spd(m), v); np.linalg.solve(spd(m)[None], m.T)
np.linalg.cholesky(spd(m)); np.linalg.eigvalsh(m.T @ m); np.linalg.inv(spd(m))
np.linalg.svd(m, compute_uv=False); np.linalg.svdvals(m); np.linalg.det(spd(m))
np.linalg.slogdet(spd(m) * 1j); np.linalg.eigh(np.diag(v) + 1, "U"); np.linalg.svd(m)
np.linalg.svd(m.T, False).Vh; np.linalg.qr(m); np.linalg.qr(m.T, "r"); np.linalg.pinv(m)
np.linalg.lstsq(m, m[:, 0] ** 2); np.linalg.lstsq(m.T, m.T[:, :2]); np.linalg.matrix_rank(m)
np.linalg.cond(m); np.linalg.matrix_power(spd(m), n - 3); np.linalg.multi_dot([m, m.T, m])
np.linalg.inv(spd(m).astype(np.float32)).dtype; np.linalg.norm(m, 2); np.linalg.norm(m, "nuc")
np.linalg.norm(m, 1); np.linalg.norm(m, -np.inf, keepdims=True); np.linalg.norm(v, 3)
np.linalg.norm(m, 0, axis=0); np.linalg.norm(m, "fro"); np.convolve(v, v)
np.convolve(v[:2], v, "same"); np.convolve(v, [1, 2], "valid"); np.convolve(m[:, 0], v, "same")
np.correlate(v, v[:2], "same"); np.correlate(v[:2] * 1j, v, "same")
np.correlate(v, m[:, 0], "full"); np.interp(v, np.linspace(-1, 1, len(v)), v)
np.interp(m * 2, np.sort(v), v, 5, 6); np.interp(0.1, np.sort(v), v); np.gradient(m)
np.gradient(v, 0.5); np.trapezoid(m, v); np.trapezoid(m, dx=2, axis=0); np.polyval(v, m)
np.polyval([1, n], v[0]); np.sinc(np.round(v, 1)); np.angle(v + 1j, deg=True)
np.nan_to_num(holes(m) / np.round(m)); np.median(v); np.median(m, axis=0)
np.median(holes(m), 1, keepdims=True); np.median(np.arange(n)); np.quantile(m, 0.3)
np.percentile(m, [0, 25, 100], axis=1); np.quantile(v.astype(np.float32), 0.25)
np.nanmedian(holes(m), axis=0); np.nanquantile(holes(m), 0.7)
np.nanpercentile(holes(m), [10, 90], 1); np.nansum(holes(m)); np.nanprod(holes(m), 0)
np.nanmean(holes(m), 1); np.nanvar(holes(m), 0, ddof=1); np.nanstd(holes(m)); np.nanmax(holes(m), 1)
np.nanmin(holes(v)); np.nanargmax(holes(m)); np.nanargmin(holes(m)); np.nancumsum(holes(m), 1)
np.nancumprod(holes(v)); np.nanmean(np.arange(n)); np.ptp(m, axis=0); np.average(m, 1, v + 2)
np.average(v, weights=v * v); np.cov(m); np.cov(v, v * v); np.cov(v); np.corrcoef(m)
np.cov(m, rowvar=False, bias=True); np.histogram(v, 4); np.histogram(m, n, (-0.5, 0.5), True)
np.histogram(v, [-1, 0, 0.2, 1], weights=v); np.histogram(np.arange(10 * n), 5); np.histogram(v * 0)
np.bincount((v > 0) * 2); np.bincount(np.arange(len(v)) % 2, v, n); np.pad(m, 1)
np.pad(v, (n, 0), constant_values=(7, 8)); np.pad(m, ((1, 2), (n, 0)), "edge")
np.pad(m, 2 * n, "wrap"); np.pad(m, 2 * n, "reflect"); np.pad(v, 2 * n, "symmetric")
np.roll(m, -1, axis=1); np.roll(m, n); np.roll(m, (1, n), (0, 1)); np.tile(v, 2)
np.tile(m, (n, 1, 2)); np.repeat(v, 2); m.repeat(n, axis=0); np.repeat(v, np.arange(len(v)))
np.fliplr(m); np.flipud(m); np.rot90(m); np.rot90(m, -1); np.split(m, [1, n]); np.array_split(v, 2)
np.hsplit(m, 3); np.vsplit(m, [2]); np.atleast_3d(v); np.dstack([m, m]); np.block([[m, m], [v, v]])
np.broadcast_arrays(m, v); np.delete(m, 1, 0); np.delete(v, [0, n % 3]); np.insert(v, 1, n)
np.insert(m, -1, v, axis=0); np.take_along_axis(m, np.argsort(m), 1); np.argwhere(m > 0)
np.compress(v > 0, m, 1); m.compress([True, False], 0); np.extract(m > 0, m)
np.select([v > 0.5, v > 0], [v, 2], -1); np.choose((v > 0) * 1, [v, 2])
np.unravel_index(m.argmax(), m.shape); np.ascontiguousarray(m.T); m.flat[n]
np.lib.stride_tricks.sliding_window_view(m, (2, 2)).sum((2, 3)); np.meshgrid(v, v[1:])
np.indices((n, 2)); np.meshgrid(v, v, [1, 2], indexing="ij", sparse=True); np.mgrid[0:n, 1 : len(v)]
np.mgrid[0:1:5j, 0:n:0.5]; np.ogrid[:n, :3]; np.mgrid[:n]
np.fromfunction(lambda i, j: i * j + n, m.shape); m[np.ix_([0, 1], v > 0)]; np.logspace(0, 1, n)
np.vander(v, 3); np.tril_indices(n); np.triu_indices(n, 1); np.diag_indices(n); np.hanning(n)
np.hamming(n - 1); np.blackman(len(v)); np.subtract.reduce(m); np.hypot.reduce(v)
np.fmax.reduce(holes(m), 1); np.logaddexp.accumulate(m, 1); np.divide.accumulate(v); np.modf(m * 9)
np.frexp(m); np.ldexp(v, n); np.spacing(v[0]); np.logaddexp2(m, v); np.bitwise_count(np.arange(n))
np.log2(v + 1j); np.reciprocal(np.arange(1, n)); m.ravel("F"); m.astype(int, order="C"); v.tolist()
m[:2, :2].sum().is_integer()
np.r_[v, 0, 1:n]; np.c_[m, m[:, 0]]; np.delete(v, (0, 1)); np.gradient(m, axis=[1, 0])
np.convolve(v, [np.inf, 1]); np.nanmean(np.arange(1, 7 + 0 * len(v)) * 2**60 + n)
np.roll(m, np.int8(n)); np.fromiter((x * 2 for x in v[[0, 1]]), float)
np.linalg.eigvals(np.triu(spd(m)) + 1j); np.linalg.eig(spd(m) * 1j).eigenvalues
np.abs(np.linalg.eigvals(spd(m))).max()
np.cumsum(m, axis=1); np.nonzero(m > 0); m.std(axis=0); np.trace(m.T @ m); np.triu(m)
np.linalg.solve(m.T @ m + np.eye(len(v)), v); np.linalg.cholesky(m.T @ m + np.eye(len(v)))
np.linalg.inv(m.T @ m + np.eye(len(v))); np.diff(v); np.meshgrid(v, v); m[..., -1]
np.add.outer(v, v); np.max(v / v[0] + np.nan); np.nanmean(np.where(v > 0, v, np.nan))
(v * 1j).conj().imag; np.abs(np.exp(1j * v)); np.arctan2(m, v); (v * 10).astype(np.int32) // 3
v % 0.3; np.sign(v)
""")
HELPERS = """
def holes(a):
    return np.where(a > 0.5, np.nan, a)

def spd(m):
    return m.T @ m + np.eye(m.shape[1])
"""
CALLS = (rand(4, 3), rand(3), 2), (rand(17, 9, seed=1), rand(9, seed=2), 5)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_expression(source):
    agree_at_every_stage(define(f"{HELPERS}\ndef f(m, v, n):\n    return {source}\n"), *CALLS)


STATEMENTS = listed("""
np.add.at(v, [0, 0, -1], 1); np.multiply.at(m, ([0, 0], [1, 1]), v[:2]); np.maximum.at(m, [1, 1], v)
np.negative.at(v, [0, 0, 1]); np.hypot.at(m, (slice(2), [0, 0]), 3); v.sort(); m.sort(axis=0)
m.T[0].sort(); np.put(m, [0, -1, 4], [1, 2]); np.put_along_axis(m, m.argmax(1)[:, None], 0, 1)
np.copyto(m, v, where=m > 0); np.putmask(m, m > 0, v)
np.fill_diagonal(m, n); m.flat[::4] = 0; np.modf(v * 9, v, m[0])
np.einsum("ij->j", m, out=v); m.astype(float, order="C", copy=False)[0] = 5; np.ix_(v)[0][0] = 7
return np.sum(abs(m), 0, out=np.zeros(len(v), int)); v[0] = np.sum((m // 1).flat == 0)
np.cumsum(np.full(len(v), 2**62), out=v); return (m // 1).flat != 0
""")


@pytest.mark.parametrize("statement", STATEMENTS)
def test_statement(statement):
    agree_at_every_stage(define(f"def f(m, v, n):\n    {statement}\n"), *CALLS)


@pytest.mark.parametrize(
    "source",
    listed("""
    np.linalg.inv(m); np.linalg.inv(np.zeros((n, n))); np.linalg.cholesky(-np.eye(n)); np.pad(v, -n)
    np.bincount(np.arange(n), v[:1])
    np.linalg.solve(np.eye(n), v); np.split(v, 2); np.bincount(-np.arange(n)); np.histogram(v / 0)
    np.convolve(v[:0], v); np.interp(v, v, v[1:]); np.quantile(v, n); np.nanargmax(v * np.nan)
    np.einsum("ij,i", m, v); np.tensordot(m, m, 1); np.repeat(v, -n); np.add.at(v, [n + 5], 1)
    np.unravel_index(99 * n, m.shape); np.subtract.reduce(v[:0]); np.average(v, weights=v * 0)
    """),
)
def test_bad_input_raises_what_numpy_raises(source):
    f = expression("m, v, n", source)
    with pytest.raises((ValueError, IndexError, ZeroDivisionError)):
        f(*CALLS[0])
    behaves_alike(f, CALLS[0])


@pytest.mark.parametrize(
    "source",
    listed("""
    np.fft.fft(v); np.fft.irfft2(np.fft.rfft2(m), m.shape); np.partition(v, 1)
    np.polyfit(v, v * v, 1); np.unwrap(v * 9); np.histogram2d(v, v, n); np.pad(v, n, "mean")
    np.unique(m > 0, axis=0); np.geomspace(1, 9, n); np.fft.fftfreq(len(v), 0.5)
    np.i0(v[0]); np.array_equiv(v, m)
    math.fsum(v); np.partition(v, n); np.quantile(np.arange(n), [0, 1])
    """),
)
def test_other_functions_are_left_to_numpy_with_one_warning(source):
    f = expression("m, v, n", source)
    agree(f, *CALLS, native=False)
    compiled = qiln.jit(f)
    with pytest.warns(qiln.PerformanceWarning, match="called in NumPy") as caught:
        same([compiled(*args) for args in CALLS], [f(*args) for args in CALLS])
    assert len(caught) == source.count("fft.") or len(caught) == 1
    assert caught[0].filename == f.__code__.co_filename


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
def test_a_function_left_to_numpy_raises_its_own_errors():
    behaves_alike(expression("v, n", "np.fft.fft(v, n)"), (rand(3), 4), (rand(3), -1), (rand(5), 2))


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
def test_a_dtype_that_depends_on_the_data_is_never_passed_off_as_another():
    f = qiln.jit(lambda x: np.real_if_close(x))
    same(f(np.array([1j, 2]) * 0), np.zeros(2))
    same(f(np.array([1j, 2])), np.array([1j, 2]))


@pytest.mark.parametrize(
    "source",
    listed("""
    np.place(v, v > 0, 1); np.array2string(v); np.apply_along_axis(lambda row: row, 0, v)
    np.shares_memory(v, v); v.tobytes(); (np.save('out', v), np.load('out.npy'))
    v.view(np.float16); np.trim_zeros(np.round(v))
    """),
)
def test_what_has_no_fixed_type_of_result_runs_in_python(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agree_in_python(expression("v", source), (rand(3),), (rand(4),))


def test_flat_sees_writes_ahead_of_it_and_does_not_start_again():
    def total(m):
        result = 0.0
        for value in m.flat:
            result += value
            m[-1, -1] += 1
        return result

    def resumed(m):
        elements = m.flat
        return next(iter(elements)), list(elements)

    behaves_alike(total, (rand(2, 3),), (rand(3, 2).T,))
    agree_in_python(resumed, (rand(2, 2),))
