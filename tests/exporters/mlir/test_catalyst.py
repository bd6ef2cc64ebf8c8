"""Catalyst runs the exports with qiln's results, and parses the dumps.

`CATALYST_PYTHON` names the interpreter of an environment that has `pennylane-catalyst`. All the
cases run in one process of it. Each costs a compilation, so each holds many expressions.
`CATALYST_PROGRAMS` says how many generated programs join them.
"""

import copy
import math
import os
import pickle
import random
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from export_cases import as_mlir, dumped
from oracle import PASSES, define, rand
from program_generator import Generator
from quantum_oracle import entangle, unitary

import qiln
import qiln as qp
from qiln.exporters.mlir.modules import print_mlir
from qiln.ir import tree
from qiln.ops import UFUNCS
from qiln.ops.quantum.gates import GATES
from qiln.optimize.array.fuse import fuse

PYTHON = os.environ.get("CATALYST_PYTHON")
pytestmark = pytest.mark.skipif(not PYTHON, reason="CATALYST_PYTHON is not set")
CASES = {}
SHOTS = 2000


def case(*calls, tolerance=0, summary=None, name=None):
    """Results that are left to chance are compared by their `summary`, within a `tolerance`."""

    def register(f):
        CASES[name or f.__name__] = f, calls, tolerance, summary
        return f

    return register


def on(wires, shots=None, seed=0):
    return qp.qnode(qp.device("default.qubit", wires=wires, shots=shots, seed=seed))


# Arrays


