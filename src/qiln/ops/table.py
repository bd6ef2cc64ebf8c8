"""Every op by the name that it has in a program's text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from qiln.ir import Op, load_everything
from qiln.ops.array import PYTHON_INTEGER, UFUNCS, Checked, Ufunc
from qiln.ops.core import Loop


def _subclasses(kind: type[Op]) -> set[type[Op]]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


@cache
def table() -> dict[str, tuple[type[Op], dict[str, Any]]]:
    """For each name, the op's class and the attributes that the name implies."""
    load_everything()  # Simulators have ops of their own.
    names: dict[type[Op], Any] = {kind: kind.name for kind in _subclasses(Op)}
    return {
        # Where `name` is a property, the class is abstract or has several names, which follow.
        **{name: (kind, {}) for kind, name in names.items() if isinstance(name, str)},
        **{name: (Ufunc, {"function": name}) for name in UFUNCS},
        **{f"checked_{name}": (Checked, {"function": name}) for name in PYTHON_INTEGER},
        "for": (Loop, {"conditional": False}),
        "while": (Loop, {"conditional": True}),
    }


_hints: Any = cache(get_type_hints)


def _fits(value: Any, hint: Any) -> bool:
    """Whether a value from the text has the type that an attribute is annotated with."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_fits(value, part) for part in parts)
    if origin is tuple:
        return type(value) is tuple and all(_fits(each, parts[0]) for each in value)
    if hasattr(value, "_fields") and hint is not Any:
        own = _hints(type(value)).values()
        return isinstance(value, origin or hint) and all(map(_fits, value, own))
    return hint is Any or isinstance(value, origin or hint)


def make_op(name: str, attributes: Mapping[str, Any]) -> Op:
    """The op of this name. Raises `TypeError` if an attribute is unknown, missing or mistyped."""
    kind, implied = table()[name]
    own = {field.name: field for field in fields(kind) if field.name not in implied}
    for key, value in attributes.items():
        if key not in own:
            raise TypeError(f"it has no attribute {key!r}{f', but {list(own)}' if own else ''}")
        if not _fits(value, _hints(kind)[key]):
            raise TypeError(f"{key} must be {own[key].type}")
    for key, field in own.items():
        if key not in attributes and field.default is MISSING:
            raise TypeError(f"the attribute {key!r} is missing")
    return kind(**implied, **attributes)
