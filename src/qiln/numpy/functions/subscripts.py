"""`a[key]` and `a[key] = value`. Integers and slices give a view. Arrays gather or scatter."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.ir import BOOL, INT64, ONE, ZERO, Const, DType, Failure, Operand, Shape, Size, axis
from qiln.numpy import base
from qiln.numpy.base import as_array, elements, new_array, one_axis, shape_of, spread, value_of
from qiln.numpy.functions.shapes import flat_copy
from qiln.numpy.functions.ufuncs import op, resolve
from qiln.trace import core, numbers
from qiln.trace.calls import set_item, to_int
from qiln.trace.control import each_type, unions_in
from qiln.trace.core import Array, Tracer, as_operand, as_size, current, dtype_of, implements
from qiln.trace.numbers import Mixed, all_of, compare_sizes, each_case, negation, require
from qiln.trace.values import Range, RunTimeList, count

_BAD_INDEX = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean "
    "arrays are valid indices"
)


def _element(index: Size, length: Size, number: int) -> Size:
    """The position that an integer index means. It is checked unless it is provably in range."""
    trace = current()
    facts = trace.facts
    wrapped = None  # It stays unknown if the index may have either sign.
    if facts.nonnegative(index):
        wrapped = index
    elif facts.nonnegative(-index - 1):
        wrapped = index + length
    if wrapped is not None and all(map(facts.nonnegative, (wrapped, length - wrapped - 1))):
        return wrapped
    if not trace.options.checks:
        return numbers.if_negative(index, index + length, index)
    checked = ops.check_index(trace, ops.size(trace, index), length, number)
    # Where it is known, the expression tells later analyses more than the check's result does.
    return checked if wrapped is None else wrapped


def _slice(part: slice, length: Size) -> tuple[Size, Size, Size]:
    """The start, the step and the count. With no elements, the start may lie outside the axis."""
    facts = current().facts
    step = ONE if part.step is None else as_size(part.step)
    is_zero = compare_sizes("equal", step, 0)
    require(negation(is_zero), Failure(ValueError, "slice step cannot be zero"))
    # As in `slice.indices`, bounds lie in [0, length], or in [-1, length - 1] for a negative step.
    low = numbers.if_negative(step, -ONE, ZERO)
    high = length + low

    def bound(value: Any, forward: Size, backward: Size) -> Size:
        if value is None:
            return numbers.if_negative(step, backward, forward)
        size = as_size(value)
        if size.constant is not None:
            size = Size.of(max(min(size.constant, 2**60), -(2**60)))
        return numbers.if_negative(size, size + length, size)

    def at_least_low(size: Size) -> Size:
        return low + facts.clamp(size - low)

    def clipped(size: Size) -> Size:
        if max(map(abs, facts.range(size))) < 2**61:
            return size
        # The bound may be any int64, so limit it before sums with it can overflow.
        above = op("maximum", ops.size(current(), size), -1)
        near = op("minimum", above, ops.size(current(), length))
        if not isinstance(near, Const):
            facts.assume_between(near, -1, length)
        return ir.size_of(near)

    start, stop = clipped(bound(part.start, low, high)), clipped(bound(part.stop, high, low))
    # Passing the far end only makes the count negative, so each bound needs one limit.
    if facts.nonnegative(step):
        start, stop = at_least_low(start), facts.minimum(stop, high)
    elif facts.nonnegative(-step):
        start, stop = facts.minimum(start, high), at_least_low(stop)
    else:
        start, stop = (facts.minimum(at_least_low(size), high) for size in (start, stop))
    size = count(stop - start, step)
    if step == 1 and part.start is not None and part.stop is not None:
        # Whatever their signs, `x[i : i + 1]` has at most one element.
        width = (as_size(part.stop) - as_size(part.start)).constant
        size = size if width is None or not 0 <= width <= 1 else facts.minimum(size, Size.of(width))
    return start, step, size


def _checked_positions(index: Array, length: Size, number: int) -> Array:
    trace, values = current(), as_operand(index, INT64)
    size, axes = ops.size(trace, length), range(len(values.shape))
    if trace.options.checks:
        # Checking only the two extremes keeps the gather itself free of checks.
        least, most = (ops.reduce(trace, name, values, axes) for name in ("minimum", "maximum"))
        below = op("less", most, size)
        inside = all_of([below, op("greater_equal", least, op("negative", size))])
        culprit = ops.select(trace, below, least, most)
        require(inside, ops.CheckIndex(number).failure, [culprit], [length])
    return new_array(ops.select(trace, op("less", values, 0), op("add", values, size), values))


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Array, ...]:
    trace, array = current(), as_array(a)
    if not array.extents:
        raise ValueError("Calling nonzero on 0d arrays is not allowed.")
    mask = ops.reshape(trace, as_operand(array, BOOL), (ir.product(array.extents),))
    flat = ops.nonzero(trace, mask)
    found = []
    # Turn flat positions into one index per axis, starting with the last axis.
    for size in array.extents[:0:-1]:
        found.append(op("remainder", flat, ops.size(trace, size)))
        flat = op("floor_divide", flat, ops.size(trace, size))
    return tuple(new_array(positions) for positions in (flat, *found[::-1]))


@implements(np.flatnonzero)
def _flatnonzero(a: Any) -> Array:
    return nonzero(np.ravel(a))[0]


def _part(part: Any) -> Any:
    """One part of a key, checked, and with a sequence converted to an array."""
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    if isinstance(part, Mixed):
        return core.integer(as_size(each_case(_part, part)))
    if isinstance(part, list | tuple | range | Range | RunTimeList):
        part = as_array(part, INT64 if isinstance(part, list | tuple) and not part else None)
    elif not core.is_number(part) and not isinstance(part, Array):
        if not hasattr(part, "__index__"):
            raise IndexError(_BAD_INDEX)
        part = operator.index(part)
    kind = dtype_of(part).kind
    if kind not in "biu":
        raise IndexError(_BAD_INDEX)
    if kind == "b" and not shape_of(part):
        current().refuse("indexing with a single boolean cannot be compiled. Use `if` or int()")
    return part


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return len(part.extents) if isinstance(part, Array) and part.dtype == BOOL else 1


@dataclass
class Selection:
    """Elements of an array. With r axes, `index` calls the `gathered` positions `$r`, `$r+1`..."""

    index: Shape
    shape: Shape
    gathered: list[Operand]
    is_view: bool
    parts: list[Any]
    """The parts of the key."""


def _check_mask(mask: Array, sizes: Shape, first: int) -> None:
    for k, pair in enumerate(zip(sizes, mask.extents, strict=False), first):
        message = (
            f"boolean index did not match indexed array along axis {k}; size of axis is {{0}} "
            "but size of corresponding boolean axis is {1}"
        )
        # NumPy lets an empty axis of a mask stand for an axis of any length.
        cases = [compare_sizes("equal", pair[1], size) for size in (pair[0], ZERO)]
        require(core.any_of(current(), cases), Failure(IndexError, message), sizes=pair)


def select(array: Array, key: Any) -> Selection:
    parts = [_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    rank, taken = len(array.extents), sum(map(_axes_taken, parts))
    ellipses = sum(part is Ellipsis for part in parts)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, but {taken} were indexed"
        )
    fancy = any(isinstance(part, Array) and part.extents for part in parts)

    sizes: list[Size] = []
    # For each of the array's axes: an element, a start and step along a result axis, or positions.
    places: list[Size | tuple[Size, Size, int] | Array] = []
    # For each integer or array in the key: its number, and how many result axes come before it.
    joins = []
    for number, part in enumerate(parts if ellipses else [*parts, ...]):
        k = len(places)
        if part is None:
            sizes.append(ONE)
        elif part is Ellipsis or isinstance(part, slice):
            for length in array.extents[k : k + (rank - taken if part is Ellipsis else 1)]:
                start, step, size = (
                    (ZERO, ONE, length) if part is Ellipsis else _slice(part, length)
                )
                places.append((start, step, len(sizes)))
                sizes.append(size)
        else:
            joins.append((number, len(sizes)))
            if not shape_of(part):
                places.append(_element(as_size(part), array.extents[k], k))
            elif part.dtype == BOOL:
                _check_mask(part, array.extents[k:], k)
                places += nonzero(part)
            else:
                places.append(_checked_positions(part, array.extents[k], k))

    lists = [place for place in places if isinstance(place, Array)]
    common = base.broadcast_shape([positions.extents for positions in lists], IndexError)
    # The positions' axes take their place if they stand together, and otherwise come first.
    at = joins[0][1] if fancy and joins[-1][0] - joins[0][0] < len(joins) else 0
    shape = (*sizes[:at], *common, *sizes[at:])
    index, gathered = [], list[Operand]()
    for place in places:
        if isinstance(place, Array):
            index.append(Size.of(axis(len(shape) + len(gathered))))
            # Add axes after the positions, so that they broadcast along the result's later axes.
            padded = place[(..., *[None] * (len(sizes) - at))]
            gathered.append(elements(padded, INT64, shape))
        elif isinstance(place, tuple):
            start, step, k = place
            index.append(start + step * Size.of(axis(k if k < at else k + len(common))))
        else:
            index.append(place)
    is_copy = any(isinstance(part, Array) for part in parts)
    return Selection(tuple(index), shape, gathered, bool(shape or ellipses) and not is_copy, parts)


def _order_of_gathered(array: Array, chosen: Selection) -> core.Order | None:
    """NumPy puts the positions' axes outermost, wherever they stand in the result."""
    first, *others = parts = chosen.parts
    leads = isinstance(first, Array) and all(isinstance(p, slice | Tracer | int) for p in others)
    if len(chosen.shape) < 2 or (leads and all(map(core.is_c_ordered, (array, *parts)))):
        return tuple(range(len(chosen.shape)))

    def picked(source: np.ndarray, *samples: np.ndarray) -> Any:
        key: list[Any] = []
        for part, ones in zip(parts, samples, strict=True):
            if isinstance(part, Array) and part.dtype == BOOL:
                key += [np.zeros(2, np.intp)] * len(part.extents)
            elif part is None or part is Ellipsis:
                key.append(part)
            else:
                key.append(slice(None) if isinstance(part, slice) else np.zeros_like(ones))
        return source[tuple(key)]

    return core.chosen_order(picked, array, *parts)


