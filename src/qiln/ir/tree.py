"""Pytrees: the nesting of a program's arguments and results.

A container is a tuple, list, dict, frozendict, named tuple or dataclass instance, or an instance of
a class of the user's that is registered with JAX. Everything else is a leaf.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

DICTS: tuple[Any, ...] = (dict, *filter(None, [getattr(builtins, "frozendict", None)]))
"""Python 3.15 has two."""
_REGISTER_THEIR_OWN = ("builtins", "collections", "functools", "jax", "optax", "pennylane", "qiln")


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def registration(kind: type) -> Any:
    """How JAX flattens the user's class, as `to_iter` and `from_iter`. None if it does not."""
    module = sys.modules.get("jax._src.tree_util")
    if (entry := module and getattr(module, "_registry", {}).get(kind)) is None:
        return None
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__[:-1]}
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__dataclass_fields__")
    return entry if has_attributes and packages.isdisjoint(_REGISTER_THEIR_OWN) else None


def is_record(kind: type) -> bool:
    """Whether its attributes are its children."""
    return hasattr(kind, "__dataclass_fields__") or registration(kind) is not None


def children(value: Any) -> dict[Any, Any] | None:
    """A container's children by index, key or field name. None for a leaf."""
    kind = type(value)
    if kind is tuple or kind is list or is_named_tuple(kind):
        return dict(enumerate(value))
    if kind in DICTS:
        return dict(value)
    if is_record(kind):
        # Fields come in their declared order, and then any other attributes of the instance.
        names = [*getattr(kind, "__dataclass_fields__", ()), *getattr(value, "__dict__", ())]
        held = getattr(value, "__dict__", None) or getattr(kind, "__slots__", ())
        return {name: getattr(value, name) for name in names if name in held}
    return None


def assemble(kind: type, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    """The inverse of `children`. No constructor of the user's runs."""
    if kind in DICTS:
        return kind(zip(keys, values, strict=True))
    if kind is list:
        return list(values)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    record: Any = object.__new__(kind)
    for name, value in zip(keys, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def path_step(kind: type, key: Any) -> str:
    """How Python spells the step from a container to one child."""
    if is_named_tuple(kind):
        return f".{kind._fields[key]}"  # type: ignore[attr-defined]
    return f".{key}" if is_record(kind) else f"[{key!r}]"


def leaves(value: Any) -> Iterator[Any]:
    items = children(value)
    if items is None:
        yield value
    else:
        for child in items.values():
            yield from leaves(child)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    items = children(value)
    if items is None:
        return function(value)
    return assemble(type(value), list(items), [map_leaves(function, v) for v in items.values()])


class Leaf:
    """Stands for one of a program's parameters or results in a pytree.

    `form` is how Python holds the value: `"array"`, a NumPy `"scalar"`, a `"python"` number, or
    the `"object"` itself.
    """

    def __init__(self, position: int, form: str) -> None:
        self.position, self.form = position, form

    def __repr__(self) -> str:
        return f"#{self.position}"
