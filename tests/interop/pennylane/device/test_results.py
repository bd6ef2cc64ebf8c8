"""`qiln.qubit` gives what `default.qubit` gives."""

import ast
from itertools import pairwise
from pathlib import Path

import numpy as np
import pennylane as qml
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from pennylane.exceptions import DeviceError, WireError
from scipy.stats import unitary_group

import qiln
from qiln.interop.pennylane import device as package
from qiln.interop.pennylane.device.encoding import TABLED
from qiln.simulators.statevector import programs

U2, U4 = (unitary_group.rvs(n, random_state=n) for n in (2, 4))
HERMITIAN = U4 + U4.conj().T


def both(function, wires=None, shots=None, **options):
    """The results on the two devices. The oracle is exact unless it is given `shots` too."""
    return [
        qml.QNode(function, qml.device(name, wires=wires, seed=1), shots=shots, **options)()
        for name in ("qiln.qubit", "default.qubit")
    ]


def same(ours, theirs, atol=1e-12):
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            same(*pair, atol)
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        total = sum(theirs.values())
        assert_allclose([*ours.values()], [*theirs.values()], atol=atol * total)
    else:
        assert np.shape(ours) == np.shape(theirs)
        assert_allclose(ours, theirs, atol=atol)


def scramble(wires):
    for k, wire in enumerate(wires):
        qml.Rot(0.3 + k, 0.7 + k / 3, 0.2 * k, wire)
    for pair in pairwise(wires):
        qml.CNOT(pair)


def test_every_gate_of_the_table_with_each_modifier():
    def circuit():
        scramble(range(6))
        for kind in TABLED:
            angles = [0.4, 1.1, -0.8][: kind.num_params] + ["XZY"] * (kind is qml.PauliRot)
            wires = [3, 0, 4, 1][: kind.num_wires or 3]
            with qml.QueuingManager.stop_recording():
                op = kind(*angles, wires=wires)
            qml.apply(op)
            qml.ops.Controlled(qml.ops.Adjoint(op), [5, 2], [0, 1])
            qml.ops.Adjoint(qml.ops.Controlled(op, [2]))
        return qml.state()

    same(*both(circuit))


def test_operators_outside_the_table():
    def circuit():
        qml.StatePrep(U4[0], [4, 1])
        scramble(range(6))
        qml.QubitUnitary(U4, [3, 0])
        qml.ControlledQubitUnitary(U2, [1, 5, 2], control_values=[0, 1])
        qml.adjoint(qml.QubitUnitary(U4, [1, 2]))
        qml.QubitUnitary(scipy.sparse.csr_matrix(U2), 4)
        qml.DiagonalQubitUnitary(np.exp(1j * np.arange(4)), [5, 0])
        qml.MultiControlledX([0, 3, 1], control_values=[1, 0])
        qml.adjoint(qml.QFT(range(6)))
        qml.OrbitalRotation(0.3, [2, 0, 1, 5])
        qml.pow(qml.X(1), 0.3)
        qml.exp(qml.X(0) + qml.Z(0) @ qml.Y(2), 0.4j)
        qml.BasisState(np.array([1, 0]), [2, 3])
        qml.StatePrep(U2[0], 6)
        qml.Barrier()
        qml.Snapshot()
        return qml.state()

    same(*both(circuit))


@pytest.mark.parametrize("wires", [None, ["c", 7, "a", "idle", "b"]])
def test_exact_measurements_on_labels(wires):
    def circuit():
        scramble(["a", "b", "c"])
        hermitian, pair = qml.Hermitian(HERMITIAN, ["c", "a"]), ["b", "a"]
        observables = [
            qml.Hamiltonian([0.3, -2, 1], [qml.X("a") @ qml.Y("c"), qml.Z(7), qml.I("a")]),
            qml.H("b"),
            0.5 * hermitian @ qml.Y("b") + qml.X("a"),
            qml.Projector([0, 1], pair),
            qml.Projector(U4[1], pair),
        ]
        sparse = qml.SparseHamiltonian(scipy.sparse.csr_matrix(HERMITIAN), pair)
        return [
            *(measure(each) for each in observables for measure in (qml.expval, qml.var)),
            qml.expval(sparse),
            qml.probs(),
            qml.probs(pair),
            qml.probs(op=qml.Y("c") @ qml.X("a")),
            qml.state(),
            qml.density_matrix(pair),
            qml.vn_entropy("a"),
            qml.mutual_info(["a"], ["c"]),
        ]

    same(*both(circuit, wires), 1e-10)


