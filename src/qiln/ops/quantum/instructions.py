"""The ops of a quantum function that simulation and export share.

They stand in the region of a `circuit` or a `job`, and their `QUANTUM` effect keeps them in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from qiln import ir
from qiln.ir import Builder, Failure, Node, Op, Operand, Size, Type, frozen, require
from qiln.ops.array import define, view
from qiln.ops.core import Scoped
from qiln.ops.quantum.finals import SUBJECTS, FinalKind, FinalMeasurement
from qiln.ops.quantum.gates import GATES, MATRIX_STEPS

T = TypeVar("T")
OVERLAP = Failure(ValueError, "wire {0} is a control, and is also used by the controlled gates")
NOT_FIRST = Failure(ValueError, "StatePrep must come before any other gate on wire {0}")


@frozen
class Quantum(Op):
    """An op that means something only inside a `circuit` or a `job`."""

    effects = ir.Effect.QUANTUM
    unique = True

    def belongs(self, around: Sequence[Op]) -> bool:
        return any(op.contains for op in around)

    def evaluate(self, cx: ir.Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        raise ValueError(f"{self.name} is outside any circuit")


class Parts(NamedTuple):
    """A gate's operands. It acts where each of the `controls` holds its one of the `values`."""

    params: Sequence[Operand]
    wires: Sequence[Operand]
    controls: Sequence[Operand]
    values: Sequence[Operand]


def unpacked(builder: Builder, operands: Sequence[Operand]) -> list[Operand]:
    """Wires or control values as scalars. Each vector among them must have a constant length."""
    found: list[Operand] = []
    for operand in operands:
        if operand.shape:
            places = range(operand.shape[0].constant or 0)
            found += [view(builder, operand, (Size.of(k),)) for k in places]
        else:
            found.append(operand)
    return found


def run_time_length(operands: Sequence[Operand]) -> Size | None:
    """The first size of any of the operands that is not a constant."""
    return next((size for o in operands for size in o.shape if size.constant is None), None)


def _verify_wires(operands: Sequence[Operand], values: Sequence[Operand] = ()) -> None:
    require(all(o.dtype == ir.INT64 and len(o.shape) < 2 for o in operands), "wires are i64")
    require(all(value.dtype == ir.BOOL for value in values), "control values are boolean")


@frozen
class Gate(Quantum):
    """A row of `GATES`, on its parameters, wires, controls and control values.

    One operand may be a vector of wires. A `PauliRot` has a `word`, or else two masks for wires.
    """

    name = "gate"
    gate: str
    wires: int
    controls: int = 0
    inverse: bool = False
    word: str | None = None

    def attributes(self) -> dict[str, Any]:
        # The text leaves out the attributes that have their defaults.
        return {k: v for k, v in super().attributes().items() if v or k == "wires"}

    @property
    def has_masks(self) -> bool:
        return self.gate == "PauliRot" and self.word is None

    @property
    def has_matrix(self) -> bool:
        return any(step.core in MATRIX_STEPS for step in GATES[self.gate].steps)

    def parts(self, node: Node) -> Parts:
        first = len(GATES[self.gate].params)
        second, third = first + self.wires, first + self.wires + self.controls
        operands = node.operands
        return Parts(
            operands[:first], operands[first:second], operands[second:third], operands[third:]
        )

    def verify(self, node: Node) -> None:
        require(self.gate in GATES and not node.results, "it names a gate and gives nothing")
        params, wires, controls, values = self.parts(node)
        require(GATES[self.gate].wires in (None, len(wires)), "the number of wires is wrong")
        require(len(controls) == len(values) == self.controls, "each control has a value")
        require(all(p.shape or p.dtype == ir.FLOAT64 for p in params), "angles are f64")
        _verify_wires([*wires, *controls], values)


@frozen
class Measure(Quantum):
    """Measures a wire, and gives the outcome and its probability.

    The outcome is 1 if the second operand is less than the probability of 1. An impossible outcome
    gives way to the other. With `reset`, the wire is then set to 0.
    """

    name = "measure"
    reset: bool = False

    def verify(self, node: Node) -> None:
        require(
            [o.type for o in node.operands] == [ir.INDEX, Type(ir.FLOAT64)],
            "it takes a wire and a number",
        )
        require(
            [r.type for r in node.results] == [Type(ir.BOOL), Type(ir.FLOAT64)], "wrong results"
        )


@frozen
class Final(Quantum):
    """A final measurement. `finals.py` lists the kinds, and the operands of each source."""

    kind: str
    source: str

    def verify(self, node: Node) -> None:
        subject = SUBJECTS.get(self.source)
        require(
            subject and len(node.operands) == len(subject._fields), "it does not fit its source"
        )
        require(self.kind in FinalKind.__members__, "it names a kind of measurement")


def final_of(node: Node, values: Sequence[Any] | None = None) -> FinalMeasurement:
    """What the node of a `Final` measures, in terms of its operands or else of these values."""
    assert isinstance(node.op, Final)
    subject = SUBJECTS[node.op.source](*(node.operands if values is None else values))
    return FinalMeasurement(FinalKind[node.op.kind], subject)


@frozen
class Request(Final):
    """Records that the code after the circuit takes this final measurement. It does nothing."""

    name = "request"


@frozen
class Modified(Scoped):
    """The region's gates, inverted or controlled. It takes controls, and then their values."""

    name = "modified"
    inverse: bool = False

    @staticmethod
    def controls(operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """The control wires and their values, among the node's operands or what stands for them."""
        half = len(operands) // 2
        return operands[:half], operands[half:]

    @staticmethod
    def define_results(builder: Builder, node: Node) -> None:
        """Give the node's results their values, once its region has been emitted in its place."""
        for result, value in zip(node.results, node.body.results, strict=True):
            define(builder, result, value)

    def verify(self, node: Node) -> None:
        super().verify(node)
        _verify_wires(*self.controls(node.operands))
