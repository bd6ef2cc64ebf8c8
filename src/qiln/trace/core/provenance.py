"""Follows a value back to what it is computed from, and finds it while tracing if Python needs it.

A value that comes from constants alone is evaluated. One that comes from a scalar input or a size
has that input specialised, and one that comes from a loop's counter has the loop unrolled. Both of
those start the trace again. One that depends on array data cannot be known.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from qiln.ir import (
    CompileError,
    Effect,
    Evaluation,
    Node,
    Operand,
    Region,
    Renaming,
    Size,
    Var,
    is_inexact,
)
from qiln.trace.core.context import current
from qiln.trace.core.plan import Retrace
from qiln.trace.core.scopes import Scope

_SHORT = 8
_MOST_SPECIALISATIONS, _MOST_FOR_FLOATS = 256, 2
"""After so many variants, Python runs the code that needs a value instead. Floats seldom recur."""
_OUTSIDE = Effect.HOST | Effect.READS


class Provenance:
    """Where the variables come from that `Trace.definitions` has no node for."""

    def __init__(self) -> None:
        self.trace = current()
        self.inputs: dict[Var, str | None] = {}
        """The program's parameters and sizes. Those that can be specialised have a name."""
        self.loop_params: dict[Var, Scope] = {}
        self.before_loop: dict[Var, Operand] = {}
        """For each of those that carries an array, the value that it starts with."""
        self.contents: dict[Var, str] = {}
        """The array parameters, by the names under which their elements are specialised."""
        self.bookkeeping: set[Var] = set()
        """The values that only track aliases, and that the user's code has not asked for."""

    def is_older(self, size: Size, scope: Scope) -> bool:
        """Whether the size means something before the scope starts."""
        return all(leaf.key < scope.start or leaf in self.inputs for leaf in size.leaves)

    def _on_entry(self, var: Var) -> Operand | None:
        """What an array was before the loop that carries it, unless that loop is known to write."""
        scope = self.loop_params.get(var)
        if scope is None or scope.loop in self.trace.plan.writing:
            return None
        return self.before_loop.get(var)

    def _origins(self, operand: Operand) -> tuple[set[Node], set[str], set[Scope]] | None:
        """The nodes, inputs and loops that a value comes from. None if it depends on array data."""
        nodes: set[Node] = set()
        keys, loops, todo = set(), set(), [operand] if isinstance(operand, Var) else []
        # Python cannot stand in for a part of a circuit, so there an array's elements count too.
        counts_elements = (
            self.trace.fallback.circuits > 0 or self.trace.upcalls.plugin_has_control()
        )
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
            elif (node := self.trace.definitions.get(var)) is None or node.effects & _OUTSIDE:
                return None
            elif Effect.QUANTUM in node.effects:
                return None  # An outcome depends on the gates before it, which it does not use.
            elif node not in nodes:
                nodes.add(node)
                todo += node.uses
        return nodes, keys, loops

    def concrete(self, operand: Operand, error: CompileError) -> Any:
        """The operand's value now. This may specialise inputs or unroll loops, and start again."""
        if (origins := self._origins(operand)) is None:
            raise error
        (nodes, keys, loops), perturbed = origins, self.trace.derivatives.perturbed
        if is_inexact(operand) and any(not perturbed.isdisjoint(n.results) for n in nodes):
            self.trace.forbid(f"{error.args[0]}. Its derivative would otherwise be lost")
        for scope in reversed(list(self.trace.scope.chain())):
            if scope in loops:
                self.trace.unroll(scope.loop, error)
        floats = {name for var, name in self.inputs.items() if keys and is_inexact(var)}
        most = _MOST_FOR_FLOATS if keys & floats else _MOST_SPECIALISATIONS
        is_endless = self.trace.history.specialisations >= most
        is_endless |= bool(keys & floats) and self.trace.plan.static_floats >= _SHORT
        if (
            loops
            or not keys.isdisjoint(self.trace.plan.static)
            or (keys and is_endless and not self.trace.needs_native)
        ):
            raise error
        if keys:
            self.trace.plan.static |= keys
            self.trace.plan.static_floats += len(keys & floats)
            raise Retrace
        region = Region((), sorted(nodes, key=self.trace.positions.__getitem__), [operand])
        if carried := region.uses & self.loop_params.keys():
            renaming = Renaming()
            for var in carried:
                first: Operand = var
                while isinstance(first, Var) and (before := self._on_entry(first)) is not None:
                    self.loop_params[first].assumed.add(first)
                    first = before
                renaming.bind(var, first)
            region = renaming.region(region)
        with np.errstate(all="ignore"):
            return Evaluation().run(region, ())[0]

    def may_vary(self, operand: Operand) -> bool:
        """Whether an open transformation may give the value a tangent."""
        perturbed = self.trace.derivatives.perturbed
        oldest = min((var.key for var in perturbed), default=None)
        seen, todo = (
            set[Var](),
            [operand] if isinstance(operand, Var) and oldest and is_inexact(operand) else [],
        )
        while todo:
            var = todo.pop()
            loop = self.loop_params.get(var)
            if var in perturbed or (loop and oldest and loop.start > oldest):
                return True
            if var in self.trace.definitions:
                todo += self.trace.definitions[var].uses - seen
                seen |= self.trace.definitions[var].uses
        return False

    def is_cheap_to_know(self, operand: Operand) -> bool:
        """Whether unrolling a few iterations is all that it takes to know a value."""
        origins = self._origins(operand)
        return origins is not None and not origins[1] and are_short(origins[2])

    def differs_by_iteration(self, operand: Operand) -> bool:
        """Whether knowing a value would take data, or unrolling more than a few iterations."""
        origins = self._origins(operand)
        return origins is None or not are_short(origins[2])

    def is_constant(self, operand: Operand) -> bool:
        origins = self._origins(operand)
        return origins is not None and not origins[1] and not origins[2]

    def happens_once(self, birth: Scope, error: CompileError) -> None:
        """Remove all run-time control flow between a scope and here, or refuse."""
        if between := self.trace.since(birth):
            if between[-1].selector is None:
                self.trace.unroll(between[-1].loop, error)
            self.concrete(between[-1].selector, error)
            raise error


def are_short(loops: Collection[Scope]) -> bool:
    """Whether these are loops that together unroll to little code."""
    return math.prod(scope.count or math.inf for scope in loops) <= _SHORT
