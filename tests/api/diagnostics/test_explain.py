"""`explain` says what became of each line."""

import numpy as np
import pytest
from oracle import rand

import qiln


def mixed(x, m, count):
    y = np.sin(x) * 2
    total = (y + 1).sum()
    for i in range(1, len(x)):
        x[i] += x[i - 1]
    spectrum = np.fft.fft(x)
    parts = {k: x[k] for k in range(count)}
    return total, spectrum, m @ m, parts


def remarks(text, source):
    """Those under this line."""
    lines = text.partition(source + "\n")[2].splitlines()
    count = next((k for k, line in enumerate(lines) if not line.strip().startswith("- ")), None)
    return " ".join(lines[:count])


def test_each_line_and_the_cause_of_a_recompile():
    f = qiln.jit(mixed)
    with pytest.raises(ValueError, match="call the function first"):
        f.explain()
    with pytest.warns(qiln.PerformanceWarning):
        f(rand(4), rand(3, 3), 2)
    text = f.explain()
    assert text.startswith("mixed was compiled once.") and repr(text) == str(text)
    assert "specialised on the value of" in text and "count" in text.splitlines()[1]
    assert "fused into the pass of line 12" in remarks(text, "y = np.sin(x) * 2")
    assert "4 operations are fused" in remarks(text, "total = (y + 1).sum()")
    assert "one thread, because an iteration uses" in remarks(text, "in range(1, len(x)):")
    assert "sent to NumPy" in remarks(text, "np.fft.fft(x)")
    assert "matrix product" in remarks(text, "m @ m, parts")

    f(rand(4), rand(3, 3).astype(np.float32), 2)
    heading = f.explain().splitlines()[0]
    assert "compiled again" in heading and "float32" in heading


def test_a_dump_of_one_array_passed_twice_takes_no_other_call():
    f, x = qiln.jit(lambda a, b: a - b), rand(3)
    f(x, x)
    program = qiln.parse(qiln.debug.get_compilation_stage(f, 0))
    assert not qiln.evaluate(program, x, x).any()
    with pytest.raises(ValueError, match="one array twice"):
        qiln.evaluate(program, x, x + 1)
