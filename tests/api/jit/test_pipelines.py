"""Named pipelines, user passes, dumps and edited stages."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from oracle import rand, same

import qiln
import qiln as qp
from qiln.ir import Region


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def wasteful(x):
    np.tanh(x)
    return np.sin(x) + np.sin(x)


def files(folder="wasteful", pattern="*.qiln"):
    """In the order of their numbers, of which some have two digits."""
    paths = sorted(
        Path(folder).rglob(pattern), key=lambda p: [(len(s.split("_")[0]), s) for s in p.parts]
    )
    return {p.relative_to(folder).as_posix(): p.read_text() for p in paths}


def test_first_dump_equals_the_output_of_a_pass_that_does_nothing():
    pipelines = [("short", ["builtin.module(apply-transform-sequence)"])]

    @qp.qjit(target="mlir", pipelines=pipelines, keep_intermediate=3)
    @qp.qnode(qp.device("null.qubit", wires=1))
    def circuit():
        @qp.for_loop(0, 10, 1)
        def loop(_):
            qp.S(0)

        loop()
        return qp.probs()

    optimised, first = circuit.mlir_opt, Path("circuit/0_circuit.mlir").read_text()
    assert first == Path("circuit/1_short/1_ApplyTransformSequencePass.mlir").read_text()
    assert first == optimised == circuit.mlir
    assert "scf.for" in first and "quantum.custom" in first
    with pytest.raises(qiln.CompileError, match="stops before native code"):
        circuit()


def test_each_dump_is_what_the_next_pass_receives():
    received = []

    def spy(program):
        received.append(str(program))
        return program

    pipelines = [
        (name, [p for each in passes for p in (spy, each)])
        for name, passes in qiln.default_pipelines()
    ]
    f = qiln.jit(wasteful, keep_intermediate="pass", pipelines=pipelines)
    same(f(rand(3)), wasteful(rand(3)))
    dumped = {
        name: text for name, text in files().items() if "Spy" not in name and "After" not in name
    }
    assert list(dumped.values())[:-1] == received
    assert "tanh" in received[0] and "tanh" not in f.llvmir and "tanh" not in f.mlir_opt
    for name, text in files().items():
        assert qiln.debug.get_compilation_stage(f, name.removesuffix(".qiln")) == text
    for name, text in files(pattern="*.mlir").items():
        assert qiln.debug.get_compilation_stage(f, name.removesuffix(".mlir"), "mlir") == text


def test_levels_and_cache_hits(monkeypatch, tmp_path):
    monkeypatch.delenv("QILN_CACHE", raising=False)
    plain, found = qiln.jit(wasteful), {}
    count = sum(len(passes) for _, passes in qiln.default_pipelines())
    plain(rand(3))
    for level in (3, "changed", True):
        kept = qiln.jit(wasteful, keep_intermediate=level)
        same(kept(rand(3)), plain(rand(3)))
        assert kept.llvmir == plain.llvmir == Path("wasteful/6_Native.ll").read_text()
        assert kept.stats.disk_hits == 1
        found[level] = [name for name in files() if "/" in name]
    assert len(found[3]) == count and not found[True] and len(files()) == 6
    assert (
        found["changed"]
        == [
            "2_cleaning/3_EliminateDeadCodePass.qiln",
            "4_fusion/4_FusePass.qiln",
            "5_bufferization/1_BufferizePass.qiln",
        ][: len(found["changed"])]
        and len(found["changed"]) > 1
    )


def test_files_of_the_users_are_spared():
    def dump():
        qiln.jit(wasteful, keep_intermediate=3)(rand(3))

    Path("wasteful").mkdir()
    Path("wasteful/mine.txt").write_text("keep")
    dump()
    Path("wasteful/4_fusion/notes").write_text("keep")
    dump()
    assert not Path("wasteful_1").exists()
    Path("wasteful/0_wasteful.qiln").write_text("edited")
    Path("wasteful_1").write_text("a file")
    dump()
    assert (
        files()["0_wasteful.qiln"] == "edited" and "tanh" in files("wasteful_2")["0_wasteful.qiln"]
    )
    assert Path("wasteful/mine.txt").read_text() == Path("wasteful/4_fusion/notes").read_text()


def test_names_stay_inside_the_folder(tmp_path):
    def f(x):
        return x

    f.__name__ = "../a/b\0"
    qiln.jit(f, keep_intermediate=3, pipelines=[("../../c", [lambda program: program])])(1)
    assert [path.name for path in tmp_path.iterdir()] == ["___a_b_"]
    assert "1_______c/1_LambdaPass.qiln" in files("___a_b_")


def broken(program):
    raise RuntimeError("boom")


def headless(program):
    body = program.body
    return replace(program, body=Region(body.params, body.nodes[-1:], body.results))


def narrowing(program):
    return qiln.parse(str(program).replace("f64", "f32"))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (broken, "broken failed: RuntimeError: boom"),
        (headless, "headless broke the program: add: .* outside its scope"),
        (narrowing, "narrowing broke the program: the parameters"),
        (print, "print gave NoneType"),
    ],
)
def test_a_failing_pass_is_named_and_its_input_kept(step, message):
    with pytest.raises(qiln.CompileError, match=message):
        qiln.jit(wasteful, keep_intermediate=3, pipelines=[("bad", [step])])(rand(3))
    assert "tanh" in files()["0_wasteful.qiln"]


def test_bad_options():
    with pytest.raises(ValueError, match=r"no pass 'simplfy'. Near matches: simplify"):
        qiln.jit(pipelines=[("p", ["simplfy"])])
    with pytest.raises(ValueError, match="needs a gate set"):
        qiln.jit(pipelines=[("p", ["decompose"])])
    with pytest.raises(TypeError, match="a name and a list"):
        qiln.jit(pipelines=["simplify"])
    with pytest.raises(ValueError, match="keep_intermediate"):
        qiln.jit(keep_intermediate=4)
    with pytest.raises(ValueError, match=r"no stage 'x'.*'fusion'"):
        qiln.debug.get_compilation_stage(qiln.jit(lambda: 1), "x")


def smooth(u, steps):
    for _ in range(steps):
        u[1:] = np.sin(u[:-1]) + np.cumsum(u)[1:]
    return u[u > 0]


@pytest.mark.parametrize(
    "passes",
    [[], ["bufferize"], ["fuse", "lower", "bufferize", "simplify"], ["lower,fuse,bufferize"] * 2],
)
def test_what_pipelines_leave_out_is_done_and_shown(passes):
    f, ours, theirs = qiln.jit(smooth, pipelines=[("mine", passes)]), rand(5), rand(5)
    same((f(ours, 2), ours), (smooth(theirs, 2), theirs))
    assert "kernel" in qiln.debug.get_compilation_stage(f, "required")


@pytest.mark.parametrize("stage", ["traced", "lowering", "fusion", "bufferization"])
def test_going_on_from_edited_text(stage):
    f = qiln.jit(wasteful)
    f(rand(3))
    text = qiln.debug.get_compilation_stage(f, stage)
    qiln.debug.replace_ir(f, stage, text.replace("sin", "cos"))
    same(f(rand(5)), 2 * np.cos(rand(5)))
    assert qiln.debug.get_compilation_stage(f, stage) == text.replace("sin", "cos")
    with pytest.raises(qiln.CompileError, match="does not fit"):
        qiln.debug.replace_ir(f, stage, text.replace("f64", "f32"))
    same(f(rand(2)), 2 * np.cos(rand(2)))


def test_a_program_is_a_function():
    program, x = qiln.capture(smooth)(rand(3), 1), rand(6)
    f = qiln.jit(program)
    same(
        qiln.grad(lambda u: f(u.copy(), 2).sum())(x),
        qiln.grad(lambda u: smooth(u.copy(), 2).sum())(x),
    )
    same(f(x.copy()[::-1], 2), smooth(x.copy()[::-1], 2))
    with pytest.raises(TypeError, match="1-dimensional array of float64"):
        f(x.astype("f4"), 2)
    pair = qiln.jit(qiln.capture(np.add, abstracted_axes={0: "n"})(x, x))
    with pytest.raises(ValueError, match=r"must have the shape \(6,\), not \(2,\)"):
        pair(x, x[:2])


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        ("yield %0, %1", "yield %1, %0", "returns"),
        ("returns (%0, %1)", "returns (%1, %0)", "returns"),
        ("(python %x, python %y)", "(python %y, python %x)", "arguments"),
    ],
)
def test_an_edit_that_the_caller_would_ignore_is_refused(old, new, line):
    def pair(x, y):
        return np.sin(x), np.cos(y)

    f = qiln.jit(pair)
    f(0.0, 0.0)
    text = qiln.debug.get_compilation_stage(f, 0)
    with pytest.raises(qiln.CompileError, match=f"`{line}` must name"):
        qiln.debug.replace_ir(f, 0, text.replace(old, new))
    edit = [lambda program: qiln.parse(str(program).replace(old, new))]
    with pytest.raises(qiln.CompileError, match=f"broke the program: `{line}`"):
        qiln.jit(pair, pipelines=[("edit", edit)])(0.0, 0.0)
    qiln.debug.replace_ir(f, 0, text.replace("%0, %1", "%1, %0"))
    assert f(0.0, 0.0) == (1, 0)


def test_going_on_from_the_required_pipeline_again_and_again():
    f, x = qiln.jit(wasteful, pipelines=[], keep_intermediate=3), rand(3)
    f(x)
    for old, new in (("sin", "cos"), ("cos", "exp")):
        text = qiln.debug.get_compilation_stage(f, "required")
        qiln.debug.replace_ir(f, "required", text.replace(f"= {old}", f"= {new}"))
        same(f(x), 2 * getattr(np, new)(x))


def test_the_stages_of_a_method():
    class Wave:
        @qiln.jit
        def at(self, x):
            return np.sin(x)

    wave = Wave()
    assert wave.at(0.0) == 0
    text = qiln.debug.get_compilation_stage(wave.at, 0)
    qiln.debug.replace_ir(wave.at, 0, text.replace("= sin", "= cos"))
    assert wave.at(0.0) == 1
