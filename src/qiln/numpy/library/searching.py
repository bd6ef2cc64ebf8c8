"""Searching in sorted arrays, and sets."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.numpy.base import NUMPY_VERSION
from qiln.numpy.library.registry import stands_for
from qiln.trace.core import Unsupported


def sorts_before(a: Any, b: Any) -> Any:
    """The order of a sort, in which NaNs come last."""
    return (a < b) | ((b != b) & (a == a))


def _search(a: Any, value: Any, left: bool) -> Any:
    """Binary search for the first or the last place where `value` could be inserted."""
    low, high = 0, len(a)
    while low < high:
        middle = low + ((high - low) >> 1)
        if sorts_before(a[middle], value) if left else not sorts_before(value, a[middle]):
            low = middle + 1
        else:
            high = middle
    return np.int64(low)


@stands_for(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a, v = np.asarray(a), np.asarray(v)
    if side not in ("left", "right") or a.ndim != 1 or "c" in a.dtype.kind + v.dtype.kind:
        raise Unsupported
    a = a if sorter is None else a[sorter]
    if not v.ndim:
        return _search(a, v[()], side == "left")
    places = np.empty(v.size, np.int64)
    for k, value in enumerate(v.flatten()):
        places[k] = _search(a, value, side == "left")
    return places.reshape(v.shape)


@stands_for(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = np.asarray(bins), "left" if right else "right"
    if "c" in bins.dtype.kind + np.asarray(x).dtype.kind or bins.ndim != 1:
        raise Unsupported
    if NUMPY_VERSION >= (2, 6):
        rises: Any = np.all(bins[:-1] <= bins[1:])
        is_broken: Any = not rises and not np.all(bins[:-1] >= bins[1:])
    else:
        # The first change sets the direction. A NaN breaks neither.
        changes = np.flatnonzero(bins[1:] != bins[:-1])
        rises = not len(changes) or bins[changes[0]] < bins[changes[0] + 1]
        is_broken = np.any(bins[:-1] > bins[1:]) if rises else np.any(bins[:-1] < bins[1:])
    if is_broken:
        raise ValueError("bins must be monotonically increasing or decreasing")
    if rises:
        return _searchsorted(bins, x, side)
    return len(bins) - _searchsorted(bins[::-1], x, side)


@stands_for(np.unique)
def _unique(
    ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    ar = np.asarray(ar)
    if ar.dtype.kind == "c":
        raise Unsupported
    flat = ar.flatten()
    order = np.argsort(flat, kind="stable") if return_index or return_inverse else None
    values = np.sort(flat) if order is None else flat[order]
    # Mark the first of each run of equal values. All NaNs count as one value, as in NumPy.
    is_new = np.ones(len(flat), bool)
    is_new[1:] = sorts_before(values[:-1], values[1:])
    starts = np.flatnonzero(is_new)
    results: tuple[Any, ...] = (values[starts],)
    if order is not None and return_index:
        results += (order[starts],)
    if return_inverse:
        inverse = np.empty(len(flat), np.int64)
        inverse[order] = np.cumsum(is_new) - 1
        results += (inverse.reshape(ar.shape),)
    if return_counts:
        results += (np.diff(np.append(starts, len(flat))),)
    return results if results[1:] else results[0]


@stands_for(np.isin)
def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    element, known = np.asarray(element), np.sort(test_elements, axis=None)
    # A value is present if its two insertion points differ. NaN sorts like one but equals nothing.
    found = np.searchsorted(known, element, "right") > np.searchsorted(known, element)
    return np.asarray((found & (element == element)) ^ invert)


@stands_for(np.union1d)
def _union1d(ar1: Any, ar2: Any) -> Any:
    return _unique(np.concatenate((ar1, ar2), axis=None))


@stands_for(np.intersect1d)
def _intersect1d(ar1: Any, ar2: Any) -> Any:
    ar1, ar2 = np.asarray(ar1), np.asarray(ar2)
    dtype = np.result_type(ar1, ar2)
    if "f" not in ar1.dtype.kind + ar2.dtype.kind and dtype.kind == "f":
        raise Unsupported  # Whether int64 and uint64 meet exactly depends on NumPy's version.
    values = _unique(ar1)
    return values[_isin(values, ar2)].astype(dtype)


@stands_for(np.setdiff1d)
def _setdiff1d(ar1: Any, ar2: Any) -> Any:
    values = _unique(ar1)
    return values[~_isin(values, ar2)]


@stands_for(np.lexsort)
def _lexsort(keys: Any) -> Any:
    rows = keys if isinstance(keys, np.ndarray) else tuple([np.asarray(key) for key in keys])
    if rows[0].ndim != 1:
        raise Unsupported
    order = np.arange(len(rows[0]))
    # Each sort is stable, so the last key decides first.
    for row in rows:
        if len(row) != len(order):
            raise ValueError("all keys need to be the same shape")
        order = order[np.argsort(row[order], kind="stable")]
    return order


@stands_for(np.array_equal)
def _array_equal(a1: Any, a2: Any) -> bool:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))
