"""A QNode as another machine would run it. `export` traces to these, and qiln runs none of them.

%p: f64[2] = job<label='coin'> i64(1), i64(100)
  {
    gate<gate='Hadamard', wires=1> i64(0)
    %outcome: bool = collapse i64(0)
    %p: f64[2] = observe<kind='probs', source='wires'> %wires
    yield %p
  }
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qiln.ir import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    INDEX,
    INT64,
    ONE,
    Builder,
    Const,
    Effect,
    Evaluator,
    Node,
    Operand,
    Size,
    Type,
    Var,
    require,
    size_of,
)
from qiln.ops.array import size, ufunc
from qiln.ops.core import Scoped
from qiln.ops.quantum.instructions import Quantum


@dataclass(frozen=True)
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
        require([o.type for o in node.operands] == [INDEX, INDEX], "it takes qubits and shots")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        raise ValueError("a job can only be exported")


@dataclass(frozen=True)
class Collapse(Quantum):
    """Measures a wire in mid-circuit. A second operand is the outcome to postselect."""

    name = "collapse"
    reset: bool = False

    def verify(self, node: Node) -> None:
        require([o.type for o in node.operands] in ([INDEX], [INDEX] * 2), "it takes a wire")
        require(node.result.type == Type(BOOL), "it gives an outcome")


@dataclass(frozen=True)
class Observe(Quantum):
    """A final measurement. Its `source` says what the operands are.

    "wires": their positions. "paulis": weights and two masks. "matrix": it, and positions.
    "projector": bits, and positions. "value": one that the circuit has computed, or several bits.
    The result has PennyLane's shape, but that of `counts` is the result of `sample`.
    """

    name = "observe"
    kind: str
    source: str

    def verify(self, node: Node) -> None:
        count = {"paulis": 3, "matrix": 2, "projector": 2}.get(self.source, 1)
        require(
            len(node.operands) == count and len(node.results) == 1, "it does not fit its source"
        )


def observe(builder: Builder, kind: str, source: str, data: Sequence[Operand], shots: Size) -> Var:
    first = data[0]
    if kind in ("sample", "counts"):
        row = first.shape if source in ("wires", "value") else ()
        type = Type({"wires": INT64, "value": first.dtype}.get(source, FLOAT64), (shots, *row))
    elif kind in ("expval", "var"):
        type = Type(FLOAT64, first.shape if source == "value" else ())
    else:
        count = (*first.shape, ONE)[0]
        if count.constant is not None:
            length = Size.of(1 << count.constant)
        else:
            length = size_of(ufunc(builder, "left_shift", Const(1, INT64), size(builder, count)))
        shape = (length,) * (1 + (kind == "density_matrix"))
        type = Type(FLOAT64 if kind == "probs" else COMPLEX128, shape)
    return builder.emit(Observe(kind, source), data, type)
