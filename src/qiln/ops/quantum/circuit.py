"""A QNode as qiln runs it: a region of gates, which a simulator lowers to ordinary ops.

    %steps, ..., %lists = circuit<label='coin', simulator=Simulator(...)> i64(2), i64(1), i64(0)
      {
        gate<gate='Hadamard', wires=1> i64(0)
        request<kind='probs', source='wires'> %wires
        %steps, ..., %lists = queue
        yield %steps, ..., %lists
      }

The code after the circuit hands the queue to the simulator's routines, and computes the final
measurements from the state that they give.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from qiln import ir
from qiln.ir import Builder, Const, Effect, Evaluator, Node, Operand, Region, frozen, require
from qiln.ops.array import define, zeros
from qiln.ops.core import Composite, Differentiable, Scoped, in_order
from qiln.ops.quantum.instructions import Measure, Modified, Quantum


class Simulator:
    """The part of a simulator that the IR needs. `simulators/interface.py` has the rest."""

    def lower(self, builder: Builder, size: Operand, body: Region) -> None:
        """Emit a circuit's nodes, with ordinary ops and routines in place of the quantum ones."""
        raise NotImplementedError


@frozen
class Circuit(Scoped, Composite):
    """Gives the region's quantum ops a state of their own.

    It takes the size of that state, and for an export's sake the qubits and the shots or else 0.
    Without a `simulator` the ops do nothing, and measure 0. The other attributes are a `job`'s.
    """

    name = "circuit"
    contains = Effect.QUANTUM
    label: str
    simulator: Simulator | None
    wires: tuple[str, ...] = ()
    averages: bool = False
    passes: tuple[tuple[str, ...], ...] = ()

    def attributes(self) -> dict[str, Any]:
        return {k: v for k, v in super().attributes().items() if v or k in ("label", "simulator")}

    def verify(self, node: Node) -> None:
        super().verify(node)
        require([o.type for o in node.operands] == [ir.INDEX] * 3, "it takes three numbers")

    def evaluate(self, cx: Evaluator, node: Node, *values: Any) -> Sequence[Any]:
        builder = Builder()
        results = self.lower(builder, node)
        return cx.run(builder.block.region((), results), [])

    def lower(self, builder: Builder, node: Node) -> Sequence[Operand]:
        body = ir.Cloning().region(node.body)
        if self.simulator is None:
            _emit_without_gates(builder, body)
        else:
            self.simulator.lower(builder, node.operands[0], body)
        return body.results


def _emit_without_gates(builder: Builder, region: Region) -> None:
    for node in region.nodes:
        builder.location, op = node.location, node.op
        if isinstance(op, Measure):
            define(builder, node.results[0], ir.FALSE)
            define(builder, node.results[1], Const(1, ir.FLOAT64))
        elif isinstance(op, Modified):
            _emit_without_gates(builder, node.body)
            op.define_results(builder, node)
        elif isinstance(op, Quantum):
            # Of these only `queue` has results, and lengths of 0 make its arrays empty.
            for result in node.results:
                define(builder, result, zeros(builder, *result.type))
        elif Effect.QUANTUM in node.effects:
            regions = []
            for inner in node.regions:
                with builder.inside() as block:
                    _emit_without_gates(builder, inner)
                    regions.append(block.region(inner.params, inner.results))
            builder.keep(in_order(node).replace(regions=regions))
        else:
            builder.keep(node)


@frozen
class Queue(Quantum):
    """Gives the gates that are still to run, in the form of `simulators/gate_queue.py`.

    Three lengths come first, and then four arrays. After mid-circuit measurements there is one
    more result, the state that they left.
    """

    name = "queue"

    def verify(self, node: Node) -> None:
        require(not node.operands and len(node.results) in (7, 8), "it gives the queue's parts")


@frozen
class Routine(Differentiable):
    """A call into a simulator, as the passes see it.

    It needs its operands in C order. The first `in_place` of them become its first results.
    """

    in_place: ClassVar[int] = 0

    def shareable(self, node: Node) -> bool:
        return not self.in_place

    def queued_rows(self, node: Node) -> Sequence[Operand]:
        """The rows of the queue that it runs forwards, if it does."""
        return ()

    def angle_cotangents(self, node: Node) -> Sequence[Operand]:
        """The result that has a derivative for each row of a queue, if there is one."""
        return ()
