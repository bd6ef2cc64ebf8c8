"""Reads a long outside list of numbers of one type as one array, when the call starts.

A parameter for each item would make compiling slow, and would need a variant for each length.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qiln.ir import INT64_MAX, Action
from qiln.trace.core import Source, Steps, current, integer
from qiln.trace.values import ListPlan, RunTimeList, cover, item_type_of

_LONG = 1000
_ITEMS = (bool, int, float, complex, np.int64, np.float32, np.float64, np.complex128)


def _table(kind: type, items: Any) -> np.ndarray | None:
    """The list as an array in each call. None, unless it is a long list of this type."""
    if type(items) is not list or len(items) <= _LONG or set(map(type, items)) != {kind}:
        return None
    try:
        return np.fromiter(items, kind, len(items))
    except OverflowError:
        return None


def as_table(source: Source, admit: Callable[..., Any]) -> RunTimeList | None:
    """The list's stand-in, if it can be a run-time list."""
    trace, items, site = current(), source.value, source.name
    if type(items) is not list or len(items) <= _LONG or (kind := type(items[0])) not in _ITEMS:
        return None
    plan = trace.plan[ListPlan]
    if trace.options.standalone or site in plan.compile_time or _table(kind, items) is None:
        return None
    table = admit(trace[Steps].fetch(Action.CALL, source, partial(_table, kind), site), True)
    (length,) = table.extents
    # The step fails for a shorter list, so the program may rely on the length.
    for scope in trace.scope.chain() if length.constant is None else ():
        scope.block.facts.assume_between(length.atom, _LONG, INT64_MAX)
    with trace.at(trace.root):
        item_type, state = item_type_of(items[0]), (0, integer(length), table)
        cover(site, [item_type])
        if plan.item_types[site] == item_type:
            return RunTimeList(site, list).restore(state)
        # The function puts items of other types in it too.
        cover((site, "as given"), [item_type])
        plain = RunTimeList((site, "as given"), list).restore(state)
        return RunTimeList(site, list).__iadd__(plain)
