"""Products, reductions and stencils, with their loops in the order that a textbook has."""

import numpy as np
from kernels.registry import positive_definite, rand
from roofline import Work

from programs.registry import loops


@loops(
    lambda n: (rand(n, n), rand(n, n, seed=1)),
    450,
    lambda n: Work(2 * n**3, 24 * n**2, 24 * n**2),
    parallel="i",
)
def matrix_product(a, b):
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@loops(
    lambda n: (rand(10 * n, n),),
    200,
    lambda n: Work(20 * n**3, 88 * n**2, 88 * n**2),
    parallel="a",
)
def gram(points):
    count, width = points.shape
    out = np.zeros((width, width))
    for a in range(width):
        for b in range(width):
            for i in range(count):
                out[a, b] += points[i, a] * points[i, b]
    return out


@loops(
    lambda n: (rand(n, n), rand(n, n + n // 4, seed=1), 1.5, 1.2),
    400,
    lambda n: Work(1.25 * n**3, 18 * n**2, 18 * n**2),
    writes=(0,),
    parallel="i",
)
def lower_update(c, a, alpha, beta):
    for i in range(len(c)):
        for j in range(i + 1):
            c[i, j] *= beta
        for k in range(a.shape[1]):
            for j in range(i + 1):
                c[i, j] += alpha * a[i, k] * a[j, k]
    return c


@loops(
    lambda n: (positive_definite(n),),
    500,
    lambda n: Work(2 * n**3 / 3, 16 * n**3 / 3, 8 * n**2),
    writes=(0,),
    parallel="i",
)
def lu_in_place(a):
    n = len(a)
    for k in range(n):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return a


@loops(
    lambda n: (rand(2 * n, n), 0.5),
    1500,
    lambda n: Work(4 * n**2, 32 * n**2, 16 * n**2),
    writes=(0,),
    parallel="column",
)
def running_columns(table, decay):
    for column in range(table.shape[1]):
        for row in range(1, table.shape[0]):
            table[row, column] += decay * table[row - 1, column]
    return table


@loops(
    lambda n: (rand(8 * n, n),),
    700,
    lambda n: Work(32 * n**2, 128 * n**2, 64 * n**2),
    parallel="j",
)
def column_spreads(table):
    rows, columns = table.shape
    spreads = np.empty(columns)
    for j in range(columns):
        mean = 0.0
        for i in range(rows):
            mean += table[i, j]
        mean /= rows
        squares = 0.0
        for i in range(rows):
            squares += (table[i, j] - mean) ** 2
        spreads[j] = np.sqrt(squares / rows)
    return spreads


@loops(
    lambda n: (rand(n, 30),),
    1200,
    lambda n: Work(91 * n**2, 8 * n**2, 8 * n**2),
    parallel="i",
)
def pairwise_distances(points):
    n, width = points.shape
    distances = np.empty((n, n))
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(width):
                gap = points[i, k] - points[j, k]
                total += gap * gap
            distances[i, j] = np.sqrt(total)
    return distances


@loops(
    lambda n: (rand(n + 4, n + 4), rand(5, 5, seed=1)),
    1200,
    lambda n: Work(50 * n**2, 16 * n**2, 16 * n**2),
    parallel="i",
)
def filter_image(image, weights):
    height, width = weights.shape
    out = np.zeros((image.shape[0] - height + 1, image.shape[1] - width + 1))
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for p in range(height):
                for q in range(width):
                    total += image[i + p, j + q] * weights[p, q]
            out[i, j] = total
    return out


@loops(
    lambda n: (rand(n, n), rand(n, n), 20),
    2500,
    lambda n: Work(20 * 5 * n**2, 20 * 24 * n**2, 16 * n**2),
    writes=(0, 1),
    parallel="i",
)
def wave(u, v, steps):
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) - v[i, j]
        u, v = v, u
    return u


@loops(
    lambda n: (rand(n, n, n), 10),
    160,
    lambda n: Work(10 * 9 * n**3, 10 * 16 * n**3, 16 * n**3),
    writes=(0,),
    parallel="i",
)
def heat_3d(u, steps):
    new = u.copy()
    for _ in range(steps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                    around += u[i, j, k - 1] + u[i, j, k + 1]
                    new[i, j, k] = u[i, j, k] + 0.1 * (around - 6 * u[i, j, k])
        u, new = new, u
    return u
