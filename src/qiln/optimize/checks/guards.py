"""Emits the test before a versioned nest: that none of some systems of inequalities holds.

The test itself must not overflow. `%n - %m - 1 >= 0` is written `%n >= %m + 1` if `%m` is known to
be small. Where no such form exists, the test also asks that the terms' magnitudes, summed as
floats, stay below 2**63.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce

from qiln import ir, ops
from qiln.analysis import by_age
from qiln.analysis.bounds import Inequalities, System
from qiln.ir import FALSE, FLOAT64, TRUE, Atom, Builder, Compound, Const, Operand, Size, Var

_SMALL, _LIMIT = 1 << 56, 2.0**63 - 2.0**20
"""A term below the first needs no test. The second leaves room for rounding."""


class Guard:
    """`value_of` gives each variable of a system as a value that is in scope."""

    def __init__(
        self, builder: Builder, known: Inequalities, value_of: Callable[[Var], Operand]
    ) -> None:
        self.builder, self.known, self.value_of = builder, known, value_of

    def none_holds(self, systems: Sequence[System]) -> Operand:
        tests = []
        for facts, opaque in systems:
            ways = [self.is_negative(fact) for fact in facts]
            for value, truth in opaque:
                ways.append(
                    self.op("invert", self.value_of(value)) if truth else self.value_of(value)
                )
            tests.append(self.joined("bitwise_or", ways, FALSE))
        return self.joined("bitwise_and", tests, TRUE)

    def op(self, function: str, *operands: Operand) -> Operand:
        return ops.ufunc(self.builder, function, *operands)

    def joined(self, function: str, operands: Iterable[Operand], empty: Operand) -> Operand:
        distinct = list(dict.fromkeys(operands))
        return reduce(partial(self.op, function), distinct) if distinct else empty

    def size(self, size: Size) -> Operand:
        leaves = by_age(leaf for leaf in size.leaves if isinstance(leaf, Var))
        values: dict[Atom, Size] = {leaf: ir.size_of(self.value_of(leaf)) for leaf in leaves}
        return ops.size(self.builder, size.substitute(values))

    def is_small(self, size: Size) -> bool:
        """Whether each term is small, and so is all that is computed on the way to it."""
        for monomial, coefficient in size.terms:
            if max(map(abs, self.known.interval(Size({monomial: coefficient})))) > _SMALL:
                return False
            inner = (part for a in monomial if isinstance(a, Compound) for part in a.parts)
            if not all(map(self.is_small, inner)):
                return False
        return len(size.terms) <= 16

    def is_negative(self, fact: Size) -> Operand:
        """It may be false in vain, which is always safe, where the fact's terms are huge."""
        if fact.offset > ir.INT64_MAX:
            return FALSE
        if fact.offset < -ir.INT64_MAX:
            return self.fits(fact - fact.offset)
        if abs(fact.offset) > _SMALL:
            return self.compare("less", fact - fact.offset, Size.of(-fact.offset))
        gains = Size({m: c for m, c in fact.terms if m and c > 0})
        losses = gains + fact.offset - fact
        # The constant goes to a side where it cannot overflow, or is not needed.
        if fact.offset == -1:
            return self.compare("less_equal", gains, losses)
        if self.is_small(losses):
            return self.compare("less", gains, losses - fact.offset)
        return self.compare("less", gains + fact.offset, losses)

    def compare(self, function: str, *sides: Size) -> Operand:
        computed = (s for s in sides if s.constant is None and not isinstance(s.atom, Var))
        tests = [self.fits(side) for side in computed if not self.is_small(side)]
        return self.joined("bitwise_and", [*tests, self.op(function, *map(self.size, sides))], TRUE)

    def fits(self, size: Size) -> Operand:
        return self.op("less", self.magnitude(size), Const(_LIMIT, FLOAT64))

    def magnitude(self, size: Size) -> Operand:
        """A float that is at least as large as anything that computing the size meets."""
        terms = []
        for monomial, coefficient in size.terms:
            factors: list[Operand] = [Const(abs(coefficient), FLOAT64)] * (abs(coefficient) != 1)
            for atom in monomial:
                if isinstance(atom, Compound):
                    factors.append(self.joined("maximum", map(self.magnitude, atom.parts), FALSE))
                else:
                    assert isinstance(atom, Var)
                    real = ops.convert(self.builder, self.value_of(atom), FLOAT64)
                    factors.append(self.op("absolute", real))
            terms.append(reduce(partial(self.op, "multiply"), factors or [Const(1, FLOAT64)]))
        return reduce(partial(self.op, "add"), terms or [Const(0, FLOAT64)])
