"""What the items of a run-time list look like. The trace's plan keeps a template for each *site*,
which is one making of a list, and widens it until it covers all that the list is given.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    FLOAT64,
    INT64,
    TRUE,
    CompileError,
    Const,
    DType,
    Operand,
    Size,
    named,
    size_of,
    tree,
)
from qiln.trace.core import Array, Order, Retrace, as_operand, current, is_number, known_order, wrap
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
from qiln.trace.values.journal import DEAD, Choice

TAG = np.dtype(np.int8)
_MAX_MEMBERS = 6


@named("field")
class Field:
    """One leaf of the items. An array's `shape` has None where the sizes vary.

    Its `order` in memory is empty for C order, and None if that varies.
    """

    def __init__(
        self,
        dtype: DType,
        weak: bool,
        shape: tuple[int | None, ...] | None,
        order: Order | None = (),
    ) -> None:
        self.dtype, self.weak, self.shape, self.order = dtype, weak, shape, order

    def spelling(self) -> tuple[Any, ...]:
        return self.dtype, self.weak, self.shape, *[self.order] * bool(self.order)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Field) and vars(self) == vars(other)


@named("tag")
class Tag(Field):
    """Ends a tuple of templates to make it a union, and says which member each item is.

    Numbers have `kinds`, and the templates are their payloads. Otherwise the templates are the
    members, and the number after theirs stands for None. Rows that do not use the tag hold -1.
    """

    def __init__(self, kinds: Sequence[tuple[DType, bool]] = (), has_none: bool = False) -> None:
        super().__init__(TAG, True, None)
        self.kinds, self.has_none = tuple(Kind(*kind) for kind in kinds), has_none

    def spelling(self) -> tuple[Any, ...]:
        return tuple(kind[:2] for kind in self.kinds), self.has_none


def tag_of(template: Any) -> Tag | None:
    is_union = type(template) is tuple and isinstance(template[-1], Tag)
    return template[-1] if is_union else None


def number_kinds(template: Any) -> tuple[Kind, ...]:
    """Empty unless it is the template of a number."""
    if isinstance(template, Field):
        return () if template.shape else (Kind(template.dtype, template.weak),)
    return tag.kinds if (tag := tag_of(template)) else ()


def _numbers(kinds: Sequence[Kind]) -> Any:
    kinds = in_order(kinds)
    if len(kinds) > _MAX_MEMBERS or any(kind.literal for kind in kinds):
        return None
    if len(kinds) == 1:
        return Field(kinds[0].dtype, kinds[0].weak, None)
    payloads = (Field(dtype, False, None) for dtype in layout(kinds))
    return *payloads, Tag([kind[:2] for kind in kinds])


def _structure(template: Any) -> Any:
    """Equal for templates that join without another tag."""
    if number_kinds(template):
        return "number"
    if isinstance(template, Field):
        return template.dtype, len(template.shape or ())
    return type(template), len(template)


def _members(template: Any) -> tuple[Sequence[Any], bool]:
    """The members of a union, and whether None is one too. Any other template is its only one."""
    tag = tag_of(template)
    return (template[:-1], tag.has_none) if tag and not tag.kinds else ([template], False)


def _may_be_absent(field: Field) -> Field:
    """The array of a member that an item is not has no rows."""
    return (
        Field(field.dtype, False, (None, *field.shape[1:]), field.order) if field.shape else field
    )


def template_of(item: Any) -> Any:
    """The item with a `Field` for each leaf. None if no run-time list can hold it."""
    if is_number(item):
        return _numbers(kinds_of(item))
    if item is None:
        return (Tag(has_none=True),)
    if isinstance(item, Choice):
        parts = [template_of(each) for each in item.items if each is not DEAD]
        if None in parts or len(set(map(_structure, parts))) < len(parts):
            return None
        return reduce(lambda a, b: a and joined(a, b), parts)
    births = current().births
    if (
        type(item) is list
        and births.get(id(item), (None, current().scope))[1] is not current().scope
    ):
        return None  # An earlier line of the loop may change it in the next iteration.
    if isinstance(item, Array) and item.extents:
        order, shape = known_order(item), tuple(size.constant for size in item.extents)
        return Field(item.dtype, False, shape, () if order == tuple(range(len(shape))) else order)
    if (isinstance(item, tuple) or type(item) is list) and item:
        parts = list(map(template_of, item))
        return None if None in parts else tree.assemble(type(item), (), parts)
    return None


def joined(a: Any, b: Any) -> Any:
    """The template that covers both, or None."""
    if a is None or b is None:
        return None
    (ours, we_have_none), (theirs, they_have_none) = _members(a), _members(b)
    members = {_structure(member): member for member in ours}
    for member in theirs:
        known = members.get(key := _structure(member))
        members[key] = member if known is None else _joined_alike(known, member)
    if None in members.values() or len(members) > _MAX_MEMBERS:
        return None
    if len(members) == 1 and not (we_have_none or they_have_none):
        return members.popitem()[1]
    templates = tree.map_leaves(_may_be_absent, tuple(members.values()))
    return *templates, Tag(has_none=we_have_none or they_have_none)


def _joined_alike(a: Any, b: Any) -> Any:
    if kinds := number_kinds(a):
        return _numbers(kinds + number_kinds(b))
    if isinstance(a, Field):
        sizes = zip(a.shape or (), b.shape, strict=True)
        shape = tuple(m if m == n else None for m, n in sizes)
        return Field(a.dtype, False, shape, a.order if a.order == b.order else None)
    parts = list(map(joined, a, b))
    return None if None in parts else tree.assemble(type(a), (), parts)


def _tag(conditions: Sequence[tuple[int, Operand]]) -> Any:
    """The number whose condition holds, or else the last."""
    tag: Operand = Const(conditions[-1][0], TAG)
    for number, condition in conditions[:-1]:
        tag = ops.select(current(), condition, Const(number, TAG), tag)
    return wrap(tag)


def taken_apart(template: Any, item: Any) -> list[Any]:
    """An item's value for each field. `DEAD` stands for one that is never read."""
    tag = tag_of(template)
    if item is DEAD:
        return [TAG.type(-1) if isinstance(f, Tag) else DEAD for f in tree.leaves(template)]
    if isinstance(template, Field):
        return [item]
    if tag is None:
        return [leaf for pair in zip(template, item, strict=True) for leaf in taken_apart(*pair)]
    if tag.kinds:
        payloads = (payload_of(item, tag.kinds, dtype) for dtype in layout(tag.kinds))
        position = wrap(position_of(item, tag.kinds, TAG))
        return [*(DEAD if payload is None else payload for payload in payloads), position]
    choice = item.readable() if isinstance(item, Choice) else Choice(Size.of(0), (item,))
    structures, cases = list(map(_structure, template[:-1])), []
    held = [DEAD] * (len(structures) + 1)
    for k, each in enumerate(choice.items):
        if each is not DEAD:
            number = -1 if each is None else structures.index(_structure(template_of(each)))
            held[number] = each
            cases.append((number % len(held), compare_sizes("equal", choice.index, k)))
    leaves = (taken_apart(*pair) for pair in zip(template[:-1], held, strict=False))
    return [*(leaf for each in leaves for leaf in each), _tag(cases)]


