"""The wrapper that every transformation, such as `grad(f)` or `vmap(f)`, gives.

A transformation is a *rule*, which runs inside a trace. Called in a trace, the wrapper applies the
rule there. Called from plain Python, it is compiled as `jit` would compile it, so all
transformations start their traces as `jit` does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pickle import PicklingError
from types import FunctionType, MethodType
from typing import Any

from qiln.api.core import Function, born_if_traced, holds_registered, on_packed, packed, unpacked
from qiln.api.jit.compiled import Compiled
from qiln.api.jit.reentry import is_part_of_trace
from qiln.api.jit.signature import Signature
from qiln.api.pickling import Portable, Saved
from qiln.ir import load_everything, tree
from qiln.trace.calls import Interpreted, held_by
from qiln.trace.core import Limits, Options, Stream, active

Rule = Function
"""Gets the function, the transformation's options, and then the call's args and kwargs."""


_RULES: dict[str, tuple[Rule, Any]] = {}


def pickled_as(name: str, options: Any = None) -> Callable[[Rule], Rule]:
    """Gives a rule its name in pickles. Its options are None, or a named tuple of that class."""

    def register(rule: Rule) -> Rule:
        _RULES[name] = rule, options
        return rule

    return register


class Transformation(Interpreted, Portable, kind="transformation"):
    """A rule with its function and options, as a callable for use in a trace."""

    __wrapped__: Any
    always_compiles = True
    """It has no plain form, so `disable_jit` does not apply to it."""

    def __init__(self, rule: Rule, function: Any, options: Any) -> None:
        if not callable(function):
            raise TypeError(f"expected a function to transform, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._rule, self._options = rule, options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is None:  # Compiled code has left the call to Python.
            return transformed(self._rule, self.__wrapped__, self._options)(*args, **kwargs)
        function = held_by(self, "__wrapped__")
        if not holds_registered((args, kwargs)):
            return self._rule(function, self._options, args, kwargs)
        return unpacked(self._rule(on_packed(function), self._options, *packed((args, kwargs))))

    def _saved(self) -> Saved:
        for name, (rule, options) in _RULES.items():
            if rule is self._rule:
                given = self._options._asdict() if options else {}
                return {"rule": name, **given}, (self.__wrapped__,)
        raise PicklingError(f"this transformation of {self.__wrapped__!r} cannot be pickled")

    def _restore(self, *held: Any, **settings: Any) -> None:
        if settings["rule"] not in _RULES:
            load_everything()
        rule, options = _RULES[settings.pop("rule")]
        Transformation.__init__(self, rule, held[0], options and options(**settings))


class Transformed(Compiled[..., Any], kind="transformed"):
    """A compiled `Transformation`. It has the limits of the function that it transforms."""

    __slots__ = ()

    def __init__(self, transformation: Transformation, seeds: Stream | None = None) -> None:
        inner = transformation.__wrapped__
        limits = inner._options.limits if isinstance(inner, Compiled) else Limits()
        options = Options(seeds=seeds, limits=limits)
        super().__init__(transformation, Signature(transformation), options)
        self._is_copy = getattr(inner, "_is_copy", False)

    def _saved(self) -> Saved:
        return {"streams": self._options.seeds is not None}, (self.__wrapped__, self._attributes())

    def _restore(self, *held: Any, **settings: Any) -> None:
        Transformed.__init__(self, held[0], Stream() if settings["streams"] else None)
        vars(self).update(held[1])


class _Cache(dict[Any, Transformed]):
    """The compiled transformations of a function. They die with it, and are not pickled with it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


_recent, _MAX_RECENT = _Cache(), 16
"""The cache for callables that cannot hold one of their own."""


def _cache_of(function: Any) -> dict[Any, Transformed]:
    # A dataclass would count the attribute among its children.
    has_attributes = isinstance(function, FunctionType | Compiled | Interpreted | functools.partial)
    if has_attributes and not tree.is_record(type(function)):
        return vars(function).setdefault("__transformed__", _Cache())  # type: ignore[no-any-return]
    for oldest in list(_recent)[:-_MAX_RECENT]:
        _recent.pop(oldest, None)
    return _recent


def transformed(rule: Rule, function: Any, options: Any = None) -> Function:
    """Apply a rule to a function. The result is cached, so `grad(f)(x)` in a loop compiles once."""
    transformation = Transformation(rule, function, options)
    if is_part_of_trace():
        return born_if_traced(transformation)
    # The key names the function too, since `functools.wraps` shares a cache with the wrapper.
    # A bound method is a new object each time, so its two parts stand for it.
    is_method = isinstance(function, MethodType)
    parts = (function.__func__, function.__self__) if is_method else (function,)
    cache, key = _cache_of(function), (*map(id, parts), rule, repr(options))
    return cache.get(key) or cache.setdefault(key, Transformed(transformation))
