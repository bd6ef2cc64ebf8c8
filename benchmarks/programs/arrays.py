"""Dense linear algebra, weather stencils and neural layers, in whole arrays and slices."""

import numpy as np
from kernels.registry import rand
from roofline import Work

from programs.registry import arrays


def singles(*shape, seed=0):
    return 2 * np.random.default_rng(seed).random(shape, np.float32) - 1


@arrays(
    lambda n: (rand(n, n, 256), rand(256, 256)),
    120,
    lambda n: Work(2 * 256**2 * n**2, 16 * 256 * n**2, 16 * 256 * n**2),
)
def rotate_rows(stack, basis):
    return (stack[:, :, None, :] @ basis)[:, :, 0]


@arrays(lambda n: (rand(4 * n, 3 * n),), 500, lambda n: Work(36 * n**3, 456 * n**2, 264 * n**2))
def scatter_matrix(samples):
    centred = samples - samples.mean(axis=0)
    return centred.T @ centred


@arrays(
    lambda n: (rand(n, n), rand(n), rand(n)), 9000, lambda n: Work(4 * n**2, 8 * n**2, 8 * n**2)
)
def both_ways(matrix, left, right):
    return left @ matrix, matrix @ right


@arrays(
    lambda n: (rand(n, n) / n, rand(n, n + n // 5)),
    250,
    lambda n: Work(1.2 * n**3, 28 * n**2, 18 * n**2),
    writes=(1,),
)
def column_dots(lower, table):
    for i in range(len(table)):
        for j in range(table.shape[1]):
            table[i, j] += lower[i + 1 :, i] @ table[i + 1 :, j]
    return table


@arrays(lambda n: (rand(n), rand(n)), 4_000_000, lambda n: Work(8 * n, 24 * n, 16 * n))
def weighted_bins(values, weights):
    return np.histogram(values, 500, weights=weights)[0]


@arrays(
    lambda n: (1.5, rand(n, n), rand(n, n, seed=1), rand(n, n, seed=2), 1.2, rand(n, n, seed=3)),
    1100,
    lambda n: Work(4 * n**3, 56 * n**2, 40 * n**2),
    writes=(5,),
)
def two_products(alpha, a, b, c, beta, d):
    d[:] = alpha * a @ b @ c + beta * d
    return d


@arrays(
    lambda n: (rand(n, n), *rand(5, n, seed=1)),
    3500,
    lambda n: Work(8 * n**2, 24 * n**2, 8 * n**2),
    writes=(0,),
)
def rank_two_update(a, u, v, p, q, y):
    a += np.outer(u, v) + np.outer(p, q)
    x = 1.2 * (y @ a) + y
    return 1.5 * (a @ x)


@arrays(lambda n: (rand(12 * n, n),), 700, lambda n: Work(12 * n**3, 480 * n**2, 200 * n**2))
def correlation(data):
    scaled = (data - data.mean(axis=0)) / data.std(axis=0)
    return scaled.T @ scaled / len(data)


@arrays(
    lambda n: (rand(n, n) / n + np.eye(n), rand(n, seed=1)),
    4000,
    lambda n: Work(n**2, 4 * n**2, 4 * n**2),
)
def forward_substitution(lower, b):
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@arrays(
    lambda n: (rand(n + 4, n + 4, 100), np.empty((n, n, 100))),
    128,
    lambda n: Work(1600 * n**2, 1600 * n**2, 1600 * n**2),
    writes=(1,),
)
def limited_flux(q, out):
    curve = q[2:, 1:-1] + q[:-2, 1:-1] + q[1:-1, 2:] + q[1:-1, :-2] - 4 * q[1:-1, 1:-1]
    east, north = curve[1:, 1:-1] - curve[:-1, 1:-1], curve[1:-1, 1:] - curve[1:-1, :-1]
    east, north = np.where(east > 0.1, 0.1, east), np.where(north > 0.1, 0.1, north)
    out[:] = q[2:-2, 2:-2] - 0.1 * (east[1:] - east[:-1] + north[:, 1:] - north[:, :-1])
    return out


@arrays(
    lambda n: (1 + 0.1 * rand(n, n), np.zeros((n + 1, n)), np.zeros((n, n + 1)), 10),
    1500,
    lambda n: Work(10 * 12 * n**2, 10 * 48 * n**2, 24 * n**2),
    writes=(0, 1, 2),
)
def shallow_water(height, u, v, steps):
    """Linear waves on a staggered grid."""
    for _ in range(steps):
        u[1:-1] -= 0.2 * (height[1:] - height[:-1])
        v[:, 1:-1] -= 0.2 * (height[:, 1:] - height[:, :-1])
        height -= 0.2 * (u[1:] - u[:-1] + v[:, 1:] - v[:, :-1])
    return height


@arrays(
    lambda n: (rand(n, n, 64), rand(n, n, 64, seed=1) + 1.5),
    200,
    lambda n: Work(64 * 10 * n**2, 64 * 24 * n**2, 64 * 16 * n**2),
    writes=(0,),
)
def vertical_diffusion(field, mixing):
    """An implicit step, with a tridiagonal system in each column of air."""
    levels, ratios = field.shape[2], np.empty_like(field)
    pivot = 1 + mixing[:, :, 0]
    ratios[:, :, 0] = mixing[:, :, 0] / pivot
    field[:, :, 0] /= pivot
    for k in range(1, levels):
        below = mixing[:, :, k - 1]
        pivot = 1 + mixing[:, :, k] + below * (1 - ratios[:, :, k - 1])
        ratios[:, :, k] = mixing[:, :, k] / pivot
        field[:, :, k] = (field[:, :, k] + below * field[:, :, k - 1]) / pivot
    for k in range(levels - 2, -1, -1):
        field[:, :, k] += ratios[:, :, k] * field[:, :, k + 1]
    return field


@arrays(
    lambda n: (rand(48, n, n), rand(48, n, n - 1, seed=1), rand(48, n - 1, n, seed=2)),
    256,
    lambda n: Work(48 * 11 * n**2, 48 * 32 * n**2, 48 * 32 * n**2),
)
def upwind_advection(tracer, u, v):
    east = u * np.where(u > 0, tracer[:, :, :-1], tracer[:, :, 1:])
    north = v * np.where(v > 0, tracer[:, :-1], tracer[:, 1:])
    outflow = east[:, 1:-1, 1:] - east[:, 1:-1, :-1] + north[:, 1:, 1:-1] - north[:, :-1, 1:-1]
    return tracer[:, 1:-1, 1:-1] - 0.1 * outflow


@arrays(
    lambda n: (singles(8, n), singles(n, n)),
    12_000,
    lambda n: Work(16 * n**2, 4 * n**2, 4 * n**2, single=True),
)
def wide_layer(batch, weights):
    return np.maximum(batch @ weights, 0)


@arrays(
    lambda n: (4 * singles(16, 12, n, n),),
    256,
    lambda n: Work(192 * 5 * n**2, 192 * 8 * n**2, 192 * 8 * n**2, single=True),
)
def softmax_scores(scores):
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@arrays(
    lambda n: (singles(8 * n, n), singles(n, 4 * n, seed=1) / 16, singles(4 * n, n, seed=2) / 32),
    512,
    lambda n: Work(128 * n**3, 352 * n**2, 224 * n**2, single=True),
)
def feed_forward(x, up, down):
    """Half of a transformer's block."""
    normal = (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    h = normal @ up
    return x + (0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))) @ down


@arrays(
    lambda n: (singles(32, n, n, 64), singles(32, n, n, 64, seed=1), *singles(2, 64, seed=2)),
    56,
    lambda n: Work(2048 * 9 * n**2, 2048 * 20 * n**2, 2048 * 12 * n**2, single=True),
)
def batch_norm(x, shortcut, gain, bias):
    """The end of a residual block, in training."""
    mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
    return np.maximum((x - mean) / np.sqrt(variance + 1e-5) * gain + bias + shortcut, 0)
