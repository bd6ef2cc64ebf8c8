"""Calls of the user's functions. They are inlined, unless a function recurses at run time.

Such a function is traced like a loop's body, again and again, until its arguments and its result
have stopped widening. What it writes outside itself goes in and comes out with them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NoReturn

from qiln import ops
from qiln.ir import TRUE, Block, CompileError, Node, Operand, Renaming, Var, tree
from qiln.trace.control import flow
from qiln.trace.control.merge import Merge
from qiln.trace.control.object_joins import Build
from qiln.trace.core import (
    Array,
    CarriedArrays,
    Memo,
    Provenance,
    Retrace,
    Scope,
    Signal,
    State,
    States,
    Storage,
    Unreachable,
    Unroll,
    current,
)
from qiln.trace.values import DEAD, Choice, Conflict, Journal, Place, number_arguments

_MAX_INLINED_DEPTH = 24
_MAX_LEAPS = 4
_MAX_INLINED = 100
"""How often a function may call itself on compile-time values before it becomes a run-time one."""
Body = Callable[[tuple[Any, ...]], Any]


class _Widen(Signal):
    def __init__(self, recursion: Recursion, places: Sequence[Place] = ()) -> None:
        self.recursion, self.places = recursion, places


class RecursionPlan:
    def __init__(self) -> None:
        self.recursive: set[Hashable] = set()
        """The functions that are not inlined into themselves."""
        self.peeled: set[Hashable] = set()
        """Those whose first call is unlike the others, and so is inlined."""


class Recursions:
    def __init__(self) -> None:
        self.running: dict[Hashable, Recursion | Scope | None] = {}
        """For each function that is being traced, its recursion or the scope that inlines it."""
        self.inlined: Counter[Hashable] = Counter()
        """How often each has been inlined into itself."""
        self.labels = -1
        """The latest label that a recursion has been given."""


def enter(key: Hashable, parent: object, arguments: tuple[Any, ...], body: Body) -> Any:
    """`key` names the function in every trace. Its closures differ in their `parent`."""
    trace = current()
    plan, outer = trace.plan, trace[Recursions].running.get((key, id(parent)))
    if isinstance(outer, Recursion):
        return outer.recur(arguments)
    trace.stack.require_room(trace.scope.depth)
    if outer is not None and key not in plan.unrolled and key not in plan[RecursionPlan].recursive:
        trace[Recursions].inlined[key] += 1
        if (
            outer is not trace.scope
            or trace[Recursions].inlined[key] > _MAX_INLINED
            or len(trace.stack.path) > _MAX_INLINED_DEPTH
        ):
            plan[RecursionPlan].recursive.add(key)
            raise Retrace
    is_deep = outer is not None and trace.scope.depth > _MAX_INLINED_DEPTH
    if is_deep and key in plan.unrolled and not trace.needs_native:
        raise RecursionError  # Only a run-time condition would end it.
    inlined = key in plan.unrolled or (outer is None and key in plan[RecursionPlan].peeled)
    recursion = (
        Recursion(key, arguments, body)
        if key in plan[RecursionPlan].recursive and not inlined
        else None
    )
    trace[Recursions].running[key, id(parent)] = recursion or trace.scope
    try:
        return recursion.run() if recursion else body(arguments)
    except Unroll as signal:
        raise Retrace if signal.key == key else signal from None
    finally:
        trace[Recursions].running[key, id(parent)] = outer


class _Side:
    """The values that enter the function, or those that leave it."""

    def __init__(self) -> None:
        self.memo, self.hint = Memo(), DEAD
        self.merge: Merge | None = None
        self.build: Build = tuple
        self.leaps = 0

    def instantiate(self) -> tuple[list[Var], Any]:
        if self.merge is None:
            return [], None
        variables = self.merge.instantiate()
        for holder in self.merge.holders.values():
            holder.storage.carried_by = self.memo
        self.hint, self.memo.params = self.build(), set(variables)
        if isinstance(self.hint, Conflict):
            self.hint.raise_error()
        return variables, self.hint


class Recursion:
    def __init__(self, key: Hashable, arguments: tuple[Any, ...], body: Body) -> None:
        self.trace = current()
        self.key, self.arguments, self.body = key, arguments, body
        self.outer = self.scope = self.trace.scope
        self.label = self.trace[Recursions].labels = self.trace[Recursions].labels + 1
        self.entry, self.exit = _Side(), _Side()
        self.places: dict[Place, Any] = {}
        """What it assigns to outside itself, with the values from before the call."""
        self.storages: list[Storage] = []
        self.shown: dict[Storage, None] = {}
        """The outer storages that an argument may be."""
        self.returns_argument = False

    def give_up(self, problem: str) -> NoReturn:
        message = f"this function recurses at run time, and {problem}. Write it as a loop"
        self.trace.unroll(self.key, CompileError(message, self.trace.location))

    def merged(self, side: _Side, scopes: list[Scope], values: list[Any]) -> tuple[Merge, Build]:
        merge = Merge(scopes, self.scope, side.memo)
        merge.unrollable = self.key
        return merge, merge.value(
            "the arguments" if side is self.entry else "the result", values, side.hint
        )

    def require_bounded(self, side: _Side, merge: Merge) -> None:
        """A tree that holds the results of two calls would double with each trace."""
        if side.merge is not None and len(merge.signature) > 1.5 * len(side.merge.signature):
            side.leaps += 1
        if side.leaps > _MAX_LEAPS:
            self.give_up("its arguments or its result never settle on one type")

    def entering(self, arguments: tuple[Any, ...]) -> tuple[Merge, Build]:
        first = (self.arguments, *self.places.values())
        now = (arguments, *(place.get() for place in self.places))
        return self.merged(self.entry, [self.outer, self.trace.scope], [first, now])

    def run(self) -> Any:
        number_arguments(self.arguments)
        for _ in range(flow.MAX_TRACES):
            self.scope = Scope(self.outer, Block(self.outer.block), loop=self.key, memo=Memo())
            self.scope.clock = self.trace.stack.clock
            if self.entry.merge is None:
                self.entry.merge, self.entry.build = self.entering(self.arguments)
            params: list[Var] = []
            results: list[Any] = []
            try:
                finals = flow.run_in(self.scope, lambda: results.append(self.trace_body(params)))  # noqa: B023
            except _Widen as signal:
                if signal.recursion is not self:
                    raise
                self.carry(signal.places)
                continue
            if self.is_stable(finals, results):
                return self.close(params)
        self.give_up("its arguments or its result never settle on one type")

    def trace_body(self, params: list[Var]) -> Any:
        variables, (arguments, *values) = self.entry.instantiate()
        params += variables
        self.trace[Provenance].loop_params.update(dict.fromkeys(variables, self.scope))
        assert self.entry.merge is not None
        for holder in self.entry.merge.holders.values():
            holder.storage.sealed = lambda: self.give_up(
                "writes to an array that differs between its calls"
            )
            for storage in self.shown:
                holder.storage.overlaps(storage, TRUE)
        for place, value in zip(self.places, values, strict=True):
            place.assign(value)
        for storage in self.storages:
            storage.read()
        return self.body(arguments)

    def recur(self, arguments: tuple[Any, ...]) -> Any:
        number_arguments(arguments)
        scopes = (scope for scope in self.trace.scope.chain() if scope.within(self.scope))
        written = [p for scope in scopes for p in scope[Journal] if self.outer.within(p.birth)]
        if not self.places.keys() >= set(written):  # No path may have ended yet to show them.
            raise _Widen(self, written)
        merge, build = self.entering(arguments)
        sources = (holder.source(path) for holder in merge.holders.values() for path in (0, 1))
        shown = {s: None for s in sources if s is not None and self.outer.within(s.scope)}
        assert self.entry.merge is not None
        if merge.signature != self.entry.merge.signature or not shown.keys() <= self.shown.keys():
            differs = merge.has_choices or any(part is Conflict for part in merge.signature)
            if differs and self.key not in self.trace.plan[RecursionPlan].peeled:
                self.trace.plan[RecursionPlan].peeled.add(self.key)
                raise Retrace
            self.require_bounded(self.entry, merge)
            self.entry.merge, self.entry.build = merge, build
            self.shown |= shown
            raise _Widen(self)
        operands = merge.operands(1) + [storage.read() for storage in self.storages]
        return self.call(ops.Recur(self.label), operands, [], arguments)

    def call(
        self, op: ops.Call, operands: list[Operand], regions: list[Any], arguments: Any
    ) -> Any:
        trace, (results, values) = self.trace, self.exit.instantiate()
        written = [Var(storage.type) for storage in self.storages]
        trace.add(Node(op, operands, results + written, (), regions, trace.location))
        if self.exit.merge is None:
            raise Unreachable
        for storage, value in zip(self.storages, written, strict=True):
            trace.scope[States][storage] = State(value)
            for other in storage.relatives(trace.scope):
                if other not in self.storages and not self.is_result(other):
                    other.mark_stale(trace.scope, [storage])
        for holder in self.exit.merge.holders.values() if self.returns_argument else ():
            leaves = list(tree.leaves(arguments))
            for array in tree.leaves([v.items if isinstance(v, Choice) else v for v in leaves]):
                if isinstance(array, Array):
                    holder.storage.overlaps(array.storage, TRUE)
                    holder.storage.may_be_item = True  # Only its number can tell which it is.
        result, *finals = values
        for place, value in zip(self.places, finals, strict=True):
            place.assign(value)
        return result

    def is_result(self, storage: Storage) -> bool:
        assert self.exit.merge is not None
        return any(holder.storage is storage for holder in self.exit.merge.holders.values())

    def carry(self, places: Collection[Place]) -> bool:
        """Have these go in and out with each call. Tells whether any is new."""
        if self.places.keys() >= set(places):
            return False
        self.places |= {place: place.get() for place in places}
        self.entry.merge = self.exit.merge = None
        return True

    def is_stable(self, finals: dict[Place, Any] | None, results: list[Any]) -> bool:
        scope, stable = self.scope, True
        if self.carry(finals or ()):
            return False
        self.yields: list[Operand] = []
        if finals is not None:
            merge, build = self.merged(
                self.exit, [scope], [(*results, *map(finals.get, self.places))]
            )
            self.require_bounded(self.exit, merge)
            merge.relate()
            self.yields = merge.operands(0)
            assert self.entry.merge is not None
            arguments = [holder.storage for holder in self.entry.merge.holders.values()]
            sources = filter(None, (holder.source(0) for holder in merge.holders.values()))
            returns = any(any(source.relation(a)) for source in sources for a in arguments)
            before = self.exit.merge and self.exit.merge.signature, self.returns_argument
            self.exit.merge, self.exit.build = merge, build
            self.returns_argument |= returns
            stable = before == (merge.signature, self.returns_argument)
        changed, _ = flow.settled([scope])
        with self.trace.at(scope):
            written = [s for s in changed if s.read() is not scope[CarriedArrays][s][1]]
            self.yields += [storage.read() for storage in self.storages]
        fresh = [storage for storage in written if storage not in self.storages]
        self.storages += fresh
        return stable and not fresh

    def close(self, params: list[Var]) -> Any:
        assert self.entry.merge is not None
        operands, renaming = self.entry.merge.operands(0), Renaming()
        for storage, (before, param) in self.scope[CarriedArrays].items():
            if storage not in self.storages:
                renaming.bind(param, before)
        for storage in self.storages:
            operands.append(self.scope[CarriedArrays][storage][0])
            params.append(self.scope[CarriedArrays][storage][1])
        region = renaming.region(self.scope.block.region(params, self.yields))
        return self.call(ops.Recursion(self.label), operands, [region], self.arguments)