@pytest.mark.parametrize("order", [[1, 0], [2, 0], []])
def test_the_wire_order_of_a_device_without_wires(order):
    def circuit():
        scramble(order)
        return qml.state()

    same(*both(circuit))


@pytest.mark.parametrize("size", [1, 3])
def test_broadcasting(size):
    def circuit():
        qml.AmplitudeEmbedding(U4[:size], [0, 1])
        qml.Rot(np.linspace(0.1, 1, size), 0.2, 0.3, 0)
        qml.QubitUnitary(np.array([U2, U2.T, U2 @ U2])[:size], 1)
        return qml.expval(qml.Y(0)), qml.probs([1]), qml.state()

    same(*both(circuit))


def test_samples_have_the_statistics_and_the_shapes():
    def circuit():
        scramble(range(3))
        qml.RX(np.array([0.1, 2.0]), 0)
        mixed = qml.Hermitian(HERMITIAN, [2, 0]) + 0.5 * qml.Y(1)
        paulis = qml.X(0) @ qml.Y(1) - 0.5 * qml.Z(0) + qml.I(0)
        moments = [qml.expval(mixed), qml.expval(paulis), qml.var(paulis), qml.var(2 * qml.Y(2))]
        counts = [qml.counts(wires=[2, 0], all_outcomes=True), qml.counts(qml.X(1))]
        return *moments, *counts, qml.probs([1, 0]), qml.probs(op=qml.Y(0))

    same(*both(circuit, shots=(20_000, 10_000)), atol=0.08)


def test_commuting_samples_come_from_the_same_shots():
    def circuit():
        qml.H(0)
        qml.CNOT([0, 1])
        qml.H(2)
        bits = qml.sample(wires=[1, 0], dtype="int8")
        return bits, qml.sample(qml.Z(0)), qml.sample(-3 * qml.X(2))

    (bits, signs, scaled), theirs = both(circuit, shots=50)
    assert [(x.shape, x.dtype) for x in (bits, signs, scaled)] == [
        (x.shape, x.dtype) for x in theirs
    ]
    assert set(signs) == {1, -1} and set(scaled) == {-3}
    assert (1 - 2 * bits == signs[:, None]).all()
    assert (both(circuit, shots=50)[0][0] == bits).all()


def test_a_classical_shadow():
    def circuit():
        qml.H(0)
        qml.CNOT([0, 1])
        return qml.shadow_expval(qml.X(0) @ qml.X(1)), qml.classical_shadow([0, 1])

    (value, shadow), _ = both(circuit, shots=2000)
    assert abs(value - 1) < 0.3 and shadow.shape == (2, 2000, 2)


def feed_forward(postselect=None):
    scramble(range(3))
    first = qml.measure(0, reset=True)
    qml.cond(first, qml.RY, qml.RX)(0.8, 0)
    second = qml.measure(1, postselect=postselect)
    qml.cond(first & ~second, qml.QFT)([2, 1])
    third = qml.measure(0)
    return (
        qml.expval(qml.X(2) @ qml.Z(0)),
        qml.var(qml.Z(1)),
        qml.probs([2, 0]),
        qml.expval(0.5 * first + third),
        qml.var(first),
        qml.probs(op=[third, first]),
    )


@pytest.mark.parametrize("postselect", [None, 1])
@pytest.mark.parametrize(
    ("method", "shots"), [(None, None), ("deferred", None), (None, 20_000), ("deferred", 20_000)]
)
def test_mid_circuit_measurements_need_no_spare_wires(method, shots, postselect):
    node = qml.QNode(feed_forward, qml.device("qiln.qubit", 3, seed=2), mcm_method=method)
    exact = qml.QNode(feed_forward, qml.device("default.qubit"))(postselect)
    same(qml.set_shots(node, shots)(postselect), exact, 0.04 if shots else 1e-12)


def test_the_shots_of_a_postselection():
    def circuit():
        qml.H(0)
        qml.H(1)
        qml.measure(0, postselect=1)
        outcome = qml.measure(1)
        return qml.sample(wires=[0, 1]), qml.sample(outcome), qml.counts(outcome)

    node = qml.QNode(circuit, qml.device("qiln.qubit", seed=3), shots=[200, 100])
    for (bits, outcomes, counts), shots in zip(node(), (200, 100), strict=True):
        assert 0.3 * shots < len(bits) < 0.7 * shots and bits[:, 0].all()
        assert (bits[:, 1] == outcomes).all() and (np.diff(outcomes) < 0).any()
        assert counts == {0: len(bits) - outcomes.sum(), 1: outcomes.sum()}
    assert len(node.update(postselect_mode="fill-shots")()[1][0]) == 100


