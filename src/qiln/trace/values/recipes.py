"""Recipes, which say how Python builds its own objects from a program's values.

A recipe is a pytree whose leaves are plain objects, `Leaf`s that stand for the program's values,
and `Recipe`s. For `return {"n": n, "r": range(k)}` it is:

    {"n": Leaf(0), "r": Apply(range, 0, Leaf(1), 1)}

They serve for a function's results, and for all that the program hands to Python as it runs.
`Recipes` here hands over copies. `python/escape.py` and `python/results.py` extend it to keep the
identity of objects.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from qiln import ops
from qiln.ir import ZERO, CompileError, DType, Operand, Shape, Var, named, tree
from qiln.trace.core import (
    Array,
    Order,
    Provenance,
    RunTime,
    Steps,
    Tracer,
    current,
    in_coded_order,
    in_memory,
    known_order,
)
from qiln.trace.values.byte_order import show_byte_order
from qiln.trace.values.item_types import items_from
from qiln.trace.values.iterables import Range
from qiln.trace.values.journal import DEAD, Objects, born
from qiln.trace.values.list_aliases import unpacked
from qiln.trace.values.lists import RunTimeList
from qiln.trace.values.unions import Choice


class Recipe:
    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        raise NotImplementedError


def make(recipe: Any, values: Sequence[Any], made: dict[int, Any]) -> Any:
    """Follows a recipe. `made` caches by `id`, so that a part which occurs twice is made once."""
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


class Literal(Recipe):
    """This very object, even if it is a container."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return self.value


@named("apply")
class Apply(Recipe):
    """Calls a fixed function on arguments that are recipes."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return self.function(*(make(arg, values, made) for arg in self.args))

    def spelling(self) -> tuple[Any, ...]:
        return self.function, *self.args


@named("pick")
class Pick(Recipe):
    """Only the option that is picked is made. A boolean picks the second of two if true."""

    def __init__(self, index: tree.Leaf, options: Sequence[Any]) -> None:
        self.index, self.options = index, options

    def make(self, values: Sequence[Any], made: dict[int, Any]) -> Any:
        return make(self.options[values[self.index.position]], values, made)

    def spelling(self) -> tuple[Any, ...]:
        return self.index, self.options


@named("gather_list")
def _list(kind: Any, item_type: Any, *tables: Any) -> Any:
    """At run time, a list or a deque from what `Recipes.items` gives for each field."""
    columns = []
    for field, table in zip(tree.leaves(item_type), tables, strict=False):
        if field.shape is None:
            columns.append(table.tolist() if field.weak else list(table))
        elif isinstance(table, list):
            columns.append(table)  # `list_aliases.items_of` has made the arrays.
        else:
            rows, heap = table
            places = rows[:, : 1 + len(field.shape)].tolist()
            columns.append([unpacked(heap, start, shape, field.order) for start, *shape in places])
        if field.foreign:
            columns[-1] = list(map(field.foreign.export, columns[-1]))
    return kind(items_from(item_type, iter(columns)) if columns else ())


@named("with_axes")
def _with_axes(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return array.transpose(axes)


class Recipes:
    """Writes recipes, and collects the operands that they need."""

    def __init__(self) -> None:
        self.trace = current()
        self.operands: list[Operand] = []
        self.forms: list[str] = []

    def leaf(self, operand: Operand, form: str = "object") -> tree.Leaf:
        self.operands.append(operand)
        self.forms.append(form)
        return tree.Leaf(len(self.operands) - 1, form)

    def sizes(self, sizes: Shape) -> list[tree.Leaf]:
        return [self.leaf(ops.size(self.trace, size), "python") for size in sizes]

    def copy_of(self, array: Array) -> Any:
        """A copy with the array's order in memory. A captured program promises no order."""
        show_byte_order(array)
        order = None if self.trace.options.standalone else known_order(array)
        if order is None and array.is_whole and array.storage.order_code != ZERO:
            code = self.sizes((array.storage.order_code,))
            return Apply(in_coded_order, self.leaf(array.read(), "array"), *code)
        if order is None or order == tuple(sorted(order)):
            return self.leaf(array.read(), "array")
        # The program's arrays are in C order, so Python gets a transpose and turns it back.
        dense = self.leaf(in_memory(array, order), "array")
        return Apply(_with_axes, dense, tuple(map(order.index, sorted(order))))

    def recipe(self, value: Any) -> Any:
        if isinstance(value, RunTime):
            # A union of numbers becomes a `Choice`, so that Python gets the type of its current
            # member.
            value = value.for_python()
        if isinstance(value, Array):
            return self.copy_of(value)
        if isinstance(value, Tracer):
            return self.leaf(value.read(), "python" if value.weak else "scalar")
        if (items := tree.children(value)) is not None:
            return tree.assemble(type(value), list(items), list(map(self.recipe, items.values())))
        if isinstance(value, Recipe):
            return value
        if isinstance(value, slice | Range):
            parts = map(self.recipe, (value.start, value.stop, value.step))
            return Apply(slice if isinstance(value, slice) else range, *parts)
        if isinstance(value, Choice):
            options = [None if item is DEAD else self.recipe(item) for item in value.items]
            return Pick(self.sizes((value.index,))[0], options)
        if isinstance(value, Deferred):
            call = value.call
            return Apply(call.run, *map(self.leaf, call.operands, call.forms))
        if isinstance(value, RunTimeList):
            for heap in value.heaps:
                show_byte_order(heap)
            tables: list[Any] = []
            for k, field in enumerate(value.fields):
                table = self.leaf(value.table(k).read(), "array")
                if field.shape is not None:
                    table = self.items(table, value.heap(k), field.order)
                tables.append(table)
            return Apply(partial(_list, value.python_type, value.item_type), *tables)
        return self.other(value)

    def items(self, rows: tree.Leaf, heap: Array, order: Order | None) -> Any:
        """The arrays of one field of a run-time list."""
        return rows, self.leaf(heap.read(), "array")

    def other(self, value: Any) -> Any:
        """Any other object is its own recipe, unless it may be changed or replaced."""
        trace = self.trace
        is_outside = any(source.value is value for source in trace[Steps].by_type)
        if is_outside or id(value) in trace[Objects].births:
            trace.refuse(f"a {type(value).__name__} may change before Python reads it")
        return value


