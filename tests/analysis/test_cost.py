"""Estimates of the work in loops."""

import pytest
from ir_text import Snippet, loop, spelled

from qiln import analysis

SCALAR = "%next: f64 = add %s, %y"
KERNEL = "%next: f64 = kernel<outputs=('add',), axes=(0,)> [%m]; (%j: i64) {; yield %s; }"


def inner_loop(count):
    return (
        f"%next: f64 = for [{count}] %s; (%j: i64, %t: f64) {{; %u: f64 = add %t, %y; yield %u; }}"
    )


def estimate(code):
    return analysis.Estimate(code.loop, code.loop.op)


def terms(work):
    return {tuple(map(spelled, sizes)): factor for sizes, factor in work.items()}


@pytest.mark.parametrize(
    ("body", "is_hot", "is_leaf"),
    [(SCALAR, True, True), (inner_loop("%m"), True, False), (KERNEL, False, False)],
)
def test_hot_loops_and_leaves(body, is_hot, is_leaf):
    node = loop(body).loop
    assert (analysis.is_hot(node), analysis.is_leaf(node)) == (is_hot, is_leaf)


@pytest.mark.parametrize(
    ("head", "body", "is_brief"),
    [
        ("for [100]", SCALAR, True),
        ("for [%k]", "%next: f64 = view %x[%i]", True),
        ("for [%k]", "%p: i64 = size [2*%i]; %next: f64 = view %x[%p]", True),
        ("for [%k]", "%j: i64 = view %at[0]; %next: f64 = view %x[%i - %j]", False),
        ("for [1000000]", SCALAR, False),
        ("for [%k]", "%next: f64 = view %x[0]", False),
        ("for [100]", inner_loop(2), False),
    ],
)
def test_brief_loops(head, body, is_brief):
    assert analysis.is_brief(loop(body, head=head).loop) == is_brief


def test_the_work_of_a_nest_is_the_product_of_its_counts():
    (each,) = estimate(loop(SCALAR)).total.values()
    assert terms(estimate(loop(inner_loop("%m"))).total) == {("n", "m"): each}
    assert terms(estimate(loop(inner_loop(10))).total) == {("n",): 10 * each}


def test_a_triangular_nest_takes_the_middle_iteration():
    assert set(terms(estimate(loop(inner_loop("%i"))).total)) == {("n", "floordiv(n, 2)")}


def test_an_unknown_count_is_guessed_to_be_larger_in_a_loop_declared_parallel():
    body = f"%count: i64 = view %at[%i]; {inner_loop('%count')}"
    plain, declared = (
        terms(estimate(loop(body, head=head)).total)
        for head in ("for [%n]", "for<independent=True> [%n]")
    )
    assert set(plain) == {("n",)} and plain["n",] < declared["n",]


def test_a_kernel_costs_a_call_besides_its_elements():
    found = estimate(loop(KERNEL))
    assert set(terms(found.total)) == {("n", "m"), ("n",)}
    assert set(terms(found.calls)) == {("m",)}


def test_only_the_loop_that_fills_a_queue_is_a_queueing_loop():
    code = Snippet(f"""
        %blank: i64[%n, 5] = empty
        %rows: i64[%n, 5] = for [%n] %blank
          (%i: i64, %queued: i64[%n, 5]) {{
            %more: i64[%n, 5] = update %queued[%i, 0], %k
            yield %more
          }}
        %s: f64 = copy %y
        {inner_loop("%n")}
        %matrices: c128[0] = empty
        %state: c128[2] = evolve<shifts=0> %rows, %x, %matrices, %at
    """)
    assert analysis.queueing_loops(code.body) == {code.node("rows")}
