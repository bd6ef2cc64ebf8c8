"""Shot noise is PennyLane's, and so is the meaning of a QNode whose circuit runs many times."""

import random
from types import SimpleNamespace

import numpy as np
import pennylane as qml
import pytest
from pennylane import numpy as pnp
from pennylane_oracle import agree, close, node

import qiln

pytestmark = pytest.mark.filterwarnings("error::qiln.PerformanceWarning")
X, Y, Z = qml.X, qml.Y, qml.Z


def seeded(body, wires=3, **options):
    return qml.QNode(body, qml.device("default.qubit", wires=wires, seed=1), **options)


def draws(function, *args, count=150):
    return np.array([function(*args) for _ in range(count)], float)


def bell():
    qml.H(0)
    qml.CNOT([0, 1])


def test_the_same_measurements_share_shots():
    """On a Bell pair, each difference has no noise if its two sides come from the same shots."""
    matrix = np.diag([1.0, -1.0])

    def body():
        bell()
        sums = (
            Z(0) - Z(1) + X(0) - X(1) + Y(0) + Y(1),
            qml.Hamiltonian([2.0, -2.0], [X(0), X(1)]),
            qml.Hermitian(matrix, 0) - Z(1),
        )
        singles = Z(0), Z(1), X(0), X(1), qml.Projector([0], 0)
        means = [qml.expval(each) for each in (*sums, *singles)]
        return *means, qml.var(X(0) - X(1)), qml.probs(0), qml.probs(1)

    def is_silent(circuit):
        def differences():
            a, b, c, z0, z1, x0, x1, projector, variance, p0, p1 = circuit()
            pairs = z0 - z1, x0 - x1, p0[0] - p1[0], 2 * p0[0] - 1 - z0, projector - p0[0]
            return a, b, c, variance, *pairs

        return (np.abs(draws(differences, count=8)).max(axis=0) < 1e-12).tolist()

    circuit = seeded(body, shots=40)
    assert is_silent(qiln.jit(circuit)) == is_silent(circuit)
    assert is_silent(circuit) == [True, True, False, True, True, True, True, False, False]


def test_a_multiple_of_a_sum_is_sampled_in_its_eigenbasis():
    def body():
        qml.RY(np.pi / 4, 0)
        return qml.expval(0.5 * (X(0) + Z(0)))

    agree(seeded(body, shots=5))


def test_shifted_circuits_draw_independently():
    def body(x):
        qml.RY(x[0], 0)
        qml.RY(x[1], 0)
        return qml.expval(Z(0))

    found = draws(qiln.jit(qml.grad(seeded(body, shots=100))), pnp.zeros(2), count=2000)
    # Each is half the difference of two means of 100 signs.
    close(np.cov(found.T), np.eye(2) / 200, atol=6e-4)


@pytest.mark.parametrize("options", [{}, {"mcm_method": "deferred", "postselect_mode": "hw-like"}])
def test_postselection_drops_shots(options):
    def body():
        qml.RY(1.0, 0)
        qml.measure(0, postselect=1)
        qml.H(1)
        return qml.sample(Z(1)), qml.counts(Z(1)), qml.expval(Z(1)), qml.var(Z(1)), qml.probs(0)

    circuit = seeded(body, shots=[2000, 200], **options)
    for results, shots in zip(qiln.jit(circuit)(), (2000, 200), strict=True):
        samples, counts, mean, variance, probabilities = results
        assert abs(len(samples) - shots * np.sin(0.5) ** 2) < 2 * np.sqrt(shots)
        assert counts == {-1: np.sum(samples < 0), 1: np.sum(samples > 0)}
        close((mean, variance, probabilities), (samples.mean(), samples.var(), np.eye(2)[1]))


def test_postselection_may_drop_every_shot_or_none():
    def body(x):
        qml.RY(x, 0)
        qml.measure(0, postselect=1)
        return qml.expval(Z(0))

    assert np.isnan(agree(seeded(body, shots=5), 0.0)(0.0))
    agree(seeded(body, shots=5, mcm_method="deferred", postselect_mode="fill-shots"), 0.01)


def noisy(draw, tally, options):
    def body(source):
        for _ in range(3):
            if draw(source) < 0.5:
                X(1)
                tally.flips += 1
                print("flip")
        qml.H(0)
        qml.cond(qml.measure(0), X)(2)
        return qml.expval(Z(1))

    return node(body, 4, **options)


