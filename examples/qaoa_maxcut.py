"""QAOA for the largest cut of a graph. One compile serves every graph and every depth."""

import numpy as np
from scipy.optimize import minimize

import qiln as qp


def cut_sizes(edges, nodes):
    """For each way to split the nodes in two, how many edges cross."""
    sides = np.arange(1 << nodes)[:, None] >> (nodes - 1 - np.arange(nodes)) & 1
    return np.sum(sides[:, edges[:, 0]] != sides[:, edges[:, 1]], axis=1)


def distribution(angles, edges, nodes):
    @qp.qnode(qp.device("lightning.qubit", wires=nodes))
    def circuit():
        for wire in range(nodes):
            qp.H(wire)
        for gamma, beta in angles.reshape(-1, 2):
            for edge in edges:
                qp.IsingZZ(gamma, wires=edge)
            for wire in range(nodes):
                qp.RX(beta, wire)
        return qp.probs()

    return circuit()


@qp.value_and_grad
def loss(angles, edges, nodes):
    return -distribution(angles, edges, nodes) @ cut_sizes(edges, nodes)


def optimise(edges, nodes, layers):
    ramp = (np.arange(layers) + 0.5) / layers
    guess = np.stack([-ramp, 1 - ramp], axis=1).ravel()
    return minimize(loss, guess, args=(edges, nodes), jac=True, method="BFGS")


if __name__ == "__main__":
    # On a ring, p layers cut (2p + 1) / (2p + 2) of the edges on average.
    ring = np.array([(k, (k + 1) % 8) for k in range(8)])
    assert abs(optimise(ring, 8, layers=2).fun + 8 * 5 / 6) < 1e-6

    petersen = np.array(
        [e for k in range(5) for e in ((k, (k + 1) % 5), (k, k + 5), (k + 5, (k + 2) % 5 + 5))]
    )
    fit, sizes = optimise(petersen, 10, layers=4), cut_sizes(petersen, 10)
    likeliest = np.argmax(distribution(fit.x, petersen, 10))
    print(f"the Petersen graph's likeliest split, {likeliest:010b}, cuts {sizes[likeliest]} edges")
    assert sizes[likeliest] == sizes.max() == 12 and loss.stats.compiles == 1
