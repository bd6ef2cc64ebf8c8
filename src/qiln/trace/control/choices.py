"""One of several objects, picked at run time, as `stages[i]` is, or `best` if it may be None.

Whatever is done with it is done for each kind of object in a branch. Objects of one class are one
kind: their methods are traced once, and their attributes become tables.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, INT64, ZERO, DType, Failure, Size, tree
from qiln.trace.control import flow
from qiln.trace.core import (
    Array,
    Tracer,
    as_operand,
    as_size,
    current,
    integer,
    is_number,
    is_user_class,
    wrap,
)
from qiln.trace.numbers import (
    all_of,
    assembled,
    bounds_of,
    compare_sizes,
    flag_of,
    if_negative,
    in_order,
    kinds_of,
    layout,
    mix,
    payload_of,
    require,
)
from qiln.trace.values import DEAD, Choice, Conflict, Variable, identity, read


def subscript(items: Sequence[Any], index: Any) -> Any:
    """`items[index]`, checked as Python checks it."""
    position, count = as_size(index), len(items)
    position = if_negative(position, position + count, position)
    inside = compare_sizes("less_equal", ZERO, position), compare_sizes("less", position, count)
    message = f"{type(items).__name__} index out of range: index {{0}} with size {count}"
    require(all_of(inside), Failure(IndexError, message), sizes=[as_size(index)])
    return select(position, items)


def select(index: Size, items: Sequence[Any]) -> Any:
    """The item at an index that is known to be in range, and never that of a `DEAD` one."""
    if index.constant is not None:
        return items[index.constant]
    real = [item for item in items if item is not DEAD]
    if len(set(map(identity, real))) == 1:
        return real[0]
    if all(map(is_number, real)):
        return _table(index, [real[0] if item is DEAD else item for item in items])
    if (
        isinstance(real[0], tuple)
        and len({(type(item), len(item)) if isinstance(item, tuple) else None for item in real})
        == 1
    ):
        parts = (
            select(index, [i if i is DEAD else i[k] for i in items]) for k in range(len(real[0]))
        )
        return tree.assemble(type(real[0]), (), list(parts))
    choice = Choice(index, tuple(items))
    if all(isinstance(i, Array) for i in real) or any(isinstance(i, Choice) for i in real):
        return each_object(choice, lambda item: item)
    return choice


def _table(index: Size, numbers: Sequence[Any]) -> Any:
    """Numbers of several types give a union, with a table for each flag and payload."""
    kinds = in_order([kind for number in numbers for kind in kinds_of(number)])
    if 1 < len(kinds) == len(numbers):
        up_to = tuple(compare_sizes("less_equal", index, k) for k in range(len(kinds) - 1))
        return mix([({up_to: k}, number) for k, number in enumerate(numbers)])
    flags = [
        as_operand(_look_up(index, [wrap(flag_of(n, kind)) for n in numbers], BOOL), BOOL)
        for kind in kinds[:-1]
    ]
    payloads = {
        dtype: _look_up(index, [payload_of(number, kinds, dtype) for number in numbers], dtype)
        for dtype in layout(kinds)
    }
    return assembled(kinds, flags, payloads, bounds_of(*numbers))


def _look_up(index: Size, numbers: Sequence[Any], dtype: DType) -> Any:
    """None stands for an entry that is never used."""
    trace, used = current(), [number for number in numbers if number is not None]
    if len(set(map(identity, used))) == 1:
        return used[0]
    known = [0 if number is None or isinstance(number, Tracer) else number for number in numbers]
    table = ops.constant(trace, np.array(known, dtype))
    for k, number in enumerate(numbers):
        if isinstance(number, Tracer):
            table = ops.update(trace, table, (Size.of(k),), as_operand(number, dtype))
    return wrap(ops.view(trace, table, (index,)))


def _kind(item: Any) -> Any:
    if isinstance(item, MethodType):
        return item.__func__, _kind(item.__self__)
    if (
        is_user_class(type(item))
        and not isinstance(item, FunctionType | tuple)
        and not isinstance(item, Enum)
    ):
        return type(item)
    return None, identity(item)


def shared_class(choice: Choice) -> type | None:
    kinds = {_kind(item) for item in choice.items if item is not DEAD}
    kind = kinds.pop()
    return kind if not kinds and isinstance(kind, type) else None


def _branch(choice: Choice, key: Callable[[Any], Hashable], action: Callable[[Any], Any]) -> Any:
    if not isinstance(choice := choice.narrowed(), Choice):
        return action(choice)
    keys = [None if item is DEAD else key(item) for item in choice.items]
    numbers = {each: k for k, each in enumerate(dict.fromkeys(filter(None, keys)))}
    result = Variable("the result for the object that a run-time index picks", DEAD)

    def arm(group: Hashable) -> None:
        members: list[Any] = [
            item if each == group else DEAD for item, each in zip(choice.items, keys, strict=True)
        ]
        first = next(member for member in members if member is not DEAD)
        if isinstance(first, MethodType):
            owners = [member if member is DEAD else member.__self__ for member in members]
            result.assign(action(MethodType(first.__func__, select(choice.index, owners))))
        else:
            result.assign(action(select(choice.index, members)))

    arms = [DEAD if each is None else numbers[each] for each in keys]
    is_direct = all(number is DEAD or number == k for k, number in enumerate(arms))
    selector = (
        integer(choice.index) if is_direct and len(numbers) > 1 else select(choice.index, arms)
    )
    flow.branch(as_operand(selector, INT64), [partial(arm, group) for group in numbers])
    if isinstance(result.value, Conflict) and result.value.selector is not None:
        return result.value  # A plugin's gates, which differ, and are seldom looked at again.
    return read(result)


def each_kind(choice: Choice, action: Callable[[Any], Any]) -> Any:
    """The action gets one object, or a choice among objects of one class."""
    return _branch(choice, _kind, action)


def each_object(choice: Choice, action: Callable[[Any], Any]) -> Any:
    return _branch(choice, lambda item: (None, identity(item)), action)


def resolved(values: Sequence[Any], action: Callable[[list[Any]], Any]) -> Any:
    """Run the action on the values, for each object that a choice among them may be."""
    k = next((k for k, value in enumerate(values) if isinstance(value, Choice)), None)
    if k is None:
        return action(list(values))
    before, after = values[:k], values[k + 1 :]
    return each_object(values[k], lambda item: resolved([*before, item, *after], action))
