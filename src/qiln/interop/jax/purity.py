"""Decides which of JAX's functions may be traced while compiling, and guards what they read.

A closure of JAX's or optax's may hold the user's objects, as an optimizer holds its schedule. JAX
reads those unseen, so they are guarded here. If that is not possible, Python makes the call.
"""

from __future__ import annotations

import builtins
import enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from qiln.interop.jax.core import internals
from qiln.ir import tree
from qiln.trace import core
from qiln.trace.core import current
from qiln.trace.outside import Outside
from qiln.trace.syntax import all_code

_PURE = "numpy lax nn scipy random ops image dtypes flatten_util example_libraries third_party"
_MODULES = ("optax.", *(f"{root}.{n}." for root in ("jax", "jax._src") for n in _PURE.split()))
_IMPURE_NAMES = frozenset({"load", "save", "savez", "fromfile", "set_printoptions", "printoptions"})
_PURE_BUILTINS = frozenset("abs bool float int len max min pow range round sum tuple zip".split())  # noqa: SIM905
_PACKAGES = ("jax", "jaxlib", "optax")
_ABSENT = object()


class _Known:
    def __init__(self) -> None:
        self.has_settings = False
        self.functions: dict[int, tuple[Any, bool]] = {}
        """Each callable that has been looked at, and whether JAX may run it."""


def guard_settings() -> None:
    trace = current()
    if not trace[_Known].has_settings:
        trace[_Known].has_settings = True
        outside = trace[Outside]
        outside.guard(outside.source_of(jax.config, "jax.config"), internals.settings)


def is_pure(function: Any) -> bool:
    """Whether it is from a part of JAX or optax that only computes."""
    if id(function) in current()[_Known].functions:
        return current()[_Known].functions[id(function)][1]
    inner = function.func if isinstance(function, partial) else function
    is_listed = f"{getattr(inner, '__module__', None)}.".startswith(_MODULES)
    return is_listed and getattr(inner, "__name__", None) not in _IMPURE_NAMES


def is_optax_object(value: Any) -> bool:
    """Whether it is an optimizer such as `optax.MultiSteps`, whose methods change nothing in it."""
    is_optaxs = core.package_of(type(value).__module__) == "optax"
    return is_optaxs and hasattr(value, "__dict__") and tree.children(value) is None


def vouch_for(function: Any) -> Any:
    """Notes that a pure function has made this one, of constants alone."""
    current()[_Known].functions[id(function)] = function, True
    return function


class _Snapshot:
    """What can change within a closure. Calling it tells whether that is still the same."""

    def __init__(self, function: Any) -> None:
        self.reads: list[tuple[Any, Any]] = []
        """How to read each thing again, and the object that was found."""
        self.arrays: list[tuple[np.ndarray, bytes]] = []
        self._seen: set[int] = set()
        self.is_complete = self._visit(function)

    def __call__(self, _: Any) -> bool:
        are_same = all(read() is value for read, value in self.reads)
        return are_same and all(array.tobytes() == data for array, data in self.arrays)

    def _read(self, read: Any) -> bool:
        self.reads.append((read, value := read()))
        return self._visit(value)

    def _visit(self, value: Any) -> bool:
        if id(value) in self._seen or _is_immutable(value):
            return True
        self._seen.add(id(value))
        if type(value) is np.ndarray:
            self.arrays.append((value, value.tobytes()))
            return True
        if isinstance(value, tuple):
            return all(map(self._visit, value))
        if type(value) in (list, dict):
            size = len(value)
            self.reads.append((lambda: len(value) == size, True))
            keys = value if type(value) is dict else range(len(value))
            return all(self._read(partial(_item, value, key)) for key in keys)
        if isinstance(value, partial):
            return self._visit((value.func, value.args, value.keywords))
        if isinstance(value, FunctionType):
            return self._visit_function(value)
        if isinstance(value, MethodType):
            return self._visit((value.__func__, value.__self__))
        if is_optax_object(value):
            return self._visit(vars(value))
        if isinstance(value, ModuleType):
            return core.package_of(value.__name__) in (*_PACKAGES, "math")
        if (inner := getattr(value, "__wrapped__", None)) is not None:
            return core.package_of(type(value).__module__) in _PACKAGES and self._visit(inner)
        return core.package_of(type(value).__module__) in _PACKAGES or _is_arithmetic(value)

    def _visit_function(self, function: FunctionType) -> bool:
        cells = [
            partial(getattr, c, "cell_contents") for c in function.__closure__ or () if _is_set(c)
        ]
        if core.package_of(function.__globals__.get("__name__")) in _PACKAGES:
            # The library never assigns to these cells again, so only what they hold can change.
            return all(self._visit(read()) for read in cells)
        if not core.is_user_function(function):
            return False
        names = {name for code in all_code(function.__code__) for name in code.co_names}
        own = function.__globals__
        used = [partial(own.get, name, _ABSENT) for name in names if name in own]
        parts = [partial(getattr, function, name) for name in ("__defaults__", "__kwdefaults__")]
        has_effects = any(
            hasattr(builtins, n) and n not in _PURE_BUILTINS for n in names - own.keys()
        )
        return not has_effects and all(map(self._read, (*cells, *used, *parts)))


def _is_set(cell: Any) -> bool:
    try:
        return cell.cell_contents is not _ABSENT
    except ValueError:
        return False


def _item(container: Any, key: Any) -> Any:
    return container.get(key, _ABSENT) if type(container) is dict else container[key]


def _is_immutable(value: Any) -> bool:
    kinds = type, range, enum.Enum, jax.tree_util.PyTreeDef, *internals.array_classes()
    return core.is_constant(value) or isinstance(value, kinds)


def _is_arithmetic(value: Any) -> bool:
    is_builtin = any(value is each for each in (abs, divmod, pow, round))
    return is_builtin or getattr(value, "__module__", None) in ("_operator", "math")


def is_fixed(value: Any) -> bool:
    """Whether JAX may use it while compiling. What could change in it is then guarded."""
    # An ndarray here is the value of a traced constant.
    if _is_immutable(value) or type(value) is np.ndarray:
        return True
    trace = current()
    if not callable(value) or isinstance(value, core.RunTime):
        return False
    if isinstance(value, FunctionType) and core.is_own(value):
        return value.__module__.startswith("qiln.interop.jax.")
    if id(value) not in (known := trace[_Known].functions):
        snapshot = _Snapshot(value) if is_pure(value) or _is_arithmetic(value) else None
        known[id(value)] = value, bool(snapshot and snapshot.is_complete)
        if snapshot and snapshot.is_complete and (snapshot.reads or snapshot.arrays):
            source = trace[Outside].source_of(value, getattr(value, "__name__", "a function"))
            trace[Outside].guard(source, snapshot)
    return known[id(value)][1]
