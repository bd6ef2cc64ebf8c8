"""Short random programs, cheap enough to try by the thousand. Many have bad indices or sizes."""

from program_generator import Templates


class Loops(Templates):
    """Nests over elements, which may or may not be independent."""

    parameters = "x, y, a, b, n, k"

    def __init__(self, random, smooth=False):
        super().__init__(random)
        self.counters, self.smooth = [], smooth

    def counter(self):
        return self.random.choice([*self.counters, self.counters[-1]])

    def index(self):
        if self.random.random() < 0.6:
            return self.counter()
        return self.pick(
            "{counter} + 1", "{counter} - 1", "{counter} + k", "n - 1 - {counter}", "-{counter}",
            "2 * {counter}", "{counter} // 2", "k", "0", "-1", "{counter} * {counter} % n",
            "{counter} + {counter}", "{counter} * k + {counter}",
        )  # fmt: skip

    def element(self):
        i, j = self.counters[0], self.counters[-1]
        return self.pick(
            "x[{index}]", "y[{index}]", "x[{index}]", "y[{index}]", "a[{index}, {index}]",
            f"a[{i}, {j}]", f"b[{i}, {j}]", "b[{index}][{index}]",
        )  # fmt: skip

    def number(self):
        rough = ["{element} ** 2 % 1", "math.sqrt({element} + 0.999)", "{counter} / (k + 1)"]
        return self.pick(
            "{element}", "{element} * 0.5", "({element} + {element}) / 4", "np.sin({element})",
            "np.cos({element}) * 0.25 - {element} * 0.5", "{counter} / 64", "a[{index}].mean()",
            "({element} if {test} else 0.25)", "np.tanh(s)", *rough * (not self.smooth),
        )  # fmt: skip

    def test(self):
        return self.pick("{element} > 0.1", "{counter} % 3", "{counter} > k", "0 < {counter} < 20")

    def statement(self):
        whole = ["c += {counter}", "c ^= {counter}", "c = max(c, {counter} * 7 % 19)", "c += 1"]
        return self.pick(
            "{element} = {number}", "{element} = {number}", "{element} += {number} / 8",
            "{element} = {number}", "s += {number}", "s -= {number}", "s = max(s, {number})",
            "s = min({number}, s)", "s = {number}", "a[{index}] = a[{index}] * 0.5 + {number} / 4",
            "b[:, {index}] *= 0.5", "x[{index} : {index} + 2] = {number}", *whole,
        )  # fmt: skip

    def block(self, depth):
        self.counters.append("ijl"[depth])
        bounds = ["n", "n", "1, n - 1", "n - 1, -1, -1", "0, n, 2", "k, n", "len(x)", "n // 2"]
        bounds += [self.counters[0], f"{self.counters[0]} + 1, n"] * bool(depth)
        lines = []
        for _ in range(self.random.choice([1, 1, 2, 3])):
            chance = self.random.random()
            if chance < 0.3 and not depth:
                lines += self.block(depth + 1)
            elif chance < 0.45:
                lines += [f"if {self.test()}:", f"    {self.statement()}"]
                lines += ["else:", f"    {self.statement()}"] * (chance < 0.35)
            else:
                lines.append(self.statement())
        heading = f"for {self.counters.pop()} in range({self.random.choice(bounds)}):"
        return [heading, *(f"    {line}" for line in lines)]

    def body(self):
        return ["s, c = 0.25, 3", *self.block(0), "return s, c"]

    def arguments(self, attempt):
        n = [self.random.randint(2, 6), self.random.randint(16, 26), 0, 90][attempt]
        spare = self.random.choice([0, 1, n + 3, n + 3])
        shapes = [max(n + spare, 2)] * 2 + [(max(n + spare, 2),) * 2] * 2
        return (*map(self.values, shapes), n, self.random.randint(-2, 3))


