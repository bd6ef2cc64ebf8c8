"""What the truth of a boolean says about integers, in disjunctive normal form.

`0 <= i and i != n` is true in two cases: `{i, n - i - 1}` and `{i, i - n - 1}`, where no size in a
set is negative. A test that is not one of 64-bit integers stays in its case as an *opaque* value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from qiln import ops
from qiln.ir import BOOL, INT64, Const, Node, Operand, Size, Var

MAX_CASES = 4
_MAX_DEPTH = 12
_SLACKS = {"less": (-1, 1), "less_equal": (-1, 0), "greater": (1, 1), "greater_equal": (1, 0)}
"""The comparison of `a` with `b` holds if `sign*(a - b) - margin` is not negative."""


class Case(NamedTuple):
    """A conjunction. The default is always true."""

    facts: tuple[Size, ...] = ()
    opaque: tuple[tuple[Var, bool], ...] = ()
    arms: tuple[tuple[Node, int], ...] = ()
    """The branches that have run, each with the number of its arm."""
    truths: frozenset[tuple[Var, bool]] = frozenset()
    """All booleans that the case has met, which shows some contradictions at once."""


def both(first: Sequence[Case], second: Sequence[Case]) -> list[Case]:
    """The cases in which one of `first` and one of `second` hold."""
    return [
        Case(a.facts + b.facts, a.opaque + b.opaque, a.arms + b.arms, a.truths | b.truths)
        for a in first
        for b in second
        if not any((value, not truth) in a.truths for value, truth in b.truths)
    ]


class Conditions:
    """`formula` gives each integer as a size."""

    def __init__(
        self, definitions: Mapping[Operand, Node], formula: Callable[[Operand], Size]
    ) -> None:
        self.definitions, self.formula = definitions, formula
        self._known: dict[tuple[Var, bool], list[Case]] = {}
        self._depth = 0

    def cases(self, condition: Operand, truth: bool) -> list[Case]:
        """The condition has this truth just if one of the cases holds."""
        if isinstance(condition, Const):
            return [Case()] if bool(condition.value) == truth else []
        if (key := (condition, truth)) not in self._known:
            node, found = self.definitions.get(condition), None
            if node is not None and self._depth < _MAX_DEPTH:
                self._depth += 1
                found = self._of(node, condition, truth)
                self._depth -= 1
            if found is None or len(found) > MAX_CASES:
                found = [Case(opaque=(key,))]
            self._known[key] = both(found, [Case(truths=frozenset([key]))])
        return self._known[key]

    def _of(self, node: Node, condition: Var, truth: bool) -> list[Case] | None:
        op, operands = node.op, node.operands
        if isinstance(op, ops.Branch) and operands[0].dtype == BOOL:
            found = []
            for k, value in enumerate(ops.boundary(node).yielded(node.results.index(condition))):
                taken = both(self.cases(operands[0], k == 0), [Case(arms=((node, k),))])
                found += both(taken, self.cases(value, truth))
            return found
        if not isinstance(op, ops.Ufunc):
            return None
        if operands[0].dtype == INT64 and len(operands) == 2:
            gap = self.formula(operands[0]) - self.formula(operands[1])
            return _comparison(op.function, gap, truth)
        if op.function == "invert":
            return self.cases(operands[0], not truth)
        if op.function in ("bitwise_and", "bitwise_or"):
            if (op.function == "bitwise_and") == truth:
                return both(*(self.cases(operand, truth) for operand in operands))
            found = []
            for operand in reversed(operands):
                found += self.cases(operand, truth)
                if not all(case.facts for case in found):
                    return None  # Where one case says nothing of integers, neither do all.
            return found
        return None


def _comparison(function: str, gap: Size, truth: bool) -> list[Case] | None:
    if function in _SLACKS:
        sign, margin = _SLACKS[function]
        slack = gap * sign - margin
        return [Case((slack if truth else -slack - 1,))]
    if function not in ("equal", "not_equal"):
        return None
    if (function == "equal") == truth:
        return [Case((gap, -gap))]
    return [Case((gap - 1,)), Case((-gap - 1,))]
