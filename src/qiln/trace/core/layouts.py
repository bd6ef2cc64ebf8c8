"""Gives new arrays the order in memory that NumPy gives them.

A storage is always in C order, so an array in another order is a transposing window on one.
NumPy itself chooses the order: a *rule* is run on *samples*, which are tiny arrays whose axes lie
in memory as the operands' do.

Most programs never show the order of `x.T * 2`, and a loop that carries arrays of two orders is
slower. So such a result is first held in C order, and its storage only notes NumPy's. Where that is
not enough, as for a write through a reshape, the trace starts again with `LayoutPlan.lays_out`. A
Fortran argument or `order="F"` sets that from the start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import Axis, Operand, Size, axis, identity_index, without_factors
from qiln.trace.core.context import current
from qiln.trace.core.storage import LayoutPlan, Layouts, Order, Storage
from qiln.trace.core.tracers import Array, order_of, permuted, sorted_axes, wrap

Rule = Callable[..., Any]
"""Makes a new array from samples, in the order that NumPy's result would have."""
_BASE = 15
"""The base of an order's code. Fourteen such digits fit in a 64-bit integer."""
_Step = tuple[int, Size]
"""The outermost axis of the storage that a step moves along, and how far it moves there."""


def is_c_ordered(value: Any) -> bool:
    """A quick test for the usual case. False means only that the axes need a closer look."""
    if not isinstance(value, Array) or len(value.extents) < 2:
        return True
    storage, moving = value.storage, []
    if value.flattened or storage.order != tuple(range(len(value.position))):
        return False
    for size in value.position:
        axes = [leaf.number for leaf in size.leaves if isinstance(leaf, Axis)]
        if len(axes) > 1:
            return False
        moving += [k for k in axes if value.extents[k] != 1]
    return moving == [k for k, size in enumerate(value.extents) if size != 1]


def long_axes(array: Array) -> list[int]:
    """The axes that may have several elements. The others have no place in the order."""
    return [k for k, size in enumerate(array.extents) if not current().facts.nonnegative(1 - size)]


def _covers(step: _Step, other: _Step) -> bool:
    """Whether the first step is sure to be no shorter in memory."""
    if step[0] != other[0]:
        return step[0] < other[0]
    # A reshape multiplies each step by the lengths of the axes inside it.
    (atoms, count), (factors, least) = step[1].terms[0], other[1].terms[0]
    return abs(count) >= abs(least) and all(atoms.count(a) >= factors.count(a) for a in factors)


def stride_ranks(array: Array) -> dict[int, int] | None:
    """For each long axis that is not broadcast, how many have a shorter stride. None if unknown."""
    order, steps = (0,) if array.flattened else array.storage.order, dict[int, _Step]()
    index = array.position if order is None else [array.position[j] for j in order]
    for k in long_axes(array):
        moves = (without_factors(size.coefficient(axis(k)), lambda *_: True) for size in index)
        # The outermost storage axis that it moves along dominates its stride.
        if step := next((pair for pair in enumerate(moves) if pair[1] != 0), None):
            steps[k] = step
    pairs = [(a, b) for a in steps.values() for b in steps.values()]
    is_ordered = order is not None and all(_covers(a, b) or _covers(b, a) for a, b in pairs)
    if len(steps) > 1 and not is_ordered:
        return None
    return {k: sum(not _covers(b, a) for b in steps.values()) for k, a in steps.items()}


def sample(value: Any, guess: Any = None) -> np.ndarray | None:
    """A tiny array of ones with the value's layout, and two elements along each long axis.

    If the layout is unknown it has the order `guess`, "C" or "F". With no guess the result is None.
    """
    if not isinstance(value, Array):
        return np.ones((), np.intp)
    long, rank = long_axes(value), len(value.extents)
    shape = [2 if k in long else 1 for k in range(rank)]
    if (ranks := stride_ranks(value)) is None:
        return None if guess is None else np.ones(shape, value.dtype, guess)
    # Strides are powers of two in the order of their ranks. A broadcast axis has stride 0.
    memory = np.ones(2 ** len(long) * 2, value.dtype)
    strides = [memory.itemsize << ranks[k] if k in ranks else 0 for k in range(rank)]
    return np.ndarray(shape, value.dtype, memory, 0, strides)


