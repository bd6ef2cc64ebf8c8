"""Lists that change at run time, and comprehensions."""

import heapq
import warnings
from collections import deque, namedtuple

import numpy as np
from oracle import Corpus, agree_at_every_stage, agree_in_python, behaves_alike, rand, same

import qiln

corpus = Corpus()
VECTORS = (rand(9),), (rand(40, seed=1),)
Point = namedtuple("Point", "index value")


@corpus.add((30,), (2,), (200,))
def break_continue_else_and_append(limit):
    primes = []
    for n in range(2, limit):
        if n > 2 and n % 2 == 0:
            continue
        for p in primes:
            if n % p == 0:
                break
        else:
            primes.append(n)
    return np.array(primes, dtype=np.int64)


@corpus.add(*VECTORS)
def a_stack_grows_and_shrinks(x):
    stack, spans = [], []
    for i, value in enumerate(x):
        while stack and stack[-1].value < value:
            stack.pop()
        spans.append(i - stack[-1].index if stack else i + 1)
        stack.append(Point(i, value))
    return spans, stack, len(stack), 3 in spans


@corpus.add((rand(3), 4), (rand(5), 12))
def a_history_of_arrays(x, steps):
    history = [x]
    for _ in range(steps):
        x = np.tanh(x) + history[len(history) // 2]
        history.append(x)
    return (
        np.array(history),
        np.stack(history, axis=1),
        np.vstack(history[1:]),
        history[-1],
        history,
    )


@corpus.add(*VECTORS)
def arrays_of_different_sizes(x):
    pieces = []
    while len(x) > 1:
        pieces.append(x[x > x.mean()])
        x = x[x <= x.mean()]
    last = pieces.pop()
    pieces[0] = np.append(pieces[0], last)
    return np.concatenate(pieces), [len(piece) for piece in pieces], sum(p.sum() for p in pieces)


@corpus.add((rand(6, 6) > 0.3,), (rand(15, 15) > 0.7,))
def breadth_first_in_three_ways(edges):
    n = len(edges)
    order, seen = [0], [False] * n
    seen[0] = True
    for u in order:
        for v in range(n):
            if edges[u, v] and not seen[v]:
                seen[v] = True
                order.append(v)
    queue, depth = deque([(0, 0)]), np.full(n, -1)
    while queue:
        u, d = queue.popleft()
        if depth[u] < 0:
            depth[u] = d
            queue.extend([(int(v), d + 1) for v in np.flatnonzero(edges[u])])
    frontier, levels = [0], 0
    while frontier:
        following = []
        for v in range(n):
            if depth[v] == levels + 1:
                following.append(v)
        frontier, levels = following, levels + 1
    return order, seen, depth, levels


@corpus.add((7,), (30,))
def a_table_in_a_list(n):
    ways, fixed = [1] + [0] * n, [0, 0, 0]
    for coin in (1, 2, 5):
        for amount in range(coin, n + 1):
            ways[amount] += ways[amount - coin]
            fixed[amount % 3] += coin
    return ways, fixed, ways[::-2]


@corpus.add(*VECTORS)
def methods(x):
    kept = [float(v) for v in x if v > -0.5]
    kept.insert(1, 7.0)
    del kept[2]
    kept += [kept.pop(0), kept.pop(1)]
    backward = kept.copy()
    backward.reverse()
    kept.sort(reverse=True)
    first, second = kept[:2]
    return kept, backward + kept, sorted(backward), max(kept), min(kept, key=abs), first - second


@corpus.add(*VECTORS)
def a_heap(x):
    heap, ordered = [], []
    for i, value in enumerate(x):
        heapq.heappush(heap, (np.round(value, 1), -i))
    while len(heap) > 2:
        ordered.append(heapq.heappop(heap)[1])
    return ordered, heap


@corpus.add(*VECTORS)
def generators_stay_loops(x):
    n = len(x)
    return (
        sum(x[i] * x[j] for i in range(n) for j in range(i) if i != 3),
        max(abs(a - b) for a, b in zip(x[::-1], x[1:], strict=False)),
        min(x),
        sum(x > 0),
        any(x[i] > 0.6 for i in range(10 * n)),
        all((last := v) < 0.6 for v in x),
        last,
        np.array([i * v for i, v in enumerate(x)]) + x,
    )


@corpus.add((rand(3, 2),), (rand(3, 4),), compiles=1)
def a_list_of_views_that_are_written_is_pythons_own(m):
    rows = [m[i] for i in range(len(m))]
    rows[1][0] = 5
    return rows[1] * 1


def positives(v):
    return [a for a in v if a > 0]


@corpus.add(*VECTORS)
def each_list_has_its_own_dtype(x):
    whole = (x * 9).astype(np.uint8)
    found = {name: [] for name in ("index", "value")}
    for i in range(len(x)):
        found["index"].append(i)
        found["value"].append(x[i])
    edges = found["index"] + [np.inf]
    return positives(whole), positives(x), x[found["index"]], np.array(edges)


@corpus.add(*VECTORS)
def lists_of_lists_and_consumers_with_defaults(x):
    rows, order = [], list(range(len(x)))
    for i, value in enumerate(x):
        rows.append([i * 0.5, value])
    order.remove(3)
    return (
        np.array(rows),
        rows,
        order.index(5),
        sum(([v, v] for v in x if v > 0), []),  # noqa: RUF017
        max((v for v in x if v > 2), default=0.5),
        next((i for i in order if x[i] > 0.8), -1),
        sum((v for v in x), start=1.0),
    )


@corpus.add((rand(3), 9), (rand(5), 30))
def a_stack_of_arrays(x, steps):
    stack = [x]
    for i in range(steps):
        top = stack.pop() if i % 3 == 2 else stack[-1]
        stack.append(top[::-1] + i)
    return np.column_stack(stack)


@corpus.add((0,), (3,), (6,))
def an_inner_loop_that_only_seems_short(n):
    counts, k = [0, 0], 1
    for _ in range(n):
        for j in range(k):
            counts[j % 2] += 1
        k += 1
    return counts


@corpus.add((5,), (9,))
def both_ends_of_a_deque(n):
    ring = deque()
    for k in range(n):
        ring.appendleft(k)
        ring.append(-k)
    return ring.popleft(), ring.pop(), list(ring)


@corpus.each
def test_agrees_with_python(f, calls, options):
    agree_at_every_stage(f, *calls, **options)


def test_errors():
    def f(n, i, pops):
        items = [k * 2 for k in range(n)]
        for _ in range(pops):
            items.pop()
        return items[i], max(v for v in items if v > 2)

    behaves_alike(f, (5, 1, 1), (5, -5, 0), (5, 4, 1), (2, 0, 3), (2, 0, 0))


def test_a_list_from_outside_grows():
    def f(x, log):
        for value in x:
            if value > 0:
                log.append(value)

    behaves_alike(f, (rand(9), []), (rand(5), [np.float64(2)]))


def test_a_write_to_an_array_that_a_list_holds_is_never_lost():
    def f(x, steps):
        history = []
        for _ in range(steps):
            x += 1
            history.append(x)
        return history[0]

    agree_in_python(f, (np.zeros(2), 1), (np.zeros(2), 3))


def test_a_long_list_of_numbers_is_one_table():
    def reads(items, k):
        total = sum(v * v for v in items if v > 0)
        return total, items[k], max(items), len(items), np.array(items)[::500], items[:2]

    def writes(items, k):
        for i in range(1, len(items)):
            items[i] += items[i - 1]
        items[k] = None

    floats, ints = rand(30_000).tolist(), list(range(1500))
    compiled = qiln.jit(reads)
    with warnings.catch_warnings(action="error"):
        for items in (floats, floats[:2000], ints):
            same(compiled(items, -3), reads(items, -3), exact=True)
        assert compiled.stats.compiles == 2
        ours = list(ints)
        qiln.jit(writes)(ours, 5)
    writes(ints, 5)
    assert ours == ints


def test_a_list_grows_for_a_whole_batch_at_once():
    def middle_and_last(x, n):
        out = []
        for _ in range(n):
            x = np.sin(x) + 0.1
            out.append(x)
        return out[n // 2] * out[-1]

    def batched(x, n):
        return qiln.vmap(middle_and_last, in_axes=(0, None))(x, n)

    x = rand(5)
    for n in (1, 2, 37):
        assert np.allclose(qiln.jit(batched)(x, n), middle_and_last(x, n))
        slopes = [qiln.grad(middle_and_last)(each, n) for each in x]
        for jacobian in (qiln.jacfwd, qiln.jacrev):
            assert np.allclose(jacobian(batched)(x, n), np.diag(slopes))
    # A loop over the batch would show as a second loop.
    assert str(qiln.capture(batched)(x, 3)).count(" = for ") == 1
