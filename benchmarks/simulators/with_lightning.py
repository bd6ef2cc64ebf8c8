import circuits
import pennylane as qp


def prepare(circuit, qubits, what, arguments, name="lightning.qubit"):
    device = qp.device(name, wires=qubits)
    node = qp.QNode(lambda *args: circuit(qp, *args), device, diff_method="adjoint")
    if what == "value":
        return lambda first, *others: node(first, *(each.tolist() for each in others))
    gradient = qp.grad(node, argnums=0)
    return gradient if what == "gradient" else lambda weights: circuits.descend(gradient, weights)
