"""Other libraries' arrays, and the user's objects that offer one.

Such an object may give `*` or `.sum()` a meaning of its own. So it stays an object, and becomes an
array only where NumPy itself would make one of it. That happens anew at each call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qiln.trace.core.tracers import RunTime

_OFFERS = ("__array__", "__array_interface__", "__array_struct__", "__dlpack__")
_TAKES_OVER = ("__array_ufunc__", "__array_function__", "__array_wrap__", "__array_priority__")
_CONVERTERS = (np.asarray, np.array, np.asanyarray, np.ascontiguousarray, np.from_dlpack)
_METHODS = {"amax": "max", "amin": "min", "around": "round", "flip": "__getitem__"}
_PLAIN = frozenset({int, float, bool, complex, str, tuple, list, dict, slice, type(None)})


def offers_array(kind: type) -> bool:
    if kind in _PLAIN or issubclass(kind, RunTime | np.ndarray | np.generic):
        return False
    return any(hasattr(kind, name) for name in _OFFERS)


def stands_for_array(kind: type) -> bool:
    """Whether its operators and methods mean what an array's do, as the array API has them."""
    return kind is np.memmap or (
        hasattr(kind, "__array_namespace__")
        and offers_array(kind)
        and not hasattr(kind, "__array_function__")
    )


def converted(value: Any) -> np.ndarray:
    """The object as an array, by NumPy's own protocols if it has one, and else by DLPack."""
    if any(hasattr(value, name) for name in _OFFERS[:-1]):
        return np.asarray(value)
    return np.from_dlpack(value)


def is_numpys(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return isinstance(function, np.ufunc) or f"{module}.".startswith("numpy.")


def is_converted_by(function: Callable[..., Any], kind: type) -> bool:
    """Whether this NumPy function makes an array of such an object, and does not defer to it."""
    if any(function is each for each in _CONVERTERS):
        return True
    name = getattr(function, "__name__", "")
    # `np.sum(x)` calls `x.sum()` if there is one, and so do many others.
    own = (*_TAKES_OVER, _METHODS.get(name, name))
    return not is_numpys(kind) and not any(hasattr(kind, each) for each in own)
