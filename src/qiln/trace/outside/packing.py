"""Reads `layers[i].weights` for a run-time `i` without a branch over the layers.

The arrays that many outside objects hold under one name are copied into one buffer on each call,
with a table of their starts and shapes. That is valid only while nothing writes to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from qiln import ops
from qiln.ir import Action, Size, size_of
from qiln.trace.core import Array, Source, Storage, current
from qiln.trace.outside.members import Outside
from qiln.trace.values import DEAD, ListPlan, give_up, packed_index, without_dead

_WORTH_PACKING = 4


class Pack:
    """The arrays named `name` of these owners. Calling it packs them, as a step of each call."""

    def __init__(self, owners: Sequence[Any], name: str) -> None:
        self.owners, self.name = owners, name
        self.key = name, *map(id, owners)

    def arrays(self) -> list[Any]:
        return [getattr(owner, "__dict__", {}).get(self.name) for owner in self.owners]

    def form(self) -> tuple[Any, ...] | None:
        """The dtype that all share and which of their axes have size 1, or None if they differ."""
        forms = {
            (a.dtype, *(n == 1 for n in a.shape)) if type(a) is np.ndarray and a.size else None
            for a in self.arrays()
        }
        return forms.pop() if len(forms) == 1 else None

    def __call__(self, _: Any) -> tuple[Any, ...] | None:
        if (form := self.form()) is None:
            return None
        arrays = self.arrays()
        starts = np.cumsum([0, *(array.size for array in arrays)])
        table = np.array([(start, *a.shape) for start, a in zip(starts, arrays, strict=False)])
        return np.concatenate(arrays, axis=None), table, repr(form)

    def touches(self, array: np.ndarray) -> bool:
        return any(np.may_share_memory(array, member) for member in self.arrays())

    def give_up(self) -> NoReturn:
        """Starts the trace again without this pack."""
        give_up(self.key, f"the arrays named {self.name} are written")

    def protect(self, written: Sequence[Source]) -> None:
        """Makes sure that the function writes to none of the arrays, by any name."""
        outside = current()[Outside]
        replaced = any((id(owner), self.name) in outside.written for owner in self.owners)
        if replaced or any(self.touches(source.value) for source in written):
            self.give_up()
        for source in written:
            outside.guard(source, self.touches)


def packed_attribute(index: Size, items: Sequence[Any], name: str) -> Array | None:
    """`items[index].name` as a view of the pack, or None if these arrays cannot be packed."""
    trace, outside = current(), current()[Outside]
    live = without_dead(items)
    pack = Pack([live[0] if item is DEAD else item for item in items], name)
    is_computed = any(hasattr(type(item), "__getattr__") for item in live)
    is_stored = len(live) >= _WORTH_PACKING and not is_computed
    form = pack.form() if is_stored and all(map(outside.holds, live)) else None
    if form is None or not form[1:] or pack.key in trace.plan[ListPlan].compile_time:
        return None
    if pack.key not in outside.packs:
        for owner in live:
            outside.step(Action.IS, outside.sources[id(owner)], owner)
        source = outside.fetch(Action.CALL, outside.source_of(pack, name), pack, f"all_{name}")
        outside.packs[pack.key] = pack, *outside.admit(source)[:2]
    _, data, table = outside.packs[pack.key]
    start, *sizes = (
        size_of(ops.view(trace, table.read(), (index, Size.of(k)))) for k in range(len(form))
    )
    shape = tuple(Size.of(1) if unit else size for size, unit in zip(sizes, form[1:], strict=True))
    for size in shape:
        trace.facts.assume_extent(size)
    elements = ops.view(trace, data.read(), packed_index(start, shape), shape)
    array = Array(Storage(elements, ordered=False))
    array.storage.sealed = pack.give_up
    return array