def _needs_split(key: Any) -> bool:
    """Whether the key must be traced once per type. A union of numbers need not be."""
    if isinstance(key, tuple | slice):
        return any(map(_needs_split, numbers.direct_parts(key)))
    return not isinstance(key, Tracer | int | None) and bool(unions_in(key))


@implements(operator.getitem)
def getitem(value: Any, key: Any) -> Any:
    if not isinstance(value, Tracer):
        return value[key]
    if _needs_split(key):
        return each_type(key, partial(getitem, value))
    array = as_array(value)
    chosen = select(array, key)
    if chosen.gathered:
        # The array may be a view, so gather straight from its storage.
        index = ir.compose(array.position, chosen.index)
        result = ops.gather(current(), array.contents(), index, chosen.gathered)
        return core.laid_out(result, _order_of_gathered(array, chosen))
    window = array.window(chosen.index, chosen.shape)
    return window if chosen.is_view else core.laid_like(ops.copy(current(), window.read()), window)


def _assignable(value: Any, dtype: DType) -> Any:
    """The value to assign. NumPy converts a scalar as Python would, and so refuses some."""
    if not core.is_number(value):
        return as_array(value, dtype)
    if isinstance(value, Mixed):
        return each_case(lambda each: core.wrap(as_operand(_assignable(each, dtype), dtype)), value)
    if dtype.kind in "iuf" and core.is_weak(value) and dtype_of(value).kind == "c":
        float(1j)  # type: ignore[arg-type]  # Raises Python's own TypeError.
    checked = dtype.kind in ("iu" if core.is_weak(value) else "i") and dtype_of(value).kind != "c"
    if checked and not np.can_cast(dtype_of(value), dtype):
        return to_int(value) if isinstance(value, Tracer) else int(value)
    return value