def test_an_impossible_postselection_gives_nan():
    def circuit():
        qml.measure(0, postselect=1)
        return qml.expval(qml.Z(0)), qml.probs([0])

    for shots in (None, 5):
        value, chances = qml.QNode(circuit, qml.device("qiln.qubit"), shots=shots)()
        assert np.isnan(value) and np.isnan(chances).tolist() == [True, True]


def test_many_measurements_of_one_wire():
    @qml.qnode(qml.device("qiln.qubit", wires=1))
    def circuit():
        for _ in range(1101):
            qml.X(0)
            qml.measure(0)
        return qml.expval(qml.Z(0))

    assert circuit() == -1


def test_a_batch_and_an_entropy_after_a_measurement():
    def circuit(measurement):
        qml.RY(np.array([0.4, 1.3]), 0)
        qml.cond(qml.measure(0), qml.H)(1)
        return measurement()

    same(*both(lambda: circuit(lambda: qml.expval(qml.Z(1)))))
    same(*both(lambda: circuit(lambda: qml.purity(1))))


def test_dynamic_wires_and_graph_decompositions():
    def circuit():
        scramble(range(5))
        qml.ctrl(qml.QFT(range(5)), 5, [0])
        with qml.allocate(1, restored=True) as spare:
            qml.CNOT([0, spare[0]])
            qml.CRX(0.4, [spare[0], 1])
            qml.CNOT([0, spare[0]])
        return qml.probs([0, 1])

    with qml.decomposition.toggle_graph_ctx(True):
        same(*both(circuit, 7))


def test_a_new_circuit_compiles_nothing():
    def run(qubits, gates, terms):
        ops = [qml.RX(0.1, k % qubits) for k in range(gates)]
        ops += [qml.QubitUnitary(U2, 0)] * (gates == 5)
        observable = qml.Hamiltonian(range(1, terms + 1), [qml.Z(k) for k in range(terms)])
        qml.execute([qml.tape.QuantumScript(ops, [qml.expval(observable)])], device)
        return programs.evolve.stats.compiles, programs.expectations.stats.compiles

    device = qml.device("qiln.qubit")
    before = run(3, 4, 2)
    assert {run(*sizes) for sizes in [(1, 0, 1), (1, 1, 1), (2, 5, 2), (14, 30, 5)]} == {before}


def test_single_precision_and_compiled_callers():
    def circuit():
        scramble(range(3))
        return qml.state(), qml.var(qml.Hermitian(HERMITIAN, [0, 2]))

    expected = qml.QNode(circuit, qml.device("default.qubit"))()
    node = qml.QNode(circuit, qml.device("qiln.qubit", wires=3, c_dtype=np.complex64))
    with qiln.disable_jit():
        assert node()[0].dtype == np.complex64
        same(node(), expected, 1e-5)
    node = qml.QNode(circuit, qml.device("qiln.qubit", wires=3))
    same(qiln.evaluate(qiln.capture(node)()), expected)


class TooSmall(qml.operation.Operation):
    @staticmethod
    def compute_matrix():
        return U2


@pytest.mark.parametrize(
    ("op", "measurement", "shots", "error", "words"),
    [
        (qml.X(70), qml.probs([0]), None, WireError, "70"),
        (qml.BitFlip(0.1, 0), qml.probs([0]), None, DeviceError, "BitFlip.*qiln.qubit"),
        (qml.X(0), qml.sample(wires=0), None, DeviceError, "needs shots"),
        (qml.X(0), qml.state(), 5, DeviceError, "finite shots"),
        (qml.RX(1j, 0), qml.probs([0]), None, DeviceError, "real"),
        (TooSmall([0, 1]), qml.probs([0]), None, ValueError, r"2 wires.*\(2, 2\)"),
        (qml.QubitUnitary(2 * U2, 0), qml.probs([0]), 5, ValueError, "sum to"),
        (qml.X(0), qml.probs(), None, MemoryError, "70 qubits"),
    ],
)
def test_bad_circuits(op, measurement, shots, error, words):
    tape = qml.tape.QuantumScript([op], [measurement], shots=shots)
    with pytest.raises(error, match=words):
        qml.execute([tape], qml.device("qiln.qubit", wires=70))


def test_the_device_uses_nothing_private_of_pennylanes():
    """`_replace` is a named tuple's, and `_value` is in a box of Autograd's."""
    for path in Path(package.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("qiln.interop"):
                assert node.module.startswith(package.__name__), path
            if isinstance(node, ast.Attribute) and node.attr.startswith("_"):
                is_own = ast.unparse(node.value) == "self" or node.attr.endswith("__")
                assert is_own or node.attr in ("_replace", "_value"), (path, node.attr)
