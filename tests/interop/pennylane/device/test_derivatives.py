"""Derivatives on `qiln.qubit` are those that backpropagation gives on `default.qubit`."""

import jax
import numpy as np
import pennylane as qml
import pytest
from numpy.testing import assert_allclose
from pennylane import numpy as pnp
from pennylane.exceptions import DeviceError

jax.config.update("jax_enable_x64", True)
W = pnp.array([0.4, 0.9, -0.3])
HERMITIAN = np.array([[1, 2 - 1j], [2 + 1j, 0.5]])


def layer(w):
    qml.U3(w[0], w[1], 0.3, 0)
    qml.RX(w[2], 1)
    qml.adjoint(qml.CRot(w[1], w[2], w[0], [0, 1]))


def moments(w):
    layer(w)
    qml.ctrl(qml.PauliRot(w[0], "YX", [2, 0]), 1, [0])
    qml.SingleExcitationPlus(w[1], [1, 2])
    qml.QubitUnitary(pnp.array([[0, 1j], [1j, 0]]), 2)
    hamiltonian = qml.Hamiltonian(pnp.array([0.5, 2.0]), [qml.X(0), qml.Z(1) @ qml.Y(2)])
    return qml.expval(hamiltonian), qml.var(qml.Hermitian(HERMITIAN, 0)), qml.probs(op=qml.Y(1))


def more_outputs_than_parameters(w):
    qml.RY(w[0], 0)
    qml.IsingXY(w[1], [0, 1])
    return qml.probs(), qml.var(qml.Z(1))


def one_parameter(w):
    qml.RY(w[0], 0)
    return qml.expval(qml.Z(0)), qml.probs(0)


def matrices(w):
    qml.AmplitudeEmbedding(w, [1, 0], pad_with=0.5, normalize=True)
    unitary = qml.RX.compute_matrix(w[0]) @ qml.RZ.compute_matrix(w[1])
    qml.ops.Controlled(qml.QubitUnitary(unitary, 0), 1)
    qml.adjoint(qml.QubitUnitary(unitary, 1))
    qml.DiagonalQubitUnitary(qml.math.exp(1j * w[1:]), 0)
    return (qml.expval(qml.Y(0) @ qml.X(1)),)


def coefficients(w):
    layer(w)
    return (qml.expval(qml.dot(w**2, [qml.X(0), qml.Z(1), qml.Y(0) @ qml.Y(1)])),)


def of_the_state(w):
    layer(w)
    return qml.state(), qml.vn_entropy(0), qml.expval(qml.Hermitian(w[0] * HERMITIAN, 1))


def fixed_batch(w):
    qml.RY(pnp.array([0.1, 0.5, 1.2]), 0)
    layer(w)
    return qml.probs([1, 0]), qml.expval(qml.Z(1))


def trained_batch(w):
    qml.RY(w, 0)
    layer(w)
    return qml.expval(qml.Z(1)), qml.purity(0)


def postselected(w):
    layer(w)
    outcome = qml.measure(0, reset=True)
    qml.cond(outcome, qml.RY)(w[0], 1)
    qml.CRX(w[1], [1, 0])
    qml.measure(1, postselect=1)
    return qml.expval(qml.Z(0)), qml.expval(outcome), qml.probs(0)


def cost_of(circuit, name, **options):
    node = qml.QNode(circuit, qml.device(name), **options)

    def cost(w):
        parts = [qml.math.reshape(each, (-1,)) for each in node(w)]
        weights = [np.cos(np.arange(len(each))) + 0.5j for each in parts]
        return qml.math.real(sum(qml.math.sum(a * b) for a, b in zip(parts, weights, strict=True)))

    return cost


@pytest.mark.parametrize(
    "circuit",
    [
        moments,
        more_outputs_than_parameters,
        one_parameter,
        matrices,
        coefficients,
        of_the_state,
        fixed_batch,
        trained_batch,
        postselected,
    ],
)
def test_jacobians_and_their_products(circuit):
    oracle = cost_of(circuit, "default.qubit")
    value, expected = oracle(W), qml.grad(oracle)(W)
    for options in ({}, {"device_vjp": True}, {"grad_on_execution": False}):
        cost = cost_of(circuit, "qiln.qubit", **options)
        assert_allclose(cost(W), value, atol=1e-10)
        assert_allclose(qml.grad(cost)(W), expected, atol=1e-10)


def entangler(w):
    layer(w)
    return qml.expval(qml.Z(1))


def on_both(circuit=entangler, **options):
    return [
        qml.QNode(circuit, qml.device(n, 3), **options) for n in ("qiln.qubit", "default.qubit")
    ]


def test_a_gradient_takes_one_execution():
    ours, _ = on_both()
    with qml.Tracker(ours.device) as tracker:
        qml.grad(ours)(W)
        ours(W)
    assert (tracker.totals["executions"], tracker.totals["derivatives"]) == (2, 1)


def test_second_derivatives_and_shots_use_parameter_shifts():
    ours, theirs = on_both()
    assert_allclose(qml.jacobian(qml.grad(ours))(W), qml.jacobian(qml.grad(theirs))(W), atol=1e-10)
    sampled = qml.QNode(entangler, qml.device("qiln.qubit", seed=0), shots=10_000)
    assert_allclose(qml.grad(sampled)(W), qml.grad(theirs)(W), atol=0.06)


@pytest.mark.parametrize("make", [qml.AdamOptimizer, qml.QNGOptimizer, qml.RotosolveOptimizer])
def test_optimizers(make):
    def cost(w):
        qml.RX(w[0], 0)
        qml.CRY(w[1], [0, 1])
        return qml.expval(qml.Z(1))

    frequencies = {"nums_frequency": {"w": {(0,): 1, (1,): 2}}}
    extra, nodes = frequencies if make is qml.RotosolveOptimizer else {}, on_both(cost)
    assert_allclose(*(nodes[1](make().step(node, W[:2], **extra)) for node in nodes), atol=1e-7)


