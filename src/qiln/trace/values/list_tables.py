"""The storage of a run-time list.

Each field of the item type has a *table* with one row per item, and the items are the rows from
`first` up to `end`. A number's row is the number. An array's row has its start in that field's
*heap*, which is one long vector, and its shape. So `[(7, a), (8, b)]`, where `a` has 2 elements and
`b` has 3, is stored as:

    table 0: [7, 8]     table 1: [[0, 2], [2, 3]]     heap 1: [*a, *b]

Tables and heaps double when they are full. All of this state is in ordinary variables, so loops,
branches and derivatives need no rules for lists.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn, Self

from qiln import ops
from qiln.ir import INT64, ZERO, Operand, Size, identity_index, product, size_of, tree
from qiln.trace import core
from qiln.trace.core import Array, Scope, as_operand, as_size, current, integer, wrap
from qiln.trace.numbers import compare_sizes, select_size
from qiln.trace.values.item_types import (
    Field,
    ListPlan,
    cover,
    give_up,
    item_type_of,
    put_together,
    taken_apart,
)
from qiln.trace.values.journal import DEAD, Finals, Objects, Variable, born
from qiln.trace.values.list_aliases import alias_numbers, link_to_heap, restore_number, row_width
from qiln.trace.values.unions import Choice
from qiln.trace.values.window_sizes import packed_index


class ListTables(core.RunTime):
    def __init__(self, site: Hashable, kind: type) -> None:
        trace = current()
        self.site, self.python_type = site, kind
        self.item_type = trace.plan[ListPlan].item_types[site]
        """None until an attempt has put an item in a list from this site."""
        self.fields: list[Field] = list(tree.leaves(self.item_type)) if self.item_type else []
        self._first, self._end = Variable("list", 0), Variable("list", 0)
        self._tables: list[Variable] = []
        self._heaps: dict[int, tuple[Variable, Variable]] = {}
        """For each field of arrays, its heap and how much of that is in use."""
        for k, field in enumerate(self.fields):
            table = ops.empty(trace, field.dtype, (ZERO,))
            if field.shape is not None:
                self._heaps[k] = Variable("list", wrap(table)), Variable("list", 0)
                table = ops.empty(trace, INT64, (ZERO, Size.of(row_width(len(field.shape)))))
            self._tables.append(Variable("list", wrap(table)))
        heaps = (place for pair in self._heaps.values() for place in pair)
        self._places = [self._first, self._end, *self._tables, *heaps]
        self.first_state: tuple[Any, ...] = ()
        """If a join has made this list, the state that it gave it."""
        self._filled_in: Scope | None = None
        """A scope that has appended an item, if none has been removed since."""
        born(self)

    @property
    def state(self) -> tuple[Any, ...]:
        return tuple(place.value for place in self._places)

    def state_in(self, scope: Scope) -> tuple[Any, ...]:
        """The state that a scope left it in, though the scope has been undone."""
        return tuple(scope[Finals].get(place, place.value) for place in self._places)

    def state_with(self, length: Any, tables: Sequence[Any]) -> tuple[Any, ...]:
        """The state that has other tables, and the same heaps."""
        return 0, length, *tables, *self.state[2 + len(tables) :]

    def restore(self, state: Sequence[Any]) -> Self:
        self._filled_in = None
        for place, value in zip(self._places, state, strict=True):
            place.assign(value)
        return self

    @property
    def first(self) -> Size:
        return as_size(self._first.value)

    @property
    def length(self) -> Size:
        return as_size(self._end.value) - self.first

    def assume_length(self, length: Size) -> None:
        """Respells the length as an equal size, which more is known about."""
        self._end.assign(integer(self.first + length))

    def table(self, k: int) -> Array:
        """The rows in use of one field's table."""
        table: Array = self._tables[k].value
        row, *rest = identity_index(len(table.extents))
        current().facts.assume_extent(self.length)
        return table.window((row + self.first, *rest), (self.length, *table.extents[1:]))

    def tables(self) -> Iterator[Array]:
        return map(self.table, range(len(self.fields)))

    def _will_change(self) -> None:
        if id(self) in current()[Objects].frozen:
            self.give_up("changing one of several lists that a variable may hold")

    def _read_row(self, k: int, row: Size) -> tuple[Size, list[Size], list[Size]]:
        """An array's start in its heap, its shape, and its `alias_numbers`."""
        table, rank = self._tables[k].value.read(), len(self.fields[k].shape or ())
        columns = map(Size.of, range(row_width(rank)))
        start, *rest = (size_of(ops.view(current(), table, (row, column))) for column in columns)
        return start, rest[:rank], rest[rank:]

    def _load(self, row: Size) -> Any:
        leaves = []
        for k, field in enumerate(self.fields):
            if field.shape is None:
                number = ops.view(current(), self._tables[k].value.read(), (row,))
                leaves.append(wrap(number, field.weak))
            else:
                leaves.append(self._load_array(k, row))
            if field.foreign:
                leaves[-1] = field.foreign.of(as_operand(leaves[-1], field.dtype))
        return _frozen(put_together(self.item_type, iter(leaves)))

    def _load_array(self, k: int, row: Size) -> Array:
        trace, field, (start, sizes, alias) = current(), self.fields[k], self._read_row(k, row)
        pairs = zip(sizes, field.shape or (), strict=True)
        shape = tuple(size if known is None else Size.of(known) for size, known in pairs)
        for size in shape:
            trace.facts.assume_extent(size)
        elements = ops.view(trace, self.heap(k).read(), packed_index(start, shape), shape)
        order = tuple(range(len(shape))) if field.order == () else field.order
        array = core.held_in_c_order(ops.copy(trace, elements), order)
        _inherit_overlaps(array, self.heap(k))
        array.storage.may_be_item = True
        restore_number(array, alias)
        # It is a copy, so a write to it would not reach the list.
        array.storage.sealed = lambda: self.give_up("writing to an item")
        return array

    def _store(self, row: Size, item: Any, grows: bool) -> None:
        trace = current()
        self._will_change()
        cover(self.site, [item_type_of(item)])
        if self.item_type != trace.plan[ListPlan].item_types[self.site]:
            raise core.Retrace  # The tables were made for a narrower item type.
        leaves = taken_apart(self.item_type, _frozen(item))
        for k, (field, leaf) in enumerate(zip(self.fields, leaves, strict=True)):
            table = self._tables[k].value.read()
            table = ops.reserve(trace, table, row + 1) if grows else table
            if field.shape is None:
                value = as_operand(0 if leaf is DEAD else leaf, field.dtype)
                table = ops.update(trace, table, (row,), value)
            else:
                # An item that is another member of a union leaves an empty array in this field.
                numbers = [ZERO] * row_width(len(field.shape))
                if leaf is not DEAD:
                    value = as_operand(leaf, field.dtype)
                    start = self._put_on_heap(k, value, leaf)
                    numbers = [start, *value.shape, *alias_numbers(leaf)]
                for n, size in enumerate(numbers):
                    table = ops.update(trace, table, (row, Size.of(n)), ops.size(trace, size))
            self._tables[k].assign(wrap(table))

    def _put_on_heap(self, k: int, value: Operand, array: Array) -> Size:
        """Appends the array's elements to a heap, and gives where they start."""
        heap, used = self._heaps[k]
        start = as_size(used.value)
        end = start + product(value.shape)
        room = ops.reserve(current(), heap.value.read(), end)
        filled = wrap(ops.update(current(), room, packed_index(start, value.shape), value))
        _inherit_overlaps(filled, heap.value)
        link_to_heap(array, filled.storage)
        heap.assign(filled)
        used.assign(integer(end))
        return start

    def _reclaim(self, row: Size) -> None:
        """Frees the arrays of the last item, if they lie at the top of their heaps."""
        for k, (_, used) in self._heaps.items():
            (start, shape, _), top = self._read_row(k, row), as_size(used.value)
            is_on_top = compare_sizes("equal", start + product(shape), top)
            used.assign(integer(select_size(is_on_top, start, top)))

    def _shift(self, start: Size, stop: Size, distance: int) -> None:
        """Moves the rows from `start` up to `stop`. The heaps stay as they are."""
        trace = current()
        for place in self._tables:
            table = place.value.read()
            row, *rest = identity_index(len(table.shape))
            rows = ops.view(trace, table, (row + start, *rest), (stop - start, *table.shape[1:]))
            place.assign(wrap(ops.update(trace, table, (row + start + distance, *rest), rows)))

    def give_up(self, what: str) -> NoReturn:
        give_up(self.site, f"{what} cannot be compiled for a list that changes at run time")

    def heap(self, k: int) -> Array:
        heap: Array = self._heaps[k][0].value
        return heap

    @property
    def heaps(self) -> list[Array]:
        return list(map(self.heap, self._heaps))


def _frozen(item: Any) -> Any:
    """Freezes the lists within an item. A table holds copies of them, so they must not change."""
    if isinstance(item, Choice):
        _frozen(item.items)
    if isinstance(item, list):
        current()[Objects].frozen.add(id(born(item)))
    if isinstance(item, tuple | list):
        for part in item:
            _frozen(part)
    return item


def _inherit_overlaps(array: Array, heap: Array) -> None:
    """Whatever the heap's items may overlap, this array may too."""
    array.storage.may_be_view = heap.storage.may_be_view
    for other in heap.storage.relatives(current().scope):
        if flags := heap.storage.links[other].overlap:
            array.storage.link(other, core.Link(overlap=flags))
