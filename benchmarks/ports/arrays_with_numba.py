"""The array programs that Numba refuses. Without `parallel=True`, `prange` is `range`."""

import numpy as np
from numba import prange

SERIAL = {"both_ways", "wide_layer", "column_dots", "forward_substitution", "weighted_bins"}
"""`parallel=True` is not tried on these: all their time is in BLAS, or in a dependent loop."""


def rotate_rows(stack, basis):
    out = np.empty((*stack.shape[:2], basis.shape[1]))
    for i in prange(len(stack)):
        for j in range(stack.shape[1]):
            out[i, j] = stack[i, j] @ basis
    return out


def scatter_matrix(samples):
    centred = samples - samples.sum(axis=0) / len(samples)
    return centred.T @ centred


def weighted_bins(values, weights):
    low, high, totals = values.min(), values.max(), np.zeros(500)
    scale = 500 / (high - low)
    for i in range(len(values)):
        totals[min(int((values[i] - low) * scale), 499)] += weights[i]
    return totals


def correlation(data):
    centred = data - data.sum(axis=0) / len(data)
    scaled = centred / np.sqrt((centred * centred).sum(axis=0) / len(data))
    return scaled.T @ scaled / len(data)


def softmax_scores(scores):
    rows = scores.reshape(-1, scores.shape[-1])
    out = np.empty_like(rows)
    for i in prange(len(rows)):
        weights = np.exp(rows[i] - rows[i].max())
        out[i] = weights / weights.sum()
    return out.reshape(scores.shape)


def feed_forward(x, up, down):
    """Numba would take Python's floats for float64."""
    normal = np.empty_like(x)
    for i in prange(len(x)):
        normal[i] = (x[i] - x[i].mean()) / np.sqrt(x[i].var() + 1e-5)
    h, one, half = normal @ up, np.float32(1), np.float32(0.5)
    inner = np.float32(0.7978845608) * (h + np.float32(0.044715) * h * h * h)
    return x + (half * h * (one + np.tanh(inner))) @ down


def batch_norm(x, shortcut, gain, bias):
    channels = x.shape[-1]
    rows, skipped = x.reshape(-1, channels), shortcut.reshape(-1, channels)
    mean, variance, out = np.zeros(channels), np.zeros(channels), np.empty_like(rows)
    for i in range(len(rows)):
        for c in range(channels):
            mean[c] += rows[i, c]
    mean /= len(rows)
    for i in range(len(rows)):
        for c in range(channels):
            variance[c] += (rows[i, c] - mean[c]) ** 2
    centre = mean.astype(np.float32)
    spread = np.sqrt(variance / len(rows) + 1e-5).astype(np.float32)
    for i in prange(len(rows)):
        for c in range(channels):
            value = (rows[i, c] - centre[c]) / spread[c] * gain[c] + bias[c] + skipped[i, c]
            out[i, c] = max(value, np.float32(0))
    return out.reshape(x.shape)
