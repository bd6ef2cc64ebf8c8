"""Lets the unpickled copies of a function share its compiled variants.

A worker unpickles a function for each task. Every copy has its own globals, cells and data, as a
plain function's would, so one copy cannot stand for another. But a variant refers to a copy only
through its guard steps, which start from functions, globals and cells. With those *parts* replaced
by another copy's, the variant serves that copy.

A `CodeGraph` numbers the parts of a copy. Two copies belong to one *family*, and share variants, if
their parts agree in everything that no step guards.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pickle import dumps
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from qiln.api.pickling import Portable, is_importable
from qiln.ir import Action, Step
from qiln.trace import Traced
from qiln.trace.core import History

_MAX_FAMILIES, _MAX_VARIANTS = 32, 8
_MEMBERS = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
}
_CODE = (FunctionType, CodeType, Portable, *_MEMBERS)
"""A guard that one of these is the same object may take the other copy's in its place."""
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, np.ndarray})


class _Part(NamedTuple):
    """Stands for a part in the steps of a shared variant."""

    number: int


class _Family(NamedTuple):
    """Each variant is a trace with `_Part`s in its steps, and what was compiled from it."""

    history: History
    variants: list[tuple[Traced, Any]]


_families: dict[tuple[Any, ...], _Family] = {}
"""In the order of their last use. Only the thread that is compiling touches them."""


def _is_module_level(function: FunctionType) -> bool:
    """Whether it belongs to a module of this process, and so to every copy."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is function.__globals__


def _contents(value: Any) -> Iterable[Any]:
    """What a guarded step could read from the value, where that may lead to code."""
    if isinstance(value, list | tuple):
        return value
    if type(value) is dict:
        return (part for key, part in value.items() if key != "__builtins__")
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ == "builtins" or is_importable(kind):
        return ()
    return *kind.__mro__, *getattr(value, "__dict__", {}).values()


class CodeGraph:
    """The code that a function and its arguments lead to, numbered in a repeatable order."""

    def __init__(self, function: Portable, arguments: Iterable[Any]) -> None:
        self.parts: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.seen: set[int] = set()
        self.number(function)
        self.visit(arguments)
        # Describing a part appends the parts that it leads to, so this visits them all.
        key = tuple(map(self.described, self.parts))
        # Taking the family out and putting it back makes it the most recently used.
        self.family = _families[key] = _families.pop(key, _Family(History(), []))
        for oldest in list(_families)[:-_MAX_FAMILIES]:
            del _families[oldest]

    def number(self, part: Any) -> int:
        if id(part) not in self.numbers:
            self.numbers[id(part)] = len(self.parts)
            self.parts.append(part)
        return self.numbers[id(part)]

    def visit(self, values: Iterable[Any]) -> None:
        """Number the code that guarded steps may reach from these values."""
        todo = list(values)
        while todo:
            value = todo.pop()
            if isinstance(value, _CODE):
                self.number(value)
            elif type(value) not in _PLAIN and id(value) not in self.seen:
                self.seen.add(id(value))
                todo += _contents(value)

    def described(self, part: Any) -> tuple[Any, ...]:
        """What a trace may know of the part without a guard, with the numbers of other parts."""
        if isinstance(part, FunctionType):
            if _is_module_level(part):
                return (part,)
            cells = part.__closure__ or ()
            for cell in cells:
                with suppress(ValueError):  # The cell is empty.
                    self.visit([cell.cell_contents])
            self.visit([part.__defaults__, part.__kwdefaults__])
            self.visit(value for name, value in vars(part).items() if name != "__transformed__")
            inner = (part.__code__, part.__globals__, *cells)
            return part.__code__.co_filename, part.__module__, *map(self.number, inner)
        if isinstance(part, Portable):
            if is_importable(part):
                return (part,)
            settings, held = part._saved()
            return type(part), dumps(settings), *map(self.number, held)
        if type(part) in _MEMBERS:
            return type(part), *(self.number(getattr(part, name)) for name in _MEMBERS[type(part)])
        if isinstance(part, CodeType):
            return (part,)
        self.visit([part])
        return (type(part),)

    def abstracted(self, steps: Sequence[Step]) -> Iterator[Step]:
        """The steps with a `_Part` in place of each of this copy's parts."""

        def part(value: Any) -> Any:
            return _Part(self.numbers[id(value)]) if id(value) in self.numbers else value

        for step in steps:
            action, _, operand = step
            if action == Action.GLOBAL:
                operand = operand[0], part(operand[1]), operand[2]
            elif action == Action.CONSTANT or (action == Action.IS and isinstance(operand, _CODE)):
                operand = part(operand)
            yield step._replace(operand=operand)

    def bound(self, steps: Sequence[Step]) -> Iterator[Step]:
        """The inverse of `abstracted`."""

        def own(value: Any) -> Any:
            return self.parts[value.number] if isinstance(value, _Part) else value

        for step in steps:
            is_global = step.action == Action.GLOBAL
            operand = tuple(map(own, step.operand)) if is_global else own(step.operand)
            yield step._replace(operand=operand)

    def share(self, traced: Traced, compiled: Any) -> None:
        """Offer a variant to the family, unless it uses objects that its steps do not name."""
        if not traced.is_tied:
            variants, steps = self.family.variants, list(self.abstracted(traced.steps))
            variants[:] = [*variants[1 - _MAX_VARIANTS :], (replace(traced, steps=steps), compiled)]

    def inherited(self) -> Iterator[tuple[Traced, Any]]:
        """The family's variants as this copy's, the oldest first."""
        for traced, compiled in self.family.variants:
            yield replace(traced, steps=list(self.bound(traced.steps))), compiled
