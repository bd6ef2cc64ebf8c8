"""The common calls that are traced without JAX, since its symbolic sizes would say too little.

JAX cannot tell that a run-time size is 1 and broadcasts, or that one size is a multiple of another,
and it takes no slice whose bounds are run-time values. Each function here gives None for a case
that it leaves to JAX.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qiln import ir, ops
from qiln.api.core import is_value
from qiln.interop.jax import shuffling
from qiln.interop.jax.boundaries import Staging
from qiln.interop.jax.core import JaxArray, KeyArray, as_jax, as_jax_tree, canonical
from qiln.interop.jax.primitives import reshaped
from qiln.ir import INT64, ONE, ZERO, Failure, Size
from qiln.numpy import base
from qiln.trace import core
from qiln.trace.calls import adopt, call
from qiln.trace.core import Array, Tracer, current, of_same_library
from qiln.trace.numbers import Mixed, compare_sizes, if_negative, require


def is_integer(value: Any) -> bool:
    """Whether it is one integer, of any library."""
    if isinstance(value, Mixed | KeyArray) or not (
        isinstance(value, Tracer) or core.is_number(value)
    ):
        return False
    return not base.shape_of(value) and core.dtype_of(value).kind in "iu"


def broadcast(values: Sequence[Any]) -> Sequence[Any]:
    """The operands of an elementwise function, with all arrays that have axes in one shape."""
    shapes = [v.extents for v in values if isinstance(v, Array) and v.extents]
    if len(set(shapes)) < 2:
        return values
    shape = base.broadcast_shape(
        shapes, TypeError if len(set(map(len, shapes))) == 1 else ValueError
    )
    return [
        of_same_library(v, base.stretched(v, shape)) if isinstance(v, Array) and v.extents else v
        for v in values
    ]


def check_product(a: Any, b: Any) -> None:
    """Requires the sizes that a matrix product sums over to be equal."""
    if isinstance(a, Array) and isinstance(b, Array) and a.extents and b.extents:
        pair = a.extents[-1], b.extents[-min(len(b.extents), 2)]
        message = (
            "dot_general requires contracting dimensions to have the same shape, got {0} and {1}"
        )
        base.require_equal([pair], Failure(TypeError, message), pair)


def _position(index: Any, length: Size) -> Any:
    """An index counts from the end if it is negative, and is then clamped into range."""
    trace, size = current(), core.as_size(index)
    size = if_negative(size, size + length, size)
    if all(map(trace.facts.nonnegative, (size, length - 1 - size))):
        return core.integer(size)
    if size.constant is not None:
        return core.integer(trace.facts.minimum(trace.facts.clamp(size), length - 1))
    positive = ops.ufunc(trace, "maximum", ops.size(trace, size), ir.Const(0, INT64))
    return core.wrap(ops.ufunc(trace, "minimum", positive, ops.size(trace, length - 1)), weak=True)


def get_item(array: JaxArray, key: Any) -> JaxArray | None:
    """Indexing with integers and slices, or with a mask."""
    parts = list(key) if type(key) is tuple else [key]
    data = base.new_array(array.read())
    if isinstance(key, Array) and key.dtype.kind == "b" and key.extents:
        return array.of(data[core.without_foreign(key)].read())
    slices = [part for part in parts if isinstance(part, slice)]
    bounds = [b for part in slices for b in (part.start, part.stop, part.step) if b is not None]
    integers = [p for p in parts if p is not None and p is not ... and not isinstance(p, slice)]
    spare = len(array.extents) - len(slices) - len(integers)
    if spare < 0 or not all(map(is_integer, (*bounds, *integers))):
        return None
    axis = 0
    for k, part in enumerate(parts):
        if part is not None and part is not ... and not isinstance(part, slice):
            parts[k] = _position(part, array.extents[axis])
        axis += spare if part is ... else part is not None
    return array.of(core.as_operand(data[tuple(parts)], array.dtype))


def update(
    name: str, array: JaxArray, key: Any, args: Sequence[Any], kwargs: Any
) -> JaxArray | None:
    """`array.at[key].set(value)` and `.add(value)` for slices, or for a mask and one number."""
    if name not in ("set", "add") or kwargs or len(args) != 1 or not is_value(args[0]):
        return None
    parts, value = key if type(key) is tuple else (key,), args[0]
    is_mask = isinstance(key, Array) and key.dtype.kind == "b" and bool(key.extents)
    are_slices = all(isinstance(part, slice) or part is ... for part in parts)
    if not (are_slices or is_mask) or JaxArray.common_type([array, value])[1] != array.dtype:
        return None
    data, key = base.new_array(array.read()), core.without_foreign(key)
    new = base.new_array(core.as_operand(value, array.dtype))
    data[key] = new if name == "set" else data[key] + new
    return array.of(data.read())


def power(x1: Any, x2: Any, /) -> JaxArray | None:
    """If JAX can see an integer exponent, it checks its sign and keeps the base's dtype."""
    if not (isinstance(x2, Tracer) and is_integer(x2) and is_value(x1)) or isinstance(x1, KeyArray):
        return None
    if core.dtype_of(x1).kind not in "biu" or (
        isinstance(x2, JaxArray) and current()[Staging].is_open
    ):
        return None
    array, exponent = as_jax(x1), core.as_size(x2)
    dtype = np.dtype(np.int32) if array.dtype.kind == "b" else array.dtype
    message = "Integers cannot be raised to negative powers, got the exponent {0}"
    require(
        compare_sizes("less_equal", ZERO, exponent), Failure(TypeError, message), sizes=[exponent]
    )
    # The exponent may not fit the base's dtype. The low bits of the power are the same in any.
    wide = base.new_array(core.as_operand(array, INT64))
    return array.of(core.as_operand(np.power(wide, core.integer(exponent)), dtype))


