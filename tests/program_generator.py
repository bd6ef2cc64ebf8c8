"""Random programs with nested control flow, views, writes, resizing, lists and mixed dtypes."""

import numpy as np

INTS, FLOATS, VECTORS, MATRICES = ("i", "j", "k"), ("s", "t"), ("a", "b", "c", "d"), ("m", "w")
NARROW = {"p": "np.int32", "q": "np.uint8", "h": "np.float32", "z": "bool"}
"""Vectors of other dtypes. They hold small whole numbers, so that every result is exact."""
EVERYTHING = ", ".join([*INTS, *FLOATS, *VECTORS, *MATRICES, *NARROW, "log", "box"])
PROLOGUE = [
    "k, t, log, box = 1, 0.5, [0.25], {'sum': 0.0}",
    "c, d, w = a * 2, b[::-1], m + 1",
    *(f"{name} = np.floor(a * 9 + 9).astype({dtype})" for name, dtype in NARROW.items()),
    "def visit(v, by):",
    "    if by > 0.4: return v[::-1]",
    "    box['sum'] += v[0]",
    "    v[-1] = by",
    "    return v",
]


class Templates:
    def __init__(self, random):
        self.random = random

    def pick(self, *options):
        """One of the templates, with each `{kind}` in it filled afresh."""
        return self.random.choice(options).format_map(self)

    def __getitem__(self, kind):
        return getattr(self, kind)()

    def values(self, shape):
        return np.random.default_rng(self.random.randrange(2**32)).uniform(-1, 1, shape)

    def source(self):
        return "\n    ".join([f"def f({self.parameters}):", *self.body()]) + "\n"


