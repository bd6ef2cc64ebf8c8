"""Joins values of different types into a union.

Numbers become a `Mixed`, with carries for its flags and payloads. Anything else becomes a `Choice`,
with one carry for its tag. Each member is then joined by itself over the paths that may hold it,
and counts as `DEAD` on the others. So a member from before the paths needs no carry. After
`best = None`, the statement `if x > 0.0: best = x` yields only the tag:

    %best: i64 = branch %0
      { yield i64(0) }
      { yield i64(1) }
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, FALSE, INT64, Const, Operand, Size, frozen
from qiln.trace.control.carry_table import Build, Carry, CarryTable
from qiln.trace.core import Scalar, as_operand, as_size, is_number
from qiln.trace.numbers import (
    PYTHON_INT,
    UNBOUNDED,
    Bounds,
    Kind,
    Mixed,
    assembled,
    bounds_of,
    flag_of,
    in_order,
    kinds_of,
    layout,
    payload_of,
)
from qiln.trace.values import (
    DEAD,
    Choice,
    Conflict,
    Deferred,
    identity,
    is_atomic,
    options_of,
    structure,
    without_dead,
)

_MAX_KINDS, _MAX_STRUCTURES = 6, 4
"""How many types of number, and how many other traced members, a union may have."""
_MAX_DISCOVERED = 16
"""A loop's union stops growing at so many members."""


@frozen
class _Singleton:
    """The key of a member that is one and the same object on all paths."""

    identity: Hashable


def _members(join: CarryTable, value: Any) -> list[Hashable | None]:
    """For each option of the value, the key of its member in a union, or None if it can have none.

    Options from different paths with equal keys are joined into one member.
    """
    options = options_of(value)
    counts = Counter(map(structure, without_dead(options)))

    def member(item: Any) -> Hashable | None:
        shape = structure(item)
        if (is_atomic(item) or counts[shape] > 1) and join.predates(item):
            return _Singleton(identity(item))
        # Text from one arm is a member by itself. In a loop each trace would make a new one.
        if isinstance(item, Deferred) and join.memo is None:
            return id(item)
        return shape if counts[shape] == 1 else None

    return [DEAD if item is DEAD else member(item) for item in options]


def join_union(join: CarryTable, name: str, values: Sequence[Any], prior: Any) -> Build | None:
    """How to build a `Choice` of the values, or None if no union can hold them."""
    carried = prior if join.has_carry(prior) else DEAD
    *paths, earlier = (
        dict(zip(_members(join, v), options_of(v), strict=True)) for v in (*values, carried)
    )
    earlier.pop(None, None)  # An object that an earlier trace of the loop made.
    # The members of the last trace come first, so that a loop's tags keep their numbers.
    keys = list({key: None for each in (earlier, *paths) for key in each if key is not DEAD})
    traced = [key for key in keys if not isinstance(key, _Singleton)]
    is_plain = len(keys) == 1 and not any(isinstance(v, Choice) for v in (*values, carried))
    if None in keys or is_plain or len(traced) > _MAX_STRUCTURES:
        return None
    if isinstance(carried, Choice) and len(keys) > max(len(earlier), _MAX_DISCOVERED):
        return None  # Each trace of the loop finds new ones, as it does for `text += "a"`.

    def member(key: Hashable) -> Build:
        *found, prior_part = (each.get(key, DEAD) for each in (*paths, earlier))
        if key in traced or len(keys) == 1:
            return join.value(name, found, prior_part)
        return lambda: without_dead([*found, prior_part])[0]

    if len(keys) == 1:
        return member(keys[0])
    join.has_choices |= bool(traced)
    tag = _tag(join, name, values, keys, prior)
    join.signature.append((Choice, keys, tag.number))
    if not all(key in paths[-1] for key in traced):
        join.first_only_tags.append(tag.number)
    builds = list(map(member, keys))

    def build() -> Any:
        items = tuple(each() for each in builds)
        conflicts = (item for item in items if isinstance(item, Conflict))
        return next(conflicts, None) or Choice(Size.of(tag.var), items)

    return build


