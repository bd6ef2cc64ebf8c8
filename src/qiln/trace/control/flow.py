"""Run-time branches and loops. Plain Python and the explicit forms both come here.

A body is any callable. It is traced in a new `Scope` and then undone, and the journal shows what it
assigned, so nothing depends on its syntax. `joins.py` turns those values into results or carries.
The outer arrays that the body wrote to are yielded after them.

A loop's body is traced again until joining its end with its start changes nothing. In
`for i in range(n): x = x * 2.0`, the first trace has no carry and finds that `x` changes. The
second one carries `x`, and finds nothing new:

    %x.1: f64 = for [max(%n, 0)] %x
      (%i: i64, %x.2: f64) {
        %0: f64 = multiply %x.2, f64(2.0)
        yield %0
      }
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from qiln import ir, ops
from qiln.ir import BOOL, FALSE, ZERO, Block, CompileError, Const, Node, Operand, Size, Var
from qiln.trace import core
from qiln.trace.control import permutations
from qiln.trace.control.carry_table import Build, JoinedStorage
from qiln.trace.control.joins import Join
from qiln.trace.core import Retrace, Scope, State, States, Storage, Unreachable, current
from qiln.trace.numbers import (
    all_of,
    arm_taken,
    assume_arms,
    assume_value,
    compare_sizes,
    raise_at_run_time,
)
from qiln.trace.values import DEAD, Conflict, Maybe, Member, Place, Variable, undo

_Builds = Mapping[Place, Build]
MAX_TRACES = 40
"""How often a body is traced before its types are taken never to settle."""
_MAX_PEELED = 400
"""The first iteration is not peeled off a body with more nodes than this."""


def run_in(scope: Scope, body: Callable[[], None]) -> dict[Place, Any] | None:
    """Traces a body and undoes it. Gives what it assigned, or None if it always raises."""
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
                # The program's own exception must wait until this path is taken.
                raise_at_run_time(error)
        trace.location = location
    finally:
        finals = undo(scope)
    return finals if finished else None


def _assign(builds: _Builds, unrollable: Hashable | None = None) -> None:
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
    """Traces all arms, of which the selector picks one at run time as in the `branch` op."""
    trace = current()
    outer = trace.scope
    if isinstance(selector, Const):
        return arms[arm_taken(selector, selector.value, len(arms))]()
    scopes = [Scope(outer, Block(outer.block), selector=selector) for _ in arms]
    for number, scope in enumerate(scopes):
        assume_arms(scope, selector, [number], len(arms))
    finals = [run_in(scope, arm) for scope, arm in zip(scopes, arms, strict=True)]

    finished = [number for number, final in enumerate(finals) if final is not None]
    # An arm that always raises gives no value, and one that left the place alone the old one.
    values = {
        place: [
            DEAD if final is None else final[place] if place in final else place.get()
            for final in finals
        ]
        for place in {place: None for final in finals for place in final or ()}
    }
    values |= permutations.revived(values, scopes, finished)
    join = Join(scopes, scopes[0])
    builds = {place: join.value(place.name, row) for place, row in values.items()}
    join.relate()
    yields = [join.operands(k) for k in range(len(scopes))]
    inherited = permutations.inherited(join, join.storages.values(), finished)
    moved = [s for s in inherited if any(s in scope[States] for scope in scopes)]
    changed, stale = settled(scopes, moved)
    for scope, operands in zip(scopes, yields, strict=True):
        with trace.at(scope):
            operands += [storage.read() for storage in changed]

    written = [Var(storage.type) for storage in changed]
    regions = [scope.block.region((), y) for scope, y in zip(scopes, yields, strict=True)]
    results = [*join.instantiate(), *written]
    trace.add(Node(ops.Branch(), [selector], results, (), regions, trace.location))
    if all(final is None for final in finals):
        raise Unreachable
    if None in finals:
        # The code that follows runs only after these arms, which may narrow a union.
        assume_arms(outer, selector, finished, len(arms))
    permutations.bequeath(inherited, join.storages.values(), outer, moved)
    _resume(dict(zip(changed, written, strict=True)), stale)
    _assign(builds)


def settled(
    scopes: Sequence[Scope], inherited: Collection[Storage] = (), lasting: Collection[Storage] = ()
) -> tuple[list[Storage], dict[Storage, list[Storage]]]:
    """`settle`, repeated until reading the changed storages changes no further ones.

    Reading a stale storage brings it up to date, which reads those that it may be an alias of.
    """
    count = -1
    while True:
        changed, stale = core.settle(scopes, inherited, lasting)
        if len(changed) == count:
            return changed, stale
        count = len(changed)
        for scope in scopes:
            with current().at(scope):
                for storage in changed:
                    storage.read()
                    if scope.loop is not None:
                        storage.param(scope)  # Reading one that has moved makes no parameter.


def _resume(values: Mapping[Storage, Operand], stale: Mapping[Storage, list[Storage]]) -> None:
    """Gives the outer storages their states after a branch or a loop."""
    scope = current().scope
    for storage, value in values.items():
        scope[States][storage] = State(value)
    for storage, writers in stale.items():
        storage.mark_stale(scope, writers)


class _PeeledLoops(set[Hashable]):
    """Loops whose first iteration is traced by itself."""


class Loop:
    """Traces a loop's body until the values that it leaves fit those that it started with.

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
        self.memo = outer.memo.inner.setdefault((key, outer.visits[key]), core.Memo())
        self.unrollable = key if limit is not None and limit.constant is not None else None
        self.stays_rolled = self.is_independent = False
        self.outputs: list[Operand] = []
        """What the body yields after its carries, for a subclass's `emit`."""
        self._goes_on: Operand = FALSE
        """The condition at the end of the body's last trace."""
        self.priors: dict[Place, Any] = {}
        """The value that each carried place had at the start of the body's last trace."""
        # Start from what this loop learnt in the last trace of the loops around it. Otherwise the
        # number of traces would be exponential in the depth of a nest.
        for name, prior in self.memo.entries.items():
            place = variables.get(name) if isinstance(name, str) else name
            if place is not None and outer.within(place.birth):
                self.priors[place] = prior

    def new_scope(self) -> Scope:
        scope = Scope(self.outer, Block(self.outer.block), loop=self.key, memo=self.memo)
        scope.clock = self.trace.stack.clock
        scope.count = None if self.stays_rolled or self.limit is None else self.limit.constant
        return scope

    def join(self, scope: Scope, finals: Mapping[Place, Any] | None) -> tuple[Join, _Builds]:
        """Joins the values before the loop with the body's `finals`, if it has been traced."""
        paths = [self.outer] if finals is None else [self.outer, scope]
        join, builds = Join(paths, scope, self.memo, self.unrollable), {}
        for place in {**self.priors, **(finals or {})}:
            if place is not self.going:
                first = place.get()
                values = [first] if finals is None else [first, finals.get(place, first)]
                builds[place] = join.place(place, values, self.priors.get(place, DEAD))
        join.relate()
        return join, builds

    def run(self) -> None:
        peeled = self.trace.plan[_PeeledLoops]
        if self.may_peel and self.key in peeled:
            return self.peel()
        entry, builds = self.join(self.new_scope(), None)
        for _ in range(MAX_TRACES):
            scope, counter = self.new_scope(), Var(ir.INDEX, "i")
            self._goes_on = FALSE
            finals = run_in(scope, partial(self.trace_body, counter, entry, builds))
            following, builds = self.join(scope, self.priors if finals is None else finals)
            fits, assumed = following.signature == entry.signature, self.memo.permuted
            self.memo.permuted = permutations.permuted(following, _starts(entry, following, fits))
            if fits and self.memo.permuted == assumed:
                break
            entry = following
        else:
            self.trace.refuse("the types of this loop's variables change with every iteration")
        tags = [entry.variables[k] for k in following.first_only_tags]
        if self.may_peel and _is_worth_peeling(scope, tags):
            peeled.add(self.key)
            return self.peel()
        always_raises = finals is None and self.limit is None and self.is_entered
        self.close(scope, counter, entry, following, builds)
        if always_raises:
            raise Unreachable

    def peel(self) -> None:
        """Traces the first iteration before the loop, whose carries then each have one type."""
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
            except core.Unroll as signal:
                # The first iteration may be in the program already, so unrolling must start again.
                raise Retrace if signal.key == self.key else signal from None

        has_room = ir.TRUE if limit is None else compare_sizes("less", ZERO, limit)
        branch(all_of([has_room, self.condition()]), [iterations, lambda: None])

    @property
    def is_entered(self) -> bool:
        """Whether the body is sure to run at least once."""
        has_room = self.limit is None or self.trace.facts.nonnegative(self.limit - 1)
        return has_room and (self.going is None or self.going.value is True)

    def emit(self, node: Node) -> None:
        self.trace.add(node)

    def condition(self) -> Operand:
        return core.as_operand(True if self.going is None else self.going.value, BOOL)

    def trace_body(self, counter: Var, entry: Join, builds: _Builds) -> None:
        """Traces one iteration, in which the carried places start as the loop's parameters."""
        trace, memo, params = self.trace, self.memo, entry.instantiate()
        limit = Size.of(ir.INT64_MAX) if self.limit is None else self.limit.unclamped()
        trace.facts.assume_between(counter, 0, limit - 1)
        trace[core.Provenance].loop_params.update(dict.fromkeys([counter, *params], trace.scope))
        for joined in entry.storages.values():
            joined.storage.carried_by = memo
        group = self._permuted(entry)
        inherited = permutations.inherited(entry, group, [0])
        permutations.bequeath(inherited, group, trace.scope, inherited)
        _assign(builds, self.unrollable)
        self.priors = {place: place.get() for place in builds}
        memo.params = set(params)
        # The frame's variables go by name, since an outer loop's next trace may make a new frame.
        memo.entries = {self.names.get(place, place): prior for place, prior in self.priors.items()}
        if self.going is not None:
            self.going.assign(True)
        self.body(Size.of(counter))
        self._goes_on = self.condition()

    def close(self, scope: Scope, counter: Var, entry: Join, join: Join, builds: _Builds) -> None:
        """Emits the loop. `entry` made the body's parameters, and `join` makes the results."""
        trace = self.trace
        initial, yields = join.operands(0), join.operands(1)
        group = self._permuted(join)
        inherited = permutations.inherited(join, group, [0])
        changed, stale = settled([scope], inherited, permutations.sources(group, 1))
        with trace.at(scope):
            ends = {storage: storage.read() for storage in changed}
        carries = list(map(ops.Carry, initial, entry.variables, yields, join.instantiate()))
        # If the body surely runs and ends with a constant tag, that is the tag after the loop.
        for tag in join.tags if self.is_entered else ():
            if isinstance(last := yields[tag.number], Const):
                assume_value(tag.var, last.value)

        # Each outer array that the body reads has a parameter. Only the written ones keep it.
        renaming, written = ir.Renaming(), {}
        for storage, (before, param) in scope[core.CarriedArrays].items():
            end = ends.get(storage, param)
            if param in scope.assumed and (end is not param or storage.links):
                trace.plan.writing.add(self.key)  # Its elements were wrongly taken to be constant.
                raise Retrace
            if end is param:
                renaming.bind(param, before)
            else:
                written[storage] = Var(storage.type)
                carries.append(ops.Carry(before, param, end, written[storage]))
        if self.going is not None:
            going = Var(FALSE.type, "going")
            carries.insert(0, ops.Carry(self.condition(), going, self._goes_on, Var(FALSE.type)))
        params = [carry.param for carry in carries]
        yields = [*(carry.yielded for carry in carries), *self.outputs]
        region = renaming.region(scope.block.region([counter, *params], yields))
        op = ops.Loop(self.going is not None, self.is_independent and not scope.writes_parts)
        initial, results = [c.initial for c in carries], [c.result for c in carries]
        limit = [] if self.limit is None else [self.limit]
        self.emit(Node(op, initial, results, limit, [region], trace.location))

        is_written = any(
            scope[States][each.storage] != State(each.carry.var) for each in self._permuted(entry)
        )
        permutations.bequeath(inherited, group, self.outer, inherited if is_written else ())
        _resume(written, {s: self._writers(s, by, group) for s, by in stale.items()})
        _assign(builds, self.unrollable)

    def _permuted(self, join: Join) -> list[JoinedStorage]:
        """The carried storages that the body only permutes, as `a, b = b, a` does."""
        chosen = self.memo.permuted
        return [joined for k, joined in enumerate(join.storages.values()) if k in chosen]

    def _writers(
        self, storage: Storage, writers: list[Storage], group: Sequence[JoinedStorage]
    ) -> list[Storage]:
        """A stale storage's writers after the loop. The body's own live on in the permuted ones."""
        outer = [writer for writer in writers if self.outer.within(writer.scope)]
        results = [joined.storage for joined in group if joined.storage in storage.links]
        return outer if outer == writers else outer + results


def _is_worth_peeling(body: Scope, tags: Sequence[Var]) -> bool:
    """Whether a small innermost loop reads a tag that varies only in its first iteration."""
    nodes = list(body.block.region((), ()).walk()) if tags else []
    is_small = len(nodes) <= _MAX_PEELED and not any(isinstance(n.op, ops.Loop) for n in nodes)
    return is_small and any(not node.uses.isdisjoint(tags) for node in nodes)


def _starts(entry: Join, following: Join, fits: bool) -> list[Storage | None]:
    """What each carried storage was as the body began. Until the joins fit, this is a guess."""
    if fits:
        return [joined.storage for joined in entry.storages.values()]
    return [joined.prior or joined.source(0) for joined in following.storages.values()]
