"""Runs one of the user's Python functions in a trace, with or without its source.

Without source, Python runs the function itself, on stand-ins for its globals and cells. Control
flow on traced values is then out of reach, and so are writes to anything but arrays and locals.
"""

from __future__ import annotations

import builtins
import dis
import enum
import inspect
from collections.abc import Sequence
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

import numpy as np

from qiln.ir import CompileError, Location, tree
from qiln.trace import calls
from qiln.trace.calls import Interpreted, adopt, call
from qiln.trace.core import Tracer, current, faults
from qiln.trace.interpreter.statements import Function
from qiln.trace.outside import Outside
from qiln.trace.syntax import all_code, source
from qiln.trace.values import UNBOUND, Choice, Objects, is_opaque, plugin_spec_of

_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR")


def interpret(function: FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    outside = current()[Outside]
    # Reading these guards them, since they can be replaced between calls.
    outside.attribute(function, "__code__").get()
    defaults, named = (
        getattr(function, name) and outside.attribute(function, name).get()
        for name in ("__defaults__", "__kwdefaults__")
    )
    found = source.find(function.__code__, function.__globals__)
    if found is None:
        return _run_without_source(function, defaults, named, args, kwargs)
    return Function(found.node, function, defaults or (), named or {})(*args, **kwargs)


def _run_without_source(
    function: FunctionType, defaults: Any, named: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    trace, code = current(), function.__code__
    outside, before = trace[Outside], trace.location
    trace.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
    why = (
        f"The source of {code.co_name} is not available, or has changed since it was imported, so "
        "Python's own control flow and assignments in it cannot be converted"
    )

    def refuse(problem: str) -> NoReturn:
        error = CompileError(problem, trace.location)
        error.add_cause(why)
        raise error

    names: dict[str, Any] = {"__builtins__": vars(builtins)}
    instructions = ((part, i) for part in all_code(code) for i in dis.get_instructions(part))
    for owner, instruction in instructions:
        name = instruction.argval
        if instruction.opname in ("PUSH_EXC_INFO", "IMPORT_NAME", "LOAD_BUILD_CLASS"):
            refuse("its try, with, import or class cannot be compiled")
        if instruction.opname == "LOAD_GLOBAL":
            value = outside.global_of(function, name).get()
            if value is not UNBOUND:
                names[name] = _stand_in(value)
        elif instruction.opname in _WRITES or (
            instruction.opname == "STORE_DEREF" and name in owner.co_freevars
        ):
            refuse(f"the assignment to '{name}' cannot be compiled")
    cells = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        value = outside.attribute(cell, "cell_contents", name).get()
        cells.append(CellType() if value is UNBOUND else CellType(_stand_in(value)))
    # The same bytecode, but all that it can reach from outside is a stand-in.
    twin = FunctionType(code, names, code.co_name, _stand_in(defaults), tuple(cells))
    twin.__kwdefaults__ = _stand_in(named)
    reachable = [*args, *kwargs.values(), *names.values()]
    try:
        with calls.watching(reachable):
            result = twin(*_stand_in(tuple(args)), **_stand_in(kwargs))
    except CompileError as error:
        if error.needs_value:
            error.add_cause(why)
        raise
    except (TypeError, AttributeError) as error:
        # A proxy has no operators, so it may be the cause if it stands for something that has.
        is_suspect = any(proxy._hides_operators for proxy in outside.proxies.values())
        if not trace.needs_native or (is_suspect and not faults.is_deliberate(error)):
            refuse("it uses an object in a way that cannot be traced")
        raise
    trace.location = before
    return adopt(_real(result))


class _Proxy(Interpreted):
    """Sends the attribute reads and calls of code without source through the interpreter."""

    is_users = True

    def __init__(self, target: Any) -> None:
        self._target = target
        is_code = isinstance(target, ModuleType | np.ufunc | type) or inspect.isroutine(target)
        self._hides_operators = isinstance(target, enum.EnumMeta) or not is_code

    def __getattr__(self, name: str) -> Any:
        return _stand_in(calls.get_attribute(self._target, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _stand_in(call(self._target, _real(args), _real(kwargs)))

    def __bool__(self) -> bool:
        return bool(call(bool, [self._target]))

    def __format__(self, spec: str) -> str:
        return str(call(format, [self._target, spec]))

    def __repr__(self) -> str:
        return str(call(repr, [self._target]))

    def __eq__(self, other: object) -> bool:
        return bool(self._target == _real(other))

    def __hash__(self) -> int:
        return hash(self._target)

    def __instancecheck__(self, value: Any) -> bool:
        return bool(call(isinstance, [_real(value), self._target]))


def _stand_in(value: Any) -> Any:
    """What code without source gets in place of a value."""
    if is_opaque(value) or isinstance(value, Choice):
        current().refuse("code without source cannot be traced on objects that only Python knows")
    is_exception_class = isinstance(value, type) and issubclass(value, BaseException)
    if isinstance(value, Tracer | _Proxy) or is_exception_class:
        return value
    if tree.children(value) is not None:
        return calls.map_children(_stand_in, value)
    is_unguarded = calls.is_outside(value) and not plugin_spec_of(value)
    needs_proxy = callable(value) or isinstance(value, ModuleType) or is_unguarded
    return current()[Outside].proxies.setdefault(id(value), _Proxy(value)) if needs_proxy else value


def _real(value: Any) -> Any:
    """The inverse of `_stand_in`."""
    names = value.__globals__ if isinstance(value, FunctionType) else {}
    # Such globals are those that `_run_without_source` has made.
    if "__builtins__" in names and "__name__" not in names:
        return _InnerFunction(value)
    return value._target if isinstance(value, _Proxy) else calls.map_children(_real, value)


class _InnerFunction(Interpreted):
    """A function that code without source has defined, and so already sees only stand-ins."""

    is_users = True

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                adopt(cell.cell_contents)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with calls.watching([value for value, _ in current()[Objects].births.values()]):
            return adopt(_real(self._function(*_stand_in(args), **_stand_in(kwargs))))
