"""The printer and the verifier."""

import textwrap

import numpy as np
import pytest
from oracle import define

import qiln
from qiln import ops
from qiln.ir import (
    FLOAT64,
    INDEX,
    TRUE,
    Const,
    Node,
    Program,
    Region,
    Size,
    Type,
    Var,
    VerifyError,
    verify,
)
from qiln.ir.errors import on_one_line


def test_text_shows_sizes_regions_and_lines():
    f = define("def f(x, k):\n    for _ in range(k):\n        x = np.append(x, -x)\n    return x\n")
    text = str(qiln.capture(f, abstracted_axes={0: "n"})(np.ones(3), 2))
    assert text.split("source")[0] == textwrap.dedent("""\
        qiln 2
        program "f" [%n](%x: f64[%n], %k: i64) {
          %size: i64, %x.1: f64[%size] = for [max(%k, 0)] %n, %x  @0:2
            (%i: i64, %size.1: i64, %x.2: f64[%size.1]) {
              %0: f64[%size.1] = negative %x.2  @0:3
              %1: f64[2*%size.1] = concatenate<axis=0> %x.2, %0  @0:3
              %2: i64 = size [2*%size.1]  @0:2
              %3: f64[%2] = cast %1[$0]  @0:2
              yield %2, %3
            }
          yield %x.1
        }
        arguments (%x, python %k)
        returns %x.1
        """)


N, M = Var(INDEX, "n"), Var(INDEX, "m")
X, Y = Var(Type(FLOAT64, (Size.of(N),)), "x"), Var(Type(FLOAT64, (Size.of(M),)), "y")
INNER = Var(Type(FLOAT64))
ONE = Const(1, FLOAT64)


def negate(operand, result):
    return Node(ops.Ufunc("negative"), [operand], [result])


def branch(first, second):
    return Node(ops.Branch(), [TRUE], [Var(first.results[0].type)], regions=[first, second])


BROKEN = {
    "operands are scalars or have the result's shape": [
        Node(ops.Ufunc("add"), [X, Y], [Var(X.type)])
    ],
    "operands have one dtype": [Node(ops.Ufunc("add"), [X, N], [Var(X.type)])],
    "defined twice": [negate(X, X)],
    "outside its scope": [
        branch(Region((), [negate(ONE, INNER)], [INNER]), Region((), [], [ONE])),
        negate(INNER, Var(INNER.type)),
    ],
    "branch 1 yields has the wrong type": [branch(Region((), [], [X]), Region((), [], [Y]))],
    "yielded values has the wrong type": [
        Node(
            ops.Loop(),
            [X],
            [Var(X.type)],
            [Size.of(N)],
            [Region([Var(INDEX), Var(X.type)], [], [Y])],
        )
    ],
    "is used outside": [Node(ops.Empty(), [], [Var(Type(FLOAT64, (Size.of(Var(INDEX)),)))])],
    "one index per axis": [Node(ops.View(), [X], [Var(Type(FLOAT64))])],
}


@pytest.mark.parametrize("rule", BROKEN)
def test_the_verifier_names_the_broken_rule(rule):
    verify(Program("f", (N, M), Region([X, Y], [], [X]), forms=("array",)))
    with pytest.raises(VerifyError, match=rule):
        verify(Program("f", (N, M), Region([X, Y], BROKEN[rule], [X])))


def test_a_line_table_ends_where_its_code_does():
    code = on_one_line(compile("a = 1\nb = a / 0", "<text>", "exec"))
    assert {line for *_, line in code.co_lines()} == {1}
    assert max(end for _, end, _ in code.co_lines()) == len(code.co_code)
