"""Functions that rearrange elements. Those that give a view in NumPy give one here."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from qiln import ir, ops
from qiln.ir import FALSE, ONE, TRUE, ZERO, Failure, Operand, Shape, Size, axis, identity_index
from qiln.numpy import base
from qiln.numpy.base import as_array, new_array, new_shape, one_axis, several_axes
from qiln.trace import core
from qiln.trace.control import each_object
from qiln.trace.core import Array, as_size, current, implements, integer, native_form
from qiln.trace.numbers import all_of, compare_sizes, negation, require, select_size
from qiln.trace.values import INPUTS, Choice, window_numbers

_MOST_UNSURE_AXES = 2


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Array:
    a = as_array(a)
    rank = len(a.extents)
    order = tuple(reversed(range(rank))) if axes is None else several_axes(axes, rank)
    if len(order) != rank:
        raise ValueError("axes don't match array")
    index = tuple(identity_index(rank)[order.index(k)] for k in range(rank))
    return a.window(index, tuple(a.extents[k] for k in order))  # type: ignore[no-any-return]


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    a = as_array(a)
    order = list(range(len(a.extents)))
    first, second = one_axis(axis1, len(order)), one_axis(axis2, len(order))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    a = as_array(a)
    sources, places = (several_axes(axes, len(a.extents)) for axes in (source, destination))
    order = [k for k in range(len(a.extents)) if k not in sources]
    for place, k in sorted(zip(places, sources, strict=True)):
        order.insert(place, k)
    return transpose(a, order)


def with_unit_axes(a: Array, axes: Sequence[int]) -> Array:
    rank, sizes = len(a.extents) + len(axes), iter(a.extents)
    shape = tuple(ONE if k in axes else next(sizes) for k in range(rank))
    return a.window(ops.without(identity_index(rank), axes), shape)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Array:
    a, count = as_array(a), len(axis) if isinstance(axis, tuple | list) else 1
    return with_unit_axes(a, several_axes(axis, len(a.extents) + count))


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    array = as_array(a)
    rank = len(array.extents)
    if axis is None:
        axes = tuple(k for k, size in enumerate(array.extents) if size == 1)
        unsure = [k for k in range(rank) if k not in axes and base.may_be_one(array.extents[k])]
        trace = current()
        if len(unsure) > _MOST_UNSURE_AXES and not trace.needs_native:
            trace.refuse("the rank that squeeze gives depends on too many sizes. Name the axes")
        if len(unsure) > _MOST_UNSURE_AXES or trace.options.standalone or trace.fallback.circuits:
            # Here a value has one rank, and Python cannot step in.
            ones = [compare_sizes("equal", array.extents[k], 1) for k in unsure]
            message = "squeeze met a size that is 1 only at run time. Name the axes to squeeze"
            require(negation(core.any_of(trace, ones)), Failure(ValueError, message))
            unsure = []
        return _squeezed(array, axes, unsure)
    axes = several_axes(axis, rank)
    message = "cannot select an axis to squeeze out which has size not equal to one"
    base.require_equal([(array.extents[k], ONE) for k in axes], Failure(ValueError, message))
    return _squeezed(array, axes, ())


def _squeezed(array: Array, axes: Sequence[int], unsure: Sequence[int]) -> Any:
    """The array without `axes`. Each `unsure` axis goes if its size is 1, so the rank may vary."""
    if unsure:
        is_one = ops.convert(
            current(), compare_sizes("equal", array.extents[unsure[0]], 1), ir.INT64
        )
        return each_object(
            Choice(ir.size_of(is_one), (False, True)),
            lambda goes: _squeezed(array, (*axes, unsure[0]) if goes else axes, unsure[1:]),
        )
    rank = len(array.extents)
    rest = iter(identity_index(rank))
    index = tuple(ZERO if k in axes else next(rest) for k in range(rank))
    return array.window(index, ops.without(array.extents, axes))


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    axes = several_axes(axis, len(m.extents))
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(len(m.extents)))]


def _resolved(old: Shape, shape: Any) -> Shape:
    """The shape for a reshape, with -1 worked out. It must have as many elements as `old`."""
    sizes, total = base.sizes_of(shape), ir.product(old)
    if sizes.count(Size.of(-1)) > 1:
        raise ValueError("can only specify one unknown dimension")
    (text,) = base.shape_texts(tuple(sizes))
    message = f"cannot reshape array of size {{{len(sizes)}}} into shape {text}"
    failure, shown = Failure(ValueError, message), [*sizes, total]
    known = [size for size in sizes if size != -1]
    least = ONE if len(known) < len(sizes) else ZERO  # Beside a 0, the -1 could be any size.
    require(all_of([compare_sizes("less_equal", least, s) for s in known]), failure, (), shown)
    # Cancel the sizes that both shapes have, so that the quotient stays simple.
    spare = list(old)
    for size in list(known):
        if size in spare:
            spare.remove(size)
            known.remove(size)
    if any(size.constant is None for size in known):
        new_shape(known)  # Their product must not wrap around.
    sizes = [ir.product(spare) // ir.product(known) if size == -1 else size for size in sizes]
    base.require_equal([(ir.product(sizes), total)], failure, shown)
    for size in sizes:
        current().facts.assume_extent(size)
    return tuple(sizes)


def _is_one_run(array: Array, axes: Sequence[int], step: Size) -> Operand:
    """Whether these axes lie in memory as one axis with this step would."""
    offset, conditions = array.offset, []
    for k in reversed(axes):
        # Whether an empty array is a view makes no difference.
        own, length = offset.coefficient(axis(k)), array.extents[k]
        has_step = (
            FALSE if step == 1 and not base.may_be_one(own) else compare_sizes("equal", own, step)
        )
        is_short = compare_sizes("less_equal", length, 1) if base.may_be_one(length) else FALSE
        conditions.append(core.any_of(current(), (has_step, is_short)))
        step *= length
    return all_of(conditions)


def _innermost_step(array: Array, axes: Sequence[int]) -> Size:
    """The step along the last of these axes that has several elements."""
    step = array.offset.coefficient(axis(axes[0]))
    for k in axes[1:]:
        own = array.offset.coefficient(axis(k))
        is_long = compare_sizes("less", ONE, array.extents[k])
        step = own if is_long == TRUE else select_size(is_long, own, step)
    return step


def _copy(array: Array, shape: Shape) -> Array:
    return new_array(ops.reshape(current(), array.read(), shape))


def _perhaps_view(view: core.View[Array], shape: Shape, keeps_order: bool = False) -> Array:
    """A copy that stands for NumPy's result, which may be a view or not at run time."""
    is_c = not keeps_order or core.is_c_ordered(view.source)
    return core.standing_for(
        core.Storage(ops.reshape(current(), view.source.read(), shape), is_c), view
    )


