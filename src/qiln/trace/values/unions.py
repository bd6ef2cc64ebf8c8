"""Unions of values that are not all numbers, such as an array or None, or one of several objects.

A `Choice` is a run-time index into a compile-time tuple of values. The invariant is that the index
never picks a `DEAD` item, and that a traced item is valid only where the index picks it. So it has
no operations of its own: `control/choices.py` branches on the index first. Unions of numbers need
no branch, and are in `numbers/mixed.py`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from qiln.ir import ZERO, Size, Var, tree
from qiln.trace.core import Array, RunTime, current, native_form
from qiln.trace.numbers import Conditions, compare_sizes, mapped, select_size
from qiln.trace.values.journal import DEAD, narrowed, without_dead

_MAX_NARROWED = 16
"""A longer choice is a table of objects, which tests of type do not tell apart."""


class Choice(RunTime):
    """`items[index]`."""

    def __init__(self, index: Size, items: tuple[Any, ...]) -> None:
        self.index, self.items = index, items

    def narrowed(self) -> Any:
        """Marks the items that the enclosing branches rule out. Unwraps a sole survivor."""
        index, items = self.index.atom, self.items
        if isinstance(index, Var) and len(items) <= _MAX_NARROWED:
            conditions = Conditions()
            items = tuple(
                item if item is DEAD or conditions.allow({index: k}) else DEAD
                for k, item in enumerate(items)
            )
        live = without_dead(items)
        if len(live) == 1:
            return narrowed(live[0])
        is_same = not live or all(map(operator.is_, items, self.items))
        return self if is_same else Choice(self.index, items)

    def readable(self) -> Choice:
        """The same choice, changed so that reading any item is safe whichever one is picked."""
        items = (mapped(partial(self._emptied, k), item) for k, item in enumerate(self.items))
        return Choice(self.index, tuple(items))

    def _emptied(self, number: int, value: Any) -> Any:
        """A view lies within its storage only where it is picked. Elsewhere it gets no rows."""
        if not isinstance(value, Array) or value.is_whole or not value.extents:
            return value
        rows = select_size(compare_sizes("equal", self.index, number), value.extents[0], ZERO)
        current().facts.assume_extent(rows)
        window = value.position, (rows, *value.extents[1:])
        return Array(value.storage, window, value.flattened, value.read_only)

    def for_python(self) -> Any:
        return native_form("union for Python")(self)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        current().refuse("this needs to know which object a run-time index or branch picks")

    __bool__ = __eq__ = __hash__ = __iter__ = __len__ = __repr__ = __call__ = _refuse
    __index__ = __float__ = __array__ = __getitem__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __le__ = __ge__ = _refuse


def options_of(value: Any) -> Sequence[Any]:
    """The items of a `Choice`. Any other value is its own only option."""
    return value.items if isinstance(value, Choice) else [value]


def arrays_in(value: Any) -> list[Array]:
    """The arrays among a pytree's leaves. Those within a `Choice` are not included."""
    return [leaf for leaf in tree.leaves(value) if isinstance(leaf, Array)]
