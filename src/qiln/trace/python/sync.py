"""Keeps outside objects in step with a compiled function, around its calls into Python.

The program holds the members that it has read or written in registers. The invariant is that
whenever the user's Python code runs, it sees those writes, and afterwards the program sees
Python's:

    self.n += 1     # only in a register
    log(self)       # one `host` op: write `self.n`, call `log`, compare all that was read
    return self.n   # the register, or what a cold branch has read again

Numbers that have changed are read again. A member that Python is expected to rebind is made
`Volatile` by `review`, from the forecast in `Reach`. If one changes that was not expected to,
`mirror.py` raises and has the function compiled again. So a wrong forecast never gives a wrong
value.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from types import CellType
from typing import Any

from qiln import ops
from qiln.ir import MISSING, OBJECT, Action, Operand, Type, Var, tree
from qiln.trace.calls import Reach
from qiln.trace.core import (
    Provenance,
    Retrace,
    Scalar,
    Source,
    as_operand,
    current,
    dtype_of,
    is_number,
    is_weak,
    wrap,
)
from qiln.trace.outside import Change, Outside, Slot, stored_attribute
from qiln.trace.python import mirror
from qiln.trace.python.escape import Handover
from qiln.trace.python.generator_state import SharedGenerator, generator_steps
from qiln.trace.python.mirror import Mirror, Watch
from qiln.trace.python.results import Snapshot
from qiln.trace.python.thunks import Invoke, unpacked_results
from qiln.trace.values import (
    INPUTS,
    UNBOUND,
    Apply,
    Literal,
    Python,
    cell_contents,
    is_code,
    write,
    write_counter,
    write_counter_again,
)


def _cell_member(cell: CellType, name: str, default: Any) -> Any:
    return cell_contents(cell, default)


def _class_member(kind: type, name: str, default: Any) -> Any:
    return vars(kind).get(name, default)


def _getter(owner: Any, action: Action) -> Any:
    """How the mirror reads a member of this owner, without running any code of the user's."""
    if isinstance(owner, type | CellType):
        return _class_member if isinstance(owner, type) else _cell_member
    if action == Action.ATTRIBUTE:
        return stored_attribute if hasattr(type(owner), "__getattr__") else getattr
    return dict.get


