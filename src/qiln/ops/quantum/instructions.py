"""The ops of a quantum function. They act on the circuit around them, in order.

    %rows: ... = circuit<label='bell'> i64(4)
      {
        gate<gate='Hadamard', wires=1> i64(0)
        %outcome: bool, %p: f64 = measure i64(0), %uniform
        ...
        %rows: ... = queue
        yield %rows, ...
      }

`ops/quantum/queueing.py` lowers the circuit to arrays that hold a row for each step of a gate.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qiln.ir import BOOL, FLOAT64, INDEX, INT64, Effect, Evaluator, Node, Op, Operand, Type, require
from qiln.ops.core import Scoped
from qiln.ops.quantum.gates import GATES


@dataclass(frozen=True)
class Quantum(Op):
    """An op that means something only inside a `circuit`."""

    effects = Effect.QUANTUM

    def shareable(self, node: Node) -> bool:
        return False

    def belongs(self, around: Sequence[Op]) -> bool:
        return any(op.contains for op in around)

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        raise ValueError(f"{self.name} is outside any circuit")


class Parts(NamedTuple):
    params: Sequence[Operand]
    wires: Sequence[Operand]
    controls: Sequence[Operand]
    values: Sequence[Operand]


def _verify_wires(operands: Sequence[Operand], values: Sequence[Operand] = ()) -> None:
    require(all(o.dtype == INT64 and len(o.shape) < 2 for o in operands), "wires are i64")
    require(all(value.dtype == BOOL for value in values), "control values are boolean")


@dataclass(frozen=True)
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
        return {k: v for k, v in super().attributes().items() if v or k == "wires"}

    @property
    def has_masks(self) -> bool:
        return self.gate == "PauliRot" and self.word is None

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
        require(all(p.shape or p.dtype == FLOAT64 for p in params), "angles are f64")
        _verify_wires([*wires, *controls], values)


@dataclass(frozen=True)
class Measure(Quantum):
    """Measures a wire, and gives the outcome and its probability.

    The outcome is 1 if the second operand is less than the probability of 1. An impossible outcome
    gives way to the other. With `reset`, the wire is then set to 0.
    """

    name = "measure"
    reset: bool = False

    def verify(self, node: Node) -> None:
        require(
            [o.type for o in node.operands] == [INDEX, Type(FLOAT64)],
            "it takes a wire and a number",
        )
        require([r.type for r in node.results] == [Type(BOOL), Type(FLOAT64)], "wrong results")


@dataclass(frozen=True)
class Request(Quantum):
    """Says that the code after the circuit takes this final measurement, and itself does nothing.

    The operands are those of `observe`.
    """

    name = "request"
    kind: str
    source: str

    def verify(self, node: Node) -> None:
        count = {"paulis": 3, "matrix": 2, "projector": 2}.get(self.source, 1)
        require(len(node.operands) == count, "the operands do not fit the source")


@dataclass(frozen=True)
class Queue(Quantum):
    """The gates that are still to run: rows, angles, matrices and lists, with their three lengths.

    After measurements there is one more result, the state that they left.
    """

    name = "queue"

    def verify(self, node: Node) -> None:
        require(not node.operands and len(node.results) in (7, 8), "it gives the queue's parts")


@dataclass(frozen=True)
class Modified(Scoped):
    """The region's gates, inverted or controlled. It takes controls, and then their values."""

    name = "modified"
    inverse: bool = False

    def verify(self, node: Node) -> None:
        super().verify(node)
        half = len(node.operands) // 2
        _verify_wires(node.operands[:half], node.operands[half:])
