"""Gates, templates, modifiers and observables, against PennyLane."""

import re
from pathlib import Path

import numpy as np
import pennylane
import pytest
from oracle import central_difference, define, listed, rand
from quantum_oracle import close, entangle, node, unitary

import qiln
from qiln.ops.quantum.gates import GATES

ARGUMENTS = rand(3), unitary(4), 2


def body_of(statements, result, first="entangle(qp)"):
    body = define(f"def f(qp, x, u, k):\n    {first}\n    {statements}\n    return {result}\n")
    body.__globals__.update(entangle=entangle, ladder=ladder)
    return body


def ladder(qp, x, k):
    """It has a loop, a carried variable and a branch."""
    angle = x[0]
    for i in range(k + 1):
        angle = angle * 2 + x[i]
        if angle > 0:
            qp.CRY(angle, wires=[2, 3])
        qp.Rot(angle, x[1], 0.3, wires=2 + i % 2)
    qp.GlobalPhase(angle)


STATEMENTS = listed("""
(qp.X(0), qp.Y(k), qp.Z(3), qp.H(1), qp.I(0), qp.Identity([0, 1]))
(qp.CPhase(x[0], [k, 0]), qp.SQISW([0, 1]))
qp.GlobalPhase(x[0]); qp.ctrl(qp.GlobalPhase(x[0]), [0, k], [1, 0]); qp.RX(phi=x[0], wires=[k])
qp.PauliRot(x[0], "YIYZ", [3, 0, 1, k]); qp.PauliRot(x[0], "YYY", [3, 0, 1])
qp.PauliRot(x[1], "II", [0, 1])
qp.MultiRZ(x[0], wires=range(k + 1)); qp.MultiControlledX([3, k, 0, 1], control_values=[0, 1, 0])
qp.MultiControlledX(wires=range(k + 1)); qp.QubitUnitary(u, wires=[3, k])
qp.adjoint(qp.QubitUnitary(u, [0, 1]))
qp.ControlledQubitUnitary(u, [1, 3, 0, k], control_values=[0, 1])
qp.DiagonalQubitUnitary(np.exp(1j * x[[0, 1, 2, 0]]), [k, 1])
qp.QFT(wires=range(k + 1)); qp.adjoint(qp.QFT(wires=[3, 0, 1]))
qp.AngleEmbedding(x, range(4), rotation="Y")
qp.BasicEntanglerLayers(np.outer(x, x), [3, 1, 0])
qp.BasicEntanglerLayers(x[None, :2], [k, 1], qp.RY)
qp.StronglyEntanglingLayers(x[:, None, None] * np.outer(x, x), [3, 1, 0])
qp.GroverOperator([3, k, 0])
qp.StronglyEntanglingLayers(np.outer(x, x)[None], [3, 1, 0], ranges=[2], imprimitive=qp.CZ)
qp.FlipSign(5, wires=[3, 0, 1]); qp.FlipSign([0, 1], wires=[k, 1])
qp.X(0) @ qp.Y(0) @ qp.RX(x[0], 0)
qp.ApproxTimeEvolution(qp.Hamiltonian(x, [qp.X(0) @ qp.Y(k), qp.Z(1), qp.I(0)]), x[0], k)
qp.adjoint(ladder)(qp, x, k); qp.ctrl(ladder, [0, 1], [0, 1])(qp, x, k)
qp.apply(qp.adjoint(qp.S(k)))
qp.ctrl(qp.adjoint(qp.ctrl(ladder, 0)), 1, 0)(qp, x, k)
qp.adjoint(qp.adjoint(qp.U3))(x[0], x[1], x[2], 0)
qp.adjoint(lambda: (qp.H(0), qp.ctrl(qp.QubitUnitary, 0)(u, [1, k]), ladder(qp, x, k)))()
""")


@pytest.mark.parametrize("statements", STATEMENTS)
def test_operation(statements):
    body = body_of(statements, "qp.state()")
    ours, theirs = node(qiln, body), node(pennylane, body)
    close(ours(*ARGUMENTS), theirs(*ARGUMENTS))
    jacobian = qiln.jacrev(lambda *args: ours(*args).imag)(*ARGUMENTS)
    close(jacobian, central_difference(lambda *args: theirs(*args).imag, *ARGUMENTS), 1e-7)


