"""Hands traced values to Python with their identity, so that each side sees the other's writes.

The invariant is that a mutable object lives either in the trace or in Python, from the moment that
it is made. One that the function made exists only in the trace at first:

    items = []      # a compile-time list
    fill(items)     # Python may keep it and append to it

When such an object *escapes*, the plan notes the expression that made it, and the trace starts
again. That expression then makes a real object, or a shared array, and all uses go through Python.
Numbers, tuples and whatever a callee only reads are just copied.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from qiln import ops
from qiln.ir import INT64, OBJECT, Size, Var, named, tree
from qiln.trace.calls import MUTATORS, Callback, get_attribute
from qiln.trace.control import describe
from qiln.trace.core import (
    PYTHON_DTYPES,
    Array,
    Method,
    Provenance,
    RunTime,
    Source,
    Tracer,
    is_holder,
    is_own,
    is_user_class,
)
from qiln.trace.interpreter import Function
from qiln.trace.outside import Outside
from qiln.trace.python.closures import Closures
from qiln.trace.python.thunks import thunk
from qiln.trace.values import (
    INPUTS,
    Apply,
    BoundMethod,
    Choice,
    Conflict,
    Deferred,
    Hint,
    Literal,
    Object,
    Objects,
    Python,
    Range,
    Recipe,
    RunTimeList,
    Shareable,
    birth_of,
    plugin_spec_of,
    show_byte_order,
    window_numbers,
)

_WRITTEN_LATER = (
    "Python may keep this array, and a derivative would have to pass through its memory. "
    "Give Python a copy of it"
)


def _strided_view(
    base: Any, numbers: list[int], rank: int, flattened: bool, read_only: bool
) -> Any:
    """At run time, any view. `numbers` are its shape and then its `window_numbers`."""
    base, shape = base.reshape(-1) if flattened else base, tuple(numbers[:rank])
    rows = np.array(numbers[rank:], INT64).reshape(base.ndim, rank + 1)
    if shape == base.shape and not read_only and (rows == np.eye(rank, rank + 1, 1)).all():
        return base
    first = base[(*(slice(start, None) for start in rows[:, 0]), ...)]
    strides = np.array(base.strides, INT64) @ rows[:, 1:]
    return as_strided(first, shape, strides.tolist(), writeable=not read_only)


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _inherited(method: Any) -> Any:
    """The member of a built-in base class that gave this bound method."""
    owner = method.__self__
    members: Iterator[Any] = (vars(base).get(method.__name__) for base in type(owner).__mro__)
    return next(m for m in members if hasattr(m, "__objclass__") and m.__get__(owner) == method)


@named("last")
def _last(*values: Any) -> Any:
    return values[-1]


class Handover(Closures):
    """Collects the operands of one `host` op, and the recipes that make Python's values of them.

    With `copies`, the callee only reads, and gets copies of arrays, lists and dicts. Unless
    functions are `kept`, Python calls them only before the program goes on.
    """

    makes_functions = False
    """Whether nested functions are made in this very op, and not once in an op of their own."""
    is_last_use = False
    """Whether the program has ended, and so will not see what Python does to the values."""

    def __init__(self, copies: bool = False, kept: bool = True) -> None:
        super().__init__(kept)
        self.outside, self.copies = self.trace[Outside], copies
        self.is_for_library = False
        """Whether a library gets the objects, and may change them at will."""
        self.may_write = True
        """Whether the callee might write to an array, so that a mere copy must be read-only."""
        self.is_for_logger = False
        self.has_outside_items = False
        """Whether it hands over an outside container, or something that came out of one."""
        self._recipes: dict[tuple[int, bool], tuple[Any, Any]] = {}

    def host(
        self,
        label: str,
        steps: Sequence[Any],
        results: Sequence[tuple[Any, Any]],
        clobbers: bool = False,
    ) -> list[Var]:
        """Emits the op in which Python takes these steps. Each result is a recipe and its type."""
        trace, at = self.trace, self.trace.location
        trace[Python].calls_back = True
        steps, recipes = [*self.steps, *steps], [recipe for recipe, _ in results]
        names = trace[Python].globals.get(at.file) or {}
        function = thunk(len(self.operands), steps, recipes, at, names)
        kinds = [
            kind if isinstance(kind, tuple) else (PYTHON_DTYPES.get(kind, OBJECT), 0)
            for _, kind in results
        ]
        impure = not trace.scope.is_isolated
        return ops.host(
            trace,
            label,
            function,
            self.operands,
            kinds,
            forms=self.forms,
            impure=impure,
            clobbers=clobbers,
        )

    def complete(self, recipe: Any) -> Any:
        """The recipe, preceded by the steps that it depends on."""
        return Apply(_last, *self.steps, recipe) if self.steps else recipe

    def recipe(self, value: Any) -> Any:
        """Each value gets one recipe, so Python sees the same aliases as the traced code."""
        key = id(value), self.copies
        if key not in self._recipes:
            self._recipes[key] = value, self._recipe(value)
        return self._recipes[key][1]

    def shared(self, value: Any) -> Any:
        """The recipe for something that Python's code holds on to, which is never a copy."""
        before, self.copies, self.is_for_library = (self.copies, self.is_for_library), False, False
        try:
            return self.recipe(value)
        finally:
            self.copies, self.is_for_library = before

    def _recipe(self, value: Any) -> Any:
        if isinstance(value, Conflict):
            value.raise_error()
        if isinstance(value, RunTime):
            value = value.for_python()
        if isinstance(value, Array):
            return self.array(value)
        if isinstance(value, Object) and id(value) in self.outside.sources:
            self.outside.note_read(self.outside.sources[id(value)])
        if isinstance(value, RunTimeList) and self._copy_is_wasteful(birth_of(value)):
            return self.shared(value)
        # A callee that only reads gets a copy even of an outside container, with its pending
        # writes.
        if self.copies and type(value) in (list, *tree.DICTS, RunTimeList):
            return super().recipe(value)
        if source := self.outside.sources.get(id(value)):
            return self.outside_object(source)
        if isinstance(value, Object):
            self.has_outside_items |= value.is_fetched
            return self.leaf(value.operand)
        if isinstance(value, Deferred) and not (self.copies or self.is_last_use):
            value.before_sharing()
        if isinstance(value, Tracer | Choice | Range | Deferred | Recipe | tuple | slice):
            return super().recipe(value)
        return self.other(value)

    def _copy_is_wasteful(self, birth: Any) -> bool:
        """Whether each iteration of a loop would copy it for a logger, which seldom looks."""
        trace = self.trace
        is_each_time = trace.scope.loop is not None and trace.scope in trace.since(birth)
        return self.copies and self.is_for_logger and is_each_time and not trace.needs_native

    def outside_object(self, source: Source) -> Any:
        value = source.value
        self.has_outside_items |= is_holder(type(value))
        (self.reach.give if self.is_for_library and not self.copies else self.reach.add)(value)
        if self.outside.is_pinned(source) and tree.children(value) is None:
            return value
        return self.owner(source)

    def owner(self, source: Source) -> Any:
        """The recipe for an outside object that only qiln's own code gets, to read or write it."""
        if self.outside.is_pinned(source):
            return Literal(source.value)
        return self.leaf(self.outside.reference(source))

    def other(self, value: Any) -> Any:
        """The recipe for a callable, or for an object that must keep its identity."""
        trace, owner = self.trace, getattr(value, "__self__", None)
        if isinstance(value, Shareable) and value.backing is not None:
            return self.leaf(value.backing)
        if isinstance(value, Function):
            return self.function(value)
        if isinstance(value, Callback | Hint):
            return self.recipe(value.function if isinstance(value, Callback) else value.items)
        if isinstance(value, MethodType):
            return Apply(MethodType, self.shared(value.__func__), self.shared(owner))
        if isinstance(value, BoundMethod):
            self.reach.name(value.name)
            return Apply(getattr, self.shared(value.owner), value.name)
        if isinstance(value, Method):
            return Apply(getattr, self.recipe(owner), value.parts[0].rpartition(".")[2])
        is_known = id(owner) in trace[Objects].births or id(owner) in self.outside.sources
        if isinstance(value, BuiltinMethodType | MethodWrapperType) and is_known:
            self.reach.mutates |= value.__name__ in MUTATORS
            if is_user_class(type(owner)):  # It may come from `super()`, and be overridden.
                return Apply(_inherited(value).__get__, self.shared(owner))
            return Apply(getattr, self.shared(owner), value.__name__)
        if isinstance(value, partial):
            inner, args, given = (get_attribute(value, n) for n in ("func", "args", "keywords"))
            pairs = {name: self.shared(part) for name, part in given.items()}
            return Apply(_partial, self.shared(inner), self.shared(args), pairs)
        if id(value) in trace[Objects].births or isinstance(value, RunTime):
            return self.escape(value, trace[Objects].origins.get(id(value)))
        if tree.children(value) is not None:
            return super().recipe(value)  # The interpreter made it to hold arguments.
        if is_own(value) and not callable(value) and not is_user_class(type(value)):
            return self.escape(value, None)
        self.reach.add(value)
        return value

    def function(self, function: Function) -> Any:
        """A nested function. One that Python may keep is made once, so that its identity lasts."""
        trace = self.trace
        if getattr(function.node, "type_params", ()):
            return self.escape(function, trace[Objects].origins.get(id(function)))
        real, scope = trace[Python].functions.get(function, (None, None))
        if real is not None and scope is not None and trace.scope.within(scope):
            made = self.leaf(real)
        elif self.makes_functions or not self.kept or trace.options.standalone:
            made = self.definition(function)
        else:
            made = self.leaf(trace[Python].make_function(function))
        self._recipes[id(function), self.copies] = function, made
        for name, value in function.attributes.items():
            self.steps.append(Apply(setattr, made, name, self.shared(value)))
        return made

    def escape(self, value: Any, origin: Any) -> None:
        """Plans for Python to make the value. None stands in until the trace starts again."""
        trace = self.trace
        is_shared = isinstance(origin, tuple) and origin[0] == "shared"
        reason = trace.fallback.innermost_callee() if is_shared else ""
        is_possible = origin is not None and not plugin_spec_of(value)
        if not (is_possible and trace.fallback.leave_to_python(origin, reason)):
            trace.refuse(f"Python would need {describe(value)} that only compiled code has")

    def array(self, array: Array) -> Any:
        trace, storage = self.trace, array.storage
        show_byte_order(array)
        if self.copies and not (array.extents and self._copy_is_wasteful(storage.scope)):
            return self.copy_of(array)
        if storage.shared is not None:
            return self.view(array, self.leaf(storage.shared.operand))
        cannot_share = trace.options.standalone or trace.scope.is_isolated
        if cannot_share or trace[Provenance].may_vary(array.read()):
            # Memory hides a value from its derivative, so Python gets a copy that must stay equal.
            storage.sealed = storage.sealed or partial(trace.refuse, _WRITTEN_LATER)
            copy = self.copy_of(array)
            return Apply(read_only, copy) if self.may_write else copy
        return self.escape(array, storage.origin)

    def view(self, array: Array, base: Any) -> Any:
        """The recipe for the array as a view of `base`, which is the recipe for its storage."""
        # An array from outside has one stand-in. Any other on its storage is a view of it.
        is_view = array.storage.origin == INPUTS and not array.is_merged
        is_view &= id(array) not in self.outside.sources
        if array.is_whole and not array.read_only and not is_view:
            return base
        if not array.is_merged and (key := self._subscript(array)) is not None:
            return Apply(operator.getitem, base, key)
        sizes = (*array.extents, *window_numbers(array.position, len(array.extents)))
        options = len(array.extents), array.flattened, array.read_only
        return Apply(_strided_view, base, self.sizes(sizes), *options)

    def _subscript(self, array: Array) -> tuple[Any, ...] | None:
        """The ints and slices that give the view, if any do. They are much quicker than strides."""
        rank, rows, taken = len(array.extents), list[tuple[Size, ...]](), 0
        for size in array.position:
            start, *steps = window_numbers((size,), rank)
            used = [k for k, step in enumerate(steps) if step != 0]
            # Slicing keeps the order of the axes, and here takes only constant steps forwards.
            if used and (used != [taken] or (steps[taken].constant or 0) < 1):
                return None
            if used:
                rows.append((start, start + steps[taken] * array.extents[taken], steps[taken]))
                taken += 1
            else:
                rows.append((start,))
        if taken < rank or array.flattened or array.read_only:
            return None
        parts = map(self.sizes, rows)
        return *(Apply(slice, *part) if part[1:] else part[0] for part in parts), ...

    def fresh(self, value: Any) -> Any:
        """The recipe for a new copy of a list or a dict that nothing else refers to yet."""
        return super().recipe(value)


@named("apply_partly")
def _partial(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return partial(function, *args, **keywords)
