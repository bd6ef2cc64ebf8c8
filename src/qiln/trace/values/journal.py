"""Everything that Python code can assign to. Writes are journalled, to be undone."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from qiln import ops
from qiln.ir import INT64, CompileError, Const, Failure, Operand, Size, Var, size_of
from qiln.trace.core import Array, Provenance, RunTime, Scope, current, native_form
from qiln.trace.numbers import Conditions, compare_sizes, mapped, require

_MAX_NARROWED = 16
"""A longer choice is a table of objects, which tests of type do not tell apart."""


class Algebraic:
    """One of qiln's own objects, whose operators take traced values as they are."""

    def joinable(self, value: Any) -> Any:
        """What another path holds, such as the 0 that starts a sum, in this object's form."""
        raise NotImplementedError

    def dropped(self) -> None:
        """A statement has made it, and keeps it nowhere."""


class Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = Marker("UNBOUND")
DEAD = Marker("DEAD")
"""The value on a path where nothing will read it. It merges with anything."""


@dataclass(frozen=True, eq=False)
class Maybe:
    """A variable that is assigned on some paths only."""

    bound: Operand
    value: Any


@dataclass(frozen=True, eq=False)
class Conflict:
    """Values with no common form. That is an error only if the variable is read.

    `loop` names a loop that would not have the conflict if it were unrolled, and `selector` is that
    of a branch that is worth removing for it.
    """

    error: CompileError
    loop: Hashable | None = None
    selector: Operand | None = None

    def raise_error(self) -> None:
        if self.loop is not None:
            current().unroll(self.loop, self.error)
        if self.selector is not None:
            current()[Provenance].concrete(self.selector, self.error)
        raise self.error


class Choice(RunTime):
    """`items[index]`: a union, unless it is of numbers alone. Items never picked are `DEAD`.

    The items may be traced values. Such a one means something only where the index picks it.
    """

    def __init__(self, index: Size, items: tuple[Any, ...]) -> None:
        self.index, self.items = index, items

    def narrowed(self) -> Any:
        index, items = self.index.atom, self.items
        if isinstance(index, Var) and len(items) <= _MAX_NARROWED:
            conditions = Conditions()
            items = tuple(
                item if item is DEAD or conditions.allow({index: k}) else DEAD
                for k, item in enumerate(items)
            )
        live = [item for item in items if item is not DEAD]
        if len(live) == 1:
            return narrowed(live[0])
        is_same = not live or all(map(operator.is_, items, self.items))
        return self if is_same else Choice(self.index, items)

    def readable(self) -> Choice:
        """The same, but every item may be read, whichever is picked."""
        items = (mapped(partial(self._emptied, k), item) for k, item in enumerate(self.items))
        return Choice(self.index, tuple(items))

    def _emptied(self, number: int, value: Any) -> Any:
        """A view lies within its storage only where it is picked. Elsewhere it gets no rows."""
        if not isinstance(value, Array) or value.is_whole or not value.extents:
            return value
        trace, picked = current(), compare_sizes("equal", self.index, number)
        rows = size_of(
            ops.select(trace, picked, ops.size(trace, value.extents[0]), Const(0, INT64))
        )
        trace.facts.assume_extent(rows)
        window = value.position, (rows, *value.extents[1:])
        return Array(value.storage, window, value.flattened, value.read_only)

    def for_python(self) -> Any:
        return native_form("union for Python")(self)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        current().refuse("this needs to know which object a run-time index or branch picks")

    __bool__ = __eq__ = __hash__ = __iter__ = __len__ = __repr__ = __call__ = _refuse
    __index__ = __float__ = __array__ = __getitem__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __le__ = __ge__ = _refuse


def narrowed(value: Any) -> Any:
    return value.narrowed() if isinstance(value, RunTime) else value


class Place:
    """`birth` is the scope that made it. Scopes inside that one must yield its new values."""

    name: str
    birth: Scope

    def get(self) -> Any:
        raise NotImplementedError

    def put(self, value: Any) -> None:
        raise NotImplementedError

    def assign(self, value: Any) -> None:
        scope = current().scope
        if scope is not self.birth and self not in scope[Journal]:
            scope[Journal][self] = self.get()
        self.put(value)


class Variable(Place):
    def __init__(self, name: str, value: Any = UNBOUND) -> None:
        self.name, self.value, self.birth = name, value, current().scope

    def get(self) -> Any:
        return self.value

    def put(self, value: Any) -> None:
        self.value = value


class Member(Place):
    """An attribute or an item of an object."""

    def __init__(
        self,
        identity: Hashable,
        name: str,
        birth: Scope,
        get: Callable[[], Any],
        put: Callable[[Any], None],
    ) -> None:
        self.identity, self.name, self.birth = identity, name, birth
        self._get, self._put = get, put

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self.identity == other.identity

    def get(self) -> Any:
        return self._get()

    def put(self, value: Any) -> None:
        self._put(value)


class Journal(dict[Place, Any]):
    """The outer places that a scope has assigned to, with the values that they had before."""


class Finals(dict[Place, Any]):
    """The values that a scope left in those places, once `undo` has restored them."""


def undo(scope: Scope) -> dict[Place, Any]:
    """Restore what the scope wrote, and give the values that it had left."""
    finals = scope[Finals] = Finals({place: place.get() for place in scope[Journal]})
    for place, old in reversed(scope[Journal].items()):
        place.put(old)
    scope[Journal].clear()
    return finals


class Objects:
    """The mutable objects that the function has made. All are known by their `id`."""

    def __init__(self) -> None:
        self.births: dict[int, tuple[Any, Scope]] = {}
        """Each object, and the scope that made it."""
        self.frozen: set[int] = set()
        """Those that may be one another at run time, and so must not change."""
        self.sites: dict[int, Hashable] = {}
        """The expression that made each list."""
        self.origins: dict[int, Hashable] = {}
        """The key in `Plan.in_python` that would have Python make each object."""

    def born_since(self, count: int) -> Iterator[int]:
        """The `id`s of the objects that have been made since there were so many, latest first."""
        return itertools.islice(reversed(self.births), len(self.births) - count)


def new_site(maker: Hashable) -> Hashable:
    """Names this one making of an object, and gives it the same name in every trace."""
    trace = current()
    key, visits = ("site", maker, trace.stack.path), trace.scope.visits
    visits[key] = visits.get(key, 0) + 1
    return key, trace.scope.lineage, visits[key]


def born(value: Any) -> Any:
    """Note that the function made this object in the current scope, unless it is known already."""
    trace = current()
    trace[Objects].births.setdefault(id(value), (value, trace.scope))
    return value


def read(place: Place, unbound: Callable[[str], Exception] = NameError) -> Any:
    value = place.get()
    if isinstance(value, Maybe):
        error = unbound(place.name)
        require(value.bound, Failure(type(error), None, error))
        value = value.value
    if isinstance(value, Conflict):
        value.raise_error()
    if value is UNBOUND or value is DEAD:
        raise unbound(place.name)
    return narrowed(value)
