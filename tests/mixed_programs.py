"""Short random programs that mix scalars of every type with the state of the world around them.

Numbers are small multiples of a power of two, so that arithmetic is exact in any order and Python's
ints stay far inside 64 bits. A name keeps to one sort of value, though not to one type.
"""

import re
import textwrap

from program_generator import Templates

WORLD = """\
import collections, contextlib, dataclasses, enum, functools, heapq, io, itertools, operator, queue
import random, types

Pair = collections.namedtuple("Pair", "v w")
Mode = enum.Enum("Mode", "ON OFF")

class Stop(Exception):
    pass

class Box:
    def __init__(self, v):
        self.v, self.best, self.data = v, None, np.arange(3.0)
    def add(self, by):
        self.v = self.v + by
        return self.v
    @property
    def twice(self):
        return self.v * 2
    def __enter__(self):
        self.v += 1
        return self
    def __exit__(self, kind, error, traceback):
        log.append((self.v, kind))
        return kind is Stop

class Halver(Box):
    def add(self, by):
        return super().add(by) / 2

@dataclasses.dataclass(eq=False)
class Record(Box):
    v: object

@dataclasses.dataclass
class Point:
    v: object
    w: object = 0.5

class Ticker:
    def __init__(self, left):
        self.left = left
    def __iter__(self):
        return self
    def __next__(self):
        if self.left <= 0:
            raise StopIteration
        self.left -= 1
        return self.left

def produce(count):
    for i in range(count):
        box.v += 1
        yield i
    log.append("done")

def note(value):
    log.append((value, G, box.v, nums[-1], buffer[0]))
    return value

def meddle(value):
    global G
    G, box.v, nums[0] = box.v, value, G
    buffer[0] += 1
    return G

def checked(value):
    if value > 2:
        raise Stop(value)
    return value

@functools.cache
def remembered(value):
    log.append(value)
    return value + G

def countdown(count, value):
    box.v += 1
    return value if count <= 0 else countdown(count - 1, value + 0.5)

def positive(value):
    if value > 0:
        return value

G, H, mode, buffer = 1, None, Mode.ON, np.arange(4.0)
box, other, point, space = Box(2), Box(0.5), Point(3), types.SimpleNamespace(v=1)
log, nums, table, seen = [], [1, 2.5, 3], {"a": 1, 0: 0.5, 1: 2}, {1}
weights, tally, crowd = {box: 1, other: 2.5}, collections.Counter(), [box, Box(1)]
stream, ticker, counter, source = iter(range(9)), Ticker(9), itertools.count(), produce(9)
rng, dice, text = np.random.default_rng(1), random.Random(1), io.StringIO()
recent, arrays, lists = (collections.deque([kept], 3) for kept in (1, np.ones(3), [0]))
mail, jobs = queue.SimpleQueue(), queue.SimpleQueue()

def enclose(cell):
    def swap(value):
        nonlocal cell
        cell, value = value, cell
        return value
PROGRAM
    return f, swap

f, swap = enclose(2)
"""

LOCALS = {
    "u": "u = {start}",
    "v": "v = {start}",
    "k": "k = 1",
    "z": "z = {complex}",
    "m": "m = None",
    "total": "total = 0",
    "b": "b = {first_array}",
    "p": "p = {first_object}",
    "own": "own = {first_list}",
    "d": "d = {first_dict}",
    "walk": "def walk():\n    for s in range(n):\n        yield s + u\n        {effect}",
    "it": "it = iter({first_iterable})",
    "step": "def step(s, e=1):\n    nonlocal u\n    u = u + e\n    {effect}\n    return s + u",
}
"""Each is set at the top of the programs that name it."""

