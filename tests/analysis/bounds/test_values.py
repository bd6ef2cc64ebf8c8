"""Which checks the range analysis proves needless, and what makes the others fail."""

import numpy as np
import pytest
from ir_text import loop, spelled
from oracle import define

import qiln
from qiln.analysis.bounds import Bounds, Projection, is_check
from qiln.ir import Size
from qiln.optimize import PASSES


def unproved(body, **options):
    """The names of the checks that may fail in a function with this body."""
    f = define("def f(a, small, k):\n    n = len(a)\n    " + body.replace("\n", "\n    "))
    program = qiln.capture(f, **options)(np.ones(5), np.ones(5, np.uint8), 2)
    for name in ("lower", "simplify", "eliminate-dead-code"):
        program = PASSES[name](program)
    checks = [n for top in program.body.nodes for r in top.regions for n in r.walk() if is_check(n)]
    bounds = Bounds(program, checks)
    return [check.op.name for check in checks if not bounds.cannot_fail(check)]


SEARCH = """lo, hi = 0, {}
while lo < hi:
    mid = (lo + hi) // 2
    if a[mid] < k: lo = mid + 1
    else: hi = mid
return lo"""
SIFT = """p = {}
while 2 * p + 1 < n:
    c = 2 * p + 1
    if c + 1 < n and a[c] < a[c + 1]: c += 1
    a[p], p = a[c], c"""


@pytest.mark.parametrize(
    ("template", "safe", "unsafe"),
    [
        ("j = n - 1\nwhile j > {}:\n    a[j - 1] = a[j]\n    j -= 1", "0", "-1"),
        (SEARCH, "n", "n + 1"),
        (SIFT, "0", "-1"),
        (
            "p = 0\nfor i in range(n):\n    if a[i] > 0:\n        a[p] = 0\n        p += {}",
            "1",
            "2",
        ),
        ("for i in range(k):\n    if i {} n: a[i] = 0", "<", "<="),
        ("for i in range(n):\n    if i != {}: a[i - 1] = 0", "0", "1"),
        ("for i in range(n):\n    a[min(i + 3, {})] = 0", "n - 1", "n"),
        ("for i in range(n):\n    a[(i ^ k) % ({})] = 0", "n", "n + 1"),
        ("for i in range(n):\n    a[k & ({})] = 0", "n - 1", "n"),
        ("t = np.zeros({})\nfor x in small: t[x] += 1\nreturn t", "256", "255"),
        ("b = 0\nfor i in range(n):\n    if a[i] < a[b]: b = {}\nreturn b", "i", "i + 2"),
    ],
)
def test_a_check_is_proved_only_within_its_bounds(template, safe, unsafe):
    assert "check_index" not in unproved(template.format(safe))
    assert "check_index" in unproved(template.format(unsafe))


def test_overflow_and_division():
    assert not unproved("for i in range(1, k): a[:] = (i + 1) // i")
    assert unproved("for i in range(k): a[:] = (i + 2) // i") == ["checked_add", "check"]


def test_a_size_that_may_wrap_around_has_no_formula():
    snippet = loop("%big: i64 = size [%i*%k]; %small: i64 = size [%i + 1]; %next: f64 = sin %s")
    bounds = Bounds(snippet.program, [snippet.node("next")])
    assert bounds.formula(snippet["big"]).atom is snippet["big"]
    assert spelled(bounds.formula(snippet["small"])) == "i + 1"


@pytest.mark.parametrize(
    ("low", "high", "answer", "is_exact"),
    [(1, 1, ["n - m - 1"], True), (2, 1, ["2*n - m - 2"], True), (2, 3, ["2*n - 3*m - 2"], False)],
)
def test_projection_eliminates_the_counter(low, high, answer, is_exact):
    snippet = loop("%next: f64 = sin %s")
    bounds = Bounds(snippet.program, [snippet.node("next")])
    i, n, m = (Size.of(snippet[name]) for name in "inm")
    outer = bounds.before[snippet.loop]
    projection = Projection(bounds, lambda atom: atom is i.atom, outer, outer)
    (facts,) = projection.of([low * i - m, n - 1 - high * i])
    assert (list(map(spelled, facts)), projection.is_exact) == (answer, is_exact)
