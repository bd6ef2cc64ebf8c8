"""Which arrays die in the iteration that makes them, and which carries are written in place."""

import pytest
from ir_text import Snippet, loop, names

from qiln.analysis import is_brief, short_lived, updated_carries


@pytest.mark.parametrize(
    ("rest", "found"),
    [
        ("%u: f64[4] = update %t[0], %s; release %u", {"t"}),
        ("%u: f64[4] = share %t; release %t; release %u", set()),
        ("%v: f64[2] = view %t[$0]; %u: f64[2] = share %v; release %t; release %u", set()),
    ],
)
def test_an_array_with_one_owner_is_short_lived(rest, found):
    body = loop(f"%t: f64[4] = empty; {rest}; %next: f64 = sin %s").body
    assert names(array for array, _ in short_lived(body, 32)) == found
    assert not list(short_lived(body, 31))


def test_a_yielded_array_lives_on():
    body = loop("release %s; %next: f64[%n] = empty", "f64[%n]", "%x").body
    assert not list(short_lived(body, 1 << 20))


def test_only_a_carry_that_is_written_in_place_is_known_to_be_apart():
    in_place = loop("%next: f64[%n] = update %s[%i], %y", "f64[%n]", "%x")
    assert names(updated_carries(in_place.loop)) == {"x"}
    owned = loop("%t: f64[%n] = own %s; %next: f64[%n] = update %t[%i], %y", "f64[%n]", "%x")
    assert not updated_carries(owned.loop)


@pytest.mark.parametrize(("step", "is_bounded"), [("%j - 1", True), ("%j - %k", False)])
def test_a_while_loop_that_walks_an_array_needs_no_poll(step, is_bounded):
    snippet = Snippet(
        "%a1: bool, %j1: i64 = while %c, %k; (%i: i64, %going: bool, %j: i64) {;"
        f"%e: f64 = view %x[%j]; %more: bool = less %e, %y; %next: i64 = size [{step}];"
        "yield %more, %next; }"
    )
    assert is_brief(snippet.loop) == is_bounded
