"""The steps that fetch and test what a function uses from outside, as each call starts."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from qiln.ir import INDEX, MISSING, OBJECT, Action, Input, Step, Type, Var, frozen
from qiln.trace.core.context import Trace
from qiln.trace.core.provenance import Provenance
from qiln.trace.core.storage import Storage

Axes = Mapping[int, str]


@frozen
class Source:
    """An outside object, the step that fetches it, and how the user would spell it."""

    value: Any
    step: int
    name: str


@frozen
class Parameter:
    source: Source
    var: Var
    storage: Storage | None = None
    original: Source | None = None
    """The array that the parameter is an aligned, native copy of."""
    transposed: bool = False


class Steps:
    """The part of `Outside` that the lower folders need. `trace[Steps]` is `trace[Outside]`."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.steps: list[Step] = []
        self.subjects: list[str] = []
        """What each step looks at, as the user would spell it."""
        self.parameters: list[Parameter] = []
        self.sources: dict[int, Source] = {}
        """The outside objects, by the `id` of what the traced code holds: each or its stand-in."""
        self.bounded: set[tuple[Any, int]] = set()
        """The int parameters that are guarded to be at least some number."""
        self.by_type: list[Source] = []
        """The mutable objects that another call may replace with others of their class."""
        self.changed_in_python: list[str] = []
        self.joined: dict[int, Any] = {}
        """What `number_of` gives for each container that a join has made, by its `id`."""
        self.numbered: list[Source] = []
        self.is_adding = False
        """Whether the assignment that is being traced adds to its target."""
        self.last_read: tuple[Any, Hashable] = None, None
        """The value that was last read from Python's side of a member, and when that was."""
        self.converted: list[Source] = []
        """The objects that are read whole as the call starts, as to make an array of one."""
        self._pinned: set[int] = set()
        self._references: dict[int, Var] = {}

    def step(self, action: Action, source: Source | None, operand: Any) -> int:
        """Add a step, and give its number."""
        self.steps.append(Step(action, source.step if source else 0, operand))
        self.subjects.append(source.name if source else "something that it reads")
        # `IS` pins the object that it tests, and `CONSTANT` the one that it gives.
        if action in (Action.IS, Action.CONSTANT):
            self._pinned.add(source.step if source else len(self.steps) - 1)
        return len(self.steps) - 1

    def constant(self, value: Any, name: str) -> Source:
        """Add a step that gives this very object in every call."""
        return Source(value, self.step(Action.CONSTANT, None, value), name)

    def fetch(self, action: Action, source: Source, operand: Any, name: str) -> Source:
        """Add a step, and run it now too. Its value is `MISSING` if there is no such member."""
        try:
            if action == Action.ATTRIBUTE:
                value = getattr(source.value, operand)
            else:
                value = operand(source.value) if action == Action.CALL else source.value[operand]
        except (AttributeError, LookupError, ValueError):
            value = MISSING
        return Source(value, self.step(action, source, operand), name)

    def guard(self, source: Source, view: Callable[[Any], Any]) -> None:
        """Make the program valid only while `view` gives what it gives now for this object."""
        seen = self.fetch(Action.CALL, source, view, source.name)
        self.step(Action.EQUALS, seen, seen.value)

    def numbers(self) -> dict[Any, int]:
        """The sizes and the integers that this call's parameters have."""
        found: dict[Any, int] = {}
        for parameter in self.parameters:
            var, value = parameter.var, parameter.source.value
            if var.dtype == OBJECT:
                continue
            lengths = np.shape(value)[::-1] if parameter.transposed else np.shape(value)
            found.update(zip((size.atom for size in var.shape), lengths, strict=True))
            if var.type == INDEX:
                found[var] = int(value)
        return found

    def holds(self, value: Any) -> bool:
        """Whether this is an outside object itself, and no stand-in."""
        return id(value) in self.sources and self.sources[id(value)].value is value

    def source_of(self, value: Any, name: str) -> Source:
        """How to reach an outside object. One that no step has fetched becomes a constant."""
        if id(value) not in self.sources:
            self.sources[id(value)] = self.constant(value, name)
        return self.sources[id(value)]

    def number_of(self, container: Any) -> Any:
        """Its place in `numbered`, counting from 1, or else 0. This may be a traced number."""
        if (source := self.sources.get(id(container))) is None:
            return self.joined.get(id(container), 0)
        for number, each in enumerate(self.numbered, 1):
            if each is source:
                return number
        self.numbered.append(source)
        return len(self.numbered)

    def is_pinned(self, source: Source) -> bool:
        """Whether it is this very object in every call."""
        return source.step in self._pinned or self.trace.options.standalone

    def pin(self, value: Any) -> None:
        if not self.is_pinned(source := self.sources[id(value)]):
            self.step(Action.IS, source, source.value)

    def reference(self, source: Source) -> Var:
        """A parameter that holds the object itself."""
        if source.step not in self._references:
            var = self._references[source.step] = Var(Type(OBJECT), source.name)
            self.trace[Provenance].inputs[var] = None
            self.step(Action.PASS, source, Input(object, OBJECT))
            self.parameters.append(Parameter(source, var))
        return self._references[source.step]
