"""PennyLane's derivatives and arrays in compiled code, and qiln's derivatives of its QNodes."""

import numpy as np
import pennylane as qml
import pytest
from oracle import central_difference
from pennylane import numpy as pnp
from pennylane_oracle import agree, close, node

import qiln

ISING = qml.Hamiltonian([0.5, -0.8, 0.3], [qml.X(0) @ qml.X(1), qml.Z(1), qml.Y(2)])
X = pnp.array([0.3, -0.8, 1.1, 0.6], requires_grad=True)


@node
def energy(x):
    qml.AmplitudeEmbedding(x, [0, 1], normalize=True)
    qml.TrotterProduct(ISING, x[0], n=3)
    return qml.expval(qml.Hamiltonian(x[1:3], [qml.Z(0), qml.Y(1)]))


@node
def pair(a, b):
    qml.RX(a[0], 0)
    qml.RY(b[1], 0)
    return qml.probs(0)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning:autograd")
def test_grad_made_inside_or_outside():
    want = qml.grad(energy)(X)
    close(qiln.jit(qml.grad(energy))(X), want)
    close(qiln.grad(energy)(X), want)
    close(qiln.jit(lambda x: qml.value_and_grad(energy)(x))(X.numpy()), (energy(X), want))


def test_requires_grad_chooses_the_arguments():
    compiled = agree(qml.jacobian(pair), X, 2 * X)
    frozen = pnp.array([1.0, 2.0], requires_grad=False)
    close(compiled(frozen, X), qml.jacobian(pair)(frozen, X))
    agree(lambda x: qml.jacobian(pair)(x, pnp.array([1.0, 2.0], requires_grad=False)), X)
    agree(lambda x: qml.jacobian(pair, argnums=[0, 1])(x, 2 * x), X)
    with pytest.raises(qiln.CompileError, match="Pass argnums="):
        qiln.jit(lambda x: qml.jacobian(pair)(2 * x, 3 * x))(X)


def test_without_tensors_the_first_argument_is_differentiated():
    close(qiln.jit(qml.jacobian(pair))(X.numpy(), X.numpy()), qml.jacobian(pair, 0)(X, X))


def test_jvp_vjp_and_second_derivatives():
    matrix, direction = qml.jacobian(pair, 1)(X, X), np.arange(4.0)

    @qiln.jit
    def products(x):
        forwards = qml.jvp(pair, [x, x], [direction], argnums=1)[1]
        return forwards, qml.vjp(pair, [x, x], direction[:2], argnums=[1])[1]

    close(products(X), (matrix @ direction, (direction[:2] @ matrix,)))
    agree(qml.jacobian(qml.grad(lambda x: pair(x, x)[0])), X)


def test_gradients_through_outcomes_and_with_shots():
    def body(x):
        qml.RX(x[0], 0)
        qml.cond(qml.measure(0) == 0, qml.RY, qml.RX)(x[1], 1)
        return qml.expval(qml.Z(1) + qml.X(1))

    agree(qml.grad(node(body, None)), X)
    noisy = qiln.jit(qml.jacobian(qml.set_shots(pair, 20_000), 0), seed=1)
    close(noisy(X, X), qml.jacobian(pair, 0)(X, X), atol=0.02)


