"""Decides what the traced code gets for an object from outside, and guards that decision.

    outside object                          the traced code gets
    array, number that varies               a parameter
    string, None, class, constant number    itself, guarded by value or identity
    list, dict, set, dataclass              a *stand-in*: a copy that holds the admitted items
    instance of the user's                  itself, guarded by type; attributes are read one by one
    anything that can have no stand-in      an `Object`, which only Python operates on

An object that is reached twice gets the same stand-in, and a guard that it is still the same.
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from qiln.ir import (
    DTYPE_NAMES,
    INT64_MAX,
    INT64_MIN,
    MISSING,
    Action,
    CompileError,
    Input,
    Type,
    Var,
    tree,
)
from qiln.trace import core
from qiln.trace.core import Axes, Scalar, Source, converted, stands_for_array
from qiln.trace.outside.array_inputs import ArrayInputs, is_unsafe, needs_copy
from qiln.trace.outside.long_lists import as_table
from qiln.trace.values import (
    INPUTS,
    UNBOUND,
    Literal,
    Object,
    Python,
    RunTimeList,
    born,
    framework_of,
    has_own_operators,
    is_code,
    is_opaque,
    is_passive,
    is_tracked,
    library_for,
    made,
    plugin_for,
)

_LONG: dict[type, int] = {list: 200, dict: 1000, set: 1000}
"""A longer container is left to Python, unless the code turns out to need its items."""
_BY_VALUE = (str, bytes, range, slice, np.str_)


class UnsupportedInput(CompileError, TypeError):
    """An argument, or something else from outside, is of a kind that cannot be compiled."""


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_data, value))
    return core.is_constant(value)


def _key_signature(container: Any) -> list[Any]:
    """What to guard for a container's keys. A dict takes `1` for `1.0`, but its reader may not."""
    return [
        repr(key) if _is_data(key) and type(key) is not object else id(key) for key in container
    ]


def _fields(record: Any) -> tuple[str, ...]:
    return tuple(tree.children(record) or ())


def _has_simple_keys(container: Any) -> bool:
    """Whether its keys hash and compare with no code that a guard would miss."""
    return all(
        _is_data(key)
        or isinstance(key, enum.Enum)
        or is_code(key)
        or not (tree.children(key) is not None or is_opaque(key) or has_own_operators(type(key)))
        for key in container
    )


