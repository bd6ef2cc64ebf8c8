"""QIR, checked by LLVM's verifier and run on qirrunner."""

import re
import subprocess
import sys

import llvmlite.binding
import numpy as np
import pytest
from export_cases import (
    ARGUMENTS,
    UNITARY,
    WIRES,
    assert_statistics,
    circuit,
    exact_state,
    exported,
    lines_of,
    results_of,
)
from export_runners import output_of, run_qir

import qiln as qp

FORMAT = "qir"


def text_of(statements, *args, **options):
    return exported(circuit(statements, *args, **options), FORMAT, *ARGUMENTS)


@pytest.mark.parametrize("statements", UNITARY)
def test_states_agree_but_for_a_global_phase(statements):
    dump, measure = "void @__quantum__qis__dumpmachine__body(ptr", "call void @__quantum__qis__mz"
    text = text_of(statements).replace(measure, f"call {dump} null)\n{measure}", 1)
    state, want = np.zeros(2**WIRES, complex), exact_state(statements)
    for index, amplitude in re.findall(r"\|(\d+)⟩: (\S+)i", output_of(f"{text}declare {dump})", 1)):
        state[int(index)] = complex(f"{amplitude}j")
    state = state.reshape((2,) * WIRES).T.ravel()
    np.testing.assert_allclose(state * np.vdot(state, want), want, atol=1e-9)


def test_loops_keep_their_wires_and_angles():
    text = text_of(
        "a = x[0] | for i in range(k * 10**9): | >a = np.cos(a); qp.RX(a + x[i % 3], i % 2)"
    )
    assert text.count("call void @__quantum__qis__rx__body") == 1 and "llvm.cos" in text
    assert text_of("qp.QFT(range(40))", wires=40).count("call void @__quantum__qis__h__body") == 1


def test_a_count_of_tries_is_an_output():
    text = text_of("n = 1 | while coin(0, np.pi / 2): | >n += 1", "n")
    assert_statistics(text, run_qir(text), [2])


ARITHMETIC = lines_of("""
a + b, a - b, a * b, -a, abs(a), np.maximum(a, b), np.minimum(a, b), a // b, a % b, a // 3, a % 3
a == b, a != b, a < b, a <= b, a > b, a >= b, np.where(a < b, a, b), a.astype(bool), a / b
a.astype(np.float32), abs(a).astype(np.int16), a.max(), a.sum(), a**2
""")
BY_KIND = {
    "i": ["a << b, a >> b, a & b, a | b, a ^ b, ~a, a.astype(np.uint8), a.astype(np.int64)"],
    "f": [
        "[g(a / 9) for g in (np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sqrt)]",
        "[g(a) for g in (np.sinh, np.cosh, np.tanh, np.exp, np.exp2, np.log, np.log2, np.log10)]",
        "[g(a / 2) for g in (np.floor, np.ceil, np.trunc, np.rint)]",
        "[g(a, b) for g in (np.arctan2, np.power, np.fmod, np.copysign)]",
    ],
}


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint64", "uint16", "float64", "float32"])
def test_arithmetic_on_outcomes_is_numpys(dtype):
    pairs = np.array([[7, -7, 7, -7, 0, 5, -6, 3], [2, 2, -2, -2, 3, 0, -1, 70]]).astype(dtype)
    lines = ARITHMETIC + BY_KIND["f" if "float" in dtype else "i"]
    lines = [
        line.replace("abs(a).astype", "(a > 2).astype") if "u" in dtype else line for line in lines
    ]
    results = "[" + ", ".join(f"*({line})" for line in lines) + "]"
    f = circuit("qp.X(0) | a, b = np.where(qp.measure(0), x, 1 + x)", results)
    text = exported(f, FORMAT, pairs, *ARGUMENTS[1:])
    with np.errstate(all="ignore"):
        wanted = eval(results, {"np": np, "a": pairs[0], "b": pairs[1]})
    for (_, got), want in zip(results_of(text, run_qir(text, 1)), wanted, strict=True):
        np.testing.assert_allclose(got[0], want, rtol=1e-6 if dtype == "float32" else 1e-14)


def test_arithmetic_on_pythons_integers():
    text = text_of("qp.X(0) | n = 4 + qp.measure(0)", "3**n, n**3, n << 7, n * n - 2 * n")
    assert [got[0] for _, got in results_of(text, run_qir(text, 1))] == [243, 125, 640, 15]


def test_true_division_of_pythons_integers():
    results = "n / 3, 7 / n, -n / (n - 3), (n - 5) / -n, n * 10**15 / 7, m / n, n / m"
    text = text_of("qp.X(0) | m = qp.measure(0) | n = 4 + m", results)
    got = [got[0] for _, got in results_of(text, run_qir(text, 1))]
    assert got == list(eval(results, {"m": True, "n": 5}))


