"""Averages, quantiles, covariance and histograms, and the forms that skip NaNs."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.numpy.base import magnitude
from qiln.numpy.library.arranging import with_axis
from qiln.numpy.library.grids import along, as_integers
from qiln.numpy.library.registry import stands_for
from qiln.numpy.library.searching import sorts_before
from qiln.trace.core import Unsupported


def _without_nan(a: Any, filler: Any) -> Any:
    a = np.asarray(a)
    return np.where(np.isnan(a), filler, a) if a.dtype.kind in "fc" else a


def _present(a: Any, axis: Any, keepdims: bool) -> Any:
    """How many elements are not NaN."""
    return np.sum(~np.isnan(a), axis, keepdims=keepdims)


def _ratio(total: Any, count: Any) -> Any:
    return (total / count).astype(total.dtype)


@stands_for(np.nansum, first=(np.sum, 0))
@stands_for(np.nanprod, first=(np.prod, 1))
def _nan_total(
    reduce: Any, filler: int, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    return reduce(_without_nan(a, filler), axis, dtype, keepdims=keepdims)


@stands_for(np.nancumsum, first=(np.cumsum, 0))
@stands_for(np.nancumprod, first=(np.cumprod, 1))
def _nan_running(accumulate: Any, filler: int, a: Any, axis: Any = None) -> Any:
    return accumulate(_without_nan(a, filler), axis)


@stands_for(np.nanmean)
def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = None if np.asarray(a).dtype.kind in "fc" else float
    total = _nan_total(np.sum, 0, a, axis, dtype, keepdims=keepdims)
    return _ratio(total, _present(a, axis, keepdims))


@stands_for(np.nanvar)
def _nanvar(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    if np.asarray(a).dtype.kind not in "fc":
        return np.var(a, axis, ddof=ddof, keepdims=keepdims)
    gaps = np.abs(np.where(np.isnan(a), 0, a - _nanmean(a, axis, keepdims=True)))
    freedom = _present(a, axis, keepdims) - ddof
    total = np.sum(gaps * gaps, axis, keepdims=keepdims)
    return _ratio(total, np.where(freedom > 0, freedom, np.nan))


@stands_for(np.nanstd)
def _nanstd(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return magnitude(_nanvar(a, axis, ddof=ddof, keepdims=keepdims))


@stands_for(np.nanmax, first=(np.max, -np.inf))
@stands_for(np.nanmin, first=(np.min, np.inf))
def _nan_extreme(
    reduce: Any, filler: float, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    if np.iscomplexobj(a):
        raise Unsupported
    best = reduce(_without_nan(a, filler), axis, keepdims=keepdims)
    if best.dtype.kind != "f":
        return best
    return np.where(_present(a, axis, keepdims) > 0, best, np.nan)[()]


@stands_for(np.nanargmax, first=(np.argmax, -np.inf))
@stands_for(np.nanargmin, first=(np.argmin, np.inf))
def _nan_position(find: Any, filler: float, a: Any, axis: Any = None) -> Any:
    if np.any(_present(a, axis, False) == 0):
        raise ValueError("All-NaN slice encountered")
    return find(_without_nan(a, filler), axis)


@stands_for(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@stands_for(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = np.asarray(a), np.asarray(weights)
    if weights.ndim != a.ndim:
        if not isinstance(axis, int) or weights.ndim != 1:
            raise Unsupported
        if len(weights) != a.shape[axis]:
            raise ValueError("Shape of weights must be consistent with shape of a along the axis.")
        weights = along(weights, axis % a.ndim, a.ndim)
    elif weights.shape != a.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        raise ValueError("Shape of weights must be consistent with shape of a along the axis.")
    dtype = np.result_type(a, weights, *(() if a.dtype.kind in "fc" else (np.float64,)))
    total = np.sum(weights, axis, dtype, keepdims=keepdims)
    if np.any(total == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return np.sum(np.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / total


@stands_for(np.quantile, first=(False,))
@stands_for(np.nanquantile, first=(True,))
def _quantiles(skips_nan: bool, a: Any, q: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """With None for `q`, the median, which is the mean of the middle two."""
    if isinstance(axis, tuple) or np.ndim(q) > 1 or np.asarray(a).dtype.kind not in "iuf":
        raise Unsupported
    if q is not None and "f" not in np.asarray(q).dtype.kind + np.asarray(a).dtype.kind:
        raise Unsupported
    if q is not None and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError("Quantiles must be in the range [0, 1], and percentiles in [0, 100]")
    values, k = with_axis(a, axis)
    if q is not None and not skips_nan and values.shape[k] == 0:
        raise IndexError("index -1 is out of bounds for axis 0 with size 0")
    # NaNs sort last, so the first `count` elements of each row are the usable ones.
    values = np.sort(np.moveaxis(values, k, -1))
    if q is None and not skips_nan:
        return _placed(_middle(values), np.ndim(a), None if axis is None else k, keepdims, False)
    count = np.asarray(_present(values, -1, True))
    # The extra element is there for an empty row to read.
    padded = np.concatenate([values, np.zeros(count.shape, values.dtype)], -1)
    fractions = np.atleast_1d(0.5 if q is None else q)
    last = np.maximum(count - 1, 0)
    place = (last.astype(fractions.dtype) if fractions.dtype.kind == "f" else last) * fractions
    below = np.minimum(place.astype(int), last)
    low, high = (np.take_along_axis(padded, at, -1) for at in (below, np.minimum(below + 1, last)))
    if q is None:
        result = np.where(place > below, (low * 1.0 + high) / 2, low)
    elif fractions.dtype.kind != "f":
        result = low
    else:
        dtype = np.result_type(values, q if np.isscalar(q) else fractions)
        gap, share = high - low, place - below
        # Interpolate from the nearer end, as NumPy does, so that the rounding is the same.
        result = np.where(
            share < 0.5, low + gap * share.astype(dtype), high - gap * (1 - share).astype(dtype)
        )
    usable = count > 0 if skips_nan else (count > 0) & (count == values.shape[-1])
    result = np.where(usable, result, np.nan)
    return _placed(result, np.ndim(a), None if axis is None else k, keepdims, np.ndim(q) > 0)


def _middle(rows: Any) -> Any:
    """The median of each sorted row. All have it at one place, so nothing is gathered."""
    length = rows.shape[-1]
    if length == 0:
        return np.full((*rows.shape[:-1], 1), np.nan, np.result_type(rows, 1.0))
    low, high = rows[..., (length - 1) // 2, None], rows[..., length // 2, None]
    middle = np.where(length % 2 == 0, (low * 1.0 + high) / 2, low)
    return np.where(np.isnan(rows[..., -1, None]), np.nan, middle)


def _placed(result: Any, rank: int, axis: int | None, keepdims: bool, are_many: bool) -> Any:
    """Quantiles that lie along the last axis, in the shape that NumPy gives them."""
    if keepdims:
        result = np.expand_dims(result, tuple(range(rank)) if axis is None else axis)
    return np.moveaxis(result, -1, 0).copy() if are_many else result[..., 0].copy()[()]


@stands_for(np.median, first=(False,))
@stands_for(np.nanmedian, first=(True,))
def _median(skips_nan: bool, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantiles(skips_nan, a, None, axis, keepdims=keepdims)


@stands_for(np.percentile, first=(False,))
@stands_for(np.nanpercentile, first=(True,))
def _percentiles(
    skips_nan: bool, a: Any, q: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    fractions = (np.asarray(q) if np.ndim(q) else q) / 100
    return _quantiles(skips_nan, a, fractions, axis, keepdims=keepdims)


def _variables(data: Any, rowvar: bool) -> Any:
    return np.atleast_2d(data) if rowvar or np.ndim(data) < 2 else np.asarray(data).T


@stands_for(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    rows = _variables(m, rowvar)
    rows = rows if y is None else np.concatenate([rows, _variables(y, rowvar)])
    rows = rows.astype(np.result_type(rows, np.float64))
    gaps = rows - rows.mean(axis=1, keepdims=True)
    freedom = max(rows.shape[1] - ((0 if bias else 1) if ddof is None else ddof), 0)
    return np.squeeze(gaps @ gaps.T.conj() * np.divide(1, freedom))


@stands_for(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = _cov(x, y, rowvar)
    if covariance.dtype.kind == "c":
        raise Unsupported
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diag(covariance))
    return np.clip(covariance / spread[:, None] / spread, -1, 1)


@stands_for(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    x = as_integers(x)
    is_complex = weights is not None and np.iscomplexobj(weights)
    if x.ndim != 1 or x.dtype.kind not in "biu" or is_complex:
        raise Unsupported
    x = x.astype(np.int64, copy=False)
    least, most = (x.min(), x.max()) if len(x) else (np.int64(0), np.int64(-1))
    if least < 0 or minlength < 0:
        raise ValueError("'list' argument and 'minlength' must have no negative elements")
    if weights is not None and np.shape(weights) != x.shape:
        raise ValueError("The weights and list don't have the same length.")
    totals = np.zeros(max(most + 1, minlength), int if weights is None else float)
    amounts = None if weights is None else np.asarray(weights)
    for k, place in enumerate(x):
        totals[place] += 1 if amounts is None else amounts[k]
    return totals


def _extremes(a: Any) -> Any:
    least, most = a.min(), a.max()  # Side by side, they share one pass.
    return least * 1.0, most * 1.0


def _even_edges(a: Any, bins: Any, limits: Any) -> Any:
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    if limits is not None:
        low, high = limits[0] * 1.0, limits[1] * 1.0
    else:
        low, high = _extremes(a) if a.size else (0.0, 1.0)
    if not (np.isfinite(low) and np.isfinite(high) and low <= high):
        raise ValueError(f"the range of [{low}, {high}] is not finite and increasing")
    margin = 0.5 if low == high else 0.0
    dtype = np.result_type(low, high, a, 1.0)
    edges = np.linspace(low - margin, high + margin, bins + 1).astype(dtype)
    if np.any(edges[:-1] >= edges[1:]):
        raise ValueError(f"Too many bins for data range. Cannot create {bins} finite-sized bins.")
    return edges


@stands_for(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if isinstance(bins, str) or np.iscomplexobj(a):
        raise Unsupported
    a = np.ravel(a)
    edges = np.array(bins) if np.ndim(bins) else _even_edges(a, bins, range)
    if np.any(edges[:-1] > edges[1:]):
        raise ValueError("`bins` must increase monotonically, when an array")
    amounts = np.ones(len(a), int) if weights is None else np.ravel(weights)
    if len(amounts) != len(a):
        raise ValueError("weights should have the same shape as a.")
    # Floats add up in double precision, and so do all weights if the bins are even.
    is_double = weights is not None and (amounts.dtype.kind in "fc" or not np.ndim(bins))
    dtype = np.result_type(amounts, np.float64) if is_double else amounts.dtype
    totals = np.zeros(max(len(edges) - 1, 0), dtype)
    last = len(totals) - 1
    if not np.ndim(bins):
        low, high, floats = edges[0], edges[-1], np.finfo(edges.dtype)
        largest = np.maximum(abs(low), abs(high)) + floats.tiny * len(totals)
        slack = largest / (high - low) * len(totals) * (16 * floats.eps)
        # The reciprocal of a tiny range would overflow.
        boost = np.where(high - low < 1e-20, 2.0**64, 1.0).astype(edges.dtype)[()]
        scale = len(totals) / ((high - low) * boost)
    for k, value in enumerate(a):
        if last < 0:
            continue
        if np.ndim(bins):
            if sorts_before(value, edges[0]) or sorts_before(edges[-1], value):
                continue
            place = min(np.searchsorted(edges, value, "right") - 1, last)
        else:
            if not low <= value <= high:
                continue
            position = (value - low) * boost * scale
            place = np.minimum(position.astype(np.int64), last)
            # Near an edge, rounding may have put the value one bin off, so compare the two.
            if not slack < position - np.floor(position) < 1 - slack:
                place += int(place < last and value >= edges[place + 1]) - int(value < edges[place])
        totals[place] += 1 if weights is None else amounts[k]
    totals = totals.astype(amounts.dtype, copy=False)
    return totals / np.diff(edges).astype(float) / totals.sum() if density else totals, edges
