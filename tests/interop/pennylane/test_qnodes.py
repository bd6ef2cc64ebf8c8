"""Wires, control flow, measurements, shots, broadcasting and transforms."""

import functools

import numpy as np
import pennylane as qml
import pytest
from pennylane import numpy as pnp
from pennylane_oracle import agree, close, node
from quantum_oracle import entangle

import qiln

X, Y = np.array([0.3, -0.8, 1.1, 0.6]), np.array([-1.2, 0.4, 0.2, 0.9])
GATES = [qml.RX(0.2, 0), qml.H(1), qml.CNOT([1, 0])]


def ladder(x):
    for wire in range(3):
        qml.RY(x[wire], wire)
        qml.CNOT([wire, wire + 1])


UNDO = qml.adjoint(ladder)


@qml.for_loop(0, 3)
def turn_each(wire, x):
    qml.RX(x[wire], wire)
    return x


def python_branches(x):
    for wire in range(4):
        if x[wire] > 0:
            qml.RY(x[wire], wire)
        else:
            qml.H(wire)
        [qml.RX, qml.RZ][int(x[wire] > 0.5)](0.4, wire)
    qml.apply(GATES[int(x[0] > 0)])
    return qml.state()


def explicit_control_flow(x):
    qml.cond(x[0] > 0, qml.RX, qml.RY, elifs=[(x[1] > 0, qml.RZ)])(x[2], wires=0)

    @qml.cond(x[1] > 0)
    def first():
        qml.H(1)

    @first.otherwise
    def first():
        qml.SX(1)

    @qml.for_loop(4)
    def chain(wire, total):
        qml.CRX(total, [wire, (wire + 1) % 4])
        return total + x[wire]

    first()
    qml.RY(chain(0.5), 0)
    return qml.state()


def wrappers_from_outside(x):
    UNDO(x)
    turn_each(x)
    return qml.state()


def run_time_wires(x):
    entangle(qml)
    wire = np.argmax(x)
    qml.ctrl(qml.RX(x[0], wire), (wire + 1) % 4)
    qml.adjoint(qml.RY(x[1], wire))
    return qml.expval(qml.Z(wire)), qml.probs(wire)


def observables_from_loops_and_branches(x):
    early = qml.X(0) @ qml.Z(1)
    ladder(x)
    total = 0
    for wire in range(len(x)):
        total += x[wire] * qml.Z(wire) @ qml.X((wire + 1) % 4)
    chosen = qml.Y(0) if len(x) == 2 else qml.Z(2)
    return [qml.expval(each) for each in (early, total, chosen)]


def entropies(x):
    ladder(x)
    return {
        "purity": qml.purity([0]),
        "entropies": (qml.vn_entropy([0, 1], log_base=2), qml.mutual_info([0], [2])),
        "matrix": [qml.density_matrix([2, 0])],
    }


def rotated_probabilities(x):
    ladder(x)
    return qml.probs(op=qml.Y(0) @ qml.X(1)), qml.expval(qml.Z(0))


def broadcast(x):
    qml.AmplitudeEmbedding(x[:, None] + np.arange(2), [2], normalize=True)
    qml.RX(x, 0)
    qml.ctrl(qml.RY(2 * x, 1), 0)
    return qml.expval(qml.Z(1)), qml.probs([2, 1])


def postselection(x):
    ladder(x)
    qml.measure(1, postselect=1)
    return qml.expval(qml.Z(0))


@pytest.mark.parametrize(
    "body",
    [
        python_branches,
        explicit_control_flow,
        wrappers_from_outside,
        run_time_wires,
        observables_from_loops_and_branches,
        entropies,
        rotated_probabilities,
        broadcast,
        postselection,
    ],
    ids=lambda body: body.__name__,
)
def test_one_compile_gives_pennylanes_results(body):
    circuit = node(body, 5)
    compiled = agree(circuit, X)
    close(compiled(Y), circuit(Y))
    assert compiled.stats.compiles == 1


def test_a_loop_over_wires_and_layers_stays_a_loop():
    def body(x, count):
        for k in range(len(x)):
            for wire in range(count):
                qml.RY(x[k], wire)
                qml.ctrl(qml.RZ(x[k], wire), control=(wire + 1) % 4)
                qml.CNOT(wires=[wire, (wire + 1) % 4])
        return qml.state()

    compiled = agree(node(body, 4), X, 2)
    close(compiled(Y[:3], 4), node(body, 4)(Y[:3], 4))
    assert compiled.stats.compiles == 1


def test_wires_that_turn_out_equal():
    def body(a, b):
        entangle(qml)
        first = qml.X(a)
        qml.ctrl(qml.Y(b), 3)
        return qml.expval(first @ qml.X(b) + qml.adjoint(qml.Z(a)) @ qml.Z(b))

    compiled = agree(node(body, 4), 0, 1)
    close(compiled(1, 1), 2.0)


