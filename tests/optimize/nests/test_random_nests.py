"""Random affine nests, whose indices are all valid, give exactly what CPython gives.

All numbers are small integers, so no order of a sum can round. `FUZZ_PROGRAMS` runs more of them.
"""

import os
import random

import numpy as np
import pytest
from oracle import define
from small_nests import small_tiles  # noqa: F401

import qiln

pytestmark = pytest.mark.usefixtures("small_tiles")

FIRST = int(os.environ.get("FUZZ_SEED", 0)) * 100_000
COUNT = int(os.environ.get("FUZZ_PROGRAMS", 0)) // 20 or 20


class Source:
    """`a` and `b` are mostly read, and `c` and `v` are written. Each axis has `n + 1` elements."""

    def __init__(self, seed):
        self.rng, self.lines = random.Random(seed), []
        self.shape = self.rng.choice(["product", "product", "any", "any", "neighbours"])
        for _ in range(2 if self.shape == "neighbours" else 1):
            self.loop([], [], 3 if self.shape == "product" else self.rng.choice([2, 2, 3]))

    def __str__(self):
        head = ["def f(a, b, c, v):", "    n, total = len(c) - 1, 0.0"]
        return "\n".join([*head, *self.lines, "    return total"])

    def add(self, counters, line):
        self.lines.append("    " * (len(counters) + 1) + line)

    def pick(self, *choices):
        return self.rng.choice(choices)

    def index(self, counters, rank=2):
        chosen = self.rng.sample(
            [*counters, *["0", *counters][: max(rank - len(counters), 0)]], rank
        )
        return ", ".join(each + self.pick(*[""] * 9, " + 1") for each in chosen)

    def value(self, counters, scalars):
        def read():
            if scalars and self.rng.random() < 0.3:
                return self.pick(*scalars)
            return f"{self.pick(*'aaaabbbc')}[{self.index(counters)}]"

        sliced = f"np.sum(a[:n, {counters[-1]}] * {self.pick(*'bbc')}[:n, {counters[0]}])"
        pair = f"{read()} * a[{self.index(counters)}]"
        return self.pick(read(), pair, pair, f"max({read()}, {read()}) - {counters[0]}", sliced)

    def statement(self, counters, scalars):
        if self.shape == "product" and len(counters) == 3 and self.rng.random() < 0.8:
            i, j, k = self.rng.sample(counters, 3)
            i, j, k = counters if scalars else (i, j, k)
            a, b = (f"{self.pick(*'aabbbc')}[{self.index([each, k])}]" for each in (i, j))
            target = self.pick(*scalars or [f"c[{self.index([i, j])}]"])
            term = self.pick(f"{a} * {b}", f"2 * {a} * {b}", f"{a} * {b} * 2", f"abs({a} - {b})")
            return self.add(counters, f"{target} {self.pick('+=', '+=', '-=')} {term}")
        value, element = self.value(counters, scalars), f"c[{self.index(counters)}]"
        target = self.pick(element, element, f"v[{self.index(counters, 1)}]", "total", *scalars * 3)
        line = f"{target} {self.pick('=', '+=', '+=', '-=') if target != 'total' else '+='} {value}"
        guarded = f"if {self.value(counters, scalars)} > {self.pick('0', target)}: {line}"
        row = (
            f"c[{counters[0]}, :n] += b[{self.pick(f':n, {counters[-1]}', f'{counters[-1]}, :n')}]"
        )
        return self.add(counters, self.pick(*[line] * 6, guarded, row))

    def loop(self, counters, scalars, depth):
        ranges = ["n"] * 6 + ["1, n", "n - 1, -1, -1"]
        for outer in counters:
            ranges += [outer, f"{outer} + 1", f"{outer}, n", f"{outer} + 1, n"]
        bounds = "n" if self.shape == "neighbours" else self.pick(*ranges)
        self.add(counters, f"for {'ijk'[len(counters)]} in range({bounds}):")
        counters = [*counters, "ijk"[len(counters)]]
        if len(counters) == depth:
            for _ in range(self.pick(1, 1, 2)):
                self.statement(counters, scalars)
            return
        has_scalar = len(counters) == depth - 1 and self.rng.random() < 0.4
        if has_scalar:
            self.add(counters, f"s = {self.pick('0.0', self.value(counters, []))}")
        elif self.rng.random() < 0.2:
            self.statement(counters, scalars)
        for _ in range(self.pick(1, 1, 1, 1, 2)):
            self.loop(counters, ["s"] if has_scalar else scalars, depth)
        if has_scalar:
            self.add(counters, f"c[{self.index(counters)}] {self.pick('=', '+=')} s")
        elif self.rng.random() < 0.2:
            self.statement(counters, scalars)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_nest(seed):
    source, rng = str(Source(seed)), np.random.default_rng(seed)
    function = define(source)
    compiled = qiln.jit(function, abstracted_axes=[{0: "m", 1: "m"}] * 3 + [{0: "m"}])
    for m in (2, 3, 6, 11):
        wanted = [rng.integers(-1, 2, shape) * 1.0 for shape in [(m, m)] * 3 + [m]]
        got = [array.copy() for array in wanted]
        got.append(compiled(*got))
        with np.errstate(all="ignore"):
            wanted.append(function(*wanted))
        if all(np.all(np.abs(each) < 2**30) for each in wanted):
            assert all(map(np.array_equal, got, wanted)), source
