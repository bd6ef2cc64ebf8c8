"""The table from a callable to its `Rule`, which says how a call of it is traced.

One entry adds a library function:

    @implements(np.flip)                       # It has a native form.
    def _flip(m, axis=None): ...

    declare(math.comb, purity=Purity.COMPARES)  # It has none, but may run while compiling.

A string can be a key too. It names a routine that a lower folder needs and a higher one provides.
"""

from __future__ import annotations

import enum
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from qiln.trace.core.context import current
from qiln.trace.core.storage import Layouts

Function = TypeVar("Function", bound=Callable[..., Any])

_TAKE_UNIONS = ("builtins.", "collections.", "_heapq.", "math.", "qiln.")
"""The implementations for these modules tell the members of a union apart themselves."""


class Purity(enum.Enum):
    """How far a pure function looks into its arguments. That much of them must be known."""

    HOLDS = 0
    """It only stores them, or asks for their class."""
    ITERATES = 1
    """It takes their items, and only stores those."""
    COMPARES = 2
    """It computes with all that is in them."""
    COPIES = 3
    """It also reads the attributes of objects."""


class Rule(NamedTuple):
    """All that the tracer knows of one callable. The defaults describe an unknown one."""

    implementation: Callable[..., Any] | None = None
    """The native form, which is called in its place if an argument is traced."""
    always: bool = False
    """Whether the native form is used even if no argument is traced."""
    declines: Callable[[Sequence[Any]], bool] | None = None
    """Whether these arguments need Python instead. By default, any opaque object in them does."""
    is_aware: bool = False
    """Whether it is qiln's own, and takes traced values and the user's functions as they are."""
    purity: Purity | None = None
    """Set if it has no effects, and so may run while compiling."""
    calls_first: bool = False
    """Whether it calls its first argument, as `map` does."""
    iterates: bool = False
    """Whether it calls the `__iter__` of its arguments."""
    moves_items: bool = False
    """Whether, given a list, tuple or dict, it stores or fetches items without looking at them."""
    result: type | None = None
    """The type of number that it always gives. That is native even if Python makes the call."""
    subscript: Callable[[Any], Any] | None = None
    """For an object such as `np.r_`, the native form of `object[key]`."""
    admit: Callable[[Any], Any] | None = None
    """For a class, makes the stand-in for an outside instance from its `Source`, or gives None."""
    draw: Callable[..., Any] | None = None
    """For a class of random generators, calls a method in Python and gives a native result."""


_UNKNOWN = Rule()
_RULES: dict[int | str, Rule] = {}
"""A callable is found by its `id`, since hashing one could run the user's code."""
_declared: list[Any] = []
"""Keeps those ids from being reused."""
_waiting: list[tuple[str, Callable[[], None]]] = []


def once_imported(module: str) -> Callable[[Callable[[], None]], None]:
    """Decorates a function that declares the rules for a module that is slow to import."""
    return lambda register: _waiting.append((module, register))


def declare(*functions: Any, **fields: Any) -> None:
    """Set these fields in the rule of each function. Its other fields stay as they are."""
    _declared.extend(functions)
    new = Rule(**fields)
    for function in functions:
        key = function if type(function) is str else id(function)
        _RULES[key] = _RULES[key]._replace(**fields) if key in _RULES else new


def implements(*functions: Any, **fields: Any) -> Callable[[Function], Function]:
    """Decorates the native form of these functions. The keywords are other fields of `Rule`."""

    def register(implementation: Function) -> Function:
        declare(*functions, implementation=implementation, **fields)
        return implementation

    return register


def rule_for(function: Any) -> Rule:
    if (rule := _RULES.get(id(function))) is not None:
        return rule
    for each in _waiting:
        if each[0] in sys.modules:
            each[1]()
            _waiting[:] = [other for other in _waiting if other is not each]
            return rule_for(function)
    return _UNKNOWN


def native_form(function: Any) -> Callable[..., Any]:
    """The implementation of a function that is known to have one, or of a named routine."""
    implementation = _RULES[function if type(function) is str else id(function)].implementation
    assert implementation is not None
    return implementation


class Unsupported(Exception):
    """An implementation has no native form for these arguments. It has written nothing yet."""


def dispatch(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call the function's native form. If it has none for these arguments, NumPy runs it."""
    name = f"{getattr(function, '__module__', None) or 'numpy'}.{function.__name__}"
    return invoke(name, function, rule_for(function).implementation, args, kwargs)


def invoke(
    name: str, function: Any, implementation: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """As `dispatch`, with the implementation given. `name` is for messages."""

    def attempt(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with suppress(Unsupported):
            if implementation is not None:
                # With byte-swapped inputs, the byte order of each NumPy result is tracked.
                if current()[Layouts].swapped and name.startswith(("numpy", "ndarray")):
                    noting = native_form("note the byte order")
                    return noting(function, implementation, args, kwargs)
                return call_checked(implementation, args, kwargs)
        return native_form("call in NumPy")(name, function, args, kwargs)

    if name.startswith(_TAKE_UNIONS) and implementation is not None:
        return attempt(args, kwargs)
    return native_form("call with each type")(attempt, function, args, kwargs)


def call_checked(implementation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raises `Unsupported` if the arguments do not fit the implementation's signature."""
    try:
        return implementation(*args, **kwargs)
    except TypeError:
        # Binding is slow, so it is tried only once the call has failed.
        try:
            inspect.signature(implementation, follow_wrapped=False).bind(*args, **kwargs)
        except (TypeError, ValueError):
            raise Unsupported from None
        raise
