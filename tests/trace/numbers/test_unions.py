"""A value keeps the type that its path gives it, natively."""

import functools
import math
import os
import random
from collections import namedtuple

import numpy as np
import pytest
from oracle import (
    Corpus,
    agree,
    agree_at_every_stage,
    agree_in_python,
    behaves_alike,
    central_difference,
    close,
    define,
    listed,
    outcome,
    rand,
    same,
    same_outcome,
)

import qiln
from qiln import lax

X = np.linspace(0.5, 2.0, 4)
NOTHING = X[:0].copy()
ROWS = rand(5, 3)
NO_ROWS = ROWS[:0].copy()
Point = namedtuple("Point", "x y")
programs = Corpus()


@programs.add((np.full(1000, 500, "i2"),), (np.full(9, 5, "i2"),), (np.zeros(0, "i2"),))
def sum_of_clipped_int16(x):
    return sum(min(v, 100) for v in x)


@programs.add((np.uint8(250),), (np.uint8(20),))
def min_gives_one_of_its_arguments(v):
    return min(v, 200), max(-1, v), min(v, 200) + 100


@programs.add((np.array([1700000000123456789, 1700000000123456701]),), (np.zeros(0, int),))
def inf_sentinel_beside_timestamps(times):
    best = math.inf
    for t in times:
        if t < best:
            best = t
    return best


@programs.add((np.array([1.0, 5, 7]), True), (np.array([1.0, 5, 7]), False))
def mask_or_indices(x, c):
    key = x > 1 if c else np.arange(2)
    x[key] += 1
    return x[key], x[:, None][key, 0]


@programs.add(*((np.array([200, 100], "u1"), n) for n in (1, 0, 3)))
def dtype_changes_in_the_first_iteration(image, n):
    for _ in range(n):
        image = (image + image[::-1]) / 2
    return image


@programs.add((4,), (5,))
def isinstance_and_type(n):
    half = n // 2 if n % 2 == 0 else n / 2
    return isinstance(half, int), type(half) is float, type(half)(3), hasattr(half, "hex")


@programs.add((np.array(0.0), True), (np.array(0.0), False))
def write_to_0d_array_or_number(a, c):
    total = a if c else 0.0
    total += 1
    return total


@programs.add((ROWS,), (NO_ROWS,))
def sum_of_rows_starts_at_zero(rows):
    total = in_place = 0
    for row in rows:
        total = total + row
        in_place += row
    return total, in_place, np.sum(total)


@programs.add((X,))
def previous_starts_as_none(x):
    previous = None
    while True:
        x = np.cos(x)
        if previous is not None and np.abs(x - previous).max() < 1e-8:
            return x
        previous = x


@programs.add((X,), (X / 9,))
def optional_result(x):
    for i in range(len(x)):
        if x[i] > 1:
            return i
    return None


