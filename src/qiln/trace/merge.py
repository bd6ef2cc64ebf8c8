"""Joins the values that several paths leave in the same places: a branch's arms, or a loop's start
and the end of its body.

What is the same on all paths stays as it is. Each part that differs becomes a *column*, with one
value per path, and later a result or a carry. Parts that are equal on every path share a column,
so sizes that start equal and stay equal are still known to be.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import (
    BOOL,
    FALSE,
    INDEX,
    INT64,
    TRUE,
    ZERO,
    CompileError,
    Const,
    DType,
    Operand,
    Shape,
    Size,
    Type,
    Var,
    axis,
    identity_index,
    linear_offset,
    size_of,
    tree,
)
from qiln.trace.context import Memo, Scope, current
from qiln.trace.places import DEAD, UNBOUND, Conflict, Maybe
from qiln.trace.storage import Link, Storage, any_of
from qiln.trace.tracers import (
    Array,
    Scalar,
    as_operand,
    as_size,
    dtype_of,
    is_number,
    is_weak,
)

Build = Callable[[], Any]
"""Makes a merged value, once the columns have their variables."""
_PLAIN = (str, bytes, range, frozenset, type(None), np.dtype)


@dataclass(eq=False)
class Column:
    """`emit(k)` gives the value on path `k`, in that path's scope."""

    name: str
    dtype: DType
    emit: Callable[[int], Operand]
    shape: Sequence[Size | Column] = ()
    number: int = 0
    var: Var = field(init=False)


@dataclass(eq=False)
class Holder:
    """A storage that differs between paths. If `copied[k]`, it is a copy of that path's array."""

    column: Column
    arrays: Sequence[Array | None]
    copied: Sequence[bool]
    storage: Storage = field(init=False)


def _size(part: Size | Column) -> Size:
    return part if isinstance(part, Size) else Size.of(part.var)


def _signed(parts: Sequence[Size | Column]) -> tuple[Any, ...]:
    return tuple(part if isinstance(part, Size) else f"#{part.number}" for part in parts)


def describe(value: Any) -> str:
    if isinstance(value, Array):
        return f"a {len(value.extents)}-dimensional array"
    if is_number(value):
        return "a number"
    items = tree.children(value)
    if items is not None:
        size = f"keys {list(items)}" if isinstance(value, dict) else f"length {len(items)}"
        return f"a {type(value).__name__} with {size}"
    return repr(value) if isinstance(value, _PLAIN) else f"a {type(value).__name__} object"


def _identity(value: Any) -> Any:
    """Equal for values that cannot be told apart."""
    if isinstance(value, Scalar):
        return value.weak, as_size(value) if value.dtype == INT64 else value.content
    if is_number(value):
        return type(value), repr(value)
    return (type(value), value) if isinstance(value, _PLAIN) else id(value)


