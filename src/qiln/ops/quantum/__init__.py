"""The ops of circuits."""

from qiln.ops.quantum import gates
from qiln.ops.quantum.gates import (
    ALIASES,
    CODES,
    CONTROLLED,
    CORES,
    DENSE,
    FREQUENCIES,
    GATES,
    INVERSE,
    LIST_SHIFT,
    MAX_QUBITS,
    PAULI,
    ROW_WORDS,
    Step,
    letters_of,
    shown_name,
)
from qiln.ops.quantum.grouping import grouped
from qiln.ops.quantum.instructions import Gate, Measure, Modified, Parts, Quantum, Queue, Request
from qiln.ops.quantum.job import Collapse, Job, Observe, observe
from qiln.ops.quantum.queueing import NOT_FIRST, OVERLAP, Circuit
from qiln.ops.quantum.row_counts import has_matrix
from qiln.ops.quantum.simulation import (
    BASIS,
    PAULIS,
    Evolve,
    Pullback,
    Routine,
    Simulator,
    combined,
    evolve,
    values,
)
