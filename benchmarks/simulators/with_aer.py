from qiskit import QuantumCircuit
from qiskit.quantum_info import Pauli
from qiskit_aer import AerSimulator
from simulators.recording import Recorder

NAMES = {"CNOT": "cx", "CPhase": "cp"}


def prepare(circuit, qubits, what, arguments):
    if what != "value":
        return None
    recorded, built = Recorder(circuit, *arguments), QuantumCircuit(qubits)
    for name, wires, angles in recorded.gates:
        getattr(built, NAMES.get(name, name.lower()))(*angles, *wires)
    built.save_expectation_value(Pauli("Z" * len(recorded.measured)), recorded.measured)
    # With truncation, Aer would leave out the qubits that the observable cannot see.
    simulator = AerSimulator(method="statevector", enable_truncation=False)
    return lambda *_: simulator.run(built, shots=1).result().data()["expectation_value"]