def _tag(join: CarryTable, name: str, values: Sequence[Any], keys: list[Any], prior: Any) -> Carry:
    """Unions that change together share their tag, so a test of one narrows them all."""
    numbers = {key: k for k, key in enumerate(keys)}
    tables = [tuple(map(numbers.get, _members(join, value))) for value in values]
    *indices, prior_part = (v.index if isinstance(v, Choice) else None for v in (*values, prior))

    def emit(path: int) -> Operand:
        table, index = tables[path], indices[path]
        if index is None:
            return Const(table[0] or 0, INT64)
        if all(number in (k, None) for k, number in enumerate(table)):
            return ops.size(join.trace, index)
        # This path numbers its members differently, so a table translates its tag.
        known = ops.constant(join.trace, np.array([number or 0 for number in table]))
        return ops.view(join.trace, known, (index,))

    carry = join.carry((Choice, *tables, *indices, prior_part), Carry(name, INT64, emit))
    join.tags.append(carry)
    return carry


def _bounds(join: CarryTable, values: Sequence[Any], prior: Any) -> Bounds:
    """Those of the union's Python int."""

    def own(number: Any) -> Any:
        return bounds_of(number) if number is not DEAD and PYTHON_INT in kinds_of(number) else DEAD

    found = {*join.on_paths(values, is_number, own), own(prior)} - {DEAD}
    if not found or (join.memo is not None and len(found) > 1):
        return UNBOUNDED  # A loop's bounds would otherwise grow with each trace.
    return min(low for low, _ in found), max(high for _, high in found)


def _flag(join: CarryTable, name: str, values: Sequence[Any], prior: Any, kind: Kind) -> Carry:
    flags = [FALSE if value is DEAD else flag_of(value, kind) for value in values]
    key = Mixed, *flags, prior is DEAD or flag_of(prior, kind)
    title = f"{name}_is_{type(kind.sample).__name__}"
    return join.carry(key, Carry(title, BOOL, flags.__getitem__))


def _join_one_kind(
    join: CarryTable, name: str, values: Sequence[Any], prior: Any, kind: Kind
) -> Build:
    def emit(path: int) -> Operand:
        return as_operand(0 if values[path] is DEAD else values[path], kind.dtype)

    if kind.dtype == INT64:  # It may share a carry with the size of an array.
        *sizes, prior_size = (None if v is DEAD else as_size(v) for v in (*values, prior))
        carry = join.size_carry(name, sizes, prior_size)
    else:
        key = kind.dtype, *map(identity, (*values, prior))
        carry = join.carry(key, Carry(name, kind.dtype, emit))
    join.signature.append((kind.dtype, kind.weak, carry.number))
    return lambda: Scalar(carry.var, kind.weak)


def join_numbers(join: CarryTable, name: str, values: Sequence[Any], prior: Any) -> Build | None:
    """Joins numbers flag by flag and payload by payload. None if they have too many kinds."""
    kinds = in_order(k for value in (*values, prior) if value is not DEAD for k in kinds_of(value))
    if len(kinds) == 1:
        return _join_one_kind(join, name, values, prior, kinds[0])
    if len(kinds) > _MAX_KINDS:
        return None
    bounds, held = _bounds(join, values, prior), layout(kinds)
    join.signature.append((Mixed, kinds, bounds))

    priors = prior.payloads if isinstance(prior, Mixed) else {}
    if isinstance(prior, Scalar) and not priors:
        priors = {prior.dtype: Scalar(prior.content, weak=False)}
    payloads = {}
    for dtype in held:
        parts = join.on_paths(values, is_number, partial(payload_of, kinds=kinds, dtype=dtype))
        parts = [DEAD if part is None else part for part in parts]
        if all(part is DEAD for part in parts):
            parts[0] = dtype.type(0)  # Only an earlier trace of the loop had this member.
        payloads[dtype] = join.value(name, parts, priors.get(dtype, DEAD))

    flags = [_flag(join, name, values, prior, kind) for kind in kinds[:-1]]
    join.tags += flags
    join.signature.append([flag.number for flag in flags])
    # A kind that only enters the loop costs nothing if the payload of a lasting kind holds it.
    lasting = kinds if values[-1] is DEAD else kinds_of(values[-1])
    if set(kinds) - {kind for own in lasting for kind in (own, *held.get(own.dtype, ()))}:
        join.first_only_tags += [flag.number for flag in flags]

    def build() -> Any:
        made = {dtype: each() for dtype, each in payloads.items()}
        return assembled(kinds, [flag.var for flag in flags], made, bounds)

    return build
