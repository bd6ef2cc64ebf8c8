"""Circuits, with PennyLane's names. `qiln` itself exports all of these."""

from qiln.quantum import logic, operations, templates  # noqa: F401  `logic` registers a rule.
from qiln.quantum.devices import device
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
from qiln.quantum.observables import Hamiltonian, Hermitian, Projector, dot, s_prod
from qiln.quantum.observables import summed as sum
from qiln.quantum.operations import prod
from qiln.quantum.qnodes import QNode, qnode, set_shots

OPERATIONS = operations.GATE_TYPES | templates.TEMPLATES
"""The gates and the templates, by name."""

__all__ = [
    "OPERATIONS", "Hamiltonian", "Hermitian", "Projector", "QNode", "adjoint", "apply", "counts",
    "ctrl", "density_matrix", "device", "dot", "expval", "measure", "probs", "prod", "qnode",
    "s_prod", "sample", "set_shots", "state", "sum", "var",
]  # fmt: skip
