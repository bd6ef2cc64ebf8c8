"""Declares the language's built-in names for mypy. `compiler.py` implements them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from qiln.native.abi import Pointer, Word

_T = TypeVar("_T")


class _Null(int, Any):  # type: ignore[misc]
    """A subclass of `Any`, which mypy accepts for every record, even as a result."""


NULL = _Null()
c: Any = None
"""`c.name` is a symbol of the C library, of CPython or of NumPy."""

_undefined: Any = None
address: Callable[[_T], Pointer[_T]] = _undefined
"""Of a variable, a field or an element."""
stack: Callable[[Word], Word] = _undefined
"""So many words, which last until the function returns."""


def new(record: type[_T], extra_words: Word = 0) -> _T:
    """An uninitialised record on the stack, which lasts until the function returns."""
    raise NotImplementedError


int32: Any = None
"""The value of a word that holds a C `int`, as a C function returns one."""
popcount: Any = None
lowest_bit: Any = None
"""The position of the lowest bit that is set."""
reverse_bits: Any = None
saturating_mul: Any = None
"""Multiplies without sign, and gives -1 where that overflows."""
subsets: Any = None
"""`for i in subsets(mask)` counts from 0 through every word whose bits all lie in the mask."""
atomic_load: Any = None
atomic_add: Any = None
compare_and_swap: Any = None
"""`compare_and_swap(address, old, new)` tells whether the word was `old`, and so is now `new`."""

# The rest is for complex vectors, whose methods are in `complex_vectors.py`.
SIZE = STEP = LANE_MASK = 0
"""The bytes of an element and of a vector, and the mask of the index bits within a full vector."""
load: Any = None
store: Any = None
"""`load(address)` and `store(address, vector)` move a vector of the library's dtype."""
splat: Any = None
"""A vector with one complex number in every lane."""
vector_if: Any = None
"""`vector_if(condition, routine)` is the routine on full vectors, or else on single elements."""
