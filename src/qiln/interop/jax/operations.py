"""The operators, methods and attributes of JAX's arrays, and calls of `jax.numpy`."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qiln.api.core import is_value
from qiln.interop.jax import shortcuts, tracing
from qiln.interop.jax.core import JaxArray, KeyArray, as_jax
from qiln.trace import core
from qiln.trace.calls import call
from qiln.trace.control import each_type, unions_in
from qiln.trace.core import Array, Tracer, current, implements
from qiln.trace.values import Deferred, RunTimeList, plugin_has_control

_UNARY = "neg pos abs invert"
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OPERATORS: dict[int, Any] = {
    **{
        id(getattr(operator, f"__{prefix}{name}__")): getattr(operator, f"__{name}__")
        for prefix, names in (("", f"{_UNARY} {_BINARY} eq ne lt le gt ge"), ("i", _BINARY))
        for name in names.split()
    },
    **{id(function): function for function in (abs, divmod, pow, round)},
}
"""The operator for each, and for its form in place."""
_CALL_METHODS = (
    "all any argmax argmin cumprod cumsum flip imag max mean min moveaxis nonzero prod real repeat "
    "reshape round squeeze std sum swapaxes transpose var amax amin around"
)
_LEFT_TO_JAX = {id(getattr(np, name)): getattr(jnp, name) for name in _CALL_METHODS.split()}
"""These functions of NumPy's call a method of their argument, and so give one of JAX's arrays."""
_AS_IN_NUMPY = ("shape", "ndim", "size", "itemsize", "nbytes")
_STACKS = {id(f): np.asarray for f in (jnp.array, jnp.asarray, jnp.stack)}
_STACKS |= {id(getattr(jnp, n)): getattr(np, n) for n in ("concatenate", "hstack", "vstack")}
_BROADCASTS = (jnp.where, jnp.clip, jnp.isclose, jnp.allclose)
_SEEDED = (jax.random.key, jax.random.PRNGKey)


def _is_elementwise(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    twin = getattr(np, name, None) if getattr(jnp, name, None) is function else None
    is_ufunc = isinstance(twin, np.ufunc) and twin.signature is None
    return is_ufunc or any(function is each for each in _BROADCASTS)


def call_function(name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a call of one of JAX's pure functions."""
    first = args[0] if args else None
    if isinstance(first, RunTimeList) and (stack := _STACKS.get(id(function))):
        # NumPy's function reads the list's tables, where JAX's would need each item.
        if stack is not np.asarray:
            return each_type(call(stack, args, kwargs), as_jax)
        args = [call(stack, [first], {}), *args[1:]]
    if any(function is each for each in _SEEDED) and isinstance(first, Tracer) and first.weak:
        args = [core.Scalar(first.read(), weak=False), *args[1:]]  # A seed may have 64 bits.
    if (
        found := shortcuts.attempt(shortcuts.FUNCTIONS.get(id(function)), args, kwargs)
    ) is not None:
        return found
    if (function is jnp.matmul or function is jnp.dot) and len(args) == 2:
        shortcuts.check_product(*args)
    args = shortcuts.broadcast(args) if _is_elementwise(function) else args
    return tracing.apply(name, function, args, kwargs)


def _operate(function: Any, operands: Sequence[Any]) -> Any:
    if plugin_has_control():
        return function(*core.without_foreign(tuple(operands)))
    if not all(map(is_value, operands)):
        return NotImplemented
    if function in (operator.pow, pow) and len(operands) == 2:
        return each_type(
            tuple(operands), lambda each: call_function("the operator pow", jnp.power, each, {})
        )
    if function is operator.matmul:
        shortcuts.check_product(*operands)
    else:
        operands = shortcuts.broadcast(operands)
    return tracing.apply(f"the operator {function.__name__.strip('_')}", function, operands, {})


def _total(items: Any, start: Any = 0) -> Any:
    return sum((item for item in items), start)


