"""Text is lossless, and bad text gets its line, column and cause."""

import html
import random
import re
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from oracle import PASSES, every_stage, rand, round_trip, same

import qiln

Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    content: object


class Refused(ValueError):
    pass


def grow(x, steps):
    for _ in range(steps):
        x = np.concatenate([x, np.sin(x[x > 0])])
    return x


def recursive(n):
    return n if n < 2 else recursive(n - 1) + recursive(n - 2)


def hosts(x, n):
    print("at", x[0], f"{n:3d}", sep="|")
    qiln.debug.print("{}", n)
    if n > 5:
        raise Refused(f"{n} is too many")
    if n < 0:
        raise Refused("negative", 1)
    return np.fft.fft(x), round(x[0].item(), n), f"{n} left", [k for k in range(n) if k]


def trees(pair, n, *, word):
    pair.first[0] = n
    odd = np.array([np.nan, -np.inf, -0.0, 1e-320]), np.array([complex(-0.0, np.inf), 1j], "c8")
    return (
        {(1, "k"): Box(pair.second), 2.5: Pair(n, n), None: word},
        odd,
        np.zeros((0, 2)),
        np.uint64(2**64 - 1),
    )


@qiln.passes.decompose({"RX", "RZ", "CZ"})
@qiln.qnode(qiln.device("default.qubit", wires=["a\n'\"", 3]), mcm_method="tree-traversal")
def circuit(x):
    qiln.ctrl(qiln.adjoint(lambda: [qiln.RY(x, 3), qiln.S(3)]), "a\n'\"", 0)()
    return qiln.expval(qiln.X(3) * qiln.measure("a\n'\""))


CALLS = [
    (grow, (rand(3), 2), {}),
    (recursive, (7,), {}),
    (hosts, (rand(4), 3), {}),
    (trees, (Pair(rand(2), np.float32(0.1)), 2), {"word": "é\u2028\\"}),
    (lambda x: qiln.pure_callback(lambda v: v * 2, x, x), (rand(3),), {}),
    (lambda a: qiln.grad(lambda a: np.linalg.det(a @ a))(a), (rand(3, 3),), {}),
    (lambda x: np.random.default_rng(3).normal(x), (rand(3),), {}),
    (circuit, (0.3,), {}),
]


@pytest.mark.parametrize(("f", "args", "kwargs"), CALLS)
@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
def test_every_stage_is_read_back_and_runs(f, args, kwargs, capfd):
    want, printed = f(*args, **kwargs), capfd.readouterr().out
    first, *_, program = every_stage(qiln.capture(f)(*args, **kwargs))
    for run in (
        qiln.jit(first),
        qiln.jit(program),
        lambda *a, **k: qiln.evaluate(program, *a, **k),
    ):
        np.testing.assert_equal(repr(run(*args, **kwargs)), repr(want))
        assert capfd.readouterr().out == printed


@pytest.mark.filterwarnings("ignore::qiln.PerformanceWarning")
def test_exceptions_keep_their_class_and_line():
    f = qiln.jit(round_trip(qiln.capture(hosts)(rand(4), 3)))
    for n, args in ((9, ("9 is too many",)), (-1, ("negative", 1))):
        with pytest.raises(Refused) as caught:
            f(rand(4), n)
        assert caught.value.args == args
    with pytest.raises(IndexError, match=r"test_parser.py\", line \d+, in hosts"):
        f(rand(0), 1)


def test_another_process_opens_what_names_objects_that_it_lacks(tmp_path):
    def f(pair, n):
        if n < 0:
            raise Refused("no")
        if n > 5:
            qiln.debug.callback(lambda: None)
        return Box(pair.first + n)

    (tmp_path / "f.qiln").write_text(str(qiln.capture(f)(Pair(1, 2), 3)))
    script = """if True:
        import qiln
        text = open("f.qiln").read()
        assert str(program := qiln.parse(text)) == text
        for n in (1, -1, 9):
            try:
                print(qiln.evaluate(program, (1, 2), n))
            except Exception as error:
                print(type(error).__name__, isinstance(error, ValueError), error)
    """
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    first, second, third = run.stdout.splitlines()
    assert (first, second) == ("Box(content=2)", "Refused True no")
    assert third.startswith("LookupError") and "only in the process that printed it" in third


def test_text_of_format_1_opens_whole():
    """These files must never change."""
    folder = Path(__file__).parent / "format_1"
    programs = {path.stem: qiln.parse(path.read_text("utf-8")) for path in folder.glob("*.qiln")}
    same(qiln.jit(programs["grow"])(rand(4), 2), grow(rand(4), 2))
    same(qiln.jit(programs["fused"])(rand(4), 2), grow(rand(4), 2))
    same(qiln.jit(programs["circuit"])(0.3), circuit(0.3))
    same(qiln.jit(programs["hosts"])(rand(4), 3), hosts(rand(4), 3))


@pytest.mark.parametrize("name", ["grow", "fused", "circuit", "hosts"])
def test_format_1_migrates_with_nothing_but_its_number_changed(name):
    text = (Path(__file__).parent / "format_1" / f"{name}.qiln").read_text("utf-8")
    assert text.startswith("qiln 1\n")
    assert str(qiln.parse(text)) == text.replace("qiln 1", "qiln 2", 1)


def test_format_1_may_have_declared_the_name_object():
    text = TEXT.replace("qiln 2", "qiln 1").replace("returns %z", "returns (%z, object)")
    program = qiln.parse(text + 'declare object "object" "builtins" "object"\n')
    assert qiln.evaluate(program, np.zeros(2), 0) == (0, object)


