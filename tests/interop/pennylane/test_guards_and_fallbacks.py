"""Nothing is served stale, what cannot be compiled says so, and PennyLane is left as it was."""

import threading
import warnings
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pennylane as qml
import pytest
from pennylane import numpy as pnp
from pennylane_oracle import agree, close, node

import qiln
from qiln.interop.pennylane.core import internals

SCALE = 1.0


def rotation(x):
    qml.RX(x, 0)
    return qml.expval(qml.Z(0))


class Scaled(qml.operation.Operation):
    @staticmethod
    def compute_decomposition(angle, wires):
        return [qml.RX(SCALE * angle, wires)]


def test_changes_outside_are_seen(monkeypatch):
    matrix, bits = np.diag([1.0, 2.0]), np.array([1, 0, 0, 0])
    observable, gate = qml.Hermitian(matrix, 0), qml.RY(0.2, 0)

    def body(x):
        qml.UCCSD([x], range(4), s_wires=[[0, 1, 2]], init_state=bits)
        qml.FlipSign(bits, range(4))
        qml.apply(gate)
        Scaled(x, wires=0)
        return qml.expval(observable)

    circuit = node(body, 4)
    compiled, seen = agree(circuit, 0.5), set()
    for change in (
        lambda: matrix.__setitem__((0, 0), -3),
        lambda: bits.__setitem__(0, 0),
        lambda: setattr(gate, "data", (1.2,)),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: circuit.compile_pipeline.add_transform(qml.noise.insert, qml.RY, 0.3),
        lambda: setattr(circuit, "func", rotation),
    ):
        change()
        close(compiled(0.5), circuit(0.5))
        seen.add(float(compiled(0.5)))
    assert len(seen) == 6


@dataclass(slots=True)
class Settings:
    gain: float = 1.0


CONFIG = ModuleType("config")
CONFIG.offset = 0.0


class Tuned(qml.operation.Operation):
    _factor, shift = 1.0, 0.0

    def __init__(self, angle, wires):
        self.scale, self.table, self.settings = 1.0, np.ones(2), Settings()
        super().__init__(angle, wires=wires)

    def decomposition(self):
        factor = self.scale * self._factor * self.table[0] * self.settings.gain
        return [qml.RX(factor * self.data[0] + self.shift + CONFIG.offset, self.wires)]


@pytest.mark.parametrize("is_transformed", [False, True])
def test_changes_to_a_users_operator_are_seen(monkeypatch, is_transformed):
    gate = Tuned(0.1, 0)
    circuit = node(lambda: (qml.apply(gate), qml.expval(qml.Y(0)))[1])
    if is_transformed:
        circuit = qml.transforms.decompose(circuit, gate_set={"RX"})
    compiled, seen = agree(circuit), set()
    assert compiled() and compiled.stats.compiles == 1
    for change in (
        lambda: setattr(gate, "scale", 2.0),
        lambda: gate.table.fill(1.2),
        lambda: setattr(gate.settings, "gain", 1.5),
        lambda: setattr(gate, "shift", 0.2),
        lambda: monkeypatch.setattr(Tuned, "_factor", 1.5),
        lambda: monkeypatch.setattr(CONFIG, "offset", 0.1),
    ):
        change()
        close(compiled(), circuit())
        seen.add(float(compiled()))
    assert len(seen) == 6


def test_changes_to_pennylanes_other_objects_are_seen():
    lattice = qml.spin.Lattice([2], [[1]], custom_edges=[[(0, 1), ("XX", 0.5)]])
    molecule = qml.qchem.Molecule(["H", "H"], np.array([[0, 0, -0.66], [0, 0, 0.66]]))

    def both():
        return qml.matrix(qml.spin.spin_hamiltonian(lattice)), qml.qchem.scf(molecule)()[0]

    compiled = agree(both)
    assert compiled() and compiled.stats.compiles == 1
    lattice.edges.append((0, 1, ("ZZ", 1.0)))
    close(compiled(), both())
    molecule.coordinates[0, 2] = -1
    close(compiled(), both())


def test_an_array_that_pennylane_reads_may_change_in_a_loop():
    @node
    def circuit(order):
        qml.X(0)
        qml.Permute(order, range(3))
        return qml.probs()

    def total(order):
        found = np.zeros(8)
        for _ in range(3):
            found += circuit(order)
            order[:] = np.roll(order, 1)
        return found

    compiled = agree(total, np.array([0, 1, 2]))
    close(compiled(np.array([1, 0, 2])), total(np.array([1, 0, 2])))