def reshape(a: Any, shape: Any, order: str = "C") -> JaxArray | None:
    given = list(shape) if isinstance(shape, list | tuple) else [shape]
    if not isinstance(a, Array) or order != "C" or not all(map(is_integer, given)):
        return None
    array, sizes = as_jax(a), list(map(core.as_size, given))
    count, rest = ir.product(array.extents), ir.product(size for size in sizes if size != -1)
    if sizes.count(-ONE) > 1 or rest == ZERO:
        return None
    wanted = base.new_shape([_quotient(count, rest) if size == -1 else size for size in sizes])
    texts = base.shape_texts(array.extents, tuple(sizes), separator=", ")
    failure = Failure(TypeError, "cannot reshape array of shape {} into shape {}".format(*texts))
    base.require_equal([(count, ir.product(wanted))], failure, [*array.extents, *sizes])
    return array.of(reshaped(array, wanted).read())


def _quotient(count: Size, rest: Size) -> Size:
    """Cancels a single factor, so that `x.reshape(len(x), -1)` keeps the other sizes' spelling."""
    if rest.atom is not None and count.coefficient(rest.atom) * rest == count:
        return count.coefficient(rest.atom)
    return count // rest


def ravel(a: Any, order: str = "C") -> JaxArray | None:
    return reshape(a, -1, order)


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> JaxArray | None:
    bounds = [0, start, step] if stop is None else [start, stop, step]
    bounds = bounds[:2] if step is None else bounds
    if not all(is_integer(bound) and core.is_weak(bound) for bound in bounds):
        return None
    dtype = core.supported(canonical(np.dtype(INT64 if dtype is None else dtype)))
    return JaxArray.of(core.as_operand(call(np.arange, bounds, {}), dtype))


def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[JaxArray] | None:
    if not isinstance(ary, Array) or type(indices_or_sections) is not int:
        return None
    array = as_jax(ary)
    data = base.new_array(array.read())
    pieces = core.dispatch(np.split, data, indices_or_sections, axis)
    return adopt([array.of(piece.read()) for piece in pieces])  # type: ignore[no-any-return]


def _sized_by_elements(function: Any, a: Any, /) -> Any:
    """JAX can trace these only if it is told the size of the result."""
    if not isinstance(a, Array) or not a.extents:
        return None
    return as_jax_tree(call(function, [as_jax(a)], {}))


FUNCTIONS: dict[int, Any] = {
    **{id(getattr(jnp, f.__name__)): f for f in (reshape, ravel, arange, split)},
    **dict.fromkeys([id(jnp.power), id(jnp.pow)], power),
    **{
        id(getattr(jnp, name)): partial(_sized_by_elements, getattr(np, name))
        for name in ("where", "flatnonzero", "argwhere", "unique")
    },
    id(jax.random.permutation): shuffling.permutation,
    id(jax.random.choice): shuffling.choice,
    id(jnp.nonzero): partial(_sized_by_elements, np.where),
}
METHODS: dict[str, Any] = {
    "reshape": lambda a, *shape, order="C": reshape(
        a, shape[0] if len(shape) == 1 else shape, order
    ),
    "ravel": ravel,
    "flatten": ravel,
}


def attempt(shortcut: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The shortcut's result. None if there is none, or if it does not take these arguments."""
    try:
        return shortcut and core.call_checked(shortcut, args, kwargs)
    except core.Unsupported:
        return None
