"""Python's calls and attributes.

The user's own functions are interpreted, so that all they read is guarded and all they write is
journalled. Of other functions, the pure ones run while compiling, and the rest at run time.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, cast

import numpy as np

from qiln.ir import tree
from qiln.ir.guards import Action
from qiln.trace.array_likes import is_converted_by, is_numpys, offers_array
from qiln.trace.choices import each_kind, each_object, resolved, select, shared_class
from qiln.trace.context import current
from qiln.trace.foreign import adopt, birth_for_writing, call_library, is_key_known, part_of
from qiln.trace.guests import guest_of
from qiln.trace.libraries import is_own, is_user_class, is_user_function
from qiln.trace.packing import packed_attribute
from qiln.trace.passive import is_passive
from qiln.trace.places import DEAD, UNBOUND, Choice, Member, Place, born
from qiln.trace.purity import (
    CALLS_FIRST,
    Purity,
    is_constant,
    is_numerical,
    is_scipy_distribution,
    purity_of,
)
from qiln.trace.python import conversions
from qiln.trace.python.values import (
    BoundMethod,
    Object,
    Shareable,
    holds_opaque,
    is_code,
    is_generated,
    is_known,
    is_opaque,
    parts_of,
)
from qiln.trace.recipes import Text, spelled
from qiln.trace.steps import Source
from qiln.trace.tracers import (
    ALWAYS,
    FUNCTIONS,
    Array,
    Function,
    RunTime,
    Tracer,
    dispatch,
    holds_tracer,
)
from qiln.trace.values.splitting import promoted


class Inlined:
    """A wrapper that is traced as its `__wrapped__` function."""

    __slots__ = ()
    __wrapped__: Callable[..., Any]


class Interpreted:
    """A callable that runs in the interpreter, whoever calls it."""

    is_users = False
    """Whether it stands for the user's own code, which Python could run instead."""
    applies_gates = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class Handle:
    """What applying a gate gives. It counts as None where a function should return that."""


class Direct(Interpreted):
    """One of qiln's own closures, where a function of the user's is expected."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


_AWARE: dict[int, Any] = {}


def aware(function: Function) -> Function:
    """Marks a function or class of qiln's that takes traced values and functions as they are."""
    _AWARE[id(function)] = function
    return function


def held_by(wrapper: Any, name: str) -> Any:
    """What one of qiln's wrappers holds. One that the trace did not make holds outside objects."""
    trace = current()
    if id(wrapper) in trace.births:
        return getattr(wrapper, name)
    return trace.outside.attribute(wrapper, name).get()


def is_outside(value: Any) -> bool:
    return current().outside.holds(value)


def class_of(value: Any) -> type:
    return (shared_class(value) if isinstance(value, Choice) else None) or type(value)


class Super:
    def __init__(self, start: type, instance: Any) -> None:
        self.start, self.instance = start, instance


FUNCTIONS[super] = Super
ALWAYS.add(super)


_IN_PYTHON: dict[str, tuple[Callable[..., Any], Any]] = {
    "__bool__": (bool, bool),
    "__len__": (len, int),
    "__contains__": (operator.contains, bool),
    "__str__": (str, object),
    "__repr__": (repr, object),
    "__format__": (format, object),
    "__getitem__": (operator.getitem, object),
    "__setitem__": (operator.setitem, None),
    "__iter__": (iter, object),
}
"""The function that has Python call each special method, and what that gives."""


def needs_python(value: Any, *names: str) -> bool:
    """Whether only Python can call these methods of the value. A user's class may inherit them."""
    kind = class_of(value)
    if not is_user_class(kind):
        return is_opaque(value)
    if issubclass(kind, tuple | enum.Enum | BaseException) or guest_of(value):
        return False
    for name in names:
        member = current().outside.class_attribute(kind.__mro__[:-1], name)
        if not (member is UNBOUND or member is None or _is_traced(member) or _is_generated(member)):
            return True
    return False


def _is_traced(member: Any) -> bool:
    is_users = is_user_function(member) and not is_generated(member)
    return is_users or isinstance(member, Inlined) or id(member) in _AWARE


def _is_generated(member: Any) -> bool:
    return isinstance(member, FunctionType) and is_generated(member)


