"""`pennylane.specs` of a compiled QNode: the gates that its call applies, after all passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pennylane as qml

from qiln.api.jit import Compiled
from qiln.inspection import Watched, specs_of, watching
from qiln.interop.pennylane.core import internals
from qiln.ops import FinalMeasurement, finals, letters_of

_NAMES = {"MidMeasure": "MidMeasureMP"}
"""The operations that PennyLane counts under another name."""


def on_jit(function: Any) -> None:
    """Called as `jit` wraps an object of PennyLane's."""
    if isinstance(function, qml.QNode):
        internals.extend_specs(_specs)


def _specs(plain: Any, qnode: Any, level: Any = None, compute_depth: bool | None = None) -> Any:
    if not isinstance(qnode, Compiled):
        return plain(qnode, level, compute_depth)
    inner = qnode.user_function
    if level not in (None, "device") or not isinstance(inner, qml.QNode):
        return plain(inner, level, compute_depth)  # The earlier levels are PennyLane's tapes.
    watched: Callable[..., list[Watched]] = watching(qnode)

    def count(*args: Any, **kwargs: Any) -> Any:
        found = [_resources(each, compute_depth is not False) for each in watched(*args, **kwargs)]
        wires = inner.device.wires
        return qml.resource.CircuitSpecs(
            device_name=inner.device.name,
            num_device_wires=None if wires is None else len(wires),
            shots=inner.shots,
            level="device",
            resources=found[0] if len(found) == 1 else found,
        )

    return count


def _resources(circuit: Watched, has_depth: bool) -> Any:
    found = specs_of([circuit])
    names = (f"{each.kind}({_subject(each, found.num_wires)})" for each in circuit.finals)
    return qml.resource.SpecsResources(
        gate_types={_NAMES.get(name, name): n for name, n in found.gate_counts.items()},
        gate_sizes=found.gate_sizes,
        measurements=dict(Counter(names)),
        num_allocs=found.num_wires,
        depth=found.depth if has_depth else None,
    )


def _subject(measurement: FinalMeasurement, num_wires: int) -> str:
    """What it measures, in PennyLane's words."""
    match measurement.subject:
        case finals.OfWires(wires):
            return "all wires" if len(wires) == num_wires else f"{len(wires)} wires"
        case finals.OfPaulis(_, flips, signs) if len(flips) != 1:
            used = int(np.bitwise_or.reduce(flips | signs)).bit_count()
            return f"Sum(num_wires={used}, num_terms={len(flips)})"
        case finals.OfPaulis(_, flips, signs):
            letters = list(letters_of(int(flips[0]), int(signs[0])).values())
            if len(letters) > 1:
                return f"Prod(num_wires={len(letters)}, num_terms={len(letters)})"
            return f"Pauli{letters[0]}" if letters else "Identity"
        case finals.OfMatrix():
            return "Hermitian"
        case finals.OfProjector():
            return "Projector"
    return "mcm"
