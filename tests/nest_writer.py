"""The parts of random loop nests: arrays, loops, indices and values, and the calls to try.

Shapes are expressions in the extents `n`, `m` and `l`, and in `d`, which is always short. Each
index is in bounds or a little negative, unless the call is faulty. `loop_nests.py` makes programs
of these parts.
"""

import math
import re
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np

EXTENTS = ("n", "m", "l", "d")
NUMBERS = ("steps", "step", "shift", "alpha", "far", "huge")
"""In a faulty call, a counter reaches `far`, a few times `huge` overflows, or `shift` is large."""
MOST_ELEMENTS = 150_000


class Counter(NamedTuple):
    """It stays within its extent if `below` is subtracted, or `above` is added."""

    name: str
    extent: str
    below: int = 0
    above: int = 0


class Array(NamedTuple):
    """It holds positions in the extent `indexes`, or else values. Without a `maker` it is given."""

    shape: tuple[str, ...]
    indexes: str = ""
    maker: str = ""


def plus(text, offset):
    return f"{text} {'+-'[offset < 0]} {abs(offset)}" if offset else text


class Writer:
    """A `smooth` program is a polynomial in its arrays, so that complex numbers can run it."""

    def __init__(self, random, smooth=False):
        self.random, self.smooth = random, smooth
        self.dtype = (
            "float64" if smooth else self.pick(*["float64"] * 7, "int64", "int64", "float32")
        )
        self.zero = "0" if self.dtype == "int64" or self.chance(0.1) else "0.0"
        self.extents = EXTENTS[: self.pick(1, 2, 2, 3, 3)]
        self.tangle = self.pick(0, 0.15, 0.4, 0.8)
        """How often an array is used again, which makes dependences."""
        self.oddity = self.pick(0, 0, 0.1, 0.3)
        """How often a range or an index is not the plain one."""
        self.arrays, self.counters, self.results, self.lines, self.work = {}, [], [], [], []
        self.depth, self.has_slices = 1, False

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    def extent(self):
        return self.pick(*self.extents)

    def emit(self, text, repeats=(), elements=()):
        """Lines that Python runs `repeats` times, or that NumPy runs on so many `elements`."""
        around = [counter.extent for counter in self.counters]
        for line in text.splitlines():
            self.lines.append("    " * self.depth + line)
            self.work.append((4 if elements else 1, (*around, *repeats)))
        if elements:
            self.has_slices = True
            self.work.append((0.01, (*around, *elements)))

    @contextmanager
    def block(self, heading, counter=None):
        self.lines.append("    " * self.depth + heading)
        self.depth += 1
        self.counters += [counter] if counter else []
        yield counter
        self.depth -= 1
        if counter:
            self.counters.pop()

    @contextmanager
    def loop(self, extent=None, margin=0):
        """A loop over an extent, less a margin at each end."""
        extent, name = extent or self.extent(), "ijkqrw"[len(self.counters)]
        start, stop, below, above = str(margin), plus(extent, -margin), margin, margin
        peers = [outer for outer in self.counters if outer.extent == extent]
        if peers and not margin and self.chance(0.35):
            outer, past = self.pick(*peers), self.pick(0, 1)
            match self.pick("lower", "lower", "upper", "upper", "band"):
                case "lower":
                    stop, above = plus(outer.name, past), outer.above + 1 - past
                case "upper":
                    start, below = plus(outer.name, past), outer.below + past
                case "band":
                    start, stop = f"max(0, {outer.name} - 2)", f"min({extent}, {outer.name} + 3)"
        items = f"range({stop})" if start == "0" else f"range({start}, {stop})"
        counter = Counter(name, extent, below, above)
        if self.chance(self.oddity / 4):
            self.emit(f"{name} = {start} - 1")
            with self.block(f"while {name} + 1 < {stop}:", counter):
                self.emit(f"{name} += 1")
                yield counter
            return
        if self.chance(self.oddity * 1.5):
            items = self.pick(
                f"reversed({items})", f"range({stop} - 1, {start} - 1, -1)",
                f"range({start}, {stop}, 2)", f"range({start}, {stop}, step)",
                f"range({stop} - 1, {start} - 1, -3)",
            )  # fmt: skip
        with self.block(f"for {name} in {items}:", counter):
            yield counter

    @contextmanager
    def loops(self, extents, margin=0):
        """A perfect nest in any order. The counters come in the order of the extents."""
        order = list(range(len(extents)))
        if self.chance(0.4):
            self.random.shuffle(order)
        with ExitStack() as stack:
            counters = {k: stack.enter_context(self.loop(extents[k], margin)) for k in order}
            yield [counters[k] for k in range(len(extents))]

    def declare(self, array):
        count = len(self.arrays)
        name = chr(ord("A") + count % 26) + str(count // 26 or "")
        self.arrays[name] = array
        return name

    def views(self, shape):
        for name, (other, indexes, _) in self.arrays.items():
            if not indexes:
                yield from [name, f"{name}[::-1]"] * (other == shape)
                yield from [f"{name}.T"] * (len(shape) > 1 and other[::-1] == shape)
                yield from [f"{name}[0]"] * (other[1:] == shape)
                yield from [f"{name}[..., -1]"] * (other[:-1] == shape)

    def array(self, *shape, is_output=False):
        """An array of values: an earlier one, a view of one, an argument or a new one."""
        known = [name for name, array in self.arrays.items() if array[:2] == (shape, "")]
        if known and self.chance(self.tangle):
            return self.pick(*known)
        if self.chance(self.tangle / 5) and (views := list(self.views(shape))):
            return self.declare(Array(shape, maker=self.pick(*views)))
        if is_output and self.chance(0.4):
            maker = f"np.{self.pick('zeros', 'zeros', 'ones')}(({', '.join(shape)},), DTYPE)"
            return self.keep(self.declare(Array(shape, maker=maker)))
        return self.declare(Array(shape))

    def positions(self, extent, *shape):
        """An argument that holds indices into the extent."""
        return self.declare(Array(shape, indexes=extent))

    def keep(self, name):
        """The program returns this variable."""
        self.results += [name] * (name not in self.results)
        return name

    def index(self, counter):
        """An index that follows the counter, and the extent of the axis that it is for."""
        name, extent, below, above = counter
        if not self.chance(self.oddity):
            return plus(name, self.pick(0, self.random.randint(-below, above))), extent
        other = self.pick(*self.counters)
        if self.chance(0.2):
            target = self.extent()
            return f"{self.positions(target, extent)}[{name}]", target
        return self.pick(
            (f"{name} - {below + 1}", extent), (f"{extent} - 1 - {name}", extent),
            (f"-1 - {name}", extent), (f"({name} + 1) % {extent}", extent),
            (f"min({name} + 1, {extent} - 1)", extent), (f"max({name} - 1, 0)", extent),
            (f"{name} // 2", extent), (self.pick("0", "-1"), extent),
            (f"{name} + shift", f"{extent} + 2"), (f"{name} + 1", f"{extent} + 1"),
            (f"2 * {name} + {self.pick(0, 1)}", f"2 * {extent}"),
            (f"{name} + {other.name}", f"{extent} + {other.extent}"),
            (f"{name} - {other.name}", f"{extent} + {other.extent}"),
            (f"{name} * {other.extent} + {other.name}", f"{extent} * {other.extent}"),
        )  # fmt: skip

    def element(self, counters=None, is_output=False):
        """An element of some array, by default at some of the counters around it."""
        if counters is None:
            rank = min(len(self.counters), self.pick(1, 2, 2, 2, 3))
            counters = self.random.sample(self.counters, rank)
            if self.chance(0.6):
                counters.sort(key=self.counters.index)
        if not counters:
            return f"{self.array(self.extent(), is_output=is_output)}[0]"
        indices, shape = zip(*map(self.index, counters), strict=True)
        between = "][" if self.chance(0.05) else ", "
        return f"{self.array(*shape, is_output=is_output)}[{between.join(indices)}]"

    def neighbour(self, element):
        """An element of the same array, a step or so away along any of the counters."""

        def moved(found):
            counter = next(each for each in self.counters if each.name == found[0])
            return plus(counter.name, self.random.randint(-counter.below, counter.above))

        names = "".join(counter.name for counter in self.counters)
        return re.sub(rf"(?<=[\[ ])(?<![-+*] )[{names}](?=[\],])", moved, element)

    def value(self, depth=1, scalars=()):
        if depth == 0:
            if self.chance(0.75):
                return self.pick(*scalars) if scalars and self.chance(0.4) else self.element()
            return self.pick("1", "2", "alpha", *(f"({each.name} % 3)" for each in self.counters))
        a, b = (self.value(self.random.randrange(depth), scalars) for _ in range(2))
        if self.chance(0.07):
            return f"({a} if {self.test(scalars)} else {b})"
        rough = [f"max({a}, {b})", f"min({a}, {b})", f"abs({a} - {b})"] * (not self.smooth)
        return self.pick(*[f"({a} + {b})", f"({a} - {b})", f"{a} * {b}"] * 3, *rough)

    def test(self, scalars=()):
        if not self.smooth and self.chance(0.65):
            return f"{self.value(0, scalars)} {self.pick('<', '>', '>=', '!=')} {self.element()}"
        a, b = self.pick(*self.counters), self.pick(*self.counters)
        return self.pick(
            f"{a.name} % 3 == 1", f"{a.name} > shift", f"{a.name} + 2 < {a.extent}",
            f"{a.name} != {b.name} + 1", f"({a.name} + {b.name}) % 4 < 2",
        )  # fmt: skip

    def source(self):
        """The program. `fits(...)` marks where a Python int may pass 64 bits."""
        given = [name for name, array in self.arrays.items() if not array.maker]
        if all(self.arrays[name].indexes for name in given):
            given.append(self.declare(Array(("n",))))
        typed = next(name for name in given if not self.arrays[name].indexes)
        makers = [f"    {name} = {a.maker}" for name, a in self.arrays.items() if a.maker]
        body = [*makers, *self.lines, f"    return [{', '.join(self.results)}]"]
        text = "\n".join(body).replace("DTYPE", f"{typed}.dtype")
        used, self.parameters = set(re.findall(r"\w+", text)), list(given)
        for name in (name for name in (*EXTENTS, *NUMBERS) if name in used):
            axes = [(a, k) for a in given for k, e in enumerate(self.arrays[a].shape) if e == name]
            if axes and self.chance(0.8):
                text = "    {} = {}.shape[{}]\n{}".format(name, *self.pick(*axes), text)
            else:
                self.parameters.append(name)
        return f"def f({', '.join(self.parameters)}):\n{text}\n"


class Calls:
    """Arguments for a program. Layouts and aliases stay the same, so that one compile serves."""

    def __init__(self, writer):
        self.writer, self.random = writer, writer.random
        self.given = {name: array for name, array in writer.arrays.items() if not array.maker}
        layouts = ["C", "C", "F", "strided", "padded", "reversed"] if writer.chance(0.25) else "C"
        self.layouts = {name: writer.pick(*layouts) for name in self.given}
        pairs = [(a, b) for a in self.given for b in self.given if a < b]
        pairs = [(a, b) for a, b in pairs if self.given[a] == self.given[b]]
        self.twins, self.kinship = (), None
        if pairs and not writer.smooth and writer.chance(0.2):
            self.twins = writer.pick(*pairs)
            self.kinship = writer.pick("same", "same", "same", "shifted", "interleaved")

    def numbers(self, budget):
        """Sizes at which Python runs about so many lines. They are often far from equal."""
        pick, random = self.writer.pick, self.random
        numbers = {
            "d": pick(2, 3, 3, 4, 5, 8, 9),
            "step": pick(1, 2, 3),
            "shift": pick(-1, 0, 1, 2),
        }
        numbers |= {"steps": random.randint(1, 9 if budget > 500 else 3), "far": -9, "huge": 5}
        numbers["alpha"] = pick(-1, 2, 3) * (1 if self.writer.dtype == "int64" else 1.0)
        numbers |= {name: random.randint(2, 5) for name in "nml"}
        eagerness = [pick(0.1, 1, 1, 1, 3) for _ in "nml"]
        for _ in range(90):
            (name,) = random.choices("nml", eagerness)
            larger = numbers | {name: numbers[name] + 1 + int(numbers[name] * random.random() / 2)}
            if name in self.writer.extents and self.fits(larger, budget):
                numbers = larger
        return numbers

    def fits(self, numbers, budget):
        lines = sum(factor * math.prod(sizes(each, numbers)) for factor, each in self.writer.work)
        elements = (math.prod(sizes(each.shape, numbers)) for each in self.writer.arrays.values())
        return lines <= budget and max(elements) <= min(MOST_ELEMENTS, 20 * budget)

    def make(self, budget, kind, allocate=np.array):
        """A function that gives equal arguments each time, and the memory that they are in.

        The `kind` of call is "plain", "faulty", "special" for NaN and the like, or "empty".
        """
        pick, numbers, fault = self.writer.pick, self.numbers(budget), None
        if kind == "empty":
            numbers[pick(*self.writer.extents, "d", "steps")] = pick(0, 0, 1)
        shapes = {name: sizes(array.shape, numbers) for name, array in self.given.items()}
        if kind == "faulty":
            faults = [name for name in ("far", "huge", "shift") if name in self.writer.parameters]
            faults += [name for name, array in self.given.items() if array.indexes]
            fault = pick(*faults, *faults, "shape")
            if fault == "shape":
                shape = shapes[pick(*shapes)]
                axis = self.random.randrange(len(shape))
                shape[axis] = max(2, shape[axis] - pick(1, 1, 2, shape[axis] // 2))
            elif fault in numbers:
                far = self.random.randrange(numbers[pick(*self.writer.extents)])
                huge = pick(1, -1) * (2**63 - 1) // (pick(far, budget // 9) + 2)
                numbers[fault] = {"far": far, "huge": huge, "shift": pick(3, 4, -far, 2**40)}[fault]
        seed = self.random.randrange(2**32)

        def arguments():
            rng, memory, values = np.random.default_rng(seed), [], dict(numbers)

            def filled(name, shape):
                data = self.data(rng, name, math.prod(shape), numbers, kind, name == fault)
                memory.append(allocate(data))
                return memory[-1].reshape(shape)

            for name, shape in shapes.items():
                values[name] = laid_out(lambda s, n=name: filled(n, s), shape, self.layouts[name])
            if self.twins:
                a, b = self.twins
                values[b], (rows, *rest) = values[a], shapes[a]
                if self.kinship != "same":
                    both = filled(a, [2 * rows + 1, *rest])
                    shifted = both[:rows], both[1 : rows + 1]
                    halves = both[:-1:2], both[1::2]
                    values[a], values[b] = shifted if self.kinship == "shifted" else halves
            return [values[name] for name in self.writer.parameters], memory

        return arguments

    def data(self, rng, name, count, numbers, kind, is_faulty):
        """Small whole numbers, so that sums are exact in any order."""
        if extent := self.given[name].indexes:
            (size,) = sizes([extent], numbers)
            data = rng.integers(-size * (rng.random() < 0.2), max(size, 1), count)
            odd = [size, size + 7, -size - 1, 2**40] * is_faulty
        else:
            data = rng.integers(-2, 4, count).astype(self.writer.dtype)
            is_special = kind == "special" and data.dtype.kind == "f"
            odd = [np.nan, np.inf, -np.inf, -0.0, -0.0] * is_special
        if odd and count:
            data[rng.integers(count, size=3)] = rng.choice(odd, 3)
        return data


@cache
def _code(extent):
    return compile(extent, "<extent>", "eval")


def sizes(shape, numbers):
    return [numbers[each] if each in numbers else eval(_code(each), {}, numbers) for each in shape]


def laid_out(filled, shape, layout):
    *rows, columns = shape
    match layout:
        case "F":
            return filled(shape[::-1]).T
        case "strided":
            return filled([*rows, 2 * columns])[..., ::2]
        case "padded":
            return filled([*rows, columns + 3])[..., 1:-2]
        case "reversed":
            return filled(shape)[::-1]
    return filled(shape)
