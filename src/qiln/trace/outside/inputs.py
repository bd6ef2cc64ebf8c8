"""What the traced code gets for an object from outside.

An array or a run-time number becomes a parameter, a container gets a stand-in, and anything else is
guarded. What can have no stand-in becomes an `Object`.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Hashable, Iterator
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import (
    DTYPE_NAMES,
    INDEX,
    INT64_MAX,
    INT64_MIN,
    MISSING,
    Action,
    CompileError,
    Input,
    Layout,
    Node,
    Size,
    Type,
    Var,
    identity_index,
    tree,
)
from qiln.trace.core import (
    DTYPE_ADVICE,
    Array,
    Axes,
    LayoutPlan,
    Layouts,
    Order,
    Parameter,
    Provenance,
    Retrace,
    Scalar,
    Source,
    Steps,
    Storage,
    Trace,
    Tracer,
    constant_array,
    converted,
    dtype_of,
    is_constant,
    is_number,
    is_user_class,
    is_weak,
    order_of,
    rule_for,
    stands_for_array,
    supported,
)
from qiln.trace.outside.self_overlap import is_unsafe
from qiln.trace.values import (
    INPUTS,
    UNBOUND,
    Memory,
    Object,
    Python,
    RunTimeList,
    SharedArray,
    born,
    has_own_operators,
    is_code,
    is_opaque,
    is_passive,
    made,
    plugin_for,
)

_LONG: dict[type, int] = {list: 200, dict: 1000, set: 1000}
_BY_VALUE = (str, bytes, range, slice)


class UnsupportedInput(CompileError, TypeError):
    """An argument, or something else from outside, is of a kind that cannot be compiled."""


class _TiedAxes(dict[str, str]):
    """Axes of inputs that are guarded to be of one length. Those of a group have the same value."""


def _needs_copy(array: np.ndarray) -> bool:
    return not (array.dtype.isnative and array.flags.aligned)


def _native_copy(array: Any) -> np.ndarray | None:
    if type(array) is not np.ndarray or not _needs_copy(array):
        return None
    copy = array.astype(array.dtype.newbyteorder("="))
    copy.flags.writeable = array.flags.writeable
    return copy


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if isinstance(value, tuple | frozenset) else is_constant(value)


def _members(container: Any) -> list[Any]:
    """`1`, `1.0` and `True` are one key to a dict, but not to the code that reads them."""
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


def _form_of_original(array: np.ndarray) -> tuple[Any, ...]:
    return array.dtype.isnative, array.flags.forc


def _moving_axes(array: np.ndarray) -> Order:
    return tuple(k for k in order_of(array) if array.strides[k] or array.shape[k] < 2)


def _as_text(value: Any) -> tuple[type, str]:
    return type(value), repr(value)


class Inputs(Steps):
    def __init__(self, trace: Trace, transformation: Any) -> None:
        super().__init__(trace)
        self.history = trace.history
        self.transformation = transformation
        """What is being compiled, if that is no Python function, which Python could run instead."""
        self.seeds: list[np.random.Generator] = []
        """The seeds of `jit` and of devices that the program draws from."""
        self.sizes: list[Var] = []
        self.copies: list[tuple[Any, dict[Any, Any]]] = []
        """The stand-ins of mutable containers, each with the children that it started with."""
        self.sets: list[tuple[Source, set[Any]]] = []
        self.is_modified = False
        """Whether any of those may have been written."""
        self.in_python: list[Source] = []
        """The containers that have no stand-in."""
        self.has_arrays = self.has_synced = False
        self._is_late = False
        """Whether a number or a generator was first read after a call into Python."""
        self._admitted: dict[int, tuple[Source, Any]] = {}
        self._tied: dict[str | None, Size] = {}
        self._named: dict[str, tuple[Size, int, str]] = {}

    def key_of(self, source: Source) -> Hashable:
        """In the plan if the object is to have no stand-in."""
        return "outside", source.name

    def read_key(self, source: Source) -> Hashable:
        """In the plan if a long list is read, or if a derivative or a circuit reads a long dict."""
        return "read", source.name

    def note_read(self, source: Source) -> None:
        is_on_trial = self.key_of(source) not in self.trace.plan.in_python
        kind = type(source.value)
        is_needed = kind is list or (kind in _LONG and self.trace.needs_native)
        if is_needed and is_on_trial and self.trace.fallback.leave_to_python(self.read_key(source)):
            raise Retrace

    def stand_ins(self) -> Iterator[Source]:
        yield from (self.sources[id(copy)] for copy, _ in self.copies)
        yield from (source for source, _ in self.sets)

    def admit(self, source: Source, dynamic: bool | None = None, axes: Axes | None = None) -> Any:
        """What the traced code gets. Numbers are parameters if `dynamic`, or else by `History`."""
        value, kind = source.value, type(source.value)
        if value is MISSING:
            self.step(Action.IS, source, MISSING)
            return UNBOUND
        if isinstance(value, Tracer):
            with self.trace.fallback.boundary():
                raise value.escaped(source.name)
        if is_number(value) and self._has_dtype(source, "a number"):
            return self._number(source, dynamic)
        if (
            kind in (str, bytes)
            and dynamic is not False
            and self.history.has_many(source.name, value)
        ):
            return self._in_python(source, dynamic)
        if type(value) in _BY_VALUE or type(value) is np.str_:
            self.step(Action.EQUALS, source, value)
            return value
        if value is None or isinstance(value, type | np.dtype | enum.Enum):
            self.step(Action.IS, source, value)
            if isinstance(value, enum.Enum):
                self.sources.setdefault(id(value), source)
            return value
        shares = not isinstance(value, tuple) and not (dynamic and self.trace.options.standalone)
        if shares and id(value) in self._admitted:
            first, stand_in = self._admitted[id(value)]
            self.step(Action.SAME_AS, source, first.step)
            return stand_in
        if self._is_pythons(source):
            stand_in = self._in_python(source, dynamic)
        elif kind is np.ndarray:
            stand_in = self._array(source, dynamic, axes or {})
        elif not isinstance(value, MethodType) and (plugin := plugin_for(value)):
            stand_in = plugin.admit(source, dynamic, axes or {})
        elif stands_for_array(kind):
            stand_in = self.admit(self._converted(source), dynamic, axes)
        elif (items := tree.children(value)) is not None:
            return self._container(source, items, dynamic, axes)
        else:
            stand_in = self._object(source)
        self._remember(source, stand_in)
        return stand_in

    def _has_dtype(self, source: Source, form: str) -> bool:
        dtype = getattr(source.value, "dtype", None)
        if dtype is None or (dtype.kind != "T" and dtype.newbyteorder("=") in DTYPE_NAMES):
            return True
        if self.trace.options.standalone:
            message = f"{source.name} is {form} of dtype {dtype}, which cannot be captured. "
            raise UnsupportedInput(message + DTYPE_ADVICE, self.trace.location)
        return False

    def _is_pythons(self, source: Source) -> bool:
        """Whether it can have no stand-in."""
        value, plan = source.value, self.trace.plan
        if plan.in_python and self.key_of(source) in plan.in_python:
            return True
        is_long = type(value) in _LONG and len(value) > _LONG[type(value)]
        is_long &= not self.trace.options.standalone
        if is_long and self.read_key(source) not in plan.in_python:
            return True
        if type(value) is np.ndarray:
            is_copied = INPUTS in plan.in_python and (_needs_copy(value) or is_unsafe(value))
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
                return Object(trace[Python].box(trace[Python].literal(source.value)), kind)
            return Object(self.reference(source), kind)

    def _converted(self, source: Source) -> Source:
        self.step(Action.HAS_TYPE, source, type(source.value))
        array = converted(source.value)
        return Source(array, self.step(Action.CALL, source, converted), source.name)

    def _remember(self, source: Source, stand_in: Any) -> None:
        self._admitted[id(source.value)] = source, stand_in
        first = self.sources.setdefault(id(stand_in), source)
        if first is not source and first.value is source.value:
            self.step(Action.SAME_AS, source, first.step)

    def _number(self, source: Source, dynamic: bool | None) -> Any:
        value, trace = source.value, self.trace
        fits = type(value) is not int or INT64_MIN <= value <= INT64_MAX
        if dynamic is None:
            dynamic = self.history.varies(source.name, value) and fits
        elif dynamic and not fits:
            raise OverflowError(f"{source.name} is {value}, which does not fit in a 64-bit integer")
        self._is_late |= self.has_synced and (dynamic or isinstance(value, float))
        if not dynamic or source.name in trace.plan.static:
            if type(value) in (bool, int, float):
                self.step(Action.EQUALS, source, value)
            else:
                self.guard(source, _as_text)
            return value
        var = Var(Type(dtype_of(value)), source.name)
        trace[Provenance].inputs[var] = source.name
        self.step(Action.PASS, source, Input(type(value), var.dtype))
        self.parameters.append(Parameter(source, var))
        return Scalar(var, is_weak(value))

    def _axis(self, source: Source, number: int, name: str | None) -> Size:
        trace, length = self.trace, source.value.shape[number]
        key = f"{source.name}.shape[{number}]"
        if name is None and (length == 1 or key in trace.plan.static or not trace.options.dynamic):
            return Size.of(length)
        if name in self._named:
            size, expected, first = self._named[name]
            if length != expected:
                raise ValueError(
                    f"the axes named {name!r} must be equal, but {first} has size {expected} "
                    f"and {source.name} has size {length}"
                )
            return size
        if (group := trace.plan[_TiedAxes].get(key)) in self._tied:
            return self._tied[group]
        var = Var(INDEX, name or f"{source.name}_{number}")
        self.sizes.append(var)
        trace[Provenance].inputs[var] = None if name else key
        for scope in trace.scope.chain():
            scope.block.facts.assume_extent(Size.of(var))
        if group is not None:
            self._tied[group] = Size.of(var)
        if name:
            self._named[name] = Size.of(var), length, source.name
        return Size.of(var)

    def tie(self, sizes: Collection[Size]) -> bool:
        """Plan to guard that the axes which these sizes come from are equal, if they are now.

        That is for slices that cut as much off each, as `u[1:-1]` and `v[2:]` do. Those differ
        only where one is stretched, which is rare and may compile again. Tells whether it is news.
        """
        trace, plain = self.trace, [size.unclamped() for size in sizes]
        axes = [(size - size.offset).atom for size in plain]
        if len({size.offset for size in plain}) > 1 or not all(a in self.sizes for a in axes):
            return False
        keys, lengths = (
            {trace[Provenance].inputs[a] for a in self.sizes if a in axes},
            self.numbers(),
        )
        if None in keys or len({lengths[a] for a in axes}) > 1:
            return False
        tied = trace.plan[_TiedAxes]
        groups = {tied.get(key, key) for key in keys if key}
        members = {*filter(None, keys), *(key for key in tied if tied[key] in groups)}
        tied.update(dict.fromkeys(members, min(groups)))
        return len(groups) > 1

    def _array(self, source: Source, dynamic: bool | None, axes: Axes) -> Array:
        trace, original = self.trace, None
        dtype = source.value.dtype.newbyteorder("=")
        self.has_arrays = True
        if trace.options.standalone and not dynamic:
            with trace.at(trace.root):
                array = constant_array(source.value)
            array.storage.read_only = True
            return array
        if _needs_copy(source.value):
            self.guard(source, _form_of_original)
            original, source = source, self.fetch(Action.CALL, source, _native_copy, source.name)
        rank = source.value.ndim
        names = {k % rank: name for k, name in axes.items() if -rank <= k < rank}
        contents = f"{source.name}[...]"
        if contents in trace.plan.static:
            trace.plan.static.update(f"{source.name}.shape[{k}]" for k in range(rank))
        shape = tuple(self._axis(source, k, names.get(k)) for k in range(rank))
        layout = Layout.C if trace.options.standalone else Layout.of(source.value)
        order = -1 if layout == Layout.FORTRAN else 1
        var = Var(Type(supported(dtype), shape[::order]), source.name)
        trace[Provenance].inputs[var] = None
        any_size = tuple(range(rank)[::order].index(k) for k in names)
        self.step(
            Action.PASS,
            source,
            Input(np.ndarray, var.dtype, layout, any_size, original.step if original else None),
        )
        in_memory = tuple(range(rank))
        if layout.is_irregular:
            self.guard(source, _moving_axes)
            in_memory = _moving_axes(source.value)
        trace.plan[LayoutPlan].lays_out |= layout == Layout.FORTRAN
        if INPUTS in trace.plan.in_python and original is None:
            self.parameters.append(Parameter(source, var, transposed=order < 0))
            with trace.at(trace.root):
                backing = SharedArray(
                    self.reference(source), Type(var.dtype, shape), layout != Layout.C
                )
            if layout.is_irregular:
                self.guard(source, is_unsafe)
            backing.is_input = trace[Memory].is_used = True
            shared = Array(Storage.of(backing))
            shared.storage.origin, shared.storage.order = INPUTS, in_memory[::order]
            return shared
        if contents in trace.plan.static:
            self._pin(source, var, order < 0)
        elif not (names or trace.options.standalone):
            trace[Provenance].contents[var] = contents
        ordered = layout <= Layout.FORTRAN and (original or source).value.flags.forc
        storage = Storage(var, ordered, trace.root)
        storage.order = in_memory
        storage.is_swapped = original is not None and not original.value.dtype.isnative
        if storage.is_swapped and self.transformation is None and not trace.options.standalone:
            trace[Layouts].swapped.add(var.dtype)
        storage.read_only, storage.origin = not source.value.flags.writeable, INPUTS
        self.parameters.append(Parameter(source, var, storage, original, order < 0))
        return Array(storage, (identity_index(rank)[::order], shape))

    def _pin(self, source: Source, var: Var, transposed: bool) -> None:
        """It stays a parameter, so that writes reach it, but its first value is known."""
        self.guard(source, np.ndarray.tobytes)
        data = np.array(source.value.T if transposed else source.value, order="C")
        data.flags.writeable = False
        self.trace.define(Node(ops.Constant(data), (), [var]))

    def _container(
        self, source: Source, items: dict[Any, Any], dynamic: bool | None, axes: Axes | None
    ) -> Any:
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
        if not issubclass(kind, tuple):
            with self.trace.at(self.trace.root):
                stand_in = born(made(stand_in, source.name))
            self.copies.append((stand_in, parts))
            self.is_modified |= isinstance(stand_in, RunTimeList)
            self.by_type.append(source)
            self._remember(source, stand_in)
        return stand_in

    def _guard_members(self, source: Source) -> None:
        """The keys of a dict, or the members of a set. Objects among them count by identity."""
        if all(type(key) is str for key in source.value):
            self.guard(source, tuple)
            return
        self.guard(source, _members)
        for key in source.value:
            if not _is_data(key):
                step = self.step(Action.CONSTANT, None, key)
                self.admit(Source(key, step, f"a key of {source.name}"), dynamic=False)

    def _object(self, source: Source) -> Any:
        value, name = source.value, source.name
        owner = getattr(value, "__self__", None) if isinstance(value, BuiltinMethodType) else None
        if isinstance(value, MethodType):
            self.step(Action.HAS_TYPE, source, MethodType)
            fetch = partial(self.fetch, Action.ATTRIBUTE, source)
            function = self.admit(fetch("__func__", name))
            return MethodType(function, self.admit(fetch("__self__", f"{name}.__self__")))
        if (convert := rule_for(type(value)).admit) and (native := convert(source)):
            self._is_late |= self.has_synced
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
        if is_user_class(type(value)) or is_opaque(value) or is_passive(value):
            self.step(Action.HAS_TYPE, source, type(value))
            self.by_type.append(source)
            return value
        self.step(Action.IS, source, value)
        if type(owner) in (list, dict, set, np.ndarray):
            held = self.admit(self.fetch(Action.ATTRIBUTE, source, "__self__", f"{name}.__self__"))
            return value if isinstance(held, Object) else getattr(held, value.__name__)
        return value
