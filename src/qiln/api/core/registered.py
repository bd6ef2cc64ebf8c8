"""Shows a transformation only the children of a class that is registered as a pytree with JAX.

Elsewhere all attributes of such an object count as its children. But those that its `tree_flatten`
keeps as auxiliary data must not be differentiated or mapped. So on the way into a transformation
the object is *packed* as a named tuple of its true children, whose class remembers the rest.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar, Self

from qiln.ir import tree
from qiln.trace.calls import Direct, adopt, call, map_children
from qiln.trace.core import current


class _Packed(tuple[Any, ...]):
    _fields: ClassVar[tuple[str, ...]]
    origin: ClassVar[tuple[type, Any]]
    """The registered class, and the auxiliary data."""

    def __new__(cls, *children: Any) -> Self:
        return super().__new__(cls, children)


class _PackedClasses(list[type[_Packed]]):
    """One for each origin, so that equal structures have one class. The data need not hash."""


def holds_registered(value: Any) -> bool:
    if tree.registration(type(value)):
        return True
    return any(map(holds_registered, (tree.children(value) or {}).values()))


def packed(value: Any) -> Any:
    if not (entry := tree.registration(type(value))):
        return map_children(packed, value)
    children, data = entry.to_iter(value)
    parts, origin, known = (
        list(map(packed, children)),
        (type(value), data),
        current()[_PackedClasses],
    )
    kind = next((k for k in known if k.origin == origin and len(k._fields) == len(parts)), None)
    if kind is None:
        members = {"origin": origin, "_fields": tuple(f"child{k}" for k in range(len(parts)))}
        known.append(kind := type(type(value).__name__, (_Packed,), members))
    return kind(*parts)


def _unpacked(value: Any) -> Any:
    if not isinstance(value, _Packed):
        return map_children(_unpacked, value)
    kind, data = value.origin
    return tree.registration(kind).from_iter(data, tuple(map(unpacked, value)))


def unpacked(value: Any) -> Any:
    return adopt(_unpacked(value))


def on_packed(function: Any) -> Any:
    """The function as one that takes and gives packed values."""
    wrapper = Direct(lambda *args, **kwargs: packed(call(function, *unpacked((args, kwargs)))))
    return functools.update_wrapper(wrapper, function, updated=())
