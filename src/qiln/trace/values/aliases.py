"""Remembers which memory each array in a run-time list shows, since the list holds only a copy.

A storage gets a number at run time, when an array on it is first put in a list. The array's row
then holds that number and its window. If the list is returned, Python makes such an item from the
argument or the result that has the same number. This is traced only under `Plan.numbers_storages`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qiln import ops
from qiln.ir import TRUE, ZERO, Operand, Size, axis, identity_index, linear_offset, size_of, tree
from qiln.trace.core import Array, Order, Scope, Storage, any_of, as_size, copied, current, integer
from qiln.trace.numbers import compare_sizes
from qiln.trace.values.journal import Finals, Journal, Variable
from qiln.trace.values.shared_arrays import INPUTS

_WINDOW, _WHOLE, _READ_ONLY, _TRANSPOSE = range(4)
"""How an item shows its storage. The transpose, a Fortran array, goes by the negated number."""
Owners = dict[Any, np.ndarray]
"""At run time, the caller's array for each number."""


@dataclass
class Listed:
    """What kinds of array have been put in run-time lists."""

    numbers: WeakKeyDictionary[Storage, Variable] = field(default_factory=WeakKeyDictionary)
    """What the lists know each storage by."""
    latest: Variable | None = None
    """The latest number that a storage has been given."""
    repeats: bool = False
    items: bool = False
    """Whether an array that came out of a list has been."""
    windows: bool = False
    """Whether a part of a lasting storage has been."""
    bases: dict[Storage, None] = field(default_factory=dict)
    """The storages from outside all loops and branches of which a part has been."""
    permutations: bool = False
    """Whether all of a storage has been, in another order than C's or Fortran's."""


class AliasPlan:
    numbers_storages = False
    """A result comes out of a run-time list, and may share memory with another array."""


def number_of(storage: Storage | None, scope: Scope | None = None) -> Size:
    """Zero if it has none. With a scope, the number that the scope has left it."""
    if storage is None or (place := current()[Listed].numbers.get(storage)) is None:
        return ZERO
    number = place.value
    if scope is None:
        return as_size(number)
    for inner in current().since(scope):  # A recursion joins its arguments from inside its body.
        number = inner[Journal].get(place, number)
    return as_size(scope[Finals].get(place, number))


def set_number(storage: Storage, number: Size) -> None:
    numbers = current()[Listed].numbers
    if storage not in numbers:
        with current().at(storage.scope):
            numbers[storage] = Variable("number", 0)
    numbers[storage].assign(integer(number))


def _either(flag: Operand, if_true: Size, if_false: Size) -> Size:
    trace = current()
    return size_of(ops.select(trace, flag, ops.size(trace, if_true), ops.size(trace, if_false)))


def row_width(rank: int) -> int:
    """An array's place in its heap and its shape, and then what `remembered` gives."""
    return 1 + rank + (3 + rank) * current().plan[AliasPlan].numbers_storages


def _is_transpose(array: Array) -> bool:
    shape = array.storage.type.shape
    return (
        not array.flattened
        and array.position[::-1] == identity_index(len(shape))
        and array.extents[::-1] == shape
    )


def link_to_heap(array: Array, heap: Storage) -> None:
    """Python's list holds the array itself, so a later write to that must not go unnoticed."""
    trace, storage = current(), array.storage
    is_lasting = storage.scope is not trace.scope or storage.scope is trace.root or storage.links
    trace[Listed].repeats |= storage in heap.links or storage.may_be_item
    trace[Listed].items |= storage.may_be_item
    trace[Listed].windows |= bool(is_lasting) and (array.read_only or not array.is_whole)
    if storage.scope is trace.root and not array.is_whole and not _is_transpose(array):
        trace[Listed].bases[storage] = None
    is_permuted = set(array.position) == set(identity_index(len(array.extents)))
    trace[Listed].permutations |= is_permuted and not array.is_whole and not _is_transpose(array)
    # No number leads from `z.real` to `z`.
    heap.may_be_view |= storage.may_be_view and any(s.origin == INPUTS for s in storage.links)
    heap.overlaps(storage, TRUE)


