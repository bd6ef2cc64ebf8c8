"""Each pass keeps the state, phase and all, and leaves the gates that it should."""

import numpy as np
import pytest
from oracle import define, rand
from quantum_oracle import close, entangle, node

import qiln
import qiln as qp
from qiln.ops import gates
from qiln.optimize.synthesis.decompose import _Decomposition
from qiln.optimize.synthesis.identities import PARAMS, Kind, Part, identities
from qiln.simulators import gate_queue
from qiln.simulators.statevector import reference

cancel, merge, phases = (
    qp.passes.cancel_inverses,
    qp.passes.merge_rotations,
    qp.passes.combine_global_phases,
)


def both(f):
    return merge(cancel(f))


def circuit_of(statements):
    source = f"def f(qp, x, i, j):\n    entangle(qp)\n    {statements}\n    return qp.state()\n"
    body = define(source)
    body.__globals__["entangle"] = entangle
    return node(qp, body)


CASES = [
    (cancel, "qp.H(0); qp.X(0); qp.Y(1); qp.X(0); qp.H(0)", {"PauliY": 1}),
    (cancel, "qp.S(i); qp.S(i); qp.adjoint(qp.S(i)); qp.CZ([0, 1]); qp.CZ([1, 0])", {"S": 1}),
    (cancel, "qp.CY([0, 1]); qp.CY([1, 0]); qp.RX(x, 2); qp.adjoint(qp.RX)(x, 2)", {"CY": 2}),
    (cancel, "qp.H(i); qp.Z(i + 1); qp.H(i)", {"PauliZ": 1}),
    (cancel, "qp.H(i); qp.Z(j); qp.H(i)", {"Hadamard": 2, "PauliZ": 1}),
    (cancel, "qp.H(0); qp.cond(x > 0, qp.Z)(0); qp.H(0)", {"Hadamard": 2, "PauliZ": 1}),
    (cancel, "qp.H(0); qp.cond(x > 0, qp.Z)(1); qp.H(0)", {"PauliZ": 1}),
    (
        cancel,
        "qp.H(0); qp.ctrl(lambda: [qp.Z(1), qp.T(1)], 0)(); qp.H(0)",
        {"Hadamard": 2, "CZ": 1, "C(T)": 1},
    ),
    (cancel, "qp.ctrl(qp.Y(0), 1, 0); qp.ctrl(qp.Y(0), 1)", {"C(PauliY)": 1, "CY": 1}),
    (
        cancel,
        "qp.QubitUnitary(np.eye(2) * x, 0); qp.adjoint(qp.QubitUnitary)(np.eye(2) * x, 0)",
        {"QubitUnitary": 1, "Adjoint(QubitUnitary)": 1},
    ),
    (
        merge,
        "qp.RX(x, i); qp.adjoint(qp.RX)(3 * x, i); qp.RX(1, i); qp.RY(x, i)",
        {"RX": 1, "RY": 1},
    ),
    (merge, "qp.RX(x, i); qp.RX(x, j); qp.RZ(1, 0); qp.RZ(-1, 0)", {"RX": 2}),
    (
        merge,
        "qp.IsingZZ(x, [0, 1]); qp.IsingZZ(x, [1, 0]); qp.PSWAP(x, [2, 3]); qp.PSWAP(x, [2, 3])",
        {"IsingZZ": 1, "PSWAP": 2},
    ),
    (
        merge,
        "qp.PauliRot(x, 'XY', [0, 1]); qp.PauliRot(x, 'XY', [1, 0]); qp.PauliRot(1, 'XY', [1, 0])",
        {"PauliRot": 2},
    ),
    (
        both,
        "for k in range(i + 1): qp.RX(x, k); qp.H(k + 1); qp.RX(2 * x, k); qp.H(k + 1)",
        {"RX": 2},
    ),
    (
        phases,
        "qp.GlobalPhase(x); qp.QFT([0]); qp.ctrl(qp.GlobalPhase(1), 0);"
        "qp.adjoint(qp.GlobalPhase)(2)",
        {"GlobalPhase": 1, "C(GlobalPhase)": 1, "Hadamard": 1},
    ),
]


