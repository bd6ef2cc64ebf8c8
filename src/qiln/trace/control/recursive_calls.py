"""Calls of the user's functions. They are inlined, unless a function recurses at run time.

Such a function becomes a `recursion` op, and each call of itself a `recur`:

    recursion<label=0> %n
      (%n.1: i64) {
        ...
        recur<label=0> %2

Its body is traced like a loop's, again and again, until the types of its arguments and of its
result stop widening. At first no result is known, so a `recur` ends its path and only the base
cases give one. The outer variables and arrays that it writes go in and out with each call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn

from qiln import ops
from qiln.ir import TRUE, Block, CompileError, Node, Operand, Renaming, Var, tree
from qiln.trace import core
from qiln.trace.control import flow
from qiln.trace.control.carry_table import Build
from qiln.trace.control.joins import Join
from qiln.trace.core import CarriedArrays, Memo, Retrace, Scope, Storage, current
from qiln.trace.values import (
    DEAD,
    Conflict,
    Journal,
    Place,
    arrays_in,
    number_arguments,
    options_of,
)

_MAX_INLINED_DEPTH = 24
_MAX_GROWTHS = 4
_MAX_INLINED = 100
"""How often a function may call itself on compile-time values before it becomes a run-time one."""
Body = Callable[[tuple[Any, ...]], Any]


class _Widen(core.Signal):
    """A recursive call does not fit the parameters, or more places must be carried."""

    def __init__(self, recursion: Recursion, places: Sequence[Place] = ()) -> None:
        self.recursion, self.places = recursion, places


class RecursionPlan:
    def __init__(self) -> None:
        self.recursive: set[Hashable] = set()
        """The functions that are not inlined into themselves."""
        self.peeled: set[Hashable] = set()
        """The functions whose first call has other types than the later ones, and so is inlined."""


class Recursions:
    def __init__(self) -> None:
        self.running: dict[Hashable, Recursion | Scope | None] = {}
        """For each function that is being traced, its recursion or the scope that inlines it."""
        self.inlined: Counter[Hashable] = Counter()
        """How often each has been inlined into itself."""
        self.labels = -1
        """The latest label that a recursion has been given."""


def enter(key: Hashable, parent: object, arguments: tuple[Any, ...], body: Body) -> Any:
    """Traces a call. `key` names the function in every trace, and `parent` its closure."""
    trace = current()
    state, plan = trace[Recursions], trace.plan[RecursionPlan]
    outer, is_unrolled = state.running.get((key, id(parent))), key in trace.plan.unrolled
    if isinstance(outer, Recursion):
        return outer.recur(arguments)
    trace.stack.require_room(trace.scope.depth)
    if outer is not None and not is_unrolled and key not in plan.recursive:
        state.inlined[key] += 1
        is_long = state.inlined[key] > _MAX_INLINED or len(trace.stack.path) > _MAX_INLINED_DEPTH
        # A call of itself in a run-time loop or branch would be inlined without end.
        if is_long or outer is not trace.scope:
            plan.recursive.add(key)
            raise Retrace
    is_deep = outer is not None and trace.scope.depth > _MAX_INLINED_DEPTH
    if is_deep and is_unrolled and not trace.needs_native:
        raise RecursionError  # Only a run-time condition would end it.
    is_inlined = is_unrolled or key not in plan.recursive or (outer is None and key in plan.peeled)
    recursion = None if is_inlined else Recursion(key, arguments, body)
    state.running[key, id(parent)] = recursion or trace.scope
    try:
        return recursion.run() if recursion else body(arguments)
    except core.Unroll as signal:
        raise Retrace if signal.key == key else signal from None
    finally:
        state.running[key, id(parent)] = outer


class _Edge:
    """The values that enter the function, or those that leave it. `join` is None until known."""

    def __init__(self) -> None:
        self.memo, self.prior = Memo(), DEAD
        self.join: Join | None = None
        self.build: Build = tuple
        self.growths = 0

    @property
    def signature(self) -> list[Any] | None:
        return None if self.join is None else self.join.signature

    @property
    def storages(self) -> list[Storage]:
        """Those of the arrays that `instantiate` has made last."""
        return [] if self.join is None else [each.storage for each in self.join.storages.values()]

    def instantiate(self) -> tuple[list[Var], Any]:
        """New variables for its carries, and the values that are made of them."""
        if self.join is None:
            return [], None
        variables = self.join.instantiate()
        for storage in self.storages:
            storage.carried_by = self.memo
        self.prior, self.memo.params = self.build(), set(variables)
        if isinstance(self.prior, Conflict):
            self.prior.raise_error()
        return variables, self.prior


class Recursion:
    """One outermost call of a function that recurses at run time."""

    def __init__(self, key: Hashable, arguments: tuple[Any, ...], body: Body) -> None:
        self.trace = current()
        self.key, self.arguments, self.body = key, arguments, body
        self.outer = self.scope = self.trace.scope
        self.trace[Recursions].labels += 1
        self.label = self.trace[Recursions].labels
        self.entry, self.exit = _Edge(), _Edge()
        self.places: dict[Place, Any] = {}
        """What it assigns to outside itself, with the values from before the call."""
        self.storages: list[Storage] = []
        """The outer storages that it writes to."""
        self.aliased: dict[Storage, None] = {}
        """The outer storages that an argument may be."""
        self.returns_argument = False
        self.params: list[Var] = []
        self.result: Any = None

    def give_up(self, problem: str) -> NoReturn:
        message = f"this function recurses at run time, and {problem}. Write it as a loop"
        self.trace.unroll(self.key, CompileError(message, self.trace.location))

    def limit_growth(self, edge: _Edge, join: Join) -> None:
        """Gives up on a tree that holds two calls' results, and so doubles with each trace."""
        if edge.join is not None and len(join.signature) > 1.5 * len(edge.join.signature):
            edge.growths += 1
        if edge.growths > _MAX_GROWTHS:
            self.give_up("its arguments or its result never settle on one type")

    def entering(self, arguments: tuple[Any, ...]) -> tuple[Join, Build]:
        """Joins the outermost call's arguments and carried places with those of this call."""
        first = (self.arguments, *self.places.values())
        now = (arguments, *(place.get() for place in self.places))
        join = Join([self.outer, self.trace.scope], self.scope, self.entry.memo, self.key)
        return join, join.value("the arguments", [first, now], self.entry.prior)

    def run(self) -> Any:
        number_arguments(self.arguments)
        for _ in range(flow.MAX_TRACES):
            self.scope = Scope(self.outer, Block(self.outer.block), loop=self.key, memo=Memo())
            self.scope.clock = self.trace.stack.clock
            if self.entry.join is None:
                self.entry.join, self.entry.build = self.entering(self.arguments)
            try:
                finals = flow.run_in(self.scope, self.trace_body)
            except _Widen as signal:
                if signal.recursion is not self:
                    raise
                self.carry(signal.places)
                continue
            if self.is_stable(finals):
                return self.close()
        self.give_up("its arguments or its result never settle on one type")

    def trace_body(self) -> None:
        self.params, (arguments, *values) = self.entry.instantiate()
        self.trace[core.Provenance].loop_params.update(dict.fromkeys(self.params, self.scope))
        # An argument is passed by value, so a write to it would not reach the caller's array.
        for storage in self.entry.storages:
            storage.sealed = partial(
                self.give_up, "writes to an array that differs between its calls"
            )
            for other in self.aliased:
                storage.overlaps(other, TRUE)
        for place, value in zip(self.places, values, strict=True):
            place.assign(value)
        for storage in self.storages:
            storage.read()  # This gives it a parameter in `CarriedArrays`.
        self.result = self.body(arguments)

    def recur(self, arguments: tuple[Any, ...]) -> Any:
        """Traces a call of itself. If that does not fit the parameters, the body starts again."""
        number_arguments(arguments)
        scopes = (scope for scope in self.trace.scope.chain() if scope.within(self.scope))
        written = [p for scope in scopes for p in scope[Journal] if self.outer.within(p.birth)]
        if not self.places.keys() >= set(written):  # No path may have ended yet to show them.
            raise _Widen(self, written)
        join, build = self.entering(arguments)
        sources = (joined.source(path) for joined in join.storages.values() for path in (0, 1))
        aliased = {s: None for s in sources if s is not None and self.outer.within(s.scope)}
        if join.signature != self.entry.signature or not aliased.keys() <= self.aliased.keys():
            # A first call with `memo=None`, say, is better inlined than joined with the others.
            differs = join.has_choices or any(part is Conflict for part in join.signature)
            if differs and self.key not in self.trace.plan[RecursionPlan].peeled:
                self.trace.plan[RecursionPlan].peeled.add(self.key)
                raise Retrace
            self.limit_growth(self.entry, join)
            self.entry.join, self.entry.build = join, build
            self.aliased |= aliased
            raise _Widen(self)
        operands = join.operands(1) + [storage.read() for storage in self.storages]
        return self.call(ops.Recur(self.label), operands, [], arguments)

    def call(
        self, op: ops.Call, operands: list[Operand], regions: list[Any], arguments: Any
    ) -> Any:
        """Emits the outermost call or an inner one, and applies what it writes."""
        trace, (results, values) = self.trace, self.exit.instantiate()
        written = [Var(storage.type) for storage in self.storages]
        trace.add(Node(op, operands, results + written, (), regions, trace.location))
        if self.exit.join is None:
            # No path is known to return yet.
            raise core.Unreachable
        for storage, value in zip(self.storages, written, strict=True):
            trace.scope[core.States][storage] = core.State(value)
            for other in storage.relatives(trace.scope):
                if other not in self.storages and other not in self.exit.storages:
                    other.mark_stale(trace.scope, [storage])
        for storage in self.exit.storages if self.returns_argument else ():
            for array in arrays_in([options_of(leaf) for leaf in tree.leaves(arguments)]):
                storage.overlaps(array.storage, TRUE)
                storage.may_be_item = True  # Only its alias number can tell which argument it is.
        result, *finals = values
        for place, value in zip(self.places, finals, strict=True):
            place.assign(value)
        return result

    def carry(self, places: Collection[Place]) -> bool:
        """Have these go in and out with each call. Tells whether any is new."""
        if self.places.keys() >= set(places):
            return False
        self.places |= {place: place.get() for place in places}
        self.entry.join = self.exit.join = None
        return True

    def is_stable(self, finals: dict[Place, Any] | None) -> bool:
        """Joins the body's result with the last one. Tells whether nothing new was learnt."""
        scope, stable = self.scope, True
        if self.carry(finals or ()):
            return False
        self.yields: list[Operand] = []
        if finals is not None:
            values = self.result, *map(finals.get, self.places)
            join = Join([scope], scope, self.exit.memo, self.key)
            build = join.value("the result", [values], self.exit.prior)
            self.limit_growth(self.exit, join)
            join.relate()
            self.yields = join.operands(0)
            sources = filter(None, (joined.source(0) for joined in join.storages.values()))
            returns = any(any(s.relation(other)) for s in sources for other in self.entry.storages)
            before = self.exit.signature, self.returns_argument
            self.exit.join, self.exit.build = join, build
            self.returns_argument |= returns
            stable = before == (join.signature, self.returns_argument)
        changed, _ = flow.settled([scope])
        with self.trace.at(scope):
            written = [s for s in changed if s.read() is not scope[CarriedArrays][s][1]]
            self.yields += [storage.read() for storage in self.storages]
        fresh = [storage for storage in written if storage not in self.storages]
        self.storages += fresh
        return stable and not fresh

    def close(self) -> Any:
        assert self.entry.join is not None
        operands, renaming = self.entry.join.operands(0), Renaming()
        for storage, (before, param) in self.scope[CarriedArrays].items():
            if storage not in self.storages:
                renaming.bind(param, before)
        for storage in self.storages:
            before, param = self.scope[CarriedArrays][storage]
            operands.append(before)
            self.params.append(param)
        region = renaming.region(self.scope.block.region(self.params, self.yields))
        return self.call(ops.Recursion(self.label), operands, [region], self.arguments)
