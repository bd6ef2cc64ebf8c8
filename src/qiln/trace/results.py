"""What a traced function leaves behind, and how to rebuild that from a program's results.

A result is described by a pytree of plain objects, `Leaf`s and the classes here. They keep what an
IR of values cannot say: that a result is an argument, a view of one, or another result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qiln import ops
from qiln.ir import INT64, Operand, Shape, tree
from qiln.ir.guards import Action
from qiln.trace.context import Trace
from qiln.trace.merge import describe, window_numbers
from qiln.trace.objects import Interpreted
from qiln.trace.outside import STATEFUL, Source
from qiln.trace.places import UNBOUND
from qiln.trace.sequences import Range
from qiln.trace.storage import Storage, any_of
from qiln.trace.tracers import Array, Scalar, as_operand, dtype_of, is_number, is_weak


class Recipe:
    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        """`values` are the program's results, followed by the objects passed from outside."""
        raise NotImplementedError


def make(recipe: Any, values: Sequence[Any], made: dict[int, Any]) -> Any:
    """What occurs twice in a recipe is made once."""
    if isinstance(recipe, tree.Leaf):
        return values[recipe.position]
    if id(recipe) not in made:
        if isinstance(recipe, Recipe):
            made[id(recipe)] = recipe.make(values, made)
        elif (items := tree.children(recipe)) is None:
            return recipe
        else:
            parts = [make(part, values, made) for part in items.values()]
            made[id(recipe)] = tree.assemble(type(recipe), list(items), parts)
    return made[id(recipe)]


@dataclass(eq=False)
class Passed(Recipe):
    """An object from outside. `position` counts from the end of the values."""

    position: int

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return values[self.position]


@dataclass(eq=False)
class Either(Recipe):
    flag: tree.Leaf
    if_true: Any
    if_false: Any

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return make(self.if_true if values[self.flag.position] else self.if_false, values, made)


@dataclass(eq=False)
class Transposed(Recipe):
    base: Any

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return make(self.base, values, made).T


@dataclass(eq=False)
class Reshaped(Recipe):
    base: Any
    shape: list[tree.Leaf]

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return make(self.base, values, made).reshape(make(self.shape, values, made))


@dataclass(eq=False)
class Window(Recipe):
    """A view. `numbers` are its shape, then for each axis of the base a start and the steps."""

    base: Any
    rank: int
    numbers: list[tree.Leaf]
    flattened: bool
    read_only: bool

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        base = make(self.base, values, made)
        base = base.reshape(-1) if self.flattened else base
        numbers = [values[leaf.position] for leaf in self.numbers]
        shape = tuple(numbers[: self.rank])
        rows = np.array(numbers[self.rank :], INT64).reshape(base.ndim, self.rank + 1)
        if (
            shape == base.shape
            and not self.read_only
            and (rows == np.eye(base.ndim, self.rank + 1, 1)).all()
        ):
            return base
        first = base[(*(slice(start, None) for start in rows[:, 0]), ...)]
        strides = np.array(base.strides, INT64) @ rows[:, 1:]
        return as_strided(first, shape, strides.tolist(), writeable=not self.read_only)


@dataclass(eq=False)
class Instance(Recipe):
    """An object that the function made."""

    kind: type
    attributes: dict[str, Any]

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        instance = made[id(self)] = _blank(self.kind)
        vars(instance).update(make(self.attributes, values, made))
        return instance


@dataclass(eq=False)
class Write(Recipe):
    """A change to an outside object: to one member, or with no `action` to all its contents."""

    owner: Passed
    action: Action | None
    key: Any
    value: Any

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> None:
        owner, value = (make(part, values, made) for part in (self.owner, self.value))
        if self.action == Action.ATTRIBUTE:
            object.__setattr__(owner, self.key, value)
        elif self.action == Action.ITEM:
            owner[self.key] = value
        elif isinstance(owner, dict):
            owner.clear()
            owner.update(value)
        else:
            owner[:] = value