@pytest.mark.parametrize(("transform", "statements", "left"), CASES)
def test_peepholes(transform, statements, left):
    plain = circuit_of(statements)
    close(transform(plain)(0.3, 1, 1), plain(0.3, 1, 1))
    assert qp.specs(transform(plain))(0.3, 1, 1).gate_counts == {"Rot": 4, "CNOT": 4} | left


def test_a_measurement_keeps_gates_apart_and_gradients_see_the_passes():
    def body(qp, x):
        qp.RY(x, 0)
        qp.RY(x, 0)
        qp.measure(0)
        qp.RY(x, 0)
        return qp.expval(qp.Z(0))

    plain = node(qp, body, 1, mcm_method="tree-traversal")
    assert qp.specs(merge(plain))(0.3).gate_counts == {"RY": 2, "MidMeasure": 1}
    close(qiln.grad(merge(plain))(0.3), qiln.grad(plain)(0.3))
    simple = merge(node(qp, lambda qp, x: (qp.RY(x, 0), qp.RY(x, 0), qp.expval(qp.Z(0)))[2], 1))
    assert qp.specs(qiln.grad(simple))(0.3).gate_counts == {"RY": 1}


def matrix(parts, count):
    """By the simulator's NumPy rules, from the table of gates alone."""
    rows, angles, values = [], [], np.array([1, 0.4, -1.1, 2.3])
    for kind, coefficients, wires in parts:
        own = []
        for step in gates.GATES[kind.name].steps:
            controls, targets = (
                wires[: kind.controls + step.controls],
                wires[kind.controls + step.controls :],
            )
            pattern = step.pattern if step.pattern is not None else kind.word or "Z" * len(targets)
            held, *masks = (
                sum(1 << w for w, c in zip(on, text, strict=False) if c in letters)
                for on, text, letters in [
                    (controls, "c" * 99, "c"),
                    *((targets, pattern, s) for s in ("01", "1", "XY", "YZ")),
                ]
            )
            words = [held | masks[0], held | masks[1], masks[0] | masks[2], masks[3]]
            angle = step.scale * (1 if step.param is None else coefficients[step.param] @ values)
            own.append(
                ([gate_queue.CODES[step.core] | gate_queue.INVERSE * kind.inverse, *words], angle)
            )
        for row, angle in own[:: -1 if kind.inverse else 1]:
            rows.append(row)
            angles.append(angle)
    state = np.exp(1j * np.arange(2**count) ** 2) * (1 + np.arange(2**count))
    return reference.states(2**count, state, rows, angles, np.zeros(0), np.zeros(0))[-1]


def whole(name, controls, inverse):
    row = gates.GATES[name]
    count = 0 if name == "GlobalPhase" else row.wires or 4
    kind = Kind(name, count, controls, inverse, "YIXZ" if name == "PauliRot" else None)
    return Part(kind, tuple(PARAMS[: len(row.params)]), tuple(range(count + controls)))


PLAIN = [
    name
    for name in gates.GATES
    if name not in ("QubitUnitary", "DiagonalQubitUnitary", "StatePrep")
]


@pytest.mark.parametrize("name", PLAIN)
def test_every_identity_and_every_usual_gate_set(name):
    for controls, inverse in ((0, False), (0, True), (1, False), (2, False), (3, True)):
        gate = whole(name, controls, inverse)
        count = max(len(gate.wires), 1)
        for parts in identities(gate.kind):
            close(matrix(parts, count), matrix([gate], count))
    for names in (
        "RX RZ CZ",
        "RY RZ CNOT",
        "RX RY CNOT",
        "RZ SX CNOT",
        "Rot CNOT",
        "U3 CZ",
        "Hadamard PhaseShift CNOT",
    ):
        gate, decomposition = whole(name, 1, True), _Decomposition(names.split(), True)
        decomposition.search(gate.kind)
        parts = decomposition.expanded(gate)
        assert {gates.shown_name(k.name, k.controls, k.inverse) for k, *_ in parts} <= {
            *names.split(),
            "GlobalPhase",
        }
        close(matrix(parts, len(gate.wires)), matrix([gate], len(gate.wires)))


