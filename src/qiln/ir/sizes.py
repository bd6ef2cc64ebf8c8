"""Symbolic sizes: canonical integer polynomials over SSA values.

Two sizes that are the same polynomial are equal objects, so `n + n == 2 * n`. Besides values, a
polynomial may hold two opaque atoms, `max(p, 0)` and `p // q`. Every other `min` and `max` is
written with the first, which gives each one spelling: `min(n, 3)` is `n - max(n - 3, 0)`.

The index of a view is a size too. It mentions the view's own axes as `$0`, `$1`, and so on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import Any


class Atom:
    """An indivisible factor of a size. Atoms sort by `key`."""

    __slots__ = ("key",)
    key: tuple[Any, ...]


class Axis(Atom):
    """The position along one axis of a view. Use `axis(k)`, which keeps one object per axis."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number
        self.key = (-1, number)


class Compound(Atom):
    """An atom computed from other sizes."""

    __slots__ = ("_hash", "parts")

    def __init__(self, *parts: Size) -> None:
        self.parts = parts
        self.key = (len(parts), *(part.key for part in parts))
        self._hash = hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compound) and self.parts == other.parts


class Clamp(Compound):
    """`max(parts[0], 0)`."""

    __slots__ = ()


class Quotient(Compound):
    """`parts[0] // parts[1]`, which is 0 where the divisor is."""

    __slots__ = ()


Monomial = tuple[Atom, ...]
# For terms that are canonical already, `_new(Size)._fill(terms)` skips the sorting in `__init__`.
_new = object.__new__
_atom_key = attrgetter("key")


def _term_key(term: tuple[Monomial, int]) -> tuple[Any, ...]:
    return (-len(term[0]), [atom.key for atom in term[0]])


