"""The memory behind traced arrays. A write gives its storage a new SSA value.

After `a, b = b, a` in a loop, which memory a name means is known only at run time. Such a name gets
a storage of its own, *linked* by run-time flags to each storage that it may be. A write makes the
linked storages *stale*, and reading a stale one first takes over the writer's value if the flag is
set. Nothing is emitted for a storage that is never read again. One that is sure to be among some
newer ones, its *heirs*, gives up its own value when it goes stale, so their buffers stay unshared.

A trace takes two shortcuts: it holds each new array in C order, and it copies where a view has no
cheap form. If the program shows the difference, it starts again, and its `LayoutPlan` forbids them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial, reduce
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar
from weakref import WeakKeyDictionary

from qiln import ir, ops
from qiln.ir import FALSE, TRUE, CompileError, DType, Failure, Operand, Shape, Type, Var
from qiln.trace.core.context import Trace, current
from qiln.trace.core.plan import Retrace
from qiln.trace.core.provenance import Provenance
from qiln.trace.core.scopes import Scope

Order = tuple[int, ...]
"""An array's axes, from the outermost in memory to the innermost."""
next_serial = itertools.count().__next__
"""Gives a number that is lower than the `serial` of each storage that is made after it."""
READ_ONLY = "assignment destination is read-only"
_UNKNOWN_OVERLAP = (
    "an array was written that may share memory with another in a way that is known only at run "
    "time: through a reshape, .real, .imag, a growing list or a custom derivative. "
    "Call .copy() on it, or write through the original array"
)


def named_origin(name: str) -> Hashable:
    """The origin of an array that a join gives to a variable of this name."""
    return "array", name


class LayoutPlan:
    """The shortcuts that an earlier attempt had to take back."""

    exact_views: bool = False
    """A view must not be a mere copy: `.real`, a reshape, or a row that is joined with a vector."""
    lays_out: bool = False
    """New arrays have NumPy's order in memory, even where that is not C order."""


class Layouts:
    """The shortcuts that this attempt has taken."""

    def __init__(self) -> None:
        self.has_copied_views = self.has_deferred_layouts = False
        self.swapped: set[DType] = set()
        """The native dtypes of the byte-swapped inputs that Python could take instead."""
        self.is_in_numpy = False
        """With such inputs, whether the implementation of a NumPy function is running."""


def needs_exact_views() -> None:
    """Call this where a copy would behave unlike a view. It retraces if any view is a copy."""
    needs_layouts()
    if current()[Layouts].has_copied_views:
        current().plan[LayoutPlan].exact_views = True
        raise Retrace


def needs_layouts() -> None:
    """Call this where the order in memory would show. It retraces if any order was put off."""
    if current()[Layouts].has_deferred_layouts:
        current().plan[LayoutPlan].lays_out = True
        raise Retrace


class Link(NamedTuple):
    """Two storages are one if a flag in `same` is set. With one in `overlap`, they share a part."""

    same: tuple[Operand, ...] = ()
    overlap: tuple[Operand, ...] = ()

    def blurred(self) -> Link:
        """The weaker link, in which the two storages can only overlap."""
        return Link((), self.same + self.overlap)


class Window(Protocol):
    """An `Array`, as far as this module knows it."""

    @property
    def storage(self) -> Storage: ...


class SharedMemory(Protocol):
    """The `ndarray` behind an array that Python can see. `values/shared_arrays.py` has the code."""

    operand: Var
    type: Type
    strided: bool
    scope: Scope

    def load(self) -> Operand: ...

    def store(self, position: Shape, value: Operand) -> None: ...


_Source = TypeVar("_Source", bound=Window, covariant=True)


class View(NamedTuple, Generic[_Source]):
    """How NumPy makes a view that no window expresses: `function(source, *shapes)`."""

    source: _Source
    function: Callable[..., Any]
    shapes: tuple[Shape, ...] = ()


