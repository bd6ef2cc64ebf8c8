"""Keeps track of which memory each array in a run-time list shows, since the list holds a copy.

In Python, `out.append(x[i])` stores a view, and a caller who gets `out` can write to `x` through
it. To preserve that, a storage gets an *alias number* at run time, when an array on it is first put
in a list. The array's row holds that number and its window. If the list is returned, `items_of`
makes the item from the argument or the result that has the same number.

This costs time, so it is traced only once an attempt has set `AliasPlan.numbers_storages`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qiln.ir import TRUE, ZERO, Size, identity_index
from qiln.trace.core import Array, Order, Scope, Storage, any_of, as_size, copied, current, integer
from qiln.trace.numbers import compare_sizes, select_size
from qiln.trace.values.journal import Finals, Journal, Variable
from qiln.trace.values.shared_arrays import INPUTS
from qiln.trace.values.unions import arrays_in
from qiln.trace.values.window_sizes import window_numbers

_WINDOW, _WHOLE, _READ_ONLY, _TRANSPOSE = range(4)
"""How an item shows its storage. A storage's transpose is known by the negated number."""
Owners = dict[Any, np.ndarray]
"""At run time, the caller's array for each number."""


class Listed:
    """What has been put in run-time lists so far. `Results` decides from it if aliases can show."""

    def __init__(self) -> None:
        self.numbers: WeakKeyDictionary[Storage, Variable] = WeakKeyDictionary()
        """The alias number of each storage that has one."""
        self.latest = Variable("number", 0, current().root)
        """The highest number given out."""
        self.repeats = False
        """Whether one storage may have been listed twice."""
        self.items = False
        """Whether an array was listed that came out of a list."""
        self.windows = False
        """Whether a part or a read-only view was listed of a storage that others can reach."""
        self.permutations = False
        """Whether a whole storage was listed with its axes in neither C nor Fortran order."""
        self.bases: dict[Storage, None] = {}
        """The storages from outside all loops and branches of which a part was listed."""


class AliasPlan:
    numbers_storages = False
    """A result comes out of a run-time list, and may share memory with another array."""


def number_of(storage: Storage | None, scope: Scope | None = None) -> Size:
    """A storage's alias number, or zero if it has none. With a scope, the one at its end."""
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
        numbers[storage] = Variable("number", 0, storage.scope)
    numbers[storage].assign(integer(number))


def row_width(rank: int) -> int:
    """A row has an array's start in its heap, its shape, and then any `alias_numbers`."""
    return 4 + 2 * rank if current().plan[AliasPlan].numbers_storages else 1 + rank


def _is_transpose(array: Array) -> bool:
    shape = array.storage.type.shape
    is_reversed = array.position[::-1] == identity_index(len(shape))
    return is_reversed and array.extents[::-1] == shape and not array.flattened


def link_to_heap(array: Array, heap: Storage) -> None:
    """Notes that a list now holds a copy of the array, where Python's would hold the array.

    The two are linked as overlapping, so that a later write to the array is noticed.
    """
    trace, storage, listed = current(), array.storage, current()[Listed]
    is_lasting = storage.scope is not trace.scope or storage.scope is trace.root or storage.links
    is_part = not array.is_whole and not _is_transpose(array)
    listed.repeats |= storage in heap.links or storage.may_be_item
    listed.items |= storage.may_be_item
    listed.windows |= bool(is_lasting) and (array.read_only or not array.is_whole)
    listed.permutations |= is_part and set(array.position) == set(
        identity_index(len(array.extents))
    )
    if is_part and storage.scope is trace.root:
        listed.bases[storage] = None
    # Alias numbers cannot say that an item is `z.real` for an input `z`.
    heap.may_be_view |= storage.may_be_view and any(s.origin == INPUTS for s in storage.links)
    heap.overlaps(storage, TRUE)


