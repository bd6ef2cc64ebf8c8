"""Whether the iterations of a loop are independent, and what must be tested at run time."""

import itertools

import pytest
from ir_text import Snippet, loop, spelled

from qiln.analysis import Dependent, Obstacle, Reduction, plan_loop


def plan(code):
    return plan_loop(code.loop, code.loop.op)


def obstacle(code):
    with pytest.raises(Dependent) as raised:
        plan(code)
    return raised.value.obstacle


def copying(write, read, head="for [%m]"):
    """`s[write] = s[read]`, where `%p` is an index from data."""
    body = f"%p: i64 = view %at[%i]; %e: f64 = view %s[{read}]"
    return loop(f"{body}; %next: f64[%n] = update %s[{write}], %e", "f64[%n]", "%x", head)


@pytest.mark.parametrize(
    ("write", "read"), [("%i", "%i"), ("2*%i", "2*%i + 1"), ("%i + 1", "0"), ("%i + %m", "%i")]
)
def test_independent_without_a_test(write, read):
    assert plan(copying(write, read)) == ({}, set(), set())


def test_a_reduction_is_found_by_position():
    assert plan(loop("%next: f64 = add %s, %y")).reductions == {0: Reduction("add")}


def test_an_unknown_distance_is_tested_at_run_time():
    code = copying("%i + %k", "%i")
    (proofs,) = plan(code).choices
    for k, m in itertools.product(range(-5, 6), range(2, 5)):
        values = {code["k"]: k, code["m"]: m}
        holds = any(all(size.evaluate(values.get) >= 0 for size in proof) for proof in proofs)
        assert holds == (k >= m)


def test_a_checked_index_must_not_be_negative():
    body = "%sum: i64 = size [%i + %k]; %p: i64 = check_index<axis=0> [%n] %sum"
    found = plan(loop(f"{body}; %next: f64[%n] = update %s[%p], %y", "f64[%n]", "%x"))
    assert set(map(spelled, found.signs)) == {"k"} and not found.choices


def test_one_axis_is_enough_to_keep_iterations_apart():
    body = "%p: i64 = view %at[%i]; %next: f64[%n, %m] = update %s[%i, %p], %y"
    assert plan(loop(body, "f64[%n, %m]", "%a")) == ({}, set(), set())


@pytest.mark.parametrize(
    ("write", "read", "expected"),
    [
        ("%i + 1", "%i", Obstacle.OVERLAP),
        ("0", "%i", Obstacle.OVERLAP),
        ("%p", "%i", Obstacle.POSSIBLE_OVERLAP),
        ("%i", "%p", Obstacle.POSSIBLE_OVERLAP),
    ],
)
def test_overlaps(write, read, expected):
    assert obstacle(copying(write, read)) == expected


def test_a_loop_declared_parallel_is_refused_only_for_a_certain_overlap():
    head = "for<independent=True> [%m]"
    assert plan(copying("%p", "%i", head)) == ({}, set(), set())
    assert obstacle(copying("%i + 1", "%i", head)) == Obstacle.OVERLAP


def test_too_many_indices():
    reads = "".join(f"%e{k}: f64 = view %s[%i + {k + 1}*%k];" for k in range(17))
    code = loop(f"{reads} %next: f64[%n] = update %s[%i], %y", "f64[%n]", "%x")
    assert obstacle(code) == Obstacle.TOO_MANY_INDICES


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("%r: bool = while %c; (%i: i64, %s: bool) {; yield %s; }", Obstacle.EARLY_EXIT),
        ("%r: object = for [%n] %o; (%i: i64, %s: object) {; yield %s; }", Obstacle.CARRIES_OBJECT),
        ("for [%n]; (%i: i64) {; store<strided=False> %o[%i], %y; yield; }", Obstacle.SHARED_WRITE),
        ("for [%n]; (%i: i64) {; host<label='f', function=nothing>; yield; }", Obstacle.HOST_CALL),
        (
            "for [%n]; (%i: i64) {; %t: object = share %o; release %t; yield; }",
            Obstacle.USES_OBJECTS,
        ),
        (
            "recursion<label=0>; {; for [%n]; (%i: i64) {; recur<label=0>; yield; }; yield; }",
            Obstacle.RECURSION,
        ),
    ],
)
def test_effects_that_keep_a_loop_in_order(nodes, expected):
    assert obstacle(Snippet(nodes)) == expected
