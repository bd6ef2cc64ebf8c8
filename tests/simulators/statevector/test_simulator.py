"""Random circuits on both sides of every threshold of the fuser and the blocker."""

import numpy as np
import pennylane
import pytest
from oracle import rand
from quantum_oracle import close, node, unitary

import qiln
from qiln.simulators.statevector.native import blocking, evolution

KINDS = {
    "RX": (1, 1), "RY": (1, 1), "RZ": (1, 1), "Hadamard": (1, 0), "T": (1, 0), "PauliX": (1, 0),
    "PhaseShift": (1, 1), "CNOT": (2, 0), "CZ": (2, 0), "CRY": (2, 1), "CRZ": (2, 1),
    "SWAP": (2, 0), "ControlledPhaseShift": (2, 1), "IsingZZ": (2, 1), "IsingXY": (2, 1),
    "IsingYY": (2, 1), "PSWAP": (2, 1), "Toffoli": (3, 0), "MultiRZ": (3, 1),
    "DoubleExcitation": (4, 1),
}  # fmt: skip
NAMES = [*KINDS, "matrix", "diagonal", "word", "open control", "inverse"]
PHASES = [
    NAMES.index(n) for n in ("RZ", "T", "CZ", "CRZ", "ControlledPhaseShift", "IsingZZ", "MultiRZ")
]
MATRIX, SMALL, DIAGONAL = unitary(4), unitary(2), np.exp(1j * rand(4))


def interpret(qp, angles, kinds, wires):
    """The gates are data, so one compile serves every circuit."""
    for k in range(len(kinds)):
        on, angle = wires[k], angles[k]
        for number, name in enumerate(KINDS):
            if kinds[k] == number:
                count, params = KINDS[name]
                getattr(qp, name)(*[angle] * params, wires=[on[j] for j in range(count)])
        if kinds[k] == NAMES.index("matrix"):
            qp.QubitUnitary(MATRIX, wires=[on[0], on[1]])
            qp.QubitUnitary(SMALL, wires=on[1])
        elif kinds[k] == NAMES.index("diagonal"):
            qp.DiagonalQubitUnitary(DIAGONAL, wires=[on[0], on[1]])
        elif kinds[k] == NAMES.index("word"):
            qp.PauliRot(angle, "YZXY", wires=[on[0], on[1], on[2], on[3]])
        elif kinds[k] == NAMES.index("open control"):
            qp.ctrl(qp.RX, on[0], [0])(angle, wires=on[1])
        elif kinds[k] == NAMES.index("inverse"):
            qp.adjoint(qp.CRX)(angle, wires=[on[0], on[1]])


def drawn(qubits, count, seed, matrices):
    """Neighbouring gates often share wires, or are all phases, as those that fuse do."""
    random, need = np.random.default_rng(seed), [*(w for w, _ in KINDS.values()), 2, 2, 4, 2, 2]
    allowed = [
        k
        for k, name in enumerate(NAMES)
        if need[k] <= qubits and (matrices or name not in ("matrix", "diagonal"))
    ]
    kinds = [*[NAMES.index("RY")] * qubits]
    wires = [np.resize(np.roll(np.arange(qubits), -k), 4) for k in range(qubits)]
    while len(kinds) < count:
        among = [k for k in PHASES if k in allowed] if random.random() < 0.3 else allowed
        near = random.permutation(qubits)[: random.choice([4, qubits])]
        for _ in range(random.integers(1, 9)):
            kinds.append(random.choice(among))
            wires.append(np.resize(random.permutation(near), 4))
    return random.uniform(-3, 3, len(kinds)), np.array(kinds), np.array(wires)


def on_device(qubits, c_dtype, measure):
    def body(angles, kinds, wires):
        interpret(qiln, angles, kinds, wires)
        return measure(qubits)

    return qiln.QNode(body, qiln.device("default.qubit", wires=qubits, c_dtype=c_dtype))


@qiln.jit
def final_state(qubits, c_dtype, *circuit):
    return on_device(qubits, c_dtype, lambda n: qiln.state())(*circuit)


