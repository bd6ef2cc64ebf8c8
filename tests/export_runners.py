"""Runs exported OpenQASM 3 on Aer, without transpiling, and exported QIR on qirrunner."""

import re

import llvmlite.binding
import qirrunner
import qiskit.qasm3
from export_cases import SHOTS
from qiskit_aer import AerSimulator

AER = AerSimulator(method="statevector", seed_simulator=1, max_parallel_threads=1)


def run_qasm(text, shots=SHOTS):
    """For each shot, each register's bits by their numbers."""
    loaded = qiskit.qasm3.loads(text)
    names = [register.name for register in reversed(loaded.cregs)]
    return [
        {
            n: dict(enumerate(map(int, bits[::-1])))
            for n, bits in zip(names, row.split(), strict=True)
        }
        for row in AER.run(loaded, shots=shots, memory=True).result().get_memory()
    ]


def output_of(text, shots):
    llvmlite.binding.parse_assembly(text).verify()
    handler = qirrunner.OutputHandler()
    qirrunner.run_bytes(text.encode(), shots=shots, rng_seed=1, output_fn=handler.handle)
    return handler.get_output()


def run_qir(text, shots=SHOTS):
    """For each shot, each array's entries by their numbers."""
    found = []
    for shot in output_of(text, shots).split("START")[1:]:
        found.append({})
        for value, name, k in re.findall(r"OUTPUT\t\w+\t(\S+)\t(\w+)\[(\d+)\]", shot):
            number = {"true": "1", "false": "0"}.get(value, value)
            is_whole = number.lstrip("-").isdecimal()
            found[-1].setdefault(name, {})[int(k)] = int(number) if is_whole else float(number)
    return found


RUNNERS = {"qasm3": run_qasm, "qir": run_qir}
