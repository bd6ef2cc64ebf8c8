"""Which values flow into which, across the boundaries of regions."""

from ir_text import Snippet, names

from qiln.analysis import Dataflow, computed_with, depending_on

TWO_CARRIES = """
%p_end: f64, %q_end: f64 = for [%k] %y, f64(0.0)
  (%i: i64, %p: f64, %q: f64) {
    %p_next: f64 = sin %p
    %q_next: f64 = cos %q
    yield YIELDS
  }
"""


def test_carries_are_kept_apart():
    code = Snippet(TWO_CARRIES.replace("YIELDS", "%p_next, %q_next"))
    flow = Dataflow(code.nodes)
    assert names(flow.after([code["y"]])) == {"y", "p", "p_next", "p_end"}
    assert names(flow.before([code["q_end"]])) == {"q", "q_next", "q_end"}


def test_a_value_reaches_another_carry_in_the_next_iteration():
    code = Snippet(TWO_CARRIES.replace("YIELDS", "%q_next, %p_next"))
    assert code["q_end"] in Dataflow(code.nodes).after([code["y"]])


def test_a_recursive_call_passes_its_arguments_to_the_parameters():
    code = Snippet("""
        %result: f64 = recursion<label=0> f64(0.0)
          (%argument: f64) {
            %inner: f64 = recur<label=0> %y
            yield %argument
          }
    """)
    assert names(Dataflow(code.nodes).after([code["y"]])) == {"y", "argument", "result", "inner"}


def test_tangents_stop_at_flags_and_at_flat_ops():
    code = Snippet(
        "%flag: bool = less %y, f64(0.0); %number: f64 = convert %flag;"
        "%flat: f64 = stop_gradient %y; %smooth: f64 = sin %y"
    )
    assert len(Dataflow(code.nodes).after([code["y"]])) == 5
    assert names(Dataflow(code.nodes, derivatives=True).after([code["y"]])) == {"y", "smooth"}


def test_barriers_and_values_that_need_all_of_their_operands():
    code = Snippet("%left: f64 = sin %y; %right: f64 = cos %y; %both: f64 = add %left, %right")
    flow, needs = Dataflow(code.nodes), {code["both"]: code.node("both").operands}
    assert code["both"] in flow.after([code["y"]], {code["left"]})
    assert code["both"] in flow.after([code["y"]], needs=needs)
    assert code["both"] not in flow.after([code["y"]], {code["left"]}, needs)


def test_a_selector_affects_the_results_without_flowing_into_them():
    code = Snippet("%r: f64 = branch %c; {; yield %y; }; {; yield f64(0.0); }; %z: f64 = sin %r")
    assert names(Dataflow(code.nodes).after([code["c"]])) == {"c"}
    assert names(depending_on(code.nodes, [code["c"]])) == {"c", "r", "z"}


def test_an_integer_enters_as_a_number_only_by_conversion():
    code = Snippet("%item: f64 = view %x[%k]; %number: f64 = convert %k")
    assert not computed_with(code.nodes, [code["k"]], [code["item"]])
    assert computed_with(code.nodes, [code["k"]], [code["number"]]) == {code["k"]}
