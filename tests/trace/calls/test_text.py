"""`print`, f-strings and exceptions that hold run-time values."""

import numpy as np
import pytest
from oracle import agree, rand

import qiln


def test_raise_assert_and_print_happen_at_run_time(capfd):
    @qiln.jit
    def f(x):
        assert x != 0, "zero"
        if x < 0:
            raise ValueError(f"bad value {x}")
        print("got", x)
        return x

    assert (f(2), f(3)) == (2, 3)
    assert capfd.readouterr().out == "got 2\ngot 3\n"
    with pytest.raises(ValueError, match="bad value -4"):
        f(-4)
    with pytest.raises(AssertionError, match="zero"):
        f(0)


def test_print_shows_what_python_shows(capsys):
    def f(x, n):
        before, seen = f"{x} {{braces}}", []
        for i in range(n):
            x[i] = i
            seen.append(i)
            if i % 2:
                print(
                    f"{i:>3}|{x[i]:.2f}|{x.shape}|{x[0]!r}",
                    seen,
                    {"x": x[::-1]},
                    sep=";",
                    end="!\n",
                )
        print(
            before + " then %s and %d" % (x.T, n),
            f"{n} {x > 0}",
            str(n / 3),
            round(n / 7, 2),
        )
        print()

    compiled = qiln.jit(f)
    for n in (4, 2):
        compiled(rand(5), n)
        ours = capsys.readouterr().out
        f(rand(5), n)
        assert ours == capsys.readouterr().out
    assert compiled.stats.compiles == 1


def test_text_can_be_returned():
    agree(lambda x, n: " of ".join(f"{k}" for k in (n, len(x))), (rand(3), 1), (rand(4), 2))


class DivergedError(ArithmeticError):
    def __init__(self, step, values):
        super().__init__(f"diverged at step {step}")
        self.values = values


def test_exceptions_hold_real_values():
    @qiln.jit
    def f(x, steps):
        for step in range(steps):
            x = x * x
            if x.max() > 100:
                raise DivergedError(step, x)
            if x.max() < 0.1:
                raise KeyError("vanished", x[0])

    with pytest.raises(DivergedError, match=r"^diverged at step 2$") as caught:
        f(np.array([1.0, 2.0]), 9)
    assert caught.value.values.tolist() == [1, 256]
    assert str(caught.traceback[-1].statement).strip() == "raise DivergedError(step, x)"
    with pytest.raises(KeyError) as caught:
        f(np.array([0.25, 0.1]), 9)
    assert caught.value.args == ("vanished", 0.0625)


def test_text_inside_a_container_is_compared_by_value():
    def f(n):
        found = "3" in [str(n)], [f"{n}"] == ["3"], [str(n)].count("3"), len({str(n), "3"})
        return *found, {("3", 1): 5}.get((str(n), 1), 0)

    agree(f, (3,), (4,), compiles=2)