def test_text_of_format_2_opens_whole():
    """These files must never change."""
    folder = Path(__file__).parent / "format_2"
    for path in (folder / "objects.qiln", folder / "bufferized.qiln"):
        text = path.read_text("utf-8")
        assert str(program := qiln.parse(text)) == text
        home, log = np.arange(3.0), {}
        assert qiln.evaluate(program, home, log, 3) == (0, log)
        assert log == {0: 0.0, 1: 1.0, 2: 2.0} and home.tolist() == [0.0, -1.0, -2.0]


TEXT = """qiln 2
program "f" [%n](%x: f64[%n], %k: i64) {
  %y: f64[%n] = sin %x  @0:2
  %z: f64 = reduce<function='add', axes=(0,)> %y
  yield %z
}
arguments (%x, python %k)
returns %z
source @0 "f.py" "f"
"""


def test_untidy_text_reads_as_clean_text():
    untidy = "\ufeff// a note\n\n" + TEXT.replace("  ", "\t").replace(", ", " ,\t").replace(
        "\n", " \t\r\n"
    )
    assert str(qiln.parse(untidy)) == str(qiln.parse(TEXT.replace("\n", " // so\r"))) == TEXT


@pytest.mark.parametrize("half", [".5", "5E-1", "\xa00.5"])
def test_numbers_as_people_type_them(half):
    program = qiln.parse(TEXT.replace("sin %x", f"multiply %x, f64({half})"))
    assert qiln.evaluate(program, np.array([3.0]), 0) == 1.5


@pytest.mark.parametrize(
    ("old", "new", "line", "column", "cause"),
    [
        ("qiln 2", "qiln 3", 1, 6, "reads formats 1 to 2"),
        ("qiln 2", "module @f {", 1, 1, "this is MLIR"),
        ("sin %x", "add %x, 1.5", 3, 25, "a constant has a dtype"),
        ("sin %x", f"add %x, f64({'1' * 10**6}x)", 3, 29, "expected a number"),
        ("sin %x", "sine %x", 3, 17, "no op 'sine'. Near matches: sin"),
        ("sin %x", "sin %w", 3, 21, "%w is not defined"),
        ("sin %x", "sin %x, %x", 3, 3, "sin: it takes 1 operands"),
        ("sin %x", "sin %x %x", 3, 24, "expected the end of the line"),
        ("sin %x", "gate<gate='S', wires=1> %k", 3, 3, "gate: "),
        ("sin %x", "recur<label=0> %x", 3, 3, "outside the op"),
        ("%y: f64", "%y: f32", 3, 3, "dtype is wrong"),
        ("%y: f64", "%y: float", 3, 7, "one of the dtypes"),
        ("%y: f64[%n]", "%y: f64[%x]", 3, 11, "only an i64"),
        ("%y: f64", "%x: f64", 3, 3, "defined twice"),
        ("@0:2", "@1:2", 3, 26, "not declared"),
        ("axes=(0,)", "axes=0", 4, 13, "axes must be tuple"),
        ("axes=(0,)", "axis=(0,)", 4, 13, "no attribute 'axis'"),
        ("'add'", "'add", 4, 29, "expected a value"),
        ("'add'", "__import__('os')", 4, 29, "not declared"),
        ("'add'", "print('ran')", 4, 29, "cannot be made"),
        ("yield %z", "yield u8(256)", 5, 12, "does not fit"),
        ("  yield %z\n", "", 5, 1, "expected 'yield'"),
        ("returns %z", "returns %y", 8, 9, "no parameter or result"),
        ("returns %z\n", "", 9, 1, "'returns' is missing"),
        ("'add'", "[" * 10**6, 4, 129, "more than 100 deep"),
        ("f64[%n] =", f"f64[{'max(-%n - ' * 40}1{', 0)' * 40}] =", 3, None, "too complicated"),
        (
            "  yield",
            "  for [1]\n(%i: i64) {\n" + "branch %k\n{\n" * 10**4,
            206,
            1,
            "more than 100 deep",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_have_a_place_and_a_cause(old, new, line, column, cause):
    with pytest.raises(qiln.ParseError, match=re.escape(cause)) as caught:
        qiln.parse(TEXT.replace(old, new))
    assert (caught.value.line, caught.value.column) == (line, column or caught.value.column)
    assert str(caught.value).startswith(f"line {line}, column")


def test_too_much_text_is_refused():
    with pytest.raises(qiln.ParseError, match="more than 67108864 characters"):
        qiln.parse(" " * (2**26 + 1))


@pytest.mark.parametrize("number", range(len(CALLS)))
def test_mutated_text_is_a_program_or_a_parse_error(number):
    f, args, kwargs = CALLS[number]
    chance, program = random.Random(number), qiln.capture(f)(*args, **kwargs)
    texts = [str(program)]
    for step in PASSES:
        program = step(program)
    texts += [str(program)] * (len(str(program)) < 9000)
    refused = 0
    for _ in range(count := 2_000_000 // sum(map(len, texts)) // 2):
        tokens = re.findall(r"\w+|%\w+|\s+|.", chance.choice(texts))
        for _ in range(chance.choice([1, 1, 3])):
            k = chance.randrange(len(tokens))
            tokens[k : k + chance.choice([0, 1, 1, 9])] = [
                chance.choice([*tokens, "", "9" * 30, "\0", "²"])
            ]
        try:
            round_trip(qiln.parse("".join(tokens)))
        except qiln.ParseError:
            refused += 1
    assert count / 2 < refused < count


def test_a_notebook_shows_highlighted_text():
    program = qiln.capture(lambda x, s: x + 1)(1.0, "<script>&")
    page = program._repr_html_()
    assert "<span" in page and "<script>" not in page
    plain = re.sub("<[^>]*>", "", page)
    assert html.unescape(plain) == str(program)
