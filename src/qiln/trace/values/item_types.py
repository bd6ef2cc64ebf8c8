"""The types of the items of run-time lists.

An *item type* has the structure of an item, with a `Field` for each number or array in it. The list
stores one table per field. A union is a tuple that ends in a `Tag`:

    item                    item type
    1.5                     Field(f64)
    (3, np.zeros(n))        (Field(i64), Field(f64, shape=(None,)))
    1.5 or None             (Field(f64), Tag(has_none=True))

The plan keeps one item type for each *site*, which is one evaluation of an expression that makes a
list. It is widened, and the trace started again, until it covers all that the list is given.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np

from qiln import ir, ops
from qiln.ir import FLOAT64, INT64, TRUE, CompileError, Const, DType, Operand, named, tree
from qiln.trace.core import (
    Array,
    ForeignArray,
    Order,
    Retrace,
    as_operand,
    current,
    is_number,
    known_order,
    wrap,
)
from qiln.trace.numbers import (
    Kind,
    assembled,
    compare_sizes,
    in_order,
    kinds_of,
    layout,
    payload_of,
    position_of,
)
from qiln.trace.values.journal import DEAD, birth_of
from qiln.trace.values.unions import Choice

TAG = np.dtype(np.int8)
_MAX_MEMBERS = 6


class ListPlan:
    """What earlier attempts have learnt about the lists that each site makes."""

    def __init__(self) -> None:
        self.item_types: dict[Hashable, Any] = {}
        """The sites that make run-time lists, each with the type of its items."""
        self.compile_time: dict[Hashable, CompileError] = {}
        """The sites whose lists must stay compile-time, with the reason."""


@named("field")
class Field:
    """One leaf of the items. A number has no `shape`, and an array's has None where sizes vary.

    An array's `order` in memory is empty for C order, and None if that varies. Another library's
    array has its class as `foreign`, and is stored as a number if it has no axes.
    """

    def __init__(
        self,
        dtype: DType,
        weak: bool,
        shape: tuple[int | None, ...] | None,
        order: Order | None = (),
        foreign: type[ForeignArray] | None = None,
    ) -> None:
        self.dtype, self.weak, self.shape, self.order = dtype, weak, shape, order
        self.foreign = foreign

    def spelling(self) -> tuple[Any, ...]:
        parts = self.dtype, self.weak, self.shape
        return (*parts, self.order) if self.order else parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and vars(self) == vars(other)


@named("tag")
class Tag(Field):
    """Ends a tuple of item types to make it a union, and says which member each item is.

    Numbers have `kinds`, and the item types are their payloads. Otherwise the item types are the
    members, and the number after theirs stands for None. Rows that do not use the tag hold -1.
    """

    def __init__(self, kinds: Sequence[tuple[DType, bool]] = (), has_none: bool = False) -> None:
        super().__init__(TAG, True, None)
        self.kinds, self.has_none = tuple(Kind(*kind) for kind in kinds), has_none

    def spelling(self) -> tuple[Any, ...]:
        return tuple(kind[:2] for kind in self.kinds), self.has_none


def tag_of(item_type: Any) -> Tag | None:
    is_union = type(item_type) is tuple and isinstance(item_type[-1], Tag)
    return item_type[-1] if is_union else None


def number_kinds(item_type: Any) -> tuple[Kind, ...]:
    """The kinds of number that the item type allows. Empty unless its items are numbers."""
    if isinstance(item_type, Field):
        return () if item_type.shape else (Kind(item_type.dtype, item_type.weak),)
    return tag.kinds if (tag := tag_of(item_type)) else ()


def _numbers(kinds: Sequence[Kind]) -> Any:
    """The item type for numbers of these kinds, or None if there is none."""
    kinds = in_order(kinds)
    if len(kinds) > _MAX_MEMBERS or any(kind.literal for kind in kinds):
        return None
    if len(kinds) == 1:
        return Field(kinds[0].dtype, kinds[0].weak, None)
    payloads = (Field(dtype, False, None) for dtype in layout(kinds))
    return *payloads, Tag([kind[:2] for kind in kinds])


def _structure(item_type: Any) -> Any:
    """Equal for item types that join without another tag."""
    if isinstance(item_type, Field) and item_type.foreign:
        return item_type.dtype, len(item_type.shape or ()), item_type.foreign
    if number_kinds(item_type):
        return "number"
    if isinstance(item_type, Field):
        return item_type.dtype, len(item_type.shape or ())
    return type(item_type), len(item_type)


def _members(item_type: Any) -> tuple[Sequence[Any], bool]:
    """The members of a union, and whether None is one too. Any other item type is its only one."""
    tag = tag_of(item_type)
    return (item_type[:-1], tag.has_none) if tag and not tag.kinds else ([item_type], False)


def _may_be_absent(field: Field) -> Field:
    """The field within a union. Items of the other members store an array with no rows in it."""
    if not field.shape:
        return field
    return Field(field.dtype, False, (None, *field.shape[1:]), field.order, field.foreign)


def item_type_of(item: Any) -> Any:
    """The item with a `Field` for each leaf. None if no run-time list can hold it."""
    if is_number(item):
        return _numbers(kinds_of(item))
    if item is None:
        return (Tag(has_none=True),)
    if isinstance(item, Choice):
        parts = [item_type_of(each) for each in item.items if each is not DEAD]
        # The tag could not tell two members of one structure apart.
        if None in parts or len(set(map(_structure, parts))) < len(parts):
            return None
        return reduce(lambda a, b: a and joined(a, b), parts)
    if type(item) is list and birth_of(item) not in (None, current().scope):
        return None  # An earlier line of the loop may change it in the next iteration.
    if isinstance(item, ForeignArray):
        lengths = tuple(size.constant for size in item.extents)
        return Field(item.dtype, False, lengths or None, (), type(item))
    if isinstance(item, Array) and item.extents:
        order, shape = known_order(item), tuple(size.constant for size in item.extents)
        return Field(item.dtype, False, shape, () if order == tuple(range(len(shape))) else order)
    if (isinstance(item, tuple) or type(item) is list) and item:
        parts = list(map(item_type_of, item))
        return None if None in parts else tree.assemble(type(item), (), parts)
    return None


def joined(a: Any, b: Any) -> Any:
    """The item type that covers both, or None."""
    if a is None or b is None:
        return None
    (ours, we_have_none), (theirs, they_have_none) = _members(a), _members(b)
    # Members of one structure are widened into each other, and the rest stay apart.
    members = {_structure(member): member for member in ours}
    for member in theirs:
        known = members.get(key := _structure(member))
        members[key] = member if known is None else _joined_alike(known, member)
    if None in members.values() or len(members) > _MAX_MEMBERS:
        return None
    if len(members) == 1 and not (we_have_none or they_have_none):
        return members.popitem()[1]
    item_types = tree.map_leaves(_may_be_absent, tuple(members.values()))
    return *item_types, Tag(has_none=we_have_none or they_have_none)


def _joined_alike(a: Any, b: Any) -> Any:
    if a == b:
        return a
    if kinds := number_kinds(a):
        return _numbers(kinds + number_kinds(b))
    if isinstance(a, Field):
        sizes = zip(a.shape or (), b.shape, strict=True)
        shape = tuple(m if m == n else None for m, n in sizes)
        return Field(a.dtype, False, shape, a.order if a.order == b.order else None, a.foreign)
    parts = list(map(joined, a, b))
    return None if None in parts else tree.assemble(type(a), (), parts)


def _tag(conditions: Sequence[tuple[int, Operand]]) -> Any:
    """The number whose condition holds, or else the last."""
    tag: Operand = Const(conditions[-1][0], TAG)
    for number, condition in conditions[:-1]:
        tag = ops.select(current(), condition, Const(number, TAG), tag)
    return wrap(tag)


def taken_apart(item_type: Any, item: Any) -> list[Any]:
    """An item's value for each field of its type. `DEAD` stands for one that is never read."""
    tag = tag_of(item_type)
    if item is DEAD:
        return [TAG.type(-1) if isinstance(f, Tag) else DEAD for f in tree.leaves(item_type)]
    if isinstance(item_type, Field):
        return [item]
    if tag is None:
        return [leaf for pair in zip(item_type, item, strict=True) for leaf in taken_apart(*pair)]
    if tag.kinds:
        payloads = (payload_of(item, tag.kinds, dtype) for dtype in layout(tag.kinds))
        position = wrap(position_of(item, tag.kinds, TAG))
        return [*(DEAD if payload is None else payload for payload in payloads), position]
    # Every member's fields are stored, whichever member the item is. The last of `held` is None's.
    choice = item.readable() if isinstance(item, Choice) else Choice(ir.Size.of(0), (item,))
    structures, cases = list(map(_structure, item_type[:-1])), []
    held = [DEAD] * (len(structures) + 1)
    for k, each in enumerate(choice.items):
        if each is not DEAD:
            number = -1 if each is None else structures.index(_structure(item_type_of(each)))
            held[number] = each
            cases.append((number % len(held), compare_sizes("equal", choice.index, k)))
    leaves = (taken_apart(*pair) for pair in zip(item_type[:-1], held, strict=False))
    return [*(leaf for each in leaves for leaf in each), _tag(cases)]


