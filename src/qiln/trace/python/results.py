"""The recipes for what a traced function returns, and for what it writes to outside objects.

The IR has only values, but the caller can tell that a result is an argument, a view of one, or the
same object as another result. The recipes restore that. For `return x, x[1:], y` they give the
caller's own `x`, a slice of it, and a new array. A result that may be either `x` or a new array is
picked by the flag that links their storages.

Their leaves are the program's results, followed by the outside objects that the steps pass on.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from qiln.ir import INT64, INT64_MAX, INT64_MIN, ZERO, Operand, tree
from qiln.trace import core
from qiln.trace.core import Array, Scalar, Source, Storage, any_of, as_operand, refuse_views
from qiln.trace.numbers import all_of
from qiln.trace.outside import Pack
from qiln.trace.python.escape import Handover, read_only
from qiln.trace.values import (
    AliasPlan,
    Apply,
    Choice,
    Listed,
    Objects,
    Pick,
    Recipe,
    RunTimeList,
    arrays_in,
    first_owners,
    items_of,
    make,
    number_of,
    owned,
    plugin_spec_of,
)

_SHARES_BY_LAYOUT = "this result may be a view of an array that the caller has too"


class Instance(Recipe):
    """An object that the function made. Its attributes may lead back to it."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.attributes = kind, dict[str, Any]()

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        instance = made[id(self)] = self.kind.__new__(self.kind)
        vars(instance).update(make(self.attributes, values, made))
        return instance


