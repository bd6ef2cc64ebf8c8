"""The rule of `vmap`. It traces a loop over the batch, so the function needs no batched form.

If the iterations are independent, `transforms.map_over` then turns the loop into array ops.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln.api.core import (
    assigned,
    at,
    escaped,
    fresh,
    is_leaf,
    is_value,
    matched,
    rank,
    type_text,
    unified,
)
from qiln.api.jit import pickled_as
from qiln.api.lax import Stacking, common_size, row_of
from qiln.api.vmap.collectives import Axis, OpenAxes
from qiln.ir import Size, tree
from qiln.numpy.base import new_shape
from qiln.trace.calls import adopt, call
from qiln.trace.control import describe
from qiln.trace.core import Array, current, of_same_library
from qiln.trace.python import rearranged
from qiln.trace.values import Object

NO_AXIS = "vmap must have at least one argument with an axis to map, or an axis_size"


class Axes(NamedTuple):
    in_axes: Any
    out_axes: Any
    axis_size: Any
    axis_name: Any = None


def in_order(axes: Any, structure: Any, name: str) -> list[tuple[str, int | None, Any]]:
    """Each number and array with its path and its axis. One axis may stand for a whole subtree."""
    found = {}
    for path, axis, part in matched(axes, structure):
        if not is_leaf(axis):
            raise ValueError(
                f"vmap {name} must be a tree prefix of the values, but{at(path)} it has "
                f"{describe(axis)} for {describe(part)}"
            )
        for inner, leaf, _ in matched(part, part, path):
            if is_value(leaf) or (isinstance(leaf, Object) and name == "out_axes"):
                found[inner] = None if axis is None else operator.index(axis)
            elif axis is not None and name == "in_axes" and not isinstance(leaf, str | None):
                raise TypeError(
                    f"vmap cannot map over {describe(leaf)}{at(inner)}. Give it the axis None"
                )
    # The order is that of the values. The dicts in `axes` may have another.
    return [(p, found[p], leaf) for p, leaf, _ in matched(structure, structure) if p in found]


def inconsistent(first: str, second: str) -> str:
    """The message for two batch sizes that differ, as a template for those sizes."""
    a, b = escaped(first), escaped(second)
    return f"vmap got inconsistent sizes for the axes to map: {a} has {{0}}, and {b} has {{1}}"


def _batch_size(mapped: dict[str, Array], given: Any) -> Size:
    sizes = [] if given is None else [("axis_size", new_shape([given])[0])]
    sizes += [(name, array.extents[0]) for name, array in mapped.items()]
    if not sizes:
        raise ValueError(NO_AXIS)
    first, count = sizes[0]
    for name, size in sizes[1:]:
        common_size([count, size], inconsistent(first, name))
    return count


def mapped_axes(
    axes: Axes, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, int | None, Any]]:
    """Each number and array in a call, with its name and the axis to map."""
    if isinstance(axes.in_axes, tuple) and len(axes.in_axes) != len(args):
        raise ValueError(
            f"vmap in_axes must have one entry for each of the {len(args)} positional arguments, "
            f"but has {len(axes.in_axes)}"
        )
    for name, in_axes, part in (("args", axes.in_axes, args), ("kwargs", 0, kwargs)):
        for path, axis, value in in_order(in_axes, part, "in_axes"):
            if axis is not None and not -rank(value) <= axis < rank(value):
                raise ValueError(
                    f"vmap cannot map axis {axis} of {name}{path}, which is {type_text(value)}"
                )
            yield name + path, axis, value


@pickled_as("vmap", Axes)
def vectorized(function: Any, axes: Axes, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tuple(map(unified, args)), {name: unified(v) for name, v in kwargs.items()}
    found = mapped_axes(axes, args, kwargs)
    # The arrays to map, by their paths, each with the batch as its first axis.
    mapped = {name: np.moveaxis(v, axis, 0) for name, axis, v in found if axis is not None}
    count = _batch_size(mapped, axes.axis_size)

    def element(part: Any, path: str, counter: Size) -> Any:
        # A subtree with nothing to map is passed as the same object, so writes to it are seen.
        if not any(key == path or key.startswith((f"{path}[", f"{path}.")) for key in mapped):
            return part
        items = tree.children(part)
        if items is None:
            return of_same_library(part, row_of(mapped[path], counter))
        kind = type(part)
        parts = [element(v, path + tree.path_step(kind, k), counter) for k, v in items.items()]
        return adopt(tree.assemble(kind, list(items), parts))

    def body(counter: Size) -> Any:
        trace = current()
        given = element(args, "args", counter), element(kwargs, "kwargs", counter)
        axis = Axis(axes.axis_name, count, counter, trace.derivatives.count)
        with assigned(trace[OpenAxes], axes=(*trace[OpenAxes].axes, axis)):
            return call(function, *given)

    loop = Stacking(count, body, {}, batched=True)
    # Each result has the batch as its first axis. Move that to where `out_axes` wants it.
    result, varies, moved = loop.stacked(), enumerate(loop.varies), {}
    for path, axis, value in in_order(axes.out_axes, result, "out_axes"):
        if isinstance(value, Object):
            moved[id(value)] = rearranged(value, axis, 1)
            continue
        position, is_varying = next(varies)
        if is_varying and axis is None:
            raise ValueError(
                f"vmap has out_axes=None{at(path)}, but that result depends on the batch"
            )
        if axis is not None:
            placed = np.moveaxis(value, 0, axis)
        else:  # An empty batch has no first row, but has what is hoisted out of it.
            placed = fresh(loop.hoisted[position]) if position in loop.hoisted else value[0]
        moved[id(value)] = of_same_library(value, placed)
    return adopt(tree.map_leaves(lambda leaf: moved.get(id(leaf), leaf), result))