class State(NamedTuple):
    """A storage in one scope. With no `value`, it has that of the scope around."""

    value: Operand | None = None
    stale: tuple[Storage, ...] = ()
    moved: bool = False
    """One of the storages in `stale` is sure to be this one, so its own value is not needed."""


class Storage:
    """One block of memory. It is `ordered` if NumPy's is in C order too, with no gaps."""

    def __init__(self, value: Operand, ordered: bool = True, scope: Scope | None = None) -> None:
        self.type: Type = value.type
        self.ordered, rank = ordered, len(value.shape)
        self.order: Order | None = tuple(range(rank)) if ordered or rank < 2 else None
        """The order of NumPy's array, if it is known. It leaves out broadcast axes."""
        self.order_code = ir.ZERO
        """If the order depends on the path, what `layouts.code_of` gives on each."""
        self.is_swapped = value.dtype in current()[Layouts].swapped
        """Whether NumPy's array may have the other byte order."""
        self.scope = scope or current().scope
        self.scope[States][self] = State(value)
        self.serial = next_serial()
        self.links: WeakKeyDictionary[Storage, Link] = WeakKeyDictionary()
        self.read_only = False
        self.write_refused = False
        """Whether the program depends on its being read-only or not, which must then be guarded."""
        self.carried_by: object = None
        self.sealed: Callable[[], object] | None = None
        """Set if it is a copy of what the user would write to. A write calls it, and it raises."""
        self.shared: SharedMemory | None = None
        """Set if Python can see it. Its elements are then there, and it has no state."""
        self.may_be_item = False
        """Whether it comes from a run-time list or a recursion, or is joined from one that does."""
        self.view: View[Window] | None = None
        self.may_be_view = False
        """Whether it has a `view`, or is joined from a storage that has."""
        name = value.name if isinstance(value, Var) else ""
        self.origin: Hashable | None = named_origin(name) if name else None
        """The key in `Plan.in_python` that would make it a shared array."""

    @staticmethod
    def of(shared: SharedMemory) -> Storage:
        storage = Storage(Var(shared.type), not shared.strided, shared.scope)
        storage.shared = shared
        return storage

    def link(self, other: Storage, link: Link) -> None:
        self.links[other] = other.links[self] = link

    def overlaps(self, source: Storage, flag: Operand) -> None:
        """Note that NumPy's array would share memory with the source, if the flag is set."""
        if source.shared is not None:
            current().refuse("this view of an array that Python can see has no native form")
        for other in (source, *source.relatives(current().scope)):
            if other is not self:
                link = self.links.get(other, Link())
                self.link(other, link._replace(overlap=(*link.overlap, flag)))

    def relation(self, other: Storage) -> Link:
        return Link((TRUE,)) if other is self else self.links.get(other, Link())

    def relatives(self, scope: Scope) -> list[Storage]:
        """The linked storages that exist in a scope."""
        return [other for other in self.links if scope.within(other.scope)]

    def read(self) -> Operand:
        trace = current()
        if not trace.scope.within(self.scope):
            trace.refuse(
                "this array was made in another compiled call, or in a run-time loop or branch "
                "that it left through an object that qiln cannot follow"
            )
        return self._value(trace, trace.scope) if self.shared is None else self.shared.load()

    def _value(self, trace: Trace, scope: Scope) -> Operand:
        """Its value in a scope. Each loop on the way out to its last write comes to carry it."""
        state = scope[States].get(self, State())
        if state.stale and (heirs := self._usable_heirs(scope)):
            state = State(None, heirs, moved=True)
        value = state.value
        if value is None and not state.moved:
            assert scope.parent is not None
            value = self._value(trace, scope.parent) if scope.loop is None else self.param(scope)
        if state.stale:
            with trace.at(scope):
                value = self._catch_up(trace, value, state.stale)
            scope[States][self] = State(value)
        assert value is not None
        return value

    def param(self, loop: Scope) -> Var:
        """Its value as an iteration starts. The loop comes to carry it."""
        assert loop.parent is not None
        trace, carried = current(), loop[CarriedArrays]
        value = self._value(trace, loop.parent)
        if self not in carried:
            carried[self] = value, (param := Var(self.type))
            trace[Provenance].loop_params[param] = loop
            trace[Provenance].before_loop[param] = value
        return carried[self][1]

    def _catch_up(self, trace: Trace, own: Operand | None, writers: Sequence[Storage]) -> Operand:
        """Select the value of the writer that this storage is at run time, or else its own."""
        cases = []
        for writer in writers:
            link = self.links[writer]
            if link.overlap:
                # A partial overlap has no native form. If Python cannot take over, check at run
                # time that there is none.
                needs_exact_views()
                if not trace.needs_native:
                    refuse_views(_UNKNOWN_OVERLAP, self, writer)
                apart = ops.ufunc(trace, "invert", any_of(trace, link.overlap))
                ops.check(trace, apart, Failure(CompileError, _UNKNOWN_OVERLAP))
            if link.same:
                cases.append((any_of(trace, link.same), writer.read()))

        def pick(k: int) -> list[Operand]:
            def theirs() -> list[Operand]:
                return [respelled(cases[k][1], self.type.shape)]

            # With no value of its own it must be one of the writers, so the last needs no test.
            if own is None and k == len(cases) - 1:
                return theirs()
            if own is not None and k == len(cases):
                return [own]
            results = ops.branch(trace, cases[k][0], theirs, partial(pick, k + 1))
            trace[Provenance].bookkeeping.update(results)
            return list(results)

        return pick(0)[0]

    def prepare_write(self) -> None:
        """In a loop, take the memory over from the storages that a branch chose this one from.

        Otherwise they would keep it alive, and each iteration would copy the array to write to it.
        """
        trace = current()
        scope = trace.scope
        if self.scope is not scope or self.carried_by or not any(s.loop for s in scope.chain()):
            return
        for other in self.relatives(scope):
            flags, stale = self.links[other].same, scope[States].get(other, State()).stale
            is_held = not other.read_only and not other.sealed and other not in scope[Heirs]
            if flags and is_held and self not in stale:
                arms = partial(other._stand_in, None), partial(other._stand_in, other.read())
                (value,) = ops.branch(trace, any_of(trace, flags), *arms)
                trace[Provenance].bookkeeping.add(value)
                scope[States][other] = State(value, (self,))

    def _stand_in(self, value: Operand | None) -> list[Operand]:
        return [ops.empty(current(), *self.type) if value is None else value]

    def load(self, position: Shape, extents: Shape) -> Operand | None:
        """A window, if that is cheaper to read by itself than from the whole value."""
        return None

    def store(self, position: Shape, value: Operand) -> bool:
        """Write a window without making a new value. Only memory that Python shares can."""
        if self.shared is None or (value.shape and not self.type.shape):
            return False
        if self.sealed is not None:
            self.sealed()
        self.shared.store(position, value)
        return True

    def write(self, value: Operand) -> None:
        """Replace the value, which the caller has just read."""
        trace = current()
        if self.store(ir.identity_index(len(value.shape)), value):
            return
        if self.sealed is not None:
            self.sealed()
        if self.read_only:
            self.write_refused = True
            raise ValueError(READ_ONLY)
        trace.scope[States][self] = State(value)
        for other in self.relatives(trace.scope):
            same, overlap = self.links[other]
            # If this is a read-only array at run time, NumPy would refuse the write.
            if other.read_only and same:
                other.write_refused = True
                allowed = ops.ufunc(trace, "invert", any_of(trace, same))
                ops.check(trace, allowed, Failure(ValueError, READ_ONLY))
            if not other.read_only or overlap:
                other.mark_stale(trace.scope, [self])

    def mark_stale(self, scope: Scope, writers: Sequence[Storage]) -> None:
        state = scope[States].get(self, State())
        scope[States][self] = state._replace(stale=tuple(dict.fromkeys([*state.stale, *writers])))

    def set_heirs(self, scope: Scope, heirs: Sequence[Storage], has_moved: bool) -> None:
        scope[Heirs][self] = tuple(heirs)
        if has_moved:
            scope[States][self] = State(None, tuple(heirs), moved=True)

    def is_among(self, storages: Container[Storage], scope: Scope) -> bool:
        """Whether it is sure to be one of these at run time."""
        if self in storages:
            return True
        heirs = next((s[Heirs][self] for s in scope.chain() if self in s[Heirs]), ())
        return bool(heirs) and all(heir.is_among(storages, scope) for heir in heirs)

    @property
    def is_plain(self) -> bool:
        return not self.read_only and not self.sealed and self.view is None

    def may_move(self, scope: Scope) -> bool:
        """Whether heirs could stand for it in all respects."""
        return self.is_plain and not any(self.links[s].overlap for s in self.relatives(scope))

    def _usable_heirs(self, scope: Scope) -> tuple[Storage, ...]:
        """The heirs that it got in this iteration, unless they are waiting for its own value."""
        home = next((s for s in scope.chain() if self in s[Heirs] or s.loop is not None), scope)
        heirs = home[Heirs].get(self, ())
        return (
            heirs if heirs and self.may_move(scope) and self not in _awaited(heirs, scope) else ()
        )


