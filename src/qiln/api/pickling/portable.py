"""Connects `pickle` to `by_value.py`, which is imported only to pickle or load a function."""

from __future__ import annotations

from typing import Any, SupportsIndex

from qiln.api.pickling.pickles import Restorable, is_importable


class Portable(Restorable):
    """One of qiln's functions. `class C(Portable, kind="c")` puts a class in the format."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        from qiln.api.pickling.by_value import state_of  # It imports cloudpickle.

        if is_importable(self):
            return self.__qualname__  # type: ignore[attr-defined]
        return *self._blank(), state_of(self)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        from qiln.api.pickling.by_value import restore

        restore(self, state)
