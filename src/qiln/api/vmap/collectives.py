"""The functions by which the elements of a batch communicate, over the `axis_name` of a `vmap`.

>>> share = lambda x: x / qiln.lax.psum(x, "batch")
>>> print(qiln.vmap(share, axis_name="batch")(np.array([1.0, 3.0])))
[0.25 0.75]

Each is a `collective` node, which sums or gathers a value, and ordinary code on what that gives.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qiln import ops
from qiln.api import core
from qiln.api.core import Function
from qiln.api.lax import run
from qiln.ir import INT64, DType, Size, Type, Var
from qiln.trace.calls import aware, call
from qiln.trace.core import Tracer, active, current, integer, is_weak, wrap


class Axis(NamedTuple):
    """The batch of a `vmap` around the code that is being traced."""

    name: Hashable
    size: Size
    counter: Size
    derivatives: int
    """How many derivatives were open when it began."""


class OpenAxes:
    def __init__(self) -> None:
        self.axes: tuple[Axis, ...] = ()
        """From the outermost to the innermost."""


def _axes(axis_name: Any, groups: Any = None) -> list[Axis]:
    """The innermost axis of each name."""
    if groups is not None:
        raise NotImplementedError("axis_index_groups is not supported under vmap, as in JAX")
    trace, names = active.get(), axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    known = {} if trace is None else {axis.name: axis for axis in trace[OpenAxes].axes}
    for name in names:
        if name is None or name not in known:
            raise NameError(f"unbound axis name: {name}. Give it to vmap as its axis_name")
    if len(set(names)) < len(names):
        raise ValueError(f"the axis names {axis_name} name an axis twice")
    return [known[name] for name in names]


def exchanged(value: Any, axis: Axis, gathers: bool) -> Any:
    """The value's sum over the batch, or all of its values along a new first axis."""
    trace, operand, counter = current(), core.operand_of(value), axis.counter.atom
    if not isinstance(counter, Var):
        trace.refuse(
            "Python needs a value that differs across the batch, so the elements of this vmap "
            "run one after another and cannot communicate"
        )
    op = ops.Collective(gathers, trace.derivatives.count > axis.derivatives)
    shape = (axis.size, *operand.shape) if gathers else operand.shape
    result = trace.emit(op, [operand, counter], Type(operand.dtype, shape))
    return core.fresh(result) if shape else wrap(result, is_weak(value))


def _each(function: Function, x: Any) -> Any:
    x = core.as_arrays(core.unified(x))
    return core.with_values(x, map(function, core.values_in(x, "the argument of a collective")))


def _count(axes: Sequence[Axis]) -> Any:
    return math.prod(integer(axis.size) for axis in axes)


def _total(axes: Sequence[Axis], value: Any) -> Any:
    if not isinstance(value, Tracer):  # So `psum(1, name)` is a size, and can be used in shapes.
        return value * _count(axes)
    if core.dtype(value).kind == "b":
        value = core.fresh(ops.convert(current(), core.operand_of(value), INT64))
    return functools.reduce(functools.partial(exchanged, gathers=False), axes, value)


@aware
def psum(x: Any, axis_name: Any, *, axis_index_groups: None = None) -> Any:
    """The sum of a tree of values over the batch of this name, or of a tuple of names."""
    return _each(functools.partial(_total, _axes(axis_name, axis_index_groups)), x)


@aware
def pmean(x: Any, axis_name: Any, *, axis_index_groups: None = None) -> Any:
    """The mean of a tree of values over the batch of this name."""
    axes = _axes(axis_name, axis_index_groups)
    return _each(lambda value: run(np.divide, _total(axes, value), _count(axes)), x)


def _limit(dtype: DType, is_lowest: bool) -> Any:
    if dtype.kind == "b":
        return not is_lowest
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max)
    return dtype.type(-np.inf if is_lowest else np.inf)


def _extreme(function: Function, axes: Sequence[Axis], value: Any) -> Any:
    # What does not differ across the batch is computed even if that is empty.
    options = {"axis": 0, "initial": _limit(core.dtype(value), function is np.max)}
    for axis in axes:
        value = call(function, [exchanged(value, axis, gathers=True)], options)
    return value


@aware
def pmax(x: Any, axis_name: Any, *, axis_index_groups: None = None) -> Any:
    """The maximum of a tree of values over the batch of this name."""
    return _each(functools.partial(_extreme, np.max, _axes(axis_name, axis_index_groups)), x)


@aware
def pmin(x: Any, axis_name: Any, *, axis_index_groups: None = None) -> Any:
    """The minimum of a tree of values over the batch of this name."""
    return _each(functools.partial(_extreme, np.min, _axes(axis_name, axis_index_groups)), x)


@aware
def all_gather(
    x: Any, axis_name: Any, *, axis_index_groups: None = None, axis: int = 0, tiled: bool = False
) -> Any:
    """All the batch's values, stacked along a new `axis`, or if `tiled` joined along that one."""
    axes, axis = _axes(axis_name, axis_index_groups), operator.index(axis)

    def gathered(value: Any) -> Any:
        shape, rank = list(map(integer, core.type_of(value).shape)), core.rank(value) + (not tiled)
        if not -rank <= axis < rank:
            raise ValueError(f"all_gather cannot gather {core.type_text(value)} along axis {axis}")
        for each in reversed(axes):
            value = exchanged(value, each, gathers=True)
        value = run(np.moveaxis, run(np.reshape, value, (_count(axes), *shape)), 0, axis % rank)
        if not tiled:
            return value
        shape[axis] = shape[axis] * _count(axes)
        return run(np.reshape, value, tuple(shape))

    return _each(gathered, x)


@aware
def axis_index(axis_name: Any) -> Any:
    """This element's position in the batch of this name. Several names count in C order."""
    position = Size.of(0)
    for axis in _axes(axis_name):
        position = position * axis.size + axis.counter
    return integer(position)


@aware
def axis_size(axis_name: Any) -> Any:
    """The size of the batch of this name."""
    return _count(_axes(axis_name))
