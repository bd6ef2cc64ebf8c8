"""The von Neumann entropy, with two derivatives that are smooth where eigenvalues repeat.

It is traced like the user's own code.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.api.autodiff import custom_jvp

__traced__ = True

_ROUNDING = 1e-14
"""Smaller eigenvalues count as zero, and so does their logarithm."""
_CLOSE = 1e-8
"""Eigenvalues that differ by less than this fraction count as one."""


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
    slopes = np.where(is_tie, 2 / sums, (logs[:, None] - logs) / np.where(is_tie, 1.0, gaps))
    slopes = slopes * ((values[:, None] > _ROUNDING) | (values > _ROUNDING))
    change = slopes * (vectors.conj().T @ tangents[0] @ vectors)
    return _logarithm(primals[0]), vectors @ change @ vectors.conj().T


@custom_jvp
def entropy(matrix: Any) -> Any:
    values = _positive(np.linalg.eigvalsh(matrix))
    return -np.sum(values * np.log(values))


@entropy.defjvp
def _entropy_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """The trace of a density matrix does not change, so its term is left out."""
    return entropy(primals[0]), -np.sum(_logarithm(primals[0]).T * tangents[0]).real