class Size:
    """An immutable polynomial. `terms` lists its monomials, highest degree first."""

    __slots__ = ("_hash", "_leaves", "constant", "terms")

    def __init__(self, coefficients: Mapping[Monomial, int]) -> None:
        terms = [term for term in coefficients.items() if term[1]]
        # The commonest case, one term and then a constant, is in order already.
        if len(terms) > 2 or (len(terms) == 2 and (terms[1][0] or not terms[0][0])):
            terms.sort(key=_term_key)
        self._fill(tuple(terms))

    def _fill(self, terms: tuple[tuple[Monomial, int], ...]) -> Size:
        self.terms = terms
        self.constant: int | None = 0 if not terms else None if terms[0][0] else terms[0][1]
        # A constant size equals its int, so it must hash like it.
        self._hash = hash(terms if self.constant is None else self.constant)
        self._leaves: frozenset[Atom] | None = None
        return self

    @staticmethod
    def of(value: Size | Atom | int) -> Size:
        if type(value) is Size:
            return value
        if isinstance(value, Atom):
            return _new(Size)._fill((((value,), 1),))
        assert not isinstance(value, Size)
        return _SMALL.get(value) or Size({(): value})

    @property
    def key(self) -> tuple[Any, ...]:
        return tuple((tuple(a.key for a in monomial), c) for monomial, c in self.terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this size is, if it is nothing more."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and len(self.terms[0][0]) == 1:
            return self.terms[0][0][0]
        return None

    @property
    def offset(self) -> int:
        """The constant term."""
        return self.terms[-1][1] if self.terms and not self.terms[-1][0] else 0

    @property
    def leaves(self) -> frozenset[Atom]:
        """The values and axes that the size mentions, at any depth."""
        if self._leaves is None:
            found: set[Atom] = set()
            for monomial, _ in self.terms:
                for atom in monomial:
                    if isinstance(atom, Compound):
                        found.update(*(part.leaves for part in atom.parts))
                    else:
                        found.add(atom)
            self._leaves = frozenset(found)
        return self._leaves

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    def __add__(self, other: Size | int) -> Size:
        return self._plus(other, 1)

    def __sub__(self, other: Size | int) -> Size:
        return self._plus(other, -1)

    def _plus(self, other: Size | int, sign: int) -> Size:
        """This is the compiler's most frequent operation, so constants have a fast path."""
        number = other.constant if type(other) is Size else other if type(other) is int else None
        terms = self.terms
        if number is not None:
            if not number:
                return self
            if terms and not terms[-1][0]:
                terms, number = terms[:-1], terms[-1][1] + sign * number
            else:
                number *= sign
            return _new(Size)._fill((*terms, ((), number)) if number else terms)
        if type(other) is not Size:
            return self._plus(Size.of(other), sign)
        if not terms:
            return other if sign > 0 else -other
        if sign < 0 and terms == other.terms:
            return ZERO
        if self.constant is not None:
            return (other if sign > 0 else -other)._plus(self, 1)
        total = dict(terms)
        for monomial, coefficient in other.terms:
            total[monomial] = total.get(monomial, 0) + sign * coefficient
        return Size(total)

    def __mul__(self, other: Size | int) -> Size:
        other = other if type(other) is Size else Size.of(other)
        if other.constant == 1 or self.constant == 1:
            return self if other.constant == 1 else other
        size, factor = (other, self.constant) if other.constant is None else (self, other.constant)
        if factor is not None:
            return _new(Size)._fill(tuple([(m, c * factor) for m, c in size.terms if factor]))
        total: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in other.terms:
                both = left + right
                monomial = tuple(sorted(both, key=_atom_key)) if left and right else both
                total[monomial] = total.get(monomial, 0) + a * b
        return Size(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return _new(Size)._fill(tuple([(monomial, -c) for monomial, c in self.terms]))

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size | int) -> Size:
        divisor = Size.of(other)
        if (number := divisor.constant) is None:
            return Size.of(Quotient(self, divisor))
        if number <= 0:
            return -self // -number if number else ZERO
        # Take out what divides evenly: `(4*n + m + 5) // 2` is `2*n + 2 + (m + 1) // 2`.
        whole = Size({m: c // number for m, c in self.terms if not m or c % number == 0})
        rest = self - whole * number
        return whole if rest.constant is not None else whole + Size.of(Quotient(rest, divisor))

    def clamped(self) -> Size:
        """`max(self, 0)`."""
        if self.constant is not None:
            return Size.of(max(self.constant, 0))
        if self.terms[0][1] < 0:
            # `max(p, 0)` is `p + max(-p, 0)`, so every clamp can have a positive leading term.
            return self + (-self).clamped()
        if isinstance(inner := (self - self.offset).atom, Clamp):
            # `max(p, 0) + c` is not negative if c is not. Otherwise the inner clamp is redundant.
            return self if self.offset >= 0 else (inner.parts[0] + self.offset).clamped()
        return Size.of(Clamp(self))

    def unclamped(self) -> Size:
        """A simpler size that equals this one wherever this one is positive."""
        for monomial, _ in self.terms:
            if len(monomial) == 1 and isinstance(atom := monomial[0], Clamp):
                # Try each value that the clamp can have. One fits if clamping the result gives
                # `self` back.
                for case in (atom.parts[0], ZERO):
                    if (inner := self.substitute({atom: case})).clamped() == self:
                        return inner.unclamped()
        return self

    def coefficient(self, atom: Atom) -> Size:
        """The factor of `atom` in the terms that hold it exactly once."""
        return Size(
            {tuple(a for a in m if a != atom): c for m, c in self.terms if m.count(atom) == 1}
        )

    def substitute(self, mapping: Mapping[Atom, Size]) -> Size:
        """The size with every atom in `mapping` replaced, all at once."""
        if self.constant is not None:
            return self
        if len(self.terms) == 1 and (atom := self.atom) is not None:
            return _image(atom, mapping) or self
        total: dict[Monomial, int] = {}
        changed = False
        for monomial, coefficient in self.terms:
            term, kept = None, []
            for atom in monomial:
                if (image := _image(atom, mapping)) is None:
                    kept.append(atom)
                else:
                    term = image if term is None else term * image
            if term is None:
                total[monomial] = total.get(monomial, 0) + coefficient
                continue
            changed = True
            for atom in kept:
                term *= Size.of(atom)
            for m, c in term.terms:
                total[m] = total.get(m, 0) + c * coefficient
        return Size(total) if changed else self

    def evaluate(self, value_of: Callable[[Any], Any]) -> Any:
        """The size's number, given those of its leaves. Integer arrays work as well."""
        total: Any = 0
        for monomial, coefficient in self.terms:
            term: Any = coefficient
            for atom in monomial:
                if isinstance(atom, Clamp):
                    inner = atom.parts[0].evaluate(value_of)
                    # These formulas have no branches, so that they work on arrays too.
                    term = term * (inner * (inner > 0))
                elif isinstance(atom, Quotient):
                    top, bottom = (part.evaluate(value_of) for part in atom.parts)
                    term = term * (top // (bottom + (bottom == 0)) * (bottom != 0))
                else:
                    term = term * value_of(atom)
            total = total + term
        return total

    def format(self, name_of: Callable[[Any], str]) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [_format_atom(atom, name_of) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
            text += sign + "*".join(factors)
        return text or "0"

    def __repr__(self) -> str:
        return self.format(repr)


def _image(atom: Atom, mapping: Mapping[Atom, Size]) -> Size | None:
    """What an atom becomes under `mapping`, or None if it stays as it is."""
    image = mapping.get(atom)
    if image is None and isinstance(atom, Compound):
        parts = tuple(part.substitute(mapping) for part in atom.parts)
        if parts != atom.parts:
            return parts[0].clamped() if isinstance(atom, Clamp) else parts[0] // parts[1]
    return image


def _format_atom(atom: Atom, name_of: Callable[[Any], str]) -> str:
    if isinstance(atom, Clamp):
        return f"max({atom.parts[0].format(name_of)}, 0)"
    if isinstance(atom, Quotient):
        return f"floordiv({atom.parts[0].format(name_of)}, {atom.parts[1].format(name_of)})"
    return f"${atom.number}" if isinstance(atom, Axis) else name_of(atom)


_SMALL = {number: Size({(): number}) for number in range(-16, 65)}
ZERO, ONE = _SMALL[0], _SMALL[1]

Shape = tuple[Size, ...]


@cache
def axis(number: int) -> Axis:
    return Axis(number)


@cache
def identity_index(rank: int) -> Shape:
    """`($0, $1, ...)`: the index of a view that shows its source as it is."""
    return tuple(Size.of(axis(k)) for k in range(rank))


def compose(index: Iterable[Size], position: Iterable[Size]) -> Shape:
    """`index` with `$k` replaced by `position[k]`."""
    mapping: dict[Atom, Size] = {axis(k): size for k, size in enumerate(position)}
    return tuple([size.substitute(mapping) for size in index])


def shifted(index: Iterable[Size], steps: int) -> Shape:
    """`index` with `$k` replaced by `$(k + steps)`."""

    def moved(size: Size) -> Size:
        axes = (leaf for leaf in size.leaves if isinstance(leaf, Axis))
        return size.substitute({a: Size.of(axis(a.number + steps)) for a in axes})

    return tuple(map(moved, index))


def is_affine(index: Iterable[Size]) -> bool:
    """Whether a step along an axis always moves the index by the same amount."""
    for size in index:
        for monomial, _ in size.terms:
            moving = [a for a in monomial if any(isinstance(x, Axis) for x in Size.of(a).leaves)]
            if len(moving) > 1 or not all(isinstance(atom, Axis) for atom in moving):
                return False
    return True


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes, start=ONE)


def dense_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """The strides of a C-ordered array."""
    return tuple(product(shape[k + 1 :]) * itemsize for k in range(len(shape)))


def linear_offset(index: Iterable[Size], strides: Iterable[Size]) -> Size:
    return sum((i * stride for i, stride in zip(index, strides, strict=True)), ZERO)
