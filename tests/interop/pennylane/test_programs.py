"""Whole programs in PennyLane's usual style give PennyLane's results."""

import networkx as nx
import numpy as np
import pennylane as qml
import pytest
from pennylane import numpy as pnp
from pennylane_oracle import agree, close

import qiln


@pytest.fixture(scope="module")
def hydrogen():
    molecule = qml.qchem.Molecule(["H", "H"], np.array([[0, 0, -0.66], [0, 0, 0.66]]))
    return qml.qchem.molecular_hamiltonian(molecule)


def test_vqe_with_uccsd(hydrogen):
    hamiltonian, qubits = hydrogen
    reference = qml.qchem.hf_state(2, qubits)
    s_wires, d_wires = qml.qchem.excitations_to_wires(*qml.qchem.excitations(2, qubits))

    @qml.qnode(qml.device("lightning.qubit", wires=qubits))
    def energy(weights):
        qml.UCCSD(weights, range(qubits), s_wires, d_wires, reference)
        return qml.expval(hamiltonian)

    def minimise(weights, steps):
        for _ in range(steps):
            weights = weights - 0.4 * qml.grad(energy)(weights)
        return energy(weights), weights

    compiled = agree(minimise, pnp.zeros(3, requires_grad=True), 3)
    exact = np.linalg.eigvalsh(qml.matrix(hamiltonian))[0]
    close(compiled(pnp.zeros(3, requires_grad=True), 200)[0], exact)
    assert compiled.stats.compiles == 1


def test_qaoa():
    graph = nx.Graph([(0, 1), (1, 2), (2, 0), (2, 3)])
    cost, mixer = qml.qaoa.min_vertex_cover(graph, constrained=False)

    def layer(gamma, alpha):
        qml.qaoa.cost_layer(gamma, cost)
        qml.qaoa.mixer_layer(alpha, mixer)

    @qml.qnode(qml.device("default.qubit", wires=4))
    def circuit(params):
        for wire in range(4):
            qml.Hadamard(wires=wire)
        qml.layer(layer, 2, params[0], params[1])
        return qml.expval(cost)

    params = pnp.array([[0.5, 0.3], [0.2, 0.7]], requires_grad=True)
    agree(lambda params: (circuit(params), qml.grad(circuit)(params)), params)


def test_phase_estimation():
    @qml.qnode(qml.device("default.qubit", wires=5))
    def by_hand(phase):
        qml.X(4)
        for wire in range(4):
            qml.H(wire)
            qml.ctrl(qml.pow(qml.PhaseShift(2 * np.pi * phase, 4), 2 ** (3 - wire)), control=wire)
        qml.adjoint(qml.QFT)(wires=range(4))
        return qml.probs(wires=range(4))

    @qml.qnode(qml.device("default.qubit", wires=5))
    def by_template(phase):
        qml.X(4)
        qml.QuantumPhaseEstimation(qml.PhaseShift(2 * np.pi * phase, 4), estimation_wires=range(4))
        return qml.probs(wires=range(4))

    compiled = agree(lambda phase: (by_hand(phase), by_template(phase)), 0.3)
    assert np.argmax(compiled(5 / 16), axis=1).tolist() == [5, 5]
    assert compiled.stats.compiles == 1


def test_a_classifier_trained_with_vmap():
    random = np.random.default_rng(0)
    points = random.normal(size=(6, 2))
    labels = np.sign(points[:, 0])

    @qml.qnode(qml.device("default.qubit", wires=2))
    def model(weights, x):
        qml.AngleEmbedding(x, wires=range(2))
        qml.StronglyEntanglingLayers(weights, wires=range(2))
        return qml.expval(qml.Z(0))

    def loss(weights, points, labels):
        return pnp.mean((qiln.vmap(model, in_axes=(None, 0))(weights, points) - labels) ** 2)

    @qiln.jit
    def train(weights, points, labels):
        for _ in range(3):
            weights = weights - 0.3 * qiln.grad(loss)(weights, points, labels)
        return weights

    start = want = pnp.array(random.normal(size=(2, 2, 3)), requires_grad=True)
    for _ in range(3):
        want = want - 0.3 * qml.grad(lambda w: pnp.mean((model(w, points) - labels) ** 2))(want)
    close(train(start, points, labels), want)
    train(start, points[:4], labels[:4])
    assert train.stats.compiles == 1


