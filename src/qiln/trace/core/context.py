"""One attempt at tracing a function: the program so far, and the loops and branches now open.

All other state belongs to the module that uses it, which keeps it as `trace[ItsClass]`.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from qiln.ir import Builder, CompileError, Effect, Node, Var
from qiln.trace.core.fallback_sites import WHOLE_FUNCTION, FallbackSites
from qiln.trace.core.limits import CallStack
from qiln.trace.core.owners import StateByOwner
from qiln.trace.core.plan import History, Options, Plan, Retrace, Unroll
from qiln.trace.core.scopes import Scope

_Live = frozenset[str] | None
_CAPTURED_ORDER = 2
"""A captured program may be differentiated later, up to this many times."""


class Upcalls(NamedTuple):
    """How the lower folders of `trace` call the higher ones. `entry.py` fills it in.

    Python's semantics are recursive: reading an attribute may call a property, whose body reads
    attributes. The imports go one way, and the calls that go the other way come through here.
    """

    call: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    """Calls anything."""
    interpret: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    """Runs a Python function of the user's."""
    outline: Callable[[Any, ast.stmt | ast.expr, str, _Live, _Live], tuple[Any, Any]]
    """Has Python run a statement or an expression."""
    before_failure: Callable[[Node], None]
    """Writes to outside objects what they must hold if this node raises."""
    has_plugin: Callable[[], bool]
    plugin_has_control: Callable[[], bool]
    """Whether the code of a plugin's library is running, and not the user's."""


class OpenDerivatives:
    """The derivatives that are being taken around the code that is being traced."""

    def __init__(self, is_captured: bool) -> None:
        self.count = 0
        self.order = _CAPTURED_ORDER if is_captured else 0
        """How many times that code may come to be differentiated."""
        self.perturbed: set[Var] = set()
        """The values that they differentiate with respect to."""


class Trace(Builder, StateByOwner):
    """An IR builder that also knows which node defines each variable, and in which scope it is."""

    def __init__(self, options: Options, plan: Plan, history: History, upcalls: Upcalls) -> None:
        Builder.__init__(self)
        StateByOwner.__init__(self)
        self.options, self.plan, self.history, self.upcalls = options, plan, history, upcalls
        self.root = self.scope = Scope(None, self.block)
        self.definitions: dict[Var, Node] = {}
        self.positions: dict[Node, int] = {}
        """Sorting nodes by this gives the order in which the program runs them."""
        self._clock = itertools.count()
        self.token = object()
        """Its traced values hold this, and so can tell whether they have outlived it."""
        self.stack = CallStack(options.limits)
        self.fallback = FallbackSites(plan, history)
        self.derivatives = OpenDerivatives(options.standalone)

    @property
    def needs_native(self) -> bool:
        """Whether a derivative, a circuit or an export may have to see through this code."""
        return bool(self.derivatives.order or self.fallback.circuits)

    def spend(self) -> None:
        """Count one statement or op against the limit on operations."""
        self.stack.clock += 1
        if self.stack.clock > (limits := self.options.limits).operations:
            self.forbid(
                f"tracing this function takes more than {limits.operations} operations. Loop over "
                f"ranges and arrays, which are not unrolled, {limits.advice('operations')}"
            )

    def add(self, node: Node) -> tuple[Var, ...]:
        self.spend()
        if Effect.RAISES in node.effects:
            self.upcalls.before_failure(node)
        results = super().add(node)
        # The builder drops this node if an equal one is in scope, and gives that one's results.
        if results is node.results:
            self.define(node)
        return results

    def keep(self, node: Node) -> None:
        super().keep(node)
        self.define(node)

    def define(self, node: Node) -> None:
        self.positions[node] = next(self._clock)
        for result in node.results:
            self.definitions[result] = node

    @contextmanager
    def at(self, scope: Scope) -> Iterator[Scope]:
        """Emit into a scope, which may be an outer one, or one that has been left."""
        outer, self.scope = self.scope, scope
        try:
            with self.inside(scope.block):
                yield scope
        finally:
            self.scope = outer

    def since(self, birth: Scope) -> list[Scope]:
        """The run-time loops and branches between a scope and here, from the inside out."""
        return [scope for scope in self.scope.chain() if not birth.within(scope)]

    def refuse(self, message: str, needs_value: bool = False) -> NoReturn:
        """This has no native form. The code around it will run in Python, if that can help."""
        raise CompileError(message, self.location, needs_value=needs_value)

    def forbid(self, message: str) -> NoReturn:
        """Raise an error that no fallback to Python can mend."""
        with self.fallback.boundary():
            self.refuse(message)

    def leave_to_plugin(self, message: str) -> NoReturn:
        """qiln cannot do this, but the plugin's library can if Python makes the outermost call."""
        error = CompileError(message, self.location)
        error.fallback_sites = () if self.derivatives.order else self.fallback.around_plugin_call()
        raise error

    def give_up(self, message: str) -> NoReturn:
        """Leave the whole function to Python, as when an array's shape is changed in place."""
        error = CompileError(message, self.location)
        error.fallback_sites = () if self.fallback.boundaries else (WHOLE_FUNCTION,)
        raise error

    def unroll(self, key: Hashable, error: CompileError) -> NoReturn:
        """Start the loop again, unrolled. If it cannot be, the user gets this error."""
        self.fallback.attach(error)
        self.plan.unrolled[key] = error
        # A loop that is still open can start again by itself. Otherwise the whole trace must.
        raise Unroll(key) if any(s.loop == key for s in self.scope.chain()) else Retrace


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise CompileError("a traced value was used after the call that made it had been compiled")
    return trace
