"""Circuits give what PennyLane's `default.qubit` gives; dynamic circuits give what theory says."""

import subprocess
import sys

import numpy as np
import pennylane
import pytest
from oracle import Corpus, central_difference, rand
from quantum_oracle import close, entangle, node

import qiln

corpus = Corpus()


GATES = [
    "Identity",
    "PauliX",
    "PauliY",
    "PauliZ",
    "Hadamard",
    "S",
    "T",
    "SX",
    "RX",
    "RY",
    "RZ",
    "PhaseShift",
    "Rot",
    "U1",
    "U2",
    "U3",
    "CNOT",
    "CY",
    "CZ",
    "CH",
    "SWAP",
    "ISWAP",
    "SISWAP",
    "ECR",
    "CRX",
    "CRY",
    "CRZ",
    "CRot",
    "ControlledPhaseShift",
    "IsingXX",
    "IsingYY",
    "IsingZZ",
    "IsingXY",
    "PSWAP",
    "SingleExcitation",
    "DoubleExcitation",
    "Toffoli",
    "CCZ",
    "CSWAP",
    "MultiRZ",
]


@pytest.mark.parametrize("name", GATES)
def test_gate_with_its_inverse_and_control(name):
    known = getattr(pennylane, name)
    wires = [2, 0, 3, 1][: known.num_wires or 3]

    def body(qp, angles):
        gate, params = getattr(qp, name), [angles[k] for k in range(known.num_params)]
        entangle(qp)
        gate(*params, wires=wires)
        qp.Hadamard(2)
        qp.adjoint(gate)(*params, wires=wires)
        if len(wires) < 4:
            qp.ctrl(gate, control=1, control_values=[0])(*params, wires=wires)
        return qp.state()

    close(qiln.qjit(node(qiln, body))(rand(3)), node(pennylane, body)(rand(3)))


@corpus.add((rand(2, 4),), (rand(5, 4),))
def layers_from_the_shape(qp, w):
    for layer in w:
        for i, angle in enumerate(layer):
            if angle > 0:
                qp.RX(angle, wires=i)
            else:
                qp.RY(angle * angle, wires=i)
            qp.CNOT(wires=[i, (i + 1) % 4])
    return qp.expval(0.5 * qp.Z(0) @ qp.X(2) - qp.Y(1) + 2 * qp.Identity(0))


@corpus.add((rand(3),), (rand(5),))
def inverse_and_control_of_a_loop(qp, w):
    def ladder(scale):
        for i in range(len(w)):
            qp.RY(scale * w[i], wires=1 + i % 3)
            qp.CNOT(wires=[1 + i % 3, 1 + (i + 1) % 3])
        qp.GlobalPhase(w[0])

    qp.Hadamard(0)
    qp.ctrl(ladder, control=0)(1.0)
    qp.adjoint(ladder)(0.5)
    qp.Hadamard(0)
    return qp.probs(wires=[2, 0])


@corpus.add((rand(2, 4, 3),), (rand(2, 4, 3, seed=1),))
def templates(qp, w):
    qp.BasisState(np.array([1, 0, 1, 0]), wires=range(4))
    qp.AngleEmbedding(w[0, :, 0], wires=range(4))
    qp.StronglyEntanglingLayers(w, wires=range(4))
    qp.QFT(wires=[3, 1, 0])
    qp.PauliRot(w[0, 0, 0], "XYZ", wires=[0, 2, 3])
    return qp.var(qp.Hermitian(np.array([[1, 2j], [-2j, 3]]), wires=1))


@corpus.each
def test_values_and_derivatives(f, calls, options):
    reference, compiled = node(pennylane, f), qiln.qjit(node(qiln, f))
    for (w,) in calls:
        close(compiled(w), reference(w))
        for method in ("best", "adjoint", "parameter-shift"):
            jacobian = qiln.qjit(qiln.jacobian(node(qiln, f, diff_method=method)))
            close(jacobian(w), central_difference(reference, w), atol=1e-6)
    assert compiled.stats.compiles == 1


def test_wire_labels_and_several_measurements():
    def body(qp, x):
        qp.RX(x, wires="b")
        qp.CNOT(wires=["b", 7])
        return qp.expval(qp.Z(7)), qp.expval(qp.Y("b")), qp.probs(), qp.density_matrix(["b"])

    close(node(qiln, body, ["a", "b", 7])(0.4), node(pennylane, body, ["a", "b", 7])(0.4))


def test_hessian_and_vmap():
    def body(qp, x):
        qp.RX(x, wires=0)
        return qp.expval(qp.Z(0))

    f = node(qiln, body, 1)
    close(qiln.vmap(qiln.grad(qiln.grad(f)))(rand(5)), -np.cos(rand(5)))


