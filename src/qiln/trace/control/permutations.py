"""Finds the storages whose memory surely lives on in those of a join, which are then their *heirs*.

After `if c: a, b = b, a`, the old `a` is the new `a` or the new `b`. So it needs no value of its
own once they are written, and no branch yields it and no loop carries it. A second value would be a
second reference to the buffer, and a write would go to a copy, which the caller never sees if an
error follows.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from qiln.trace.control.carry_table import CarryTable, JoinedStorage
from qiln.trace.core import Array, Scope, Storage
from qiln.trace.values import DEAD, Place, Variable, structure


class Forgotten(dict[Place, Array]):
    """The arrays that variables held as they died in an arm of a branch."""


def revived(
    values: Mapping[Place, Sequence[Any]], arms: Sequence[Scope], paths: Sequence[int]
) -> dict[Place, list[Any]]:
    """The values of the places that a branch permutes, with the dead ones put back.

    The memory of an argument lives on even if nothing reads the name that it was swapped into.
    """
    found: dict[Place, list[Any]] = {}
    for place, row in values.items():
        old = place.value if isinstance(place, Variable) else None
        if isinstance(old, Array) and old.storage.may_move(arms[0]):
            full = [
                arms[k][Forgotten].get(place, old) if value is DEAD and k in paths else value
                for k, value in enumerate(row)
            ]
            arrays = [old, *(full[k] for k in paths)]
            if all(isinstance(a, Array) and _kind(a) == _kind(old) for a in arrays):
                is_plain = not any(array.storage.shared for array in arrays)
                if is_plain and any(array.storage is not old.storage for array in arrays):
                    found[place] = full
    for _ in range(len(found)):
        ends = {k: {row[k].storage for row in found.values()} for k in paths}
        found = {
            place: row
            for place, row in found.items()
            if all(place.get().storage.is_among(ends[k], arms[k]) for k in paths)
        }
    # If the live values are known to be certain outer storages, no join need hide that.
    for place in found:
        live = {value.storage for value in values[place] if value is not DEAD}
        if len(live) > 1 or any(storage.scope in arms for storage in live):
            return found
    return {}


def _kind(array: Array) -> tuple[Any, ...]:
    return structure(array), array.flattened, len(array.storage.type.shape)


def sources(group: Collection[JoinedStorage], path: int) -> set[Storage]:
    """The storages that go into these on one path, and not as copies."""
    return {s for joined in group if (s := joined.source(path)) and not joined.copied[path]}


def inherited(
    join: CarryTable, group: Collection[JoinedStorage], paths: Sequence[int]
) -> list[Storage]:
    """The outer storages that go into one of the group on each of the paths."""
    if not group or not paths:
        return []
    given = {path: sources(group, path) for path in paths}
    # What a loop starts from moves even if it may overlap another, or the loop would copy it.
    firsts = given[0] if join.memo is not None else set()
    related = {other for storage in given[paths[0]] for other in (storage, *storage.links)}
    return [
        storage
        for storage in sorted(related, key=lambda s: s.serial)
        if join.outer.within(storage.scope)
        and (storage.may_move(join.outer) or (storage in firsts and storage.is_plain))
        and all(storage.is_among(given[path], join.scopes[path]) for path in paths)
    ]


def bequeath(
    storages: Sequence[Storage],
    group: Collection[JoinedStorage],
    scope: Scope,
    moved: Collection[Storage],
) -> None:
    """Gives the `inherited` storages their heirs, once the join is instantiated in this scope.

    The values of those that have `moved` are out of date already.
    """
    for storage in storages:
        heirs = [joined.storage for joined in group if storage.relation(joined.storage).same]
        storage.set_heirs(scope, heirs, storage in moved)


def permuted(join: CarryTable, starts: Sequence[Storage | None]) -> set[int]:
    """The positions of the storages that a loop's body only permutes. It began with `starts`."""
    found = {
        k: joined
        for k, joined in enumerate(join.storages.values())
        if joined.source(0) and not any(joined.copied)
    }
    while True:
        # Drop storages until the memory of each one that is left goes to one that is left.
        ends = sources(found.values(), 1)
        kept = {
            k: joined
            for k, joined in found.items()
            if (start := starts[k]) and start.is_among(ends, join.scopes[1])
        }
        if len(kept) == len(found):
            return set(found)
        found = kept
