"""The circuits of the race. `qp` is qiln or PennyLane, or records the gates for another peer."""

import numpy as np
from workloads import rand


def layered(qp, weights):
    n = weights.shape[1]
    for layer in weights:
        for i in range(n):
            qp.RX(layer[i, 0], wires=i)
            qp.RY(layer[i, 1], wires=i)
        for i in range(n - 1):
            qp.CNOT(wires=[i, i + 1])
    return qp.expval(qp.Z(0) @ qp.Z(n - 1))


def fourier(qp, angles):
    qp.AngleEmbedding(angles, wires=range(len(angles)))
    qp.QFT(wires=range(len(angles)))
    return qp.expval(qp.Z(0))


def random_circuit(qp, angles, orders):
    for layer, order in zip(angles, orders, strict=True):
        for i in range(len(order)):
            qp.Rot(layer[i, 0], layer[i, 1], layer[i, 2], wires=i)
        for i in range(0, len(order), 2):
            qp.CZ(wires=[order[i], order[i + 1]])
    return qp.expval(qp.Z(0))


STEPS, RATE = 200, 0.1


def descend(gradient, weights):
    for _ in range(STEPS):
        weights = weights - RATE * gradient(weights)
    return weights


def orders(layers, qubits):
    random = np.random.default_rng(0)
    return np.array([random.permutation(qubits) for _ in range(layers)])


TASKS = {
    "layered": (layered, 22, "value", lambda: (rand(5, 22, 2),)),
    "fourier": (fourier, 24, "value", lambda: (rand(24),)),
    "random_circuit": (random_circuit, 22, "value", lambda: (rand(8, 22, 3), orders(8, 22))),
    "gradient": (layered, 16, "gradient", lambda: (rand(6, 16, 2),)),
    "descent": (layered, 4, "descent", lambda: (rand(3, 4, 2),)),
}
"""Each has a circuit, its qubits, what is computed, and the arguments."""
DEVICE_TASKS = {
    f"{what}_{n}": (layered, n, what, lambda n=n: (rand(3, n, 2),))
    for n in (4, 20)
    for what in ("value", "gradient")
}
"""For PennyLane's QNodes on `qiln.qubit`, with no decorator."""
