"""The front end for circuits, with PennyLane's names. `qiln` itself exports the public ones.

A call of a `QNode` is an `Execution`. It traces the user's function into a `circuit` op, and then
traces the code that computes the final measurements from a simulator's state.
"""

# `logic` is imported for the rule that it registers.
from qiln.quantum import composing, logic, measurements, observables, operations
from qiln.quantum.broadcasting import MISMATCH, stack_circuits
from qiln.quantum.circuit_passes import (
    cancel_inverses,
    combine_global_phases,
    decompose,
    merge_rotations,
)
from qiln.quantum.devices import (
    NULL,
    SIMULATORS,
    Device,
    Run,
    device,
    maybe_running,
    memory_limit,
    this_run,
)
from qiln.quantum.known_arrays import array, insist, known, length
from qiln.quantum.measurements import (
    counts,
    density_matrix,
    expval,
    measure,
    probs,
    sample,
    state,
    var,
)
from qiln.quantum.modifiers import adjoint, apply, ctrl
from qiln.quantum.observables import (
    Hamiltonian,
    Hermitian,
    PauliSum,
    Projector,
    dot,
    s_prod,
    sum_of_words,
    summed,
)
from qiln.quantum.operations import Applied, emit, prod
from qiln.quantum.qnodes import QNode, changed, qnode, set_shots
from qiln.quantum.templates import rotate_by_terms
from qiln.quantum.tracing import without

OPERATIONS = operations.GATE_TYPES | composing.TEMPLATES
"""The gates and the templates, by name."""
