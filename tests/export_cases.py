"""The circuits that both OpenQASM and QIR must express or refuse, and what qiln gets for them."""

import math
import re
import runpy
from functools import cache
from pathlib import Path

import numpy as np
from oracle import define, rand
from quantum_oracle import unitary

import qiln as qp
from qiln.exporters.mlir.modules import print_mlir
from qiln.ops.quantum.gates import GATES

WIRES, SHOTS = 6, 1000
ARGUMENTS = rand(3), unitary(4), 2


def exported(f, format, *args):
    return qp.export(f, format)(*args)


def as_mlir(f, *args):
    return exported(f, "mlir", *args)


def dumped(f, *args):
    return print_mlir(qp.capture(f)(*args))


def evaluated(f, *args):
    return qp.evaluate(qp.capture(f)(*args), *args)


def lines_of(text):
    return text.strip().splitlines()


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def ladder(x, k):
    """It has a loop, a carried variable and a branch."""
    angle = x[0]
    for i in range(k + 1):
        angle = angle * 2 + x[i]
        if angle > 0:
            qp.CRY(angle, wires=[2, 3])
        qp.Rot(angle, x[1], 0.3, wires=2 + i % 2)
    qp.GlobalPhase(angle)


def descend(x, k):
    if k > 0:
        qp.CRX(x[k], [k, 3])
        descend(x, k - 1)
        qp.RY(x[k], k)


def coin(wire, angle=1.3):
    qp.RY(angle, wire)
    return qp.measure(wire, reset=True)


def scramble():
    """No amplitude is zero, and no two are equal, so a wrong gate shows."""
    for wire in range(WIRES):
        qp.RY(1 + wire / 5, wire)
        qp.RZ(0.4 + wire, wire)
    qp.CNOT([4, 0])
    qp.CNOT([1, 3])


def circuit(statements, result="qp.probs()", wires=WIRES, **options):
    """Statements may use `x`, `u` and `k`. A bar starts a line, and each `>` after it indents."""
    lines = [re.sub("^>*", lambda m: "    " * len(m[0]), s) for s in statements.split(" | ")]
    body = define("\n    ".join(["def f(x, u, k):", *lines, f"return {result}\n"]))
    helpers = (ladder, descend, coin, scramble, unitary)
    body.__globals__.update({each.__name__: each for each in helpers}, qp=qp, math=math)
    return qp.QNode(body, qp.device("default.qubit", wires=wires), **options)


@cache
def exact_state(statements):
    return evaluated(circuit(statements, "qp.state()"), *ARGUMENTS)


@cache
def exact_average(statements):
    return evaluated(circuit(statements, wires=3, mcm_method="tree-traversal"), *ARGUMENTS)


def every_form(name):
    """A gate by itself, inverted, and under one and two controls."""
    row = GATES[name]
    wires = [3, 0, 2, 1][: row.wires or 2]
    params = {
        "QubitUnitary": "u, ",
        "DiagonalQubitUnitary": "np.exp(1j * u[0].real), ",
        "PauliRot": "x[0], 'YX', ",
    }.get(name, "".join(f"x[{j}], " for j in range(len(row.params))))
    forms = ("{}", "qp.ctrl({}, 4)", "qp.adjoint({})", "qp.ctrl(qp.adjoint({}), [5, 4], [0, 1])")
    calls = (form.format(f"qp.{name}") + f"({params}wires={wires})" for form in forms)
    return "scramble() | " + " | qp.SX(3) | ".join(calls)


UNITARY = [every_form(name) for name in GATES if name != "StatePrep"]
UNITARY += [
    f"scramble() | {line}"
    for line in lines_of("""
qp.PauliRot(x[0], "YIYZ", [3, 0, 1, k]); qp.ctrl(qp.PauliRot, 4)(x[1], "II", [0, 1])
qp.MultiRZ(x[0], wires=range(k + 1)); qp.MultiControlledX([3, k, 0, 5, 1], [0, 1, 0, 1])
qp.ControlledQubitUnitary(u, [1, 3, 0, k], control_values=[0, 1])
qp.QFT(wires=range(k + 2)); qp.adjoint(qp.QFT(wires=[3, 0, 1]))
qp.AngleEmbedding(x, range(4), rotation="Y"); qp.BasicEntanglerLayers(np.outer(x, x), [3, 1, 0])
qp.StronglyEntanglingLayers(x[:, None, None] * np.outer(x, x), [3, 1, 0])
for _ in range(3): | >qp.FlipSign(5 + k, range(6)); qp.GroverOperator(range(6))
qp.ApproxTimeEvolution(qp.Hamiltonian(x, [qp.X(0) @ qp.Y(k), qp.Z(1), qp.I(0)]), x[0], k)
qp.adjoint(ladder)(x, k); qp.ctrl(ladder, [0, 1], [0, 1])(x, k)
qp.ctrl(qp.adjoint(qp.ctrl(ladder, 0)), 1, 0)(x, k); qp.adjoint(qp.adjoint(ladder))(x, k)
descend(x, k); qp.S(1); qp.adjoint(descend)(x, k)
qp.adjoint(qp.AngleEmbedding)(x, [1, 1 + k, 0]); qp.adjoint(qp.BasisState)(5, [2, 1, 0])
for i in range(20): | >qp.RX(0.1 * i + x[0], 0); qp.CNOT([0, 1]); qp.GlobalPhase(0.01 * i)
for i in range(k + 2): | >for j in range(k + 3): | >>qp.CRX(0.2 * j, [0, 1]) | >qp.RY(0.3 * i, 0)
for i in range(3 * k): | >qp.ctrl(qp.RX, [0, 1])(0.3 * i, 2); qp.ctrl(qp.CPhase, 0)(i, [4, 5])
for i in range(k + 1): | >qp.ctrl(qp.RX, [i, i + 1], [i % 2, 1])(x[i], 5)
n = 0 | while n * n < 9 * k: | >qp.RY(np.sin(n), n); n += 1 | qp.MultiRZ(0.4, range(n))
for i in range(6): | >if i > k + 1: | >>break | >qp.RX(math.pi / 2**i, i)
for i in range(k + 1): | >qp.QubitUnitary(u * np.exp(1j * i), [i, 5])
""")
]
UNITARY += lines_of("""
qp.StatePrep(u[0], [3, k]); qp.H(0); qp.ctrl(qp.StatePrep, 0)(u[1], [1, 4])
qp.AmplitudeEmbedding(x, [1, 0], pad_with=0); qp.StatePrep([0, 0, 1j, 0], [4, k])
qp.BasisEmbedding([1, 0, 1], [k, 0, 1])
for i in range(k): | >qp.H(i) | qp.StatePrep(u[0], [3, 4])
""")

