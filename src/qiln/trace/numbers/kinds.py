"""The types that a number may have, and how a union of them is laid out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qiln.ir import INT64, DType


class Kind(NamedTuple):
    """A type of number. A Python int beyond 64 bits has no payload, and is its own `literal`."""

    dtype: DType
    weak: bool
    literal: int | None = None

    @property
    def sample(self) -> Any:
        one = self.dtype.type(1)
        return one.item() if self.weak else one

    @property
    def rank(self) -> tuple[int, ...]:
        """Promotion only moves up this order, so a sum's flags are only ever cleared."""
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
    """The dtypes of the payloads, each with the members that it holds."""
    stored = [kind for kind in kinds if kind.literal is None]

    def holds(owner: Kind, kind: Kind) -> bool:
        if kind.dtype == owner.dtype:
            return True
        promotes = promotion((owner, kind)) == owner.dtype
        return promotes and (kind.weak or not owner.weak)

    return {
        dtype: tuple(k for k in stored if any(holds(o, k) for o in stored if o.dtype == dtype))
        for dtype in dict.fromkeys(kind.dtype for kind in stored)
    }
