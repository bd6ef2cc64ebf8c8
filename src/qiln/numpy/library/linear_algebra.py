"""`np.linalg`, on top of LAPACK, and the products `kron`, `cross`, `vecdot` and the like."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from qiln.numpy.base import (
    NUMPY_VERSION,
    as_factors,
    as_pseudoinverse,
    magnitude,
    without_derivative,
    without_derivative_at_zeros,
)
from qiln.numpy.functions import lapack
from qiln.numpy.library.registry import stands_for
from qiln.trace.core import Unsupported

_RESULTS: Any = np.linalg._linalg
_ALWAYS_COMPLEX = NUMPY_VERSION >= (2, 5)
"""Whether `eig` gives complex arrays even if all the eigenvalues are real."""
_CROSS_IN_PLANE = NUMPY_VERSION < (2, 5)
_NEGLIGIBLE = 1e-12
"""A cutoff below this drops only singular values that stand for zeros."""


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
    """LAPACK runs in double precision. Round the results if all inputs were single precision."""
    single = all(np.asarray(each).dtype.char in "fF" for each in inputs)
    return tuple([r.astype({"d": "f", "D": "F"}[r.dtype.char]) if single else r for r in results])


def _run(name: str, failure: str, *arrays: Any, **sizes: Any) -> tuple[Any, ...]:
    """Call LAPACK. If it fails, raise `LinAlgError` with `failure`, unless that is empty."""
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


def _guarded(vectors: Any, values: Any) -> Any:
    """In single precision, columns whose values differ only by rounding have no derivative.

    The rules of LAPACK's routines do the same for double precision, which is all that they see.
    """
    if values.dtype.char not in "fF":
        return vectors
    noise = 4 * np.finfo(values.dtype).eps * np.abs(values).max(-1, keepdims=True, initial=0)
    is_near = np.abs(values[..., None] - values[..., None, :]) <= noise[..., None]
    source = np.where(is_near.sum(-1) > 1, values - values, 1)
    return without_derivative_at_zeros(vectors, source[..., None, :])


@stands_for(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> Any:
    values, vectors = _symmetric("eigh", a, UPLO)
    return _RESULTS.EighResult(values, _guarded(vectors, values))


@stands_for(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _symmetric("eigvalsh", a, UPLO)[0]


def _general(name: str, a: Any) -> tuple[Any, ...]:
    if not np.isfinite(a).all():
        raise LinAlgError("Array must not contain infs or NaNs")
    values, *vectors = _run(name, "Eigenvalues did not converge", _matrices(a))
    results = (values, *[_guarded(each, values) for each in vectors])
    if not _ALWAYS_COMPLEX and not np.iscomplexobj(a) and (results[0].imag == 0).all():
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
    if not compute_uv:
        return results[0]
    u, values, vh = results
    if not full_matrices:
        u, vh = _guarded(u, values), _guarded(vh.mT, values).mT
    return _RESULTS.SVDResult(u, values, vh)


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
    if rcond is not None and cutoff > _NEGLIGIBLE and rank < len(values):
        x = (_pinv(a, cutoff) @ columns[:, :count]).astype(x.dtype)  # LAPACK's rule drops nothing.
    residuals = residuals[: count if rank == a.shape[1] and len(a) > a.shape[1] else 0]
    x, residuals, values = _narrowed([x[:, 0] if b.ndim == 1 else x, residuals, values], a, b)
    return x, residuals, rank, values


@stands_for(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None) -> Any:
    a, rcond = _matrices(a, square=False), 1e-15 if rcond is None else rcond
    if np.ndim(rcond):
        raise Unsupported
    if NUMPY_VERSION < (2, 6) and a.dtype.kind not in "fc" and a.shape[-1] * a.shape[-2] == 0:
        return a.mT.copy()  # NumPy keeps the dtype of an empty matrix.
    u, values, vh = _svd(np.conjugate(a), full_matrices=False)
    largest = values.max(axis=-1, keepdims=True, initial=0)
    large = values > rcond * largest
    inverse = vh.mT @ (np.where(large, 1 / values, 0)[..., None] * u.mT)
    if rcond > _NEGLIGIBLE and (~large & (values > _NEGLIGIBLE * largest)).any():
        return inverse  # What was cut off still turns the singular vectors that stay.
    return as_pseudoinverse(a, inverse)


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
    if n == 0:
        result = np.empty_like(a)
        result[...] = np.eye(a.shape[-1], dtype=a.dtype)
        return result
    return _power(_inv(a), -n) if n < 0 else _power(a.copy(), n)


def _power(square: Any, n: Any) -> Any:
    """By repeated squaring. It never multiplies by the identity, where `0 * inf` would be NaN."""
    while not n & 1:
        square, n = square @ square, n >> 1
    result = square.copy()
    while n > 1:
        square, n = square @ square, n >> 1
        if n & 1:
            result = result @ square
    return result


@stands_for(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    if len(arrays) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(arrays) == 3 and np.ndim(arrays[1]) == 2:
        # Of the two orders, the one with fewer multiplications.
        first, middle, last = [np.asarray(each) for each in arrays]
        rows = len(first) if first.ndim == 2 else 1
        columns = last.shape[1] if last.ndim == 2 else 1
        m, n = middle.shape
        if rows * n * (m + columns) >= m * columns * (rows + n):
            return np.dot(first, np.dot(middle, last))
    result = arrays[0]
    for array in arrays[1:]:
        result = np.dot(result, array)
    return result


@stands_for(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = np.asarray(x)
    x = x if x.dtype.kind in "fc" else x * 1.0
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    is_frobenius = isinstance(ord, str) and ord == "fro" and len(axes) == 2
    if ord is None or is_frobenius or (len(axes) == 1 and ord == 2):
        squares = x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
        return magnitude(squares.sum(axes, keepdims=keepdims))
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(np.abs(x), ord, axes, keepdims)
    if len(axes) != 2 or ord not in (1, -1, 2, -2, np.inf, -np.inf, "nuc"):
        raise ValueError("Invalid norm order, or improper number of dimensions to norm.")
    x = np.moveaxis(x, axes, (-2, -1))
    sizes = _svdvals(x) if ord in (2, -2, "nuc") else np.abs(x).sum(-2 if ord in (1, -1) else -1)
    if isinstance(ord, str):
        result = sizes.sum(-1)
    else:
        result = sizes.max(-1, initial=0) if ord > 0 else sizes.min(-1)
    result = _flat_at_zero(result, result)
    return np.expand_dims(result, axes) if keepdims else result


def _flat_at_zero(norm: Any, total: Any) -> Any:
    """Every norm has slope 0 where it is zero, which is where `total` is."""
    return np.where(total == 0, magnitude(total), norm)[()]


def _vector_norm(sizes: Any, ord: Any, axes: Any, keepdims: bool) -> Any:
    if ord == 0:
        return (sizes != 0).sum(axes, sizes.dtype, keepdims=keepdims)
    if ord == np.inf:
        norm = total = sizes.max(axes, keepdims=keepdims, initial=0)
    elif ord == -np.inf:
        norm = total = sizes.min(axes, keepdims=keepdims)
    elif ord == 1:
        norm = total = sizes.sum(axes, keepdims=keepdims)
    else:
        total = (sizes**ord).sum(axes, keepdims=keepdims)
        norm = total ** (1 / ord)
    return norm if ord < 0 else _flat_at_zero(norm, total)


@stands_for(np.linalg.vector_norm)
def _any_vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = np.asarray(x)
    if ord == 2:
        return _norm(x, None, axis, keepdims)
    return _vector_norm(np.abs(x if x.dtype.kind in "fc" else x * 1.0), ord, axis, keepdims)


@stands_for(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)


@stands_for(np.kron)
def _kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = np.array(a, ndmin=rank), np.array(b, ndmin=rank)
    # Interleave the axes of the two arrays, multiply, and join each pair of axes.
    blocks = a[(slice(None), None) * rank] * b[(None, slice(None)) * rank]
    return blocks.reshape(tuple([m * n for m, n in zip(a.shape, b.shape, strict=True)]))[()]


def _in_space(vectors: Any) -> Any:
    if _CROSS_IN_PLANE and vectors.shape[-1] == 2:
        return np.concatenate([vectors, np.zeros_like(vectors[..., :1])], axis=-1)
    if vectors.shape[-1] != 3:
        raise ValueError("incompatible dimensions for cross product")
    return vectors


@stands_for(np.cross)
def _cross(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    if _CROSS_IN_PLANE and a.shape[-1] == 2 and b.shape[-1] == 2:
        return np.asarray(a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0])
    a, b, pairs = _in_space(a), _in_space(b), ((1, 2), (2, 0), (0, 1))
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
