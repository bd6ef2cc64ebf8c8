"""The factorizations of one matrix that JAX lets fail quietly, as plain Python to be traced.

NumPy's raise an error for a matrix that is singular or not positive definite. JAX's give infinities
and NaNs, and so do these.
"""

from __future__ import annotations

from typing import Any

import numpy as np

__traced__ = True


def cholesky(a: Any) -> Any:
    lower = np.zeros_like(a)
    is_definite = True
    for j in range(len(a)):
        column = a[j:, j] - np.sum(lower[j:, :j] * np.conj(lower[j, :j]), axis=1)
        is_definite = is_definite and bool(column[0].real > 0)
        lower[j:, j] = column / np.sqrt(column[0].real)
    return (np.tril(np.where(is_definite, lower, np.nan)),)


def lu(a: Any) -> Any:
    """Both factors in one matrix, the row that each step swaps in, and the rows' final order."""
    a = a.copy()
    count = min(a.shape[0], a.shape[1])
    pivots, order = np.zeros(count, np.int32), np.arange(len(a), dtype=np.int32)
    for j in range(count):
        # LAPACK measures a complex number by the sum of its parts.
        best = j + int(np.argmax(np.abs(a[j:, j].real) + np.abs(a[j:, j].imag)))
        pivots[j] = best
        order[j], order[best] = order[best], order[j]
        ours, theirs = a[j].copy(), a[best].copy()
        a[j], a[best] = theirs, ours
        factors = a[j + 1 :, j] / np.where(theirs[j] == 0, 1, theirs[j])
        a[j + 1 :, j] = factors
        a[j + 1 :, j + 1 :] -= factors[:, None] * theirs[j + 1 :]
    return a, pivots, order


def permutation(pivots: Any, count: int) -> Any:
    order = np.arange(count, dtype=np.int32)
    for j in range(len(pivots)):
        order[j], order[pivots[j]] = order[pivots[j]], order[j]
    return (order,)


def forward_substitution(a: Any, b: Any, has_unit_diagonal: bool) -> Any:
    """Solves `tril(a) @ x == b`."""
    x = np.zeros_like(b)
    for j in range(len(a)):
        rest = b[j] - np.sum(a[j, :j, None] * x[:j], axis=0)
        x[j] = rest if has_unit_diagonal else rest / a[j, j]
    return (x,)
