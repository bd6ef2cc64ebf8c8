"""Tells the user's code from libraries, and calls the latter while tracing."""

from __future__ import annotations

import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, TypeGuard

import numpy as np

from qiln.ir import CompileError, tree
from qiln.trace.array_likes import offers_array
from qiln.trace.context import Scope, are_short, current
from qiln.trace.guests import plugin_of
from qiln.trace.lists import make_run_time
from qiln.trace.outside import STATEFUL
from qiln.trace.places import born
from qiln.trace.recipes import Text
from qiln.trace.tracers import Array, RunTime, Scalar, Tracer, constant_array, holds_tracer

_PACKAGE = str(Path(__file__).parent.parent)
_CHANGING = ("random.", "_random.", "numpy.random.", "time.", "datetime.", "secrets.", "uuid.")
_NUMPY_REFUSED = (
    *("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savetxt", "savez"),
    *("savez_compressed", "fromregex", "shares_memory", "may_share_memory", "isfortran"),
)
"""They use files, or ask about memory, which a compiled function lays out in its own way."""
_OPERATING_SYSTEM = ("os", "posix", "nt", "io", "_io", "subprocess")
_REFUSED = (input, open, eval, exec, globals, locals, vars, id, delattr, breakpoint)
_STANDARD = os.path.dirname(random.__file__) + os.sep
_ONLY_HOLD = (isinstance, callable, list.append, list.insert)


@cache
def _is_library_file(file: str) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(Path(file).parts)
    return bool(installed) or file.startswith((_PACKAGE, _STANDARD, "<frozen"))


def _is_user_module(name: str | None, file: str) -> bool:
    """An installed package is a library, unless the compiled function comes from it."""
    package = (name or "").partition(".")[0]
    return not _is_library_file(file) or package == current().package


def is_own_file(file: str) -> bool:
    return file.startswith(_PACKAGE)


def _is_written_to_be_traced(module: str) -> bool:
    return module.startswith("qiln.numpy.library.") or "__traced__" in getattr(
        sys.modules.get(module), "__dict__", ()
    )


def is_user_function(value: Any) -> TypeGuard[FunctionType]:
    """Those of `qiln.numpy.library` count, and those of a module that sets `__traced__`."""
    if not isinstance(value, FunctionType):
        return False
    module = str(value.__globals__.get("__name__"))
    return _is_written_to_be_traced(module) or _is_user_module(module, value.__code__.co_filename)


def is_user_class(kind: type) -> bool:
    name, immutable = kind.__module__, kind.__flags__ & 1 << 8
    if immutable or name.partition(".")[0] in sys.stdlib_module_names or issubclass(kind, Enum):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return _is_written_to_be_traced(name) or _is_user_module(name, file)


def adopt(value: Any, sealed: Callable[[], object] | None = None) -> Any:
    """A library's result as the trace holds it: arrays are traced, and containers have a birth."""
    if isinstance(value, Tracer):
        value.require_live()
        return value
    if type(value) is np.ndarray:
        array = constant_array(value)
        array.storage.sealed = sealed
        return array
    if isinstance(value, np.ndarray):
        current().refuse(f"a {type(value).__name__} cannot be compiled. Use a plain array")
    if id(value) in current().births or id(value) in current().outside.sources:
        return value
    items = tree.children(value)
    if items is not None:
        parts = [adopt(part, sealed) for part in items.values()]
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
            f"this {name} may be one of several, or lies in a list that grows at run time, so it "
            "cannot be changed in place. Build a new one"
        )
    return trace.births[id(value)][1]


def _contents(value: Any) -> Any:
    if isinstance(value, list | deque | set):
        return list(value)
    return dict(value) if isinstance(value, dict) else dict(getattr(value, "__dict__", {}))


def _restore(value: Any, contents: Any) -> None:
    target = value if isinstance(value, list | deque | set | dict) else vars(value)
    target.clear()
    (target.extend if isinstance(target, list | deque) else target.update)(contents)


def _identities(contents: Any) -> list[int]:
    parts = [*contents, *contents.values()] if isinstance(contents, dict) else contents
    return list(map(id, parts))


