"""Reductions and running totals, as functions and as methods of ufuncs."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, FLOAT64, ONE, Const, DType, Failure, Operand, identity_index, product
from qiln.numpy import base
from qiln.numpy.base import as_array, one_axis, several_axes, shape_of, spread, value_of
from qiln.numpy.functions.creation import astype, positions
from qiln.numpy.functions.shapes import diagonal, flat_copy, transpose, with_unit_axes
from qiln.numpy.functions.ufuncs import apply
from qiln.numpy.functions.ufuncs import where as choose
from qiln.trace import core
from qiln.trace.calls import contains
from qiln.trace.core import Array, Unsupported, as_operand, current, implements, native_form
from qiln.trace.numbers import all_of, compare_sizes, require

_LOGICAL = {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor")}


def _reduction(ufunc: np.ufunc, array: Array, dtype: Any, out: Any) -> tuple[str, DType]:
    """The IR's function, and the dtype that NumPy works in."""
    if ufunc.__name__ in _LOGICAL:
        return _LOGICAL[ufunc.__name__], BOOL
    if dtype is None and isinstance(out, Array):
        given = out.dtype, array.dtype, None
        dtype = ufunc.resolve_dtypes(given, reduction=True, casting="unsafe")[0]
    # Ask NumPy, which promotes small integers for sums and products.
    return ufunc.__name__, core.supported(
        ufunc.accumulate(np.zeros(1, array.dtype), dtype=dtype).dtype
    )


def deliver(result: Any, out: Any) -> Any:
    """The result, or else `out` after the result has been written to it."""
    if out is None:
        return result
    if out is ...:
        return as_array(result)
    if not isinstance(out, Array):
        raise Unsupported
    if len(shape_of(result)) != len(out.extents):
        raise ValueError("output parameter has the wrong number of dimensions")
    pairs = list(zip(shape_of(result), out.extents, strict=True))
    base.require_equal(pairs, Failure(ValueError, "output parameter has the wrong shape"))
    out.write(spread(result, out.dtype, out.extents))
    return out


