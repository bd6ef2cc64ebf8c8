import matplotlib
import numpy as np
import pennylane
import pytest
from quantum_oracle import node

import qiln
import qiln as qp


def mixed(qp, x, n):
    for i in range(n):
        qp.RX(x * (i + 1), i)
    qp.CNOT([2, 0])
    qp.adjoint(qp.S)(1)
    qp.ctrl(qp.RY, [0, 1], [0, 1])(x, 3)
    qp.ctrl(qp.X, 1)(2)
    qp.IsingZZ(x, [3, 2])
    return qp.expval(qp.Z(0) @ qp.X(2)), qp.probs([3])


def test_drawing():
    assert qp.draw(node(qp, mixed, 5))(0.1, 2) == (
        "0: ──RX(0.10)─╭X─────╭○──────────────────────────┤ ╭<Z@X>\n"
        "1: ──RX(0.20)─│───S†─├●────────╭●────────────────┤ │\n"
        "2: ───────────╰●─────│─────────╰X─╭IsingZZ(0.10)─┤ ╰<Z@X>\n"
        "3: ──────────────────╰RY(0.10)────╰IsingZZ(0.10)─┤  Probs"
    )
    text = qp.draw(node(qp, mixed, 5), max_length=30, decimals=None, show_all_wires=True)(0.1, 2)
    assert max(map(len, text.splitlines())) <= 30 and "4: ···" in text and "0.1" not in text


def test_counts_are_pennylanes():
    ours = qp.specs(node(qp, mixed))(0.1, 3)
    theirs = pennylane.specs(node(pennylane, mixed), level="top")(0.1, 3).resources
    assert (ours.gate_counts, ours.gate_sizes) == (theirs.gate_types, theirs.gate_sizes)
    assert (ours.depth, ours.num_gates, ours.num_wires) == (theirs.depth, theirs.num_gates, 4)


def test_the_circuit_that_runs_after_its_passes():
    @qp.qnode(qp.device("default.qubit", wires=2))
    def circuit(x, n):
        for _ in range(n):
            qp.RX(x, wires=0)
            qp.Hadamard(1)
            qp.RX(2 * x, wires=0)
            qp.Hadamard(1)
        return qp.expval(qp.Z(0))

    tidy = qp.passes.merge_rotations(qp.passes.cancel_inverses(circuit))
    assert qp.specs(circuit)(0.1, 3).gate_counts == {"RX": 6, "Hadamard": 6}
    assert qp.specs(qp.qjit(tidy))(0.1, 3).gate_counts == {"RX": 3}
    assert qp.draw(tidy)(0.1, 1) == "0: ──RX(0.30)─┤  <Z>"
    twice = qp.specs(lambda x: tidy(x, 1 if tidy(x, 2) < 0 else 5))
    assert (twice(0.5).num_gates, twice(0.0).num_gates, twice(0.0).num_circuits) == (3, 7, 2)
    with pytest.raises(ValueError, match="no circuit"):
        qp.specs(np.sin)(1.0)


def test_one_run_of_a_circuit_that_measures_and_odd_labels():
    @qp.qnode(qp.device("default.qubit", wires=["a\nb", "$x"], shots=7))
    def circuit():
        qp.X("a\nb")
        if qp.measure("a\nb", reset=True):
            qp.adjoint(lambda: [qp.T("$x"), qp.H("$x")])()
        else:
            qp.Y("$x")
        return qp.counts(wires="$x")

    assert qp.draw(circuit)().splitlines() == [
        "a\\nb: ──X───┤↗│  │0⟩─┤",
        "  $x: ──H†──T†───────┤  Counts",
    ]
    assert qp.specs(circuit)().shots == 7
    matplotlib.use("agg")
    figure, axes = qp.draw_mpl(circuit)()
    figure.canvas.draw()
    assert {"$x", "T†", "Counts"} <= {text.get_text() for text in axes.texts}


def test_a_circuit_too_large_to_simulate_can_be_counted():
    big = qiln.QNode(
        lambda: (qp.QFT(range(40)), qp.expval(qp.Z(0)))[1], qp.device("default.qubit", 40)
    )
    assert qp.specs(big)().gate_counts == {"Hadamard": 40, "ControlledPhaseShift": 780, "SWAP": 20}


def test_the_circuit_passes_of_a_pipeline_show():
    plain = node(qp, lambda qp: (qp.H(0), qp.H(0), qp.T(0), qp.probs())[-1], 1)
    early = qiln.jit(plain, pipelines=[("mine", ["cancel-inverses"])])
    late = qiln.jit(plain, pipelines=[("mine", ["lower", "cancel-inverses"])])
    assert qp.specs(early)().gate_counts == {"T": 1}
    assert qp.specs(late)().gate_counts == {"Hadamard": 2, "T": 1}
    assert [qp.export(f, "qasm3")().count("h q[0]") for f in (early, late)] == [0, 2]


def test_the_circuit_of_a_program_is_not_left_out():
    circuit = node(qp, mixed)
    program = qiln.capture(circuit)(0.1, 2)
    compiled = qiln.jit(program)
    with pytest.raises(TypeError, match="circuits of a Program"):
        qp.draw(program)
    with pytest.raises(qiln.CompileError, match="circuits of a Program"):
        qp.specs(lambda x: (circuit(x, 2), compiled(x, 2)))(0.1)


@pytest.mark.parametrize("shots", [None, 3])
def test_a_qnode_inside_another_keeps_its_own_gates(shots):
    inner = node(qp, lambda qp, x: (qp.RX(x, 0), qp.expval(qp.Z(0)))[1], 1)

    @qp.qnode(qp.device("default.qubit", wires=2, shots=shots))
    def outer(x):
        qp.measure(1)
        qp.RY(inner(x), 1)
        return qp.probs(1)

    assert qp.draw(outer)(0.0) == "1: ──┤↗├──RY(1.00)─┤  Probs\n\n0: ──RX(0.00)─┤  <Z>"
