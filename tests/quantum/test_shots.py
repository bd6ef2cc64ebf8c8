"""Shots, mid-circuit measurements, and the derivatives of both."""

import pickle

import numpy as np
import pennylane
import pytest
from oracle import central_difference, rand
from quantum_oracle import close, entangle, node, unitary

import qiln
from qiln.ops.quantum.pauli_sums import grouped

SHOTS = 20_000
HERMITIAN, UNITARY = np.array([[1, 2j], [-2j, 3]]), unitary(4)


def sampled(body, wires=4, shots=SHOTS, **options):
    return qiln.jit(qiln.set_shots(node(qiln, body, wires, **options), shots), seed=0)


def bell(qp):
    qp.H(0)
    qp.CNOT([0, 1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_estimates_are_near_the_exact_values(dynamic):
    def body(qp, x):
        entangle(qp)
        qp.RX(x, 1)
        if dynamic:
            qp.cond(qp.measure(3), qp.RY)(x, 0)
        total = 0.5 * qp.X(0) @ qp.Z(1) - qp.Y(1) + 0.2 * qp.Z(0)
        others = qp.Hermitian(HERMITIAN / 3, 2), qp.Projector([1, 0], [2, 0]), qp.H(1), total
        words = qp.expval(qp.Y(0) @ qp.X(2)), qp.var(qp.Z(0)), qp.probs(wires=[2, 1])
        return *words, *[qp.expval(o) for o in others], *[qp.var(o) for o in others]

    close(sampled(body)(0.4), node(pennylane, body)(0.4), atol=0.03)


def test_measurements_that_commute_share_their_shots():
    def body(qp):
        bell(qp)
        return (
            qp.sample(qp.X(0)),
            qp.sample(qp.X(1)),
            qp.expval(qp.X(1)),
            qp.sample(qp.Y(0) @ qp.Y(1)),
        )

    first, second, mean, product = sampled(body, 2, 50)()
    assert (first == second).all() and set(first) == {-1, 1} and (product == -1).all()
    close(mean, first.mean())


def test_samples_and_counts_have_pennylanes_forms():
    def body(qp):
        qp.X(1)
        words = qp.sample(), qp.sample(wires=1), qp.sample(2 * qp.Z(1))
        return (
            *words,
            qp.counts(),
            qp.counts(wires=[1, 0], all_outcomes=True),
            qp.counts(qp.Z(1), all_outcomes=True),
        )

    ours, theirs = sampled(body, 2, 5)(), pennylane.set_shots(node(pennylane, body, 2), 5)()
    close(ours[:3], theirs[:3])
    assert ours[3:] == theirs[3:] and ours[0].dtype == np.int64


def test_shots_are_a_run_time_value_and_calls_differ():
    device = qiln.device("default.qubit", wires=1, seed=3)

    @qiln.jit
    def flips(shots):
        @qiln.set_shots(shots)
        @qiln.qnode(device)
        def circuit():
            qiln.H(0)
            return qiln.sample()

        return circuit(), circuit()

    first, second = flips(64)
    assert first.shape == (64, 1) and (first != second).any() and (first != flips(64)[0]).any()
    assert flips(3)[0].shape == (3, 1) and flips.stats.compiles == 1
    with pytest.raises(ValueError, match="at least 1"):
        flips(0)


def test_a_static_circuit_is_simulated_once_and_a_dynamic_one_for_each_shot(capfd):
    for dynamic, count in ((False, 1), (True, 5)):

        def body(qp, dynamic=dynamic):
            print("run")
            return qp.sample(qp.measure(0) if dynamic else qp.Z(0))

        assert sampled(body, 1, 5)().shape == (5,)
        assert capfd.readouterr().out == "run\n" * count


def outcomes(qp, x):
    qp.RY(x[0], 0)
    first = qp.measure(0, reset=True)
    qp.cond(~first, qp.RY)(x[1], 1)
    qp.CRX(x[2], [1, 0])
    qp.RY(0.4, 0)
    second = qp.measure(0)
    return (
        qp.expval(first + 2 * second),
        qp.var(second),
        qp.probs(op=[first, second]),
        qp.expval(qp.Z(1)),
    )


def postselected(qp, x):
    qp.RY(x[0], 0)
    qp.cond(qp.measure(0), qp.RY)(x[1], 1)
    qp.RX(x[2], 1)
    qp.measure(1, postselect=1)
    return qp.expval(qp.Z(0)), qp.probs([0, 1])


@pytest.mark.parametrize("body", [outcomes, postselected])
def test_statistics_of_outcomes(body):
    x, theirs = np.array([1.0, 2.0, 1.3]), node(pennylane, body, 5, mcm_method="deferred")
    exact = node(qiln, body, 2, mcm_method="tree-traversal")
    close(exact(x), theirs(x))
    close(sampled(body, 2)(x), theirs(x), atol=0.03)
    close(qiln.jacrev(exact)(x)[0], central_difference(lambda x: theirs(x)[0], x), 1e-7)
    gradient = qiln.grad(lambda x: exact(x)[0])
    for second in (qiln.jacfwd, qiln.jacrev):
        close(second(gradient)(x), central_difference(gradient, x), 1e-7)


def test_outcomes_can_be_returned_sampled_and_counted():
    def body(qp):
        bell(qp)
        first, second = qp.measure(0), qp.measure(1)
        return (
            first,
            qp.sample(second),
            qp.counts([first, second]),
            qp.counts(first, all_outcomes=True),
        )

    returned, samples, pairs, single = sampled(body, 2, 100)()
    assert (returned == samples).all() and pairs == {"00": 100 - samples.sum(), "11": samples.sum()}
    assert single == {0: pairs["00"], 1: pairs["11"]}


def test_python_cannot_know_an_outcome_of_tree_traversal():
    def body(qp):
        qp.H(0)
        return {"False": 0.0, "True": 1.0}[str(qp.measure(0))]

    with pytest.raises(qiln.CompileError, match="known only at run time"):
        node(qiln, body, 1, mcm_method="tree-traversal")()


def test_an_error_under_tree_traversal_is_the_one_that_is_raised():
    def body(qp):
        qp.measure(0)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        node(qiln, body, 1, mcm_method="tree-traversal")()


def test_tree_traversal_of_a_loop_with_no_last_branch():
    def body(qp, x, stop):
        count = 1
        qp.RY(x, 0)
        while qp.measure(0, reset=True) != stop:
            qp.RY(x, 0)
            count += 1
        return count, qp.density_matrix(0)

    f = node(qiln, body, 1, mcm_method="tree-traversal")
    close((f(1.0, 1)[0], f(1.0, 0)[0]), (np.sin(0.5) ** -2, np.cos(0.5) ** -2))
    close(qiln.grad(lambda x: f(x, 1)[0])(1.0), -np.cos(0.5) / np.sin(0.5) ** 3, 1e-8)


@pytest.mark.parametrize("options", [{}, {"shots": 3}, {"mcm_method": "tree-traversal"}])
def test_postselection_on_probability_zero(options):
    def body(qp, x):
        qp.RX(x, 0)
        qp.measure(0, postselect=0)
        return qp.expval(qp.Z(0))

    f = node(qiln, body, 1, **options)
    close(f(3.14159), 1.0)
    with pytest.raises(ValueError, match="probability zero"):
        f(np.pi)


def mixed(qp, x):
    entangle(qp)
    for i in range(len(x)):
        qp.CRY(x[i], [i, 3])
        qp.SingleExcitation(x[i] ** 2, [0, 1])
        qp.ctrl(qp.IsingXX, 2)(x[0], [0, 1])
        qp.PhaseShift(x[i], 3)
        qp.adjoint(qp.RX)(x[1], 3)
    return qp.expval(x[0] * qp.Z(0) + qp.Y(3)), qp.var(qp.X(3)), qp.probs([3, 1])


@pytest.mark.parametrize("method", ["adjoint", "parameter-shift", "finite-diff"])
def test_two_orders_by_every_method(method):
    def total(f):
        return lambda x: sum([np.sum(np.sin(part)) for part in f(x)])

    x, gradient = rand(2), qiln.grad(total(node(qiln, mixed, diff_method=method)))
    close(gradient(x), central_difference(total(node(pennylane, mixed)), x), 1e-7)
    want = central_difference(qiln.grad(total(node(qiln, mixed))), x)
    for second in (qiln.jacfwd, qiln.jacrev):
        close(second(gradient)(x), want, 1e-4 if method == "finite-diff" else 1e-7)


def test_gradients_with_shots():
    x = rand(2)
    found = qiln.jit(qiln.jacrev(qiln.set_shots(node(qiln, mixed), SHOTS)), seed=0)(x)
    close(found, qiln.jacrev(node(qiln, mixed))(x), atol=0.06)


def test_gradients_of_matrices_and_states():
    def body(qp, x):
        qp.StatePrep(np.append(x, 1j), [2, 0], normalize=True)
        qp.adjoint(qp.QubitUnitary)(np.linalg.qr(UNITARY + x[0])[0], [1, 0])
        qp.ctrl(qp.DiagonalQubitUnitary, 0)(np.exp(1j * x[:2]), 1)
        qp.QubitUnitary(np.outer(x[:2], x[1:]), 2)
        return qp.density_matrix([2, 1])

    def f(x):
        return np.abs(node(qiln, body, 3)(x)[0]).sum()

    x, gradient = rand(3), qiln.grad(f)
    close((gradient(x), qiln.jacfwd(f)(x)), (central_difference(qiln.jit(f), x),) * 2, 1e-7)
    close(qiln.jacrev(gradient)(x), central_difference(gradient, x), 1e-7)


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (lambda qp, x: qp.measure(0) * 1.0, {}, "biased.*tree-traversal"),
        (lambda qp, x: qp.expval(qp.measure(0)), {"shots": 9}, "biased.*tree-traversal"),
        (lambda qp, x: qp.sample(qp.Z(0)), {"shots": 9}, "sample and counts"),
        (lambda qp, x: qp.probs(), {"shots": 9, "diff_method": "adjoint"}, "parameter-shift"),
        (lambda qp, x: qp.probs(), {"diff_method": None}, "diff_method=None"),
        (lambda qp, x: (qp.QubitUnitary(np.eye(2) * x, 0), qp.probs())[1], {"shots": 9}, "matrix"),
    ],
)
def test_gradients_that_would_be_wrong_are_refused(result, options, message):
    f = node(qiln, lambda qp, x: (qp.RX(x, 0), result(qp, x))[1], 1, **options)
    with pytest.raises(qiln.CompileError, match=message):
        qiln.grad(lambda x: np.sum(f(x)))(1.0)
    assert qiln.grad(lambda x: x + 0 * np.sum(f(qiln.lax.stop_gradient(x))))(1.0) == 1