def energy(angles, qubits, c_dtype, *rest):
    def observable(n):
        return qiln.expval(qiln.X(0) @ qiln.Y(n - 1) * (n > 1) + 0.5 * qiln.Z(n // 2) - qiln.Y(0))

    return on_device(qubits, c_dtype, observable)(angles, *rest)


def in_pennylane(qubits, angles, kinds, wires):
    def body():
        interpret(pennylane, angles, kinds, wires.tolist())
        return pennylane.state()

    return pennylane.QNode(body, pennylane.device("lightning.qubit", wires=qubits))()


assert evolution.FUSED_QUBITS < blocking.THREADED_QUBITS < 17


@pytest.mark.parametrize("qubits", range(1, 21))
@pytest.mark.parametrize("matrices", [False, True])
def test_states(qubits, matrices):
    circuit = drawn(qubits, 150, qubits, matrices)
    want = in_pennylane(qubits, *circuit)
    close(final_state(qubits, np.complex128, *circuit), want, 1e-11)
    single = final_state(qubits, np.complex64, *circuit)
    assert single.dtype == np.complex64
    close(single, want, 1e-5)


@pytest.mark.parametrize("qubits", [1, 2, 5, 6, 12, 13, 14, 15, 16, 17])
@pytest.mark.parametrize("matrices", [False, True])
def test_both_modes_of_differentiation(qubits, matrices):
    angles, *rest = drawn(qubits, 120, qubits + 50, matrices)
    direction, arguments = rand(len(angles)), (qubits, np.complex128, *rest)
    slope = (
        VALUE(angles + 1e-6 * direction, *arguments) - VALUE(angles - 1e-6 * direction, *arguments)
    ) / 2e-6
    gradient = qiln.grad(energy)(angles, *arguments)
    close((gradient @ direction, FORWARD(angles, direction, *arguments)), (slope, slope), 1e-7)
    close(qiln.grad(energy)(angles, qubits, np.complex64, *rest), gradient, 1e-4)


VALUE = qiln.jit(energy)
FORWARD = qiln.jit(lambda x, t, *rest: qiln.jvp(lambda x: energy(x, *rest), (x,), (t,))[1])


@pytest.mark.parametrize("qubits", [6, 13])
def test_more_rows_than_are_decoded_or_chosen_at_a_time(qubits):
    angles, *rest = drawn(qubits, evolution.WINDOW + 500, 0, matrices=False)
    close(
        final_state(qubits, np.complex128, angles, *rest),
        in_pennylane(qubits, angles, *rest),
        1e-10,
    )
    direction, arguments = rand(len(angles)), (qubits, np.complex128, *rest)
    close(qiln.grad(energy)(angles, *arguments) @ direction, FORWARD(angles, direction, *arguments))


def test_gates_that_are_wider_than_a_block():
    def body(qp, x):
        qp.StatePrep(np.cos(np.arange(2**15) * 0.1), wires=range(15, 0, -1), normalize=True)
        qp.PauliRot(x, "XY" * 8, wires=range(16))
        qp.MultiRZ(x, wires=range(16))
        qp.MultiControlledX(wires=range(16), control_values=[0, 1, 1] * 5)
        return qp.state()

    state = np.zeros((2,) * 16, complex)
    state[0] = np.cos(np.arange(2**15) * 0.1).reshape((2,) * 15).T
    state /= np.linalg.norm(state)
    bits = np.indices(state.shape, np.int8)
    flipped = np.flip(state * (-1.0) ** bits[1::2].sum(0))
    state = np.cos(0.35) * state - 1j * np.sin(0.35) * flipped
    state *= np.exp(-0.35j * (-1.0) ** bits.sum(0))
    state[(0, 1, 1) * 5] = state[(0, 1, 1) * 5][::-1]
    close(node(qiln, body, 16)(0.7), state.ravel())


def test_numpy_rules_agree_with_the_native_simulator():
    def both(angles, *rest):
        def f(angles):
            return energy(angles, 4, np.complex128, *rest)

        return qiln.value_and_grad(f)(angles), qiln.jvp(f, (angles,), (angles,))

    circuit = drawn(4, 80, 1, matrices=True)
    close(qiln.evaluate(qiln.capture(both)(*circuit), *circuit), qiln.jit(both)(*circuit))


def test_a_count_of_gates_that_would_wrap_round():
    def body(qp, n):
        for _ in range(n):
            for _ in range(n):
                qp.X(0)
        return qp.probs()

    close(node(qiln, body, 1)(3), np.array([0.0, 1.0]))
    with pytest.raises(MemoryError, match=r"1.84e\+19 gates"):
        node(qiln, body, 1)(2**32)