GLOBALS = "G", "H", "buffer", "other", "point", "nums", "log", "rng", "mode", "stream"
INTEGERS = [f"np.{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]

CORE = {
    "integral": INTEGERS,
    "floating": ["np.float32", "np.float64"],
    "whole": ["0", "1", "2", "3", "5", "100"],
    "fraction": ["0.5", "-1.5", "2.0", "0.25", "3.5"],
    "constant": [
        "{whole}", "{whole}", "-2", "{fraction}", "{fraction}", "{integral}({whole})",
        "{integral}({whole})", "{floating}({fraction})", "True", "np.True_",
    ],
    "start": ["{constant}", "{constant}", "0", "x", "y"],
    "place": ["u", "u", "v", "x"],
    "atom": ["{place}", "{place}", "{place}", "x", "y", "{constant}", "{index}"],
    "number": ["{atom}", "{atom}", "{atom} + {atom}", "{atom} * 2", "{atom} - {atom}"],
    "index": ["n", "n", "k", "0", "1", "n % 2"],
    "test": ["n > 1", "n % 2", "k < n", "{atom} > {atom}", "{place} < 2", "x > y"],
    "anything": ["{number}", "{atom}", "None", "({atom}, {index})"],
    "simple": ["{place} = {number}", "{place} += {atom}", "log.append({anything})", "k += 1"],
    "iterable": ["range(n)", "range(3)", "({atom}, {atom})"],
    "compound": [
        "if {test}:\n ...", "if {test}:\n ...\nelse:\n ...", "if {test}:\n ...\nelse:\n ...",
        "for k in range(n):\n @@@", "for v in {iterable}:\n @@@", "for v in {iterable}:\n @@@",
        "for v in {iterable}:\n @@@\nelse:\n ...",
        "{fuel} = 0\nwhile {fuel} < 3 and {test}:\n {fuel} += 1\n @@@",
        "{fuel} = 0\nwhile True:\n if ({fuel} := {fuel} + 1) > n:\n  break\n @@@",
        "if {test}:\n ...\nelif {test}:\n ...",
    ],
    "effect": ["pass", "box.v += 1", "log.append(u)", "buffer[1] += 1", "nums[0] = s"],
    "first_array": ["a", "a[::-1]", "a.copy()", "np.zeros(3)", "buffer", "buffer[1:]"],
    "first_object": ["o", "box", "Box(x)", "Box(0)"],
    "first_list": ["[x]", "[0, 0.5]", "nums", "[x, y, n]", "items", "items"],
    "first_dict": ["{{'a': x}}", "{{'a': 0, 0: y}}", "table"],
    "first_iterable": ["range(n + 2)", "nums", "a", "stream", "ticker", "produce(n)", "(x, y, 1)"],
    "imaginary": ["1j", "(1 - 2j)", "np.complex64(1 + 1j)", "np.complex128(0.5j)"],
    "complex": ["{imaginary}", "c", "0.5"],
    "dtype": ["float", "int", "{floating}", "{integral}", "{integral}"],
    "scalar_type": ["int", "int", "float", "float", "bool", "np.bool_", *["{dtype}"] * 6],
    "given_array": [*["np.array([1, 3, 0, 2], {dtype})"] * 3, "buffer", "buffer[::-1]"],
    "given_object": ["box", "other", "Box(1)", "Record({constant})"],
    "given_list": ["nums", "[1, 2]", "[{constant}, {constant}]"],
    "change": ["G = {constant}", "box.v = {constant}", "log.clear()", "log = []"],
}  # fmt: skip
"""Templates by kind. In a statement, `...` is a block and `@@@` is the body of a loop."""

THEMES = {
    "scalars": {
        "start": ["math.inf", "-math.inf"],
        "number": [
            "min({atom}, {atom})", "max({atom}, {atom})", "min({atom}, {atom}, {constant})",
            "({atom} if {test} else {atom})", "({atom} or {atom})", "({atom} and {atom})",
            "abs({atom})", "-{atom}", "{atom} / 2", "{atom} // 2", "{atom} % 3", "2 ** -{index}",
            "{atom} * {atom} % 8", "{atom} // {index}", "({atom} > {atom})", "float({atom})",
            "int({atom} % 8)", "round({atom} % 8)", "{integral}({index})", "{floating}({atom})",
            "np.maximum({atom}, {atom})", "sum([{atom}, {atom}])", "({atom}, {atom})[n % 2]",
            "divmod({atom}, 2)[k % 2]", "min({atom}, math.inf)", "math.floor({atom} % 8)",
            "np.array({atom})[()]", "np.clip({atom}, 0, 2)", "({atom} % 4) ** 2", "(z + 1).imag",
        ],
        "test": [
            "isinstance({place}, int)", "isinstance({place}, float)", "{atom} == {atom}",
            "isinstance({place}, np.integer)", "type({place}) is {floating}", "{place}",
            "math.isinf({place})", "0 <= {place} < 3", "(not {place} or {test})",
        ],
        "anything": ["z", "type({place})", "np.array({atom})", "np.asarray({place}).dtype"],
        "simple": [
            "z = z + {atom}", "z = {complex}", "z = {atom}", "z *= 1j", "{place} = z.real",
            "u, v = v, u", "{place} = {constant}", "u = min(u, {atom})", "v = max({atom}, v)",
            "{place} -= {atom}", "{place} *= 0.5", "z = np.array({atom})", "z += {atom}",
        ],
        "compound": ["match {place}:\n case int():\n  u = {atom}\n case 0.5 | 2:\n  v = {atom}"],
    },
    "none": {
        "optional": ["m", "m", "m", "H", "box.best"],
        "number": ["(m or {atom})", "({atom} if m is None else m)", "(positive({atom}) or 0)"],
        "test": ["{optional} is None", "{optional} is not None", "{optional}", "m == {atom}"],
        "anything": ["{optional}", "positive({atom})"],
        "simple": [
            "{optional} = {number}", "{optional} = None", "{optional} = positive({atom})",
            "{optional} = {optional}", "if m is None or {atom} < m:\n m = {atom}",
            "if H is not None:\n {place} += H", "m = {atom} if {test} else None",
        ],
        "change": ["H = {constant}", "H = None", "box.best = {constant}", "box.best = None"],
    },
    "arrays": {
        "array": ["a", "b", "b", "buffer", "box.data"],
        "view": ["{array}", "{array}", "{array}[::-1]", "{array}[:3]", "{array}[:]"],
        "vector": [
            "{view}", "{view}", "{view}.copy()", "{view} + {atom}", "np.full(3, {atom})",
            "{view}[:3] + {view}[:3]", "np.array([{atom}, {atom}, 1])", "np.zeros(3, {dtype})",
            "({view} if {test} else {view})", "np.where({view} > 1, {atom}, 2)",
        ],
        "place": ["{array}[0]", "{array}[{index}]"],
        "number": ["{view}.sum()", "{view}.max()", "len({array})", "max({view})"],
        "test": ["np.shares_memory(a, b)", "({array} > 1).any()", "{array}.dtype == float"],
        "anything": ["{vector}", "{view}", "{array}.tolist()"],
        "iterable": ["{view}"],
        "simple": [
            "b = {vector}", "b = {vector}", "a, b = b, a", "box.data = {vector}", "{array} += 1",
            "buffer = {vector}", "{array}[1:] = {index}", "{array}[:2] = {array}[1:3] > 1",
            "b[1:] = b[:-1]", "total += {view}[:3]", "total = total + {atom}",
            "b = {view} * 2", "b[b > 1] = {index}", "{array}[:3].reshape(3, 1)[1] = {index}",
            "np.add(b, 1, out=b)", "{array}.sort()", "b = np.append(b, {atom})[-5:]",
        ],
        "change": [
            "buffer[1] = 5", "buffer = np.arange(5, dtype={dtype})", "box.data = buffer",
            "box.data = buffer[::-1]", "box.data[0] = 2", "buffer = buffer.copy()",
        ],
    },
    "objects": {
        "object": ["o", "p", "p", "box", "other", "crowd[n % 2]"],
        "place": ["{object}.v", "{object}.v", "point.v", "point.w", "space.v"],
        "number": [
            "{object}.add({atom})", "{object}.twice", "getattr({object}, 'extra', {atom})",
            "weights.get({object}, 0)", "Point({atom}).v", "[box, other][n % 2].v",
            "Pair({atom}, {atom}).w", "min(crowd, key=operator.attrgetter('v')).v", "mode.value",
        ],
        "test": [
            "{object} is {object}", "isinstance({object}, Halver)", "hasattr(p, 'extra')",
            "mode is Mode.ON", "{object} in crowd", "point == Point({index})",
        ],
        "anything": ["{object}", "Point({atom}, {atom})", "point", "dataclasses.astuple(point)"],
        "simple": [
            "p = {object}", "p = Box({atom})", "p = Halver({atom})", "{object}.add({atom})",
            "p = {object} if {test} else {object}", "other = {object}", "o, p = p, o",
            "point = dataclasses.replace(point, w={atom})", "{object}.extra = {atom}",
            "weights[{object}] = {atom}", "setattr({object}, 'v', {atom})",
            "crowd[n % 2] = {object}", "p = Record({atom})", "mode = Mode.OFF", "crowd.reverse()",
        ],
        "compound": ["for p in ({object}, {object}):\n @@@", "for p in crowd:\n @@@"],
        "change": [
            "other = box", "box = Box({constant})", "other = Halver(1)", "point.v = {constant}",
            "point = Point({constant})", "space.v = {constant}", "box.extra = {constant}",
            "Box.add = lambda self, by: by", "weights[box] = {constant}", "crowd.append(other)",
            "mode = Mode.OFF",
        ],
    },
    "variables": {
        "place": ["G", "G", "cell", "cell"],
        "number": [
            "swap({atom})", "meddle({atom})", "note({atom})", "step({atom})", "(u := {atom})",
            "remembered({index})", "countdown(n, {atom})",
        ],
        "simple": ["if {test}:\n late = {atom}\n{place} = late", "G, u = u, G"],
        "change": ["G += 1", "swap({constant})", "G = {constant}", "note = meddle"],
    },
    "containers": {
        "list": ["nums", "own"],
        "dict": ["table", "d"],
        "key": ["'a'", "'b'", "{index}", "{index}", "(n, 1)"],
        "place": ["{list}[0]", "{list}[-1]", "{list}[{index} % 2]", "{dict}['a']", "tally[{key}]"],
        "number": [
            "len({list})", "sum({list})", "max({list})", "{dict}.get({key}, {atom})", "len(seen)",
            "{dict}.setdefault({key}, {atom})", "sum({dict}.values())", "len(log)", "table[n % 2]",
        ],
        "test": ["{key} in {dict}", "{index} in seen", "{index} in {list}", "len({list}) > 2"],
        "anything": ["{list}", "{dict}", "{list}[:2]", "{{{index}, 1}}", "list({dict})"],
        "iterable": ["{list}", "{list}[:2]", "{dict}.values()", "sorted(seen)"],
        "simple": [
            "if len(nums) < 6:\n nums.append({atom})", "if len(own) < 6:\n own.append({atom})",
            "if len(nums) > 2:\n {place} = nums.pop()", "if len(own) > 1:\n del own[0]",
            "{dict}[{key}] = {number}", "{dict}.pop({index}, None)", "seen.add({index})",
            "seen.discard({index})", "{list}.reverse()", "own = {list}", "d = dict({dict})",
            "own = [e + {atom} for e in {list}]", "nums = [{atom}, {atom}]", "log += [{atom}]",
            "{dict}.update(b={atom})", "{list}[:1] = [{atom}]", "{list}.sort()",
            "u, *own = {atom}, *{list}[:3]", "heapq.heapreplace({list}, {atom})", "d = {dict}",
        ],
        "change": [
            "nums.append({constant})", "nums[0] = {constant}", "nums = [{constant}, {constant}]",
            "table['a'] = {constant}", "table[2] = {constant}", "table.pop(1, None)", "seen.add(2)",
            "seen.clear()", "tally['a'] += 1",
        ],
    },
    "iterators": {
        "iterator": ["it", "it", "stream", "ticker", "source"],
        "iterable": [
            "{iterator}", "{iterator}", "produce(n)", "map(note, {iterable})", "reversed(nums)",
            "walk()", "iter(lambda: next(ticker, 0), 0)",
            "(e + {atom} for e in {iterable})", "filter(None, {iterable})",
            "itertools.islice({iterator}, 2)", "itertools.chain({iterable}, [{atom}])",
        ],
        "number": [
            "next({iterator})", "next({iterator}, {atom})", "next(counter)", "sum({iterable})",
            "max({iterable}, default={atom})", "next((e for e in {iterable} if e > 1), -1)",
        ],
        "test": ["any(e > 1 for e in {iterable})", "{index} in {iterator}"],
        "anything": ["list({iterable})", "list(zip({iterator}, range(2)))"],
        "simple": [
            "it = iter({first_iterable})", "u, v = itertools.islice({iterator}, 2)", "stream = it",
        ],
        "compound": [
            "for k, v in enumerate({iterable}):\n @@@",
            "for k, v in zip(range(n), {iterable}):\n @@@",
            "for u, v in zip({iterable}, {iterable}):\n @@@",
            "for v in {iterator}:\n ...\n if {test}:\n  break",
        ],
        "change": [
            "stream = iter([{constant}, {constant}, 1, 2])", "next(stream, None)", "next(counter)",
            "source = produce(5)", "ticker = Ticker(4)", "ticker.left = 5", "stream = ticker",
        ],
    },
    "exceptions": {
        "error": ["Stop({atom})", "Stop({atom})", "Stop", "ValueError('bad')", "KeyError(n)"],
        "caught": ["Stop", "Exception", "(Stop, ValueError)", "LookupError", "ArithmeticError"],
        "number": ["checked({atom})", "nums[n]", "a[n + 1]", "4 // n", "table[n]"],
        "simple": ["if {test}:\n raise {error}", "if {test}:\n raise {error}", "assert {test}"],
        "risky": ["if {test}:\n  raise {error}", "{place} = checked({atom})", "u = 4 // n + a[k]"],
        "compound": [
            "try:\n ...\n {risky}\nexcept {caught}:\n ...", "try:\n {risky}\n ...\nfinally:\n ...",
            "try:\n ...\nexcept {caught}:\n ...\nelse:\n ...",
            "try:\n {risky}\nexcept Stop as error:\n log.append(error.args)\n ...",
            "try:\n {risky}\nexcept {caught}:\n ...\n raise", "with box:\n ...\n {risky}",
            "with Box({atom}) as p:\n ...", "with contextlib.suppress({caught}):\n {risky}\n ...",
        ],
    },
    "generator": {
        "number": [
            "rng.integers(5)", "rng.integers(n + 1)", "rng.random() // 0.25", "rng.poisson(2)",
            "round(rng.normal())", "rng.choice(a)", "rng.integers(0, 4, 3).sum()",
        ],
        "test": ["rng.random() < 0.5", "rng.uniform(-1, 1) > 0"],
        "anything": ["rng.random()", "rng.random(2)", "rng.permutation(3)", "rng"],
        "iterable": ["rng.integers(0, 4, n)"],
        "simple": ["rng.shuffle(a)", "rng.random()", "rng = np.random.default_rng(n)"],
        "change": ["rng.random()", "rng = np.random.default_rng(2)", "rng.integers(3)"],
    },
    "libraries": {
        "place": ["recent[-1]", "arrays[-1][0]", "lists[-1][0]", "b[0]", "own[0]"],
        "number": [
            "dice.randrange(4)", "dice.choice(own)", "text.tell()", "mail.qsize()", "sum(recent)",
            "arrays[0].sum()", "len(lists[-1])", "text.write('ab')",
        ],
        "test": ["dice.random() < 0.5", "mail.empty()", "np.shares_memory(arrays[-1], b)"],
        "anything": ["text.getvalue()", "dice.random()", "arrays[0]", "lists[-1]"],
        "iterable": ["list(recent)", "dice.sample(range(5), 2)"],
        "simple": [
            "recent.append({number})", "recent.rotate()", "arrays.append(b)", "lists.append(own)",
            "arrays.appendleft(b[::-1])", "mail.put(b)", "mail.put(own)", "b = arrays[0]",
            "if not mail.empty():\n mail.get_nowait()[0] = {index}", "own = lists[0]", "b += 1",
            "dice.shuffle(own)", "dice.shuffle(b)", "print({atom}, file=text)", "dice.seed(n)",
            'text.write(f"{{{place}!r}} ")', "if len(own) < 6:\n own.append({atom})",
        ],
        "change": [
            "dice.random()", "recent.append({constant})", "arrays[-1][0] = 7", "text.write('-')",
            "lists[-1].append({constant})", "mail.put(buffer)", "dice = random.Random(2)",
        ],
    },
    "callbacks": {
        "function": ["note", "meddle", "step", "step", "swap", "box.add", "(lambda e: e + u)"],
        "place": ["G", "box.v", "nums[0]", "buffer[0]", "cell"],
        "number": [
            "functools.reduce(step, {iterable}, {atom})", "max({atom}, {atom}, key={function})",
            "functools.partial({function}, {atom})()", "sorted((x, y), key={function})[0]",
        ],
        "simple": [
            "qiln.debug.callback({function}, {atom})", "qiln.debug.callback({function}, {atom})",
            "qiln.debug.callback(note, a)", "qiln.debug.callback(log.append, {atom})",
            "jobs.put({function})", "if not jobs.empty():\n {place} = jobs.get_nowait()({atom})",
        ],
        "change": ["jobs.put(meddle)", "jobs.empty() or log.append(jobs.get_nowait()(1))"],
    },
}  # fmt: skip
"""More templates. A program draws on a few themes only, so that its statements meet."""


class Mixed(Templates):
    parameters = "x, y, n, a, o, c, items"

    def __init__(self, random):
        super().__init__(random)
        self.tables = [CORE, *random.sample(list(THEMES.values()), random.randint(1, 3))]
        self.left = random.randint(3, 7)
        self.loops = 0

    def __getitem__(self, kind):
        if kind == "fuel":
            return f"fuel{self.loops}"
        return self.pick(*self.random.choice([t[kind] for t in self.tables if kind in t]))

    def statement(self, depth, in_loop):
        self.left -= 1
        chance = self.random.random()
        if chance < 0.15 and depth:
            jumps = ["break", "continue"] * 2 * in_loop + ["return {anything}", "return"]
            return [f"if {self['test']}:", f" {self.pick(*jumps)}"]
        if chance < 0.6 or depth == 2 or self.left <= 0:
            return self["simple"].splitlines()
        self.loops += 1
        lines = []
        for line in self["compound"].splitlines():
            if line in (" ...", " @@@"):
                lines += [f" {each}" for each in self.block(depth + 1, in_loop or "@" in line)]
            else:
                lines.append(line)
        return lines

    def block(self, depth, in_loop):
        lines = self.statement(depth, in_loop)
        while self.left > 0 and (not depth or self.random.random() < 0.5):
            lines += self.statement(depth, in_loop)
        return lines

    def body(self):
        lines = [re.sub("^ +", lambda found: found[0] * 4, line) for line in self.block(0, False)]
        results = []
        for name, template in reversed(LOCALS.items()):
            if re.search(rf"(?<![.'\w]){name}\b", "\n".join(lines)):
                lines[:0] = self.pick(template).splitlines()
                results[:0] = [name] * (name not in ("walk", "step"))
        assigned = set(re.findall(r"(?m)^ *(\w+)(?:, u)? [-+*]?= ", "\n".join(lines)))
        declared = [f"global {name}" for name in GLOBALS if name in assigned]
        declared += ["nonlocal cell"] * ("cell" in assigned)
        return [*declared, *lines, f"return {', '.join([*results, 'x'])}"]

    def calls(self):
        """What to change before each call, and its arguments. Most types stay as they were."""
        calls = []
        for attempt in range(self.random.randint(3, 4)):
            if not attempt or self.random.random() < 0.15:
                kinds = self["scalar_type"], self["scalar_type"]
                rest = self.pick("{given_array}, {given_object}, {imaginary}, {given_list}")
            x, y = (f"{kind}({self['fraction' if 'float' in kind else 'whole']})" for kind in kinds)
            change = self["change"] if attempt else "pass"
            calls.append((change, f"{x}, {y}, {self.pick(*'01223')}, {rest}"))
        return calls


def in_its_world(source):
    return WORLD.replace("PROGRAM", textwrap.indent(source, "    "))
