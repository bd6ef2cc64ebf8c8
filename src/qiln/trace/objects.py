"""Python's calls and attributes.

The user's own functions are interpreted, so that all they read is guarded and all they write is
journalled. Library functions simply run, under watch for effects that would wrongly happen once.
"""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, cast

import numpy as np

from qiln.ir import tree
from qiln.trace.array_likes import is_converted_by, is_numpys, offers_array
from qiln.trace.choices import each_kind, each_object, resolved, select, shared_class
from qiln.trace.context import current
from qiln.trace.foreign import (
    adopt,
    birth_for_writing,
    call_library,
    is_user_class,
    is_user_function,
)
from qiln.trace.guests import guest_of
from qiln.trace.packing import packed_attribute
from qiln.trace.places import DEAD, UNBOUND, Choice, Member, Place, born
from qiln.trace.recipes import Text, spelled
from qiln.trace.tracers import ALWAYS, FUNCTIONS, Function, RunTime, Tracer, dispatch, holds_tracer


class Inlined:
    """A wrapper that is traced as its `__wrapped__` function."""

    __slots__ = ()
    __wrapped__: Callable[..., Any]


class Interpreted:
    """A callable that runs in the interpreter, whoever calls it."""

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


def special_method(value: Any, name: str) -> Any:
    """The method of that name, bound, if one of the user's classes defines it."""
    if not is_user_class(class_of(value)):
        return None
    method = current().outside.class_attribute(class_of(value).__mro__, name)
    if (
        isinstance(method, Inlined)
        or id(method) in _AWARE
        or (is_user_function(method) and not _is_generated(method))
    ):
        return MethodType(cast(Any, method), value)
    return None


def _is_generated(method: FunctionType) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote it."""
    code = inspect.unwrap(method).__code__
    return "__create_fn__" in code.co_qualname or method.__module__.startswith("namedtuple_")


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    if isinstance(function, Interpreted) or id(function) in _AWARE:
        return function(*args, **kwargs)
    if isinstance(function, Choice) and not special_method(function, "__call__"):
        branch = each_object if shared_class(function) else each_kind
        return branch(function, lambda each: call(each, args, kwargs))
    if isinstance(function, MethodType) and (
        isinstance(function.__func__, Interpreted | Inlined)
        or is_user_function(function.__func__)
        or id(function.__func__) in _AWARE
    ):
        return call(function.__func__, (function.__self__, *args), kwargs)
    if isinstance(function, Inlined):
        inner = function.__wrapped__
        plain = isinstance(inner, FunctionType | Interpreted)
        return call(inner if plain else held_by(function, "__wrapped__"), args, kwargs)
    if not is_user_function(function) and (guest := guest_of(function)):
        return _with_choices_made(partial(guest.call, function), args, kwargs)
    if isinstance(function, FunctionType) and "dispatch" in vars(function) and args:
        kind = getattr(args[0], "python_type", type(args[0]))  # It is a `singledispatch`.
        return call(vars(function)["dispatch"](kind), args, kwargs)
    if isinstance(function, partial):
        inner, first, named = (get_attribute(function, n) for n in ("func", "args", "keywords"))
        return call(inner, (*first, *args), named | kwargs)
    if isinstance(function, BuiltinMethodType) and isinstance(function.__self__, np.ufunc):
        function, args = getattr(np.ufunc, function.__name__), (function.__self__, *args)
    if getattr(function, "__objclass__", None) is np.ndarray and args:
        return call(get_attribute(args[0], function.__name__), args[1:], kwargs)
    if is_user_function(function):
        return trace.interpret(function, args, kwargs)
    if (
        isinstance(function, type)
        and issubclass(function, BaseException)
        and not is_user_class(function)
    ):
        return function(*args, **kwargs)
    if isinstance(function, type) and is_user_class(function):
        return _construct(function, args, kwargs)
    _refuse_if_it_hides_users_code(function)
    if method := special_method(function, "__call__"):
        return call(method, args, kwargs)
    if not callable(function):
        raise TypeError(
            f"'{getattr(function, 'python_type', type(function)).__name__}' object is not callable"
        )
    owner = getattr(function, "__self__", None)
    if isinstance(owner, RunTime | BaseException):
        return function(*args, **kwargs)
    if is_numpys(function):
        args = [with_arrays(function, value) for value in args]
        kwargs = {name: with_arrays(function, value) for name, value in kwargs.items()}
    known = isinstance(function, Hashable) and function in FUNCTIONS
    if known and function in ALWAYS:
        return dispatch(function, *args, **kwargs)
    values = [*args, *kwargs.values()]
    if not isinstance(owner, list | dict) and any(isinstance(value, Choice) for value in values):
        return _with_choices_made(partial(call, function), args, kwargs)
    if isinstance(owner, str) and function.__name__ == "join":
        args = values = [list(each) if isinstance(each, Iterator) else each for each in args]
    if holds_tracer(values):
        if known or is_numerical(function):
            return dispatch(function, *args, **kwargs)
        if isinstance(owner, str) and function.__name__ in ("format", "join"):
            return Text(function, *args, **kwargs)
    args = [for_library(value) for value in args]
    return call_library(function, args, {k: for_library(v) for k, v in kwargs.items()})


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
        name = trace.outside.sources[id(value)].name if is_outside(value) else "this"
        trace.refuse(
            f"{name} is a {kind.__name__}, to which NumPy would leave {function.__name__}. "
            "Use np.asarray of it"
        )
    if method := special_method(value, "__array__"):
        return call(method, [], {})
    return trace.outside.array_of(value) if is_outside(value) else value


def _refuse_if_it_hides_users_code(function: Any) -> None:
    """A library would run it unguarded. A cache is let through, since it freezes results anyway."""
    if isinstance(function, type | RunTime) or is_user_class(type(function)):
        return
    hidden = [part for part in getattr(function, "__dict__", {}).values() if is_user_function(part)]
    if hidden and not hasattr(function, "cache_info"):
        current().refuse(
            f"{hidden[0].__name__} is wrapped by a library, which cannot be compiled. "
            "Call the function itself, in a loop if need be"
        )


def is_numerical(function: Any) -> bool:
    """Whether it is a function of numbers alone, which Python can be asked to call at run time."""
    module = getattr(function, "__module__", None) or ""
    named = hasattr(function, "__name__") and not isinstance(function, type)
    return isinstance(function, np.ufunc) or (
        named and f"{module}.".startswith(("numpy.", "math.", "cmath."))
    )


def for_library(value: Any) -> Any:
    """A library may call the user's function, as `sorted` calls its key."""
    inner = value.__func__ if isinstance(value, MethodType) else value
    return Callback(value) if is_user_function(inner) else spelled(value)