@programs.add((np.uint8([5, 150]),), (np.arange(100, dtype="u1"),))
def clamp_in_a_loop(image):
    out = np.empty(len(image), np.int64)
    for i in range(len(image)):
        out[i] = min(image[i], 100) * 2 + 55 + max(image[i] // 8, 30)
    return out


@programs.add((ROWS,), (NO_ROWS,))
def best_starts_as_none(rows):
    best = None
    for row in rows * 2:
        if best is None or row.sum() < best.sum():
            best = row
    return best


@programs.add((X,), (NOTHING,))
def best_is_none_or_a_tuple(x):
    best = None
    for i, v in enumerate(x):
        if best is None or v > best.y:
            best = Point(i, v)
    if best is None:
        return -1
    where, value = best
    return where, value


@programs.add((X,), (-X,))
def array_or_text(x):
    return x if x.sum() > 0 else "negative"


@programs.add((X,), (-X,))
def one_of_two_texts(x):
    return f"{x[0]:.1f} is high" if x[0] > 0 else f"{x[1]} is low"


@programs.add((X,), (NOTHING,))
def sum_of_nothing(x):
    total, real = 0, 0.0
    for v in x:
        total += v
        real += np.float32(v)
    return total, real, sum(x), total / 2, total * 2, -total, abs(real), round(total)


@programs.add((X, 0), (X, 1), (X, 2))
def tuples_of_different_lengths(x, k):
    found = () if k == 0 else (x[0],) if k == 1 else (x[0], 2 * x)
    return found, len(found), [2 * part for part in found]


@programs.add((ROWS, True), (ROWS, False))
def rank_depends_on_the_path(a, c):
    b = a[0] if c else a
    b *= 2
    return b.ndim, b.sum(), np.zeros_like(b), np.concatenate([b, b]), b.shape


@programs.add((3,), (0,), (-2,))
def powers_of_ints(k):
    return 2**-k, 3**k, 2**k + 1, np.ones(2) / 2**k


@programs.add((4.0,), (-4.0,))
def power_of_a_negative_float(v):
    return v**0.5, abs(v**1.5 + 1)


@programs.add(*((k,) for k in range(4)))
def constants_at_a_run_time_index(k):
    table = {0: 1, 1: 2.5, 2: np.uint8(7), 3: 2**62 + 1}
    return table[k], [1, 2.5, None, "a"][k], (True, 3, 3, 0.5)[k] * 2, (-2, np.uint8(k))[k % 2]


@programs.add((X,), (-X,), (X - 1,), (NOTHING,))
def mixed_run_time_lists(x):
    items, pairs = [0], [(0, 1)]
    for v in x:
        items.append(v if v > 0 else 1)
        pairs.append((len(items), max(v, 0)))
    return items, pairs, np.array(items), np.array(pairs), sum(items), items[-1], max(items)


@programs.add((X - 1,), (NOTHING,))
def sorted_ints_and_floats(x):
    return sorted([max(v, 0) for v in x] + [2**60 + 1, 2**60, -3]), max(x, default=None) in (
        None,
        2,
    )


@programs.add((X,), (NOTHING,))
def pythons_complex_takes_a_float64(x):
    z = 0
    for v in x:
        z = z * 1j + v
    return z, z.conjugate()


@programs.add((X, 1), (X, 5))
def list_of_optional_items(x, k):
    memo = [None] * (len(x) + 2)
    for i in range(len(x)):
        memo[i] = x[i] if i % 2 else x[:i] * 2
    return memo, memo[k] is None


@programs.add((np.arange(3), 0), (np.arange(3), 2))
def list_of_arrays_of_two_dtypes(u, n):
    history = [u * 1]
    for _ in range(n):
        history.append(history[-1] / 2)
    return history, np.array(history), np.concatenate(history)


@programs.add((np.arange(5, dtype="u8"),), (np.zeros(0, "u8"),))
def hash_starts_beyond_64_bits(words):
    h = 0xCBF29CE484222325
    for word in words:
        h = (h ^ word) * 0x100000001B3
    return h


@programs.add((X,), (-X,))
def many_unions_in_one_array(x):
    a, b, c, d = max(x[0], 0), max(x[1], 1), max(x[2], 0), min(-x[3], 0)
    return np.array([a, b, c, d, min(x[0], 1)]), np.stack([a, b])


@programs.add((X,), (-X,))
def a_weak_number_keeps_float32(x):
    return x.astype("f4") * max(x[0], 0.5)


@programs.add((X, True), (X, False))
def optional_bounds_and_defaults(x, c):
    stop = 2 if c else None
    scale = None if c else x[0]
    if scale is None:
        scale = 3
    return x[:stop] * scale, stop or 7, stop == 2


@programs.add((X, 3), (X, 0))
def recursion_keeps_its_base_case(x, n):
    def total(k):
        return 0 if k == 0 else x[k] + total(k - 1)

    def find(k):
        return None if k == 0 else k if x[k] < 1.2 else find(k - 1)

    return total(n), find(n)


@programs.each
def test_programs(f, calls, options):
    with np.errstate(all="ignore"):
        agree_at_every_stage(f, *calls, **options)


def test_callers_list_keeps_its_other_items():
    def f(items, i):
        before = items[i]
        items[i] = 0.25
        return before

    agree(f, ([2**60 + 1, 0.5, True], 1), ([2**60 + 1, 0.5, True], 2))


def test_eigenvalues_are_real_where_numpys_are():
    def f(a):
        values, vectors = np.linalg.eig(a)
        return values, vectors, np.isnan(np.sqrt(np.linalg.eigvals(a))).sum()

    with np.errstate(all="ignore"):
        agree(f, (np.diag([-1.0, 4.0]),), (np.array([[0.0, -1], [1, 0]]),))


@pytest.mark.parametrize(
    "text",
    listed("""
    1 / v; v // 0; v % 0; v & 1; v ** -1; int(v); range(v).stop; [1, 2][int(v)]; X[v]; v.dtype
    v.bit_length(); v.item(); math.floor(v); np.sqrt(v); np.full(2, v); np.zeros(v); f"{v!r}"
    complex(v, 1); divmod(v, 2); v.real; v is None; v in (0, 3); np.uint8(v); str(v)
    """),
)
def test_each_member_has_its_own_rules(text):
    f = define(f"def f(X, c):\n    v = X[0] if c else 0\n    return {text}\n")
    behaves_alike(f, (X * 0, True), (X, True), (X, False))


def test_pythons_int_raises_where_numpys_wraps():
    compiled = qiln.jit(lambda a, k, c: (a[0] if c else k) * 4)
    assert compiled(np.array([2**62]), 2**62, True) == 0
    with pytest.raises(OverflowError):
        compiled(np.array([2**62]), 2**62, False)


def test_a_dead_member_costs_nothing():
    def f(x, c):
        y = 2 * x if c else None
        z = 1 if c else x
        if y is not None and x[0] > 0:
            x = x + y
        if isinstance(z, np.ndarray):
            x = x * z.sum()
        assert y is not None
        return x - y

    text = str(qiln.capture(f)(X, True))
    assert "TypeError" not in text and "AttributeError" not in text


def test_a_member_that_is_misused_raises_pythons_error():
    behaves_alike(lambda x, c: (x if c else None) + 1, (X, True), (X, False))
    behaves_alike(lambda x, c: (x if c else None).sum(), (X, True), (X, False))


def test_a_root_beside_arrays_compiles_again_only_if_it_is_complex():
    def f(x, dt):
        return x + (2 * dt) ** 0.5 * np.sin(x)

    agree(f, (X, 0.1), (X, 0.2))
    agree(f, (X, 0.1), (X, -0.2), compiles=2)


REDUCTIONS = {
    "sum": "s += x[i]",
    "conditional sum": "if x[i] > 0:\n            s += x[i]",
    "sum of a choice": "s += x[i] if x[i] > 0 else START",
    "sum of squares": "s += max(x[i], START) ** 2",
    "maximum": "s = max(s, x[i])",
    "clamp": "x[i] = min(max(x[i], START), 100) * 2",
}


@pytest.mark.parametrize("step", REDUCTIONS.values(), ids=REDUCTIONS)
@pytest.mark.parametrize(
    ("dtype", "start"), [("f8", "0"), ("f8", "0.0"), ("f4", "0.0"), ("i8", "0"), ("i2", "0")]
)
def test_loops_stay_vectorised(step, dtype, start):
    source = (
        f"def f(x):\n    s = START\n    for i in range(len(x)):\n        {step}\n    return s\n"
    )
    f, x = define(source.replace("START", start)), (50 * rand(99)).astype(dtype)
    compiled = behaves_alike(f, (x,), (-abs(x),), (x[:0].copy(),))
    assert "elements at a time" in compiled.explain()


@pytest.mark.parametrize("step", ["s += a[i, j]", "s = max(s, a[i, j])"])
@pytest.mark.parametrize("columns", ["i", "len(a)"])
def test_nests_stay_threaded(step, columns):
    f = define(
        f"def f(a):\n    s = 0\n    for i in range(len(a)):\n        for j in range({columns}):\n"
        f"            {step}\n    return s\n"
    )
    compiled = behaves_alike(f, (rand(400, 400),), (-abs(rand(40, 40)),), (rand(0, 0),))
    assert "on one thread" not in compiled.explain()


def test_a_type_that_only_the_first_iteration_sees_is_peeled():
    def earliest(times):
        best = math.inf
        for t in times:
            best = min(best, t)
        return best

    def smooth(u, steps):
        while steps > 0 and u[0] < 50:
            u, steps = (u[::-1] + u) / 2 + 1, steps - 1
        return u

    times = 2**60 - np.arange(99)
    assert "elements at a time" in behaves_alike(earliest, (times,), (times[:0].copy(),)).explain()
    behaves_alike(smooth, *((np.arange(5), steps) for steps in (0, 1, 3, 99)))
    (loop,) = (n for n in qiln.capture(smooth)(np.arange(5), 3).body.walk() if n.op.name == "while")
    assert all(result.dtype != int for result in loop.results if result.shape)


def weighted(x):
    total = 0
    for k, v in enumerate(x):
        total = total + max(v, 0) * x * 2**-k
    return np.sum(total) ** 0.5


def test_derivatives_and_batches_promote():
    close(qiln.grad(weighted)(X), central_difference(weighted, X))
    close(qiln.grad(lambda v: v**0.5)(4.0), np.float64(0.25))
    same(qiln.vmap(weighted)(abs(ROWS)), np.array([weighted(row) for row in abs(ROWS)]))
    same(qiln.vmap(lambda v: max(v, 0))(X - 1), np.maximum(X - 1, 0))
    same(qiln.jacobian(lambda x: sum(v * x for v in x))(X), np.diag([X.sum()] * 4) + X[:, None])


def test_a_captured_union_can_be_transformed():
    program = qiln.capture(weighted)(X)
    same(qiln.evaluate(program, NOTHING), weighted(NOTHING), exact=True)
    close(qiln.grad(qiln.jit(program))(X), central_difference(weighted, X))


def test_exports_promote():
    def f(x, c):
        return sum(v for v in x), x.astype("f4") if c else x

    for exported in (f, qiln.capture(f)(X, True)):
        assert "-> (tensor<f64>, tensor<?xf64>)" in qiln.export(exported, "mlir")(X, True)


def test_lax_promotes_as_jax_does():
    def f(x, c):
        total = lax.fori_loop(0, len(x), lambda i, s: s + x[i], 0)
        return total, lax.cond(c, lambda: 0, lambda: x.sum())

    same(qiln.jit(f)(NOTHING, True), (np.float64(0), np.float64(0)), exact=True)


def test_singledispatch_sees_the_type_of_the_path():
    @functools.singledispatch
    def name(value):
        return 0

    name.register(int)(lambda value: 1)
    behaves_alike(lambda x: (name(max(x[0], 0)), max(x[0], 0).__class__), (-X,), (X,))


def test_more_types_than_a_union_holds_go_to_python():
    def f(x, n):
        for _ in range(n):
            x = x[None]
        return x

    agree_in_python(f, (X, 0), (X, 7))


def test_text_that_grows_goes_to_python_and_a_few_states_do_not():
    def tosses(x):
        text = ""
        for v in x:
            text += "H" if v > 1 else "T"
        return text

    def machine(x):
        state = "low"
        for v in x:
            state = {"low": "mid", "mid": "high", "high": "low"}[state] if v > 0.7 else state
        return state

    agree_in_python(tosses, (X,), (NOTHING,))
    agree(machine, (X,), (X[:3].copy(),))


DTYPES = ("?", "u1", "i2", "i4", "i8", "u8", "f4", "f8", "c16")
LITERALS = ("0", "1", "-3", "200", "0.0", "2.5", "True", "2j", "k", "r", "math.inf")
FORMS = listed("""
    A + B; A + B; A - B; A * B; A / B; A // B; A % B; -A; abs(A); A < B; A == B; min(A, B)
    max(A, B); (A if B else C); (A if c else B); (A or B); A & B; A ** 2; np.add(A, B)
    np.where(c, A, B)[()]
    float(A); [A, B][k % 2]; (A + np.ones(2, 'f4'))[0]; np.array([A, B])[1]; A
""")


STRUCTURES = listed("""
    None; 0; 1.5; x[i]; x * 1; x[i:]; x / 2; (i, x[i]); (); np.array(0.5); s; t; s; t; 'a'; x[None]
    (s if s is not None else 0) + x; (t * 2 if isinstance(t, np.ndarray) else t); s + x[i]
""")
STEPS = listed("""
    s = A; s = A; t = A; s, t = t, s; if x[i] > 1: s = A; if s is None: s = A; if y[i] > 1: break
    if isinstance(t, np.ndarray) and t.ndim: t *= 2; if y[i] == 1: continue; if y[i] == 3: return s
""")


def mixture_of_numbers(generator):
    def operand(depth):
        if not depth:
            return generator.choice([*"stsst", "x[i]", "y[i]", generator.choice(LITERALS)])
        form = generator.choice(FORMS)
        return "".join(
            f"({operand(generator.randrange(depth))})" if c in "ABC" else c for c in form
        )

    steps = [f"s = {operand(2)}", f"if x[i] != y[i]: t = {operand(1)}"]
    return generator.choices(LITERALS, k=2), steps


def mixture_of_structures(generator):
    steps = [
        each.replace("A", generator.choice(STRUCTURES)) for each in generator.choices(STEPS, k=4)
    ]
    return generator.choices(["None", "0", "x", "y * 1", "()"], k=2), steps


@pytest.mark.parametrize("batch", range(int(os.environ.get("FUZZ_PROGRAMS", 0)) // 400 or 2))
@pytest.mark.parametrize("make", [mixture_of_numbers, mixture_of_structures])
def test_random_programs(make, batch):
    for number in range(15):
        generator = random.Random(f"{batch} {number}")
        (first, second), steps = make(generator)
        source = (
            f"def f(x, y, k, r, c):\n    s, t = {first}, {second}\n    for i in range(len(x)):\n"
            + "".join(f"        {step}\n" for step in steps)
            + "    return s, t\n"
        )
        f, dtypes = define(source), generator.choices(DTYPES, k=2)
        compiled = qiln.jit(f)
        for length in (3, 0, 2, 3):
            x, y = (np.array(generator.choices([0, 1, 3, 120], k=length)).astype(d) for d in dtypes)
            args = x, y, generator.randint(-2, 5), generator.choice([0.0, -1.5]), length == 3
            got = outcome(compiled, args)
            try:
                same_outcome(got, outcome(f, args), rtol=1e-6)
            except Exception as error:
                error.add_note(f"{source}{args}")
                raise