class Merge:
    """`scopes` has one scope for each path. `inner` is the first of them that is being left.

    For a loop, `memo` holds the values that its body was last traced with. What was a carry then
    stays one, so repeated merges only widen, and equal `signature`s mean a fixed point.
    """

    def __init__(self, scopes: Sequence[Scope], inner: Scope, memo: Memo | None = None) -> None:
        assert inner.parent is not None
        self.trace = current()
        self.scopes, self.inner, self.outer, self.memo = scopes, inner, inner.parent, memo
        self.columns: dict[Hashable, Column] = {}
        self.holders: dict[Column, Holder] = {}
        self.links: list[tuple[Holder, Holder | Storage, list[Column | None]]] = []
        self.signature: list[Any] = []
        self.unrollable: Hashable | None = None
        self._extents: set[Column] = set()

    def column(self, key: Hashable, column: Column) -> Column:
        if key not in self.columns:
            column.number = len(self.columns)
            self.columns[key] = column
        return self.columns[key]

    def value(self, name: str, values: Sequence[Any], hint: Any = DEAD) -> Build:
        real = [value for value in values if value is not DEAD]
        if not real or (
            len(set(map(_identity, real))) == 1
            and not self.loosened(hint)
            and self.is_outer(real[0])
        ):
            kept = real[0] if real else DEAD
            self.signature.append(_identity(kept))
            return lambda: kept
        for value in (*real, hint):
            if isinstance(value, Conflict):
                return self.conflict(value)
        if any(value is UNBOUND or isinstance(value, Maybe) for value in real):
            return self.maybe(name, values, hint)
        if all(isinstance(v, Array) and len(v.extents) == len(real[0].extents) for v in real):
            return self.array(name, [None if v is DEAD else v for v in values], hint)
        if all(is_number(v) or (isinstance(v, Array) and not v.extents) for v in real):
            return self.number(
                name, values, hint if isinstance(hint, Scalar) and self.loosened(hint) else DEAD
            )
        shapes = [(type(v), None if (c := tree.children(v)) is None else list(c)) for v in real]
        if shapes[0][1] is not None and shapes.count(shapes[0]) == len(shapes):
            return self.container(name, values, shapes[0][0], shapes[0][1], hint)

        first, last = (
            describe(real[0]),
            describe(next((v for v in real if describe(v) != describe(real[0])), real[-1])),
        )
        problem = f"is {first} on one path and {last} on another"
        if first == last:
            problem = f"is {first} that depends on the path taken"
        message = (
            f"'{name}' {problem}, and the path is known only at run time. Give it the same "
            "structure and rank on all paths, made of numbers and arrays"
        )
        return self.conflict(Conflict(CompileError(message, self.trace.location), self.unrollable))

    def conflict(self, conflict: Conflict) -> Build:
        self.signature.append(Conflict)
        return lambda: conflict

    def was_carried(self, part: Operand | Size) -> bool:
        atom = part.atom if isinstance(part, Size) else part
        return self.memo is not None and atom in self.memo.params

    def loosened(self, hint: Any) -> bool:
        """Whether any part of the value was a carry."""
        if self.memo is None:
            return False
        if isinstance(hint, Scalar):
            return self.was_carried(hint.content)
        if isinstance(hint, Array):
            sizes = _sizes(hint, copied=False)
            return hint.storage.carried_by is self.memo or any(map(self.was_carried, sizes))
        return any(map(self.loosened, (tree.children(hint) or {}).values()))

    def is_outer(self, value: Any) -> bool:
        """Whether the value can outlive the scopes as it is."""
        trace, inner = self.trace, self.inner
        if isinstance(value, Array):
            sizes = [*value.extents, *value.position]
            return self.outer.within(value.storage.scope) and all(
                trace.is_older(size, inner) for size in sizes
            )
        if isinstance(value, Scalar):
            content = value.content
            return isinstance(content, Const) or trace.is_older(Size.of(content), inner)
        if isinstance(value, Maybe):
            return self.is_outer(Scalar(value.bound, False)) and self.is_outer(value.value)
        if id(value) in trace.births:
            return self.outer.within(trace.births[id(value)][1])
        return not isinstance(value, tuple) or all(map(self.is_outer, value))

    def maybe(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        flags = [
            v.bound if isinstance(v, Maybe) else FALSE if v is UNBOUND else TRUE for v in values
        ]
        bound = self.column(("bound", name), Column(f"has_{name}", BOOL, flags.__getitem__))
        self.signature.append((Maybe, bound.number))
        *inner, hint = (
            v.value if isinstance(v, Maybe) else DEAD if v is UNBOUND else v
            for v in (*values, hint)
        )
        build = self.value(name, inner, hint)
        return lambda: Maybe(bound.var, build())

    def container(
        self, name: str, values: Sequence[Any], kind: type, keys: list[Any], hint: Any
    ) -> Build:
        self.signature.append((kind, keys))
        rows = [(type(v) is kind and tree.children(v)) or {} for v in (*values, hint)]
        builds = []
        for key in keys:
            *parts, part_hint = (row.get(key, DEAD) for row in rows)
            builds.append(self.value(name + tree.path_step(kind, key), parts, part_hint))

        def build() -> Any:
            parts = [each() for each in builds]
            if conflicts := [part for part in parts if isinstance(part, Conflict)]:
                return conflicts[0]
            merged = tree.assemble(kind, keys, parts)
            if not issubclass(kind, tuple):
                # The result is a new object. A write to it would have to reach an older one too.
                older = [v for v in values if v is not DEAD and self.is_outer(v)]
                self.trace.births[id(merged)] = merged, self.trace.scope
                self.trace.frozen.update(map(id, [merged, *older] if older else ()))
            return merged

        return build

    def number(self, name: str, values: Sequence[Any], hint: Any) -> Build:
        real = [value for value in (*values, hint) if value is not DEAD]
        weak = all(map(is_weak, real))
        dtype = np.result_type(
            *(dtype_of(v).type(0).item() if is_weak(v) else dtype_of(v) for v in real)
        )
        if dtype == INT64 and all(dtype_of(v) == INT64 and not isinstance(v, Array) for v in real):
            *sizes, hinted = (None if v is DEAD else as_size(v) for v in (*values, hint))
            column = self.size_column(name, sizes, hinted)
        else:
            key = dtype, *map(_identity, (*values, hint))
            column = self.column(
                key,
                Column(
                    name, dtype, lambda k: as_operand(0 if values[k] is DEAD else values[k], dtype)
                ),
            )
        self.signature.append((dtype, weak, column.number))
        return lambda: Scalar(column.var, weak)

    def size_column(self, name: str, sizes: Sequence[Size | None], hint: Size | None) -> Column:
        pairs = zip(self.scopes, sizes, strict=True)
        key = *(size and scope.block.facts.canonical(size) for scope, size in pairs), hint
        return self.column(
            key, Column(name, INT64, lambda k: ops.size(self.trace, sizes[k] or ZERO))
        )

    def size(self, sizes: Sequence[Size | None], hint: Size | None) -> Size | Column:
        hint = hint if hint is not None and self.was_carried(hint) else None
        real = [(scope, s) for scope, s in zip(self.scopes, sizes, strict=True) if s is not None]
        for _, candidate in real if hint is None else ():
            if self.trace.is_older(candidate, self.inner) and all(
                scope.block.facts.equal(size, candidate) for scope, size in real
            ):
                return candidate
        return self.size_column("size", sizes, hint)

    def array(self, name: str, arrays: Sequence[Array | None], hint: Any) -> Build:
        real = [array for array in arrays if array is not None]
        rank = len(real[0].extents)
        hint = hint if isinstance(hint, Array) and len(hint.extents) == rank else None
        held = hint is not None and self.memo is not None and hint.storage.carried_by is self.memo
        samples = [*real, hint] if held else real
        dtype = np.result_type(*(array.dtype for array in samples))
        forms = {(a.dtype, a.flattened, len(a.storage.type.shape)) for a in samples}
        alike = len(forms) == 1
        copied = [
            a is not None and not alike and not (a.is_whole and a.dtype == dtype) for a in arrays
        ]
        flattened = alike and real[0].flattened

        rows = [None if a is None else _sizes(a, not alike) for a in arrays]
        width = len(next(row for row in rows if row is not None))
        hints = _sizes(hint, not alike) if hint is not None else []
        parts = [
            self.size(
                [None if row is None else row[k] for row in rows],
                hints[k] if len(hints) == width else None,
            )
            for k in range(width)
        ]
        base_rank = len(real[0].storage.type.shape) if alike else rank
        base, extents, index = (
            parts[:base_rank],
            parts[base_rank : base_rank + rank],
            parts[base_rank + rank :],
        )
        self._extents.update(part for part in (*base, *extents) if isinstance(part, Column))

        storage, holder = real[0].storage, None
        if (
            held
            or not self.outer.within(storage.scope)
            or any(a.storage is not storage for a in real)
            or not alike
        ):
            holder = self.holder(
                name, arrays, copied, dtype, base, hint.storage.serial if held else None
            )
        read_only = all(array.read_only for array in real)
        source = f"#{holder.column.number}" if holder else storage.serial
        self.signature.append((dtype, flattened, read_only, source, _signed(parts)))

        def build() -> Array:
            numbers = list(map(_size, index))
            position = tuple(
                numbers[k] + linear_offset(identity_index(rank), numbers[k + 1 : k + 1 + rank])
                for k in range(0, len(numbers), rank + 1)
            )
            window = position, tuple(map(_size, extents))
            return Array(holder.storage if holder else storage, window, flattened, read_only)

        return build

    def holder(
        self,
        name: str,
        arrays: Sequence[Array | None],
        copied: Sequence[bool],
        dtype: DType,
        shape: Sequence[Size | Column],
        hint: int | None,
    ) -> Holder:
        def emit(k: int) -> Operand:
            trace, array = self.trace, arrays[k]
            sizes = tuple(p if isinstance(p, Size) else size_of(p.emit(k)) for p in shape)
            if array is None:
                return ops.empty(trace, dtype, sizes)
            value = as_operand(array, dtype) if copied[k] else array.storage.read()
            return ops.cast(trace, value, sizes)

        pairs = zip(arrays, copied, strict=True)
        sources = (id(a if a is None or is_copy else a.storage) for a, is_copy in pairs)
        key = "storage", dtype, hint, _signed(shape), *sources
        column = self.column(key, Column(name, dtype, emit, shape))
        return self.holders.setdefault(column, Holder(column, arrays, copied))

    def relate(self) -> None:
        """Add the flags that say which storages are one. Call it after the last `value`."""
        holders = list(self.holders.values())
        for k, holder in enumerate(holders):
            own = [array.storage for array in holder.arrays if array is not None]
            related = {other for storage in own for other in (storage, *storage.links)}
            outer = sorted(
                (s for s in related if self.outer.within(s.scope)), key=lambda s: s.serial
            )
            for other in list[Holder | Storage]([*outer, *holders[:k]]):
                links = [_link(holder, other, path) for path in range(len(self.scopes))]
                columns = [
                    self.flag(holder, other, [link[kind] for link in links], kind)
                    for kind in (0, 1)
                ]
                if any(columns):
                    self.links.append((holder, other, columns))

    def flag(
        self, holder: Holder, other: Holder | Storage, flags: list[tuple[Operand, ...]], kind: int
    ) -> Column | None:
        if not any(flags):
            return None
        target = other.serial if isinstance(other, Storage) else f"#{other.column.number}"
        key = "link", holder.column.number, target, kind
        self.signature.append(key)
        return self.column(key, Column("same", BOOL, lambda k: any_of(self.trace, flags[k])))

    def operands(self, path: int) -> list[Operand]:
        with self.trace.at(self.scopes[path]):
            return [column.emit(path) for column in self.columns.values()]

    def instantiate(self) -> list[Var]:
        """Give the columns new variables in the current scope. Each `Build` can then be called."""
        for column in self.columns.values():
            column.var = Var(Type(column.dtype, tuple(map(_size, column.shape))), column.name)
            if column in self._extents and column.var.type == INDEX:
                self.trace.facts.assume_extent(Size.of(column.var))
        for holder in self.holders.values():
            ordered = all(
                a is None or (a.storage.ordered and not c)
                for a, c in zip(holder.arrays, holder.copied, strict=True)
            )
            holder.storage = Storage(holder.column.var, ordered)
        for holder, other, columns in self.links:
            link = Link(*((column.var,) if column else () for column in columns))
            holder.storage.link(other if isinstance(other, Storage) else other.storage, link)
        return [column.var for column in self.columns.values()]


def _link(holder: Holder, other: Holder | Storage, path: int) -> Link:
    mine = holder.arrays[path]
    if isinstance(other, Storage):
        theirs, copied = other, holder.copied[path]
    elif (array := other.arrays[path]) is not None:
        theirs, copied = array.storage, holder.copied[path] or other.copied[path]
    else:
        return Link()
    link = Link() if mine is None else mine.storage.relation(theirs)
    return link.blurred() if copied else link


def _sizes(array: Array, copied: bool) -> Shape:
    """The storage's shape, the array's, and then the numbers of its window."""
    rank = len(array.extents)
    base, position = array.storage.type.shape, array.position
    if copied:
        base, position = array.extents, identity_index(rank)
    return (*base, *array.extents, *window_numbers(position, rank))


def window_numbers(position: Shape, rank: int) -> list[Size]:
    """Each index's start, and its step along each of the window's axes."""
    numbers: list[Size] = []
    for size in position:
        steps = [size.coefficient(axis(k)) for k in range(rank)]
        numbers += [size - linear_offset(identity_index(rank), steps), *steps]
    return numbers
