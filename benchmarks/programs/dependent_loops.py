"""Loops whose iterations depend on one another, so that none can be marked `prange`."""

import numpy as np
from kernels.registry import rand
from roofline import Work

from programs.registry import loops


def integers(limit, *shape, seed=0):
    return np.random.default_rng(seed).integers(limit, size=shape)


@loops(lambda n: (rand(n),), 10_000, lambda n: Work(n**2 / 2, 4 * n**2, 8 * n, True), writes=(0,))
def insertion_sort(a):
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1]
            j -= 1
    return a


@loops(
    lambda n: (rand(n, n), 10),
    800,
    lambda n: Work(10 * 4 * n**2, 10 * 16 * n**2, 8 * n**2),
    writes=(0,),
)
def gauss_seidel(u, sweeps):
    for _ in range(sweeps):
        for i in range(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


@loops(
    lambda n: (integers(4, n), integers(4, n + 3, seed=1)),
    1800,
    lambda n: Work(2 * n**2, 16 * n**2, 8 * n**2),
)
def common_subsequence(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            if a[i - 1] == b[j - 1]:
                table[i, j] = table[i - 1, j - 1] + 1
            else:
                table[i, j] = max(table[i - 1, j], table[i, j - 1])
    return table[len(a), len(b)]


@loops(lambda n: (n,), 10_000_000, lambda n: Work(7 * n, 7 * n, n, True))
def count_primes(limit):
    is_prime, count = np.ones(limit, np.bool_), 0
    for i in range(2, limit):
        if is_prime[i]:
            count += 1
            for multiple in range(i * i, limit, i):
                is_prime[multiple] = False
    return count


@loops(lambda n: (n, integers(n, 2 * n, 2)), 300_000, lambda n: Work(30 * n, 160 * n, 40 * n, True))
def connected_components(nodes, edges):
    parents, components = np.arange(nodes), nodes
    for e in range(len(edges)):
        a, b = edges[e, 0], edges[e, 1]
        while parents[a] != a:
            parents[a] = parents[parents[a]]
            a = parents[a]
        while parents[b] != b:
            parents[b] = parents[parents[b]]
            b = parents[b]
        if a != b:
            parents[max(a, b)] = min(a, b)
            components -= 1
    return components
