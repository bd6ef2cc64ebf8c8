import circuits
import numpy as np
import qulacs
from qulacs import gate
from simulators.recording import Recorder


def prepare(circuit, qubits, what, arguments):
    """Qulacs turns the other way, so its angles are negated."""
    recorded, built = Recorder(circuit, *arguments), qulacs.ParametricQuantumCircuit(qubits)
    for name, wires, angles in recorded.gates:
        if name == "CPhase":
            phase = gate.to_matrix_gate(gate.U1(wires[1], *angles))
            phase.add_control_qubit(wires[0], 1)
            built.add_gate(phase)
        elif angles:
            getattr(built, f"add_parametric_{name}_gate")(*wires, -angles[0])
        else:
            getattr(built, f"add_{name}_gate")(*wires)
    observable = qulacs.Observable(qubits)
    observable.add_operator(1.0, " ".join(f"Z {wire}" for wire in recorded.measured))

    def value(*_):
        state = qulacs.QuantumState(qubits)
        built.update_quantum_state(state)
        return observable.get_expectation_value(state)

    def gradient(weights):
        for k, angle in enumerate((-weights).ravel().tolist()):
            built.set_parameter(k, angle)
        return -np.reshape(built.backprop(observable), weights.shape)

    return {"value": value, "gradient": gradient}.get(what, lambda w: circuits.descend(gradient, w))
