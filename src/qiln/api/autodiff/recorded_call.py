"""Traces the call that a derivative is taken of, and finds the nodes that it adds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qiln.api import core
from qiln.ir import Region, is_inexact, tree
from qiln.trace.calls import adopt, call
from qiln.trace.core import Array, current
from qiln.trace.values import Object, Python, conversions


def _zero(_: Any) -> float:
    return 0.0


def _spread(value: Any, derivative: Any) -> Any:
    """Repeat the derivative of one number for each element of a Python object."""

    def repeated(leaf: Any) -> Any:
        shape = np.shape(leaf)
        return tree.map_leaves(lambda d: np.full((*shape, *np.shape(d)), d)[()], derivative)

    return tree.map_leaves(repeated, value)


class Recording(core.Span):
    """A traced call whose arguments at `positions` are differentiated.

    Each of their values gets a new variable, in `variables`, and the function gets stand-ins for
    those. So a use of the same value through a closure is not differentiated.

    A Python object in the result is converted to a real number. With `any_shape`, it is replaced by
    a zero that depends on it instead. Its derivative is then zero or an error, whatever its shape.
    """

    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        any_shape: bool = False,
    ) -> None:
        self._objects: dict[int, Object] = {}
        """The Python objects in the result, by the `id` of the zero that replaces each."""

        def number(leaf: Any) -> Any:
            if not isinstance(leaf, Object):
                return leaf
            if not any_shape:
                return conversions.real(leaf)
            zero = trace[Python].operate("a result", _zero, [leaf], float, copies=True)
            self._objects[id(zero)] = leaf
            return zero

        trace, self.inputs = current(), tuple(args[k] for k in positions)
        leaves = core.value_leaves(self.inputs)
        self.variables = list(map(core.marked, leaves))
        self.seeds = list(filter(is_inexact, self.variables))
        """The variables that have tangents."""
        own = list(map(core.stand_in, leaves, self.variables))
        # Each array argument, its contents now, its stand-in and the stand-in's variable.
        self._arrays = [
            (leaf, leaf.storage.read(), copy, var)
            for leaf, copy, var in zip(leaves, own, self.variables, strict=True)
            if isinstance(leaf, Array)
        ]
        given = core.with_items(args, positions, core.with_values(self.inputs, own))
        super().__init__()  # The span starts after the new variables have been defined.
        state = trace.derivatives
        order, perturbed = state.order + 1, state.perturbed.union(self.variables)
        with core.assigned(state, order=order, count=state.count + 1, perturbed=perturbed):
            self.result = core.as_arrays(core.unified(call(function, given, kwargs)))
            if any(isinstance(leaf, Object) for leaf in tree.leaves(self.result)):
                self.result = core.map_leaves(number, self.result)

    def with_objects(self, part: Any) -> Any:
        """A part of the result, with its Python objects put back."""
        if not self._objects:
            return part
        return core.map_leaves(lambda leaf: self._objects.get(id(leaf), leaf), part)

    def spread(self, output: Any, derivative: Any) -> Any:
        """Give the derivative of each Python object in `output` that object's shape."""
        if not self._objects:
            return derivative
        if (items := tree.children(output)) is not None:
            parts = map(self.spread, items.values(), (tree.children(derivative) or {}).values())
            return adopt(tree.assemble(type(output), list(items), list(parts)))
        if id(output) not in self._objects:
            return derivative
        values = [self._objects[id(output)], derivative]
        return current()[Python].operate("a result", _spread, values, copies=True)

    def write_back(self) -> None:
        """Copy what the function wrote to the stand-ins into the arguments themselves."""
        trace, used = current(), Region((), self.nodes, ()).uses
        storages = [leaf.storage for leaf, *_ in self._arrays]
        written = []
        for leaf, before, copy, var in self._arrays:
            # With a write to either, the stand-in and the original would no longer be aliases.
            changed = copy.storage.read() is not var
            shared = before in used or storages.count(leaf.storage) > 1
            is_moved = leaf.storage.shared is None and leaf.storage.read() is not before
            if (changed and shared) or is_moved:
                trace.refuse(
                    "an array that is differentiated is also reached by another name, and the "
                    "function writes to it. Pass a copy"
                )
            if changed:
                written.append((leaf, copy))
        for leaf, copy in written:
            (leaf.replace_contents if leaf.is_whole else leaf.write)(copy.read())
