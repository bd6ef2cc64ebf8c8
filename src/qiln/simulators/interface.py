"""What a simulator must provide. `quantum/` uses one through these two classes alone.

A QNode is traced to a `circuit` op, which holds its simulator as an attribute. The simulator then
works at two times:

- When the op is lowered, `lower` replaces the gates and the mid-circuit measurements with code that
  gives a queue of the gates that are still to run.
- While the QNode is traced, `run` emits the code that runs that queue, and gives a `State`. The
  final measurements are computed from its methods.

Counts and arrays are traced values, or NumPy's own if they are known. Wires are positions on the
device, and in the number of a basis state the first wire is the highest bit.
"""

from __future__ import annotations

from typing import Any, Protocol

from qiln import ops
from qiln.ir import Operand, Size, Type
from qiln.simulators.gate_queue import GateQueue


class State(Protocol):
    """The state after a circuit. Each method emits code, whose exact results have derivatives."""

    @property
    def operand(self) -> Operand:
        """The state in the IR, from which `Simulator.run` can go on."""

    def amplitudes(self) -> Any:
        """The amplitude of each basis state."""

    def probabilities(self, wires: Any) -> Any:
        """The probability of each basis state of these wires."""

    def density_matrix(self, wires: Any) -> Any:
        """The density matrix of these wires, with the others traced out."""

    def expectations(self, flips: Any, signs: Any) -> Any:
        """The expectation value of each of these Pauli words."""

    def mean_square(self, weights: Any, flips: Any, signs: Any) -> Any:
        """The expectation value of the square of a sum of Pauli words."""

    def draw(self, random: Any, shots: Any) -> Any:
        """For each shot, the number of a basis state of all the wires."""


class Simulator(ops.Simulator):
    """An immutable value. A program's text spells it, so its class needs a `named` name."""

    def most_qubits(self, memory: int) -> int:
        """How many qubits fit in so many bytes."""
        raise NotImplementedError

    def memory(self, qubits: Any) -> Any:
        """The bytes that so many qubits need, as a float for an error's message."""
        raise NotImplementedError

    def state_type(self, qubits: Any) -> Type:
        """The type of a state. Its first size becomes the `circuit` op's first operand."""
        raise NotImplementedError

    def run(self, qubits: Any, size: Size, queue: GateQueue, initial: Operand | None) -> State:
        """The state after the queue's gates, which start from `initial`, or else from |0...0>."""
        raise NotImplementedError
