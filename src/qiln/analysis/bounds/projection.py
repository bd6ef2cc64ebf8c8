"""Fourier-Motzkin elimination of the values that vary in a loop nest.

It answers "for which values from before the nest is there an iteration in which all these facts
hold?". With `0 <= i < n` and `i < j < n`, the fact `i + 1 >= m` holds somewhere just if

    n >= 2  and  n - 1 >= m

The answer may include too much, but never too little. `is_exact` tells whether it is sharp.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from qiln import ops
from qiln.analysis import affine_in
from qiln.analysis.bounds.inequalities import Inequalities, atoms_of, is_unwieldy, tightened
from qiln.analysis.bounds.values import Bounds
from qiln.ir import ZERO, Atom, Clamp, Quotient, Size, Var

_MAX_STEPS, _MAX_FACTS = 120, 24


class System(NamedTuple):
    """A conjunction: no size in `facts` is negative, and each boolean has its truth."""

    facts: tuple[Size, ...]
    opaque: tuple[tuple[Var, bool], ...] = ()

    def implies(self, other: System, known: Inequalities) -> bool:
        """A quick test, in which each of the other's facts must follow from a single one."""
        return set(other.opaque) <= set(self.opaque) and all(
            goal in self.facts or any(known.interval(goal - fact)[0] >= 0 for fact in self.facts)
            for goal in other.facts
        )


class _GiveUp(Exception):
    pass


class Projection:
    """Eliminates the atoms that mention a value that `varies`. `known` holds where facts do."""

    def __init__(
        self,
        bounds: Bounds,
        varies: Callable[[Atom], bool],
        known: Inequalities,
        outer: Inequalities,
    ) -> None:
        """`outer` is what is known before the nest."""
        self.bounds, self.varies, self.known, self.outer = bounds, varies, known, outer
        self.is_exact = True
        self._steps = 0

    def of(self, facts: Iterable[Size]) -> list[tuple[Size, ...]] | None:
        """Sets of facts about the other values, one of which holds. None if that is too hard."""
        try:
            return self._project(facts)
        except _GiveUp:
            return None

    def _normal(self, facts: Iterable[Size]) -> list[Size] | None:
        """Only the strongest of parallel facts, and none that is trivial. None if one is false."""
        strongest: dict[object, Size] = {}
        for fact in map(tightened, facts):
            low, high = self.outer.interval(fact)
            if high < 0:
                return None
            if low < 0:
                key = fact.terms[:-1] if fact.offset else fact.terms
                if key not in strongest or fact.offset < strongest[key].offset:
                    strongest[key] = fact
        return list(strongest.values())

    def _project(self, given: Iterable[Size]) -> list[tuple[Size, ...]]:
        if (facts := self._normal(given)) is None:
            return []
        self._steps += 1
        if self._steps > _MAX_STEPS or len(facts) > _MAX_FACTS or any(map(is_unwieldy, facts)):
            raise _GiveUp
        atoms = [atom for fact in facts for atom in atoms_of(fact) if self.varies(atom)]
        if not atoms:
            return self._simplest(facts)
        atom = max(atoms, key=self.known.age)
        if isinstance(atom, Clamp):
            return self._either(facts, atom, atom.parts[0], ZERO, 1)
        if atom in self.bounds.extremes:
            return self._either(facts, atom, *self.bounds.extremes[atom])
        if isinstance(atom, Quotient) and (divisor := atom.parts[1].constant):
            rest = atom.parts[0] - Size.of(atom) * divisor
            facts += [rest, divisor - 1 - rest]
        elif not self._is_counter(atom):
            # Nothing says that the value reaches its bounds.
            self.is_exact = False
            facts += self.known.about(atom)
        return self._eliminate(facts, atom)

    def _is_counter(self, atom: Atom) -> bool:
        loop = self.bounds.definitions.get(atom) if isinstance(atom, Var) else None
        return bool(loop and isinstance(loop.op, ops.Loop) and loop.body.params[0] is atom)

    def _simplest(self, facts: list[Size]) -> list[tuple[Size, ...]]:
        """Drop each fact that follows from another, and all of them if two contradict."""
        interval = self.outer.interval
        for k, fact in enumerate(facts):
            if any(interval(fact + other)[1] < 0 for other in facts[:k]):
                return []
        for fact in list(facts):
            if any(other is not fact and interval(fact - other)[0] >= 0 for other in facts):
                facts.remove(fact)
        return [tuple(facts)]

    def _either(
        self, facts: list[Size], atom: Atom, a: Size, b: Size, sign: int
    ) -> list[tuple[Size, ...]]:
        """The atom is the greater of two sizes, or with a negative sign the lesser."""
        gap, found = (a - b) * sign, []
        cases = [(a, gap), (b, -gap)]
        for value, lead in next(([case] for case in cases if self.known.proves(case[1])), cases):
            found += self._project([lead, *(fact.substitute({atom: value}) for fact in facts)])
        return found

    def _eliminate(self, facts: list[Size], atom: Atom) -> list[tuple[Size, ...]]:
        kept, lows, highs = [], [], []
        for fact in facts:
            if atom not in atoms_of(fact):
                kept.append(fact)
                continue
            if (line := affine_in(fact, atom)) is None or atom in atoms_of(line.start):
                raise _GiveUp
            step = line.step
            if self._holds(step, facts):
                lows.append((step, line.start))
            elif self._holds(-step, facts):
                highs.append((-step, line.start))
            else:
                # The sign of the step decides which end matters, so try both.
                signs = step, -step - 1
                return [each for sign in signs for each in self._with_sign(facts, sign, atom)]
        for a, low in lows:
            for b, high in highs:
                kept.append(both := low * b + high * a)
                if a != 1 and b != 1:
                    # An integer lies between the two bounds for sure only if they are far apart.
                    slack = (both - (a - 1) * (b - 1)).constant
                    self.is_exact &= slack is not None and slack >= 0
        return self._project(kept)

    def _with_sign(self, facts: list[Size], sign: Size, atom: Atom) -> list[tuple[Size, ...]]:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _GiveUp
        return self._eliminate([*facts, sign], atom)

    def _holds(self, goal: Size, facts: list[Size]) -> bool:
        if goal.constant is not None:
            return goal.constant >= 0
        gaps = ((goal - fact).constant for fact in facts)
        return any(gap is not None and gap >= 0 for gap in gaps) or self.known.proves(goal)
