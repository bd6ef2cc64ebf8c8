"""The results of a branch, or the carries of a loop, before they have variables.

Each is a *carry*, with one value per path. Parts that are equal on every path share a carry, so
sizes that start equal and stay equal are still known to be.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from qiln import ops
from qiln.ir import BOOL, INT64, ZERO, DType, Operand, Size, Type, Var, size_of
from qiln.trace.core import (
    Array,
    Link,
    Memo,
    Order,
    Provenance,
    Scope,
    Storage,
    any_of,
    as_operand,
    code_of,
    current,
    respelled,
)
from qiln.trace.values import AliasPlan, number_of, set_number


@dataclass(eq=False)
class Carry:
    """`emit(k)` gives the value on path `k`, in that path's scope."""

    name: str
    dtype: DType
    emit: Callable[[int], Operand]
    shape: Sequence[Size | Carry] = ()
    number: int = 0
    is_extent: bool = False
    var: Var = field(init=False)


@dataclass(eq=False)
class Holder:
    """A storage that differs between paths. If `copied[k]`, it is a copy of that path's array."""

    carry: Carry
    arrays: Sequence[Array | None]
    copied: Sequence[bool]
    ordered: bool
    order: Order | None
    number: Carry | None = None
    order_code: Carry | None = None
    storage: Storage = field(init=False)

    def source(self, path: int) -> Storage | None:
        array = self.arrays[path]
        return None if array is None else array.storage

    def link(self, other: Holder | Storage, path: int) -> Link:
        mine, theirs = (
            self.source(path),
            other if isinstance(other, Storage) else other.source(path),
        )
        if mine is None or theirs is None:
            return Link()
        copied = self.copied[path] or (isinstance(other, Holder) and other.copied[path])
        return mine.relation(theirs).blurred() if copied else mine.relation(theirs)


def resolved(parts: Sequence[Size | Carry]) -> tuple[Size, ...]:
    return tuple(part if isinstance(part, Size) else Size.of(part.var) for part in parts)


def signed(parts: Sequence[Size | Carry]) -> tuple[Any, ...]:
    return tuple(part if isinstance(part, Size) else f"#{part.number}" for part in parts)


