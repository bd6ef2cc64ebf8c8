"""Keeps what is outside a compiled function in step with it, around Python's code and on errors.

Writes to outside objects wait in the trace, and are applied as the call ends. They are also
published before Python's code runs, and before a failing check raises. After Python's code has run,
all that the function reads from outside is checked, and numbers that have changed are read again.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from qiln import ops
from qiln.ir import OBJECT, UINT64, Block, Const, Node, Operand, Type, Var, tree
from qiln.ir.guards import MISSING, Action
from qiln.trace.context import Retrace, Scope, current
from qiln.trace.outside import Change, Slot
from qiln.trace.places import UNBOUND, Variable
from qiln.trace.python import mirror
from qiln.trace.python.escape import Handover
from qiln.trace.python.mirror import Mirror, Watch
from qiln.trace.python.shared import INPUTS
from qiln.trace.python.thunks import Invoke, Item, Literal
from qiln.trace.recipes import Apply
from qiln.trace.results import Snapshot
from qiln.trace.steps import Source
from qiln.trace.tracers import Scalar, as_operand, dtype_of, is_number, is_weak, wrap

_WORDS = [(UINT64, 0)] * ops.GENERATOR_WORDS


class Generator(NamedTuple):
    """A random generator of Python's, whose state the program holds in `words`.

    One from outside has a `source`, and the words that it starts with.
    """

    home: Var
    words: Variable
    source: Source | None = None
    first: tuple[Scalar, ...] = ()


def _cell_contents(cell: CellType, name: str, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _class_member(kind: type, name: str, default: Any) -> Any:
    return vars(kind).get(name, default)


def _getter(owner: Any, action: Action) -> Any:
    if isinstance(owner, type | CellType):
        return _class_member if isinstance(owner, type) else _cell_contents
    return getattr if action == Action.ATTRIBUTE else dict.get


def _value_recipe(handover: Handover, value: Any) -> Any:
    return Literal(MISSING) if value is UNBOUND else handover.shared(value)


class Sync:
    def __init__(self) -> None:
        self.trace = current()
        self.outside, self.plan = self.trace.outside, self.trace.plan
        self.mirror = Var(Type(OBJECT), "mirror")
        self.trace.inputs[self.mirror] = None
        self.generators: list[Generator] = []
        self.mark: int | None = None
        """The trace's clock at the earliest point that may follow a call into Python."""
        self.clobbers = False
        self._reread: set[Slot] = set()
        self._is_busy = False

    # Around a call into Python.

    def before(self, handover: Handover) -> list[Any]:
        """The steps that lead up to the call."""
        trace, outside = self.trace, self.outside
        loops = [scope.clock for scope in trace.scope.chain() if scope.loop is not None]
        self.mark = min([trace.clock, *loops, *([] if self.mark is None else [self.mark])])
        outside.has_synced = True
        state, steps = handover.leaf(self.mirror, "object"), list[Any]()
        may_write, handover.may_write = handover.may_write, False
        for change in outside.changes():
            source, action, key, value = change
            outside.published.add((id(source.value), key))
            if action is None or type(source.value) is list:
                trace.leave_to_python(outside.key_of(source))
            else:
                parts = self._owner(handover, source), action, key, _value_recipe(handover, value)
                steps.append(Apply(Mirror.publish, state, *parts))
        handover.may_write = may_write
        steps += self._generator_steps(handover, self.generators)
        return steps + [Apply(Mirror.release, state)] * bool(self.generators)

    def after(self, handover: Handover) -> tuple[list[Any], list[tuple[Any, Any]]]:
        """The steps that follow the call, and the results that `resume` needs."""
        state = handover.leaf(self.mirror, "object")
        results: list[tuple[Any, Any]] = []
        for generator in self.generators:
            words = Apply(ops.generator_words, handover.leaf(generator.home, "object"))
            results += [(Item(words, k), kind) for k, kind in enumerate(_WORDS)]
        steps = [Apply(Mirror.acquire, state)] * bool(self.generators)
        return steps, [(Apply(Mirror.has_changed, state), bool), *results]

    def resume(self, results: Sequence[Any]) -> None:
        changed, *words = results
        trace, count = self.trace, ops.GENERATOR_WORDS
        for k, generator in enumerate(self.generators):
            generator.words.assign(tuple(words[count * k : count * (k + 1)]))
        slots = [slot for slot in self.outside.slots.values() if self._is_reread(slot)]
        olds = [slot.peek() for slot in slots]
        operands = [as_operand(old, dtype_of(old)) for old in olds]

        def reread() -> list[Operand]:
            handover = Handover()
            state = handover.leaf(self.mirror, "object")
            results = []
            for slot, old in zip(slots, olds, strict=True):
                owner = self._owner(handover, self.outside.source_of(slot.owner, slot.name))
                recipe = Apply(Mirror.reread, state, owner, slot.key, handover.recipe(old))
                results.append((recipe, (dtype_of(old), 0)))
            steps = [*(recipe for recipe, _ in results), Apply(Mirror.check, state)]
            return list(
                trace.python.host("reading outside objects again", handover, steps, results)
            )

        news = ops.branch(trace, changed.read(), reread, lambda: operands)
        for slot, old, new in zip(slots, olds, news, strict=True):
            self._reread.add(slot)
            slot.replace(wrap(new, is_weak(old)))

    def _is_reread(self, slot: Slot) -> bool:
        """Other members are taken to stay the same. An int or a bool may shape the program."""
        value = slot.peek()
        if self.trace.order or not slot.is_data or not is_number(value):
            return False
        if isinstance(value, Scalar):
            return value.for_python() is value
        return isinstance(value, float) and slot.name not in self.plan.static

    def _owner(self, handover: Handover, source: Source) -> Any:
        if self.outside.is_pinned(source):
            return Literal(source.value)
        return handover.leaf(self.outside.reference(source), "object")

    def _generator_steps(self, handover: Handover, generators: Sequence[Generator]) -> list[Any]:
        return [
            Apply(
                ops.set_generator_words,
                handover.leaf(each.home, "object"),
                handover.recipe(each.words.value),
            )
            for each in generators
        ]

    # On errors.

    def before_failure(self, node: Node) -> None:
        """The node may raise, and the writes so far must then be there for the caller to see.

        A check publishes them on its way out. A loop has those before it published beforehand,
        which keeps Python out of the loops that write nothing themselves.
        """
        trace, op = self.trace, node.op
        if self._is_busy or trace.block is not trace.scope.block or trace.options.standalone:
            return
        is_check = isinstance(op, ops.Check | ops.CheckIndex)
        if not (is_check or isinstance(op, ops.Host | ops.Loop | ops.Recursion)):
            return
        if self.mirror in node.operands:
            return
        changes, generators = self._unpublished()
        if not changes and not generators:
            return
        self._is_busy = True
        try:
            snapshot = Snapshot()
            publish = partial(self._publish, snapshot, changes, generators)
            passes = self._passes(node) if is_check else None
            if passes is None or isinstance(passes, Const):
                publish()
            else:
                with trace.at(Scope(trace.scope, Block(trace.block))) as arm:
                    publish()
                regions = [Block().region((), ()), arm.block.region((), ())]
                trace.add(Node(ops.Branch(), [passes], (), (), regions, trace.location))
        finally:
            self._is_busy = False

    def _passes(self, node: Node) -> Operand:
        if isinstance(node.op, ops.Check):
            return node.operands[0]
        index = ops.Term(self.trace, node.operands[0])
        length = index.size(node.sizes[0])
        return index.less(length).bitwise_and(index.greater_equal(-length)).operand

    def _unpublished(self) -> tuple[list[Change], list[Generator]]:
        """What has been written since the innermost loop began."""
        trace, outside = self.trace, self.outside
        if not (outside.written or outside.is_modified or self.generators):
            return [], []
        scopes = list(trace.scope.chain())
        last = next((k for k, scope in enumerate(scopes) if scope.loop is not None), None)
        moved = [each for each in self.generators if each.words.value is not each.first]
        if last is None:
            return outside.changes(), moved
        places = {place for scope in scopes[: last + 1] for place in scope.journal}
        return outside.changes(places), [each for each in moved if each.words in places]

    def _publish(
        self, snapshot: Snapshot, changes: Sequence[Change], generators: Sequence[Generator]
    ) -> None:
        snapshot.survey([change.value for change in changes])
        steps = self._generator_steps(snapshot, generators)
        for source, action, key, value in changes:
            if action is None and not self.outside.keeps_length(source):
                continue  # The next attempt leaves this container to Python.
            recipe = snapshot.change(action, value)
            steps.append(Apply(mirror.write, self._owner(snapshot, source), action, key, recipe))
            self.outside.published.add((id(source.value), key))
        self.trace.python.host("updating outside objects", snapshot, steps, [])

    # As the trace ends.

    def review(self) -> None:
        """Leave to Python what its code may change, now that all that it can reach is known."""
        trace, outside, reach = self.trace, self.outside, self.trace.python.reach
        if trace.options.standalone:
            return
        for source, action, *_ in outside.changes():
            is_list = action is None or type(source.value) is list
            if is_list and (self.mark is not None or not outside.keeps_length(source)):
                trace.leave_to_python(outside.key_of(source))
        if self.mark is None:
            return
        if self.clobbers and reach.sees_arrays and outside.has_arrays:
            trace.leave_to_python(INPUTS)
        for slot in outside.slots.values():
            is_used = slot.is_data and (slot.used_at >= self.mark or slot.is_written)
            is_polled = slot.is_polled and not slot.is_written
            if is_used and (reach.may_assign(slot.owner, slot.key) or is_polled):
                trace.leave_to_python(slot.volatile_key)
            elif slot.is_written and slot in self._reread:
                trace.leave_to_python(slot.written_key)
        for source in outside.stand_ins():
            if reach.may_change(source.value):
                trace.leave_to_python(outside.key_of(source))
        for source in outside.converted:
            if id(source.value) in reach.objects:
                trace.leave_to_python(outside.key_of(source))
        if not trace.pending and outside.preloads_too_little():
            raise Retrace

    def finish(self) -> None:
        """Make the mirror as the program starts, and let go of the generators as it ends."""
        trace = self.trace
        if self.generators:
            handover = Handover()
            steps = self._generator_steps(handover, self.generators)
            steps.append(Apply(Mirror.release, handover.leaf(self.mirror, "object")))
            trace.python.host("updating random generators", handover, steps, [])
        if self.mark is None and not self.generators:
            return
        learnt = self.outside.history.in_python
        self.outside.step(
            Action.HAS_LENGTH, self.outside.source_of(learnt, "qiln's plan"), len(learnt)
        )
        handover, watches, owners = Handover(), [], []
        for source, watch in self._watches() if self.mark is not None else ():
            watches.append(watch)
            owners.append(self._owner(handover, source))
        locked = [each for each in self.generators if each.source is not None]
        homes = [handover.leaf(each.home, "object") for each in locked]
        made = Invoke(mirror.begin, [Literal(watches), *owners, *homes], {})
        variables = [self.mirror, *(as_operand(w, UINT64) for each in locked for w in each.first)]
        results = [(Item(made, k), (var.dtype, 0)) for k, var in enumerate(variables)]
        self._is_busy = True
        trace.python.host("reading outside objects", handover, [], results)
        trace.block.nodes.insert(0, trace.block.nodes.pop().replace(results=variables))

    def _watches(self) -> list[tuple[Source, Watch]]:
        outside, found = self.outside, []
        assert self.mark is not None

        def watch(source: Source, get: Any, key: Any, name: str, remedy: Hashable) -> None:
            demote = partial(outside.history.leave_to_python, remedy)
            found.append((source, Watch(get, key, name, demote)))

        for slot in outside.slots.values():
            if slot.is_data and (slot.used_at >= self.mark or slot.is_written):
                source, get = (
                    outside.source_of(slot.owner, slot.name),
                    _getter(slot.owner, slot.action),
                )
                watch(source, get, slot.key, slot.name, slot.volatile_key)
        for source in outside.stand_ins():
            kind, remedy = type(source.value), outside.key_of(source)
            if kind is dict or tree.is_record(kind):
                get = dict.get if kind is dict else getattr
                for key in tree.children(source.value) or ():
                    watch(source, get, key, source.name + tree.path_step(kind, key), remedy)
            if not tree.is_record(kind):
                watch(source, None, MISSING, source.name, remedy)
        return found