@contextmanager
def watching(values: Sequence[Any]) -> Iterator[None]:
    """Makes sure that a change to these objects is not inside run-time control flow."""
    trace, watched = current(), []

    def happens_once(value: Any, birth: Scope) -> None:
        if not are_short(trace.since(birth)):
            make_run_time(value)
        message = (
            f"this changes a {type(value).__name__} in a run-time loop or branch. Use a list or "
            "an array instead, or make the loop's bounds static"
        )
        reason = trace.plan.rigid.get(trace.sites.get(id(value)))
        trace.happens_once(birth, reason or CompileError(message, trace.location))

    for value in values:
        birth = trace.births.get(id(value), (None, None))[1]
        if birth is None or (birth is trace.scope and id(value) not in trace.frozen):
            continue
        if isinstance(value, RunTime):
            continue
        if isinstance(value, STATEFUL) and type(value) not in (list, deque, dict, set):
            happens_once(value, birth)
        else:
            watched.append((value, _contents(value)))
    yield
    for value, before in watched:
        if _identities(before) != _identities(_contents(value)):
            _restore(value, before)
            happens_once(value, birth_for_writing(value))


def refuse_if_unrepeatable(function: Any) -> None:
    owner = getattr(function, "__self__", None)
    home = owner if isinstance(owner, type) else function if owner is None else type(owner)
    module = owner.__name__ if isinstance(owner, ModuleType) else getattr(home, "__module__", None)
    name = getattr(function, "__name__", type(function).__name__)
    if f"{module}.".startswith(_CHANGING):
        _refuse_changing(name)
    if (
        (module == "numpy" and name in _NUMPY_REFUSED)
        or module in _OPERATING_SYSTEM
        or any(function is each for each in _REFUSED)
    ):
        current().refuse(f"{name}() cannot be compiled. Call it outside the compiled function")


def _refuse_changing(name: str) -> NoReturn:
    current().refuse(
        f"{name}() gives a new value on each call, which compiled code cannot repeat. Call it "
        "outside and pass its result in, or draw from a np.random.default_rng generator"
    )


def _random_states() -> tuple[Any, ...]:
    """Python's and NumPy's global generators."""
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def refuse_if_unguarded(value: Any) -> None:
    """A library reads what it is given with no guards, so that must not hold the user's data."""
    trace, kind = current(), type(value)
    if not trace.outside.holds(value) or isinstance(value, ModuleType | type | FunctionType):
        return
    if plugin_of(value):
        return  # Its plugin has guarded all of it.
    if offers_array(kind):
        name = trace.outside.sources[id(value)].name
        trace.refuse(
            f"{name} is a {kind.__name__} that is used by a library, where qiln cannot see what "
            f"is read from it. Use np.asarray({name})"
        )
    holds_arrays = any(
        isinstance(part, np.ndarray) for part in getattr(value, "__dict__", {}).values()
    )
    if is_user_class(kind) or holds_arrays or kind.__name__.endswith("Namespace"):
        trace.refuse(
            f"{trace.outside.sources[id(value)].name} is used by a library, where qiln cannot see "
            "what is read from it. Use its attributes instead"
        )


def call_library(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, owner = current(), getattr(function, "__self__", None)
    name, values = getattr(function, "__name__", type(function).__name__), [*args, *kwargs.values()]
    only_holds = isinstance(owner, list | dict) or any(function is each for each in _ONLY_HOLD)
    refuse_if_unrepeatable(function)
    for value in () if only_holds else (function, owner, *values):
        refuse_if_unguarded(value)
        if isinstance(value, BuiltinFunctionType | MethodType):
            refuse_if_unrepeatable(value)
    module = str(getattr(function, "__module__", None)).partition(".")[0]
    is_simple = only_holds or module in ("builtins", "_operator", "math", "numpy", "qiln")
    before = is_simple or _random_states()
    with watching([owner, *values]):
        try:
            result = function(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            if holds_tracer(values) and any(
                k.__name__ in str(error) for k in (Scalar, Array, Text)
            ):
                message = f"{name}() cannot take a value that is known only at run time"
                raise CompileError(message, trace.location) from None
            raise
    if trace.guest:
        trace.guest.settle()
    if before != (is_simple or _random_states()):
        _refuse_changing(name)
    return adopt(result, None if is_simple else partial(_refuse_write, name))


def _refuse_write(name: str) -> NoReturn:
    current().refuse(f"this array comes from {name}(), which may keep it. Write to a copy")