def _is_full_mask(array: Array, key: Any) -> bool:
    is_mask = isinstance(key, Array) and key.dtype == BOOL
    return is_mask and 0 < len(key.extents) == len(array.extents)


@implements(operator.setitem)
def setitem(array: Any, key: Any, value: Any) -> None:
    if not isinstance(array, Array):
        set_item(array, key, value)
        return
    if _needs_split(key) or (not isinstance(value, Tracer) and unions_in(value)):
        each_type((key, value), lambda each: setitem(array, *each))
        return
    trace, value = current(), _assignable(value, array.dtype)
    if _is_full_mask(array, key) and not shape_of(value):
        # `a[mask] = number` is a select, which fuses and needs no list of positions.
        _check_mask(key, array.extents, 0)
        if not all(map(trace.facts.equal, key.extents, array.extents)):
            array = array.window(ir.identity_index(len(key.extents)), key.extents)
        mask, filler = elements(key, BOOL, array.extents), as_operand(value, array.dtype)
        array.write(ops.select(trace, mask, filler, array.read()))
        return
    chosen = select(array, key)
    if shape_of(value) and not chosen.shape and not chosen.is_view:
        raise ValueError("setting an array element with a sequence.")
    base.require_broadcasts(shape_of(value), chosen.shape)
    if chosen.gathered:
        scatter(array, chosen, spread(value, array.dtype, chosen.shape))
        return
    window = array.window(chosen.index, chosen.shape)
    # `a[s] += x` ends by assigning the view to itself.
    is_itself = isinstance(value, Array) and _same_view(value, window)
    if not is_itself or window.storage.read_only:
        window.write(spread(value, array.dtype, chosen.shape))


