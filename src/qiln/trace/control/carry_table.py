"""The results of a branch, or the carries of a loop, before they have variables.

Both are called *carries* here. A join first lists them, each with a way to compute its value on
every path. Then `operands` emits what one path yields, and `instantiate` makes the variables that
receive it. Parts that are equal on every path share one carry, so two sizes that start equal and
stay equal are still known to be.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qiln import ops
from qiln.ir import BOOL, INT64, ZERO, Const, DType, Operand, Size, Type, Var, size_of, tree
from qiln.trace import core
from qiln.trace.core import Array, Link, Provenance, Scalar, Scope, Storage, current
from qiln.trace.numbers import Mixed
from qiln.trace.values import (
    DEAD,
    AliasPlan,
    Object,
    RunTimeList,
    birth_of,
    components,
    number_of,
    set_number,
    window_numbers,
)

Build = Callable[[], Any]
"""Makes a joined value. It is called once the carries have their variables."""


@dataclass(eq=False)
class Carry:
    """`emit(k)` gives its value on path `k`, and must be called in that path's scope."""

    name: str
    dtype: DType
    emit: Callable[[int], Operand]
    shape: Sequence[Size | Carry] = ()
    number: int = 0
    is_extent: bool = False
    """Whether it is the length of an axis, and so is known not to be negative."""
    var: Var = field(init=False)


@dataclass(eq=False)
class JoinedStorage:
    """One new storage that stands for the storage of `arrays[k]` on path `k`.

    If `copied[k]`, it holds only a copy of that array's elements. A path may have no array.
    """

    carry: Carry
    arrays: Sequence[Array | None]
    copied: Sequence[bool]
    ordered: bool
    order: core.Order | None
    prior: Storage | None
    """What stood for it in the last trace of a loop's body, if it was carried then."""
    number: Carry | None = None
    order_code: Carry | None = None
    """The carries of its alias number and of its order in memory, if it needs them."""
    storage: Storage = field(init=False)

    def source(self, path: int) -> Storage | None:
        array = self.arrays[path]
        return None if array is None else array.storage

    def link(self, other: JoinedStorage | Storage, path: int) -> Link:
        """The flags that say whether the two share memory on one path."""
        mine = self.source(path)
        theirs = other if isinstance(other, Storage) else other.source(path)
        if mine is None or theirs is None:
            return Link()
        # A copy stands for a view, so it overlaps what it would otherwise be identical to.
        copied = self.copied[path] or (isinstance(other, JoinedStorage) and other.copied[path])
        return mine.relation(theirs).blurred() if copied else mine.relation(theirs)

    def instantiate(self) -> None:
        """Makes the storage, with each restriction that holds on any path."""
        storage = self.storage = Storage(self.carry.var, self.ordered)
        sources = [array.storage for array in self.arrays if array is not None]
        if storage.order is None:
            storage.order = self.order
        storage.sealed = next((source.sealed for source in sources if source.sealed), None)
        storage.may_be_view = any(source.may_be_view for source in sources)
        storage.is_swapped = any(source.is_swapped for source in sources)
        storage.may_be_item = any(source.may_be_item for source in sources)
        if self.order_code is not None:
            storage.order_code = Size.of(self.order_code.var)
        if self.number is not None:
            set_number(storage, Size.of(self.number.var))


def resolved(parts: Sequence[Size | Carry]) -> tuple[Size, ...]:
    """The sizes, with each carry replaced by its variable."""
    return tuple(part if isinstance(part, Size) else Size.of(part.var) for part in parts)


def signature_of(parts: Sequence[Size | Carry]) -> tuple[Any, ...]:
    """The sizes, with each carry replaced by its number, which is the same in every trace."""
    return tuple(part if isinstance(part, Size) else f"#{part.number}" for part in parts)


