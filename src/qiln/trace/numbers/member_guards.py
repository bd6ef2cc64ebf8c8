"""The conditions under which unions of numbers hold given members.

A union's flag `k` says that its member is number `k` or an earlier one. A range of members then
takes at most two flags to test, and "both operands are still Python's numbers" is one `and`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qiln import ops
from qiln.ir import FALSE, TRUE, Const, Operand
from qiln.trace.core import any_of, current

Flags = tuple[Operand, ...]
Guard = Mapping[Flags, int]
"""The member that each of some unions holds. Unions with the same flags change together."""


def negated(flag: Operand) -> Operand:
    if isinstance(flag, Const):
        return FALSE if flag.value else TRUE
    return ops.ufunc(current(), "invert", flag)


def assumption(guard: Guard) -> dict[Operand, bool] | None:
    """The value that the guard gives each flag. None if it contradicts itself."""
    values: dict[Operand, bool] = {TRUE: True, FALSE: False}
    for flags, member in guard.items():
        for k, flag in enumerate(flags):
            if values.setdefault(flag, member <= k) != (member <= k):
                return None
    return values


def _within(ranges: Mapping[Flags, tuple[int, int]]) -> Operand:
    tests = [flags[high] for flags, (_, high) in ranges.items() if high < len(flags)]
    tests += [negated(flags[low - 1]) for flags, (low, _) in ranges.items() if low]
    total: Operand = TRUE
    for test in dict.fromkeys(test for test in tests if test != TRUE):
        total = test if total == TRUE else ops.ufunc(current(), "bitwise_and", total, test)
    return total


def holds(guard: Guard) -> Operand:
    return _within({flags: (member, member) for flags, member in guard.items()})


def any_holds(guards: Sequence[Guard], others: Sequence[Guard]) -> Operand:
    """Whether one of `guards` holds, given that else one of `others` does."""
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