@pytest.mark.parametrize(
    "statements",
    listed("""
    qp.BasisState([1, 0, 1], [3, 0, k]); qp.BasisState(5, wires=range(4))
    qp.BasisEmbedding(x > 0, range(3))
    qp.StatePrep(u[0], [k, 0]); (qp.H(1), qp.StatePrep(u[:, 1], [3, 0]))
    qp.AmplitudeEmbedding(x, [1, 3], pad_with=0.5)
    qp.AmplitudeEmbedding(np.append(x, 2), range(k), normalize=True)
    """),
)
def test_preparation(statements):
    body = body_of(statements, "qp.state()", first="pass")
    close(node(qiln, body)(*ARGUMENTS), node(pennylane, body)(*ARGUMENTS))


def test_every_gate_is_tried():
    text = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert not [name for name in qiln.quantum.OPERATIONS if not re.search(rf"\b{name}\b", text)]
    assert set(GATES) <= set(qiln.__all__)


OBSERVABLES = listed("""
qp.Hadamard(k); qp.Identity(0); qp.X(0) @ qp.Y(k) @ qp.H(1); qp.X(0) @ qp.Z(0) @ qp.X(0)
-qp.Z(1) / 2 + 3 - qp.X(k)
x[0] * qp.Z(0) + qp.X(1) * x[1]; qp.Hamiltonian(x, [qp.Z(0), qp.X(1) + qp.Y(k), qp.Y(0) @ qp.Y(3)])
qp.sum(qp.s_prod(x[0], qp.Y(0)), qp.prod(qp.Z(1), qp.Z(3))); qp.dot([x[0], 2], [qp.Z(0), qp.X(0)])
qp.Hermitian(u * x[0] + u.conj().T * x[0], [k, 0])
qp.Hermitian(u + u.conj().T, [3, 0]) @ qp.Y(1) + x[0] * qp.Z(0)
qp.Projector([1, 0], [3, k]); qp.Projector(u[0], [0, 1]); 2 * qp.Projector([1, 0], [3, 1]) @ qp.X(0)
sum(x[i] * qp.Z(i) for i in range(k + 1)); qp.Z(0) if x[0] > 0 else qp.X(1)
""")


@pytest.mark.parametrize("observable", OBSERVABLES)
def test_observable(observable):
    body = body_of("qp.RY(x[2], k)", f"qp.expval({observable}), qp.var({observable})")
    theirs = node(pennylane, body)
    close(node(qiln, body)(*ARGUMENTS), theirs(*ARGUMENTS))
    for method in ("adjoint", "parameter-shift"):
        found = qiln.jacrev(node(qiln, body, diff_method=method))(*ARGUMENTS)
        close(np.array(found), central_difference(theirs, *ARGUMENTS), 1e-7)


def test_a_hamiltonian_from_outside_or_from_a_loop_compiles_once_for_every_size():
    @qiln.jit
    def chain(n, outside):
        @qiln.qnode(qiln.device("default.qubit", wires=n))
        def circuit():
            coupling = 0 * qiln.I(0)
            for i in range(n - 1):
                qiln.RY(0.4, i + 1)
                coupling += qiln.Z(i) @ qiln.Z(i + 1)
            return qiln.expval(coupling), qiln.expval(outside)

        return circuit()

    for n in (3, 6):
        outside = qiln.Hamiltonian(np.arange(n), [qiln.X(i) for i in range(n)])
        close(
            chain(n, outside),
            (np.cos(0.4) + (n - 2) * np.cos(0.4) ** 2, np.sin(0.4) * sum(range(n))),
        )
    assert chain.stats.compiles == 1


@pytest.mark.parametrize("wires", [None, ["a", 5, 0, 70]])
def test_labels_in_observables_and_devices_that_list_no_wires(wires):
    def body(qp, x, k):
        qp.RX(x, "a")
        qp.CRY(x, ["a", k])
        qp.CRX(x, [5, 0])
        qp.Hadamard(70)
        return qp.expval(qp.Z(k) @ qp.X(70) + qp.Y("a") @ qp.Z(0)), qp.probs()

    close(node(qiln, body, wires)(0.8, 5), node(pennylane, body, wires)(0.8, 5))


