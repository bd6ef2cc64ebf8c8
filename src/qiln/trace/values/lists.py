"""Lists whose length or contents are known only at run time.

A list starts as Python's own. If it turns out to change in a run-time loop or branch, the trace
starts again, and the expression that made it makes a `RunTimeList` instead. If that is then asked
for what it cannot do, the trace starts once more with Python's list, and unrolls.

The items are numbers, arrays, None or tuples of them. Each leaf has a *table* with a row per item,
which doubles when it is full. An array's row holds its shape and its place in a *heap*. Items of
several types have the tables of each, and one of tags.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    INT64,
    ZERO,
    CompileError,
    DType,
    Failure,
    Operand,
    Shape,
    Size,
    dense_strides,
    identity_index,
    linear_offset,
    product,
    size_of,
    tree,
)
from qiln.trace.core import (
    Array,
    Link,
    Retrace,
    RunTime,
    Scope,
    any_of,
    as_operand,
    as_size,
    current,
    held_in_c_order,
    integer,
    is_number,
    native_form,
    wrap,
)
from qiln.trace.numbers import all_of, compare_sizes, if_negative, layout, require
from qiln.trace.values.aliases import link_to_heap, recall, remembered, row_width
from qiln.trace.values.item_types import (
    Derived,
    Field,
    ListPlan,
    Tag,
    cover,
    dtypes_present,
    give_up,
    item_type_of,
    number_kinds,
    put_together,
    sort_keys,
    taken_apart,
)
from qiln.trace.values.journal import DEAD, Choice, Finals, Objects, Variable, born, new_site


def make_run_time(*values: Any) -> None:
    """Start again with these lists as run-time ones with one item type. Returns if it cannot."""
    trace = current()
    sites = [
        value.site if isinstance(value, RunTimeList) else trace[Objects].sites.get(id(value))
        for value in values
    ]
    if None in sites or not trace.plan[ListPlan].compile_time.keys().isdisjoint(sites):
        return
    known = [
        trace.plan[ListPlan].item_types[site]
        for site in sites
        if trace.plan[ListPlan].item_types.get(site)
    ]
    fresh = any(site not in trace.plan[ListPlan].item_types for site in sites)
    if any([cover(site, known) for site in sites]) or fresh:  # noqa: C419
        raise Retrace


def made(value: Any, site: Hashable) -> Any:
    """Note which expression has just made a list. Gives the list to use."""
    trace = current()
    if (
        type(value) not in (list, deque)
        or id(value) in trace[Objects].sites
        or getattr(value, "maxlen", None)
    ):
        return value
    trace[Objects].sites[id(born(value))] = site
    if site not in trace.plan[ListPlan].item_types:
        return value
    result = RunTimeList(site, type(value))
    result.extend(value)
    return result


def repeated(item: Any, count: Any, site: Hashable) -> Any:
    """`[item] * count`, or None if Python must do it."""
    trace = current()
    if site in trace.plan[ListPlan].compile_time or not (is_number(item) or item is None):
        return None
    cover(site, [item_type_of(item)])
    result, length = RunTimeList(site, list), trace.facts.clamp(as_size(count))
    tables = []
    for field, leaf in zip(result.fields, taken_apart(result.item_type, item), strict=True):
        shape = (integer(length), row_width(len(field.shape))) if field.shape else integer(length)
        dtype = INT64 if field.shape else field.dtype
        tables.append(native_form(np.full)(shape, 0 if leaf is DEAD else leaf, dtype))
    result.restore((0, integer(length), *tables, *result.state[2 + len(tables) :]))
    return result


class RunTimeList(RunTime):
    """The items are the rows from `first` up to `end`."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, site: Hashable, kind: type) -> None:
        trace = current()
        self.site, self.python_type, self.item_type = (
            site,
            kind,
            trace.plan[ListPlan].item_types[site],
        )
        self.fields: list[Field] = list(tree.leaves(self.item_type)) if self.item_type else []
        self._first, self._end = Variable("list", 0), Variable("list", 0)
        self._tables, self._heaps = [], dict[int, tuple[Variable, Variable]]()
        for k, field in enumerate(self.fields):
            table = ops.empty(trace, field.dtype, (ZERO,))
            if field.shape is not None:
                self._heaps[k] = Variable("list", wrap(table)), Variable("list", 0)
                table = ops.empty(trace, INT64, (ZERO, Size.of(row_width(len(field.shape)))))
            self._tables.append(Variable("list", wrap(table)))
        heaps = (place for pair in self._heaps.values() for place in pair)
        self._places = [self._first, self._end, *self._tables, *heaps]
        self.first_state: tuple[Any, ...] = ()
        """Where it stands for several lists, the state that their merge gave it."""
        self._filled_in: Scope | None = None
        born(self)

    @property
    def state(self) -> tuple[Any, ...]:
        return tuple(place.value for place in self._places)

    def state_in(self, scope: Scope) -> tuple[Any, ...]:
        """The state that a scope left it in, though the scope has been undone."""
        return tuple(scope[Finals].get(place, place.value) for place in self._places)

    def restore(self, state: Sequence[Any]) -> RunTimeList:
        self._filled_in = None
        for place, value in zip(self._places, state, strict=True):
            place.assign(value)
        return self

    @property
    def length(self) -> Size:
        return as_size(self._end.value) - as_size(self._first.value)

    @property
    def is_filled(self) -> bool:
        """Whether it surely has an item. In a later loop, an earlier iteration may remove that."""
        trace, scope = current(), self._filled_in
        if scope is None or not trace.scope.within(scope):
            return False
        return all(inner.loop is None for inner in trace.since(scope))

    def assume_length(self, length: Size) -> None:
        self._end.assign(integer(as_size(self._first.value) + length))

    def give_up(self, what: str) -> NoReturn:
        give_up(self.site, f"{what} cannot be compiled for a list that changes at run time")

    def table(self, k: int) -> Array:
        """The rows of one leaf."""
        table: Array = self._tables[k].value
        row, *rest = identity_index(len(table.extents))
        current().facts.assume_extent(self.length)
        return table.window(
            (row + as_size(self._first.value), *rest), (self.length, *table.extents[1:])
        )

    @property
    def holds_numbers(self) -> bool:
        return bool(number_kinds(self.item_type))

    @property
    def is_mixed(self) -> bool:
        """Whether the dtype of NumPy's array of it depends on which items it has."""
        tags = [field for field in self.fields if isinstance(field, Tag)]
        return any(len(layout(tag.kinds)) != 1 for tag in tags)

    def dtypes_present(self) -> dict[DType, Operand]:
        if any(isinstance(field, Tag) and field.has_none for field in self.fields):
            self.give_up("making an array of items that may be None")
        found: dict[DType, list[Operand]] = {}
        for dtype, flag in dtypes_present(self.item_type, map(self.table, range(len(self.fields)))):
            found.setdefault(dtype, []).append(flag)
        return {dtype: any_of(current(), flags) for dtype, flags in found.items()}

    def numbers(self, dtype: DType) -> Array:
        """The array of a list of numbers, in a dtype that those it has now promote to."""
        trace, kinds = current(), number_kinds(self.item_type)
        payloads = {each: self.table(k) for k, each in enumerate(layout(kinds))}
        held = layout(kinds).get(dtype, ())
        result = as_operand(payloads[dtype if held else kinds[0].dtype], dtype)
        for k, kind in enumerate(kinds):
            if kind not in held and np.can_cast(kind.dtype, dtype):
                picked = as_operand(np.equal(self.table(len(payloads)), k), BOOL)
                result = ops.select(trace, picked, as_operand(payloads[kind.dtype], dtype), result)
        array: Array = wrap(ops.copy(trace, result))
        return array

    def heap(self, k: int) -> Array:
        heap: Array = self._heaps[k][0].value
        return heap

    @property
    def heaps(self) -> list[Array]:
        return list(map(self.heap, self._heaps))

    def _will_change(self) -> None:
        if id(self) in current()[Objects].frozen:
            self.give_up("changing one of several lists that a variable may hold")

    def _row(self, key: Any, message: str) -> Size:
        given, length = as_size(key), self.length
        index = if_negative(given, given + length, given)
        if current().options.checks or not self.fields:
            inside = compare_sizes("less_equal", ZERO, index), compare_sizes("less", index, length)
            require(all_of(inside), Failure(IndexError, message))
        return as_size(self._first.value) + index

    def _load(self, row: Size) -> Any:
        trace, leaves = current(), []
        for k, field in enumerate(self.fields):
            table = self._tables[k].value.read()
            if field.shape is None:
                leaves.append(wrap(ops.view(trace, table, (row,)), field.weak))
                continue
            start, sizes, alias = self._numbers(k, row)
            shape = tuple(
                s if n is None else Size.of(n) for s, n in zip(sizes, field.shape, strict=True)
            )
            for size in shape:
                trace.facts.assume_extent(size)
            index = start + linear_offset(identity_index(len(shape)), dense_strides(shape))
            elements = ops.copy(trace, ops.view(trace, self.heap(k).read(), (index,), shape))
            order = tuple(range(len(shape))) if field.order == () else field.order
            array = held_in_c_order(elements, order)
            _inherit(array, self.heap(k))
            array.storage.may_be_item = True
            recall(array, alias)
            array.storage.sealed = lambda: self.give_up("writing to an item")
            leaves.append(array)
        return _frozen(put_together(self.item_type, iter(leaves)))

    def _store(self, row: Size, item: Any, grows: bool) -> None:
        trace = current()
        self._will_change()
        if (
            cover(self.site, [item_type_of(item)])
            or self.item_type != trace.plan[ListPlan].item_types[self.site]
        ):
            raise Retrace
        leaves = taken_apart(self.item_type, _frozen(item))
        for k, (field, leaf) in enumerate(zip(self.fields, leaves, strict=True)):
            table = self._tables[k].value.read()
            table = _reserved(table, row + 1) if grows else table
            if field.shape is None:
                value = as_operand(0 if leaf is DEAD else leaf, field.dtype)
                table = ops.update(trace, table, (row,), value)
            else:
                numbers = [ZERO] * row_width(len(field.shape))
                if leaf is not DEAD:
                    value = as_operand(leaf, field.dtype)
                    numbers = [self._put_on_heap(k, value, leaf), *value.shape, *remembered(leaf)]
                for n, size in enumerate(numbers):
                    table = ops.update(trace, table, (row, Size.of(n)), ops.size(trace, size))
            self._tables[k].assign(wrap(table))

    def _put_on_heap(self, k: int, value: Operand, array: Array) -> Size:
        trace, (heap, used) = current(), self._heaps[k]
        start, shape = as_size(used.value), value.shape
        index = start + linear_offset(identity_index(len(shape)), dense_strides(shape))
        larger = wrap(
            ops.update(trace, _reserved(heap.value.read(), start + product(shape)), (index,), value)
        )
        _inherit(larger, heap.value)
        link_to_heap(array, larger.storage)
        heap.assign(larger)
        used.assign(integer(start + product(shape)))
        return start

    def item(self, index: Size) -> Any:
        return self._load(as_size(self._first.value) + index)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self._load(self._row(key, "list index out of range"))
        tables = [self.table(k)[key].copy() for k in range(len(self.fields))]
        state = (
            0,
            native_form(len)(tables[0]) if tables else 0,
            *tables,
            *self.state[2 + len(tables) :],
        )
        result = self._derived()
        if result.item_type == self.item_type:
            return result.restore(state)
        return result.__iadd__(RunTimeList(self.site, list).restore(state))

    def _derived(self) -> RunTimeList:
        trace = current()
        site = Derived(self.site, new_site(trace.location))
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
        if isinstance(items, RunTime):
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
            self._first.assign(integer(row + 1))
            return item
        end = as_size(self._end.value)
        if not (isinstance(index, int) and index == -1):
            self._shift(row + 1, end, -1)
        else:
            self._reclaim(row)
        self._end.assign(integer(end - 1))
        return item

    def _reclaim(self, row: Size) -> None:
        """Free the arrays of the last item, if they lie at the top of their heaps."""
        trace = current()
        for k, (_, used) in self._heaps.items():
            start, shape, _ = self._numbers(k, row)
            on_top = compare_sizes("equal", start + product(shape), as_size(used.value))
            used.assign(
                wrap(
                    ops.select(
                        trace, on_top, ops.size(trace, start), as_operand(used.value, INT64)
                    ),
                    True,
                )
            )

    def _numbers(self, k: int, row: Size) -> tuple[Size, list[Size], list[Size]]:
        """An array's place in its heap, its shape, and what is remembered of its memory."""
        table, rank = self._tables[k].value.read(), len(self.fields[k].shape or ())
        places = map(Size.of, range(row_width(rank)))
        start, *rest = (size_of(ops.view(current(), table, (row, place))) for place in places)
        return start, rest[:rank], rest[rank:]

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
        row, end = as_size(self._first.value) + place, as_size(self._end.value)
        self.append(item)
        self._shift(row, end, 1)
        self._store(row, item, grows=False)

    def _shift(self, start: Size, stop: Size, distance: int) -> None:
        trace = current()
        for place in self._tables:
            table = place.value.read()
            row, *rest = identity_index(len(table.shape))
            rows = ops.view(trace, table, (row + start, *rest), (stop - start, *table.shape[1:]))
            place.assign(wrap(ops.update(trace, table, (row + start + distance, *rest), rows)))

    def clear(self) -> None:
        self._will_change()
        self._filled_in = None
        for place in (self._first, self._end, *(used for _, used in self._heaps.values())):
            place.assign(0)

    def copy(self) -> Any:
        return self[:]

    def _reorder(self, order: Any) -> None:
        self._will_change()
        tables = [np.copy(self.table(k)[order]) for k in range(len(self.fields))]
        self.restore((0, integer(self.length), *tables, *self.state[2 + len(tables) :]))

    def reverse(self) -> None:
        self._reorder(slice(None, None, -1))

    def sort(self, *, key: Any = None, reverse: bool = False) -> None:
        def keys() -> list[Any]:
            tables = map(self.table, range(len(self.fields)))
            return sort_keys(self.item_type, tables) if self.item_type else []

        if key is not None or any(each is None for each in keys()):
            self.give_up("this sort")
        unordered = Failure(CompileError, "a list that holds a NaN cannot be sorted. Use np.sort")
        for each in keys():
            require(as_operand(~np.isnan(each).any(), BOOL), unordered)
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
        return self._derived().__iadd__(other).__iadd__(self)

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


