"""Coordinates, indices and windows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qiln.numpy.library.registry import stands_for
from qiln.trace.core import Unsupported


def along(vector: Any, axis: int, rank: int) -> Any:
    """The vector as axis number `axis` of an array of this rank, whose other axes have size 1."""
    return vector[(None,) * axis + (slice(None),) + (None,) * (rank - axis - 1)]


def as_integers(values: Any) -> Any:
    """An array of indices or counts. An empty list gives integers, not NumPy's usual floats."""
    array = np.asarray(values)
    if isinstance(values, (list, tuple)) and array.dtype.kind == "f" and not array.size:
        return array.astype(np.intp)
    return array


def _grids(vectors: Any, sparse: bool) -> list[Any]:
    shape, found = tuple([len(vector) for vector in vectors]), []
    for k, vector in enumerate(vectors):
        line = along(vector, k, len(shape))
        found.append((line if sparse else np.broadcast_to(line, shape)).copy())
    return found


@stands_for(np.meshgrid)
def _meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    vectors = tuple([np.ravel(x) for x in xi])
    if indexing == "ij" or len(xi) < 2:
        return tuple(_grids(vectors, sparse))
    first, second, *rest = _grids((vectors[1], vectors[0], *vectors[2:]), sparse)
    return second, first, *rest


@stands_for(np.indices, always=True)
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    grids = _grids(tuple([np.arange(n).astype(dtype) for n in dimensions]), sparse)
    return tuple(grids) if sparse else np.stack(grids)


@stands_for(np.fromfunction, always=True)
def _fromfunction(function: Any, shape: Any, *, dtype: Any = float, **kwargs: Any) -> Any:
    return function(*_grids(tuple([np.arange(n).astype(dtype) for n in shape]), False), **kwargs)


def _ticks(part: slice) -> Any:
    """The numbers that one slice stands for in `np.mgrid`."""
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    if isinstance(step, complex):
        return np.linspace(start, part.stop, int(abs(step)))
    if np.result_type(start, part.stop, step).kind != "f":
        return np.arange(start, part.stop, step)
    return np.arange(math.ceil((part.stop - start) / step)) * float(step) + start


def _is_backwards(part: slice) -> Any:
    start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
    return not isinstance(step, complex) and (float(part.stop) - float(start)) / step <= -1


@stands_for(np.mgrid, first=(False,), field="subscript")
@stands_for(np.ogrid, first=(True,), field="subscript")
def _grid(sparse: bool, key: Any) -> Any:
    if isinstance(key, slice):
        return _ticks(key)
    vectors = [_ticks(part) for part in key]
    bounds = [bound for part in key for bound in (part.start, part.stop, part.step)]
    # An imaginary step is a count of points.
    dtype = np.result_type(0, *[abs(bound) for bound in bounds if bound is not None])
    if not sparse and any(_is_backwards(part) for part in key):
        raise ValueError("negative dimensions are not allowed")
    grids = _grids(tuple([vector.astype(dtype) for vector in vectors]), sparse)
    return tuple(grids) if sparse else np.stack(grids)


@stands_for(np.ix_)
def _ix(*args: Any) -> tuple[Any, ...]:
    vectors = [as_integers(each) for each in args]
    vectors = [np.flatnonzero(v) if v.dtype == bool else v for v in vectors]
    return tuple([along(vector, k, len(args)) for k, vector in enumerate(vectors)])


@stands_for(np.logspace)
def _logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    return np.power(base, np.linspace(start, stop, num, endpoint))


@stands_for(np.vander)
def _vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    powers = np.arange(len(x) if N is None else N)
    return np.asarray(x)[:, None] ** (powers if increasing else powers[::-1])


@stands_for(np.tril_indices)
def _tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(np.tri(n, m, k, bool))


@stands_for(np.triu_indices)
def _triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(~np.tri(n, m, k - 1, bool))


@stands_for(np.diag_indices)
def _diag_indices(n: Any, ndim: int = 2) -> Any:
    return (np.arange(n),) * ndim


@stands_for(np.argwhere)
def _argwhere(a: Any) -> Any:
    return np.stack(np.nonzero(a), axis=1)


@stands_for(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    if not isinstance(shape, tuple | list):
        raise Unsupported
    rest, found = np.asarray(indices).astype(np.int64)[()], ()
    outside = np.any(rest < 0)
    for size in shape[::-1]:
        rest, found = rest // size, (rest % size, *found)  # type: ignore[assignment]
        outside = outside | (size == 0)
    if outside | np.any(rest != 0):
        raise ValueError("index is out of bounds for an array of this shape")
    return found


@stands_for(np.hanning, first=(0.5, 0.5, 0.0))
@stands_for(np.hamming, first=(0.54, 0.46, 0.0))
@stands_for(np.blackman, first=(0.42, 0.5, 0.08))
def _cosine_window(first: float, second: float, third: float, M: Any) -> Any:
    angles = np.pi * np.arange(1 - M, M, 2) / max(M - 1, 1)
    return first + second * np.cos(angles) + third * np.cos(2 * angles)