@pytest.mark.parametrize(
    "gate", [lambda x: qml.evolve(ISING, x[0]), lambda x: qml.SpecialUnitary(x[:3], 1)]
)
def test_exponentials_against_finite_differences(gate):
    @node
    def circuit(x):
        qml.RY(0.4, 1)
        gate(x)
        return qml.expval(qml.X(1) + qml.Z(0))

    x = X.numpy()
    want = [(circuit(x + step) - circuit(x - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    close(qiln.grad(circuit)(x), np.array(want))


def test_pennylane_numpy():
    def function(x):
        made = pnp.stack([x[0], pnp.pi]) + pnp.array([x[1], 1.0], requires_grad=False)
        return pnp.sum(pnp.sin(x) ** 2) + pnp.linalg.norm(x), made, x.numpy(), x.requires_grad

    agree(function, X)


def test_pennylane_math():
    math = qml.math

    def function(x):
        state = math.cast(x / math.norm(x), complex)
        matrix = math.dm_from_state_vector(state)
        return (
            math.stack([x[0], math.sum(math.sin(x))]),
            math.where(x > 0, math.dot(x, x), math.mean(x)),
            math.expm(3 * math.reshape(x, (2, 2))),
            math.reduce_dm(matrix, [1]),
            math.vn_entropy(matrix, [0]),
            math.fidelity_statevector(state, state[::-1]),
        )

    compiled = agree(function, X.numpy())
    close(compiled(np.arange(4.0) / 4), function(np.arange(4.0) / 4))
    assert compiled.stats.compiles == 1


def two_orders(function, x):
    """The gradient is PennyLane's by differences, and the Hessian is that of the gradient."""
    gradient = qiln.grad(function)
    close(gradient(x), central_difference(function, x), 1e-6)
    close(qiln.jacfwd(gradient)(x), central_difference(gradient, x), 1e-6)


def test_an_evolution_is_smooth_in_its_couplings():
    ring = qml.sum(*[qml.Z(k) @ qml.Z((k + 1) % 3) for k in range(3)])
    field = qml.sum(*map(qml.X, range(3)))

    @node
    def circuit(c):
        qml.RY(0.3, 0)
        qml.evolve(c[0] * ring + c[1] * field, 0.8)
        return qml.expval(qml.Z(0) @ qml.Z(1))

    for point in ([0.4, 0.9], [0.0, 0.0]):
        two_orders(circuit, np.array(point))


def test_an_exponential_that_is_measured_need_not_be_unitary():
    circuit = node(lambda c: qml.expval(qml.exp(c[0] * qml.X(0) + c[1] * qml.Z(0), 1.0)))
    agree(circuit, np.array([0.4, 0.9]))


def test_an_entropy_is_smooth_where_eigenvalues_repeat():
    @node
    def circuit(x):
        qml.RY(np.pi / 2 + x[0], 0)
        qml.CNOT([0, 1])
        qml.CRX(x[1], [1, 0])
        return qml.vn_entropy([0, 2], log_base=2)

    for point in ([0.4, 0.9], [0.0, 0.0]):
        two_orders(circuit, np.array(point))


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
def test_metrics_include_the_classical_jacobian():
    @node
    def circuit(a, data, b):
        qml.RX(data, 0)
        qml.RY(a**2, 0)
        qml.CRY(2 * b[1], [0, 1])
        qml.RX(b[0] * a, 1)
        return qml.probs()

    def both(*args):
        fisher = qml.gradients.quantum_fisher(circuit)(*args)
        return fisher, qml.adjoint_metric_tensor(qml.transforms.merge_rotations(circuit))(*args)

    compiled = agree(both, pnp.array(0.5), 0.3, X[:2].copy())
    others = pnp.array(0.1), 0.7, X[2:].copy()
    close(compiled(*others), both(*others))
    assert compiled.stats.compiles == 1


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
def test_a_metric_of_weights_that_a_loop_carries():
    def descend(w, steps):
        for _ in range(steps):
            w = w - qml.adjoint_metric_tensor(pair)(w, np.ones(2))[0]
        return w

    agree(descend, X, 3)


@pytest.mark.parametrize(
    "transform",
    [
        qml.metric_tensor,
        qml.gradients.classical_fisher,
        lambda circuit: qml.adjoint_metric_tensor(circuit, hybrid=False),
    ],
)
def test_the_other_metrics_are_pennylanes(transform):
    circuit = node(lambda w: (qml.RX(2 * w[1], 0), qml.RY(w[0], 0), qml.probs(0))[2])
    with pytest.warns(qiln.PerformanceWarning):
        agree(transform(circuit), X)
