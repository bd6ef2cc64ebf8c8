"""Forecasts what Python code can reach from the objects that it is given, and may change there.

The forecast looks at the objects as they are while compiling. What may change is read from Python
at each use. The rest is read once and checked after each call, so a wrong forecast never gives a
wrong result.
"""

from __future__ import annotations

import dis
import gc
import heapq
import itertools
from contextlib import suppress
from functools import lru_cache
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from qiln.trace import core
from qiln.trace.core import CONTAINERS, is_user_class
from qiln.trace.syntax import all_code
from qiln.trace.values import plugin_spec_of

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 200
MUTATORS = frozenset(
    """add append appendleft clear discard extend insert insort pop popitem popleft
    remove reverse setdefault setitem shuffle sort update __setitem__ __delitem__
    __iadd__""".split()  # noqa: SIM905
).union(name for name in heapq.__all__ if name.startswith("heap"))
_ALL = frozenset("*")
_WAITS = ("threading", "_thread", "queue", "_queue", "concurrent", "multiprocessing", "asyncio")
_ARRAY_LIKES = ("pandas", "xarray", "pint", "astropy", "polars", "dask")
_ARRAY_MUTATORS = frozenset(["at", "copyto", "fill", "fill_diagonal", "out", "place", "put"])


class Uses(NamedTuple):
    """What some code names, and what it assigns to. It `mutates` if it may change a container."""

    names: frozenset[str]
    attributes: frozenset[str]
    globals: frozenset[str]
    cells: frozenset[str]
    mutates: bool


def _top(load: dis.Instruction) -> Any:
    """The name that a load leaves on top of the stack. Since Python 3.13 it may load two."""
    return load.argval[-1] if "FAST" in load.opname and type(load.argval) is tuple else load.argval


@lru_cache(maxsize=1024)
def uses_of(code: CodeType) -> Uses:
    instructions = [each for part in all_code(code) for each in dis.get_instructions(part)]

    def written(target: str) -> frozenset[str]:
        opcodes = f"STORE_{target}", f"DELETE_{target}"
        return frozenset(i.argval for i in instructions if i.opname in opcodes)

    # `self.x = ...` in `__init__` sets up a new object, and changes none that has been read.
    if code.co_name == "__init__":
        instructions = [
            i
            for last, i in itertools.pairwise(instructions)
            if not (i.opname == "STORE_ATTR" and _top(last) in code.co_varnames[:1])
        ]
    names = frozenset(i.argval for i in instructions if isinstance(i.argval, str))
    # The names of a call's keywords, such as `out`, are a tuple among the constants.
    keywords = {name for each in code.co_consts if isinstance(each, tuple) for name in each}
    in_place = any(i.opname == "BINARY_OP" and i.argrepr.endswith("=") for i in instructions)
    in_place |= not _ARRAY_MUTATORS.isdisjoint(names | keywords)
    return Uses(
        names,
        _ALL if names & {"setattr", "__dict__", "vars"} else written("ATTR"),
        _ALL if "globals" in names else written("GLOBAL"),
        written("DEREF").intersection(code.co_freevars),
        bool(written("SUBSCR") or written("SLICE") or names & MUTATORS or in_place),
    )


