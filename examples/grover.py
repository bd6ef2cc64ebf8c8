"""Grover's search. The size of the register, the marked item and the rounds are run-time values."""

import math

import qiln as qp


@qp.qjit
def search(qubits, marked):
    rounds = int(math.pi / 4 * math.sqrt(1 << qubits))

    @qp.qnode(qp.device("lightning.qubit", wires=qubits))
    def circuit():
        for wire in range(qubits):
            qp.H(wire)
        for _ in range(rounds):
            qp.FlipSign(marked, wires=range(qubits))
            qp.GroverOperator(wires=range(qubits))
        return qp.probs()

    chances = circuit()
    return chances.argmax(), chances.max(), rounds


if __name__ == "__main__":
    for qubits, marked in ((3, 5), (8, 200), (14, 12_345)):
        found, chance, rounds = search(qubits, marked)
        print(f"{qubits} qubits, {rounds} rounds: found {found} with probability {chance:.5f}")
        expected = math.sin((2 * rounds + 1) * math.asin(2 ** (-qubits / 2))) ** 2
        assert found == marked and math.isclose(chance, expected)
    assert search.stats.compiles == 1