def test_lists_of_measurements_and_plain_values():
    def body(qp, x):
        qp.AngleEmbedding(x, range(len(x)))
        return {"each": [qp.expval(qp.Z(i)) for i in range(len(x))], "count": len(x)}

    found = node(qiln, body)(rand(3))
    close(np.array(found["each"]), np.cos(rand(3)))
    assert found["count"] == 3


def test_recursion_and_explicit_loops_inside_a_circuit():
    def nested(depth):
        if depth:
            qiln.RY(0.3, depth - 1)
            qiln.ctrl(nested, depth - 1)(depth - 1)

    def body(qp, depth):
        qp.for_loop(0, 3, 1)(lambda i: qp.RZ(0.1, i))()
        nested(depth)
        return qp.probs(0)

    close(node(qiln, body)(3)[1], np.sin(0.15) ** 6)


def test_a_long_run_of_gates_is_a_table():
    body = define(
        "def f(qp):\n"
        + "".join(f"    qp.RX(0.001, {k % 3})\n" for k in range(900))
        + "    return qp.expval(qp.Z(0))\n"
    )
    compiled = qiln.jit(node(qiln, body))
    close(compiled(), np.cos(0.3))
    assert compiled.llvmir.count("\n") < 600


def test_null_qubit_simulates_nothing():
    @qiln.qnode(qiln.device("null.qubit", wires=200))
    def circuit(x):
        qiln.RX(x, 199)
        return qiln.measure(199), qiln.expval(qiln.Z(199)), qiln.probs([0, 199])

    close(circuit(1.0), (False, 0.0, np.array([1.0, 0, 0, 0])))


@pytest.mark.parametrize(
    ("statements", "error", "message"),
    [
        ("qp.X(7)", ValueError, "wire 7"),
        ("qp.X(-k)", ValueError, "wire -2"),
        ("qp.X('b')", ValueError, "wire 'b'"),
        ("qp.X(x[0])", ValueError, "integer"),
        ("qp.QFT(range(k + 3))", ValueError, "wire 4"),
        ("qp.expval(qp.Z(9))", ValueError, "wire 9"),
        ("qp.CNOT([1, 1])", ValueError, "wire 1 is used twice"),
        ("qp.MultiRZ(1.0, np.arange(k + 1) // 2)", ValueError, "wire 0 is used twice"),
        ("qp.ctrl(qp.X, k)(2)", ValueError, "wire 2"),
        ("qp.ctrl(ladder, [0, 3])(qp, x, k)", ValueError, "wire 3 is a control"),
        ("qp.ctrl(qp.X(0), [1, 2], [1])", ValueError, "1 control values for 2"),
        ("qp.CNOT(0)", ValueError, "2 wires, not 1"),
        ("qp.RX(0)", TypeError, "phi, wires"),
        ("qp.RX(1.0, 2.0, wires=0)", TypeError, "phi, wires"),
        ("qp.RX(x[None], 0)", ValueError, "a number or a vector"),
        ("qp.RX(1j, 0)", TypeError, "real"),
        ("qp.PauliRot(1.0, 'XQ', [0, 1])", ValueError, "letters"),
        ("qp.PauliRot(1.0, 'X', [0, 1])", ValueError, "2 wires"),
        ("qp.QubitUnitary(u, 0)", ValueError, r"\(2, 2\), not \(4, 4\)"),
        ("qp.QubitUnitary(2 * u, [0, 1], unitary_check=True)", ValueError, "not unitary"),
        ("qp.StatePrep(2 * u[0], [0, 1])", ValueError, "norm 1"),
        ("qp.StatePrep(u[0], [3, 1])", ValueError, "before any other gate on wire 1"),
        ("qp.BasisState([2, 0], [0, 1])", ValueError, "zeros and ones"),
        ("qp.BasisState(k * 2, [0, 1])", ValueError, "4 is no state of 2"),
        ("qp.expval(qp.Hermitian(u, [0, 1]))", ValueError, "Hermitian"),
        ("qp.expval(qp.RX(1.0, 0))", TypeError, "RX is not an observable"),
        ("qp.Hamiltonian(x, [qp.Z(0)])", ValueError, "3 coefficients for 1"),
        ("qp.adjoint(qp.measure)(0)", qiln.CompileError, "measurement, which has no adjoint"),
        ("qp.ctrl(lambda: qp.probs(), 0)()", qiln.CompileError, "measurement"),
        ("return qp.sample()", ValueError, "needs shots"),
        ("return qp.Z(0)", TypeError, "expval"),
    ],
)
def test_bad_input(statements, error, message):
    with pytest.raises(error, match=message):
        node(qiln, body_of(statements, "qp.probs()"))(*ARGUMENTS)