def put_together(template: Any, leaves: Iterator[Any]) -> Any:
    """The inverse of `taken_apart`."""
    if isinstance(template, Field):
        return next(leaves)
    parts, tag = [put_together(part, leaves) for part in template], tag_of(template)
    if tag is None:
        return tree.assemble(type(template), (), parts)
    trace, number = current(), parts.pop().read()
    if not tag.kinds:
        index = size_of(ops.convert(trace, number, INT64))
        return Choice(index, (*parts, *[None] * tag.has_none)).narrowed()
    limits = (Const(k, TAG) for k in range(len(tag.kinds) - 1))
    flags = [ops.ufunc(trace, "less_equal", number, limit) for limit in limits]
    return assembled(tag.kinds, flags, dict(zip(layout(tag.kinds), parts, strict=True)))


def dtypes_present(template: Any, tables: Iterator[Array]) -> Iterator[tuple[DType, Operand]]:
    """For each dtype of the leaves, whether some item has it. `tables` are those of the fields."""
    if isinstance(template, Field):
        next(tables)
        yield template.dtype, TRUE
        return
    tag = tag_of(template)
    found = [list(dtypes_present(part, tables)) for part in (template[:-1] if tag else template)]
    if tag is None:
        yield from (pair for each in found for pair in each)
        return
    numbers, trace = next(tables), current()
    if tag.kinds:
        found = [[(kind.dtype, TRUE)] for kind in tag.kinds]
    for k, pairs in enumerate(found):
        occurs = as_operand(np.any(np.equal(numbers, k)), BOOL)
        yield from ((d, ops.ufunc(trace, "bitwise_and", occurs, flag)) for d, flag in pairs)


