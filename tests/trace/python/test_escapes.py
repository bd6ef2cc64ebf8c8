"""A traced value that gets out of its call says where it was made."""

import pickle
import queue

import numpy as np
import pytest
from oracle import rand

import qiln
from qiln.trace.calls.protocols import Direct


@pytest.fixture(scope="module", params=["x * 2", "x.sum()", "len(x) + 1"])
def escaped(request):
    """Only code that runs while compiling is given traced values, as a pass or a rule may be."""
    kept = []
    keep = Direct(kept.append)
    makers = {
        "x * 2": lambda x: keep(x * 2),
        "x.sum()": lambda x: keep(x.sum()),
        "len(x) + 1": lambda x: keep(len(x) + 1),
    }
    qiln.jit(makers[request.param])(rand(3))
    return kept[0], f"keep({request.param})"


def says_where(caught, line):
    text = str(caught.value)
    return "outlived" in text and __file__ in text and line in text


@pytest.mark.parametrize(
    "use",
    [
        lambda v: v + 1,
        lambda v: 1 - v,
        lambda v: v.real,
        np.asarray,
        np.sin,
        np.sum,
        float,
        bool,
        str,
        pickle.dumps,
        qiln.jit(lambda v: v),
    ],
)
def test_a_traced_value_cannot_outlive_its_call(escaped, use):
    value, line = escaped
    with pytest.raises(qiln.CompileError) as caught:
        use(value)
    assert says_where(caught, line)


def test_it_cannot_enter_another_call(escaped):
    value, line = escaped
    with pytest.raises(qiln.CompileError) as caught:
        qiln.jit(lambda x: x + value)(rand(3))
    assert says_where(caught, line) and "lambda x: x + value" in str(caught.value)


def test_a_library_gets_real_values():
    kept = queue.SimpleQueue()
    qiln.jit(lambda x: kept.put((x * 2, x.sum(), len(x) + 1)))(np.ones(2))
    assert list(map(type, kept.get())) == [np.ndarray, np.float64, int]


def test_a_debugger_can_show_it(escaped):
    assert repr(escaped[0]).startswith(f"<traced value from {__file__}, line ")
