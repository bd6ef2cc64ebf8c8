"""Joins arrays of one dtype and rank.

An array is a window on a storage, and the two are joined separately. If all paths show the same
storage, as `x[1:]` and `x[:-1]` do, only the window's sizes become carries, and the result is still
a view of `x`. Otherwise the storage is a carry too. `None` stands for the array on a path where
nothing reads it.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any

from qiln import ops
from qiln.ir import OBJECT, Operand, Shape, Size, Type, identity_index, product
from qiln.trace.control.carry_table import Build, Carry, CarryTable, resolved, signature_of
from qiln.trace.core import Array, LayoutPlan, Layouts, Storage, current
from qiln.trace.values import SharedArray, position_from, structure, window_numbers

_Parts = list[Size | Carry]


class _Form(Enum):
    """How one storage stands for those of several arrays."""

    AS_THEY_ARE = 0
    FLATTENED = 1
    """The storages differ in rank, so each is seen as one vector."""
    COPIED = 2
    """It holds only the elements that the arrays show. This is cheaper, so it is tried first."""


def _form(arrays: Sequence[Array]) -> _Form:
    if len({(a.flattened, len(a.storage.type.shape)) for a in arrays}) == 1:
        return _Form.AS_THEY_ARE
    trace, can_flatten = current(), all(a.storage.type.shape for a in arrays)
    if can_flatten and trace.plan[LayoutPlan].exact_views:
        return _Form.FLATTENED
    trace[Layouts].has_copied_views |= can_flatten
    return _Form.COPIED


def _layout(array: Array, form: _Form) -> tuple[Shape, Shape]:
    """The storage's shape in this form, and the array's index into it."""
    if form is _Form.COPIED:
        return array.extents, identity_index(len(array.extents))
    if form is _Form.FLATTENED:
        return (product(array.storage.type.shape),), (array.offset,)
    return array.storage.type.shape, array.position


def _numbers(array: Array | None, form: _Form) -> Shape:
    if array is None:
        return ()
    shape, position = _layout(array, form)
    return *shape, *array.extents, *window_numbers(position, len(array.extents))


def _join_sizes(
    join: CarryTable, arrays: Sequence[Array | None], prior: Any, form: _Form, is_shared: bool
) -> tuple[_Parts, _Parts, _Parts]:
    """The storage's shape, the array's shape, and the window's starts and steps."""
    first = next(array for array in arrays if array is not None)
    rows, priors = [_numbers(array, form) for array in arrays], _numbers(prior, form)
    width, split, rank = max(map(len, rows)), len(_layout(first, form)[0]), len(first.extents)
    parts = []
    for k in range(width):
        is_extent = k < split + rank
        # A path without the array yields a dummy of this shape, unless only a reference is joined.
        join_size = join.extent if is_extent and not is_shared else join.size
        sizes = [row[k] if row else None for row in rows]
        parts.append(part := join_size(sizes, priors[k] if len(priors) == width else None))
        if is_extent and isinstance(part, Carry):
            part.is_extent = True
    return parts[:split], parts[split : split + rank], parts[split + rank :]


def _array(like: Array, storage: Storage, extents: _Parts, index: _Parts, *options: bool) -> Array:
    window = position_from(resolved(index), len(extents)), resolved(extents)
    array = type(like)(storage, window, *options)
    array.is_merged = True
    return array


def join_arrays(join: CarryTable, name: str, arrays: Sequence[Array | None], prior: Any) -> Build:
    live = [array for array in arrays if array is not None]
    first = live[0]
    prior = prior if structure(prior) == structure(first) else None
    was_held = prior is not None and join.memo is not None and prior.storage.carried_by is join.memo
    samples = [*live, prior] if was_held else live
    form, read_only = _form(samples), any(array.read_only for array in samples)
    flattened = form is _Form.FLATTENED or (form is _Form.AS_THEY_ARE and first.flattened)
    shape, extents, index = _join_sizes(join, arrays, prior, form, is_shared=False)

    joined, source = None, first.storage
    is_one = join.outer.within(source.scope) and all(array.storage is source for array in live)
    if was_held or not is_one or form is not _Form.AS_THEY_ARE:
        copied = [form is _Form.COPIED and a is not None and not a.is_whole for a in arrays]
        before = prior.storage if was_held else None
        joined = join.storage(name, arrays, copied, first.dtype, shape, before)
    label = f"#{joined.carry.number}" if joined else source.serial
    sizes = signature_of(shape + extents + index)
    join.signature.append((type(first), first.dtype, flattened, read_only, label, sizes))
    return lambda: _array(
        first, joined.storage if joined else source, extents, index, flattened, read_only
    )


def shared_form(array: Array) -> Hashable:
    """Equal for the shared arrays that `join_shared_arrays` can join."""
    return array.dtype, len(array.extents), array.flattened, len(array.storage.type.shape)


def join_shared_arrays(
    join: CarryTable, name: str, arrays: Sequence[Array | None], prior: Array | None
) -> Build:
    """Their elements are in ndarrays that Python can see, so the carry is a reference to one."""
    samples = [array for array in (*arrays, prior) if array is not None]
    first = samples[0]
    shape, extents, index = _join_sizes(join, arrays, prior, _Form.AS_THEY_ARE, is_shared=True)
    backings = [None if array is None else array.storage.shared for array in arrays]

    def emit(path: int) -> Operand:
        backing = backings[path]
        return ops.empty(join.trace, OBJECT, ()) if backing is None else backing.operand

    carry = join.carry(object(), Carry(name, OBJECT, emit))
    strided = any(array.storage.shared.strided for array in samples if array.storage.shared)
    read_only, sizes = any(a.read_only for a in samples), signature_of(shape + extents + index)
    join.signature.append(
        (SharedArray, shared_form(first), strided, read_only, carry.number, sizes)
    )

    def build() -> Array:
        storage = Storage.of(SharedArray(carry.var, Type(first.dtype, resolved(shape)), strided))
        return _array(first, storage, extents, index, first.flattened, read_only)

    return build
