"""The methods of ufuncs whose operands must be combined in order, and run-time lists as arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.numpy.library.registry import stands_for


@stands_for("reduce in order")
def _reduce(ufunc: Any, array: Any, axis: int, initial: Any) -> Any:
    rows = np.moveaxis(array, axis, 0)
    if initial is not None:
        total = np.full(rows.shape[1:], initial, rows.dtype)[()]
    elif len(rows) == 0:
        raise ValueError(
            f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
        )
    else:
        total, rows = rows[0].copy(), rows[1:]
    for row in rows:
        total = ufunc(total, row)
    return total


@stands_for("accumulate in order")
def _accumulate(ufunc: Any, array: Any, axis: int) -> Any:
    result = array.copy()
    rows = np.moveaxis(result, axis, 0)
    for k in range(1, len(rows)):
        rows[k] = ufunc(rows[k - 1], rows[k])
    return result


@stands_for("at in order")
def _at(ufunc: Any, array: Any, key: Any, *operands: Any) -> None:
    places = np.arange(array.size).reshape(array.shape)[key]
    values = tuple([np.broadcast_to(each, np.shape(places)).flatten() for each in operands])
    for k, place in enumerate(np.ravel(places)):
        index = np.unravel_index(place, array.shape)
        array[index] = ufunc(array[index], *[each[k] for each in values]).astype(array.dtype)


@stands_for("stack a list")
def _stack(items: Any) -> Any:
    if not items:
        raise ValueError("this list is empty, so its array would have another rank. Test for that")
    first = np.array(items[0])
    result = np.empty((len(items), *first.shape), first.dtype)
    for k, item in enumerate(items):
        if np.shape(item) != first.shape:
            raise ValueError("the items of the list have an inhomogeneous shape")
        result[k] = item
    return result


@stands_for("concatenate a list")
def _concatenate(items: Any, axis: Any, rank: int) -> Any:
    if not items:
        raise ValueError("need at least one array to concatenate")

    def rows(item: Any) -> Any:
        item = np.array(item, ndmin=rank)
        return item.flatten() if axis is None else np.moveaxis(item, axis, 0)

    first = rows(items[0])
    result, end = (
        np.empty((sum(len(rows(item)) for item in items), *first.shape[1:]), first.dtype),
        0,
    )
    for item in items:
        part = rows(item)
        if part.shape[1:] != first.shape[1:]:
            raise ValueError(
                "all the input array dimensions except for the concatenation axis must match"
            )
        result[end : end + len(part)] = part
        end += len(part)
    return np.moveaxis(result, 0, axis or 0)