def test_teleportation():
    @qml.qnode(qml.device("default.qubit"))
    def teleport(state):
        qml.StatePrep(state, wires="S")
        qml.Hadamard("A")
        qml.CNOT(["A", "B"])
        qml.CNOT(["S", "A"])
        qml.Hadamard("S")
        first, second = qml.measure("S"), qml.measure("A")
        qml.cond(second, qml.X)("B")
        qml.cond(first, qml.Z)("B")
        return qml.density_matrix("B")

    state = np.array([0.6, 0.8j])
    close(agree(teleport, state)(state), np.outer(state, state.conj()))


def test_grover_search():
    @qml.qnode(qml.device("lightning.qubit", wires=4))
    def search(marked, rounds):
        for wire in range(4):
            qml.H(wire)

        @qml.for_loop(0, rounds)
        def amplify(_):
            qml.FlipSign(marked, wires=range(4))
            qml.GroverOperator(wires=range(4))

        amplify()
        return qml.probs()

    compiled = agree(search, np.array([1, 0, 1, 1]), 2)
    assert np.argmax(compiled(np.array([0, 1, 1, 0]), 3)) == 6


def test_trotterised_dynamics():
    hamiltonian = qml.spin.transverse_ising("chain", [3], coupling=1.0, h=0.7)

    @qml.qnode(qml.device("default.qubit", wires=3))
    def magnetisation(time):
        qml.TrotterProduct(hamiltonian, time, n=2, order=2)
        return [qml.expval(qml.Z(wire)) for wire in range(3)]

    compiled = agree(magnetisation, 0.8)
    close(compiled(0.3), magnetisation(0.3))
    assert compiled.stats.compiles == 1


def test_a_kernel_matrix():
    @qml.qnode(qml.device("default.qubit", wires=3))
    def overlap(a, b):
        qml.IQPEmbedding(a, wires=range(3))
        qml.adjoint(qml.IQPEmbedding)(b, wires=range(3))
        return qml.probs(wires=range(3))

    def gram(points):
        matrix = np.zeros((len(points), len(points)))
        for i in range(len(points)):
            for j in range(len(points)):
                matrix[i, j] = overlap(points[i], points[j])[0]
        return matrix

    agree(gram, np.random.default_rng(1).normal(size=(3, 3)))


def test_a_repetition_code():
    @qml.qnode(qml.device("default.qubit", wires=7))
    def corrected(angle, errors):
        qml.RY(angle, 0)
        qml.CNOT([0, 1])
        qml.CNOT([0, 2])
        for wire in range(3):
            qml.RX(errors[wire], wire)
        for data, ancilla in [(0, 3), (1, 3), (1, 4), (2, 4)]:
            qml.CNOT([data, ancilla])
        a, b = qml.measure(3, reset=True), qml.measure(4, reset=True)
        qml.cond(a & ~b, qml.X)(0)
        qml.cond(a & b, qml.X)(1)
        qml.cond(~a & b, qml.X)(2)
        return qml.expval(qml.Z(0)), qml.expval(a + b), qml.probs(op=[a, b])

    agree(corrected, 0.7, np.array([0.3, 0.5, 0.2]))


def test_a_search_with_a_qnode_made_inside():
    def first_angle_below(level):
        device = qml.device("default.qubit", wires=2)

        @qml.qnode(device)
        def correlation(angle):
            qml.SingleExcitationPlus(angle, wires=[0, 1])
            qml.RY(angle, wires=0)
            return qml.expval(qml.Z(0) @ qml.Z(1))

        @qml.while_loop(lambda angle: correlation(angle) > level)
        def widen(angle):
            return angle + 0.25

        return widen(0.0)

    assert agree(first_angle_below, 0.5)(0.1) == 1.5
