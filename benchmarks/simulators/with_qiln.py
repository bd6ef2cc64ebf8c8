import circuits
import numpy as np

import qiln


def prepare(circuit, qubits, what, arguments, c_dtype=np.complex128):
    device = qiln.device("lightning.qubit", wires=qubits, c_dtype=c_dtype)
    node = qiln.QNode(lambda *args: circuit(qiln, *args), device)
    gradient = qiln.grad(node)
    if what == "descent":
        return qiln.jit(lambda weights: circuits.descend(gradient, weights))
    return qiln.jit(node if what == "value" else gradient)