def test_jax():
    def circuit(w):
        qml.RY(w[0], 0)
        qml.CRX(w[1], [0, 1])
        return qml.probs([0, 1])

    (ours, theirs), w = on_both(circuit), jax.numpy.array([0.4, 0.9])
    expected = qml.jacobian(theirs)(W[:2])
    assert_allclose(jax.jacfwd(ours)(w), expected, atol=1e-10)
    assert_allclose(jax.jit(jax.jacrev(ours))(w), expected, atol=1e-10)
    assert_allclose(jax.jit(jax.vmap(ours))(w[None]), [theirs(W[:2])], atol=1e-10)


def test_parameters_that_only_look_trainable():
    def circuit(bits, angles, w):
        qml.BasisEmbedding(bits, [0, 1])
        qml.SpecialUnitary(angles, 0)
        return entangler(w)

    ours, theirs = on_both(circuit)
    expected = qml.grad(theirs, 2)(pnp.array([1, 0]), W, W)
    assert_allclose(qml.grad(ours, 2)(pnp.array([1, 0]), W, W), expected, atol=1e-10)
    staged = jax.jit(lambda bits: ours(bits, W.numpy(), W.numpy()))
    assert_allclose(staged(np.array([1, 0])), theirs([1, 0], W, W), atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"grad_on_execution": False}, {"device_vjp": True}])
def test_a_batch_in_which_some_tapes_are_constant(options):
    def constant():
        qml.RX(W[0], 0)
        qml.cond(qml.measure(0), qml.RY)(W[1], 1)
        return qml.expval(qml.Z(1)), qml.probs(1)

    def cost(w, name, **options):
        tapes = [qml.tape.make_qscript(entangler)(w), qml.tape.make_qscript(constant)()]
        tapes.append(qml.tape.QuantumScript([qml.RX(W[0], 0)], [qml.purity(0)]))
        first, second, third = qml.execute(tapes, qml.device(name), "best", **options)
        return first * second[0] * third

    expected = qml.grad(cost, 0)(W, "default.qubit")
    assert_allclose(qml.grad(cost, 0)(W, "qiln.qubit", **options), expected, atol=1e-10)


def test_a_second_derivative_that_shifts_would_get_wrong():
    with pytest.raises(DeviceError, match="postselection"):
        qml.jacobian(qml.grad(cost_of(postselected, "qiln.qubit")))(W)


def test_the_cost_of_a_step_is_a_number():
    def circuit(w):
        layer(w)
        return qml.expval(qml.Z(0) + 0.5 * qml.X(1))

    ours, theirs = (qml.AdamOptimizer().step_and_cost(node, W) for node in on_both(circuit))
    assert type(ours[1]) is type(theirs[1])
    assert_allclose(np.append(*ours), np.append(*theirs), atol=1e-7)


def test_a_torch_layer():
    torch = pytest.importorskip("torch")

    def circuit(inputs, w):
        qml.AngleEmbedding(inputs, range(2))
        layer(w)
        return [qml.expval(qml.Z(k)) for k in range(2)]

    def slopes(node, is_first):
        torch.manual_seed(0)
        quantum = qml.qnn.TorchLayer(node, {"w": (3,)})
        model = quantum if is_first else torch.nn.Sequential(torch.nn.Linear(2, 2), quantum)
        (model(torch.rand(5, 2)) ** 2).sum().backward()
        return torch.cat([each.grad.ravel() for each in model.parameters()])

    ours, theirs = on_both(circuit)
    for node in (ours, ours.update(device_vjp=True)):
        for is_first in (True, False):
            assert_allclose(slopes(node, is_first), slopes(theirs, is_first), atol=1e-5)


def test_a_second_derivative_in_torch_is_right_or_an_error():
    torch = pytest.importorskip("torch")
    functional, w = torch.autograd.functional, torch.tensor(np.array(W))

    def circuit(w):
        layer(w)
        return qml.expval(qml.Z(1))

    ours, theirs = on_both(circuit)
    for node in (ours, ours.update(device_vjp=True)):
        with pytest.raises(DeviceError, match="max_diff=2"):
            functional.hessian(node, w)
    want = functional.hessian(theirs, w)
    assert_allclose(functional.hessian(ours.update(max_diff=2), w), want, atol=1e-7)
    # This differentiates a gradient by its cotangent, and so needs only the first derivative.
    assert_allclose(functional.jvp(ours, w, w)[1], functional.jvp(theirs, w, w)[1], atol=1e-7)


def test_the_methods_of_the_device_itself():
    ops = [qml.RX(0.3, 0), qml.RY(0.5, 1), qml.CRZ(0.7, [0, 1])]
    tape = qml.tape.QuantumScript(ops, [qml.expval(qml.X(1)), qml.expval(qml.Y(0))], None, [0, 2])
    ours, theirs = qml.device("qiln.qubit"), qml.device("default.qubit")
    assert_allclose(ours.compute_derivatives(tape), theirs.compute_derivatives(tape), atol=1e-12)
    for method in ("execute_and_compute_jvp", "execute_and_compute_vjp"):
        assert_allclose(*(getattr(each, method)(tape, (2.0, -1.0)) for each in (ours, theirs)))
    with pytest.raises(DeviceError, match="QubitUnitary"):
        ours.compute_derivatives(tape.copy(operations=[*ops, qml.QubitUnitary(np.eye(2), 0)]))
    with pytest.raises(DeviceError, match="shots"):
        ours.compute_derivatives(tape.copy(shots=5))
