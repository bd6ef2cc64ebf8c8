"""The conditions under which unions of numbers hold given members.

A union's flag `k` is true if its member is number `k` or an earlier one. Testing for a range of
members then takes at most two flags. Python's numbers come first, so "both operands are still
Python's numbers" is one `and`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qiln.ir import FALSE, TRUE, Operand
from qiln.trace.core import any_of, current
from qiln.trace.numbers.predicates import all_of, negation

Flags = tuple[Operand, ...]
Guard = Mapping[Flags, int]
"""A condition: the member that each of some unions holds. A union is known by its flags, so unions
with the same flags hold members of the same position.
"""


def assumption(guard: Guard) -> dict[Operand, bool] | None:
    """The value that the guard gives each flag, or None if the guard contradicts itself."""
    values: dict[Operand, bool] = {TRUE: True, FALSE: False}
    for flags, member in guard.items():
        for k, flag in enumerate(flags):
            if values.setdefault(flag, member <= k) != (member <= k):
                return None
    return values


def _within(ranges: Mapping[Flags, tuple[int, int]]) -> Operand:
    """Whether each union's member lies in its range, both ends included."""
    tests = [flags[high] for flags, (_, high) in ranges.items() if high < len(flags)]
    tests += [negation(flags[low - 1]) for flags, (low, _) in ranges.items() if low]
    return all_of(list(dict.fromkeys(tests)))


def holds(guard: Guard) -> Operand:
    return _within({flags: (member, member) for flags, member in guard.items()})


def any_holds(guards: Sequence[Guard], others: Sequence[Guard]) -> Operand:
    """Whether one of `guards` holds. Exactly one of `guards` and `others` together does."""
    # If the smallest ranges that contain all of `guards` exclude all `others`, one test will do.
    hull = {
        flags: (min(guard[flags] for guard in guards), max(guard[flags] for guard in guards))
        for flags in guards[0]
        if all(flags in guard for guard in guards)
    }

    def is_apart(other: Guard) -> bool:
        return any(not low <= other.get(flags, low) <= high for flags, (low, high) in hull.items())

    if all(map(is_apart, others)):
        return _within(hull)
    return any_of(current(), list(map(holds, guards)))
