"""Passes a run-time list that may be empty to NumPy.

NumPy makes a float64 vector of an empty list, whatever items the list might have held. So
`np.sum(counts)` is a float if `counts` is empty and an int otherwise. Such a call branches on the
length, and its result may be a union.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from qiln import ops
from qiln.ir import FLOAT64, INT64, ZERO, Size, size_of
from qiln.trace.control.choices import each_object
from qiln.trace.core import Retrace, Steps, current
from qiln.trace.numbers import compare_sizes, leaves_of, mapped
from qiln.trace.values import Choice, RunTimeList, born, number_kinds


class EmptyListPlan:
    splits: bool | None = None
    """Whether calls branch on an empty list. None until one has, and False once none may."""


def _changes_type_if_empty(value: Any) -> bool:
    if not isinstance(value, RunTimeList) or not value.item_type or value.is_filled:
        return False
    kinds = number_kinds(value.item_type)
    if kinds and all(kind.dtype == FLOAT64 for kind in kinds):
        return False
    return not (current().facts.nonnegative(value.length - 1) or _is_guarded(value.length))


def _reaches(least: int, number: Any) -> bool:
    return bool(number >= least)


def _is_guarded(length: Size) -> bool:
    """Tries to guard that a length which comes from an int argument is at least 1.

    That is done only inside a loop, where a union would spread to the carries.
    """
    trace, plain = current(), length.unclamped()
    if trace.options.standalone or all(scope.loop is None for scope in trace.scope.chain()):
        return False
    var, least = (plain - plain.offset).atom, 1 - plain.offset
    for parameter in trace[Steps].parameters:
        if parameter.var is var and _reaches(least, parameter.source.value):
            if (var, least) not in trace[Steps].bounded:
                trace[Steps].bounded.add((var, least))
                trace[Steps].guard(parameter.source, partial(_reaches, least))
            return True
    return False


def may_be_empty(values: Any) -> RunTimeList | None:
    """The first list among the values that needs the branch.

    There is none under a derivative or in a circuit, which need a single type.
    """
    found = next(filter(_changes_type_if_empty, leaves_of(values)), None)
    if found is None or current().needs_native or current().plan[EmptyListPlan].splits is False:
        return None
    return found  # type: ignore[no-any-return]


def keep_item_types() -> None:
    """Undoes the branches before a transformation, which would promote their ints to floats."""
    if (plan := current().plan)[EmptyListPlan].splits:
        plan[EmptyListPlan].splits = False
        raise Retrace


def empty_or_not(items: RunTimeList, values: Any, action: Callable[[Any], Any]) -> Any:
    """`action(values)` in a branch. Where `items` is empty, a plain `[]` takes its place."""
    trace = current()
    trace.plan[EmptyListPlan].splits = True

    def arm(is_filled: bool) -> Any:
        if not is_filled:
            return action(mapped(lambda value: born([]) if value is items else value, values))
        trace.facts.assume_extent(items.length - 1)
        return action(values)

    if items.length == ZERO:
        return arm(False)
    is_filled = compare_sizes("less", ZERO, items.length)
    return each_object(Choice(size_of(ops.convert(trace, is_filled, INT64)), (False, True)), arm)
