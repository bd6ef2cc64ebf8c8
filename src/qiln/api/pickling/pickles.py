"""The format of qiln's pickles, which every later release must open.

A pickle names one thing of qiln's: `qiln._unpickle(version, kind, *fields)`. No class of qiln's is
named, and no layout. An object is stored as a *kind* with two sorts of field. Its settings are by
name, and compiled code takes them as fixed. The objects that it holds are by position, and guarded.

A function is loaded in two steps, since what it reads may lead back to it: first a "blank" of its
kind, and then its state, which `by_value.py` describes. Machine code is never part of a pickle.

To change a kind's fields, raise `VERSION` and go on reading the old ones.
`tests/api/pickling/pickles_1/` holds pickles that must always open.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pickle import PicklingError, UnpicklingError
from typing import Any, ClassVar, Self, TypeVar

from qiln.ir import forward_annotations, load, load_everything

VERSION = 1
MAIN = ("__main__", "__mp_main__")

Maker = TypeVar("Maker", bound=Callable[..., Any])
Saved = tuple[dict[str, Any], tuple[Any, ...]]
"""An object's settings, and the objects that it holds."""

_MAKERS: dict[str, Callable[..., Any]] = {}
_CLASSES: dict[str, type[Restorable]] = {}
_LAZY_MODULES = {
    "sweep": "qiln.api.vmap.sweeps",
    "pennylane pass": "qiln.interop.pennylane.circuits.passes",
}
"""The modules of the kinds that not even `load_everything` loads."""


def makes(kind: str) -> Callable[[Maker], Maker]:
    """Registers the function that makes this kind from its fields."""

    def register(maker: Maker) -> Maker:
        _MAKERS[kind] = maker
        return maker

    return register


def record(kind: str, *fields: Any) -> tuple[Any, ...]:
    """What `__reduce__` gives for one of the kinds."""
    return _unpickle, (VERSION, kind, *fields)


def _unpickle(version: int, kind: str, *fields: Any) -> Any:
    if version > VERSION:
        raise UnpicklingError(
            f"this pickle has format {version}, and this qiln reads formats up to {VERSION}. "
            "Install the release of qiln that wrote it, or a later one"
        )
    if kind not in _MAKERS:  # The other kinds are registered when their modules are imported.
        load(_LAZY_MODULES.get(kind, "qiln.api.pickling.by_value"))
    if kind not in _MAKERS:
        load_everything()
    return _MAKERS[kind](*fields)


# Pickles name it as `qiln._unpickle`, so this file can move.
_unpickle.__module__ = "qiln"


@makes("blank")
def _blank(kind: str) -> Restorable:
    if kind in _LAZY_MODULES:
        load(_LAZY_MODULES[kind])
    elif kind not in _CLASSES:
        load_everything()
    return object.__new__(_CLASSES[kind])


@makes("public")
def _public(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def member_at(owner: Any, names: Iterable[str]) -> Any:
    """What this chain of attributes leads to, or None if one is missing."""
    for name in names:
        owner = getattr(owner, name, None)
    return owner


def is_named(value: Any) -> bool:
    """Whether its module holds it under its qualified name."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    return member_at(module, getattr(value, "__qualname__", "<locals>").split(".")) is value


def is_importable(value: Any) -> bool:
    return is_named(value) and value.__module__ not in MAIN


class Restorable:
    """What the format needs from a `Portable`: its kind, its fields, and a way to fill a blank."""

    __slots__ = ()
    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        forward_annotations(cls)
        if kind is not None:
            cls._kind, _CLASSES[kind] = kind, cls

    def _saved(self) -> Saved:
        raise NotImplementedError

    def _restore(self, *held: Any, **settings: Any) -> None:
        """Fill a blank. Unless a class says otherwise, its fields are its own arguments."""
        type(self).__init__(self, *held, **settings)

    def _arrived(self) -> None:
        """Called after `_restore` if the object comes from a pickle, and not from a copy."""

    def _blank(self) -> tuple[Any, ...]:
        if _CLASSES.get(getattr(self, "_kind", "")) is not type(self):
            raise PicklingError(f"a {type(self).__name__} cannot be pickled")
        return record("blank", self._kind)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Like a function, it is its own copy. A method is bound to the copy of its object."""
        settings, held = self._saved()
        other = memo[id(self)] = object.__new__(type(self))
        if not held or copy.deepcopy(held[0], memo) is held[0]:
            other = memo[id(self)] = self
        else:
            other._restore(*copy.deepcopy(held, memo), **settings)
        return other


forward_annotations(Restorable)