class Sync:
    def __init__(self) -> None:
        self.trace = current()
        self.outside = self.trace[Outside]
        # `finish` defines these at the start of the program, once it knows what to watch.
        names = "mirror", "expected", "has_changed", "counters"
        variables = [Var(Type(OBJECT), name) for name in names]
        self.trace[Provenance].inputs.update(dict.fromkeys(variables))
        self.mirror, self.expected, self.has_changed, self._bases = variables
        self._has_bases = False
        """Whether the program uses `_bases`, the argument of `write_counter_again`."""
        self.counts_early = False
        """Whether a counter is published on a path that goes on."""
        self.generators: list[SharedGenerator] = []
        self.first_call: int | None = None
        """The trace's clock at the earliest point that may follow a call into Python."""
        self.clobbers = False
        """Whether such a call may write to arrays."""
        self.is_publishing = False
        """Set while emitting ops that publish writes, which need no error paths of their own."""
        self.idle_bars: set[Hashable] = set()
        """The sites of the progress bars that hold a copy, and that no loop has run over."""
        self._watched: dict[Hashable, tuple[Source, Watch]] = {}
        self._reread: dict[Slot, None] = {}
        self._untracked: set[tuple[int, Any]] = set()
        """The members that some op writes without telling the mirror."""

    # Around a call into Python.

    def before(self, handover: Handover) -> list[Any]:
        """The steps before a call: they publish all pending writes and release the generators."""
        trace, outside = self.trace, self.outside
        # In a loop, even the code before the call follows it, in the next iteration.
        loops = [scope.clock for scope in trace.scope.chain() if scope.loop is not None]
        earlier = [] if self.first_call is None else [self.first_call]
        self.first_call, outside.has_synced = min([trace.stack.clock, *loops, *earlier]), True
        steps = list[Any]()
        may_write, handover.may_write = handover.may_write, False
        for change in outside.changes():
            source, action, key, _ = change
            # The mirror cannot expect a change to a list or to a whole container, so Python gets
            # those.
            if action is None or type(source.value) is list:
                trace.fallback.leave_to_python(outside.key_of(source))
            else:
                self._watch_member(source, action, key)
                steps.append(self.write(handover, handover.owner(source), change))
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
        """The recipe that makes a change, and that tells the mirror if it watches the member."""
        source, action, key, value = change
        identity = id(source.value), key
        first = self.outside.counter_start(change)
        self.outside.published.add(identity)
        recipe: Any = Literal(MISSING)
        if value is not UNBOUND:
            recipe = handover.fresh(value) if action is None else handover.shared(value)
        if action is None or identity not in self._watched:
            self._untracked.add(identity)
            if first is not None and self.first_call is None:
                given = owner, action, key, recipe, handover.shared(first)
                # This is the only write, unless an earlier op or an error path has one too.
                if not (self.counts_early or isinstance(handover, Snapshot)):
                    return Apply(write_counter, *given)
                self._has_bases = True
                return Apply(write_counter_again, *given, handover.leaf(self._bases))
            return Apply(write, owner, action, key, recipe)
        is_tracked = is_number(value) and identity not in self._untracked
        place = handover.leaf(self.expected), self._watch_member(source, action, key)
        if is_tracked:
            slot = self.outside.slots.get(identity)
            adds = first is not None and slot is not None and self._is_reread(slot)
            return Apply(mirror.update, owner, action, key, recipe, *place, adds)
        return Apply(mirror.publish, owner, action, key, recipe, *place)

    def _locking(self, handover: Handover, method: Any) -> list[Any]:
        is_locked = any(each.source for each in self.generators)
        return [Apply(method, handover.leaf(self.mirror))] if is_locked else []

    def after(self, handover: Handover) -> tuple[list[Any], Any]:
        """The steps after the call, and the recipe for whether anything watched has changed."""
        changed = Invoke(handover.leaf(self.has_changed), (), {})
        return self._locking(handover, Mirror.acquire), changed

    def resume(self, changed: Any) -> None:
        """Continues after the call. If something has `changed`, a cold branch reads it again."""
        trace = self.trace
        self.load_generators()
        slots = [slot for slot in self.outside.slots.values() if self._is_reread(slot)]
        olds = [slot.peek() for slot in slots]
        operands = [as_operand(old, dtype_of(old)) for old in olds]

        def reread() -> list[Operand]:
            handover, numbers = Handover(), list(map(self._watch_slot, slots))
            state = handover.leaf(self.mirror)
            results = [
                (Apply(Mirror.reread, state, number, handover.recipe(old)), (dtype_of(old), 0))
                for number, old in zip(numbers, olds, strict=True)
            ]
            steps = [*(made for made, _ in results), Apply(Mirror.check, state, Literal(numbers))]
            return list(handover.host("checking outside objects", steps, results))

        news = ops.branch(trace, changed.read(), reread, lambda: operands)
        for slot, old, new in zip(slots, olds, news, strict=True):
            self._reread[slot] = None
            slot.replace(wrap(new, is_weak(old)))

    def _watch(self, source: Source, get: Any, key: Any, name: str, site: Hashable) -> int:
        """The number of a watch, which is made if it is new."""
        if (identity := (id(source.value), key)) not in self._watched:
            demote = partial(self.trace.history.in_python.add, site)
            self._watched[identity] = source, Watch(get, key, name, demote)
        return list(self._watched).index(identity)

    def _watch_slot(self, slot: Slot) -> int:
        source = self.outside.source_of(slot.owner, slot.name)
        get = _getter(slot.owner, slot.action)
        return self._watch(source, get, slot.key, slot.name, slot.volatile_key)

    def _watch_member(self, source: Source, action: Action, key: Any) -> int:
        if slot := self.outside.slots.get((id(source.value), key)):
            return self._watch_slot(slot)
        name = source.name + tree.path_step(type(source.value), key)
        get = _getter(source.value, action)
        return self._watch(source, get, key, name, self.outside.key_of(source))

    def _is_reread(self, slot: Slot) -> bool:
        """Whether the member is read again after a call. Others are taken to stay the same.

        A constant int or bool may shape the program, so it is read again only if it is a counter.
        """
        value = slot.peek()
        if self.trace.derivatives.order or not slot.is_data or not is_number(value):
            return False
        if isinstance(value, Scalar):
            # A union is not, since Python's value would have to pick its member.
            return value.for_python() is value
        varies = isinstance(value, float) or self.outside.counters.get(slot.identity, False)
        return varies and slot.name not in self.trace.plan.static

    # As the trace ends.

    def review(self) -> None:
        """Leaves to Python what its code may change, now that all that it can reach is known."""
        trace, outside, reach = self.trace, self.outside, self.trace[Reach]
        if trace.options.standalone:
            return
        leave_to_python = trace.fallback.leave_to_python
        for site in self.idle_bars:
            leave_to_python(site)
        for source, action, *_ in outside.changes():
            is_list = action is None or type(source.value) is list
            if is_list and (self.first_call is not None or not outside.keeps_length(source)):
                leave_to_python(outside.key_of(source))
        if self.first_call is None:
            return
        if self.clobbers and reach.sees_arrays and outside.has_arrays:
            leave_to_python(INPUTS)
        for slot in outside.slots.values():
            is_used = slot.is_data and (slot.used_at >= self.first_call or slot.is_written)
            is_exposed = reach.is_unbounded and not is_code(slot.peek())
            is_polled = slot.is_polled and not slot.is_written
            is_polled |= reach.sees_threads and slot not in self._reread and slot.may_be_shared
            if is_used and (reach.may_assign(slot.owner, slot.key) or is_polled or is_exposed):
                leave_to_python(slot.volatile_key)
            elif slot.is_written and slot in self._reread:
                # The next attempt must know from the start that a reread replaces the written
                # value.
                leave_to_python(slot.written_key)
        for source in outside.stand_ins():
            if reach.may_change(source.value):
                leave_to_python(outside.key_of(source))
        for source in outside.converted:
            if id(source.value) in reach.objects:
                leave_to_python(outside.key_of(source))
        if not trace.fallback.pending and outside.preloads_too_little():
            raise Retrace

    def finish(self) -> None:
        """Makes the mirror as the program starts, and hands the generators back as it ends."""
        trace = self.trace
        self.is_publishing = True
        if self._has_bases:
            if self.first_call is None and not self.counts_early:
                trace[Python].box(None)
            else:
                bases = Apply(dict) if self.first_call is None else False
                Handover().host("reading outside objects", [], [(bases, object)])
            self._move_to_start([self._bases])
        if self.generators:
            handover = Handover()
            steps = generator_steps(handover, self.generators)
            steps.append(Apply(Mirror.release, handover.leaf(self.mirror)))
            handover.host("updating random generators", steps, [])
        if self.first_call is None and not self.generators:
            return
        # `Watch.demote` adds to this set, so a guard on its length makes the next call recompile.
        learnt = self.outside.source_of(trace.history.in_python, "qiln's plan")
        self.outside.step(Action.HAS_LENGTH, learnt, len(learnt.value))
        if self.first_call is not None:
            self._watch_what_is_read(self.first_call)
        handover, watches = Handover(), [watch for _, watch in self._watched.values()]
        owners = [handover.owner(source) for source, _ in self._watched.values()]
        locked = [each for each in self.generators if each.source is not None]
        backings = [handover.leaf(each.backing) for each in locked]
        # Another thread may have changed a number since the guards read it.
        read = [slot for slot in self._reread if is_number(slot.first)]
        firsts = {self._watch_slot(slot): handover.recipe(slot.first) for slot in read}
        made = Invoke(mirror.begin, [Literal(watches), firsts, *owners, *backings], {})
        variables = [self.mirror, self.expected, self.has_changed]
        variables += [word.content for each in locked for word in each.first]
        results = unpacked_results(made, [(var.dtype, 0) for var in variables])
        handover.host("reading outside objects", [], results)
        self._move_to_start(variables)

    def _move_to_start(self, results: list[Var]) -> None:
        """Makes the node that was just emitted the program's first, with these results."""
        nodes = self.trace.block.nodes
        nodes.insert(0, nodes.pop().replace(results=results))

    def _watch_what_is_read(self, first_call: int) -> None:
        """Watches each member that is used after a call into Python, and all stand-ins."""
        outside = self.outside
        for slot in outside.slots.values():
            if slot.is_data and slot.used_at >= first_call:
                self._watch_slot(slot)
            elif slot.identity in self._watched and not slot.is_written:
                source, watch = self._watched[slot.identity]
                # Nothing reads it after a call, so Python may change it freely.
                self._watched[slot.identity] = source, watch._replace(demote=None)
        for source in outside.stand_ins():
            is_record = tree.is_record(kind := type(source.value))
            for key in (tree.children(source.value) or ()) if kind is dict or is_record else ():
                self._watch_member(source, Action.ATTRIBUTE if is_record else Action.ITEM, key)
            if not is_record:
                self._watch(source, None, MISSING, source.name, outside.key_of(source))
