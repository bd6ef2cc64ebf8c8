"""Python's `d ** 0.5` is complex if `d` is negative. It seldom is, and should then cost nothing.

Most bases can be proved not to be negative. Otherwise the power is a union with a complex member.
If that member would make arrays complex, the trace starts again, and its proofs may then guard on
the signs of the inputs. If it would make complex what needs one type, such as a gate's angle or a
gradient's output, the trace starts again with an error for negative bases.
"""

from __future__ import annotations

from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from qiln import ops
from qiln.ir import Const, DType, Node, Operand, Var, size_of
from qiln.trace.core import Retrace, Source, Steps, current

_ALWAYS = ("absolute", "sqrt", "exp", "exp2", "hypot", "cosh")
_IF_ALL = ("add", "multiply", "divide", "ratio", "minimum")
_MAX_STEPS = 100


class _Powers(Enum):
    """What earlier attempts have learnt about powers that may be complex."""

    MADE = auto()
    GUARDED = auto()
    REAL = auto()


class _PowerPlan(set[_Powers]):
    pass


def may_be_complex() -> bool:
    """Tells whether a power that is complex should give that value, and not an error."""
    notes = current().plan[_PowerPlan]
    notes.add(_Powers.MADE)
    return _Powers.REAL not in notes


def avoid_complex(dtypes: Collection[DType], promotes: bool) -> None:
    """A union of these dtypes is about to be promoted, or else to be split by a branch."""
    notes, note = current().plan[_PowerPlan], _Powers.REAL if promotes else _Powers.GUARDED
    if _Powers.MADE in notes and note not in notes and len({d.kind == "c" for d in dtypes}) > 1:
        notes.add(note)
        raise Retrace


def never_negative(operand: Operand) -> bool:
    """A NaN counts as not negative. False means only that no proof was found."""
    proof = _Proof()
    if not proof.holds(operand):
        return False
    for source in proof.guarded:
        proof.trace[Steps].guard(source, _is_not_negative)
    return True


def _is_not_negative(number: Any) -> bool:
    return not number < 0


class _Proof:
    def __init__(self) -> None:
        self.trace = current()
        self.assumed: set[Operand] = set()
        """The carries of loops. Each is proved by induction."""
        self.steps = _MAX_STEPS
        self.guarded: list[Source] = []
        """The inputs that the proof takes to stay as they are now, not negative."""

    def guards(self, operand: Operand) -> bool:
        trace = self.trace
        if (
            _Powers.GUARDED not in trace.plan[_PowerPlan]
            or trace.options.standalone
            or operand.shape
        ):
            return False
        inputs = (each.source for each in trace[Steps].parameters if each.var is operand)
        found = [source for source in inputs if _is_not_negative(source.value)]
        self.guarded += found
        return bool(found)

    def holds(self, operand: Operand) -> bool:
        if isinstance(operand, Const):
            return not operand.value < 0
        if operand in self.assumed or operand.dtype.kind in "bu" or self.guards(operand):
            return True
        if operand.dtype.kind == "i":
            return not operand.shape and self.trace.facts.nonnegative(size_of(operand))
        node, self.steps = self.trace.definitions.get(operand), self.steps - 1
        return node is not None and self.steps > 0 and self.follows(node, operand)

    def follows(self, node: Node, result: Var) -> bool:
        op, operands, k = node.op, node.operands, node.results.index(result)
        if isinstance(op, ops.Ufunc):
            if op.function in _ALWAYS or (op.function == "multiply" and len(set(operands)) == 1):
                return True
            if op.function == "power":
                is_even = isinstance(operands[1], Const) and operands[1].value % 2 == 0
                return is_even or self.holds(operands[0])
            if op.function == "maximum":
                return any(map(self.holds, operands))
            return op.function in _IF_ALL and all(map(self.holds, operands))
        if isinstance(op, ops.Select):
            return all(map(self.holds, operands[1:]))
        if isinstance(op, ops.Branch):
            return all(self.holds(region.results[k]) for region in node.regions)
        if isinstance(op, ops.Loop):
            before, (body,) = set(self.assumed), node.regions
            self.assumed.add(body.params[k + 1])
            proved = self.holds(operands[k]) and self.holds(body.results[k])
            self.assumed = before
            return proved
        passes_on = isinstance(op, ops.Convert | ops.View | ops.Copy | ops.Reduce)
        return passes_on and operands[0].dtype.kind != "c" and self.holds(operands[0])
