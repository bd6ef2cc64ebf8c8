"""The least and greatest values of indices."""

import pytest
from ir_text import Snippet, spelled

from qiln.analysis import ranges


def span(index, before=""):
    """Of an index in iteration `%i`, over an inner loop on `%j`: step, low, high, assumptions."""
    code = Snippet(
        f"for [%n]; (%i: i64) {{; for [%m]; (%j: i64) {{; {before};"
        f"%item: f64 = view %x[{index}]; yield; }}; yield; }}"
    )
    found = ranges.LoopRanges(code.loop, {}).span(code.node("item").sizes[0])
    return found and (*map(spelled, found[:3]), set(map(spelled, found.assumptions)))


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ("%k", ("0", "k", "k", set())),
        ("2*%i + 1", ("2", "1", "1", set())),
        ("%i*%m + %j + 1", ("m", "1", "m", set())),
        ("%i - %j", ("1", "-m + 1", "0", set())),
        ("%i + %k*%j", ("1", "0", "m*k - k", {"k"})),
        ("%i*%i", None),
        ("%i*%j", None),
        ("floordiv(%i, 2)", None),
    ],
)
def test_the_span_of_one_iteration(index, expected):
    assert span(index) == expected


def test_an_index_from_data_has_no_span():
    assert span("%p", "%p: i64 = view %at[%i]") is None


def test_a_checked_index_is_assumed_not_to_wrap_around():
    checked = "%sum: i64 = size [%i + %k]; %p: i64 = check_index<axis=0> [%n] %sum"
    assert span("%p", checked) == ("1", "k", "k", {"k"})
    assert span("%p", checked.replace("+ %k", "- 1")) is None


def test_a_counter_without_an_extent_has_only_a_lower_bound():
    code = Snippet("%item: f64 = view %x[2*%k + 3]")
    (size,), unbounded = code.node("item").sizes, ranges.Ranges({code["k"]: None})
    assert unbounded.bound(size, []) == 3
    assert unbounded.bound(size, [], greatest=True) is None


def test_affine_sizes():
    code = Snippet("%item: f64 = view %a[%n - 2*%k, %k*%k]")
    line, square = (ranges.affine_in(size, code["k"]) for size in code.node("item").sizes)
    assert list(map(spelled, line)) == ["-2", "n"] and square is None


def test_the_bounds_of_a_window():
    node = Snippet("%v: f64[3, 4] = view %x[%k + 2*$0 - $1]").node("v")
    bounds = ranges.window_bounds(node.sizes[0], node.result.shape)
    assert list(map(spelled, bounds)) == ["k - 3", "k + 4"]
