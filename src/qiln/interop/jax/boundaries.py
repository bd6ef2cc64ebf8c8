"""What becomes of a pytree as it enters or leaves one of JAX's transformations.

JAX flattens it and builds it again. So each side has containers of its own, whose writes the other
does not see, and each dict has its keys in sorted order. Numbers and arrays become JAX's.
"""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import jax

from qiln.api.core import assigned, packed, require_fixed_length, unpacked
from qiln.interop.jax.core import as_jax_tree
from qiln.ir import tree
from qiln.trace.calls import Direct, call
from qiln.trace.control import each_object
from qiln.trace.core import current
from qiln.trace.values import Choice, Object, Python, born

Function = Callable[..., Any]
_CONTAINERS = (dict, list, tuple, OrderedDict, defaultdict)


def _in_order(keys: Iterable[Any]) -> list[Any]:
    """JAX sorts them, so keys that have no order give its own error."""
    keys = list(keys)
    return [keys[k] for k in jax.tree.leaves({key: k for k, key in enumerate(keys)})]


def _same(leaf: Any) -> Any:
    return leaf


def rebuilt(value: Any) -> Any:
    """The pytree in new containers, with the same leaves."""
    kind = type(value)
    require_fixed_length(value)
    if kind is Choice and any(type(item) in _CONTAINERS for item in value.items):
        return each_object(value, rebuilt)
    if kind is Object and value.kind in _CONTAINERS:
        return current()[Python].operate("a pytree", jax.tree.map, [_same, value], value.kind)
    if kind is OrderedDict or kind is defaultdict:
        (made := copy.copy(value)).clear()
        keys = list(value) if kind is OrderedDict else _in_order(value)
        made.update((key, rebuilt(value[key])) for key in keys)
        return born(made)
    if tree.registration(kind):
        return unpacked(rebuilt(packed(value)))
    # To JAX, a dataclass that is not registered is a leaf.
    if (items := tree.children(value)) is None or tree.is_record(kind):
        return value
    keys = _in_order(items) if kind is dict and len(items) > 1 else list(items)
    made = tree.assemble(kind, keys, [rebuilt(items[key]) for key in keys])
    return made if isinstance(made, tuple) else born(made)


def entering(value: Any) -> Any:
    """A value of the user's, as one of qiln's transformations should get it."""
    return as_jax_tree(rebuilt(packed(value)))


def leaving(value: Any) -> Any:
    """The inverse of `entering`."""
    return unpacked(as_jax_tree(rebuilt(value)))


class Staging:
    is_open = False
    """Whether plain JAX would have tracers for arrays here, and so could not see their values."""


def call_staged(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with assigned(current()[Staging], is_open=True):
        return call(function, args, kwargs)


def named_like(function: Any, run: Function) -> Any:
    """`run` as a function that qiln calls as it is, and that messages take for the user's."""
    return functools.update_wrapper(Direct(run), function, updated=())


def wrapped(function: Any) -> Any:
    """A function of the user's, as one of qiln's transformations should call it."""
    if not callable(function):
        return function
    return named_like(
        function, lambda *args, **kwargs: entering(call_staged(function, *leaving((args, kwargs))))
    )
