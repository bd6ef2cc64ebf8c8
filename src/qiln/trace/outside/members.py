"""The globals, cells and attributes that a function reads from outside itself, and writes there.

The invariant is that tracing never changes an outside object. Each member has a `Slot`. Its first
read adds the steps that repeat the read on every call, and a write only records a `Change`, which
later reads see. So `self.n += 1` becomes a parameter, an `add` and a result, and `python/sync.py`
has Python store that result.

A member that Python's code may change during the call is `Volatile` instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable
from functools import partial
from types import CellType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from qiln.ir import MISSING, Action, tree
from qiln.trace import core
from qiln.trace.core import Array, Source, converted, is_number, is_own, is_user_class
from qiln.trace.outside.inputs import Inputs
from qiln.trace.values import (
    UNBOUND,
    Member,
    Place,
    Python,
    RunTimeList,
    Variable,
    Volatile,
    is_code,
)


class Change(NamedTuple):
    """A write to a member of an outside object, or with no `action` to all of a container."""

    source: Source
    action: Action | None
    key: Any
    value: Any


class Slot:
    """A global, a cell or an attribute. `member` is the place that traced code uses for it."""

    def __init__(self, outside: Outside, owner: Any, action: Action, key: str, name: str) -> None:
        self.outside, self.owner, self.action = outside, owner, action
        self.key, self.name, self.identity = key, name, (id(owner), key)
        self.volatile_key, self.written_key = ("volatile", name), ("written", name)
        """The keys in `Plan.in_python` that make it volatile, and that say it will be written."""
        self.as_read: Variable | None = None
        """What it holds on Python's side, once it has been read."""
        self.first: Any = UNBOUND
        """What it held as the call began."""
        self.used_at = -1
        """The trace's clock at its latest read."""
        self.is_written = self.written_key in outside.trace.plan.in_python
        self.is_polled = False
        """Whether a `while` waits for it, so that another thread may be meant to change it."""
        self.is_data = True
        """Whether it is the user's. A library's member is taken not to change during a call."""
        self.member: Member

    def peek(self) -> Any:
        """Its present value, without counting as a read."""
        if self.identity in self.outside.written:
            return self.outside.written[self.identity].value
        return UNBOUND if self.as_read is None else self.as_read.value

    @property
    def may_be_shared(self) -> bool:
        """Whether threads may communicate through it: it is a flag, or it is written."""
        return self.is_written or _is_flag(self.peek())

    def replace(self, value: Any) -> None:
        """Gives it the value that was read again after a call into Python."""
        (self.member if self.is_written or self.as_read is None else self.as_read).assign(value)


def stored_attribute(owner: Any, name: str, default: Any = MISSING) -> Any:
    """`getattr` without `__getattr__`, which may have effects."""
    try:
        return type(owner).__getattribute__(owner, name)  # type: ignore[call-arg]
    except AttributeError:
        return default


def _has_own_attribute(name: str, instance: Any) -> bool:
    return name in instance.__dict__


