"""The run-time loops and branches that are open while a function is traced."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from qiln.ir import INDEX, Block, Operand, Var
from qiln.trace.core.owners import StateByOwner


class Memo:
    """What the last trace of a loop learnt. It is reused when an outer loop is traced again."""

    def __init__(self) -> None:
        self.entries: dict[Any, Any] = {}
        self.params: set[Var] = set()
        self.permuted: set[int] = set()
        """The positions of the carried storages that the body only permutes."""
        self.inner: dict[Hashable, Memo] = {}


class Scope(StateByOwner):
    """The whole function, one trace of a run-time loop's body, or one arm of a run-time branch.

    `storage.py` keeps its arrays in it, and `values/journal.py` its assignments.
    """

    def __init__(
        self,
        parent: Scope | None,
        block: Block,
        loop: Hashable | None = None,
        selector: Operand | None = None,
        memo: Memo | None = None,
        is_isolated: bool = False,
    ) -> None:
        super().__init__()
        self.is_isolated: bool = is_isolated or (parent is not None and parent.is_isolated)
        """Whether its code may be left out or run again, as a custom derivative's rule may."""
        self.parent, self.block, self.loop, self.selector = parent, block, loop, selector
        # A loop body comes with its own memo. A branch arm shares the state of its parent.
        self.memo: Memo = memo or (parent.memo if parent else Memo())
        self.visits: dict[Hashable, int] = parent.visits if parent and memo is None else {}
        """How often each loop or list-making expression has been reached in this loop body."""
        self.lineage: tuple[Hashable, ...] = parent.lineage if parent else ()
        """Which visit of which loop each body around it is. This is the same in every attempt."""
        if parent and memo is not None:
            self.lineage += (loop, parent.visits.get(loop))
        self.start = Var(INDEX).key
        """Variables that are made inside it have a higher key than this."""
        self.clock = 0
        """For a loop, `CallStack.clock` as this trace of its body began."""
        self.depth: int = parent.depth + 1 if parent else 0
        self.count: int | None = None
        """A loop's number of iterations, if that is constant and the loop may be unrolled."""
        self.assumed: set[Var] = set()
        """The carried arrays that were evaluated on the assumption that the loop leaves them be."""
        self.writes_parts = False
        """Whether a write inside it rewrites the neighbours of its element, in a wider dtype."""

    def chain(self) -> Iterator[Scope]:
        """This scope and those around it."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def within(self, other: Scope) -> bool:
        return other in self.chain()
