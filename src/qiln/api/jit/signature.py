"""Matches a call's arguments with the options that mention them."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from qiln.api.core import Function
from qiln.ir import signature_of
from qiln.trace import Argument

AxisNames = Mapping[int, str] | Sequence[str | None] | None
AbstractedAxes = AxisNames | Sequence[AxisNames]


def _is_one_entry(axes: Any) -> bool:
    """Whether `abstracted_axes` is one entry for all arguments, and not one for each."""
    if isinstance(axes, tuple | list):
        named = any(isinstance(name, str) for name in axes)
        return named and all(name is None or isinstance(name, str) for name in axes)
    return axes is None or isinstance(axes, Mapping)


def _by_axis(entry: Any) -> dict[int, str]:
    if isinstance(entry, tuple | list):
        entry = {k: name for k, name in enumerate(entry) if name is not None}
    if entry is not None and not (
        isinstance(entry, Mapping)
        and all(type(k) is int and isinstance(name, str) for k, name in entry.items())
    ):
        raise TypeError(
            f"abstracted_axes maps axis numbers to names, as in {{0: 'n'}}, not {entry!r}"
        )
    return dict(entry or {})


class Signature:
    """Which arguments are static or have named axes, whether passed by position or by name."""

    def __init__(
        self,
        function: Function,
        static_argnums: int | Iterable[int] | None = None,
        static_argnames: str | Iterable[str] | None = None,
        abstracted_axes: AbstractedAxes = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {function!r}. Pass options by keyword")
        self._function = function
        numbers = [static_argnums] if isinstance(static_argnums, int) else static_argnums or ()
        names = [static_argnames] if isinstance(static_argnames, str) else static_argnames or ()
        self._numbers, self._names = set(numbers), set(names)
        self._for_all = _is_one_entry(abstracted_axes)
        entries: Any = [abstracted_axes] if self._for_all else abstracted_axes
        self._axes = [_by_axis(entry) for entry in entries]
        if self._numbers or self._names:
            self._check_static()

    @property
    def settings(self) -> dict[str, Any]:
        """The options of `jit` that make this signature."""
        return {
            "static_argnums": sorted(self._numbers),
            "static_argnames": sorted(self._names),
            "abstracted_axes": self._axes[0] if self._for_all else self._axes,
        }

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return signature_of(self._function).parameters
        except ValueError:  # Some built-in functions have no signature.
            return inspect.signature(lambda *args, **kwargs: None).parameters

    @cached_property
    def _positional(self) -> list[str]:
        return [p.name for p in self._parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]

    @property
    def needs_arguments(self) -> bool:
        optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return any(
            p.default is p.empty and p.kind not in optional for p in self._parameters.values()
        )

    def split(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The args and kwargs of a call with these values, by position where that is allowed."""
        args = tuple(values[name] for name in self._positional if name in values)
        return args, {name: value for name, value in values.items() if name not in self._positional}

    def _check_static(self) -> None:
        kinds, count = {p.kind for p in self._parameters.values()}, len(self._positional)
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            if wrong := [k for k in self._numbers if not -count <= k < count]:
                raise ValueError(f"static_argnums has {wrong[0]}, but there are {count} arguments")
            self._numbers = {k % count for k in self._numbers}
        unknown = self._names.difference(self._parameters)
        if unknown and inspect.Parameter.VAR_KEYWORD not in kinds:
            raise ValueError(f"static_argnames has {unknown.pop()!r}, which is no argument's name")

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Argument]:
        """The arguments of a call as the tracer takes them, the positional ones first."""
        known = self._positional
        places: list[tuple[int | None, str, Any]] = [
            (k, known[k] if k < len(known) else f"args[{k - len(known)}]", value)
            for k, value in enumerate(args)
        ]
        places += [(known.index(n) if n in known else None, n, v) for n, v in kwargs.items()]
        if not self._for_all and len(self._axes) > max(len(known), len(args)):
            raise ValueError(
                f"abstracted_axes has {len(self._axes)} entries, more than there are arguments"
            )
        # Negative positions are left only for a function with `*args`, where they count per call.
        numbers = {k + len(args) if k < 0 else k for k in self._numbers}
        found = []
        for number, name, value in places:
            entry = 0 if self._for_all else number
            axes = self._axes[entry] if entry is not None and entry < len(self._axes) else None
            found.append(Argument(name, value, number in numbers or name in self._names, axes))
        return found
