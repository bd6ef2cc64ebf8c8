"""A traced value that gets out of its call says where it was made."""

import pickle
import queue

import numpy as np
import pytest
from oracle import rand

import qiln


@pytest.fixture(scope="module", params=["x * 2", "x.sum()", "len(x) + 1"])
def escaped(request):
    kept = queue.SimpleQueue()
    makers = {
        "x * 2": lambda x: kept.put(x * 2),
        "x.sum()": lambda x: kept.put(x.sum()),
        "len(x) + 1": lambda x: kept.put(len(x) + 1),
    }
    qiln.jit(makers[request.param])(rand(3))
    return kept.get_nowait(), f"kept.put({request.param})"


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
    (value, line), kept = escaped, queue.SimpleQueue()
    kept.put(value)
    for f in (lambda x: x + value, lambda x: x + kept.get()):
        with pytest.raises(qiln.CompileError) as caught:
            qiln.jit(f)(rand(3))
        assert says_where(caught, line) and "lambda x: x + value" in str(caught.value)


def test_a_debugger_can_show_it(escaped):
    assert repr(escaped[0]).startswith(f"<traced value from {__file__}, line ")
