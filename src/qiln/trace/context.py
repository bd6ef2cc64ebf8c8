"""The state of one trace: the program so far, and the run-time loops and branches now open."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from qiln.ir import INDEX, Block, Builder, CompileError, Const, Node, Operand, Region, Size, Var
from qiln.ir.evaluation import Evaluation

if TYPE_CHECKING:
    from qiln.trace.outside import Outside
    from qiln.trace.places import Place
    from qiln.trace.storage import State, Storage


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


@dataclass
class Plan:
    """What earlier attempts at this trace have learnt."""

    static: set[str] = field(default_factory=set)
    """The inputs and sizes whose values Python needs."""
    unrolled: dict[Hashable, CompileError] = field(default_factory=dict)
    """Loops that cannot stay loops, each with the error to raise if it cannot unroll either."""


@dataclass(frozen=True)
class Options:
    dynamic: bool = True
    autograph: bool = True
    checks: bool = True
    standalone: bool = False
    """The program will run without guards, so all that it reads from outside is baked in."""


class Memo:
    """What a loop's last trace learnt, for when a loop around it is traced again."""

    def __init__(self) -> None:
        self.entries: dict[Any, Any] = {}
        self.params: set[Var] = set()
        self.inner: dict[Hashable, Memo] = {}


class Scope:
    """The whole function, one trace of a run-time loop's body, or one arm of a run-time branch."""

    def __init__(
        self,
        parent: Scope | None,
        block: Block,
        loop: Hashable | None = None,
        selector: Operand | None = None,
        memo: Memo | None = None,
    ) -> None:
        self.parent, self.block, self.loop, self.selector = parent, block, loop, selector
        self.memo: Memo = memo or (parent.memo if parent else Memo())
        self.visits: dict[Hashable, int] = parent.visits if parent and memo is None else {}
        self.start = Var(INDEX).key
        self.states: WeakKeyDictionary[Storage, State] = WeakKeyDictionary()
        self.carries: dict[Storage, tuple[Operand, Var]] = {}
        self.journal: dict[Place, Any] = {}

    def chain(self) -> Iterator[Scope]:
        """This scope and those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def within(self, other: Scope) -> bool:
        return other in self.chain()


class Trace(Builder):
    outside: Outside
    interpret: Callable[[Any, Sequence[Any], dict[str, Any]], Any]
    """Runs a Python function of the user's."""

    def __init__(self, options: Options, plan: Plan) -> None:
        super().__init__()
        self.options, self.plan = options, plan
        self.root = self.scope = Scope(None, self.block)
        self.definitions: dict[Var, Node] = {}
        self.inputs: dict[Var, str | None] = {}
        """The program's parameters and sizes. Those that can be specialised have a name."""
        self.loop_params: dict[Var, Scope] = {}
        self.births: dict[int, tuple[Any, Scope]] = {}
        """The mutable objects that the function made, by `id`."""
        self.frozen: set[int] = set()
        """Those that may be one another at run time, and so must not change."""
        self.bookkeeping: set[Var] = set()
        self.package: str | None = None
        """The package that the function comes from."""
        self.depth = 0
        """How many of the user's functions are running."""

    def add(self, node: Node) -> tuple[Var, ...]:
        results = super().add(node)
        if results is node.results:
            self.definitions.update(dict.fromkeys(results, node))
        return results

    @contextmanager
    def at(self, scope: Scope) -> Iterator[Scope]:
        """Emit into a scope, which may be an outer one, or one that has been left."""
        outer, self.scope = self.scope, scope
        try:
            with self.inside(scope.block):
                yield scope
        finally:
            self.scope = outer

    def is_older(self, size: Size, scope: Scope) -> bool:
        """Whether the size means something before the scope starts."""
        return all(leaf.key < scope.start or leaf in self.inputs for leaf in size.leaves)

    def refuse(self, message: str) -> NoReturn:
        raise CompileError(message, self.location)

    def unroll(self, key: Hashable, error: CompileError) -> NoReturn:
        self.plan.unrolled[key] = error
        raise Unroll(key) if any(s.loop == key for s in self.scope.chain()) else Retrace

    def concrete(self, operand: Operand, error: CompileError) -> Any:
        """The operand's value now. This may specialise inputs or unroll loops, and start again."""
        if isinstance(operand, Const):
            return operand.value
        nodes: set[Node] = set()
        keys, loops, todo = set(), set(), [operand]
        while todo:
            var = todo.pop()
            if var in self.loop_params:
                loops.add(self.loop_params[var])
            elif (key := self.inputs.get(var)) is not None:
                keys.add(key)
            elif (node := self.definitions.get(var)) is None:
                raise error
            elif node not in nodes:
                nodes.add(node)
                todo += node.uses
        for scope in reversed(list(self.scope.chain())):
            if scope in loops:
                self.unroll(scope.loop, error)
        if loops or not keys.isdisjoint(self.plan.static):
            raise error
        if keys:
            self.plan.static |= keys
            raise Retrace
        order = {node: k for k, node in enumerate(self.definitions.values())}
        with np.errstate(all="ignore"):
            return Evaluation().run(
                Region((), sorted(nodes, key=order.__getitem__), [operand]), ()
            )[0]

    def happens_once(self, since: Scope | None, message: str) -> None:
        """Remove all run-time control flow between a scope and here, or refuse."""
        between = [scope for scope in self.scope.chain() if not (since or self.root).within(scope)]
        if between:
            error, outermost = CompileError(message, self.location), between[-1]
            if outermost.selector is None:
                self.unroll(outermost.loop, error)
            self.concrete(outermost.selector, error)
            raise error


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise CompileError("a traced value was used after the call that made it had been compiled")
    return trace
