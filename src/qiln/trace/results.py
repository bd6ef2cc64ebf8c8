"""What a traced function leaves behind, as recipes.

They keep what an IR of values cannot say: that a result is an argument, a view of one, or another
result. Their values are the program's results, followed by objects passed on from outside.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qiln import ops
from qiln.ir import INT64, INT64_MAX, INT64_MIN, tree
from qiln.ir.guards import Action
from qiln.trace.guests import plugin_of
from qiln.trace.lists import RunTimeList
from qiln.trace.merge import describe, window_numbers
from qiln.trace.objects import Interpreted
from qiln.trace.outside import STATEFUL, Source
from qiln.trace.packing import Pack
from qiln.trace.places import UNBOUND, Choice
from qiln.trace.recipes import Apply, Pick, Recipe, Recipes, make
from qiln.trace.storage import Storage, any_of
from qiln.trace.tracers import Array, RunTime, Scalar, as_operand, dtype_of, is_number, is_weak


def _window(base: Any, numbers: list[int], rank: int, flattened: bool, read_only: bool) -> Any:
    """A view. `numbers` are its shape, then for each axis of the base a start and the steps."""
    base, shape = base.reshape(-1) if flattened else base, tuple(numbers[:rank])
    rows = np.array(numbers[rank:], INT64).reshape(base.ndim, rank + 1)
    if shape == base.shape and not read_only and (rows == np.eye(rank, rank + 1, 1)).all():
        return base
    first = base[(*(slice(start, None) for start in rows[:, 0]), ...)]
    strides = np.array(base.strides, INT64) @ rows[:, 1:]
    return as_strided(first, shape, strides.tolist(), writeable=not read_only)


def write(owner: Any, action: Action | None, key: Any, value: Any) -> None:
    """Change one member of an outside object, or with no `action` all its contents."""
    if action == Action.ATTRIBUTE:
        object.__setattr__(owner, key, value)
    elif action == Action.ITEM:
        owner[key] = value
    elif action == Action.CALL:
        key(owner, value)
    elif isinstance(owner, dict):
        owner.clear()
        owner.update(value)
    else:
        owner[:] = value


class Instance(Recipe):
    """An object that the function made. Its attributes may lead back to it."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.attributes = kind, dict[str, Any]()

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        instance = made[id(self)] = self.kind.__new__(self.kind)
        vars(instance).update(make(self.attributes, values, made))
        return instance


class Results(Recipes):
    def __init__(self) -> None:
        super().__init__()
        self.outside = self.trace.outside
        self.passed: list[int] = []
        """The steps whose objects follow the results, last first."""
        self._recipes: dict[int, tuple[Any, Any]] = {}
        self._bases: dict[Storage, Any] = {}
        self._sharing: dict[Storage, int] = {}

    def pass_in(self, source: Source) -> tree.Leaf:
        if source.step not in self.passed:
            self.passed.append(source.step)
        return tree.Leaf(-1 - self.passed.index(source.step), "object")

    def survey(self, values: Sequence[Any]) -> None:
        """Count the different arrays that show each storage."""
        leaves = list(tree.leaves(tuple(values)))
        leaves += tree.leaves([v.items for v in leaves if isinstance(v, Choice)])
        for array in {id(v): v for v in leaves if isinstance(v, Array)}.values():
            self._sharing[array.storage] = self._sharing.get(array.storage, 0) + 1

    def recipe(self, value: Any) -> Any:
        if id(value) not in self._recipes:
            self._recipes[id(value)] = value, self._recipe(value)
        return self._recipes[id(value)][1]

    def _recipe(self, value: Any) -> Any:
        if isinstance(value, RunTime):
            value = value.for_python()
        if not self.trace.options.standalone:
            if (source := self.outside.sources.get(id(value))) is not None:
                originals = (p.original for p in self.outside.parameters if p.source is source)
                return self.pass_in(next(originals, None) or source)
            if isinstance(value, Array):
                return self.array(value)
        if is_number(value) and (type(value) is not int or INT64_MIN <= value <= INT64_MAX):
            value = Scalar(as_operand(value, dtype_of(value)), is_weak(value))
        return super().recipe(value)

    def other(self, value: Any) -> Any:
        if id(value) not in self.trace.births and not isinstance(value, Interpreted | RunTime):
            return value
        plain = hasattr(value, "__dict__") and not hasattr(type(value), "__slots__")
        if not plain or plugin_of(value) or isinstance(value, (*STATEFUL, Interpreted, RunTime)):
            self.trace.refuse(
                f"{describe(value)} cannot leave a compiled function. Return arrays and "
                "numbers, in tuples, lists, dicts or objects of your own"
            )
        instance = Instance(type(value))
        self._recipes[id(value)] = value, instance
        instance.attributes.update({k: self.recipe(v) for k, v in vars(value).items()})
        return instance

    def array(self, array: Array) -> Any:
        storage = array.storage
        if isinstance(pack := getattr(storage.sealed, "__self__", None), Pack):
            pack.give_up()  # The caller must get the object's own array.
        if any(link.overlap for link in storage.links.values()):
            self.trace.needs_exact_views()
        known = self.candidates(storage) or storage in self._bases or self.parameter(storage)
        related = any(other in self._sharing for other in storage.links)
        if not (known or related or self._sharing.get(storage, 0) > 1):
            return self.leaf(array.read(), "array")
        base = self.base(storage)
        if array.is_whole and not array.read_only:
            return base
        sizes = (*array.extents, *window_numbers(array.position, len(array.extents)))
        options = len(array.extents), array.flattened, array.read_only
        return Apply(_window, base, self.sizes(sizes), *options)

    def parameter(self, storage: Storage) -> Any:
        for parameter in self.outside.parameters:
            if parameter.storage is storage:
                passed = self.pass_in(parameter.original or parameter.source)
                return Apply(np.transpose, passed) if parameter.transposed else passed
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
                        known = Apply(np.reshape, known, self.sizes(storage.type.shape))
                    recipe = Pick(flag, [recipe, known])
            self._bases[storage] = recipe
        return self._bases[storage]

    def changes(self) -> list[tuple[Source, Action | None, Any, Any]]:
        """The function's writes to outside objects, other than to the elements of arrays."""
        found: list[tuple[Source, Action | None, Any, Any]] = list(self.outside.written.values())
        for source, members in self.outside.sets:
            if members != source.value:
                self.trace.refuse(f"a change to the set {source.name} cannot be compiled")
        for copy, before in self.outside.copies:
            if isinstance(copy, RunTimeList):
                found.append((self.outside.sources[id(copy)], None, None, copy.copy()))
                continue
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
        for source, words, before in self.outside.generators:
            if words.value is not before:
                found.append((source, Action.CALL, ops.set_generator_words, words.value))
        return found