class Callback(Interpreted):
    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self.function, adopt(args), adopt(kwargs))


def _construct(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    if issubclass(kind, BaseException):
        error = born(kind.__new__(kind, *args))
        call(get_attribute(error, "__init__"), args, kwargs)
        return error
    if tree.is_named_tuple(kind) or hasattr(kind, "_member_map_"):
        return call_library(kind, args, kwargs)
    if kind.__new__ is not object.__new__ or type(kind).__call__ is not type.__call__:
        trace.refuse(f"{kind.__name__} has its own way to make instances. Make this one outside")
    instance: Any = born(object.__new__(kind))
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
                object.__setattr__(instance, field.name, adopt(field.default))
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


def _bound(member: Any, instance: Any, kind: type) -> Any:
    """What a class's member gives when it is read through an instance, or through None."""
    if isinstance(member, property) and instance is not None:
        return call(member.fget, [instance], {})
    if isinstance(member, staticmethod | classmethod):
        function = member.__func__
        return MethodType(function, kind) if isinstance(member, classmethod) else function
    if isinstance(member, Tracer) or not hasattr(type(member), "__get__"):
        return member
    if is_user_class(type(member)) or not (callable(member) or isinstance(instance, tuple | None)):
        current().refuse(f"a {type(member).__name__} cannot be compiled. Use a plain property")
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
        return getattr(value, name) if found is UNBOUND else _bound(found, None, value)
    if not is_user_class(kind):
        if is_outside(value) and not callable(getattr(kind, name, None)):
            found = outside.attribute(value, name).get()
        return adopt(getattr(value, name)) if found is UNBOUND else found

    if name == "__class__":
        return kind
    if special_method(value, "__getattribute__"):
        current().refuse(f"{kind.__name__} defines __getattribute__, which cannot be compiled")
    member = outside.class_attribute(kind.__mro__, name)
    if isinstance(member, MemberDescriptorType) or not inspect.isdatadescriptor(member):
        found = _instance_attribute(value, name, member)
    if found is not UNBOUND:
        return found
    if member is not UNBOUND and not isinstance(member, MemberDescriptorType):
        return _bound(member, value, kind)
    if method := special_method(value, "__getattr__"):
        return call(method, [name], {})
    raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")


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
    outside.guard_absent(value, name)
    return UNBOUND


def set_attribute(value: Any, name: str, new: Any) -> None:
    trace, kind = current(), type(value)
    if isinstance(value, ModuleType):
        trace.outside.global_name(vars(value), name, {}).assign(new)
    elif isinstance(value, Choice):
        each_object(value, lambda each: set_attribute(each, name, new))
    elif isinstance(value, RunTime | type):
        trace.refuse(f"setting .{name} on an array, a number or a class cannot be compiled")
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
        if not is_outside(value):
            birth_for_writing(value)
        _own_attribute(value, name).assign(new)
