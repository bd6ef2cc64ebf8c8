"""Systems of linear inequalities over sizes, solved by Fourier-Motzkin elimination.

Each monomial is one unknown integer, so a product such as `%i*%n` is known only to equal itself.
Clamps and quotients by constants bring the inequalities that define them. Every answer errs on the
side of a solution: "satisfiable" means only that no contradiction was found.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import gcd

from qiln.ir import INDEX, Atom, Clamp, Compound, Size, Var

_MAX_ROWS = 200
"""Elimination can square the number of inequalities. Beyond this many, some are dropped."""
_MAX_SPLITS = 3

_Unknown = tuple[Atom, ...]
_Row = dict[_Unknown, int]
"""The coefficients of a sum. That of `()` is its constant."""
_GOAL = Var(INDEX)


class _Contradiction(Exception):
    pass


def is_satisfiable(nonnegative: Sequence[Size], zero: Sequence[Size] = ()) -> bool:
    """Whether some values may make the first sizes at least 0, and the others exactly 0."""
    return _is_satisfiable(nonnegative, zero, _MAX_SPLITS)


def implies(nonnegative: Sequence[Size], size: Size) -> bool:
    """Whether the size is sure to be at least 0 if all the others are."""
    return not is_satisfiable([*nonnegative, -size - 1])


def bounds(
    size: Size, nonnegative: Sequence[Size], zero: Sequence[Size] = ()
) -> tuple[int | None, int | None] | None:
    """Numbers that the size lies between, with None for no limit. None if there is no solution."""
    try:
        rows = _project(nonnegative, [*zero, size - Size.of(_GOAL)])
    except _Contradiction:
        return None
    least = max((-row[()] for row in rows if row[(_GOAL,)] > 0), default=None)
    most = min((row[()] for row in rows if row[(_GOAL,)] < 0), default=None)
    return None if least is not None and most is not None and least > most else (least, most)


def _is_satisfiable(nonnegative: Sequence[Size], zero: Sequence[Size], splits: int) -> bool:
    try:
        _project(nonnegative, zero)
    except _Contradiction:
        return False
    # Inequalities bound a clamp only from below. Where it is added, try each of its two cases.
    added = (m[0] for size in nonnegative for m, c in size.terms if c > 0 and len(m) == 1)
    clamp = next((atom for atom in added if isinstance(atom, Clamp)), None)
    if clamp is None or not splits:
        return True
    (inner,) = clamp.parts
    return any(
        _is_satisfiable(
            [condition, *(size.substitute({clamp: value}) for size in nonnegative)],
            [size.substitute({clamp: value}) for size in zero],
            splits - 1,
        )
        for value, condition in ((inner, inner), (Size.of(0), -inner))
    )


def _definitions(sizes: Iterable[Size], seen: set[Atom]) -> Iterable[Size]:
    """What is not negative because of the meaning of the sizes' clamps and quotients."""
    for atom in (m[0] for size in sizes for m, _ in size.terms if len(m) == 1):
        if isinstance(atom, Compound) and atom not in seen:
            seen.add(atom)
            own, inner = Size.of(atom), atom.parts[0]
            if isinstance(atom, Clamp):
                yield from (own, own - inner)
            elif (divisor := atom.parts[1].constant or 0) > 0:
                yield from (inner - own * divisor, own * divisor + (divisor - 1) - inner)
            yield from _definitions([inner], seen)


def _combined(first: _Row, a: int, second: _Row, b: int) -> _Row:
    total = {unknown: a * c for unknown, c in first.items()}
    for unknown, c in second.items():
        total[unknown] = total.get(unknown, 0) + b * c
    return {unknown: c for unknown, c in total.items() if c}


def _project(nonnegative: Sequence[Size], zero: Sequence[Size]) -> list[_Row]:
    """Eliminate every unknown but `_GOAL`."""
    implied = _definitions([*nonnegative, *zero], set())
    rows = [dict(size.terms) for size in (*nonnegative, *implied)]
    equations = [dict(size.terms) for size in zero]
    while equations:
        equation = equations.pop()
        divisor = gcd(*(c for unknown, c in equation.items() if unknown))
        if equation.get((), 0) % divisor if divisor else equation:
            raise _Contradiction
        equation = {unknown: c // divisor for unknown, c in equation.items()}
        units = (u for u, c in equation.items() if abs(c) == 1 and u not in ((), (_GOAL,)))
        if (pivot := next(units, None)) is None:
            rows += [equation, {unknown: -c for unknown, c in equation.items()}]
            continue
        for each in (rows, equations):
            each[:] = [
                _combined(row, 1, equation, -row[pivot] * equation[pivot]) if pivot in row else row
                for row in each
            ]
    while True:
        rows = _tightened(rows)
        signs: dict[_Unknown, list[int]] = {}
        for row in rows:
            for unknown, c in row.items():
                signs.setdefault(unknown, [0, 0])[c < 0] += 1
        signs.pop((), None)
        signs.pop((_GOAL,), None)
        if not signs:
            return rows
        # An unknown that is bounded on one side only can always satisfy its rows.
        if free := {unknown for unknown, counts in signs.items() if 0 in counts}:
            rows = [row for row in rows if free.isdisjoint(row)]
            continue
        pivot = min(signs, key=lambda unknown: signs[unknown][0] * signs[unknown][1])
        lower = [row for row in rows if row.get(pivot, 0) > 0]
        upper = [row for row in rows if row.get(pivot, 0) < 0]
        rows = [row for row in rows if pivot not in row]
        rows += [_combined(a, -b[pivot], b, a[pivot]) for a in lower for b in upper][:_MAX_ROWS]


def _tightened(rows: Iterable[_Row]) -> list[_Row]:
    """Divide each row by its common factor, and of parallel rows keep the strictest."""
    found: dict[frozenset[tuple[_Unknown, int]], _Row] = {}
    for row in rows:
        constant, terms = row.get((), 0), {unknown: c for unknown, c in row.items() if unknown}
        if not terms:
            if constant < 0:
                raise _Contradiction
            continue
        if (divisor := gcd(*terms.values())) > 1:
            # The unknowns are integers, so the constant may be rounded down.
            constant, terms = constant // divisor, {u: c // divisor for u, c in terms.items()}
        key = frozenset(terms.items())
        if key not in found or constant < found[key][()]:
            found[key] = terms | {(): constant}
    return list(found.values())