def put_together(item_type: Any, leaves: Iterator[Any]) -> Any:
    """The inverse of `taken_apart`."""
    if isinstance(item_type, Field):
        return next(leaves)
    parts, tag = [put_together(part, leaves) for part in item_type], tag_of(item_type)
    if tag is None:
        return tree.assemble(type(item_type), (), parts)
    trace, number = current(), parts.pop().read()
    if not tag.kinds:
        index = ir.size_of(ops.convert(trace, number, INT64))
        return Choice(index, (*parts, *[None] * tag.has_none)).narrowed()
    # A table stores the position of the kind, and a `Mixed` has one flag for each prefix.
    limits = (Const(k, TAG) for k in range(len(tag.kinds) - 1))
    flags = [ops.ufunc(trace, "less_equal", number, limit) for limit in limits]
    return assembled(tag.kinds, flags, dict(zip(layout(tag.kinds), parts, strict=True)))


def dtypes_present(item_type: Any, tables: Iterator[Array]) -> Iterator[tuple[DType, Operand]]:
    """Each dtype among the leaves, with whether some item has it. `tables` are the fields'."""
    if isinstance(item_type, Field):
        next(tables)
        yield item_type.dtype, TRUE
        return
    tag = tag_of(item_type)
    found = [list(dtypes_present(part, tables)) for part in (item_type[:-1] if tag else item_type)]
    if tag is None:
        yield from (pair for each in found for pair in each)
        return
    numbers, trace = next(tables), current()
    if tag.kinds:
        found = [[(kind.dtype, TRUE)] for kind in tag.kinds]
    for k, pairs in enumerate(found):
        occurs = as_operand(np.any(np.equal(numbers, k)), ir.BOOL)
        yield from ((d, ops.ufunc(trace, "bitwise_and", occurs, flag)) for d, flag in pairs)