@pytest.mark.parametrize("dtype", ["int64", "int8", "uint64", "uint16"])
def test_fmod_of_integers_is_numpys(dtype):
    # LLVM's own remainder is undefined for a divisor of 0, and for the least integer by -1.
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    pairs = np.array([[7, -7, 7, -7, 0, 5, 0, 0], [2, 2, -2, -2, 3, 0, -1, 10]]).astype(dtype)
    pairs[0, -2:] = least, most
    f = circuit("qp.X(0) | a, b = np.where(qp.measure(0), x, 1 + x)", "np.fmod(a, b)")
    text = exported(f, FORMAT, pairs, *ARGUMENTS[1:])
    ((_, got),) = results_of(text, run_qir(text, 1))
    with np.errstate(all="ignore"):
        assert list(got[0]) == np.fmod(*pairs).tolist()


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("for i in range(4 * k): | >qp.X(i)", "ValueError: wire ? is not on the device"),
        ("qp.X(0) | if qp.measure(0): | >raise KeyError('a \"b\"')", "KeyError: 'a \"b\"'"),
        ("qp.X(0) | qp.RX(x[3 * qp.measure(0)], 0)", "IndexError"),
        ("qp.X(0) | qp.RX(2 ** (62 + qp.measure(0)), 0)", "OverflowError"),
        ("qp.X(0) | qp.RX(1 / (1 - qp.measure(0)), 0)", "ZeroDivisionError"),
        ("for i in range(k + 1): | >qp.ctrl(ladder, i)(x, k)", "is a control"),
    ],
)
def test_late_errors_stop_the_machine(statements, message, tmp_path):
    (path := tmp_path / "circuit.ll").write_text(text_of(statements))
    # A failure ends qirrunner's whole process.
    command = [sys.executable, "-c", "import qirrunner, sys; qirrunner.run(sys.argv[1])", path]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode and message in ended.stdout + ended.stderr


@pytest.mark.parametrize(
    ("statements", "named"),
    [
        ("qp.QubitUnitary(u if coin(0) else u.T, [0, 1])", "a complex number"),
        ("qp.RX(np.hypot(coin(0), x[0]), 0)", "hypot"),
        ("qp.MultiRZ(1, range(1 + coin(0)))", "size of an array"),
    ],
)
def test_what_only_openqasm_can_express(statements, named):
    with pytest.raises(qp.CompileError, match=named):
        text_of(statements)


@pytest.mark.parametrize(
    ("statements", "profile", "capabilities"),
    [
        ("qp.H(0)", "base_profile", {}),
        ("for i in range(k + 1): | >qp.RX(x[i], i)", "base_profile", {}),
        ("qp.measure(0)", "adaptive_profile", {}),
        ("if coin(0): | >qp.X(1)", "adaptive_profile", {}),
        (
            "qp.RX(x[coin(0) + coin(0)] + 0.5 * (2 * coin(0) - coin(1)), 1)",
            "adaptive_profile",
            {"int_computations": '!{!"i64"}', "float_computations": '!{!"double"}'},
        ),
        (
            "for i in range(k * 10**9): | >qp.H(0)",
            "adaptive_profile",
            {"int_computations": '!{!"i64"}', "backwards_branching": "i2 1"},
        ),
        (
            "while coin(0): | >qp.H(1)",
            "adaptive_profile",
            {"int_computations": '!{!"i64"}', "backwards_branching": "i2 2"},
        ),
        ("qp.RX(np.cos(x[0] * coin(0)), 1)", "custom", {}),
        ("if coin(0): | >raise ValueError", "custom", {}),
    ],
)
def test_the_narrowest_profile_is_declared_with_its_capabilities(statements, profile, capabilities):
    text = text_of(statements)
    assert f'"qir_profiles"="{profile}"' in text
    flags = re.findall(r'^!\d+ = !{i32 \d, !"(\w+)", (.*)}$', text, re.MULTILINE)
    assert dict(flags[4:]) == capabilities
    llvmlite.binding.parse_assembly(text).verify()


def test_the_base_profile_has_its_four_blocks():
    text = text_of("qp.H(0) | qp.CNOT([0, 1])", "qp.sample()", wires=2, shots=5)
    blocks = llvmlite.binding.parse_assembly(text).get_function("main").blocks
    assert [re.findall(r"@__quantum__\w+?__([a-z]+)", str(block)) for block in blocks] == [
        ["initialize"],
        ["h", "cnot"],
        ["mz", "mz"],
        ["array", "result", "result"],
    ]


def test_a_shot_has_one_output_and_mixed_types_are_a_tuple():
    text = text_of("qp.X(0) | m = qp.measure(0)", "m + 1, m * 0.5, qp.probs(wires=0)")
    rows = [line.split("\t")[1:] for line in output_of(text, 1).splitlines() if "OUTPUT" in line]
    assert [" ".join(row) for row in rows] == [
        *("TUPLE 3 output", "ARRAY 1 mid", "RESULT 1 mid[0]", "ARRAY 1 final", "RESULT 1 final[0]"),
        *("TUPLE 2 value", "INT 2 value[0]", "DOUBLE 0.5 value[1]"),
    ]
