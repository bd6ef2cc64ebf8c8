"""Arrays that grow together along their first axis, as loops and branches carry them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qiln.ir import INDEX, INT64, Builder, Const, Operand, Shape, Size, Type, Var, size_of
from qiln.ops.array.constructors import empty, size
from qiln.ops.array.data_movement import Resize
from qiln.ops.array.elementwise import select, ufunc
from qiln.ops.array.indexing import update

_ZERO = Const(0, INT64)


class Growing(NamedTuple):
    """Each array has `capacity` rows, of which the first `used` are filled."""

    used: Operand
    capacity: Operand
    arrays: tuple[Operand, ...]

    @staticmethod
    def start(builder: Builder, rows: Sequence[Type], capacity: Operand = _ZERO) -> Growing:
        arrays = (empty(builder, dtype, (size_of(capacity), *shape)) for dtype, shape in rows)
        return Growing(_ZERO, capacity, tuple(arrays))

    @property
    def values(self) -> list[Operand]:
        return [self.used, self.capacity, *self.arrays]

    def _types(self, capacity: Operand) -> list[Type]:
        return [Type(a.dtype, (size_of(capacity), *a.shape[1:])) for a in self.arrays]

    def renewed(self) -> tuple[Growing, list[Var]]:
        """A copy with fresh variables, and those variables, for use as parameters or results."""
        used, capacity = Var(INDEX, "used"), Var(INDEX, "capacity")
        arrays = [Var(type, "saved") for type in self._types(capacity)]
        return Growing(used, capacity, tuple(arrays)), [used, capacity, *arrays]

    def extended(self, builder: Builder, amount: Size, spare: int = 0) -> Growing:
        """A copy with `amount` more rows in use. A capacity that is too small at least doubles.

        It then gets `spare` rows more.
        """
        needed = size(builder, size_of(self.used) + amount)
        if self.capacity == _ZERO:
            # Nothing has been stored yet, so allocate exactly what is needed.
            rows = [Type(array.dtype, array.shape[1:]) for array in self.arrays]
            return Growing.start(builder, rows, needed)._replace(used=needed)
        room = (size_of(self.capacity) - size_of(needed)).constant
        if room is not None and room >= 0:
            return self._replace(used=needed)
        doubled = size(builder, 2 * size_of(self.capacity) + spare)
        doubled = ufunc(builder, "maximum", needed, doubled)
        is_full = ufunc(builder, "greater", needed, self.capacity)
        capacity = select(builder, is_full, doubled, self.capacity)
        # The resize is unconditional. It does no copying while the buffer has room.
        pairs = zip(self.arrays, self._types(capacity), strict=True)
        return Growing(needed, capacity, tuple(builder.emit(Resize(), [a], t) for a, t in pairs))

    def written(self, builder: Builder, number: int, index: Shape, value: Operand) -> Growing:
        arrays = list(self.arrays)
        arrays[number] = update(builder, arrays[number], index, value)
        return self._replace(arrays=tuple(arrays))


def reserve(builder: Builder, array: Operand, rows: Size) -> Operand:
    """The array with room for at least so many rows. All of its length counts as capacity."""
    store = Growing(_ZERO, size(builder, array.shape[0]), (array,))
    # The spare rows save a short list its first few moves. They also keep the capacity off the
    # powers of two, at which all the lists of a batch would compete for the same cache sets.
    return store.extended(builder, rows, spare=8).arrays[0]
