"""How large a program may get before qiln stops compiling it, and says why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qiln.ir import CompileError, Location


class Limits(NamedTuple):
    """The field names are those that `jit` takes in `limits`."""

    operations: int = 500_000
    unroll: int = 20_000
    depth: int = 200
    compiles: int = 1_000

    @staticmethod
    def of(given: Mapping[str, int] | None) -> Limits:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"limits must be a dict, such as {{'unroll': 50_000}}, not {given!r}")
        for name, value in (given or {}).items():
            if name not in Limits._fields:
                raise ValueError(f"limits has {name!r}. There are {', '.join(Limits._fields)}")
            if type(value) is not int or value < 1:
                raise ValueError(f"limits[{name!r}] must be a positive int, not {value!r}")
        return Limits(**given or {})

    @property
    def chosen(self) -> dict[str, int]:
        """The limits that the user has changed from their defaults."""
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}

    def advice(self, name: str) -> str:
        """The end of the message for a limit that has been reached."""
        return (
            f"or raise the limit with qiln.jit(..., limits={{{name!r}: {2 * getattr(self, name)}}})"
            " on the outermost function"
        )


class CallStack:
    """The inlined calls that are under way, and how much of the limits the trace has used."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.path: tuple[Location, ...] = ()
        """The calls that lead here."""
        self.clock = 0
        """Counts the statements and the ops so far."""

    def require_room(self, open_scopes: int) -> None:
        """Check the limit on depth before a call, a loop or a branch is entered."""
        if len(self.path) + open_scopes > self.limits.depth:
            raise RecursionError

    def too_deep(self, location: Location) -> CompileError:
        return CompileError(
            f"the calls, loops and branches nest more than {self.limits.depth} deep, or deeper "
            "than Python's stack allows while compiling. Write a recursion as a loop and a long "
            f"chain of elif as a table, {self.limits.advice('depth')}",
            location,
        )

    def too_many_iterations(self, reason: CompileError | None, location: Location) -> CompileError:
        """`reason` is why the loop is unrolled."""
        limits = self.limits
        error = CompileError(
            f"this loop would be unrolled more than {limits.unroll} times. Let it stay a loop, "
            f"{limits.advice('unroll')}.{f' It is unrolled because {reason}' if reason else ''}",
            location,
        )
        if "unroll" in limits.chosen:
            error.fallback_sites = ()  # The user has asked for this error.
        elif reason is not None:
            error.fallback_sites = reason.fallback_sites or ()
        return error