def test_tilde_negates_what_is_made_of_outcomes():
    def body(qp):
        qp.X(0)
        a, b = qp.measure(0), qp.measure(1)
        qp.cond(~(a | b), qp.X)(1)
        return qp.sample(~(a & b)), qp.counts(~(a == 1)), qp.counts(qp.Z(1))

    samples, *counts = sampled(body, 2, 3)()
    assert samples.tolist() == [1, 1, 1] and counts == [{0: 3}, {1: 3}]


def test_a_second_derivative_that_an_impossible_path_adds_to_is_refused():
    body = lambda qp, x: (qp.RY(x, 0), qp.measure(0), qp.expval(qp.Z(0)))[2]  # noqa: E731
    second = qiln.grad(qiln.grad(node(qiln, body, 1, mcm_method="tree-traversal")))
    close(second(1e-3), -np.cos(1e-3), 1e-6)
    with pytest.raises(ValueError, match="second derivative"):
        second(0.0)


@pytest.mark.parametrize("method", ["parameter-shift", "finite-diff"])
def test_gradients_of_sampled_matrices_and_sums(method):
    def body(qp, x):
        qp.RX(x, 0)
        return qp.expval(qp.Hermitian(HERMITIAN / 3, 0)), qp.var(0.5 * qp.Z(0) + 0.5 * qp.X(0))

    found = qiln.jit(qiln.jacrev(node(qiln, body, 1, shots=SHOTS, diff_method=method)), seed=0)(0.7)
    close(found, qiln.jacrev(node(qiln, body, 1))(0.7), atol=0.06)


