"""Keeps Python's `d ** 0.5` real where possible, though it is complex if `d` is negative.

Most bases can be proved not to be negative. Otherwise the power is a union with a complex member.
Two uses of such a union start the trace again:

- If it would be split by a branch, so that arrays may become complex, the next proofs may also
  guard on the signs of the inputs.
- If it would be promoted to complex, as a gate's angle or a gradient's output would, a negative
  base becomes a run-time error.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from qiln import ops
from qiln.ir import Const, DType, Node, Operand, Var, size_of
from qiln.trace.core import Retrace, Source, Steps, current

_NEVER_NEGATIVE = ("absolute", "sqrt", "exp", "exp2", "hypot", "cosh")
_KEEP_SIGN = ("add", "multiply", "divide", "ratio", "minimum")
"""The ufuncs whose result is not negative if no operand is."""
_MAX_STEPS = 100


class _PowerPlan:
    """What earlier attempts have learnt about powers that may be complex."""

    has_unproved_base = guards_signs = stays_real = False


def may_be_complex() -> bool:
    """Notes a base that may be negative. Tells whether that gives a complex, and not an error."""
    plan = current().plan[_PowerPlan]
    plan.has_unproved_base = True
    return not plan.stays_real


def avoid_complex(dtypes: Collection[DType], promotes: bool) -> None:
    """A union of these dtypes is about to be promoted, or else to be split by a branch."""
    plan = current().plan[_PowerPlan]
    is_planned = plan.stays_real if promotes else plan.guards_signs
    if plan.has_unproved_base and not is_planned and len({d.kind == "c" for d in dtypes}) > 1:
        plan.stays_real |= promotes
        plan.guards_signs |= not promotes
        raise Retrace


def never_negative(operand: Operand) -> bool:
    """Whether a proof was found that the value is not below zero. A NaN is not."""
    proof = _Proof()
    if not proof.holds(operand):
        return False
    for source in proof.guarded:
        proof.trace[Steps].guard(source, _is_not_negative)
    return True


def _is_not_negative(number: Any) -> bool:
    return not number < 0


class _Proof:
    """Follows a value's definitions backwards, for a limited number of steps."""

    def __init__(self) -> None:
        self.trace = current()
        self.assumed: set[Operand] = set()
        """The carries of loops. Each is proved by induction."""
        self.steps = _MAX_STEPS
        self.guarded: list[Source] = []
        """The inputs that the proof takes to stay as they are now, not negative."""

    def guards(self, operand: Operand) -> bool:
        """Whether it is a scalar input whose sign a guard may fix."""
        trace = self.trace
        if not trace.plan[_PowerPlan].guards_signs or trace.options.standalone or operand.shape:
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
            is_square = op.function == "multiply" and len(set(operands)) == 1
            if is_square or op.function in _NEVER_NEGATIVE:
                return True
            if op.function == "power":
                is_even = isinstance(operands[1], Const) and operands[1].value % 2 == 0
                return is_even or self.holds(operands[0])
            if op.function == "maximum":
                return any(map(self.holds, operands))
            return op.function in _KEEP_SIGN and all(map(self.holds, operands))
        if isinstance(op, ops.Select):
            return all(map(self.holds, operands[1:]))
        if isinstance(op, ops.Branch):
            return all(map(self.holds, ops.boundary(node).yielded(k)))
        if isinstance(op, ops.Loop):
            before, carry = set(self.assumed), ops.boundary(node).carries[k]
            self.assumed.add(carry.param)
            proved = self.holds(carry.initial) and self.holds(carry.yielded)
            self.assumed = before
            return proved
        passes_on = isinstance(op, ops.Convert | ops.View | ops.Copy | ops.Reduce)
        return passes_on and operands[0].dtype.kind != "c" and self.holds(operands[0])
