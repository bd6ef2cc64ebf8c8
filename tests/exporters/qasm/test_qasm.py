"""OpenQASM 3, read by Qiskit through the reference parser, and run on Aer without transpiling."""

import re

import numpy as np
import pytest
import qiskit.qasm3
from export_cases import (
    ARGUMENTS,
    UNITARY,
    WIRES,
    circuit,
    exact_state,
    exported,
)
from export_runners import AER

import qiln as qp

FORMAT = "qasm3"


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


def test_text():
    statements = "qp.H(0) | while not qp.measure(0): | >qp.H(0)"
    statements += " | for i in range(50 * k): | >qp.CRX(i / 2, [0, 1])"
    assert text_of(statements, "qp.sample(qp.X(1))", wires=2, shots=10) == (
        'OPENQASM 3.0;\ninclude "stdgates.inc";\n'
        "// 'f', exported by qiln, for 10 shots\n"
        "// result 0: sample of 1.0 * (-1) ** (final[1])\n"
        "qubit[2] q;\nbit[1] mid;\nbit[2] final;\nreset q;\n"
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


def test_nested_ifs_come_in_the_order_of_their_outcomes():
    # The index of `table` is one size that mentions all three outcomes.
    statements = "a, b, c = int(coin(0)), int(coin(1)), int(coin(2))"
    statements += " | table = np.arange(8.0).reshape(2, 2, 2) | qp.RX(table[a, b, c], 3)"
    # Each export has variables at new addresses, and so its sets have another order.
    (text,) = {text_of(statements) for _ in range(10)}
    assert re.findall(r"if \(!?mid\[(\d)\]", text)[:3] == ["0", "1", "2"]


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
