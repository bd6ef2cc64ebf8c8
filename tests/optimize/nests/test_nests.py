"""Textbook nests take their faster forms, and give what CPython gives."""

from itertools import permutations

import numpy as np
import pytest
from oracle import agree, agree_at_every_stage, central_difference, define, rand, same
from small_nests import small_tiles  # noqa: F401

import qiln
from qiln.optimize.pipeline import optimize

pytestmark = pytest.mark.usefixtures("small_tiles")

PRODUCT, INWARDS, TILES = "as a matrix product", "moves inwards", "in tiles"
JOINED, REGISTER = "joined with the one before", "stays in a register"


def squares(count, n):
    return tuple(rand(n, n, seed=seed) + n * np.eye(n) for seed in range(count))


def explained(f, *args):
    (compiled := qiln.jit(f))(*args)
    return compiled.explain()


def triple_loop(order):
    limits = {"i": "len(a)", "j": "b.shape[1]", "k": "len(b)"}
    loops = [f"{'    ' * (d + 1)}for {c} in range({limits[c]}):" for d, c in enumerate(order)]
    body = " " * 16 + "c[i, j] += a[i, k] * b[k, j]"
    return define("\n".join(["def f(a, b, c):", *loops, body]))


@pytest.mark.parametrize("order", ["".join(each) for each in permutations("ijk")])
def test_the_triple_loop_is_a_product_in_every_order(order):
    sizes = [(7, 5, 9), (3, 0, 2), (0, 2, 3), (2, 11, 2)]
    calls = [(rand(n, k), rand(k, m, seed=1), rand(n, m, seed=2)) for n, k, m in sizes]
    agree(triple_loop(order), *calls, compiles=None)
    assert PRODUCT in explained(triple_loop(order), *calls[0])


def covariance(a, c):
    for i in range(len(a)):
        for j in range(i, len(a)):
            s = 0.0
            for k in range(len(a)):
                s += (a[k, i] - 1) * a[k, j]
            c[i, j] = c[j, i] = s / len(a)


def rows_above(a, c):
    """`a[i - 1]` is no row of the product where the inner loop is empty."""
    for i in range(len(a)):
        for j in range(i):
            for k in range(len(a)):
                c[i, j] -= a[i - 1, k] * a[j, k]


def column_dots(a, c):
    for i in range(len(a)):
        for j in range(len(a)):
            c[i, j] += a[i + 1 :, i] @ c[i + 1 : len(a), j]


def lu(a, c):
    for i in range(len(a)):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]
            a[i, j] /= a[j, j]
        for j in range(i, len(a)):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]


def tridiagonal_columns(a, c):
    for j in range(len(a)):
        factors = np.zeros(len(a))
        for i in range(1, len(a)):
            pivot = 1 / (40 - a[i, j] * factors[i - 1])
            factors[i] = a[i, j] * pivot
            c[i, j] = (c[i, j] - a[i, j] * c[i - 1, j]) * pivot
        for i in range(len(a) - 2, -1, -1):
            c[i, j] -= factors[i] * c[i + 1, j]


def column_records(a, c):
    for j in range(len(a)):
        for i in range(len(a)):
            best = a[i, j] > c[0, j]
            c[0, j], c[1, j] = max(a[i, j], c[0, j]), c[1, j] + best


def distances(a, c):
    for i in range(len(a)):
        for j in range(len(a)):
            s = 0.0
            for k in range(len(a)):
                s += (a[i, k] - a[j, k]) ** 2
            c[i, j] = np.sqrt(s)


def transpose(a, c):
    for i in range(len(a)):
        for j in range(len(a)):
            c[j, i] = a[i, j]


def transpose_in_place(a, c):
    for i in range(len(a)):
        for j in range(i):
            a[i, j], a[j, i] = a[j, i], a[i, j]


def three_passes(a, c):
    total = 0.0
    for i in range(len(a)):
        c[0, i] = 2 * a[0, i]
    for i in range(len(a)):
        c[1, i] = c[0, i] * a[0, i]
    for i in range(len(a)):
        total += c[1, i]
    return total


def row_sums(a, c):
    for i in range(len(a)):
        for j in range(i):
            c[0, i - 1] += a[i, j]


def both_ends(a, c):
    for i in range(len(a)):
        for j in range(i + 1):
            c[0, i] += a[i, j]
            c[0, j] -= 2 * a[i, j]


FASTER = {
    covariance: PRODUCT,
    rows_above: PRODUCT,
    column_dots: INWARDS,
    lu: INWARDS,
    tridiagonal_columns: INWARDS,
    column_records: INWARDS,
    distances: TILES,
    transpose: TILES,
    transpose_in_place: TILES,
    three_passes: JOINED,
    row_sums: REGISTER,
    both_ends: REGISTER,
}


