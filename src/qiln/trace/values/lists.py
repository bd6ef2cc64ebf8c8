"""Lists whose length or contents are known only at run time.

A list starts as a compile-time one: Python's own, holding traced values. If it turns out to change
in a run-time loop or branch, the trace starts again, and the expression that made it makes a
`RunTimeList` instead. If that is then asked for what it cannot do, the trace starts once more with
the compile-time list, and unrolls the loop.

This module has the operations of `list` and `deque`. `list_tables.py` stores the items.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from qiln import ops
from qiln.ir import BOOL, INT64, ZERO, CompileError, DType, Failure, Operand, Size
from qiln.trace import core
from qiln.trace.core import Array, as_operand, as_size, current, integer, native_form
from qiln.trace.numbers import all_of, compare_sizes, if_negative, layout, require
from qiln.trace.values.item_types import (
    CopySite,
    ListPlan,
    Tag,
    cover,
    dtypes_present,
    item_type_of,
    number_kinds,
    sort_keys,
    taken_apart,
)
from qiln.trace.values.journal import DEAD, Objects, born, new_site
from qiln.trace.values.list_aliases import row_width
from qiln.trace.values.list_tables import ListTables


def make_run_time(*values: Any) -> None:
    """Starts the trace again with these lists as run-time ones that have one item type.

    It returns if they are that already, or if one of them must stay compile-time.
    """
    plan, made_at = current().plan[ListPlan], current()[Objects].sites
    sites = [v.site if isinstance(v, RunTimeList) else made_at.get(id(v)) for v in values]
    if None in sites or not plan.compile_time.keys().isdisjoint(sites):
        return
    known = [plan.item_types[site] for site in sites if plan.item_types.get(site)]
    is_new = any(site not in plan.item_types for site in sites)
    widened = [cover(site, known) for site in sites]
    if is_new or any(widened):
        raise core.Retrace


def made(value: Any, site: Hashable) -> Any:
    """Notes which expression has just made a list, and gives the list to use in its place."""
    trace = current()
    is_list = type(value) is list or (type(value) is deque and not value.maxlen)
    if not is_list or id(value) in trace[Objects].sites:
        return value
    trace[Objects].sites[id(born(value))] = site
    if site not in trace.plan[ListPlan].item_types:
        return value
    return RunTimeList(site, type(value)).__iadd__(value)


def repeated(item: Any, count: Any, site: Hashable) -> Any:
    """`[item] * count`, or None if Python must do it."""
    trace = current()
    if site in trace.plan[ListPlan].compile_time or not (core.is_number(item) or item is None):
        return None
    cover(site, [item_type_of(item)])
    result, length = RunTimeList(site, list), trace.facts.clamp(as_size(count))
    tables = []
    for field, leaf in zip(result.fields, taken_apart(result.item_type, item), strict=True):
        shape = (integer(length), row_width(len(field.shape))) if field.shape else integer(length)
        dtype = INT64 if field.shape else field.dtype
        tables.append(native_form(np.full)(shape, 0 if leaf is DEAD else leaf, dtype))
    return result.restore(result.state_with(integer(length), tables))


class RunTimeList(ListTables):
    """Stands for a `list` or a `deque`."""

    __hash__ = None  # type: ignore[assignment]

    @property
    def is_filled(self) -> bool:
        """Whether it surely has an item. In a loop, an earlier iteration may have removed it."""
        trace, scope = current(), self._filled_in
        if scope is None or not trace.scope.within(scope):
            return False
        return all(inner.loop is None for inner in trace.since(scope))

    @property
    def holds_numbers(self) -> bool:
        return bool(number_kinds(self.item_type))

    @property
    def is_mixed(self) -> bool:
        """Whether the dtype of NumPy's array of it depends on which items it has."""
        tags = [field for field in self.fields if isinstance(field, Tag)]
        return any(len(layout(tag.kinds)) != 1 for tag in tags)

    def dtypes_present(self) -> dict[DType, Operand]:
        """Each dtype that the items may have, with whether one has it now."""
        if any(isinstance(field, Tag) and field.has_none for field in self.fields):
            self.give_up("making an array of items that may be None")
        found: dict[DType, list[Operand]] = {}
        for dtype, flag in dtypes_present(self.item_type, self.tables()):
            found.setdefault(dtype, []).append(flag)
        return {dtype: core.any_of(current(), flags) for dtype, flags in found.items()}

    def numbers(self, dtype: DType) -> Array:
        """A list of numbers as an array, in a dtype that its present items promote to."""
        trace, kinds = current(), number_kinds(self.item_type)
        payloads = {each: self.table(k) for k, each in enumerate(layout(kinds))}
        held = layout(kinds).get(dtype, ())
        result = as_operand(payloads[dtype if held else kinds[0].dtype], dtype)
        # The members that this payload does not hold are converted from their own.
        for k, kind in enumerate(kinds):
            if kind not in held and np.can_cast(kind.dtype, dtype):
                picked = as_operand(np.equal(self.table(len(payloads)), k), BOOL)
                result = ops.select(trace, picked, as_operand(payloads[kind.dtype], dtype), result)
        array: Array = core.wrap(ops.copy(trace, result))
        return array

    def _row(self, key: Any, message: str) -> Size:
        """The row for a checked index, which may be negative."""
        given, length = as_size(key), self.length
        index = if_negative(given, given + length, given)
        # A list with no fields is never given an item, so any index is an error even without
        # checks.
        if current().options.checks or not self.fields:
            inside = compare_sizes("less_equal", ZERO, index), compare_sizes("less", index, length)
            require(all_of(inside), Failure(IndexError, message))
        return self.first + index

    def item(self, index: Size) -> Any:
        return self._load(self.first + index)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self._load(self._row(key, "list index out of range"))
        tables = [table[key].copy() for table in self.tables()]
        state = self.state_with(native_form(len)(tables[0]) if tables else 0, tables)
        result = self._empty_copy()
        if result.item_type == self.item_type:
            return result.restore(state)
        # The copy is given more types of item later, so each item is converted.
        return result.__iadd__(RunTimeList(self.site, list).restore(state))

    def _empty_copy(self) -> RunTimeList:
        trace = current()
        site = CopySite(self.site, new_site(trace.location))
        cover(site, [self.item_type] if self.item_type else [])
        return RunTimeList(site, self.python_type)

    def __setitem__(self, key: Any, item: Any) -> None:
        if isinstance(key, slice):
            self.give_up("assigning to a slice")
        self._store(self._row(key, "list assignment index out of range"), item, grows=False)

    def __delitem__(self, key: Any) -> None:
        if isinstance(key, slice):
            self.give_up("deleting a slice")
        self.pop(key)

    def append(self, item: Any) -> None:
        end = as_size(self._end.value)
        self._store(end, item, grows=True)
        self._end.assign(integer(end + 1))
        if self._filled_in is None or not current().scope.within(self._filled_in):
            self._filled_in = current().scope

    def extend(self, items: Any) -> None:
        if isinstance(items, core.RunTime):
            # A list that extends itself is copied first, or the loop would never end.
            current().upcalls.interpret(_extend, [self, items[:] if items is self else items], {})
        else:
            for item in items:
                self.append(item)

    def pop(self, index: Any = -1) -> Any:
        self._will_change()
        self._filled_in = None
        row = self._row(index, "pop from an empty list, or pop index out of range")
        item = self._load(row)
        if isinstance(index, int) and index == 0:
            # No row moves, so a queue's `popleft` takes constant time.
            self._first.assign(integer(row + 1))
            return item
        end = as_size(self._end.value)
        if isinstance(index, int) and index == -1:
            self._reclaim(row)
        else:
            self._shift(row + 1, end, -1)
        self._end.assign(integer(end - 1))
        return item

    def remove(self, item: Any) -> None:
        self.pop(self.index(item))

    def index(self, item: Any) -> Any:
        return current().upcalls.interpret(_index, [self, item], {})

    def appendleft(self, item: Any) -> None:
        self.insert(0, item)

    def popleft(self) -> Any:
        return self.pop(0)

    def insert(self, index: Any, item: Any) -> None:
        facts, index, length = current().facts, as_size(index), self.length
        place = facts.minimum(facts.clamp(if_negative(index, index + length, index)), length)
        row, end = self.first + place, as_size(self._end.value)
        self.append(item)  # This makes room, and the shift overwrites it.
        self._shift(row, end, 1)
        self._store(row, item, grows=False)

    def clear(self) -> None:
        self._will_change()
        self._filled_in = None
        for place in (self._first, self._end, *(used for _, used in self._heaps.values())):
            place.assign(0)

    def copy(self) -> Any:
        return self[:]

    def _reorder(self, order: Any) -> None:
        self._will_change()
        tables = [np.copy(table[order]) for table in self.tables()]
        self.restore(self.state_with(integer(self.length), tables))

    def reverse(self) -> None:
        self._reorder(slice(None, None, -1))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        def keys() -> list[Any]:
            return sort_keys(self.item_type, self.tables()) if self.item_type else []

        if key is not None or any(each is None for each in keys()):
            self.give_up("this sort")
        unordered = Failure(CompileError, "a list that holds a NaN cannot be sorted. Use np.sort")
        for each in keys():
            require(as_operand(~np.isnan(each).any(), BOOL), unordered)
        # A stable sort by each key, the least significant first. Reversing before and after keeps
        # equal items in their order, as Python does.
        step = slice(None, None, -1 if reverse else 1)
        self._reorder(step)
        for k in reversed(range(len(keys()))):
            self._reorder(np.argsort(keys()[k], kind="stable"))
        self._reorder(step)

    def __iadd__(self, other: Any) -> RunTimeList:
        self.extend(other)
        return self

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, list | RunTimeList):
            self.give_up("this addition")
        return self[:].__iadd__(other)

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, list):
            self.give_up("this addition")
        return self._empty_copy().__iadd__(other).__iadd__(self)

    def __iter__(self) -> Iterator[Any]:
        self.give_up("handing the items to Python")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.python_type, name):
            raise AttributeError(f"'{self.python_type.__name__}' object has no attribute '{name}'")
        self.give_up(f".{name}")

    def _refuse(self, *args: Any) -> NoReturn:
        self.give_up("this operation")

    __len__ = __bool__ = __repr__ = __array__ = __contains__ = __reversed__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __mul__ = __rmul__ = __reduce_ex__ = _refuse


def _index(items: Any, wanted: Any) -> int:
    """`list.index`. This and `_extend` are traced like the user's code, and so become loops."""
    for k, item in enumerate(items):
        if item == wanted:
            return k
    raise ValueError(f"{wanted} is not in list")


def _extend(target: Any, items: Any) -> None:
    for item in items:
        target.append(item)
