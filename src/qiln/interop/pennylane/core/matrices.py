"""The matrix functions that PennyLane needs. They are traced like the user's own code."""

from __future__ import annotations

from typing import Any

import numpy as np

__traced__ = True

_TERMS = 16
"""Enough of Taylor's series for double precision, at a norm of one half."""


def expm(matrix: Any) -> Any:
    """By scaling and squaring."""
    norm, squarings = np.abs(matrix).sum(axis=-1).max(), 0
    while 0.5 * 2.0**squarings < norm < np.inf:
        squarings += 1
    scaled = matrix / 2.0**squarings
    identity = np.zeros_like(scaled) + np.eye(matrix.shape[-1])
    result = identity.copy()
    for k in range(_TERMS, 0, -1):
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
