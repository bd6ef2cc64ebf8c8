"""Dynamic programming and graph search."""

import heapq
from collections import deque

import numpy as np

from kernels.registry import kernel, rand


def symbols(n, seed):
    return np.random.default_rng(seed).integers(4, size=n)


@kernel(lambda n: (symbols(n, 0), symbols(n + 3, 1)), 500)
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int64)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table[-1, -1]


@kernel(lambda n: (symbols(n, 0) * 7 + 3, rand(n) + 1, 8 * n), 2500)
def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for weight, value in zip(weights, values, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)
    return best[-1]


@kernel(lambda n: (rand(24, 24), rand(24, 4, seed=1), symbols(20 * n, 2)), 500)
def viterbi(transitions, emissions, observed):
    scores, parents = emissions[:, observed[0]], []
    for symbol in observed[1:]:
        candidates = scores[:, None] + transitions
        parents.append(candidates.argmax(axis=0))
        scores = candidates.max(axis=0) + emissions[:, symbol]
    path = [scores.argmax()]
    for row in reversed(parents):
        path.append(row[path[-1]])
    return np.array(path[::-1])


@kernel(lambda n: (rand(n, n) + 1.1,), 400)
def floyd_warshall(distances):
    for k in range(len(distances)):
        distances[:] = np.minimum(distances, distances[:, k, None] + distances[k])
    return distances.max()


@kernel(lambda n: (rand(n, n) > 0.5,), 300)
def maze_distances(walls):
    rows, columns = walls.shape
    distance = np.full(walls.shape, -1)
    distance[1, 1] = 0
    queue = deque([(1, 1)])
    while queue:
        i, j = queue.popleft()
        for y, x in ((i + 1, j), (i - 1, j), (i, j + 1), (i, j - 1)):
            if 0 <= y < rows and 0 <= x < columns and not walls[y, x] and distance[y, x] < 0:
                distance[y, x] = distance[i, j] + 1
                queue.append((y, x))
    return distance


def random_graph(n):
    targets = np.random.default_rng(0).integers(100 * n, size=(100 * n, 5))
    return targets, rand(100 * n, 5) + 1.1


@kernel(random_graph, 300)
def dijkstra(targets, lengths):
    distance = np.full(len(targets), np.inf)
    distance[0] = 0
    heap = [(0.0, 0)]
    while heap:
        reached, node = heapq.heappop(heap)
        if reached > distance[node]:
            continue
        for target, length in zip(targets[node], lengths[node], strict=True):
            if reached + length < distance[target]:
                distance[target] = reached + length
                heapq.heappush(heap, (distance[target], target))
    return distance
