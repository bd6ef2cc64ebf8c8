"""Tells the user's code from libraries, and calls the latter while tracing."""

from __future__ import annotations

import builtins
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

import numpy as np

from qiln.ir import CompileError, tree
from qiln.trace.context import Scope, current
from qiln.trace.outside import STATEFUL
from qiln.trace.places import born
from qiln.trace.tracers import Tracer, constant_array, holds_tracer

_PACKAGE = str(Path(__file__).parent.parent)
_CHANGING = ("random", "_random", "numpy.random", "time", "datetime", "secrets", "uuid")
_OPERATING_SYSTEM = ("os", "posix", "nt", "io", "_io", "subprocess")
_REFUSED = (print, input, open, eval, exec, globals, locals, vars, id, delattr, breakpoint)
_ONLY_HOLD = (isinstance, callable, builtins.super, list.append, list.insert)


@cache
def _is_library_file(file: str) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(Path(file).parts)
    return bool(installed) or file.startswith((_PACKAGE, sysconfig.get_path("stdlib"), "<frozen"))


def _is_user_module(name: str | None, file: str) -> bool:
    """An installed package is a library, unless the compiled function comes from it."""
    package = (name or "").partition(".")[0]
    return not _is_library_file(file) or package == current().package


def is_user_function(value: Any) -> TypeGuard[FunctionType]:
    return isinstance(value, FunctionType) and _is_user_module(
        value.__globals__.get("__name__"), value.__code__.co_filename
    )


def is_user_class(kind: type) -> bool:
    name = kind.__module__
    if name.partition(".")[0] in sys.stdlib_module_names or kind.__flags__ & 1 << 8:
        return False
    return _is_user_module(name, getattr(sys.modules.get(name), "__file__", None) or "")


def adopt(value: Any) -> Any:
    """A library's result as the trace holds it: arrays are traced, and containers have a birth."""
    if type(value) is np.ndarray:
        return constant_array(value)
    if isinstance(value, np.ndarray):
        current().refuse(f"a {type(value).__name__} cannot be compiled. Use a plain array")
    if id(value) in current().births or id(value) in current().outside.sources:
        return value
    items = tree.children(value)
    if items is not None:
        parts = [adopt(part) for part in items.values()]
        if any(new is not old for new, old in zip(parts, items.values(), strict=True)):
            value = tree.assemble(type(value), list(items), parts)
        return value if isinstance(value, tuple) else born(value)
    namespace = type(value).__name__ == "SimpleNamespace"
    return born(value) if namespace or isinstance(value, STATEFUL) else value


def birth_for_writing(value: Any) -> Scope:
    trace = current()
    name = type(value).__name__
    if id(value) not in trace.births:
        trace.refuse(f"this {name} comes from a library, so a write to it cannot be compiled")
    if id(value) in trace.frozen:
        trace.refuse(
            f"this {name} may be one of several, depending on a run-time loop or branch, so it "
            "cannot be changed in place. Build a new one"
        )
    return trace.births[id(value)][1]


def _contents(value: Any) -> Any:
    if isinstance(value, list | set):
        return list(value)
    return dict(value) if isinstance(value, dict) else dict(getattr(value, "__dict__", {}))


def _restore(value: Any, contents: Any) -> None:
    target = value if isinstance(value, list | set | dict) else vars(value)
    target.clear()
    (target.extend if isinstance(target, list) else target.update)(contents)


def _identities(contents: Any) -> list[int]:
    parts = [*contents, *contents.values()] if isinstance(contents, dict) else contents
    return list(map(id, parts))


@contextmanager
def watching(values: Sequence[Any]) -> Iterator[None]:
    """Makes sure that a change to these objects is not inside run-time control flow."""
    trace, watched = current(), []

    def happens_once(value: Any, birth: Scope) -> None:
        trace.happens_once(
            birth,
            f"this changes a {type(value).__name__} in a run-time loop or branch. Write to an "
            "array made beforehand, or make the loop's bounds static",
        )

    for value in values:
        birth = trace.births.get(id(value), (None, None))[1]
        if birth is None or (birth is trace.scope and id(value) not in trace.frozen):
            continue
        if isinstance(value, STATEFUL) and type(value) not in (list, dict, set):
            happens_once(value, birth)
        else:
            watched.append((value, _contents(value)))
    yield
    for value, before in watched:
        if _identities(before) != _identities(_contents(value)):
            _restore(value, before)
            happens_once(value, birth_for_writing(value))


def _refuse_if_unrepeatable(function: Any, owner: Any) -> None:
    home = owner if isinstance(owner, type) else function if owner is None else type(owner)
    module = owner.__name__ if isinstance(owner, ModuleType) else getattr(home, "__module__", None)
    name = getattr(function, "__name__", type(function).__name__)
    if f"{module}.".startswith(tuple(f"{prefix}." for prefix in _CHANGING)):
        current().refuse(
            f"{name}() gives a new value on each call, which compiled code cannot repeat. "
            "Call it outside, and pass its result in"
        )
    if module in _OPERATING_SYSTEM or any(function is each for each in _REFUSED):
        current().refuse(f"{name}() cannot be compiled. Call it outside the compiled function")


def call_library(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, owner = current(), getattr(function, "__self__", None)
    _refuse_if_unrepeatable(function, owner)
    values = [*args, *kwargs.values()]
    if not isinstance(owner, list | dict) and not any(function is each for each in _ONLY_HOLD):
        for value in (owner, *values):
            source = trace.outside.sources.get(id(value))
            if source and source.value is value and is_user_class(type(value)):
                trace.refuse(
                    f"{source.name} is passed to a library function, where qiln cannot see what "
                    "is read from it. Pass its attributes instead"
                )
    with watching([owner, *values]):
        try:
            result = function(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            if holds_tracer(values) and any(
                k.__name__ in str(error) for k in Tracer.__subclasses__()
            ):
                name = getattr(function, "__name__", type(function).__name__)
                message = f"{name}() cannot take a value that is known only at run time"
                raise CompileError(message, trace.location) from None
            raise
    return adopt(result)