class Reach:
    """The objects that the calls into Python so far can reach, and what that code assigns to."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.given: set[int] = set()
        """The objects that a library gets as they are, and may do anything to."""
        self.attributes: set[str] = set()
        self.variables: set[tuple[int, str]] = set()
        """The globals and cells that may be assigned, by the `id` of their dict or cell."""
        self.mutates = False
        self.sees_arrays = False
        """Whether it may get at an array from outside."""
        self.sees_plugin = False
        self.sees_threads = False
        """Whether it may wait for another thread, which may then have changed anything."""
        self.sees_array_likes = False
        """Whether it may give an object that takes over NumPy's operators."""
        self.is_unbounded = False
        """Whether it calls what it takes from an outside container, which may be any function."""
        self._names: set[str] = set()
        self._members: dict[str, list[Any]] = {}
        """The methods and module members that count as reached once some code names them."""
        self._todo: list[Any] = []

    def may_assign(self, owner: Any, name: str) -> bool:
        if {(id(owner), name), (id(owner), "*")} & self.variables or id(owner) in self.given:
            return True
        if isinstance(owner, dict | CellType) or id(owner) not in self.objects:
            return False
        # A library's object may change itself in code that this does not read.
        is_librarys = not is_user_class(owner if isinstance(owner, type) else type(owner))
        is_plain = type(owner).__name__.endswith("Namespace") or isinstance(owner, ModuleType)
        is_assigned = name in self.attributes or "*" in self.attributes
        return is_assigned or (is_librarys and not is_plain and not callable(owner))

    def may_write_arrays(self) -> bool:
        return self.sees_arrays and (self.mutates or bool(self.given))

    def give_up(self) -> None:
        self.is_unbounded = self.sees_arrays = self.mutates = True

    def may_change(self, container: Any) -> bool:
        if self.is_unbounded:
            return True
        if type(container) not in CONTAINERS:
            fields = getattr(container, "__dataclass_fields__", ())
            return any(self.may_assign(container, name) for name in fields)
        return id(container) in self.given or (self.mutates and id(container) in self.objects)

    def give(self, value: Any) -> None:
        """Note that a library gets this object, and may call any of its methods."""
        self.given.add(id(value))
        if is_user_class(type(value)):
            self._name({name for base in type(value).__mro__ for name in vars(base)})
        self.add(value)

    def add(self, value: Any) -> None:
        """Follow all that can be reached from the value, and from anything else that is queued."""
        self._todo.append(value)
        while self._todo:
            value = self._todo.pop()
            if id(value) in self.objects or core.is_constant(value):
                continue
            if len(self.objects) > _MOST_OBJECTS:
                self.sees_arrays = True
                self._todo.clear()
                return
            self.objects[id(value)] = value
            self._visit(value)

    def name(self, method: str) -> None:
        self._name({method})
        self.add(None)

    def add_code(self, code: CodeType, names: dict[str, Any], cells: dict[str, CellType]) -> None:
        self._code(code, names, cells)
        self.add(None)

    def _code(self, code: CodeType, names: dict[str, Any], cells: dict[str, CellType]) -> None:
        uses = uses_of(code)
        self.attributes |= uses.attributes
        self.mutates |= uses.mutates
        self.variables.update((id(names), name) for name in uses.globals)
        self.variables.update((id(cells[n]), "cell_contents") for n in uses.cells if n in cells)
        self._todo += [*cells.values(), *(names[name] for name in uses.names if name in names)]
        self._name(uses.names)

    def _name(self, names: set[str] | frozenset[str]) -> None:
        self._names |= names
        for name in self._names & self._members.keys():
            self._todo += self._members.pop(name)

    def _offer(self, members: Any) -> None:
        """Queue the special methods, and the members that code has named. The others wait."""
        for name, member in list(members.items()):
            is_implicit = name.endswith("__") and (callable(member) or name == "__new__")
            if name in self._names or is_implicit:
                self._todo.append(member)
            else:
                self._members.setdefault(name, []).append(member)

    def _visit(self, value: Any) -> None:
        self.sees_plugin |= plugin_spec_of(value) is not None
        package = _defining_package(value)
        self.sees_threads |= package in _WAITS
        self.sees_array_likes |= package in _ARRAY_LIKES
        if isinstance(value, np.ndarray):
            self.sees_arrays = True
        elif core.is_user_function(value):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            self._code(value.__code__, value.__globals__, dict(cells))
            self._todo += [value.__defaults__, value.__kwdefaults__]
        elif isinstance(value, FunctionType):
            self._todo += [*(value.__closure__ or ()), getattr(value, "__wrapped__", None)]
        elif isinstance(value, ModuleType):
            self.sees_plugin |= value.__name__.startswith("pennylane")
            self._offer({k: v for k, v in vars(value).items() if _is_users(v)})
        elif isinstance(value, type):
            for base in filter(is_user_class, value.__mro__):
                self.objects[id(base)] = base
                self._offer(vars(base))
        elif isinstance(value, CellType):
            with suppress(ValueError):
                self._todo.append(value.cell_contents)
        elif isinstance(value, MethodType):
            self._todo += [value.__func__, value.__self__]
        elif isinstance(value, BuiltinMethodType):
            self.mutates |= value.__name__ in MUTATORS
            if not isinstance(value.__self__, ModuleType):
                self._todo.append(value.__self__)
        elif core.is_own(value) and not is_user_class(type(value)):
            self._todo.append(getattr(value, "__wrapped__", None))
        elif isinstance(value, core.loaded_classes("logging", "Logger")):
            handlers = [*value.handlers, *value.filters]
            self._todo += [value.parent, *filter(_is_users, handlers)]
            self._name({"emit", "filter", "format", "handle"})
        elif not core.is_reporter(type(value)):
            self._visit_object(value)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if kind is dict and "__builtins__" in value:
            return  # A module's globals, which a generator or a frame holds.
        held = gc.get_referents(value)
        # The two ends of a long container stand for all of it.
        self._todo += [kind, *held[:_MOST_ITEMS], *held[_MOST_ITEMS:][-_MOST_ITEMS:]]
        # A library's object may come to hold an array by the next call.
        is_plain = kind in CONTAINERS or isinstance(value, tuple | property) or callable(value)
        self.sees_arrays |= not (is_plain or is_user_class(kind))


def _defining_package(value: Any) -> str:
    if isinstance(value, ModuleType):
        return core.package_of(value.__name__)
    is_named = isinstance(value, type | FunctionType)
    return core.package_of((value if is_named else type(value)).__module__)


def _is_users(value: Any) -> bool:
    if isinstance(value, type):
        return is_user_class(value)
    return core.is_user_function(value) or type(value) in CONTAINERS or is_user_class(type(value))
