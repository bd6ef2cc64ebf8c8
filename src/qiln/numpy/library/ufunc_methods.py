"""The methods of ufuncs whose operands must be combined in order."""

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
    # Indexing an array of flat positions tells which elements the key selects, and in what order.
    places = np.arange(array.size).reshape(array.shape)[key]
    values = tuple([np.broadcast_to(each, np.shape(places)).flatten() for each in operands])
    for k, place in enumerate(np.ravel(places)):
        index = np.unravel_index(place, array.shape)
        array[index] = ufunc(array[index], *[each[k] for each in values]).astype(array.dtype)
