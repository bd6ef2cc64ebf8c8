"""Broadcasting along an axis whose length may or may not be 1 at run time.

The index of such an axis is multiplied by a *stretch factor*, which is 0 if the length is 1 and
otherwise 1. A vector of length `%k` is broadcast to length `%n` by

    %1: f64[%n] = view %x[$0*floordiv(%k - 1, %k - 1)]

since a quotient of sizes is 0 where its divisor is. That is an ordinary size, so every pass and
exporter handles it correctly without knowing about it. The functions here serve the passes that
speed up the usual case, in which all factors are 1.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from qiln.ir.sizes import ZERO, Atom, Monomial, Quotient, Shape, Size


@lru_cache(maxsize=64)
def stretch_factor(length: Size) -> Size:
    return (length - 1) // (length - 1)


def is_stretch_factor(atom: Atom) -> bool:
    return type(atom) is Quotient and atom.parts[0] == atom.parts[1]


def stretch_factors(size: Size) -> list[Atom]:
    """The factors that multiply the size's terms."""
    found = (atom for monomial, _ in size.terms for atom in monomial if is_stretch_factor(atom))
    return list(dict.fromkeys(found))


def common_length(lengths: Collection[Size]) -> Size:
    """The length that these broadcast to, if they do: the mean of those that are not 1.

    Unlike a `select`, this defines no new value, so it is loop-invariant whenever its parts are.
    """
    excess = sum((length - 1 for length in lengths), ZERO)
    return excess // sum(map(stretch_factor, lengths), ZERO) + 1


@lru_cache(maxsize=64)
def members(length: Size) -> frozenset[Size]:
    """The lengths whose common length this is, or else only itself."""
    # Read the candidates from the divisor, and confirm them by building the common length again.
    if isinstance(mean := (length - 1).atom, Quotient):
        found = frozenset(map(_length, stretch_factors(mean.parts[1])))
        if found and common_length(found) == length:
            return found
    return frozenset([length])


def misfits(size: Size, target: Size) -> set[Size]:
    """Sizes that are all 0 if `size` is 1 or equals `target`. Otherwise one of them is 1."""

    def differ(a: Size, b: Size) -> Size:
        """0 if the sizes are equal, and otherwise 1."""
        # Choose the sign by a fixed rule, so that `a, b` and `b, a` give the same size.
        gap = max(a - b, b - a, key=lambda each: each.key)
        return gap // gap

    factor = stretch_factor(size)
    if size not in members(target):
        return {factor * differ(size, target)}
    # The members of a common length need only fit one another, which is shorter to spell.
    return {factor * stretch_factor(other) * differ(size, other) for other in members(target)}


def _length(factor: Atom) -> Size:
    """The length whose stretch factor this is."""
    assert isinstance(factor, Quotient)
    return factor.parts[0] + 1


def without_factors(size: Size, is_one: Callable[[Atom, Monomial], bool]) -> Size:
    """The size without each stretch factor for which `is_one(factor, rest of term)` holds."""
    if not stretch_factors(size):
        return size
    total: dict[Monomial, int] = {}
    for monomial, coefficient in size.terms:
        kept = monomial
        for factor in filter(is_stretch_factor, monomial):
            rest = kept[: (k := kept.index(factor))] + kept[k + 1 :]
            kept = rest if is_one(factor, rest) else kept
        total[kept] = total.get(kept, 0) + coefficient
    return Size(total)


def within_domain(index: Shape, position: Iterable[Size], domain: Shape) -> Shape:
    """The index without the factors that change nothing, so that equal reads look equal.

    A common length is 1 only if all its members are. Its factor is then needless beside that of
    a member, or beside a position along a member, since either is 0 already.
    """
    if not any(map(stretch_factors, index)):
        return index
    lengths = {p.atom: length for p, length in zip(position, domain, strict=True)}

    def is_needless(factor: Atom, rest: Monomial) -> bool:
        others = (_length(a) if is_stretch_factor(a) else lengths.get(a) for a in rest)
        return any(n is not None and members(n) <= members(_length(factor)) for n in others)

    return tuple(without_factors(size, is_needless) for size in index)
