"""The solver of inequalities, against a search of all small values."""

import random
from itertools import product

import pytest

from qiln.analysis.nests import bounds, implies, is_satisfiable
from qiln.ir import INDEX, Size, Var

UNKNOWNS = [Var(INDEX) for _ in range(3)]
X, Y, Z = map(Size.of, UNKNOWNS)


def test_what_it_proves():
    assert implies([X - Y, Y - Z], X - Z)
    assert not implies([X - Y], X - Z)
    assert implies([X.clamped() - 1], X - 1)
    assert implies([X // 4 - 1 - Y], X - 4 * Y - 4)
    assert not is_satisfiable([], [2 * X - 2 * Y - 1])
    assert bounds(X - Y, [Z, 3 - Z], [X - Y - 2 * Z]) == (0, 6)
    assert bounds(X, [X - 2]) == (2, None)
    assert bounds(X, [X - 2, 1 - X]) is None


@pytest.mark.parametrize("seed", range(30))
def test_no_solution_is_lost(seed):
    rng = random.Random(seed)
    atoms = [X, Y, Z, (X - Y).clamped(), (Z + X) // 2, X * Y]

    def size():
        return sum(
            (a * rng.randint(-2, 2) for a in rng.sample(atoms, 2)), Size.of(rng.randint(0, 3))
        )

    nonnegative, zero, goal = [size() for _ in range(4)], [size()][: seed % 2], size()
    is_possible, limits = is_satisfiable(nonnegative, zero), bounds(goal, nonnegative, zero)
    for numbers in product(range(-3, 4), repeat=3):
        value = dict(zip(UNKNOWNS, numbers, strict=True)).get
        if all(s.evaluate(value) >= 0 for s in nonnegative) and not any(
            s.evaluate(value) for s in zero
        ):
            assert is_possible
            assert limits[0] is None or limits[0] <= goal.evaluate(value)
            assert limits[1] is None or limits[1] >= goal.evaluate(value)
