"""All that a function reads from outside itself: arguments, globals, cells and attributes.

Each read adds the steps that repeat it on every call. An array or a run-time number becomes a
parameter, and anything else is guarded. The trace never changes an outside object. It works on
copies of containers, and keeps writes to members aside for the caller to apply.
"""

from __future__ import annotations

import enum
from collections.abc import (
    Callable,
    Hashable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    MutableSet,
)
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from qiln import ops
from qiln.ir import (
    DTYPE_NAMES,
    INDEX,
    INT64_MAX,
    INT64_MIN,
    CompileError,
    Node,
    Size,
    Type,
    Var,
    identity_index,
    tree,
)
from qiln.ir.guards import MISSING, Action, Input, Layout, Step
from qiln.trace.array_likes import converted, offers_array, stands_for_array
from qiln.trace.context import Trace
from qiln.trace.guests import guest_of
from qiln.trace.lists import made
from qiln.trace.places import UNBOUND, Member, Variable, born
from qiln.trace.storage import Storage
from qiln.trace.tracers import (
    DTYPE_ADVICE,
    FUNCTIONS,
    Array,
    Scalar,
    Tracer,
    constant_array,
    dtype_of,
    is_number,
    is_weak,
    supported,
)

Axes = Mapping[int, str]
_BY_VALUE = (str, bytes, range, frozenset, slice)
STATEFUL = (MutableSequence, MutableMapping, MutableSet, Iterator)


@dataclass(frozen=True)
class Source:
    """An outside object, the step that fetches it, and how the user would spell it."""

    value: Any
    step: int
    name: str


@dataclass(frozen=True)
class Parameter:
    source: Source
    var: Var
    storage: Storage | None = None
    original: Source | None = None
    """The array that the parameter is an aligned, native copy of."""
    transposed: bool = False


class UnsupportedInput(CompileError, TypeError):
    """An argument, or something else from outside, is of a kind that cannot be compiled."""


class History:
    """An outside number is a constant until it is seen to change, and a parameter from then on."""

    def __init__(self) -> None:
        self._seen: dict[str, str | None] = {}

    def varies(self, name: str, value: Any) -> bool:
        if self._seen.setdefault(name, repr(value)) != repr(value):
            self._seen[name] = None
        return self._seen[name] is None


def _needs_copy(array: np.ndarray) -> bool:
    return not (array.dtype.isnative and array.flags.aligned)


def _native_copy(array: Any) -> np.ndarray | None:
    if type(array) is not np.ndarray or not _needs_copy(array):
        return None
    copy = np.array(array, array.dtype.newbyteorder("="), order="C")
    copy.flags.writeable = array.flags.writeable
    return copy


def _typed_keys(container: Any) -> str:
    """`1`, `1.0` and `True` are one key to a dict, but not to the code that reads them."""
    return repr(list(tree.children(container) or ()))


def _holds(name: str, instance: Any) -> bool:
    return name in instance.__dict__


def _as_text(value: Any) -> tuple[type, str]:
    return type(value), repr(value)


