"""qiln's circuit passes, as transforms in the pipeline of one of PennyLane's QNodes.

Each is PennyLane's own tape transform for the same job, under a pass name of qiln's. So the QNode
still runs and draws without a compiler. Compiled, the passes at the end of its pipeline need no
tape, and work inside loops and branches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pennylane as qml

from qiln.api.pickling import makes, record
from qiln.trace.calls import call
from qiln.trace.core import active
from qiln.trace.values import born

_PREFIX = "qiln."
_TRANSFORMS = {
    "cancel-inverses": qml.transforms.cancel_inverses,
    "merge-rotations": qml.transforms.merge_rotations,
    "combine-global-phases": qml.transforms.combine_global_phases,
    "decompose": qml.transforms.decompose,
}


class _Pass(qml.transforms.core.Transform):  # type: ignore[misc]
    """PennyLane's own transforms hold closures, and cannot be pickled. This one is its name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return record("pennylane pass", self.pass_name.removeprefix(_PREFIX))


@makes("pennylane pass")
def _transform(name: str) -> Any:
    return _Pass(_TRANSFORMS[name].tape_transform, pass_name=_PREFIX + name)


def with_pass(qnode: Any, name: str, gates: Sequence[str]) -> Any:
    """A copy of the QNode with one more pass. None if it is no QNode."""
    if not isinstance(qnode, qml.QNode):
        return None
    transform = _transform(name)
    options = {"gate_set": tuple(gates)} if name == "decompose" else {}
    if active.get() is None:
        return transform(qnode, **options)
    return call(born(transform), [qnode], options)


def _as_pass(transform: Any) -> tuple[str, ...] | None:
    name = transform.pass_name or ""
    if name.startswith(_PREFIX):
        return name.removeprefix(_PREFIX), *transform.kwargs.get("gate_set", ())
    # Catalyst's passes are transforms that have only a name.
    is_bare = transform.tape_transform is None and not (transform.args or transform.kwargs)
    return (name,) if is_bare and name in _TRANSFORMS and name != "decompose" else None


def split_pipeline(pipeline: Any) -> tuple[list[Any], tuple[tuple[str, ...], ...]]:
    """The transforms that need a tape, and the passes of qiln's that follow them."""
    transforms, passes = list(pipeline), list[tuple[str, ...]]()
    while transforms and (found := _as_pass(transforms[-1])):
        passes.insert(0, found)
        transforms.pop()
    return transforms, tuple(passes)
