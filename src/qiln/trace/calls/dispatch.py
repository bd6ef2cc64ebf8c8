"""Calls of functions and classes.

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
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from qiln.ir import Action, signature_of, tree
from qiln.trace.calls.attributes import assign_plainly, get_attribute
from qiln.trace.calls.foreign import adopt, call_library
from qiln.trace.calls.protocols import (
    AWARE,
    Inlined,
    Interpreted,
    class_of,
    held_by,
    is_generated_method,
    is_outside,
    needs_python,
    special_method,
)
from qiln.trace.control import (
    each_kind,
    each_object,
    keep_item_types,
    promoted,
    resolved,
    shared_class,
)
from qiln.trace.core import (
    ALWAYS,
    CALLS_FIRST,
    FUNCTIONS,
    PLACEHOLDER,
    Purity,
    RunTime,
    Source,
    current,
    dispatch,
    holds_tracer,
    is_constant,
    is_converted_by,
    is_numerical,
    is_numpys,
    is_own,
    is_user_class,
    is_user_function,
    offers_array,
    purity_of,
)
from qiln.trace.outside import Outside
from qiln.trace.values import (
    UNBOUND,
    BoundMethod,
    Choice,
    Object,
    Objects,
    Python,
    Shareable,
    Text,
    born,
    conversions,
    holds_opaque,
    is_known,
    is_opaque,
    parts_of,
    plugin_for,
    spelled,
)

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    if isinstance(function, Interpreted) and function.is_users:
        return function(*args, **kwargs)
    if isinstance(function, Interpreted) or id(function) in AWARE:
        _spell_out_tables(args, kwargs)
        is_compilable = hasattr(function, "__wrapped__") and not isinstance(function, type)
        may_wait = (
            is_compilable
            and not trace.needs_native
            and function is not trace[Outside].transformation
        )
        if may_wait and _has_object([*args, *kwargs.values()]):
            return trace[Python].call(function, args, kwargs, "its arguments are Python's objects")
        if trace.fallback.circuits and not is_compilable:
            args, kwargs = conversions.for_gate(args, kwargs)
        keep_item_types()
        with trace.fallback.boundary(getattr(function, "applies_gates", False)):
            return function(*args, **kwargs)
    if isinstance(function, Object):
        return trace[Python].call(function, args, kwargs)
    if isinstance(function, BoundMethod):
        return trace[Python].call_method(function.owner, function.name, args, kwargs)
    if isinstance(function, Choice) and not special_method(function, "__call__"):
        branch = each_object if shared_class(function) else each_kind
        return branch(function, lambda each: call(each, args, kwargs))
    if isinstance(function, MethodType):
        inner, owner = function.__func__, function.__self__
        if (
            isinstance(inner, Interpreted | Inlined)
            or is_user_function(inner)
            or id(inner) in AWARE
        ):
            return call(inner, (owner, *args), kwargs)
        if isinstance(owner, RunTime) and not is_own(inner):
            return call(get_attribute(owner, inner.__name__), args, kwargs)
    if isinstance(function, Inlined):
        inner = function.__wrapped__
        plain = isinstance(inner, FunctionType | Interpreted)
        return call(inner if plain else held_by(function, "__wrapped__"), args, kwargs)
    if not is_user_function(function) and (plugin := plugin_for(function)):
        _spell_out_tables(args, kwargs)
        if trace.fallback.circuits:
            args, kwargs = conversions.for_gate(args, kwargs)
        keep_item_types()
        args, kwargs = list(map(promoted, args)), {k: promoted(v) for k, v in kwargs.items()}
        with trace.fallback.boundary(is_circuit=True, is_plugin=True):
            return _with_choices_made(partial(plugin.call, function), args, kwargs)
    if isinstance(function, FunctionType) and "dispatch" in vars(function) and args:
        if isinstance(args[0], Object):  # It is a `singledispatch`.
            return trace[Python].call(function, args, kwargs)
        return resolved(
            args[:1], lambda first: call(_registered(function, *first), [*first, *args[1:]], kwargs)
        )
    if isinstance(function, partial):
        inner, first, named = (get_attribute(function, n) for n in ("func", "args", "keywords"))
        return call(inner, _filled(first, args), named | kwargs)
    if isinstance(function, BuiltinMethodType) and isinstance(function.__self__, np.ufunc):
        if not is_numerical(function.__self__):
            return trace[Python].call(function, args, kwargs)
        function, args = getattr(np.ufunc, function.__name__), (function.__self__, *args)
    if (
        isinstance(function, MethodDescriptorType | WrapperDescriptorType)
        and getattr(function, "__objclass__", None) is np.ndarray
        and args
    ):
        return call(get_attribute(args[0], function.__name__), args[1:], kwargs)
    if is_user_function(function):
        if function.__code__.co_flags & _SUSPENDS:
            return trace[Python].call(function, args, kwargs, "it is a generator")
        return trace.upcalls.interpret(function, args, kwargs)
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


def _spell_out_tables(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Transformations and circuits take a list as a tree, with a leaf for each item."""
    tables = current()[Outside].tables
    for part in parts_of([*args, *kwargs.values()]) if tables else ():
        if id(part) in tables:
            part.give_up("a transformation")


