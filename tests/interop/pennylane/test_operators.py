"""Each operator gives PennyLane's state, with its phase, and compiles once for all angles."""

import numpy as np
import pennylane as qml
import pytest
import scipy.sparse
from pennylane_oracle import agree, close, node
from quantum_oracle import entangle, unitary

U2, U4 = unitary(2), unitary(4)
ISING = qml.Hamiltonian([0.5, -0.8, 0.3], [qml.X(0) @ qml.X(1), qml.Z(1), qml.Y(2)])
DIAGONAL = 0.4 * qml.Z(0) @ qml.Z(1) + 0.2 * qml.Z(2) + 0.7 * qml.I(0)
ALL = range(4)
NAMED = sorted(
    name
    for name, kind in vars(qml).items()
    if isinstance(kind, type)
    and issubclass(kind, qml.operation.Operation)
    and kind.__module__.startswith(("pennylane.ops.qubit", "pennylane.ops.op_math"))
    and isinstance(kind.num_wires, int)
    and isinstance(kind.num_params, int)
)


class Swirl(qml.operation.Operation):
    def __init__(self, angle, wires, flip=False):
        self._hyperparameters = {"flip": flip}
        super().__init__(angle, wires=wires)

    @staticmethod
    def compute_decomposition(angle, wires, flip):
        turn = qml.RY(np.sin(angle), wires[0])
        return [turn, qml.CNOT(wires)] if flip else [turn]


class RX(qml.operation.Operation):
    """It has only a matrix, and not that of its namesake."""

    num_wires = 1

    @staticmethod
    def compute_matrix(angle):
        return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def layer(angle):
    for wire in range(3):
        qml.RY(angle * wire, wire)
        qml.CZ([wire, (wire + 1) % 3])


CASES = {
    "matrices": lambda x: (
        qml.QubitUnitary(U4, [2, 0]),
        qml.ControlledQubitUnitary(U2, [1, 3, 0], control_values=[0, 1]),
        qml.DiagonalQubitUnitary(np.exp(1j * x[:2]), 1),
        qml.QubitUnitary(qml.matrix(qml.RX(x[0], 0) @ qml.RY(x[1], 1)), [1, 2]),
        qml.BlockEncode([[0.1, 0.2], [0.3, 0.4]], [0, 1]),
    ),
    "words": lambda x: (
        qml.PauliRot(x[0], "XIY", [2, 0, 1]),
        qml.MultiRZ(x[1], [0, 3]),
        qml.GlobalPhase(x[2]),
        qml.PCPhase(x[3], 3, [0, 1]),
        qml.MultiControlledX([0, 1, 2, 3], control_values=[1, 0, 1]),
        qml.Barrier(ALL),
        qml.Snapshot(),
    ),
    "adjoint": lambda x: (
        qml.adjoint(qml.RX(x[0], 0)),
        qml.adjoint(qml.S)(1),
        qml.adjoint(qml.T(2), lazy=False),
        qml.adjoint(layer)(x[1]),
        qml.adjoint(qml.adjoint(qml.QFT(ALL))),
    ),
    "ctrl": lambda x: (
        qml.ctrl(qml.RY(x[0], 0), [1, 2], [0, 1]),
        qml.ctrl(layer, [3], [0])(x[1]),
        qml.ctrl(qml.adjoint(layer), 3)(x[2]),
        qml.ctrl(qml.GlobalPhase(x[3]), 2),
        qml.ctrl(qml.QFT, 0)(wires=[1, 2]),
    ),
    "pow": lambda x: (
        qml.pow(qml.RX(x[0], 0), 3),
        qml.pow(qml.IsingXY(x[1], [0, 1]), -2),
        qml.X(2) ** 0.5,
        qml.pow(qml.RZ(x[2], 1), 0.3),
        qml.pow(qml.QubitUnitary(U2, 3), 0.5),
    ),
    "exp": lambda x: (
        qml.exp(qml.X(0) @ qml.Y(1), 1j * x[0]),
        qml.evolve(ISING, x[1]),
        qml.exp(DIAGONAL, -1j * x[2]),
        qml.evolve(x[0] * qml.X(0) + x[3] * qml.Z(0), 0.7),
    ),
    "products": lambda x: (
        qml.prod(qml.RX(x[0], 0), qml.H(0), qml.CNOT([0, 1])),
        qml.X(0) @ qml.Y(0),
        1j * qml.Y(2),
        qml.sum(0.6 * qml.X(3), 0.8 * qml.Z(3)),
        qml.prod(layer)(x[1]),
        qml.change_op_basis(qml.H(0), qml.RZ(x[2], 0)),
    ),
    "subclasses": lambda x: (
        Swirl(x[0], [0, 1], flip=True),
        qml.adjoint(Swirl(x[1], [2, 1])),
        qml.ctrl(RX(x[2], wires=3), 0),
    ),
    "embeddings": lambda x: (
        qml.AngleEmbedding([x[0], 0.3], ALL, rotation="Y"),
        qml.IQPEmbedding(x[:3], range(3), n_repeats=2),
        qml.QAOAEmbedding(x[:2], x[:3].reshape(1, 3), [0, 1]),
        qml.BasisEmbedding(5, ALL),
    ),
    "layers": lambda x: (
        qml.BasicEntanglerLayers(x.reshape(2, 2), [3, 1], rotation=qml.RY),
        qml.StronglyEntanglingLayers(np.ones((2, 3, 3)) * x[0], range(3), imprimitive=qml.CZ),
        qml.TTN(ALL, 2, lambda w, wires: qml.CRY(w[0], wires), 1, x[:3].reshape(3, 1)),
        qml.RandomLayers(x.reshape(2, 2), ALL, seed=3),
        qml.SimplifiedTwoDesign(x[:2], x[2:].reshape(1, 1, 2), [0, 1]),
    ),
    "states": lambda x: (
        qml.StatePrep(x / np.linalg.norm(x), [0, 1]),
        qml.MottonenStatePreparation(np.array([0, 0, 1j * np.cos(x[0]), np.sin(x[0])]), [1, 2]),
        qml.adjoint(qml.AmplitudeEmbedding)(x[:3], [2, 3], pad_with=0.5),
    ),
    "chemistry": lambda x: (
        qml.UCCSD(x.reshape(2, 2), ALL, [[0, 1, 2]], [[[0, 1], [2, 3]]], np.array([1, 1, 0, 0]), 2),
        qml.FermionicSingleExcitation(x[0], [3, 1, 0]),
        qml.FermionicDoubleExcitation(x[1], [2, 0], [3, 1]),
        qml.AllSinglesDoubles(x[:2], ALL, np.array([1, 1, 0, 0]), [[0, 2]], [[0, 1, 2, 3]]),
    ),
    "evolution": lambda x: (
        qml.ApproxTimeEvolution(ISING, x[0], 3),
        qml.TrotterProduct(ISING, x[1], n=3, order=2),
        qml.CommutingEvolution(DIAGONAL, x[2]),
        qml.qaoa.cost_layer(x[3], qml.Hamiltonian(x[:2], [qml.Z(0), qml.Z(1) @ qml.Z(2)])),
    ),
    "subroutines": lambda x: (
        qml.ControlledSequence(qml.RX(x[0], 3), control=[0, 1]),
        qml.Select([qml.X(2), qml.RY(x[1], 3)], control=[0]),
        qml.Permute([2, 0, 1], range(3)),
        qml.Adder(3, range(3)),
        qml.Reflection(qml.H(0), x[2]),
        qml.QSVT(qml.H(0), [qml.RZ(x[0], 0), qml.RZ(x[3], 0)]),
    ),
}
FIRST, SECOND = np.array([0.3, -0.8, 1.1, 0.6]), np.array([-1.2, 0.4, 0.2, 0.9])


