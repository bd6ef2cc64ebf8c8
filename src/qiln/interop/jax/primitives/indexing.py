"""The primitives whose indices are data. No index is an error: it is clamped, or else ignored.

With one index, each is a view or an update in place. With many, it is a `gather` or a `scatter`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from qiln import ir, ops
from qiln.interop.jax.primitives.shapes import broadcast, reshaped
from qiln.interop.jax.primitives.table import Equation, rule
from qiln.ir import INT64, ONE, TRUE, ZERO, Const, Failure, Operand, Shape, Size, identity_index
from qiln.numpy.base import new_array
from qiln.trace.core import Array, as_operand, current
from qiln.trace.numbers import compare_sizes, require

_EMPTY = Failure(IndexError, "index is out of bounds for an axis with size {0}")
_COMBINE = {
    "scatter": None,
    "scatter-add": "add",
    "scatter-sub": "add",
    "scatter-mul": "multiply",
    "scatter-min": "minimum",
    "scatter-max": "maximum",
}


def _last_start(length: Size, width: Size) -> Size:
    """The highest position at which a window of this width fits."""
    require(compare_sizes("less_equal", width, length), _EMPTY, sizes=[length])
    return length - width


def _is_inside(start: Operand, last: Size) -> Operand:
    trace = current()
    if not start.shape and all(map(trace.facts.nonnegative, (s := ir.size_of(start), last - s))):
        return TRUE
    above = ops.ufunc(trace, "greater_equal", start, Const(0, INT64))
    below = ops.ufunc(trace, "less_equal", start, ops.size(trace, last))
    return ops.ufunc(trace, "bitwise_and", above, below)


def _clamped(start: Operand, last: Size) -> Operand:
    if _is_inside(start, last) == TRUE:
        return start
    trace = current()
    positive = ops.ufunc(trace, "maximum", start, Const(0, INT64))
    return ops.ufunc(trace, "minimum", positive, ops.size(trace, last))


def _all(conditions: Sequence[Operand]) -> Operand:
    open_ones = [each for each in conditions if each != TRUE] or [TRUE]
    return reduce(lambda a, b: ops.ufunc(current(), "bitwise_and", a, b), open_ones)


def _only_element(value: Operand) -> Operand:
    """It looks through the array that JAX puts a number in, so that none has to be made."""
    node = current().definitions.get(value)  # type: ignore[arg-type]
    if value.shape and node and isinstance(node.op, ops.Copy):
        return _only_element(node.operands[0])
    return ops.view(current(), value, (ZERO,) * len(value.shape))


def _components(indices: Array) -> list[Operand]:
    """The starts along each indexed axis, which JAX stacks along the last axis of `indices`."""
    trace, (*batch, count) = current(), indices.extents
    node = trace.definitions.get(indices.read())  # type: ignore[arg-type]
    if not batch and count == 1:
        parts = [_only_element(indices.read())]
    elif (
        not batch
        and node
        and isinstance(node.op, ops.Concatenate)
        and all(piece.shape == (ONE,) for piece in node.operands)
    ):
        parts = list(map(_only_element, node.operands))
    else:
        places = (Size.of(k) for k in range(count.constant or 0))
        parts = [
            indices.window((*identity_index(len(batch)), k), tuple(batch)).read() for k in places
        ]
    return [ops.convert(trace, part, INT64) for part in parts]


def _window_at(x: Array, starts: Sequence[Array], shape: Shape) -> Shape:
    parts = zip(starts, x.extents, shape, identity_index(len(shape)), strict=True)
    return tuple(
        ir.size_of(_clamped(as_operand(start, INT64), _last_start(length, width))) + axis
        for start, length, width, axis in parts
    )


@rule("dynamic_slice")
def _dynamic_slice(equation: Equation, x: Array, *starts: Array) -> Any:
    return x.window(_window_at(x, starts, equation.type.shape), equation.type.shape)


@rule("dynamic_update_slice")
def _dynamic_update_slice(_: Equation, x: Array, new: Array, *starts: Array) -> Any:
    return ops.update(current(), x.read(), _window_at(x, starts, new.extents), new.read())


def _index(
    x: Array,
    windows: dict[int, int],
    starts: dict[int, Operand],
    batch: Sequence[int],
    shape: Shape,
) -> tuple[Shape, list[Operand]]:
    """The index into `x` for each element of this shape, and the integer arrays that it mentions.

    `windows` gives the axis of the shape that runs along each of the array's, and `batch` those
    that the `starts` vary along.
    """
    index, gathered = [], list[Operand]()
    for k in range(len(x.extents)):
        position = identity_index(len(shape))[windows[k]] if k in windows else ZERO
        if k in starts and starts[k].shape:
            position += Size.of(ir.axis(len(shape) + len(gathered)))
            gathered.append(broadcast(new_array(starts[k]), batch, shape).read())
        elif k in starts:
            position += ir.size_of(starts[k])
        index.append(position)
    return tuple(index), gathered


def _batch_positions(
    axes: Sequence[int], among: Sequence[int], indices: Array
) -> dict[int, Operand]:
    """Along an axis that `vmap` has added, each index starts at its own position."""
    shape, pairs = indices.extents[:-1], zip(axes, among, strict=True)
    return {k: ops.size(current(), identity_index(len(shape))[n], shape) for k, n in pairs}


@rule("gather")
def _gather(equation: Equation, x: Array, indices: Array) -> Any:
    trace, numbers, (dtype, shape) = current(), equation["dimension_numbers"], equation.type
    widths = equation.sizes(equation["slice_sizes"])
    given = dict(zip(numbers.start_index_map, _components(indices), strict=True))
    lasts = {k: _last_start(x.extents[k], widths[k]) for k in given}
    starts = {k: _clamped(start, lasts[k]) for k, start in given.items()}
    batching = numbers.operand_batching_dims
    starts |= _batch_positions(batching, numbers.start_indices_batching_dims, indices)
    kept = [k for k in range(len(widths)) if k not in (*numbers.collapsed_slice_dims, *batching)]
    batch = [k for k in range(len(shape)) if k not in numbers.offset_dims]
    windows = dict(zip(kept, numbers.offset_dims, strict=True))
    index, gathered = _index(x, windows, starts, batch, shape)
    found = (
        ops.gather(trace, x.read(), index, gathered) if gathered else x.window(index, shape).read()
    )
    if equation["mode"].name != "FILL_OR_DROP":
        return found
    inside = _all([_is_inside(start, lasts[k]) for k, start in given.items()])
    inside = broadcast(new_array(inside), batch, shape).read() if inside.shape else inside
    filler = equation["fill_value"] if isinstance(equation.avals[0].dtype, np.dtype) else 0
    return ops.select(trace, inside, found, Const(np.asarray(filler).astype(dtype)[()], dtype))


def _scatter(equation: Equation, x: Array, indices: Array, updates: Any) -> Any:
    trace, numbers, combine = current(), equation["dimension_numbers"], _COMBINE[equation.name]
    if combine is None and equation["update_jaxpr"] is not None:
        raise equation.no_rule("with a function")
    inner, batching = numbers.update_window_dims, numbers.operand_batching_dims
    kept = [k for k in range(len(x.extents)) if k not in (*numbers.inserted_window_dims, *batching)]
    widths = {k: updates.extents[n] for k, n in zip(kept, inner, strict=True)}
    given = dict(zip(numbers.scatter_dims_to_operand_dims, _components(indices), strict=True))
    lasts = {k: x.extents[k] - widths.get(k, ONE) for k in given}
    drops, is_single = equation["mode"].name != "CLIP", len(indices.extents) == 1
    inside = _all([_is_inside(start, lasts[k]) for k, start in given.items()]) if drops else TRUE
    if is_single or not drops:
        ends = {k: _last_start(x.extents[k], widths.get(k, ONE)) for k in given}
        given = {k: _clamped(start, ends[k]) for k, start in given.items()}
    updates = new_array((-updates if equation.name == "scatter-sub" else updates).read())
    if is_single:
        index, _ = _index(x, dict(zip(kept, inner, strict=True)), given, (), updates.extents)
        old, new = x.window(index, updates.extents).read(), updates.read()
        new = ops.ufunc(trace, combine, old, new) if combine else new
        new = new if inside == TRUE else ops.select(trace, inside, new, old)
        return ops.update(trace, x.read(), index, new)

    # The updates become one row for each index, so that those out of bounds can be left out.
    given |= _batch_positions(batching, numbers.scatter_indices_batching_dims, indices)
    count = ir.product(indices.extents[:-1])
    batch = [k for k in range(len(updates.extents)) if k not in inner]
    rows = reshaped(np.transpose(updates, (*batch, *inner)), (count, *widths.values()))
    columns = [rows.read(), *(reshaped(new_array(s), (count,)).read() for s in given.values())]
    if inside != TRUE:
        chosen = ops.nonzero(trace, reshaped(new_array(inside), (count,)).read())
        columns = [_rows(column, chosen) for column in columns]
    values, windows = columns[0], {k: n for n, k in enumerate(kept, 1)}
    index, gathered = _index(
        x, windows, dict(zip(given, columns[1:], strict=True)), [0], values.shape
    )
    return ops.scatter(trace, x.read(), index, values, gathered, combine)


def _rows(table: Operand, chosen: Operand) -> Operand:
    shape = (*chosen.shape, *table.shape[1:])
    index = (Size.of(ir.axis(len(shape))), *identity_index(len(shape))[1:])
    return ops.gather(current(), table, index, [broadcast(new_array(chosen), [0], shape).read()])


rule("scatter", "scatter-add", "scatter-sub")(_scatter)
rule("scatter-mul", "scatter-min", "scatter-max", jax_derivative=True)(_scatter)
