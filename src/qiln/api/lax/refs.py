"""Mutable cells. This module is traced like the user's own code, so a cell is just an array."""

from __future__ import annotations

from typing import Any

import numpy as np

from qiln.api.lax.misuse import require_not_passed
from qiln.api.pickling import makes, record

__traced__ = True


@makes("ref")
class Ref:
    """A mutable cell. Indexing reads a copy, and assigning to an index writes in place."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getitem__(self, key: Any) -> Any:
        require_not_passed(self)
        return np.array(self._value[key])[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        require_not_passed(self)
        self._value[key] = value

    def __len__(self) -> int:
        return len(self._value)

    @property
    def shape(self) -> Any:
        return self._value.shape

    @property
    def dtype(self) -> Any:
        return self._value.dtype

    @property
    def ndim(self) -> Any:
        return self._value.ndim

    @property
    def size(self) -> Any:
        return self._value.size

    def __reduce__(self) -> tuple[Any, ...]:
        return record("ref", self._value)

    def __repr__(self) -> str:
        return f"Ref({self._value!r})"


def new_ref(init_val: Any) -> Ref:
    """A cell that starts with a copy of the value. `ref[...]` reads all of it."""
    if isinstance(init_val, Ref):
        raise TypeError("a ref cannot hold another ref")
    return Ref(np.array(init_val))


def second_handle(ref: Ref) -> Ref:
    """Another ref on the same cell."""
    return Ref(ref._value)
