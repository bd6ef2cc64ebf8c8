"""The primitives of the runtime library's language, as Python sees them."""

from __future__ import annotations

from typing import Any

Word = Any

c: Any = None
"""`c.name` is a symbol of the C library, of CPython or of NumPy."""
state: Any = None
"""The process's `STATE` record."""
address: Any = None
"""`address(x)` of a variable, a field or an element."""
stack: Any = None
"""`stack(n)` gives n words that last until the function returns."""
int32: Any = None
"""`int32(x)` is the value of a word that holds a C `int`."""
lowest: Any = None
"""The position of the lowest bit that is set."""
times: Any = None
"""`times(a, b)` multiplies without sign, and gives -1 where that overflows."""
atomic_load: Any = None
atomic_add: Any = None
atomic_replace: Any = None
"""`atomic_replace(address, old, new)` tells whether the word was `old`, and so is now `new`."""
