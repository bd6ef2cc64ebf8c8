"""Iterations in vector lanes give Python's bits, Python's error, and its earlier writes."""

import copy
import math
import os
import random
import warnings

import numpy as np
import pytest
from oracle import behaves_alike, define, rand, same

import qiln
from qiln import ops
from qiln.native.cpu import lane_code
from qiln.native.cpu.loader import runtime
from qiln.optimize.loops import schedule
from qiln.optimize.pipeline import optimize

PROGRAMS = int(os.environ.get("QILN_LANE_PROGRAMS", "6"))
SEED = int(os.environ.get("QILN_LANE_SEED", "0"))
LENGTHS = 0, 8, 16, 33, 37, 70


@pytest.fixture
def always(monkeypatch):
    """Every loop that can have lanes gets them."""
    monkeypatch.setattr(schedule, "MIN_GAIN", 0)
    monkeypatch.setattr(schedule, "MIN_LEAF_CYCLES", 0)


def has_lanes(f, *args):
    nodes = optimize(qiln.capture(f)(*args)).body.walk()
    return any(node.op.vectors for node in nodes if isinstance(node.op, ops.Loop))


def ending(f, args):
    """What a call returns or raises, and what it leaves in its arguments."""
    args = copy.deepcopy(args)
    try:
        with warnings.catch_warnings(action="ignore"):
            return f(*args), args
    except (ArithmeticError, IndexError, ValueError, AssertionError, NameError) as error:
        return error, args


def agree_exactly(f, *calls):
    """The arguments must have the same bits. What is returned may be a sum in another order."""
    compiled = qiln.jit(f)
    for args in calls:
        want, theirs = ending(f, args)
        state, threads = runtime().state, runtime().state.threads
        # On several threads, iterations after an error may run too.
        state.threads = 1 if isinstance(want, Exception) else threads
        try:
            got, ours = ending(compiled, args)
        finally:
            state.threads = threads
        if isinstance(want, Exception):
            assert type(got) is type(want)
            assert not isinstance(want, IndexError) or str(want) in str(got)
        else:
            same(got, want)
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
    return compiled


def newton(x, t, out):
    for i in range(len(x)):
        root = 1.0
        while abs(root * root - abs(x[i]) - 1) > 1e-9:
            root -= (root * root - abs(x[i]) - 1) / (2 * root)
            out[i] += 1


def escape(x, t, out):
    for i in range(len(x)):
        z, c = 0j, complex(x[i], t[i, 0])
        for k in range(5 * t.shape[1]):
            if z.real * z.real + z.imag * z.imag > 4:
                break
            z = z * z + c
        out[i] = k


def nearest(x, t, out):
    for i in range(len(t)):
        best = np.inf
        for c in range(min(len(t), 5)):
            far = 0.0
            for d in range(t.shape[1]):
                far += (t[i, d] - t[c, d]) * (t[i, d] - t[c, d])
            if far < best:
                best, out[i] = far, c


def search(x, t, out):
    for i in range(len(t)):
        low, high = 0, len(x)
        while low < high:
            middle = (low + high) // 2
            if x[middle] < t[i, 1]:
                low = middle + 1
            else:
                high = middle
        out[i] = low


def horner(x, t, out):
    for i in range(len(x)):
        total = 0.0
        for k in range(t.shape[1]):
            total = total * x[i] + t[0, k]
        out[i] = total


def particles(x, t, out):
    for i in range(len(x)):
        for _ in range(t.shape[1]):
            out[i] -= 0.1 * x[i]
            x[i] += 0.1 * out[i]


def recurrences(x, t, out):
    for i in range(len(t)):
        for j in range(1, t.shape[1]):
            t[i, j] += 0.5 * t[i, j - 1]


def forces(x, t, out):
    for i in qiln.prange(len(t)):
        for j in range(len(x)):
            if i != j:
                pull = 1 / math.sqrt((x[i] - x[j]) * (x[i] - x[j]) + 0.1)
                for d in range(t.shape[1] - 1):
                    t[i, d] += pull * d


