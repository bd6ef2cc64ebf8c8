"""What OpenQASM 3 and QIR both run, and both refuse."""

import numpy as np
import pytest
from export_cases import (
    ARGUMENTS,
    FEED_FORWARD,
    MEASURED,
    RAISING,
    REFUSED,
    assert_statistics,
    circuit,
    evaluated,
    exact_average,
    example,
    examples,
    exported,
    results_of,
)
from export_runners import RUNNERS

import qiln as qp

pytestmark = pytest.mark.parametrize("format", RUNNERS)


@pytest.mark.parametrize("statements", FEED_FORWARD)
def test_feed_forward(format, statements):
    f = circuit(statements, wires=3, mcm_method="tree-traversal")
    text = exported(f, format, *ARGUMENTS)
    assert_statistics(text, RUNNERS[format](text), [exact_average(statements)])


@pytest.mark.parametrize("results", MEASURED)
def test_final_measurements(format, results):
    f = circuit("scramble() | m, n = coin(4), coin(5)", results, mcm_method="tree-traversal")
    text = exported(f, format, *ARGUMENTS)
    assert_statistics(text, RUNNERS[format](text), evaluated(f, *ARGUMENTS))


def test_examples(format):
    for f, arguments, exact in examples():
        text = exported(f, format, *arguments)
        assert_statistics(text, RUNNERS[format](text), [exact])


def test_phase_estimation_of_shor(format):
    text = exported(example("shor")["estimate_phase"], format, 2, 3, 2)
    assert_statistics(text, shots := RUNNERS[format](text), [0.25])
    assert set(next(results_of(text, shots))[1]) == {0, 0.5}


@pytest.mark.parametrize(("statements", "result", "named"), REFUSED)
def test_refusals_name_the_cause_and_its_line(format, statements, result, named):
    with pytest.raises(qp.CompileError, match=named) as caught:
        exported(circuit(statements, result), format, *ARGUMENTS)
    assert type(caught.value) is qp.CompileError and caught.value.location.line > 0


def test_only_one_circuit_and_nothing_after_it(format):
    f = circuit("qp.RX(x[0], 0)", "qp.expval(qp.Z(0))")
    for function, named in (
        (lambda *args: (f(*args), f(*args)), "more than one"),
        (lambda *args: np.cos(f(*args)), "cos of a circuit's result"),
        (lambda *args: 1 if f(*args) > 0 else 0, "of a circuit's result"),
        (lambda x, u, k: x * k, "no QNode"),
        (qp.grad(f), "gradient"),
        (qp.value_and_grad(f), "gradient"),
    ):
        with pytest.raises(qp.CompileError, match=named):
            exported(function, format, *ARGUMENTS)


@pytest.mark.parametrize(("statements", "error", "message"), RAISING)
def test_what_the_call_would_raise(format, statements, error, message):
    with pytest.raises(error, match=message):
        exported(circuit(statements), format, *ARGUMENTS)


def test_names_and_labels_stay_in_their_comments(format):
    labels = ["if", "a\nx q[0];\r", '*/ "é\u2028']

    def gate():
        qp.X(labels[1])
        return qp.probs()

    gate.__name__ = "gate\nmeasure"
    text = exported(qp.QNode(gate, qp.device("default.qubit", wires=labels)), format)
    assert text.isascii() and RUNNERS[format](text, 1)[0]["final"] == {0: 0, 1: 1, 2: 0}
