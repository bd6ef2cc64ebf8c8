"""Other libraries' arrays, and the user's objects that offer one.

Such an object may give `*` or `.sum()` a meaning of its own. So it stays an object, and becomes an
array only where NumPy itself would make one of it. That happens anew at each call.

The exception is a library whose rules qiln can follow, as it can JAX's. Its arrays are traced as
`ForeignArray`s.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from qiln.ir import DType, Operand, tree
from qiln.trace.core.storage import Storage
from qiln.trace.core.tracers import Array, RunTime, as_operand, dtype_of, is_number

_OFFERS = ("__array__", "__array_interface__", "__array_struct__", "__dlpack__")
_TAKES_OVER = ("__array_ufunc__", "__array_function__", "__array_wrap__", "__array_priority__")
_CONVERTERS = (np.asarray, np.array, np.asanyarray, np.ascontiguousarray, np.from_dlpack)
_METHODS = {"amax": "max", "amin": "min", "around": "round", "flip": "__getitem__"}
_PLAIN = frozenset({int, float, bool, complex, str, tuple, list, dict, slice, type(None)})


class ForeignArray(Array):
    """An immutable array whose operators and methods follow another library's rules.

    It shows all of its storage, which nothing writes to. Its class holds whatever else the library
    counts as part of its type, so only arrays of one class can be joined.
    """

    is_foreign = True

    @classmethod
    def of(cls, operand: Operand) -> Self:
        return cls(Storage(operand))

    def plain(self) -> Array:
        """What `np.asarray` makes of it."""
        return Array(Storage(self.read()), read_only=True)

    @staticmethod
    def export(data: Any) -> Any:
        """At run time, the library's own array with these elements."""
        raise NotImplementedError

    @classmethod
    def converting(cls, values: Any) -> Any:
        """The pytree with each number and array converted to one of the library's."""
        raise NotImplementedError

    @classmethod
    def common_type(cls, values: Sequence[Any]) -> tuple[type[ForeignArray], DType]:
        """What the library promotes these numbers and arrays to."""
        raise NotImplementedError

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that this array takes over, or else `NotImplemented`."""
        raise NotImplementedError


def first_foreign(values: Any) -> ForeignArray | None:
    return next((value for value in values if isinstance(value, ForeignArray)), None)


def without_foreign(values: Any) -> Any:
    """The pytree with NumPy's array in place of each `ForeignArray`."""
    if first_foreign(tree.leaves(values)) is None:
        return values
    return tree.map_leaves(lambda v: v.plain() if isinstance(v, ForeignArray) else v, values)


def of_same_library(model: Any, value: Any) -> Any:
    """The number or array as one of the model's class, if that is a `ForeignArray`."""
    if not isinstance(model, ForeignArray) or isinstance(value, ForeignArray):
        return value
    is_value = isinstance(value, Array) or is_number(value)
    return model.of(as_operand(value, dtype_of(value))) if is_value else value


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
