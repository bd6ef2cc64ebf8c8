"""Random loops: no check is removed that could fail, and no cold copy runs without an error.

Each program is evaluated before and after, on short arrays and on integers up to the ends of int64.
A `view` that leaves its array raises another error than the check did, and so is found too.
"""

import os
import random

import numpy as np
import pytest
from oracle import define

import qiln
from qiln import ops, transforms
from qiln.ir import INT64_MAX, INT64_MIN, Evaluation, verify
from qiln.optimize import PASSES, Stage, resolved, stages

PROGRAMS, SEED = int(os.environ.get("CHECK_PROGRAMS", 40)), int(os.environ.get("SEED", 0))
NAMES = ["replace-inductions", "peel-ends", "remove-checks", "hoist-checks", "simplify-divisions"]
NAMES += ["forward-stores"]


class Writer:
    """Writes a function of the arrays `a`, `b` and `g`, and the ints `n` and `m`."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0
        self.is_tame = self.random.random() < 0.5

    def pick(self, *options):
        return self.random.choice(options)

    def atom(self, names):
        outer = ("n", "m", "len(a)", "len(b)", "1", "2", "0")
        return self.pick(*names[-3:]) if names and self.random.random() < 0.7 else self.pick(*outer)

    def integer(self, names):
        x, y, z = (self.atom(names) for _ in range(3))
        plain = x, x, f"{x} + 1", f"{x} - 1", f"{x} + {y}", f"len(a) - 1 - {x}", f"{x} * m + {y}"
        if self.is_tame:
            return self.pick(*plain, f"{x} // 2", f"min({x}, {y})")
        y = "n" if y == "0" else y  # A literal division by zero would stop the trace.
        wild = f"{x} - {y}", f"({x} + {y}) // 2", f"({x} + 1) % {y}", f"{x} & {y}", f"{x} >> 1"
        wild += f"min({x} + 2, {y})", f"max({x} - 1, {y})", f"2 * {x} + 1", f"{x} * {y} - {z}"
        wild += f"abs({x} - {y})", f"{x} // {y}", f"int(b[{x}])", f"({x} ^ {y})", f"({x} | 1)"
        wild += f"({x} if {y} < {z} else {y})", f"({x} << 2)", f"-{x}", f"({x} - 1) % n"
        return self.pick(*plain, *wild)

    def element(self, names):
        x, y = self.integer(names), self.integer(names)
        return self.pick(f"a[{x}]", f"a[{x}]", f"b[{x}]", f"g[{x}, {y}]")

    def test(self, names):
        x, y = self.integer(names), self.atom(names)
        simple = f"{x} {self.pick('<', '<=', '>', '>=', '==', '!=')} {y}"
        data = f"{self.element(names)} > 1"
        both = f"{simple} {self.pick('and', 'or')} {data}"
        return self.pick(simple, simple, data, both, f"0 <= {x} < len(a)", f"not {simple}")

    def block(self, names, depth):
        lines = []
        for _ in range(self.pick(1, 1, 2, 2, 3) if depth else 1):
            lines += self.statement(names, depth)
        return ["    " + line for line in lines]

    def statement(self, names, depth):
        kinds = ["store", "store", "step", "if", "for", "for", "while", "slice", "leave"]
        kind = (
            self.pick(*kinds[: 3 if depth > 2 else None])
            if depth
            else self.pick("for", "for", "while")
        )
        self.count += 1
        new, x, y = f"i{self.count}", self.integer(names), self.integer(names)
        if kind == "for":
            ranges = x, self.pick("n", "len(a)"), f"{x}, {y}", f"1, {x}", f"{x}, -1, -1"
            head = self.pick(*ranges, f"0, {x}, 2", f"{x}, {y}, {self.pick('m', *names)}")
            return [f"for {new} in range({head}):", *self.block([*names, new], depth + 1)]
        if kind == "while":
            test, step = self.pick(
                (f"{new} > 0", f"{new} -= 1"),
                (f"{new} >= 0 and a[{new}] > 0", f"{new} -= {self.pick(1, 2)}"),
                (f"{new} < {y}", f"{new} += 1"),
                (f"2 * {new} + 1 < len(a)", f"{new} = 2 * {new} + {self.pick(1, 2)}"),
                (f"{new} > 0", f"{new} = ({new} - 1) // 2"),
                (f"p < {new}", f"p, {new} = (p + 1, {new}) if b[p] > 1 else (p, (p + {new}) // 2)"),
            )
            body, last = self.block([*names, new], depth + 1), ["    " + step]
            return [f"{new} = {x}", f"while {test}:", *self.pick(body + last, last + body)]
        if kind == "if":
            other = self.pick([], ["else:", *self.block(names, depth + 1)])
            return [f"if {self.test(names)}:", *self.block(names, depth + 1), *other]
        if kind == "leave":
            return [f"if {self.test(names)}:", f"    {self.pick('break', 'continue')}"]
        if kind == "slice":
            part = self.pick(f":{x}", f"{x}:", f"{x}:{y}")
            return [self.pick(f"p += int(a[{part}] @ b[{part}]) % 2", f"a[{part}] += b[{part}]")]
        if kind == "step":
            change = self.pick("p += 1", "p += 1", "p -= 1", f"p = {x}", "p += m")
            return self.pick([change], [f"a[p] = {x}", change], [change, "b[p] += 1"])
        return [f"{self.element(names)} = {self.element([*names, *self.pick([], [], ['p'])])} + 1"]

    def function(self):
        lines = ["def f(a, b, g, n, m):", f"    p = {self.pick(0, 0, 'n')}", *self.block([], 0)]
        return "\n".join([*lines, "    return p", ""])


class TooLong(Exception):
    pass


class Watched(Evaluation):
    """Notes whether the body of a cold loop has run, and stops long runs."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.was_cold = steps, False

    def results(self, node, operands):
        self.was_cold |= isinstance(node.op, ops.Loop) and node.op.cold
        return super().results(node, operands)

    def run(self, region, arguments):
        self.steps -= 1
        if self.steps < 0:
            raise TooLong
        return super().run(region, arguments)


