"""Wires that are run-time values, among PennyLane's hashable labels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from qiln.interop.pennylane.core.session import session
from qiln.trace.core import Tracer


class Wire:
    """A run-time wire as a label. Comparing it may unroll a loop or specialise an argument."""

    def __init__(self, value: Tracer) -> None:
        self.value = value

    def __index__(self) -> int:
        return operator.index(self.value)

    def __hash__(self) -> int:
        return hash(operator.index(self)) if session().compares_wires else id(self)

    def __eq__(self, other: object) -> bool:
        if self is other or not session().compares_wires:
            return self is other
        return bool(operator.index(self) == other)

    def __repr__(self) -> str:
        return repr(operator.index(self))


def processed_wires(original: Callable[[Any], Any], wires: Any) -> Any:
    """Takes the place of PennyLane's conversion of any wires to a tuple of labels."""
    if isinstance(wires, Tracer | Wire):
        wires = list(wires) if isinstance(wires, Tracer) and wires.extents else [wires]
    labels = getattr(wires, "labels", wires)
    if not isinstance(labels, list | tuple) or not has_run_time_wires(labels):
        return original(wires)
    # Where PennyLane compares wires it needs their values. Otherwise they stay run-time.
    stand_in = operator.index if session().compares_wires else Wire
    labels = tuple(stand_in(each) if isinstance(each, Tracer) else each for each in labels)
    return labels if has_run_time_wires(labels) else original(labels)


def label_of(wire: Any) -> Any:
    """The wire as a label of a device, which must be known while compiling."""
    return operator.index(wire) if isinstance(wire, Wire) else wire


def has_run_time_wires(labels: Any) -> bool:
    return any(isinstance(each, Tracer | Wire) for each in labels)


def wires_of(holder: Any, name: str = "wires") -> list[Any]:
    """An operator's or a measurement's wires, as qiln takes them."""
    with session().control(True, compares_wires=False):
        labels = list(getattr(holder, name))
    return [each.value if isinstance(each, Wire) else each for each in labels]
