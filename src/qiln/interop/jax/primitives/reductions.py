"""The primitives that combine or order the elements along axes, or within sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln import ops
from qiln.interop.jax.primitives.shapes import padded, reshaped
from qiln.interop.jax.primitives.table import Equation, rule
from qiln.ir import ZERO, Const, Operand, Shape, Size, identity_index, product
from qiln.numpy.base import new_array
from qiln.trace.core import as_operand, current, integer

_UFUNCS = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}


@rule(*(f"reduce_{name}" for name in _UFUNCS))
def _reduce(equation: Equation, x: Any) -> Any:
    function = _UFUNCS[equation.name.removeprefix("reduce_")]
    return ops.reduce(current(), function, x.read(), equation["axes"])


@rule("argmax", "argmin")
def _position_of_extreme(equation: Equation, x: Any) -> Any:
    return getattr(np, equation.name)(x, *equation["axes"])


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _accumulate(equation: Equation, x: Any) -> Any:
    axis, function = equation["axis"], _UFUNCS.get(equation.name.removeprefix("cum"))
    x = np.flip(x, axis) if equation["reverse"] else x
    if function is None:
        totals: Any = np.logaddexp.accumulate(x, axis)
    else:
        totals = new_array(ops.accumulate(current(), function, x.read(), axis))
    return np.flip(totals, axis) if equation["reverse"] else totals


@rule("sort")
def _sort(equation: Equation, *arrays: Any) -> Any:
    axis = equation["dimension"]
    if len(arrays) == 1:
        return np.sort(arrays[0], axis, kind="stable")
    # One stable sort for each key, from the least significant.
    for k in reversed(range(equation["num_keys"])):
        order = np.argsort(arrays[k], axis, kind="stable")
        arrays = tuple(np.take_along_axis(x, order, axis) for x in arrays)
    return arrays


@rule("top_k")
def _top(equation: Equation, x: Any) -> Any:
    axis = -1 if equation["axis"] is None else equation["axis"]
    # Sorting the reversed axis, and reversing that, keeps equal elements in their order.
    backwards: Any = np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    first = backwards.window(identity_index(len(x.extents)), equation.type.shape)
    order = integer(x.extents[axis] - 1) - first
    return np.take_along_axis(x, order, axis), order


def _windows(
    equation: Equation,
    x: Any,
    filler: Operand,
    widths: Shape,
    counts: Shape,
    names: Sequence[str],
) -> Any:
    """The sliding windows over the last axes. Those become `counts`, and `widths` follow them.

    `names` are those of the parameters that dilate the array and the windows.
    """
    lead = len(x.extents) - len(widths)
    strides, spacing, dilation = (equation.sizes(equation[n]) for n in ("window_strides", *names))
    edges = zip(map(equation.sizes, equation["padding"]), spacing, strict=True)
    amounts = [*[(ZERO,) * 3] * lead, *((*pair, step - 1) for pair, step in edges)]
    shape = (*x.extents[:lead], *counts, *widths)
    axes, rank = identity_index(len(shape)), len(x.extents)
    moved = (axes[lead + k] * strides[k] + axes[rank + k] * dilation[k] for k in range(len(widths)))
    return padded(x, filler, amounts).window((*axes[:lead], *moved), shape)


@rule("reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _reduce_windows(equation: Equation, x: Any) -> Any:
    function, rank = _UFUNCS[equation.name.removeprefix("reduce_window_")], len(x.extents)
    widths, names = (
        equation.sizes(equation["window_dimensions"]),
        ("base_dilation", "window_dilation"),
    )
    filler = ops.identity(function, x.dtype)
    windows = _windows(equation, x, filler, widths, equation.type.shape, names)
    return ops.reduce(current(), function, windows.read(), range(rank, 2 * rank))


@rule("conv_general_dilated")
def _convolve(equation: Equation, x: Any, kernel: Any) -> Any:
    if (equation["feature_group_count"], equation["batch_group_count"]) != (1, 1):
        raise equation.no_rule("with groups")
    (dtype, shape), (ours, theirs, results) = equation.type, equation["dimension_numbers"]
    # Both now have the axes (batch or output feature, input feature, *space).
    x = new_array(as_operand(np.transpose(x, ours), dtype))
    kernel = new_array(as_operand(np.transpose(kernel, theirs), dtype))
    batch, features, *counts = (shape[k] for k in results)
    widths, names = kernel.extents[2:], ("lhs_dilation", "rhs_dilation")
    windows = _windows(equation, x, Const(0, dtype), widths, tuple(counts), names)
    depth = product(kernel.extents[1:])
    patches = reshaped(np.moveaxis(windows, 1, 1 + len(counts)), (batch * product(counts), depth))
    sums: Any = np.matmul(patches, reshaped(kernel, (features, depth)).T)
    by_feature = np.moveaxis(reshaped(sums, (batch, *counts, features)), -1, 1)
    return np.transpose(by_feature, np.argsort(results).tolist())


@rule("dot_general")
def _dot(equation: Equation, x: Any, y: Any) -> Any:
    (dtype, shape), (summed, batches) = equation.type, equation["dimension_numbers"]
    x, y = (new_array(as_operand(each, dtype)) for each in (x, y))
    free = [
        [k for k in range(len(each.extents)) if k not in (*summed[side], *batches[side])]
        for side, each in enumerate((x, y))
    ]

    def as_matrices(array: Any, batch: Sequence[int], *groups: Sequence[int] | None) -> Any:
        """Each group of axes becomes one. A vector has None for the one that it lacks."""
        present = [group for group in groups if group is not None]
        order = (*batch, *(k for group in present for k in group))
        merged = (product(array.extents[k] for k in group) for group in present)
        sizes: list[Size] = [*(array.extents[k] for k in batch), *merged]
        return reshaped(np.transpose(array, order), sizes)

    rows, columns = (axes if axes or batches[0] else None for axes in free)
    left = as_matrices(x, batches[0], rows, summed[0])
    right = as_matrices(y, batches[1], summed[1], columns)
    is_outer = not summed[0] and rows is not None and columns is not None
    result = (np.multiply if is_outer else np.matmul)(left, right)
    return reshaped(result, shape) if shape else result