def _view_if(flag: Operand, window: Array, view: core.View[Array]) -> Array:
    """NumPy's array is this window if the flag is set, and otherwise a copy."""
    trace, source = current(), view.source
    if flag in (TRUE, FALSE):
        return window if flag == TRUE else _copy(source, window.extents)
    if not trace.plan[core.LayoutPlan].exact_views or source.read_only:
        trace[core.Layouts].has_copied_views |= not source.read_only
        return core.standing_for(_copy(source, window.extents).storage, view, flag)
    # Trace both cases, and let the flag choose at run time.
    either = Choice(ir.size_of(ops.convert(trace, flag, ir.INT64)), (None, window))
    return as_array(
        each_object(either, lambda w: _copy(source, window.extents) if w is None else w)
    )


def _flat_window(array: Array, offset: Size, shape: Shape) -> Array:
    """A window that indexes the array's storage by an offset into its elements."""
    return Array(array.storage, ((offset,), shape), True, array.read_only)


def _refuse_order(order: str) -> NoReturn:
    core.needs_layouts()
    current().refuse(f"the order {order!r} depends on the layout in memory. Use 'C' or 'F'")


def is_contiguous(array: Array) -> Operand | None:
    """NumPy's `flags.c_contiguous`, or None if only NumPy can tell."""
    storage, rank = array.storage, len(array.extents)
    if storage.ordered or not rank:
        return _is_one_run(array, range(rank), ONE)
    is_strided_argument = storage.origin == INPUTS and storage.shared is None
    return FALSE if is_strided_argument and (array.is_whole or transpose(array).is_whole) else None


def _is_only_fortran(array: Array) -> bool:
    """Whether it is contiguous in Fortran order, and not in C order too."""
    if core.is_c_ordered(array):
        return False
    if (order := core.known_order(array)) is None:
        _refuse_order("A")
    if (long := [k for k in order if k in core.long_axes(array)]) == sorted(long):
        return False
    flag = is_contiguous(transpose(array))
    if flag != FALSE and (flag != TRUE or sum(not base.may_be_one(n) for n in array.extents) < 2):
        _refuse_order("A")
    return flag == TRUE


def settled_order(array: Array | None, order: Any, default: str) -> str:
    """The letter that an `order` argument means. With an array, "A" is one of "C" and "F"."""
    np.ravel(0, order)  # Raises NumPy's own errors.
    if order is None:
        order = default
    letter: str = (order.decode() if type(order) is bytes else order).upper()
    if letter == "A" and array is not None:
        return "F" if _is_only_fortran(array) else "C"
    return letter


def _reading_order(array: Array, order: Any) -> str:
    """As `settled_order`, where the order decides the values of the result.

    A captured program takes arguments of any layout, so it cannot depend on "A" or "K".
    """
    letter = settled_order(None, order, "C")
    if letter in "AK" and len(array.extents) > 1 and current().options.standalone:
        _refuse_order(letter)
    return settled_order(array, letter, "C")


def in_order(array: Array, order: Any) -> Array:
    """A view whose C order is this order of the array."""
    if (order := _reading_order(array, order)) != "K":
        return array if order == "C" else transpose(array)
    if core.is_c_ordered(array):
        return array
    if core.known_order(array) is None:
        _refuse_order("K")
    return transpose(array, core.chosen_order(core.elementwise, array))


