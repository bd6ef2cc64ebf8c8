"""A set of inequalities between sizes, and a prover for what follows from them.

A *fact* is a size that is not negative. Atoms are ordered as the program defines them, and each
fact is filed under its youngest term. A proof replaces the youngest term of its goal by a bound,
until intervals decide it. From `0 <= j <= i - 1` and `i <= n - 1`:

    n - j - 2   >=   n - i - 1   >=   0

A new fact is also combined with the opposite bounds of its term, as in Fourier-Motzkin
elimination, so `0 <= j <= i - 1` gives `i >= 1` too. Sizes mean their true values here, which never
wrap around. Every answer is safe: "no" means only that no proof was found.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from qiln.analysis import affine_in
from qiln.ir import INT64_MAX, INT64_MIN, ZERO, Atom, Clamp, Compound, Size

Monomial = tuple[Atom, ...]
Interval = tuple[int, int]
Bound = tuple[Size, int]
"""A fact, and the coefficient of its youngest term."""

_ANY: Interval = INT64_MIN, INT64_MAX
_MAX_STEPS, _MAX_DERIVED, _MAX_BOUNDS = 40, 3, 8
"""The steps of a proof, the rounds of consequences of a fact, and the facts kept for a term."""
_MAX_TERMS, _MAX_DEGREE = 10, 3


class Origin(NamedTuple):
    """One way in which some atoms may have got their `values`, such as one arm of a branch."""

    values: Mapping[Atom, Size]
    facts: Inequalities | None = None
    """What was known there, if that is more than is known now."""
    assumed: Sequence[Size] = ()


def atoms_of(size: Size) -> Iterator[Atom]:
    """The factors of its terms, possibly with repeats. It does not look inside compound ones."""
    return (atom for monomial, _ in size.terms for atom in monomial)


def is_unwieldy(size: Size) -> bool:
    """Whether it is too large to reason about."""
    terms = size.terms
    return len(terms) > _MAX_TERMS or (bool(terms) and len(terms[0][0]) > _MAX_DEGREE)


def tightened(fact: Size) -> Size:
    """The same fact about integers, in lowest terms: `2*x - 1 >= 0` is `x - 1 >= 0`."""
    divisor = math.gcd(*(c for monomial, c in fact.terms if monomial))
    return Size({m: c // divisor for m, c in fact.terms}) if divisor > 1 else fact


class Inequalities:
    """What is known at one point. It never changes: `given` and `between` make a new one."""

    __slots__ = ("_ages", "_bounds", "_intervals", "_steps", "is_impossible", "origins")

    def __init__(self, outer: Inequalities | None = None) -> None:
        self._intervals: dict[Atom, Interval] = dict(outer._intervals) if outer else {}
        self._bounds: dict[Monomial, tuple[Bound, ...]] = dict(outer._bounds) if outer else {}
        self.is_impossible: bool = outer.is_impossible if outer else False
        # The rest is shared by all that come from one root.
        self._ages: dict[Atom, tuple[int, int, int]] = outer._ages if outer else {}
        self._steps: list[int] = outer._steps if outer else [0]
        self.origins: dict[Atom, Sequence[Origin]] = outer.origins if outer else {}
        """For an atom that has one of several values, all the ways in which it gets one."""

    def age(self, atom: Atom) -> tuple[int, int, int]:
        """Younger atoms sort later. A value is as young as the first call for it."""
        if (age := self._ages.get(atom)) is None:
            if isinstance(atom, Compound):
                inner = [self.age(each) for part in atom.parts for each in atoms_of(part)]
                leaf, depth, _ = max(inner, default=(0, 0, 0))
                age = leaf, depth + 1, len(self._ages)
            else:
                age = len(self._ages), 0, 0
            self._ages[atom] = age
        return age

    def _youngest(self, size: Size) -> tuple[Monomial, int]:
        """Terms are sorted by degree, so of those with the youngest atom this is the highest."""
        terms = size.terms
        if len(terms) == 1 or not terms[1][0]:
            return terms[0]
        return max((term for term in terms if term[0]), key=lambda t: max(map(self.age, t[0])))

    def interval(self, size: Size) -> Interval:
        """Numbers that the size lies between."""
        low = high = 0
        for monomial, coefficient in size.terms:
            least, most = self._term_interval(monomial) if monomial else (1, 1)
            if coefficient < 0:
                least, most = most, least
            low, high = low + coefficient * least, high + coefficient * most
        return low, high

    def _term_interval(self, monomial: Monomial) -> Interval:
        atom = monomial[0]
        if isinstance(atom, Compound):
            low, high = self._compound_interval(atom)
        else:
            low, high = self._intervals.get(atom, _ANY)
        if len(monomial) == 1:
            return low, high
        first, last = self._term_interval(monomial[1:])
        corners = low * first, low * last, high * first, high * last
        return max(min(corners), 0) if monomial == (atom, atom) else min(corners), max(corners)

    def _compound_interval(self, atom: Compound) -> Interval:
        low, high = self.interval(atom.parts[0])
        if isinstance(atom, Clamp):
            low, high = max(low, 0), max(high, 0)
        elif atom.parts[0] == atom.parts[1]:
            low, high = int(low > 0 or high < 0), 1
        elif (divisor := atom.parts[1].constant or 0) > 0:
            low, high = low // divisor, high // divisor
        elif self.interval(atom.parts[1])[0] >= 0:
            low, high = min(low, 0), max(high, 0)
        else:
            low, high = -max(-low, high), max(-low, high)
        least, most = self._intervals.get(atom, (low, high))
        return max(low, least), min(high, most)

    def _bounds_of(self, monomial: Monomial) -> Sequence[Bound]:
        """The facts filed under a term, newest first, and what a compound atom in it means."""
        bounds = self._bounds.get(monomial, ())
        atom = monomial[0] if len(monomial) == 1 else max(monomial, key=self.age)
        if not isinstance(atom, Compound):
            return bounds
        if isinstance(atom, Clamp):
            meaning = [Size.of(atom) - atom.parts[0]]
        elif self.interval(divisor := atom.parts[1])[0] > 0:
            rest = atom.parts[0] - divisor * Size.of(atom)
            meaning = [rest, divisor - 1 - rest]
        else:
            return bounds
        return [*bounds, *((f, c) for f in meaning for m, c in f.terms if m == monomial)]

    def about(self, atom: Atom) -> list[Size]:
        """The facts that bound an atom by numbers and by older atoms."""
        low, high = self._term_interval((atom,))
        facts = [fact for fact, _ in self._bounds_of((atom,))]
        facts += [Size.of(atom) - low] if low > INT64_MIN else []
        return [*facts, high - Size.of(atom)] if high < INT64_MAX else facts

    def between(self, atoms: Iterable[Atom], low: int, high: int) -> Inequalities:
        """With an interval for these atoms. Unlike `given`, this draws no conclusions."""
        new = Inequalities(self)
        for atom in atoms:
            least, most = self._intervals.get(atom, _ANY)
            new._intervals[atom] = max(least, low), min(most, high)
        return new

    def given(self, *facts: Size) -> Inequalities:
        """With the knowledge that none of these sizes is negative."""
        new = Inequalities(self) if facts else self
        for fact in facts:
            new._add(fact, _MAX_DERIVED)
        return new

    def _add(self, fact: Size, rounds: int) -> None:
        low, high = self.interval(fact)
        self.is_impossible |= high < 0
        if low >= 0 or self.is_impossible or is_unwieldy(fact):
            return
        fact = tightened(fact)
        monomial, c = self._youngest(fact)
        known = self._bounds.get(monomial, ())
        parallel = [old for old, k in known if k == c and (old - fact).constant is not None]
        if any(old.offset <= fact.offset for old in parallel):
            return
        rest, (least, most) = fact - Size({monomial: c}), self._term_interval(monomial)
        opposite = [bound for bound in self._bounds_of(monomial) if bound[1] * c < 0]
        if rest.constant is None or len(monomial) > 1:
            others = (bound for bound in known if bound[0] not in parallel)
            self._bounds[monomial] = ((fact, c), *others)[:_MAX_BOUNDS]
        if len(monomial) == 1:
            atom, limit = monomial[0], self.interval(rest)[1] // abs(c)
            narrowed = (max(least, -limit), most) if c > 0 else (least, min(most, limit))
            self._intervals[atom] = narrowed
            if isinstance(atom, Clamp) and narrowed[0] > 0 and c > 0:
                self._add(rest + atom.parts[0] * c, rounds)  # A positive clamp is its argument.
        if rounds:
            if rest.constant is None:
                self._add(rest + c * (most if c > 0 else least), rounds - 1)
            for other, k in opposite:
                self._add(fact * abs(k) + other * abs(c), rounds - 1)

    def proves(self, *goals: Size) -> bool:
        """Whether none of these sizes can be negative."""
        self._steps[0] = _MAX_STEPS
        return all(map(self._proves, goals))

    def fits(self, size: Size) -> bool:
        """Whether the size's true value is sure to fit in 64 bits."""
        low, high = self.interval(size)
        is_above = low >= INT64_MIN or self.proves(size - INT64_MIN)
        return is_above and (high <= INT64_MAX or self.proves(INT64_MAX - size))

    def _proves(self, goal: Size) -> bool:
        low, high = self.interval(goal)
        if low >= 0 or self.is_impossible:
            return True
        self._steps[0] -= 1
        if high < 0 or self._steps[0] < 0 or is_unwieldy(goal):
            return False
        monomial, c = self._youngest(goal)
        if any(map(self._proves, self._lower_bounds(goal, monomial, c))):
            return True
        # An atom with several possible values needs a proof for each.
        atom = max(monomial, key=self.age)
        if isinstance(atom, Clamp) and (c < 0 or len(monomial) > 1):
            return all(self._proves(goal.substitute({atom: x})) for x in (ZERO, atom.parts[0]))
        return atom in self.origins and all(
            (facts or self).given(*assumed)._proves(goal.substitute(values))
            for values, facts, assumed in self.origins[atom]
        )

    def _lower_bounds(self, goal: Size, monomial: Monomial, c: int) -> Iterator[Size]:
        """Sizes without the goal's youngest term. If any one is not negative, nor is the goal."""
        for fact, k in self._bounds_of(monomial):
            if k == c:
                yield goal - fact
            elif k * c > 0:
                # A multiple of k that is above -k is not negative.
                yield tightened(goal * abs(k) - fact * abs(c) + (abs(k) - 1))
        atom = max(monomial, key=self.age)
        if len(monomial) > 1 and (line := affine_in(goal, atom)):
            # In `m*i`, a bound of `i` will do if the sign of `m` is known.
            for sign in (1, -1):
                if self._proves(slope := line.step * sign):
                    for fact, k in self._bounds_of((atom,)):
                        if k == sign:
                            yield goal - fact * slope
                    yield line.start + line.step * self._term_interval((atom,))[sign < 0]
                    break
        if monomial == (atom, atom) and c > 0:
            yield goal - Size({monomial: c, (atom,): -c})  # No integer is above its square.
        rest = goal - Size({monomial: c})
        if rest.constant is None:
            yield rest + c * self._term_interval(monomial)[c < 0]