def tridiagonal(x, t, out):
    for i in range(len(t)):
        factors = np.empty(t.shape[1] + 1)
        factors[0] = x[i]
        for j in range(t.shape[1]):
            factors[j + 1] = 1 / (4 + t[i, j] - factors[j])
        for j in range(t.shape[1]):
            out[i] = out[i] * 0.5 + factors[t.shape[1] - j]


@pytest.mark.parametrize(
    "f", [newton, escape, nearest, search, horner, particles, recurrences, forces, tridiagonal]
)
def test_loops_that_gain_from_lanes(f):
    calls = [(rand(n), rand(n, d, seed=1), np.zeros(n)) for n in LENGTHS for d in (0, 3, 70)]
    calls = [args for args in calls if f is not forces or args[1].size < 1500]
    if f in (particles, recurrences, nearest):
        calls.append((rand(60)[::2], np.asfortranarray(rand(30, 4)), np.zeros(60)[::-2]))
    if f is not forces:
        calls.append((rand(3001), rand(3001, 4), np.zeros(3001)))
    assert "lane of the vector registers" in agree_exactly(f, *calls).explain()


@pytest.mark.parametrize(
    "statement",
    [
        "s = 0.0\n        for j in range(t.shape[1]): s += t[i, j]\n        out[i] = s",
        "for j in range(1, t.shape[1]): t[i, j] = t[i, j] * 2 + x[j]",
        "for j in range(2, 90): out[i] += (i + 1) % j == 0",
        "out[i] = x[int(x[i] * 9)]",
    ],
)
def test_loops_that_would_lose_keep_their_form(statement):
    f = define(f"def f(x, t, out):\n    for i in range(len(t)):\n        {statement}\n")
    assert not has_lanes(f, rand(9), rand(9, 9), rand(9))


@pytest.mark.parametrize(
    "statement",
    [
        "out[i] = min(out[i], np.sum((t[i] - t[j]) ** 2))",
        "d = t[j] - t[i]; u[i] += d / (d @ d + 1) ** 1.5",
        "p, q = q, p * 0.5 + t[j]; out[i] += p.max()",
        "if t[i, 0] > t[j, 0]: p = np.abs(p - t[j])",
        "p[(i + j) % len(p)] += q[i % len(q)]; q = np.sin(p)",
        "p = (np.outer(p, q) * t[j]).sum(axis=0) / 9",
        "while np.abs(p).max() > 0.1 * j + 0.1: p = p * 0.75",
        "q = p; q[0] += 1; p = p + t[j, 2]",
    ],
)
def test_array_code_on_short_rows(always, statement):
    f = define(
        "def f(t, u, out):\n    for i in range(len(t)):\n        p, q = t[i].copy(), -t[i]\n"
        f"        for j in range(min(len(t), 5)):\n            {statement}\n        u[i] += p - q\n"
    )
    calls = [(rand(n, d), rand(n, d, seed=1), rand(n)) for n in (5, 37) for d in (0, 2, 3, 16, 17)]
    compiled = behaves_alike(f, *calls)
    assert "lane of" in compiled.explain() or "q = p;" in statement


def test_a_row_that_changes_its_length(always):
    def f(t, out):
        for i in range(len(t)):
            p, q, total = np.zeros(1), t[i] + 1, 0.0
            for j in range(out.shape[1]):
                total += p[-1] + q[0]
                p = t[i] * j
            out[i, 0] = total

    agree_exactly(f, (rand(40, 3), np.zeros((40, 4))))


@pytest.mark.parametrize(
    ("statement", "adds_up"),
    [
        ("h[a] += w; h[b] += 1", True),
        ("h[a], h[b] = u + w, h[b] + 1", False),
        ("for j in range(b): h[a] = u + w * j", False),
    ],
)
def test_a_bin_that_is_written_between_its_read_and_its_write(always, statement, adds_up):
    f = define(
        "def f(t, k):\n    h = np.zeros(4)\n    for i in range(len(t)):\n"
        "        p, a, b = t[i] * 2, k[i, 0] % 4, k[i, 1] % 4\n"
        "        while p.max() > 0.5: p = p * 0.5\n"
        f"        w, u = p[0], h[a]\n        {statement}\n    return h\n"
    )
    args = rand(70, 3), (rand(70, 2) * 99).astype(int)
    agree_exactly(f, args)
    assert has_lanes(f, *args) or not adds_up


