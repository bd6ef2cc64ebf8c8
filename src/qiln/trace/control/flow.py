"""Run-time branches and loops. Plain Python and the explicit forms both come here.

A body is any callable. What it wrote is found in the journal, not in its syntax.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from qiln import ops
from qiln.ir import (
    BOOL,
    FALSE,
    INDEX,
    INT64_MAX,
    TRUE,
    ZERO,
    Block,
    CompileError,
    Const,
    Failure,
    Node,
    Operand,
    Renaming,
    Size,
    Var,
)
from qiln.trace.control.merge import Merge
from qiln.trace.control.object_joins import Build
from qiln.trace.control.slots import Holder
from qiln.trace.core import (
    CarriedArrays,
    Memo,
    Provenance,
    Retrace,
    Scope,
    State,
    States,
    Storage,
    Unreachable,
    Unroll,
    as_operand,
    current,
    settle,
)
from qiln.trace.numbers import all_of, assume_arms, assume_value, compare_sizes
from qiln.trace.values import DEAD, Conflict, Maybe, Member, Place, Variable, undo

MAX_TRACES = 40
"""How often a body is traced before its types are taken never to settle."""
_MAX_PEELED = 400


def raise_at_run_time(error: BaseException) -> None:
    ops.check(current(), FALSE, Failure(type(error), None, error.with_traceback(None)))


def run_in(scope: Scope, body: Callable[[], None]) -> dict[Place, Any] | None:
    """Trace a body and undo it. Gives what it wrote, or None if it always raises."""
    trace = current()
    location, finished = trace.location, False
    try:
        with trace.at(scope):
            trace.stack.require_room(trace.scope.depth)
            try:
                body()
                finished = True
            except (CompileError, RecursionError):
                raise
            except Unreachable:
                pass
            except Exception as error:
                raise_at_run_time(error)
        trace.location = location
    finally:
        finals = undo(scope)
    return finals if finished else None


def _assign(builds: Mapping[Place, Build], unrollable: Hashable | None = None) -> None:
    for place, build in builds.items():
        value = build()
        if isinstance(place, Member):
            # Other code can see an object's members, so they cannot wait until they are read.
            if isinstance(value, Maybe):
                message = (
                    f"{place.name} is added in a run-time loop or branch, so it may not exist. "
                    "Give it a value beforehand"
                )
                value = Conflict(CompileError(message, current().location), unrollable)
            if isinstance(value, Conflict):
                value.raise_error()
        place.assign(value)


def branch(selector: Operand, arms: Sequence[Callable[[], None]]) -> None:
    """Run one arm, chosen as by the `branch` op."""
    trace = current()
    outer = trace.scope
    if isinstance(selector, Const):
        number = int(not selector.value) if selector.dtype == BOOL else int(selector.value)
        arms[number if 0 <= number < len(arms) else -1]()
        return
    scopes = [Scope(outer, Block(outer.block), selector=selector) for _ in arms]
    for number, scope in enumerate(scopes):
        assume_arms(scope, selector, [number], len(arms))
    finals = [run_in(scope, arm) for scope, arm in zip(scopes, arms, strict=True)]

    merge, builds = Merge(scopes, scopes[0]), {}
    for place in {place: None for final in finals for place in final or ()}:
        values = [
            DEAD if final is None else final[place] if place in final else place.get()
            for final in finals
        ]
        builds[place] = merge.value(place.name, values)
    merge.relate()
    yields = [merge.operands(k) for k in range(len(scopes))]
    changed, stale = settled(scopes)
    for scope, operands in zip(scopes, yields, strict=True):
        with trace.at(scope):
            operands += [storage.read() for storage in changed]

    written = [Var(storage.type) for storage in changed]
    regions = [scope.block.region((), y) for scope, y in zip(scopes, yields, strict=True)]
    results = [*merge.instantiate(), *written]
    trace.add(Node(ops.Branch(), [selector], results, (), regions, trace.location))
    if all(final is None for final in finals):
        raise Unreachable
    if None in finals:
        finished = [number for number, final in enumerate(finals) if final is not None]
        assume_arms(outer, selector, finished, len(arms))
    _resume(dict(zip(changed, written, strict=True)), stale)
    _assign(builds)


def settled(
    scopes: Sequence[Scope], lasting: Sequence[Storage] = ()
) -> tuple[list[Storage], dict[Storage, list[Storage]]]:
    """`settle`, once bringing storages up to date has stopped touching others."""
    count = -1
    while True:
        changed, stale = settle(scopes, lasting)
        if len(changed) == count:
            return changed, stale
        count = len(changed)
        for scope in scopes:
            with current().at(scope):
                for storage in changed:
                    storage.read()


def _resume(values: Mapping[Storage, Operand], stale: Mapping[Storage, list[Storage]]) -> None:
    scope = current().scope
    for storage, value in values.items():
        scope[States][storage] = State(value)
    for storage, writers in stale.items():
        storage.mark_stale(scope, writers)


class _PeeledLoops(set[Hashable]):
    """Loops whose first iteration is traced by itself."""


class Loop:
    """Traces a loop's body until what it leaves fits what it started with.

    The body gets the number of its iteration. The loop ends after `limit` iterations, or when the
    variable `going` is false. `key` names the loop for `Unroll`. `variables` are the frame's.
    """

    def __init__(
        self,
        key: Hashable,
        limit: Size | None,
        going: Variable | None,
        body: Callable[[Size], None],
        variables: Mapping[str, Place],
    ) -> None:
        self.trace = trace = current()
        self.key, self.limit, self.going, self.body = key, limit, going, body
        self.outer = outer = trace.scope
        self.variables, self.may_peel = variables, True
        self.names = {place: name for name, place in variables.items()}
        outer.visits[key] = outer.visits.get(key, 0) + 1
        self.memo = outer.memo.inner.setdefault((key, outer.visits[key]), Memo())
        self.unrollable = key if limit is not None and limit.constant is not None else None
        self.stays_rolled = self.is_independent = False
        self.outputs: list[Operand] = []
        """What the body yields after its carries, for a subclass's `emit`."""
        self.hints: dict[Place, Any] = {}
        for name, hint in self.memo.entries.items():
            place = variables.get(name) if isinstance(name, str) else name
            if place is not None and outer.within(place.birth):
                self.hints[place] = hint

    def new_scope(self) -> Scope:
        scope = Scope(self.outer, Block(self.outer.block), loop=self.key, memo=self.memo)
        scope.clock = self.trace.stack.clock
        scope.count = None if self.stays_rolled or self.limit is None else self.limit.constant
        return scope

    def merged(
        self, scope: Scope, finals: Mapping[Place, Any] | None
    ) -> tuple[Merge, dict[Place, Build]]:
        merge = Merge([self.outer] if finals is None else [self.outer, scope], scope, self.memo)
        merge.unrollable = self.unrollable
        builds = {}
        for place in {**self.hints, **(finals or {})}:
            if place is self.going:
                continue
            values = (
                [place.get()] if finals is None else [place.get(), finals.get(place, place.get())]
            )
            builds[place] = merge.place(place, values, self.hints.get(place, DEAD))
        merge.relate()
        return merge, builds

    def run(self) -> None:
        trace, peeled = self.trace, self.trace.plan[_PeeledLoops]
        if self.may_peel and self.key in peeled:
            return self.peel()
        merge, builds = self.merged(self.new_scope(), None)
        for _ in range(MAX_TRACES):
            scope, counter = self.new_scope(), Var(INDEX, "i")
            params: list[Var] = []
            going: list[Operand] = []

            def iteration() -> None:
                params.extend(merge.instantiate())  # noqa: B023
                self.enter(scope, counter, merge, builds, params)  # noqa: B023
                self.body(Size.of(counter))  # noqa: B023
                going.append(self.condition())  # noqa: B023

            finals = run_in(scope, iteration)
            following, next_builds = self.merged(scope, self.hints if finals is None else finals)
            if following.signature == merge.signature:
                if self.may_peel and _is_worth_peeling(
                    scope, [params[k] for k in following.fading]
                ):
                    peeled.add(self.key)
                    return self.peel()
                always_raises = finals is None and self.limit is None and self.is_entered
                self.close(scope, [counter, *params], merge, following, next_builds, going)
                if always_raises:
                    raise Unreachable
                return None
            merge, builds = following, next_builds
        trace.refuse("the types of this loop's variables change with every iteration")

    def peel(self) -> None:
        """Trace the first iteration before the loop, whose carries then each have one type."""
        trace, limit, going = self.trace, self.limit, self.going

        def iterations() -> None:
            if going is not None:
                going.assign(True)
            self.body(ZERO)
            count = limit and trace.facts.clamp(limit.unclamped() - 1)
            rest = Loop(self.key, count, going, lambda k: self.body(k + 1), self.variables)
            rest.may_peel, rest.stays_rolled = False, self.stays_rolled
            rest.is_independent = self.is_independent
            try:
                rest.run()
            except Unroll as signal:
                # The first iteration may be in the program already, so unrolling must start again.
                raise Retrace if signal.key == self.key else signal from None

        has_room = TRUE if limit is None else compare_sizes("less", ZERO, limit)
        branch(all_of([has_room, self.condition()]), [iterations, lambda: None])

    @property
    def is_entered(self) -> bool:
        """Whether the body is sure to run at least once."""
        has_room = self.limit is None or self.trace.facts.nonnegative(self.limit - 1)
        return has_room and (self.going is None or self.going.value is True)

    def emit(self, node: Node) -> None:
        self.trace.add(node)

    def condition(self) -> Operand:
        return as_operand(True if self.going is None else self.going.value, BOOL)

    def enter(
        self,
        scope: Scope,
        counter: Var,
        merge: Merge,
        builds: Mapping[Place, Build],
        params: Sequence[Var],
    ) -> None:
        trace, memo = self.trace, self.memo
        limit = Size.of(INT64_MAX) if self.limit is None else self.limit.unclamped()
        trace.facts.assume_between(counter, 0, limit - 1)
        trace[Provenance].loop_params.update(dict.fromkeys([counter, *params], scope))
        for holder in merge.holders.values():
            holder.storage.carried_by = memo
        _assign(builds, self.unrollable)
        self.hints = {place: place.get() for place in builds}
        memo.params = set(params)
        memo.entries = {self.names.get(place, place): hint for place, hint in self.hints.items()}
        if self.going is not None:
            self.going.assign(True)

    def close(
        self,
        scope: Scope,
        params: list[Var],
        entry: Merge,
        merge: Merge,
        builds: Mapping[Place, Build],
        going: Sequence[Operand],
    ) -> None:
        trace = self.trace
        initial, yields = merge.operands(0), merge.operands(1)
        swapped = _permuted(entry, merge)
        changed, stale = settled([scope], list(swapped))
        with trace.at(scope):
            ends = {storage: storage.read() for storage in changed}
        results = merge.instantiate()
        if self.is_entered:
            for tag in merge.tags:
                if isinstance(last := yields[tag.number], Const):
                    assume_value(tag.var, last.value)

        renaming, written = Renaming(), {}
        for storage, (before, param) in scope[CarriedArrays].items():
            if param in scope.assumed and (ends.get(storage, param) is not param or storage.links):
                trace.plan.writing.add(self.key)
                raise Retrace
            if ends.get(storage, param) is param:
                renaming.bind(param, before)
            else:
                written[storage] = Var(storage.type)
                initial, params, yields = (
                    [*initial, before],
                    [*params, param],
                    [*yields, ends[storage]],
                )
        results += written.values()
        if self.going is not None:
            initial.insert(0, self.condition())
            params.insert(1, Var(FALSE.type, "going"))
            yields.insert(0, going[0] if going else FALSE)
            results.insert(0, Var(FALSE.type))
        region = renaming.region(scope.block.region(params, [*yields, *self.outputs]))
        limit = [] if self.limit is None else [self.limit]
        op = ops.Loop(self.going is not None, self.is_independent and not scope.writes_parts)
        self.emit(Node(op, initial, results, limit, [region], trace.location))

        # Swapped buffers all survive the loop, so whatever they were is up to date in one of them.
        after = [holder.storage for holder in swapped.values()]
        for storage, writers in stale.items():
            stale[storage] = [w for w in writers if w not in swapped]
        touched = any(scope[States][storage].value not in params for storage in swapped)
        _resume(written, stale)
        if touched:
            firsts = [holder.source(0) for holder in swapped.values()]
            for storage in {other: None for s in after for other in s.relatives(self.outer)}:
                if storage not in after and storage not in changed and not storage.read_only:
                    if storage in firsts:
                        self.outer[States][storage] = State(moved=True)
                    storage.mark_stale(self.outer, [s for s in after if storage in s.links])
        _assign(builds, self.unrollable)


def _is_worth_peeling(body: Scope, tags: Sequence[Var]) -> bool:
    """Whether a small innermost loop asks for a type that only its first iteration can see."""
    nodes = list(body.block.region((), ()).walk()) if tags else []
    is_small = len(nodes) <= _MAX_PEELED and not any(isinstance(n.op, ops.Loop) for n in nodes)
    return is_small and any(not node.uses.isdisjoint(tags) for node in nodes)


def _permuted(entry: Merge, merge: Merge) -> dict[Storage, Holder]:
    """The carried storages that the body only hands round among themselves, with their holders."""
    found = {
        before.storage: after
        for before, after in zip(entry.holders.values(), merge.holders.values(), strict=True)
        if not any(after.copied) and after.source(0)
    }
    while True:
        kept = {holder.source(1) for holder in found.values()}
        closed = {
            s: holder for s, holder in found.items() if s in kept and holder.source(1) in found
        }
        if len(closed) == len(found):
            return found
        found = closed
