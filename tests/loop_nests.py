"""Random loop nests, free in form or of the kinds that the loop passes look for."""

from nest_writer import Counter, Writer, plus


def shifted(margin, offset):
    """The slice of an axis without its margins, moved by an offset."""
    return f"{margin + offset}:{offset - margin or ''}"


class Nests(Writer):
    """Each kind in `KINDS` is a method that writes one piece of a program."""

    def program(self, kind):
        getattr(self, kind)()
        if self.chance(0.3):  # A neighbour, which may share arrays or be fused with it.
            self.tangle = max(self.tangle, 0.4)
            getattr(self, self.pick(kind, "free", "contraction"))()
        return self.source()

    def bounded(self, value):
        """Keeps a recurrence small, as a rule."""
        return f"({value}) % 5" if not self.smooth and self.chance(0.6) else value

    def accumulator(self, name):
        self.emit(f"{name} = {self.zero}")
        return self.keep(name) if not self.counters else name

    def hazard(self):
        """A statement that raises in a faulty call."""
        name, out = self.pick(*self.counters).name, self.element(is_output=True)
        self.emit(self.pick(
            f"{out} += 12 // ({name} - far)", f"{out} = 7 % ({name} - far)",
            f"{out} += 0.0 / ({name} - far) > 1", f"assert {name} != far",
            f"if {name} == far:\n    raise KeyError('far')", f"{out} += fits({name} * huge) % 3",
            f"{out} = fits(huge + fits({name} * huge)) > 9",
        ))  # fmt: skip

    def statement(self, scalars=()):
        if not self.smooth and self.chance(0.12):
            return self.hazard()
        if self.chance(0.12):
            with self.block(f"if {self.test(scalars)}:"):
                self.statement(scalars)
            if self.chance(0.4):
                with self.block("else:"):
                    self.statement(scalars)
            return
        value = self.value(self.pick(0, 1, 1, 2), scalars)
        if scalars and self.chance(0.35):
            name, value = self.pick(*scalars), self.value()
            rough = [f"= max({name}, {value})", f"= min({value}, {name})"] * (not self.smooth)
            return self.emit(f"{name} {self.pick(*[f'+= {value}'] * 4, f'= {value}', *rough)}")
        is_whole = len(self.counters) < 4 and self.chance(0.5)
        out = self.element(list(self.counters) if is_whole else None, is_output=True)
        if self.chance(0.3):
            return self.emit(f"{out} = {self.bounded(f'{value} - {self.neighbour(out)}')}")
        self.emit(f"{out} {self.pick('=', '+=', '+=', '-=')} {value}")

    def free(self, depth=None, scalars=None):
        """A nest of any form, with statements before, between and after its loops."""
        depth = depth or self.pick(1, 2, 2, 2, 3, 3, 4)
        if scalars is None:
            scalars = [self.accumulator("s")] if self.chance(0.4) else []
        extent = self.pick("d", "3") if self.counters and self.chance(0.12) else None
        with self.loop(extent, self.pick(0, 0, 1) if extent is None else 0):
            if depth == 1:
                if self.chance(0.1):
                    self.emit(f"if {self.test()}:\n    {self.pick('break', 'continue')}")
                for _ in range(self.pick(1, 1, 2, 3)):
                    self.statement(scalars)
                return
            is_perfect = self.chance(0.5)
            if not is_perfect and self.chance(0.5):
                scalars = [*scalars, self.accumulator(f"s{len(self.counters)}")]
            if not is_perfect and self.chance(0.5):
                self.statement(scalars)
            self.free(depth - 1, scalars)
            if not is_perfect and self.chance(0.3):
                self.free(1, scalars)
            if not is_perfect:
                self.statement(scalars)

    def contraction(self):
        """Sums of products, with the loops in any order, into an element or a variable."""
        kept, summed = self.pick((1, 1), (2, 1), (2, 1), (2, 1), (2, 2), (3, 1), (1, 2), (0, 2))
        extents = [self.extent() for _ in range(kept + summed)]
        if self.chance(0.15):
            extents[-1] = self.pick("d", "3")

        def term(outer, inner):
            factors = [[*inner, *outer[k::2]][:3] for k in range(2)]
            for each in factors:
                self.random.shuffle(each)
            a, b = map(self.element, factors)
            return self.pick(*[f"{a} * {b}"] * 4, f"alpha * {a} * {b}", f"({a} - {b}) ** 2", a)

        if kept and self.chance(0.5):
            with self.loops(extents[:kept]) as outer:
                out = self.element(outer, is_output=True)
                total = self.pick(out, "t", "t")
                self.emit(self.pick(*[f"{total} = {self.zero}"] * 2, f"{total} = {out} * alpha"))
                with self.loops(extents[kept:]) as inner:
                    self.emit(f"{total} += {term(outer, inner)}")
                if total == "t":
                    self.emit(f"{out} {self.pick('=', '=', '-=')} t")
                if kept == 2 and extents[0] == extents[1] and self.chance(0.3):
                    self.emit(f"{self.element(outer[::-1], is_output=True)} = {total}")
            return
        total = None if kept else self.accumulator("s")
        with self.loops(extents) as counters:
            outer, inner = counters[:kept], counters[kept:]
            out, value = total or self.element(outer, is_output=True), term(outer, inner)
            rough = [f"= min({out}, {value})"] * (not self.smooth)
            self.emit(f"{out} {self.pick(*[f'+= {value}'] * 4, f'= {out} - {value}', *rough)}")

    def recurrence(self):
        """Each element depends on its neighbours, in directions that may forbid an interchange."""
        with self.loops([self.extent() for _ in range(self.pick(1, 2, 2, 2, 3))], 1) as counters:
            for _ in range(self.pick(1, 1, 2)):
                name = self.array(*(each.extent for each in counters), is_output=True)
                out = f"{name}[{', '.join(each.name for each in counters)}]"
                a, b, c = self.neighbour(out), self.neighbour(out), self.value(0)
                rough = [f"max({a}, {b}) + {c}", f"({a} + 2 * {b} + {c}) % 7"] * (not self.smooth)
                self.emit(f"{out} = {self.pick(f'{a} + {c}', f'{c} - {a}', *rough)}")

    def histogram(self):
        bins = self.pick("d", "d", self.extent())
        shape = (bins, "3") if self.chance(0.3) else (bins,)
        name = self.array(*shape, is_output=True)
        with self.loops([self.extent() for _ in range(self.pick(1, 1, 2))]) as counters:
            at = self.positions(bins, *(each.extent for each in counters))
            at += f"[{', '.join(each.name for each in counters)}]"
            computed = [f"int({self.element()} * 2) % {bins}"] * (not self.smooth)
            self.emit(f"at = {self.pick(at, at, *computed)}")
            if len(shape) == 2:
                with self.loop("3") as column:
                    return self.emit(f"{name}[at, {column.name}] += {self.value(0)}")
            out, value = f"{name}[at]", self.value(0)
            rough = [f"{out} = max({out}, {value})"] * (not self.smooth)
            self.emit(self.pick(
                f"{out} += 1", f"{out} += {value}", f"{out} -= {value}", f"{out} = {value}", *rough,
                f"if 0 <= at < {bins}:\n    {out} += {value}", f"{out} += 1\n{name}[at - 1] += 2",
            ))  # fmt: skip
            if self.chance(0.15):
                self.emit(f"{self.element(is_output=True)} = {out}")

    def scratch(self):
        """An array that each iteration fills and then reads. It may keep something of the last."""
        length, is_inside = self.pick("d", "3", "4", self.extent()), self.chance(0.5)
        making = f"work = np.zeros({length}, DTYPE)"
        if not is_inside:
            self.emit(making)
            self.keep(self.pick("work", "alpha"))
        with self.loop():
            if is_inside or self.chance(0.3):
                self.emit(making if is_inside else "work[:] = 0")
            with self.loop(length, self.pick(0, 0, 0, 1)) as j:
                self.emit(f"work[{j.name}] {self.pick('=', '=', '+=')} {self.value()}")
            if self.chance(0.25):
                whole = self.pick("work.sum()", "work @ work", "work[0] - work[-1]")
                return self.emit(f"{self.element(is_output=True)} = {whole}", elements=[length])
            with self.loop(length) as j:
                at = self.pick(j.name, j.name, f"{j.name} - 1", f"{length} - 1 - {j.name}")
                self.emit(f"{self.element(is_output=True)} += work[{at}] * {self.value(0)}")

    def divergent(self):
        """Independent iterations that take different paths, or different numbers of steps."""
        with self.loops([self.extent() for _ in range(self.pick(1, 1, 2))]) as counters:
            start, other = self.element(counters), self.element(counters)
            out, count = self.element(counters, is_output=True), self.pick("3", "7", "steps", "d")
            table = self.array(extent := self.extent())
            self.emit(f"x, count = {start}, 0")
            self.emit(self.pick(
                f"while abs(x) < 40 and count < {count}:\n    x = 2 * x + {other}\n    count += 1",
                f"while x < 9 and count < 12:\n    x += 2\n    count += 1\n    {out} += 1",
                "x = int(x) + 9\nwhile x > 1 and count < 30:\n    count += 1\n"
                "    x = x // 2 if x % 2 == 0 else 3 * x + 1",
                f"for count in range({count}):\n    x = x * x % 11 - {other}\n    if x > 6:\n"
                "        break\nelse:\n    x = -x",
                f"while True:\n    count += 1\n    if count > {count} or x > 20:\n        break\n"
                f"    if x == {other}:\n        continue\n    x += x + count",
                f"while count < {extent} and count < 9 and {table}[count] != x:\n    count += 1",
                f"while count < 6 and {table}[count] < x:\n    count += 1",
                f"if x > 0:\n    count = 12 // int(x)\nelif x < {other}:\n    x = {table}[int(x)]",
                "while x > 0 and count < 5:\n    x -= 1\n    count += 1 + 4 // (count - far) % 2",
                f"for at in range({counters[0].name} % 4):\n    x += {table}[at - 1]",
            ), repeats=["3"])  # fmt: skip
            self.emit(f"{out} {self.pick('=', '+=')} {self.pick('count', 'x', 'x + count')}")

    def search(self):
        """The best of some candidates, where ties and NaNs go by the order."""
        with self.loop() as i:
            self.emit(f"best, where = {self.pick('np.inf', '99', self.element([i]))}, -1")
            with self.loop() as j:
                self.emit(f"t = {self.zero}")
                with self.loop(self.pick("d", "d", "3")) as k:
                    self.emit(f"t += ({self.element([i, k])} - {self.element([j, k])}) ** 2")
                with self.block(f"if {self.pick('t < best', 't <= best', 'not t > best')}:"):
                    self.emit(f"best, where = t, {j.name}")
                    if self.chance(0.3):
                        self.emit(self.pick("break", f"{self.element([i], is_output=True)} = t"))
            self.emit(f"{self.element([i], is_output=True)} = where")

    def dependent(self):
        """`while` loops and cursors whose indices only a range analysis can bound, or cannot."""
        n = self.extent()
        a, b, links = self.array(n), self.array(n, is_output=True), self.positions(n, n)
        # Half of the time a bound is off by one.
        above, below = self.pick(">", ">", ">", ">="), self.pick("<", "<", "<", "<=")
        text, repeats = self.pick(
            (f"for i in range(1, {n}):\n    j = i\n    while j {above} 0 and {a}[j - 1] > {a}[j]:\n"
             f"        {a}[j - 1], {a}[j] = {a}[j], {a}[j - 1]\n        j -= 1", [n, n]),
            (f"for i in range({n}):\n    x, j = {a}[i], i - step\n"
             f"    while j + 1 {above} 0 and {a}[j] > x:\n        {a}[j + step] = {a}[j]\n"
             f"        j -= step\n    {a}[j + step] = x", [n, n]),
            (f"for i in range({n}):\n    low, high = 0, {n}\n    while low {below} high:\n"
             f"        mid = (low + high) // 2\n        if {a}[mid] < i % 4:\n"
             f"            low = mid + 1\n        else:\n            high = mid - 1\n"
             f"    {b}[i] = low", [n, "4"]),
            (f"i = j = 0\nwhile i {below} {n} and j < {n}:\n    if {a}[i] <= {b}[j]:\n"
             f"        i += 1\n    else:\n        {b}[j] += i\n        j += step", [n]),
            (f"i, j = 0, {n} - 1\nwhile i {below} j:\n    while {a}[i] < 1:\n        i += 1\n"
             f"    while j {above} 0 and {a}[j] > 1:\n        j -= 1\n"
             f"    {a}[i], {a}[j] = {a}[j], {a}[i]\n    i, j = i + 1, j - 1", [n]),
            (f"j = shift\nfor i in range({n}):\n    if {a}[i] {above} -2:\n"
             f"        {b}[j] = {a}[i]\n        j += 1", [n]),
            (f"for i in range({n}):\n    j, count = i, 0\n"
             f"    while {links}[j] != j and count < 4:\n"
             f"        j, count = {links}[j], count + 1\n    {links}[i] = j", [n, "4"]),
            (f"for i in range({n} // 2, -1, -1):\n    while 2 * i + 1 {below} {n}:\n"
             f"        j = 2 * i + 1\n        if j + 1 {below} {n} and {a}[j + 1] > {a}[j]:\n"
             f"            j += 1\n        {a}[i], {a}[j], i = {a}[j], {a}[i], j", [n]),
            (f"for i in range({n} - 1):\n"
             f"    for j in range({links}[i], min({links}[i + 1], {links}[i] + 20)):\n"
             f"        {b}[i] += {a}[{links}[j]] * {a}[j]", [n, "4"]),
            (f"for i in range(2, {n}):\n    j = i * i\n    while j {below} {n}:\n"
             f"        {a}[j] += 1\n        j += i", [n]),
            (f"total = 0\nfor i in range({n}):\n    total = fits(total + huge)\n"
             f"    {b}[i] = total % 5", [n]),
            (f"total = 0\nfor i in range({n}):\n    total = fits(total + fits(i % 3 * huge))\n"
             f"{b}[0] = total % 5", [n]),
        )  # fmt: skip
        self.emit(text, repeats)

    def combination(self, terms):
        text = " ".join(f"{self.pick('+', '+', '-')} {term}" for term in terms).removeprefix("+ ")
        return f"0.5 * ({text})" if self.dtype == "float64" and self.chance(0.3) else text

    def sweep(self, shape, out, sources, radius, in_slices):
        """One stencil over the inside of a grid, which may also read what it writes."""
        terms = [(self.pick(*sources), [0] * len(shape)) for _ in range(self.pick(2, 3, 4))]
        for _, offsets in terms:
            for axis in self.random.choices(range(len(shape)), k=self.pick(1, 1, 2)):
                offsets[axis] = self.random.randint(-radius, radius)
        terms = [(out, [0] * len(shape)), *terms]
        update = self.pick("=", "=", "=", "-=")
        if in_slices:
            out, *reads = (
                f"{name}[{', '.join(shifted(radius, k) for k in offsets)}]"
                for name, offsets in terms
            )
            return self.emit(f"{out} {update} {self.combination(reads)}", elements=shape)
        with self.loops(shape, radius) as counters:
            out, *reads = (
                f"{name}[{', '.join(map(plus, (each.name for each in counters), offsets))}]"
                for name, offsets in terms
            )
            self.emit(f"{out} {update} {self.combination(reads)}")

    def time_loop(self):
        shape = [self.extent() for _ in range(self.pick(1, 2, 2, 2, 3))]
        a, b = self.array(*shape), self.array(*shape, is_output=True)
        extra = [self.array(*shape)] * self.chance(0.3)
        radius, in_slices = self.pick(1, 1, 1, 2), self.chance(0.5)
        form = self.pick("swap", "swap", "swap", "there and back", "copy", "in place", "rotate")
        total = self.accumulator("s") if self.chance(0.1) else None
        c = self.array(*shape, is_output=True) if form == "rotate" else a
        with self.block("for time in range(steps):", Counter("time", "steps")):
            sources = [a, a, c, *extra]
            self.sweep(shape, a if form == "in place" else b, sources, radius, in_slices)
            if self.chance(0.2):
                edge = self.pick(f"{b}[0] = {b}[1]", f"{b}[..., -1] = time", f"{b}[0] = {b}[-2]")
                self.emit(edge, elements=shape[1:])
            if total:
                self.emit(f"s += {b}.sum()", elements=shape)
            if form == "there and back":
                self.sweep(shape, a, [b, b, *extra], self.pick(1, radius), in_slices)
            elif form == "copy":
                self.emit(self.pick(f"{a}[:] = {b}", f"{a} = {b}.copy()"), elements=shape)
            elif form == "rotate":
                self.emit(f"{c}, {a}, {b} = {a}, {b}, {c}")
            elif form == "swap":
                self.emit(f"{a}, {b} = {b}, {a}")
        self.keep(a)

    def stencil_chain(self):
        """Stages that each read shifted windows of earlier ones, and so shrink."""
        shape = [self.extent() for _ in range(self.pick(1, 2, 2, 3))]
        lost = [0] * len(shape)
        stages = [(self.array(*shape), lost) for _ in range(self.pick(1, 2))]

        def window(name, had_lost):
            spare = [now - before for now, before in zip(lost, had_lost, strict=True)]
            starts = [self.random.randint(0, each) for each in spare]
            cuts = (f"{k or ''}:{k - each or ''}" for k, each in zip(starts, spare, strict=True))
            return f"{name}[{', '.join(cuts)}]"

        for number in range(self.pick(2, 3, 4)):
            lost = [each + self.pick(0, 1, 1, 2) for each in lost]
            chosen = [stages[-1], *self.random.choices(stages[-3:], k=self.pick(1, 2, 4))]
            value = self.combination([window(*stage) for stage in chosen])
            name = f"stage{number}"
            self.emit(f"{name} = {value}", elements=shape)
            if self.chance(0.4):
                other = window(*self.pick(*stages))
                rough = [f"np.where({name} > {other}, 1, {name})", f"np.minimum({name}, 2)"]
                value = self.pick(f"{name} * {other}", *rough * (not self.smooth))
                self.emit(f"{name} = {value}", elements=shape)
            stages.append((name, lost))
        if self.chance(0.15):
            self.keep(self.pick(*stages)[0])
        out = window(self.array(*shape, is_output=True), [0] * len(shape))
        ends = f"{out} = {name}", f"{out} -= {name}", f"last = {name}", f"last = {name}.sum(axis=0)"
        self.emit(end := self.pick(*ends), elements=shape)
        if end.startswith("last"):
            self.keep("last")

    def slices(self):
        """Rows, columns and their dot products, inside a nest."""
        with self.loops([self.extent() for _ in range(self.pick(1, 2, 2))]) as counters:
            for _ in range(self.pick(1, 1, 2)):
                along = self.pick(*counters)
                extent, at = along.extent, along.name
                cut = self.pick(":", ":", f":{at}", f"{at} + 1:", f"{at}:", "1:", "::-1", "::2")

                def vector(is_output=False, extent=extent, cut=cut):
                    axes = [(cut, extent), self.index(self.pick(*counters))][: self.pick(1, 2, 2)]
                    self.random.shuffle(axes)
                    indices, shape = zip(*axes, strict=True)
                    return f"{self.array(*shape, is_output=is_output)}[{', '.join(indices)}]"

                u, v, update = vector(), vector(), self.pick("=", "+=", "-=")
                if self.chance(0.5):
                    rough = [f"{u}.max()", f"np.argmax({u})"] * (not self.smooth)
                    value = self.pick(
                        f"{u} @ {v}", f"{u} @ {v}", f"np.dot({u}, {v})", f"np.sum({u} * {v})",
                        f"{u}.sum()", *rough,
                    )  # fmt: skip
                    out = self.element(counters, is_output=True)
                    self.emit(f"{out} {update} {value}", elements=[extent])
                elif self.chance(0.7):
                    value = self.pick(f"{self.element()} * {u}", f"{u} - {v}", u)
                    self.emit(f"{vector(True)} {update} {value}", elements=[extent])
                else:
                    block = f"{self.array(extent, extent)}[{cut}, {cut}]"
                    self.emit(self.pick(
                        f"{block} -= np.outer({u}, {v})", f"{block} += {u}[:, None] * {v}",
                        f"{vector(True)} {update} {block} @ {u}",
                    ), elements=[extent, extent])  # fmt: skip

    def products(self):
        """Products that are symmetric, batched or paired, and reductions along short axes."""
        n, m, k = (self.pick(self.extent(), self.extent(), self.extent(), "d") for _ in range(3))
        a, b, stack = self.array(n, m), self.array(m, k), self.array("d", n, m)
        x, y, c = self.array(n), self.array(m), self.array(n, m)
        rough = [
            f"{a}.argmax(axis=0), {a}.max(axis=0)", f"{a}.argmin(axis=1), {stack}.argmax()",
            f"(({a}[:, None] - {c}) ** 2).sum(axis=2).argmin(axis=1)", f"np.maximum({a} @ {b}, 0)",
        ] * (not self.smooth)  # fmt: skip
        value = self.pick(
            f"{a}.T @ {a}", f"{a} @ {a}.T", f"{a}.T @ {c}", f"{a}[1:].T @ {a}[:-1]",
            f"{x} @ {a}, {a} @ {y}", f"({a} @ {y}) @ {a}", f"{a} @ {y} + {c} @ {y}",
            f"{stack} @ {b}", f"({stack}[:, :, None, :] @ {b})[:, :, 0]", f"{a}[:3] @ {b}",
            f"{stack}[:, ::2] @ {b}", f"{a}.T @ {stack}", f"{stack} @ {stack}.transpose(0, 2, 1)",
            f"np.einsum('bij,jk->bik', {stack}, {b})", f"{stack}.sum(axis=0), {stack}.sum(axis=2)",
            f"({a} + np.outer({x}, {y})) @ {y}", *rough,
        )  # fmt: skip
        names = ", ".join(self.keep(f"product{j}") for j in range(2))
        self.emit(f"{names} = ({value}, 0)[:2]", elements=[n, m, k])
        self.work += [(0.01, (n, n, m)), (0.01, (m, m, n))]  # Some results are square.
        if self.chance(0.3):
            self.emit(f"{a}[0] += 1\n{self.keep('again')} = {x} @ {a}", elements=[n, m])


KINDS = {
    "free": 6,
    "contraction": 3,
    "recurrence": 2,
    "histogram": 1,
    "scratch": 1,
    "time_loop": 3,
    "stencil_chain": 2,
    "slices": 2,
    "products": 1,
    "divergent": 2,
    "search": 1,
    "dependent": 2,
}
"""How often each is chosen."""
ROUGH = ("divergent", "search", "dependent")
"""These branch on values, and have no smooth form."""