def sort_keys(item_type: Any, tables: Iterator[Any]) -> list[Any]:
    """The arrays to sort the items by, first key first. None marks an unordered field."""
    if isinstance(item_type, Field):
        table = next(tables)
        return [None if item_type.shape or item_type.dtype.kind == "c" else table]
    keys, tag = [key for part in item_type for key in sort_keys(part, tables)], tag_of(item_type)
    if tag is None:
        return keys
    payloads = dict(zip(layout(tag.kinds), keys, strict=False))
    if len(payloads) == 1:
        return keys[:1]
    if set(payloads) != {INT64, FLOAT64} or layout(tag.kinds)[FLOAT64] != tag.kinds:
        return [None]
    # Ints and floats sort by their float64 value, and then by what that rounds off an int. The
    # bound is the largest float64 that fits in an int64.
    is_int = keys[-1] < sum(kind.dtype == INT64 for kind in tag.kinds)
    rest = payloads[INT64] - np.minimum(payloads[FLOAT64], 2.0**63 - 1024).astype(INT64)
    return [payloads[FLOAT64], np.where(is_int, rest, 0)]


def items_from(item_type: Any, columns: Iterator[Sequence[Any]]) -> Sequence[Any]:
    """At run time, a list's items from the values of each field."""
    if isinstance(item_type, Field):
        return next(columns)
    parts, tag = [items_from(part, columns) for part in item_type], tag_of(item_type)
    if tag is None:
        return [tree.assemble(type(item_type), (), row) for row in zip(*parts, strict=True)]
    *members, numbers = parts
    if not tag.kinds:
        return [members[n][k] if 0 <= n < len(members) else None for k, n in enumerate(numbers)]
    # Each kind reads the payload of its own dtype. Python's numbers are converted from NumPy's.
    payloads = dict(zip(layout(tag.kinds), members, strict=True))
    members = [payloads[kind.dtype] for kind in tag.kinds]
    makers = [type(kind.sample) if kind.weak else None for kind in tag.kinds]
    return [
        members[n][k] if (make := makers[n]) is None else make(members[n][k])
        for k, n in enumerate(numbers)
    ]


class CopySite(NamedTuple):
    """The site of a copy or a slice, which may come to hold more types than its source."""

    source: Hashable
    site: Hashable


def give_up(site: Hashable, reason: str) -> NoReturn:
    """Starts the trace again with a compile-time list at this site."""
    trace, plan = current(), current().plan[ListPlan]
    while isinstance(site, CopySite):
        site = site.source
    plan.compile_time[site] = CompileError(reason, trace.location)
    plan.item_types.pop(site, None)
    raise Retrace


def cover(site: Hashable, item_types: Sequence[Any]) -> bool:
    """Widens the site's item type to cover these. Tells whether that changed it."""
    planned = current().plan[ListPlan].item_types
    before = widened = planned.get(site)
    for item_type in item_types:
        if (widened := item_type if widened is None else joined(widened, item_type)) is None:
            give_up(
                site,
                "a list that changes at run time must hold numbers, arrays, None or tuples of "
                "them, in a few structures at most",
            )
    planned[site] = widened
    return bool(widened != before)