def special_method(value: Any, name: str) -> Any:
    """The method of that name, bound, if the user's class defines it or only Python can call it."""
    if name in _IN_PYTHON and not isinstance(value, Tracer) and needs_python(value, name):
        function, result = _IN_PYTHON[name]
        copies = name not in ("__getitem__", "__setitem__")
        label, python = f"{name.strip('_')}() of an object", current().python
        return _Operation(
            lambda *args: python.operate(label, function, [value, *args], result, copies)
        )
    if not is_user_class(class_of(value)):
        return None
    method = current().outside.class_attribute(class_of(value).__mro__, name)
    return MethodType(cast(Any, method), value) if _is_traced(method) else None


class _Operation(Direct):
    is_users = True


_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    if isinstance(function, Interpreted) and function.is_users:
        return function(*args, **kwargs)
    if isinstance(function, Interpreted) or id(function) in _AWARE:
        is_compilable = hasattr(function, "__wrapped__") and not isinstance(function, type)
        if is_compilable and not trace.needs_native and _has_object([*args, *kwargs.values()]):
            return trace.python.call(function, args, kwargs, "its arguments are Python's objects")
        if trace.circuits and not is_compilable:
            args, kwargs = conversions.for_gate(args, kwargs)
        with trace.boundary(getattr(function, "applies_gates", False)):
            return function(*args, **kwargs)
    if isinstance(function, Object):
        return trace.python.call(function, args, kwargs)
    if isinstance(function, BoundMethod):
        return trace.python.call_method(function.owner, function.name, args, kwargs)
    if isinstance(function, Choice) and not special_method(function, "__call__"):
        branch = each_object if shared_class(function) else each_kind
        return branch(function, lambda each: call(each, args, kwargs))
    if isinstance(function, MethodType):
        inner, owner = function.__func__, function.__self__
        if (
            isinstance(inner, Interpreted | Inlined)
            or is_user_function(inner)
            or id(inner) in _AWARE
        ):
            return call(inner, (owner, *args), kwargs)
        if isinstance(owner, RunTime) and not is_own(inner):
            return call(get_attribute(owner, inner.__name__), args, kwargs)
    if isinstance(function, Inlined):
        inner = function.__wrapped__
        plain = isinstance(inner, FunctionType | Interpreted)
        return call(inner if plain else held_by(function, "__wrapped__"), args, kwargs)
    if not is_user_function(function) and (guest := guest_of(function)):
        if trace.circuits:
            args, kwargs = conversions.for_gate(args, kwargs)
        args, kwargs = list(map(promoted, args)), {k: promoted(v) for k, v in kwargs.items()}
        with trace.boundary(is_circuit=True, is_plugin=True):
            return _with_choices_made(partial(guest.call, function), args, kwargs)
    if isinstance(function, FunctionType) and "dispatch" in vars(function) and args:
        if isinstance(args[0], Object):  # It is a `singledispatch`.
            return trace.python.call(function, args, kwargs)
        return resolved(
            args[:1], lambda first: call(_registered(function, *first), [*first, *args[1:]], kwargs)
        )
    if isinstance(function, partial):
        inner, first, named = (get_attribute(function, n) for n in ("func", "args", "keywords"))
        return call(inner, (*first, *args), named | kwargs)
    if isinstance(function, BuiltinMethodType) and isinstance(function.__self__, np.ufunc):
        if not is_numerical(function.__self__):
            return trace.python.call(function, args, kwargs)
        function, args = getattr(np.ufunc, function.__name__), (function.__self__, *args)
    if (
        inspect.ismethoddescriptor(function)
        and getattr(function, "__objclass__", None) is np.ndarray
        and args
    ):
        return call(get_attribute(args[0], function.__name__), args[1:], kwargs)
    if is_user_function(function):
        if function.__code__.co_flags & _SUSPENDS:
            return trace.python.call(function, args, kwargs, "it is a generator")
        return trace.interpret(function, args, kwargs)
    if isinstance(function, type) and is_user_class(function):
        return _construct(function, args, kwargs)
    if isinstance(function, type) and issubclass(function, BaseException):
        return born(function(*args, **kwargs))
    if method := special_method(function, "__call__"):
        return call(method, args, kwargs)
    if not callable(function):
        raise TypeError(
            f"'{getattr(function, 'python_type', type(function)).__name__}' object is not callable"
        )
    if (result := _call_on_attributes(function, args, kwargs)) is not UNBOUND:
        return result
    return _call_untraced(function, args, kwargs)