class Results(Handover):
    """A `Handover` after which no compiled code runs, so objects can be made without escaping."""

    makes_functions, outlasts_assignments = True, False
    is_last_use = True

    def __init__(self) -> None:
        super().__init__()
        self.listed = self.trace[Listed]
        self.passed: list[int] = []
        """The steps whose objects follow the results, last first."""
        self._bases: dict[Storage, Any] = {}
        """The recipe for each storage that is handed over whole."""
        self._views: Counter[Storage] = Counter()
        """How many different arrays among the results show each storage."""
        self._heaps: list[Storage] = []

    def pass_in(self, source: Source) -> tree.Leaf:
        """The leaf for an outside object. It counts from the end, as results may yet be added."""
        if source.step not in self.passed:
            self.passed.append(source.step)
        return tree.Leaf(-1 - self.passed.index(source.step), "object")

    def survey(self, values: Sequence[Any]) -> None:
        """Finds all arrays among the values beforehand, so that `array` knows of their aliases."""
        leaves = self._leaves(values)
        lists = (leaf for leaf in leaves if isinstance(leaf, RunTimeList))
        self._heaps += [heap.storage for each in lists for heap in each.heaps]
        self._views.update(array.storage for array in arrays_in(leaves) if not array.is_foreign)

    def _leaves(self, values: Sequence[Any]) -> list[Any]:
        """The leaves of containers, of unions, and of the objects that the function has made."""
        found, todo = dict[int, Any](), [tuple(values)]
        while todo:
            for leaf in tree.leaves(todo.pop()):
                if id(leaf) in found:
                    continue
                found[id(leaf)] = leaf
                if isinstance(leaf, Choice):
                    todo.append(leaf.items)
                elif self._is_instance(leaf):
                    todo.append(tuple(vars(leaf).values()))
        return list(found.values())

    def _is_instance(self, value: Any) -> bool:
        """Whether the function has made it, and its attributes are all that there is to it."""
        if id(value) not in self.trace[Objects].births:
            return False
        kind = type(value)
        is_users = core.is_user_class(kind) and all(map(core.is_user_class, kind.__mro__[:-1]))
        is_plain = (is_users or kind is SimpleNamespace) and not hasattr(kind, "__slots__")
        return is_plain and not plugin_spec_of(value)

    def _recipe(self, value: Any) -> Any:
        if isinstance(value, core.ForeignArray) and self.trace.options.standalone:
            value = value.plain()  # A captured program needs no other library.
        source = None if self.trace.options.standalone else self.outside.sources.get(id(value))
        if source is None and isinstance(value, core.RunTime):
            value = value.for_python()
        if source is not None:
            originals = (p.original for p in self.outside.parameters if p.source is source)
            return self.pass_in(next(originals, None) or source)
        if isinstance(value, Array) and self.trace.options.standalone:
            return self.leaf(value.read(), "array")
        if core.is_number(value) and (type(value) is not int or INT64_MIN <= value <= INT64_MAX):
            value = Scalar(as_operand(value, core.dtype_of(value)), core.is_weak(value))
        if (number := self.outside.joined.get(id(value))) is not None:
            # A join made this container, and on some paths it is one from outside.
            which = self.leaf(as_operand(number, INT64), "python")
            return Pick(which, [self.fresh(value), *map(self.pass_in, self.outside.numbered)])
        if isinstance(value, RunTimeList) or tree.children(value) is not None:
            return self.fresh(value)
        return super()._recipe(value)

    def other(self, value: Any) -> Any:
        if not self._is_instance(value):
            return super().other(value)
        instance = Instance(type(value))
        # It is registered before its attributes are, since those may lead back to it.
        self._recipes[id(value), self.copies] = value, instance
        instance.attributes.update({k: self.recipe(v) for k, v in vars(value).items()})
        return instance

    def array(self, array: Array) -> Any:
        storage = array.storage
        if storage.shared is not None:
            return super().array(array)
        if isinstance(pack := getattr(storage.sealed, "__self__", None), Pack):
            pack.give_up()  # The caller must get the object's own array.
        if storage.view is None and any(link.overlap for link in storage.links.values()):
            core.needs_exact_views()
        if storage.may_be_item:
            self.number_if_shared(storage)
        # A plain copy will do, unless the caller could tell from aliases or from its strides.
        is_known = self.candidates(storage) or storage in self._bases or self.parameter(storage)
        is_known = is_known or self.is_visible_view(storage) or number_of(storage) != ZERO
        is_known = is_known or self.needs_numpys_reshape(storage)
        is_aliased = self._views[storage] > 1 or any(s in self._views for s in storage.links)
        if not (is_known or is_aliased or core.needs_strides(array)):
            copy = self.copy_of(array)
            return Apply(read_only, copy) if array.read_only else copy
        return self.view(array, self.base(storage))

    def is_visible(self, storage: Storage, *others: Storage) -> bool:
        """Whether NumPy's array may overlap memory that the caller gets in another way too."""
        parameters = (each.storage for each in self.outside.parameters)
        seen = {*self._views, *self._bases, *parameters, *others}
        return any(link.overlap and other in seen for other, link in storage.links.items())

    def is_visible_view(self, storage: Storage) -> bool:
        return storage.may_be_view and self.is_visible(storage)

    def needs_numpys_reshape(self, storage: Storage) -> bool:
        """Whether it is a reshape whose order in memory only NumPy can tell, by making it again."""
        view = storage.view
        if view is None or view.function is not np.reshape or storage.order is not None:
            return False
        core.needs_layouts()
        return self.is_laid_out(view.source.storage)

    def number_if_shared(self, storage: Storage) -> None:
        """For a list's heap or item: retraces with alias numbers if copies may hide an alias."""
        trace, items = self.trace, sum(each.may_be_item for each in self._views)
        was_read = storage.may_be_item or self.listed.items
        is_listed_too = self.listed.permutations and bool(self._heaps) + items > 1
        if was_read and (is_listed_too or (self.listed.windows and self.is_visible(storage))):
            refuse_views(_SHARES_BY_LAYOUT)  # An item that is read from a list loses its window.
        is_shared = self.is_visible(storage, *self._heaps) or len(set(self._heaps)) < len(
            self._heaps
        )
        is_shared |= self.listed.repeats or items + bool(self._heaps) > 1
        if is_shared and not (trace.plan[AliasPlan].numbers_storages or trace.options.standalone):
            trace.plan[AliasPlan].numbers_storages = True
            raise core.Retrace

    @cached_property
    def owners(self) -> Any:
        """The recipe for `list_aliases.Owners`, which start with the arrays from outside."""
        numbers, parameters = self.listed.numbers, self.outside.parameters
        storages = [p.storage for p in parameters if p.storage and p.storage in numbers]
        pairs = [(*self.sizes((number_of(each),)), self.parameter(each)) for each in storages]
        return Apply(first_owners, pairs)

    def items(self, rows: tree.Leaf, heap: Array, order: core.Order | None) -> Any:
        if self.is_visible_view(heap.storage):
            refuse_views(_SHARES_BY_LAYOUT)
        self.number_if_shared(heap.storage)
        if not self.trace.plan[AliasPlan].numbers_storages:
            return super().items(rows, heap, order)
        # Parts of one array may overlap, so they need that array even if it is no result.
        bases = (each for each in self.listed.bases if each in heap.storage.links)
        results = [
            self.base(each)
            for each in (*self._views, *bases)
            if each in self.listed.numbers and not each.shared
        ]
        return Apply(items_of, self.owners, rows, self.leaf(heap.read(), "array"), order, *results)

    def remade_view(self, storage: Storage) -> Any:
        """Has NumPy make the view again, from its source."""
        storage.read()  # This fails if a write to the view or to its source has missed the other.
        if storage.view is None:
            refuse_views(_SHARES_BY_LAYOUT, storage)
        source, function, shapes = storage.view
        # The program's own arrays are in C order, which NumPy's need not be.
        needs_layout = function not in (np.real, np.imag) and not isinstance(storage, core.Derived)
        if needs_layout and not self.is_laid_out(source.storage):
            refuse_views(_SHARES_BY_LAYOUT, storage)
        return Apply(function, self.recipe(source), *map(self.sizes, shapes))

    def is_laid_out(self, storage: Storage) -> bool:
        """Whether its recipe gives an array with NumPy's layout."""
        if storage.view is None:
            return storage.ordered or self.parameter(storage) is not None
        return self.is_laid_out(storage.view.source.storage)

    def parameter(self, storage: Storage) -> Any:
        """The recipe for the caller's own array, or None if the storage is not a parameter's."""
        for parameter in self.outside.parameters:
            if parameter.storage is storage:
                passed = self.pass_in(parameter.original or parameter.source)
                return Apply(np.transpose, passed) if parameter.transposed else passed
        return None

    def candidates(self, storage: Storage) -> list[Storage]:
        """The arguments and earlier results that the storage may be."""
        known = {*self._bases, *(parameter.storage for parameter in self.outside.parameters)}
        return [other for other, link in storage.links.items() if link.same and other in known]

    def contents(self, storage: Storage) -> Any:
        return self.copy_of(Array(storage))

    def base(self, storage: Storage) -> Any:
        """The recipe for a whole storage, of which its arrays are then views."""
        if storage not in self._bases:
            recipe = self.parameter(storage)
            if recipe is None and (
                self.is_visible_view(storage) or self.needs_numpys_reshape(storage)
            ):
                recipe = self.remade_view(storage)
            elif recipe is None:
                # It is a new array, unless a flag says that it is one which the caller knows.
                recipe = self.contents(storage)
                for other in self.candidates(storage):
                    flag = self.leaf(any_of(self.trace, storage.links[other].same), "python")
                    known = self.base(other)
                    if len(other.type.shape) != len(storage.type.shape):
                        known = Apply(np.reshape, known, self.sizes(storage.type.shape))
                    recipe = Pick(flag, [recipe, known])
            if (number := number_of(storage)) != ZERO and self.parameter(storage) is None:
                recipe = Apply(owned, self.owners, *self.sizes((number,)), recipe)
            self._bases[storage] = recipe
        return self._bases[storage]


class Snapshot(Results):
    """The same for a `host` op that publishes writes early, in case the function fails."""

    def __init__(self, copies_arrays: bool = True) -> None:
        super().__init__()
        self.copies_arrays = copies_arrays

    def are_outside(self, values: Sequence[Any]) -> Operand:
        """The run-time condition that each array which may be from outside really is."""
        storages = (array.storage for array in arrays_in(values))
        flags = (
            [flag for other in self.candidates(storage) for flag in storage.links[other].same]
            for storage in storages
        )
        return all_of([any_of(self.trace, each) for each in flags if each])

    def contents(self, storage: Storage) -> Any:
        is_outside = any(self.parameter(other) for other in self.candidates(storage))
        return None if is_outside and not self.copies_arrays else super().contents(storage)

    def pass_in(self, source: Source) -> tree.Leaf:
        return self.leaf(self.outside.reference(source))
