"""Whether windows overlap, and whether an update can happen in place."""

import pytest
from ir_text import Snippet, names

from qiln import analysis


def indices(*texts):
    """Indices into the matrix `%a`, for windows of up to two axes."""
    views = (f"%v{k}: f64[%n, %n] = view %a[{text}]" for k, text in enumerate(texts))
    return [node.sizes for node in Snippet(";".join(views)).nodes]


@pytest.mark.parametrize(
    ("read", "write", "conflicts"),
    [
        ("$0, $1", "$0, $1", False),
        ("0, $1", "1, $1", False),
        ("%k - 1, $1 + 1", "%k, $1", False),
        ("0, $1", "$0 + 1, $1", False),
        ("$0, $1", "$0 + 1, $1", True),
        ("$1, $0", "$0, $1", True),
        ("%k, $1", "$0, $1", True),
        ("%k, $1 + 1", "0, $1", True),
    ],
)
def test_a_read_and_a_write_at_different_positions(read, write, conflicts):
    assert analysis.may_conflict(*indices(read, write), rank=2) == conflicts


@pytest.mark.parametrize(
    ("first", "second", "are_disjoint"),
    [("%k, $0", "%k + 1, $0", True), ("%k, $0", "0, $0", False), ("$0, 0", "$0 + 1, 0", False)],
)
def test_disjoint_windows(first, second, are_disjoint):
    assert analysis.are_disjoint(*indices(first, second)) == are_disjoint


@pytest.mark.parametrize(
    ("view", "is_injective"),
    [
        ("f64[%m, %n] = view %a[$1, $0]", True),
        ("f64[%n] = view %a[$0, $0]", True),
        ("f64[%n] = view %x[%n - $0 - 1]", True),
        ("f64[%k, %m] = view %x[%m*$0 + $1]", True),
        ("f64[1, %n] = view %x[$1]", True),
        ("f64[%m, %n] = view %x[$1]", False),
        ("f64[%k, 3] = view %x[2*$0 + $1]", False),
        ("f64[%m] = view %x[%k*$0]", False),
    ],
)
def test_injective_windows(view, is_injective):
    node = Snippet(f"%v: {view}").node("v")
    assert analysis.is_injective(node.sizes, node.result.shape) == is_injective


@pytest.mark.parametrize(("index", "in_place"), [("%i + 1", True), ("0", True), ("%i", False)])
def test_a_kernel_that_reads_its_target(index, in_place):
    code = Snippet(f"""
        %updated: f64[%n] = kernel<outputs=('into',)> [%n - 1, $0 + 1] %x
          (%i: i64) {{
            %old: f64 = view %x[{index}]
            yield %old
          }}
    """)
    assert analysis.updates_in_place(code.node("updated"), code["x"]) == in_place
    assert analysis.load_conflicts(code.node("updated"), code.node("old")) != in_place


def test_a_branch_may_overwrite_what_it_passes_on_but_not_what_it_reads():
    code = Snippet("""
        %r: f64[%m] = branch %c
          {
            %row: f64[%m] = view %a[0, $0]
            yield %row
          }
          {
            %item: f64 = view %x[0]
            %full: f64[%m] = copy %item
            yield %full
          }
    """)
    assert names(analysis.overwritten(code.node("r"))) & {"a", "x"} == {"a"}