def _kept(result: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
    return with_unit_axes(as_array(result), axes) if keepdims and axes else result


def _require_elements(array: Array, axes: tuple[int, ...], message: str) -> None:
    some = [compare_sizes("less_equal", ONE, array.extents[k]) for k in axes]
    require(all_of(some), Failure(ValueError, message))


def _in_memory_order(values: Operand, array: Array, axes: tuple[int, ...]) -> Operand:
    """Permute the reduced axes, so that elements are combined in the order that NumPy uses."""
    if (order := core.known_order(array)) is None:
        core.needs_layouts()
        return values
    reduced = iter(k for k in order if k in axes)
    moved = [next(reduced) if k in axes else k for k in range(len(order))]
    return transpose(core.wrap(values), moved).read()


def _started(values: Operand, axes: tuple[int, ...], initial: Operand) -> Operand:
    """The factors of a product with `initial` put before them. Ones fill the other new places."""
    trace, index = current(), identity_index(len(values.shape))
    shape = tuple(size + (k in axes) for k, size in enumerate(values.shape))
    grown = ops.full(trace, Const(1, values.dtype), shape)
    corner = tuple(ONE if k in axes else size for k, size in enumerate(shape))
    grown = ops.update(trace, grown, index, ops.full(trace, initial, corner))
    return ops.update(trace, grown, tuple(at + (k in axes) for k, at in enumerate(index)), values)


@implements(np.ufunc.reduce)
def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    array = as_array(array)
    axes = several_axes(axis if array.extents else None, len(array.extents))
    name, dtype = _reduction(ufunc, array, dtype, out)
    if name not in ops.REDUCERS:
        if len(axes) != 1 or where is not True:
            raise Unsupported
        # This ufunc cannot be reordered, so it becomes a loop over the axis.
        start = ufunc.identity if initial is None else initial
        total = native_form("reduce in order")(ufunc, array.astype(dtype), axes[0], start)
        return deliver(_kept(total, axes, keepdims), out)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise ValueError(f"reduction operation '{name}' needs 'initial' to use a where mask")
        message = f"zero-size array to reduction operation {name} which has no identity"
        _require_elements(array, axes, message)
    is_product = name == "multiply" and dtype.kind in "fc"
    is_rare = initial is not None or where is not True
    if is_product and is_rare and dtype.kind == "c" and not current().needs_native:
        raise Unsupported  # The ones that pad the product would turn a complex infinity into NaN.
    values = as_operand(array, dtype)
    if where is not True:
        mask = value_of(where)
        base.require_broadcasts(shape_of(mask), array.extents)
        # Elements that the mask leaves out become the identity.
        chosen = spread(mask, BOOL, values.shape)
        values = ops.select(current(), chosen, values, ops.identity(name, dtype))
    if len(axes) > 1 and ops.depends_on_order(name, dtype):
        values = _in_memory_order(values, array, axes)
    if not axes and initial is None and name in ("add", "multiply") and dtype.kind in "fc":
        initial = ufunc.identity  # It changes the sign of a zero, or a complex infinity.
    if is_product and initial is not None and axes:
        values = _started(values, axes, as_operand(initial, dtype))
    total = ops.reduce(current(), name, values, axes)
    if initial is not None and not (is_product and axes):
        total = ops.ufunc(current(), name, as_operand(initial, dtype), total)
    result = core.laid_like(total, array, rule=partial(np.add.reduce, axis=axes))
    return deliver(_kept(result, axes, keepdims), out)


def _total(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    return core.dispatch(np.ufunc.reduce, ufunc, a, axis, *args, **kwargs)


def _extreme(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    """As `_total`, for the functions that have no `dtype` parameter after `axis`."""
    return core.dispatch(np.ufunc.reduce, ufunc, a, axis, *(args and (None, *args)), **kwargs)


implements(np.sum)(partial(_total, np.add))
implements(np.prod)(partial(_total, np.multiply))
implements(np.max, np.amax)(partial(_extreme, np.maximum))
implements(np.min, np.amin)(partial(_extreme, np.minimum))
implements(np.any)(partial(_extreme, np.logical_or))
implements(np.all)(partial(_extreme, np.logical_and))


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduce(np.add, astype(as_array(a), BOOL, copy=False), axis, keepdims=keepdims)


@implements(operator.contains)
def _contains(array: Any, value: Any) -> Any:
    if not isinstance(array, Array):
        return contains(array, value)
    return native_form(bool)(reduce(np.logical_or, apply(np.equal, array, value), None))


def _count(array: Array, axis: Any) -> Any:
    return core.integer(product(array.extents[k] for k in several_axes(axis, len(array.extents))))


def _divided(total: Any, count: Any) -> Any:
    """The quotient in the total's dtype."""
    return core.laid_like(as_operand(apply(np.divide, total, count), total.dtype), total)


@implements(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    array = as_array(a)
    dtype = FLOAT64 if dtype is None and array.dtype.kind in "biu" else dtype
    total = reduce(np.add, array, axis, dtype, keepdims=keepdims)
    return deliver(_divided(total, _count(array, axis)), out)


def _dispersion(
    takes_root: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
) -> Any:
    """The variance, or its root, which is the standard deviation."""
    array = as_array(a)
    gap = array - _mean(array, axis, dtype, keepdims=True)
    squares = gap.real * gap.real + gap.imag * gap.imag if gap.dtype.kind == "c" else gap * gap
    total = reduce(np.add, squares, axis, dtype, keepdims=keepdims)
    result = _divided(total, native_form(max)(_count(array, axis) - base.as_count(ddof), 0))
    if takes_root and result.dtype.kind == "f":
        result = core.laid_like(as_operand(base.magnitude(result), result.dtype), result)
    elif takes_root:
        result = apply(np.sqrt, result)
    return deliver(result, out)


implements(np.var)(partial(_dispersion, False))
implements(np.std)(partial(_dispersion, True))


def _position(
    ufunc: np.ufunc, a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False
) -> Any:
    """The first element that equals the extreme, or else the first NaN."""
    array = as_array(a)
    axes = several_axes(axis if axis is None else operator.index(axis), len(array.extents))
    array, along = (flat_copy(array), 0) if axis is None else (array, axes[0])
    message = f"attempt to get arg{ufunc.__name__[:3]} of an empty sequence"
    _require_elements(array, (along,), message)
    # Two plain reductions: find the extreme, and then the least position that has it.
    extreme = reduce(ufunc, array, along, keepdims=True)
    found = apply(np.equal, array, extreme) | apply(np.isnan, array)
    candidates = choose(
        found, positions(array.extents, along), core.integer(array.extents[along] - 1)
    )
    return deliver(_kept(reduce(np.minimum, candidates, along), axes, keepdims), out)


implements(np.argmax)(partial(_position, np.maximum))
implements(np.argmin)(partial(_position, np.minimum))


@implements(np.trace)
def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return reduce(np.add, diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.ufunc.accumulate)
def _accumulate(
    ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    array = flat_copy(as_array(array)) if axis is None else as_array(array)
    name, dtype = _reduction(ufunc, array, dtype, out)
    row = ops.UFUNCS.get(name)
    along = one_axis(axis or 0, len(array.extents))
    if row is None or name == "power" or dtype.kind not in row.kinds:
        return deliver(native_form("accumulate in order")(ufunc, array.astype(dtype), along), out)
    result = ops.accumulate(current(), name, as_operand(array, dtype), along)
    return deliver(core.laid_like(result, array), out)


def _running(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return _accumulate(ufunc, a, axis, dtype, out)


implements(np.cumsum)(partial(_running, np.add))
implements(np.cumprod)(partial(_running, np.multiply))


@implements(np.ufunc.outer)
def outer(ufunc: np.ufunc, a: Any, b: Any, /) -> Any:
    stays_weak = base.NUMPY_VERSION >= (2, 6)
    a, b = (value if stays_weak and core.is_weak(value) else as_array(value) for value in (a, b))
    return core.dispatch(ufunc, a if core.is_weak(a) else a[(..., *[None] * len(shape_of(b)))], b)


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    array, n = as_array(a), operator.index(n)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    before = (slice(None),) * one_axis(axis, len(array.extents))
    for _ in range(n):
        ufunc = np.not_equal if array.dtype == BOOL else np.subtract
        array = apply(ufunc, array[(*before, slice(1, None))], array[(*before, slice(-1))])
    return array
