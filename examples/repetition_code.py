"""A repetition code of any length. Measured syndromes go through a decoder inside the circuit."""

import math

import numpy as np

import qiln as qp


def failure_rate(error, length, shots):
    """How often the encoded bit is lost, if each qubit flips with probability `error`."""
    device = qp.device("lightning.qubit", wires=length + 1, shots=shots)

    @qp.qnode(device, mcm_method="tree-traversal" if shots is None else "one-shot")
    def circuit():
        for wire in range(length):
            qp.RX(2 * np.arcsin(np.sqrt(error)), wire)
        differs = np.zeros(length, bool)
        for wire in range(1, length):
            qp.CNOT([wire - 1, length])
            qp.CNOT([wire, length])
            differs[wire] = differs[wire - 1] ^ qp.measure(length, reset=True)
        flipped = ~differs if 2 * differs.sum() > length else differs
        for wire in range(length):
            if flipped[wire]:
                qp.X(wire)
        return qp.probs(0)

    return circuit()[1]


def majority_flips(error, length):
    counts = range(length // 2 + 1, length + 1)
    return sum(math.comb(length, k) * error**k * (1 - error) ** (length - k) for k in counts)


if __name__ == "__main__":
    rate = qp.qjit(failure_rate, seed=0)
    for length in (3, 5, 7):
        exact, sampled = rate(0.2, length, None), rate(0.2, length, 5000)
        print(f"{length} qubits fail at a rate of {exact:.4f}, and in 5,000 shots at {sampled:.4f}")
        assert math.isclose(exact, majority_flips(0.2, length)) and abs(sampled - exact) < 0.02
    assert math.isclose(qp.grad(failure_rate)(0.2, 3, None), 6 * 0.2 * 0.8)