FEED_FORWARD = lines_of("""
if not coin(0): | >qp.X(1) | else: | >qp.H(2)
a, b, c = coin(0), coin(0), coin(0) | if (a and not b) or c: | >qp.X(1) | if a ^ b == c: | >qp.X(2)
a, b = coin(0), coin(0) | qp.RX(np.sin(x[0] + a) + 2 * b, 1) | qp.X(a + b)
s = 2 * coin(0) + coin(0) | if s > 0: | >qp.X([2, 0, 1][s - 1])
s = 2 * coin(0) + coin(0) | qp.lax.switch(s, [lambda j=j: (qp.X(j), 0)[1] for j in range(3)])
qp.RY(2.3, 0) | while not qp.measure(0): | >qp.RY(2.3, 0); qp.RX(2, 1)
m = coin(0) | while m: | >qp.RX(0.9, 1); m = coin(0, 0.9) | qp.RX(1 + m, 2)
n = 0 | while True: | >qp.X(2); n += 1 | >if coin(0, 2.4) == coin(2, 0): | >>break | >qp.X(1)
odd = False | while coin(0, 1): | >odd = not odd | if odd: | >qp.X(1)
a, b = True, False | while coin(0, 1): | >a, b = b, a | >qp.RX(a + 0.3, 1) | qp.X(2 * b)
n = 0 | while n < 3 and coin(0, 2): | >qp.RX(n, 1); n += 1 | qp.RX(n, 2)
for i in range(2 * k): | >m = coin(0) | >if m: | >>break | >qp.RX(0.7, 1) | qp.RX(m, 2)
for i in range(2 * k): | >if coin(0): | >>break | >qp.RX(0.7 * i, 1)
last = False | for i in range(2 * k): | >m = coin(0) | >qp.RX(m and last, 1); last = m
while coin(0, 0.9): | >for i in range(2 * k): | >>qp.RX(0.3 * i, 1)
if coin(0): | >for i in range(2 * k): | >>qp.RX(0.3 * i, 1)
for _ in range(coin(0) + coin(0) + 1): | >qp.RX(1, 1)
n, s = 0, coin(0) + coin(0) | while n < s: | >qp.RX(1, 1); n += 1
for _ in range(k): | >while coin(0, 0.3): | >>qp.X(1) | >qp.RX(1, 2)
m = coin(0) | if coin(0): | >m = coin(0, 2.5) | if m: | >qp.X(1)
b = np.zeros(3, int) | for i in range(k + 1): | >b[i] = coin(0) | qp.BasisState(b[::-1], range(3))
b = np.zeros(3) | b[coin(0) + 1] = 1 + coin(0) | qp.AngleEmbedding(np.cumsum(b), range(3))
b = np.array([coin(0), coin(0)]) | qp.RX(b @ x[:2] + b.sum(), 1); qp.RY(x[b * 1][0], 2)
m = coin(0) | def g(): | >qp.RX(m + 0.4, 1) | >if m: | >>qp.S(1) | >qp.H(1) | qp.adjoint(g)()
qp.ctrl(qp.X, [0, 1], [coin(0), coin(0)])(2)
while True: | >qp.StatePrep([0.28, 0.96], 0) | >if qp.measure(0, reset=True): | >>break | >qp.X(1)
""")

