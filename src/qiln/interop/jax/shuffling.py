"""`jax.random.permutation` and `choice` at any size, with the same bits.

JAX shuffles by sorting on random keys, and repeats that until ties are unlikely. It needs the size
to count those rounds while it traces. These functions are interpreted like the user's code, so the
rounds are a run-time loop. Each entry point gives None for a case that it leaves to JAX.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from qiln.interop.jax.core import KeyArray
from qiln.trace.core import Array, Tracer, current

_LOG_KEYS = math.log(2**32 - 1)


def _permuted(key: Any, x: Any, axis: int, independent: bool) -> Any:
    array = jnp.asarray(x) if jnp.ndim(x) else jnp.arange(x)
    by_places = array.ndim > 1 and not independent
    items, along = (jnp.arange(array.shape[axis]), 0) if by_places else (array, axis)
    for _ in range(math.ceil(3 * math.log(max(items.size, 1)) / _LOG_KEYS)):
        key, own = jax.random.split(key)
        ranks = jax.random.bits(own, items.shape, jnp.uint32)
        items = jax.lax.sort_key_val(ranks, items, along)[1]
    return jnp.take(array, items, axis) if by_places else items


def _chosen(key: Any, a: Any, shape: Any, replace: bool, axis: int) -> Any:
    sizes = jnp.shape(a)
    count, draws = sizes[axis] if sizes else a, math.prod(shape)
    if count <= 0:
        raise ValueError("a must be greater than 0 unless no samples are taken")
    if replace:
        places = jax.random.randint(key, shape, 0, count)
    elif draws <= count:
        places = jax.random.permutation(key, count)[:draws].reshape(shape)
    else:
        raise ValueError(
            f"Cannot take a larger sample (size {draws}) than population (size {count}) when "
            "'replace=False'"
        )
    return jnp.take(jnp.asarray(a), places, axis) if sizes else places


def _has_run_time_size(x: Any, axis: Any) -> bool:
    """Whether it is an array, or Python's count, whose size is not known and that has this axis."""
    if not isinstance(x, Tracer) or isinstance(x, KeyArray) or type(axis) is not int:
        return False
    if not isinstance(x, Array):
        return x.weak and x.dtype.kind == "i" and axis == 0
    rank = len(x.extents)
    return -rank <= axis < rank and any(size.constant is None for size in x.extents)


def permutation(key: Any, x: Any, axis: Any = 0, independent: Any = False) -> Any:
    if not _has_run_time_size(x, axis) or type(independent) is not bool:
        return None
    return current().upcalls.interpret(_permuted, [key, x, axis, independent], {})


def choice(
    key: Any, a: Any, shape: Any = (), replace: Any = True, p: Any = None, axis: Any = 0
) -> Any:
    # With nothing to draw, JAX gives zeros of another shape and type.
    draws = isinstance(shape, tuple | list) and all(type(n) is int and n > 0 for n in shape)
    if not draws or p is not None or type(replace) is not bool or not _has_run_time_size(a, axis):
        return None
    return current().upcalls.interpret(_chosen, [key, a, tuple(shape), replace, axis], {})
