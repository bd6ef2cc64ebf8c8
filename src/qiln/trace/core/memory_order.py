"""The shortcuts that a trace takes with views and layouts, and how it takes them back.

It first holds each new array in C order, and copies where a view has no cheap form. If the program
turns out to show the difference, the trace starts again with a `LayoutPlan` that forbids this.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from qiln.ir import DType
from qiln.trace.core.context import current
from qiln.trace.core.plan import Retrace


@dataclass
class LayoutPlan:
    exact_views: bool = False
    """A view must not be a mere copy: `.real`, a reshape, or a row that is joined with a vector."""
    lays_out: bool = False
    """New arrays have NumPy's order in memory, even where that is not C order."""


@dataclass
class Layouts:
    """The shortcuts that this attempt has taken."""

    has_copied_views: bool = False
    has_deferred_layouts: bool = False
    swapped: set[DType] = field(default_factory=set)
    """The native dtypes of the byte-swapped inputs that Python could take instead."""
    is_in_numpy: bool = False
    """With such inputs, whether the implementation of a NumPy function is running."""


def needs_exact_views() -> None:
    """Call this where a copy would behave unlike a view. It retraces if any view is a copy."""
    needs_layouts()
    if current()[Layouts].has_copied_views:
        current().plan[LayoutPlan].exact_views = True
        raise Retrace


def needs_layouts() -> None:
    """Call this where the order in memory would show. It retraces if any order was put off."""
    if current()[Layouts].has_deferred_layouts:
        current().plan[LayoutPlan].lays_out = True
        raise Retrace