@pytest.mark.parametrize("f", FASTER, ids=lambda f: f.__name__)
def test_a_nest_takes_its_faster_form(f):
    agree(f, *(squares(2, n) for n in (19, 6, 2, 0)), compiles=None)
    assert FASTER[f] in explained(f, *squares(2, 5))


@pytest.mark.parametrize("f", [covariance, column_dots, distances], ids=lambda f: f.__name__)
def test_every_stage_can_be_parsed_and_evaluated(f):
    agree_at_every_stage(f, squares(2, 5))


def test_a_scalar_sum_over_axes_of_length_one():
    def f(a):
        total = 0.0
        for i in range(a.shape[2]):
            for j in range(1, a.shape[1] - 1):
                for k in range(a.shape[2]):
                    total += a[i, j + 1, k] - a[i, j, k]
        return total

    agree(f, (rand(1, 8, 1),))


def skewed(a, c):
    for j in range(len(a) - 1):
        for i in range(1, len(a)):
            a[i, j] += a[i - 1, j + 1]


def feeds_its_own_factor(a, c):
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(len(a)):
                c[i, j] += 0.001 * a[i, k] * c[k, j]


def reads_ahead(a, c):
    for i in range(len(a) - 1):
        c[0, i] = 2 * a[0, i]
    for i in range(len(a) - 1):
        c[1, i] = c[0, i + 1]


@pytest.mark.parametrize(
    ("f", "remark"), [(skewed, INWARDS), (feeds_its_own_factor, PRODUCT), (reads_ahead, JOINED)]
)
def test_no_dependence_is_reversed(f, remark):
    agree(f, squares(2, 9))
    assert remark not in explained(f, *squares(2, 5))


def test_a_total_in_a_register_keeps_the_sign_of_zero():
    a, c = np.full((200, 200), -0.0), np.full((1, 200), -0.0)
    qiln.jit(row_sums)(a, c)
    assert np.signbit(c).all()


@pytest.mark.parametrize("operator", "+-")
def test_a_product_keeps_the_sign_of_zero(operator, monkeypatch):
    monkeypatch.setattr("qiln.optimize.nests.contractions.MIN_ROWS", 48)
    f = define(
        "def f(a, b, c):\n for i in range(len(a)):\n  for j in range(b.shape[1]):\n"
        f"   for k in range(len(b)):\n    c[i, j] {operator}= a[i, k] * b[k, j]\n return c"
    )
    compiled, rng = qiln.jit(f), np.random.default_rng(0)
    for n, k, m in [(5, 2, 4), (4, 3, 37), (20, 4, 19), (4, 1100, 4), (3, 0, 3)]:
        a, b = rng.choice([0.0, -0.0, 1.0, -1.0], (n, k)), rng.choice([1.0, -1.0], (k, m))
        a[0], a[1], b[:, 0], b[:, -1] = 0.0, -0.0, 1.0, -1.0
        args = a, b, rng.choice([-0.0, -0.0, 0.0], (n, m))
        args[2][:2] = -0.0
        wanted = f(*map(np.copy, args)).tobytes()
        assert compiled(*map(np.copy, args)).tobytes() == wanted
        if k == 2:
            program = optimize(qiln.capture(f)(*args))
            assert qiln.evaluate(program, *map(np.copy, args)).tobytes() == wanted
    assert PRODUCT in compiled.explain()


def test_a_nest_over_unknown_strides_keeps_its_order():
    assert INWARDS not in explained(column_records, *map(np.asfortranarray, squares(2, 5)))


def test_an_error_leaves_the_writes_before_it():
    got, wanted = np.zeros((2, 4)), np.zeros((2, 4))
    for f, c in ((qiln.jit(three_passes), got), (three_passes, wanted)):
        with pytest.raises(IndexError, match=r"index 4 .* size 4"):
            f(np.ones((5, 5)), c)
    same(got, wanted)


def product(a, b):
    c = np.empty((len(a), b.shape[1]))
    for i in range(len(a)):
        for j in range(b.shape[1]):
            s = 0.0
            for k in range(len(b)):
                s += a[i, k] * b[k, j]
            c[i, j] = s
    return c


def test_the_gradient_of_a_product_is_products():
    """The first column is not used, so its infinity must not reach the gradient."""

    def loss(a, b):
        return np.sum(product(a, b)[:, 1:] ** 2)

    a, b, gradient = rand(5, 4), rand(4, 6, seed=1), qiln.jit(qiln.grad(loss))
    wanted = central_difference(loss, a, b)
    b[2, 0] = np.inf
    same(gradient(a, b), wanted, rtol=1e-6)
    assert str(optimize(qiln.capture(gradient)(a, b))).count("matmul") == 2