def history(wrap, draw, source, options, capsys):
    tally = SimpleNamespace(flips=0)
    circuit = wrap(noisy(draw, tally, options))
    results = np.round([circuit(source) for _ in range(6)], 9).tolist()
    return results, tally.flips, draw(source), capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"shots": [4, 30]}])
def test_a_random_branch_is_drawn_once_for_each_call(options, capsys):
    ours, theirs = (
        history(wrap, lambda rng: rng.random(), np.random.default_rng(0), options, capsys)
        for wrap in (qiln.jit, lambda circuit: circuit)
    )
    assert ours == theirs


def test_a_branch_on_pythons_random_numbers_is_drawn_once_too(capsys):
    def run(wrap):
        return history(wrap, lambda rng: rng.random(), random.Random(0), {"shots": 9}, capsys)

    with pytest.warns(qiln.PerformanceWarning, match="each shot or path"):
        assert run(qiln.jit) == run(lambda circuit: circuit)


def test_random_gates_that_only_pennylane_can_arrange():
    def in_cond(rng):
        qml.H(0)
        qml.cond(qml.measure(0), lambda: qml.RX(rng.random(), 1))()
        return transformed(rng)

    def transformed(rng):
        if rng.random() < 0.5:
            X(1)
        return qml.expval(Z(1))

    for circuit in (node(in_cond), qml.transforms.cancel_inverses(node(transformed))):
        ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
        with pytest.warns(qiln.PerformanceWarning):
            close(draws(qiln.jit(circuit), ours, count=6), draws(circuit, theirs, count=6))


def test_logic_on_computed_outcomes():
    def body():
        qml.RY(1.1, 0)
        qml.RY(2.0, 1)
        a, b = qml.measure(0), qml.measure(1)
        qml.cond(~((a + b) % 2), X)(2)
        values = ~(a * b), (a + b) & b, (2 * a + b) ^ b, (2 * a) | b, ~(0.5 * a), (~a + b) == 2
        return [qml.expval(each) for each in (Z(2), *values)]

    agree(node(body, 5))
    agree(qml.transforms.cancel_inverses(node(body, 5)))


def test_logic_on_outcomes_that_a_loop_carries():
    def body(count):
        qml.H(0)
        total = qml.measure(0)
        for wire in range(count):
            qml.cond(~total, qml.RX)(0.4, 3)
            qml.RY(0.7 + wire, wire)
            total = total + qml.measure(wire)
        return qml.expval(Z(3))

    agree(node(body, 8), 2)


def test_an_outcome_that_python_tests_in_a_run_time_branch():
    def body(x):
        X(0)
        outcome = qml.measure(0)
        print("This effect makes qiln try the function on symbolic outcomes.")
        if x > 0:
            X(1) if outcome else Z(1)
        return qml.expval(Z(1))

    compiled = qiln.jit(node(body))
    close([compiled(1.0), compiled(-1.0)], [-1.0, 1.0])


def test_outcomes_that_python_uses_keep_their_bits():
    def body():
        X(0)
        X(1)
        syndrome = 0
        for wire in range(3):
            syndrome |= qml.measure(wire) << wire
        return qml.expval(syndrome ^ 6)

    assert qiln.jit(node(body))() == 5


@pytest.mark.parametrize("use", ["return", "angle", "branch"])
def test_a_function_that_pennylane_cannot_run_acts_for_each_shot(use, capsys):
    def body(rounds):
        print("shot")
        X(0)
        outcome = qml.measure(0)
        if use == "angle":
            qml.RX(np.pi * outcome, 1)
        for _ in range(rounds if use == "branch" else 0):
            if outcome:
                X(1)
        return 2 * outcome - 3 & -1 if use == "return" else qml.sample(Z(1))

    assert qiln.jit(node(body, shots=3))(1).tolist() == [-1] * 3
    assert capsys.readouterr().out == "shot\n" * 3


def test_a_tracker_counts_executions():
    circuit = node(lambda: qml.expval(Z(0)), shots=7)
    compiled = agree(circuit)
    with qml.Tracker(circuit.device) as tracker, pytest.warns(qiln.PerformanceWarning):
        compiled()
    assert tracker.totals["shots"] == 7