def give_number(storage: Storage) -> Size:
    """Its number, which is new if it had none. Those that it may be get the same."""
    trace = current()
    if not trace.plan[AliasPlan].numbers_storages or trace.needs_native:
        return ZERO
    if (latest := trace[Listed].latest) is None:
        with trace.at(trace.root):
            latest = trace[Listed].latest = Variable("number", 0)
    fresh, known = as_size(latest.value) + 1, number_of(storage)
    latest.assign(integer(fresh))
    number = _either(compare_sizes("equal", known, 0), fresh, known)
    set_number(storage, number)
    for other in storage.relatives(trace.scope):
        if flags := storage.links[other].same:
            set_number(other, _either(any_of(trace, flags), number, number_of(other)))
    return number


def number_arguments(arguments: Any) -> None:
    """A number that a recursive call gave to its argument would not get back to the caller."""
    for leaf in tree.leaves(arguments) if current().plan[AliasPlan].numbers_storages else ():
        if isinstance(leaf, Array):
            give_number(leaf.storage)


def remembered(array: Array) -> list[Size]:
    """The number of its storage, how it shows that, and its start and steps there."""
    if not current().plan[AliasPlan].numbers_storages:
        return []
    axes = identity_index(len(array.extents))
    steps = [array.offset.coefficient(axis(k)) for k in range(len(axes))]
    start = array.offset - linear_offset(axes, steps)
    form = _READ_ONLY if array.read_only else _WHOLE if array.is_whole else _WINDOW
    form = _TRANSPOSE if form == _WINDOW and _is_transpose(array) else form
    return [give_number(array.storage), Size.of(form), start, *steps]


def recall(item: Array, numbers: Sequence[Size]) -> None:
    """An item that is all of a storage has that storage's number."""
    if numbers:
        number, form = numbers[:2]
        other = _either(compare_sizes("equal", form, _TRANSPOSE), -number, ZERO)
        set_number(item.storage, _either(compare_sizes("equal", form, _WHOLE), number, other))


def first_owners(pairs: Sequence[tuple[int, np.ndarray]]) -> Owners:
    return {number: array for number, array in pairs if number}


def owned(owners: Owners, number: int, array: np.ndarray | None) -> np.ndarray | None:
    """The first array that was given this number. None stands for one that is not published."""
    if array is None:
        return owners.get(number)
    owner = owners.setdefault(number, array) if number else array
    return owner if owner.shape == array.shape else owner.reshape(array.shape)


def items_of(
    owners: Owners, rows: np.ndarray, heap: np.ndarray, order: Order | None, *others: Any
) -> list[np.ndarray]:
    """The arrays of one field. The `others` are results, which are among the owners by now."""
    rank, items = (rows.shape[1] - 4) // 2, []
    for place, *rest in rows.tolist():
        shape, (number, form, start, *steps) = tuple(rest[:rank]), rest[rank:]
        window = number, form, shape, start, *steps
        key = number if form == _WHOLE else -number if form == _TRANSPOSE else window
        if (item := owners.get(key)) is None or item.shape != shape:
            if number in owners and 0 not in shape:
                item = _window(owners[number], shape, start, steps)
            else:
                item = copied(heap[place : place + math.prod(shape)].reshape(shape), order)
            if form == _READ_ONLY:
                item.flags.writeable = False
            if number:
                owners.setdefault(key, item)
        items.append(item)
    return items


def _window(base: np.ndarray, shape: tuple[int, ...], start: int, steps: list[int]) -> np.ndarray:
    """`start` and `steps` count the base's elements in C order, whatever its layout."""
    if base.flags.c_contiguous:  # This is many times quicker.
        width = base.itemsize
        return np.ndarray(shape, base.dtype, base, start * width, [k * width for k in steps])
    first = np.unravel_index(start, base.shape)

    def stride(size: int, step: int) -> int:
        following = np.unravel_index(start + step * (size > 1), base.shape)
        return int(np.dot(np.subtract(following, first), base.strides))

    corner: tuple[Any, ...] = *(slice(k, None) for k in first), ...
    return as_strided(base[corner], shape, list(map(stride, shape, steps)))
