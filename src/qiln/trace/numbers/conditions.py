"""The conditions under which a union holds a member, and which members the branches rule out.

A union's flag `k` is true if its member is number `k` or an earlier one. Testing for a range of
members then takes at most two flags. Python's numbers come first, so "both operands are still
Python's numbers" is one `and`.

Ruling members out is *narrowing*. In `if best is None or row.sum() < best.sum()`, the second
operand runs only where `best` is an array. To see that, each member of the union is assumed in
turn, and the selectors of the enclosing branches are constant-folded. A member that contradicts one
of them cannot occur here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from qiln import ops
from qiln.ir import BOOL, FALSE, TRUE, Const, Node, Operand, Var
from qiln.trace.core import Scope, any_of, current
from qiln.trace.numbers.predicates import all_of, negation

Flags = tuple[Operand, ...]
Guard = Mapping[Flags, int]
"""A condition: the member that each of some unions holds. A union is known by its flags, so unions
with the same flags hold members of the same position.
"""
Assumption = Mapping[Operand, Any]
"""Values of boolean and integer variables."""
_MAX_STEPS = 200
_FOLDS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_equal": operator.le,
    "bitwise_xor": operator.xor,
}


class _TakenArms(list[tuple[Operand, Collection[int], int]]):
    """The facts that one scope adds to those of the scopes around it.

    Each says that a `branch` on a selector would take one of some arms, out of so many in all.
    """


def arm_taken(selector: Operand, value: Any, total: int) -> int:
    """The arm that the `branch` op takes. True is arm 0, and an int out of range the last arm."""
    if selector.dtype == BOOL:
        return int(not value)
    return int(value) if 0 <= value < total else total - 1


def assume_arms(scope: Scope, selector: Operand, arms: Collection[int], total: int) -> None:
    """From here to the end of the scope, the selector picks one of these arms."""
    scope[_TakenArms].append((selector, arms, total))


def assume_value(variable: Operand, value: Any) -> None:
    """From here to the end of the current scope, a flag or a tag has this value."""
    arm = int(not value) if variable.dtype == BOOL else int(value)
    # One more arm follows, since the last arm stands for every value out of range.
    assume_arms(current().scope, variable, [arm], max(2, arm + 2))


class Conditions:
    """All facts about selectors that hold at the current point."""

    def __init__(self) -> None:
        self.taken = [each for scope in current().scope.chain() for each in scope[_TakenArms]]
        self.known: dict[Operand, Any] = {}
        """The selectors whose exact value those facts give."""
        for selector, arms, total in self.taken:
            if len(arms) == 1 and (selector.dtype == BOOL or total - 1 not in arms):
                self.known[selector] = 0 in arms if selector.dtype == BOOL else min(arms)

    def allow(self, assumption: Assumption) -> bool:
        """False only if the assumption is sure to be wrong here."""
        if not self.taken:
            return True
        # Look for a contradiction both ways: from the selectors to the assumed variables, and back.
        given = _Folding(self.known)
        if any(given.value(var) not in (None, value) for var, value in assumption.items()):
            return False
        assumed = _Folding(assumption)
        for selector, arms, total in self.taken:
            value = assumed.value(selector)
            if value is not None and arm_taken(selector, value, total) not in arms:
                return False
        return True


class _Folding:
    """Evaluates flags and tags under an assumption. None stands for an unknown value."""

    def __init__(self, assumption: Assumption) -> None:
        self.values, self.steps = dict(assumption), _MAX_STEPS
        self.definitions = current().definitions

    def value(self, operand: Operand) -> Any:
        if operand.shape or operand.dtype.kind not in "bi":
            return None
        if isinstance(operand, Const):
            return operand.value.item()
        if operand not in self.values:
            node, self.steps = self.definitions.get(operand), self.steps - 1
            self.values[operand] = self.result(node, operand) if node and self.steps > 0 else None
        return self.values[operand]

    def result(self, node: Node, result: Var) -> Any:
        op = node.op
        if isinstance(op, ops.Branch):
            return self.branch(node, node.results.index(result))
        if isinstance(op, ops.Select):
            condition, if_true, if_false = node.operands
            if (picked := self.value(condition)) is not None:
                return self.value(if_true if picked else if_false)
            return _common([self.value(if_true), self.value(if_false)])
        if isinstance(op, ops.View) and len(node.sizes) == 1:
            # A join renumbers a tag through a constant table.
            table = self.definitions.get(node.operands[0])  # type: ignore[arg-type]
            if table and isinstance(table.op, ops.Constant):
                (size,), data = node.sizes, table.op.data
                index = self.value(size.atom) if isinstance(size.atom, Var) else size.constant
                return data[index].item() if index in range(len(data)) else None
        return self.ufunc(op.function, node.operands) if isinstance(op, ops.Ufunc) else None

    def ufunc(self, name: str, operands: Sequence[Operand]) -> Any:
        if name in _FOLDS:
            values = list(map(self.value, operands))
            return None if None in values else _FOLDS[name](*values)
        if operands[0].dtype != BOOL or name not in ("invert", "bitwise_and", "bitwise_or"):
            return None
        values = list(map(self.value, operands))
        if name == "invert":
            return None if values[0] is None else not values[0]
        # One true operand decides an `or`, and one false operand an `and`.
        decisive = name == "bitwise_or"
        return decisive if decisive in values else _common(values)

    def branch(self, node: Node, position: int) -> Any:
        (selector,), yields = node.operands, ops.boundary(node).yielded(position)
        if (picked := self.value(selector)) is not None:
            return self.value(yields[arm_taken(selector, picked, len(yields))])
        # `a and b` yields `a` itself from the arm where that is false.
        pairs = enumerate(yields)
        return _common(
            [k == 0 if y is selector and y.dtype == BOOL else self.value(y) for k, y in pairs]
        )


def _common(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None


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
