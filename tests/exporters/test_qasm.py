"""OpenQASM 3, read by Qiskit through the reference parser, and run on Aer without transpiling."""

import re

import numpy as np
import pytest
import qiskit.qasm3
from export_cases import (
    ARGUMENTS,
    FEED_FORWARD,
    MEASURED,
    RAISING,
    REFUSED,
    SHOTS,
    UNITARY,
    WIRES,
    assert_statistics,
    circuit,
    evaluated,
    exact_average,
    exact_state,
    example,
    examples,
    exported,
    results_of,
)
from qiskit_aer import AerSimulator

import qiln as qp

FORMAT = "qasm3"
AER = AerSimulator(method="statevector", seed_simulator=1, max_parallel_threads=1)


def run(text, shots=SHOTS):
    """For each shot, each register's bits by their numbers."""
    loaded = qiskit.qasm3.loads(text)
    names = [register.name for register in reversed(loaded.cregs)]
    return [
        {
            n: dict(enumerate(map(int, bits[::-1])))
            for n, bits in zip(names, row.split(), strict=True)
        }
        for row in AER.run(loaded, shots=shots, memory=True).result().get_memory()
    ]


def text_of(statements, *args, **options):
    return exported(circuit(statements, *args, **options), FORMAT, *ARGUMENTS)


@pytest.mark.parametrize("statements", UNITARY)
def test_states_agree_in_phase_too(statements):
    loaded = qiskit.qasm3.loads(re.sub(r"final\[\d+\] = .*", "", text_of(statements)))
    loaded.save_statevector()
    state = AER.run(loaded, shots=1).result().get_statevector().data
    np.testing.assert_allclose(
        state.reshape((2,) * WIRES).T.ravel(), exact_state(statements), atol=1e-9
    )


@pytest.mark.parametrize("statements", FEED_FORWARD)
def test_feed_forward(statements):
    f = circuit(statements, wires=3, mcm_method="tree-traversal")
    text = exported(f, FORMAT, *ARGUMENTS)
    assert_statistics(text, run(text), [exact_average(statements)])


@pytest.mark.parametrize("results", MEASURED)
def test_final_measurements(results):
    f = circuit("scramble() | m, n = coin(4), coin(5)", results, mcm_method="tree-traversal")
    text = exported(f, FORMAT, *ARGUMENTS)
    assert_statistics(text, run(text), evaluated(f, *ARGUMENTS))


def test_examples():
    for f, arguments, exact in examples():
        text = exported(f, FORMAT, *arguments)
        assert_statistics(text, run(text), [exact])


def test_phase_estimation_of_shor():
    text = exported(example("shor")["estimate_phase"], FORMAT, 2, 3, 2)
    assert_statistics(text, shots := run(text), [0.25])
    assert set(next(results_of(text, shots))[1]) == {0, 0.5}


@pytest.mark.parametrize(("statements", "result", "named"), REFUSED)
def test_refusals_name_the_cause_and_its_line(statements, result, named):
    with pytest.raises(qp.CompileError, match=named) as caught:
        exported(circuit(statements, result), FORMAT, *ARGUMENTS)
    assert type(caught.value) is qp.CompileError and caught.value.location.line > 0


def test_only_one_circuit_and_nothing_after_it():
    f = circuit("qp.RX(x[0], 0)", "qp.expval(qp.Z(0))")
    for function, named in (
        (lambda *args: (f(*args), f(*args)), "more than one"),
        (lambda *args: np.cos(f(*args)), "cos of a circuit's result"),
        (lambda *args: 1 if f(*args) > 0 else 0, "of a circuit's result"),
        (lambda x, u, k: x * k, "no QNode"),
        (qp.grad(f), "gradient"),
        (qp.value_and_grad(f), "gradient"),
    ):
        with pytest.raises(qp.CompileError, match=named):
            exported(function, FORMAT, *ARGUMENTS)


@pytest.mark.parametrize(("statements", "error", "message"), RAISING)
def test_what_the_call_would_raise(statements, error, message):
    with pytest.raises(error, match=message):
        exported(circuit(statements), FORMAT, *ARGUMENTS)


def test_names_and_labels_stay_in_their_comments():
    labels = ["if", "a\nx q[0];\r", '*/ "é\u2028']

    def gate():
        qp.X(labels[1])
        return qp.probs()

    gate.__name__ = "gate\nmeasure"
    text = exported(qp.QNode(gate, qp.device("default.qubit", wires=labels)), FORMAT)
    assert text.isascii() and run(text, 1)[0]["final"] == {0: 0, 1: 1, 2: 0}


def test_text():
    statements = "qp.H(0) | while not qp.measure(0): | >qp.H(0)"
    statements += " | for i in range(50 * k): | >qp.CRX(i / 2, [0, 1])"
    assert text_of(statements, "qp.sample(qp.X(1))", wires=2, shots=10) == (
        'OPENQASM 3.0;\ninclude "stdgates.inc";\n'
        "// 'f', exported by qiln, for 10 shots\n"
        "// result 0: sample of 1.0 * (-1) ** (final[1])\n"
        "qubit[2] q;\nbit[1] mid;\nbit[2] final;\n"
        "h q[0];\nmid[0] = measure q[0];\n"
        "while (!mid[0]) {\n  h q[0];\n  mid[0] = measure q[0];\n}\n"
        "for int i0 in [0:99] {\n  crx(0.0 + 0.5 * i0) q[0], q[1];\n}\n"
        "h q[1];\nfinal[1] = measure q[1];\n"
    )


@pytest.mark.parametrize(
    "body", ["qp.QFT(range(3))", "if coin(0): | >>qp.X(1)", "if coin(0) and coin(1): | >>break"]
)
def test_a_long_loop_is_kept_without_another_qubit(body):
    text = text_of(f"for _ in range(k * 10**9): | >{body}")
    assert "in [0:1999999999]" in text and "scratch" not in text and len(text) < 1000


def test_many_outcomes_in_an_array_stay_apart():
    statements = "b = np.zeros(60, bool) | for i in range(30 * k): | >b[i] = coin(0)"
    assert text_of(f"{statements} | for m in b: | >if m: | >>qp.X(1)").count("if") == 60


@pytest.mark.parametrize(
    ("statements", "named"),
    [
        ("a = 1.0 | while coin(0): | >a /= 3; qp.RX(a, 1)", "more than 32 values"),
        ("if coin(0): | >raise ValueError('heads')", "only some outcomes raise ValueError: heads"),
        ("qp.RX(x[3 * coin(0)], 1)", "only some outcomes raise IndexError"),
        ("for i in range(k * 10**9): | >qp.X(i % 2)", "limit of 100,000"),
        ("for i in range(500 * k): | >for j in range(500 * k): | >>qp.X((i + j) % 2)", "limit"),
    ],
)
def test_what_only_qir_can_express(statements, named):
    with pytest.raises(qp.CompileError, match=named):
        text_of(statements)
