"""Random programs over shared arrays that overlap do natively what they do on NumPy.

They compute with integers, since long chains of floats would round apart.
"""

import os
import random
import sys

import numpy as np
import pytest
from native.cpu.hand_built import ANY, build, evaluated, natively, unoptimised
from oracle import same

from qiln import ops
from qiln.ir import INT64, OBJECT, Const, Size, Type, identity_index

LENGTH, WINDOW = 24, 20
(A0,) = identity_index(1)
WHOLE, PART = (Size.of(LENGTH),), (Size.of(WINDOW),)


def scramble(shared):
    shared[:] = shared[::-1] + 1


class Writer:
    """`values` are those in scope, and `counters` run over `WINDOW`."""

    def __init__(self, builder, seed, arrays):
        self.b, self.random = builder, random.Random(seed)
        self.values, self.counters = [*arrays, Const(5, INT64)], []
        self.is_scalar = False
        """Whether the open loops keep to single elements, so that they can borrow the arrays."""

    def pick(self, type):
        found = [value for value in self.values if value.type == type]
        if type.shape and (not found or self.random.random() < 0.5):
            if type.shape == PART:
                return ops.view(self.b, self.pick(Type(INT64, WHOLE)), self.window(), PART)
            return ops.load(self.b, self.pick(ANY), type, self.random.random() < 0.1)
        return self.random.choice(found[-4:])

    def any(self, *shapes):
        return self.pick(Type(INT64, self.random.choice(shapes)))

    def window(self):
        start = self.random.randrange(LENGTH - WINDOW + 1)
        return (self.random.choice([A0 + start, A0 + start, LENGTH - 1 - start - A0]),)

    def element(self):
        counter = self.random.choice(self.counters) if self.counters else Size.of(3)
        return (counter + self.random.choice([0, 0, 0, 1]),)

    def read(self):
        return [ops.view(self.b, self.any(WHOLE), self.element())]

    def compute(self):
        x = self.any(()) if self.is_scalar else self.any((), PART, WHOLE)
        tripled = ops.ufunc(self.b, "multiply", x, Const(3, INT64))
        return [ops.ufunc(self.b, "add", tripled, self.any((), x.shape))]

    def write(self):
        ops.store(self.b, self.pick(ANY), self.element(), self.any(()), False)
        return []

    def keep(self):
        return [self.any(PART, WHOLE)]

    def total(self):
        return [ops.reduce(self.b, "add", self.any(PART, WHOLE), [0])]

    def write_window(self):
        ops.store(self.b, self.pick(ANY), self.window(), self.any(PART), False)
        return []

    def update(self):
        return [ops.update(self.b, self.any(WHOLE), self.window(), self.any(PART))]

    def clobber(self):
        return ops.host(self.b, "scramble", scramble, [self.pick(ANY)], clobbers=True)

    def fetch(self):
        return ops.host(self.b, "alias", lambda a: [a[:]], [self.pick(ANY)], [(OBJECT, 0)])

    def region(self, depth, params, types):
        outer = self.values
        self.values = [*outer, *params]
        self.steps(depth + 1, self.random.randint(1, 5))
        results = list(map(self.pick, types))
        self.values = outer
        return results

    def crossing(self):
        types = [Type(INT64)] * 2 + [Type(INT64, PART), Type(INT64, WHOLE), ANY]
        return self.random.sample(types[:2] if self.is_scalar else types, self.random.randint(0, 2))

    def loop(self, depth):
        outer = self.is_scalar
        self.is_scalar = outer or self.random.random() < 0.6
        types, count = self.crossing(), 2 if self.counters else WINDOW

        def step(i, *carries):
            self.counters.append(i)
            results = self.region(depth, carries, types)
            self.counters.pop()
            return results

        results = ops.for_range(self.b, Size.of(count), list(map(self.pick, types)), step)
        self.is_scalar = outer
        return results

    def branch(self, depth):
        types, flag = self.crossing(), ops.ufunc(self.b, "less", self.any(()), self.any(()))
        return ops.branch(self.b, flag, *[lambda: self.region(depth, (), types)] * 2)

    def steps(self, depth, count):
        simple = [self.read, self.compute, self.write, self.total]
        others = [self.keep, self.write_window, self.update, self.clobber, self.fetch]
        for _ in range(count):
            if depth < 3 and self.random.random() < 0.25:
                made = self.random.choice([self.loop, self.branch])(depth)
            else:
                made = self.random.choice(simple if self.is_scalar else simple + others)()
            self.values += made


@pytest.mark.parametrize("seed", range(int(os.environ.get("QILN_SHARING_PROGRAMS", "40"))))
def test_random_program(seed):
    def body(b, *arrays):
        writer = Writer(b, seed, arrays)
        writer.steps(0, 12)
        return [value for value in writer.values[4:] if value.type != ANY][-5:]

    program = build(body, ANY, ANY, ANY)
    reference, compiled = evaluated(program), (unoptimised if seed % 4 == 3 else natively)(program)
    for starts in ((0, 24, 48), (0, 0, 48), (0, 1, 20)):
        outcomes = []
        for f in (compiled, reference):
            memory = np.random.default_rng(0).integers(-99, 99, 72)
            arrays = [memory[start : start + LENGTH] for start in starts]
            outcomes.append((f(*arrays), memory))
            del arrays
            assert f is reference or sys.getrefcount(memory) == 3
        same(*outcomes)
