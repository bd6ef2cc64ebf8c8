"""The names that Python objects have in the text of a program.

qiln's own functions and classes have fixed names, which are part of the format. Any other object is
declared by its module and its qualified name. An object that cannot be found that way, such as a
lambda, gets a key that is valid in this process only. Reading a declaration imports nothing and
runs nothing.
"""

from __future__ import annotations

import builtins
import dataclasses
import itertools
import os
import sys
from collections import namedtuple
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

from qiln.ir import tree

T = TypeVar("T")

FIXED: dict[str, Any] = {}
LAZY_FIXED = ("Simulator", "count_samples")
"""The fixed names that `FIXED` gains only when circuits are loaded."""
_NAMES: dict[int, str] = {}
_MAX_LIVE = 4096
_live: dict[str, Any] = {}
"""The most recent objects that were declared by a key. Holding them keeps their ids valid."""
_keys: dict[int, str] = {}
_process, _numbers = os.urandom(4).hex(), itertools.count()


def named(name: str) -> Callable[[T], T]:
    """Give a function or class its fixed name.

    If the class has a method `spelling`, an instance is printed as a call with those arguments.
    """

    def register(value: T) -> T:
        FIXED[name], _NAMES[id(value)] = value, name
        return value

    return register


def fixed_name(value: Any) -> str | None:
    return _NAMES.get(id(value))


def is_exception_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


for _value in (*filter(is_exception_class, vars(builtins).values()), print, round, format, repr):
    named(_value.__name__)(_value)
for _value in (str, int, float, complex, bool, tuple, list, dict, slice, range):
    named(_value.__name__)(_value)


class Declaration(NamedTuple):
    """`kind` is "object", "tuple", "record", or the built-in base of an exception."""

    kind: str
    module: str
    name: str
    key: str = ""

    def find(self) -> Any:
        """The object if this process has it already, and otherwise None."""
        if self.key:
            return _live.get(self.key)
        value: Any = sys.modules.get(self.module)
        for part in self.name.split("."):
            # Reading `__dict__` runs no descriptor and no `__getattr__`.
            value = getattr(value, "__dict__", {}).get(part)
        return value

    def stand_in(self, fields: Sequence[str]) -> Any:
        """A substitute for an object that this process lacks. It prints as the original did."""
        stem, base = self.name.rpartition(".")[2], FIXED.get(self.kind)
        made: Any = Absent(self)
        if self.kind == "tuple":
            made = cast(Any, namedtuple)("Absent", fields)
        elif self.kind == "record":
            made = dataclasses.make_dataclass("Absent", fields)
        elif base is not None and is_exception_class(base):
            made = type("Absent", (base,), {})
        made.__name__, made.__qualname__, made._declaration = stem, self.name, self
        return made


class Absent:
    """Stands for a function that was missing when the text was read. A call looks again."""

    def __init__(self, declaration: Declaration) -> None:
        self._declaration = declaration

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        declared = self._declaration
        if not declared.key:
            import_module(declared.module)
        if (function := declared.find()) is None:
            where = "existed only in the process that printed it" if declared.key else "is missing"
            raise LookupError(f"the program calls {declared.module}.{declared.name}, which {where}")
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<absent {self._declaration.name}>"


def kind_of(value: Any) -> str:
    """The `kind` of the value's `Declaration`."""
    if is_exception_class(value):
        return next(filter(None, map(fixed_name, value.__mro__)))
    if isinstance(value, type) and tree.is_named_tuple(value):
        return "tuple"
    return "record" if isinstance(value, type) and dataclasses.is_dataclass(value) else "object"


def declaration(value: Any) -> Declaration:
    """How the text declares an object that has no fixed name."""
    if isinstance(value, Absent | type) and "_declaration" in vars(value):
        return Declaration(*vars(value)["_declaration"])
    source = value if callable(value) and hasattr(value, "__name__") else type(value)
    module = getattr(source, "__module__", None) or "numpy"
    module = "operator" if module == "_operator" else str(module)
    found = Declaration(kind_of(value), module, getattr(source, "__qualname__", source.__name__))
    if found.find() is value:
        return found
    if _live.get(_keys.get(id(value), "")) is not value:
        # A forked child inherits `_process` and the counter, so the key has the pid too.
        _keys[id(value)] = key = f"{_process}.{os.getpid()}.{next(_numbers)}"
        _live[key] = value
        if len(_live) > _MAX_LIVE:
            # Forget the oldest.
            _keys.pop(id(_live.pop(next(iter(_live)))), None)
    return found._replace(key=_keys[id(value)])
