"""Joins values of different types into a union, for `Merge`.

Each member is joined on its own, over the paths that may hold it. It is `DEAD` on the others, so a
member that only one path gives, such as the 0 that starts a sum, needs no carry.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import BOOL, FALSE, INT64, Const, Operand, Size
from qiln.trace.control.slots import Carry, CarryTable
from qiln.trace.core import Scalar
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
)

_MAX_KINDS, _MAX_STRUCTURES = 6, 4
"""How many types of number, and how many other traced members, a union may have."""
_MAX_DISCOVERED = 16


Build = Callable[[], Any]
"""Makes a merged value, once the carries have their variables."""


class Join(CarryTable):
    """What a union needs from `Merge`, which joins each of its members."""

    has_choices = False
    """Whether it has made a union with a traced member that is no number."""

    def value(self, name: str, values: Sequence[Any], hint: Any = DEAD) -> Build:
        raise NotImplementedError

    def number(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        raise NotImplementedError

    def loosened(self, hint: Any) -> bool:
        raise NotImplementedError

    def is_outer(self, value: Any) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class _Object:
    """Names a member that is one and the same object on all paths."""

    identity: Hashable


def _members(merge: Join, value: Any) -> list[Hashable | None]:
    """For each option, what names its member in a union. None if no union can hold it."""
    options = options_of(value)
    counts = Counter(structure(item) for item in options if item is not DEAD)

    def member(item: Any) -> Hashable | None:
        shape = structure(item)
        if (is_atomic(item) or counts[shape] > 1) and merge.is_outer(item):
            return _Object(identity(item))
        if isinstance(item, Deferred) and merge.memo is None:
            return id(item)
        return shape if counts[shape] == 1 else None

    return [DEAD if item is DEAD else member(item) for item in options]


def join_union(merge: Join, name: str, values: Sequence[Any], hint: Any) -> Build | None:
    """A `Choice`, or None if none can hold the values."""
    carried = hint if merge.loosened(hint) else DEAD
    *paths, earlier = (
        dict(zip(_members(merge, v), options_of(v), strict=True)) for v in (*values, carried)
    )
    earlier.pop(None, None)  # An object that an earlier trace of the loop made.
    keys = list({key: None for each in (earlier, *paths) for key in each if key is not DEAD})
    traced = [key for key in keys if not isinstance(key, _Object)]
    is_plain = len(keys) == 1 and not any(isinstance(v, Choice) for v in (*values, carried))
    if None in keys or is_plain or len(traced) > _MAX_STRUCTURES:
        return None

    if isinstance(carried, Choice) and len(keys) > max(len(earlier), _MAX_DISCOVERED):
        return None  # Each trace of the loop finds new ones, as it does for `text += "a"`.

    def member(key: Hashable) -> Build:
        *found, hinted = (each.get(key, DEAD) for each in (*paths, earlier))
        if key in traced or len(keys) == 1:
            return merge.value(name, found, hinted)
        return lambda: next(item for item in (*found, hinted) if item is not DEAD)

    if len(keys) == 1:
        return member(keys[0])
    merge.has_choices |= bool(traced)
    tag = _tag(merge, name, values, keys, hint)
    merge.signature.append((Choice, keys, tag.number))
    if not all(key in paths[-1] for key in traced):
        merge.fading.append(tag.number)
    builds = list(map(member, keys))

    def build() -> Any:
        items = tuple(each() for each in builds)
        conflicts = (item for item in items if isinstance(item, Conflict))
        return next(conflicts, None) or Choice(Size.of(tag.var), items)

    return build


def _tag(merge: Join, name: str, values: Sequence[Any], keys: list[Any], hint: Any) -> Carry:
    """Unions that change together share their tag, so a test of one narrows them all."""
    numbers = {key: k for k, key in enumerate(keys)}
    tables = [tuple(map(numbers.get, _members(merge, value))) for value in values]
    *indices, hinted = (v.index if isinstance(v, Choice) else None for v in (*values, hint))

    def emit(path: int) -> Operand:
        table, index = tables[path], indices[path]
        if index is None:
            return Const(table[0] or 0, INT64)
        if all(number in (k, None) for k, number in enumerate(table)):
            return ops.size(merge.trace, index)
        known = ops.constant(merge.trace, np.array([number or 0 for number in table]))
        return ops.view(merge.trace, known, (index,))

    carry = merge.carry((Choice, *tables, *indices, hinted), Carry(name, INT64, emit))
    merge.tags.append(carry)
    return carry


def _on_paths(merge: Join, values: Sequence[Any], part: Callable[[Any], Any]) -> list[Any]:
    """A part of each path's number, made in that path's scope. None becomes `DEAD`."""
    found = []
    for scope, value in zip(merge.scopes, values, strict=True):
        with merge.trace.at(scope):
            each = None if value is DEAD else part(value)
        found.append(DEAD if each is None else each)
    return found


def _bounds(merge: Join, values: Sequence[Any], hint: Any) -> Bounds:
    def own(number: Any) -> Bounds | None:
        return bounds_of(number) if PYTHON_INT in kinds_of(number) else None

    found: set[Any] = {*_on_paths(merge, values, own), hint if hint is DEAD else own(hint)} - {
        DEAD,
        None,
    }
    if not found or (merge.memo is not None and len(found) > 1):
        return UNBOUNDED  # A loop's bounds would otherwise grow with each trace.
    return min(low for low, _ in found), max(high for _, high in found)


def _flag(merge: Join, name: str, values: Sequence[Any], hint: Any, kind: Kind) -> Carry:
    flags = [FALSE if value is DEAD else flag_of(value, kind) for value in values]
    key = Mixed, *flags, hint is DEAD or flag_of(hint, kind)
    title = f"{name}_is_{type(kind.sample).__name__}"
    return merge.carry(key, Carry(title, BOOL, flags.__getitem__))


def join_numbers(merge: Join, name: str, values: Sequence[Any], hint: Any) -> Build | None:
    """Numbers of several types join flag by flag and payload by payload."""
    kinds = in_order(k for value in (*values, hint) if value is not DEAD for k in kinds_of(value))
    if len(kinds) == 1:
        return merge.number(name, values, hint)
    if len(kinds) > _MAX_KINDS:
        return None
    bounds, held = _bounds(merge, values, hint), layout(kinds)
    merge.signature.append((Mixed, kinds, bounds))

    hints = hint.payloads if isinstance(hint, Mixed) else {}
    if isinstance(hint, Scalar) and not hints:
        hints = {hint.dtype: Scalar(hint.content, weak=False)}
    payloads = {}
    for dtype in held:
        parts = _on_paths(merge, values, partial(payload_of, kinds=kinds, dtype=dtype))
        if all(part is DEAD for part in parts):
            parts[0] = dtype.type(0)  # Only an earlier trace of the loop had this member.
        payloads[dtype] = merge.value(name, parts, hints.get(dtype, DEAD))

    flags = [_flag(merge, name, values, hint, kind) for kind in kinds[:-1]]
    merge.tags += flags
    merge.signature.append([flag.number for flag in flags])
    lasting = kinds if values[-1] is DEAD else kinds_of(values[-1])
    if set(kinds) - {kind for own in lasting for kind in (own, *held.get(own.dtype, ()))}:
        merge.fading += [flag.number for flag in flags]

    def build() -> Any:
        made = {dtype: each() for dtype, each in payloads.items()}
        return assembled(kinds, [flag.var for flag in flags], made, bounds)

    return build
