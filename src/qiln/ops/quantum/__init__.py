"""The ops of circuits, the table of gates, and the description of final measurements.

Nothing here knows how a circuit is simulated. That is in `simulators/`.
"""

from qiln.ops.quantum import finals, gates, pauli_sums
from qiln.ops.quantum.circuit import Circuit, Queue, Routine, Simulator
from qiln.ops.quantum.finals import FinalKind, FinalMeasurement
from qiln.ops.quantum.gates import ALIASES, CONTROLLED, GATES, MAX_QUBITS, letters_of, shown_name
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
