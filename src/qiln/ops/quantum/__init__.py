"""The ops of circuits."""

from qiln.ops.quantum import gates
from qiln.ops.quantum.finals import (
    FinalKind,
    FinalMeasurement,
    OfMatrix,
    OfPaulis,
    OfProjector,
    OfRegister,
    OfValue,
    OfWires,
    Subject,
)
from qiln.ops.quantum.gate_queue import (
    CODES,
    DENSE,
    FREQUENCIES,
    INVERSE,
    LIST_SHIFT,
    PAULI,
    ROW_WORDS,
    Queue,
)
from qiln.ops.quantum.gates import (
    ALIASES,
    CONTROLLED,
    CORES,
    GATES,
    MASK_LETTERS,
    MATRIX_STEPS,
    MAX_QUBITS,
    TO_Z_BASIS,
    Core,
    Step,
    letters_of,
    shown_name,
)
from qiln.ops.quantum.instructions import (
    NOT_FIRST,
    OVERLAP,
    Final,
    Gate,
    Measure,
    Modified,
    Parts,
    Quantum,
    Request,
    final_of,
    run_time_length,
    unpacked,
)
from qiln.ops.quantum.job import Collapse, Job, Observe, observe
from qiln.ops.quantum.pauli_sums import as_outcomes, grouped, matrix_of_sum, wires_of_sum
from qiln.ops.quantum.queueing import Circuit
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