def test_labels():
    def body(x):
        for angle, wire in zip(x, ["a", 2, 40], strict=False):
            qml.RX(angle, wire)
        qml.CNOT(["a", ("q", 1)])
        return qml.expval(qml.Z("a") @ qml.Y(40) + qml.Z([("q", 1)])), qml.probs([2, "a"])

    agree(node(body, ["a", 2, ("q", 1), 40]), X)


@pytest.mark.parametrize("wires", [("b", "a", 3), (2, 0, 1), (2, 0, 5)])
def test_a_device_without_wires_has_pennylanes_order(wires):
    def body(x):
        qml.ctrl(qml.RX(x[0], wires[0]), wires[1], 0)
        qml.RY(x[1], wires[2])
        return qml.probs()

    agree(node(body, None), X)


def test_python_can_branch_on_an_outcome():
    def body(branch, x):
        qml.RX(x, 0)
        branch(qml.measure(0))
        return qml.expval(qml.Z(1))

    def plainly(outcome):
        if outcome:
            qml.RY(0.4, 1)

    want = node(body, None)(lambda outcome: qml.cond(outcome, qml.RY)(0.4, 1), 0.9)
    close(qiln.jit(node(body))(plainly, 0.9), want)


def test_a_returned_outcome_is_sampled():
    def coin():
        qml.H(0)
        return qml.measure(0)

    toss = qiln.jit(node(coin), seed=0)
    assert {toss() for _ in range(40)} == {False, True}


def test_measurements_that_pennylane_makes_itself():
    def body(x):
        qml.X(0)
        return qml.probs(op=qml.iterative_qpe(qml.RZ(x, 0), aux_wire=1, iters=3))

    agree(node(body, None), 1.3)


def test_samples_have_pennylanes_shapes():
    def final():
        qml.X(0)
        samples = qml.sample(), qml.sample(wires=0), qml.sample(qml.Z(0))
        return *samples, qml.counts(wires=[0, 1]), qml.counts(qml.Z(0), all_outcomes=True)

    def midway():
        qml.X(0)
        a, b = qml.measure(0), qml.measure(1)
        return qml.sample(a), qml.sample([a, b]), qml.counts([a, b]), qml.expval(2 * a + b)

    agree(node(final, shots=5))
    agree(node(midway, shots=[3, 4]))


def test_shots_at_run_time_and_a_seeded_device():
    def estimator():
        @qml.qnode(qml.device("default.qubit", wires=1, seed=7))
        def circuit():
            qml.RX(1.0, 0)
            return qml.expval(qml.Z(0))

        return qiln.jit(lambda shots: qml.set_shots(circuit, shots)())

    first, second = estimator(), estimator()
    values = [first(4000), first(4000), first(1)]
    assert values == [second(4000), second(4000), second(1)]
    assert values[0] != values[1] and abs(values[0] - np.cos(1)) < 0.06 and abs(values[2]) == 1
    assert first.stats.compiles == 1


def redundant(x):
    for _ in range(2):
        qml.H(0)
    qml.RX(x[0], 0)
    qml.RX(x[1], 0)
    qml.CRY(x[2], [0, 1])
    return qml.expval(qml.Z(0) + qml.X(1)), qml.expval(qml.Y(0))


@qml.transform
def scale_rotations(tape, factor):
    gates = [
        qml.RX(factor * op.data[0], op.wires) if op.name == "RX" else op for op in tape.operations
    ]
    return [tape.copy(operations=gates)], lambda results: results[0]