def outcome(program, arguments, evaluation):
    try:
        results = transforms.evaluate_flat(program, arguments, evaluation)
    except (IndexError, OverflowError, ValueError, ZeroDivisionError) as error:
        return repr(error), getattr(error, "__notes__", None)
    return [np.asarray(result).tolist() for result in results]


def sample(chance):
    length = chance.choice([0, 1, 2, 3, 4, 5, 7])

    def size():
        return chance.choice([length, length, length, length + 1, chance.randrange(9), 12])

    def integer():
        far = chance.choice([INT64_MAX, INT64_MIN, 2**62, -(2**62), 2**32, INT64_MAX - 1])
        return np.int64(chance.choice([*[length] * 4, *range(-2, 5), length - 1, far]))

    numbers = np.random.default_rng(chance.randrange(2**32))
    arrays = [numbers.integers(-1, 4, shape) for shape in (size(), size(), (size(), size()))]
    return [*arrays, integer(), integer()]


@pytest.mark.parametrize("seed", range(SEED, SEED + PROGRAMS))
def test_results_and_errors_stay(seed):
    source, chance = Writer(seed).function(), random.Random(seed)
    example = np.ones(3, int), np.ones(4, int), np.ones((5, 6), int), 2, 3
    start = Stage(qiln.capture(define(source))(*example))
    for stage in stages(start, resolved(None), finishes=False):
        before = stage.program
        if stage.last.name == "fuse":
            break
    after = before
    for name in NAMES:
        verify(after := PASSES[name](after))
    for _ in range(25 if after is not before else 0):
        arguments = sample(chance)
        try:
            wanted = outcome(before, arguments, Watched(150))
        except TooLong:
            continue
        watched = Watched(1000)
        assert outcome(after, arguments, watched) == wanted, (source, arguments)
        is_huge = max(abs(int(number)) for number in arguments[3:]) > 2**30
        assert not watched.was_cold or is_huge or type(wanted) is tuple, (source, arguments)
