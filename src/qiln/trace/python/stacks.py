"""Stacks the objects that the iterations of a `vmap` or a `scan` give.

Their dtypes and shapes are known only once they exist, so Python keeps them and NumPy stacks them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln.ir import tree
from qiln.trace.calls import adopt
from qiln.trace.core import converted, current, offers_array
from qiln.trace.python.escape import Handover
from qiln.trace.values import Apply, Object, Python


def _is_stacked(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, np.ndarray | np.generic | int | float | complex)
    return is_numeric or offers_array(type(leaf))


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    return tree.map_leaves(lambda leaf: function(leaf) if _is_stacked(leaf) else leaf, value)


def _copied(leaf: Any) -> np.ndarray:
    """Later iterations may write to an array."""
    return np.array(converted(leaf) if offers_array(type(leaf)) else leaf)


def _push(rows: list[Any], *objects: Any) -> None:
    rows.append(_map(_copied, objects))


def _stack(rows: list[Any], position: int) -> Any:
    if not rows:
        return np.empty(0)
    columns = zip(*(tree.leaves(row[position]) for row in rows), strict=True)
    stacks = (np.stack(each) if _is_stacked(each[0]) else each[0] for each in columns)
    return tree.map_leaves(lambda _: next(stacks), rows[0][position])


def _rearrange(axis: int | None, step: int, stack: np.ndarray) -> Any:
    return stack[0] if axis is None else np.moveaxis(stack[::step], 0, axis)


def rearranged(stack: Object, axis: int | None, step: int) -> Any:
    """Moves the iterations to `axis`, reversed if `step` is -1. With no `axis`, takes the first."""
    if (axis, step) == (0, 1):
        return stack
    return current()[Python].operate("stacking", _map, [partial(_rearrange, axis, step), stack])


class Stacks:
    """Collects the objects of each iteration in a list. It must be made just before the loop."""

    def __init__(self) -> None:
        self.trace, self.scope = current(), current().scope
        self.rows: Object | None = None

    def push(self, objects: Sequence[Object]) -> None:
        if not objects:
            return
        if self.rows is None:
            with self.trace.at(self.scope):
                (rows,) = Handover().host("making a list", [], [(Apply(list), object)])
                self.rows = Object(rows, list)
        self.trace[Python].access("stacking", _push, [self.rows, *objects], result=None)

    def fill(self, result: Any) -> Any:
        """The last iteration's result, with a stack for each of its objects."""
        positions = itertools.count()

        def stack(leaf: Any) -> Any:
            if not isinstance(leaf, Object):
                return leaf
            return self.trace[Python].access("stacking", _stack, [self.rows, next(positions)])

        return result if self.rows is None else adopt(tree.map_leaves(stack, result))