def _awaited(storages: Sequence[Storage], scope: Scope) -> set[Storage]:
    """The writers that reading these storages may read in turn."""
    found, pending = set[Storage](), list(storages)
    while pending:
        storage = pending.pop()
        for each in scope.chain():
            writers = set(each[States].get(storage, State()).stale) - found
            found |= writers
            pending += writers
    return found


class Heirs(WeakKeyDictionary[Storage, tuple[Storage, ...]]):
    """For a storage, those that a join made in a scope and of which it is sure to be one."""


class States(WeakKeyDictionary[Storage, State]):
    """The storages that a scope has made or changed."""


class CarriedArrays(dict[Storage, tuple[Operand, Var]]):
    """The outer storages that a loop reads, each with its first value and the loop's parameter."""


def refuse_views(message: str, *storages: Storage) -> NoReturn:
    """Have Python make the views among these storages, or else run the code around this point."""
    trace = current()
    needs_layouts()
    error = CompileError(message, trace.location)
    trace.fallback.attach(error, *(each.origin for each in storages if each.view and each.origin))
    raise error


def respelled(value: Operand, shape: Shape) -> Operand:
    """A storage's value in the shape of a linked storage, which may be its flattened form."""
    change = ops.cast if len(value.shape) == len(shape) else ops.reshape
    return change(current(), value, shape)


