"""The primitives of `jax.lax.linalg`. Each takes a stack of matrices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qiln.api.vmap import vmap
from qiln.interop.jax.primitives import factorizations
from qiln.interop.jax.primitives.table import Equation, rule
from qiln.trace.calls import Direct, call
from qiln.trace.core import Array, integer


def _for_each(function: Any, rank: int, arrays: Sequence[Any], *options: Any) -> Any:
    """Maps the function over all axes of the arrays but the last `rank`."""
    mapped: Callable[..., Any] = Direct(lambda *each: call(function, [*each, *options], {}))
    for _ in arrays[0].extents[rank:]:
        mapped = vmap(mapped)
    return mapped(*arrays)


@rule("cholesky", jax_derivative=True)
def _cholesky(_: Equation, a: Array) -> Any:
    return _for_each(factorizations.cholesky, 2, [a])


@rule("lu", jax_derivative=True)
def _lu(_: Equation, a: Array) -> Any:
    return _for_each(factorizations.lu, 2, [a])


@rule("lu_pivots_to_permutation")
def _permutation(equation: Equation, pivots: Array) -> Any:
    return _for_each(factorizations.permutation, 1, [pivots], integer(equation.type.shape[-1]))


@rule("triangular_solve")
def _triangular_solve(equation: Equation, a: Any, b: Any) -> Any:
    # Every case is a lower triangle on the left, once some axes are swapped or reversed.
    is_right = not equation["left_side"]
    is_transposed = equation["transpose_a"] != is_right
    is_upper = equation["lower"] == is_transposed
    a = np.conj(a) if equation["conjugate_a"] else a
    a, b = a.mT if is_transposed else a, b.mT if is_right else b
    if is_upper:
        a, b = np.flip(a, (-2, -1)), np.flip(b, -2)
    (x,) = _for_each(factorizations.forward_substitution, 2, [a, b], equation["unit_diagonal"])
    x = np.flip(x, -2) if is_upper else x
    return x.mT if is_right else x


@rule("eigh")
def _eigh(equation: Equation, a: Array) -> Any:
    if equation["subset_by_index"] is not None:
        raise equation.no_rule("for some of the eigenvalues")
    values, vectors = np.linalg.eigh(a, "L" if equation["lower"] else "U")
    return vectors, values


@rule("svd")
def _svd(equation: Equation, a: Array) -> Any:
    if equation["subset_by_index"] is not None:
        raise equation.no_rule("for some of the singular values")
    if not equation["compute_uv"]:
        return np.linalg.svdvals(a)
    u, values, vh = np.linalg.svd(a, equation["full_matrices"])
    return values, u, vh


@rule("qr")
def _qr(equation: Equation, a: Array) -> Any:
    if equation["pivoting"]:
        raise equation.no_rule("with pivoting")
    return tuple(np.linalg.qr(a, "complete" if equation["full_matrices"] else "reduced"))
