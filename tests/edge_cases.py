"""A use of each native function, for `numpy/test_edges.py`, on operands of any one dtype.

`a`, `b`: vectors. `m`, `w`: matrices with rows of that length. `s`: a square matrix of that size.
`x`, `y`: NumPy scalars. `p`, `q`: the same as Python numbers. `i`: indices into `a`.
`n`, `k`: small counts, which are NumPy integers if the dtype is one, and else Python's.
"""

import math

import numpy as np
from oracle import listed

_UFUNCS = {f for f in vars(np).values() if isinstance(f, np.ufunc) and not f.signature} - {np.isnat}
_TIES = ("maximum", "minimum", "fmax", "fmin")
_CALLS = {f.__name__: f"np.{f.__name__}({'a, b' if f.nin == 2 else 'a'})" for f in _UFUNCS}
_MATH = """acos acosh asin asinh atan atanh cbrt ceil cos cosh degrees erf erfc exp exp2 expm1 fabs
floor gamma isfinite isinf isnan isqrt log log10 log1p log2 radians sin sinh sqrt tan tanh
trunc"""

# Each element is right to a few ulp, and each zero has NumPy's sign.
EXACT = [call for name, call in sorted(_CALLS.items()) if name not in _TIES]
EXACT += [f"math.{name}(x)" for name in _MATH.split() if hasattr(math, name)]
EXACT += listed("""
math.atan2(x, y); math.copysign(x, y); math.fmod(x, y); math.hypot(x, y); math.hypot(x)
math.pow(x, y); math.log(x, y); math.gcd(x, y); math.lcm(x, y); math.isclose(x, y); math.prod(a)
math.isclose(p, q, rel_tol=0.5); math.dist(a, b); math.comb(n, k); math.perm(n, k)
math.factorial(n); math.prod([p], start=q); math.comb(x, 2); math.perm(x, 2)
p + q; p - q; p * q; p / q; p // q; p % q; p < q; p == q; -p; abs(p); p**2; divmod(p, q); p * 2j
1.5 + p; 2.0 - p; p / 2.0; 2.0 / p; p * 2.0; int(p); round(p); complex(p, q); pow(p, n, q)
pow(p, -1, q); x + y; x * y; x / y; x // y; x % y; x**2; abs(x); -x; x < q; x.item(); float(x)
a**2; a**0.5; a**-1; a**3; a + p; a < p; m + a; -m; m * w; np.add(m, w, out=m); np.negative(x)
np.multiply(m, 2, out=w, where=m != 0); np.add(x, y, out=...); np.add(m, w, dtype=complex)
np.add.outer(a, b); np.multiply.outer(a, 2); np.subtract.outer(1.5, m); np.add.outer(p, x)
np.multiply.reduce(m); np.multiply.reduce(a, out=...); np.subtract.reduce(m, 1)
np.bitwise_and.reduce(a); np.logical_xor.reduce(m); np.hypot.reduce(a); np.add.accumulate(m, 1)
np.multiply.accumulate(a); np.subtract.accumulate(m); np.add.accumulate(a, out=...)
np.add.at(a, i, x); np.multiply.at(a, i, y); np.negative.at(a, i); np.subtract.at(a, i, b[i])
np.prod(a); np.prod(m); m.prod(0); m.prod(1, keepdims=True); np.prod(a, initial=x); np.nanprod(m, 1)
np.prod(a, where=b != 0); np.cumprod(m, 0); a.cumprod(); np.nancumprod(a); np.cumsum(m, 1)
m.cumsum(); np.nancumsum(m, 0); np.all(m, 0); m.all(); np.any(a); m.any(1); np.count_nonzero(m, 0)
np.count_nonzero(a); np.argmax(a); m.argmax(0); np.argmin(m); m.argmin(1); np.nanargmax(a)
np.nanargmin(m, 1); np.diff(m); np.diff(a, k); np.angle(a); np.real(m); np.imag(m); m.real; m.imag
m.conj(); m.conjugate(); np.nan_to_num(m); np.round(m); m.round(1); np.around(a, -1); np.round(x)
np.isclose(a, b); np.allclose(a, b, equal_nan=True); np.array_equal(a, b); np.iscomplexobj(a)
np.isrealobj(a); np.isscalar(x); np.result_type(a, p); np.where(m != 0, m, w); np.where(a, b, -3)
np.where(a, 300, b); np.where(a, b, p); np.where(m); np.nonzero(a); m.nonzero(); np.flatnonzero(m)
np.argwhere(m); np.select([a != 0, b != 0], [a, b], 1); np.choose(i % 2, [a[i], x])
(i % 2).choose([x, y]); np.compress(a, m, 1); a.compress(b); np.extract(m, w); np.take(m, i, 1)
a.take(i); np.take_along_axis(a, i, 0); np.put(a, i, b); m.put(i, x); np.put_along_axis(a, i, x, 0)
np.putmask(m, w != 0, a); np.copyto(m, a); np.fill_diagonal(m, x); m.fill(x); m[:, i]; m[m != 0]
m[k:n]; a[::-1]; a[k]; m.flat[k]; m.T; m.mT; m.dtype; m.shape; m.size; m.ndim; m.itemsize; m.nbytes
a.tolist(); np.shape(m); np.ndim(m); np.size(m); np.size(m, 1); np.transpose(m); m.transpose(1, 0)
np.swapaxes(m, 0, 1); m.swapaxes(0, 0); np.moveaxis(m, 0, 1); np.reshape(m, -1); m.reshape(k, -1)
m.reshape(m.shape[::-1], order="F"); np.ravel(m); m.ravel("F"); m.flatten(); np.squeeze(m[None], 0)
m.squeeze(); np.expand_dims(m, 1); np.atleast_1d(x); np.atleast_2d(a); np.atleast_3d(m); np.flip(m)
np.fliplr(m); np.flipud(m); np.rot90(m, k); np.roll(m, k); np.roll(m, n, 1); np.tile(m, 1)
np.tile(m, k + 2); np.tile(a, (int(k), int(n)))
np.repeat(m, k, 0); a.repeat(n); np.pad(m, k); np.pad(a, (k, n), "reflect")
np.pad(m, n, "wrap"); np.pad(a, k, constant_values=x); np.broadcast_to(a, (k, len(a)))
np.broadcast_arrays(m, a); np.lib.stride_tricks.sliding_window_view(a, k); np.diagonal(m)
m.diagonal(k); np.diag(a, k); np.diag(m); np.tril(m, k); np.triu(m); np.concatenate([m, w])
np.concatenate([m, w], 1); np.stack([m, w]); np.stack([a, b], 1); np.vstack([m, a])
np.hstack([m, w]); np.dstack([m, w]); np.column_stack([a, b]); np.block([[m, w], [w, m]])
np.append(a, x); np.append(m, w, 0); np.insert(a, k, x); np.insert(m, k, a, 0); np.delete(m, k, 1)
np.delete(a, i); np.split(a, [k]); np.array_split(m, n); np.hsplit(m, [k]); np.vsplit(m, 1)
np.r_[a, x, b]; np.c_[a, b]; np.array(m); np.array([x, y]); np.array(m, order="C"); np.asarray(m)
np.asarray(m, order="F"); np.asanyarray(m); np.ascontiguousarray(m); np.from_dlpack(m); np.copy(m)
np.concatenate([a, 2.5, p], axis=None); np.append(a, 2.5)
np.asfortranarray(m); np.require(m, None, "F"); m.view(f"u{min(m.itemsize, 8)}")
m.copy(); m.copy("F"); m.astype(complex); np.astype(m, bool); m.astype(m.dtype, copy=False)
np.fromiter(a, a.dtype); np.zeros((n, k), a.dtype); np.ones((n, k), a.dtype, "F"); np.full(n, x)
np.empty(n, a.dtype).shape; np.ndarray((n, k), a.dtype).shape; np.zeros_like(m); np.ones_like(m)
np.empty_like(m).shape; np.full_like(m, x); np.eye(n, k, k, a.dtype); np.identity(n); np.tri(n, k=k)
np.arange(n); np.arange(k, n); np.arange(n, k, -1); np.indices((n, k)); np.mgrid[k:n, :n]
np.ogrid[:n, k:n]; np.mgrid[:n, :k]; np.meshgrid(a, b); np.ix_(i, i)
np.fromfunction(np.subtract, (n, k))
np.tril_indices(n, k); np.triu_indices(n, k); np.diag_indices(n); np.unravel_index(k, (n, n))
np.outer(a, b); np.kron(m, a); np.vander(a, n); np.searchsorted(np.sort(a), b)
np.sort(a).searchsorted(x, "right"); np.digitize(a, np.sort(b)); np.isin(m, b); np.lexsort((a, b))
np.argsort(m, 0, stable=True); a.argsort(kind="stable"); np.sort(a, stable=True); x in a
np.isin(a, [-1, 300]); np.bincount(i); np.bincount(a.astype(bool), minlength=n)
np.append(a, 2); np.r_[a, 300]; np.insert(a, 0, -1); m.fill(-1)
np.copyto(m, 300); np.putmask(a, b != 0, 2.5); np.pad(a, 1, constant_values=-1); np.outer(a, 2)
np.searchsorted(np.sort(a), 300); np.select([a != 0], [b], 300); np.choose(i % 2, [a[i], 2.5])
np.full_like(m, -1); np.stack([x, 2]); np.isclose(a, 1); np.where(a, b, None); np.sum(x); np.prod(x)
np.positive(m[..., None] * a); np.prod(m[..., None] * a, (0, 2)); np.cumprod(m[None].T, 1)
""")

