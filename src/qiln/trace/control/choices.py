"""Operations on a `Choice`: one of several objects, picked at run time.

`stages[i]` is one, and so is `best` if it may be None. An operation on it becomes a branch with one
arm for each object, and the arms' results are joined. Instances of one class of the user's can
share an arm: their methods are traced once, and their attributes become tables. Numbers need no
branch at all. Once `i` is checked, `(2.0, 3.0, 5.0)[i]` is:

    %6: f64[3] = constant<data=[2.0, 3.0, 5.0]>
    %7: f64 = view %6[%2]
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
from qiln.trace.values import DEAD, Choice, Conflict, Variable, identity, read, without_dead


def subscript(items: Sequence[Any], index: Any) -> Any:
    """`items[index]`, checked as Python checks it."""
    position, count = as_size(index), len(items)
    position = if_negative(position, position + count, position)
    inside = compare_sizes("less_equal", ZERO, position), compare_sizes("less", position, count)
    message = f"{type(items).__name__} index out of range: index {{0}} with size {count}"
    require(all_of(inside), Failure(IndexError, message), sizes=[as_size(index)])
    return select(position, items)


def select(index: Size, items: Sequence[Any]) -> Any:
    """The item at an index that is known to be in range, and never to pick a `DEAD` item."""
    if index.constant is not None:
        return items[index.constant]
    live = without_dead(items)
    first, kind = live[0], type(live[0])
    if len(set(map(identity, live))) == 1:
        return first
    if all(map(is_number, live)):
        return _table(index, [first if item is DEAD else item for item in items])
    if isinstance(first, tuple) and all(type(i) is kind and len(i) == len(first) for i in live):
        columns = ([i if i is DEAD else i[k] for i in items] for k in range(len(first)))
        return tree.assemble(kind, (), [select(index, column) for column in columns])
    choice = Choice(index, tuple(items))
    # A branch that does nothing lets its join make one array, or one flat union, of the items.
    if all(isinstance(i, Array) for i in live) or any(isinstance(i, Choice) for i in live):
        return each_object(choice, lambda item: item)
    return choice


def _table(index: Size, numbers: Sequence[Any]) -> Any:
    """`numbers[index]`. Numbers of several types give a union, with a table for each part."""
    kinds = in_order([kind for number in numbers for kind in kinds_of(number)])
    # If each number has its own kind, comparing the index is cheaper than tables.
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
    """Reads one entry of a new table of the numbers. An entry that is None is never read."""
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
    """Equal for the items that can share one arm."""
    if isinstance(item, MethodType):
        return item.__func__, _kind(item.__self__)
    if is_user_class(type(item)) and not isinstance(item, FunctionType | tuple | Enum):
        return type(item)
    return None, identity(item)


def shared_class(choice: Choice) -> type | None:
    """The class of the user's of which all the items are instances, if there is one."""
    kinds = set(map(_kind, without_dead(choice.items)))
    kind = kinds.pop()
    return kind if not kinds and isinstance(kind, type) else None


def _branch(choice: Choice, key: Callable[[Any], Hashable], action: Callable[[Any], Any]) -> Any:
    """Traces the action in one arm for each group of items with the same key."""
    if not isinstance(choice := choice.narrowed(), Choice):
        return action(choice)
    keys = [None if item is DEAD else key(item) for item in choice.items]
    numbers = {each: k for k, each in enumerate(dict.fromkeys(filter(None, keys)))}
    result = Variable("the result for the object that a run-time index picks", DEAD)

    def arm(group: Hashable) -> None:
        pairs = zip(choice.items, keys, strict=True)
        members: list[Any] = [item if each == group else DEAD for item, each in pairs]
        first = without_dead(members)[0]
        if isinstance(first, MethodType):
            owners = [member if member is DEAD else member.__self__ for member in members]
            result.assign(action(MethodType(first.__func__, select(choice.index, owners))))
        else:
            result.assign(action(select(choice.index, members)))

    arms = [DEAD if each is None else numbers[each] for each in keys]
    # The index serves as the selector if each item has the arm of its own number.
    is_direct = len(numbers) > 1 and all(n is DEAD or n == k for k, n in enumerate(arms))
    selector = integer(choice.index) if is_direct else select(choice.index, arms)
    flow.branch(as_operand(selector, INT64), [partial(arm, group) for group in numbers])
    if isinstance(result.value, Conflict) and result.value.selector is not None:
        return result.value  # A plugin's gates, which are an error only if they are used.
    return read(result)


def each_kind(choice: Choice, action: Callable[[Any], Any]) -> Any:
    """Branches on the choice. The action gets one object, or a choice among one class."""
    return _branch(choice, _kind, action)


def each_object(choice: Choice, action: Callable[[Any], Any]) -> Any:
    """Branches on the choice. The action gets each object by itself."""
    return _branch(choice, lambda item: (None, identity(item)), action)


def resolved(values: Sequence[Any], action: Callable[[list[Any]], Any]) -> Any:
    """`action(values)`, in one arm for each combination of the choices among the values."""
    k = next((k for k, value in enumerate(values) if isinstance(value, Choice)), None)
    if k is None:
        return action(list(values))
    before, after = values[:k], values[k + 1 :]
    return each_object(values[k], lambda item: resolved([*before, item, *after], action))
