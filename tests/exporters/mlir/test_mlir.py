"""The MLIR text itself. `test_catalyst.py` runs it."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from export_cases import as_mlir, dumped
from oracle import PASSES, define, expression, rand
from program_generator import Generator

import qiln
import qiln as qp
from qiln import ops
from qiln.exporters.mlir import regions
from qiln.exporters.mlir.modules import print_mlir
from qiln.exporters.mlir.syntax import dense, quoted
from qiln.optimize.array.fuse import fuse

DIALECTS = {"func", "arith", "math", "complex", "scf", "tensor", "stablehlo", "quantum"}


def op_names(text):
    return Counter(re.findall(r'^ *(?:%.*? = )?"?([a-z]+\.\w+)', text, re.MULTILINE))


def dialects(text):
    return {name.partition(".")[0] for name in op_names(text)}


def qnode(body, wires=3, shots=None, **options):
    return qp.QNode(body, qp.device("default.qubit", wires=wires, shots=shots), **options)


def feed_forward(x, n):
    for i in range(n):
        qp.RX(x, i % 3)
        if qp.measure(0):
            qp.X(1)
    return qp.expval(qp.Z(1))


def test_a_dump_keeps_what_an_export_drops():
    def wasteful(x):
        np.tanh(x)
        return np.sin(x)

    assert op_names(dumped(wasteful, rand(3)))["stablehlo.tanh"] == 1
    assert op_names(as_mlir(wasteful, rand(3)))["stablehlo.sine"] == 1
    assert "tanh" not in as_mlir(wasteful, rand(3))


def test_a_gradient_with_structural_zeros_is_exported():
    gradient = qiln.grad(lambda x: np.sqrt(x)[1:].sum())
    assert "func.func" in qiln.export(gradient, "mlir")(np.arange(3.0))


def test_a_dump_has_generic_ops_for_what_no_dialect_has():
    def f(x, i):
        print(x[i])
        return np.cumsum(x)

    text = dumped(f, rand(3), 1)
    assert {"qiln.host", "qiln.check_index", "qiln.accumulate"} <= op_names(text).keys()
    assert '{function = "add", axis = 0}' in text


@pytest.mark.parametrize("seed", range(10))
def test_every_stage_is_dumped_op_for_op(seed):
    generator = Generator(random.Random(seed))
    f, args = define(generator.source()), generator.arguments()
    program = qiln.capture(f)(*args)
    assert print_mlir(program) == dumped(f, *args)
    for step in PASSES[: PASSES.index(fuse)]:
        program = step(program)
        text, nodes = print_mlir(program), Counter(node.op.name for node in program.body.walk())
        names = op_names(text)
        assert dialects(text) <= DIALECTS | {"qiln"}
        assert names["scf.if"] + names["scf.index_switch"] == nodes["branch"]
        assert (names["scf.for"], names["qiln.check"]) == (nodes["for"], nodes["check"])


@pytest.mark.parametrize("text_of", [dumped, as_mlir])
def test_the_register_passes_through_loops_and_branches(text_of):
    text = text_of(qnode(feed_forward), 0.3, 4)
    assert re.search(r"scf\.for .*!quantum\.reg\) \{", text)
    assert re.search(r"scf\.if .*!quantum\.reg\) \{", text)
    assert text.count('quantum.custom "RX"') == text.count("quantum.measure") == 1


def test_no_register_is_put_into_twice():
    def body(x):
        qp.adjoint(lambda: [qp.CRX(x, [0, 1]), qp.PauliRot(x, "XY", [1, 2])])()
        return qp.probs()

    uses = Counter(re.findall(r"quantum\.insert (%\w+)", as_mlir(qnode(body), 0.3)))
    assert set(uses.values()) == {1}


def test_an_export_is_a_whole_module():
    text = as_mlir(qnode(feed_forward), 0.3, 4)
    heading = r"@jit_feed_forward\(%x\S*: tensor<f64>, %n\S*: tensor<i64>\) -> \(tensor<f64>\)"
    assert re.search(heading + r" attributes \{llvm.emit_c_interface\}", text)
    assert all(part in text for part in ("@setup", "@teardown", "quantum.device shots"))
    assert dialects(text) <= DIALECTS | {"catalyst"}


def test_the_library_is_named_alone_where_lightning_is_missing(monkeypatch):
    monkeypatch.setattr(regions, "find_spec", lambda name: None)
    assert '["liblightning_qubit_catalyst.' in as_mlir(qnode(feed_forward), 0.3, 4)


def test_sizes_stay_dynamic_and_checks_become_assertions():
    def f(x, i):
        if i == 7:
            raise KeyError(f"not {i}")
        return x[i:] * x[i]

    text = as_mlir(f, rand(3), 1)
    assert "-> (tensor<?xf64>)" in text
    assert "IndexError: index ? is out of bounds for axis 0 with size ? (test_mlir.py" in text
    assert op_names(text)["catalyst.assert"] == 2


def test_the_users_text_is_escaped():
    def f(é):
        assert é > 0, 'a "b" \\ {c}\n'
        return é

    f.__name__ = '9"\n'
    for text in (dumped(f, 1.0), as_mlir(f, 1.0)):
        assert text.isascii() and all(line.count('"') % 2 == 0 for line in text.splitlines())
    assert "a \\22b\\22 \\5C {c}\\0A" in text and "@jit__9__(" in text
    assert quoted("é") == '"\\C3\\A9"'


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ([1e22, -0.0, 1e-7], "[1.0e+22, -0.0, 1.0e-07]"),
        (np.array([[255]], np.uint8), "[[-1]]"),
        ([1 - 2j], "[(1.0, -2.0)]"),
        (np.float32([np.inf]), '"0x0000807F"'),
        ([], ""),
    ],
)
def test_literals(data, text):
    assert dense(np.array(data)) == f"dense<{text}>"


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("print(x)", "host"),
        ("np.linalg.inv(np.outer(x, x))", "linalg.*inv"),
        ("np.arcsin(x + 0j)", r"arcsin \(complex128\)"),
    ],
)
def test_classical_refusals(code, named):
    with pytest.raises(qiln.CompileError, match=named) as caught:
        as_mlir(expression("x", code), rand(3))
    assert code in str(caught.value)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float32"])
def test_every_real_ufunc_has_a_form(dtype):
    rows = {name: row for name, row in ops.UFUNCS.items() if hasattr(np, name)}
    calls = [
        f"np.{name}({'x, ' * row.arity})"
        for name, row in rows.items()
        if np.dtype(dtype).kind in row.kinds
    ]
    assert "qiln." not in as_mlir(expression("x", ", ".join(calls)), np.ones(3, dtype))


def test_a_result_that_only_python_can_build_is_refused():
    with pytest.raises(qiln.CompileError, match="list of run-time length"):
        as_mlir(expression("x", "[each for each in x]"), rand(3))


def descend(n):
    if n:
        qp.X(0)
        descend(n - 1)


def test_plain_values_are_stacked_over_shots_that_measure():
    text = as_mlir(qnode(lambda x: (qp.measure(0), 2 * x, x, 3), shots=10), 0.5)
    assert "-> (tensor<10xi1>, tensor<10xf64>, tensor<10xf64>, tensor<10xi64>)" in text


def inverted_recursion(n):
    qp.adjoint(descend)(n)
    return qp.probs()


def nested(n):
    qp.RX(qnode(feed_forward)(0.1, n), 0)
    return qp.probs()


@pytest.mark.parametrize(
    ("f", "named"),
    [
        (qnode(lambda n: feed_forward(0.1, n), mcm_method="tree-traversal"), "exact average"),
        (qnode(inverted_recursion), "adjoint of a recursive"),
        (qnode(nested), "another QNode"),
        (qnode(lambda n: qp.sample(n * qp.X(0) + qp.Z(0)), shots=10), "eigenvectors"),
        (lambda n: qnode(lambda: (qp.ctrl(qp.X(0), np.arange(1, n)), qp.probs())[1], n)(), "wires"),
        (lambda n: qiln.grad(qnode(lambda x: (qp.RX(x, 0), qp.expval(qp.Z(0)))[1]))(0.1), "deriv"),
    ],
)
def test_quantum_refusals(f, named):
    with pytest.raises(qiln.CompileError, match=named) as caught:
        as_mlir(f, 2)
    assert caught.value.location.file == __file__


def test_postselection_is_forced_only_while_nothing_is_left_to_chance():
    def body(after_a_coin):
        qp.Hadamard(0)
        if after_a_coin:
            qp.measure(0)
        qp.measure(1, postselect=0)
        return qp.probs()

    forced, retried = as_mlir(qnode(lambda: body(False))), as_mlir(qnode(lambda: body(True)))
    assert "postselect 0" in forced and "scf.while" not in forced
    assert "postselect 0" not in retried and "scf.while" in retried


def test_a_dump_names_the_gates_that_an_export_rewrites():
    def body(x):
        qp.U3(x, x, x, wires=0)
        qp.ctrl(lambda: [qp.SX(0), qp.PauliRot(x, "XY", [0, 1])], 2)()
        return qp.probs()

    program = qiln.capture(qnode(body))(0.3)
    gates = [node for node in program.body.walk() if isinstance(node.op, ops.Gate)]
    names = op_names(print_mlir(program))
    assert names["quantum.custom"] + names["quantum.paulirot"] == len(gates) == 3
    assert names["qiln.modified"] == 1
    assert not re.search('"U3"|"SX"|paulirot|qiln', as_mlir(qnode(body), 0.3).split("{'mcmc'")[1])


def test_a_list_is_copied_only_when_it_is_full():
    def f(x, n):
        out = []
        for i in range(n):
            out.append(x * i)
        return np.array(out)

    names = op_names(as_mlir(f, 1.0, 3))
    assert names["scf.if"] and "qiln.resize" not in names
