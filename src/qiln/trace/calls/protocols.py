"""The kinds of callable that the tracer knows, and the lookup of special methods."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from qiln.trace import core, values
from qiln.trace.control import shared_class
from qiln.trace.core import Function, current
from qiln.trace.outside import Outside
from qiln.trace.values import Choice


class Inlined:
    """A wrapper that is traced as its `__wrapped__` function."""

    __slots__ = ()
    __wrapped__: Callable[..., Any]


class Interpreted:
    """A callable of qiln's that takes traced values, and so is called as it is in a trace."""

    is_users = False
    """Whether it stands for the user's own code, which Python could run instead."""
    applies_gates = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class Handle:
    """What applying a gate gives. It counts as None where a function should return that."""


class Direct(Interpreted):
    """Wraps one of qiln's own closures, to pass it where a function of the user's is expected."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def aware(function: Function) -> Function:
    """Marks a function or class of qiln's that takes traced values and functions as they are."""
    core.declare(function, is_aware=True)
    return function


def held_by(wrapper: Any, name: str) -> Any:
    """An attribute of one of qiln's wrappers. It is guarded unless the trace made the wrapper."""
    if values.birth_of(wrapper):
        return getattr(wrapper, name)
    return current()[Outside].attribute(wrapper, name).get()


def class_member(kind: type, name: str) -> Any:
    """What the class or one of its bases holds under the name, or else `UNBOUND`. It is guarded."""
    return current()[Outside].class_attribute(kind.__mro__, name)


def is_outside(value: Any) -> bool:
    return current()[Outside].holds(value)


def has_object(arguments: Sequence[Any]) -> bool:
    """Whether one of the values is, on some path, an object that exists only at run time."""
    return any(isinstance(each, values.Object) for v in arguments for each in values.options_of(v))


def class_of(value: Any) -> type:
    return (shared_class(value) if isinstance(value, Choice) else None) or type(value)


class Super:
    """What `super()` gives in a trace. `get_attribute` looks past `start` in the class order."""

    def __init__(self, start: type, instance: Any) -> None:
        self.start, self.instance = start, instance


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
    if not core.is_user_class(kind):
        return values.is_opaque(value)
    if issubclass(kind, tuple | enum.Enum | BaseException) or values.plugin_for(value):
        return False
    for name in names:
        member = current()[Outside].class_attribute(kind.__mro__[:-1], name)
        if not (member is values.UNBOUND or member is None or is_known_method(member)):
            return True
    return False


def _is_traced_method(member: Any) -> bool:
    is_users = core.is_user_function(member) and not values.is_generated(member)
    return is_users or isinstance(member, Inlined) or core.rule_for(member).is_aware


def is_known_method(member: Any) -> bool:
    """Whether it is traced, or else generated, as the methods of a dataclass are."""
    is_generated = isinstance(member, FunctionType) and values.is_generated(member)
    return is_generated or _is_traced_method(member)


def special_method(value: Any, name: str) -> Callable[..., Any] | None:
    """A function that traces a call of the value's special method.

    It traces the method of the user's class, or else has Python do the operation. There is none if
    the value's behaviour is built into the tracer.
    """
    if name in _IN_PYTHON and not isinstance(value, core.Tracer) and needs_python(value, name):
        function, result = _IN_PYTHON[name]
        # Indexing may keep or change its operands. For the other methods, copies will do.
        copies = name not in ("__getitem__", "__setitem__")
        label, python = f"{name.strip('_')}() of an object", current()[values.Python]
        return lambda *args: python.operate(label, function, [value, *args], result, copies)
    kind = class_of(value)
    if core.is_user_class(kind) and _is_traced_method(method := class_member(kind, name)):
        return lambda *args, **kwargs: current().upcalls.call(method, (value, *args), kwargs)
    return None