# Which of two equal zeros comes first, or is the larger, differs between NumPy's own builds.
TIED = [_CALLS[name] for name in _TIES]
TIED += listed("""
np.max(a); m.max(0); np.amax(m, 1, initial=x); np.min(m); m.min(1); np.amin(a, keepdims=True)
np.nanmax(m, 0); np.nanmin(a); np.ptp(m, 0); np.maximum.accumulate(a); np.fmin.reduce(m)
np.maximum.at(a, i, x); np.clip(a, b, x); m.clip(0, 300); np.clip(m, -3, None); np.sort(m, 0)
m.sort(); a[np.argsort(a)]; np.unique(m); np.unique(a, True, True, True); np.union1d(a, b)
np.intersect1d(a, b); np.setdiff1d(a, b); np.median(a); np.median(m, 0); np.nanmedian(a)
np.quantile(a, 1); np.quantile(a, 0); np.quantile(a, 0.5); np.quantile(m, [0.0, 0.3, 1.0], 1)
np.quantile(a, [0, 1]); np.percentile(a, 100); np.percentile(m, [25, 50], 0); np.percentile(a, n)
np.nanquantile(a * 1.0, 1); np.nanquantile(m, np.float32([0.5, 1]), 1)
np.nanpercentile(a, 50)
min(a); max(p, q)
np.histogram(a, n); np.histogram(a, np.sort(b)); np.histogram(a, 3, (k, n))
""")
if np.lib.NumpyVersion(np.__version__) >= "2.5.0":
    TIED += listed("np.sort(m, 0, descending=True); a.sort(descending=True)")
    EXACT += listed("np.argsort(a, stable=True, descending=True); np.sort(a, descending=False)")

