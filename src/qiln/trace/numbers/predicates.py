"""Builds run-time conditions, folded to `TRUE` or `FALSE` where the known facts decide them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from qiln import ops
from qiln.ir import FALSE, TRUE, Const, Failure, Operand, Size, size_of
from qiln.trace.core import Unreachable, current


def ufunc(name: str, *operands: Operand) -> Operand:
    return ops.ufunc(current(), name, *operands)


def compare_sizes(name: str, a: Size, b: Size | int) -> Operand:
    """The comparison `name`, which is "equal", "less" or "less_equal"."""
    trace, b = current(), Size.of(b)
    facts = trace.facts
    if name == "equal":
        holds, fails = facts.equal(a, b), a != b and facts.different(a, b)
    else:
        slack = b - a - 1 if name == "less" else b - a
        holds, fails = facts.nonnegative(slack), facts.nonnegative(-slack - 1)
    if holds or fails:
        return TRUE if holds else FALSE
    return ufunc(name, ops.size(trace, a), ops.size(trace, b))


def all_of(conditions: Sequence[Operand]) -> Operand:
    if FALSE in conditions:
        return FALSE
    undecided = [condition for condition in conditions if condition != TRUE]
    return reduce(partial(ufunc, "bitwise_and"), undecided) if undecided else TRUE


def negation(condition: Operand) -> Operand:
    if isinstance(condition, Const):
        return FALSE if condition.value else TRUE
    return ufunc("invert", condition)


def require(
    condition: Operand, failure: Failure, values: Sequence[Operand] = (), sizes: Sequence[Size] = ()
) -> None:
    """Raises at run time unless the condition holds. Code after a sure failure is not traced."""
    ops.check(current(), condition, failure, values, sizes)
    if condition == FALSE:
        raise Unreachable


def raise_at_run_time(error: BaseException) -> None:
    ops.check(current(), FALSE, Failure(type(error), None, error.with_traceback(None)))


def select_size(condition: Operand, if_true: Size, if_false: Size) -> Size:
    trace = current()
    return size_of(
        ops.select(trace, condition, ops.size(trace, if_true), ops.size(trace, if_false))
    )


def if_negative(size: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(negative := compare_sizes("less", size, 0), Const):
        return then if negative.value else otherwise
    return select_size(negative, then, otherwise)
