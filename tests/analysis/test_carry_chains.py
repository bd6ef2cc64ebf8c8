"""Which carries are reductions, and how an array carry is accessed."""

import pytest
from ir_text import loop, spelled

from qiln.analysis import LAST, Dependent, Obstacle
from qiln.analysis.carry_chains import follow_array, scalar_reductions


def reduction(dtype, body):
    """The body combines the carry `%s` with an element `%e`."""
    array, initial = {"f64": ("%x", "%y"), "i64": ("%at", "%k")}[dtype]
    code = loop(f"%e: {dtype} = view {array}[%i]; {body}".replace("T", dtype), dtype, initial)
    return scalar_reductions(code.loop.body, {0: code["s"]})[0]


@pytest.mark.parametrize(
    ("dtype", "body", "kind"),
    [
        ("f64", "%next: T = add %e, %s", "add"),
        ("f64", "%next: T = subtract %s, %e", "add"),
        ("f64", "%next: T = maximum %s, %e", "maximum"),
        ("f64", "%next: T = sin %e", LAST),
        ("f64", "%t: bool = less %s, %e; %next: T = select %t, %e, %s", "greater"),
        ("f64", "%next: T = branch %c; {; %t: T = add %s, %e; yield %t; }; {; yield %s; }", "add"),
        ("i64", "%next: T = multiply %s, %e", "multiply"),
        ("i64", "%next: T = size [%s + 2*%e]", "add"),
        ("i64", "%t: bool = less_equal %e, %s; %next: T = select %t, %s, %e", "greater_equal"),
    ],
)
def test_reductions(dtype, body, kind):
    assert reduction(dtype, body).kind == kind


def test_a_checked_sum_keeps_its_check():
    assert reduction("i64", "%next: T = checked_add %s, %e").check.op.name == "checked_add"


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        ("f64", "%next: T = subtract %e, %s"),
        ("f64", "%next: T = add %s, %s"),
        ("f64", "%next: T = multiply %s, %e"),
        ("f64", "%t: T = add %s, %e; %next: T = maximum %t, %e"),
        ("f64", "%next: T = add %s, %e; %partial: T = sin %next"),
        ("f64", "%t: bool = less_equal %s, %e; %next: T = select %t, %e, %s"),
        ("f64", "%t: bool = less %s, %e; %next: T = select %t, %s, %e"),
        ("f64", "%next: T = branch %c; {; %t: T = add %s, %e; yield %t; }; {; yield %e; }"),
        ("i64", "%next: T = checked_multiply %s, %e"),
        ("i64", "%next: T = size [2*%s + %e]"),
    ],
)
def test_carries_that_depend_on_the_order(dtype, body):
    with pytest.raises(Dependent) as raised:
        reduction(dtype, body)
    assert (raised.value.obstacle, raised.value.carry.name) == (Obstacle.CARRIED_VALUE, "s")


def accesses(body, windows):
    code = loop(body, "f64[%n]", "%x")
    return follow_array(code.loop.body, code["s"], 0, windows).accesses


def test_the_accesses_of_an_array():
    found = accesses("%e: f64 = view %s[%i + %k]; %next: f64[%n] = update %s[%i], %e", {})
    assert [(spelled(index), writes) for (index,), writes in found] == [
        ("k + i", False),
        ("i", True),
    ]


def test_a_window_gets_a_counter():
    windows = {}
    read, _ = accesses("%v: f64[3] = view %s[$0]; %next: f64[%n] = update %s[%i], %y", windows)
    assert windows == {read.position[0].atom: 3}


@pytest.mark.parametrize(
    "body",
    [
        "%next: f64[%n] = sin %s",
        "%other: f64[%n] = share %s; %next: f64[%n] = update %s[%i], %y; release %other",
        "%v: f64[3] = view %s[$0]; %w: f64[3] = share %v; %next: f64[%n] = update %s[%i], %y",
    ],
)
def test_arrays_that_may_leave_their_memory(body):
    with pytest.raises(Dependent):
        accesses(body, {})