class Outside:
    def __init__(self, trace: Trace, history: History, is_user_class: Callable[[type], bool]):
        self.trace, self.history, self.is_user_class = trace, history, is_user_class
        self.steps: list[Step] = []
        self.subjects: list[str] = []
        """What each step looks at, as the user would spell it."""
        self.parameters: list[Parameter] = []
        self.sizes: list[Var] = []
        self.sources: dict[int, Source] = {}
        """By the `id` of what the traced code holds: the object itself, or its stand-in."""
        self.copies: list[tuple[Any, dict[Any, Any]]] = []
        """The stand-ins of mutable containers, each with the children that it started with."""
        self.sets: list[tuple[Source, set[Any]]] = []
        """The stand-ins of sets, which must end as they started."""
        self.written: dict[Hashable, tuple[Source, Action, Any, Any]] = {}
        self.packs: dict[Hashable, Any] = {}
        self.generators: list[tuple[Source, Variable, Any]] = []
        """Random generators, each with the variable that holds its words, and its first words."""
        self.by_type: list[Source] = []
        """The mutable objects that another call may replace with others of their class."""
        self.home: dict[str, Any] | None = None
        """The globals of the function that is being compiled."""
        self._admitted: dict[int, tuple[Source, Any]] = {}
        self._reads: dict[Hashable, Any] = {}
        self._named: dict[str, tuple[Size, int, str]] = {}

    def step(self, action: Action, source: Source | None, operand: Any) -> int:
        self.steps.append(Step(action, source.step if source else 0, operand))
        self.subjects.append(source.name if source else "something that it reads")
        return len(self.steps) - 1

    def fetch(self, action: Action, source: Source, operand: Any, name: str) -> Source:
        try:
            if action == Action.ATTRIBUTE:
                value = getattr(source.value, operand)
            else:
                value = operand(source.value) if action == Action.CALL else source.value[operand]
        except (AttributeError, LookupError, ValueError):
            value = MISSING
        return Source(value, self.step(action, source, operand), name)

    def guard(self, source: Source, view: Callable[[Any], Any]) -> None:
        seen = self.fetch(Action.CALL, source, view, source.name)
        self.step(Action.EQUALS, seen, seen.value)

    def numbers(self) -> dict[Any, int]:
        """The sizes and the integers that this call's parameters have."""
        found: dict[Any, int] = {}
        for parameter in self.parameters:
            var, value = parameter.var, parameter.source.value
            lengths = np.shape(value)[:: -1 if parameter.transposed else 1]
            found.update(zip((size.atom for size in var.shape), lengths, strict=True))
            found.update({var: int(value)} if var.type == INDEX else {})
        return found

    def holds(self, value: Any) -> bool:
        """Whether this is an outside object itself, and no stand-in."""
        return id(value) in self.sources and self.sources[id(value)].value is value

    def source_of(self, value: Any, name: str) -> Source:
        """How to reach an outside object. One that came by no step is a constant."""
        if id(value) not in self.sources:
            self.sources[id(value)] = Source(value, self.step(Action.CONSTANT, None, value), name)
        return self.sources[id(value)]

    def admit(self, source: Source, dynamic: bool | None = None, axes: Axes | None = None) -> Any:
        """What the traced code gets. Numbers are parameters if `dynamic`, or else by `History`."""
        value, kind = source.value, type(source.value)
        if value is MISSING:
            self.step(Action.IS, source, MISSING)
            return UNBOUND
        if isinstance(value, Tracer):
            raise value.escaped(source.name)
        if is_number(value):
            return self._number(source, dynamic)
        if isinstance(value, _BY_VALUE):
            self.step(Action.EQUALS, source, value)
            return value
        if value is None or isinstance(value, type | np.dtype | enum.Enum):
            self.step(Action.IS, source, value)
            return value
        shares = not isinstance(value, tuple) and not (dynamic and self.trace.options.standalone)
        if shares and id(value) in self._admitted:
            first, stand_in = self._admitted[id(value)]
            self.step(Action.SAME_AS, source, first.step)
            return stand_in
        if kind is np.ndarray:
            stand_in = self._array(source, dynamic, axes or {})
        elif not isinstance(value, MethodType) and (guest := guest_of(value)):
            stand_in = guest.admit(source, dynamic, axes or {})
        elif stands_for_array(kind):
            stand_in = self.admit(self._converted(source), dynamic, axes)
        elif (items := tree.children(value)) is not None:
            return self._container(source, items, dynamic, axes)
        else:
            stand_in = self._object(source)
        self._remember(source, stand_in)
        return stand_in

    def _unsupported(self, source: Source, what: str, advice: str) -> NoReturn:
        message = f"{source.name} is {what}, which cannot be compiled. {advice}"
        raise UnsupportedInput(message, self.trace.location)

    def _require_dtype(self, source: Source, form: str) -> None:
        if (dtype := source.value.dtype.newbyteorder("=")) not in DTYPE_NAMES:
            self._unsupported(source, f"{form} of dtype {dtype}", DTYPE_ADVICE)

    def _converted(self, source: Source) -> Source:
        self.step(Action.HAS_TYPE, source, type(source.value))
        array = converted(source.value)
        return Source(array, self.step(Action.CALL, source, converted), source.name)

    def array_of(self, value: Any) -> Array:
        """The array that an outside object offers. It may be a copy, so nothing writes to it."""
        source = self.sources[id(value)]
        if any(owner is source for owner, *_ in self.written.values()):
            self.trace.refuse(f"{source.name} is changed before it becomes an array")
        if (id(value), converted) not in self._reads:
            array = self._reads[id(value), converted] = self.admit(self._converted(source))
            message = f"this writes to the array of {source.name}. Pass np.asarray of it instead"
            array.storage.sealed = partial(self.trace.refuse, message)
        found: Array = self._reads[id(value), converted]
        return found

    def _remember(self, source: Source, stand_in: Any) -> None:
        self._admitted[id(source.value)] = source, stand_in
        self.sources.setdefault(id(stand_in), source)

    def _number(self, source: Source, dynamic: bool | None) -> Any:
        value, trace = source.value, self.trace
        if dynamic and isinstance(value, np.generic):
            self._require_dtype(source, "a number")
        fits = type(value) is not int or INT64_MIN <= value <= INT64_MAX
        if dynamic is None:
            dynamic = self.history.varies(source.name, value) and fits
        elif dynamic and not fits:
            raise OverflowError(f"{source.name} is {value}, which does not fit in a 64-bit integer")
        if not dynamic or source.name in trace.plan.static:
            if type(value) in (bool, int, float):
                self.step(Action.EQUALS, source, value)
            else:
                self.guard(source, _as_text)
            return value
        var = Var(Type(dtype_of(value)), source.name)
        trace.inputs[var] = source.name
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
        var = Var(INDEX, name or f"{source.name}_{number}")
        self.sizes.append(var)
        trace.inputs[var] = None if name else key
        for scope in trace.scope.chain():
            scope.block.facts.assume_extent(Size.of(var))
        if name:
            self._named[name] = Size.of(var), length, source.name
        return Size.of(var)

    def _array(self, source: Source, dynamic: bool | None, axes: Axes) -> Array:
        trace, original = self.trace, None
        dtype = source.value.dtype.newbyteorder("=")
        self._require_dtype(source, "an array")
        if trace.options.standalone and not dynamic:
            with trace.at(trace.root):
                array = constant_array(source.value)
            array.storage.read_only = True
            return array
        if _needs_copy(source.value):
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
        trace.inputs[var] = None
        any_size = tuple(range(rank)[::order].index(k) for k in names)
        self.step(Action.PASS, source, Input(np.ndarray, var.dtype, layout, any_size))
        if contents in trace.plan.static:
            self._pin(source, var, order < 0)
        elif not (names or trace.options.standalone):
            trace.contents[var] = contents
        ordered = layout <= Layout.FORTRAN and source.value.flags.forc
        storage = Storage(var, ordered, trace.root)
        storage.read_only = not source.value.flags.writeable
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
        elif kind is dict and all(type(key) is str for key in items):
            self.guard(source, tuple)
        else:
            self.guard(source, _typed_keys)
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
            self.by_type.append(source)
            self._remember(source, stand_in)
        return stand_in

    def _object(self, source: Source) -> Any:
        value, name = source.value, source.name
        owner = getattr(value, "__self__", None) if isinstance(value, BuiltinMethodType) else None
        if isinstance(value, MethodType):
            self.step(Action.HAS_TYPE, source, MethodType)
            fetch = partial(self.fetch, Action.ATTRIBUTE, source, name=name)
            return MethodType(self.admit(fetch("__func__")), self.admit(fetch("__self__")))
        if isinstance(value, np.ndarray | np.generic):
            self._unsupported(source, f"a {type(value).__name__}", "Pass a plain array of numbers")
        if (convert := FUNCTIONS.get((type(value), "outside"))) is not None:
            return convert(source)
        if isinstance(value, set):
            self.guard(source, frozenset)
            with self.trace.at(self.trace.root):
                stand_in = born(set(value))
            self.sets.append((source, stand_in))
            return stand_in
        if isinstance(value, STATEFUL) and not self.is_user_class(type(value)):
            self.trace.refuse(
                f"{name} is a {type(value).__name__} from outside the function, and qiln cannot "
                "follow changes to one. Use a list, a dict or an array"
            )
        is_replaceable = self.is_user_class(type(value)) or offers_array(type(value))
        if is_replaceable and not isinstance(value, FunctionType | ModuleType):
            self.step(Action.HAS_TYPE, source, type(value))
            self.by_type.append(source)
            return value
        self.step(Action.IS, source, value)
        if isinstance(owner, (*STATEFUL, np.ndarray)):
            return getattr(
                self.admit(self.fetch(Action.ATTRIBUTE, source, "__self__", name)), value.__name__
            )
        return value

    def _member(self, key: Hashable, name: str, read: Callable[[], Source], write: Any) -> Member:
        def get() -> Any:
            if key in self.written:
                return self.written[key][-1]
            if key not in self._reads:
                self._reads[key] = self.admit(read())
            return self._reads[key]

        def put(value: Any) -> None:
            if key in self._reads and value is self._reads[key]:
                self.written.pop(key, None)
            else:
                self.written[key] = *write(), value

        return Member(key, name, self.trace.root, get, put)

    def attribute(self, owner: Any, name: str, label: str = "") -> Member:
        source = self.source_of(owner, label or getattr(owner, "__name__", type(owner).__name__))
        label = label or f"{source.name}.{name}"
        read = partial(self.fetch, Action.ATTRIBUTE, source, name, label)
        return self._member(
            (id(owner), name), label, read, lambda: (source, Action.ATTRIBUTE, name)
        )

    def global_name(self, names: dict[str, Any], name: str, builtins: dict[str, Any]) -> Member:
        def read() -> Source:
            value = names.get(name, builtins.get(name, MISSING))
            step = self.step(Action.GLOBAL, None, (name, names, builtins))
            module = names.get("__name__")
            return Source(value, step, name if names is self.home else f"{module}.{name}")

        return self._member(
            (id(names), name),
            name,
            read,
            lambda: (self.source_of(names, "globals"), Action.ITEM, name),
        )

    def global_of(self, function: Any, name: str) -> Member:
        return self.global_name(function.__globals__, name, function.__builtins__)

    def guard_absent(self, owner: Any, name: str) -> None:
        """The instance itself has no attribute of this name."""
        if hasattr(owner, "__dict__") and (id(owner), name, MISSING) not in self._reads:
            self._reads[id(owner), name, MISSING] = True
            self.guard(self.sources[id(owner)], partial(_holds, name))

    def class_attribute(self, classes: tuple[type, ...], name: str) -> Any:
        """What the first of these classes to have the name holds for it, or `UNBOUND`."""
        for kind in classes:
            found = vars(kind).get(name, UNBOUND)
            if self.is_user_class(kind):
                key = kind, name
                if key not in self._reads:
                    members = self.source_of(vars(kind), kind.__name__)
                    label = f"{kind.__name__}.{name}"
                    self._reads[key] = self.admit(self.fetch(Action.ITEM, members, name, label))
                found = self._reads[key]
            if found is not UNBOUND:
                return found
        return UNBOUND