def scatter(array: Array, chosen: Selection, values: Operand, function: str | None = None) -> None:
    index = ir.compose(array.position, chosen.index)
    result = ops.scatter(current(), array.contents(), index, values, chosen.gathered, function)
    array.replace_contents(result)


@implements(np.ufunc.at)
def _at(ufunc: np.ufunc, a: Array, indices: Any, /, *operands: Any) -> None:
    values = [value_of(operand) for operand in operands]
    row = ops.UFUNCS.get(ufunc.__name__)
    direct = row is not None and row.arity == 2 and row.cost < 16 and a.dtype.kind in row.kinds
    keeps_dtype = direct and set(resolve(ufunc, [a, *values])) == {a.dtype}
    if keeps_dtype and (chosen := select(a, indices)).gathered:
        base.require_broadcasts(shape_of(values[0]), chosen.shape)
        scatter(a, chosen, spread(values[0], a.dtype, chosen.shape), ufunc.__name__)
    else:
        core.native_form("at in order")(ufunc, a, indices, *values)


def _same_view(a: Array, b: Array) -> bool:
    fields = operator.attrgetter("storage", "position", "extents", "flattened")
    return bool(fields(a) == fields(b)) and not b.read_only


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    array = as_array(a)
    indices = _part(indices) if isinstance(indices, list | tuple) else value_of(indices)
    array, axis = (flat_copy(array), 0) if axis is None else (array, axis)
    axis = one_axis(axis, len(array.extents))
    if dtype_of(indices) == BOOL:
        indices = new_array(as_operand(indices, INT64))  # Here booleans are 0 and 1, not a mask.
    return array[(*[slice(None)] * axis, as_array(indices))]
