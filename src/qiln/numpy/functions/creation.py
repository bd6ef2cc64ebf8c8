"""Functions that make new arrays. They are traced even with constant sizes, so they can fuse."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.ir import INT64, TRUE, ZERO, Failure, Operand, Shape, Size, identity_index
from qiln.numpy import base
from qiln.numpy.base import as_array, new_array, new_shape, shape_of, spread, value_of
from qiln.numpy.functions.shapes import contiguous, settled_order
from qiln.trace import core
from qiln.trace.calls import to_float, to_int
from qiln.trace.core import Array, Unsupported, as_operand, as_size, current, implements, wrap
from qiln.trace.numbers import compare_sizes, require
from qiln.trace.outside import Outside
from qiln.trace.values import Choice, Range

_UNSPECIFIED = object()


def _in_order(operand: Operand, order: str, like: Array | None = None) -> Array:
    """A new array in the order "C" or "F", or for "K" in the order of `like`."""
    if order == "K" and like is not None and len(like.extents) == len(operand.shape):
        return as_array(core.laid_like(operand, like, rule=np.empty_like))
    if order != "F" or len(operand.shape) < 2:
        return new_array(operand)
    current().plan[core.LayoutPlan].lays_out = True
    return core.laid_out(operand, tuple(reversed(range(len(operand.shape)))))


def _filled(shape: Shape, value: Any, dtype: Any) -> Operand:
    dtype = core.supported(dtype)
    if value is _UNSPECIFIED:
        return ops.empty(current(), dtype, shape)
    if not core.holds_tracer(value) and not core.is_number(value):
        # None and text are converted one by one, so an array without elements takes anything.
        try:
            value = np.full(np.shape(value), value, dtype)
        except (TypeError, ValueError):
            raise Unsupported from None
    value = value_of(value)
    base.require_broadcasts(shape_of(value), shape)
    operand = spread(value, dtype, shape)
    return ops.copy(current(), operand) if shape_of(value) else operand


def _make(value: Any, shape: Any, dtype: Any = None, order: Any = "C") -> Array:
    if (order := settled_order(None, order, "C")) not in ("C", "F"):
        raise ValueError("only 'C' or 'F' order is permitted")
    return _in_order(_filled(new_shape(shape), value, dtype), order)


def _make_like(
    value: Any, a: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Array:
    a = as_array(a)
    extents, order = a.extents if shape is None else new_shape(shape), settled_order(a, order, "K")
    return _in_order(_filled(extents, value, a.dtype if dtype is None else dtype), order, a)


for _name, _value in {"zeros": 0, "ones": 1, "empty": _UNSPECIFIED}.items():
    implements(getattr(np, _name), always=True)(partial(_make, _value))
    implements(getattr(np, f"{_name}_like"), always=True)(partial(_make_like, _value))
implements(np.ndarray, always=True)(lambda shape, dtype=None: _make(_UNSPECIFIED, shape, dtype))


@implements(np.full, always=True)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Array:
    if dtype is None:
        dtype = core.dtype_of(fill_value := value_of(fill_value))
    return _make(fill_value, shape, dtype, order)


@implements(np.full_like, always=True)
def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Array:
    return _make_like(fill_value, a, dtype, order, shape=shape)


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", ndmin: int = 0
) -> Array:
    wanted = None if dtype is None else core.supported(dtype)
    result = source = as_array(object, wanted)
    is_new, converts = source is not object, wanted is not None and wanted != source.dtype
    order = settled_order(source if copy and not converts else None, order, "K").replace("A", "K")
    if converts or (copy and not is_new):
        converted = as_operand(source, source.dtype if wanted is None else wanted)
        operand = ops.copy(current(), converted)
        result = _in_order(operand, order, source)
    elif source.storage.is_swapped and dtype is not None:
        # The program's dtypes do not say which byte order was asked for.
        result = _in_order(ops.copy(current(), source.read()), order, source)
        result.storage.overlaps(source.storage, TRUE)
        result.storage.may_be_view = True
    elif order != "K":
        result = contiguous(source, order)
    if copy is False and (result is not source or (is_new and not isinstance(object, Choice))):
        if result.storage.may_be_view or result.is_merged:
            current().refuse("whether this makes a copy depends on the layout. Use copy=None")
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    missing = ndmin - len(result.extents)
    return result[(None,) * missing] if missing > 0 else result


@implements(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Array:
    return array(a, dtype, copy=copy, order=order)


def _as_contiguous(order: str, a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order=order, ndmin=1)


implements(np.ascontiguousarray)(partial(_as_contiguous, "C"))
implements(np.asfortranarray)(partial(_as_contiguous, "F"))


@implements(np.require)
def _require(a: Any, dtype: Any = None, requirements: Any = None) -> Array:
    np.require(0, None, requirements)  # Raises NumPy's own errors.
    letters = {each[0].upper() for each in requirements or ()}
    result = array(a, dtype, copy=None, order=min(letters & {"C", "F"}, default="K"))
    storage, parameters = result.storage, current()[Outside].parameters
    is_copied = any(each.storage is storage and each.original for each in parameters)
    is_unsure = is_copied or storage.links or storage.shared or storage.sealed
    if "O" in letters or (letters & {"W", "A"} and is_unsure):
        current().refuse("whether this makes a copy depends on the array's flags")
    if "W" not in letters:
        return result
    storage.write_refused = True
    order = min(letters & {"C", "F"}, default="A")
    return array(result, order=order) if result.read_only or storage.read_only else result


@implements(np.from_dlpack)
def _from_dlpack(x: Any, /, *, copy: bool | None = None) -> Array:
    return array(x, copy=copy)


@implements(np.copy)
def _copy(a: Any, order: Any = "K") -> Array:
    return array(a, order=order)


@implements(np.astype)
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    if isinstance(x, Array):
        return array(x, core.supported(dtype), copy=copy or None)
    return wrap(as_operand(x, core.supported(dtype)))


def _scalar_type(dtype: np.dtype[Any], value: Any, /) -> Any:
    value = value_of(value)
    if not shape_of(value):
        weak_float = dtype.kind in "iu" and value.weak and value.dtype == ir.FLOAT64
        return wrap(as_operand(to_int(value) if weak_float else value, dtype))
    return array(value, dtype, copy=None)


for _dtype in ir.DTYPE_NAMES:
    implements(_dtype.type)(partial(_scalar_type, _dtype))


def positions(shape: Shape, axis: int) -> Array:
    """Each element's index along one axis."""
    return new_array(ops.size(current(), identity_index(len(shape))[axis], shape))


