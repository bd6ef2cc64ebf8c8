"""Decides what each outside object and each call of JAX's means in a trace.

It serves as the tracer's `ArrayLibrary` for JAX. A call is the first of these that applies:

1. One that takes a function, such as `jax.grad` or `lax.scan`: qiln's own stands in for it.
2. One of `jax.tree_util`: it runs now, on the traced values.
3. A pure one, such as all of `jax.numpy` and optax: JAX traces it, and the jaxpr is imported.
4. Any other: Python makes it at run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from qiln import ops
from qiln.interop.jax import control_flow, operations, purity, transformations
from qiln.interop.jax.core import JaxArray, KeyArray, class_for, internals
from qiln.ir import DTYPE_NAMES, Action, tree
from qiln.trace import calls, core, values
from qiln.trace.calls import Callback
from qiln.trace.control import each_type
from qiln.trace.core import Axes, Source, current
from qiln.trace.outside import Outside
from qiln.trace.python import name_of
from qiln.trace.values import Python

lend_attribute = operations.lend_attribute

_REPLACED = {
    id(theirs): ours
    for theirs, ours in (control_flow.FUNCTIONS | transformations.FUNCTIONS).items()
}
_TREE_MODULES = ("jax._src.tree", "jax.tree_util", "jax._src.tree_util")
_ABOUT_TYPES = (jax.numpy.finfo, jax.numpy.iinfo)


def _is_tree_function(function: Any) -> bool:
    if isinstance(getattr(function, "__self__", None), jax.tree_util.PyTreeDef):
        return True
    is_listed = getattr(function, "__module__", None) in _TREE_MODULES
    return (
        is_listed
        and not function.__name__.startswith("register")
        and not isinstance(function, type)
    )


def owns(value: Any) -> bool:
    if isinstance(
        value, (*internals.array_classes(), jax.tree_util.PyTreeDef, jax.ShapeDtypeStruct)
    ):
        return True
    if purity.is_optax_object(value):
        return True
    if type(value).__module__ == "nanobind":
        return _is_tree_function(value)
    return callable(value) and not core.is_user_class(
        value if isinstance(value, type) else type(value)
    )


def _elements(is_weak: bool, array: Any) -> np.ndarray | None:
    """A step of each call. None makes the guards fail, so that another variant is tried."""
    return np.asarray(array) if array.weak_type == is_weak else None


def _words(keys: Any) -> np.ndarray | None:
    return KeyArray.data_of(keys) if internals.is_threefry(keys.dtype) else None


def _dtype_name(array: Any) -> str:
    return str(array.dtype)


def admit(source: Source, dynamic: bool | None, axes: Axes) -> Any:
    trace, outside, value = current(), current()[Outside], source.value
    if isinstance(value, jax.tree_util.PyTreeDef | jax.ShapeDtypeStruct):
        outside.step(Action.EQUALS, source, value)
        return value
    if type(value) not in internals.array_classes():
        outside.step(Action.IS, source, value)
        return value
    purity.guard_settings()
    outside.step(Action.HAS_TYPE, source, type(value))
    kind: type[JaxArray]
    if internals.is_threefry(value.dtype):
        kind, fetch = KeyArray, _words
    elif isinstance(value.dtype, np.dtype) and value.dtype in DTYPE_NAMES:
        kind, fetch = class_for(value), partial(_elements, value.weak_type)
    else:
        outside.guard(source, _dtype_name)
        return None
    array = outside.admit(outside.fetch(Action.CALL, source, fetch, source.name), dynamic, axes)
    if array.is_whole and array.storage.shared is None:
        return kind(array.storage)
    with trace.at(trace.root):
        return kind.of(array.read())


def adopt(value: Any) -> Any:
    """One of PennyLane's operators may hold an array of JAX's, which is then a constant."""
    is_array = isinstance(value, internals.array_classes()[0])
    if not is_array or value.dtype not in DTYPE_NAMES:
        return value
    return class_for(value).of(ops.constant(current(), np.asarray(value)))


def _call_on_trees(function: Any, parts: tuple[Sequence[Any], dict[str, Any]]) -> Any:
    args, kwargs = parts
    for leaf in tree.leaves(parts):
        if isinstance(leaf, values.RunTimeList):
            leaf.give_up("using it as a pytree")
    # Only the first argument and `is_leaf` are called. Any other function is a leaf.
    if (
        len(args) > 1
        and callable(args[0])
        and function.__name__.endswith(("map", "reduce", "path"))
    ):
        args = [Callback(args[0], compares=False), *args[1:]]
    if kwargs.get("is_leaf") is not None:
        is_leaf = Callback(kwargs["is_leaf"], compares=False)
        kwargs = kwargs | {"is_leaf": lambda *given: bool(is_leaf(*given))}
    return calls.adopt(function(*args, **kwargs))


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trace, parts = current(), (tuple(args), *kwargs.values())
    if isinstance(function, type) and tree.is_named_tuple(function):
        return function(*args, **kwargs)
    if isinstance(function, type) and issubclass(function, BaseException):
        return values.born(function(*args, **kwargs))
    purity.guard_settings()
    is_native = not values.holds_opaque(parts)
    if is_native and _is_tree_function(function):
        return each_type((tuple(args), kwargs), partial(_call_on_trees, function))
    if is_native and any(function is each for each in _ABOUT_TYPES):
        return values.born(function(*(getattr(each, "dtype", each) for each in args)))
    # Python cannot take a derivative's place, so there the transformation deals with objects.
    if is_native or trace.needs_native:
        if (ours := _REPLACED.get(id(function))) is not None:
            with transformations.or_else_in_jax():
                return calls.call(calls.Direct(ours), args, kwargs)
        if not purity.is_pure(function) and (again := transformations.applied_again(function)):
            return calls.call(again, args, kwargs)
    if is_native and purity.is_pure(function):
        return operations.call_function(name_of(function), function, args, kwargs)
    return trace[Python].call(function, args, kwargs)