def test_the_gradient_of_a_loop_in_lanes():
    def total(x, c):
        horner(x, c, out := np.zeros(len(x)))
        return out.sum()

    x, c = rand(70), rand(1, 9)
    slopes, weights = qiln.grad(total, argnums=(0, 1))(x, c)
    same(slopes, np.polyval(np.polyder(c[0]), x))
    same(weights[0], np.vander(x, 9).sum(axis=0))


def test_vmap_of_a_while_loop():
    def halvings(v):
        count = 0
        while v > 0.01:
            v, count = v * 0.9, count + 1
        return count

    x, f = rand(100) + 1, lambda x: qiln.vmap(halvings)(x)
    same(qiln.jit(f)(x), np.array(list(map(halvings, x))))
    assert has_lanes(f, x)


@pytest.mark.parametrize("step", ["v = 3 * v + 1", "v += v", "v = -v - v", "v *= v", "v <<= 3"])
def test_an_overflow_is_that_of_the_plain_loop(always, step):
    f = define(
        "def f(counts, out):\n    for i in range(len(out)):\n        v = i + 2\n"
        f"        for _ in range(counts[i]):\n            {step}\n        out[i] = v\n"
    )
    compiled, counts, out = qiln.jit(f), np.arange(40) % 4, np.zeros(40, int)
    assert has_lanes(f, counts, out)
    f(counts, want := out.copy())
    counts[[21, 22]] = 70
    with pytest.raises(OverflowError, match="does not fit"):
        compiled(counts, out)
    assert out.tolist() == [*want[:21], *[0] * 19]


@pytest.mark.parametrize(
    ("step", "patience"), [("v = v / 2", 1 << 10), ("for _ in range(10**5): v *= 0.9999", 1 << 18)]
)
def test_an_error_comes_before_a_later_endless_loop(always, monkeypatch, step, patience):
    f = define(
        "def f(x, out):\n    for i in range(len(x)):\n        v = float(x[i])\n"
        f"        while v > 1:\n            {step}\n        out[i] = 1 / v\n"
    )
    monkeypatch.setattr(lane_code, "PATIENCE", patience)
    x = np.full(40, 3.0)
    x[[18, 19]] = 0, np.inf
    assert has_lanes(f, x, x.copy())
    agree_exactly(f, (x, np.zeros(40)))


def test_one_busy_lane_in_each_block_falls_back_on_the_plain_loop():
    def f(x, out):
        for i in range(len(x)):
            v = x[i]
            while v > 1:
                v *= 0.99
            out[i] = v

    agree_exactly(f, (np.where(np.arange(2000) % 37, 0.5, 1e3), np.zeros(2000)))


@pytest.mark.parametrize("dtype", ["f4", "i1", "c8", "?"])
def test_other_dtypes(always, dtype):
    def f(x, t, out):
        for i in range(len(x) - 3):
            for j in range(t.shape[1]):
                if x[i + j] != t[i, j]:
                    out[i] += x[i + j] * x[len(x) - 1 - i - j]
                    t[i, j] = out[i]

    x, t = (np.round(3 * rand(*shape)).astype(int).astype(dtype) for shape in ([75], [75, 3]))
    assert has_lanes(f, x, t, x.copy())
    agree_exactly(f, (x, t, x.copy()))