class Generator(Templates):
    parameters = "a, b, m, i, j, s"
    loops = 0

    def __getitem__(self, kind):
        names = {"I": INTS, "F": FLOATS, "V": VECTORS, "M": MATRICES, "N": list(NARROW)}
        return self.random.choice(names[kind]) if kind in names else getattr(self, kind)()

    def small(self):
        return self.pick("0", "1", "2", "-1", "-2", "{I}", "{I} % 3", "-({I} % 2)")

    def integer(self):
        return self.pick(
            "{small}", "{I} + 1", "({I} * 3 + {I}) % 7", "{I} // 2", "len({V})", "len({V}) - 1",
            "min({I}, {I})", "({I} if {test} else 2)", "int(({V} > 0).sum())", "{M}.shape[1]",
        )  # fmt: skip

    def number(self):
        return self.pick(
            "{F}", "0.25", "{F} * 0.5 + {I}", "{V}.sum()", "{M}.sum()", "np.sin({F})", "{V}[0]",
            "{V}[-1]", "{M}[0, -1]", "{M}[1][0]", "max({F}, {F})", "np.cos({V}).sum()",
        )  # fmt: skip

    def test(self):
        return self.pick(
            "{I} < {small}", "{I} % 2 == 0", "{I} != {I}", "{F} > 0.3", "len({V}) > 3",
            "({I} > 0 and {F} < 0.7)", "(not {I} or {V}[0] > 0.1)", "0 <= {I} < len({V})",
        )  # fmt: skip

    def view(self):
        return self.pick(
            "{V}", "{V}", "{V}", "{V}[::-1]", "{V}[:]", "{V}[::2]", "{M}[0]", "{M}[:, -1]",
            "{M}.T[1]", "{V}[{I} % 2:]", "{V}[:max({I}, 2)]",
        )  # fmt: skip

    def vector(self):
        v, u = self["V"], self["V"]
        return self.pick(
            "{view}", "{view}", "{view}.copy()", "{view} * 0.5 + {number}", "np.tanh({view})",
            f"{v} - {v}[::-1]", f"{v}[:len({u})] * {u}[:len({v})]", "np.arange({I} % 3 + 2) * 0.5",
            "np.concatenate([{view}, {view}])[:9]", f"np.append({v}[{v} > 0.05], [1.0, 0.5])",
            "{M}.sum(axis=0)", "{M}.max(axis=1)", f"np.where({v} > 0.1, {v}, {{F}})",
            "np.cumsum({V})", "np.ones({I} % 2 + 2)", "({V} if {test} else {V})", "{V} + {V}",
        )  # fmt: skip

    def matrix(self):
        m = self["M"]
        return self.pick(
            "{M}", "{M}.T", "{M}[::-1]", "{M}.copy()", "{M} * {F}", f"np.tanh({m} @ {m}.T)",
            f"{m} - {m}.mean(axis=0)", "np.outer({V}[:2], {V}[:3])", "{M}[:, ::-1]",
        )  # fmt: skip

    def mixed(self):
        name, dtype = self.random.choice(list(NARROW.items()))
        return self.pick(
            f"{name} = (({{N}} * 3 + {{N}}[0]) % 17).astype({dtype})", f"{name} = {name}[::-1]",
            f"{name}[0] = abs({{I}}) % 9", f"{name}[:] = {{N}}[-1]", f"{name}[1:] = {name}[:-1]",
            f"{name} = np.append({name}[{name} > 3], {name}[:2])", "q += 201", "q = q * q - 7",
            "p //= 2", "p[p % 2 == 0] += q[0]", "z ^= z[::-1]", "{V} = {N} * np.float64(0.125)",
            "{I} = int({N}[0]) % 5", "{F} = float({N}.sum() / 64)", "{V}[0] = {N}.max() > q[1]",
            "log.append({number})", "if len(log) > 1: {F} = log.pop()", "log[{I} % len(log)] += 1",
            "{V} = visit({view}, {F})", "{F} = sum(x * 0.5 for x in {V} if x > 0) + box['sum']",
            "{V} = np.sort({V})", "{V} = np.array([x + {F} for x in {V}])",
        )  # fmt: skip

    def simple(self):
        if self.random.random() < 0.3:
            return self.mixed()
        v, u, m = self["V"], self["V"], self["M"]
        return self.pick(
            "{I} = {integer}", "{I} += 1", "{F} = {number}", "{F} += {number}", "{V} = {vector}",
            "{V} = {vector}", "{M} = {matrix}", f"{v}, {u} = {u}, {v}", f"{v}, {u} = {u}, {v}",
            "m, w = w, m", "{V}[0] = {number}", "{V}[-1] += {number}", "{V} *= 0.5",
            f"{v}[{{I}} % len({v})] = {{number}}", f"{v}[1:] = {v}[:-1] + 1", f"{v}[:] = {v}[::-1]",
            f"{v}[:-1] += {v}[1:]", f"{v}[:len({u})] = {u}[:len({v})] * 0.5",
            f"{v}[:len({u})] -= {u}[:len({v})][::-1]", f"{v}[{v} > 0.3] = {{F}}",
            "{V}[{small}:{small}] = {number}", "{M}[0, 0] = {number}", "{M}[1:] *= 0.5",
            f"{m}[0] = {m}[-1] + {{F}}", f"{m}[:2, :2] = {m}[:2, :2].T", f"{m} += {m}[0]",
            f"{m}[1:, 1:] = {m}[:-1, 1:] + {m}[1:, :-1]", "{V}[{small}] = 0.75",
        )  # fmt: skip

    def block(self, depth, in_loop):
        lines = []
        for _ in range(self.random.randint(1, 4)):
            lines += self.statement(depth, in_loop)
        return ["    " + line for line in lines]

    def statement(self, depth, in_loop):
        chance = self.random.random()
        if depth == 0 or chance < 0.6:
            return [self.simple()]
        if chance < 0.68:
            jump = self.random.choice(["break", "continue"] * in_loop + [f"return {EVERYTHING}"])
            return [f"if {self.test()}:", f"    {self.simple()}", f"    {jump}"]
        if chance < 0.82:
            lines = [f"if {self.test()}:", *self.block(depth - 1, in_loop)]
        else:
            self.loops += 1
            count = f"n{self.loops}"
            heading = self.pick(
                "for {I} in range({I} % 4):", "for _ in range(3):", "for {F} in {V}[:3]:",
                "for {I} in range(3, {I} % 3, -1):",
                f"{count} = 0\nwhile {count} < 3 and {{test}}:\n    {count} += 1",
            )  # fmt: skip
            lines = [*heading.splitlines(), *self.block(depth - 1, True)]
        if self.random.random() < 0.4:
            lines += ["else:", *self.block(depth - 1, in_loop)]
        return lines

    def body(self):
        lines = self.block(3, False) + self.block(2, False)
        return [*PROLOGUE, *(line[4:] for line in lines), f"return {EVERYTHING}"]

    def arguments(self):
        random = self.random
        values = np.random.default_rng(random.randrange(2**32))
        shapes = (
            random.randint(2, 12),
            random.randint(2, 12),
            (random.randint(2, 4), random.randint(2, 11)),
        )
        arrays = (values.uniform(-1, 1, shape) for shape in shapes)
        return (*arrays, random.randint(-2, 5), random.randint(0, 3), random.random())
