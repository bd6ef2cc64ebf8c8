"""Keeps what is outside a compiled function in step with it, around Python's code and on errors.

Writes to outside objects wait in the trace, and are applied as the call ends. They are also
published before Python's code runs, and before a failing check raises. After Python's code has run,
all that the function reads from outside is checked, and numbers that have changed are read again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from types import CellType
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import (
    MISSING,
    OBJECT,
    UINT64,
    Action,
    Block,
    Const,
    Node,
    Op,
    Operand,
    Size,
    Type,
    Var,
    tree,
)
from qiln.trace.calls import Reach
from qiln.trace.core import (
    Array,
    Provenance,
    Retrace,
    Scalar,
    Scope,
    Source,
    as_operand,
    current,
    dtype_of,
    is_number,
    is_weak,
    wrap,
)
from qiln.trace.outside import Change, Outside, Slot, stored_attribute
from qiln.trace.python.escape import Handover
from qiln.trace.python.results import Snapshot
from qiln.trace.python.thunks import Invoke, Item, Literal
from qiln.trace.values import (
    INPUTS,
    UNBOUND,
    Apply,
    Journal,
    Mirror,
    Python,
    SharedArray,
    Variable,
    Watch,
    cell_contents,
    counters,
    is_code,
    mirror,
    parts_of,
)

_CHECKING = "checking outside objects"
_STATE = Type(UINT64, (Size.of(4),)), Type(np.dtype(np.uint32), (Size.of(2),))


class Generator:
    """A random generator of Python's, whose state the program holds in `words`.

    One from outside has a `source`, and the words that it starts with.
    """

    def __init__(
        self, backing: Var, words: Variable, source: Source | None = None, first: Any = ()
    ) -> None:
        self.backing, self.words, self.source, self.first = backing, words, source, first

    @cached_property
    def _places(self) -> list[tuple[SharedArray, Size]]:
        """Python's own copy of each word. To set them through Python would take microseconds."""
        trace, handover = current(), Handover()
        with trace.at(trace.root):
            made = Apply(mirror.state_arrays, handover.leaf(self.backing, "object"))
            results = [(Item(made, k), object) for k in range(len(_STATE))]
            arrays = handover.host("sharing a generator", [], results)
            backings = [
                SharedArray(array, type, False) for array, type in zip(arrays, _STATE, strict=True)
            ]
        return [
            (backing, Size.of(k))
            for backing in backings
            for k in range(backing.type.shape[0].constant or 0)
        ]

    def store(self) -> None:
        trace = current()
        for (backing, index), word in zip(self._places, self.words.value, strict=True):
            value = ops.convert(trace, as_operand(word, UINT64), backing.type.dtype)
            ops.store(trace, backing.operand, (index,), value, strided=False)

    def load(self) -> None:
        trace = current()
        backings = dict.fromkeys(backing for backing, _ in self._places)
        arrays = {
            backing: ops.load(trace, backing.operand, backing.type, False) for backing in backings
        }
        words = (ops.view(trace, arrays[backing], (index,)) for backing, index in self._places)
        self.words.assign(tuple(wrap(ops.convert(trace, word, UINT64)) for word in words))


@cache
def lock_is_reentrant() -> bool:
    """That of a generator is in recent versions of NumPy."""
    return isinstance(np.random.PCG64(0).lock, type(threading.RLock()))


def _cell_member(cell: CellType, name: str, default: Any) -> Any:
    return cell_contents(cell, default)


def _class_member(kind: type, name: str, default: Any) -> Any:
    return vars(kind).get(name, default)


def _getter(owner: Any, action: Action) -> Any:
    if isinstance(owner, type | CellType):
        return _class_member if isinstance(owner, type) else _cell_member
    if action == Action.ATTRIBUTE:
        return stored_attribute if hasattr(type(owner), "__getattr__") else getattr
    return dict.get


