"""Makes sure that a function which raises has still made the writes that came before the error.

    self.n += 1
    return x[i]     # If this raises, the caller must see the new `self.n`.

Writes to outside objects wait until the call ends. So each check that may fail gets a branch before
it, whose cold arm publishes the pending writes. A loop or a call into Python has them published
beforehand, which keeps Python out of the loops that write nothing themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from qiln import ops
from qiln.ir import Block, Const, Node, Op, Operand
from qiln.trace.core import Array, Scope, current
from qiln.trace.outside import Change, Outside
from qiln.trace.python.generator_state import SharedGenerator, generator_steps
from qiln.trace.python.results import Snapshot
from qiln.trace.python.sync import Sync
from qiln.trace.values import INPUTS, Journal, parts_of


class ErrorPaths:
    def __init__(self) -> None:
        self.trace = current()
        self.outside, self.sync = self.trace[Outside], self.trace[Sync]
        self._published_by: dict[Op, list[Hashable]] = {}
        """The members that each `host` op from here writes."""

    def before_failure(self, node: Node) -> None:
        """Called before a node that may raise is added."""
        trace, sync, op = self.trace, self.sync, node.op
        if sync.is_publishing or trace.block is not trace.scope.block or trace.options.standalone:
            return
        is_check = isinstance(op, ops.Check | ops.CheckIndex)
        if not (is_check or isinstance(op, ops.Host | ops.Loop | ops.Recursion)):
            return
        if sync.has_changed in node.operands or sync.mirror in node.operands:
            return  # It is a synchronised call, which publishes everything itself.
        changes, generators = self._unpublished()
        if isinstance(op, ops.Host) and op.clobbers:
            generators = []  # They have just been stored.
        if not is_check and self._share_written_arrays(node, changes):
            return
        # A member that the loop writes too is published by the loop's own checks.
        hosts = (n.op for r in node.regions for n in r.walk() if isinstance(n.op, ops.Host))
        covered = {key for op in hosts for key in self._published_by.get(op, ())} if changes else ()
        changes = [each for each in changes if (id(each.source), each.key) not in covered]
        if not changes and not generators:
            return
        publish, sync.is_publishing = partial(self._publish, changes, generators), True
        try:
            if is_check:
                self._branch(self._passes(node), lambda: None, publish)
            else:
                starts = map(self.outside.counter_start, changes)
                sync.counts_early |= any(start is not None for start in starts)
                # Buffers that are swapped in each step are the caller's own, and need no copy.
                is_outside = Snapshot().are_outside([change.value for change in changes])
                self._branch(is_outside, partial(publish, copies_arrays=False), publish)
        finally:
            sync.is_publishing = False

    def _share_written_arrays(self, node: Node, changes: Sequence[Change]) -> bool:
        """Plans to share each published array that the node takes. A copy would miss its writes."""
        parts = () if self.trace.needs_native else parts_of([change.value for change in changes])
        is_planned = False
        for storage in (part.storage for part in parts if isinstance(part, Array)):
            is_own = storage.shared is None and storage.origin not in (None, INPUTS)
            if is_own and storage.read() in node.operands:
                is_planned |= self.trace.fallback.leave_to_python(storage.origin)
        return is_planned

    def _branch(
        self, condition: Operand, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        """A branch with no results. Its arms have scopes, since they read storages."""
        trace, regions = self.trace, []
        if isinstance(condition, Const):
            return if_true() if condition.value else if_false()
        for arm in (if_true, if_false):
            with trace.at(Scope(trace.scope, Block(trace.block))) as scope:
                arm()
            regions.append(scope.block.region((), ()))
        trace.add(Node(ops.Branch(), [condition], (), (), regions, trace.location))

    def _publish(
        self,
        changes: Sequence[Change],
        generators: Sequence[SharedGenerator],
        copies_arrays: bool = True,
    ) -> None:
        snapshot = Snapshot(copies_arrays)
        snapshot.survey([change.value for change in changes])
        steps = generator_steps(snapshot, generators)
        for change in changes:
            # A container that has changed its length is left to Python by the next attempt.
            if change.action is not None or self.outside.keeps_length(change.source):
                steps.append(self.sync.write(snapshot, snapshot.owner(change.source), change))
        snapshot.host("updating outside objects", steps, [])
        self._published_by[self.trace.block.nodes[-1].op] = [(id(c.source), c.key) for c in changes]

    def _passes(self, node: Node) -> Operand:
        """The condition under which a check does not raise."""
        if isinstance(node.op, ops.Check):
            return node.operands[0]
        index = ops.Term(self.trace, node.operands[0])
        length = index.size(node.sizes[0])
        return index.less(length).bitwise_and(index.greater_equal(-length)).operand

    def _unpublished(self) -> tuple[list[Change], list[SharedGenerator]]:
        """What has been written since the innermost loop began. Earlier writes are published."""
        trace, outside = self.trace, self.outside
        if not (outside.written or outside.is_modified or self.sync.generators):
            return [], []
        scopes = list(trace.scope.chain())
        last = next((k for k, scope in enumerate(scopes) if scope.loop is not None), None)
        moved = [each for each in self.sync.generators if each.words.value is not each.first]
        if last is None:
            return outside.changes(), moved
        places = {place for scope in scopes[: last + 1] for place in scope[Journal]}
        return outside.changes(places), [each for each in moved if each.words in places]
