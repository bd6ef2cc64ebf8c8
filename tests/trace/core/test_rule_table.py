"""One entry in the table of rules decides how a library's function is traced."""

import copy
import os

import numpy as np
import pytest

import qiln
from qiln.trace.core import Purity, Rule, declare, implements, rule_for, rules


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(rules, "_RULES", dict(rules._RULES))
    monkeypatch.setattr(rules, "_waiting", list(rules._waiting))


@pytest.mark.filterwarnings("error")
def test_an_implementation_replaces_a_call_on_traced_values():
    implements(np.sinc)(lambda x: x + 1)
    assert qiln.jit(lambda x: np.sinc(x))(2.0) == 3.0


@pytest.mark.filterwarnings("error")
def test_a_function_that_is_declared_pure_runs_while_compiling():
    declare(os.path.basename, purity=Purity.COMPARES)
    assert qiln.jit(lambda x: x * len(os.path.basename("a/bcd")))(2.0) == 6.0


def test_an_entry_keeps_the_fields_that_it_does_not_set():
    before = rule_for(len)
    implements(len)(abs)
    assert rule_for(len) == before._replace(implementation=abs)


def test_a_callable_is_found_without_being_hashed():
    class Unhashable:
        def __hash__(self):
            raise AssertionError

    assert rule_for(Unhashable()) == Rule()


def test_the_name_of_a_routine_is_no_callable():
    name = "call in NumPy"
    with pytest.raises(TypeError, match="'str' object is not callable"):
        qiln.jit(lambda x: name(x))(1.0)


@pytest.mark.filterwarnings("error")
def test_a_function_with_a_rule_can_be_compiled_itself():
    x = np.arange(3.0)
    result = qiln.jit(copy.deepcopy)(x)
    assert result.tolist() == x.tolist() and not np.shares_memory(result, x)