def test_a_captured_program_is_not_fixed_to_an_arrays_elements():
    circuit = node(lambda order: (qml.Permute(order, range(3)), qml.probs())[1])
    with pytest.raises(qiln.CompileError, match="known only at run time"):
        qiln.capture(circuit)(np.array([1, 0, 2]))


def test_the_users_effects_happen_on_each_call(capsys):
    def layer(x):
        print("layer")
        qml.RX(x, 0)

    def body(x):
        qml.layer(layer, 2, [x, x])
        return qml.probs(0)

    compiled = qiln.jit(node(body))
    compiled(0.1), compiled(0.2)
    assert capsys.readouterr().out == "layer\n" * 4


def test_effects_happen_once_though_the_circuit_runs_for_each_outcome():
    def body(random, calls):
        calls[0] += 1
        qml.RX(random.random(), 0)
        qml.cond(qml.measure(0), qml.X)(1)
        return qml.expval(qml.Z(1))

    def with_random(seed):
        return circuit(np.random.default_rng(seed), np.zeros(1))

    circuit = node(body)
    agree(with_random, 5)
    calls = np.zeros(1)
    qiln.jit(circuit)(np.random.default_rng(), calls)
    assert calls[0] == 1


def test_a_modified_function_that_pennylane_records():
    def turn(x):
        qml.RX(x, 0)
        qml.S(0)

    def gates(x):
        qml.prod(qml.adjoint(turn))(x)
        qml.QubitUnitary(qml.matrix(qml.ctrl(turn, 1), wire_order=[0, 1])(x), [1, 0])

    agree(node(lambda x: (gates(x), qml.state())[1]), 0.5)


def with_gates(gates, **options):
    def body(x):
        gates(x)
        return qml.expval(qml.Z(0))

    return node(body, **options)


def overwrite(x):
    angles = np.full(2, x)
    qml.AngleEmbedding(angles, [0, 1])
    angles += 1


def non_unitary_in_a_loop(x):
    for _ in range(int(4 * x)):
        qml.adjoint(lambda: qml.X(0) + qml.Z(0))()


def control_on_one_path(x):
    gate = qml.X(0)
    if qml.measure(1):
        qml.ctrl(gate, 2)


NOISY = qml.noise.insert(qml.device("default.qubit", wires=1), qml.RX, 0.1)
LEFT_TO_PENNYLANE = {
    "'default.mixed'": qml.QNode(rotation, qml.device("default.mixed", wires=1)),
    "'default.qutrit'": lambda x: len(qml.device("default.qutrit", wires=1).wires),
    r"'default.qubit' \(Transformed": qml.QNode(rotation, NOISY),
    "holds this array": with_gates(overwrite),
    "draw its gates": with_gates(lambda x: qml.RandomLayers([[x]], [1, 2], seed=None)),
    "transform param_shift": lambda x: qml.gradients.param_shift(node(rotation))(pnp.array(x)),
    "ClassicalShadowMP": lambda x: node(lambda: qml.classical_shadow([0]), shots=5)().shape,
    "Projector is left": with_gates(lambda x: (qml.RX(x, 0), qml.Projector([1], 0))),
    "all_outcomes": lambda x: node(
        lambda: qml.counts(2 * qml.measure(0), all_outcomes=True), shots=5
    )(),
    "AdamOptimizer": lambda x: qml.AdamOptimizer().step(node(rotation), pnp.array(x)),
    "runs its devices": lambda x: qml.execute(
        [qml.tape.make_qscript(rotation)(x)], qml.device("default.qubit")
    ),
}
REFUSED = {
    "'default.mixed'": qiln.grad(qml.QNode(rotation, qml.device("default.mixed", wires=1))),
    "BitFlip is a noise channel": qiln.grad(with_gates(lambda x: qml.BitFlip(0.1, 0))),
    "not known to be unitary": with_gates(non_unitary_in_a_loop),
    "applied outside this run-time loop or branch": with_gates(control_on_one_path),
    "cannot see qiln's gates": with_gates(lambda x: qml.prod(lambda: qiln.X(0))()),
    "not Hermitian": node(lambda x: qml.expval(qml.X(0) @ qml.Z(0))),
    "diff_method='spsa'": qml.grad(node(rotation, diff_method="spsa")),
    "the QNode is qiln's": qiln.QNode(rotation, qiln.device("default.qubit", wires=1)),
}