def test_decomposing_loops_branches_and_modifiers():
    def inner(qp, x, i):
        for k in range(i + 1):
            qp.CRX(x, [k + 1, 3])
            if x > 0:
                qp.adjoint(qp.T)(3)
        qp.GlobalPhase(x)

    plain = circuit_of(
        "qp.ctrl(qp.adjoint(inner), 0, j)(qp, x, i); qp.QFT([3, 0, 1]);"
        "qp.GroverOperator([0, 2, 3]);"
        "qp.MultiControlledX([2, 0, 1, 3], [1, j, 0]); qp.FlipSign(2, [0, 1])"
    )
    plain.func.__closure__[0].cell_contents.__globals__["inner"] = inner
    simple = qp.passes.decompose({qp.RY, "RZ", "CNOT"})(plain)
    for j in (0, 1):
        close(simple(0.3, 1, j), plain(0.3, 1, j))
    assert set(qp.specs(simple)(0.3, 1, 0).gate_counts) == {"RY", "RZ", "CNOT", "GlobalPhase"}
    close(*(qiln.grad(lambda x: f(x, 1, 1).real[3])(0.3) for f in (simple, plain)))
    with pytest.raises(ValueError, match="wire 3"):
        simple(0.3, 2, 0)


def test_clifford_and_t_and_what_cannot_be_decomposed():
    def body(qp, x):
        qp.Toffoli([0, 1, 2])
        qp.cond(len(x) > 1, qp.Y)(0)
        return qp.probs()

    names = {"H", "S", "T", "Adjoint(T)", "CNOT"}
    counts = qp.specs(qp.passes.decompose(node(qp, body), names))(rand(1)).gate_counts
    assert counts == {"Hadamard": 2, "T": 4, "Adjoint(T)": 3, "CNOT": 6}
    for statements, message in (
        ("qp.RX(x, 0)", r"write Rot with .*\n.*quantum_oracle"),
        ("qp.MultiRZ(x, range(i))", "number of wires"),
    ):
        with pytest.raises(qiln.CompileError, match=message):
            qp.passes.decompose(names | {"Rot"} if "Multi" in statements else names)(
                circuit_of(statements)
            )(0.3, 2, 0)
    with pytest.raises(ValueError, match="Near matches: CNOT"):
        qp.passes.decompose({"CNOTT"})
    with pytest.raises(TypeError, match="takes a QNode"):
        cancel(qiln.jit(node(qp, body)))


def test_passes_by_name_in_a_pipeline():
    f = qiln.jit(
        circuit_of("qp.H(0); qp.H(0)"), pipelines=[("mine", ["cancel-inverses"])], target="mlir"
    )
    f.compile(0.3, 1, 1)
    assert "Hadamard" in f.mlir and "Hadamard" not in f.mlir_opt


def nest(modify, x, n):
    if n > 0:
        qp.RY(x * n, n)
        qp.T(n)
        modify(nest, n)(modify, x, n - 1)


@pytest.mark.parametrize("modify", [lambda f, n: qp.ctrl(f, n), lambda f, n: qp.adjoint(f)])
def test_a_function_that_modifies_itself_is_not_decomposed(modify):
    plain = node(qp, lambda qp, x, n: (nest(modify, x, n), qp.state())[1])
    with pytest.raises(qiln.CompileError, match="controls or inverts itself"):
        qp.passes.decompose({"RY", "RZ", "T", "CNOT"})(plain)(0.7, 3)


def test_decomposing_a_recursion_under_a_control():
    def body(qp, x, n):
        qp.H(0)
        qp.ctrl(qp.adjoint(nest), 0)(lambda f, n: f, x, n)
        return qp.state()

    plain = node(qp, body)
    close(qp.passes.decompose({"RY", "RZ", "CNOT"})(plain)(0.7, 3), plain(0.7, 3))


def test_a_control_may_be_among_the_wires_that_a_gate_leaves_alone():
    gates = "qp.GlobalPhase(x, wires=[0, i]), qp.I(0), qp.PauliRot(x, 'IX', [0, i])"
    plain = circuit_of(f"qp.ctrl(lambda: [{gates}], 0)()")
    close(qp.passes.decompose({"RY", "RZ", "CNOT"})(plain)(0.3, 1, 1), plain(0.3, 1, 1))