class Writer:
    """Random bodies of a loop over `i`, whose iterations are mostly independent."""

    def __init__(self, seed):
        self.random, self.counters, self.loops = random.Random(seed), [], 0
        self.is_prange = self.random.random() < 0.3
        self.raises = self.random.random() < 0.6

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def counter(self):
        return self.pick("0", *self.counters * 3)

    def whole(self):
        small = self.pick("p", "q", "i", "int(k[i])", "2", self.counter)
        return self.pick(small, small, f"({small} + p) % 5", f"{small} // 2", f"({small} & 3)")

    def number(self, depth=2):
        if not depth or self.random.random() < 0.2:
            leaves = ["a", "b", "x[i]", "y[i]", "0.5", "t[i, 1]", "x[0]", self.whole]
            leaves += [f"t[i, {self.counter()} % 4]", f"u[i, {self.counter()}]"]
            if self.raises:
                leaves += [f"x[i + {self.counter()}]", "x[k[i]]", "x[i - 1]", "x[p]", "x[q - 2]"]
            return f"float({self.pick(*leaves)})"
        a, b = self.number(depth - 1), self.number(depth - 1)
        forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * 0.5)", f"min({a}, {b})", f"abs({a})"]
        forms += [lambda: f"({a} if {self.test()} else {b})", f"float(np.fmod({a}, 0.7))"]
        return self.pick(
            *forms, *[f"({a} / (k[i] - 9).item())", f"math.sqrt({a} + 40)"] * self.raises
        )

    def test(self):
        simple = f"{self.number(0)} < {self.number(0)}"
        return self.pick(simple, simple, f"{self.whole()} != {self.whole()}", "n > 20", "flag")

    def block(self, depth, in_loop=False):
        count = self.random.randint(1, 3)
        return [f"    {line}" for _ in range(count) for line in self.statement(depth, in_loop)]

    def loop(self, depth):
        self.loops += 1
        name = f"j{self.loops}"
        limit = self.pick("3", "u.shape[1]", "u.shape[1]", "k[i] % 4", "i % 3")
        head = [f"for {name} in range({limit}):"]
        if self.random.random() < 0.4:
            head = [f"{name} = 0", f"while {name} < 3 and {self.test()}:", f"    {name} += 1"]
        self.counters.append(name)
        body = self.block(depth - 1, in_loop=True)
        self.counters.pop()
        return head + body

    def statement(self, depth, in_loop):
        if depth and (choice := self.random.random()) < 0.6:
            if choice < 0.35:
                return self.loop(depth)
            otherwise = self.pick([], lambda: ["else:", *self.block(depth - 1, in_loop)])
            return [f"if {self.test()}:", *self.block(depth - 1, in_loop), *otherwise]
        value = self.number()
        forms = [f"{target} = {value}" for target in ("a", "a", "b", "y[i]", "v[i, 0]", "v[i, 2]")]
        forms += [f"p = {self.whole()}", f"q = {self.whole()}", f"flag = {self.test()}"]
        forms += [f"y[i] += {value}", f"total += {value}", "count += 1"]
        forms += [f"u[i, {self.counter()}] = {value}"]
        forms += [] if self.is_prange else [f"h[k[i] % 3] += {self.whole()}"]
        forms += [f"if {value} > best: best, at = {value}, i"]
        forms += [f"if {self.test()}: {jump}" for jump in ("break", "continue") if in_loop]
        return [self.pick(*forms, *[f"assert {self.whole()} != 41"] * self.raises)]

    def function(self):
        body = [*(f"    {line}" for line in self.loop(2)), *self.block(2)]
        lines = [
            "total, count, best, at = 0.5, 0, -9.0, -1",
            f"for i in {'qiln.prange' if self.is_prange else 'range'}(n):",
            "    a, b, p, q, flag = float(x[i]), 1.0, 1, i, False",
            *body,
            "    z[i] = a + b + p + q + flag",
            "return total, count, best, at",
        ]
        return "def f(n, x, y, z, t, u, v, k, h):\n" + "".join(f"    {line}\n" for line in lines)


def arguments(n, seed):
    """No row is long enough for a kernel, which would sum it in another order."""
    generator = np.random.default_rng(seed)
    x, y, z = (generator.uniform(-1, 1, n + extra) for extra in (seed % 2 * 9, 0, 0))
    t, u, v = (generator.uniform(-1, 1, (n, width)) for width in (4, 4 + seed % 3 * 5, 3))
    k = generator.integers(-2, 10 if seed % 4 == 3 else 9, n)
    return n, x, y, z, t, u, v, k, np.zeros(3, int)


@pytest.mark.parametrize("seed", range(SEED, SEED + PROGRAMS))
def test_random_loops(always, seed):
    print(source := Writer(seed).function())
    agree_exactly(define(source), *(arguments(n, k) for k, n in enumerate([5, 16, 35, 50, 23, 41])))