def test_a_device_that_is_seeded_in_the_function_repeats_itself():
    @qiln.jit
    def flips(seed):
        device = qiln.device("default.qubit", wires=1, seed=seed, shots=64)
        return qiln.QNode(lambda: (qiln.H(0), qiln.sample())[1], device)()

    assert (flips(3) == flips(3)).all() and (flips(3) != flips(4)).any()


def test_words_are_grouped_as_in_pennylane():
    random = np.random.default_rng(0)
    compiled = qiln.jit(grouped)
    for letters in random.integers(4, size=(10, 12, 4)):
        words = [
            pennylane.pauli.string_to_pauli_word("".join("IXZY"[k] for k in row)) for row in letters
        ]
        masks = (letters & 1) @ (1 << np.arange(4)), (letters >> 1) @ (1 << np.arange(4))
        for groups in (grouped(*masks)[0], compiled(*masks)[0]):
            found = {tuple(np.flatnonzero(groups == k)) for k in groups}
            assert found == set(pennylane.pauli.compute_partition_indices(words))


def test_every_group_shares_its_shots_though_its_words_are_run_time_values():
    def body(qp, total, wire):
        bell(qp)
        words = qp.Z(0), qp.X(0), qp.X(wire), qp.Z(wire)
        return qp.expval(total), qp.sample(), *map(qp.sample, words)

    total = qiln.Z(0) - qiln.Z(1) + qiln.X(0) - qiln.X(1) + 2
    mean, bits, z0, x0, x1, z1 = sampled(body, 2, 40)(total, 1)
    close((mean, z0, x0, z0), (2.0, z1, x1, 1 - 2 * bits[:, 0]))
    assert (z0 != x0).any()


def test_shots_that_fail_a_postselection_can_be_dropped():
    def body(qp):
        bell(qp)
        qp.measure(0, postselect=1)
        return qp.measure(1), qp.sample(wires=1)

    circuit = node(qiln, body, 2, shots=(400, 100), postselect_mode="hw-like")
    results = qiln.jit(pickle.loads(pickle.dumps(circuit)), seed=0)()
    for (outcomes, samples), half in zip(results, (200, 50), strict=True):
        assert abs(len(samples) - half) < 25 and outcomes.tolist() == [True] * len(samples)


def test_tilde_negates_a_computed_bit_and_other_integers_keep_their_bits():
    def body(qp):
        qp.X(0)
        a, b = qp.measure(0), qp.measure(1)
        return ~((a + b) % 2), ~(a * b), (2 * a + b) & 2, 7 & ~(2 * a + b)

    assert node(qiln, body, 2)() == (False, True, 2, 5)