def _frozen(item: Any) -> Any:
    """A table holds copies of the lists in an item, so those must not change any more."""
    if isinstance(item, Choice):
        _frozen(item.items)
    if isinstance(item, tuple | list):
        current()[Objects].frozen.update([id(born(item))] if isinstance(item, list) else ())
        for part in item:
            _frozen(part)
    return item


def _index(items: Any, wanted: Any) -> int:
    for k, item in enumerate(items):
        if item == wanted:
            return k
    raise ValueError(f"{wanted} is not in list")


def _extend(target: Any, items: Any) -> None:
    for item in items:
        target.append(item)


def _inherit(array: Array, heap: Array) -> None:
    array.storage.may_be_view = heap.storage.may_be_view
    for other in heap.storage.relatives(current().scope):
        if flags := heap.storage.links[other].overlap:
            array.storage.link(other, Link(overlap=flags))


def _reserved(buffer: Operand, needed: Size) -> Operand:
    """The buffer, or a copy with twice the rows that are needed."""
    trace, (rows, *rest) = current(), buffer.shape
    full = compare_sizes("less", rows, needed)
    choices = ops.size(trace, 2 * needed + 8), ops.size(trace, rows)
    shape: Shape = (size_of(ops.select(trace, full, *choices)), *rest)

    def larger() -> list[Operand]:
        return [
            ops.update(
                trace, ops.empty(trace, buffer.dtype, shape), identity_index(len(shape)), buffer
            )
        ]

    return ops.branch(trace, full, larger, lambda: [ops.cast(trace, buffer, shape)])[0]
