"""Python's own numbers keep Python's rules."""

import itertools
import math

import numpy as np
import pytest
from oracle import agree, expression, outcome

import qiln

VALUES = {
    bool: [False, True],
    int: [0, 1, -1, 2, -7, 63, 2**53 + 1, 2**63 - 1, -(2**63)],
    float: [0.0, -0.0, 1.0, -2.5, 3.0, 0.5, 2.0**53, 2.0**63, 1e308, math.inf, math.nan],
    complex: [0j, 1 + 2j, -3 + 0j],
}


def check(source, args, compiled, plain):
    got, want = outcome(compiled, args), outcome(plain, args)
    context = source, args, got, want
    if isinstance(want, Exception):
        assert type(got) is type(want), context
    elif type(want[0]) is int and not -(2**63) <= want[0] < 2**63:
        assert isinstance(got, OverflowError), context
    elif isinstance(got, ValueError) and "**" in str(got):
        assert type(want[0]) not in (type(args[0]), int), context
    else:
        assert not isinstance(got, Exception), context
        assert type(got[0]) is type(want[0]), context
        if isinstance(want[0], int):
            assert got[0] == want[0], context
        else:
            np.testing.assert_allclose(got[0], want[0], rtol=1e-14, err_msg=str(context))


@pytest.mark.parametrize("symbol", "+ - * / // % ** << >> & | ^ == != < <= > >=".split())  # noqa: SIM905
def test_binary_operators(symbol):
    plain = expression("a, b", f"a {symbol} b")
    for left, right in itertools.product(VALUES, repeat=2):
        compiled = qiln.jit(plain)
        for a, b in itertools.product(VALUES[left], VALUES[right]):
            endless = symbol in ("**", "<<") and not abs(b) < 100
            extreme = complex in (left, right) and not abs(a) + abs(b) < 1e300
            if not endless and not extreme:
                check(symbol, (a, b), compiled, plain)


@pytest.mark.parametrize(
    "source",
    [
        "-a", "+a", "~a", "not a", "abs(a)", "bool(a)", "int(a)", "float(a)", "complex(a, 2)",
        "round(a)", "a.real", "a.imag", "a.conjugate()", "a ** 2", "a ** -1", "a // 4", "a % 4",
        "a % -3", "divmod(a, 3)[0]", "a in (1, 2.5)", "isinstance(a, int)", "type(a) is float",
        *(f"math.{name}(a)" for name in "sqrt exp log log1p sin acos atanh cosh tanh fabs".split()),  # noqa: SIM905
        "math.floor(a)", "math.ceil(a)", "math.isnan(a)", "math.atan2(a, 2)", "math.hypot(a, 2)",
        "math.erf(a)", "math.erfc(a)", "math.gamma(a)", "math.lgamma(a)", "math.isqrt(a)",
        "math.comb(a, 2)", "math.comb(66, a)", "math.perm(a, 2)",
        "math.lcm(a, 6)", "math.prod((a, 2))",
        "math.isclose(a, 1)", "math.dist((a, 0), (1, 3))", "math.factorial(a % 30)",
        "math.pow(a, -0.5)", "math.log(a, 3)", "math.fmod(a, 2)",
    ],
)  # fmt: skip
def test_functions_of_one_number(source):
    plain = expression("a", source)
    compiled = qiln.jit(plain)
    for a in itertools.chain(*VALUES.values()):
        check(source, (a,), compiled, plain)


def test_ints_beyond_64_bits_are_refused():
    f = qiln.jit(lambda a: a + 1)
    assert f(1) == 2
    with pytest.raises(OverflowError, match=str(2**70)):
        f(2**70)


def test_numpy_ints_wrap():
    assert qiln.jit(lambda a: a + 1)(np.int64(2**63 - 1)) == -(2**63)


def test_without_checks_ints_wrap_and_indices_are_not_tested():
    f = qiln.jit(lambda x, i: (x[i], i * 2**62), checks=False)
    assert f(np.arange(5), -2) == (3, -(2**63))
    assert "check" not in str(qiln.capture(f, checks=False)(np.arange(5), 1)).split("source")[0]


@pytest.mark.parametrize(
    ("f", "args", "error"),
    [
        (lambda a, b: a // b, (1, 0), ZeroDivisionError),
        (lambda a: a * a * a, (2**40,), OverflowError),
        (lambda x: x[x > 9].max(), (np.ones(3),), ValueError),
        (lambda x: math.sqrt(x), (-1.0,), ValueError),
    ],
)
def test_no_silent_wrong_number(f, args, error):
    with pytest.raises(error):
        qiln.jit(f)(*args)


def test_a_subclass_on_the_right_is_asked_first():
    class Base:
        def __add__(self, other):
            return 1

        def __radd__(self, other):
            return 2

        __lt__, __gt__ = __add__, __radd__

    class Heir(Base):
        pass

    class Own(Base):
        def __radd__(self, other):
            return 3

    def f(n):
        total = Base()
        total += Own()
        return total, Base() + Own(), Base() + Heir(), Own() + Own(), Base() < Heir(), n

    agree(f, (1,))
