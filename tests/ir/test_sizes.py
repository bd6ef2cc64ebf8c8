"""Sizes and the facts about them, against Python's own integers."""

from hypothesis import given
from hypothesis import strategies as st

from qiln.ir import INDEX, Facts, Size, Var

N, M = Var(INDEX, "n"), Var(INDEX, "m")
n, m = Size.of(N), Size.of(M)


def combine(parts):
    """A size paired with the function that gives its number."""
    (a, f), (b, g), how = parts
    return {
        "+": (a + b, lambda *v: f(*v) + g(*v)),
        "-": (a - b, lambda *v: f(*v) - g(*v)),
        "*": (a * b, lambda *v: f(*v) * g(*v)),
        "//": (a // b, lambda *v: f(*v) // g(*v) if g(*v) else 0),
        "max": (a.clamped(), lambda *v: max(f(*v), 0)),
    }[how]


sizes = st.recursive(
    st.sampled_from([(n, lambda x, y: x), (m, lambda x, y: y)])
    | st.integers(-4, 4).map(lambda k: (Size.of(k), lambda x, y: k)),
    lambda inner: st.tuples(inner, inner, st.sampled_from(["+", "-", "*", "//", "max"])).map(
        combine
    ),
    max_leaves=6,
)


def test_equal_polynomials_are_equal():
    assert n + n == 2 * n
    assert (n + 1) * (n - 1) == n * n - 1
    assert (2 * n + 3) // 2 == n + 1
    assert n != m


@given(sizes, st.integers(-9, 9), st.integers(-9, 9))
def test_canonical_form_keeps_the_value(pair, x, y):
    size, value = pair
    assert size.evaluate({N: x, M: y}.get) == value(x, y)
    assert size.substitute({N: Size.of(x), M: Size.of(y)}) == value(x, y)


@given(sizes, st.integers(0, 9), st.integers(0, 9))
def test_proofs_hold(pair, x, gap):
    size, value = pair
    facts = Facts()
    facts.assume_extent(n)
    facts.assume_between(M, 0, n)
    low, high = facts.range(size)
    assert low <= value(x + gap, x) <= high
    assert not facts.nonnegative(size) or value(x + gap, x) >= 0


@given(sizes, st.integers(-9, 9), st.integers(-9, 9))
def test_unclamping_keeps_positive_values(pair, x, y):
    size, value = pair
    assert max(size.unclamped().evaluate({N: x, M: y}.get), 0) == max(value(x, y), 0)


def test_what_a_branch_learns_stays_in_it():
    outer = Facts()
    inner = Facts(outer)
    inner.assume_equal(n, m + 1)
    assert inner.equal(n - 1, m)
    assert not outer.equal(n - 1, m)
