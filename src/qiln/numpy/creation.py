"""Functions that make new arrays. They are traced even with constant sizes, so they can fuse."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import DTYPE_NAMES, FLOAT64, INT64, ZERO, Failure, Shape, Size, identity_index
from qiln.numpy.operands import (
    as_array,
    is_ordered,
    new_array,
    new_shape,
    require_broadcasts,
    shape_of,
    spread,
    value_of,
)
from qiln.trace.builtins import to_float, to_int
from qiln.trace.context import current
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.sequences import Range
from qiln.trace.tracers import (
    FUNCTIONS,
    Array,
    Unsupported,
    as_operand,
    as_size,
    dtype_of,
    implements,
    supported,
    wrap,
)


def _filled(shape: Shape, value: Any, dtype: Any, ordered: bool) -> Array:
    """With None for a value, the elements are unspecified."""
    if value is None:
        return new_array(ops.empty(current(), supported(dtype), shape), ordered)
    value = value_of(value)
    require_broadcasts(shape_of(value), shape)
    operand = spread(value, supported(dtype), shape)
    return new_array(ops.copy(current(), operand) if shape_of(value) else operand, ordered)


def _make(value: Any, shape: Any, dtype: Any = None, order: str = "C") -> Array:
    return _filled(new_shape(shape), value, dtype, order == "C")


def _make_like(
    value: Any, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Array:
    a = as_array(a)
    extents = a.extents if shape is None else new_shape(shape)
    ordered = order == "C" or (order != "F" and is_ordered(a))
    return _filled(extents, value, a.dtype if dtype is None else dtype, ordered)


for _name, _value in {"zeros": 0, "ones": 1, "empty": None}.items():
    implements(getattr(np, _name), always=True)(partial(_make, _value))
    implements(getattr(np, f"{_name}_like"), always=True)(partial(_make_like, _value))
implements(np.ndarray, always=True)(lambda shape, dtype=None: _make(None, shape, dtype))


@implements(np.full, always=True)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Array:
    value = value_of(fill_value)
    return _make(value, shape, dtype_of(value) if dtype is None else dtype, order)


@implements(np.full_like, always=True)
def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Array:
    return _make_like(fill_value, a, dtype, order, shape=shape)


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K", ndmin: int = 0
) -> Array:
    wanted = None if dtype is None else supported(dtype)
    source = as_array(object, wanted)
    wanted = source.dtype if wanted is None else wanted
    in_order = order in "KA" or (order == "C" and source.is_whole and source.storage.ordered)
    if source is object and not copy and not in_order:
        current().refuse("whether this makes a copy depends on the layout. Use .copy()")
    if wanted != source.dtype or (copy and source is object):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        ordered = order == "C" or (order != "F" and is_ordered(source))
        source = new_array(ops.copy(current(), as_operand(source, wanted)), ordered)
    missing = ndmin - len(source.extents)
    return source[(None,) * missing] if missing > 0 else source


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Array:
    if order == "C" and shape_of(a) and not copy:
        return as_array(FUNCTIONS[np.ascontiguousarray](a, dtype))
    return array(a, dtype, copy=copy, order=order or "K")


@implements(np.from_dlpack)
def _from_dlpack(x: Any, /, *, copy: bool | None = None) -> Array:
    return array(x, copy=copy)


@implements(np.copy)
def _copy(a: Any, order: str = "K") -> Array:
    return array(a, order=order)


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    if isinstance(x, Array):
        return array(x, supported(dtype), copy=copy or None)
    return wrap(as_operand(x, supported(dtype)))


def _scalar_type(dtype: np.dtype[Any], value: Any, /) -> Any:
    value = value_of(value)
    if not shape_of(value):
        weak_float = dtype.kind in "iu" and value.weak and value.dtype == FLOAT64
        return wrap(as_operand(to_int(value) if weak_float else value, dtype))
    return array(value, dtype, copy=None)


FUNCTIONS.update({dtype.type: partial(_scalar_type, dtype) for dtype in DTYPE_NAMES})


def positions(shape: Shape, axis: int) -> Array:
    """Each element's index along one axis."""
    return new_array(ops.size(current(), identity_index(len(shape))[axis], shape))


@implements(np.arange, always=True)
def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = [value_of(bound) for bound in (start, stop, 1 if step is None else step)]
    natural = np.result_type(*map(dtype_of, bounds), INT64)
    wanted = natural if dtype is None else supported(dtype)
    if natural == INT64:
        zero = Failure(ZeroDivisionError, "division by zero")
        require(as_operand(FUNCTIONS[bool](bounds[2]), np.dtype(bool)), zero)
        return array(as_array(Range(*bounds)), wanted, copy=None)
    if natural.kind != "f" or wanted.kind != "f":
        raise Unsupported
    start, stop, step = bounds
    count = as_size(_whole(np.ceil(to_float(stop - start) / to_float(step))))
    first, second = (wrap(as_operand(value, wanted)) for value in (start, start + step))
    steps = astype(positions(new_shape(current().facts.clamp(count)), 0), wanted)
    return first + steps * (second - first)  # type: ignore[no-any-return]


def _whole(value: Any) -> Any:
    return to_int(value) if hasattr(value, "read") else int(value)


@implements(np.linspace, always=True)
def _linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
) -> Any:
    start, stop, count = value_of(start), value_of(stop), as_size(num)
    if shape_of(start) or shape_of(stop):
        raise Unsupported
    negative = Failure(ValueError, "Number of samples, {0}, must be non-negative.")
    require(compare_sizes("less_equal", ZERO, count), negative, sizes=[count])
    span, gaps = np.subtract(stop * 1.0, start * 1.0), num - 1 if endpoint else num
    index = positions(new_shape(count), 0)
    step = span / np.maximum(gaps, 1).astype(span.dtype)
    result = index.astype(span.dtype) * step + start
    if endpoint:
        result = np.where((index == gaps) & (gaps > 0), stop, result)
    if dtype is not None:
        result = astype(np.floor(result) if supported(dtype).kind in "iu" else result, dtype)
    return (result, np.where(gaps > 0, step, np.nan)[()]) if retstep else result


def _above_diagonal(rows: Any, columns: Any) -> Array:
    shape = new_shape([rows, rows if columns is None else columns])
    row, column = identity_index(2)
    return new_array(ops.size(current(), column - row, shape))


@implements(np.eye, always=True)
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return astype(operator.eq(_above_diagonal(N, M), k), dtype, copy=False)


@implements(np.identity, always=True)
def _identity(n: Any, dtype: Any = None) -> Any:
    return _eye(n, dtype=dtype)


@implements(np.tri, always=True)
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return astype(operator.le(_above_diagonal(N, M), k), dtype, copy=False)


def _triangle(keeps: Any, m: Any, k: Any = 0) -> Any:
    m = as_array(m)
    rows, columns = (m.extents * 2)[-2:] if m.extents else (Size.of(0),) * 2
    return np.where(keeps(_above_diagonal(rows, columns), k), m, m.dtype.type(0))


FUNCTIONS[np.tril] = partial(_triangle, operator.le)
FUNCTIONS[np.triu] = partial(_triangle, operator.ge)