def sort_keys(template: Any, tables: Iterator[Any]) -> list[Any]:
    """Arrays that order the items, first key first. None is among them if there are no such."""
    if isinstance(template, Field):
        table = next(tables)
        return [None if template.shape or template.dtype.kind == "c" else table]
    keys, tag = [key for part in template for key in sort_keys(part, tables)], tag_of(template)
    if tag is None:
        return keys
    payloads = dict(zip(layout(tag.kinds), keys, strict=False))
    if len(payloads) == 1:
        return keys[:1]
    if set(payloads) != {INT64, FLOAT64} or layout(tag.kinds)[FLOAT64] != tag.kinds:
        return [None]
    # Ints that round to one float64 are told apart by what that leaves out.
    is_int = keys[-1] < sum(kind.dtype == INT64 for kind in tag.kinds)
    rest = payloads[INT64] - np.minimum(payloads[FLOAT64], 2.0**63 - 1024).astype(INT64)
    return [payloads[FLOAT64], np.where(is_int, rest, 0)]


def items_from(template: Any, columns: Sequence[Sequence[Any]]) -> Iterable[Any]:
    """At run time, a list's items from the values of each field."""
    return _items(template, iter(columns)) if columns else ()


def _items(template: Any, columns: Iterator[Sequence[Any]]) -> Sequence[Any]:
    if isinstance(template, Field):
        return next(columns)
    parts, tag = [_items(part, columns) for part in template], tag_of(template)
    if tag is None:
        return [tree.assemble(type(template), (), row) for row in zip(*parts, strict=True)]
    *members, numbers = parts
    if not tag.kinds:
        return [members[n][k] if 0 <= n < len(members) else None for k, n in enumerate(numbers)]
    payloads = dict(zip(layout(tag.kinds), members, strict=True))
    members = [payloads[kind.dtype] for kind in tag.kinds]
    makers = [type(kind.sample) if kind.weak else None for kind in tag.kinds]
    return [
        members[n][k] if (make := makers[n]) is None else make(members[n][k])
        for k, n in enumerate(numbers)
    ]


class Derived(NamedTuple):
    """The site of a copy or a slice. It may come to hold more than its source does."""

    source: Hashable
    site: Hashable


def give_up(site: Hashable, reason: str) -> NoReturn:
    trace = current()
    while isinstance(site, Derived):
        site = site.source
    trace.plan.rigid[site] = CompileError(reason, trace.location)
    trace.plan.growing.pop(site, None)
    raise Retrace


def cover(site: Hashable, templates: Sequence[Any]) -> bool:
    """Widen what the site's lists can hold. Tells whether that changed it."""
    growing = current().plan.growing
    before = wide = growing.get(site)
    for template in templates:
        if (wide := template if wide is None else joined(wide, template)) is None:
            give_up(
                site,
                "a list that changes at run time must hold numbers, arrays, None or tuples of "
                "them, in a few structures at most",
            )
    growing[site] = wide
    return bool(wide != before)