@implements(np.reshape)
def reshape(a: Any, /, shape: Any, order: str = "C") -> Array:
    array, facts = as_array(a), current().facts
    if (order := _reading_order(array, order)) == "K":
        raise ValueError("order 'K' is not permitted for reshaping")
    if order == "F":
        # Fortran order is C order with the axes reversed.
        return transpose(reshape(transpose(array), base.sizes_of(shape)[::-1]))
    new, old = _resolved(array.extents, shape), array.extents
    # Axes of size 1 do not matter, and equal axes at either end map one to one. What is left are
    # the old axes to join and the new axes to split them into.
    sources, targets = ([k for k, size in enumerate(s) if size != 1] for s in (old, new))
    index = dict.fromkeys(range(len(old)), ZERO)
    for end in (0, -1):
        while sources and targets and facts.equal(old[sources[end]], new[targets[end]]):
            index[sources.pop(end)] = Size.of(axis(targets.pop(end)))
    joined = ir.linear_offset(
        (Size.of(axis(k)) for k in targets), ir.dense_strides(tuple(new[k] for k in targets))
    )
    if sources:
        index[sources[-1]] = joined
    if len(sources) < 2 or not targets:
        # Splitting a single axis is always a view.
        return array.window(tuple(index.values()), new)

    # Joining axes gives a view in NumPy only if they lie in memory as one run.
    view = core.View(array, np.reshape, (new,))
    if not array.storage.ordered:
        return _perhaps_view(view, new, keeps_order=len(targets) > 1)
    flat = _flat_window(array, array.offset, old)
    if _is_one_run(array, sources, array.offset.coefficient(axis(sources[-1]))) == TRUE:
        return flat.window(tuple(index.values()), new)
    if len(targets) > 1:
        # Each new axis may cover one run of old axes, even if those are not one run together.
        return _perhaps_view(view, new, keeps_order=True)
    step = _innermost_step(array, sources)
    (start,) = flat.window(tuple((index | {sources[-1]: ZERO}).values()), new).position
    window = _flat_window(array, start + step * joined, new)
    return _view_if(_is_one_run(array, sources, step), window, view)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Array:
    array = in_order(as_array(a), order)
    rank, view, shape = len(array.extents), core.View(array, np.ravel), (ir.product(array.extents),)
    if (is_view := is_contiguous(array)) is None:
        return _perhaps_view(view, shape)
    if is_view in (TRUE, FALSE):
        return reshape(array, -1) if is_view == TRUE else flat_copy(array)
    start = window_numbers((array.offset,), rank)[0]
    return _view_if(is_view, _flat_window(array, start + Size.of(axis(0)), shape), view)


def flat_copy(array: Array) -> Array:
    return (
        _copy(array, (ir.product(array.extents),)) if array.extents else reshape(np.copy(array), 1)
    )


def at_least(rank: int, a: Any, /) -> Array:
    array = as_array(a)
    missing = rank - len(array.extents)
    return with_unit_axes(array, range(missing)) if missing > 0 else array


implements(np.atleast_1d)(partial(at_least, 1))
implements(np.atleast_2d)(partial(at_least, 2))


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    array, facts, offset = as_array(a), current().facts, as_size(offset)
    rank = len(array.extents)
    if rank < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    axes = several_axes((axis1, axis2), rank)
    starts = dict(zip(axes, (facts.clamp(-offset), facts.clamp(offset)), strict=True))
    length = facts.clamp(facts.minimum(*(array.extents[k] - starts[k] for k in axes)))
    *others, along = identity_index(rank - 1)
    rest = iter(others)
    index = tuple(starts[k] + along if k in axes else next(rest) for k in range(rank))
    view = array.window(index, (*ops.without(array.extents, axes), length))
    view.read_only = True
    return view


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Array:
    array = as_array(v)
    if len(array.extents) == 2:
        return diagonal(array, k)
    if len(array.extents) != 1:
        raise ValueError("Input must be 1- or 2-d.")
    size = integer(array.extents[0]) + abs(k)
    result: Array = native_form(np.zeros)((size, size), array.dtype)
    line = diagonal(result, k)
    # The diagonal is read-only, so write through a window with the same index.
    result.window(line.position, array.extents).write(array.read())
    return result


def contiguous(array: Array, order: str) -> Array:
    """The array itself if it is contiguous in this order, "C" or "F", and otherwise such a copy."""
    source = array if order == "C" else transpose(array)
    view = core.View(source, np.ascontiguousarray)
    if (flag := is_contiguous(source)) == TRUE:
        return array
    made = _perhaps_view(view, source.extents) if flag is None else _view_if(flag, source, view)
    if order == "F" and len(array.extents) > 1:
        current().plan[core.LayoutPlan].lays_out = True
    return made if order == "C" else transpose(made)


@implements(np.shape)
def shape(a: Any) -> tuple[Any, ...]:
    return tuple(map(integer, as_array(a).extents))


@implements(np.ndim)
def _ndim(a: Any) -> int:
    return len(as_array(a).extents)


@implements(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    extents = as_array(a).extents
    if not core.holds_tracer(axis):
        np.size(np.empty((0,) * len(extents)), axis)  # Only newer versions take several axes.
    return integer(ir.product(extents[k] for k in several_axes(axis, len(extents))))
