"""Places, which are all that traced code can assign to, and the journal that undoes assignments.

Both arms of a run-time branch are traced, and each must start from the same state. So the first
time that a scope assigns to a place from outside itself, its `Journal` keeps the old value:

    x = 1
    if c:        # a new scope
        x = 2    # Journal: {x: 1}
        y = 3    # Journal: {x: 1, y: UNBOUND}

`undo` then restores `x` and `y`, and gives `{x: 2, y: 3}` for `control/joins.py` to join with the
other arm. The invariant is that every change to compile-time state goes through a `Place`, or else
is made to an object that the current scope has made. `Objects` records which scope that is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from qiln.ir import CompileError, Failure, Operand, frozen
from qiln.trace.core import Provenance, RunTime, Scope, current
from qiln.trace.numbers import require


class Algebraic:
    """One of qiln's own objects, such as an observable, whose operators take traced values."""

    def joinable(self, value: Any) -> Any:
        """Converts what another path holds, such as the 0 that starts a sum, to this form."""
        raise NotImplementedError

    def dropped(self) -> None:
        """Called if it is the value of an expression statement, and so is thrown away."""


class Marker:
    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name


UNBOUND = Marker("UNBOUND")
DEAD = Marker("DEAD")
"""The value on a path where nothing will read it. It joins with anything."""


def without_dead(values: Iterable[Any]) -> list[Any]:
    return [value for value in values if value is not DEAD]


@frozen(eq=False)
class Maybe:
    """A variable that is assigned on some paths only. `bound` says at run time whether it is."""

    bound: Operand
    value: Any


@frozen(eq=False)
class Conflict:
    """Values with no common form. That is an error only if the variable is read.

    The error may be avoided by unrolling `loop`, or by specialising on a branch's `selector`.
    """

    error: CompileError
    loop: Hashable | None = None
    selector: Operand | None = None

    def raise_error(self) -> None:
        """Starts the trace again without the conflict if it can, and otherwise raises."""
        if self.loop is not None:
            current().unroll(self.loop, self.error)
        if self.selector is not None:
            current()[Provenance].concrete(self.selector, self.error)
        raise self.error


def narrowed(value: Any) -> Any:
    return value.narrowed() if isinstance(value, RunTime) else value


class Place:
    """Holds one value. `birth` is the scope that made it, and scopes inside that one journal it."""

    name: str
    birth: Scope
    get: Callable[[], Any]
    put: Callable[[Any], None]
    """Sets the value without a journal entry."""

    def assign(self, value: Any) -> None:
        scope = current().scope
        # A scope's own places end with it, so they need no restoring.
        if scope is not self.birth and self not in scope[Journal]:
            scope[Journal][self] = self.get()
        self.put(value)


class Variable(Place):
    def __init__(self, name: str, value: Any = UNBOUND, birth: Scope | None = None) -> None:
        self.name, self.value, self.birth = name, value, birth or current().scope

    def get(self) -> Any:
        return self.value

    def put(self, value: Any) -> None:
        self.value = value


class Member(Place):
    """An attribute or an item of an object. Two with the same `identity` are the same place."""

    def __init__(
        self,
        identity: Hashable,
        name: str,
        birth: Scope,
        get: Callable[[], Any],
        put: Callable[[Any], None],
    ) -> None:
        self.identity, self.name, self.birth = identity, name, birth
        self.get, self.put = get, put

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Member) and self.identity == other.identity


class Journal(dict[Place, Any]):
    """The outer places that a scope has assigned to, with the values that they had before."""


class Finals(dict[Place, Any]):
    """The values that a scope left in those places, once `undo` has restored them."""


def undo(scope: Scope) -> dict[Place, Any]:
    """Restores the places that the scope assigned to, and gives the values that it had left."""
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
        """The objects that a copy stands for, as after a join. A change would miss the copy."""
        self.sites: dict[int, Hashable] = {}
        """The expression that made each list."""
        self.origins: dict[int, Hashable] = {}
        """The key in `Plan.in_python` that would have Python make each object."""

    def born_since(self, count: int) -> Iterator[int]:
        """The `id`s of the objects made since `births` had this length, latest first."""
        return itertools.islice(reversed(self.births), len(self.births) - count)


def new_site(maker: Hashable) -> Hashable:
    """A name for this one evaluation of an expression, which is the same in every attempt."""
    trace = current()
    key, visits = ("site", maker, trace.stack.path), trace.scope.visits
    visits[key] = visits.get(key, 0) + 1
    # The count tells apart the iterations of an unrolled loop, which run the same expression.
    return key, trace.scope.lineage, visits[key]


def born(value: Any) -> Any:
    """Notes that the function made this object in the current scope, unless it is known."""
    trace = current()
    trace[Objects].births.setdefault(id(value), (value, trace.scope))
    return value


def birth_of(value: Any) -> Scope | None:
    """The scope in which the function made this object, or None if it did not make it."""
    return current()[Objects].births.get(id(value), (None, None))[1]


def read(place: Place, unbound: Callable[[str], Exception] = NameError) -> Any:
    """The place's value for the user's code. `unbound` makes the error if it has none."""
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
