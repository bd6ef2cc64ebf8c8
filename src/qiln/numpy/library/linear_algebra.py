"""`np.linalg` on LAPACK, and the smaller products."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from qiln.numpy.library.registry import stands_for
from qiln.numpy.routines import as_factors, lapack, without_derivative
from qiln.trace.tracers import Unsupported

_RESULTS: Any = np.linalg._linalg


def _matrices(a: Any, square: bool = True) -> Any:
    a = np.asarray(a)
    if a.ndim < 2:
        raise LinAlgError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and a.shape[-1] != a.shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    return a


def _narrowed(results: Any, *inputs: Any) -> tuple[Any, ...]:
    """LAPACK works in double precision, but single-precision inputs give such results."""
    single = all(np.asarray(each).dtype.char in "fF" for each in inputs)
    return tuple([r.astype({"d": "f", "D": "F"}[r.dtype.char]) if single else r for r in results])


def _run(name: str, failure: str, *arrays: Any, **sizes: Any) -> tuple[Any, ...]:
    *results, failed = lapack(name, *arrays, **sizes)
    if failure and failed:
        raise LinAlgError(failure)
    return _narrowed(results, *arrays)


@stands_for(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = _matrices(a), np.asarray(b)
    if b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"solve: the shapes {a.shape} and {b.shape} have a mismatch")
    return _run("solve1" if b.ndim == 1 else "solve", "Singular matrix", a, b)[0]


@stands_for(np.linalg.inv)
def _inv(a: Any) -> Any:
    return _run("inv", "Singular matrix", _matrices(a))[0]


@stands_for(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Any:
    name = "cholesky_up" if upper else "cholesky_lo"
    return _run(name, "Matrix is not positive definite", _matrices(a))[0]


@stands_for(np.linalg.det)
def _det(a: Any) -> Any:
    return _run("det", "", _matrices(a))[0]


@stands_for(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    return _RESULTS.SlogdetResult(*_run("slogdet", "", _matrices(a)))


def _symmetric(name: str, a: Any, triangle: str) -> tuple[Any, ...]:
    if triangle.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    suffix = "_lo" if triangle.upper() == "L" else "_up"
    return _run(name + suffix, "Eigenvalues did not converge", _matrices(a))


@stands_for(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> Any:
    return _RESULTS.EighResult(*_symmetric("eigh", a, UPLO))


@stands_for(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _symmetric("eigvalsh", a, UPLO)[0]


def _general(name: str, a: Any) -> tuple[Any, ...]:
    if not np.isfinite(a).all():
        raise LinAlgError("Array must not contain infs or NaNs")
    results = _run(name, "Eigenvalues did not converge", _matrices(a))
    if not np.iscomplexobj(a) and (results[0].imag == 0).all():
        return tuple([each.real.copy() for each in results])
    return results


@stands_for(np.linalg.eig)
def _eig(a: Any) -> Any:
    return _RESULTS.EigResult(*_general("eig", a))


@stands_for(np.linalg.eigvals)
def _eigvals(a: Any) -> Any:
    return _general("eigvals", a)[0]


@stands_for(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a = _matrices(a, square=False)
    name = ("svd_f" if full_matrices else "svd_s") if compute_uv else "svd"
    results = _run(name, "SVD did not converge", a, p=min(a.shape[-2:]))
    return _RESULTS.SVDResult(*results) if compute_uv else results[0]


@stands_for(np.linalg.svdvals)
def _svdvals(x: Any, /) -> Any:
    return _svd(x, compute_uv=False)


@stands_for(np.linalg.qr)
def _qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "r"):
        raise Unsupported
    a = _matrices(a, square=False)
    count = min(a.shape[-2:])
    packed, scales, _ = lapack("qr_r_raw", without_derivative(a), overwrites=True, p=count)
    q, r = lapack("qr_reduced", packed, scales)[0], np.triu(packed[..., :count, :])
    q, r = _narrowed(as_factors(a, q, r), a)
    return r if mode == "r" else _RESULTS.QRResult(q, r)


@stands_for(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    a, b = _matrices(a, square=False), np.asarray(b)
    columns = _matrices(b[:, None] if b.ndim == 1 else b, square=False)
    if a.ndim != 2 or columns.ndim != 2 or len(a) != len(b):
        raise LinAlgError("Incompatible dimensions")
    cutoff = np.finfo(float).eps * max(a.shape) if rcond is None else rcond
    count = columns.shape[1]
    if b.ndim == 2:
        # LAPACK needs a right-hand side, so a column of zeros stands in for none.
        columns = np.zeros((len(b), max(count, 1)), b.dtype)
        columns[:, :count] = b
    x, residuals, rank, values, failed = lapack("lstsq", a, columns, cutoff, p=min(a.shape))
    if failed:
        raise LinAlgError("SVD did not converge in Linear Least Squares")
    x = np.where(len(a) > 0, x[:, :count], 0)  # Without equations, LAPACK leaves it unset.
    residuals = residuals[: count if rank == a.shape[1] and len(a) > a.shape[1] else 0]
    x, residuals, values = _narrowed([x[:, 0] if b.ndim == 1 else x, residuals, values], a, b)
    return x, residuals, rank, values


@stands_for(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = 1e-15) -> Any:
    a = _matrices(a, square=False)
    if a.dtype.kind not in "fc" and a.shape[-1] * a.shape[-2] == 0:
        return a.mT.copy()  # NumPy keeps the dtype of an empty matrix.
    u, values, vh = _svd(np.conjugate(a), full_matrices=False)
    large = values > rcond * values.max(axis=-1, keepdims=True, initial=0)
    return vh.mT @ (np.where(large, 1 / np.where(large, values, 1), 0)[..., None] * u.mT)


@stands_for(np.linalg.matrix_rank)
def _matrix_rank(A: Any, tol: Any = None) -> Any:
    if np.ndim(A) < 2 or np.ndim(tol):
        raise Unsupported
    values = _svdvals(A)
    if tol is None:
        largest = values.max(axis=-1, keepdims=True, initial=0)
        tol = largest * (max(A.shape[-2:]) * np.finfo(values.dtype).eps)
    return np.count_nonzero(values > tol, axis=-1)


@stands_for(np.linalg.cond)
def _cond(x: Any) -> Any:
    values = _svdvals(x)
    if values.shape[-1] == 0:
        raise LinAlgError("cond is not defined on empty arrays")
    return np.where(values[..., -1] == 0, np.inf, values[..., 0] / values[..., -1])[()]


@stands_for(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    a = _matrices(a)
    if n == 1:
        return a
    if a.dtype.kind not in "fc" and n < 0:
        raise LinAlgError("a negative power of an integer matrix cannot be compiled. Use floats")
    square = _inv(a) if a.dtype.kind in "fc" and n < 0 else a.copy()
    result, n = np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape).copy(), abs(n)
    while n:
        if n & 1:
            result = result @ square
        n >>= 1
        if n:
            square = square @ square
    return result


@stands_for(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    result = arrays[0]
    for array in arrays[1:]:
        result = np.dot(result, array)
    return result


@stands_for(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    x = x if x.dtype.kind in "fc" else x * 1.0
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if (
        ord is None
        or (isinstance(ord, str) and ord == "fro" and len(axes) == 2)
        or (len(axes) == 1 and ord == 2)
    ):
        squares = x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
        return np.sqrt(squares.sum(axes, keepdims=keepdims))
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(np.abs(x), ord, axes, keepdims)
    if len(axes) != 2 or ord not in (1, -1, 2, -2, np.inf, -np.inf, "nuc"):
        raise ValueError("Invalid norm order, or improper number of dimensions to norm.")
    x = np.moveaxis(x, axes, (-2, -1))
    sizes = _svdvals(x) if ord in (2, -2, "nuc") else np.abs(x).sum(-2 if ord in (1, -1) else -1)
    result = (
        sizes.sum(-1)
        if isinstance(ord, str)
        else sizes.max(-1, initial=0)
        if ord > 0
        else sizes.min(-1)
    )
    return np.expand_dims(result, axes) if keepdims else result


def _vector_norm(sizes: Any, ord: Any, axes: Any, keepdims: bool) -> Any:
    if ord == np.inf:
        return sizes.max(axes, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return sizes.min(axes, keepdims=keepdims)
    if ord == 0 or ord == 1:
        return (sizes if ord else sizes != 0).sum(axes, sizes.dtype, keepdims=keepdims)
    return (sizes**ord).sum(axes, keepdims=keepdims) ** (1 / ord)


@stands_for(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = np.array(a, ndmin=rank), np.array(b, ndmin=rank)
    blocks = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return blocks.reshape(tuple([m * n for m, n in zip(a.shape, b.shape, strict=True)]))[()]


@stands_for(np.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError("np.cross compiles for vectors of length 3 only")
    pairs = (1, 2), (2, 0), (0, 1)
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in pairs], axis=-1)


@stands_for(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /) -> Any:
    return (np.asarray(x1).conj()[..., None, :] @ np.asarray(x2)[..., None])[..., 0, 0][()]


@stands_for(np.matvec)
def _matvec(x1: Any, x2: Any, /) -> Any:
    return (x1 @ np.asarray(x2)[..., None])[..., 0]


@stands_for(np.vecmat)
def _vecmat(x1: Any, x2: Any, /) -> Any:
    return (np.asarray(x1).conj()[..., None, :] @ x2)[..., 0, :]
