"""The types that a number may have, and which payloads a union of them needs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import INT64, DType


class Kind(NamedTuple):
    """A type of number. It is `weak` if it is Python's, and not NumPy's.

    A Python int beyond 64 bits has no run-time form, so each such `literal` is a kind of its own.
    """

    dtype: DType
    weak: bool
    literal: int | None = None

    @property
    def sample(self) -> Any:
        one = self.dtype.type(1)
        return one.item() if self.weak else one

    @property
    def rank(self) -> tuple[int, ...]:
        """Orders the members of a union. Promotion only moves up, so a sum only clears flags."""
        is_exact = self.dtype.kind in "biu"
        return not is_exact, not self.weak, self.dtype.num, self.literal or 0


PYTHON_INT = Kind(INT64, True)


def in_order(kinds: Iterable[Kind]) -> tuple[Kind, ...]:
    distinct = set(kinds)
    return tuple(sorted(distinct, key=lambda kind: kind.rank) if len(distinct) > 1 else distinct)


@cache
def promotion(kinds: tuple[Kind, ...]) -> DType:
    return np.result_type(*(kind.sample for kind in kinds))


@cache
def layout(kinds: tuple[Kind, ...]) -> dict[DType, tuple[Kind, ...]]:
    """The dtype of each payload of a union, with the members that it holds.

    A payload holds the members of its own dtype, and those that arithmetic with them would convert
    to it. For `int | np.float64`, the int64 payload holds the int, and the float64 one holds both.
    """
    stored = [kind for kind in kinds if kind.literal is None]

    def holds(owner: Kind, kind: Kind) -> bool:
        if kind.dtype == owner.dtype:
            return True
        promotes = promotion((owner, kind)) == owner.dtype
        # The payload of one of Python's numbers never holds a NumPy scalar of another dtype.
        return promotes and (kind.weak or not owner.weak)

    return {
        dtype: tuple(k for k in stored if any(holds(o, k) for o in stored if o.dtype == dtype))
        for dtype in dict.fromkeys(kind.dtype for kind in stored)
    }
