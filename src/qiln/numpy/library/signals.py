"""Convolution, interpolation, differences, polynomials and small elementwise functions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qiln.numpy.base import NUMPY_VERSION
from qiln.numpy.library.registry import may_be_transposed, stands_for
from qiln.trace.core import Unsupported


def _slide(a: Any, weights: Any, mode: str, late: bool) -> Any:
    """The correlation of an array with one that is no longer. `late` shifts `same` by a half."""
    width = len(weights)
    if width == 0:
        raise ValueError("the arrays to convolve or correlate cannot be empty")
    if mode == "valid":
        return (sliding_window_view(a, width) * weights).sum(axis=1, dtype=a.dtype)
    before = width - 1 if mode == "full" else (width - late) // 2
    margins = before, width - 1 if mode == "full" else width - 1 - before
    windows = sliding_window_view(np.pad(a, margins), width)
    if a.dtype.kind not in "fc" or (not may_be_transposed() and np.isfinite(weights).all()):
        return (windows * weights).sum(axis=1, dtype=a.dtype)
    # Leave out the padding, since its zeros would give NaN with an infinite weight.
    is_real = sliding_window_view(np.pad(np.ones(len(a), bool), margins), width)
    return (windows * weights).sum(axis=1, where=is_real)


def _signals(a: Any, v: Any, mode: str) -> tuple[Any, Any]:
    a, v = np.atleast_1d(a), np.atleast_1d(v)
    if mode not in ("full", "same", "valid") or a.ndim + v.ndim > 2:
        raise Unsupported
    dtype = np.result_type(a, v)
    return a.astype(dtype, copy=False), v.astype(dtype, copy=False)


@stands_for(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = _signals(a, v, mode)
    if may_be_transposed():
        # If they were swapped at run time, both factors would depend on the linear argument.
        if len(a) >= len(v):
            return _slide(a, v[::-1], mode, False)
        return _slide(v, a[::-1], mode, False)
    longer, shorter = (a, v) if len(a) >= len(v) else (v, a)
    return _slide(longer, shorter[::-1].copy(), mode, False)


@stands_for(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = _signals(a, v, mode)
    if len(a) >= len(v):
        return _slide(a, v.conj(), mode, False)
    return _slide(v[::-1].conj(), a[::-1], mode, True)


@stands_for(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = np.asarray(x, float), np.asarray(xp, float), np.asarray(fp)
    if fp.dtype.kind == "c" or xp.ndim != 1 or fp.ndim != 1:
        raise Unsupported
    if len(xp) != len(fp) or (len(xp) == 0 and (x.size or NUMPY_VERSION < (2, 5))):
        raise ValueError("fp and xp are empty, or are not of the same length.")
    if len(xp) == 0:
        return x.copy()[()]
    fp = fp.astype(float)
    low = np.clip(np.searchsorted(xp, x, "right") - 1, 0, len(xp) - 1)
    high = np.minimum(low + 1, len(xp) - 1)
    slope = (fp[high] - fp[low]) / np.where(high == low, 1, xp[high] - xp[low])
    # An infinite value gives NaN from one end of its interval only.
    result = slope * (x - xp[low]) + fp[low]
    other_end = np.where(x == xp[low], fp[low], slope * (x - xp[high]) + fp[high])
    result = np.where(np.isnan(result), other_end, result)
    result = np.where(np.isnan(result) & (fp[low] == fp[high]), fp[low], result)
    result = np.where(x < xp[0], fp[0] if left is None else left, result)
    result = np.where(x > xp[-1], fp[-1] if right is None else right, result)
    return np.where(np.isnan(x) & (len(xp) > 1), x, result)[()]


def _derivative(f: Any, axis: int, step: Any) -> Any:
    if f.shape[axis] < 2:
        raise ValueError("Shape of array too small to calculate a numerical gradient")
    result = np.empty_like(f)
    g, out = np.moveaxis(f, axis, 0), np.moveaxis(result, axis, 0)
    out[1:-1] = (g[2:] - g[:-2]) / (2.0 * step)
    out[0], out[-1] = (g[1] - g[0]) / step, (g[-1] - g[-2]) / step
    return result


@stands_for(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None) -> Any:
    if any(np.ndim(step) for step in varargs) or np.asarray(f).dtype == bool:
        raise Unsupported
    f = np.asarray(f)
    f = f if f.dtype.kind in "fc" else f.astype(float)
    axes = tuple(range(f.ndim)) if axis is None else tuple(axis) if np.ndim(axis) else (axis,)
    steps = varargs if varargs[1:] else (varargs or (1.0,)) * len(axes)
    results = tuple([_derivative(f, k, step) for k, step in zip(axes, steps, strict=True)])
    return results if results[1:] else results[0]


@stands_for(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(y, axis, -1)
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@stands_for(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    p, x = np.asarray(p), np.asarray(x)
    total = np.zeros(x.shape, np.result_type(x, p))[()]
    for coefficient in p:
        total = total * x + coefficient
    return total


@stands_for(np.sinc)
def _sinc(x: Any) -> Any:
    angle = np.pi * np.asarray(x)
    # Near zero the quotient's derivatives cancel badly, while the series is exact to rounding.
    near, square = np.abs(angle) < 1e-2, angle * angle
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42))
    return np.where(near, series, np.sin(angle) / np.where(near, 1, angle))[()]


@stands_for(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(np.imag(z), np.real(z))
    return radians * (180 / np.pi) if deg else radians


@stands_for(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.asarray(x)
    if x.dtype.kind != "f":
        raise Unsupported
    largest = np.finfo(x.dtype).max
    result = np.where(x == np.inf, largest if posinf is None else posinf, x)
    result = np.where(x == -np.inf, -largest if neginf is None else neginf, result)
    return np.where(np.isnan(x), nan, result).astype(x.dtype)[()]