def test_bad_input_outside_a_circuit():
    for run in (lambda f: f, qiln.jit):
        with pytest.raises(qiln.CompileError, match="RX is outside any QNode"):
            run(lambda: qiln.RX(0.1, 0))()
    with pytest.raises(ValueError, match=r"default\.mixed"):
        qiln.device("default.mixed", wires=1)
    with pytest.raises(ValueError, match="diff_method"):
        node(qiln, entangle, diff_method="guess")
    with pytest.raises(MemoryError, match="50 qubits needs 18014398509481984 bytes"):
        qiln.jit(lambda n: node(qiln, lambda qp: qp.probs(0), n)())(50)


@pytest.mark.parametrize(
    "statements",
    [
        "qp.prod(qp.X(0), qp.RY(x[0], 0)); -1 * qp.X(k); qp.Y(1) @ OUTSIDE[qp]",
        "qp.apply(OUTSIDE[qp])",
        "qp.ctrl(qp.prod(qp.X(1), qp.Y(3)), 0); qp.ctrl(OUTSIDE[qp], 3)",
        "for i in range(k + 1): qp.RX(x[i], [3, 0, 1][i])",
    ],
)
def test_an_operator_that_is_not_measured_is_applied(statements):
    body = body_of(statements, "qp.state()")
    body.__globals__["OUTSIDE"] = {qp: qp.Z(0) for qp in (qiln, pennylane)}
    close(node(qiln, body)(*ARGUMENTS), node(pennylane, body)(*ARGUMENTS))


def test_words_built_in_loops_and_labels_picked_at_run_time():
    def body(qp, x, n, label):
        word = qp.Z("a")
        for i in range(len(x)):
            qp.RX(x[i], ["a", "b", 40][i])
        for i in range(n):
            word = word @ qp.Z(i)
        others = qp.Y(label), qp.adjoint(qp.Y("a" if n > 1 else "b")), (qp.Y("a") + qp.Z("b")) ** 3
        return [qp.expval(each) for each in (word, *others)]

    wires = ["a", "b", 40, 0, 1]
    close(*(node(qp, body, wires)(np.array([0.3, 0.5, 0.9]), 2, 40) for qp in (qiln, pennylane)))


@pytest.mark.parametrize(
    ("statements", "error", "message"),
    [
        ("g = qp.X(0)\n    if k: qp.ctrl(g, 1)", qiln.CompileError, "applied outside this"),
        ("qp.adjoint(qp.StatePrep)(u[0], [0, 1])", qiln.CompileError, "no adjoint"),
        ("m = qp.probs(); qp.X(0)", qiln.CompileError, "after a final measurement"),
        ("qp.X(0) + qp.Z(0)", ValueError, "Did you mean expval"),
        ("return qp.expval(2 * qp.Projector([0, 1], [k, 2]))", ValueError, "wire twice"),
        ("return qp.probs(op=[qp.measure(0) + 2])", ValueError, "each 0 or 1"),
        (
            "return qp.counts(2 * qp.measure(0), all_outcomes=True)",
            ValueError,
            "outcomes themselves",
        ),
        ("qp.X(0); return", TypeError, "returns nothing"),
    ],
)
def test_what_would_be_wrong_is_refused(statements, error, message):
    with pytest.raises(error, match=message):
        node(qiln, body_of(statements, "qp.probs()", "pass"))(*ARGUMENTS)
