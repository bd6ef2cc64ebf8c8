"""What the branches around the current point say about a union's tag.

In `if best is None or row.sum() < best.sum()`, the second operand runs only where `best` is an
array. To see that, each member of the union is assumed in turn, and the selectors of the enclosing
branches are constant-folded. A member that contradicts one of them is dead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from qiln import ops
from qiln.ir import BOOL, Const, Node, Operand, Size, Var
from qiln.trace.core import Scope, current

Assumption = Mapping[Operand, Any]
"""Values of boolean and integer variables."""
_MAX_STEPS = 200
_FOLDS: dict[str, Callable[..., Any]] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less_equal": operator.le,
    "bitwise_xor": operator.xor,
}


@dataclass(frozen=True)
class _Taken:
    """A `branch` on this selector, with `count` arms, would take one of `arms`."""

    selector: Operand
    arms: Collection[int]
    count: int

    def admits(self, value: Any) -> bool:
        return value is None or _arm(self.selector, value, self.count) in self.arms


_taken: WeakKeyDictionary[Scope, list[_Taken]] = WeakKeyDictionary()


def _arm(selector: Operand, value: Any, count: int) -> int:
    if selector.dtype == BOOL:
        return int(not value)
    return int(value) if 0 <= value < count else count - 1


def assume_arms(scope: Scope, selector: Operand, arms: Collection[int], count: int) -> None:
    """From here to the end of the scope, the selector picks one of these arms."""
    _taken.setdefault(scope, []).append(_Taken(selector, arms, count))


def assume_value(variable: Operand, value: Any) -> None:
    """The same for the value of a flag or a tag, in the current scope."""
    arm = int(not value) if variable.dtype == BOOL else int(value)
    assume_arms(current().scope, variable, [arm], max(2, arm + 2))


class Conditions:
    """Those that hold at the current point."""

    def __init__(self) -> None:
        self.taken = [each for scope in current().scope.chain() for each in _taken.get(scope, ())]
        self.known: dict[Operand, Any] = {}
        for selector, arms, count in map(
            operator.attrgetter("selector", "arms", "count"), self.taken
        ):
            if len(arms) == 1 and (selector.dtype == BOOL or count - 1 not in arms):
                self.known[selector] = 0 in arms if selector.dtype == BOOL else min(arms)

    def allow(self, assumption: Assumption) -> bool:
        """False only if the assumption is sure to be wrong here."""
        if not self.taken:
            return True
        given = _Folding(self.known)
        if any(given.value(var) not in (None, value) for var, value in assumption.items()):
            return False
        assumed = _Folding(assumption)
        return all(each.admits(assumed.value(each.selector)) for each in self.taken)


class _Folding:
    """Evaluates flags and tags under an assumption. None stands for an unknown value."""

    def __init__(self, assumption: Assumption, steps: int = _MAX_STEPS) -> None:
        self.values, self.steps = dict(assumption), steps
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

    def size(self, size: Size) -> Any:
        return self.value(size.atom) if isinstance(size.atom, Var) else size.constant

    def result(self, node: Node, result: Var) -> Any:
        op = node.op
        if isinstance(op, ops.Branch):
            return self.branch(node, node.results.index(result))
        if isinstance(op, ops.Select):
            picked = self.value(node.operands[0])
            cases = node.operands[1:] if picked is None else [node.operands[1 if picked else 2]]
            return _agreed(list(map(self.value, cases)))
        if isinstance(op, ops.View) and len(node.sizes) == 1:
            table = self.definitions.get(node.operands[0])  # type: ignore[arg-type]
            if table and isinstance(table.op, ops.Constant):
                index, data = self.size(node.sizes[0]), table.op.data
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
        decisive = name == "bitwise_or"
        return decisive if decisive in values else _agreed(values)

    def branch(self, node: Node, position: int) -> Any:
        (selector,), yields = node.operands, [region.results[position] for region in node.regions]
        if (picked := self.value(selector)) is not None:
            return self.value(yields[_arm(selector, picked, len(yields))])
        # `a and b` yields `a` itself from the arm where that is false.
        return _agreed([k == 0 if y is selector and y.dtype == BOOL else self.value(y)
                        for k, y in enumerate(yields)])  # fmt: skip


def _agreed(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None
