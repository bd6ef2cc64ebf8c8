"""Catalyst gets the circuits with its own loops, which it compiles fastest."""

import circuits
import pennylane as qp
from catalyst import for_loop, grad, qjit


def layered(weights):
    layers, n, _ = weights.shape

    @for_loop(0, layers, 1)
    def layer(k):
        @for_loop(0, n, 1)
        def rotate(i):
            qp.RX(weights[k, i, 0], wires=i)
            qp.RY(weights[k, i, 1], wires=i)

        @for_loop(0, n - 1, 1)
        def entangle(i):
            qp.CNOT(wires=[i, i + 1])

        rotate()
        entangle()

    layer()
    return qp.expval(qp.Z(0) @ qp.Z(n - 1))


def random_circuit(angles, orders):
    layers, n = orders.shape

    @for_loop(0, layers, 1)
    def layer(k):
        @for_loop(0, n, 1)
        def rotate(i):
            qp.Rot(angles[k, i, 0], angles[k, i, 1], angles[k, i, 2], wires=i)

        @for_loop(0, n, 2)
        def entangle(i):
            qp.CZ(wires=[orders[k, i], orders[k, i + 1]])

        rotate()
        entangle()

    layer()
    return qp.expval(qp.Z(0))


def prepare(circuit, qubits, what, arguments):
    own = {"layered": layered, "random_circuit": random_circuit}
    body = own.get(circuit.__name__, lambda *args: circuit(qp, *args))
    method = "best" if what == "value" else "adjoint"
    node = qp.QNode(body, qp.device("lightning.qubit", wires=qubits), diff_method=method)

    def descend(weights):
        return for_loop(0, circuits.STEPS, 1)(lambda _, w: w - circuits.RATE * grad(node)(w))(
            weights
        )

    return qjit({"value": node, "gradient": lambda w: grad(node)(w), "descent": descend}[what])