@implements("call on a JAX array")
def _intercept(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (plain := _OPERATORS.get(id(function))) is not None and not kwargs:
        if any(isinstance(each, list | tuple) for each in args) and plain is not operator.mul:
            return tracing.apply(function.__name__, plain, args, {})  # It raises JAX's error.
        return _operate(plain, args)
    if not isinstance(args[0], JaxArray) or plugin_has_control():
        return NotImplemented
    if function is builtins.sum:
        return current().upcalls.interpret(_total, args, kwargs)
    if (ours := _LEFT_TO_JAX.get(id(function))) is not None:
        return call(ours, args, kwargs)
    return NotImplemented


def _get_attribute(name: str, array: Any) -> Any:
    return getattr(array, name)


def _call_method(name: str, array: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def _method(name: str, array: JaxArray, *args: Any, **kwargs: Any) -> Any:
    found = shortcuts.attempt(shortcuts.METHODS.get(name), [array, *args], kwargs)
    if found is not None:
        return found
    if name == "dot" and args:
        shortcuts.check_product(array, args[0])
    return tracing.apply(f"Array.{name}", _call_method, [name, array, *args], kwargs)


@implements("attribute of a JAX array")
def _attribute(array: JaxArray, name: str) -> Any:
    kind = array.python_type
    if name in _AS_IN_NUMPY:
        return core.ATTRIBUTES[name](array)
    if name in ("item", "tolist") and not isinstance(array, KeyArray):
        return array.plain().__getattr__(name)
    if name in ("dtype", "weak_type"):
        return array.jax_dtype if name == "dtype" else array.is_weak_type
    if name == "at":
        return Indexer(array)
    if name in ("T", "mT", "real", "imag"):
        return tracing.apply(f"Array.{name}", _get_attribute, [name, array], {})
    if not hasattr(kind, name):
        raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")
    if not callable(method := getattr(kind, name)):
        current().refuse(f"Array.{name} has no native form")
    traced = (lambda same: same) if name == "block_until_ready" else partial(_method, name)
    return core.Method(f"Array.{name}", method, traced, array)


@implements("item of a JAX array")
def _get_item(array: JaxArray, key: Any) -> Any:
    if unions_in(key):
        return each_type(key, partial(_get_item, array))
    found = shortcuts.get_item(array, key)
    return tracing.apply("indexing", operator.getitem, [array, key], {}) if found is None else found


def _indexer(array: Any, *keys: Any) -> Any:
    return jnp.asarray(array).at[keys[0]] if keys else jnp.asarray(array).at


def _update(name: str, array: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(array.at[key], name)(*args, **kwargs)


class Indexer(core.RunTime):
    """`array.at`, and with a key `array.at[key]`."""

    python_type = object

    def __init__(self, array: JaxArray, *keys: Any) -> None:
        self._array, self._keys = array, keys

    def for_python(self) -> Any:
        return Deferred(_indexer, self._array, *self._keys)

    def __getitem__(self, key: Any) -> Indexer:
        return Indexer(self._array, key)

    def _apply(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        (key,), array = self._keys, self._array
        if (found := shortcuts.update(name, array, key, args, kwargs)) is not None:
            return found
        return tracing.apply(f"Array.at[].{name}", _update, [name, array, key, *args], kwargs)


def _indexer_method(name: str) -> Callable[..., Any]:
    def method(self: Indexer, *args: Any, **kwargs: Any) -> Any:
        return self._apply(name, args, kwargs)

    method.__name__ = name
    return method


for _name in "get set add subtract multiply mul divide power min max apply".split():  # noqa: SIM905
    setattr(Indexer, _name, _indexer_method(_name))


def lend_attribute(array: Array, name: str) -> Any:
    """Catalyst makes each argument an array of JAX's, so its programs use `.at` on any of them."""
    return Indexer(as_jax(array)) if name == "at" else None