@named("call")
class Invocation:
    """Calls a function on arguments that a recipe makes, and passes its result to `collect`."""

    has_own_leaves = True

    def __init__(self, function: Any, arguments: Any, forms: Any, collect: Any = None) -> None:
        self.function, self.arguments = function, arguments
        self.forms, self.collect = forms, collect

    def __call__(self, *values: Any) -> Any:
        args, kwargs = make(self.arguments, list(map(in_form, values, self.forms)), {})
        result = self.function(*args, **kwargs)
        return self.collect(result) if self.collect else result

    def spelling(self) -> tuple[Any, ...]:
        return self.function, self.arguments, self.forms, self.collect


@named("nothing")
def nothing(result: Any) -> Sequence[Any]:
    return ()


@named("single")
def single(result: Any) -> Sequence[Any]:
    return [result]


class Call:
    """A call that Python makes at run time, on the values that the arguments have now."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        recipes = Recipes()
        self.run = Invocation(function, recipes.recipe((tuple(args), kwargs)), recipes.forms)
        self.operands, self.forms = recipes.operands, recipes.forms

    def emit(
        self,
        label: str,
        collect: Callable[[Any], Sequence[Any]] = nothing,
        kinds: Sequence[tuple[DType, int]] = (),
    ) -> list[Var]:
        """`collect` turns the call's result into values of these dtypes and ranks."""
        function = Invocation(self.run.function, self.run.arguments, self.forms, collect)
        return ops.host(current(), label, function, self.operands, kinds)


def in_form(value: Any, form: str) -> Any:
    """A program's value as Python holds it: an array, a NumPy scalar, a number or an object."""
    if form == "object":
        return value
    value = np.asarray(value)
    return value if form == "array" else value[()] if form == "scalar" else value.item()


class Deferred(RunTime):
    """An object that Python makes from run-time values, when it is returned or printed."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.call = Call(function, args, kwargs)
        born(self)

    def before_sharing(self) -> None:
        """Python is about to get the object, and may change it. Each use would make a new one."""

    def on(self, operands: list[Operand]) -> Deferred:
        """The same call on other operands."""
        other = object.__new__(type(self))
        other.call = copy(self.call)
        other.call.operands = operands
        born(other)
        return other


class Text(Deferred):
    """A string with run-time values in it. It is made now only if Python itself needs it."""

    python_type = str

    def __str__(self) -> str:
        trace = current()
        message = "this text is known only at run time. Print, raise or return it"
        error = CompileError(message, trace.location, needs_value=True)
        values = (trace[Provenance].concrete(operand, error) for operand in self.call.operands)
        return str(self.call.run(*values))

    def __eq__(self, other: object) -> bool:
        """Python's containers compare and hash their items themselves."""
        return str(self) == str(other) if isinstance(other, str | Text) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(str(self), name)


def spelled(value: Any) -> Any:
    """The value, with a `Text` turned into a real string while tracing."""
    return str(value) if isinstance(value, Text) else value
