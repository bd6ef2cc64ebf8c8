"""Decides how each call is traced.

`call` looks the callable up in the table of `core/rules.py`. For one with no rule, it takes the
first of these that applies:

1. A callable that is known only at run time: Python calls it, or each option gets a branch.
2. A wrapper, such as a bound method or a `partial`: what it wraps is called.
3. The user's function: it is interpreted, so that its reads are guarded and its writes journalled.
4. A plugin's or an array library's callable: that handles it.
5. The user's class or callable object: its `__init__` or `__call__` is interpreted.
6. Any other: it runs while compiling if it is pure and its arguments are known, else at run time.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from qiln.ir import Action, signature_of, tree
from qiln.trace import control, core, values
from qiln.trace.calls import protocols
from qiln.trace.calls.attributes import assign_plainly, get_attribute
from qiln.trace.calls.foreign import adopt, call_library, comparable, map_children
from qiln.trace.calls.protocols import Inlined, Interpreted, is_outside, special_method
from qiln.trace.core import Purity, Rule, RunTime, current, is_user_class, is_user_function
from qiln.trace.outside import Outside
from qiln.trace.values import UNBOUND, Choice, Object, Python, born, conversions, holds_opaque

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_UNBOUND_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
    trace, rule, kwargs = current(), core.rule_for(function), kwargs or {}
    if isinstance(function, Interpreted) and function.is_users:
        return function(*args, **kwargs)
    if rule.is_aware or isinstance(function, Interpreted):
        return _call_aware(function, args, kwargs)
    if rule.implementation or rule.purity:
        return _call_untraced(function, rule, args, kwargs)

    if isinstance(function, Object):
        return trace[Python].call(function, args, kwargs)
    if isinstance(function, values.BoundMethod):
        return trace[Python].call_method(function.owner, function.name, args, kwargs)
    if isinstance(function, Choice) and not special_method(function, "__call__"):
        branch = control.each_object if control.shared_class(function) else control.each_kind
        return branch(function, lambda each: call(each, args, kwargs))

    if (result := _call_wrapper(function, args, kwargs)) is not UNBOUND:
        return result

    if is_user_function(function):
        if function.__code__.co_flags & _SUSPENDS:
            return trace[Python].call(function, args, kwargs, "it is a generator")
        return trace.upcalls.interpret(function, args, kwargs)

    if plugin := values.plugin_for(function):
        return _call_plugin(partial(plugin.call, function), args, kwargs)
    if library := values.library_for(function):
        return library.call(function, args, kwargs)

    if isinstance(function, type):
        if is_user_class(function):
            return _construct(function, args, kwargs)
        if issubclass(function, BaseException):
            return born(function(*args, **kwargs))
    if method := special_method(function, "__call__"):
        return method(*args, **kwargs)

    if not callable(function):
        kind = getattr(function, "python_type", type(function))
        raise TypeError(f"'{kind.__name__}' object is not callable")
    if (result := _call_on_attributes(function, args, kwargs)) is not UNBOUND:
        return result
    return _call_untraced(function, rule, args, kwargs)


def _call_aware(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a transformation, a gate or another of qiln's own callables."""
    trace = current()
    _unpack_tables(args, kwargs)
    # One that wraps a function, as `grad(f)` does, can also compile itself when Python calls it.
    is_compilable = hasattr(function, "__wrapped__") and not isinstance(function, type)
    may_wait = is_compilable and not trace.needs_native
    if may_wait and function is not trace[Outside].transformation:
        parts = values.parts_of([*args, *kwargs.values()])
        if any(isinstance(part, Object) for part in parts):
            return trace[Python].call(function, args, kwargs, "its arguments are Python's objects")
    if trace.fallback.circuits and not is_compilable:
        args, kwargs = conversions.for_gate(args, kwargs)
    control.keep_item_types()
    with trace.fallback.boundary(getattr(function, "applies_gates", False)):
        return function(*args, **kwargs)