def test_number_of_qubits_known_at_run_time():
    @qiln.qjit
    def ghz(n):
        @qiln.qnode(qiln.device("lightning.qubit", wires=n))
        def circuit():
            qiln.Hadamard(0)
            for i in range(1, n):
                qiln.CNOT(wires=[0, i])
            return qiln.probs()

        return circuit()

    for n in (1, 3, 12):
        close(ghz(n), np.bincount([0, 2**n - 1]) / 2)
    assert ghz.stats.compiles == 1


def test_teleportation():
    @qiln.qjit
    @qiln.qnode(qiln.device("lightning.qubit", wires=3))
    def teleport(angle):
        qiln.RY(angle, wires=0)
        qiln.Hadamard(1)
        qiln.CNOT(wires=[1, 2])
        qiln.CNOT(wires=[0, 1])
        qiln.Hadamard(0)
        phase, flip = qiln.measure(0), qiln.measure(1)
        if flip:
            qiln.X(2)
        qiln.cond(phase, qiln.Z)(2)
        return qiln.expval(qiln.X(2))

    for _ in range(20):
        close(teleport(0.8), np.sin(0.8))


def test_repeat_until_success_is_seeded_and_geometric():
    def tries(seed):
        @qiln.qjit(seed=seed)
        @qiln.qnode(qiln.device("default.qubit", wires=1))
        def attempt():
            count, done = 0, False
            while not done:
                qiln.RY(np.pi / 3, wires=0)
                done = qiln.measure(0, reset=True)
                count += 1
            return count

        return [attempt() for _ in range(4000)]

    first = tries(1)
    assert first == tries(1) != tries(2)
    assert abs(np.mean(first) - 4) < 0.3


def test_each_shot_measures_afresh():
    @qiln.qjit(seed=0)
    @qiln.qnode(qiln.device("default.qubit", wires=2, shots=4000))
    def circuit():
        qiln.Hadamard(0)
        if qiln.measure(0):
            qiln.X(1)
        return qiln.sample()

    samples = circuit()
    assert samples.shape == (4000, 2) and (samples[:, 0] == samples[:, 1]).all()
    assert abs(samples.mean() - 0.5) < 0.04


def test_tree_traversal_is_exact_and_differentiable():
    def body(qp, x):
        qp.RY(x, wires=0)
        qp.cond(qp.measure(0), qp.RX)(2 * x, wires=1)
        return qp.expval(qp.Z(1))

    def theory(x):
        return np.cos(x / 2) ** 2 + np.sin(x / 2) ** 2 * np.cos(2 * x)

    f = node(qiln, body, 2, mcm_method="tree-traversal")
    close(qiln.value_and_grad(f)(0.9), (theory(0.9), central_difference(theory, 0.9)), atol=1e-7)


@pytest.mark.parametrize(
    ("wires", "a", "b", "error", "message"),
    [
        (2, 0, 5, ValueError, "wire 5"),
        (2, 1, 1, ValueError, "wire 1"),
        (60, 0, 1, MemoryError, "60 qubits"),
    ],
)
def test_bad_circuits(wires, a, b, error, message):
    def body(qp, a, b):
        qp.CNOT(wires=[a, b])
        return qp.expval(qp.Z(0))

    with pytest.raises(error, match=message):
        qiln.qjit(node(qiln, body, wires))(a, b)


def test_a_repeated_word_evolves_once_and_a_comprehension_applies_gates():
    def body(qp, occupied):
        [qp.H(wire) for wire in np.nonzero(occupied)[0]]
        words = [qp.X(0), qp.Z(0) @ qp.Y(1), qp.X(0), qp.Z(1)]
        qp.ApproxTimeEvolution(qp.Hamiltonian([0.3, 0.5, 0.4, 0.2], words), 0.7, 2)
        return qp.state()

    occupied = np.array([0, 1, 1, 0])
    close(node(qiln, body)(occupied), node(pennylane, body)(occupied))


def test_a_device_without_wires_orders_them_as_the_finished_circuit_uses_them():
    def body(qp):
        early = qp.Z("measured")
        qp.ctrl(qp.RX(0.3, "target"), "control", 0)
        qp.adjoint(lambda: (qp.RY(0.5, "later"), qp.RY(0.9, "sooner")))()
        return qp.expval(early), qp.probs(["control", "later"]), qp.state()

    close(node(qiln, body, None)(), node(pennylane, body, None)())


@pytest.mark.parametrize("other", [lambda x: qiln.var(qiln.Z(0)), qiln.expval])
def test_branches_must_make_one_kind_of_measurement(other):
    @qiln.qnode(qiln.device("default.qubit", wires=1))
    def circuit(x):
        return qiln.expval(qiln.X(0)) if x > 0 else other(x)

    with pytest.raises(qiln.CompileError, match="which object a run-time index or branch picks"):
        qiln.capture(circuit)(1.0)


def test_the_simulators_ops_parse_in_a_fresh_process():
    """They are defined outside `ops/`, so only importing them puts them in the table of ops."""
    names = {"circuit", "queue", "evolve", "propagate", "derivative", "pullback", "values", "sum"}
    code = f"from qiln.ops import table; assert {names} <= table().keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