class Results:
    """Collects the operands that the program must yield, and the outside objects that it needs."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.outside = trace, trace.outside
        self.operands: list[Operand] = []
        self.forms: list[str] = []
        self.passed: list[int] = []
        """Steps, in reverse order of their `Passed` positions."""
        self._recipes: dict[int, tuple[Any, Any]] = {}
        self._bases: dict[Storage, Any] = {}
        self._sharing: dict[Storage, int] = {}

    def leaf(self, operand: Operand, form: str) -> tree.Leaf:
        self.operands.append(operand)
        self.forms.append(form)
        return tree.Leaf(len(self.operands) - 1, form)

    def pass_in(self, source: Source) -> Passed:
        if source.step not in self.passed:
            self.passed.append(source.step)
        return Passed(-1 - self.passed.index(source.step))

    def survey(self, values: Sequence[Any]) -> None:
        """Count the different arrays that show each storage."""
        for array in {
            id(v): v for v in tree.leaves(tuple(values)) if isinstance(v, Array)
        }.values():
            self._sharing[array.storage] = self._sharing.get(array.storage, 0) + 1

    def recipe(self, value: Any) -> Any:
        if id(value) not in self._recipes:
            self._recipes[id(value)] = value, self._recipe(value)
        return self._recipes[id(value)][1]

    def _recipe(self, value: Any) -> Any:
        trace, standalone = self.trace, self.trace.options.standalone
        source = self.outside.sources.get(id(value))
        if source is not None and not standalone:
            original = next(
                (p.original for p in self.outside.parameters if p.source is source), None
            )
            return self.pass_in(original or source)
        if isinstance(value, Array):
            return self.leaf(value.read(), "array") if standalone else self.array(value)
        if isinstance(value, Scalar) or (is_number(value) and _fits(value)):
            return self.leaf(
                as_operand(value, dtype_of(value)), "python" if is_weak(value) else "scalar"
            )
        if (items := tree.children(value)) is not None:
            return tree.assemble(type(value), list(items), [self.recipe(v) for v in items.values()])
        if isinstance(value, slice | Range):
            return (
                value.concrete()
                if isinstance(value, Range)
                else slice(
                    *(
                        v.concrete("a slice") if isinstance(v, Scalar) else v
                        for v in (value.start, value.stop, value.step)
                    )
                )
            )
        if id(value) in trace.births or isinstance(value, Interpreted):
            plain = hasattr(value, "__dict__") and not hasattr(type(value), "__slots__")
            if standalone or not plain or isinstance(value, (*STATEFUL, Interpreted)):
                trace.refuse(
                    f"{describe(value)} cannot leave a compiled function. Return arrays and "
                    "numbers, in tuples, lists, dicts or dataclasses"
                )
            instance = Instance(type(value), {})
            self._recipes[id(value)] = value, instance
            instance.attributes.update({k: self.recipe(v) for k, v in vars(value).items()})
            return instance
        return value

    def array(self, array: Array) -> Any:
        storage = array.storage
        known = self.candidates(storage) or storage in self._bases or self.parameter(storage)
        related = any(other in self._sharing for other in storage.links)
        if not (known or related or self._sharing.get(storage, 0) > 1):
            return self.leaf(array.read(), "array")
        base = self.base(storage)
        if array.is_whole and not array.read_only:
            return base
        sizes = (*array.extents, *window_numbers(array.position, len(array.extents)))
        return Window(base, len(array.extents), self.sizes(sizes), array.flattened, array.read_only)

    def sizes(self, sizes: Shape) -> list[tree.Leaf]:
        return [self.leaf(ops.size(self.trace, size), "python") for size in sizes]

    def parameter(self, storage: Storage) -> Any:
        for parameter in self.outside.parameters:
            if parameter.storage is storage:
                passed = self.pass_in(parameter.original or parameter.source)
                return Transposed(passed) if parameter.transposed else passed
        return None

    def candidates(self, storage: Storage) -> list[Storage]:
        """The arguments and earlier results that the storage may be."""
        known = {*self._bases, *(parameter.storage for parameter in self.outside.parameters)}
        return [other for other, link in storage.links.items() if link.same and other in known]

    def base(self, storage: Storage) -> Any:
        if storage not in self._bases:
            recipe = self.parameter(storage)
            if recipe is None:
                recipe = self.leaf(storage.read(), "array")
                for other in self.candidates(storage):
                    flag = self.leaf(any_of(self.trace, storage.links[other].same), "python")
                    known = self.base(other)
                    if len(other.type.shape) != len(storage.type.shape):
                        known = Reshaped(known, self.sizes(storage.type.shape))
                    recipe = Either(flag, known, recipe)
            self._bases[storage] = recipe
        return self._bases[storage]

    def changes(self) -> list[tuple[Source, Action | None, Any, Any]]:
        """The function's writes to outside objects, other than to the elements of arrays."""
        found: list[tuple[Source, Action | None, Any, Any]] = list(self.outside.written.values())
        for copy, before in self.outside.copies:
            source, now = self.outside.sources[id(copy)], tree.children(copy) or {}
            if list(now) == list(before) or tree.is_record(type(copy)):
                action = Action.ATTRIBUTE if tree.is_record(type(copy)) else Action.ITEM
                found += [
                    (source, action, k, v)
                    for k, v in now.items()
                    if v is not before.get(k, UNBOUND)
                ]
            else:
                found.append((source, None, None, type(copy)(copy)))
        return found


def _blank(kind: Any) -> Any:
    return kind.__new__(kind)


def _fits(number: Any) -> bool:
    return type(number) is not int or -(2**63) <= number < 2**63
