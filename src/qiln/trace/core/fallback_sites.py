"""Chooses the code that Python runs when something has no native form.

A *fallback site* is an expression or a statement that Python could run in place of compiled code,
or else the whole function. A `CompileError` lists the sites around it, from the inside out. The
first that is not yet in `Plan.in_python` is added to it, and the trace starts again. If none is
left, the user gets the error.

A *boundary* is the edge of a transformation, a circuit or an explicit form such as `qiln.cond`. An
error inside one lists no site outside it, since Python would only meet the same error.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from qiln.ir import CompileError, Location
from qiln.trace.core.plan import History, Plan

WHOLE_FUNCTION = "the whole function"
Site = tuple[str, ast.AST, tuple[Location, ...]]
"""The word "statement" or "expression", its syntax, and the calls that lead to it."""


class Fallback(NamedTuple):
    """Something that runs in "NumPy" or in "Python"."""

    location: Location
    runs_in: str
    reason: str = ""


class _Boundary(NamedTuple):
    sites_outside: int
    is_plugin_call: bool


class FallbackSites:
    def __init__(self, plan: Plan, history: History) -> None:
        self._plan, self._history = plan, history
        self.sites: list[Site] = []
        """The user's statements and expressions that are being run, outermost first."""
        self.boundaries: list[_Boundary] = []
        self.circuits = 0
        """How many of the boundaries are circuits. Python could not apply their gates."""
        self.pending: dict[Hashable, str] = {}
        """What this attempt has found that Python must run. If there is any, another follows."""
        self.taken: dict[str, Fallback] = {}
        """What the program leaves to NumPy or to Python, by name."""

    def leave_to_python(self, key: Hashable, reason: str = "") -> bool:
        """Add the key to the next attempt's plan. Gives False if this attempt had it already."""
        if key in self._plan.in_python:
            return False
        self.pending.setdefault(key, reason)
        return True

    def attach(self, error: CompileError, *first: Hashable) -> None:
        """Give the error the sites around this point, after `first`, unless it has its sites."""
        if error.fallback_sites is not None:
            return
        # Python cannot run a part of a circuit, so an error in one has no site at all.
        if self.circuits:
            error.fallback_sites = ()
        elif self.boundaries:
            inside = self.sites[self.boundaries[-1].sites_outside :]
            error.fallback_sites = (*first, *reversed(inside))
        else:
            error.fallback_sites = (*first, *reversed(self.sites), WHOLE_FUNCTION)

    def around_plugin_call(self) -> tuple[Hashable, ...]:
        """The sites outside all boundaries, unless the outermost is one of qiln's own."""
        if not self.boundaries:
            return *reversed(self.sites), WHOLE_FUNCTION
        count, is_plugin_call = self.boundaries[0]
        return (*reversed(self.sites[:count]), WHOLE_FUNCTION) if is_plugin_call else ()

    def innermost_callee(self) -> str:
        """The function that the innermost site calls, as the user has written it."""
        node = self.sites[-1][1] if self.sites else None
        return ast.unparse(node.func) if isinstance(node, ast.Call) else ""

    @contextmanager
    def boundary(self, is_circuit: bool = False, is_plugin: bool = False) -> Iterator[None]:
        self._history.is_transformed = True
        self.boundaries.append(_Boundary(len(self.sites), is_plugin))
        self.circuits += is_circuit
        try:
            yield
        except CompileError as error:
            self.attach(error)
            raise
        finally:
            self.boundaries.pop()
            self.circuits -= is_circuit