def pairs(dtype):
    """Every pair of the values at which an op is most likely to go wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        values = [0.0, -0.0, 1e-12, 0.3, 1, -1, 2.5, -7.5, np.inf, -np.inf, np.nan]
    elif dtype.kind == "c":
        values = [0.3 + 1j, 0.3 - 2j, -1.5 + 0.1j, 2, -1j]
    elif dtype.kind == "b":
        values = [0, 1]
    else:
        values = [0, 1, 2, 7, 12, 64, -1, -3, np.iinfo(dtype).min, np.iinfo(dtype).max]
    values = np.array([np.array(value).astype(dtype) for value in values])
    return np.repeat(values, len(values)), np.tile(values, len(values))


def every_ufunc(dtype):
    kind, texts = np.dtype(dtype).kind, []
    for name, row in UFUNCS.items():
        if kind in row.kinds and hasattr(np, name) and not (kind == "c" and "arc" in name):
            second = "b & 7" if name == "power" and kind in "iu" else "b"
            texts.append(f"np.{name}({', '.join(['a', second][: row.arity])})")
    targets = ["bool", "float32", "complex128"] + ["int64", "int16", "uint32"] * (kind in "biu")
    texts += [f"a.astype(np.{to})" for to in targets if kind != "c" or to != "float32"]
    texts += ["a.max()", "b[1:].min()", "b[:2].sum()"] + ["np.sort(b)"] * (kind != "c")
    return define(f"def f(a, b):\n    return {', '.join(texts)}\n")


for dtype in ("float64", "float32", "int64", "uint8", "bool", "complex128"):
    case(pairs(dtype), name=f"ufuncs of {dtype}")(every_ufunc(dtype))


@case((0.7, 5, -3), (2.5, -7, 2), (1.0, 2**62, 2), (1.0, 3, 0), (1.0, 2**31, 1), (1.0, 0, -(2**63)))
def scalars(x, i, j):
    special = math.erf(x), math.erfc(x), math.gamma(x), math.lgamma(x), np.expm1(x * 1e-12)
    whole = i - j, i * j, i // j, i % j, i**3, i << 3, i + j, int(x * j)
    return *special, *whole, np.uint64(x), np.float32(x) * 2, x % j, complex(x, j) / (1 + 2j)


@case((rand(4, 5), rand(5), np.array([3, -1, 0])), (rand(6, 3), rand(3), np.array([1, 1])))
def views_and_updates(m, v, picks):
    out = m.copy()
    out[1:, ::2] = m[:-1, ::2] * 2
    out[::-1, 0] += m[:, 1]
    out[0] = v
    out.T[2, 1:3] = 7
    np.add.at(out, picks, 1.0)
    views = (
        m.T,
        m[:2],
        m[::-1, 1:],
        m[2],
        np.diagonal(m),
        m.reshape(-1, 1),
        m[picks],
        v[v > 0],
        m + v,
    )
    products = m @ v, m.T @ m, np.stack([m, out]) @ np.stack([m.T, m.T]), (m > 0) @ (v > 0)
    reduced = m.sum(axis=0), m.prod(), m.argmax(axis=1), np.cumsum(m, axis=1), np.argsort(v)
    return out, *views, *products, *reduced, np.concatenate([v, m[0]])


@case(*[(rand(4, 3), j, k) for j, k in [(4, 4), (1, 3), (3, 1), (1, 0), (2, 3)]])
def sizes_that_stretch(m, j, k):
    def total(m):
        return (np.sin(m[:j]) * m[:k]).sum()

    return m[:j] - m[:k], qiln.grad(total)(m)


@case((0.5,))
def static_shapes(x):
    m = np.arange(12).reshape(3, 4) * x
    table = np.array([[1e-7, np.inf], [1e22, -0.0]]) * x, np.array([True, False]) ^ (x > 0)
    return m.T @ m, m + m[0], m[:, None].repeat(2, axis=1), m[:0], m.reshape(2, 6), *table


@case((rand(4), 3), (rand(7), 0), (rand(3), 9), (rand(3), -9))
def control_flow(x, n):
    y, steps = x, 0
    while y.sum() < 40 and steps < n:
        y, steps = np.concatenate([y, np.abs(y[:2]) + 1]), steps + 1
    for i in range(len(y)):
        if y[i] > 3:
            break
        y = y + i
    picked = qiln.lax.switch(n, [lambda: y[:1], lambda: y * 2, lambda: x[::-1]])
    grown = np.array([value + 1 for value in y])
    return y, y, picked, grown, x if n > 2 else grown, steps, x[n]


def fibonacci(n, x):
    return x.sum() if n < 2 else fibonacci(n - 1, x * 0.5) + fibonacci(n - 2, x)


@case((rand(3), 6))
def recursion_and_gradient(x, n):
    def loss(x):
        for _ in range(n):
            x = np.sin(x) * x[0]
        return x.sum()

    return fibonacci(n, x), qiln.grad(loss)(x)


@case((rand(3), 2.0), (rand(3), -1.0))
def writes_and_raises(x, factor):
    if factor < 0:
        raise ValueError('a "quoted" \\ message, é\n')
    x *= factor
    return x[0]


writes_and_raises.__name__ = '1 "name"\\ é'


# Circuits


def every_gate(modify):
    lines = []
    for k, (name, row) in enumerate(GATES.items()):
        wires = [(k + 3 * j) % 4 for j in range(row.wires or 2)]
        params = {
            "PauliRot": "x, 'YX'",
            "QubitUnitary": "matrix",
            "DiagonalQubitUnitary": "np.exp(1j * x * np.arange(4))",
        }.get(name, ", ".join(f"x + {j}" for j in range(len(row.params))))
        if name != "StatePrep":
            lines.append(modify.format(f"qiln.{name}({params}{', ' * bool(params)}wires={wires})"))
    start = "for w in range(6): qiln.Rot(x + w, 1 + w, 0.4, wires=w)"
    body = "\n    ".join([start, *lines, "return qiln.state()"])
    return on(6)(define(f"def f(x, matrix):\n    {body}\n"))


for modify in ("{}", "qiln.adjoint({})", "qiln.ctrl({}, [5, 4], [0, 1])"):
    case((0.7, unitary(4)), name=f"gates as {modify}")(every_gate(modify))


def layer(x, n, matrix):
    total = 0.0
    for i in range(n):
        total += x
        qp.RX(total, i % 3)
        if i % 2:
            qp.CNOT([i % 3, (i + 1) % 3])
        qiln.lax.switch(i, [lambda: (qp.S(0), None)[1], lambda: (qp.T(1), None)[1]])
    while total > 1:
        qp.adjoint(lambda: (qp.SX(2), qp.U3(x, 1, 2, wires=0), None)[2])()
        total -= 1
    qp.QubitUnitary(matrix, [2, 0])
    for i in range(n):
        qp.ctrl(qp.RY(1.0, 2), 0, i == 1)
        qp.DiagonalQubitUnitary(np.exp(1j * np.array([i, 2.0])), 0)
    qp.GlobalPhase(x)


@case((0.7, 4, unitary(4), 3), (0.2, 0, unitary(4, 1), 3), (0.2, 2, unitary(4), 1))
@on(4)
def modified_regions(x, n, matrix, control):
    entangle(qp)
    qp.adjoint(layer)(x, n, matrix)
    qp.ctrl(qp.adjoint(layer), control, n > 2)(x + 1, n, matrix)
    qp.adjoint(qp.ctrl(layer, control))(x + 2, n, matrix)
    angles = [x]

    def leaves_an_angle():
        for _ in range(n):
            angles[0] *= 1.5
            qp.RY(angles[0], 1)

    qp.adjoint(leaves_an_angle)()
    qp.RX(angles[0], 0)
    return qp.state()


def descend(n):
    if n > 0:
        qp.RY(0.3 * n, n)
        descend(n - 1)
        qp.CNOT([n, 0])


@case(*((0.4, np.array(wires), 3) for wires in ([2, 0], [1, 0, 2])), (0.4, np.array([1, 1]), 3))
@on(4)
def vectors_of_wires(x, wires, n):
    entangle(qp)
    descend(n)
    qp.MultiRZ(x, wires)
    qp.ctrl(qp.RY(x, 3), wires)
    qp.PauliRot(x, "YX", [wires[0], n])
    qp.DiagonalQubitUnitary(np.exp(1j * np.arange(2 ** len(wires))), wires)
    qp.ApproxTimeEvolution(x * qp.X(0) @ qp.Y(n) + qp.Z(wires[1]) + 0.5 * qp.Identity(0), 0.8, 2)
    projector = qp.expval(qp.Projector(wires % 2, wires))
    return qp.state(), qp.probs(wires), qp.density_matrix(wires), projector


HERMITIAN = unitary(4) + unitary(4).conj().T


@case((rand(3), 2, HERMITIAN), (rand(3, seed=1), 0, HERMITIAN * 2))
@on(["a", 'b"\\', 2, 0])
def observables(weights, wire, matrix):
    for k, label in enumerate(qiln.unroll(["a", 'b"\\', 2, 0])):
        qp.Rot(k + 1, 0.5 + k, 0.2, wires=label)
    qp.CNOT(["a", 0])
    qp.CRY(1.0, [2, 'b"\\'])
    each = (
        qp.Y(wire) + 0.5 * qp.X(wire) @ qp.Z("a") - qp.Identity(0) + qp.Z(wire) @ qp.Y("a"),
        qp.Hamiltonian(weights, [qp.X("a") @ qp.Y(2), qp.Z(0), qp.Identity(0)]),
        qp.Hadamard(0),
        qp.Y(0),
        qp.Hermitian(matrix, [0, "a"]),
        qp.Projector([1, 0], [0, 2]),
    )
    moments = [measure(observable) for observable in each for measure in (qp.expval, qp.var)]
    return *moments, qp.probs([0, "a", 2]), qp.density_matrix([2, "a"])


@case((2,), (4,))
def run_time_qubits(n):
    @on(n)
    def circuit():
        for wire in range(n):
            qp.RY(0.4 + wire, wire)
        qp.MultiRZ(0.3, range(n))
        return qp.probs(), qp.state(), qp.expval(qp.X(n - 1) @ qp.Z(0))

    return circuit()


@case((unitary(4)[0], 3), (unitary(4)[1], 2))
@on(5)
def state_preparation(state, wire):
    qp.StatePrep(state, [2, 0])
    qp.Hadamard(4)
    qp.ctrl(qp.StatePrep(state[::-1], [wire, 1]), 4)
    return qp.state()


@case((0.9, 1), (0.9, 0))
def feed_forward(x, wanted):
    @on(3)
    def teleport():
        qp.RY(x, 0)
        qp.Hadamard(1)
        qp.CNOT([1, 2])
        qp.CNOT([0, 1])
        qp.Hadamard(0)
        first, second = qp.measure(0, reset=True), qp.measure(1, reset=True)
        if second:
            qp.X(2)
        if first:
            qp.Z(2)
        return qp.probs(), qp.expval(qp.X(2))

    @on(2)
    def postselected(outcome):
        qp.RY(x, 0)
        qp.CRY(1.0, [0, 1])
        found = qp.measure(0, postselect=outcome)
        return qp.probs(), qp.expval(found), qp.probs(op=found), found

    return teleport(), teleport(), postselected(1), postselected(wanted)


def moments(*results):
    """The means of the samples and of their products, which show how they are correlated."""
    columns = np.column_stack([each for each in results if np.shape(each)[:1] == (SHOTS,)])
    others = [each for each in results if np.shape(each)[:1] != (SHOTS,)]
    return columns.mean(axis=0), columns.T @ columns / SHOTS, *others


@case((0.9, 1), tolerance=0.12, summary=moments)
def shots(x, wire):
    def prepare():
        qp.RY(x + 0.5, 0)
        qp.CNOT([0, 1])
        qp.RX(x, 2)

    @on(3, SHOTS)
    def shared():
        prepare()
        samples = qp.sample(wires=[0]), qp.sample(qp.Z(wire)), qp.sample(qp.Y(2)), qp.sample()
        dense = qp.Hermitian(HERMITIAN / 2, [2, 0])
        total = 0.5 * qp.Z(0) + 0.5 * qp.Z(1) @ qp.Y(2)
        sums = qp.expval(total), qp.var(total), qp.expval(dense), qp.var(dense)
        sums += (qp.expval(qp.Z(wire) + 0.5 * qp.X(0) @ qp.X(wire)),)
        projector = qp.expval(qp.Projector([1, 0], [1, 2]))
        return *samples, *sums, projector, qp.probs([2, 0]), qp.var(qp.X(0) @ qp.X(1))

    def single(measurement):
        prepare()
        return measurement()

    direct = lambda: qp.probs([2, 0]), lambda: qp.sample(wires=[2, 0]), lambda: qp.expval(qp.Y(2))
    return *shared(), *(on(3, SHOTS, k)(single)(each) for k, each in enumerate(direct, 1))


@case((0.9,), tolerance=1e-9, summary=lambda mean, a, b, c, d: (mean, a - b, c - d))
@on(2, 50)
def groups_of_words_share_shots(x):
    qp.Hadamard(0)
    qp.CNOT([0, 1])
    total = qp.Z(0) - qp.Z(1) + x * (qp.X(0) - qp.X(1)) + qp.Y(0) @ qp.Y(1) + 3
    words = qp.Z(0), qp.Z(0) @ qp.I(1), qp.X(0), qp.X(0) @ qp.I(1)
    return qp.expval(total), *[qp.sample(word) for word in words]


@case((1.2, SHOTS), tolerance=0.12, summary=moments)
def shots_with_measurements(x, count):
    @on(3, count)
    def circuit():
        qp.Hadamard(0)
        free = qp.measure(0)
        qp.RY(2.8 if free else 0.8, 1)
        qp.measure(1, postselect=1)
        if free:
            qp.RY(x, 2)
        outcomes = qp.sample(free), qp.expval(free), qp.var(free), qp.probs(op=free)
        return *outcomes, qp.sample(), qp.var(qp.Z(2)), qp.probs([2]), qp.expval(qp.X(2))

    return circuit()


@case((0.5,))
def plain_values_of_each_shot(x):
    @on(1, 4)
    def circuit():
        qp.X(0)
        return qp.measure(0), 2 * x, x, 3

    return *circuit(), circuit()[2].sum()


for number in range(int(os.environ.get("CATALYST_PROGRAMS", 5))):
    generator = Generator(random.Random(number))
    # An export cannot return a list of run-time length.
    source = generator.source().replace(", log, box\n", ", np.array(log), box\n")
    calls = [generator.arguments() for _ in range(3)]
    case(*calls, name=f"generated {number}")(define(source))


def dumps(f, args):
    """The first stage, and the last before fusion."""
    program = qiln.capture(f)(*args)
    for step in PASSES[: PASSES.index(fuse)]:
        program = step(program)
    return dumped(f, *args), print_mlir(program)


def host_calls(x, n):
    print("x is", x)
    return np.linalg.solve(np.outer(x, x) + np.eye(len(x)), x), np.arcsin(x + 0j), fibonacci(n, x)


DUMPS = {"host_calls": (host_calls, (rand(3), 4))} | {
    name: (CASES[name][0], CASES[name][1][0])
    for name in ("views_and_updates", "control_flow", "gates as {}", "modified_regions")
    + ("vectors_of_wires", "feed_forward", *(name for name in CASES if "generated" in name))
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    work = {
        name: (as_mlir(f, *copy.deepcopy(calls[0])), calls)
        for name, (f, calls, *_) in CASES.items()
    }
    for name, (f, args) in DUMPS.items():
        work |= {(name, k): (text, ()) for k, text in enumerate(dumps(f, args))}
    folder = tmp_path_factory.mktemp("catalyst")
    (folder / "in").write_bytes(pickle.dumps(list(work.values())))
    command = [os.path.abspath(PYTHON), Path(__file__).with_name("catalyst_runner.py"), "in", "out"]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    found = {}
    with suppress(EOFError, FileNotFoundError), (folder / "out").open("rb") as file:
        for name in work:
            found[name] = pickle.load(file)
    missing = [name for name in work if name not in found]
    assert not missing, f"Catalyst ended with {done.returncode} in {missing[0]}:\n{done.stderr}"
    return found


def compare(f, args, got, tolerance, summary):
    ours = copy.deepcopy(args)
    try:
        want = [np.asarray(leaf) for leaf in tree.leaves(qiln.jit(f)(*ours))]
    except (ArithmeticError, LookupError, ValueError) as error:
        assert isinstance(got, str) and f"{type(error).__name__}: " in got
        return
    assert not isinstance(got, str), got
    written = qiln.capture(f)(*copy.deepcopy(args)).written
    want += [ours[position] for position in written]
    got = [g.view(w.dtype) if w.dtype.kind == "u" else g for g, w in zip(got, want, strict=True)]
    assert [(g.dtype, g.shape) for g in got] == [(w.dtype, w.shape) for w in want]
    if summary:
        got, want = summary(*got), summary(*want)
    for k, (g, w) in enumerate(zip(got, want, strict=True)):
        if w.dtype.kind in "fc":
            rtol = max(1e-9, 100 * np.finfo(w.dtype).eps)
            atol = tolerance or (0 if w.ndim == 0 and abs(w) > 1e-14 else rtol / 1e4)
            np.testing.assert_allclose(g, w, rtol, atol, err_msg=f"result {k}")
        else:
            np.testing.assert_array_equal(g, w, err_msg=f"result {k}")


@pytest.mark.parametrize("name", CASES)
def test_export_runs_with_the_same_results(name, outcomes):
    f, calls, tolerance, summary = CASES[name]
    for args, got in zip(calls, outcomes[name], strict=True):
        compare(f, args, got, tolerance, summary)


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize("name", DUMPS)
def test_dump_parses(name, stage, outcomes):
    assert outcomes[name, stage] is None