# These add, in any order. They are tried without the values that would overflow or cancel in some.
SUMMED = listed("""
m.dot(2)
np.sum(a); m.sum(0); np.sum(m, 1, keepdims=True); np.add.reduce(m, None); np.nansum(m, 0); sum(a)
sum(a, 0.0); sum(a, p); sum(m); sum([p, q, p]); np.mean(m, 0); a.mean(); np.nanmean(m, 1); np.var(a)
m.var(0, ddof=k); np.std(m, 1); a.std(ddof=n); np.nanvar(a, ddof=k); np.nanstd(m, 0); np.average(m)
np.average(m, 1, a); np.trace(m); m.trace(k); np.cov(m); np.cov(a, b, ddof=k); np.corrcoef(a, b)
np.matmul(m, w.T); m @ a; a @ b; np.dot(m, s); a.dot(2); m.dot(s); np.inner(m, w)
np.vdot(m, w)
np.vecdot(m, a); np.matvec(m, a); np.vecmat(a, s); np.tensordot(m, w); np.einsum("ij,kj", m, w)
np.einsum("ij->j", m); np.einsum("ij->ji", m); np.einsum("ii->i", s); np.einsum("ij,j->ij", m, a)
np.cross(a, b); np.convolve(a, b); np.convolve(a, b[:2], "same"); np.correlate(a, b, "full")
np.polyval(a[:3], m); np.trapezoid(a); np.trapezoid(m, b); np.gradient(m); np.gradient(a, k)
np.interp(a, np.arange(len(b)), b); np.interp(a, [-1, 0, 2], [x, y, 1]); np.sinc(a)
np.linspace(x, y, n); np.linspace(p, q, n + 1, False, True); np.logspace(k, n, n); np.hanning(n)
np.hamming(n); np.blackman(n); np.bincount(i, a[i]); np.histogram(np.arange(len(a)), 3, weights=a)
np.histogram(i, [0, 1, 9], weights=np.isfinite(a) * 0.5); np.histogram(a, 2, (-3, 3), True)
np.linalg.norm(a); np.linalg.norm(m); np.linalg.norm(m, 1); np.linalg.norm(m, np.inf, 1)
np.linalg.norm(a, k); np.linalg.vecdot(a, b); np.linalg.multi_dot([m, s, a])
np.linalg.vector_norm(m, ord=k); np.linalg.matrix_norm(m)
np.linalg.matrix_power(s, k); np.nanmedian(m, 1); math.lgamma(x)
""")

