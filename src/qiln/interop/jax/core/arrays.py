"""The stand-ins for JAX's arrays, and the conversions between those and JAX's own types.

An array's weak type is its class. A random key is two 32-bit words, and is held as one uint64, so
that an array of keys has the shape that JAX shows and needs no rules of its own for indexing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import jax
import numpy as np

from qiln.api.core import is_value, setting, unified, value_leaves, with_values
from qiln.interop.jax.core import internals
from qiln.ir import BOOL, DTYPE_NAMES, UINT64, DType, Operand, tree
from qiln.numpy.base import new_array
from qiln.trace import core
from qiln.trace.calls import adopt
from qiln.trace.core import Array, ForeignArray, Signal, as_operand, native_form
from qiln.trace.values import Deferred, plugin_has_control

flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten
"""JAX's own, with annotations."""


class NoRule(Signal):
    """Something in a jaxpr has no native form. Its argument names that."""


@contextmanager
def in_jax() -> Iterator[None]:
    """JAX's code runs in the block, on its own tracers, and must not find a trace of qiln's."""
    with setting(core.active, None):
        yield


class JaxArray(ForeignArray):
    """A `jax.Array`. `operations.py` has what its operators and methods do.

    PennyLane's own code takes it for a NumPy array, as it does any traced one.
    """

    is_weak_type = False

    @property
    def python_type(self) -> type:  # type: ignore[override]
        return np.ndarray if plugin_has_control() else internals.array_classes()[0]

    @property
    def jax_dtype(self) -> Any:
        """A derivative by one of NumPy's arrays may be held with more bits than JAX shows."""
        return canonical(self.dtype)

    @staticmethod
    def export(data: Any) -> Any:
        return internals.new_array(data, is_weak=False)

    def for_python(self) -> Any:
        return Deferred(self.export, new_array(self.read()))

    @classmethod
    def converting(cls, values: Any) -> Any:
        return as_jax_tree(values)

    @classmethod
    def common_type(cls, values: Sequence[Any]) -> tuple[type[ForeignArray], DType]:
        if isinstance(values[0], KeyArray):
            return KeyArray, UINT64
        types = [abstract(value, ()) for value in values]
        # Among weak types alone, `result_type` would give the widest dtype of the kind.
        if len({each.dtype for each in types}) == 1:
            return class_for(min(types, key=lambda each: each.weak_type)), types[0].dtype
        dtype, is_weak = jax.dtypes.result_type(*types, return_weak_type_flag=True)
        return WeakArray if is_weak else JaxArray, dtype

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return native_form("call on a JAX array")(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.require_live()
        if plugin_has_control():
            return self.plain().__getattr__(name)
        return native_form("attribute of a JAX array")(self, name)

    def __getitem__(self, key: Any) -> Any:
        self.require_live()
        if plugin_has_control():
            return self.plain()[key]
        return native_form("item of a JAX array")(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "JAX arrays are immutable and do not support in-place item assignment. Instead of "
            "x[idx] = y, use x = x.at[idx].set(y)"
        )

    def __copy__(self) -> Any:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*core.without_foreign(args), **core.without_foreign(kwargs))

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """qiln's own code calls this too, to move the axes of an array of keys."""
        given, named = tree.map_leaves(
            lambda v: new_array(v.read()) if isinstance(v, JaxArray) else v, (args, kwargs)
        )
        return core.dispatch(function, *given, **named)


class WeakArray(JaxArray):
    """An array that gives way in promotion, as one that is made of a Python number does."""

    is_weak_type = True

    @staticmethod
    def export(data: Any) -> Any:
        return internals.new_array(data, is_weak=True)


class KeyArray(JaxArray):
    """An array of `jax.random` keys. The first word of each is the high half of its uint64."""

    @property
    def python_type(self) -> type:  # type: ignore[override]
        return internals.array_classes()[1]

    @property
    def jax_dtype(self) -> Any:
        return internals.key_dtype()

    def plain(self) -> Array:
        raise TypeError("JAX's random keys cannot become a NumPy array. Use jax.random.key_data")

    @staticmethod
    def export(data: Any) -> Any:
        words = np.stack([np.right_shift(data, 32), data], axis=-1).astype(np.uint32)
        return jax.random.wrap_key_data(internals.new_array(words, False), impl="threefry2x32")

    @staticmethod
    def data_of(keys: Any) -> np.ndarray:
        """The inverse of `export`."""
        words = np.asarray(jax.random.key_data(keys), UINT64)
        return np.asarray(words[..., 0] << 32 | words[..., 1])


def _operator_method(function: Any, is_reflected: bool) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        operands[0].require_live()
        return operands[0].intercept(function, operands[::-1] if is_reflected else operands, {})

    return apply


for _name in "eq ne lt le gt ge neg pos abs invert".split():  # noqa: SIM905
    setattr(JaxArray, f"__{_name}__", _operator_method(getattr(operator, _name), False))
for _name in "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    _function = divmod if _name == "divmod" else getattr(operator, f"__{_name}__")
    # An array never changes, so `x += 1` makes a new one.
    for _prefix in ("", "r", "i"):
        setattr(JaxArray, f"__{_prefix}{_name}__", _operator_method(_function, _prefix == "r"))


def canonical(dtype: DType) -> DType:
    """The dtype that JAX uses for it, which has 32 bits unless x64 is enabled."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def held_dtype(dtype: Any) -> DType:
    """The IR's dtype for one of JAX's."""
    if isinstance(dtype, np.dtype) and dtype in DTYPE_NAMES:
        return core.supported(dtype)
    if dtype == jax.dtypes.float0:
        return BOOL  # It is the tangent of an integer, which nothing reads.
    if not internals.is_threefry(dtype):
        raise NoRule(f"the dtype {dtype}")
    return UINT64


def class_for(aval: Any) -> type[JaxArray]:
    if not isinstance(aval.dtype, np.dtype):
        return KeyArray
    return WeakArray if aval.weak_type else JaxArray


def abstract(value: Any, shape: Sequence[Any]) -> jax.ShapeDtypeStruct:
    """JAX's type for a number or an array, with this shape."""
    if isinstance(value, JaxArray):
        return jax.ShapeDtypeStruct(shape, value.jax_dtype, weak_type=value.is_weak_type)
    dtype = canonical(core.dtype_of(value))
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=core.is_weak(value) and dtype != BOOL)


def as_jax(value: Any) -> JaxArray:
    """What `jnp.asarray` makes of a number or an array."""
    if isinstance(value, JaxArray):
        return value
    aval = abstract(value := adopt(value), ())
    operand: Operand = as_operand(value, held_dtype(aval.dtype))
    return class_for(aval).of(operand)


def as_jax_tree(values: Any) -> Any:
    """The pytree with each number and array converted, as where it enters a transformation."""
    values = unified(values)
    if all(isinstance(leaf, JaxArray) or not is_value(leaf) for leaf in tree.leaves(values)):
        return values
    return with_values(values, map(as_jax, value_leaves(values)))
