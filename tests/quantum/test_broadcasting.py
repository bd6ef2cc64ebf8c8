"""Batches of parameters, shot vectors, and devices whose wires the outcomes choose."""

import numpy as np
import pennylane as qml
import pytest
from quantum_oracle import close, node, unitary

import qiln

ANGLES = np.array([0.3, 1.1, -0.4])


def rotations(qp, x):
    qp.RX(x, 0)
    for wire in range(2):
        qp.ctrl(qp.RY, wire)(x * (wire + 1), wires=wire + 1)
    qp.adjoint(qp.Rot(0.2, x, 0.5, 2))
    return qp.expval(qp.Z(2)), qp.var(qp.X(1)), qp.probs([0, 2])


def test_a_batch_of_any_size_compiles_once():
    circuit = qiln.jit(node(qiln, rotations))
    for x in (ANGLES, np.linspace(0, 1, 5)):
        close(circuit(x), node(qml, rotations)(x))
    assert circuit.stats.compiles == 1


def test_matrices_states_and_templates():
    def body(qp, states, matrices, features, weights):
        qp.AmplitudeEmbedding(states, [0, 1])
        qp.QubitUnitary(matrices, 1)
        qp.AngleEmbedding(features, [0, 1], "Y")
        qp.BasicEntanglerLayers(weights, [0, 1])
        qp.RZ([0.1, 0.2, 0.3], 0)
        return qp.state()

    random = np.random.default_rng(0)
    matrices = np.array([unitary(2, seed) for seed in range(3)])
    args = unitary(4)[:3], matrices, random.random((3, 2)), random.random((3, 2, 2))
    close(node(qiln, body, 2)(*args), node(qml, body, 2)(*args))


def test_the_gradient_of_a_batch():
    def body(qp, x, shared):
        qp.RX(x, 0)
        qp.RX(shared, 0)
        return qp.expval(qp.Z(0))

    circuit, slopes = node(qiln, body, 1), -np.sin(ANGLES + 0.2)
    close(
        qiln.grad(lambda *args: circuit(*args).sum(), (0, 1))(ANGLES, 0.2), (slopes, slopes.sum())
    )


def test_batches_that_do_not_fit():
    def body(qp, x, y):
        qp.RX(x, 0)
        qp.RX(y, 0)
        return qp.probs()

    with pytest.raises(ValueError, match="batches of 3 and 2"):
        node(qiln, body, 1)(ANGLES, ANGLES[:2])
    with pytest.raises(qiln.CompileError, match="Compute the batch outside"):
        node(qiln, lambda qp, x: body(qp, x[x > 0], 0.1), 1)(ANGLES)
    with pytest.raises(qiln.CompileError, match="cannot be exported"):
        qiln.export(node(qiln, body, 1), "qasm3")(ANGLES, 0.1)


def test_a_shot_vector_with_copies_around_a_batch():
    def body(qp, x):
        qp.RX(x, 0)
        return qp.sample(wires=[0]), qp.counts(wires=[0])

    x = np.array([0, np.pi])
    got, want = (node(qp, body, 1, shots=[(3, 2), 5])(x) for qp in (qiln, qml))
    assert len(got) == 3
    for (samples, counts), (their_samples, their_counts) in zip(got, want, strict=True):
        close(samples, their_samples)
        assert counts == list(their_counts)
    close(node(qiln, body, 1, shots=[4])(np.pi)[0], node(qml, body, 1, shots=[4])(np.pi)[0])


@pytest.mark.parametrize("qp", [qiln, qml])
def test_outcomes_choose_a_wire_of_a_device_without_wires(qp):
    def body(qp, x):
        qp.RX(x, 0)
        qp.X(3 * qp.measure(0) + 2)
        return qp.expval(qp.Z(5)), qp.expval(qp.Z(2))

    circuit = qiln.jit(node(qp, body, None, mcm_method="tree-traversal"))
    close(circuit(0.7), (np.cos(0.7), -np.cos(0.7)))


def test_a_wire_that_may_be_any_needs_a_device_with_wires():
    def body(qp, random):
        qp.X(random.integers(9))
        return qp.expval(qp.Z(0))

    with pytest.raises(qiln.CompileError, match="Pass wires= to the device"):
        node(qiln, body, None)(np.random.default_rng(0))
