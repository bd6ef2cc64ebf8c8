"""What is known about sizes at one point of a program.

Each region works on a copy of the facts around it, so what a branch learns stays in the branch.
Every answer is safe: "no" means only that no proof was found.
"""

from __future__ import annotations

from qiln.ir.sizes import ZERO, Atom, Clamp, Compound, Quotient, Size
from qiln.ir.values import INT64_MAX, INT64_MIN, MAX_ELEMENTS

_PROOF_DEPTH = 8


class Facts:
    """Bounds on integer values, and equalities between sizes."""

    def __init__(self, outer: Facts | None = None) -> None:
        self._bounds: dict[Atom, tuple[Size, Size]] = dict(outer._bounds) if outer else {}
        self._ranges: dict[Atom, tuple[int, int]] = dict(outer._ranges) if outer else {}
        self._equal: dict[Atom, Size] = dict(outer._equal) if outer else {}
        self._nonnegative: set[Size] = set(outer._nonnegative) if outer else set()
        self._stretching: dict[Size, frozenset[Size]] = outer._stretching if outer else {}
        """For each size, the sizes that broadcast to it. Copies share it, so never mutate it."""

    def assume_between(self, atom: Atom, low: Size | int, high: Size | int) -> None:
        """Record `low <= atom <= high`. The bounds must be older than the atom."""
        low, high = Size.of(low), Size.of(high)
        least, most = self._range(atom)
        self._bounds.setdefault(atom, (low, high))
        self._ranges[atom] = max(least, self.range(low)[0]), min(most, self.range(high)[1])

    def assume_extent(self, size: Size) -> None:
        """Record that `size` is the length of an axis."""
        self._nonnegative.add(size)
        if size.atom is not None and not isinstance(size.atom, Compound):
            self.assume_between(size.atom, 0, MAX_ELEMENTS)

    def assume_equal(self, a: Size, b: Size) -> None:
        difference = self.canonical(a - b)
        # Solve `a - b == 0` for an atom, the youngest if possible, and substitute that from now on.
        for monomial, coefficient in reversed(difference.terms):
            if len(monomial) == 1 and abs(coefficient) == 1:
                solved = {monomial[0]: Size.of(monomial[0]) - difference * coefficient}
                (value,) = solved.values()
                # The solution is of no use if it still mentions the atom.
                if value.substitute(solved) == value:
                    self._equal = {k: v.substitute(solved) for k, v in self._equal.items()} | solved
                    return

    def assume_broadcasts(self, size: Size, target: Size) -> None:
        """Record that `size` is 1 or equals `target`."""
        known = self._stretching.get
        sizes = known(target, frozenset()).union([size], known(size, ()))
        self._stretching = self._stretching | {target: sizes}

    def broadcasts(self, size: Size, target: Size) -> bool:
        return self.equal(size, target) or size in self._stretching.get(target, ())

    def canonical(self, size: Size) -> Size:
        """One spelling for all sizes known to equal `size`."""
        return size.substitute(self._equal) if self._equal else size

    def equal(self, a: Size, b: Size) -> bool:
        return a == b or self.canonical(a - b) == 0

    def different(self, a: Size, b: Size) -> bool:
        gap = a - b
        return self.nonnegative(gap - 1) or self.nonnegative(-gap - 1)

    def clamp(self, size: Size) -> Size:
        """`max(size, 0)`, as simple as the facts allow."""
        if self.nonnegative(size):
            return size
        return ZERO if self.nonnegative(-size) else size.clamped()

    def minimum(self, a: Size, b: Size) -> Size:
        return a - self.clamp(a - b)

    def fits(self, size: Size) -> bool:
        """Whether the size's true value is sure to fit in 64 bits."""
        low, high = self.range(size)
        return low >= INT64_MIN and high <= INT64_MAX

    def range(self, size: Size) -> tuple[int, int]:
        """Numbers that `size` lies between."""
        low = high = 0
        for monomial, coefficient in size.terms:
            least = most = coefficient
            for atom in monomial:
                # A product of two ranges has its extremes at their ends.
                first, last = self._range(atom)
                corners = (least * first, least * last, most * first, most * last)
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    def nonnegative(self, size: Size, depth: int = _PROOF_DEPTH) -> bool:
        """Try to prove `size >= 0`, by replacing the youngest atom with its worst case."""
        if size.constant is not None:
            return size.constant >= 0
        low, high = self.range(size)
        if low >= 0 or size in self._nonnegative:
            return True
        linear = [(m[0], c) for m, c in size.terms if len(m) == 1]
        if high < 0 or not depth or not linear:
            return False
        atom, coefficient = max(linear, key=lambda term: term[0].key)
        rest = Size({m: c for m, c in size.terms if m != (atom,)})
        if isinstance(atom, Clamp):
            # A clamp is the larger of its two cases. Where it is added, a proof for either case is
            # enough. Where it is subtracted, both need one.
            cases = (rest + case * coefficient for case in (ZERO, atom.parts[0]))
            return (any if coefficient > 0 else all)(self.nonnegative(c, depth - 1) for c in cases)
        if isinstance(atom, Quotient):
            top, divisor = atom.parts[0], atom.parts[1].constant
            if divisor is None:
                return False
            # Multiply through by the divisor. Rounding down loses at most `divisor - 1`.
            worst = top - (divisor - 1) if coefficient > 0 else top
            return self.nonnegative(rest * divisor + worst * coefficient + divisor - 1, depth - 1)
        if atom not in self._bounds:
            return False
        least, most = self._bounds[atom]
        return self.nonnegative(
            rest + (most if coefficient < 0 else least) * coefficient, depth - 1
        )

    def _range(self, atom: Atom) -> tuple[int, int]:
        if not isinstance(atom, Compound):
            return self._ranges.get(atom, (INT64_MIN, INT64_MAX))
        low, high = self.range(atom.parts[0])
        if isinstance(atom, Clamp):
            return max(low, 0), max(high, 0)
        if divisor := atom.parts[1].constant:
            return low // divisor, high // divisor
        if low >= 0 and self.range(atom.parts[1])[0] >= 0:
            return 0, high
        # Dividing by an integer never increases the magnitude.
        return -max(-low, high), max(-low, high)