class CarryTable:
    """`scopes` has one scope for each path. `inner` is the first of them that is being left.

    For a loop, `memo` holds the values that its body was last traced with. What was a carry then
    stays one, so repeated merges only widen, and equal `signature`s mean a fixed point.
    """

    def __init__(self, scopes: Sequence[Scope], inner: Scope, memo: Memo | None = None) -> None:
        assert inner.parent is not None
        self.trace = current()
        self.scopes, self.inner, self.outer, self.memo = scopes, inner, inner.parent, memo
        self.carries: dict[Hashable, Carry] = {}
        self.holders: dict[Carry, Holder] = {}
        self.tags: list[Carry] = []
        """The carries that say which member a union holds."""
        self.fading: list[int] = []
        """The numbers of the tags of unions with a member that only the first path holds, where
        that member needs code of its own."""
        self.signature: list[Any] = []
        self._links: list[tuple[Holder, Holder | Storage, list[Carry | None]]] = []

    def carry(self, key: Hashable, carry: Carry) -> Carry:
        if key not in self.carries:
            carry.number = len(self.carries)
            self.carries[key] = carry
        return self.carries[key]

    def was_carried(self, part: Operand | Size) -> bool:
        atom = part.atom if isinstance(part, Size) else part
        return self.memo is not None and atom in self.memo.params

    def size_carry(self, name: str, sizes: Sequence[Size | None], hint: Size | None) -> Carry:
        def emit(path: int) -> Operand:
            return ops.size(self.trace, sizes[path] or ZERO)

        pairs = zip(self.scopes, sizes, strict=True)
        key = *(size and scope.block.facts.canonical(size) for scope, size in pairs), hint
        return self.carry(key, Carry(name, INT64, emit))

    def size(self, sizes: Sequence[Size | None], hint: Size | None) -> Size | Carry:
        hint = hint if hint is not None and self.was_carried(hint) else None
        real = [(scope, s) for scope, s in zip(self.scopes, sizes, strict=True) if s is not None]
        for _, candidate in real if hint is None else ():
            if self.trace[Provenance].is_older(candidate, self.inner) and all(
                scope.block.facts.equal(size, candidate) for scope, size in real
            ):
                return candidate
        return self.size_carry("size", sizes, hint)

    def extent(self, sizes: Sequence[Size | None], hint: Size | None) -> Size | Carry:
        """A path without the array allocates a placeholder, whose size must not be negative."""
        size = self.size(sizes, hint)
        absent = (scope for scope, own in zip(self.scopes, sizes, strict=True) if own is None)
        if isinstance(size, Carry) or all(s.block.facts.nonnegative(size) for s in absent):
            return size
        return self.size_carry("size", sizes, None)

    def holder(
        self,
        name: str,
        arrays: Sequence[Array | None],
        copied: Sequence[bool],
        dtype: DType,
        shape: Sequence[Size | Carry],
        hint: Storage | None,
    ) -> Holder:
        def emit(path: int) -> Operand:
            array = arrays[path]
            sizes = tuple(p if isinstance(p, Size) else size_of(p.emit(path)) for p in shape)
            if array is None:
                return ops.empty(self.trace, dtype, sizes)
            value = as_operand(array, dtype) if copied[path] else array.storage.read()
            return respelled(value, sizes)

        pairs = zip(arrays, copied, strict=True)
        sources = (id(a if a is None or is_copy else a.storage) for a, is_copy in pairs)
        key = "storage", dtype, id(hint), signed(shape), *sources
        carry = self.carry(key, Carry(name, dtype, emit, shape))
        storages = [hint, *(array.storage for array in arrays if array is not None)]
        self.signature.append(any(storage and storage.sealed for storage in storages))
        ordered = not any(copied) and all(storage.ordered for storage in storages if storage)
        orders = {storage.order for storage in storages if storage}
        order = None if any(copied) or len(orders) > 1 else orders.pop()
        holder = self.holders.setdefault(carry, Holder(carry, arrays, copied, ordered, order))
        if order is None and not any(copied) and not self.trace.needs_native:
            codes = [ZERO if array is None else code_of(array.storage) for array in arrays]
            new = Carry("order", INT64, lambda path: ops.size(self.trace, codes[path]))
            holder.order_code = self.carry((key, "order"), new)
        self.signature.append((ordered, order, holder.order_code is None))
        if self.trace.plan[AliasPlan].numbers_storages and not self.trace.needs_native:
            numbers = [
                ZERO if is_copy else number_of(holder.source(path), self.scopes[path])
                for path, is_copy in enumerate(copied)
            ]
            new = Carry("number", INT64, lambda path: ops.size(self.trace, numbers[path]))
            holder.number = self.carry((key, "number"), new)
        return holder

    def relate(self) -> None:
        """Add the flags that say which storages are one, once all the holders are there."""
        holders, paths = list(self.holders.values()), range(len(self.scopes))
        for k, holder in enumerate(holders):
            own = filter(None, map(holder.source, paths))
            related = {other for storage in own for other in (storage, *storage.links)}
            outer = (storage for storage in related if self.outer.within(storage.scope))
            others: list[Holder | Storage] = [*sorted(outer, key=lambda s: s.serial), *holders[:k]]
            for other in others:
                links = [holder.link(other, path) for path in paths]
                flags = [self._flag(holder, other, [ln[n] for ln in links], n) for n in (0, 1)]
                if any(flags):
                    self._links.append((holder, other, flags))

    def _flag(
        self, holder: Holder, other: Holder | Storage, flags: list[tuple[Operand, ...]], kind: int
    ) -> Carry | None:
        if not any(flags):
            return None
        target = other.serial if isinstance(other, Storage) else f"#{other.carry.number}"
        key = "link", holder.carry.number, target, kind
        self.signature.append(key)
        return self.carry(key, Carry("same", BOOL, lambda k: any_of(self.trace, flags[k])))

    def operands(self, path: int) -> list[Operand]:
        with self.trace.at(self.scopes[path]):
            return [carry.emit(path) for carry in self.carries.values()]

    def instantiate(self) -> list[Var]:
        """Give the carries new variables, and the holders new storages, in the current scope."""
        for carry in self.carries.values():
            carry.var = Var(Type(carry.dtype, resolved(carry.shape)), carry.name)
            if carry.is_extent:
                self.trace.facts.assume_extent(Size.of(carry.var))
        for holder in self.holders.values():
            holder.storage = Storage(holder.carry.var, holder.ordered)
            if holder.storage.order is None:
                holder.storage.order = holder.order
            seals = (array.storage.sealed for array in holder.arrays if array is not None)
            holder.storage.sealed = next(filter(None, seals), None)
            sources = [array.storage for array in holder.arrays if array is not None]
            holder.storage.may_be_view = any(source.may_be_view for source in sources)
            holder.storage.is_swapped = any(source.is_swapped for source in sources)
            holder.storage.may_be_item = any(source.may_be_item for source in sources)
            if holder.order_code is not None:
                holder.storage.order_code = Size.of(holder.order_code.var)
            if holder.number is not None:
                set_number(holder.storage, Size.of(holder.number.var))
        for holder, other, flags in self._links:
            link = Link(*((flag.var,) if flag else () for flag in flags))
            holder.storage.link(other if isinstance(other, Storage) else other.storage, link)
        return [carry.var for carry in self.carries.values()]
