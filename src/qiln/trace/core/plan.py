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
    """Steers the trace. As a `BaseException`, it passes a library's `except Exception`."""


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
        """The code and the objects that are left to Python, each with the reason to report."""
        self.static: set[str] = set()
        """The inputs and sizes that are specialised, because Python needs their values."""
        self.static_floats = 0
        self.unrolled: dict[Hashable, CompileError] = {}
        """The loops that must be unrolled, each with the error to raise if that fails too."""
        self.writing: set[Hashable] = set()
        """The loops that write to an array whose elements a plugin needed while compiling."""


class History:
    """What the earlier compilations of one function have shown."""

    def __init__(self) -> None:
        self._seen: dict[str, str | None] = {}
        self.specialisations = 0
        """How many variants have been compiled for the value of an input."""
        self.in_python: set[Hashable] = set()
        """The keys that every `Plan.in_python` starts with."""
        self.is_transformed = False
        """Whether it has a transformation or a circuit, which could not take Python's objects."""
        self._texts: dict[str, set[Any]] = {}

    def has_many(self, name: str, text: str | bytes) -> bool:
        """Note a string input. Tells whether it has had too many values to specialise on each."""
        seen = self._texts.setdefault(name, set())
        if len(seen) <= _MOST_TEXTS:
            seen.add(text)
        return len(seen) > _MOST_TEXTS and not self.is_transformed

    def varies(self, name: str, value: Any) -> bool:
        """Note an outside number. Tells whether it has ever changed, and so must be a parameter."""
        if self._seen.setdefault(name, repr(value)) != repr(value):
            self._seen[name] = None
        return self._seen[name] is None


class Stream:
    """Seeds that the caller sets for each call. They replace the seeds of devices too."""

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
