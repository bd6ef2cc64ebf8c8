"""What a trace is given: the options, and what earlier calls and earlier attempts have learnt.

A trace that learns something too late, such as that a loop must be unrolled, notes it in the `Plan`
and raises `Retrace`. The next attempt starts from that plan.
"""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qiln.ir import CompileError
from qiln.trace.core.limits import Limits
from qiln.trace.core.owners import StateByOwner

_MOST_TEXTS = 32


class Signal(BaseException):
    """Steers the trace. No `except Exception` in a library catches it."""


class Retrace(Signal):
    """The trace's `Plan` has changed, so it must start again."""


class Unroll(Signal):
    """An open loop must start again, unrolled."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


class Unreachable(Signal):
    """The code so far always raises at run time."""


class Plan(StateByOwner):
    """What earlier attempts at this trace have learnt. Other modules add theirs as `plan[Kind]`."""

    def __init__(self, in_python: dict[Hashable, str]) -> None:
        super().__init__()
        self.in_python = in_python
        """The code and the objects that are left to Python, with the reason to warn of."""
        self.static: set[str] = set()
        """The inputs and sizes whose values Python needs."""
        self.static_floats = 0
        self.unrolled: dict[Hashable, CompileError] = {}
        """Loops that cannot stay loops, each with the error to raise if it cannot unroll either."""
        self.writing: set[Hashable] = set()
        """Loops that turned out to write to an array whose elements a plugin needed."""


class History:
    """An outside number is a constant until it is seen to change, and a parameter from then on."""

    def __init__(self) -> None:
        self._seen: dict[str, str | None] = {}
        self.specialisations = 0
        """How many variants have been compiled for the value of an input."""
        self.in_python: set[Hashable] = set()
        """What calls have shown must be left to Python."""
        self.is_transformed = False
        """Whether it has a transformation or a circuit, which could not take Python's objects."""
        self._texts: dict[str, set[Any]] = {}

    def has_many(self, name: str, text: str | bytes) -> bool:
        """Whether a string is new so often, as a file's name may be, that it had better be data."""
        seen = self._texts.setdefault(name, set())
        if len(seen) <= _MOST_TEXTS:
            seen.add(text)
        return len(seen) > _MOST_TEXTS and not self.is_transformed

    def leave_to_python(self, key: Hashable) -> None:
        self.in_python.add(key)

    def varies(self, name: str, value: Any) -> bool:
        if self._seen.setdefault(name, repr(value)) != repr(value):
            self._seen[name] = None
        return self._seen[name] is None


class Stream:
    """Seeds that the caller sets for each call. They stand in for those of devices too."""

    source: ContextVar[np.random.Generator] = ContextVar("stream")

    def bytes(self, length: int) -> bytes:
        return self.source.get().bytes(length)


@dataclass(frozen=True)
class Options:
    dynamic: bool = True
    autograph: bool = True
    checks: bool = True
    standalone: bool = False
    """The program will run without guards, so all that it reads from outside is baked in."""
    seeds: np.random.Generator | Stream | None = None
    """Where the program's own random numbers start from, at each call."""
    watcher: Any = None
    """Gets each circuit once its passes have run, and adds what will report its gates."""
    exporting: bool = False
    """Circuits are for another machine, so they keep their measurements and shots."""
    limits: Limits = field(default_factory=Limits)
