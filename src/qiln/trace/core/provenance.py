"""Follows a value back to what it is computed from, and finds it while tracing if Python needs it.

A value that comes from constants alone is evaluated. One that comes from a scalar input or a size
has that input specialised, and one that comes from a loop's counter has the loop unrolled. Both of
those start the trace again. One that depends on array data cannot be known.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple, NoReturn

import numpy as np

from qiln import ir
from qiln.ir import CompileError, Effect, Node, Operand, Var, is_inexact
from qiln.trace.core.context import current
from qiln.trace.core.plan import Retrace
from qiln.trace.core.scopes import Scope

_SHORT = 8
"""Loops with at most this many iterations in all are cheap to unroll."""
_MOST_SPECIALISATIONS, _MOST_FOR_FLOATS = 256, 2
"""After so many variants, Python runs the code that needs a value instead. Floats seldom recur."""
_UNKNOWABLE = Effect.HOST | Effect.READS | Effect.QUANTUM
"""These depend on more than their operands, as an outcome does on the gates before it."""


class _Origins(NamedTuple):
    nodes: set[Node]
    inputs: set[str]
    loops: set[Scope]


class Provenance:
    """Where the variables come from that `Trace.definitions` has no node for."""

    def __init__(self) -> None:
        self.trace = current()
        self.inputs: dict[Var, str | None] = {}
        """The program's parameters and sizes. Those that can be specialised have a name."""
        self.loop_params: dict[Var, Scope] = {}
        self.before_loop: dict[Var, Operand] = {}
        """For each loop parameter that carries an array, the value that it starts with."""
        self.contents: dict[Var, str] = {}
        """The array parameters, by the names under which their elements are specialised."""
        self.bookkeeping: set[Var] = set()
        """The values that only track aliases, and that the user's code has not asked for."""

    def is_older(self, size: ir.Size, scope: Scope) -> bool:
        """Whether all that the size depends on is defined before the scope starts."""
        return all(leaf.key < scope.start or leaf in self.inputs for leaf in size.leaves)

    def _on_entry(self, var: Var) -> Operand | None:
        """What an array was before the loop that carries it, unless that loop is known to write."""
        scope = self.loop_params.get(var)
        if scope is None or scope.loop in self.trace.plan.writing:
            return None
        return self.before_loop.get(var)

    def _origins(self, operand: Operand) -> _Origins | None:
        """The nodes, inputs and loops that a value comes from. None if it depends on array data."""
        nodes: set[Node] = set()
        keys, loops, todo = set(), set(), [operand] if isinstance(operand, Var) else []
        # Python cannot stand in for a part of a circuit, so there an array's elements count too.
        counts_elements = self.trace.fallback.circuits or self.trace.upcalls.plugin_has_control()
        while todo:
            var = todo.pop()
            if counts_elements and (before := self._on_entry(var)) is not None:
                todo += [before] if isinstance(before, Var) else []
            elif var in self.loop_params:
                loops.add(self.loop_params[var])
            elif (key := self.inputs.get(var)) is not None:
                keys.add(key)
            elif counts_elements and var in self.contents:
                keys.add(self.contents[var])
            elif (node := self.trace.definitions.get(var)) is None or node.effects & _UNKNOWABLE:
                return None
            elif node not in nodes:
                nodes.add(node)
                todo += node.uses
        return _Origins(nodes, keys, loops)

    def concrete(self, operand: Operand, error: CompileError) -> Any:
        """The operand's value now. This may specialise inputs or unroll loops, and start again."""
        if (origins := self._origins(operand)) is None:
            raise error
        trace, (nodes, keys, loops) = self.trace, origins
        perturbed = trace.derivatives.perturbed
        if is_inexact(operand) and any(not perturbed.isdisjoint(n.results) for n in nodes):
            trace.forbid(f"{error.args[0]}. Its derivative would otherwise be lost")
        # The outermost loop goes first, since unrolling it may settle the bounds of the others.
        for scope in reversed(list(trace.scope.chain())):
            if scope in loops:
                trace.unroll(scope.loop, error)
        if loops or not keys.isdisjoint(trace.plan.static):
            raise error  # The loop has ended, or specialising has been tried in vain.
        if keys:
            self._specialise(keys, error)
        return self._evaluate(operand, nodes)

    def _specialise(self, keys: set[str], error: CompileError) -> NoReturn:
        """Start again with these inputs as constants, unless that would compile without end."""
        trace = self.trace
        floats = keys & {name for var, name in self.inputs.items() if is_inexact(var)}
        most = _MOST_FOR_FLOATS if floats else _MOST_SPECIALISATIONS
        has_many_floats = bool(floats) and trace.plan.static_floats >= _SHORT
        if (trace.history.specialisations >= most or has_many_floats) and not trace.needs_native:
            raise error
        trace.plan.static |= keys
        trace.plan.static_floats += len(floats)
        raise Retrace

    def _evaluate(self, operand: Operand, nodes: set[Node]) -> Any:
        region = ir.Region((), sorted(nodes, key=self.trace.positions.__getitem__), [operand])
        # A carried array is read as it was before its loops. Each loop checks later that it did not
        # write to the array.
        if carried := region.uses & self.loop_params.keys():
            renaming = ir.Renaming()
            for var in carried:
                first: Operand = var
                while isinstance(first, Var) and (before := self._on_entry(first)) is not None:
                    self.loop_params[first].assumed.add(first)
                    first = before
                renaming.bind(var, first)
            region = renaming.region(region)
        with np.errstate(all="ignore"):
            return ir.Evaluation().run(region, ())[0]

    def may_vary(self, operand: Operand) -> bool:
        """Whether an open transformation may give the value a tangent."""
        perturbed = self.trace.derivatives.perturbed
        if not perturbed or not isinstance(operand, Var) or not is_inexact(operand):
            return False
        oldest, seen, todo = min(var.key for var in perturbed), set[Var](), [operand]
        while todo:
            var = todo.pop()
            loop = self.loop_params.get(var)
            # A loop that began inside the derivative may carry a perturbed value round.
            if var in perturbed or (loop and loop.start > oldest):
                return True
            if node := self.trace.definitions.get(var):
                todo += node.uses - seen
                seen |= node.uses
        return False

    def is_cheap_to_know(self, operand: Operand) -> bool:
        """Whether unrolling a few iterations is all that it takes to know a value."""
        origins = self._origins(operand)
        return origins is not None and not origins.inputs and are_short(origins.loops)

    def differs_by_iteration(self, operand: Operand) -> bool:
        """Whether knowing a value would take data, or unrolling more than a few iterations."""
        origins = self._origins(operand)
        return origins is None or not are_short(origins.loops)

    def is_constant(self, operand: Operand) -> bool:
        origins = self._origins(operand)
        return origins is not None and not origins.inputs and not origins.loops

    def happens_once(self, birth: Scope, error: CompileError) -> None:
        """Remove all run-time control flow between a scope and here, or raise the error."""
        if between := self.trace.since(birth):
            outermost = between[-1]  # The next attempt comes back for the others.
            if outermost.selector is None:
                self.trace.unroll(outermost.loop, error)
            self.concrete(outermost.selector, error)
            raise error


def are_short(loops: Collection[Scope]) -> bool:
    """Whether these loops together unroll to little code."""
    return math.prod(scope.count or math.inf for scope in loops) <= _SHORT