def _registered(function: FunctionType, value: Any) -> Any:
    """What a `singledispatch` function has for the value. Later registrations may change that."""
    outside, kind = current().outside, getattr(value, "python_type", type(value))
    source = outside.source_of(function, function.__name__)
    name = f"{source.name}.dispatch({kind.__name__})"
    return outside.admit(outside.fetch(Action.CALL, source, lambda f: f.dispatch(kind), name))


def _has_object(values: list[Any]) -> bool:
    return any(isinstance(part, Object) for part in parts_of(values))


def _call_on_attributes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The standard functions that only read or write members. `UNBOUND` for any other."""
    if isinstance(function, MethodWrapperType) and function.__objclass__ is object:
        function, args = getattr(object, function.__name__), (function.__self__, *args)
    if not args or not (is_user_class(class_of(args[0])) or type(function) is operator.attrgetter):
        return UNBOUND
    if function is object.__init__ and len(args) == 1:
        return None
    if function is object.__setattr__ and not isinstance(args[0], Choice):
        return _assign_plainly(*args)
    if function is dataclasses.replace and tree.is_record(kind := class_of(args[0])):
        fields = kind.__dataclass_fields__.values()  # type: ignore[attr-defined]
        if all(field.init and field in dataclasses.fields(kind) for field in fields):
            kept = {f.name: get_attribute(args[0], f.name) for f in fields if f.name not in kwargs}
            return call(kind, (), kept | kwargs)
    if type(function) is operator.attrgetter:
        paths: Any = function.__reduce__()[1]
        found = [functools.reduce(get_attribute, path.split("."), args[0]) for path in paths]
        return found[0] if len(found) == 1 else tuple(found)
    return UNBOUND


_TAKE_OBJECTS = (sum, min, max, any, all, isinstance, type, len, bool, str, repr, format, super)
"""Their native forms take any object that is in a container, or that comes from outside."""


def _call_untraced(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, owner = current(), getattr(function, "__self__", None)
    if is_numpys(function):
        args = [with_arrays(function, value) for value in args]
        kwargs = {name: with_arrays(function, value) for name, value in kwargs.items()}
    values = [*args, *kwargs.values()]
    known = not is_opaque(function) and isinstance(function, Hashable) and function in FUNCTIONS
    if known or isinstance(owner, RunTime | BaseException | str):
        if function is not range and _takes_python(function, values):
            return trace.python.call(function, args, kwargs)
        if isinstance(owner, Shareable) and not _accepts(function, args, kwargs):
            return trace.python.call(function, args, kwargs)
        if isinstance(owner, RunTime | BaseException):
            return function(*args, **kwargs)
    may_be_absent = (function is hasattr and bool(args)) or (function is getattr and len(args) > 2)
    if may_be_absent and isinstance(args[0], Choice):
        return each_object(args[0], lambda each: call(function, [each, *args[1:]], kwargs))
    if known and function in ALWAYS:
        count, result = trace.python.count, dispatch(function, *args, **kwargs)
        if may_be_absent and trace.python.count != count:
            trace.refuse("only Python can tell whether it has this attribute")
        return result
    if not isinstance(owner, list | dict) and any(isinstance(value, Choice) for value in values):
        return _with_choices_made(partial(call, function), args, kwargs)
    if isinstance(owner, str) and function.__name__ == "join":
        args = values = [list(each) if isinstance(each, Iterator) else each for each in args]
    if holds_tracer(values):
        if known or (is_numerical(function) and not holds_opaque(values)):
            return dispatch(function, *args, **kwargs)
        if isinstance(owner, str) and function.__name__ in ("format", "join"):
            return Text(function, *args, **kwargs)
    is_cache = trace.needs_native and is_outside(function) and hasattr(function, "cache_info")
    if is_cache and not kwargs and all(map(is_constant, args)):
        return _cached(function, tuple(args))
    purity = purity_of(function, owns=id(owner) in trace.births)
    is_ours = is_own(function.__func__ if isinstance(function, MethodType) else function)
    if purity is None and not is_ours:
        return call_library(function, args, kwargs)
    if purity in (Purity.ITERATES, Purity.COMPARES) and not kwargs.keys() - {"key", "strict"}:
        args = [_iterable(function, value) for value in args]
    if args and any(function is each for each in CALLS_FIRST):
        args = [for_library(args[0]), *args[1:]]
    if "key" in kwargs and purity:
        kwargs = kwargs | {"key": for_library(kwargs["key"], compares=True)}
    takes_any = purity in (Purity.HOLDS, Purity.ITERATES) or is_ours
    given = [v for v in (*args, *kwargs.values()) if not isinstance(v, Callback | type)]
    if not takes_any and not isinstance(owner, list | dict) and any(map(callable, given)):
        return trace.python.call(function, args, kwargs)
    if is_ours:
        args, kwargs = list(map(_traced, args)), {k: _traced(v) for k, v in kwargs.items()}
    return call_library(
        function, list(map(spelled, args)), {k: spelled(v) for k, v in kwargs.items()}
    )


def _accepts(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _traced(value: Any) -> Any:
    """qiln's own code may call a function of the user's that it is given."""
    inner = value.__func__ if isinstance(value, MethodType) else value
    return for_library(value) if is_user_function(inner) else value


def _takes_python(function: Any, values: Sequence[Any]) -> bool:
    """Whether a function with a native form has been given something that only Python can use."""
    options = [p for v in values for p in (v.items if isinstance(v, Choice) else [v])]
    if any(function is each for each in (getattr, setattr, hasattr)):
        return isinstance(values[1], Object) or (function is hasattr and is_opaque(values[0]))
    if any(function is each for each in (int, float, complex)) and values:
        return isinstance(values[0], Text) or holds_opaque(values)
    if any(function is each for each in (*_TAKE_OBJECTS, list, sorted)):
        return any(isinstance(option, Object) for option in options)
    is_lists = getattr(getattr(function, "__self__", None), "python_type", None) is list
    return not is_lists and not is_own(function) and holds_opaque(values)


def _iterable(function: Any, value: Any) -> Any:
    """A library would run the `__iter__` of the user's object unseen."""
    iterates = function is sorted or getattr(function, "__module__", "") == "itertools"
    iterates |= any(function is f for f in (list, tuple, set, zip, enumerate, map, filter, iter))
    is_traced = iterates and is_user_class(type(value)) and not needs_python(value, "__iter__")
    method = special_method(value, "__iter__") if is_traced else None
    return call(method, [], {}) if method else value