@implements(np.arange, always=True)
def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = [value_of(bound) for bound in (start, stop, 1 if step is None else step)]
    natural = np.result_type(*map(core.dtype_of, bounds), INT64)
    wanted = natural if dtype is None else core.supported(dtype)
    if natural == INT64:
        zero = Failure(ZeroDivisionError, "division by zero")
        require(as_operand(core.native_form(bool)(bounds[2]), np.dtype(bool)), zero)
        return array(as_array(Range(*bounds)), wanted, copy=None)
    if natural.kind != "f" or wanted.kind != "f":
        raise Unsupported
    start, stop, step = bounds
    count = as_size(to_int(np.ceil(to_float(stop - start) / to_float(step))))
    # As NumPy does, take the step from the first two elements after they are rounded to the dtype.
    first, second = (wrap(as_operand(value, wanted)) for value in (start, start + step))
    steps = astype(positions(new_shape(current().facts.clamp(count)), 0), wanted)
    return first + steps * (second - first)  # type: ignore[no-any-return]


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
    span, gaps = np.subtract(stop * 1.0, start * 1.0), core.integer(count - bool(endpoint))
    if base.NUMPY_VERSION >= (2, 6):
        span = np.where(np.isinf(start) & np.equal(start, stop), 0, span)[()]
    index = positions(new_shape(count), 0)
    step = span / np.maximum(gaps, 1).astype(span.dtype)
    result = index.astype(span.dtype) * step + start
    if endpoint:
        # The last element is exactly `stop`, however the step was rounded.
        result = np.where((index == gaps) & (gaps > 0), stop, result)
    if dtype is not None:
        result = astype(np.floor(result) if core.supported(dtype).kind in "iu" else result, dtype)
    return (result, np.where(gaps > 0, step, np.nan)[()]) if retstep else result


def _above_diagonal(rows: Any, columns: Any) -> Array:
    shape = new_shape([rows, rows if columns is None else columns])
    row, column = identity_index(2)
    return new_array(ops.size(current(), column - row, shape))


def _diagonals(keeps: Any, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    """Ones where `keeps(column - row, k)` holds, and zeros elsewhere."""
    return astype(keeps(_above_diagonal(N, M), k), dtype, copy=False)


implements(np.eye, always=True)(partial(_diagonals, operator.eq))
implements(np.tri, always=True)(partial(_diagonals, operator.le))


@implements(np.identity, always=True)
def _identity(n: Any, dtype: Any = None) -> Any:
    return _diagonals(operator.eq, n, dtype=dtype)


def _triangle(keeps: Any, m: Any, k: Any = 0) -> Any:
    m = as_array(m)
    # A vector is repeated as the rows of a square matrix.
    rows, columns = (m.extents * 2)[-2:] if m.extents else (Size.of(0),) * 2
    return np.where(keeps(_above_diagonal(rows, columns), k), m, m.dtype.type(0))


implements(np.tril)(partial(_triangle, operator.le))
implements(np.triu)(partial(_triangle, operator.ge))
