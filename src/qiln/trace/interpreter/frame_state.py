"""The variables of one call, and the flags that `continue`, `break` and `return` set.

`skipping` means that the rest of the iteration is skipped, `leaving` that the loop ends too, and
`returned` that the function does. Each flag implies those before it, and may be a traced bool.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from qiln.trace.control import Forgotten
from qiln.trace.core import Array
from qiln.trace.interpreter.expressions import Expressions
from qiln.trace.syntax import FunctionNode, Names, analyse
from qiln.trace.values import DEAD, UNBOUND, Journal, Variable


class FrameState(Expressions):
    """What a loop needs from the `Frame` that runs its body."""

    def __init__(self, real: FunctionType, node: FunctionNode, parent: Expressions | None) -> None:
        self.liveness = analyse(node)
        super().__init__(
            real, getattr(node, "name", "<lambda>"), sorted(self.liveness.locals), parent
        )
        self.globals = self.liveness.globals
        self.result = Variable(f"the result of {self.name}", DEAD)
        self.flags = self.skipping, self.leaving, self.returned = tuple(
            Variable(name, False) for name in ("skipping", "leaving", "returned")
        )
        self.around: Names = frozenset()
        """The names that are live as an iteration of the innermost loop ends."""

    def may_rebind(self, name: str) -> bool:
        return name in self.liveness.rebound or self.variables[name].value is UNBOUND

    def set_flags(self, *values: Any) -> None:
        """Set the first flags to these values, and leave the others."""
        for flag, value in zip(self.flags, values, strict=False):
            if flag.value is not value:
                flag.assign(value)

    def forget(self, live: Names, everything: bool = False) -> None:
        """Mark as dead the variables that nothing will read, so that no join has to carry them.

        That is of those that the current scope has assigned to, or else of `everything`.
        """
        # After a jump, what counts is what the loop needs next.
        if self.skipping.value is not False:
            live = self.around if self.skipping.value is True else live | self.around
        live = frozenset() if self.returned.value is True else live
        for place in list(self.variables.values() if everything else self.trace.scope[Journal]):
            name = place.name
            own = self.variables.get(name) is place and name not in self.liveness.captured
            if own and name not in live:
                if (
                    isinstance(value := place.get(), Array)
                    and self.trace.scope.selector is not None
                ):
                    self.trace.scope[Forgotten][place] = value
                place.assign(DEAD)

    def block(self, statements: Sequence[ast.stmt]) -> None:
        raise NotImplementedError

    def arm(self, statements: Sequence[ast.stmt], last: ast.stmt) -> None:
        """Run one arm of a branch, and forget the variables that are dead after `last`."""
        self.block(statements)
        self.forget(self.liveness.after[last], everything=self.skipping.value is True)