def on_a_general_state(gates):
    def circuit(x):
        entangle(qml)
        gates(x)
        return qml.state()

    return node(circuit, 4)


def test_the_gates_with_fixed_numbers_of_wires():
    def gates(x):
        for kind in kinds:
            kind(*x[: kind.num_params], wires=[2, 0, 3, 1][: kind.num_wires])

    kinds = [getattr(qml, name) for name in NAMED]
    assert len(kinds) > 45
    agree(on_a_general_state(gates), FIRST)


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    circuit = on_a_general_state(CASES[name])
    compiled = agree(circuit, FIRST)
    close(compiled(SECOND), circuit(SECOND))
    assert compiled.stats.compiles == 1


def test_a_matrix_that_pennylane_must_know():
    def gates(x):
        turn = np.array([[np.cos(x[0]), -np.sin(x[0])], [np.sin(x[0]), np.cos(x[0])]])
        qml.BasisRotation([0, 1], turn)
        qml.BasisRotation([2, 3], turn[::-1])

    circuit = on_a_general_state(gates)
    close(agree(circuit, FIRST)(SECOND), circuit(SECOND))


def test_observables():
    sparse = scipy.sparse.csr_matrix(qml.matrix(ISING))

    def circuit(x):
        entangle(qml)
        observables = [
            ISING,
            qml.Hadamard(0) @ qml.Z(1),
            qml.dot(x[:2], [qml.X(0), qml.Y(1) @ qml.Z(3)]),
            qml.Hamiltonian([x[0], 2.0], [qml.Hadamard(0), qml.Hermitian(U2 + U2.conj().T, 2)]),
            x[1] * qml.X(1) - qml.Z(2) / x[2] + 1.5,
            sum(qml.Z(k) @ qml.Z(k + 1) for k in range(3)),
            qml.Projector([1, 0], [3, 1]),
            qml.Projector(U4[0], [0, 2]),
            qml.pow(qml.X(0) + qml.Z(0), 2),
            qml.SparseHamiltonian(sparse, range(3)),
        ]
        return [qml.expval(each) for each in observables] + [qml.var(ISING)]

    compiled = agree(node(circuit, 4), FIRST)
    close(compiled(SECOND), node(circuit, 4)(SECOND))
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize("exponent", [np.uint8(2), np.int8(-128), np.True_])
def test_a_power_whose_exponent_has_no_negative_in_its_dtype(exponent):
    def circuit(exponents):
        qml.pow(qml.RX(0.3, 0), exponents[0])
        return qml.expval(qml.Y(0))

    agree(node(circuit), np.array([exponent]))