def any_of(trace: Trace, flags: Sequence[Operand]) -> Operand:
    # Constant flags are folded, so that a link that is certain costs nothing.
    if TRUE in flags:
        return TRUE
    unknown = [flag for flag in flags if flag != FALSE]
    return reduce(partial(ops.ufunc, trace, "bitwise_or"), unknown or [FALSE])


def settle(
    scopes: Sequence[Scope], inherited: Container[Storage], lasting: Container[Storage]
) -> tuple[list[Storage], dict[Storage, list[Storage]]]:
    """Decide what becomes of the outer storages when a loop body, or the arms of a branch, end.

    Gives the storages that must be yielded, and those that can stay stale, with their writers. Such
    a writer must outlive the scopes: it is an outer storage, or among the `lasting`. The
    `inherited` storages are left out.
    """
    outer = scopes[0].parent
    assert outer is not None
    yielded: dict[Storage, None] = {}
    stale: dict[Storage, list[Storage]] = {}
    for scope in scopes:
        for storage, state in list(scope[States].items()):
            if not outer.within(storage.scope) or storage in inherited:
                continue
            lasts = all(outer.within(w.scope) or w.is_among(lasting, scope) for w in state.stale)
            is_untouched = state.value is None and not state.moved
            if is_untouched and lasts and storage not in scope[CarriedArrays]:
                stale.setdefault(storage, []).extend(state.stale)
            else:
                yielded[storage] = None
    return list(yielded), {s: writers for s, writers in stale.items() if s not in yielded}
