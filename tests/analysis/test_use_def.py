"""Look-ups between values and nodes."""

from ir_text import Snippet, loop, names

from qiln import analysis


def test_what_a_region_defines():
    code = loop("%next: f64 = branch %c; {; %inner: f64 = sin %s; yield %inner; }; {; yield %s; }")
    body = code.loop.body
    assert names(analysis.defined_in(body)) == {"i", "s", "next", "inner"}
    assert analysis.definitions(body.nodes) == {code["next"]: code.node("next")}
    assert [var.name for var in analysis.by_age(body.defines)] == ["i", "s", "next"]


def test_a_function_is_called_only_from_inside_itself():
    code = Snippet("%r: f64 = recursion<label=3>; {; %call: f64 = recur<label=3>; yield %call; }")
    assert analysis.calls_any(code.node("call"), {3})
    assert not analysis.calls_any(code.node("call"), {4})
    assert not analysis.calls_any(code.node("r"), {3})
