"""What programs for Catalyst do with PennyLane's QNodes: passes, specs, counts and differences."""

import inspect
import pickle

import numpy as np
import pennylane as qml
import pytest
from pennylane_oracle import agree, close, node

import qiln


def test_counts_can_be_used_in_compiled_code():
    @qml.qnode(qml.device("lightning.qubit", wires=1), shots=10)
    def circuit():
        return qml.counts(all_outcomes=True)

    assert qiln.qjit(lambda: circuit()["0"] / 10)() == 1


@pytest.mark.filterwarnings("ignore:.*(counts.get|counts.values|list) has no native form")
@pytest.mark.parametrize(("observable", "key", "absent"), [(None, "0", "x"), (qml.Z(0), 1.0, 7)])
def test_counts_have_pennylanes_types_and_order(observable, key, absent):
    circuit = node(lambda: qml.counts(observable, all_outcomes=True), 1, shots=4)

    def f():
        counts = circuit()
        return counts, counts[key], counts.get(key, 0), counts.get(absent, 0), list(counts.values())

    on_device = circuit.update(device=qml.device("qiln.qubit", wires=1))
    assert repr(qiln.jit(f)()) == repr(f())
    assert repr(on_device()) == repr(circuit())


def test_a_batch_of_counts():
    circuit = node(lambda x: (qml.RX(x, 0), qml.counts())[1], 1, shots=4)
    found = qiln.jit(circuit)(np.array([0, np.pi]))
    assert found == circuit(np.array([0, np.pi]))
    assert type(found[1]["1"]) is np.int64


def test_samples_after_a_postselection():
    @qml.qnode(qml.device("lightning.qubit", wires=1), shots=50, mcm_method="one-shot")
    def circuit():
        qml.H(0)
        qml.measure(0, postselect=1)
        return qml.counts(wires=0), qml.sample(wires=0)

    @qiln.qjit(seed=0)
    def kept():
        counts, samples = circuit()
        return counts, counts["1"], samples.sum()

    counts, ones, total = kept()
    assert list(counts) == ["1"]
    assert 10 < ones == total < 40


def test_run_time_wires_on_a_device_without_wires():
    def flips(wires):
        qml.X(wires[0])
        qml.H(wires[1])
        return qml.probs()

    agree(node(flips, None), np.array([2, 0]))


def test_finite_differences():
    assert np.isclose(qiln.qjit(lambda x: qml.grad(np.sin, method="fd")(x))(0.0), 1)
    circuit = node(lambda x: (qml.RX(x, 0), qml.expval(qml.Z(0)))[1], 1, diff_method=None)

    @qiln.qjit
    def slopes(x, h):
        return (
            qml.jacobian(circuit, method="fd", h=h)(x),
            qml.jvp(circuit, [x], [1.0], method="fd", h=h)[1],
            qml.vjp(circuit, [x], 1.0, method="fd", h=h)[1],
        )

    close(slopes(0.3, 0.1), ((np.cos(0.4) - np.cos(0.3)) / 0.1,) * 3)


def layers(angle, count):
    for _ in range(count):
        qml.RX(angle, 0)
        qml.RX(angle, 0)
        qml.H(1)
        qml.H(1)
    qml.CNOT([0, 1])
    return qml.expval(qml.Z(1)), qml.expval(qml.Z(0) @ qml.X(1)), qml.probs([0])


def test_passes_keep_the_loops_and_specs_counts_what_is_left():
    circuit = qiln.passes.merge_rotations(qiln.passes.cancel_inverses(node(layers, 2)))
    compiled = agree(circuit, 0.3, 2)
    close(compiled(0.2, 5), node(layers, 2)(0.2, 5))
    assert compiled.stats.compiles == 1
    found, theirs = qml.specs(compiled)(0.3, 3), qml.specs(node(layers, 2))(0.3, 3)
    assert found.resources.gate_types == {"RX": 3, "CNOT": 1}
    assert found.resources.measurements == theirs.resources.measurements
    assert (found.level, found.num_device_wires, found.resources.depth) == ("device", 2, 4)
    assert qml.specs(compiled, level=0)(0.3, 3).resources == theirs.resources
    assert "compute_depth" in inspect.signature(qml.specs).parameters


def test_passes_by_name_in_compiled_code_and_under_a_derivative():
    def f(angle):
        circuit = qml.transform(pass_name="cancel-inverses")(node(layers, 2))
        return qiln.passes.decompose({"RZ", "RY", qml.CNOT})(circuit)(angle, 1)[0]

    assert qiln.specs(f)(0.3).gate_counts.keys() == {"RZ", "RY", "CNOT"}
    close(qiln.grad(f)(0.3), -2 * np.sin(0.6))


@pytest.mark.parametrize("wires", [[], [0], [1, 2]])
def test_specs_of_a_global_phase(wires):
    def phased(x):
        qml.RX(x, 1)
        qml.GlobalPhase(x, wires=wires)
        qml.H(2)
        return qml.expval(qml.Z(0))

    circuit = node(phased, 3)
    assert qml.specs(qiln.jit(circuit))(0.3).resources == qml.specs(circuit)(0.3).resources


def test_a_qnode_with_passes_can_be_pickled(script, tmp_path):
    circuit = qiln.passes.decompose(
        qiln.passes.merge_rotations(node(layers, 2)), {"RX", "H", "CNOT"}
    )
    for each in (circuit, qiln.jit(circuit)):
        copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(each))))
        close(copy(0.3, 2), circuit(0.3, 2))
        assert qiln.specs(copy)(0.3, 2).gate_counts["RX"] == 2
    (path := tmp_path / "passes").write_bytes(pickle.dumps(circuit.compile_pipeline))
    loading = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0].pass_name)"
    assert script(loading, path) == "qiln.merge-rotations\n"


def test_a_pass_before_a_tape_transform():
    circuit = qml.transforms.undo_swaps(qiln.passes.merge_rotations(node(layers, 2)))
    assert qiln.specs(agree(circuit, 0.3, 2))(0.3, 2).gate_counts["RX"] == 1
    with pytest.raises(TypeError, match="takes a QNode"):
        qiln.passes.merge_rotations(qml.RX)
