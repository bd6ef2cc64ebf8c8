import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qiln
import qiln as qp
from qiln.command import main


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    def f(x, steps):
        np.tanh(x)
        return x * steps, steps

    monkeypatch.chdir(tmp_path)
    Path("f.qiln").write_text(str(qiln.capture(f)(np.ones(2), 1)))

    def command(*arguments, status=0):
        assert main(arguments) == status
        return capfd.readouterr()[bool(status)]

    return command


def test_opt_and_run(run):
    assert run("opt", "f.qiln") == Path("f.qiln").read_text()
    assert "tanh" not in run("opt", "f.qiln", "-p", "simplify,dce")
    assert "func.func" in run("opt", "f.qiln", "--pipeline", "cleaning", "--format", "mlir")
    run("opt", "f.qiln", "--all", "-o", "g.qiln")
    np.save("x.npy", [1.0, 2.0, 3.0])
    assert run("run", "g.qiln", "x.npy", "-2") == "([-2.0, -4.0, -6.0], -2)\n"
    assert run("run", "f.qiln", "--evaluate", "[1, 2.5]", "2") == "([2.0, 5.0], 2)\n"


def test_errors_are_short(run):
    Path("bad.qiln").write_text("qiln 1\nprogramme")
    assert "bad.qiln: line 2, column 1: expected 'program'" in run("opt", "bad.qiln", status=1)
    assert "Near matches: fuse" in run("opt", "f.qiln", "-p", "fusee", status=1)
    assert "takes 2 arguments" in run("run", "f.qiln", status=1)
    assert "does not fit" in run("run", "f.qiln", "[1]", "2.5", status=1)
    assert "No such file" in run("run", "missing.qiln", status=1)


@pytest.mark.parametrize("shots", [None, 10])
@pytest.mark.parametrize("format", ["qasm3", "qir", "mlir"])
def test_a_dump_exports_as_its_function_does(run, shots, format):
    @qp.passes.cancel_inverses
    @qp.qnode(qp.device("default.qubit", wires=2, shots=shots))
    def circuit(x):
        qp.RX(x, 0)
        if qp.measure(0):
            qp.H(1), qp.H(1), qp.X(1)
        return qp.probs([1])

    qiln.jit(circuit, keep_intermediate=True)(0.5)
    text = run("export", "circuit/0_circuit.qiln", "-f", format, *["0.5"] * (format != "mlir"))
    assert text == qiln.export(circuit, format)(0.5)


def test_cache(run, monkeypatch):
    monkeypatch.setenv("QILN_CACHE_DIR", ".")
    Path("0a.qilno").write_bytes(b"x")
    assert "1 entries" in run("cache") and "removed 1" in run("cache", "--clear")
    assert [path.name for path in Path().iterdir()] == ["f.qiln"]


def test_help_and_standard_input(run):
    def shell(*arguments, **options):
        command = [sys.executable, "-m", "qiln", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout

    assert {"opt", "run", "export", "cache"} <= set(shell("--help").split())
    assert shell("opt", "-", input=(text := run("opt", "f.qiln"))) == text


def test_arguments_keep_their_values(run):
    Path("g.qiln").write_text(str(qiln.capture(lambda x, s: x + len(s))(np.ones(2, "i1"), "10")))
    np.save("small.npy", [100, 1])
    np.save("large.npy", [300, 1])
    assert run("run", "g.qiln", "small.npy", "10") == "[102, 3]\n"
    assert "does not fit the dtype int8" in run("run", "g.qiln", "large.npy", "10", status=1)
    assert run("run", "f.qiln", "[nan, -inf]", "2") == "([nan, -inf], 2)\n"


def test_run_shows_what_is_written(run):
    def scale(x, factor):
        x *= factor

    Path("g.qiln").write_text(str(qiln.capture(scale)(np.ones(2), 2.0)))
    for options in ([], ["--evaluate"]):
        assert run("run", *options, "g.qiln", "[1, 2]", "3") == "x = [3.0, 6.0]\n"


def test_streams_and_encodings(run):
    assert run("opt", "f.qiln", "-o", "-") == Path("f.qiln").read_text()
    Path("g.qiln").write_bytes("qiln 1\n// café\n".encode("latin-1"))
    assert "g.qiln: line 2 is not utf-8" in run("opt", "g.qiln", status=1)


def rotated(result, shots=None):
    @qp.qnode(qp.device("default.qubit", wires=1, shots=shots))
    def circuit(x):
        qp.RX(x, 0)
        return result(x)

    return circuit


@pytest.mark.parametrize("format", ["qasm3", "qir", "mlir"])
def test_no_part_of_a_program_is_dropped_from_its_export(format):
    plain = rotated(lambda x: qp.expval(qp.Z(0)))

    def circuit(x):
        return 2 * plain(x)

    extra = rotated(lambda x: (qp.measure(0), qp.probs())), rotated(lambda x: (qp.counts(), x), 5)
    for f in (circuit, lambda x: plain(x) + 1, *extra):
        with pytest.raises(qiln.CompileError, match="returns just measurements"):
            qiln.export(qiln.capture(f)(0.5), format)(0.5)


@pytest.mark.parametrize("stage", ["traced", "circuits"])
def test_a_stage_that_returns_counts_is_exported(stage):
    f = qiln.jit(rotated(lambda x: {"a": qp.counts(), "b": qp.var(qp.Z(0))}, 5), target="mlir")
    f.compile(0.5)
    program = qiln.parse(qiln.debug.get_compilation_stage(f, stage))
    assert qiln.export(program, "qasm3")(0.5) == qiln.export(f, "qasm3")(0.5)