def _dtype_and_alignment(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.kind, array.dtype in DTYPE_NAMES, array.flags.aligned


def _as_text(value: Any) -> tuple[type, str]:
    return type(value), repr(value)


class Inputs(ArrayInputs):
    def __init__(self, trace: core.Trace, transformation: Any) -> None:
        super().__init__(trace, transformation)
        self.seeds: list[np.random.Generator] = []
        """The seeds of `jit` and of devices that the program draws from."""

        self.copies: list[tuple[Any, dict[Any, Any]]] = []
        """The stand-ins of mutable containers, each with the children that it started with."""
        self.tables: dict[int, tuple[Any, ...]] = {}
        """The state that the stand-in of each long list starts in, by its `id`."""
        self.sets: list[tuple[Source, set[Any]]] = []
        self.is_modified = False
        """Whether any of those may have been written."""
        self.in_python: list[Source] = []
        """The containers that have no stand-in."""
        self.has_synced = False
        """Whether a call into Python has been traced."""
        self._read_late = False
        """Whether a number or a generator was first read after a call into Python."""
        self._admitted: dict[int, tuple[Source, Any]] = {}
        """The first source and the stand-in of each object, by the object's `id`."""

    def key_of(self, source: Source) -> Hashable:
        """The key in `Plan.in_python` that leaves this object without a stand-in."""
        return "outside", source.name

    def read_key(self, source: Source) -> Hashable:
        """The key in `Plan.in_python` that gives a long container a stand-in after all."""
        return "read", source.name

    def note_read(self, source: Source) -> None:
        """The code reads a container that has no stand-in. A long one may now get one.

        That is worth it for a list, and for a dict or a set only under a derivative or in a
        circuit.
        """
        is_on_trial = self.key_of(source) not in self.trace.plan.in_python
        kind = type(source.value)
        is_needed = kind is list or (kind in _LONG and self.trace.needs_native)
        if is_needed and is_on_trial and self.trace.fallback.leave_to_python(self.read_key(source)):
            raise core.Retrace

    def stand_ins(self) -> Iterator[Source]:
        yield from (self.sources[id(copy)] for copy, _ in self.copies)
        yield from (source for source, _ in self.sets)

    def admit(self, source: Source, dynamic: bool | None = None, axes: Axes | None = None) -> Any:
        """What the traced code gets for the object.

        A number is a parameter if `dynamic`. If that is None, it is one once it has been seen to
        change.
        """
        value, kind = source.value, type(source.value)
        if value is MISSING:
            self.step(Action.IS, source, MISSING)
            return UNBOUND
        if isinstance(value, core.Tracer):
            with self.trace.fallback.boundary():
                raise value.escaped(source.name)
        if core.is_number(value) and self._has_dtype(source, "a number"):
            return self._number(source, dynamic)
        is_text = kind in (str, bytes) and dynamic is not False
        if is_text and self.trace.history.has_many(source.name, value):
            return self._in_python(source, dynamic)
        if (framework := framework_of(value)) and not framework.is_eager:
            self.trace.forbid(
                f"{source.name} is a {framework.module}.{framework.kind}, which compiled code "
                "can take only in its arguments. Pass it as one, alone or in a pytree"
            )
        if kind in _BY_VALUE:
            self.step(Action.EQUALS, source, value)
            return value
        if value is None or isinstance(value, type | np.dtype | enum.Enum):
            self.step(Action.IS, source, value)
            if isinstance(value, enum.Enum):
                self.sources.setdefault(id(value), source)
            return value
        # A tuple's identity does not matter, and a captured program's arguments are all distinct.
        shares = not isinstance(value, tuple) and not (dynamic and self.trace.options.standalone)
        if shares and id(value) in self._admitted:
            first, stand_in = self._admitted[id(value)]
            self.step(Action.SAME_AS, source, first.step)
            return stand_in
        if self._needs_python(source):
            stand_in = self._in_python(source, dynamic)
        elif kind is np.ndarray:
            stand_in = self._array(source, dynamic, axes or {})
        elif not isinstance(value, MethodType) and (plugin := plugin_for(value)):
            stand_in = plugin.admit(source, dynamic, axes or {})
        elif not isinstance(value, MethodType) and (library := library_for(value)):
            stand_in = library.admit(source, dynamic, axes or {})
            stand_in = self._in_python(source, dynamic) if stand_in is None else stand_in
        elif stands_for_array(kind):
            stand_in = self.admit(self._converted(source), dynamic, axes)
        elif (items := tree.children(value)) is not None:
            return self._container(source, items, dynamic, axes)
        else:
            stand_in = self._object(source)
        self._remember(source, stand_in)
        return stand_in

    def _has_dtype(self, source: Source, form: str) -> bool:
        """Whether its dtype, if it has one, can be compiled. If not, capturing it fails."""
        dtype = getattr(source.value, "dtype", None)
        if dtype is None or (dtype.kind != "T" and dtype.newbyteorder("=") in DTYPE_NAMES):
            return True
        if self.trace.options.standalone:
            message = f"{source.name} is {form} of dtype {dtype}, which cannot be captured. "
            raise UnsupportedInput(message + core.DTYPE_ADVICE, self.trace.location)
        return False

    def _needs_python(self, source: Source) -> bool:
        """Whether the object can have no stand-in."""
        value, plan = source.value, self.trace.plan
        if plan.in_python and self.key_of(source) in plan.in_python:
            return True
        is_long = type(value) in _LONG and len(value) > _LONG[type(value)]
        is_long &= not self.trace.options.standalone
        if is_long and self.read_key(source) not in plan.in_python:
            return True
        if type(value) is np.ndarray:
            # A shared array is used in place, so it cannot be one that needs a copy.
            is_copied = INPUTS in plan.in_python and (needs_copy(value) or is_unsafe(value))
            is_copied &= self.transformation is None
            return not self._has_dtype(source, "an array") or is_copied
        if isinstance(value, np.ndarray | np.generic):
            return not stands_for_array(type(value)) and not plugin_for(value)
        if type(value) is set and list(value.copy()) != list(value):
            return True  # No copy has its order.
        return type(value) in (*tree.DICTS, set, frozenset) and not _has_simple_keys(value)

    def _in_python(self, source: Source, dynamic: bool | None) -> Object:
        trace, kind = self.trace, type(source.value)
        if trace.options.standalone and dynamic:
            message = f"{source.name} is a {kind.__name__}, which cannot be captured. Pass an array"
            raise UnsupportedInput(message, trace.location)
        self.step(Action.HAS_TYPE, source, kind)
        if kind is np.ndarray:
            self.guard(source, _dtype_and_alignment)
        self.in_python.append(source)
        with trace.at(trace.root):
            trace[Python].may_reach(source.value)
            if trace.options.standalone:
                return Object(trace[Python].box(Literal(source.value)), kind)
            return Object(self.reference(source), kind)

    def _converted(self, source: Source) -> Source:
        """The array that an object such as a data frame offers, fetched anew in each call."""
        self.step(Action.HAS_TYPE, source, type(source.value))
        array = converted(source.value)
        return Source(array, self.step(Action.CALL, source, converted), source.name)

    def _remember(self, source: Source, stand_in: Any) -> None:
        self._admitted[id(source.value)] = source, stand_in
        # An object that stands for itself may be known already, through another step.
        first = self.sources.setdefault(id(stand_in), source)
        if first is not source and first.value is source.value:
            self.step(Action.SAME_AS, source, first.step)

    def _number(self, source: Source, dynamic: bool | None) -> Any:
        value, trace = source.value, self.trace
        fits = type(value) is not int or INT64_MIN <= value <= INT64_MAX
        if dynamic is None:
            dynamic = trace.history.varies(source.name, value) and fits
        elif dynamic and not fits:
            raise OverflowError(f"{source.name} is {value}, which does not fit in a 64-bit integer")
        # These are the numbers that a call into Python would have read again, had it known of them.
        self._read_late |= self.has_synced and (dynamic or isinstance(value, float))
        if not dynamic or source.name in trace.plan.static:
            if type(value) in (bool, int, float):
                self.step(Action.EQUALS, source, value)
            else:
                self.guard(source, _as_text)
            return value
        var = Var(Type(core.dtype_of(value)), source.name)
        trace[core.Provenance].inputs[var] = source.name
        self.step(Action.PASS, source, Input(type(value), var.dtype))
        self.parameters.append(core.Parameter(source, var))
        return Scalar(var, core.is_weak(value))

    def _container(
        self, source: Source, items: dict[Any, Any], dynamic: bool | None, axes: Axes | None
    ) -> Any:
        if dynamic is not False and (table := as_table(source, self.admit)) is not None:
            self.tables[id(table)] = table.state
            return self._mutable(source, table, {})
        kind = type(source.value)
        self.step(Action.HAS_TYPE, source, kind)
        if isinstance(source.value, list | tuple):
            self.step(Action.HAS_LENGTH, source, len(items))
        elif kind in tree.DICTS:
            self._guard_members(source)
        else:
            self.guard(source, _fields)
        action = Action.ATTRIBUTE if tree.is_record(kind) else Action.ITEM
        parts = {}
        for key in items:
            part = self.fetch(action, source, key, source.name + tree.path_step(kind, key))
            parts[key] = self.admit(part, dynamic, axes)
        stand_in = tree.assemble(kind, list(parts), list(parts.values()))
        if issubclass(kind, tuple):
            return stand_in
        # The stand-in outlives every loop and branch, wherever the code first reads the container.
        with self.trace.at(self.trace.root):
            stand_in = born(made(stand_in, source.name))
        return self._mutable(source, stand_in, parts)

    def _mutable(self, source: Source, stand_in: Any, parts: dict[Any, Any]) -> Any:
        """Registers a container's stand-in, so that writes to it are found later."""
        self.copies.append((stand_in, parts))
        self.is_modified |= isinstance(stand_in, RunTimeList)
        self.by_type.append(source)
        self._remember(source, stand_in)
        return stand_in

    def _guard_members(self, source: Source) -> None:
        """The keys of a dict, or the members of a set. Objects among them count by identity."""
        # Strings are compared as they are, which is quicker than by their `repr`.
        if all(type(key) is str for key in source.value):
            self.guard(source, tuple)
            return
        self.guard(source, _key_signature)
        for key in source.value:
            if not _is_data(key):
                self.admit(self.constant(key, f"a key of {source.name}"), dynamic=False)

    def _object(self, source: Source) -> Any:
        """Admits what is neither a number, an array nor a pytree."""
        value, name = source.value, source.name
        owner = getattr(value, "__self__", None) if isinstance(value, BuiltinMethodType) else None
        if isinstance(value, MethodType):
            self.step(Action.HAS_TYPE, source, MethodType)
            fetch = partial(self.fetch, Action.ATTRIBUTE, source)
            function = self.admit(fetch("__func__", name))
            return MethodType(function, self.admit(fetch("__self__", f"{name}.__self__")))
        if (convert := core.rule_for(type(value)).admit) and (native := convert(source)):
            self._read_late |= self.has_synced
            return native
        if type(value) in (set, frozenset):
            self.step(Action.HAS_TYPE, source, type(value))
            self._guard_members(source)
            if type(value) is frozenset:
                return value
            with self.trace.at(self.trace.root):
                stand_in = born(value.copy())
            self.sets.append((source, stand_in))
            self.by_type.append(source)
            return stand_in
        if core.is_user_class(type(value)) or is_opaque(value) or is_passive(value):
            self.step(Action.HAS_TYPE, source, type(value))
            if framework_of(value):
                self.guard(source, is_tracked)
            self.by_type.append(source)
            return value
        self.step(Action.IS, source, value)
        if type(owner) in (list, dict, set, np.ndarray):
            # A bound method such as `items.append` must act on the stand-in of its container.
            held = self.admit(self.fetch(Action.ATTRIBUTE, source, "__self__", f"{name}.__self__"))
            return value if isinstance(held, Object) else getattr(held, value.__name__)
        return value
