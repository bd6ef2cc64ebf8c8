"""The matrix functions that PennyLane needs. They are traced like the user's own code."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.api.autodiff import custom_jvp

__traced__ = True

_TERMS = 16
"""Enough of Taylor's series for double precision, at a norm of one half."""
_ROUNDING = 1e-14
"""Smaller eigenvalues count as zero, and so does their logarithm."""
_CLOSE = 1e-8
"""Eigenvalues that differ by less than this fraction count as one."""


def expm(matrix: Any) -> Any:
    """The matrix exponential, by scaling and squaring."""
    norm, squarings = np.abs(matrix).sum(axis=-1).max(), 0
    while 0.5 * 2.0**squarings < norm < np.inf:
        squarings += 1
    scaled = matrix / 2.0**squarings
    identity = np.zeros_like(scaled) + np.eye(matrix.shape[-1])
    result = identity.copy()
    for k in range(_TERMS, 0, -1):  # Taylor's series, by Horner's rule.
        result = identity + scaled @ result / k
    for _ in range(squarings):
        result = result @ result
    return result


def fubini_study(state: Any, jacobian: Any) -> Any:
    """The metric in the parameters, which are the Jacobian's axes after its first."""
    columns = jacobian.reshape(len(state), -1)
    overlaps = state.conj() @ columns
    metric = columns.conj().T @ columns - np.outer(overlaps.conj(), overlaps)
    return metric.real.reshape(jacobian.shape[1:] * 2)[()]


def _positive(values: Any) -> Any:
    return np.where(values > _ROUNDING, values, 1.0)


@custom_jvp
def _logarithm(matrix: Any) -> Any:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.log(_positive(values))) @ vectors.conj().T


@_logarithm.defjvp
def _logarithm_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In the eigenbasis, each element is scaled by a divided difference of the logarithm."""
    values, vectors = np.linalg.eigh(primals[0])
    logs, gaps = np.log(_positive(values)), values[:, None] - values
    sums = _positive(values[:, None] + values)
    is_tie = np.abs(gaps) <= _CLOSE * sums
    # Between equal eigenvalues the divided difference is the derivative, 1 / x.
    slopes = np.where(is_tie, 2 / sums, (logs[:, None] - logs) / np.where(is_tie, 1.0, gaps))
    slopes = slopes * ((values[:, None] > _ROUNDING) | (values > _ROUNDING))
    change = slopes * (vectors.conj().T @ tangents[0] @ vectors)
    return _logarithm(primals[0]), vectors @ change @ vectors.conj().T


@custom_jvp
def entropy(matrix: Any) -> Any:
    """The von Neumann entropy. Its first two derivatives are smooth where eigenvalues repeat."""
    values = _positive(np.linalg.eigvalsh(matrix))
    return -np.sum(values * np.log(values))


@entropy.defjvp
def _entropy_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The trace of a density matrix does not change, so its term is left out."""
    return entropy(primals[0]), -np.sum(_logarithm(primals[0]).T * tangents[0]).real
