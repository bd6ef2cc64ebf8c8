"""The memory order of the results of composite functions.

qiln composes these functions from other steps than NumPy takes, which could leave the result in
another order. So each has a rule that gives NumPy's order, and the result is copied into that order
if it differs.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import FALSE, TRUE, tree
from qiln.numpy import library  # noqa: F401  # Its functions must be registered first.
from qiln.numpy.functions import is_contiguous, transpose
from qiln.trace import core
from qiln.trace.core import Array, Tracer, current, implements, native_form
from qiln.trace.values import RunTimeList

_Rule = Callable[..., core.Order | None]
"""Gets NumPy's function, qiln's result, and the arguments. None means unknown until run time."""


def _c_order(function: Any, result: Array, *args: Any, **kwargs: Any) -> core.Order:
    return tuple(range(len(result.extents)))


def _fortran_if_operand_is(
    function: Any, result: Array, *args: Any, **kwargs: Any
) -> core.Order | None:
    array, in_c = next(iter([*args, *kwargs.values()])), _c_order(function, result)
    if core.is_c_ordered(array):
        return in_c
    if core.known_order(array) not in (None, in_c[::-1]):
        return in_c
    flag = is_contiguous(transpose(array))
    if flag is None:
        core.needs_layouts()
    return in_c[::-1] if flag == TRUE else in_c if flag == FALSE else None


def _delete(
    function: Any, result: Array, arr: Any, obj: Any, axis: Any = None
) -> core.Order | None:
    is_one_run = (
        isinstance(obj, slice) or core.is_number(obj) or (type(obj) is list and len(obj) == 1)
    )
    return _fortran_if_operand_is(function, result, arr) if is_one_run else core.known_order(result)


def _product(function: Any, result: Array, *args: Any, **kwargs: Any) -> core.Order | None:
    """With a scalar it is a plain multiplication, unless BLAS does it."""
    has_scalar = any(
        core.is_number(x) or (isinstance(x, Array) and not x.extents) for x in args[:2]
    )
    is_blas = result.dtype.kind in "fc" and len(result.extents) == 2
    return core.known_order(result) if has_scalar and not is_blas else _c_order(function, result)


def _round(function: Any, result: Array, a: Any, decimals: Any = 0) -> core.Order | None:
    # NumPy takes another path where it multiplies by a power of ten first.
    is_scaled = int(decimals) != 0 if result.dtype.kind == "f" else int(decimals) < 0
    is_scaled &= result.dtype.kind != "c"
    return (_fortran_if_operand_is if is_scaled else _unless_all_c)(function, result, a, decimals)


def _on_samples(function: Any, result: Array, *args: Any, **kwargs: Any) -> core.Order | None:
    """The order that NumPy gives for small sample arrays. If it rejects them, nothing changes."""
    arrays = [leaf for leaf in tree.leaves((args, kwargs)) if isinstance(leaf, Array)]

    def call(*samples: np.ndarray) -> Any:
        rest = iter(samples)

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Array):
                return next(rest)
            if isinstance(leaf, Tracer):
                return leaf.python_type(2 if leaf.dtype.kind in "iu" else 1)
            return leaf

        given, options = tree.map_leaves(stand_in, (args, kwargs))
        return function(*given, **options)

    is_sampled = not any(isinstance(leaf, RunTimeList) for leaf in tree.leaves((args, kwargs)))
    with suppress(ValueError, IndexError, TypeError), warnings.catch_warnings(action="ignore"):
        if is_sampled and len((order := core.chosen_order(call, *arrays)) or ()) == len(
            result.extents
        ):
            return order
    return core.known_order(result)


def _unless_all_c(function: Any, result: Array, *args: Any, **kwargs: Any) -> core.Order | None:
    is_usual = all(map(core.is_c_ordered, tree.leaves((args, kwargs))))
    return (_c_order if is_usual else _on_samples)(function, result, *args, **kwargs)


def _concatenated_list(function: Any, result: Array, items: Any, *_: Any) -> core.Order | None:
    order = next((field.order for field in items.fields if field.shape), ())
    return (
        order if order is None or len(order) == len(result.extents) else _c_order(function, result)
    )


def _stacked_list(
    function: Any, result: Array, items: Any, axis: Any = 0, **_: Any
) -> core.Order | None:
    if not isinstance(items, RunTimeList) or len(items.fields) != 1 or not items.fields[0].order:
        return core.known_order(result)
    place = int(axis) % len(result.extents)
    item = np.empty((2,) * (len(result.extents) - 1)).transpose(np.argsort(items.fields[0].order))
    return core.order_of(np.stack([item, item], place))


def _in_order(function: Any, rule: _Rule, implementation: Any, /, *args: Any, **kwargs: Any) -> Any:
    serial, result = core.next_serial(), core.call_checked(implementation, args, kwargs)
    if not isinstance(result, Array) or len(result.extents) < 2:
        return result
    if any(storage.serial < serial for storage in (result.storage, *result.storage.links)):
        return result  # It is `out`, or a view.
    order = rule(function, result, *args, **kwargs)
    if order == core.known_order(result):
        return result
    copy = core.laid_out(ops.copy(current(), result.read()), order)
    copy.read_only = result.read_only
    return copy


_RULES: dict[_Rule, tuple[Any, ...]] = {
    _c_order: (np.choose, np.compress, np.repeat, np.select, np.take, np.tensordot),
    _fortran_if_operand_is: (np.imag, np.insert, np.pad),
    _round: (np.round, np.around),
    _delete: (np.delete,),
    _product: (np.dot, np.inner),
    _on_samples: (np.argwhere, np.einsum, np.nanpercentile, np.nanquantile),
    _unless_all_c: (
        *(np.matmul, np.matvec, np.vecdot, np.vecmat, np.linalg.vecdot),
        *(np.average, np.median, np.nanmedian, np.polyval, np.sort, np.tile),
        *(np.angle, np.nan_to_num, np.nancumsum, np.nancumprod, np.nansum, np.nanprod),
        *(np.linalg.norm, np.linalg.vector_norm),
        *(np.ufunc.reduce, np.ufunc.accumulate),
    ),
    _concatenated_list: ("concatenate a list",),
    _stacked_list: (np.stack,),
}
for _rule, _functions in _RULES.items():
    for _each in _functions:
        implements(_each)(partial(_in_order, _each, _rule, native_form(_each)))
core.ATTRIBUTES["imag"] = native_form(np.imag)
