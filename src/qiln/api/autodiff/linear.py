"""The derivative of a recorded call as a linear map, and the trees that go in and out of it.

A `LinearMap` is a region from the tangents of the inputs to those of the outputs. The values of the
call that it uses are its *residuals*. `linearize`, `vjp` and `linear_transpose` return it as a
`LinearFunction`, which holds the residuals and can be called later.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NoReturn

from qiln import analysis, ir, ops, transforms
from qiln.api import core
from qiln.api.autodiff.recorded_call import Recording
from qiln.api.autodiff.symbolic_zeros import note_used_results
from qiln.api.core import at, is_leaf, is_value, matched, operand_of, unified
from qiln.api.jit import transformed
from qiln.ir import Builder, Cloning, Node, Operand, Region, Type, Var, is_inexact, tree
from qiln.trace.calls import Interpreted
from qiln.trace.control import describe
from qiln.trace.core import ForeignArray, active, current

_SAME_NAMES = Cloning()
"""Renames nothing. Only in a later call of a linear function do sizes have other names."""


class Slot:
    """Stands for a number or an array in a tree, and remembers its type."""

    def __init__(self, value: Any) -> None:
        self.type, self.is_array = core.type_of(value), core.is_array(value)
        self.is_inexact = self.type.dtype.kind in "fc"
        self.foreign = type(value) if isinstance(value, ForeignArray) else None
        self.is_undefined = False
        """Whether it is an integer for which a derivative of zero would be wrong."""


def slots(structure: Any) -> Any:
    return tree.map_leaves(lambda leaf: Slot(leaf) if is_value(leaf) else None, structure)


def inexact_types(structure: Any) -> list[Type]:
    return [slot.type for slot in tree.leaves(slots(structure)) if slot and slot.is_inexact]


def inexact_operands(output: Any) -> list[Operand]:
    return list(filter(is_inexact, map(operand_of, core.values_in(output, "the result"))))


def tangents_for(
    template: Any, given: Any, what: str, cloning: Cloning = _SAME_NAMES, exact: bool = False
) -> list[Operand]:
    """Check a tree of tangents against a tree of slots, and give those of the inexact slots."""
    found = []
    for path, slot, value in matched(template, unified(given)):
        if not is_leaf(slot) or not is_leaf(value):
            raise TypeError(
                f"the {what} must have the tree structure of the primal, but{at(path)} it has "
                f"{describe(value)} for {'a leaf' if is_leaf(slot) else describe(slot)}"
            )
        if slot and slot.is_inexact:
            type = slot.type.substitute(cloning.sizes)
            found.append(core.conformed(value, type, f"the {what}{at(path)}", exact))
    return found


def require_fixed_integers(template: Any, tangents: Any) -> None:
    """An integer has no derivative, so a tangent other than zero would be dropped."""
    for path, slot, value in matched(template, unified(tangents)):
        if slot and not slot.is_inexact and is_value(value):
            text = (
                f"the tangent{at(path)} must be zero or None, since its primal has the dtype "
                f"{slot.type.dtype}. To differentiate by it, use floats, such as 1.0 for 1"
            )
            is_zero = ops.Term(current(), operand_of(value)).equal(0)
            failure = ir.Failure(TypeError, core.escaped(text))
            is_zero.reduce("bitwise_and", *range(len(is_zero.shape))).require(failure)


def filled(template: Any, operands: Iterable[ops.Tangent], cloning: Cloning = _SAME_NAMES) -> Any:
    """The tree with these operands in its inexact slots, and zeros in the others."""
    rest = iter(operands)

    def fill(slot: Slot | None) -> Any:
        if slot is None:
            return None
        type, operand = slot.type.substitute(cloning.sizes), next(rest) if slot.is_inexact else None
        if slot.is_undefined:
            operand = ops.full(current(), ir.Const(math.nan, ir.FLOAT64), type.shape)
        value = core.fresh(operand or ops.zeros(current(), *type), slot.is_array)
        return slot.foreign.of(operand_of(value)) if slot.foreign else value

    return core.map_leaves(fill, template)


def refuse_custom_vjp(nodes: Sequence[Node]) -> None:
    if any(isinstance(node.op, ops.CustomLinear) for node in ir.walk(nodes)):
        raise TypeError(ops.NO_FORWARD_MODE)


def _spliced(
    given: Sequence[Operand], derivative: Callable[[Builder, Sequence[Operand]], Sequence[Operand]]
) -> list[Operand | None]:
    """Add the derivative's nodes for these tangents or cotangents to the trace."""
    builder = core.scratch_builder()
    results = transforms.keeping_structural_zeros(builder, given, derivative)
    core.splice(builder.block.nodes)
    return results