@pytest.mark.parametrize("words", LEFT_TO_PENNYLANE)
def test_what_only_pennylane_can_run(words):
    function = LEFT_TO_PENNYLANE[words]
    compiled = qiln.jit(function)
    with pytest.warns(qiln.PerformanceWarning, match=words):
        close(compiled(0.5), function(0.5))
    close(compiled(0.7), function(0.7))
    assert not internals._originals
    assert not qml.QueuingManager.recording()


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words):
    with pytest.raises(qiln.CompileError, match=words):
        qiln.jit(REFUSED[words])(0.5)
    assert not internals._originals
    assert not qml.QueuingManager.recording()


def test_python_gets_a_tensor_that_is_still_trainable():
    circuit, optimizer = node(rotation), qml.GradientDescentOptimizer(0.1)

    def guarded(x):
        try:
            return qml.grad(circuit)(2 * x)
        finally:
            pass

    for function in (guarded, lambda x: optimizer.step(circuit, x)):
        with pytest.warns(qiln.PerformanceWarning):
            close(qiln.jit(function)(pnp.array(0.3)), function(pnp.array(0.3)))


def test_compiled_gates_are_not_lost_to_a_plain_qnode():
    @qiln.jit
    def gates(x):
        qml.RX(x, 0)

    gates(0.5)
    with pytest.raises(qiln.CompileError, match="Compile the QNode"):
        with_gates(gates)(0.5)
    close(qiln.jit(with_gates(gates))(0.5), np.cos(0.5))


def test_a_function_without_source():
    names = {"qml": qml, "H": qml.Z(0) + qml.Y(0)}
    exec("def body(x):\n    qml.RX(x, 0)\n    return qml.expval(x * H)", names)
    agree(node(names["body"]), 0.5)


def test_an_operator_may_be_returned_and_a_random_number_is_fresh():
    assert qml.equal(qiln.jit(lambda x: qml.RX(x, 0))(0.5), qml.RX(0.5, 0))
    draw = qiln.jit(lambda: pnp.random.random())
    assert draw() != draw()


def test_autograd_differentiates_the_compiled_function():
    compiled, x = qiln.jit(node(rotation)), pnp.array(0.5)
    with warnings.catch_warnings(action="error", category=qiln.PerformanceWarning):
        close(qml.grad(compiled)(x), qml.grad(node(rotation))(x))
    optimizer, gradient = qml.GradientDescentOptimizer(0.1), qiln.jit(qml.grad(node(rotation)))
    close(optimizer.step(compiled, x, grad_fn=gradient), optimizer.step(node(rotation), x))


def test_errors_keep_their_class_and_show_the_line():
    with pytest.raises(ValueError, match="wrong number of wires") as caught:
        qiln.jit(with_gates(lambda x: qml.CNOT([0])))(0.5)
    assert "qml.CNOT([0])" in str(caught.value.location)
    with pytest.raises(ValueError, match="wire 1 is used twice"):
        qiln.jit(with_gates(lambda wire: qml.CNOT([wire, 1])))(1)


def test_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(qml, "__version__", "0.46.0")
    with pytest.raises(qiln.CompileError, match=r"PennyLane 0\.45, but this is 0\.46\.0"):
        qiln.jit(node(rotation))(0.5)


def test_another_thread_is_not_affected_and_does_not_interfere():
    """The trace waits inside its QNode while another thread runs PennyLane, and holds a queue."""
    paused, resumed, finished, found = threading.Event(), threading.Event(), threading.Event(), {}

    theirs = node(rotation)

    def other():
        paused.wait(60)
        found["active"] = qml.compiler.active() or qml.QueuingManager.recording()
        qml.X(0)
        found["gradient"] = qml.grad(theirs)(pnp.array(0.3))
        with qml.queuing.AnnotatedQueue() as queue:
            resumed.set()
            finished.wait(60)
            qml.Y(0)
        found["queue"] = queue.queue

    wait = threading.Barrier(1, action=lambda: paused.set() or resumed.wait(60)).wait

    def body(x):
        qml.RX(x, 0)
        wait()
        qml.adjoint(qml.QFT)([0, 1])
        return qml.probs()

    thread = threading.Thread(target=other)
    thread.start()
    try:
        got = qiln.jit(node(body))(0.5)
    finally:
        finished.set()
        thread.join()
    close(got, node(body)(0.5))
    close(found.pop("gradient"), -np.sin(0.3))
    assert found == {"active": False, "queue": [qml.Y(0)]}
