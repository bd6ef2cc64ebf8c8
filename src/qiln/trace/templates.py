"""What the items of a run-time list look like. The trace's plan keeps a template for each *site*,
which is one making of a list, and widens it until it covers all that the list is given.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from qiln.ir import CompileError, DType, tree
from qiln.ir.objects import named
from qiln.trace.context import Retrace, current
from qiln.trace.tracers import Array, dtype_of, is_number, is_weak


@named("field")
class Field:
    """One leaf of the items. An array's `shape` has None where the sizes vary."""

    def __init__(self, dtype: DType, weak: bool, shape: tuple[int | None, ...] | None) -> None:
        self.dtype, self.weak, self.shape = dtype, weak, shape

    def spelling(self) -> tuple[Any, ...]:
        return self.dtype, self.weak, self.shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and vars(self) == vars(other)


def template_of(item: Any) -> Any:
    """The item with a `Field` for each leaf. None if no run-time list can hold it."""
    if is_number(item):
        return Field(dtype_of(item), is_weak(item), None)
    births = current().births
    if (
        type(item) is list
        and births.get(id(item), (None, current().scope))[1] is not current().scope
    ):
        return None  # An earlier line of the loop may change it in the next iteration.
    if isinstance(item, Array) and item.extents:
        return Field(item.dtype, False, tuple(size.constant for size in item.extents))
    if (isinstance(item, tuple) or type(item) is list) and item:
        parts = list(map(template_of, item))
        return None if None in parts else tree.assemble(type(item), (), parts)
    return None


def joined(a: Any, b: Any) -> Any:
    """The template that covers both, or None."""
    if isinstance(a, Field) and isinstance(b, Field) and len(a.shape or ()) == len(b.shape or ()):
        shape = a.shape and tuple(
            m if m == n else None for m, n in zip(a.shape, b.shape or (), strict=True)
        )
        return Field(np.result_type(a.dtype, b.dtype), a.weak and b.weak, shape)
    if isinstance(a, tuple | list) and type(a) is type(b) and len(a) == len(b):
        parts = list(map(joined, a, b))
        return None if None in parts else tree.assemble(type(a), (), parts)
    return None


def items_from(template: Any, columns: Sequence[Sequence[Any]]) -> Iterable[Any]:
    """At run time, a list's items from the values of each field."""
    if not isinstance(template, tuple | list):
        return columns[0] if columns else ()
    rows = map(iter, zip(*columns, strict=True))
    return (tree.map_leaves(lambda _, row=row: next(row), template) for row in rows)  # type: ignore[misc]


class Derived(NamedTuple):
    """The site of a copy or a slice. It may come to hold more than its source does."""

    source: Hashable
    site: Hashable


def give_up(site: Hashable, reason: str) -> NoReturn:
    trace = current()
    while isinstance(site, Derived):
        site = site.source
    trace.plan.rigid[site] = CompileError(reason, trace.location)
    trace.plan.growing.pop(site, None)
    raise Retrace


def cover(site: Hashable, templates: Sequence[Any]) -> bool:
    """Widen what the site's lists can hold. Tells whether that changed it."""
    growing = current().plan.growing
    before = wide = growing.get(site)
    for template in templates:
        if (wide := template if wide is None else joined(wide, template)) is None:
            give_up(
                site,
                "a list that changes at run time must hold numbers, arrays or tuples of them, "
                "all of one structure and rank",
            )
    growing[site] = wide
    return bool(wide != before)