# LAPACK may hang or print on an infinity, and rounding decides the rank of a singular matrix.
FACTORED = listed("""
np.linalg.solve(s, a); np.linalg.solve(s, m.T); np.linalg.inv(s); np.linalg.det(s)
np.linalg.slogdet(s); np.linalg.cholesky(s); np.linalg.eigh(s); np.linalg.eigvalsh(s)
np.linalg.eig(s); np.linalg.eigvals(s); np.linalg.svd(m); np.linalg.svdvals(m); np.linalg.qr(m)
np.linalg.lstsq(s, a); np.linalg.pinv(m); np.linalg.matrix_rank(m); np.linalg.cond(s)
np.linalg.norm(m, 2); np.linalg.matrix_power(s, -1)
""")

# Kinds of dtype, or empty operands, on which NumPy's own result is an accident.
EXCUSED = {
    # Its arithmetic on an unsigned count wraps, or it rejects one.
    **dict.fromkeys(
        listed("""
        np.tril(m, k); np.tri(n, k=k); np.tril_indices(n, k); np.triu_indices(n, k); np.pad(m, k)
        np.pad(a, (k, n), "reflect"); np.pad(m, n, "wrap"); np.pad(a, k, constant_values=x)
        np.arange(k, n); np.arange(n, k, -1); np.mgrid[k:n, :n]; np.ogrid[:n, k:n]
        np.cov(a, b, ddof=k); np.diag_indices(n)
        """),
        ("u",),
    ),
    # It casts a float that is out of range.
    "np.around(a, -1)": ("u",),
    "np.histogram(np.arange(len(a)), 3, weights=a)": ("u",),
    # Its scalars order complex NaNs differently from its arrays.
    "x < q": ("c",),
    # The result has another dtype or rank.
    **dict.fromkeys(
        ["np.bincount(i, a[i])", "np.cov(m)", "np.nanquantile(m, np.float32([0.5, 1]), 1)"],
        ("empty",),
    ),
}