class LinearMap:
    """The derivative of a recorded call. Making it rewrites the call to save its residuals."""

    def __init__(self, recording: Recording, output: Any) -> None:
        outputs = inexact_operands(output)
        nodes, builder, seeds = recording.nodes, Builder(), recording.seeds
        note_used_results(nodes, seeds, outputs)
        params = [Var(var.type, "tangent") for var in seeds]
        tangents = transforms.jvp(builder, nodes, dict(zip(seeds, params, strict=True)), outputs)
        results = [t or ops.zeros(builder, *o.type) for t, o in zip(tangents, outputs, strict=True)]
        primals = Region((), nodes, ()).defines
        # What does not depend on a tangent goes back into the trace. The rest is the linear map.
        known, self.region = transforms.split(builder.block.nodes, params, results, primals)
        recording.replace(known)
        self.inputs, self.output = slots(recording.inputs), slots(output)
        shapes = [slot.type.shape for slot in tree.leaves((self.inputs, self.output)) if slot]
        shapes += [var.shape for var in self.region.uses]
        # The sizes in these types are residuals too, since a later call must know them.
        needed = self.region.uses.union(*map(ir.variables_in, shapes))
        # Scalars come first, since the types of the arrays may mention them as sizes.
        self.residuals = sorted(needed, key=lambda var: (bool(var.shape), var.key))

    def mark_integers(self, recording: Recording, output: Any) -> None:
        """Integer inputs that only count or index get a cotangent of zero, and others get NaN."""
        outputs = list(map(operand_of, core.value_leaves(output)))
        used = analysis.computed_with(recording.nodes, recording.variables, outputs)
        places = filter(None, tree.leaves(self.inputs))
        for slot, var in zip(places, recording.variables, strict=True):
            slot.is_undefined = var in used

    def forward(self, cloning: Cloning, tangents: tuple[Any, ...]) -> Any:
        refuse_custom_vjp(self.region.nodes)
        given = tangents_for(self.inputs, tangents, "tangent", cloning)
        require_fixed_integers(self.inputs, tangents)

        def push_forward(builder: Builder, seeds: Sequence[Operand]) -> Sequence[Operand]:
            cloning.bind_all(self.region.params, seeds)
            return cloning.inline(builder, self.region)

        return filled(self.output, _spliced(given, push_forward), cloning)

    def backward(self, cloning: Cloning, cotangent: Any) -> Any:
        given = tangents_for(self.output, cotangent, "cotangent", cloning)
        region = cloning.region(self.region)
        found = _spliced(given, lambda builder, seeds: transforms.transpose(builder, region, seeds))
        return filled(self.inputs, found, cloning)

    def function(self, transposed: bool) -> LinearFunction:
        """The map as a function, which fixes the direction in which `apply` runs it."""
        self.transposed = transposed
        # The map is part of the class, so that the tree's only leaves are the residuals.
        kind: type[LinearFunction] = type("LinearFunction", (LinearFunction,), {"_map": self})
        return kind(tuple(map(core.fresh, self.residuals)))

    @cached_property
    def compiled(self) -> Any:
        def linear_function(residuals: Any, *args: Any) -> Any:
            """Names the compiled function and its arguments."""

        return transformed(lambda _, __, args, ___: self.apply(*args), linear_function)

    def apply(self, residuals: Sequence[Any], *args: Any) -> Any:
        cloning = Cloning()
        for var, value in zip(self.residuals, residuals, strict=True):
            type = var.type.substitute(cloning.sizes)
            what = "a residual of this linear function"
            cloning.bind(var, core.conformed(value, type, what, exact=True))
        if not self.transposed:
            return self.forward(cloning, args)
        if len(args) != 1:
            raise TypeError(
                f"a transposed function takes one cotangent, not {len(args)}. If the original "
                "returns a tuple, pass a tuple"
            )
        return self.backward(cloning, args[0])


@dataclass(frozen=True, eq=False)
class LinearFunction(Interpreted):
    """A pytree of its residuals, so it can enter and leave compiled functions."""

    _residuals: tuple[Any, ...]

    if TYPE_CHECKING:

        @property
        def _map(self) -> LinearMap: ...

    def __call__(self, *args: Any) -> Any:
        apply = self._map.compiled if active.get() is None else self._map.apply
        return apply(self._residuals, *args)

    def __reduce__(self) -> NoReturn:
        raise PicklingError("a linear function cannot be pickled. Pickle a function that calls vjp")

    def __copy__(self) -> LinearFunction:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> LinearFunction:
        return type(self)(copy.deepcopy(self._residuals, memo))

    def __repr__(self) -> str:
        return f"<linear function with {len(self._residuals)} residuals>"