def _cached(function: Any, args: tuple[Any, ...]) -> Any:
    """What a cache gives does not depend on when it is asked, so that can be as the call starts."""
    outside = current().outside
    name = f"{function.__name__}{args}"
    value, source = function(*args), outside.sources[id(function)]
    return outside.admit(Source(value, outside.step(Action.CALL, source, lambda f: f(*args)), name))


def _with_choices_made(
    action: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    count = len(args)
    return resolved(
        [*args, *kwargs.values()],
        lambda values: action(values[:count], dict(zip(kwargs, values[count:], strict=True))),
    )


def with_arrays(function: Callable[..., Any], value: Any) -> Any:
    """An argument of a NumPy function, with an array for each object that NumPy would convert."""
    trace, kind = current(), type(value)
    if kind is list or kind is tuple:
        parts = [with_arrays(function, part) for part in value]
        return value if all(map(operator.is_, parts, value)) else kind(parts)
    if not offers_array(kind) or not (is_outside(value) or is_user_class(kind)):
        return value
    if not is_converted_by(function, kind):
        trace.refuse(f"NumPy leaves {function.__name__} to the {kind.__name__} that it is given")
    if method := special_method(value, "__array__"):
        return call(method, [], {})
    return trace.outside.array_of(value) if is_outside(value) else value


def for_library(value: Any, compares: bool = False) -> Any:
    """A pure function calls this one, as `sorted` calls its key, and perhaps `compares` results."""
    return value if value is None or isinstance(value, Callback) else Callback(value, compares)


class Callback(Interpreted):
    is_users = True

    def __init__(self, function: Any, compares: bool) -> None:
        self.function, self.compares = function, compares

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = call(self.function, adopt(args), adopt(kwargs))
        if self.compares and not is_known(result):
            current().refuse("this compares objects that only Python can")
        return result


def _own_new(kind: type) -> Any:
    return None if _is_generated(kind.__new__) else kind.__new__


def _construct(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    if issubclass(kind, BaseException):
        error = born(kind.__new__(kind, *args))
        call(get_attribute(error, "__init__"), args, kwargs)
        return error
    if tree.is_named_tuple(kind) and not is_user_function(_own_new(kind)):
        return kind(*args, **kwargs)
    if issubclass(kind, enum.Enum) and is_known(args) and len(args) == 1:
        return trace.outside.admit(
            trace.outside.source_of(kind(*map(spelled, args)), kind.__name__)
        )
    is_plain = kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__
    if not is_plain or hasattr(kind, "__del__") or inspect.isabstract(kind):
        return trace.python.call(kind, args, kwargs, "it has its own way to make instances")
    instance: Any = born(object.__new__(kind))
    if needs_python(instance, "__init__"):
        return trace.python.call(kind, args, kwargs, "a library initialises it")
    if method := special_method(instance, "__init__"):
        call(method, args, kwargs)
    elif dataclasses.is_dataclass(kind):
        given = inspect.signature(kind).bind(*args, **kwargs).arguments
        for field in dataclasses.fields(kind):
            if field.name in given:
                object.__setattr__(instance, field.name, given.pop(field.name))
            elif field.default_factory is not dataclasses.MISSING:
                object.__setattr__(instance, field.name, call(field.default_factory, (), {}))
            elif field.default is not dataclasses.MISSING:
                object.__setattr__(instance, field.name, _default(kind, field))
        if method := special_method(instance, "__post_init__"):
            parameters = inspect.signature(kind).parameters.values()
            fields = {field.name for field in dataclasses.fields(kind)}
            call(
                method,
                [given.get(p.name, p.default) for p in parameters if p.name not in fields],
                {},
            )
    else:
        instance.__init__(*args, **kwargs)
    return instance


def _default(kind: type, field: dataclasses.Field[Any]) -> Any:
    """All instances share it, so it comes from outside."""
    if is_constant(field.default):
        return field.default
    outside = current().outside
    step = outside.step(Action.CONSTANT, None, field.default)
    return outside.admit(Source(field.default, step, f"{kind.__name__}.{field.name}"))


def _bound(member: Any, instance: Any, kind: type) -> Any:
    """What a class's member gives when it is read through an instance, or through None."""
    if isinstance(member, property) and instance is not None:
        return call(member.fget, [instance], {})
    if isinstance(member, staticmethod | classmethod):
        function = member.__func__
        return MethodType(function, kind) if isinstance(member, classmethod) else function
    if isinstance(member, RunTime) or not hasattr(type(member), "__get__"):
        return member
    if is_user_class(type(member)) or not (callable(member) or isinstance(instance, tuple | None)):
        current().refuse(f"a {type(member).__name__} has no native form")
    return member.__get__(instance, kind)


def _own_attribute(value: Any, name: str) -> Place:
    trace = current()
    if is_outside(value):
        return trace.outside.attribute(value, name)

    def get() -> Any:
        if isinstance(getattr(type(value), name, None), MemberDescriptorType):
            return getattr(value, name, UNBOUND)
        return getattr(value, "__dict__", {}).get(name, UNBOUND)

    def put(new: Any) -> None:
        if new is UNBOUND:
            object.__delattr__(value, name)
        else:
            object.__setattr__(value, name, new)

    birth = trace.births.get(id(value), (value, trace.root))[1]
    return Member((id(value), name), f"{type(value).__name__}.{name}", birth, get, put)


def get_attribute(value: Any, name: str) -> Any:
    outside, kind = current().outside, type(value)
    found: Any = UNBOUND
    if isinstance(value, Tracer):
        if (guest := current().guest) and not hasattr(value.python_type, name):
            return guest.get_attribute(value, name)
        return value.python_type if name == "__class__" else value.__getattr__(name)
    if isinstance(value, Object):
        return _attribute_in_python(value, name)
    if isinstance(value, Text) and callable(getattr(str, name, None)) and not is_key_known(value):
        return BoundMethod(value, name)
    if isinstance(value, ModuleType):
        hasattr(value, name)  # A module may add a name when it is first asked for.
        found = outside.global_name(vars(value), name, {}).get()
        return adopt(getattr(value, name)) if found is UNBOUND else found
    if isinstance(value, Choice):
        return _attribute_of_choice(value, name)
    if isinstance(value, Super):
        instance = None if isinstance(value.instance, type) else value.instance
        order = (value.instance if instance is None else class_of(instance)).__mro__
        found = outside.class_attribute(order[order.index(value.start) + 1 :], name)
        if found is UNBOUND:
            raise AttributeError(f"'super' object has no attribute '{name}'")
        return _bound(found, instance, order[0])
    if guest := guest_of(value):
        return guest.get_attribute(value, name)
    if isinstance(value, type):
        if is_user_class(value) and not name.startswith("__"):
            found = outside.class_attribute(value.__mro__, name)
        if issubclass(value, enum.Enum) and name in value.__members__:
            return outside.admit(outside.source_of(value[name], f"{value.__name__}.{name}"))
        if (
            found is UNBOUND
            and not is_code(found := getattr(value, name))
            and not is_constant(found)
        ):
            return outside.attribute(value, name).get()
        return _bound(found, None, value) if is_user_class(value) else found
    if is_opaque(value):
        return _attribute_of_library(value, name)
    if is_passive(value):
        return part_of(value, adopt(getattr(value, name)))
    if isinstance(value, enum.Enum):
        outside.source_of(value, f"{kind.__name__}.{value._name_}")  # However it was looked up.
        if name in ("name", "value"):
            return outside.attribute(value, f"_{name}_").get()
    if not is_user_class(kind):
        if is_outside(value) and not callable(getattr(kind, name, None)):
            found = outside.attribute(value, name).get()
        return adopt(getattr(value, name)) if found is UNBOUND else found

    if name == "__class__":
        return kind
    member = outside.class_attribute(kind.__mro__, name)
    is_hidden = _has_foreign_setter(kind) or _is_foreign_descriptor(member, value)
    if is_hidden or special_method(value, "__getattribute__"):
        return _attribute_in_python(value, name)
    if isinstance(member, MemberDescriptorType) or not inspect.isdatadescriptor(member):
        found = _instance_attribute(value, name, member)
    if found is not UNBOUND:
        return found
    if member is not UNBOUND and not isinstance(member, MemberDescriptorType):
        return _bound(member, value, kind)
    if method := special_method(value, "__getattr__"):
        return call(method, [name], {})
    if needs_python(value, "__getattr__"):
        return _attribute_in_python(value, name)
    raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")


def _is_foreign_descriptor(member: Any, instance: Any) -> bool:
    """Whether reading it runs code that is not traced, as a `cached_property` does at first."""
    if not hasattr(type(member), "__get__") or isinstance(member, RunTime) or callable(member):
        return False
    plain = (property, staticmethod, classmethod, MemberDescriptorType)
    if isinstance(member, plain) or isinstance(instance, tuple):
        return False
    return getattr(member, "attrname", None) not in getattr(instance, "__dict__", ())


def _attribute_in_python(value: Any, name: str) -> Any:
    python = current().python
    python.reach.name(name)
    if name == "__dict__" and not isinstance(value, Object):
        python.reach.give(value)
    return python.operate(f"the attribute {name}", getattr, [value, name])


def _inherits(kind: type, name: str) -> bool:
    """Whether the class has the usual form of this special method."""
    return any(getattr(kind, name) is getattr(base, name) for base in (object, SimpleNamespace))


def _is_stored(value: Any, name: str) -> bool:
    """Whether an attribute of a library's object is plain data, which no code computes."""
    kind, member = type(value), inspect.getattr_static(type(value), name, UNBOUND)
    is_plain = _inherits(kind, "__getattribute__")
    return is_plain and hasattr(value, "__dict__") and not hasattr(type(member), "__get__")


def _attribute_of_library(value: Any, name: str) -> Any:
    trace, outside = current(), current().outside
    if is_scipy_distribution(value) and is_numerical(method := getattr(value, name, None)):
        if is_outside(value):
            outside.pin(value)
        return method
    is_data = _is_stored(value, name) and (
        name in vars(value) or (id(value), name) in outside.written
    )
    # A derivative or a circuit needs the type, so there a property is read as the call starts.
    is_data |= trace.needs_native and not callable(getattr(type(value), name, None))
    found = outside.attribute(value, name).get() if is_data else UNBOUND
    return _attribute_in_python(value, name) if found is UNBOUND else found


def get_method(value: Any, name: str) -> Any:
    """An attribute that is about to be called. One of Python's is looked up by the call."""
    if isinstance(value, Object):
        return BoundMethod(value, name)
    if isinstance(value, Array) and name in ("resize", "setflags"):
        current().give_up(f"ndarray.{name} changes more than an array's elements")
    if not isinstance(value, RunTime | ModuleType | type) and needs_python(value, name):
        member = inspect.getattr_static(value, name, None)
        is_method = inspect.isroutine(member) and name not in getattr(value, "__dict__", ())
        is_method &= not isinstance(member, staticmethod | classmethod) or is_opaque(value)
        if is_method and not (is_scipy_distribution(value) and is_numerical(getattr(value, name))):
            return BoundMethod(value, name)
    return get_attribute(value, name)


def _attribute_of_choice(choice: Choice, name: str) -> Any:
    if (kind := shared_class(choice)) is None:
        return each_kind(choice, lambda each: get_attribute(each, name))
    member = current().outside.class_attribute(kind.__mro__, name)
    items = [item for item in choice.items if item is not DEAD]
    if isinstance(member, property) or (
        isinstance(member, FunctionType | Inlined)
        and all(_instance_attribute(item, name, member) is UNBOUND for item in items)
    ):
        return _bound(member, choice, kind)
    if (array := packed_attribute(choice.index, choice.items, name)) is not None:
        return array
    if member is UNBOUND and any(_instance_attribute(i, name, member) is UNBOUND for i in items):
        return each_object(choice, lambda each: get_attribute(each, name))
    return select(choice.index, [i if i is DEAD else get_attribute(i, name) for i in choice.items])


def _instance_attribute(value: Any, name: str, member: Any) -> Any:
    outside = current().outside
    held = isinstance(member, MemberDescriptorType) or name in getattr(value, "__dict__", ())
    if held or not is_outside(value) or (id(value), name) in outside.written:
        return _own_attribute(value, name).get()
    if not callable(member) and not name.startswith("__") and outside.is_volatile(value, name):
        return _attribute_in_python(value, name)
    outside.guard_absent(value, name)
    return UNBOUND


def set_attribute(value: Any, name: str, new: Any) -> None:
    trace, kind = current(), type(value)
    if isinstance(value, enum.Enum):
        trace.outside.source_of(value, f"{kind.__name__}.{value._name_}")
    if isinstance(value, ModuleType):
        trace.outside.global_name(vars(value), name, {}).assign(new)
    elif isinstance(value, Choice):
        each_object(value, lambda each: set_attribute(each, name, new))
    elif isinstance(value, Object | type) or _is_set_in_python(value, name):
        python = trace.python
        python.reach.variables.add((id(value), name))
        python.operate(f"setting .{name}", setattr, [value, name, new], result=None)
    elif isinstance(value, Array) and name in ("real", "imag") and value.dtype.kind == "c":
        getattr(value, name)[...] = new
    elif isinstance(value, RunTime):
        trace.give_up(f"setting .{name} on an array or a number has no native form")
    elif guest := guest_of(value):
        guest.set_attribute(value, name, new)
    elif method := special_method(value, "__setattr__"):
        call(method, [name, new], {})
    elif isinstance(member := trace.outside.class_attribute(kind.__mro__, name), property):
        if member.fset is None:
            raise AttributeError(f"property '{name}' of '{kind.__name__}' object has no setter")
        call(member.fset, [value, new], {})
    else:
        frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
        if frozen or not (hasattr(value, "__dict__") or isinstance(member, MemberDescriptorType)):
            raise AttributeError(f"cannot assign to '{name}' of a '{kind.__name__}' object")
        _assign_plainly(value, name, new)


def _assign_plainly(value: Any, name: str, new: Any) -> None:
    if not is_outside(value):
        trace = current()
        birth_for_writing(value)
        trace.python.lifetimes.hold(trace, trace.root, (id(value), name), new)
    _own_attribute(value, name).assign(new)


def _is_set_in_python(value: Any, name: str) -> bool:
    kind = type(value)
    if is_passive(value):
        return True
    if is_opaque(value):
        is_plain = _inherits(kind, "__setattr__")
        return not (is_plain and _is_stored(value, name))
    if not is_user_class(kind) or guest_of(value) or special_method(value, "__setattr__"):
        return False
    member = current().outside.class_attribute(kind.__mro__, name)
    is_plain = isinstance(member, property | MemberDescriptorType | RunTime)
    has_setter = hasattr(type(member), "__set__") and not is_plain
    return has_setter or _has_foreign_setter(kind)


def _has_foreign_setter(kind: type) -> bool:
    """Whether a library decides where attributes are kept, as `threading.local` does."""
    setter = next(vars(base)["__setattr__"] for base in kind.__mro__ if "__setattr__" in vars(base))
    is_usual = any(setter is base.__setattr__ for base in (object, SimpleNamespace, BaseException))
    return not (is_usual or _is_traced(setter) or _is_generated(setter))