def _filled(first: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
    """The positional arguments of a `partial`. A call's own go to its placeholders first."""
    if (count := sum(each is PLACEHOLDER for each in first)) > len(args):
        raise TypeError(
            f"missing positional arguments in 'partial' call; expected at least {count}, "
            f"got {len(args)}"
        )
    rest = iter(args)
    return *(next(rest) if each is PLACEHOLDER else each for each in first), *rest


def _registered(function: FunctionType, value: Any) -> Any:
    """What a `singledispatch` function has for the value. Later registrations may change that."""
    outside, kind = current()[Outside], getattr(value, "python_type", type(value))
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
        return assign_plainly(*args)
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
            return trace[Python].call(function, args, kwargs)
        if isinstance(owner, Shareable) and not _accepts(function, args, kwargs):
            return trace[Python].call(function, args, kwargs)
        if isinstance(owner, RunTime | BaseException):
            return function(*args, **kwargs)
    may_be_absent = (function is hasattr and bool(args)) or (function is getattr and len(args) > 2)
    if may_be_absent and isinstance(args[0], Choice):
        return each_object(args[0], lambda each: call(function, [each, *args[1:]], kwargs))
    if known and function in ALWAYS:
        count, result = trace[Python].count, dispatch(function, *args, **kwargs)
        if may_be_absent and trace[Python].count != count:
            trace.refuse("only Python can tell whether it has this attribute")
        return result
    is_container = isinstance(owner, (list, *tree.DICTS))
    if not is_container and any(isinstance(value, Choice) for value in values):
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
    purity = purity_of(function, owns=id(owner) in trace[Objects].births)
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
    if not takes_any and not is_container and any(map(callable, given)):
        return trace[Python].call(function, args, kwargs)
    if is_ours:
        args, kwargs = list(map(_traced, args)), {k: _traced(v) for k, v in kwargs.items()}
    return call_library(
        function, list(map(spelled, args)), {k: spelled(v) for k, v in kwargs.items()}
    )


def _accepts(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        signature_of(function).bind(*args, **kwargs)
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
    outside = current()[Outside]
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
    return trace[Outside].array_of(value) if is_outside(value) else value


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
    return None if is_generated_method(kind.__new__) else kind.__new__


def _construct(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace = current()
    if issubclass(kind, BaseException):
        error = born(kind.__new__(kind, *args))
        call(get_attribute(error, "__init__"), args, kwargs)
        return error
    if tree.is_named_tuple(kind) and not is_user_function(_own_new(kind)):
        return kind(*args, **kwargs)
    if issubclass(kind, enum.Enum) and is_known(args) and len(args) == 1:
        return trace[Outside].admit(
            trace[Outside].source_of(kind(*map(spelled, args)), kind.__name__)
        )
    is_plain = kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__
    if not is_plain or hasattr(kind, "__del__") or inspect.isabstract(kind):
        return trace[Python].call(kind, args, kwargs, "it has its own way to make instances")
    instance: Any = born(object.__new__(kind))
    if needs_python(instance, "__init__"):
        return trace[Python].call(kind, args, kwargs, "a library initialises it")
    if method := special_method(instance, "__init__"):
        call(method, args, kwargs)
    elif dataclasses.is_dataclass(kind):
        given = signature_of(kind).bind(*args, **kwargs).arguments
        for field in dataclasses.fields(kind):
            if field.name in given:
                object.__setattr__(instance, field.name, given.pop(field.name))
            elif field.default_factory is not dataclasses.MISSING:
                object.__setattr__(instance, field.name, call(field.default_factory, (), {}))
            elif field.default is not dataclasses.MISSING:
                object.__setattr__(instance, field.name, _default(kind, field))
        if method := special_method(instance, "__post_init__"):
            parameters = signature_of(kind).parameters.values()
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
    outside = current()[Outside]
    step = outside.step(Action.CONSTANT, None, field.default)
    return outside.admit(Source(field.default, step, f"{kind.__name__}.{field.name}"))
