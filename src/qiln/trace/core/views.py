"""NumPy's views that no window on a storage can express.

These are `.real` and `.imag`, and a reshape that NumPy makes a view or a copy by the layout. Each
is first traced as a copy, which fuses best. If a write could show the difference, the trace starts
again with `LayoutPlan.exact_views`, and what has no exact form then is left to Python.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qiln import ops
from qiln.ir import TRUE, Operand, Shape, Type, Var, identity_index
from qiln.trace.core.context import current
from qiln.trace.core.layouts import known_order
from qiln.trace.core.scopes import Scope
from qiln.trace.core.storage import LayoutPlan, Layouts, Storage, View
from qiln.trace.core.tracers import Array


def standing_for(storage: Storage, view: View[Array], flag: Operand = TRUE) -> Array:
    """The array of a new storage. In NumPy it would be the view, if the flag is set."""
    storage.overlaps(view.source.storage, flag)
    storage.view, storage.may_be_view = view, True
    return Array(storage)


def complex_part(name: str, source: Array) -> Array:
    """`source.real` or `source.imag`."""
    trace = current()
    value = ops.ufunc(trace, name, source.read())
    if trace.plan[LayoutPlan].exact_views:
        storage: Storage = _Part(name, source, value.type)
    else:
        storage, trace[Layouts].has_copied_views = Storage(value, ordered=False), True
    storage.order = known_order(source)
    part = standing_for(storage, View(source, getattr(np, name)))
    part.read_only = source.read_only
    return part


class Derived(Storage):
    """A storage with no value of its own. Its `load` and `store` go through to another array."""

    def __init__(self, source: Array, type: Type) -> None:
        super().__init__(Var(type), ordered=False)
        self.source = source

    def read(self) -> Operand:
        value = self.load(identity_index(len(self.type.shape)), self.type.shape)
        assert value is not None
        return value

    def mark_stale(self, scope: Scope, writers: Sequence[Storage]) -> None:
        """There is nothing to go stale."""


class _Part(Derived):
    """One half of each element of a complex array."""

    def __init__(self, name: str, source: Array, type: Type) -> None:
        super().__init__(source, type)
        self._name = name

    def load(self, position: Shape, extents: Shape) -> Operand:
        return ops.ufunc(current(), self._name, self.source.window(position, extents).read())

    def store(self, position: Shape, value: Operand) -> bool:
        trace, window = current(), self.source.window(position, value.shape)
        # The IR cannot write half of an element, so the other half is read and written back.
        parts = {name: ops.ufunc(trace, name, window.read()) for name in ("real", "imag")}
        parts[self._name] = value
        window.write(ops.ufunc(trace, "complex", *parts.values()))
        return True
