"""Frozen dataclasses that cost little to define.

`dataclass(frozen=True)` compiles six methods for each class, which for the ops alone is a tenth of
the time until a first result. These classes get closures instead, which are as quick to call.
`fields`, `replace` and `match` take them, and so does `dataclass` as bases.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class _Model:
    """It has the options that mark a class as frozen."""


def _refuse(self: Any, name: str, value: Any = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change the field {name!r}")


def _repr(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in dataclasses.fields(self))
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _declare_fields(kind: Any) -> tuple[dataclasses.Field[Any], ...]:
    """`dataclass` reads the annotations from a stand-in, for which it compiles nothing."""
    annotations = inspect.get_annotations(kind)
    defaults = {name: getattr(kind, name) for name in annotations if hasattr(kind, name)}
    members = {"__annotations__": annotations, "__module__": kind.__module__, "__doc__": "Fields."}
    own = type(kind.__name__, (), defaults | members)
    dataclasses.dataclass(own, init=False, repr=False, eq=False, match_args=False)
    declared = {}
    for base in (*reversed(kind.__mro__), own):
        declared.update(vars(base).get("__dataclass_fields__", {}))
    kind.__dataclass_fields__ = declared
    kind.__dataclass_params__ = vars(_Model)["__dataclass_params__"]
    return dataclasses.fields(kind)


def _freeze(kind: type[T], eq: bool) -> type[T]:
    fields = _declare_fields(kind)
    assert all(each.default_factory is dataclasses.MISSING for each in fields)
    names = tuple(each.name for each in fields)
    defaults = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    everything = set(names)
    required = max((k + 1 for k, name in enumerate(names) if name not in defaults), default=0)
    values = attrgetter("__class__", *names)

    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        own = self.__dict__
        own.update(defaults)
        if args:
            own.update(zip(names, args))  # noqa: B905 (A keyword would double the time.)
        if kwargs or not required <= len(args) <= len(names):
            own.update(kwargs)
            is_twice = not kwargs.keys().isdisjoint(names[: len(args)])
            if is_twice or len(args) > len(names) or own.keys() != everything:
                raise TypeError(f"{kind.__name__} takes the arguments {names}")

    def equals(self: Any, other: object) -> Any:
        return values(self) == values(other) if type(self) is type(other) else NotImplemented

    methods: dict[str, Any] = {"__init__": initialise, "__repr__": _repr, "__match_args__": names}
    methods |= {"__setattr__": _refuse, "__delattr__": _refuse}
    if eq:
        methods |= {"__eq__": equals, "__hash__": lambda self: hash(values(self))}
    for name, method in methods.items():
        if vars(kind).get(name) is None:
            setattr(kind, name, method)
    return kind


@overload
def frozen(kind: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True)
def frozen(kind: type[T] | None = None, /, *, eq: bool = True) -> Any:
    """As `dataclass(frozen=True)`, for fields with plain defaults."""
    return (lambda kind: _freeze(kind, eq)) if kind is None else _freeze(kind, eq)
