"""qsim works in complex64."""

import os

import cirq
import numpy as np
import qsimcirq
from simulators.recording import Recorder

GATES = {"RX": cirq.rx, "RY": cirq.ry, "RZ": cirq.rz, "CPhase": lambda a: cirq.CZ ** (a / np.pi)}


def prepare(circuit, qubits, what, arguments):
    if what != "value":
        return None
    recorded, line = Recorder(circuit, *arguments), cirq.LineQubit.range(qubits)
    built = cirq.Circuit(
        (GATES[name](*angles) if angles else getattr(cirq, name))(*(line[w] for w in wires))
        for name, wires, angles in recorded.gates
    )
    parity = cirq.PauliString({line[wire]: cirq.Z for wire in recorded.measured})
    options = qsimcirq.QSimOptions(cpu_threads=os.cpu_count(), max_fused_gate_size=4)
    simulator = qsimcirq.QSimSimulator(options)
    return lambda *_: simulator.simulate_expectation_values(built, [parity])[0].real
