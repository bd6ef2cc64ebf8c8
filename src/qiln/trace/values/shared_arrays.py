"""Arrays whose memory Python can see.

Such an array has no SSA value. It lives in a backing `ndarray`, and each read is a `load` from
that and each write a `store`. Aliases and Python's own writes then need no analysis.
"""

from __future__ import annotations

from typing import Any

from qiln import ops
from qiln.ir import BOOL, FALSE, Node, Operand, Shape, Size, Type, Var
from qiln.trace.core import Provenance, Scalar, Scope, current
from qiln.trace.values.journal import Finals, Variable
from qiln.trace.values.python_access import Python

INPUTS = "the arrays from outside"
"""The key in `Plan.in_python` that makes the inputs shared. They may overlap, so it covers all."""
_NO_DERIVATIVE = (
    "a derivative would pass through an array that Python can see. Give Python a copy of it"
)


class Memory:
    """Tells whether anything may have written to a shared array between two points.

    The *epoch* is an SSA value that each possible write replaces. Loops and branches join it like
    any variable, so two loads with the same epoch give the same elements.
    """

    def __init__(self) -> None:
        self._epoch = Variable("epoch", False)
        self.is_used = False

    def clobber(self) -> None:
        """Notes that any shared array may have been written."""
        if self.is_used:
            ops.define(current(), var := Var(Type(BOOL)), FALSE)
            self._epoch.assign(Scalar(var, weak=True))

    def epoch(self) -> Any:
        # A join reads in the arms of a branch after their writes have been undone.
        value = current().scope[Finals].get(self._epoch, self._epoch.value)
        return value.read() if isinstance(value, Scalar) else None


class SharedArray:
    """`operand` refers to the backing ndarray. Unless it is `strided`, that is in C order."""

    def __init__(self, operand: Var, type: Type, strided: bool) -> None:
        self.operand, self.type, self.strided = operand, type, strided
        self.is_input = False
        self.scope = current().scope
        self._loaded: dict[tuple[Scope, Any], Operand] = {}

    def load(self) -> Operand:
        trace = current()
        scope, epoch = trace.scope, trace[Memory].epoch()
        token = trace[Python].token.value
        # Python may have copied a differentiated value into the array, where its tangent is lost.
        if trace.derivatives.order and isinstance(token, Scalar) and self._may_hold_results():
            forbid(token.read(), _NO_DERIVATIVE)
        # Hoist the load out of each loop and branch that began in the same epoch.
        while scope is not self.scope and (
            epoch is None or trace[Provenance].is_older(Size.of(epoch), scope)
        ):
            assert scope.parent is not None
            scope = scope.parent
        if (scope, epoch) not in self._loaded:
            with trace.at(scope):
                self._loaded[scope, epoch] = ops.load(trace, self.operand, self.type, self.strided)
        return self._loaded[scope, epoch]

    def _may_hold_results(self) -> bool:
        """Whether Python's code so far may have put a value that it was given into this array."""
        return not self.is_input or current()[Python].may_write_arrays()

    def store(self, position: Shape, value: Operand) -> None:
        trace = current()
        if trace.derivatives.order:
            forbid(value, _NO_DERIVATIVE)
        ops.store(trace, self.operand, position, value, self.strided)
        trace[Memory].clobber()


def forbid(value: Operand, reason: str) -> None:
    """Makes it an error to differentiate the value."""
    trace = current()
    trace.add(Node(ops.Forbidden(reason), [value], (), location=trace.location))