class Outside(Inputs):
    def __init__(self, trace: core.Trace, transformation: Any) -> None:
        super().__init__(trace, transformation)
        trace[core.Steps] = trace[Outside] = self
        self.slots: dict[Hashable, Slot] = {}
        self.written: dict[Hashable, Change] = {}
        self.published: set[tuple[int, Any]] = set()
        """The members that are written before the call ends, by their owner's `id` and key."""
        self.proxies: dict[int, Any] = {}
        """The one proxy through which code without source sees each object, by the object's `id`.
        """
        self.packs: dict[Hashable, Any] = {}
        self.own_globals: dict[str, Any] | None = None
        """The globals of the function that is being compiled."""
        self.counters: dict[Hashable, bool] = {}
        """For each member that is assigned, whether it has only been added to."""
        self._reads: dict[Hashable, Any] = {}
        self._loads: list[Callable[[Outside], None]] = []
        """Repeats each read of a slot in another attempt. See `preloads_too_little`."""

    def assign(self, place: Place, value: Any) -> None:
        """An assignment in the user's code, to what may be a member of an outside object."""
        if isinstance(place, Member):
            was_counter = self.counters.get(place.identity, True)
            self.counters[place.identity] = was_counter and self.is_adding
        place.assign(value)

    def counter_start(self, change: Change) -> Any:
        """What the member held as the call began, if it is a number that has only been added to."""
        source, _, key, value = change
        identity: Hashable
        if (slot := self.slots.get((id(source.value), key))) is not None:
            identity, first = slot.identity, slot.first
        else:
            copy = self._admitted.get(id(source.value), (None, None))[1]
            first = next((was.get(key) for each, was in self.copies if each is copy), None)
            identity = _identity(copy, key)
        is_counter = self.counters.get(identity) and is_number(first) and is_number(value)
        return first if is_counter else None

    def array_of(self, value: Any) -> Array:
        """The array that an outside object offers. It may be a copy, so nothing writes to it."""
        source = self.sources[id(value)]
        self.converted.append(source)
        if any(change.source is source for change in self.written.values()):
            self.trace.refuse(f"{source.name} is changed before it becomes an array")
        if (id(value), converted) not in self._reads:
            array = self._reads[id(value), converted] = self.admit(self._converted(source))
            message = f"this writes to the array of {source.name}. Pass np.asarray of it instead"
            array.storage.sealed = partial(self.trace.refuse, message)
        found: Array = self._reads[id(value), converted]
        return found

    def _slot(
        self, owner: Any, action: Action, key: str, name: str, fetch: Callable[[], Source]
    ) -> Slot:
        if (slot := self.slots.get((id(owner), key))) is not None:
            return slot
        slot = self.slots[id(owner), key] = Slot(self, owner, action, key, name)
        trace, identity = self.trace, slot.identity

        def get() -> Any:
            slot.used_at = trace.stack.clock
            if slot.as_read is None and identity not in self.written:
                source = fetch()
                slot.is_data = _may_be_rebound(owner, key, source.value)
                slot.first = self.admit(source)
                # It belongs to the root even if first read in a branch, so that a reread there is
                # joined.
                slot.as_read = Variable(name, slot.first, trace.root)
            return slot.peek()

        def put(value: Any) -> None:
            slot.is_written = True
            # Putting the old value back, as `undo` does, cancels a write that Python has not seen.
            is_restored = slot.as_read is not None and value is slot.as_read.value
            if is_restored and identity not in self.published:
                self.written.pop(identity, None)
            else:
                label = "globals" if action == Action.ITEM else name
                self.written[identity] = Change(self.source_of(owner, label), action, key, value)

        slot.member = Member(identity, name, trace.root, get, put)
        return slot

    def _place(self, slot: Slot, builtins: Any = None) -> Place:
        if slot.volatile_key in self.trace.plan.in_python:
            self.trace[Python].mention(slot.name)
            return Volatile(slot.name, slot.owner, slot.action, slot.key, builtins)
        return slot.member

    def attribute(self, owner: Any, name: str, label: str = "") -> Place:
        """The place of an outside object's attribute. `label` is its name in messages."""
        if (slot := self.slots.get((id(owner), name))) is None:
            is_constant = id(owner) not in self.sources
            spelling = label or stored_attribute(owner, "__name__", type(owner).__name__)
            source = self.source_of(owner, spelling)
            full = label or f"{source.name}.{name}"
            fetch = partial(self.fetch, Action.ATTRIBUTE, source, name, full)
            # A guard must not run the user's `__getattr__`.
            if hasattr(type(owner), "__getattr__") and is_user_class(type(owner)):
                read = partial(stored_attribute, name=name)
                fetch = partial(self.fetch, Action.CALL, source, read, full)
            slot = self._slot(owner, Action.ATTRIBUTE, name, full, fetch)

            def load(outside: Outside) -> None:
                # An owner that this attempt has not reached yet has no steps to fetch it with.
                if is_constant or isinstance(owner, CellType) or outside.holds(owner):
                    outside.preload(outside.attribute(owner, name, label))

            self._loads.append(load)
        return self._place(slot)

    def global_name(self, names: dict[str, Any], name: str, builtins: dict[str, Any]) -> Place:
        if (slot := self.slots.get((id(names), name))) is None:
            label = name if names is self.own_globals else f"{names.get('__name__')}.{name}"

            def fetch() -> Source:
                value = names.get(name, builtins.get(name, MISSING))
                return Source(value, self.step(Action.GLOBAL, None, (name, names, builtins)), label)

            if core.is_lazy(lazy := names.get(name)):
                if not (core.is_loaded(lazy) or core.may_import_now()):
                    # Python imports it if this path is taken. The next call then compiles again.
                    self._reads[id(lazy)] = self.step(Action.IS, fetch(), lazy)
                    return Volatile(label, names, Action.ITEM, name, builtins)
                core.resolve(names, name)
                if id(lazy) in self._reads:
                    raise core.Retrace
            slot = self._slot(names, Action.ITEM, name, label, fetch)
            self._loads.append(lambda each: each.preload(each.global_name(names, name, builtins)))
        return self._place(slot, builtins)

    def global_of(self, function: Any, name: str) -> Place:
        return self.global_name(function.__globals__, name, function.__builtins__)

    def preload(self, place: Place) -> None:
        """Reads a member early. That does not count as a use."""
        if isinstance(place, Member):
            place.get()
            self.slots[place.identity].used_at = -1

    def preloads_too_little(self) -> bool:
        """Whether a number or a generator was first read after a call into Python.

        That call did not read it again, though Python may have changed it. So the next attempt
        starts by reading all the members that this one did.
        """
        if not self._read_late or len(self._loads) <= len(self.trace.plan[Preloads]):
            return False
        self.trace.plan[Preloads] = Preloads(self._loads)
        return True

    def used_since(self, clock: int) -> list[Slot]:
        """The flags from outside that have been read since then, and never written."""
        slots = (slot for slot in self.slots.values() if slot.used_at >= clock)
        return [s for s in slots if s.is_data and not s.is_written and _is_flag(s.peek())]

    def guard_absent(self, owner: Any, name: str) -> None:
        """Guards whether the instance itself has this attribute, which would hide its class's."""
        if hasattr(owner, "__dict__") and (id(owner), name, MISSING) not in self._reads:
            self._reads[id(owner), name, MISSING] = True
            self.guard(self.sources[id(owner)], partial(_has_own_attribute, name))
        if slot := self.slots.get((id(owner), name)):
            slot.used_at = self.trace.stack.clock

    def class_attribute(self, classes: tuple[type, ...], name: str) -> Any:
        """What the first of these classes to have the name holds for it, or `UNBOUND`."""
        for kind in classes:
            found = vars(kind).get(name, UNBOUND)
            if is_user_class(kind):
                found = self._class_member(kind, name, found)
            if found is not UNBOUND:
                return found
        return UNBOUND

    def _class_member(self, kind: type, name: str, found: Any) -> Any:
        # A method or a missing name is only guarded. Plain data gets a slot, as it may be assigned.
        if found is UNBOUND or hasattr(type(found), "__get__"):
            if (kind, name) not in self._reads:
                self._reads[kind, name] = self.admit(self._fetch_member(kind, name))
            return self._reads[kind, name]
        if (id(kind), name) not in self.slots:
            self._loads.append(lambda each: each.preload(each._class_slot(kind, name)))
        return self._class_slot(kind, name).get()

    def _fetch_member(self, kind: type, name: str) -> Source:
        members = self.source_of(vars(kind), kind.__name__)
        return self.fetch(Action.ITEM, members, name, f"{kind.__name__}.{name}")

    def _class_slot(self, kind: type, name: str) -> Place:
        fetch, label = partial(self._fetch_member, kind, name), f"{kind.__name__}.{name}"
        return self._place(self._slot(kind, Action.ATTRIBUTE, name, label, fetch))

    def keeps_length(self, source: Source) -> bool:
        """Whether it is a list of which only items have been replaced."""
        copy = self._admitted[id(source.value)][1]
        if id(copy) in self.tables:
            return bool(copy.length == core.as_size(self.tables[id(copy)][1]))
        length = copy.length.constant if isinstance(copy, RunTimeList) else len(copy)
        return type(source.value) is list and length == len(source.value)

    def changes(self, places: Collection[Place] | None = None) -> list[Change]:
        """The writes to outside objects other than arrays, or only the writes to these places."""
        keys = None if places is None else {p.identity for p in places if isinstance(p, Member)}
        found = [change for key, change in self.written.items() if keys is None or key in keys]
        found += [Change(s, None, None, now) for s, now in self.sets if now != s.value]
        # A container's writes are found by comparing its stand-in with how that started.
        for copy, before in self.copies:
            source = self.sources[id(copy)]
            if isinstance(copy, RunTimeList):
                start = self.tables.get(id(copy))
                is_intact = start is not None and all(map(operator.is_, copy.state, start))
                is_wanted = places is None or any(p.birth is self.trace.root for p in places)
                if is_wanted and not is_intact:
                    found.append(Change(source, None, None, copy))
                continue
            now, is_record = tree.children(copy) or {}, tree.is_record(type(copy))
            if list(now) != list(before) and not is_record:
                found.append(Change(source, None, None, copy))
                continue
            action = Action.ATTRIBUTE if is_record else Action.ITEM
            for key, value in now.items():
                # Once Python has seen another value, even the first one must be written again.
                is_new = value is not before.get(key, UNBOUND)
                is_new |= (id(source.value), key) in self.published
                if is_new and (keys is None or _identity(copy, key) in keys):
                    found.append(Change(source, action, key, value))
        return found


class Preloads(list[Callable[[Outside], None]]):
    """Reads of outside objects to make at the start, so that calls into Python know of them."""


def _identity(container: Any, key: Any) -> Hashable:
    """That of the `Member` through which traced code assigns to a field or an item."""
    return (id(container), key) if tree.is_record(type(container)) else (id(container), "item", key)


def _is_flag(value: Any) -> bool:
    return value is None or getattr(value, "python_type", type(value)) is bool


def _may_be_rebound(owner: Any, key: str, value: Any) -> bool:
    """Whether it is a plain member of the user's, and not one of a library's or a computed one."""
    if isinstance(value, ModuleType) or (is_code(value) and not core.is_user_function(value)):
        return False
    if isinstance(owner, dict):
        return core.is_user_module(owner)
    if isinstance(owner, CellType | type):
        return not is_own(owner)
    is_slot = isinstance(getattr(type(owner), key, None), MemberDescriptorType)
    is_stored = is_slot or key in getattr(owner, "__dict__", ())
    if core.is_user_function(owner):
        return is_stored
    return is_stored and not is_code(owner) and not (is_own(owner) and callable(owner))