def _call_plugin(run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A plugin knows nothing of unions, so it gets one type and one object for each argument."""
    trace = current()
    _unpack_tables(args, kwargs)
    if trace.fallback.circuits:
        args, kwargs = conversions.for_gate(args, kwargs)
    control.keep_item_types()
    args, kwargs = _mapped(control.promoted, args, kwargs)
    with trace.fallback.boundary(is_circuit=True, is_plugin=True):
        return _with_choices_made(run, args, kwargs)


def _call_wrapper(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call what the callable passes its arguments on to. `UNBOUND` if it is no such wrapper."""
    if isinstance(function, MethodType):
        inner, owner = function.__func__, function.__self__
        is_traced = isinstance(inner, Interpreted | Inlined) or is_user_function(inner)
        if is_traced or core.rule_for(inner).is_aware:
            return call(inner, (owner, *args), kwargs)
        if isinstance(owner, RunTime) and not core.is_own(inner):
            return call(get_attribute(owner, inner.__name__), args, kwargs)
    elif isinstance(function, Inlined):
        inner = function.__wrapped__
        is_plain = isinstance(inner, FunctionType | Interpreted)
        return call(inner if is_plain else protocols.held_by(function, "__wrapped__"), args, kwargs)
    elif isinstance(function, partial):
        inner, first, named = (get_attribute(function, n) for n in ("func", "args", "keywords"))
        return call(inner, _fill_placeholders(first, args), named | kwargs)
    elif _is_singledispatch(function) and args:
        if isinstance(args[0], Object):
            return current()[Python].call(function, args, kwargs)
        return control.resolved(
            args[:1], lambda first: call(_registered(function, *first), [*first, *args[1:]], kwargs)
        )
    elif isinstance(function, types.BuiltinMethodType) and isinstance(function.__self__, np.ufunc):
        if not core.is_numerical(function.__self__):
            return current()[Python].call(function, args, kwargs)
        return call(getattr(np.ufunc, function.__name__), (function.__self__, *args), kwargs)
    elif isinstance(function, _UNBOUND_METHODS) and function.__objclass__ is np.ndarray and args:
        return call(get_attribute(args[0], function.__name__), args[1:], kwargs)
    return UNBOUND


def _is_singledispatch(function: Any) -> bool:
    has_registry = isinstance(function, FunctionType) and "dispatch" in vars(function)
    return has_registry and (is_user_function(function) or not values.plugin_spec_of(function))


def _mapped(
    change: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    return list(map(change, args)), {name: change(value) for name, value in kwargs.items()}


def _unpack_tables(args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Stop passing these long lists as arrays: a transformation needs a leaf for each item."""
    tables = current()[Outside].tables
    for part in values.parts_of([*args, *kwargs.values()]) if tables else ():
        if id(part) in tables:
            part.give_up("a transformation")


def _fill_placeholders(first: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
    """The positional arguments of a `partial`. A call's own go to its placeholders first."""
    if (count := sum(each is core.PLACEHOLDER for each in first)) > len(args):
        raise TypeError(
            f"missing positional arguments in 'partial' call; expected at least {count}, "
            f"got {len(args)}"
        )
    rest = iter(args)
    return *(next(rest) if each is core.PLACEHOLDER else each for each in first), *rest


def _registered(function: FunctionType, value: Any) -> Any:
    """The overload of a `singledispatch` function for the value, guarded against later changes."""
    outside, kind = current()[Outside], getattr(value, "python_type", type(value))
    source = outside.source_of(function, function.__name__)
    name = f"{source.name}.dispatch({kind.__name__})"
    return outside.admit(outside.fetch(Action.CALL, source, lambda f: f.dispatch(kind), name))


def _call_on_attributes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace the standard functions that only read or write attributes. `UNBOUND` for any other."""
    if isinstance(function, types.MethodWrapperType) and function.__objclass__ is object:
        function, args = getattr(object, function.__name__), (function.__self__, *args)
    if args and type(function) is operator.attrgetter:
        paths: Any = function.__reduce__()[1]
        found = [functools.reduce(get_attribute, path.split("."), args[0]) for path in paths]
        return found[0] if len(found) == 1 else tuple(found)
    if not args or not is_user_class(kind := protocols.class_of(args[0])):
        return UNBOUND
    if function is object.__init__ and len(args) == 1:
        return None
    if function is object.__setattr__ and not isinstance(args[0], Choice):
        return assign_plainly(*args)
    if function is dataclasses.replace and dataclasses.is_dataclass(kind):
        fields = kind.__dataclass_fields__.values()
        if all(field.init and field in dataclasses.fields(kind) for field in fields):
            kept = {f.name: get_attribute(args[0], f.name) for f in fields if f.name not in kwargs}
            return call(kind, (), kept | kwargs)
    return UNBOUND


def _call_untraced(function: Any, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a library's function: in its native form if that applies, or else as it is."""
    trace, owner = current(), getattr(function, "__self__", None)
    if (foreign := core.first_foreign(args)) is not None:
        result = foreign.intercept(function, args, kwargs)
        if result is not NotImplemented:
            return result
    if core.is_numpys(function):
        args, kwargs = _mapped(partial(with_arrays, function), args, kwargs)
    arguments = [*args, *kwargs.values()]
    # The methods of stand-ins, exceptions and strings count as native forms.
    if rule.implementation or isinstance(owner, RunTime | BaseException | str):
        declines = rule.declines(arguments) if rule.declines else _has_opaque(function, arguments)
        is_misfit = isinstance(owner, values.Shareable) and not _accepts(function, args, kwargs)
        if declines or is_misfit:
            return trace[Python].call(function, args, kwargs)
        if isinstance(owner, RunTime | BaseException):
            return function(*args, **kwargs)
    if rule.always:
        return core.dispatch(function, *args, **kwargs)
    # A list or a dict can store a choice as it is. Any other function gets a branch for each.
    is_container = isinstance(owner, (list, *tree.DICTS))
    if not is_container and any(isinstance(value, Choice) for value in arguments):
        return _with_choices_made(partial(call, function), args, kwargs)
    # Only by taking an iterator's items can one see whether any is traced.
    if isinstance(owner, str) and function.__name__ == "join":
        args = arguments = [list(each) if isinstance(each, Iterator) else each for each in args]
    if core.holds_tracer(arguments):
        if rule.implementation or (core.is_numerical(function) and not holds_opaque(arguments)):
            return core.dispatch(function, *args, **kwargs)
        if isinstance(owner, str) and function.__name__ in ("format", "join"):
            return values.Text(function, *args, **kwargs)
    is_cache = trace.needs_native and is_outside(function) and hasattr(function, "cache_info")
    if is_cache and not kwargs and all(map(core.is_constant, args)):
        return _cached(function, tuple(args))
    return _call_with_callbacks(function, rule, args, kwargs)


def _call_with_callbacks(
    function: Any, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """A function that runs now may call the user's code. Those calls must be traced too."""
    trace, owner = current(), getattr(function, "__self__", None)
    purity = core.purity_of(function, owns=bool(values.birth_of(owner)))
    is_ours = core.is_own(function.__func__ if isinstance(function, MethodType) else function)
    if purity is None and not is_ours:
        return call_library(function, args, kwargs)
    if rule.iterates and kwargs.keys() <= {"key", "strict"}:
        args = list(map(_iterable, args))
    if rule.calls_first and args:
        args = [for_library(args[0]), *args[1:]]
    if "key" in kwargs and purity:
        kwargs = kwargs | {"key": for_library(kwargs["key"], compares=True)}
    # Any other callable that it may call would run unseen, so then the call waits for run time.
    only_stores = purity in (Purity.HOLDS, Purity.ITERATES) or isinstance(
        owner, (list, *tree.DICTS)
    )
    given = [v for v in (*args, *kwargs.values()) if not isinstance(v, Callback | type)]
    if is_ours:
        args, kwargs = _mapped(_traced, args, kwargs)
    elif not only_stores and any(map(callable, given)):
        return trace[Python].call(function, args, kwargs)
    return call_library(function, *_mapped(values.spelled, args, kwargs))


def _accepts(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        signature_of(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _traced(value: Any) -> Any:
    """Wrap a function of the user's for qiln's own code, which may call it."""
    inner = value.__func__ if isinstance(value, MethodType) else value
    return for_library(value) if is_user_function(inner) else value


def _has_opaque(function: Any, arguments: Sequence[Any]) -> bool:
    """The default for `Rule.declines`. A run-time list and qiln's own code take any object."""
    is_lists = getattr(getattr(function, "__self__", None), "python_type", None) is list
    return not is_lists and not core.is_own(function) and holds_opaque(arguments)


def _iterable(value: Any) -> Any:
    """Trace the `__iter__` of the user's object, which a library would run unseen."""
    is_traced = is_user_class(type(value)) and not protocols.needs_python(value, "__iter__")
    method = special_method(value, "__iter__") if is_traced else None
    return method() if method else value


def _cached(function: Any, args: tuple[Any, ...]) -> Any:
    """Call a cached function as each run starts. Its result does not depend on when it is asked."""
    outside = current()[Outside]
    name = f"{function.__name__}{args}"
    value, source = function(*args), outside.sources[id(function)]
    step = outside.step(Action.CALL, source, lambda f: f(*args))
    return outside.admit(core.Source(value, step, name))


def _with_choices_made(
    action: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Run the action in a branch for each combination of the choices among the arguments."""
    count = len(args)
    return control.resolved(
        [*args, *kwargs.values()],
        lambda picked: action(picked[:count], dict(zip(kwargs, picked[count:], strict=True))),
    )


def with_arrays(function: Callable[..., Any], value: Any) -> Any:
    """An argument of a NumPy function, with an array for each object that NumPy would convert."""
    trace, kind = current(), type(value)
    if isinstance(value, core.ForeignArray):
        return value.plain()
    if kind is list or kind is tuple:
        return map_children(partial(with_arrays, function), value)
    if not core.offers_array(kind) or not (is_outside(value) or is_user_class(kind)):
        return value
    if not core.is_converted_by(function, kind):
        trace.refuse(f"NumPy leaves {function.__name__} to the {kind.__name__} that it is given")
    if method := special_method(value, "__array__"):
        return method()
    return trace[Outside].array_of(value) if is_outside(value) else value


def for_library(value: Any, compares: bool = False) -> Any:
    """Wrap a function that a pure one calls, as `sorted` calls its key and `compares` results."""
    return value if value is None or isinstance(value, Callback) else Callback(value, compares)


class Callback(Interpreted):
    """A function whose calls from untraced code come back into the trace."""

    is_users = True

    def __init__(self, function: Any, compares: bool) -> None:
        self.function, self.compares = function, compares

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = call(self.function, adopt(args), adopt(kwargs))
        return comparable(result) if self.compares else result


def _construct(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Make an instance of the user's class."""
    trace = current()
    if issubclass(kind, BaseException):
        error = born(kind.__new__(kind, *args))
        call(get_attribute(error, "__init__"), args, kwargs)
        return error
    is_traced_new = is_user_function(kind.__new__) and not values.is_generated(kind.__new__)
    # A named tuple only stores its fields, so the real class can take traced values.
    if tree.is_named_tuple(kind) and not is_traced_new:
        return kind(*args, **kwargs)
    if issubclass(kind, enum.Enum) and values.is_known(args) and len(args) == 1:
        member = kind(*map(values.spelled, args))
        return trace[Outside].admit(trace[Outside].source_of(member, kind.__name__))
    is_plain = kind.__new__ is object.__new__ and type(kind).__call__ is type.__call__
    if not is_plain or hasattr(kind, "__del__") or inspect.isabstract(kind):
        return trace[Python].call(kind, args, kwargs, "it has its own way to make instances")
    instance: Any = born(object.__new__(kind))
    if protocols.needs_python(instance, "__init__"):
        return trace[Python].call(kind, args, kwargs, "a library initialises it")
    if method := special_method(instance, "__init__"):
        method(*args, **kwargs)
    elif dataclasses.is_dataclass(kind):
        _initialise_dataclass(instance, args, kwargs)
    else:
        instance.__init__(*args, **kwargs)
    return instance


def _initialise_dataclass(instance: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Do what the generated `__init__` does. It has no source to interpret."""
    kind = type(instance)
    fields, signature = {f.name: f for f in dataclasses.fields(kind)}, signature_of(kind)
    given = signature.bind(*args, **kwargs).arguments
    for name, field in fields.items():
        if name in given:
            value = given[name]
        elif field.default_factory is not dataclasses.MISSING:
            value = call(field.default_factory, ())
        elif field.default is not dataclasses.MISSING:
            value = _default(field.default, f"{kind.__name__}.{name}")
        else:
            continue
        object.__setattr__(instance, name, value)
    if method := special_method(instance, "__post_init__"):
        # The parameters that are no fields are the `InitVar`s.
        extras = (p for p in signature.parameters.values() if p.name not in fields)
        method(*(given.get(p.name, p.default) for p in extras))


def _default(value: Any, name: str) -> Any:
    """A field's default. All instances share it, so a mutable one is an outside object."""
    outside = current()[Outside]
    return value if core.is_constant(value) else outside.admit(outside.constant(value, name))