TRANSFORMED = {
    "compile": lambda: qml.compile(node(redundant)),
    "split": lambda: qml.transforms.split_non_commuting(node(redundant)),
    "insert": lambda: qml.noise.insert(node(redundant), qml.RX, 0.1, position="all"),
    "function": lambda: node(qml.transforms.merge_rotations(redundant)),
    "own": lambda: scale_rotations(node(redundant), factor=3),
    "matrix": lambda: qml.matrix(node(redundant)),
    "inside": lambda: lambda x: qml.map_wires(node(redundant), {0: 2})(x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transforms_are_honoured(name):
    function = TRANSFORMED[name]()
    compiled = agree(function, X)
    close(compiled(Y), function(Y))
    assert compiled.stats.compiles == 1


def test_a_transform_sees_which_parameters_are_trainable():
    def body(data, weights):
        qml.RX(data[0], 0)
        qml.RY(2 * weights, 0)
        return qml.expval(qml.Z(0))

    agree(qml.batch_params(node(body)), X, pnp.array(Y, requires_grad=True))


def test_a_transform_of_a_compiled_qnode_in_compiled_code():
    inner = qiln.jit(node(redundant))
    got = qiln.jit(lambda x: scale_rotations(inner, 2)(x))(X)
    close(got, scale_rotations(node(redundant), 2)(X))


def test_a_qnode_of_a_method():
    class Model:
        def __init__(self):
            self.scale = pnp.array([0.1, 0.2])
            self.circuit = qml.QNode(self.body, qml.device("lightning.qubit", wires=1))

        def body(self, x):
            qml.RX(self.scale[0] * x, 0)
            return qml.expval(qml.Z(0))

    model = Model()
    compiled = agree(functools.partial(lambda x: model.circuit(x)), 2.0)
    model.scale = pnp.array([0.7, 0.0])
    close(compiled(2.0), np.cos(1.4))


def test_inspection_sees_the_circuit():
    def body(x):
        ladder(x)
        return qml.probs()

    assert qiln.specs(node(body, 4))(X).gate_counts == {"RY": 3, "CNOT": 3}
    assert "cx q[2], q[3];" in qiln.export(node(body, 4), "qasm3")(X)


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
@pytest.mark.parametrize("wires", [4, None])
def test_snapshots(wires):
    def body(x):
        qml.H(0)
        qml.Snapshot()
        for wire in (2, 1):
            qml.RY(x, wire)
            qml.Snapshot("again", qml.expval(qml.X(wire)))
        qml.Snapshot(measurement=qml.counts(qml.X(0)), shots=7)
        qml.CNOT([2, 0])
        return qml.probs()

    circuit = node(body, wires)
    close(agree(qml.snapshots(circuit), 0.3)(0.8), qml.snapshots(circuit)(0.8))


def test_snapshots_that_only_pennylane_can_take():
    def within():
        qml.adjoint(lambda: (qml.S(0), qml.Snapshot(), qml.H(0)))()
        return qml.probs(0)

    def midway():
        qml.measure(0)
        qml.Snapshot(measurement=qml.probs(0))
        return qml.probs(0)

    for body in (within, midway):
        with pytest.warns(qiln.PerformanceWarning, match="snapshot"):
            agree(qml.snapshots(node(body)))


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
def test_a_conditional_expression_chooses_a_gate():
    def body(angles):
        [qml.RX(a, 0) if a > 0.5 else qml.H(0) for a in angles]
        qml.RY(0.2, 0) if angles[0] > 1 else qml.T(0) if angles[0] > 0 else None
        return qml.probs()

    agree(node(body), np.array([0.3, 0.7]))


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
def test_comprehensions_of_gates_and_the_bits_of_an_int():
    def body(number, occupied):
        qml.BasisEmbedding(qml.math.int_to_binary(number, 3), range(3))
        [qml.RX(0.3, wire) for wire in np.nonzero(occupied)[0]]
        return qml.probs()

    def kept(occupied):
        gates = [qml.RX(0.3, wire) for wire in np.flatnonzero(occupied)]
        return [qml.expval(qml.Y(gate.wires)) for gate in gates]

    compiled = agree(node(body), 6, np.array([1, 1, 0]))
    close(compiled(3, np.array([0, 0, 1])), node(body)(3, np.array([0, 0, 1])))
    assert compiled.stats.compiles == 1
    close(agree(node(kept), np.array([1, 1, 0]))(np.array([0, 0, 1])), [-np.sin(0.3)])


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
def test_a_batch_of_times():
    h = 0.5 * qml.X(0) @ qml.X(1) + 0.3 * qml.Z(0)

    def body(times):
        qml.evolve(h, times)
        qml.adjoint(qml.evolve(0.2 * qml.Y(0), times))
        qml.ApproxTimeEvolution(h, times, 2)
        qml.TrotterProduct(h, 2 * times)
        return qml.expval(qml.Z(0))

    close(agree(node(body), X)(Y), node(body)(Y))


def test_clifford_and_t_gates_for_an_argument():
    def body(x):
        qml.RX(x[0], 0)
        qml.PhaseShift(x[1], 0)
        return qml.state()

    circuit = qml.clifford_t_decomposition(node(body, 1), epsilon=0.05)
    close(agree(circuit, X)(Y), circuit(Y))


@pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
def test_a_templates_function_reads_an_outside_array():
    table = np.array([0.1, 0.5])

    def body():
        qml.QuantumMonteCarlo(np.full(2, 0.5), lambda k: table[k], [0, 1], [2])
        return qml.probs()

    compiled = agree(node(body))
    table[0] = 0.8
    close(compiled(), node(body)())
    assert compiled.stats.compiles == 1


def test_a_barrier_gives_a_device_no_wire():
    agree(node(lambda: (qml.RX(0.3, 2), qml.Barrier([1]), qml.H(0), qml.state())[3], None))


def test_a_template_that_needs_a_real_int():
    compiled = agree(node(lambda k: (qml.Adder(k, range(2)), qml.probs())[1]), 3)
    close(compiled(1), np.eye(8)[2])


def test_probs_lists_the_branches_of_a_measurement():
    agree(node(lambda: (qml.RX(0.4, 0), qml.probs(op=~qml.measure(0)))[1]))