def chosen_order(rule: Rule, *values: Any) -> Order | None:
    """The order that the rule gives. None if that depends on a layout that is unknown."""
    samples = list(map(sample, values))
    if all(each is not None for each in samples):
        return order_of(rule(*samples))
    # The unknown layouts are taken not to matter if C and Fortran order give the same answer.
    first, second = (order_of(rule(*(sample(v, guess) for v in values))) for guess in "CF")
    return first if first == second else None


def _transposed(operand: Operand, order: Order) -> Operand:
    index = tuple(identity_index(len(order))[order.index(k)] for k in range(len(order)))
    view = ops.view(current(), operand, index, tuple(operand.shape[k] for k in order))
    # A bare view would have the operand stored in its own order first.
    return ops.copy(current(), view)


def in_memory(array: Array, order: Order) -> Operand:
    """The array with its axes in this order, which may be just its storage."""
    if len(array.position) == len(order) and not array.flattened:
        whole = permuted(array.storage, order)
        if (whole.position, whole.extents) == (array.position, array.extents):
            return array.storage.read()
    return _transposed(array.read(), order)


def laid_out(operand: Operand, order: Order | None) -> Array:
    """A new array whose axes lie in memory in this order."""
    trace, long = current(), [k for k in order or () if operand.shape[k] != 1]
    if len(operand.shape) < 2 or (order is not None and long == sorted(long)):
        return Array(Storage(operand))
    if order is None or not trace.plan[LayoutPlan].lays_out:
        trace[Layouts].has_deferred_layouts |= order is not None
        return held_in_c_order(operand, order)
    return permuted(Storage(_transposed(operand, order)), order)


def held_in_c_order(operand: Operand, order: Order | None) -> Array:
    """A new array that is stored in C order, and only notes that NumPy's has this order."""
    storage = Storage(operand, ordered=False)
    storage.order = order if storage.order is None else storage.order
    return Array(storage)


def elementwise(*samples: np.ndarray) -> Any:
    """The rule of ufuncs, and of all else that lets NumPy's iterator allocate its result."""
    return np.nditer([*samples, None]).operands[-1]


def laid_like(operand: Operand, *values: Any, rule: Rule = elementwise) -> Any:
    """A scalar, or a new array that the rule makes from these values. C order must give C order."""
    if len(operand.shape) < 2 or all(map(is_c_ordered, values)):
        return wrap(operand)
    order = chosen_order(rule, *values)
    # A ufunc's `out` or `where` may add leading axes.
    extra = len(operand.shape) - len(order or ())
    return laid_out(operand, order and (*range(extra), *(k + extra for k in order)))


def known_order(array: Array) -> Order | None:
    """The axes from the outermost in. One that is broadcast keeps its place."""
    if is_c_ordered(array):
        return tuple(range(len(array.extents)))
    ranks = stride_ranks(array)
    return None if ranks is None else sorted_axes(ranks, len(array.extents))


def code_of(storage: Storage) -> Size:
    """Its order as a number for a join to carry, with a digit for each axis. 0 means C order."""
    order = storage.order
    if order is None or len(order) != len(storage.type.shape) or len(order) > _BASE - 1:
        return storage.order_code
    code = sum(k * _BASE**n for n, k in enumerate(order))
    return Size.of(0 if order == tuple(sorted(order)) else code)


def in_coded_order(array: np.ndarray, code: int) -> np.ndarray:
    """At run time, the array in the order that `code_of` has encoded."""
    order = tuple(code // _BASE**n % _BASE for n in range(array.ndim))
    return copied(array, order) if code else array


def needs_strides(array: Array) -> bool:
    """Whether no copy can have its layout: it is broadcast, or its steps depend on the path."""
    if is_c_ordered(array):
        return False
    if (ranks := stride_ranks(array)) is None:
        return array.is_merged and array.storage.order is not None
    return array.read_only and len(ranks) < len(long_axes(array))


def copied(array: np.ndarray, order: Order | None) -> np.ndarray:
    """At run time, a copy in this order, or in C order if there is none."""
    return array.transpose(order).copy().transpose(np.argsort(order)) if order else array.copy()