def give_number(storage: Storage) -> Size:
    """The storage's alias number, which is new if it had none. Its aliases get the same."""
    trace = current()
    if not trace.plan[AliasPlan].numbers_storages or trace.needs_native:
        return ZERO
    latest = trace[Listed].latest
    # Whether it has a number already may depend on the path, so that is decided at run time.
    fresh, known = as_size(latest.value) + 1, number_of(storage)
    latest.assign(integer(fresh))
    number = select_size(compare_sizes("equal", known, 0), fresh, known)
    set_number(storage, number)
    for other in storage.relatives(trace.scope):
        if flags := storage.links[other].same:
            set_number(other, select_size(any_of(trace, flags), number, number_of(other)))
    return number


def number_arguments(arguments: Any) -> None:
    """Numbers a recursive call's arguments beforehand, since the callee cannot pass that back."""
    if current().plan[AliasPlan].numbers_storages:
        for array in arrays_in(arguments):
            give_number(array.storage)


def alias_numbers(array: Array) -> list[Size]:
    """For an array's row: its storage's number, how it shows that, and its start and steps."""
    if not current().plan[AliasPlan].numbers_storages:
        return []
    form = _READ_ONLY if array.read_only else _WHOLE if array.is_whole else _WINDOW
    if form == _WINDOW and _is_transpose(array):
        form = _TRANSPOSE
    window = window_numbers((array.offset,), len(array.extents))
    return [give_number(array.storage), Size.of(form), *window]


def restore_number(item: Array, numbers: Sequence[Size]) -> None:
    """Gives an item that is read from a list the number of its storage, if it is all of that."""
    if numbers:
        number, form = numbers[:2]
        other = select_size(compare_sizes("equal", form, _TRANSPOSE), -number, ZERO)
        set_number(item.storage, select_size(compare_sizes("equal", form, _WHOLE), number, other))


def first_owners(pairs: Sequence[tuple[int, np.ndarray]]) -> Owners:
    return {number: array for number, array in pairs if number}


def owned(owners: Owners, number: int, array: np.ndarray | None) -> np.ndarray | None:
    """At run time, the first array that was given this number. None stands for an unbuilt one."""
    if array is None:
        return owners.get(number)
    owner = owners.setdefault(number, array) if number else array
    return owner if owner.shape == array.shape else owner.reshape(array.shape)


def unpacked(heap: np.ndarray, start: int, shape: Sequence[int], order: Order | None) -> Any:
    """At run time, a copy of one array from a list's heap."""
    return copied(heap[start : start + math.prod(shape)].reshape(shape), order)


def items_of(
    owners: Owners, rows: np.ndarray, heap: np.ndarray, order: Order | None, *others: Any
) -> list[np.ndarray]:
    """At run time, the arrays of one field of a list, as views of their owners if any.

    The `others` are results. They are arguments only so that they are in `owners` by now.
    """
    # This inverts `row_width`.
    rank, items = (rows.shape[1] - 4) // 2, []
    for place, *rest in rows.tolist():
        shape, (number, form, start, *steps) = tuple(rest[:rank]), rest[rank:]
        window = number, form, shape, start, *steps
        # Equal windows on one storage give one and the same object.
        key = number if form == _WHOLE else -number if form == _TRANSPOSE else window
        if (item := owners.get(key)) is None or item.shape != shape:
            if number in owners and 0 not in shape:
                item = _window(owners[number], shape, start, steps)
            else:
                item = unpacked(heap, place, shape, order)
            if form == _READ_ONLY:
                item.flags.writeable = False
            if number:
                owners.setdefault(key, item)
        items.append(item)
    return items


def _window(base: np.ndarray, shape: tuple[int, ...], start: int, steps: list[int]) -> np.ndarray:
    """A view of the base. `start` and `steps` count elements in C order, in any layout."""
    if base.flags.c_contiguous:  # This is many times quicker.
        width = base.itemsize
        return np.ndarray(shape, base.dtype, base, start * width, [k * width for k in steps])
    first = np.unravel_index(start, base.shape)

    def stride(size: int, step: int) -> int:
        following = np.unravel_index(start + step * (size > 1), base.shape)
        return int(np.dot(np.subtract(following, first), base.strides))

    corner: tuple[Any, ...] = *(slice(k, None) for k in first), ...
    return as_strided(base[corner], shape, list(map(stride, shape, steps)))
