"""Which values share memory, and which operands an op overwrites."""

import pytest
from ir_text import Snippet, names

from qiln import analysis


def test_views_of_views_have_one_owner_and_an_element_has_none():
    code = Snippet(
        "%row: f64[%m] = view %a[%k, $0]; %tail: f64[%m - 1] = view %row[$0 + 1];"
        "%item: f64 = view %row[0]; %own: f64[%m] = copy %row"
    )
    assert analysis.alias_owners(code.nodes) == {code["row"]: code["a"], code["tail"]: code["a"]}


def test_uncast_stops_at_a_view():
    code = Snippet("%head: f64[%k] = view %x[$0]; %same: f64[%m] = cast %head[$0]")
    assert analysis.uncast(code["same"], analysis.definitions(code.nodes)) is code["head"]


def test_arrays_and_objects_are_counted():
    assert names(filter(analysis.is_counted, Snippet("").body.params)) == {"x", "a", "at", "o"}


@pytest.mark.parametrize(
    ("view", "keeps_order"),
    [
        ("f64[%m] = view %a[%k, $0]", True),
        ("f64[%n - 1, %m] = view %a[$0 + 1, $1]", True),
        ("f64[1, %n] = view %x[$1]", True),
        ("f64[%n*%m] = reshape %a", True),
        ("f64[%n] = view %a[$0, %k]", False),
        ("f64[%m, %n] = view %a[$1, $0]", False),
        ("f64[%n, %m - 1] = view %a[$0, $1]", False),
        ("f64[%m, %n] = view %x[$1]", False),
    ],
)
def test_c_order(view, keeps_order):
    assert analysis.keeps_order(Snippet(f"%v: {view}").node("v")) == keeps_order


def test_a_kernel_overwrites_only_the_targets_of_its_updates():
    code = Snippet("""
        %new: f64[%n], %updated: f64[%n] = kernel<outputs=('new', 'into')> [%n, $0] %x
          (%i: i64) {
            yield %y, %y
          }
        %pure: f64[%n] = sin %x
    """)
    assert analysis.targets(code.node("new")) == [(code["x"], code["updated"])]
    assert not analysis.targets(code.node("pure"))


def test_a_load_and_its_views_lie_in_shared_memory():
    code = Snippet(
        "%loaded: f64[%n] = load<strided=False> %o; %head: f64[%k] = view %loaded[$0];"
        "%item: f64 = view %loaded[0]; %own: f64[%n] = copy %loaded"
    )
    assert names(analysis.loaded_arrays(code.program)) == {"loaded", "head"}


def test_a_strided_argument_keeps_its_memory_through_a_loop():
    nodes = """
        %own: f64[%n] = copy %x
        %final: f64[%n] = for [%n] %x
          (%i: i64, %carry: f64[%n]) {
            %next: f64[%n] = update %carry[%i], %y
            yield %next
          }
    """
    strided = Snippet(nodes, "%final", "writes %x = %final\nlayout %x strided")
    assert names(analysis.strided_values(strided.program)) == {"x", "carry", "next", "final"}
    assert not analysis.strided_values(Snippet(nodes, "%final", "writes %x = %final").program)
