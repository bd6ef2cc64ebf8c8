"""`capture` and `evaluate`."""

import numpy as np
import pytest
from oracle import rand, same

import qiln


def test_one_program_serves_other_sizes_and_values():
    def f(params, *, steps):
        x = params["x"]
        for _ in range(steps):
            x = np.append(x, x.sum())
        return {"x": x, "count": len(x)}

    program = qiln.capture(f)({"x": rand(2)}, steps=1)
    same(qiln.evaluate(program, {"x": rand(5)}, steps=3), f({"x": rand(5)}, steps=3))


def test_what_is_read_from_outside_is_baked_in():
    table = np.arange(3.0)
    program = qiln.capture(lambda x: x + table)(1.0)
    table[:] = 0
    same(qiln.evaluate(program, 2.0), np.arange(3.0) + 2)


def test_one_array_captured_twice_is_two_parameters():
    x = rand(3)
    same(qiln.evaluate(qiln.capture(lambda a, b: a - b)(x, x), x, 2 * x), -x)


def test_evaluate_raises_as_the_function_would():
    program = qiln.capture(lambda x, i: x[i])(rand(3), 0)
    with pytest.raises(IndexError, match=r"index 5 .* size 4"):
        qiln.evaluate(program, rand(4), 5)


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((rand(3),), TypeError, "structure"),
        ((rand(3, 2), rand(3), 2), TypeError, "1-dimensional array of float64"),
        ((np.arange(3), rand(3), 2), TypeError, "1-dimensional array of float64"),
        ((rand(3), rand(4), 2), ValueError, "size 3 where that has size 4"),
        ((rand(3), rand(3), 5), ValueError, "captured for 2"),
    ],
)
def test_arguments_must_fit_the_program(args, error, words):
    capture = qiln.capture(lambda x, y, k: x * y * k, static_argnums=2, abstracted_axes={0: "n"})
    with pytest.raises(error, match=words):
        qiln.evaluate(capture(rand(3), rand(3), 2), *args)


def test_a_program_cannot_write_to_outside_objects():
    log = []
    with pytest.raises(qiln.CompileError, match="cannot change log"):
        qiln.capture(lambda x: log.append(x))(1.0)
