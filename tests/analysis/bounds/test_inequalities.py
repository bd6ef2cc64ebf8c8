"""The prover, against every point of a small box."""

import itertools
import random

import pytest

from qiln.analysis.bounds import Inequalities
from qiln.ir import INDEX, Size, Var

VARIABLES = [Var(INDEX, name) for name in "nmij"]
n, m, i, j = map(Size.of, VARIABLES)


def given(*facts):
    known = Inequalities()
    for var in VARIABLES:
        known.age(var)
    return known.given(*facts)


@pytest.mark.parametrize(
    ("facts", "goal"),
    [
        ([n - 1 - i, j, i - 1 - j], n - 2 - j),
        ([j, i - 1 - j], i - 1),
        ([i, n - 1 - i, j, m - 1 - j], n * m - 1 - (i * m + j)),
        ([i, j - 1 - i, n - j], n - 1 - (i + j) // 2),
        ([i, n - i], n - (n - i).clamped() - i),
        ([2 * i - 1], i - 1),
        ([i - 2, j, (n - i * i) // i - j], n - i * i - i * j),
    ],
)
def test_proves_the_sharpest_bound_and_no_more(facts, goal):
    assert given(*facts).proves(goal)
    assert not given(*facts).proves(goal - 1)


def test_a_contradiction_is_found():
    assert given(i - j - 1, j - i).is_impossible
    assert not given(i - j, j - i).is_impossible


def test_a_value_below_another_can_grow_by_one():
    assert given(n - 1 - i).fits(i + 1)
    assert not given(n - i).fits(i + 1)


def test_nothing_false_is_proved():
    chance, proved = random.Random(0), 0
    points = [
        dict(zip(VARIABLES, p, strict=True)) for p in itertools.product(range(-2, 3), repeat=4)
    ]

    def size():
        a, b, c = (chance.choice([n, m, i, j]) for _ in range(3))
        term = chance.choice([a, a, 2 * a, a * b, (a - b).clamped(), (a + b) // 2, a // b, a * a])
        return term * chance.choice([1, -1]) + c * chance.choice([1, 0, -1]) + chance.randint(-2, 2)

    for _ in range(150):
        facts = [size() for _ in range(3)]
        known = given(*facts)
        inside = [p for p in points if all(fact.evaluate(p.get) >= 0 for fact in facts)]
        for goal in filter(known.proves, [size() for _ in range(10)]):
            proved += 1
            assert all(goal.evaluate(p.get) >= 0 for p in inside), (facts, goal)
    assert proved > 100