class CarryTable:
    """The carries of one join. `scopes` has one scope for each path.

    `inner` is the first of the scopes that end at the join. For a loop, `memo.params` are the
    variables that its body was last traced with.
    """

    def __init__(
        self,
        scopes: Sequence[Scope],
        inner: Scope,
        memo: core.Memo | None = None,
        unrollable: Hashable | None = None,
    ) -> None:
        assert inner.parent is not None
        self.trace = current()
        self.scopes, self.inner, self.outer, self.memo = scopes, inner, inner.parent, memo
        self.unrollable = unrollable
        """The loop, if unrolling it can resolve a conflict."""
        self.claims: Counter[int] = Counter()
        """How many joined containers each original has gone into, by its `id`."""
        self.carries: dict[Hashable, Carry] = {}
        self.storages: dict[Carry, JoinedStorage] = {}
        self.tags: list[Carry] = []
        """The carries that say which member a union holds."""
        self.first_only_tags: list[int] = []
        """The numbers of the tags that peeling a loop's first iteration would make constant."""
        self.has_choices = False
        """Whether it has made a `Choice` with a traced member."""
        self.signature: list[Any] = []
        """Describes the joined values without their variables. Equal ones mean a fixed point."""
        self._links: list[tuple[JoinedStorage, JoinedStorage | Storage, list[Carry | None]]] = []

    def value(self, name: str, values: Sequence[Any], prior: Any = DEAD) -> Build:
        """Joins any values. `Join` implements it, and the joins of parts call back to it."""
        raise NotImplementedError

    def carry(self, key: Hashable, carry: Carry) -> Carry:
        """Adds the carry, unless there is one with this key. Equal keys promise equal values."""
        if key not in self.carries:
            carry.number = len(self.carries)
            self.carries[key] = carry
        return self.carries[key]

    def on_paths(
        self, values: Sequence[Any], applies: Callable[[Any], bool], convert: Callable[[Any], Any]
    ) -> list[Any]:
        """The values, of which those that it `applies` to are converted in their path's scope."""
        found = list(values)
        for path, value in enumerate(values):
            if applies(value):
                with self.trace.at(self.scopes[path]):
                    found[path] = convert(value)
        return found

    def was_carried(self, part: Operand | Size) -> bool:
        atom = part.atom if isinstance(part, Size) else part
        return self.memo is not None and atom in self.memo.params

    def has_carry(self, prior: Any) -> bool:
        """Whether any part of a value from the loop's last trace was a carry."""
        if self.memo is None:
            return False
        if isinstance(prior, Object):
            return self.was_carried(prior.operand)
        if isinstance(prior, Scalar) and not isinstance(prior, Mixed):
            return self.was_carried(prior.content)
        if isinstance(prior, RunTimeList):
            return self.has_carry(prior.first_state)
        if isinstance(prior, Array):
            is_held = prior.storage.carried_by is self.memo or self.carries_backing(prior)
            window = window_numbers(prior.position, len(prior.extents))
            sizes = *prior.storage.type.shape, *prior.extents, *window
            return is_held or any(map(self.was_carried, sizes))
        return any(map(self.has_carry, components(prior) or (tree.children(prior) or {}).values()))

    def carries_backing(self, prior: Any) -> bool:
        """Whether it is a shared array whose ndarray was a carry."""
        shared = prior.storage.shared if isinstance(prior, Array) else None
        return shared is not None and self.was_carried(shared.operand)

    def predates(self, value: Any) -> bool:
        """Whether the value existed before the paths split, and so is still valid afterwards."""
        is_older = partial(self.trace[Provenance].is_older, scope=self.inner)
        if isinstance(value, Array):
            sizes = *value.extents, *value.position
            return all(map(is_older, sizes)) and self.outer.within(value.storage.scope)
        if isinstance(value, Scalar) and not isinstance(value, Mixed):
            return isinstance(value.content, Const) or is_older(Size.of(value.content))
        if (birth := birth_of(value)) is not None:
            return self.outer.within(birth)
        return all(map(self.predates, components(value) or ()))

    def _int_carry(self, name: str, sizes: Sequence[Size | None]) -> Carry:
        return Carry(name, INT64, lambda path: ops.size(self.trace, sizes[path] or ZERO))

    def size_carry(self, name: str, sizes: Sequence[Size | None], prior: Size | None) -> Carry:
        """None stands for the size on a path where nothing reads it."""
        # Sizes that the facts of each path prove equal get the same key, and so the same carry.
        pairs = zip(self.scopes, sizes, strict=True)
        key = *(size and scope.block.facts.canonical(size) for scope, size in pairs), prior
        return self.carry(key, self._int_carry(name, sizes))

    def size(self, sizes: Sequence[Size | None], prior: Size | None) -> Size | Carry:
        """A size from before the paths that equals all of these, or else a carry."""
        if prior is not None and self.was_carried(prior):
            return self.size_carry("size", sizes, prior)
        known = [(scope, s) for scope, s in zip(self.scopes, sizes, strict=True) if s is not None]
        for _, candidate in known:
            is_equal = (scope.block.facts.equal(size, candidate) for scope, size in known)
            if self.trace[Provenance].is_older(candidate, self.inner) and all(is_equal):
                return candidate
        return self.size_carry("size", sizes, None)

    def extent(self, sizes: Sequence[Size | None], prior: Size | None) -> Size | Carry:
        """Like `size`, but valid as an array's length even on the paths that allocate a dummy."""
        size = self.size(sizes, prior)
        absent = (scope for scope, own in zip(self.scopes, sizes, strict=True) if own is None)
        if isinstance(size, Carry) or all(s.block.facts.nonnegative(size) for s in absent):
            return size
        return self.size_carry("size", sizes, None)

    def storage(
        self,
        name: str,
        arrays: Sequence[Array | None],
        copied: Sequence[bool],
        dtype: DType,
        shape: Sequence[Size | Carry],
        prior: Storage | None,
    ) -> JoinedStorage:
        """Joins the arrays' storages. Views of one storage get one result, and stay aliases."""

        def emit(path: int) -> Operand:
            array = arrays[path]
            sizes = tuple(p if isinstance(p, Size) else size_of(p.emit(path)) for p in shape)
            if array is None:
                return ops.empty(self.trace, dtype, sizes)
            value = core.as_operand(array, dtype) if copied[path] else array.storage.read()
            return core.respelled(value, sizes)

        pairs = zip(arrays, copied, strict=True)
        sources = (id(a if a is None or is_copy else a.storage) for a, is_copy in pairs)
        key = "storage", dtype, id(prior), signature_of(shape), *sources
        carry = self.carry(key, Carry(name, dtype, emit, shape))
        storages = [prior, *(array.storage for array in arrays if array is not None)]
        self.signature.append(any(storage and storage.sealed for storage in storages))
        ordered = not any(copied) and all(storage.ordered for storage in storages if storage)
        orders = {storage.order for storage in storages if storage}
        order = None if any(copied) or len(orders) > 1 else orders.pop()
        joined = self.storages.setdefault(
            carry, JoinedStorage(carry, arrays, copied, ordered, order, prior)
        )
        # The order in memory and the alias number may differ by path, so they are carries too.
        if order is None and not any(copied) and not self.trace.needs_native:
            codes = [ZERO if array is None else core.code_of(array.storage) for array in arrays]
            joined.order_code = self.carry((key, "order"), self._int_carry("order", codes))
        self.signature.append((ordered, order, joined.order_code is None))
        if self.trace.plan[AliasPlan].numbers_storages and not self.trace.needs_native:
            numbers = [
                ZERO if is_copy else number_of(joined.source(path), self.scopes[path])
                for path, is_copy in enumerate(copied)
            ]
            joined.number = self.carry((key, "number"), self._int_carry("number", numbers))
        return joined

    def relate(self) -> None:
        """Adds the flags that say which storages are the same memory. Call it after the last value.

        After `a, b = b, a` in a branch, the joined `a` may be the old `a` or the old `b`. Each such
        pair gets a boolean carry, from which `instantiate` makes a `Link`.
        """
        storages, paths = list(self.storages.values()), range(len(self.scopes))
        for k, joined in enumerate(storages):
            own = filter(None, map(joined.source, paths))
            related = {other for storage in own for other in (storage, *storage.links)}
            outer = (storage for storage in related if self.outer.within(storage.scope))
            older: list[JoinedStorage | Storage] = [*sorted(outer, key=lambda s: s.serial)]
            for other in older + storages[:k]:
                links = [joined.link(other, path) for path in paths]
                target = other.serial if isinstance(other, Storage) else f"#{other.carry.number}"
                key = joined.carry.number, target
                same = self._flag(("same", key), [link.same for link in links])
                overlap = self._flag(("overlap", key), [link.overlap for link in links])
                if same or overlap:
                    self._links.append((joined, other, [same, overlap]))

    def _flag(self, key: Hashable, flags: list[tuple[Operand, ...]]) -> Carry | None:
        """The carry for whether one of its path's flags is set, unless no path has any."""
        if not any(flags):
            return None
        self.signature.append(key)
        return self.carry(key, Carry("same", BOOL, lambda k: core.any_of(self.trace, flags[k])))

    def operands(self, path: int) -> list[Operand]:
        """What one path gives to the carries."""
        with self.trace.at(self.scopes[path]):
            return [carry.emit(path) for carry in self.carries.values()]

    def instantiate(self) -> list[Var]:
        """Gives the carries new variables, and makes the storages, in the current scope."""
        for carry in self.carries.values():
            carry.var = Var(Type(carry.dtype, resolved(carry.shape)), carry.name)
            if carry.is_extent:
                self.trace.facts.assume_extent(Size.of(carry.var))
        for joined in self.storages.values():
            joined.instantiate()
        for joined, other, flags in self._links:
            link = Link(*((flag.var,) if flag else () for flag in flags))
            joined.storage.link(other if isinstance(other, Storage) else other.storage, link)
        return self.variables

    @property
    def variables(self) -> list[Var]:
        return [carry.var for carry in self.carries.values()]
