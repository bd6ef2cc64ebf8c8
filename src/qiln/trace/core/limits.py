"""How large a program may get before qiln stops compiling it, and says why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Limits(NamedTuple):
    """The field names are those that `jit` takes in `limits`."""

    operations: int = 500_000
    unroll: int = 20_000
    depth: int = 200
    compiles: int = 1_000

    @staticmethod
    def of(given: Mapping[str, int] | None) -> Limits:
        if not isinstance(given, Mapping | None):
            raise TypeError(f"limits must be a dict, such as {{'unroll': 50_000}}, not {given!r}")
        for name, value in (given or {}).items():
            if name not in Limits._fields:
                raise ValueError(f"limits has {name!r}. There are {', '.join(Limits._fields)}")
            if type(value) is not int or value < 1:
                raise ValueError(f"limits[{name!r}] must be a positive int, not {value!r}")
        return Limits(**given or {})

    @property
    def chosen(self) -> dict[str, int]:
        """Those that differ from the defaults."""
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults[k]}

    def advice(self, name: str) -> str:
        """The end of the message for a limit that has been reached."""
        return (
            f"or raise the limit with qiln.jit(..., limits={{{name!r}: {2 * getattr(self, name)}}})"
            " on the outermost function"
        )
