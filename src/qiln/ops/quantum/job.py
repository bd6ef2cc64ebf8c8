"""A QNode as another machine would run it. `export` traces to these ops, and qiln runs none.

    %p: f64[2] = job<label='coin'> i64(1), i64(100)
      {
        gate<gate='Hadamard', wires=1> i64(0)
        %outcome: bool = collapse i64(0)
        %p: f64[2] = observe<kind='probs', source='wires'> %wires
        yield %p
      }

Unlike a `circuit`, a job draws its own random numbers and gives the results of its measurements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qiln import ir
from qiln.ir import Builder, Effect, Evaluator, Node, Size, Type, Var, frozen, require
from qiln.ops.array import size, ufunc
from qiln.ops.core import Scoped
from qiln.ops.quantum.finals import FinalMeasurement, OfValue, OfWires
from qiln.ops.quantum.instructions import Final, Quantum


@frozen
class Job(Scoped):
    """Gives the region's quantum ops a device. It takes the qubits, and the shots or else 0.

    `wires` has the device's labels as text, unless they are 0, 1, 2, ... `averages` is set if the
    result is the exact average over the outcomes of mid-circuit measurements. `passes` are still to
    be applied, each a name and its arguments.
    """

    name = "job"
    contains = Effect.QUANTUM
    label: str
    wires: tuple[str, ...] = ()
    averages: bool = False
    passes: tuple[tuple[str, ...], ...] = ()

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(
            [o.type for o in node.operands] == [ir.INDEX, ir.INDEX], "it takes qubits and shots"
        )

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        raise ValueError("a job can only be exported")


@frozen
class Collapse(Quantum):
    """Measures a wire in mid-circuit. A second operand is the outcome to postselect."""

    name = "collapse"
    reset: bool = False

    def verify(self, node: Node) -> None:
        require([o.type for o in node.operands] in ([ir.INDEX], [ir.INDEX] * 2), "it takes a wire")
        require(node.result.type == Type(ir.BOOL), "it gives an outcome")


@frozen
class Observe(Final):
    """Gives a final measurement's result in PennyLane's shape. `counts` gives the samples."""

    name = "observe"

    def verify(self, node: Node) -> None:
        super().verify(node)
        require(len(node.results) == 1, "it has one result")


def observe(builder: Builder, final: FinalMeasurement, shots: Size) -> Var:
    """Emit an `observe`. The subject's fields are operands."""
    kind, subject = final.kind, final.subject
    # The type of one shot's sample: a bit for each wire, the value itself, or an eigenvalue.
    dtype, row = subject[0].type if isinstance(subject, OfWires | OfValue) else Type(ir.FLOAT64)
    if kind.is_per_shot:
        type = Type(dtype, (shots, *row))
    elif kind.is_moment:
        type = Type(ir.FLOAT64, row)
    else:
        bits = row[0] if row else ir.ONE
        if bits.constant is not None:
            length = Size.of(1 << bits.constant)
        else:
            length = ir.size_of(
                ufunc(builder, "left_shift", ir.Const(1, ir.INT64), size(builder, bits))
            )
        type = Type(ir.COMPLEX128 if kind.reads_state else ir.FLOAT64, (length,) * kind.axes)
    return builder.emit(Observe(*final.attributes), subject, type)
