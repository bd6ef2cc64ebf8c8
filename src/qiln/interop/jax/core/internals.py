"""Every use of what JAX does not document. `versions.py` says where those uses are tested."""

from __future__ import annotations

import inspect
from functools import cache
from types import FunctionType
from typing import Any

import jax
import numpy as np

_WRAPPERS = {
    "grad.<locals>.grad_f": "grad",
    "grad.<locals>.grad_f_aux": "grad",
    "value_and_grad.<locals>.value_and_grad_f": "value_and_grad",
    "vmap.<locals>.vmap_f": "vmap",
    "jacfwd.<locals>.jacfun": "jacfwd",
    "jacrev.<locals>.jacfun": "jacrev",
    "checkpoint.<locals>.fun_remat": "checkpoint",
    "custom_gradient.<locals>.wrapped_fun": "custom_gradient",
    "vectorize.<locals>.wrapped": "vectorize",
    "custom_jvp.defjvps.<locals>.jvp": "defjvps",
}
"""The transformation that makes each of these closures. They hold its arguments by name."""


def settings(config: Any) -> tuple[Any, ...]:
    """The options that change what a jaxpr means."""
    return (
        config.jax_enable_x64,
        config.jax_threefry_partitionable,
        config.jax_default_prng_impl,
        config.jax_numpy_dtype_promotion,
    )


@cache
def array_classes() -> tuple[type, type]:
    """Those of an array that holds its elements, and of an array of random keys."""
    from jax._src.array import ArrayImpl
    from jax._src.random.prng import PRNGKeyArray

    return ArrayImpl, PRNGKeyArray


@cache
def _placement() -> tuple[Any, Any, list[Any]]:
    from jax._src.interpreters.pxla import batched_device_put

    device = jax.devices()[0]
    return batched_device_put, jax.sharding.SingleDeviceSharding(device), [device]


def new_array(data: Any, is_weak: bool) -> Any:
    """This is five times as quick as `jnp.array`, and can give a weak type."""
    put, sharding, devices = _placement()
    data = np.asarray(data)
    data = data.astype(jax.dtypes.canonicalize_dtype(data.dtype), copy=False)
    aval = jax.core.ShapedArray(data.shape, data.dtype, weak_type=is_weak)
    return put(aval, sharding, [data], devices, committed=False)


def is_threefry(dtype: Any) -> bool:
    """Whether it is the dtype of JAX's default random keys."""
    return str(dtype) == "key<fry>"


@cache
def key_dtype() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def erf_inv(x: Any) -> Any:
    """XLA's own polynomial, so that `jax.random.normal` draws the same numbers."""
    from jax._src.pallas.utils import erf_inv_lowering_helper

    return erf_inv_lowering_helper(x)


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)


def transformation_of(function: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and the arguments of the transformation that has made this function, if any."""
    if not isinstance(function, FunctionType):
        if (options := getattr(function, "_jit_info", None)) is None:
            return None
        names = "static_argnums", "static_argnames"
        return "jit", {"fun": function._fun, **{name: getattr(options, name) for name in names}}
    if function.__code__.co_name == "reraise_with_filtered_traceback":
        return transformation_of(_cells(function)["fun"])
    if (name := _WRAPPERS.get(function.__code__.co_qualname)) is None:
        return None
    cells = _cells(function)
    # `grad` only drops the value that `value_and_grad` gives.
    if inner := transformation_of(cells.get("value_and_grad_f")):
        return name, inner[1]
    if type(cells.get("axis_name")) is object:  # It stands for no name.
        del cells["axis_name"]
    return name, cells