MEASURED = lines_of("""
qp.probs([2, 0]), qp.expval(2 * qp.X(1) @ qp.Z(0) - qp.Y(3) + 0.5), qp.var(qp.Y(3) @ qp.X(1))
qp.expval(qp.Hermitian(u + u.conj().T, [3, 1])), qp.var(qp.Hermitian(u + u.conj().T, [3, 1]))
qp.expval(qp.H(0)), qp.var(qp.Projector([1, 0], [k, 1])), qp.var(qp.Hermitian(np.diag(x[:2]), 1))
qp.expval(qp.X(0) @ qp.X(1) + x[0] * qp.Z(0) @ qp.Y(1) + qp.Z(0)), qp.probs(2)
qp.probs(op=[m, n]), qp.expval(m), qp.expval(m + 2.5 * n), 3 * n - 1, np.array([m, n, m])[1:] * 1
""")

REFUSED = [
    ("qp.H(0) | qp.measure(0, postselect=1)", "qp.probs()", "postselection"),
    ("print(x)", "qp.probs()", "print"),
    ("qp.RX(np.random.default_rng().random(), 0)", "qp.probs()", "calls back into Python"),
    ("qp.H(0)", "qp.state()", "state"),
    ("qp.H(0)", "qp.density_matrix(0)", "density_matrix"),
    ("qp.H(0)", "qp.probs(), qp.expval(qp.X(1))", "wire number 1 in another basis"),
    ("qp.H(0)", "qp.probs(coin(0) + 1)", "depends on an earlier measurement"),
    ("qp.H(0)", "qp.probs(), x", "does not measure"),
    ("qp.QubitUnitary(2 * u, [0, 1])", "qp.probs()", "not unitary"),
    ("qp.adjoint(qp.StatePrep(u[0], [0, 1]))", "qp.probs()", "StatePrep"),
    ("qp.RX(x[0] * np.inf, 0)", "qp.probs()", "not finite"),
    ("for i in range(k * 10**9): | >qp.QubitUnitary(u * 1j**i, [0, 1])", "qp.probs()", "100,000"),
]

RAISING = [
    ("qp.X(k + 7)", ValueError, "wire 9"),
    ("qp.RX(x[k + 1], 0)", IndexError, "index 3"),
    ("qp.ctrl(lambda: (qp.H(0), qp.H(2)), k)()", ValueError, "wire 2 is a control"),
    ("qp.H(1) | qp.StatePrep(u[0], [0, 1])", ValueError, "before any other gate on wire 1"),
    ("for _ in range(k): | >qp.StatePrep(u[0], [0, 1])", ValueError, "before any other gate"),
]


def results_of(text, shots):
    """By the formulas in the comments, each result's kind and its value in each shot."""
    for kind, formula in re.findall(r"^(?://|;) result \d+: (\w+) of (.*)", text, re.MULTILINE):
        code = compile(formula, "formula", "eval")
        yield kind, np.array([eval(code, {}, shot) for shot in shots], float)


def assert_statistics(text, shots, exact):
    """Each estimate is within five standard errors."""
    for (kind, samples), want in zip(results_of(text, shots), exact, strict=True):
        if kind == "probs":
            numbers = samples @ 2 ** np.arange(samples.shape[1])[::-1]
            samples = numbers[:, None] == np.arange(len(want))
            # A rare outcome is far from normal, but an impossible one must never occur.
            spread = np.sqrt(np.where(want > 1e-12, want * (1 - want) + 0.5 / len(shots), 0))
        else:
            samples = (samples - samples.mean()) ** 2 if kind == "var" else samples
            spread = samples.std() + 0.2 * (kind == "var")
        error = np.abs(samples.mean(axis=0) - want)
        assert np.all(error <= 5 * spread / math.sqrt(len(shots)) + 1e-9), kind


def grover():
    @qp.qnode(qp.device("default.qubit", wires=5))
    def search(marked):
        for wire in range(5):
            qp.H(wire)
        for _ in range(4):
            qp.FlipSign(marked, wires=range(5))
            qp.GroverOperator(wires=range(5))
        return qp.probs()

    return search


def examples():
    """Functions, their arguments, and their exact results."""
    energy, angles = example("vqe_h2")["energy"], np.array([0.3, -0.2, 0.9])
    yield energy, (angles,), evaluated(energy, angles)
    distribution = example("qaoa_maxcut")["distribution"]
    graph = rand(4), np.array([(0, 1), (1, 2), (2, 0), (2, 3)]), 4
    yield distribution, graph, evaluated(distribution, *graph)
    yield grover(), (19,), evaluated(grover(), 19)
    yield repetition_code, (0.2, 3), np.array([0.896, 0.104])


def repetition_code(error, length):
    """As in `examples/`, which goes on to compute with the probabilities."""

    @qp.qnode(qp.device("default.qubit", wires=length + 1))
    def code():
        for wire in range(length):
            qp.RX(2 * np.arcsin(np.sqrt(error)), wire)
        differs = np.zeros(length, bool)
        for wire in range(1, length):
            qp.CNOT([wire - 1, length])
            qp.CNOT([wire, length])
            differs[wire] = differs[wire - 1] ^ qp.measure(length, reset=True)
        flipped = ~differs if 2 * differs.sum() > length else differs
        for wire in range(length):
            if flipped[wire]:
                qp.X(wire)
        return qp.probs(0)

    return code()
