"""`unroll`, `nounroll` and `prange` say how to compile a `for` loop."""

import functools
from collections.abc import Iterable
from typing import TypeVar

from qiln.trace.core import implements
from qiln.trace.values import Hint, make_range

T = TypeVar("T")


def unroll(iterable: Iterable[T]) -> Iterable[T]:
    """Ask for a copy of a `for` loop's body for each item. The result stays the same."""
    return iterable


def nounroll(iterable: Iterable[T]) -> Iterable[T]:
    """Ask for one copy of a `for` loop's body, even over a list of objects."""
    return iterable


def prange(*bounds: int) -> range:
    """`range`, with a promise that no iteration touches an element that another one writes.

    Threads then share the loop even where qiln cannot prove that.
    """
    return range(*bounds)


implements(prange, always=True)(functools.partial(make_range, is_independent=True))
for _function, _rolled in ((unroll, False), (nounroll, True)):
    Hint.MAKERS[_function] = _rolled
    implements(_function, always=True)(functools.partial(Hint, rolled=_rolled))
