"""`vmap`. It means a loop over the batch, and is traced as one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln.api.stacking import Stacking, row_of
from qiln.api.staging import transformed
from qiln.api.values import at, is_leaf, is_value, matched, rank, type_text, with_values
from qiln.ir import Failure, Size, tree
from qiln.numpy.operands import new_shape, require_equal
from qiln.trace.foreign import adopt
from qiln.trace.merge import describe
from qiln.trace.objects import aware, call
from qiln.trace.tracers import Array


class _Axes(NamedTuple):
    inputs: Any
    outputs: Any
    size: Any


def _axes_of(axes: Any, structure: Any, name: str) -> Iterator[tuple[str, int | None, Any]]:
    """Each number and array with its path and its axis. One axis may stand for a whole subtree."""
    for path, axis, part in matched(axes, structure):
        if not is_leaf(axis):
            raise ValueError(
                f"vmap {name} must be a tree prefix of the values, but{at(path)} it has "
                f"{describe(axis)} for {describe(part)}"
            )
        for inner, leaf, _ in matched(part, part, path):
            if is_value(leaf):
                yield inner, None if axis is None else operator.index(axis), leaf
            elif axis is not None and name == "in_axes" and not isinstance(leaf, str | None):
                raise TypeError(
                    f"vmap cannot map over {describe(leaf)}{at(inner)}. Give it the axis None"
                )


def _in_order(axes: Any, structure: Any, name: str) -> list[tuple[str, int | None, Any]]:
    """As the values come in the tree, whose dicts may be in another order than those of `axes`."""
    found = {path: axis for path, axis, _ in _axes_of(axes, structure, name)}
    return [(p, found[p], leaf) for p, leaf, _ in matched(structure, structure) if is_value(leaf)]


def _batch_size(mapped: Sequence[tuple[str, Array]], given: Any) -> Size:
    sizes = [] if given is None else [("axis_size", new_shape([given])[0])]
    sizes += [(name, array.extents[0]) for name, array in mapped]
    if not sizes:
        raise ValueError(
            "vmap must have at least one argument with an axis to map, or an axis_size"
        )
    first, count = sizes[0]
    for name, size in sizes[1:]:
        a, b = (text.replace("{", "{{").replace("}", "}}") for text in (first, name))
        message = (
            f"vmap got inconsistent sizes for the axes to map: {a} has {{0}}, and {b} has {{1}}"
        )
        require_equal([(count, size)], Failure(ValueError, message), [count, size])
    return count


def _vectorized(function: Any, axes: _Axes, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(axes.inputs, tuple) and len(axes.inputs) != len(args):
        raise ValueError(
            f"vmap in_axes must have one entry for each of the {len(args)} positional arguments, "
            f"but has {len(axes.inputs)}"
        )
    given = {"args": tuple(args), "kwargs": dict(kwargs)}
    in_axes = {"args": axes.inputs, "kwargs": 0}
    mapped: dict[str, Array] = {}
    for name, part in given.items():
        for path, axis, value in _in_order(in_axes[name], part, "in_axes"):
            if axis is not None and not -rank(value) <= axis < rank(value):
                raise ValueError(
                    f"vmap cannot map axis {axis} of {name}{path}, which is {type_text(value)}"
                )
            if axis is not None:
                mapped[name + path] = np.moveaxis(value, axis, 0)
    count = _batch_size(list(mapped.items()), axes.size)

    def element(part: Any, path: str, counter: Size) -> Any:
        if not any(key == path or key.startswith((f"{path}[", f"{path}.")) for key in mapped):
            return part
        items = tree.children(part)
        if items is None:
            return row_of(mapped[path], counter)
        kind = type(part)
        parts = [element(v, path + tree.path_step(kind, k), counter) for k, v in items.items()]
        return adopt(tree.assemble(kind, list(items), parts))

    def body(counter: Size) -> Any:
        return call(function, *(element(part, name, counter) for name, part in given.items()))

    loop = Stacking(count, body, {}, batched=True)
    result, moved = loop.stacked(), []
    for (path, axis, value), varies in zip(
        _in_order(axes.outputs, result, "out_axes"), loop.varies, strict=True
    ):
        if axis is None and varies:
            raise ValueError(
                f"vmap has out_axes=None{at(path)}, but that result depends on the batch"
            )
        moved.append(value[0] if axis is None else np.moveaxis(value, 0, axis))
    return with_values(result, moved)


@aware
def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Any = None
) -> Callable[..., Any]:
    """A function that maps `fun` over an axis of its arguments, and stacks the results.

    Args:
        in_axes: The axis to map, or None to pass an argument whole. It may be a tuple with an entry
            for each positional argument, and an entry may be a tree. Keyword arguments use axis 0.
        out_axes: Where the batch goes in each result. None is for a result that does not vary.
        axis_size: The size of the batch, which is needed only if nothing is mapped.
    """
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    if not isinstance(in_axes, tuple) and not is_leaf(in_axes):
        raise TypeError("vmap in_axes must be an int, None, or a tuple with an entry per argument")
    for leaf in tree.leaves((in_axes, out_axes)):
        if leaf is not None and (isinstance(leaf, bool) or not hasattr(leaf, "__index__")):
            raise TypeError(
                f"vmap in_axes and out_axes must hold ints and None, not {describe(leaf)}"
            )
    return transformed(_vectorized, fun, _Axes(in_axes, out_axes, axis_size))