class Sync:
    def __init__(self) -> None:
        self.trace = current()
        self.outside, self.plan = self.trace[Outside], self.trace.plan
        self.mirror, self.expected, self.has_changed = (
            Var(Type(OBJECT), name) for name in ("mirror", "expected", "has_changed")
        )
        self.trace[Provenance].inputs.update(
            dict.fromkeys([self.mirror, self.expected, self.has_changed])
        )
        self._bases, self._has_bases = Var(Type(OBJECT), "counters"), False
        """What the call has written to each counter so far."""
        self._counts_early = False
        """Whether a counter is published on a path that goes on."""
        self.trace[Provenance].inputs[self._bases] = None
        self._watched: dict[Hashable, tuple[Source, Watch]] = {}
        self.generators: list[Generator] = []
        self.mark: int | None = None
        """The trace's clock at the earliest point that may follow a call into Python."""
        self.clobbers = False
        self._reread: dict[Slot, None] = {}
        self._untracked: set[tuple[int, Any]] = set()
        """The members that have been published behind the mirror's back."""
        self._is_busy = False
        self._covers: dict[Op, list[Hashable]] = {}
        """What each op that publishes writes has in it."""

    # Around a call into Python.

    def before(self, handover: Handover) -> list[Any]:
        """The steps that lead up to the call."""
        trace, outside = self.trace, self.outside
        loops = [scope.clock for scope in trace.scope.chain() if scope.loop is not None]
        self.mark = min([trace.stack.clock, *loops, *([] if self.mark is None else [self.mark])])
        outside.has_synced = True
        steps = list[Any]()
        may_write, handover.may_write = handover.may_write, False
        for change in outside.changes():
            source, action, key, _ = change
            if action is None or type(source.value) is list:
                trace.fallback.leave_to_python(outside.key_of(source))
            else:
                self._number(source, action, key)
                steps.append(self.write(handover, self._owner(handover, source), change))
        handover.may_write = may_write
        self.store_generators()
        return steps + self._locking(handover, Mirror.release)

    def store_generators(self) -> None:
        for generator in self.generators:
            generator.store()

    def load_generators(self) -> None:
        for generator in self.generators:
            generator.load()

    def write(self, handover: Handover, owner: Any, change: Change) -> Any:
        """The recipe that makes a change, and tells the mirror if that watches the member."""
        source, action, key, value = change
        identity = id(source.value), key
        first = self.outside.counter_start(change)
        self.outside.published.add(identity)
        recipe: Any = Literal(MISSING)
        if value is not UNBOUND:
            recipe = handover.fresh(value) if action is None else handover.shared(value)
        if action is None or identity not in self._watched:
            self._untracked.add(identity)
            if first is not None and self.mark is None:
                given = owner, action, key, recipe, handover.shared(first)
                if not (self._counts_early or isinstance(handover, Snapshot)):
                    return Apply(counters.advance, *given)
                self._has_bases = True
                return Apply(counters.publish, *given, handover.leaf(self._bases, "object"))
            return Apply(mirror.write, owner, action, key, recipe)
        is_tracked = is_number(value) and identity not in self._untracked
        place = handover.leaf(self.expected, "object"), self._number(source, action, key)
        if is_tracked:
            slot = self.outside.slots.get(identity)
            adds = first is not None and slot is not None and self._is_reread(slot)
            return Apply(mirror.update, owner, action, key, recipe, *place, adds)
        return Apply(mirror.publish, owner, action, key, recipe, *place)

    def _locking(self, handover: Handover, method: Any) -> list[Any]:
        is_locked = any(each.source for each in self.generators)
        return [Apply(method, handover.leaf(self.mirror, "object"))] if is_locked else []

    def after(self, handover: Handover) -> tuple[list[Any], Any]:
        """The steps that follow the call, and the recipe for what `resume` needs."""
        changed = Invoke(handover.leaf(self.has_changed, "object"), (), {})
        return self._locking(handover, Mirror.acquire), changed

    def resume(self, changed: Any) -> None:
        trace = self.trace
        self.load_generators()
        slots = [slot for slot in self.outside.slots.values() if self._is_reread(slot)]
        olds = [slot.peek() for slot in slots]
        operands = [as_operand(old, dtype_of(old)) for old in olds]

        def reread() -> list[Operand]:
            handover, numbers = Handover(), list(map(self._number_of, slots))
            state = handover.leaf(self.mirror, "object")
            results = [
                (Apply(Mirror.reread, state, number, handover.recipe(old)), (dtype_of(old), 0))
                for number, old in zip(numbers, olds, strict=True)
            ]
            steps = [*(made for made, _ in results), Apply(Mirror.check, state, Literal(numbers))]
            return list(handover.host(_CHECKING, steps, results))

        news = ops.branch(trace, changed.read(), reread, lambda: operands)
        for slot, old, new in zip(slots, olds, news, strict=True):
            self._reread[slot] = None
            slot.replace(wrap(new, is_weak(old)))

    def _watch(self, source: Source, get: Any, key: Any, name: str, site: Hashable) -> int:
        """The number of a watch, which is made if it is new."""
        if (identity := (id(source.value), key)) not in self._watched:
            demote = partial(self.trace.history.leave_to_python, site)
            self._watched[identity] = source, Watch(get, key, name, demote)
        return list(self._watched).index(identity)

    def _number_of(self, slot: Slot) -> int:
        source, get = (
            self.outside.source_of(slot.owner, slot.name),
            _getter(slot.owner, slot.action),
        )
        return self._watch(source, get, slot.key, slot.name, slot.volatile_key)

    def _number(self, source: Source, action: Action, key: Any) -> int:
        if slot := self.outside.slots.get((id(source.value), key)):
            return self._number_of(slot)
        name = source.name + tree.path_step(type(source.value), key)
        get = _getter(source.value, action)
        return self._watch(source, get, key, name, self.outside.key_of(source))

    def _is_reread(self, slot: Slot) -> bool:
        """Other members are taken to stay the same. An int or a bool may shape the program."""
        value = slot.peek()
        if self.trace.derivatives.order or not slot.is_data or not is_number(value):
            return False
        if isinstance(value, Scalar):
            return value.for_python() is value
        varies = isinstance(value, float) or self.outside.counters.get(slot.identity, False)
        return varies and slot.name not in self.plan.static

    def _owner(self, handover: Handover, source: Source) -> Any:
        if self.outside.is_pinned(source):
            return Literal(source.value)
        return handover.leaf(self.outside.reference(source), "object")

    def _generator_steps(self, handover: Handover, generators: Sequence[Generator]) -> list[Any]:
        return [
            Apply(
                ops.set_generator_words,
                handover.leaf(each.backing, "object"),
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
        if self.has_changed in node.operands or self.mirror in node.operands:
            return
        changes, generators = self._unpublished()
        if isinstance(op, ops.Host) and op.clobbers:
            generators = []  # They have just been stored.
        if not is_check and self._share_written_arrays(node, changes):
            return
        hosts = (n.op for r in node.regions for n in r.walk() if isinstance(n.op, ops.Host))
        covered = {key for host in hosts for key in self._covers.get(host, ())} if changes else ()
        changes = [each for each in changes if (id(each.source), each.key) not in covered]
        if not changes and not generators:
            return
        self._is_busy = True
        try:
            publish = partial(self._publish, changes, generators)
            if is_check:
                self._either(self._passes(node), lambda: None, partial(publish, Snapshot))
            else:
                starts = map(self.outside.counter_start, changes)
                self._counts_early |= any(start is not None for start in starts)
                # Buffers that are swapped in each step are the caller's own, and need no copy.
                by_reference = partial(publish, partial(Snapshot, copies_arrays=False))
                is_outside = Snapshot().are_outside([change.value for change in changes])
                self._either(is_outside, by_reference, partial(publish, Snapshot))
        finally:
            self._is_busy = False

    def _share_written_arrays(self, node: Node, changes: Sequence[Change]) -> bool:
        """A copy made before a loop would miss its writes, so such an array must be Python's."""
        trace, found = self.trace, False
        values = [change.value for change in changes]
        for array in (
            () if trace.needs_native else (v for v in parts_of(values) if isinstance(v, Array))
        ):
            storage = array.storage
            is_own = storage.shared is None and storage.origin not in (None, INPUTS)
            if is_own and storage.read() in node.operands:
                found |= trace.fallback.leave_to_python(storage.origin)
        return found

    def _either(self, condition: Operand, *arms: Callable[[], None]) -> None:
        trace, regions = self.trace, []
        if isinstance(condition, Const):
            arms[not condition.value]()
            return
        for arm in arms:
            with trace.at(Scope(trace.scope, Block(trace.block))) as scope:
                arm()
            regions.append(scope.block.region((), ()))
        trace.add(Node(ops.Branch(), [condition], (), (), regions, trace.location))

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
        places = {place for scope in scopes[: last + 1] for place in scope[Journal]}
        return outside.changes(places), [each for each in moved if each.words in places]

    def _publish(
        self,
        changes: Sequence[Change],
        generators: Sequence[Generator],
        make_snapshot: Callable[[], Snapshot],
    ) -> None:
        snapshot = make_snapshot()
        snapshot.survey([change.value for change in changes])
        steps = self._generator_steps(snapshot, generators)
        for change in changes:
            source, action, *_ = change
            if action is None and not self.outside.keeps_length(source):
                continue  # The next attempt leaves this container to Python.
            steps.append(self.write(snapshot, self._owner(snapshot, source), change))
        snapshot.host("updating outside objects", steps, [])
        self._covers[self.trace.block.nodes[-1].op] = [(id(c.source), c.key) for c in changes]

    # As the trace ends.

    def review(self) -> None:
        """Leave to Python what its code may change, now that all that it can reach is known."""
        trace, outside, reach = self.trace, self.outside, self.trace[Reach]
        if trace.options.standalone:
            return
        for source, action, *_ in outside.changes():
            is_list = action is None or type(source.value) is list
            if is_list and (self.mark is not None or not outside.keeps_length(source)):
                trace.fallback.leave_to_python(outside.key_of(source))
        if self.mark is None:
            return
        if self.clobbers and reach.sees_arrays and outside.has_arrays:
            trace.fallback.leave_to_python(INPUTS)
        for slot in outside.slots.values():
            is_used = slot.is_data and (slot.used_at >= self.mark or slot.is_written)
            is_exposed = reach.is_unbounded and not is_code(slot.peek())
            is_polled = slot.is_polled and not slot.is_written
            is_polled |= reach.sees_threads and slot not in self._reread and slot.may_be_shared
            if is_used and (reach.may_assign(slot.owner, slot.key) or is_polled or is_exposed):
                trace.fallback.leave_to_python(slot.volatile_key)
            elif slot.is_written and slot in self._reread:
                trace.fallback.leave_to_python(slot.written_key)
        for source in outside.stand_ins():
            if reach.may_change(source.value):
                trace.fallback.leave_to_python(outside.key_of(source))
        for source in outside.converted:
            if id(source.value) in reach.objects:
                trace.fallback.leave_to_python(outside.key_of(source))
        if not trace.fallback.pending and outside.preloads_too_little():
            raise Retrace

    def finish(self) -> None:
        """Make the mirror as the program starts, and let go of the generators as it ends."""
        trace = self.trace
        self._is_busy = True
        if self._has_bases:
            if self.mark is None and not self._counts_early:
                trace[Python].box(None)
            else:
                bases = Apply(dict) if self.mark is None else False
                Handover().host("reading outside objects", [], [(bases, object)])
            trace.block.nodes.insert(0, trace.block.nodes.pop().replace(results=[self._bases]))
        if self.generators:
            handover = Handover()
            steps = self._generator_steps(handover, self.generators)
            steps.append(Apply(Mirror.release, handover.leaf(self.mirror, "object")))
            handover.host("updating random generators", steps, [])
        if self.mark is None and not self.generators:
            return
        learnt = self.outside.history.in_python
        self.outside.step(
            Action.HAS_LENGTH, self.outside.source_of(learnt, "qiln's plan"), len(learnt)
        )
        if self.mark is not None:
            self._watch_what_is_read(self.mark)
        handover, watches = Handover(), [watch for _, watch in self._watched.values()]
        owners = [self._owner(handover, source) for source, _ in self._watched.values()]
        locked = [each for each in self.generators if each.source is not None]
        backings = [handover.leaf(each.backing, "object") for each in locked]
        # Another thread may have changed a number since the guards read it.
        read = [slot for slot in self._reread if is_number(slot.first)]
        firsts = {self._number_of(slot): handover.recipe(slot.first) for slot in read}
        made = Invoke(mirror.begin, [Literal(watches), firsts, *owners, *backings], {})
        variables = [self.mirror, self.expected, self.has_changed]
        variables += [word.content for each in locked for word in each.first]
        results = [(Item(made, k), (var.dtype, 0)) for k, var in enumerate(variables)]
        handover.host("reading outside objects", [], results)
        trace.block.nodes.insert(0, trace.block.nodes.pop().replace(results=variables))

    def _watch_what_is_read(self, mark: int) -> None:
        outside = self.outside
        for slot in outside.slots.values():
            if slot.is_data and slot.used_at >= mark:
                self._number_of(slot)
            elif slot.identity in self._watched and not slot.is_written:
                source, watch = self._watched[slot.identity]
                self._watched[slot.identity] = source, watch._replace(demote=None)
        for source in outside.stand_ins():
            is_record = tree.is_record(kind := type(source.value))
            for key in (tree.children(source.value) or ()) if kind is dict or is_record else ():
                self._number(source, Action.ATTRIBUTE if is_record else Action.ITEM, key)
            if not is_record:
                self._watch(source, None, MISSING, source.name, outside.key_of(source))
