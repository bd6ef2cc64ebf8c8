"""NumPy's error state, as the entry point reads it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import numpy as np

VARIABLE: ContextVar[Any] = np._core.umath._extobj_contextvar  # type: ignore[attr-defined]
"""It holds a capsule. Its struct starts with an int that has three bits for each kind of error."""
STRICT_BITS = 0o6666
"""Some of them are set by all modes but "ignore" (0) and "warn" (1)."""


def has_strict_errstate() -> bool:
    """Whether a floating-point error must do more than give a warning."""
    return not {"ignore", "warn"}.issuperset(np.geterr().values())