class Arrays(Templates):
    """A few statements on whole arrays, slices, masks and products."""

    parameters = "x, y, a, b, n, k"

    def __init__(self, random, smooth=False):
        super().__init__(random)
        self.smooth = smooth

    def bound(self):
        return self.pick("", "", "1", "-1", "k", "-k", "n", "n // 2", "n - k")

    def part(self):
        return self.pick(":", ":", "::-1", "{bound}:{bound}", "{bound}:{bound}:{step}")

    def step(self):
        return self.pick("2", "-2", "k")

    def index(self):
        return self.pick("0", "-1", "k", "n - 1", "n")

    def name(self):
        return self.pick("x", "y")

    def square(self):
        return self.pick("a", "b", "a.T", "b[::-1]")

    def function(self):
        smooth = ["np.sin", "np.tanh", "np.arctan", "np.expm1", "np.sinh", "np.cosh", "np.square"]
        return self.random.choice(smooth + ["np.abs", "np.floor", "np.sign"] * (not self.smooth))

    def vector(self):
        v, u, part = self.name(), self.name(), self.part()
        return self.pick(
            v, v, f"{v}[{part}]", f"({v}[{part}] - {u}[{part}])", "{square}[{index}]",
            "{square}[:, {index}]", "{function}({name})", "({vector} * {vector})",
            "{matrix}.sum(axis=0)", "{matrix}.max(axis=1)", "({matrix} @ {name})",
            f"{v}[{v} > 0.2]", f"(({v}**2 + 1) ** -1.5)", f"np.hypot({v}, {u}[::-1])",
            "(np.arange(k * n) / 8)", "np.roll({vector}, k)", "np.cumsum({vector})",
            f"{v}[np.arange(n) * k % (n + 1)]", "np.repeat({name}, k)", "np.sort({vector})",
            "np.concatenate([{vector}, {vector}])", "np.pad({vector}, k)", "np.diff({vector})",
            "{matrix}.reshape(-1)", f"np.where({v} > 0, {u}, {{number}})", "np.diag({square}, k)",
        )  # fmt: skip

    def matrix(self):
        return self.pick(
            "{square}", "{square}", "{square}[{part}, {part}]", "({square} @ {matrix})",
            "({matrix} - {name})", "({name}[:, None] * {vector})", "{function}({square})",
            "{square}.reshape(k, -1)", "np.ones((n, k))", "np.sort({square}, axis=0)",
            "({square} / ({square} ** 2 + 1).sum(axis=1, keepdims=True))", "np.tril({square}, k)",
        )  # fmt: skip

    def number(self):
        v = self.name()
        return self.pick(
            "0.5", "k", "{name}[{index}]", "{vector}.sum()", "{matrix}.sum()", "{vector}.min()",
            "({name} @ {name})", f"np.exp({v}[{v} < 0.3]).sum()", "a[{index}, {index}]",
        )  # fmt: skip

    def statement(self):
        v, m = self.name(), self.pick("a", "b")
        return self.pick(
            "{name}[{part}] = {vector}", "{name} += {vector}", "{name}[{part}] *= {number}",
            f"{m}[:] = {{matrix}}", f"{m} -= {m}[k] * {m}[:, k, None]",
            f"{m}[{{index}}] = {{vector}}",
            f"{m}[{{part}}, {{part}}] += {{number}}", "{name} = {vector}", "x, y = y, x * 0.5",
            f"m = {v} > 0; {v}[m] = x[m] * y[m] + {{number}}", f"m = a < b; {m}[m] -= b[m] ** 2",
        )  # fmt: skip

    def body(self):
        lines = [self.statement() for _ in range(self.random.randint(0, 2))]
        if lines and self.random.random() < 0.25:
            lines = ["for _ in range(2):", *(f"    {line}" for line in lines)]
        return [*lines, f"return {self.pick('{vector}', '{matrix}', '{number}')}"]

    def arguments(self, attempt):
        n = [self.random.randint(2, 6), self.random.randint(7, 40), 0, 150][attempt]
        shapes = n, self.random.choice([n] * 9 + [n + 2]), (n, n), (n, n)
        return (*map(self.values, shapes), n, self.random.choice([-3, -1, 0, 1, 2, 2, 3, 5]))


class Circuits(Templates):
    """Gates in loops and branches, on wires that are known only at run time."""

    parameters = "qp, x, k"
    ONE = "H X Y Z S T SX RX() RY() RZ() PhaseShift() Rot(,,) U3(,,)"
    TWO = "CNOT CZ CY SWAP ISWAP CRX() CRZ() IsingXX() IsingZZ() IsingXY() SingleExcitation()"

    def __init__(self, random):
        super().__init__(random)
        self.qubits, self.counter = random.choice([3, 4, 4, 5, 7]), "k"

    def angle(self):
        return self.pick("x[0]", "x[1] * x[2]", "0.7", f"x[{self.counter} % 3]", "np.sin(x[2])")

    def wires(self, count):
        first, *others = self.random.sample(range(self.qubits), count)
        moves = self.random.random() < 0.5
        wires = [
            f"({w} + {self.counter}) % {self.qubits}" if moves else w for w in (first, *others)
        ]
        if self.random.random() < 0.02:
            wires[0] = self.counter
        return f"[{', '.join(map(str, wires))}]"

    def gate(self):
        count, modifier = self.random.randint(1, 2), self.random.random()
        name, bracket, commas = self.random.choice(
            [self.ONE, self.TWO][count - 1].split()
        ).partition("(")
        angles = "".join(f"{self.angle()}, " for _ in commas * bool(bracket))
        if modifier < 0.15:
            control = f"(w := {self.wires(count + 1)})[0]"
            return f"qp.ctrl(qp.{name}, {control})({angles}wires=w[1:])"
        function = f"qp.adjoint(qp.{name})" if modifier < 0.3 else f"qp.{name}"
        return f"{function}({angles}wires={self.wires(count)})"

    def body(self):
        lines = [f"for w in range({self.qubits}): qp.RY(x[w % 3] + w, wires=w)"]
        for _ in range(self.random.randint(1, 3)):
            heading = self.pick("if True:", "if True:", "for i in range(k):", "if x[0] > 0:")
            self.counter = "i" if heading.startswith("for") else "k"
            lines += [heading, *(f"    {self.gate()}" for _ in range(self.random.randint(1, 2)))]
        measured = self.pick(
            "qp.expval(qp.Z(0) @ qp.X(2))", "qp.expval(0.5 * qp.Y(1) + qp.Z(2))",
            "qp.var(qp.X(1))", "qp.probs(wires=[2, 0])", "qp.state()",
        )  # fmt: skip
        return [*lines, f"return {measured}"]

    def arguments(self, attempt):
        return 3 * self.values(3), [2, 0, 9][attempt]
